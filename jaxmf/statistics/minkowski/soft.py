"""The smooth-threshold estimator, which weights each element by a sigmoid of its owner's value.

The sigmoid is approximated by a quadratic spline on bins whose width is a ninth of the softness.
Three moments per bin then determine every curve, with a derivative that is continuous and exact.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt16

from jaxmf._backend.loops import materialize_on_cpu, search_sorted, take_rows, vmap_in_groups
from jaxmf.statistics.histogram import (
    compute_histogram,
    compute_parallel_histogram,
    skip_unneeded_terms,
)
from jaxmf.statistics.minkowski import crofton
from jaxmf.statistics.minkowski.bins import BinLookup
from jaxmf.statistics.minkowski.tiles import Tiling

_BINS_PER_SOFTNESS = 9
# At this many bins from a threshold, the sigmoid is within 3e-6 of 0 or 1.
_SIGMOID_RANGE_BINS = 13 * _BINS_PER_SOFTNESS
_MARGIN_BINS = _SIGMOID_RANGE_BINS + 2
# Sufficient for 380 thresholds at any spacing, or for any number that spans at most 10,000 times
# the softness.
_MAX_BINS = 91_000
# Sufficient for a typical softness, and much faster to clear and sum for every tile.
_SMALL_TABLE_BINS = 4096


class _BinAxis(eqx.Module):
    """The map from field values to bins. Gaps between thresholds are compressed if necessary."""

    bin_count: int = eqx.field(static=True)
    bin_width: Float[Array, ""]
    thresholds: Float[Array, " thresholds"]  # sorted
    threshold_positions: Float[Array, " thresholds"]  # in units of bins
    is_linear: Bool[Array, ""]
    midpoints: BinLookup

    def __init__(self, thresholds: Float[Array, " thresholds"], softness: Float[Array, ""]):
        self.bin_count = min(max(2 * _MARGIN_BINS * len(thresholds) + 4, 1024), _MAX_BINS)
        self.bin_width = softness / _BINS_PER_SOFTNESS
        self.thresholds = jnp.sort(thresholds)
        linear_positions = (self.thresholds - self.thresholds[0]) / self.bin_width
        gaps = jnp.minimum(jnp.diff(self.thresholds) / self.bin_width, 2 * _MARGIN_BINS)
        self.is_linear = self.has_capacity_for(_MARGIN_BINS + linear_positions[-1])
        compressed_positions = jnp.cumulative_sum(gaps, include_initial=True)
        self.threshold_positions = _MARGIN_BINS + jnp.where(
            self.is_linear, linear_positions, compressed_positions
        )
        self.midpoints = BinLookup(
            jnp.append((self.thresholds[:-1] + self.thresholds[1:]) / 2, jnp.inf)
        )

    def has_capacity_for(self, position: Float[Array, ""]) -> Bool[Array, ""]:
        """Return whether the margin above `position` leaves a bin for non-finite values."""
        return position + _MARGIN_BINS <= self.bin_count - 2

    @property
    def non_finite_index(self) -> Int[Array, ""]:
        """The bin of non-finite values, which is the last bin in use."""
        return jnp.clip(
            (self.threshold_positions[-1] + _MARGIN_BINS).astype(jnp.int32) + 1,
            1,
            self.bin_count - 1,
        )

    def compute_position(self, values: Float[Array, " voxels"]) -> Float[Array, " voxels"]:
        def map_linearly() -> Array:
            return _MARGIN_BINS + (values - self.thresholds[0]) / self.bin_width

        def map_from_nearest_threshold() -> Array:
            # Duplicate midpoints bound no interval, so look up the threshold in each interval.
            threshold_index = search_sorted(self.thresholds, self.midpoints.edges, side="right") - 1
            interval = self.midpoints.index(lambda: values).astype(jnp.int32)
            offset = (
                values - take_rows(self.thresholds[threshold_index], interval)
            ) / self.bin_width
            nearest_position = take_rows(self.threshold_positions[threshold_index], interval)
            return nearest_position + jnp.clip(offset, -_MARGIN_BINS, _MARGIN_BINS)

        position = jax.lax.cond(self.is_linear, map_linearly, map_from_nearest_threshold)
        non_finite_index = self.non_finite_index
        return jnp.where(
            jnp.isfinite(values),
            jnp.where(position > 0, jnp.minimum(position, non_finite_index - 1), 0),
            non_finite_index,
        )


class _MomentInputs(NamedTuple):
    field: Array
    cell_size: Array
    mask: Array | None
    axis: _BinAxis
    codes: UInt16[Array, "tiles voxels"] | None = None  # cached for derivatives only


class _TileLayout(NamedTuple):
    periodic: bool
    tile_voxels: int


def compute_soft_sums(
    field: Float[Array, "x y z"],
    cell_size: Float[Array, "3"],
    thresholds: Float[Array, " thresholds"],
    softness: Float[Array, ""],
    mask: Bool[Array, "x y z"] | None,
    periodic: bool,
    tile_voxels: int,
) -> tuple[Float[Array, "thresholds 4"], Int[Array, ""], Bool[Array, ""]]:
    """Return the functionals summed over valid blocks, the block count, and a validity flag."""
    fixed_thresholds, fixed_softness = jax.lax.stop_gradient((thresholds, softness))
    axis = _BinAxis(fixed_thresholds, fixed_softness)
    moments, counts = _compute_moments(
        _MomentInputs(field, cell_size, mask, axis), layout=_TileLayout(periodic, tile_voxels)
    )
    cumulative_counts = jax.lax.cumsum(counts, axis=1, reverse=True)
    zeroth_moments = jnp.stack(crofton.convert_counts_to_functionals(counts, cell_size))
    moments = jnp.concatenate([zeroth_moments, moments]).reshape(3, 4, axis.bin_count)

    positions = axis.threshold_positions[search_sorted(axis.thresholds, fixed_thresholds)][:, None]
    nearby_bins = (
        positions.astype(jnp.int32)
        + jnp.arange(-_SIGMOID_RANGE_BINS - 1, _SIGMOID_RANGE_BINS + 2)[None]
    )
    centres = (nearby_bins - positions + 0.5) * axis.bin_width
    centres -= (thresholds - fixed_thresholds)[:, None]
    polynomials = _compute_sigmoid_spline(centres / softness, axis.bin_width / softness)
    sums = jnp.sum(polynomials[:, None] * moments[..., nearby_bins[:, 1:-1]], axis=(0, 3))
    sums += jnp.stack(
        crofton.convert_counts_to_functionals(cumulative_counts[:, nearby_bins[:, -1]], cell_size)
    )
    is_valid = jnp.all(counts[:, axis.non_finite_index] == 0)
    is_valid &= axis.has_capacity_for(axis.threshold_positions[-1])
    return sums.T, cumulative_counts[0, 0], is_valid & (softness > 0)


def _compute_sigmoid_spline(
    centres: Float[Array, "thresholds centres"], step: Float[Array, ""]
) -> Float[Array, "3 thresholds bins"]:
    """Return the coefficients of 1, u and u^2 in the interior bins, for u from -1/2 to 1/2."""
    value = jax.nn.sigmoid(centres)
    # Subtracting the curvature term compensates for the B-spline's smoothing.
    control = value - step**2 / 8 * value * (1 - value) * (1 - 2 * value)
    previous, current, following = control[:, :-2], control[:, 1:-1], control[:, 2:]
    second_difference = previous - 2 * current + following
    return jnp.stack(
        [current + second_difference / 8, (following - previous) / 2, second_difference / 2]
    )


def _encode_tile(
    inputs: _MomentInputs, layout: _TileLayout, start: Array
) -> UInt16[Array, " voxels"]:
    tiling = Tiling.build_contiguous(inputs.field.shape, layout.tile_voxels)
    lines = tiling.read_lines(jax.lax.stop_gradient(inputs.field), start)
    ranks = jnp.where(jnp.isfinite(lines), lines, jnp.inf)
    return crofton.encode_ownership(ranks, jnp.inf, inputs.mask, layout.periodic, tiling, start)


def _scan_tiles(
    inputs: _MomentInputs, layout: _TileLayout, accumulate: Callable, initial_sums: Any
) -> Any:
    """Fold ``accumulate(sums, values, position, codes)`` over the tiles of the field."""

    @jax.checkpoint
    def add_tile(sums: Any, tile: tuple) -> tuple[Any, None]:
        start, values, codes = tile
        codes = _encode_tile(inputs, layout, start) if codes is None else codes
        position = materialize_on_cpu(
            lambda: inputs.axis.compute_position(jax.lax.stop_gradient(values))
        )
        return accumulate(sums, values, position, codes), None

    starts = Tiling.build_contiguous(inputs.field.shape, layout.tile_voxels).tile_starts
    tiles = starts, inputs.field.reshape(len(starts), -1), inputs.codes
    return jax.lax.scan(add_tile, initial_sums, tiles)[0]


def _split_position(position: Array) -> tuple[Int[Array, " voxels"], Float[Array, " voxels"]]:
    """Split `position` into a bin index and the offset u from the bin's centre."""
    return position.astype(jnp.int32), position - jnp.floor(position) - 0.5


