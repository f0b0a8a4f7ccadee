"""Sums of pair weights in cells of (s, mu)."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmf._backend.arrays import AnyArray
from jaxmf._backend.loops import materialize, materialize_on_cpu, take_rows
from jaxmf.statistics.histogram import compute_parallel_histogram, skip_unneeded_terms
from jaxmf.statistics.pairs.cells import CellList
from jaxmf.statistics.pairs.tiles import TileSide, fold_over_tiles
from jaxmf.statistics.shells import Shells


class _TileShape(NamedTuple):
    near_row_count: int
    far_row_count: int
    rows_per_cube: int  # for the near side's `CellList`


_SQUARE_TILE = _TileShape(16, 16, 12)
# A block of a sparse catalogue has many neighbours in a dense one, so it has few rows.
_FLAT_TILE = _TileShape(4, 32, 4)


class _PairBatch(NamedTuple):
    """The pairs of one loop iteration, along the axes of `get_pair_axes`."""

    squared_separation: Float[Array, "a b c"]
    mu_bin: Int[Array, "a b c"]
    weights: Float[Array, "a b c"]


class PairBins(eqx.Module):
    """The geometry of a pair count, and its cells of (s, mu)."""

    s_edges: Float[AnyArray, " edges"]
    box_size: Float[AnyArray, "3"] | None
    mu_bins: int = eqx.field(static=True)
    axis: int | None = eqx.field(static=True)  # the line of sight; None for pair midpoints
    pairs_per_step: int = eqx.field(static=True)  # the most pairs held in memory at once

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of s and mu bins."""
        return self.s_edges.shape[-1] - 1, self.mu_bins

    def slice_s_bins(self, start: int, stop: int | None) -> "PairBins":
        """Return a copy with only the s bins from index `start` up to, but excluding, `stop`."""
        edges = self.s_edges[start : None if stop is None else stop + 1]
        return dataclasses.replace(self, s_edges=edges)

    def build_cell_list(
        self,
        positions: AnyArray,
        weights: AnyArray,
        rows_per_cube: int = _SQUARE_TILE.rows_per_cube,
    ) -> CellList:
        """Build a `CellList` of the rows with finite positions and non-zero weights."""
        is_included = jnp.isfinite(positions).all(axis=1) & (weights != 0)
        return CellList(
            positions, weights, is_included, self.box_size, self.s_edges[-1], rows_per_cube
        )


class PairSumInputs(eqx.Module):
    """The inputs of a pair sum, except the two arrays in which it is linear."""

    bins: PairBins
    near: Float[AnyArray, "near 3"]
    far: Float[AnyArray, "far 3"]
    far_cells: CellList | None  # precomputed, including the far weights
    is_same_catalog: bool = eqx.field(static=True)  # if true, self-pairs are excluded

    def drop_cell_list(self) -> "PairSumInputs":
        return dataclasses.replace(self, far_cells=None)

    def swap_sides(self) -> "PairSumInputs":
        return PairSumInputs(self.bins, self.far, self.near, None, self.is_same_catalog)


def sum_by_cell(
    inputs: PairSumInputs,
    near_weights: Float[Array, " near"] | None,
    far_weights: Float[Array, " far"],
) -> Float[Array, "s mu"]:
    """Sum the products of weights in each cell of (s, mu).

    If `near_weights` is None, both sides are the far catalogue, and symmetry halves the work.
    """
    mu_bins = inputs.bins.mu_bins
    cell_count = (inputs.bins.shape[0] + 2) * mu_bins

    def accumulate(state: tuple, _: TileSide, find_cell: Callable, pairs: _PairBatch) -> tuple:
        def compute_terms(
            squared_separation: Array, mu_bin: Array, weights: Array
        ) -> tuple[Array, Array]:
            cell = find_cell(squared_separation, mu_bin)
            is_in_range = (cell >= mu_bins) & (cell < cell_count - mu_bins)
            return skip_unneeded_terms(is_in_range & (weights != 0), cell), weights

        sums = compute_parallel_histogram(compute_terms, pairs, cell_count, far_weights.dtype)
        # Kahan summation, because the float32 rounding error would exceed the Poisson error.
        total, compensation = state
        addend = sums + compensation
        return total + addend, addend - (jax.lax.optimization_barrier(total + addend) - total)

    zeros = jnp.zeros(cell_count, far_weights.dtype)
    (total, _), _ = _fold_over_pairs(accumulate, (zeros, zeros), inputs, near_weights, far_weights)
    counts = total.reshape(-1, mu_bins)[1:-1]
    return counts + counts[:, ::-1] if near_weights is None else counts


