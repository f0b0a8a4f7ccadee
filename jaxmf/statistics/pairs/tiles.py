"""Iteration over the close pairs of two cell lists, in batches of bounded size."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmf._backend.arrays import AnyArray
from jaxmf._backend.loops import materialize, search_sorted, take_rows
from jaxmf._backend.tuning import get_tuning
from jaxmf.statistics.pairs.cells import CellList

State = TypeVar("State")
# Runs are computed for this many steps at once, so that few steps are partly empty.
_RUNS_PER_TILE = 16
_COMPONENT_INDEX = np.arange(4, dtype=np.int32)[:, None, None, None]


class TileSide(NamedTuple):
    """The rows on one side of a batch of tiles. Each pairs with every row of the opposite side.

    The arrays of the two sides broadcast to the pairs, along the axes of `get_pair_axes`.
    """

    rows: Int[Array, "a b c"]  # indices into the cell list
    # x, y and z in the pair's periodic image, then the weight, which is 0 past the end of a run
    values: Float[Array, "4 a b c"]

    def add_by_row(self, sums: Float[Array, " rows"], terms: Float[Array, "_a _b _c"]) -> Array:
        """Add each pair's term to the entry of `sums` for its row. This must be the near side."""
        far_axis = get_pair_axes().far
        return sums.at[self.rows.squeeze(far_axis)].add(terms.sum(far_axis))


class PairAxes(NamedTuple):
    """The axes of an array of pairs."""

    near: int
    far: int
    tile: int


def get_pair_axes() -> PairAxes:
    """Return the axis order that is fastest on the current device."""
    return PairAxes(1, 2, 0) if get_tuning().item_axis == 0 else PairAxes(0, 1, 2)


class _Blocks(NamedTuple):
    """Groups of consecutive rows of one column, with their bounding boxes."""

    first: Int[Array, " blocks"]
    length: Int[Array, " blocks"]
    column: Int[Array, " blocks"]
    low: Float[Array, "3 blocks"]
    high: Float[Array, "3 blocks"]


class _Runs(NamedTuple):
    """The rows of a column that are in range of a block. In a periodic box, runs wrap in z."""

    block_first: Int[Array, " runs"]
    block_length: Int[Array, " runs"]
    column: Int[Array, " runs"]
    column_first: Int[Array, " runs"]
    column_length: Int[Array, " runs"]
    image_x: Int[Array, " runs"]
    image_y: Int[Array, " runs"]
    start: Int[Array, " runs"]  # relative to the column's first row
    length: Int[Array, " runs"]


