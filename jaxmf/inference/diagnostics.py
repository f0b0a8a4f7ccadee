"""Bulk ESS and rank-normalised split R-hat (Vehtari et al. 2021), computed on the host.

These are the estimators of BlackJAX's `ess_bulk` and `rhat`. `sample` evaluates them at several
chain lengths in each run, and those two functions compile for 2 to 3 s at each length. So the ranks
come from NumPy, and neither library function called here compiles anything for a new length.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import special


def compute_bulk_ess(draws: Float[np.ndarray, "chains draws free"]) -> Float[np.ndarray, " free"]:
    """Return each parameter's bulk effective sample size, capped at the number of draws."""
    from numpyro.diagnostics import effective_sample_size

    sizes = np.nan_to_num(
        _map_split_chains(lambda values: effective_sample_size(_normalize_ranks(values)), draws)
    )
    # Antithetic draws give an estimate above their number, or a negative one.
    return np.where(sizes < 0, np.inf, sizes).clip(max=draws[..., 0].size)


def compute_r_hat(draws: Float[np.ndarray, "chains draws free"]) -> Float[np.ndarray, " free"]:
    """Return the larger of each parameter's bulk and folded R-hat; infinity if it is constant."""
    from blackjax.diagnostics import potential_scale_reduction

    def normalize_bulk_and_folded(values: np.ndarray) -> Float[np.ndarray, "2 halves length"]:
        folded = np.abs(values - np.median(values))
        return np.stack([_normalize_ranks(values), _normalize_ranks(folded)])

    scores = _map_split_chains(normalize_bulk_and_folded, draws)
    with np.errstate(invalid="ignore", divide="ignore"):
        r_hats = np.asarray(potential_scale_reduction(scores, chain_axis=2, sample_axis=3), float)
    return np.where(np.isnan(r_hats), np.inf, r_hats).reshape(-1, 2).max(axis=1)


def _map_split_chains(
    function: Callable[[np.ndarray], Any], draws: Float[np.ndarray, "chains draws free"]
) -> Float[np.ndarray, "free ..."]:
    """Apply `function` to each parameter's half chains, whose means differ if the chains drift."""
    half_length = draws.shape[1] // 2

    def apply_to_parameter(values: Float[np.ndarray, "chains draws"]) -> Any:
        with np.errstate(invalid="ignore", divide="ignore"):
            return function(values[:, : 2 * half_length].reshape(-1, half_length))

    # NumPy releases the GIL in the sorts and FFTs that take most of the time.
    with ThreadPoolExecutor() as pool:
        return np.array(list(pool.map(apply_to_parameter, np.moveaxis(draws, -1, 0))), float)


def _normalize_ranks(
    values: Float[np.ndarray, "halves length"],
) -> Float[np.ndarray, "halves length"]:
    """Replace `values` by the Gaussian quantiles of their pooled ranks, averaged over ties."""
    _, indices, tie_counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = np.cumsum(tie_counts) - (tie_counts - 1) / 2
    return special.ndtri((ranks - 3 / 8) / (values.size + 1 / 4))[indices]
