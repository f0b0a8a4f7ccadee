"""Checksums of whole files.

An HDF5 file carries its CRC-32 in a trailer after the end-of-file address of its superblock, as
HDF5's Fletcher-32 filter does not cover strings, scalars, attributes or metadata. The HDF5 library
ignores the trailer when it reads, and truncates it when it writes. A file that a user has edited
therefore has no checksum, and still opens.
"""

import hashlib
import io
import os
import zlib

_PREFIX = b"jaxmf crc32 "
_TRAILER_SIZE = len(_PREFIX) + 8
_EOF_ADDRESS_OFFSET = 40  # in a version 0 superblock, which libver="earliest" writes
_CHUNK_SIZE = 2**24


def hash_file(path: str | os.PathLike) -> str:
    """Return the hexadecimal SHA-256 digest of a file's content."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def append_checksum(file: io.BufferedIOBase) -> None:
    """Append the trailer to a complete HDF5 file."""
    file.write(_compute_trailer(file, file.seek(0, os.SEEK_END)))


def has_checksum(file: io.BufferedIOBase) -> bool:
    """Return whether `file` has a trailer. Either its prefix or its length may be corrupted."""
    data_size = file.seek(0, os.SEEK_END) - _TRAILER_SIZE
    if data_size <= 0:
        return False
    file.seek(_EOF_ADDRESS_OFFSET)
    eof_address = int.from_bytes(file.read(8), "little")
    file.seek(data_size)
    return eof_address == data_size or file.read(len(_PREFIX)) == _PREFIX


def verify_checksum(file: io.BufferedIOBase) -> bool:
    """Return whether `file` has a checksum. Raise `ValueError` if its content does not match."""
    if not has_checksum(file):
        return False
    expected = _compute_trailer(file, file.seek(0, os.SEEK_END) - _TRAILER_SIZE)
    if file.read() != expected:
        raise ValueError("it is corrupted: its content does not match its CRC-32 checksum")
    return True


def _compute_trailer(file: io.BufferedIOBase, data_size: int) -> bytes:
    """Return the trailer for the first `data_size` bytes, and leave `file` at that offset."""
    file.seek(0)
    checksum = 0
    for offset in range(0, data_size, _CHUNK_SIZE):
        checksum = zlib.crc32(file.read(min(_CHUNK_SIZE, data_size - offset)), checksum)
    return _PREFIX + b"%08x" % checksum
