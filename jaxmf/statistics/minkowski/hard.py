"""The hard-threshold estimator."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmf._backend.derivatives import forbid_derivative
from jaxmf._backend.loops import materialize_on_cpu, search_sorted, vmap_in_groups
from jaxmf.statistics.minkowski import crofton
from jaxmf.statistics.minkowski.bins import BinLookup
from jaxmf.statistics.minkowski.tiles import Tiling

_NO_GRADIENT_MESSAGE = (
    "the hard estimator has no gradient in the field or the thresholds, because it is a step "
    "function of them; give the statistic a softness, or apply jax.lax.stop_gradient to its input"
)


def compute_hard_sums(
    field: Float[Array, "x y z"],
    cell_size: Float[Array, "3"],
    thresholds: Float[Array, " thresholds"],
    mask: Bool[Array, "x y z"] | None,
    periodic: bool,
    tile_voxels: int,
) -> tuple[Float[Array, "thresholds 4"], Int[Array, ""], Bool[Array, ""]]:
    """Return the functionals summed over valid blocks, the block count, and a finiteness flag."""
    field, thresholds = forbid_derivative((field, thresholds), message=_NO_GRADIENT_MESSAGE)
    bins = BinLookup(thresholds)
    count_elements = partial(
        _count_elements, Tiling.build_square(field.shape, tile_voxels), periodic
    )
    counts = vmap_in_groups(count_elements, tile_voxels // field.size)(field, bins, mask)
    cumulative_counts = jax.lax.cumsum(counts.T, axis=1, reverse=True)
    counts_above = cumulative_counts[:, search_sorted(bins.edges, thresholds, side="right")]
    sums = jnp.stack(crofton.convert_counts_to_functionals(counts_above, cell_size), axis=1)
    return sums, cumulative_counts[0, 0], jnp.all(counts[bins.non_finite_index] == 0)


def _count_elements(
    tiling: Tiling, periodic: bool, field: Array, bins: BinLookup, mask: Array | None
) -> Int[Array, "bins 8"]:
    def add_tile(counts: Array, start: Array) -> Array:
        # The order of values within a bin affects no cumulative count, so the stencil can compare
        # the narrow bin indices instead of the field values.
        index = bins.index(lambda: tiling.read_lines(field, start))
        codes = crofton.encode_ownership(
            index, bins.non_finite_index, mask, periodic, tiling, start
        )
        interior_index = materialize_on_cpu(lambda: index[1:-1, 1:-1]).ravel()
        return counts + crofton.sum_counts_by_bin(interior_index, codes, len(counts))

    def visit_tile(counts: Array, start: Array) -> tuple[Array, None]:
        if mask is None or len(tiling.tile_starts) == 1:
            return add_tile(counts, start), None
        # Skip fully masked tiles, which are common on a survey's grid.
        has_volume = tiling.read_lines(mask, start).any()
        return jax.lax.cond(has_volume, add_tile, lambda counts, _: counts, counts, start), None

    zeros = jnp.zeros((len(bins.edges), 8), jnp.int32)
    return jax.lax.scan(visit_tile, zeros, tiling.tile_starts)[0]