def sum_by_row(
    inputs: PairSumInputs, factors: Float[Array, "s mu"], far_weights: Float[Array, " far"]
) -> Float[Array, " near"]:
    """For each near row, sum its neighbours' weights times the `factors` of the pairs' cells."""
    table = jnp.pad(factors, ((1, 1), (0, 0))).ravel()

    def accumulate(sums: Array, side: TileSide, find_cell: Callable, pairs: _PairBatch) -> Array:
        factors = take_rows(table, find_cell(pairs.squared_separation, pairs.mu_bin))
        return side.add_by_row(sums, factors * pairs.weights)

    zeros = jnp.zeros(len(inputs.near), far_weights.dtype)
    sums, near = _fold_over_pairs(accumulate, zeros, inputs, zeros + 1, far_weights)
    return zeros.at[near.rows].set(sums)


def _fold_over_pairs(
    accumulate: Callable,
    state: Any,
    inputs: PairSumInputs,
    near_weights: Array | None,
    far_weights: Array,
) -> tuple[Any, CellList]:
    """Fold ``accumulate(state, near_side, find_cell, pairs)`` over all batches of pairs.

    `find_cell` indexes a table with an underflow and an overflow bin of s, for pairs out of range.
    """
    bins, shells = inputs.bins, Shells(inputs.bins.s_edges)
    tile = _FLAT_TILE if len(inputs.far) >= 4 * len(inputs.near) else _SQUARE_TILE
    near = far = inputs.far_cells or bins.build_cell_list(inputs.far, far_weights)
    if near_weights is not None:
        near = bins.build_cell_list(inputs.near, near_weights, tile.rows_per_cube)
    tiles_per_step = max(
        min(bins.pairs_per_step // (tile.near_row_count * tile.far_row_count), len(inputs.near)), 1
    )

    def find_cell(squared_separation: Array, mu_bin: Array) -> Array:
        return shells.index(squared_separation) * bins.mu_bins + mu_bin

    def multiply_weights(near_side: TileSide, far_side: TileSide) -> Array:
        product = near_side.values[3] * far_side.values[3]
        if near_weights is None:
            near_rows, far_rows = materialize_on_cpu(lambda: (near_side.rows, far_side.rows))
            return jnp.where(near_rows < far_rows, product, 0)
        if inputs.is_same_catalog:
            near_rows, far_rows = materialize(
                lambda: (take_rows(near.rows, near_side.rows), take_rows(far.rows, far_side.rows))
            )
            return jnp.where(near_rows != far_rows, product, 0)
        return product

    def visit_tiles(state: Any, near_side: TileSide, far_side: TileSide) -> Any:
        stages = (_compute_squared_separation, partial(_compute_mu_bin, bins), multiply_weights)
        arrays = (materialize_on_cpu(partial(stage, near_side, far_side)) for stage in stages)
        return accumulate(state, near_side, find_cell, _PairBatch(*arrays))

    shape = (tile.near_row_count, tile.far_row_count, tiles_per_step)
    geometry: dict[str, Any] = {"box_size": bins.box_size, "max_separation": bins.s_edges[-1]}
    return fold_over_tiles(visit_tiles, state, near, far, shape=shape, **geometry), near


def _compute_squared_separation(near_side: TileSide, far_side: TileSide) -> Float[Array, "a b c"]:
    x, y, z = (far_side.values[axis] - near_side.values[axis] for axis in range(3))
    return x * x + y * y + z * z


def _compute_mu_bin(bins: PairBins, near_side: TileSide, far_side: TileSide) -> Int[Array, "a b c"]:
    endpoints = [(near_side.values[axis], far_side.values[axis]) for axis in range(3)]
    x, y, z = separation = [end - start for start, end in endpoints]
    squared_separation = _compute_squared_separation(near_side, far_side)
    if bins.axis is None:
        u, v, w = (end + start for start, end in endpoints)
        projection = x * u + y * v + z * w
        squared_norm = squared_separation * (u * u + v * v + w * w)
    else:
        projection, squared_norm = separation[bins.axis], squared_separation
    # Coincident points have mu = 0.
    bin_coordinate = (projection / jnp.sqrt(squared_norm + 1e-36) + 1) * (bins.mu_bins / 2)
    bin_coordinate = jnp.where(bin_coordinate < bins.mu_bins - 1, bin_coordinate, bins.mu_bins - 1)
    bin_coordinate = jnp.where(bin_coordinate > 0, bin_coordinate, 0)
    return bin_coordinate.astype(jnp.int16 if bins.mu_bins < 2**15 else jnp.int32)
