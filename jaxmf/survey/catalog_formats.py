"""The catalogue formats of surveys whose total weight must be combined from several columns.

DESI's WEIGHT is already the total, and BOSS's randoms have weight 1, so neither needs this.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxmf.fields.files import (
    find_weight_column,
    list_sibling_columns,
    read_weighted_columns,
    require_non_negative_weights,
    resolve_coordinate_columns,
)
from jaxmf.io import Table

_BOSS_WEIGHT_COLUMNS = ("weight_systot", "weight_cp", "weight_noz")
_PATCHY_WEIGHT_COLUMNS = ("veto", "fiber")
# Each column index maps to a name, a range, and whether it holds integers. Randoms lack MSTAR.
_PATCHY_SCHEMA = {
    0: ("RA", 0, 360, False),
    1: ("DEC", -90, 90, False),
    2: ("Z", 0, 2, False),
    -4: ("NBAR", 0, 0.1, False),
    -2: ("VETO", 0, 1, True),
    -1: ("FIBER", 0, 100, True),
}


def read_sky_columns(
    table: Table, columns: Sequence[str] | None, weight: str | None
) -> list[Float[np.ndarray, " rows"]]:
    """Read a table's ra and dec in degrees, its redshifts and its weights."""
    weights, first_names = None, table.names[:3]
    if _has_patchy_shape(table) and [c.lower() for c in columns or first_names] == first_names:
        if not (violation := _find_patchy_violation(table)):
            columns = first_names
            weights = None if weight else np.prod(table.read_columns(table.names[-2:]), axis=0)
        elif not columns:
            raise ValueError(
                f"the table has {len(table.names)} unnamed columns, but is not a Patchy file: "
                f"{violation}; name the columns to use, such as col1 col2 col3, and the weight"
            )
    columns = columns or resolve_coordinate_columns(
        table, ["ra", "dec", table.find_column("redshift") or "z"]
    )
    if weights is None and not weight:
        weights = _combine_weights(table, columns)
    values = read_weighted_columns(
        table, columns, weight if weights is None else "none", ("deg", "deg")
    )
    return values if weights is None else [*values[:3], weights]


def _has_patchy_shape(table: Table) -> bool:
    """Return whether the table has 8 or 7 unnamed columns, like Patchy's galaxies and randoms."""
    column_count = len(table.names)
    return column_count in (7, 8) and table.names == [f"col{n + 1}" for n in range(column_count)]


def _find_patchy_violation(table: Table) -> str | None:
    """Describe the first value that violates `_PATCHY_SCHEMA`, or return None."""
    for index, (name, low, high, is_integer) in _PATCHY_SCHEMA.items():
        column = table.names[index]
        try:
            (values,) = table.read_columns([column])
        except ValueError as error:
            return str(error)
        is_valid = (values >= low) & (values <= high)
        if is_integer:
            is_valid &= values == np.rint(values)
        if not is_valid.all():
            row, expected = is_valid.argmin(), "an integer" if is_integer else "a number"
            return (
                f"its {name}, {column}, is {values[row]:g} in row {row}, but must be {expected} "
                f"from {low} to {high}"
            )
    return None


def _combine_weights(table: Table, columns: Sequence[str]) -> Float[np.ndarray, " rows"] | None:
    """Return BOSS's or Patchy's total weights (arXiv:2501.01698, eqs. 2.2 and 2.4), or None."""
    if find_weight_column(table, columns[0]):
        return None
    siblings = list_sibling_columns(table, columns[0])
    if set(_BOSS_WEIGHT_COLUMNS) <= set(siblings):
        names = [siblings[name] for name in _BOSS_WEIGHT_COLUMNS]
        imaging, collisions, failures = _read_weight_columns(table, columns, names)
        # In BOSS the last two count neighbours. In eBOSS, which has no COMP, they are factors.
        if "comp" not in siblings and (np.modf([collisions, failures])[0] > 0).any():
            raise ValueError(
                "the columns WEIGHT_CP and WEIGHT_NOZ are not integers, as they are in BOSS; "
                "combine the weights into a column 'weight' (eBOSS multiplies all three), or set "
                "the weight to a column name or 'none'"
            )
        weights = imaging * (collisions + failures - 1)
        require_non_negative_weights(weights, "WEIGHT_SYSTOT (WEIGHT_CP + WEIGHT_NOZ - 1)")
        return weights
    if set(_PATCHY_WEIGHT_COLUMNS) <= set(siblings):
        names = [siblings[name] for name in _PATCHY_WEIGHT_COLUMNS]
        return np.prod(_read_weight_columns(table, columns, names), axis=0)
    return None


def _read_weight_columns(
    table: Table, coordinates: Sequence[str], names: Sequence[str]
) -> list[np.ndarray]:
    # Reading a coordinate in the same call checks that the lengths agree.
    columns = table.read_columns([coordinates[0], *names])[1:]
    for name, values in zip(names, columns, strict=True):
        require_non_negative_weights(values, f"column {name!r}")
    return columns
