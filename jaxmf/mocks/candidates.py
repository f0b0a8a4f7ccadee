"""Selection of the candidate galaxies: those that are drawn, and the near misses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmf._backend.arrays import AnyArray
from jaxmf._backend.bernoulli import NEAR_MISS_RATIO, is_candidate, sample_bernoulli_with_gradient
from jaxmf._backend.compaction import find_nonzero_indices
from jaxmf._backend.loops import materialize, take_rows
from jaxmf._backend.random import sample_uniform
from jaxmf.mocks.counts import compute_mean_counts
from jaxmf.mocks.halos.catalog import Draws, Halos
from jaxmf.mocks.hod.base import AbstractHOD
from jaxmf.mocks.poisson_process import sample_arrivals

# Indices into the seeds, and into the fields of `Draws`.
_CENTRAL_STREAM, _SATELLITE_STREAM = 0, 1


class Candidates(NamedTuple):
    """The candidate centrals, followed by the candidate satellites and by padding."""

    host: Int[Array, " capacity"]
    member: Int[Array, " capacity"]  # 0 for a central, else 1 + the particle or NFW satellite index
    threshold: Float[Array, " capacity"]  # the lowest probability or Poisson mean that draws it
    total: Int[Array, ""]  # if this exceeds the capacity, candidates are missing


def find_candidates(
    halos: Halos,
    hod: AbstractHOD,
    keep_fraction: Float[Array, ""],
    random_source: UInt32[Array, "2 2"] | Draws,
    capacity: int,
) -> Candidates:
    """Find the candidates after downsampling. `random_source` is two seeds, or explicit draws."""

    def get_uniforms(stream: int, rows: Array) -> Array:
        if isinstance(random_source, Draws):
            return take_rows(jnp.asarray(random_source[stream]), rows)
        return sample_uniform(random_source[stream], rows)

    def flag_candidates(stream: int, means: Array) -> Array:
        return is_candidate(get_uniforms(stream, jnp.arange(len(means), dtype=jnp.int32)), means)

    def evaluate_halos() -> tuple[Array, Array]:
        centrals, satellites = (keep_fraction * m for m in compute_mean_counts(halos.rows, hod))
        has_central = flag_candidates(_CENTRAL_STREAM, centrals)
        return has_central, _divide_among_particles(satellites, halos.rows.particle_counts)

    has_central, means = materialize(evaluate_halos)
    central_host, central_count = find_nonzero_indices(has_central, capacity)
    if halos.particles is None:
        host, member, threshold, satellite_count = sample_arrivals(
            (1 + NEAR_MISS_RATIO) * means, jnp.asarray(random_source[_SATELLITE_STREAM]), capacity
        )
    else:
        particle_hosts = jnp.asarray(halos.particles.hosts)
        means = jnp.where(particle_hosts < 0, 0, take_rows(means, jnp.maximum(particle_hosts, 0)))
        has_satellite = materialize(lambda: flag_candidates(_SATELLITE_STREAM, means))
        member, satellite_count = find_nonzero_indices(has_satellite, capacity)
        host = jnp.maximum(take_rows(particle_hosts, member), 0)
        threshold = get_uniforms(_SATELLITE_STREAM, member)

    indices = jnp.arange(capacity, dtype=jnp.int32)

    def concatenate_columns(centrals: Array | int, satellites: Array) -> Array:
        return jnp.where(
            indices < central_count,
            centrals,
            take_rows(satellites, jnp.maximum(indices - central_count, 0)),
        )

    return materialize(
        lambda: Candidates(
            concatenate_columns(central_host, host),
            concatenate_columns(0, member + 1),
            concatenate_columns(get_uniforms(_CENTRAL_STREAM, central_host), threshold),
            central_count + satellite_count,
        )
    )


def _divide_among_particles(satellites: Array, particle_counts: AnyArray | None) -> Array:
    """Return the mean number of satellites per particle, or per halo if there are no particles."""
    return satellites if particle_counts is None else satellites / jnp.maximum(particle_counts, 1)


def compute_candidate_weights(
    candidates: Candidates, halos: Halos, hod: AbstractHOD, keep_fraction: Float[Array, ""]
) -> tuple[Float[Array, " capacity"], Bool[Array, " capacity"]]:
    """Return differentiable weights of exactly 0 or 1, and a mask that is false for padding."""
    hosts = jax.tree.map(lambda column: take_rows(column, candidates.host), halos.rows)
    centrals, satellites = compute_mean_counts(hosts, hod)
    is_central = candidates.member == 0
    means = keep_fraction * jnp.where(
        is_central, centrals, _divide_among_particles(satellites, hosts.particle_counts)
    )

    is_used = (jnp.arange(len(means)) < candidates.total) & (means > 0)
    # The thresholds of NFW satellites are Poisson arrival times instead.
    is_uniform = is_central | (halos.particles is not None)
    return sample_bernoulli_with_gradient(candidates.threshold, means, is_used, is_uniform), is_used