def _compute_moment_columns(weights: list[Array], u: Array) -> list[Array]:
    """Return W0 to W3 times u, followed by W0 to W3 times u^2."""
    return [weight * power for power in (u, u * u) for weight in weights]


@eqx.filter_custom_jvp
def _compute_moments(
    inputs: _MomentInputs, *, layout: _TileLayout
) -> tuple[Float[Array, "8 bins"], Int[Array, "8 bins"]]:
    """Return the first and second moments of each bin, and its exact counts."""

    def compute_terms(cell_size: Array, position: Array, codes: Array) -> tuple[Array, Array]:
        index, u = _split_position(position)
        columns = _compute_moment_columns(
            crofton.convert_counts_to_functionals(crofton.decode_count_columns(codes), cell_size), u
        )
        # `where` interleaves the columns twice as fast as `stack`.
        rows = columns[0][:, None]
        for lane, column in enumerate(columns[1:], start=1):
            rows = jnp.where(jnp.arange(8)[None] == lane, column[:, None], rows)
        return skip_unneeded_terms(codes != 0, index), rows

    def fill_tables(bin_count: int, inputs: _MomentInputs) -> tuple:
        def accumulate(sums: tuple, _: Array, position: Array, codes: Array) -> tuple:
            compute_tile_terms = partial(compute_terms, inputs.cell_size)
            moments = compute_parallel_histogram(
                compute_tile_terms, (position, codes), bin_count, position.dtype
            )
            counts = crofton.sum_counts_by_bin(position.astype(jnp.int32), codes, bin_count)
            return sums[0] + moments, sums[1] + counts

        initial_sums = (
            jnp.zeros((bin_count, 8), inputs.field.dtype),
            jnp.zeros((bin_count, 8), jnp.int32),
        )
        sums = _scan_tiles(inputs, layout, accumulate, initial_sums)
        return tuple(
            jnp.pad(table, ((0, inputs.axis.bin_count - bin_count), (0, 0))) for table in sums
        )

    def sum_by_row(inputs: _MomentInputs) -> tuple:
        if inputs.axis.bin_count <= _SMALL_TABLE_BINS or inputs.field.size <= layout.tile_voxels:
            return fill_tables(inputs.axis.bin_count, inputs)
        branches = (
            partial(fill_tables, bin_count)
            for bin_count in (_SMALL_TABLE_BINS, inputs.axis.bin_count)
        )
        return jax.lax.cond(inputs.axis.non_finite_index < _SMALL_TABLE_BINS, *branches, inputs)

    moments, counts = vmap_in_groups(sum_by_row, layout.tile_voxels // inputs.field.size)(inputs)
    return moments.T, counts.T


@_compute_moments.def_jvp
def _compute_moments_jvp(primals: tuple, tangents: tuple, *, layout: _TileLayout) -> tuple:
    """Differentiate the sums column by column, so that the transpose is one loop of gathers."""
    (inputs,), (tangent,) = primals, tangents
    bin_count, codes = inputs.axis.bin_count, inputs.codes
    if codes is None:
        starts = Tiling.build_contiguous(inputs.field.shape, layout.tile_voxels).tile_starts
        codes = jax.lax.map(partial(_encode_tile, inputs, layout), starts)

    def sum_by_column(inputs: _MomentInputs) -> Array:
        def accumulate(sums: list, values: Array, position: Array, codes: Array) -> list:
            index, u = materialize_on_cpu(lambda: _split_position(position))
            weights = materialize_on_cpu(
                lambda: crofton.convert_counts_to_functionals(
                    crofton.decode_count_columns(codes), inputs.cell_size
                )
            )
            fixed_values = jax.lax.stop_gradient(values)
            # This term is zero but carries the derivative. Materialising it lets its transpose run
            # on all cores.
            u += materialize_on_cpu(
                lambda: (
                    jnp.where(jnp.isfinite(fixed_values), values - fixed_values, 0)
                    / inputs.axis.bin_width
                )
            )
            pairs = zip(sums, _compute_moment_columns(weights, u), strict=True)
            return [total + compute_histogram(index, column, bin_count) for total, column in pairs]

        initial_sums = [jnp.zeros(bin_count, inputs.field.dtype)] * 8
        return jnp.stack(
            _scan_tiles(inputs._replace(codes=codes), layout, accumulate, initial_sums)
        )

    _, tangent = eqx.filter_jvp(sum_by_column, (inputs,), (tangent,))
    return _compute_moments(inputs._replace(codes=codes), layout=layout), (tangent, None)
