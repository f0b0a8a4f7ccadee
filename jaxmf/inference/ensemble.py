"""An ensemble of synchronous chains: initialisation, tempered warm-up and adaptation."""

from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray, UInt32
from scipy import special

from jaxmf._backend.random import make_numpy_generator
from jaxmf.inference.posterior import Target
from jaxmf.inference.priors import DensityCut, Priors
from jaxmf.inference.transitions import ChainState, KernelParameters, TransitionInfo, advance_chains

_PRIOR_BATCH_SIZE, _MAX_PRIOR_BATCHES = 4096, 64
_TARGET_ACCEPTANCE = 0.8
# The mean integration time, in whitened coordinates. A quarter period of a unit Gaussian is 1.57.
_TRAJECTORY_LENGTH = 1.8
_MAX_LEAPFROG_STEPS, _MAX_TEMPERING_LEAPFROG_STEPS, _MAX_TEMPERING_STAGES = 512, 8, 500
_ADAPTATION_WINDOWS = (6, 10, 16)
# The barrier is narrowed when more than this fraction of the proposals violates the density cut.
_MAX_CUT_REJECTION_RATE = 0.15


def sample_initial_positions(
    target: Target, key: PRNGKeyArray, count: int
) -> Float[np.ndarray, "count free"]:
    """Draw `count` points from the prior inside the density cut, in unconstrained coordinates."""
    accepted, rng = [], make_numpy_generator(key)
    for _ in range(_MAX_PRIOR_BATCHES * -(-count // _PRIOR_BATCH_SIZE)):
        seeds = rng.integers(2**32, size=(len(target.priors.names), 4), dtype=np.uint32)
        batch = _draw_prior_batch(target.priors, target.cut, jnp.asarray(seeds))
        positions, is_inside = map(np.asarray, batch)
        accepted.append(positions[is_inside])
        if sum(map(len, accepted)) >= count:
            return np.concatenate(accepted)[:count]
    raise ValueError(
        f"density_cut leaves almost none of the prior: {sum(map(len, accepted))} of "
        f"{len(accepted) * _PRIOR_BATCH_SIZE:,} draws pass it, and {count} are needed; check its "
        "minimum and units"
    )


@eqx.filter_jit
def _draw_prior_batch(
    priors: Priors, cut: DensityCut | None, seeds: UInt32[Array, "free 4"]
) -> tuple[Array, Array]:
    """Return unconstrained prior draws, and whether each passes `cut`."""

    def unconstrain_and_check(free: Array) -> tuple[Array, Array]:
        position = priors.unconstrain(free)
        values = priors.to_dict(priors.constrain(position)[0])
        return position, jnp.array(True) if cut is None else cut.margin(values) > 1e-5

    # The "rbg" generator compiles several times faster than the default, Threefry.
    keys = jax.random.wrap_key_data(seeds, impl="rbg")
    return jax.vmap(unconstrain_and_check)(priors.draw(keys, _PRIOR_BATCH_SIZE))


class Ensemble:
    """Chains that step on the device and adapt on the host, so only one step is compiled."""

    state: ChainState

    def __init__(self, target: Target, key: PRNGKeyArray, chain_count: int, devices: Sequence[Any]):
        mesh = Mesh(np.array(devices), ("chains",))
        self._chain_sharding = NamedSharding(mesh, PartitionSpec("chains"))
        leaves, structure = jax.tree.flatten(target)
        arrays, static_leaves = eqx.partition(leaves, eqx.is_array)
        self._partitioned_target = (
            jax.device_put(arrays, NamedSharding(mesh, PartitionSpec())),
            (tuple(static_leaves), structure),
        )
        self._key, self._rng = key, make_numpy_generator(key).spawn(1)[0]
        self._transition_count, self.evaluation_count = 0, 0
        self._initial_positions = sample_initial_positions(target, key, chain_count)
        self._cholesky_factor = _estimate_cholesky_factor(self._initial_positions)
        self._step_size, self._inverse_temperature = 0.4, 0.0
        # The relative width is in standard deviations of the proposals' margins to the cut.
        self._barrier_width, self._relative_barrier_width = 1.0, 0.5

    def _apply_kernel(self, sampler: str, step_size: float, step_count: int) -> TransitionInfo:
        """Advance every chain by one transition, and return its information on the host."""
        dtype = jnp.result_type(float)
        parameters = KernelParameters(
            cholesky_factor=np.asarray(self._cholesky_factor, dtype),
            step_size=np.asarray(step_size, dtype),
            step_count=np.asarray(step_count, np.int32),
            inverse_temperature=np.asarray(self._inverse_temperature, dtype),
            barrier_width=np.asarray(self._barrier_width, dtype),
        )
        self._transition_count += 1
        seed = self._key, np.uint32(self._transition_count)
        state, info = advance_chains(
            *self._partitioned_target, sampler, self.state, parameters, seed
        )
        self.state = jax.device_put(state, self._chain_sharding)
        # One call lets the transfers overlap. The state caches its host copy for later reads.
        info, _ = jax.device_get((info, self.state))
        self.evaluation_count += int(info.evaluation_count.sum())
        return info

    def _reset_positions(self, positions: np.ndarray, inverse_temperature: float) -> np.ndarray:
        """Move the chains to `positions`, and return the tempered log density there."""
        # A transition with step size 0 from a log density of -inf is always accepted.
        log_density = np.full(len(positions), -np.inf, positions.dtype)
        state = ChainState(positions, log_density, np.zeros_like(positions))
        self.state = jax.device_put(state, self._chain_sharding)
        self._inverse_temperature = inverse_temperature
        self._apply_kernel("hmc", 0.0, 1)
        return np.asarray(self.state.log_density, float)

    def step(self, sampler: str, max_step_count: int = _MAX_LEAPFROG_STEPS) -> TransitionInfo:
        """Run one trajectory of every chain, with a jittered step size and length."""
        jitter = self._rng.uniform([0.75, 0.4], [1.1, 1.6])  # This prevents periodic trajectories.
        step_size, length = jitter * [self._step_size, _TRAJECTORY_LENGTH]
        step_count = int(np.clip(np.round(length / step_size), 1, max_step_count))
        return self._apply_kernel(sampler, step_size, step_count)

    def _adapt_kernel(
        self, sampler: str, transition_count: int, learning_rate: float, max_step_count: int
    ) -> Iterator[np.ndarray]:
        """Adapt the step size and the barrier width, and yield the positions of each transition."""
        for _ in range(transition_count):
            info = self.step(sampler, max_step_count)
            # This offset harmonic mean gives more weight to chains with low acceptance.
            acceptance = 1 / np.mean(1 / (np.nan_to_num(info.acceptance) + 0.3)) - 0.3
            log_update = learning_rate * (acceptance - _TARGET_ACCEPTANCE)
            log_update -= 0.1 * info.is_divergent.any()
            self._step_size = float(np.clip(self._step_size * np.exp(log_update), 1e-6, 1.2))
            factor = 0.85 if np.mean(info.margin < 0) > _MAX_CUT_REJECTION_RATE else 1.03
            relative_width = float(np.clip(self._relative_barrier_width * factor, 0.02, 1))
            self._relative_barrier_width = relative_width
            self._barrier_width = max(relative_width * float(np.nanstd(info.margin)), 1e-6)
            yield np.asarray(self.state.position)

    def _temper_to_posterior(self) -> None:
        """Move the chains from the prior to the posterior by adaptive likelihood tempering.

        Resampling at each stage removes chains from modes of negligible mass, and keeps the rest.
        """
        positions, inverse_temperature = self._initial_positions, 0.0
        chain_count = len(positions)
        for _ in range(_MAX_TEMPERING_STAGES):
            with np.errstate(invalid="ignore"):
                log_posteriors = self._reset_positions(positions, 1.0)
                log_likelihoods = log_posteriors - self._reset_positions(positions, 0.0)
            if not (is_finite := np.isfinite(log_likelihoods)).sum() > chain_count / 4:
                raise ValueError(
                    f"the log likelihood is NaN or infinite at {np.mean(~is_finite):.0%} of points "
                    "from the prior; narrow the prior, or fix the model"
                )
            remaining = 1 - inverse_temperature
            increment = _find_tempering_increment(log_likelihoods[is_finite], remaining)
            weights = special.softmax(np.where(is_finite, increment * log_likelihoods, -np.inf))
            inverse_temperature = 1.0 if increment == remaining else inverse_temperature + increment
            indices = resample_systematic(weights, chain_count, self._rng)
            self._reset_positions(positions[indices], inverse_temperature)
            history = list(self._adapt_kernel("hmc", 3, 1.2, _MAX_TEMPERING_LEAPFROG_STEPS))
            positions = history[-1]
            self._cholesky_factor = _estimate_cholesky_factor(
                np.concatenate(history[1:]), self._cholesky_factor
            )
            if inverse_temperature == 1:
                return
        raise ValueError(
            f"tempering reached an inverse temperature of only {inverse_temperature:.3g} in "
            f"{_MAX_TEMPERING_STAGES} stages; check that the log likelihood is smooth"
        )

    def warm_up(self, sampler: str) -> None:
        """Temper the chains to the posterior, then adapt the preconditioner and the step size."""
        self._temper_to_posterior()
        for window in _ADAPTATION_WINDOWS:
            history = list(self._adapt_kernel(sampler, window, 0.8, _MAX_LEAPFROG_STEPS // 4))
            positions = np.concatenate(history[window // 3 :])
            self._cholesky_factor = _estimate_cholesky_factor(positions)
        list(self._adapt_kernel(sampler, 8, 0.4, _MAX_LEAPFROG_STEPS))

    def reduce_step_size(self) -> None:
        """Reduce the step size after a divergent transition."""
        self._step_size *= 0.6


def resample_systematic(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` indices by systematic resampling of `weights`, which must sum to 1."""
    indices = np.searchsorted(np.cumsum(weights), (np.arange(count) + rng.random()) / count)
    return np.minimum(indices, np.flatnonzero(weights)[-1])


def _find_tempering_increment(log_likelihoods: np.ndarray, max_increment: float) -> float:
    """Return the largest increment of the inverse temperature, up to `max_increment`.

    Its importance weights have an ESS of at least half the number of chains.
    """
    increments = max_increment * np.geomspace(1, 1e-14, 400)
    weights = special.softmax(np.outer(increments, log_likelihoods), axis=1)
    has_enough_ess = np.sum(weights**2, axis=1) * len(log_likelihoods) <= 2
    return float(increments[has_enough_ess.argmax() if has_enough_ess.any() else -1])


def _estimate_cholesky_factor(
    positions: np.ndarray, previous_factor: np.ndarray | None = None
) -> np.ndarray:
    """Return the Cholesky factor of the covariance of `positions`."""
    covariance = np.atleast_2d(np.cov(positions.T.astype(float)))
    if previous_factor is not None:
        # Shrinkage keeps the duplicates from resampling from making the covariance singular.
        covariance = 0.85 * covariance + 0.15 * previous_factor @ previous_factor.T
    return np.linalg.cholesky(covariance + np.diag(1e-9 * np.diag(covariance) + 1e-30))
