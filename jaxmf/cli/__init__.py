"""The ``jaxmf`` command: arguments, progress and messages. Only a command's work imports JAX."""

import os
import sys
import warnings
from typing import Any

import platformdirs
import typer

import jaxmf
from jaxmf.cli.commands import demo, fnl, measure, run

_CACHE_BYTES = 2**28

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (demo, run, fnl, measure):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    version: bool = typer.Option(False, "--version", help="Print the version."),
) -> None:
    """From galaxy catalogues to cosmological constraints."""
    if version:
        print(f"jaxmf {jaxmf.__version__}")
        raise typer.Exit


def _set_up_jax() -> None:
    """Set environment variables, which JAX reads at its import and local workers inherit."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share the GPUs
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = platformdirs.user_cache_dir("jaxmf")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.02")


def _print_message(kind: str, message: Any) -> None:
    print(f"jaxmf: {kind}:", *str(message).split(), file=sys.stderr)


def _describe_error(error: Exception) -> str | None:
    """Return the message for an error that a user can fix, or None for any other."""
    from jax.errors import JaxRuntimeError

    if isinstance(error, JaxRuntimeError) and "out of memory" in str(error).lower():
        return "the grid does not fit in memory; use larger cells"
    expected = (ValueError, OSError, MemoryError, ImportError, jaxmf.inference.ConvergenceError)
    if isinstance(error, expected):
        return str(error) or "out of memory; use larger cells"
    return None


def main(arguments: list[str] | None = None) -> None:
    """Run a command. An error that a user can fix prints one line, and exits with status 1."""
    _set_up_jax()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
            # A cache that is full, corrupted or read-only costs only time.
            warnings.filterwarnings("ignore", "Error .* persistent compilation cache")
            app(arguments, prog_name="jaxmf")
    except Exception as error:
        if (message := _describe_error(error)) is None:
            raise
        _print_message("error", message)
        sys.exit(1)
