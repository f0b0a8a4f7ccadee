"""Table readers, and atomic, versioned HDF5 files. This package contains no physics."""

from jaxmf.io.checksum import hash_file
from jaxmf.io.formats import translate_astropy_errors
from jaxmf.io.hdf5 import is_intact, read_attributes, read_hdf5, write_atomically, write_hdf5
from jaxmf.io.tables import Table, open_table
from jaxmf.io.toml import read_toml

__all__ = [
    "Table",
    "hash_file",
    "is_intact",
    "open_table",
    "read_attributes",
    "read_hdf5",
    "read_toml",
    "translate_astropy_errors",
    "write_atomically",
    "write_hdf5",
]
