"""Exact binning of squared lengths into spherical shells, with one table look-up."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmf._backend.arrays import AnyArray, ArrayLike, as_floats, is_concretely_false, is_traced
from jaxmf._backend.loops import take_rows

MAX_SHELLS = 10_000


def as_edges(edges: ArrayLike, name: str) -> Float[AnyArray, " edges"]:
    """Validate and return the bin edges of the parameter `name`."""
    edges = as_floats(edges, name)
    if edges.ndim != 1 or not 2 <= len(edges) <= MAX_SHELLS + 1:
        raise ValueError(
            f"{name} must list the edges of 1 to {MAX_SHELLS:,} bins, got shape {edges.shape}"
        )
    if is_traced(edges):
        return edges
    edges = np.asarray(edges, float)
    if not (edges[0] >= 0 and (np.diff(edges) > 0).all() and np.isfinite(edges[-1])):
        raise ValueError(
            f"{name} must be finite, non-negative and strictly increasing, got "
            f"{np.array2string(edges, threshold=12)}"
        )
    return edges


def require_distinct(edges: Float[AnyArray, " edges"], name: str) -> None:
    """Raise `ValueError` if the look-up table of `Shells` cannot resolve `edges`."""
    if is_concretely_false(Shells(edges).is_resolvable):
        edges = jax.lax.stop_gradient(edges)
        raise ValueError(
            f"{name} has bins too narrow for its range of {edges[0]} to {edges[-1]}; widen the "
            "narrowest bin"
        )


def compute_shell_volumes(edges: Float[AnyArray, " edges"]) -> Float[AnyArray, " shells"]:
    """Return the volumes between radii, factored to avoid float32 cancellation in thin shells."""
    inner, outer = edges[:-1], edges[1:]
    return 4 * np.pi / 3 * (outer - inner) * (outer**2 + outer * inner + inner**2)


class Shells(eqx.Module):
    """Shells between increasing radii. Each includes its inner edge and excludes its outer one.

    The bit pattern of a positive float increases with its value. The high bits select a table
    entry, and adding the low bits to that entry carries exactly when the value is at or above the
    next edge.
    """

    table: Int[Array, " cells"]
    first_bits: Int[Array, ""]  # the bit pattern at which the table starts
    low_bit_count: Int[Array, ""]  # the number of bits that do not select the entry
    is_resolvable: Bool[Array, ""]  # whether the edges increase and no two share an entry

    def __init__(self, edges: Float[AnyArray, " edges"]):
        edges = jnp.asarray(edges, float)
        bits, table_size = _bitcast_to_int(edges**2), 2**15 + 128 * len(edges)
        self.first_bits = jnp.where(edges[0] > 0, bits[0], bits[1]) - 1
        offsets = jnp.maximum(bits - self.first_bits, 0)
        # Use the widest entries that separate the edges, to read the fewest cache lines.
        shifts = jnp.arange(bits.dtype.itemsize * 8 - 1 - len(edges).bit_length(), dtype=bits.dtype)
        separates_edges = jnp.diff((offsets[None] - 1) >> shifts[:, None], axis=1).min(axis=1) > 0
        self.low_bit_count = jnp.max(shifts, where=separates_edges, initial=0)
        fits_table = offsets[-1] >> self.low_bit_count < table_size - 1
        self.is_resolvable = (
            separates_edges[0] & fits_table & (edges[0] >= 0) & (jnp.diff(edges) > 0).all()
        )

        entry = (offsets - 1) >> self.low_bit_count
        low_bits = (offsets - 1) % (1 << self.low_bit_count) + 1
        edge_counts = jnp.zeros(table_size, bits.dtype).at[entry + 1].add(1, mode="drop")
        table = jnp.cumsum(edge_counts, dtype=bits.dtype) << self.low_bit_count
        entry = jnp.where(offsets > 0, entry, table_size)
        self.table = table.at[entry].add((1 << self.low_bit_count) - low_bits, mode="drop")

    def index(self, squared_lengths: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
        """Return the number of squared edges that are at or below each of `squared_lengths`."""
        offsets = jnp.maximum(_bitcast_to_int(squared_lengths) - self.first_bits, 0)
        shift = self.low_bit_count
        entry = take_rows(self.table, jnp.minimum(offsets >> shift, len(self.table) - 1))
        return ((entry + (offsets & (1 << shift) - 1)) >> shift).astype(jnp.int32)


def _bitcast_to_int(values: Array) -> Array:
    return jax.lax.bitcast_convert_type(values, f"int{8 * values.dtype.itemsize}")
