"""Atomic file writes, and HDF5 files that record their format, version and checksum."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jaxmf.io.checksum import append_checksum, verify_checksum
from jaxmf.io.formats import translate_read_errors


@contextmanager
def write_atomically(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, and is removed on failure."""
    path = Path(path).resolve()
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield temporary_path
        with open(temporary_path, "rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_hdf5(path: str | os.PathLike, kind: str, format_version: int) -> Iterator[Any]:
    """Create an HDF5 file atomically, and record `kind`, `format_version` and a checksum."""
    import h5py

    with write_atomically(path) as temporary_path, open(temporary_path, "w+b") as raw_file:
        with h5py.File(raw_file, "w", libver="earliest") as file:
            file.attrs.update(format=kind, format_version=format_version)
            file.attrs["jaxmf_version"] = version("jaxmf")
            yield file
        append_checksum(raw_file)


@contextmanager
def read_hdf5(path: str | os.PathLike, kind: str, newest_version: int) -> Iterator[Any]:
    """Open a file from `write_hdf5`, after verifying its checksum, `kind` and version."""
    with _open_verified(path) as file:
        if file.attrs.get("format") != kind:
            raise ValueError(f"it is not a {kind} file")
        _require_version(file, newest_version)
        yield file


def is_intact(path: str | os.PathLike) -> bool:
    """Return whether an HDF5 file exists and matches its checksum.

    A file without a checksum is intact if all its datasets can be read.
    """
    import h5py

    def read_dataset(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            node[()]

    try:
        with (
            open(path, "rb") as raw_file,
            suppress(ValueError),
            translate_read_errors(path, RuntimeError),
        ):
            if not verify_checksum(raw_file):
                with h5py.File(raw_file, "r") as file:
                    file.visititems(read_dataset)
            return True
    except FileNotFoundError:
        pass
    return False


def read_attributes(path: str | os.PathLike, kind: str, newest_version: int) -> dict[str, Any]:
    """Return the attributes of a file of this `kind`, or an empty dict for any other file.

    Raise `ValueError` if its format version is above `newest_version`.
    """
    import h5py

    with translate_read_errors(path):
        if not h5py.is_hdf5(path):
            return {}
    with _open_verified(path) as file:
        if str(file.attrs.get("format")) != kind:
            return {}
        _require_version(file, newest_version)
        return dict(file.attrs)


@contextmanager
def _open_verified(path: str | os.PathLike) -> Iterator[Any]:
    import h5py

    with translate_read_errors(path), open(path, "rb") as raw_file:
        verify_checksum(raw_file)  # first, because the HDF5 library does not validate all metadata
        with h5py.File(raw_file, "r") as file:
            yield file


def _require_version(file: Any, newest_version: int) -> None:
    if (file_version := file.attrs["format_version"]) > newest_version:
        raise ValueError(
            f"its format version is {file_version}, and this jaxmf reads up to {newest_version}; "
            "upgrade jaxmf"
        )
