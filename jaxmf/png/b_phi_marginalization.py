"""Draws of f_NL and b_phi from a chain in B = b_phi f_NL (arXiv:2607.01314, appendix A).

``p(f) ~ prior(f) prod_i integral of L_i(b f) prior_i(b) db``, where L_i is the likelihood of sample
i, marginalised over its nuisance parameters. Quadrature on grids handles the curved degeneracy,
heavy tails and two modes that this posterior can have.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import special

from jaxmf._backend.arrays import AnyArray
from jaxmf.inference import Chain, Posterior
from jaxmf.inference.posterior import map_rows

_GRID_SIZE, _GRID_HALF_WIDTH = 257, 9.0  # of the grid in B; the second in standard deviations
_CELLS_PER_SCALE, _MIN_CELLS, _MAX_CELLS = 8, 1024, 2**14
_ROWS_PER_CHUNK = 2**12


def estimate_support(prior: Any) -> Float[np.ndarray, "2"]:
    """Return bounds that contain nearly all of `prior`, a NumPyro distribution or a constant."""
    if not hasattr(prior, "log_prob"):
        return np.full(2, prior, float)
    bounds = np.array(
        [getattr(prior.support, name, np.nan) for name in ("lower_bound", "upper_bound")], float
    )
    if np.isfinite(bounds).all():
        return bounds
    draws = np.asarray(_sample_prior(prior, np.zeros(4, np.uint32)), float)
    padded = np.array([draws.min(), draws.max()]) + np.ptp(draws) * np.array([-0.3, 0.3])
    return np.where(np.isfinite(bounds), bounds, padded)


@eqx.filter_jit
def _sample_prior(prior: Any, key_data: AnyArray) -> Array:
    return prior.sample(jax.random.wrap_key_data(jnp.asarray(key_data), impl="rbg"), (4096,))


@eqx.filter_jit
def _evaluate_log_prob(prior: Any, values: AnyArray) -> Array:
    return prior.log_prob(values)


class _PriorGrid(NamedTuple):
    """A prior that is discretised on cells of equal width."""

    centres: np.ndarray
    weights: np.ndarray
    width: float

    @classmethod
    def from_prior(cls, prior: Any, min_scale: float) -> "_PriorGrid":
        """Discretise `prior` finely enough to resolve features of the size `min_scale`."""
        low, high = estimate_support(prior)
        if low == high:
            return cls(np.array([low]), np.ones(1), 0.0)
        min_count = np.clip((high - low) / min_scale * _CELLS_PER_SCALE, _MIN_CELLS, _MAX_CELLS)
        cell_count = 2 ** int(np.ceil(np.log2(min_count)))
        edges, width = np.linspace(low, high, 1 + cell_count, retstep=True)
        centres = edges[1:] - width / 2
        log_weights = np.asarray(_evaluate_log_prob(prior, centres), float)
        return cls(centres, special.softmax(log_weights), float(width))

    def sample_within_cells(self, cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw one uniform value inside each of `cells`."""
        return self.centres[cells] + self.width * (rng.random(len(cells)) - 0.5)


class MarginalLikelihood:
    """One sample's L(B): the chain's mean of B's exact distribution given the nuisance parameters.

    This estimate is far smoother than a histogram of B, and extends further into the tails.
    """

    def __init__(self, posterior: Posterior, chain: Chain, sample_index: int, name: str):
        column, draws = chain.free.index(name), chain.draws[..., : len(chain.free)]
        self.mean, self.std = draws[..., column].mean(), draws[..., column].std()
        bounds = (chain.ranges[:, column] - self.mean) / self.std
        low, high = np.clip(bounds, -_GRID_HALF_WIDTH, _GRID_HALF_WIDTH)
        self.offsets = np.linspace(low, high, _GRID_SIZE)
        target: Any = posterior.target
        nodes = self.mean + self.std * np.array([-1.0, 0, 1])
        constants = target.likelihood.parts[sample_index], target.priors, name, nodes
        self.coefficients = map_rows(_compute_quartic, constants, draws).reshape(-1, 4)
        powers, self.density, log_norms = _compute_powers(self.offsets), np.zeros(_GRID_SIZE), []
        for start in range(0, len(self.coefficients), _ROWS_PER_CHUNK):
            log_likelihoods = self.coefficients[start : start + _ROWS_PER_CHUNK] @ powers
            maxima = log_likelihoods.max(axis=1)
            totals = (likelihoods := np.exp(log_likelihoods - maxima[:, None])).sum(axis=1)
            self.density += (1 / totals) @ likelihoods
            log_norms.append(maxima + np.log(totals))
        self.log_norms = np.concatenate(log_norms)

    def __call__(self, products: np.ndarray) -> np.ndarray:
        grid = self.mean + self.std * self.offsets
        return np.interp(products, grid, self.density / self.density.max(), 0, 0)

    def resample_rows(
        self, products: Float[np.ndarray, " draws"], rng: np.random.Generator
    ) -> tuple[Int[np.ndarray, " draws"], float]:
        """Draw a row of the chain given each B in `products`. Also return the ESS per row."""
        step = self.offsets[1] - self.offsets[0]
        coordinates = ((products - self.mean) / self.std - self.offsets[0]) / step
        rows, mean_weights = np.empty(len(products), int), np.zeros(len(self.coefficients))
        cells = np.rint(coordinates).astype(int).clip(0, _GRID_SIZE - 1)
        for cell, indices in _group_indices(cells):
            log_likelihoods = self.coefficients @ _compute_powers(self.offsets[cell])
            weights = special.softmax(log_likelihoods - self.log_norms)
            rows[indices] = _sample_indices(weights, len(indices), rng)
            mean_weights += weights * len(indices) / len(products)
        return rows, float(1 / (len(mean_weights) * mean_weights @ mean_weights))


