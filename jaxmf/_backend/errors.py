"""Helpers for error messages."""

import difflib
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager


@contextmanager
def add_context_to_errors(context: str | os.PathLike) -> Iterator[None]:
    """Prefix the message of a `ValueError` with `context`, such as a path or a setting's key."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{context}: {error}") from error


def require_known_name(name: str, known_names: Collection[str], kind: str) -> None:
    """Raise `ValueError` unless `name` is in `known_names`, and suggest the closest match."""
    if name not in known_names:
        matches = difflib.get_close_matches(name, list(known_names), 1)
        advice = (
            f"did you mean {matches[0]}?" if matches else f"choose from {', '.join(known_names)}"
        )
        raise ValueError(f"there is no {kind} {name!r}; {advice}")
