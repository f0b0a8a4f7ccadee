"""BlackJAX's nested slice sampling, with an estimate of the evidence."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import special

from jaxmf._backend.arrays import AnyArray
from jaxmf.inference.ensemble import sample_initial_positions
from jaxmf.inference.posterior import Target

_DELETION_DIVISOR = 4  # Each step replaces live_count // _DELETION_DIVISOR live points.
_SLICES_PER_PARAMETER = 3
_TERMINATION_LOG_RATIO = -4.0  # A run stops when ln(live evidence / dead evidence) is below this.
_MAX_STEPS = 5000


class NestedRun(NamedTuple):
    """The weighted points of one run, in unconstrained coordinates, and its evidence."""

    positions: Float[np.ndarray, "points free"]
    weights: Float[np.ndarray, " points"]
    log_evidence: float
    log_evidence_variance: float


def run_nested(target: Target, key: PRNGKeyArray, live_count: int) -> NestedRun:
    """Run nested sampling once. The evidence uses the prior renormalised inside the density cut."""
    init_key, key = jax.random.split(key)
    state = _init_state(target, sample_initial_positions(target, init_key, live_count))
    if (is_nan := np.isnan(state.particles.loglikelihood)).any():
        raise ValueError(
            f"the log likelihood is NaN at {is_nan.sum()} of {live_count} points from the prior; "
            "narrow the prior, or fix the model"
        )
    dead_particles: list[Any] = []
    while not state.integrator.logZ_live - state.integrator.logZ < _TERMINATION_LOG_RATIO:
        live_log_likelihoods = np.sort(state.particles.loglikelihood)
        if live_log_likelihoods[live_count // _DELETION_DIVISOR - 1] == live_log_likelihoods[-1]:
            break  # The maximum is a plateau, so no new point can exceed the threshold.
        if len(dead_particles) == _MAX_STEPS:
            raise ValueError(
                f"nested sampling did not terminate in {_MAX_STEPS} steps; check that the "
                "likelihood is bounded"
            )
        step_index = jnp.asarray(np.uint32(len(dead_particles)))
        state, particles = _advance_state(target, state, key, step_index)
        dead_particles.append(particles)
    return _integrate_evidence([*dead_particles, state.particles], live_count)


def _integrate_evidence(batches: list[Any], live_count: int) -> NestedRun:
    """Compute the weights and the evidence in float64, from the particles of each step."""
    positions, likelihood_batches, count_batches = [], [], []
    for particles in batches:
        order = np.argsort(particles.loglikelihood)
        positions.append(np.asarray(particles.position)[order])
        likelihood_batches.append(np.asarray(particles.loglikelihood, float)[order])
        count_batches.append(live_count - np.arange(len(order)))
    live_counts, log_likelihoods = np.concatenate(count_batches), np.concatenate(likelihood_batches)
    # On a plateau, replacement points above it do not count as live (Fowlie et al. 2021).
    first_tie = np.searchsorted(log_likelihoods, log_likelihoods)
    tie_ranks = np.arange(len(live_counts)) - first_tie
    # Removing one of n live points lowers ln(volume) by 1 / n, with a standard deviation of 1 / n.
    shrinkages = 1 / np.maximum(live_counts[first_tie] - tie_ranks, 1)
    log_volumes = shrinkages - np.cumsum(shrinkages) + np.log(-np.expm1(-shrinkages))
    log_evidence = special.logsumexp(log_likelihoods + log_volumes)
    weights = np.exp(log_likelihoods + log_volumes - log_evidence)
    sensitivities = 1 - np.cumsum(weights) - weights / np.expm1(shrinkages)
    variance = np.sum((sensitivities * shrinkages) ** 2)
    return NestedRun(np.concatenate(positions), weights, float(log_evidence), float(variance))


def _build_algorithm(target: Target, live_count: int) -> Any:
    import blackjax

    def compute_log_prior(position: Array) -> Array:
        free, log_jacobian = target.priors.constrain(position)
        _, log_prior, margin = target.terms(free)
        return jnp.where(margin >= 0, log_prior + log_jacobian, -jnp.inf)

    def compute_log_likelihood(position: Array) -> Array:
        return target.terms(target.priors.constrain(position)[0])[0]

    slice_count = max(_SLICES_PER_PARAMETER * len(target.priors.names), 8)
    delete_count = live_count // _DELETION_DIVISOR
    return blackjax.nss(
        compute_log_prior, compute_log_likelihood, slice_count, num_delete=delete_count
    )


@eqx.filter_jit
def _init_state(target: Target, positions: Float[AnyArray, "live free"]) -> Any:
    return _build_algorithm(target, len(positions)).init(positions)


@eqx.filter_jit
def _advance_state(target: Target, state: Any, key: PRNGKeyArray, step_index: Array) -> tuple:
    """Return the next state, and the particles that this step removed."""
    algorithm = _build_algorithm(target, len(state.particles.position))
    state, info = algorithm.step(jax.random.fold_in(key, step_index), state)
    return state, info.particles
