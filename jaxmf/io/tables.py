"""Lookup of the numeric columns of a table by name."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from jaxmf.io.formats import (
    NamedArrays,
    open_named_arrays,
    require_host_memory,
    translate_astropy_errors,
)

# Common spellings that Astropy does not parse as angles; it reads "hour" as a time.
_ANGLE_UNITS = dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), "hourangle")
_ANGLE_UNITS |= dict.fromkeys(("rad", "radian", "radians"), "rad")


class Table:
    """The columns of a file. Unnamed columns are ``col1``, ``col2``, and so on.

    A column inside an HDF5 group or one of several FITS tables is ``group/name``, and the columns
    of a named two-dimensional array are ``name/col1``, ... Any unique suffix of a path is accepted.
    """

    def __init__(self, arrays: NamedArrays):
        self._readers: dict[str, Callable[[], Any]] = {}
        self._shape_errors: list[str] = []
        self._row_counts: dict[str, int] = {}
        for position, (name, array) in enumerate(arrays, start=1):
            prefix = f"{name}/" if name else ""
            if array.dtype.names:
                for field in array.dtype.names:
                    read = partial(array.__getitem__, field)
                    self._add_columns(
                        prefix + field, (*array.shape, *array.dtype[field].shape), read
                    )
            else:
                label = name or ("" if array.ndim == 2 else f"col{position}")
                self._add_columns(label, array.shape, partial(array.__getitem__, slice(None)))

    def _add_columns(self, name: str, shape: tuple[int, ...], read: Callable[[], Any]) -> None:
        if len(shape) == 1:
            self._readers[name], self._row_counts[name] = read, shape[0]
        elif name and shape[1:] == (1,):
            self._add_columns(name, shape[:1], lambda: read()[:, 0])
        elif len(shape) == 2 and shape[1] <= 64:
            for axis in range(shape[1]):
                column = f"{name}/col{axis + 1}".lstrip("/")
                self._add_columns(column, shape[:1], partial(lambda axis: read()[:, axis], axis))
        elif not name:
            raise ValueError(f"its array must have one row for each object, not shape {shape}")
        elif shape:
            self._shape_errors.append(f"; {name} has shape {shape}, not one row for each object")

    @property
    def names(self) -> list[str]:
        """The full names of all columns."""
        return list(self._readers)

    def find_column(self, *names: str) -> str | None:
        """Return the full name of the first of `names` that exists, ignoring case, or None."""
        for name in names:
            suffix = f"/{name}".lower()
            matches = [path for path in self.names if f"/{path}".lower().endswith(suffix)]
            if len(matches) > 1:
                raise ValueError(f"{name!r} could be any of {', '.join(matches)}; name one exactly")
            if matches:
                return matches[0]
        return None

    def require_column(self, name: str) -> str:
        """Return a column's full name, or raise `ValueError`. ``col3`` is always the third."""
        name_by_position = {f"col{n}": full_name for n, full_name in enumerate(self.names, start=1)}
        full_name = (
            name
            if name in self._readers
            else self.find_column(name) or name_by_position.get(name.lower())
        )
        if full_name is None:
            listed_names = ", ".join(self.names[:30]) + (", ..." if len(self.names) > 30 else "")
            raise ValueError(
                f"it has no column {name!r}; its columns are: {listed_names or 'none'}"
                + "".join(self._shape_errors[:3])
            )
        return full_name

    def read_columns(
        self, names: Sequence[str], units: Sequence[str | None] = ()
    ) -> list[np.ndarray]:
        """Read columns as float64, with NaN for missing values, and convert them to `units`."""
        # HDF5 and FITS are read lazily, here. Callers stack the columns, which makes a copy.
        row_counts = [self._row_counts[self.require_column(name)] for name in names]
        require_host_memory(16 * sum(row_counts), f"{max(row_counts, default=0):,} rows")
        values = [
            self._read_column(name, units[i] if i < len(units) else None)
            for i, name in enumerate(names)
        ]
        if len({len(column) for column in values}) > 1:
            lengths = [len(column) for column in values]
            raise ValueError(f"the columns {', '.join(names)} differ in length: {lengths}")
        return values

    def _read_column(self, name: str, unit: str | None) -> np.ndarray:
        from astropy.units import Unit

        full_name = self.require_column(name)
        column = self._readers[full_name]()
        values, source_unit = (
            as_float64(column, f"column {full_name!r}"),
            getattr(column, "unit", None),
        )
        if unit and source_unit is not None:
            source_unit = Unit(_ANGLE_UNITS.get(str(source_unit).lower(), source_unit))
            values *= source_unit.to(unit) if source_unit.is_equivalent(unit) else 1
        return values


def as_float64(array: Any, name: str) -> np.ndarray:
    """Convert an array from a file to float64, with NaN for missing values."""
    if array.dtype.kind == "c":
        raise ValueError(f"{name} holds complex numbers")
    try:
        values = np.array(array, dtype=float)
    except ValueError as error:
        value = str(error).split(": ", 1)[-1].removeprefix("np.str_(").removesuffix(")")
        raise ValueError(
            f"{name} holds {value}, which is not a number written like 1234.5"
        ) from error
    values[np.ma.getmaskarray(array)] = np.nan
    return values


@contextmanager
def open_table(path: str | os.PathLike) -> Iterator[Table]:
    """Open a FITS, HDF5, ECSV, CSV, plain text, npy or npz table, which may be gzipped.

    Errors inside the ``with`` block become a `ValueError` that names the file.
    """
    with translate_astropy_errors(path), ExitStack() as resources:
        yield Table(open_named_arrays(path, resources))
