"""Readers of measured multipoles, covariance matrices and window matrices."""

import os
from contextlib import ExitStack

import numpy as np
from jaxtyping import Float

from jaxmf._backend.arrays import as_table
from jaxmf.io import open_table, translate_astropy_errors
from jaxmf.io.formats import open_named_arrays
from jaxmf.io.tables import as_float64
from jaxmf.statistics.power.window import Window


def read_multipoles(
    path: str | os.PathLike, ells: list[int]
) -> tuple[Float[np.ndarray, " bins"], Float[np.ndarray, "ells bins"]]:
    """Read the columns k, P0, P2, ... A table with no header must have only those, in order."""
    with open_table(path) as table:
        names = [table.find_column("k", "kavg", "k_mean", "k_eff") or "k"]
        names += [table.find_column(f"p{ell}", f"p_{ell}", f"pk{ell}") or f"P{ell}" for ell in ells]
        if table.names == [f"col{index + 1}" for index in range(len(table.names))]:
            if len(table.names) != len(names):
                advice = f"add a header with {', '.join(names)}"
                raise ValueError(f"its {len(table.names)} columns have no names; {advice}")
            names = table.names
        k, *poles = table.read_columns(names)
    return k, np.array(poles)


def read_matrix(path: str | os.PathLike) -> Float[np.ndarray, "rows columns"]:
    """Read a covariance matrix: the only two-dimensional array of a file, or a text table."""
    with translate_astropy_errors(path), ExitStack() as resources:
        arrays = [as_float64(array[...], "it") for _, array in open_named_arrays(path, resources)]
        matrices = [array for array in arrays if array.ndim == 2]
        if len(matrices) > 1:
            raise ValueError(f"it must contain one matrix, but contains {len(matrices)}")
        matrix = as_table(matrices[0] if matrices else np.column_stack(arrays), "the matrix")
        if np.allclose(matrix.diagonal(), 1) and np.triu(matrix, 1).any():
            raise ValueError("its diagonal is 1, so it contains correlations and not a covariance")
        return matrix


def read_window(path: str | os.PathLike) -> Window:
    """Read the arrays ``matrix``, ``k`` and ``ells`` of an npz or HDF5 file."""
    with translate_astropy_errors(path), ExitStack() as resources:
        arrays = {str(name).lower(): array for name, array in open_named_arrays(path, resources)}
        if missing := [name for name in Window._fields if name not in arrays]:
            raise ValueError(f"a window needs the arrays matrix, k, ells; {missing[0]} is missing")
        return Window(*(np.array(arrays[name]) for name in Window._fields))
