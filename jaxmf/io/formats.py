"""Detection of a file's format, and access to its named arrays."""

import codecs
import csv
import gzip
import io
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from zipfile import BadZipFile

import numpy as np

from jaxmf._backend.memory import require_memory
from jaxmf.io.text import parse_text_table

NamedArrays = list[tuple[str | None, Any]]
FITS_SIGNATURE = b"SIMPLE  ="
_HDF5_SIGNATURE = b"\x89HDF"
_NPY_SIGNATURE = b"\x93NUMPY"
_ZIP_SIGNATURE = b"PK\x03\x04"
GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
# Peak memory use while a file is read, in bytes per byte of the file.
BINARY_MEMORY_FACTOR, TEXT_MEMORY_FACTOR = 3, 8


@contextmanager
def translate_read_errors(
    path: str | os.PathLike, *extra_error_types: type[Exception]
) -> Iterator[None]:
    """Convert the exceptions that a corrupted file causes to a `ValueError` that names `path`."""
    error_types: tuple[type[Exception], ...] = (OSError, ValueError, TypeError, LookupError)
    error_types += (BadZipFile, AssertionError, csv.Error, *GZIP_ERRORS, *extra_error_types)
    try:
        yield
    except error_types as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {path}: {reason}") from error


@contextmanager
def translate_astropy_errors(path: str | os.PathLike) -> Iterator[None]:
    """Apply `translate_read_errors`, and handle Astropy's errors and warnings too."""
    from astropy.io.fits import VerifyError
    from astropy.utils.exceptions import AstropyWarning

    with translate_read_errors(path, VerifyError, AstropyWarning), warnings.catch_warnings():
        # Warnings about header cards and units do not affect the data.
        warnings.simplefilter("ignore", AstropyWarning)
        warnings.filterwarnings("error", "File may have been truncated")
        try:
            yield
        except UnboundLocalError as error:
            # Astropy raises this for a column without a TFORM card.
            if "recformat" not in str(error):
                raise
            raise ValueError("a column has no format in its header") from error


@contextmanager
def open_decompressed(path: str | os.PathLike) -> Iterator[Any]:
    """Open `path` in binary mode, and decompress it on the fly if it is gzipped."""
    with open(path, "rb") as file, gzip.GzipFile(fileobj=file) as decompressed:
        yield decompressed if has_signature(file, b"\x1f\x8b") else file


def require_host_memory(required_bytes: float, name: object) -> None:
    """Raise `MemoryError` if reading `name` needs more host memory than is free."""
    require_memory(
        required_bytes, f"reading {name}", "use a smaller file, or more memory", on_host=True
    )


def read_all_bytes(file: Any, memory_factor: int) -> bytes:
    """Read a file from `open_decompressed`, if `memory_factor` times its size fits in memory."""
    require_host_memory(memory_factor * os.fstat(file.fileno()).st_size, file.name)
    buffer = io.BytesIO()
    # The size of a gzipped file is known only after decompression.
    while buffer.write(file.read(2**24)):
        require_host_memory(
            (memory_factor - 1) * buffer.tell(), f"the decompressed start of {file.name}"
        )
    return buffer.getvalue()


def open_named_arrays(path: str | os.PathLike, resources: ExitStack) -> NamedArrays:
    """List the arrays in `path`, whose format is detected from its content.

    Arrays may be read lazily, so they are valid only until `resources` is closed.
    """
    file = resources.enter_context(open_decompressed(path))
    if not has_signature(file, FITS_SIGNATURE, _HDF5_SIGNATURE, _NPY_SIGNATURE, _ZIP_SIGNATURE):
        if b"\0" in file.peek(1):
            raise ValueError("it is not FITS, HDF5, npy, npz or UTF-8 text (UTF-16 is not read)")
        # Numbers are ASCII, so undecodable bytes in a title can be replaced.
        text = codecs.decode(read_all_bytes(file, TEXT_MEMORY_FACTOR), "utf-8-sig", "replace")
        if "\0" in text:
            raise ValueError("its text contains zero bytes, which suggests an incomplete copy")
        return parse_text_table(text.replace("\r\n", "\n").replace("\r", "\n"))
    if isinstance(file, gzip.GzipFile):
        # Decompress into memory, where seeking is cheap.
        file = io.BytesIO(read_all_bytes(file, BINARY_MEMORY_FACTOR))
    if has_signature(file, FITS_SIGNATURE):
        return _list_fits_columns(file, resources)
    if has_signature(file, _HDF5_SIGNATURE):
        return _list_hdf5_datasets(file, resources)
    if has_signature(file, _NPY_SIGNATURE):
        require_host_memory(os.path.getsize(path), path)
        return [(None, np.load(file, allow_pickle=False))]
    with np.load(file, allow_pickle=False) as archive:
        require_host_memory(sum(entry.file_size for entry in archive.zip.infolist()), path)
        arrays = []
        for name in archive:
            with suppress(ValueError):  # a pickled entry, which is never loaded
                arrays.append((name, archive[name]))
    if not all(isinstance(array, np.ndarray) for _, array in arrays):
        raise ValueError("it is a zip file or a spreadsheet; unpack it, or export it as CSV")
    return [(None if name == "arr_0" else name, array) for name, array in arrays]


def has_signature(file: io.BufferedIOBase, *signatures: bytes) -> bool:
    """Return whether `file` starts with one of `signatures`, and rewind it."""
    prefix = file.read(max(map(len, signatures)))
    file.seek(0)
    return prefix.startswith(signatures)


def _list_fits_columns(file: io.BufferedIOBase, resources: ExitStack) -> NamedArrays:
    from astropy.io import fits
    from astropy.table import Table

    hdus = resources.enter_context(fits.open(file, lazy_load_hdus=False))
    tables = [hdu for hdu in hdus if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)]
    if not tables:
        raise ValueError("it is a FITS file without a table")
    return [
        (f"{hdu.name or hdus.index(hdu)}/{name}" if len(tables) > 1 else name, column)
        for hdu in tables
        for name, column in Table.read(hdu, unit_parse_strict="silent").columns.items()
    ]


def _list_hdf5_datasets(file: io.BufferedIOBase, resources: ExitStack) -> NamedArrays:
    import h5py

    root = resources.enter_context(h5py.File(file, "r"))
    names: list[str] = []
    root.visit(names.append)
    return [(name, root[name]) for name in names if isinstance(root[name], h5py.Dataset)]
