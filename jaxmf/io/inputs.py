"""The identities of input files, and checks that the files still match them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from jaxmf.io.checksum import hash_file


class MissingFileError(ValueError):
    """An input file that the configuration names does not exist."""


class FileStatus(NamedTuple):
    """The fields of `os.stat` that reveal a write. Unlike `mtime_ns`, `ctime_ns` cannot be set."""

    path: Path
    size: int
    mtime_ns: int
    ctime_ns: int


@dataclasses.dataclass(frozen=True)
class InputFile:
    """An input at `path`, which may consist of several files, with its state at planning time."""

    path: Path
    identity: Any  # hashed into cache keys
    statuses: list[FileStatus]
    digests: list[str] | None  # of the files, if their content identifies the input
    list_files: Callable[[Path], list[Path]] | None = dataclasses.field(compare=False)

    @property
    def size(self) -> int:
        """The total size of the files in bytes."""
        return sum(status.size for status in self.statuses)

    def verify(self) -> list[FileStatus]:
        """Return the current statuses. Raise `ValueError` if `identity` no longer holds."""
        statuses = _stat_files(self.path, self.list_files)
        if statuses == self.statuses:
            return statuses
        if self.digests is None:
            is_same = [new[:3] for new in statuses] == [old[:3] for old in self.statuses]
        else:
            is_same = [hash_file(status.path) for status in statuses] == self.digests
        if not is_same:
            changed = min(set(statuses) ^ set(self.statuses)).path
            raise ValueError(
                f"{changed} has changed since the configuration was loaded; run the command again, "
                "or construct the analysis again in Python"
            )
        return statuses


def identify_input(
    directory: Path,
    name: str,
    *,
    by_content: bool = False,
    list_files: Callable[[Path], list[Path]] | None = None,
) -> InputFile:
    """Locate and identify the input `name`, relative to `directory`.

    With `by_content`, SHA-256 digests identify it. Simulations are too large to hash, so by default
    names, sizes and modification times do. `list_files` maps the path of an input that is not a
    single file to the files that are read.
    """
    path = directory / Path(name).expanduser()
    statuses, digests = _stat_files(path, list_files), None
    identity: Any
    if by_content:
        digests = [hash_file(status.path) for status in statuses]
        identity = digests if list_files else digests[0]
    elif list_files:
        identity = [name, [(file.path.name, file.size, file.mtime_ns) for file in statuses]]
    else:
        identity = [name, [(file.size, file.mtime_ns) for file in statuses]]
    return InputFile(path, identity, statuses, digests, list_files)


def _stat_files(path: Path, list_files: Callable[[Path], list[Path]] | None) -> list[FileStatus]:
    statuses = []
    for file in list_files(path) if list_files else [path]:
        if not file.is_file():
            raise MissingFileError(f"there is no file {file}")
        status = file.stat()
        statuses.append(FileStatus(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return statuses


def watch_inputs(container: Any) -> Callable[[], None]:
    """Verify each `InputFile` in `container`, at any depth of dataclasses, lists and mappings.

    Return a function to call after reading them. It raises `ValueError` if a file has been written
    to in the meantime, even if it was then restored.
    """
    files = {id(file): file for file in _find_inputs(container)}.values()
    initial_statuses = [file.verify() for file in files]

    def require_unchanged() -> None:
        for file, statuses in zip(files, initial_statuses, strict=True):
            if file.verify() != statuses:
                raise ValueError(f"{file.path} was modified while it was being read")

    return require_unchanged


@contextmanager
def verify_inputs(container: Any) -> Iterator[None]:
    """Apply `watch_inputs` to a block that reads the files."""
    require_unchanged = watch_inputs(container)
    yield
    require_unchanged()


def _find_inputs(value: Any) -> Iterator[InputFile]:
    if isinstance(value, InputFile):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from _find_inputs([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_inputs(item)
