"""The driver that samples a posterior until its convergence checks pass."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxmf._backend.memory import require_memory
from jaxmf._backend.random import as_key, make_numpy_generator
from jaxmf._backend.tuning import get_tuning
from jaxmf.inference.chain import Chain
from jaxmf.inference.diagnostics import compute_bulk_ess
from jaxmf.inference.ensemble import Ensemble, resample_systematic
from jaxmf.inference.nested import NestedRun, run_nested
from jaxmf.inference.posterior import Posterior, Target, map_rows

Sampler = Literal["hmc", "nuts", "nested"]
_MIN_DRAWS, _INITIAL_DRAWS, _MAX_RESTARTS, _MIN_ESS_PER_CHAIN = 8, 100, 3, 128
_DEFAULT_LIVE_POINTS, _MAX_NESTED_RUNS = 1024, 64


def sample(
    posterior: Posterior,
    key: PRNGKeyArray,
    *,
    effective_size: int = 4000,
    sampler: str = "hmc",
    chains: int | None = None,
    max_draws: int = 10_000,
    devices: Sequence[Any] | None = None,
    progress: Callable[[int], Any] | None = None,
) -> Chain:
    """Sample a posterior until every free parameter has the requested ESS and R-hat <= 1.01.

    Parameters
    ----------
    posterior
        The `Posterior` to sample.
    key
        A JAX random key.
    effective_size
        The minimum effective sample size (ESS) over the free parameters.
    sampler
        ``"hmc"``, the default and by far the fastest, is BlackJAX's Hamiltonian Monte Carlo with
        the same number of leapfrog steps in every chain. ``"nuts"`` is NumPyro's No-U-Turn
        sampler. ``"nested"`` is BlackJAX's nested sampling, which needs no gradient, finds
        separate modes, and estimates the evidence.
    chains
        The number of chains, at least 16 and at least 4 per free parameter. The default is 64 on a
        CPU and 1,024 per GPU, doubled for a large `effective_size`. For nested sampling it is the
        number of live points, 1,024 by default.
    max_draws
        The maximum number of draws per chain, at which HMC and NUTS stop.
    devices
        The JAX devices that the chains are sharded across; all local devices by default. Nested
        sampling uses one device.
    progress
        A callback that receives the number of samples that each step adds. By default progress is
        not reported.

    Returns
    -------
    Chain
        Equally weighted samples, without the warm-up draws.

    Raises
    ------
    ConvergenceError
        If the convergence checks still fail when the run stops. Its `chain` holds the samples.
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(
            f"posterior must be a Posterior, got {type(posterior).__name__}; "
            "Posterior.from_log_likelihood accepts any JAX function"
        )
    if sampler not in get_args(Sampler):
        raise ValueError(f"sampler must be one of {', '.join(get_args(Sampler))}, got {sampler!r}")
    if not effective_size >= 1:
        raise ValueError(f"effective_size must be at least 1, got {effective_size}")
    if max_draws < _MIN_DRAWS:
        raise ValueError(f"max_draws must be at least {_MIN_DRAWS}, got {max_draws}")
    parameter_count = len(posterior.names)
    min_chains = max(4 * parameter_count, 16)
    if chains is not None and chains < min_chains:
        raise ValueError(
            f"chains must be at least {min_chains} for {parameter_count} free parameters, "
            f"got {chains}"
        )
    min_ess = int(effective_size)
    require_memory(100 * min_ess * parameter_count, "this chain", "lower effective_size")
    progress = progress or (lambda _: None)
    if sampler == "nested":
        live_count = chains or max(_DEFAULT_LIVE_POINTS, min_chains)
        chain = _sample_nested(posterior, as_key(key), min_ess, live_count, progress)
    else:
        devices = jax.local_devices() if devices is None else devices
        requested_count = chains or max(_choose_chain_count(min_ess, devices), min_chains)
        chain_count = -(-requested_count // len(devices)) * len(devices)
        ensemble = Ensemble(posterior.target, as_key(key), chain_count, devices)
        chain = _sample_mcmc(posterior, ensemble, sampler, min_ess, max_draws, progress)
    chain = _append_derived(posterior, chain)
    chain.require_converged()
    return chain


def build_chain(posterior: Posterior, **fields: Any) -> Chain:
    """Build a `Chain` from `fields` and the names, ranges and fixed values of `posterior`."""
    priors = posterior.target.priors
    return Chain(
        names=posterior.names,
        ranges=np.asarray(priors.ranges, float),
        fixed={name: float(value) for name, value in priors.fixed.items()},
        approximate=posterior.approximate,
        **fields,
    )


def _choose_chain_count(min_ess: int, devices: Sequence[Any]) -> int:
    """Return the default number of chains for these devices."""
    # CPU devices share the same cores, so more of them do not justify more chains.
    count = get_tuning().chains * (1 if devices[0].platform == "cpu" else len(devices))
    # More chains give larger matrix products, but R-hat needs an ESS of about 100 per chain.
    return 2 * count if min_ess >= _MIN_ESS_PER_CHAIN * 2 * count else count


def _sample_mcmc(
    posterior: Posterior,
    ensemble: Ensemble,
    sampler: str,
    min_ess: int,
    max_draws: int,
    progress: Callable,
) -> Chain:
    """Warm up `ensemble`, then extend its chains until they converge or reach `max_draws`."""
    ensemble.warm_up(sampler)
    records: list[tuple] = []
    draw_count, remaining_restarts = min(_INITIAL_DRAWS, max_draws), _MAX_RESTARTS
    while True:
        while len(records) < draw_count:
            info = ensemble.step(sampler)
            log_density = np.asarray(ensemble.state.log_density) - info.log_jacobian
            records.append((info.free, log_density, info.is_divergent))
            progress(len(log_density))
            if remaining_restarts and len(records) <= _INITIAL_DRAWS and info.is_divergent.any():
                ensemble.reduce_step_size()
                records, remaining_restarts = [], remaining_restarts - 1
        draws, log_density, is_divergent = (
            np.stack(column, axis=1) for column in zip(*records, strict=True)
        )
        chain = build_chain(
            posterior,
            draws=draws.astype(float),
            log_density=log_density.astype(float),
            effective_sizes=compute_bulk_ess(draws),
            requested_size=min_ess,
            sampler=sampler,
            divergences=int(is_divergent.sum()),
            evaluations=ensemble.evaluation_count,
        )
        ess_ratio = min_ess / max(chain.effective_sizes.min(), 1)
        if draw_count == max_draws or (ess_ratio <= 1 and chain.converged):
            return chain
        growth_factor = np.clip(1.02 * ess_ratio, 1.05, 8) if ess_ratio > 1 else 1.5
        draw_count = min(math.ceil(draw_count * growth_factor), max_draws)


def _sample_nested(
    posterior: Posterior, key: PRNGKeyArray, min_ess: int, live_count: int, progress: Callable
) -> Chain:
    """Repeat nested sampling, with each run as a chain, so that R-hat detects disagreement."""
    rng = make_numpy_generator(key)
    runs: list[NestedRun] = []
    while True:
        runs.append(run_nested(posterior.target, jax.random.fold_in(key, len(runs)), live_count))
        draw_count = 2 * round(min(1 / np.sum(run.weights**2) for run in runs))
        progress(draw_count)
        if len(runs) == 1:
            continue
        indices = [
            rng.permutation(resample_systematic(run.weights, draw_count, rng)) for run in runs
        ]
        positions = np.array([run.positions[rows] for run, rows in zip(runs, indices, strict=True)])
        free, log_density = map_rows(_constrain_and_evaluate, posterior.target, positions)
        ess = sum(draw_count**2 / np.sum(np.bincount(rows) ** 2) for rows in indices)
        log_evidences = [run.log_evidence for run in runs]
        variance = max(
            np.mean([run.log_evidence_variance for run in runs]), np.var(log_evidences, ddof=1)
        )
        chain = build_chain(
            posterior,
            draws=free,
            log_density=log_density,
            effective_sizes=np.full(free.shape[-1], ess),
            requested_size=min_ess,
            sampler="nested",
            log_evidence=float(np.mean(log_evidences)),
            log_evidence_error=float(np.sqrt(variance / len(runs))),
        )
        # If 8 runs with enough samples still disagree, further runs will not lower R-hat.
        if chain.converged or len(runs) == _MAX_NESTED_RUNS or (ess >= min_ess and len(runs) >= 8):
            return chain


def _constrain_and_evaluate(target: Target, position: Array) -> tuple[Array, Array]:
    """Return the free parameters at the unconstrained `position`, and their log density."""
    free = target.priors.constrain(position)[0]
    return free, target.compute_uncut_log_density(free)


def _append_derived(posterior: Posterior, chain: Chain) -> Chain:
    """Return `chain` with a column for each derived parameter of `posterior`."""
    columns = posterior.derived_at(chain.draws)
    if not columns:
        return chain  # A copy would recompute the cached R-hat.
    draws = np.dstack([chain.draws, *columns.values()])
    return dataclasses.replace(chain, names=(*chain.names, *columns), draws=draws)
