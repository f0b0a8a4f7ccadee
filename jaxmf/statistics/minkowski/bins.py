"""Exact binning of values by non-uniform edges, at a cost independent of the edge count."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmf._backend.loops import materialize_on_cpu, take_rows

# With this many cells per edge, a cell rarely contains more than two edges.
_CELLS_PER_EDGE = 48
# Candidate distances from the cells' origin to the lowest edge, relative to the range of the edges.
# They range from almost uniform cells to logarithmic ones.
_ORIGIN_OFFSETS = (16.0, 1.0, 2.0**-5, 2.0**-10, 2.0**-15, 2.0**-20)


class _CellMap(eqx.Module):
    """A monotonic map to cells, uniform in a float's bit pattern and so roughly logarithmic."""

    cell_count: int = eqx.field(static=True)
    origin: Float[Array, ""]
    first_bits: Int[Array, ""]
    cells_per_bit: Float[Array, ""]

    def __init__(self, lowest: Array, highest: Array, cell_count: int, offset: Array):
        self.cell_count = cell_count
        self.origin = lowest - offset * jnp.minimum(highest - lowest, 1e30)
        self.origin = jnp.maximum(self.origin, jnp.finfo(lowest.dtype).min)
        self.first_bits = _bitcast_positive(lowest - self.origin)
        span = jnp.maximum(_bitcast_positive(highest - self.origin) - self.first_bits, 1)
        self.cells_per_bit = (cell_count - 1) / span.astype(jnp.float32)

    def find_cells(self, values: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
        bits = (_bitcast_positive(values - self.origin) - self.first_bits).astype(jnp.float32)
        return jnp.clip(bits * self.cells_per_bit, 0, self.cell_count - 1).astype(jnp.int32)


def _bitcast_positive(values: Array) -> Array:
    # NaN, negative and subnormal values all map to the lowest bit pattern.
    positive = jnp.where(values > 1e-37, values, 1e-37).astype(jnp.float32)
    return jax.lax.bitcast_convert_type(positive, jnp.int32)


class BinLookup(eqx.Module):
    """The bins between edges, which may be unsorted and may contain duplicates.

    Values and edges pass through the same monotonic map to cells. A value is then compared only
    with the edges in its own cell, so rounding in the map cannot assign it to the wrong bin.
    """

    edges: Float[Array, " padded"]  # distinct and increasing, padded with infinity
    cells: _CellMap
    edges_below: Int[Array, " cells"]  # edges in lower cells; the last entry is for NaNs
    candidates: tuple[Float[Array, " cells"], Float[Array, " cells"]]  # the next two edges
    max_edges_per_cell: Int[Array, ""]

    def __init__(self, edges: Float[Array, " edges"]):
        edges = jnp.sort(edges)
        is_duplicate = jnp.append(False, edges[1:] == edges[:-1])
        edges = jnp.sort(jnp.where(is_duplicate, jnp.inf, edges))
        self.edges = jnp.pad(edges, (0, 2), constant_values=jnp.inf)

        is_finite, is_present = jnp.isfinite(edges), edges < jnp.inf
        lowest = jnp.min(edges, where=is_finite, initial=jnp.finfo(edges.dtype).max)
        highest = jnp.max(edges, where=is_finite, initial=lowest)
        build_cell_map = partial(_CellMap, lowest, highest, _CELLS_PER_EDGE * len(edges))

        def compute_max_occupancy(offset: Array) -> Array:
            cell = build_cell_map(offset).find_cells(edges)
            rank = jnp.arange(len(edges), dtype=jnp.int32)
            cell_starts = jax.lax.cummax(jnp.where(jnp.diff(cell, prepend=-1) > 0, rank, 0))
            return jnp.max(rank - cell_starts + 1, where=is_present, initial=1)

        offsets = jnp.array(_ORIGIN_OFFSETS, edges.dtype)
        self.cells = build_cell_map(offsets[jax.vmap(compute_max_occupancy)(offsets).argmin()])
        occupancy = (
            jnp.zeros(self.cells.cell_count, jnp.int32)
            .at[self.cells.find_cells(edges)]
            .add(is_present)
        )
        edges_below = jnp.append(
            jnp.cumsum(occupancy, dtype=jnp.int32) - occupancy, self.non_finite_index
        )
        self.candidates = self.edges[edges_below], self.edges.at[edges_below + 1].get(mode="clip")
        self.edges_below = edges_below.astype(
            jnp.int16 if self.non_finite_index < 2**14 else jnp.int32
        )
        self.max_edges_per_cell = occupancy.max()

    @property
    def non_finite_index(self) -> int:
        """The bin index of non-finite values, which is greater than all other indices."""
        return len(self.edges) - 1

    def index(self, read_values: Callable[[], Float[Array, "*shape"]]) -> Int[Array, "*shape"]:
        """Return the number of distinct edges strictly below each value, in the narrowest dtype.

        `read_values` is a function, so that XLA fuses the read with each use.
        """

        def find_cell(values: Array) -> Array:
            cell = jnp.where(
                jnp.isfinite(values), self.cells.find_cells(values), self.cells.cell_count
            )
            return cell.astype(jnp.uint16 if self.cells.cell_count < 2**16 else jnp.int32)

        def look_up_index(search_cell: Callable[[Array, Array, Array], Array]) -> Array:
            cell = materialize_on_cpu(lambda: find_cell(read_values())).astype(jnp.int32)
            return search_cell(read_values(), cell, take_rows(self.edges_below, cell))

        def compare_edges(edge_count: int, values: Array, cell: Array, index: Array) -> Array:
            return sum(
                (values > take_rows(edge, cell) for edge in self.candidates[:edge_count]), index
            )

        def bisect_edges(values: Array, cell: Array, index: Array) -> Array:
            def halve_step(state: tuple[Array, Array]) -> tuple[Array, Array]:
                index, step = state
                edge = take_rows(self.edges, jnp.minimum(index + step - 1, self.non_finite_index))
                return jnp.where(values > edge, index + step, index), step // 2

            step = jnp.int32(1) << (31 - jax.lax.clz(jnp.maximum(self.max_edges_per_cell, 1)))
            state = index, step.astype(index.dtype)
            return jax.lax.while_loop(lambda state: state[1] > 0, halve_step, state)[0]

        searches = (partial(compare_edges, 1), partial(compare_edges, 2), bisect_edges)
        return jax.lax.switch(
            self.max_edges_per_cell - 1, [partial(look_up_index, search) for search in searches]
        )
