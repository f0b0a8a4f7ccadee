"""Compare `inference.sample` with BlackJAX's ChEES, MEADS and MAMS on an 11-parameter posterior.

Every sampler uses the posterior of `sampling.py` in the same unconstrained coordinates, starts from
the same prior draws, and runs until the minimum bulk ESS is 4,000 and the maximum R-hat is 1.01.
Gradient evaluations include the warm-up. CPU seconds include compilation and the diagnostics.

The BlackJAX tuners would count a rejection at the hard density cut as a divergence, so they get a
quadratic barrier outside it. The cut is far from the posterior's mass, which the script checks.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import sampling
from blackjax.adaptation.mclmc_adaptation import MCLMCAdaptationState
from blackjax.mcmc import adjusted_mclmc_dynamic

from jaxmf import inference
from jaxmf.inference.chain import MAX_R_HAT
from jaxmf.inference.diagnostics import compute_bulk_ess, compute_r_hat
from jaxmf.inference.ensemble import sample_initial_positions
from jaxmf.inference.posterior import Target, map_rows

MIN_ESS, REFERENCE_ESS = 4000, 10_000
BARRIER_WIDTH = 0.1  # in ln(density)
# A chain is an outlier if its final log density is this far below the highest.
OUTLIER_LOG_DENSITY = 50
MAMS_TARGET_ACCEPTANCE, MAX_TRAJECTORY_STEPS = 0.9, 64
COLUMNS = (
    *("sampler", "chains", "converged", "gradients", "in warm-up", "CPU s", "min ESS", "max R-hat"),
    *("outlier chains", "mean error / std", "std error"),
)


class CountedLogDensity:
    """The unconstrained log density, which counts the points at which it is evaluated."""

    def __init__(self, target: Target):
        self.target, self.evaluation_count = target, 0

    def count_points(self, positions: np.ndarray) -> np.ndarray:
        self.evaluation_count += positions.size // positions.shape[-1]
        return np.zeros(positions.shape[:-1], positions.dtype)

    def __call__(self, position: jax.Array) -> jax.Array:
        # Adding the callback's result keeps XLA from removing it. It runs once for each batch.
        zero = jax.pure_callback(
            self.count_points,
            jax.ShapeDtypeStruct((), position.dtype),
            jax.lax.stop_gradient(position),
            vmap_method="expand_dims",
        )
        free, log_jacobian = self.target.priors.constrain(position + zero)
        log_likelihood, log_prior, margin = self.target.terms(free)
        barrier = (jnp.minimum(margin, 0) / BARRIER_WIDTH) ** 2 / 2
        return log_likelihood + log_prior + log_jacobian - barrier


class Run(NamedTuple):
    """The draws of one sampler in constrained coordinates, and their cost."""

    draws: np.ndarray
    final_log_densities: np.ndarray
    evaluation_count: int
    warm_up_evaluation_count: int | None = None


def tune_chees(
    log_density: Callable, positions: jax.Array, key: jax.Array, *, step_count: int
) -> tuple[Callable, Any]:
    """Tune ChEES-HMC with the diagonal mass matrix that BlackJAX advises for dispersed starts."""
    adaptation = blackjax.chees_adaptation(
        log_density,
        len(positions),
        mass_matrix_estimation="diagonal",
        max_leapfrog_steps=MAX_TRAJECTORY_STEPS,
    )
    optimizer = optax.adam(0.25, b1=0, b2=0.95)
    (states, parameters), _ = adaptation.run(
        key, positions, 0.01, optimizer, step_count, max_sampling_steps=100_000
    )
    return blackjax.dhmc(log_density, **parameters).step, states


def tune_meads(
    log_density: Callable, positions: jax.Array, key: jax.Array, *, step_count: int, dense: bool
) -> tuple[Callable, Any]:
    """Tune generalised HMC with MEADS. A low-rank metric of full rank is a dense one."""
    rank = positions.shape[1] if dense else None
    adaptation = blackjax.meads_adaptation(log_density, len(positions), low_rank_rank=rank)
    (states, parameters), _ = adaptation.run(key, positions, step_count)
    return blackjax.ghmc(log_density, **parameters).step, states


def init_mams(log_density: Callable, positions: jax.Array, key: jax.Array) -> Any:
    """Give all chains one key for their trajectory lengths, so that `vmap` wastes no steps."""
    init_chain = partial(adjusted_mclmc_dynamic.init, logdensity_fn=log_density)
    return jax.jit(jax.vmap(partial(init_chain, random_generator_arg=key)))(positions)


def build_mams_kernel() -> Callable:
    """Limit the trajectories, which the tuner lengthens without bound as the step size falls."""
    draw_step_count = adjusted_mclmc_dynamic.make_random_trajectory_length_fn(True)
    return adjusted_mclmc_dynamic.build_kernel(
        lambda key, mean: jnp.minimum(draw_step_count(key, mean), MAX_TRAJECTORY_STEPS)
    )


def bind_mams_parameters(log_density: Callable, parameters: Any) -> Callable:
    return partial(
        build_mams_kernel(),
        logdensity_fn=log_density,
        step_size=parameters.step_size,
        inverse_mass_matrix=parameters.inverse_mass_matrix,
        integration_steps_params=(parameters.L / parameters.step_size,),
    )


def tune_mams(
    log_density: Callable, positions: jax.Array, key: jax.Array, *, step_count: int
) -> tuple[Callable, Any]:
    """Tune MAMS with a diagonal mass matrix in each chain, and use the median parameters."""
    # The default initial step size suits a posterior of unit width; this one's is below 0.1.
    step_size = jnp.array(0.02)
    initial_parameters = MCLMCAdaptationState(step_size, step_size, jnp.ones(positions.shape[1]))

    def tune_chain(state: Any, key: jax.Array) -> tuple:
        # The tuner takes 0.3 * num_steps transitions.
        return blackjax.adjusted_mclmc_find_L_and_step_size(
            build_mams_kernel(),
            log_density,
            round(step_count / 0.3),
            state,
            key,
            MAMS_TARGET_ACCEPTANCE,
            params=initial_parameters,
        )[:2]

    init_key, *keys = jax.random.split(key, 1 + len(positions))
    states = init_mams(log_density, positions, init_key)
    states, parameters = jax.jit(jax.vmap(tune_chain))(states, jnp.stack(keys))
    parameters = jax.tree.map(partial(np.median, axis=0), parameters)
    return bind_mams_parameters(log_density, parameters), states


def tune_dense_mams(
    log_density: Callable, positions: jax.Array, key: jax.Array, **options: int
) -> tuple[Callable, Any]:
    """Tune MAMS with a dense metric, which BlackJAX estimates from one MCLMC pilot chain."""
    *pilot_keys, tuning_key, init_key, burn_in_key = jax.random.split(key, 5)
    # `mclmc_lrd_warmup` returns no state, and its kernel cannot leave the prior's tails. So one
    # chain reaches the posterior by MCLMC, and all chains start from there, as in the tuner.
    pilot_state, *_ = blackjax.mclmc_find_L_and_step_size(
        mclmc_kernel=blackjax.mclmc.build_kernel(),
        logdensity_fn=log_density,
        num_steps=3000,
        state=blackjax.mclmc.init(positions[0], log_density, pilot_keys[0]),
        rng_key=pilot_keys[1],
    )
    parameters = blackjax.mclmc_lrd_warmup(
        log_density,
        pilot_state.position,
        tuning_key,
        k=positions.shape[1],
        inner_kernel="adjusted_mclmc",
        **options,
    )
    step = bind_mams_parameters(log_density, parameters)
    states = init_mams(log_density, jnp.tile(pilot_state.position, (len(positions), 1)), init_key)
    return step, run_block(step, states, burn_in_key)[0]


SHORT_PILOT = {"pilot_num_samples": 2000, "lrd_num_steps": 300, "adjusted_num_steps": 300}
# The number of chains and the tuner of each BlackJAX configuration.
PEERS = {
    "ChEES, 150 steps": (16, partial(tune_chees, step_count=150)),
    "ChEES, 400 steps": (16, partial(tune_chees, step_count=400)),
    "MEADS, diagonal, 1000 steps": (64, partial(tune_meads, step_count=1000, dense=False)),
    "MEADS, dense, 500 steps": (64, partial(tune_meads, step_count=500, dense=True)),
    "MAMS, diagonal, 600 steps": (16, partial(tune_mams, step_count=600)),
    "MAMS, dense, default pilot": (16, tune_dense_mams),
    "MAMS, dense, short pilot": (16, partial(tune_dense_mams, **SHORT_PILOT)),
}


@partial(jax.jit, static_argnums=0)
def run_block(step: Callable, states: Any, key: jax.Array) -> tuple[Any, jax.Array]:
    """Apply 50 transitions to every chain, and return the final states and all the positions."""

    def advance_chains(states: Any, keys: jax.Array) -> tuple[Any, jax.Array]:
        states, _ = jax.vmap(step)(keys, states)
        return states, states.position

    return jax.lax.scan(advance_chains, states, jax.random.split(key, (50, len(states.position))))


def is_converged(draws: np.ndarray) -> bool:
    return compute_bulk_ess(draws).min() >= MIN_ESS and compute_r_hat(draws).max() <= MAX_R_HAT


def constrain_position(target: Target, position: jax.Array) -> jax.Array:
    return target.priors.constrain(position)[0]


def run_peer(
    tune: Callable, target: Target, positions: np.ndarray, key: jax.Array, max_evaluations: int
) -> Run:
    log_density = CountedLogDensity(target)
    tuning_key, sampling_key = jax.random.split(key)
    step, states = tune(log_density, jnp.asarray(positions), tuning_key)
    jax.block_until_ready(states)
    warm_up_count, blocks, next_check = log_density.evaluation_count, [], 2
    while not blocks or log_density.evaluation_count < max_evaluations:
        states, block = run_block(step, states, jax.random.fold_in(sampling_key, len(blocks)))
        blocks.append(np.swapaxes(np.asarray(block), 0, 1))
        if len(blocks) >= next_check:
            if is_converged(np.hstack(blocks)):
                break
            next_check = 1.1 * len(blocks)
    draws = map_rows(constrain_position, target, np.hstack(blocks))
    return Run(draws, np.asarray(states.logdensity), log_density.evaluation_count, warm_up_count)


def run_jaxmf(posterior: inference.Posterior, key: jax.Array) -> Run:
    try:
        chain = inference.sample(posterior, key, effective_size=MIN_ESS, max_draws=1000)
    except inference.ConvergenceError as error:
        chain = error.chain
    return Run(chain.draws, chain.log_density[:, -1], chain.evaluations)


def print_row(name: str, call: Callable[[], Run], reference_draws: np.ndarray) -> None:
    """Time `call` with empty compilation caches, and compare its draws with `reference_draws`."""
    jax.clear_caches()
    start = time.process_time()
    try:
        run = call()
    except ValueError as error:  # `mclmc_lrd_warmup` raises this if its pilot chain fails.
        print(f"| {name} | | failed: {error} |", flush=True)
        return
    seconds = time.process_time() - start
    mean, std = reference_draws.mean(axis=0), reference_draws.std(axis=0)
    min_log_density = np.nanmax(run.final_log_densities) - OUTLIER_LOG_DENSITY
    cells = (
        name,
        len(run.draws),
        "yes" if is_converged(run.draws) else "no",
        f"{run.evaluation_count:,}",
        f"{run.warm_up_evaluation_count:,}" if run.warm_up_evaluation_count else "",
        f"{seconds:.0f}",
        f"{compute_bulk_ess(run.draws).min():,.0f}",
        f"{compute_r_hat(run.draws).max():.3f}",
        np.sum(~(run.final_log_densities > min_log_density)),
        f"{np.max(np.abs(run.draws.mean(axis=(0, 1)) - mean) / std):.2f}",
        f"{np.max(np.abs(run.draws.std(axis=(0, 1)) / std - 1)):.0%}",
    )
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main(scale: float, seed: int, start: str, max_evaluations: int, prefixes: list[str]) -> None:
    # JAX reads this setting only at its first compilation.
    jax.config.update("jax_enable_compilation_cache", False)
    posterior, key = sampling.build_posterior(scale), jax.random.key(seed)
    target = posterior.target
    reference = inference.sample(posterior, jax.random.key(1000), effective_size=REFERENCE_ESS)
    reference_draws = reference.draws.reshape(-1, len(posterior.names))
    margins = map_rows(lambda target, free: target.terms(free)[2], target, reference_draws[::10])
    if margins.min() < 0.1:
        raise ValueError(f"the posterior reaches the density cut: its margin is {margins.min()}")
    print(f"scale {scale}, seed {seed}; the BlackJAX chains start from the {start}\n")
    print(f"| {' | '.join(COLUMNS)} |\n|---{'|--:' * (len(COLUMNS) - 1)}|")
    calls = {"jaxmf": partial(run_jaxmf, posterior, key)}
    for name, (chain_count, tune) in PEERS.items():
        if start == "prior":
            positions = sample_initial_positions(target, key, chain_count)
        else:
            final_draws = jnp.asarray(reference.draws[:chain_count, -1], float)
            positions = jax.vmap(target.priors.unconstrain)(final_draws)
        calls[name] = partial(run_peer, tune, target, positions, key, max_evaluations)
    for name, call in calls.items():
        if name.startswith(tuple(prefixes)):
            print_row(name, call, reference_draws)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefixes", nargs="*", default=[""], help="of the samplers' names to run")
    parser.add_argument("--scale", type=float, default=0.5, help="of the emulator's training set")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--start",
        choices=["prior", "posterior"],
        default="prior",
        help="posterior gives the BlackJAX samplers converged initial positions at no cost",
    )
    parser.add_argument(
        "--max-evaluations", type=int, default=200_000, help="at which a BlackJAX sampler stops"
    )
    main(**vars(parser.parse_args()))