def fold_over_tiles(
    visit: Callable[[State, TileSide, TileSide], State],
    state: State,
    near: CellList,
    far: CellList,
    *,
    box_size: Float[AnyArray, "3"] | None,
    max_separation: Float[AnyArray, ""],
    shape: tuple[int, int, int],
) -> State:
    """Fold `visit` over tiles that contain every pair closer than `max_separation` exactly once.

    The tiles also contain more distant pairs. `shape` is the number of `near` rows per tile, of
    `far` rows per tile, and of tiles per step. If `near` is `far`, pairs with an earlier column are
    omitted.
    """
    near_row_count, far_row_count, tiles_per_step = shape
    blocks = _build_blocks(near, near_row_count)
    # Pad the range, so that rounding drops no pair: only its separation decides whether it counts.
    scale = jnp.abs(far.corner).max() + (far.cell_size * far.shape).max() + max_separation
    max_separation = max_separation + 8 * jnp.finfo(scale.dtype).eps * scale

    first_column, last_column = _find_columns_in_range(
        blocks, far, max_separation, box_size is not None
    )
    spans = jnp.maximum(last_column - first_column + 1, 0)
    runs_per_block = jnp.where(blocks.length > 0, spans[0] * spans[1], 0)
    run_ends = jnp.cumsum(runs_per_block, dtype=jnp.uint32)
    batch_offsets = jnp.arange(_RUNS_PER_TILE * tiles_per_step, dtype=jnp.uint32)
    # Reduce the batch size if the runs are so long that their tile indices could overflow 32 bits.
    max_tiles_per_run = 3 * far.get_column_ranges(_list_columns(far))[1].max() // far_row_count + 1
    batch_size = jnp.minimum(len(batch_offsets), 2**30 // max_tiles_per_run).astype(jnp.uint32)

    def visit_runs(batch_index: Array, state: State) -> State:
        item_indices = jnp.where(
            batch_offsets < batch_size, batch_index * batch_size + batch_offsets, run_ends[-1]
        )
        block, rank, exists = materialize(lambda: _locate_in_groups(run_ends, item_indices))

        def find_lattice_coordinates() -> tuple[Array, Array]:
            stride = jnp.maximum(take_rows(spans[1], block), 1)
            x, y = (take_rows(first, block) for first in first_column)
            return x + jax.lax.div(rank, stride), y + jax.lax.rem(rank, stride)

        lattice = materialize(find_lattice_coordinates)
        runs = materialize(
            lambda: _build_runs(blocks, block, lattice, far, max_separation, box_size is not None)
        )
        if near is far:
            exists &= runs.column >= take_rows(blocks.column, block)
        tile_ends = jnp.cumsum(
            jnp.where(exists, -(-runs.length // far_row_count), 0), dtype=jnp.uint32
        )

        def select_tiles(step: Array) -> _Runs:
            item_indices = step * tiles_per_step + jnp.arange(tiles_per_step, dtype=jnp.uint32)
            run, rank, exists = materialize(lambda: _locate_in_groups(tile_ends, item_indices))
            selected = jax.tree.map(lambda values: take_rows(values, run), runs)
            length = jnp.where(exists, selected.length - rank * far_row_count, 0)
            return selected._replace(start=selected.start + rank * far_row_count, length=length)

        def visit_tiles(step: Array, state: State) -> State:
            selected = materialize(lambda: select_tiles(step))
            selected = jax.tree.map(
                lambda values: _expand_along_axis(values, get_pair_axes().tile), selected
            )
            near_side = _read_near_side(near, selected, near_row_count)
            return visit(state, near_side, _read_far_side(far, selected, far_row_count, box_size))

        return _loop_over_batches(visit_tiles, tile_ends[-1], tiles_per_step, state)

    return _loop_over_batches(visit_runs, run_ends[-1], batch_size, state)


def _loop_over_batches(
    body: Callable[[Array, State], State], item_count: Array, batch_size: Any, state: State
) -> State:
    return jax.lax.fori_loop(
        jnp.uint32(0), (item_count + (batch_size - 1)) // batch_size, body, state
    )


def _locate_in_groups(group_ends: Array, item_indices: Array) -> tuple[Array, Array, Array]:
    """Return each item's group, its rank within the group, and whether its index is in range."""
    group = search_sorted(group_ends, item_indices, side="right").astype(jnp.int32)
    exists, group = group < len(group_ends), jnp.minimum(group, len(group_ends) - 1)
    start = jnp.where(group > 0, take_rows(group_ends, jnp.maximum(group - 1, 0)), 0)
    return group, jnp.where(exists, item_indices - start, 0).astype(jnp.int32), exists


def _list_columns(cells: CellList) -> Array:
    return jnp.arange(CellList.get_max_column_count(len(cells.rows)), dtype=jnp.int32)


def _build_blocks(cells: CellList, near_row_count: int) -> _Blocks:
    row_count = len(cells.rows)
    columns = _list_columns(cells)
    starts, lengths = cells.get_column_ranges(columns)
    ends = jnp.cumsum(-(-lengths // near_row_count), dtype=jnp.int32)
    column, rank, exists = _locate_in_groups(
        ends, jnp.arange(row_count // near_row_count + len(columns), dtype=jnp.int32)
    )
    first = take_rows(starts, column) + rank * near_row_count
    length = jnp.where(
        exists, jnp.minimum(take_rows(lengths, column) - rank * near_row_count, near_row_count), 0
    )
    member_rows = first[None] + jnp.minimum(jnp.arange(near_row_count)[:, None], length[None] - 1)
    coordinates = cells.values[:3, jnp.clip(member_rows, 0, row_count - 1)]
    return _Blocks(first, length, column, coordinates.min(axis=1), coordinates.max(axis=1))


def _find_cell_on_axis(axis: int, coordinates: Array, cells: CellList, periodic: bool) -> Array:
    """Return each coordinate's cell index, which extends into the adjacent periodic images."""
    side = cells.shape[axis]
    cell = jnp.floor((coordinates - cells.corner[axis]) / cells.cell_size[axis])
    cell = jnp.clip(cell, -side, 2 * side - 1) if periodic else jnp.clip(cell, 0, side - 1)
    return cell.astype(jnp.int32)


def _find_columns_in_range(
    blocks: _Blocks, far: CellList, max_separation: Array, periodic: bool
) -> tuple[Array, Array]:
    first = [
        _find_cell_on_axis(axis, blocks.low[axis] - max_separation, far, periodic)
        for axis in (0, 1)
    ]
    last = [
        _find_cell_on_axis(axis, blocks.high[axis] + max_separation, far, periodic)
        for axis in (0, 1)
    ]
    return jnp.stack(first), jnp.stack(last)


def _build_runs(
    blocks: _Blocks,
    block: Array,
    lattice: tuple,
    far: CellList,
    max_separation: Array,
    periodic: bool,
) -> _Runs:
    def find_image(cell: Array, axis: int) -> Array:
        return (cell >= far.shape[axis]).astype(jnp.int32) - (cell < 0)

    def compute_gap(axis: int) -> Array:
        start = far.corner[axis] + lattice[axis] * far.cell_size[axis]
        after = start - take_rows(blocks.high[axis], block)
        before = take_rows(blocks.low[axis], block) - start - far.cell_size[axis]
        return jnp.maximum(jnp.maximum(after, before), 0)

    def find_z_cell_range() -> tuple[Array, Array, Array]:
        depth_squared = max_separation**2 - compute_gap(0) ** 2 - compute_gap(1) ** 2
        depth = jnp.sqrt(jnp.maximum(depth_squared, 0))
        first = _find_cell_on_axis(2, take_rows(blocks.low[2], block) - depth, far, periodic)
        end = _find_cell_on_axis(2, take_rows(blocks.high[2], block) + depth, far, periodic) + 1
        x, y = (
            lattice[axis] - find_image(lattice[axis], axis) * far.shape[axis] for axis in (0, 1)
        )
        return x * far.shape[1] + y, first, jnp.where(depth_squared > 0, end, first)

    column, *z_cell_range = materialize(find_z_cell_range)
    first_row, row_count = materialize(lambda: far.get_column_ranges(column))

    def count_rows_below(z_cell: Array) -> Array:
        image_z = find_image(z_cell, 2)
        return (
            take_rows(far.starts, (column - image_z) * far.shape[2] + z_cell)
            - first_row
            + image_z * row_count
        )

    start, end = map(count_rows_below, z_cell_range)
    block_rows = take_rows(blocks.first, block), take_rows(blocks.length, block)
    images = find_image(lattice[0], 0), find_image(lattice[1], 1)
    return _Runs(*block_rows, column, first_row, row_count, *images, start, end - start)


def _expand_along_axis(values: Array, axis: int) -> Array:
    """Reshape a vector to lie along `axis` of an array of pairs."""
    return jnp.expand_dims(values, [other for other in range(3) if other != axis])


def _read_near_side(cells: CellList, runs: _Runs, near_row_count: int) -> TileSide:
    rank = _expand_along_axis(jnp.arange(near_row_count, dtype=jnp.int32), get_pair_axes().near)
    is_present = rank < runs.block_length
    index = jnp.minimum(runs.block_first + rank, len(cells.rows) - 1)
    return TileSide(index, materialize(lambda: _read_values(cells, index, is_present)))


def _read_far_side(
    cells: CellList, runs: _Runs, far_row_count: int, box_size: AnyArray | None
) -> TileSide:
    rank = _expand_along_axis(jnp.arange(far_row_count, dtype=jnp.int32), get_pair_axes().far)
    is_present = rank < runs.length
    offset, row_count = runs.start + rank, runs.column_length
    image_z = ((offset >= row_count).astype(jnp.int32) - (offset < 0)) * (box_size is not None)
    index = jnp.clip(runs.column_first + offset - image_z * row_count, 0, len(cells.rows) - 1)

    def read_wrapped_values() -> Array:
        values = _read_values(cells, index, is_present)
        if box_size is None:
            return values
        image_xy = jnp.where(_COMPONENT_INDEX == 0, runs.image_x[None], runs.image_y[None])
        image = jnp.where(_COMPONENT_INDEX == 2, image_z[None], image_xy)
        return values + image * jnp.append(box_size, 0).reshape(_COMPONENT_INDEX.shape)

    return TileSide(index, materialize(read_wrapped_values))


def _read_values(cells: CellList, index: Array, is_present: Array) -> Float[Array, "4 a b c"]:
    values = take_rows(cells.values.ravel(), index[None] + _COMPONENT_INDEX * len(cells.rows))
    return jnp.where((_COMPONENT_INDEX < 3) | is_present[None], values, 0)
