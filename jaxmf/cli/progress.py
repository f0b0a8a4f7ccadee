"""Progress on the terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_LOG_LINES_PER_BAR = 10


@contextmanager
def show_progress(*, log: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """Yield ``update_bar(name, completed, total)``. With `log`, it prints lines if not a TTY."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, bars = Console(stderr=True), dict[str, Any]()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:

        def update_bar(name: str, completed: int, total: int) -> None:
            if name not in bars:
                bars[name] = progress.add_task(name)
            progress.update(bars[name], completed=completed, total=total)
            if (
                log
                and not console.is_terminal
                and (
                    completed in (0, total) or not completed % max(total // _LOG_LINES_PER_BAR, 10)
                )
            ):
                print(f"{name}: {completed} of {total} tasks", file=sys.stderr, flush=True)

        yield update_bar
