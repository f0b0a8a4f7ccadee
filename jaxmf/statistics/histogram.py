"""Weighted histograms of one tile of a field, or of the pairs of one loop iteration."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Integer, Real

from jaxmf._backend.loops import materialize_on_cpu
from jaxmf._backend.tuning import get_tuning

# A voxel owns at most 8 elements of each type, and float32 counts exactly up to 2^24.
_MAX_EXACT_VOXELS = 2**21
_MIN_TABLE_ENTRIES = 512  # over all partial histograms; bounds the length of each float32 sum
_MIN_CHUNK_TERMS = 2**13  # the smallest chunk for which a separate scatter is faster
_OUT_OF_BOUNDS = 2**30  # XLA drops the updates at such an index


def skip_unneeded_terms(
    is_needed: Bool[Array, " terms"], index: Integer[Array, " terms"]
) -> Integer[Array, " terms"]:
    """Return `index`, out of bounds where `is_needed` is false if dropping updates is faster."""
    if not get_tuning().skip_zero_terms:
        return index
    return jnp.where(is_needed, index.astype(jnp.int32), _OUT_OF_BOUNDS)


def compute_histogram(
    index: Integer[Array, " terms"], weights: Real[Array, "terms *lanes"], bin_count: int
) -> Real[Array, "bins *lanes"]:
    """Sum `weights` by bin. Call it per tile, because a long float32 sum loses precision."""
    partial_histograms = _scatter_add(_distribute_indices(index, bin_count), weights, bin_count)
    # Without the barrier, XLA would scatter straight into the caller's running total.
    return jax.lax.optimization_barrier(partial_histograms.sum(axis=0))


def compute_parallel_histogram(
    compute_terms: Callable[..., tuple[Array, Array]],
    arrays: tuple[Array, ...],
    bin_count: int,
    dtype: DTypeLike,
) -> Real[Array, "bins *lanes"]:
    """Compute ``compute_histogram(*compute_terms(*arrays))`` on all CPU cores, summed in `dtype`.

    A scatter runs on one core, but XLA runs independent scatters concurrently. The arrays are
    therefore split into flattened chunks, and `compute_terms` must be elementwise.
    """
    chunk_count = get_tuning().scatter_count
    if arrays[0].size < chunk_count * max(_MIN_CHUNK_TERMS, 4 * bin_count):
        chunk_count = 1

    @jax.jit
    def prepare_chunk(*chunk: Array) -> tuple[Array, Array]:
        index, weights = compute_terms(*map(jnp.ravel, chunk))
        return _distribute_indices(index, bin_count), weights

    def prepare_all_chunks() -> list[tuple[Array, Array]]:
        splittable = (a if len(a) >= chunk_count else a.reshape(-1, a.shape[-1]) for a in arrays)
        chunks_by_array = (jnp.array_split(array, chunk_count) for array in splittable)
        return [prepare_chunk(*chunk) for chunk in zip(*chunks_by_array, strict=True)]

    inputs = materialize_on_cpu(prepare_all_chunks)
    tables = jax.lax.optimization_barrier([_scatter_add(*pair, bin_count) for pair in inputs])
    return jax.lax.optimization_barrier(jnp.concatenate(tables).astype(dtype).sum(0, dtype=dtype))


def _choose_copy_count(term_count: int, bin_count: int) -> int:
    max_copy_count = max(get_tuning().histogram_copies, _MIN_TABLE_ENTRIES // bin_count)
    return max(
        min(max_copy_count, term_count // (32 * bin_count)), -(-term_count // _MAX_EXACT_VOXELS)
    )


def _distribute_indices(index: Array, bin_count: int) -> Array:
    """Return indices into partial histograms, with adjacent terms in different histograms."""
    copy_count = _choose_copy_count(len(index), bin_count)
    return index + jnp.arange(len(index), dtype=jnp.int32) % copy_count * bin_count


def _scatter_add(index: Array, weights: Array, bin_count: int) -> Array:
    lane_shape, copy_count = weights.shape[1:], _choose_copy_count(len(index), bin_count)
    dimension_numbers = jax.lax.ScatterDimensionNumbers(tuple(range(1, weights.ndim)), (0,), (0,))
    table = jnp.zeros((copy_count * bin_count, *lane_shape), weights.dtype)
    table = jax.lax.scatter_add(
        table, index[:, None], weights, dimension_numbers, mode="promise_in_bounds"
    )
    return table.reshape(copy_count, bin_count, *lane_shape)
