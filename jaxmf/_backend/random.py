"""Counter-based random numbers: a row's value does not depend on which other rows are drawn."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from jaxmf._backend.arrays import AnyArray

_Counter: TypeAlias = int | np.integer | AnyArray
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def as_key(key: object) -> PRNGKeyArray:
    """Return `key` as a single typed PRNG key, or raise `TypeError`."""
    if isinstance(key, jax.Array) and key.dtype == np.uint32 and key.shape == (2,):
        key = jax.random.wrap_key_data(key)
    if not (
        isinstance(key, jax.Array)
        and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        and key.shape == ()
    ):
        raise TypeError(f"key must be one random key, such as jax.random.key(0), not {key!r}")
    return key


def make_numpy_generator(key: PRNGKeyArray) -> np.random.Generator:
    """Seed a NumPy generator from `key`, for setup code with data-dependent shapes."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def derive_seeds(key: PRNGKeyArray, stream_count: int) -> UInt32[Array, "streams 2"]:
    """Derive the seeds of `stream_count` independent streams from `key`."""
    return jax.random.bits(key, (stream_count, 2), jnp.uint32)


def hash_threefry(
    seed: UInt32[Array, "2"], row: _Counter, draw_index: _Counter
) -> UInt32[Array, "..."]:
    """Return the first word of Threefry-2x32 (Salmon et al. 2011) for (`row`, `draw_index`).

    JAX's implementation takes no explicit counters, and on a CPU is a loop 10 times slower.
    """
    keys = (seed[0], seed[1], seed[0] ^ seed[1] ^ _PARITY)
    left = jnp.asarray(row).astype(jnp.uint32) + keys[0]
    right = jnp.asarray(draw_index).astype(jnp.uint32) + keys[1]
    for round_index in range(20):
        rotation = _ROTATIONS[round_index % 8]
        left = left + right
        right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        if round_index % 4 == 3:
            injection = round_index // 4 + 1
            left, right = (
                left + keys[injection % 3],
                right + keys[(injection + 1) % 3] + np.uint32(injection),
            )
    return left


@jax.jit
def sample_uniform(
    seed: UInt32[Array, "2"], row: _Counter, draw_index: _Counter = 0
) -> Float[Array, "..."]:
    """Sample the open interval (0, 1), in steps of 2^-32 near 0 to keep rare events' rates."""
    value = (hash_threefry(seed, row, draw_index).astype(float) + 0.5) * 2.0**-32
    return jnp.minimum(value, 1 - jnp.finfo(value.dtype).epsneg)


def sample_normal(
    seed: UInt32[Array, "2"], row: _Counter, draw_index: _Counter = 0
) -> Float[Array, "..."]:
    """Sample the standard normal distribution."""
    centred = 2 * jnp.maximum(sample_uniform(seed, row, draw_index), 2.0**-25) - 1
    return 2**0.5 * jax.lax.erf_inv(centred)


def sample_exponential(
    seed: UInt32[Array, "2"], row: _Counter, draw_index: _Counter = 0
) -> Float[Array, "..."]:
    """Sample the exponential distribution of mean 1."""
    return -jnp.log1p(-sample_uniform(seed, row, draw_index))


def sample_uniform_by_position(
    seed: UInt32[Array, "2"], positions: Float[AnyArray, "rows 3"]
) -> Float[Array, " rows"]:
    """Hash each position to a uniform variate, independent of its index and of other rows."""
    points = jax.lax.stop_gradient(jnp.asarray(positions, jnp.float32))
    x, y, z = (jax.lax.bitcast_convert_type(points[:, axis], jnp.uint32) for axis in range(3))
    return sample_uniform(seed, x ^ (z << 16), y ^ (z >> 16))
