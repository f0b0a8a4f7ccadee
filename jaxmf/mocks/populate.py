"""Population of halos with galaxies according to an HOD."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxmf._backend.arrays import (
    Scalar,
    as_parameter,
    compute_poisson_capacity,
    fill_nan_if_invalid,
    is_concretely_false,
    is_traced,
)
from jaxmf._backend.bernoulli import NEAR_MISS_RATIO
from jaxmf._backend.loops import materialize, take_rows, vmap_in_groups
from jaxmf._backend.memory import require_memory
from jaxmf._backend.random import as_key, derive_seeds, sample_normal, sample_uniform
from jaxmf.cosmology import Cosmology
from jaxmf.mocks.candidates import Candidates, compute_candidate_weights, find_candidates
from jaxmf.mocks.counts import compute_counts_unchecked, require_compatible, require_complete
from jaxmf.mocks.distortions import apply_distortions, compute_ap_factors, resolve_los_axis
from jaxmf.mocks.galaxies import Galaxies
from jaxmf.mocks.halos.catalog import MAX_ROWS, Draws, Halos
from jaxmf.mocks.halos.profile import compute_nfw_offsets
from jaxmf.mocks.hod.base import AbstractHOD

_BYTES_PER_ROW = 120


class _MockSummary(NamedTuple):
    """The properties of a mock that do not depend on its random key."""

    ap_factors: Float[Array, "3"]
    available_density: Float[Array, ""]
    keep_fraction: Float[Array, ""]  # of the downsampling
    reached_density: Bool[Array, ""]
    mean_count: Float[Array, ""]  # after the downsampling


def populate(
    halos: Halos,
    hod: AbstractHOD,
    key: PRNGKeyArray | Draws,
    *,
    number_density: Scalar | None = None,
    los: str | None = None,
    fiducial: Cosmology | None = None,
    allow_fewer: bool = False,
    capacity: int | None = None,
) -> Galaxies:
    """Draw a mock catalogue. Its value is exact and discrete, and its gradient includes shot noise.

    One key gives each halo the same random numbers for every HOD. The gradient is a noisy estimate
    of the gradient of the mean over keys, so it suits optimisers and forecasts, but not samplers.

    Parameters
    ----------
    halos
        The host halos, in one periodic box.
    hod
        A single HOD; use `jax.vmap` for a batch. If it loses over 2% of its galaxies to the halos'
        limits, that is an error, or NaN under `jit`; see `Halos.allow_truncation`.
    key
        A JAX random key; or `Draws`, such as ``halos.draws``, to reproduce a mock of AbacusHOD.
    number_density
        The mean density to downsample to, in (h/Mpc)^3 of the returned box. None keeps all
        galaxies.
    los
        ``"x"``, ``"y"`` or ``"z"`` for redshift-space distortions along that axis, or None for
        real space.
    fiducial
        The cosmology in which an observer would measure distances. Positions and the result's
        `box_size` are scaled along and across `los`, which is the Alcock-Paczynski effect. None
        applies no scaling.
    allow_fewer
        Whether to keep all galaxies, and set `reached_density` to false, if there are too few for
        `number_density`. By default that is an error, or NaN weights under `jit`.
    capacity
        The number of rows of the result. An eager call chooses it by default; under `jit` or
        `vmap`, take it from `capacity_needed`. An overflow is an error, or NaN weights under `jit`.

    Returns
    -------
    Galaxies
        A `Catalog` whose rows of weight 1 are the galaxies. Count them with ``.count``.
    """
    require_compatible(halos, hod)
    random_source = halos.checked_draws(key) if isinstance(key, Draws) else as_key(key)
    summary = _validate_and_summarize(halos, hod, number_density, los, fiducial)
    # Under an eager `grad`, `stop_gradient` returns concrete values, which can be checked.
    concrete = jax.lax.stop_gradient(summary) if is_traced(summary) else summary
    if not allow_fewer and is_concretely_false(concrete.reached_density):
        raise ValueError(
            f"this HOD gives {float(concrete.available_density):.4g} galaxies in a (Mpc/h)^3, too "
            f"few for number_density={number_density}; lower that, or keep all galaxies with "
            "allow_fewer=True"
        )
    if capacity is None:
        if is_traced(concrete.mean_count):
            raise ValueError("under jit or vmap, populate needs capacity=capacity_needed(...)")
        capacity = compute_galaxy_capacity(float(concrete.mean_count))
    if not 0 < capacity <= MAX_ROWS:
        raise ValueError(f"capacity must be from 1 to {MAX_ROWS:,}, not {capacity:,}")
    advice = "lower the capacity or the density"
    require_memory(_BYTES_PER_ROW * capacity, f"a mock of {capacity:,} rows", advice)

    axis = resolve_los_axis(los, fiducial)
    galaxies, row_count = _populate(
        halos, hod, random_source, summary, axis, bool(allow_fewer), int(capacity)
    )
    if is_concretely_false(jax.lax.stop_gradient(row_count) <= capacity):
        raise ValueError(f"the galaxies overflow a capacity of {capacity:,}; see capacity_needed")
    return galaxies


def capacity_needed(
    halos: Halos,
    hod: AbstractHOD,
    *,
    number_density: Scalar | None = None,
    los: str | None = None,
    fiducial: Cosmology | None = None,
) -> int:
    """Return a `capacity` for `populate` that suffices for any random key.

    Call it outside `jit`, `vmap` and `grad`.

    Parameters
    ----------
    halos
        The host halos.
    hod
        A single HOD, or a batch. The result suffices for each member of a batch.
    number_density, los, fiducial
        The target density in (h/Mpc)^3, the line of sight and the fiducial cosmology that will be
        passed to `populate`.
    """
    hods = list(hod) if isinstance(hod, AbstractHOD) and hod.batch_shape else [hod]
    for member in hods:
        require_compatible(halos, member)
    summaries = [_validate_and_summarize(halos, h, number_density, los, fiducial) for h in hods]
    if is_traced(summaries):
        raise ValueError("call capacity_needed outside jit, vmap and grad")
    return compute_galaxy_capacity(max(float(summary.mean_count) for summary in summaries))


def compute_galaxy_capacity(mean_count: float) -> int:
    """Return a number of rows that suffices for `mean_count` galaxies and their near misses."""
    row_count = (1 + NEAR_MISS_RATIO) * mean_count
    if not row_count < MAX_ROWS:
        raise MemoryError(
            f"this HOD gives {mean_count:.3g} galaxies; the limit is {MAX_ROWS:,} rows"
        )
    return compute_poisson_capacity(row_count)


def _validate_and_summarize(
    halos: Halos,
    hod: AbstractHOD,
    density: Scalar | None,
    los: str | None,
    fiducial: Cosmology | None,
) -> _MockSummary:
    if density is not None:
        density = as_parameter(density, "number_density", 1e-12, 1e3)
        halos.require_whole_box("number_density")
    summary = _summarize_mock(halos, hod, density, resolve_los_axis(los, fiducial), fiducial)
    count = summary.mean_count
    count = jax.lax.stop_gradient(count) if is_traced(count) else count
    if not is_traced(count) and np.isnan(jax.block_until_ready(count)):
        require_complete(halos, hod)
    return summary


@partial(jax.jit, static_argnums=3)
def _summarize_mock(
    halos: Halos,
    hod: AbstractHOD,
    density: Array | None,
    axis: int | None,
    fiducial: Cosmology | None,
) -> _MockSummary:
    ap_factors = compute_ap_factors(halos, axis, fiducial)
    counts = compute_counts_unchecked(halos, hod)
    available = counts.number_density / ap_factors.prod()
    reached, keep_fraction = jnp.array(True), jnp.ones(())
    if density is not None:
        reached = ~(available < density)
        keep_fraction = density / jnp.where(reached, available, density)
        keep_fraction = fill_nan_if_invalid(density > 0, keep_fraction)
    mean_count = keep_fraction * counts.galaxies
    return _MockSummary(ap_factors, available, keep_fraction, reached, mean_count)


@partial(jax.jit, static_argnums=(4, 6))
def _populate(
    halos: Halos,
    hod: AbstractHOD,
    random_source: PRNGKeyArray | Draws,
    summary: _MockSummary,
    axis: int | None,
    allow_fewer: Array,
    capacity: int,
) -> tuple[Galaxies, Int[Array, ""]]:
    streams: Array | Draws
    candidate_streams: Array | Draws
    if isinstance(random_source, Draws):
        streams, candidate_streams, seed = random_source, random_source, jnp.zeros(2, jnp.uint32)
    else:
        streams = derive_seeds(random_source, 5)
        candidate_streams, seed = streams[:2], streams[4]
    # A batch runs one mock at a time here, or each member would need memory for all the halos.
    find_sequentially = vmap_in_groups(partial(find_candidates, capacity=capacity), 1)
    inputs = (halos, hod, summary.keep_fraction, candidate_streams)
    candidates = find_sequentially(*jax.lax.stop_gradient(inputs))
    weights, is_used = compute_candidate_weights(candidates, halos, hod, summary.keep_fraction)
    positions, velocities = _sample_phase_space(candidates, halos, hod, streams)

    positions, origin, box_size = apply_distortions(
        positions, velocities, halos, axis, summary.ap_factors
    )
    is_valid = (summary.reached_density | allow_fewer) & jnp.isfinite(summary.mean_count)
    is_valid &= candidates.total <= capacity
    galaxies = Galaxies(
        positions=jnp.where(is_used[:, None], positions, origin[None]),
        weights=fill_nan_if_invalid(is_valid, weights),
        velocities=jnp.where(is_used[:, None], velocities, 0),
        hosts=jnp.where(is_used, candidates.host, -1),
        is_central=is_used & (candidates.member == 0),
        box_size=box_size,
        origin=origin,
        available_density=summary.available_density,
        reached_density=summary.reached_density,
        z=halos.z,
        cosmology=halos.cosmology,
        seed=seed,
        distorted=axis is not None,
        los=None if axis is None else "xyz"[axis],
        checks=not halos.fills_box,
        approximate=halos.approximate,
    )
    return galaxies, candidates.total


def _sample_phase_space(
    candidates: Candidates, halos: Halos, hod: AbstractHOD, streams: UInt32[Array, "5 2"] | Draws
) -> tuple[Float[Array, "capacity 3"], Float[Array, "capacity 3"]]:
    """Return real-space positions, and velocities that include the velocity biases."""
    host, member = candidates.host, candidates.member
    rows = jax.tree.map(lambda column: take_rows(column, host), halos.rows)
    is_central = (member == 0)[:, None]
    counters = host[None], 3 * member[None] + jnp.arange(3, dtype=jnp.int32)[:, None]
    if isinstance(streams, Draws):
        relative_velocities = take_rows(jnp.asarray(streams.velocities), host)
    else:
        normals = materialize(lambda: sample_normal(streams[2], *counters))
        relative_velocities = rows.dispersions[:, None] * normals.T

    if halos.particles is None:
        assert not isinstance(streams, Draws)  # `checked_draws` requires particles
        satellite_positions = rows.positions + rows.radii[:, None] * compute_nfw_offsets(
            materialize(lambda: sample_uniform(streams[3], *counters)),
            jnp.maximum(rows.concentrations, 0.01),
        )
    else:
        particle = jnp.maximum(member - 1, 0)
        satellite_positions, particle_velocities = (
            take_rows(jnp.asarray(column), particle) for column in halos.particles[1:]
        )
        relative_velocities = jnp.where(
            is_central, relative_velocities, particle_velocities - rows.velocities
        )
    biases = jnp.where(is_central, *hod.get_velocity_biases())
    velocities = rows.velocities + biases * relative_velocities
    return jnp.where(is_central, rows.positions, satellite_positions), velocities
