"""A Poisson process at each of many sites, whose points persist when the means change."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jaxmf._backend.compaction import find_nonzero_indices
from jaxmf._backend.loops import materialize, take_rows
from jaxmf._backend.random import sample_exponential
from jaxmf._backend.tuning import get_tuning


class Arrivals(NamedTuple):
    """The points of a unit-rate Poisson process at each site."""

    site: Int[Array, " capacity"]
    order: Int[Array, " capacity"]  # the index among the site's points, from 0
    time: Float[Array, " capacity"]
    total: Int[Array, ""]  # later rows are padding; if it exceeds the capacity, points are missing


def sample_arrivals(
    means: Float[Array, " sites"], seed: UInt32[Array, "2"], capacity: int
) -> Arrivals:
    """Sample the arrivals before the time `means` at each site. This is not differentiable.

    The output is also the work queue: each point that is read appends its successor, if that
    arrives early enough. So the cost is proportional to the number of points, however unevenly
    they are distributed over the sites.
    """
    block_size = min(get_tuning().queue_rows_per_step, capacity)
    sites = jnp.arange(len(means), dtype=jnp.int32)
    # The extra rows let each iteration write a whole block without a bounds check.
    site, total = find_nonzero_indices(
        materialize(lambda: sample_exponential(seed, sites) < means), capacity + block_size
    )
    queue = Arrivals(site, jnp.zeros_like(site), sample_exponential(seed, site), total)

    def has_unread_rows(state: tuple[Array, Arrivals]) -> Array:
        start, queue = state
        return (start < queue.total) & (queue.total <= capacity)

    def process_block(state: tuple[Array, Arrivals]) -> tuple[Array, Arrivals]:
        start, queue = state
        site, order, time = (
            jax.lax.dynamic_slice_in_dim(column, start, block_size) for column in queue[:3]
        )
        order, time = order + 1, time + sample_exponential(seed, site, order + 1)
        is_queued = jnp.arange(block_size, dtype=jnp.int32) < queue.total - start
        has_successor = is_queued & (time < take_rows(means, site))
        rows, added_count = find_nonzero_indices(has_successor, block_size)
        blocks = materialize(lambda: [take_rows(column, rows) for column in (site, order, time)])
        site, order, time = (
            jax.lax.dynamic_update_slice_in_dim(column, block, queue.total, axis=0)
            for column, block in zip(queue[:3], blocks, strict=True)
        )
        extended = Arrivals(site, order, time, queue.total + added_count)
        return jnp.minimum(start + block_size, queue.total), extended

    _, queue = jax.lax.while_loop(has_unread_rows, process_block, (jnp.int32(0), queue))
    return Arrivals(
        queue.site[:capacity], queue.order[:capacity], queue.time[:capacity], queue.total
    )
