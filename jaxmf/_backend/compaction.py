"""Stream compaction into arrays of a fixed length."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmf._backend.loops import materialize, take_rows

_WORD_BITS = 32


def find_nonzero_indices(
    flags: Bool[Array, " rows"], capacity: int
) -> tuple[Int[Array, " capacity"], Int[Array, ""]]:
    """Return the first `capacity` indices of true `flags`, zero-padded, and the total count.

    `jnp.nonzero` scatters every row. Packing the flags into bits is 25 times faster.
    """
    bits = jnp.pad(flags, (0, -len(flags) % _WORD_BITS)).reshape(-1, _WORD_BITS).astype(jnp.uint32)
    bit_indices = jnp.arange(_WORD_BITS, dtype=jnp.uint32)[None]
    words = materialize(lambda: jnp.sum(bits << bit_indices, axis=1, dtype=jnp.uint32))
    counts = jax.lax.population_count(words).astype(jnp.int32)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    word_increments = jnp.zeros(capacity, jnp.int32).at[ends].add(1, mode="drop")
    word_index = jnp.minimum(jnp.cumsum(word_increments, dtype=jnp.int32), len(words) - 1)

    def compute_indices() -> Array:
        slots = jnp.arange(capacity, dtype=jnp.int32)
        rank = (slots - take_rows(ends, word_index) + take_rows(counts, word_index)).astype(
            jnp.uint32
        )
        word, bit_index = take_rows(words, word_index), jnp.zeros(capacity, jnp.uint32)
        for step in (16, 8, 4, 2, 1):
            lower_bit_count = jax.lax.population_count(
                word & ((jnp.uint32(1) << (bit_index + step)) - 1)
            )
            bit_index = jnp.where(lower_bit_count <= rank, bit_index + step, bit_index)
        return jnp.where(slots < ends[-1], word_index * _WORD_BITS + bit_index.astype(jnp.int32), 0)

    return materialize(compute_indices), ends[-1]
