"""Reader of Cartesian catalogues."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmf._backend.arrays import AnyArray, ArrayLike, as_triple
from jaxmf.fields.box_validation import find_box_error
from jaxmf.fields.catalog import Catalog
from jaxmf.fields.line_of_sight import UNKNOWN_LOS, infer_los
from jaxmf.fields.snapshot import BoxCatalog
from jaxmf.io import Table, open_table, read_attributes, read_hdf5

MOCK_FORMAT = "jaxmf galaxies", 2
_UNNAMED_COLUMNS = ["col1", "col2", "col3"]
_POSITION_ARRAYS = ("positions", "position", "pos", "coordinates", "xyz")


def read_catalog(
    path: str | os.PathLike,
    *,
    columns: Sequence[str] | None = None,
    weight: str | None = None,
    box_size: ArrayLike | None = None,
) -> Catalog:
    """Read a catalogue of Cartesian positions in Mpc/h.

    A mock from `Galaxies.save` keeps its line of sight and its box size.

    Parameters
    ----------
    path
        A FITS, HDF5, ECSV, CSV, plain text, npy or npz file, which may be gzipped. The format is
        detected from the content.
    columns
        The names of the three coordinates, in any letter case. By default they are x, y and z, the
        columns of an array named like ``positions``, or those of a file with exactly three unnamed
        columns.
    weight
        The name of the weight column, or ``"none"`` for weights of 1. By default it is ``weight``,
        if that column exists.
    box_size
        The side lengths of a periodic box in Mpc/h: a scalar or a triple. Positions that do not
        fill it, such as those in other units, and a saved mock of another box raise `ValueError`.
        By default, the box is not checked.
    """
    sides = None if box_size is None else as_triple(box_size, "box_size")
    saved_sides = read_mock_attributes(path).get("box_size")
    with open_table(path) as table:
        if not (sides is None or saved_sides is None or np.allclose(saved_sides, sides, rtol=1e-4)):
            raise ValueError(
                f"its box is {_format_sides(saved_sides)} Mpc/h, not {_format_sides(sides)}; "
                "measure it with its own box size"
            )
        if columns is None:
            array_names = (name for name in _POSITION_ARRAYS if table.find_column(f"{name}/col3"))
            array_name = None if table.find_column("x") else next(array_names, None)
            columns = (
                [f"{array_name}/{name}" for name in _UNNAMED_COLUMNS]
                if array_name
                else resolve_coordinate_columns(table, "xyz")
            )
        *coordinates, weights = read_weighted_columns(table, columns, weight)
        positions = np.stack(coordinates, axis=1)
        catalog = Catalog(positions, weights)
        if saved_sides is not None:
            catalog = BoxCatalog(positions, weights, saved_sides, los=read_los(path))
        catalog.require_finite()
        if sides is not None and (
            error := find_box_error(catalog.positions, catalog.weights, sides)
        ):
            raise ValueError(error)
        return catalog


def read_los(path: str | os.PathLike) -> str | None:
    """Return a saved mock's line of sight. For format version 1, infer it from the satellites."""
    attributes = read_mock_attributes(path)
    if "los" in attributes or not attributes.get("distorted"):
        return attributes.get("los")
    with read_hdf5(path, *MOCK_FORMAT) as file:
        if not all(name in file for name in ("positions", "velocities", "hosts")):
            return UNKNOWN_LOS
        positions, velocities, hosts = file["positions"][:], file["velocities"][:], file["hosts"][:]
    return infer_los(positions, velocities, hosts, attributes["box_size"])


def read_mock_attributes(path: str | os.PathLike) -> dict[str, Any]:
    """Return the attributes that `Galaxies.save` wrote, or an empty dict for any other file."""
    return read_attributes(path, *MOCK_FORMAT)


def _format_sides(sides: AnyArray) -> str:
    return " x ".join(f"{side:g}" for side in sides)


def resolve_coordinate_columns(table: Table, names: Sequence[str]) -> Sequence[str]:
    """Return `names`, or the table's three unnamed columns if it lacks `names`."""
    unnamed = [name for name in table.names if re.fullmatch(r"col\d+", name)]
    return (
        _UNNAMED_COLUMNS
        if unnamed == _UNNAMED_COLUMNS and not table.find_column(names[0])
        else names
    )


def read_weighted_columns(
    table: Table, columns: Sequence[str], weight: str | None, units: Sequence[str] = ()
) -> list[np.ndarray]:
    """Read three coordinates and the weights, which default to 1 if the table has none."""
    if len(columns) != 3 or len(set(columns)) != 3:
        raise ValueError(f"columns must be three different names, not {list(columns)}")
    weight = (
        weight
        or find_weight_column(table, columns[0])
        or _require_no_weight_components(table, columns[0])
    )
    if weight.lower() == "none":
        coordinates = table.read_columns(columns, units)
        return [*coordinates, np.ones(len(coordinates[0]))]
    values = table.read_columns([*columns, weight], units)
    require_non_negative_weights(values[3], f"column {weight!r}")
    return values


def require_non_negative_weights(weights: np.ndarray, source: str) -> None:
    """Raise a `ValueError` that names the first negative weight."""
    if (is_negative := weights < 0).any():
        raise ValueError(
            f"{source} has {is_negative.sum()} negative weights, the first in row "
            f"{is_negative.argmax()}: {weights[is_negative][0]:g}"
        )


def list_sibling_columns(table: Table, coordinate: str) -> dict[str, str]:
    """Map the lower-case short names of the columns in `coordinate`'s group to full names."""
    prefix = _get_group_prefix(table, coordinate)
    full_names = [name for name in table.names if name.startswith(prefix)]
    short_names = [name.removeprefix(prefix).lower() for name in full_names]
    return {
        key: name
        for key, name in zip(short_names, full_names, strict=True)
        if short_names.count(key) == 1
    }


def find_weight_column(table: Table, coordinate: str) -> str | None:
    """Return the name of the weight column in `coordinate`'s group, or None."""
    siblings = list_sibling_columns(table, coordinate)
    # In a table that has v, w is a velocity component.
    names = ("weight", "weights", *(() if "v" in siblings else ("w",)))
    return next((siblings[name] for name in names if name in siblings), None)


def _get_group_prefix(table: Table, coordinate: str) -> str:
    return re.sub(r"[^/]*(/col\d+)?$", "", table.require_column(coordinate), count=1)


def _require_no_weight_components(table: Table, coordinate: str) -> str:
    """Return ``"none"``, or raise `ValueError` if any column resembles a weight component."""
    # FKP weights are for two-point statistics only.
    component_pattern = (
        rf"{re.escape(_get_group_prefix(table, coordinate))}(?i:(?!.*fkp)(.*weight.*|veto|fiber))$"
    )
    if components := [name for name in table.names if re.match(component_pattern, name)]:
        raise ValueError(
            f"it has no one column 'weight', but has {', '.join(components)}; combine them into "
            "that column, or name one as the weight, or 'none'"
        )
    return "none"
