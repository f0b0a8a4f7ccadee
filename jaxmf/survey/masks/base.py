"""The base classes of angular masks, and the evaluation of their lookups."""

import abc
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxmf._backend.arrays import AnyArray, ArrayLike, as_floats, pad_rows
from jaxmf._backend.loops import materialize
from jaxmf._backend.memory import require_memory
from jaxmf.survey.masks.pixels import Components, Cover
from jaxmf.survey.sky import compute_angles, compute_unit_components, validate_angles

# BOSS's sector weights slightly exceed 1; a map of percentages or counts exceeds this limit too.
MAX_COMPLETENESS = 2
_AREA_SAMPLE_COUNT = 2**21
_CHUNK_SIZES = 2**14, 2**18  # the only lengths for which host calls compile a lookup


class AbstractLookup(eqx.Module):
    """A mask as tables on the device, for use under `jit`, `vmap` and `grad`."""

    def __call__(self, vectors: ArrayLike) -> Shaped[Array, "..."]:
        """Return the completeness in the direction of each vector.

        The result is piecewise constant, so its derivatives are 0.

        Parameters
        ----------
        vectors
            Equatorial Cartesian vectors of any length, with shape ``(..., 3)``. A vector that is
            zero, NaN or infinite gives 0.
        """
        return _evaluate_vectors(self, _as_vectors(vectors))

    @abc.abstractmethod
    def along(self, unit: Components) -> Shaped[Array, " n"]:
        """Return the completeness at unit vectors, which are not validated.

        Parameters
        ----------
        unit
            The x, y and z components of finite unit vectors, as three arrays.
        """

    def at_angles(self, ra: Float[Array, " n"], dec: Float[Array, " n"]) -> Shaped[Array, " n"]:
        """Return the completeness at equatorial coordinates, which are not validated.

        Parameters
        ----------
        ra, dec
            The right ascensions and declinations, in degrees.
        """
        x, y, z = map(jnp.asarray, materialize(lambda: compute_unit_components(ra, dec)))
        return self.along((x, y, z))


class AbstractMask(abc.ABC):
    """The completeness of a survey in each direction.

    Its methods run on the host, in float64. `lookup` is the same function for traced code.
    """

    def completeness(self, ra: ArrayLike, dec: ArrayLike) -> Float[np.ndarray, "..."]:
        """Return the completeness at equatorial coordinates, which is 0 outside the footprint.

        A point exactly on the edge of a HEALPix pixel may get the value on either side.

        Parameters
        ----------
        ra, dec
            The right ascensions and declinations, in degrees or with astropy units. They are
            broadcast against each other.
        """
        with jax.enable_x64():
            return evaluate_angles_on_host(self.lookup, ra, dec)

    def towards(self, vectors: ArrayLike) -> Float[np.ndarray, "..."]:
        """Return the completeness in the direction of each vector.

        Parameters
        ----------
        vectors
            Equatorial Cartesian vectors of any non-zero length, with shape ``(..., 3)``.
        """
        with jax.enable_x64():
            return evaluate_vectors_on_host(self.lookup, vectors)

    @property
    def lookup(self) -> AbstractLookup:
        """The pure JAX equivalent of `towards`, at the precision that is currently enabled.

        Pass it to a jitted function as an argument, so that its tables are not compiled in.
        """
        dtype = jnp.result_type(float)
        if dtype not in self._lookup_cache:
            # The cached tables must be concrete, even if the caller is being traced.
            with jax.core.eval_context():
                self._lookup_cache[dtype] = self._build_lookup()
        return self._lookup_cache[dtype]

    def area(self, min_completeness: float = 0.0) -> float:
        """Return the area of the footprint, in square degrees.

        Parameters
        ----------
        min_completeness
            Only directions whose completeness exceeds this count. The default keeps them all.
        """
        if (cut := float(min_completeness)) not in self._area_cache:
            self._area_cache[cut] = self._compute_area(cut)
        return self._area_cache[cut]

    def bounds(self, min_completeness: float = 0.0) -> Float[np.ndarray, "2 3"]:
        """Return the lower and upper corners of a bounding box of the footprint's unit vectors.

        Parameters
        ----------
        min_completeness
            Only directions whose completeness exceeds this count. The default keeps them all.
        """
        return self.cover(min_completeness).compute_bounds()

    def draw_randoms(
        self, count: float, seed: int = 0
    ) -> tuple[Float[np.ndarray, " count"], Float[np.ndarray, " count"]]:
        """Draw independent points that are uniform where the completeness is above 0.

        Return their ra and dec in degrees. To follow the mask, weight or downsample them by
        `completeness`.

        Parameters
        ----------
        count
            The number of points, which is rounded to an integer.
        seed
            The seed of NumPy's random generator.
        """
        count, rng = prepare_random_draw(count, seed)
        if not self.area() > 0:
            raise ValueError("the mask is empty: its completeness is 0 everywhere")
        cover, batches, remaining_count = self.cover(), [], count
        while remaining_count > 0:
            batch_size = min(int(1.1 * remaining_count * cover.area / self.area()) + 100, 2**22)
            vectors = cover.sample_directions(batch_size, rng, stratified=False)
            batches.append(vectors[self.towards(vectors) > 0][:remaining_count])
            remaining_count -= len(batches[-1])
        return compute_angles(np.concatenate(batches))

    @property
    def without_vetoes(self) -> "AbstractMask":
        """This mask with its vetoes removed, or the mask itself if it has none."""
        return self

    @abc.abstractmethod
    def cover(self, min_completeness: float = 0.0) -> Cover:
        """Return a set of HEALPix pixels that tightly contains the footprint.

        Parameters
        ----------
        min_completeness
            Only directions whose completeness exceeds this count. The default keeps them all.
        """

    @abc.abstractmethod
    def _build_lookup(self) -> AbstractLookup:
        """Build the lookup at the current precision, without caching it."""

    def _compute_area(self, min_completeness: float) -> float:
        return self._estimate_area(self.cover(min_completeness), min_completeness)

    def _estimate_area(self, cover: Cover, min_completeness: float) -> float:
        """Estimate the area above the cut within `cover`, by stratified sampling."""
        if not len(cover.pixels):
            return 0.0
        values = self.towards(cover.sample_directions(_AREA_SAMPLE_COUNT, np.random.default_rng(0)))
        return cover.area * float(np.mean(values > min_completeness))

    @functools.cached_property
    def _lookup_cache(self) -> dict[np.dtype, AbstractLookup]:
        return {}

    @functools.cached_property
    def _area_cache(self) -> dict[float, float]:
        return {}


