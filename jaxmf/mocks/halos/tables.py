"""Reading of halos from a table in a file."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmf.io import open_table
from jaxmf.mocks.halos.catalog import Halos


def read_halos(
    path: str | os.PathLike,
    *,
    columns: Sequence[str] = ("mass", "x", "y", "z", "vx", "vy", "vz"),
    **box: Any,
) -> Halos:
    """Read halos from any format that `read_catalog` accepts. Their satellites follow NFW profiles.

    If there is a column ``upid`` or ``pid``, as in Rockstar's tables, only the host halos are
    kept, which have the value -1 there.

    Parameters
    ----------
    path
        The file to read.
    columns
        The names of the columns with the mass in Msun/h, the three components of the position in
        Mpc/h, and those of the velocity in km/s.
    **box
        The keywords of `Halos`, of which `box_size`, `z` and `cosmology` are required.
    """
    if len(set(columns)) != 7 or len(columns) != 7:
        raise ValueError(f"columns must be seven different names, not {list(columns)}")
    with open_table(path) as table:
        values = np.stack(table.read_columns(columns), axis=1)
        if parent_column := table.find_column("upid") or table.find_column("pid"):
            values = values[table.read_columns([parent_column])[0] == -1]
            if not len(values):
                raise ValueError(f"the table has no host halo: no row has {parent_column} = -1")
        return Halos(values[:, 0], values[:, 1:4], values[:, 4:], **box)
