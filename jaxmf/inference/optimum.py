"""The maximum a posteriori (MAP) estimate."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmf.inference.chain import Chain
from jaxmf.inference.posterior import Posterior, Target

_START_COUNT = 4
_LOG_DENSITY_INDEX, _MARGIN_INDEX = 0, 1


class BestFit(NamedTuple):
    """The maximum of a posterior, as `best_fit` returns it.

    Parameters
    ----------
    parameters
        The value of every parameter by name, the fixed ones included.
    log_density
        The value of `Posterior.log_density` at the maximum.
    """

    parameters: dict[str, float]
    log_density: float


def best_fit(posterior: Posterior, chain: Chain) -> BestFit:
    """Maximise a posterior within the priors' ranges and the density cut.

    Parameters
    ----------
    posterior
        The posterior to maximise.
    chain
        Samples with the same free parameters. The optimiser (SLSQP) starts from each of the 4
        draws with the highest log density.

    Returns
    -------
    BestFit
        The best of the starting points and the optimiser's results.
    """
    from scipy.optimize import minimize

    if chain.free != posterior.names:
        raise ValueError(
            f"chain has the free parameters {chain.free}, but posterior has {posterior.names}"
        )
    draws = chain.draws[..., : len(chain.free)].reshape(-1, len(chain.free))
    mean, std = draws.mean(axis=0), draws.std(axis=0)
    # Small tolerances keep float32 rounding from crossing a prior bound or the density cut.
    bounds = ((chain.ranges - mean) / std + np.array([[1e-4], [-1e-4]])).T

    def compute_value(index: int, standardized: np.ndarray) -> np.ndarray:
        values, _ = _compute_objective_and_margin(posterior.target, mean + std * standardized)
        return np.asarray(values[index], float)

    def compute_gradient(index: int, standardized: np.ndarray) -> np.ndarray:
        _, jacobian = _compute_objective_and_margin(posterior.target, mean + std * standardized)
        return np.asarray(jacobian[index], float) * std

    cut_constraint = {
        "type": "ineq",
        "fun": lambda x: compute_value(_MARGIN_INDEX, x) - 1e-5,
        "jac": lambda x: compute_gradient(_MARGIN_INDEX, x),
    }
    candidates = list(draws[np.argsort(chain.log_density.ravel())[-_START_COUNT:]])
    for start in tuple(candidates):
        result = minimize(
            lambda x: -compute_value(_LOG_DENSITY_INDEX, x),
            (start - mean) / std,
            jac=lambda x: -compute_gradient(_LOG_DENSITY_INDEX, x),
            method="SLSQP",
            bounds=bounds,
            constraints=cut_constraint,
        )
        candidates.append(mean + std * result.x)
    log_densities = np.nan_to_num(
        [float(posterior.log_density(free)) for free in candidates], nan=-np.inf
    )
    values = posterior.target.priors.to_dict(candidates[log_densities.argmax()])
    parameters = {name: float(value) for name, value in values.items()}
    return BestFit(parameters, float(log_densities.max()))


@eqx.filter_jit
def _compute_objective_and_margin(target: Target, free: Array) -> tuple[Array, Array]:
    """Return the log density and the margin to the cut as one vector, and its Jacobian."""

    def compute_values(free: Array) -> Array:
        log_likelihood, log_prior, margin = target.terms(free)
        return jnp.stack([log_likelihood + log_prior, margin])

    return compute_values(free), jax.jacrev(compute_values)(free)