def _compute_powers(offsets: float | np.ndarray) -> np.ndarray:
    return np.array([offsets**power for power in range(1, 5)])


def _compute_quartic(constants: tuple, free: Array) -> Array:
    """Return the coefficients of ln L in powers 1 to 4 of the standardised B.

    The residual is quadratic in B, so its values at three nodes determine them.
    """
    residual, priors, name, nodes = constants
    below, middle, above = jax.vmap(lambda b: residual(priors.to_dict(free) | {name: b}))(nodes)
    linear, quadratic = (above - below) / 2, (above + below) / 2 - middle
    dot = partial(jnp.dot, precision="highest")
    second = dot(linear, linear) / 2 + dot(middle, quadratic)
    third, fourth = dot(linear, quadratic), dot(quadratic, quadratic) / 2
    return -jnp.stack([dot(middle, linear), second, third, fourth])


def _group_indices(labels: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield each distinct label with the indices at which it occurs."""
    order = np.argsort(labels, kind="stable")
    values, starts = np.unique(labels[order], return_index=True)
    return zip(values, np.split(order, starts[1:]), strict=True)


def _sample_indices(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` indices with probabilities proportional to `weights`."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative, rng.random(count) * cumulative[-1], side="right")


def sample_factors(
    likelihoods: Sequence[MarginalLikelihood],
    f_nl_prior: Any,
    b_phi_priors: Sequence[Any],
    count: int,
    rng: np.random.Generator,
) -> tuple[Float[np.ndarray, " count"], list[Float[np.ndarray, " count"]]]:
    """Draw `count` values of f_NL and of each sample's b_phi from their joint posterior."""
    max_f_nl = np.abs(estimate_support(f_nl_prior)).max()
    terms = [
        (likelihood, _PriorGrid.from_prior(prior, likelihood.std / (max_f_nl or 1)))
        for likelihood, prior in zip(likelihoods, b_phi_priors, strict=True)
    ]
    scales = (likelihood.std / (np.abs(b_phi.centres).max() or 1) for likelihood, b_phi in terms)
    f_nl = _PriorGrid.from_prior(f_nl_prior, min(scales))
    weights = f_nl.weights
    for likelihood, b_phi in terms:
        weights = weights * [likelihood(f * b_phi.centres) @ b_phi.weights for f in f_nl.centres]
    if not weights.any():
        raise ValueError(
            "no f_NL within its prior is consistent with all samples and their b_phi priors; "
            "compare their b_phi f_NL with sample(posterior(samples, mode='bfnl'), key)"
        )
    f_nl_cells = _sample_indices(weights, count, rng)
    b_phi_draws = [np.empty(count) for _ in terms]
    for cell, indices in _group_indices(f_nl_cells):
        for (likelihood, b_phi), draws in zip(terms, b_phi_draws, strict=True):
            conditional = likelihood(f_nl.centres[cell] * b_phi.centres) * b_phi.weights
            b_phi_cells = _sample_indices(conditional, len(indices), rng)
            draws[indices] = b_phi.sample_within_cells(b_phi_cells, rng)
    return f_nl.sample_within_cells(f_nl_cells, rng), b_phi_draws
