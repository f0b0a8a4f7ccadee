"""A cell list sorted by column, so that a point's neighbours are a few contiguous row ranges."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmf._backend.arrays import AnyArray
from jaxmf._backend.loops import take_rows

# Columns narrower than this fraction of `max_separation` cost more in look-ups than they save in
# pairs.
_MIN_WIDTH_FRACTION = 1 / 8
_CELLS_PER_ROW = 2
_MAX_DENSITY_GRID_SIDE = 32


class CellList(eqx.Module):
    """Catalogue rows sorted by their (x, y) column, and by their z cell within it.

    Only the row count determines array shapes. The lattice adapts to the data, also under `jit`.

    Parameters
    ----------
    positions, weights
        The rows to sort.
    is_included
        Which rows to assign to cells. The others are sorted last and belong to no cell.
    box_size
        The side lengths of a periodic box, into which positions are wrapped, or None.
    max_separation
        The largest separation that will be queried.
    rows_per_cube
        The target number of rows in a cube whose side is the column width.
    """

    rows: Int[Array, " rows"]  # the original index of each sorted row
    values: Float[Array, "4 rows"]  # x, y, z and the weight
    starts: Int[Array, " cells"]  # the first row of each cell, then the included row count
    corner: Float[Array, "3"]
    cell_size: Float[Array, "3"]
    shape: Int[Array, "3"]

    def __init__(
        self,
        positions: Float[AnyArray, "rows 3"],
        weights: Float[AnyArray, " rows"],
        is_included: Bool[AnyArray, " rows"],
        box_size: Float[AnyArray, "3"] | None,
        max_separation: Float[AnyArray, ""],
        rows_per_cube: float,
    ):
        points = jnp.where(is_included[None], jnp.asarray(positions, float).T, 0)
        if box_size is None:
            first_point = points[:, is_included.argmax(), None]
            points = jnp.where(is_included[None], points, first_point)
            self.corner = points.min(axis=1)
            sides = jnp.maximum(
                points.max(axis=1) - self.corner, max_separation * _MIN_WIDTH_FRACTION
            )
        else:
            sides = jnp.asarray(box_size, float)
            self.corner, points = jnp.zeros_like(sides), points % sides[:, None]
        offsets = points - self.corner[:, None]

        cell_count = _CELLS_PER_ROW * len(is_included)
        width = jnp.cbrt(rows_per_cube * _estimate_volume_per_row(offsets, is_included, sides))
        width = jnp.maximum(width, max_separation * _MIN_WIDTH_FRACTION)
        max_column_count = self.get_max_column_count(len(is_included))
        width = jnp.maximum(width, jnp.sqrt(sides[0] * sides[1] / max_column_count))
        x_count = jnp.clip(sides[0] / width, 1, max_column_count).astype(jnp.int32)
        y_count = jnp.clip(sides[1] / width, 1, max_column_count // x_count).astype(jnp.int32)
        self.shape = jnp.stack([x_count, y_count, cell_count // (x_count * y_count)])
        self.cell_size = sides / self.shape

        cell = _compute_flat_index(offsets / self.cell_size[:, None], self.shape)
        cell = jnp.where(is_included, cell, cell_count)
        occupancy = jnp.zeros(cell_count + 1, jnp.int32).at[cell + 1].add(1, mode="drop")
        self.starts = jnp.cumsum(occupancy, dtype=jnp.int32)
        rows = jnp.arange(len(is_included), dtype=jnp.int32)
        self.rows = jax.lax.sort((cell, rows), is_stable=False)[1]
        values = jnp.concatenate([points, jnp.where(is_included, weights, 0)[None]])
        self.values = values[:, self.rows]

    @staticmethod
    def get_max_column_count(row_count: int) -> int:
        """Return a static upper bound on the number of columns."""
        return max(row_count // 8, 1)

    def get_column_ranges(self, column: Int[Array, "*shape"]) -> tuple[Array, Array]:
        """Return each column's first row and row count. Columns past the last one are empty."""
        first, end = (
            take_rows(
                self.starts, jnp.minimum(index, self.shape[0] * self.shape[1]) * self.shape[2]
            )
            for index in (column, column + 1)
        )
        return first, end - first


def _compute_flat_index(
    coordinates: Float[Array, "3 rows"], shape: Int[Array, "3"]
) -> Int[Array, " rows"]:
    x, y, z = jnp.clip(coordinates.astype(jnp.int32), 0, shape[:, None] - 1)
    return (x * shape[1] + y) * shape[2] + z


def _estimate_volume_per_row(
    offsets: Array, is_included: AnyArray, sides: Array
) -> Float[Array, ""]:
    """Estimate the inverse density around a typical row; a survey fills little of its box."""
    side = min(_MAX_DENSITY_GRID_SIDE, max(round((len(is_included) / 8) ** (1 / 3)), 1))
    cell = _compute_flat_index(offsets * (side / sides)[:, None], jnp.full(3, side, jnp.int32))
    counts = jnp.zeros(side**3, sides.dtype).at[cell].add(is_included.astype(sides.dtype))
    pair_count = jnp.maximum(jnp.sum(counts * (counts - 1)), 1)
    return sides.prod() / side**3 * counts.sum() / pair_count