def prepare_random_draw(count: float, seed: int) -> tuple[int, np.random.Generator]:
    """Check that `count` randoms fit in memory. Return the rounded count and a generator."""
    if not 1 <= count + 0.5 < np.inf:
        raise ValueError(f"count must be finite and at least 1, got {count}")
    if not isinstance(seed, int | np.integer):
        raise ValueError(f"seed must be an integer, got {seed!r}")
    count = max(round(count), 1)
    require_memory(100 * count, f"a catalogue of {count:,} randoms", "draw fewer")
    return count, np.random.default_rng(seed)


def evaluate_vectors_on_host(lookup: AbstractLookup, vectors: ArrayLike) -> np.ndarray:
    """Evaluate `lookup` at any number of vectors, and return a NumPy array."""
    vectors = np.asarray(_as_vectors(vectors))
    return _map_chunks(lookup, vectors.reshape(-1, 3)).reshape(vectors.shape[:-1])


def evaluate_angles_on_host(lookup: AbstractLookup, ra: ArrayLike, dec: ArrayLike) -> np.ndarray:
    """Evaluate `lookup` at any number of coordinates in degrees, and return a NumPy array."""
    ra, dec = (np.asarray(angle) for angle in validate_angles(ra, dec))
    evaluate_chunk = functools.partial(_evaluate_angles, lookup)
    return _map_chunks(evaluate_chunk, ra.ravel(), dec.ravel()).reshape(ra.shape)


def _map_chunks(function: Callable[..., Array], *arrays: np.ndarray) -> np.ndarray:
    """Apply `function` to padded, fixed-size chunks, so that new lengths need no compilation."""
    row_count, dtype = len(arrays[0]), jnp.result_type(float)
    chunk_size = _CHUNK_SIZES[row_count > 4 * _CHUNK_SIZES[0]]

    def evaluate_chunk(start: int) -> Array:
        chunks = (np.asarray(array[start : start + chunk_size], dtype) for array in arrays)
        return function(*(pad_rows(chunk, chunk_size, 0.0) for chunk in chunks))

    starts = range(0, max(row_count, 1), chunk_size)
    with jax.core.eval_context():
        return np.concatenate([evaluate_chunk(start) for start in starts])[:row_count]


def _as_vectors(vectors: ArrayLike) -> AnyArray:
    vectors = as_floats(vectors, "vectors")
    if vectors.shape[-1:] != (3,):
        raise ValueError(f"vectors must have shape (..., 3), got {vectors.shape}")
    return vectors


@jax.jit
def _evaluate_vectors(lookup: AbstractLookup, vectors: Array) -> Array:
    return _evaluate_lookup(*jax.lax.stop_gradient((lookup, vectors.astype(float))))


@jax.jit
def _evaluate_angles(lookup: AbstractLookup, ra: Array, dec: Array) -> Array:
    return lookup.at_angles(ra, dec)


@jax.custom_batching.custom_vmap
def _evaluate_lookup(lookup: AbstractLookup, vectors: Array) -> Array:
    def normalize_vectors() -> tuple[Components, Array]:
        x, y, z = (vectors[..., axis].ravel() for axis in range(3))
        max_norm = jnp.maximum(jnp.maximum(jnp.abs(x), jnp.abs(y)), jnp.abs(z))
        # Rescale only where the squares could overflow, because every division rounds.
        scale = jnp.where((max_norm > 1e-10) & (max_norm < 1e10), 1, max_norm)
        x, y, z = x / scale, y / scale, z / scale
        length = jnp.sqrt(x * x + y * y + z * z)
        is_valid = length > 0
        x, y, z = (jnp.where(is_valid, v / length, 3**-0.5) for v in (x, y, z))
        return (x, y, z), is_valid

    unit_vectors, is_valid = materialize(normalize_vectors)
    return jnp.where(is_valid, lookup.along(unit_vectors), 0).reshape(vectors.shape[:-1])


@_evaluate_lookup.def_vmap
def _evaluate_batch(_: int, is_batched: list, lookup: AbstractLookup, vectors: Array) -> tuple:
    """Flatten a batch of vectors, so that its members do not run their loops in lockstep."""
    if not any(jax.tree.leaves(is_batched[0])):
        return _evaluate_lookup(lookup, vectors), True
    batched, shared = eqx.partition([lookup, vectors], is_batched)
    return jax.lax.map(lambda member: _evaluate_lookup(*eqx.combine(member, shared)), batched), True
