"""One MCMC transition of a batch of chains, with BlackJAX's HMC or NumPyro's NUTS kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmf._backend.arrays import AnyArray
from jaxmf.emulation.network import matmul_highest_precision
from jaxmf.inference.posterior import Target


class ChainState(NamedTuple):
    """The state of one or more chains, in the priors' unconstrained coordinates."""

    position: Float[AnyArray, "*chains free"]
    log_density: Float[AnyArray, "*chains"]
    gradient: Float[AnyArray, "*chains free"]


class KernelParameters(NamedTuple):
    """The parameters of the transition kernel that the warm-up adapts."""

    cholesky_factor: Float[AnyArray, "free free"]  # The factor of the positions' covariance.
    step_size: Float[AnyArray, ""]
    step_count: Int[AnyArray, ""]  # The number of leapfrog steps, which NUTS ignores.
    inverse_temperature: Float[AnyArray, ""]  # The exponent of the likelihood.
    barrier_width: Float[AnyArray, ""]  # The scale of the density cut's barrier, in ln(density).


class TransitionInfo(NamedTuple):
    """The diagnostics of one transition, and the resulting draw in constrained coordinates."""

    acceptance: Float[AnyArray, "*chains"]
    is_divergent: Bool[AnyArray, "*chains"]
    evaluation_count: Int[AnyArray, "*chains"]
    margin: Float[AnyArray, "*chains"]  # The proposal's margin to the density cut.
    free: Float[AnyArray, "*chains free"]
    log_jacobian: Float[AnyArray, "*chains"]


def _compute_relaxed_log_density(
    target: Target, parameters: KernelParameters, position: Array
) -> Array:
    """Return the tempered log density, with a quadratic barrier outside the density cut."""
    free, log_jacobian = target.priors.constrain(position)
    log_likelihood, log_prior, margin = target.terms(free)
    barrier = (jnp.minimum(margin, 0) / parameters.barrier_width) ** 2 / 2
    return parameters.inverse_temperature * log_likelihood + log_prior + log_jacobian - barrier


def _step_hmc(
    log_density: Callable, start: ChainState, parameters: KernelParameters, key: PRNGKeyArray
) -> tuple:
    import blackjax

    state, info = blackjax.hmc.build_kernel()(
        key,
        blackjax.mcmc.hmc.HMCState(*start),
        log_density,
        parameters.step_size,
        jnp.ones_like(start.position),
        parameters.step_count,
    )
    return ChainState(*state), info.acceptance_rate, info.is_divergent, parameters.step_count


def _step_nuts(
    log_density: Callable, start: ChainState, parameters: KernelParameters, key: PRNGKeyArray
) -> tuple:
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import ParamInfo

    init_kernel, sample_kernel = hmc(lambda position: -log_density(position), algo="NUTS")
    state = init_kernel(
        ParamInfo(start.position, -start.log_density, -start.gradient),
        num_warmup=0,
        step_size=parameters.step_size,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        rng_key=key,
    )
    state = sample_kernel(state)
    end = ChainState(state.z, -state.potential_energy, -state.z_grad)
    return end, state.accept_prob, state.diverging, state.num_steps


_KERNELS = {"hmc": _step_hmc, "nuts": _step_nuts}


@partial(jax.jit, static_argnums=(1, 2))
def advance_chains(
    arrays: Any,
    static: tuple,
    sampler: str,
    state: ChainState,
    parameters: KernelParameters,
    seed: tuple,
) -> tuple[ChainState, TransitionInfo]:
    """Apply one transition of `sampler` to every chain in `state`.

    `arrays` and `static` are a partitioned `Target`, and `seed` is a key and the transition's
    index. A trajectory may enter the barrier, but a proposal outside the density cut is rejected.
    The kernel is reversible, so its stationary distribution is exactly the posterior with the cut.
    """
    static_leaves, structure = static
    target = jax.tree.unflatten(structure, eqx.combine(arrays, list(static_leaves)))
    factor = parameters.cholesky_factor
    inverse_factor = jnp.linalg.inv(factor)

    def advance_chain(start: ChainState, key: PRNGKeyArray) -> tuple[ChainState, TransitionInfo]:
        def to_position(offset: Array) -> Array:
            return matmul_highest_precision(factor, offset) + start.position

        def compute_log_density(offset: Array) -> Array:
            return _compute_relaxed_log_density(target, parameters, to_position(offset))

        # The kernels use whitened offsets from `start`, so their mass matrix is the identity.
        origin = start._replace(
            position=jnp.zeros_like(start.position),
            gradient=matmul_highest_precision(start.gradient, factor),
        )
        whitened, acceptance, is_divergent, evaluation_count = _KERNELS[sampler](
            compute_log_density, origin, parameters, key
        )
        proposal = ChainState(
            to_position(whitened.position),
            whitened.log_density,
            matmul_highest_precision(whitened.gradient, inverse_factor),
        )
        margin = (
            jnp.ones(())
            if target.cut is None
            else target.terms(target.priors.constrain(proposal.position)[0])[2]
        )
        end = jax.tree.map(partial(jnp.where, margin >= 0), proposal, start)
        free, log_jacobian = target.priors.constrain(end.position)
        info = TransitionInfo(
            acceptance, is_divergent, evaluation_count, margin, free, log_jacobian
        )
        return end, info

    keys = jax.random.split(jax.random.fold_in(*seed), len(state.position))
    return jax.vmap(advance_chain)(state, keys)
