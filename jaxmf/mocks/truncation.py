"""Estimates of the galaxies that an HOD loses to the mass limit of a halo catalogue."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray
from jaxmf.mocks.hod.base import AbstractHOD

MAX_MISSING_FRACTION = 0.02
# dn / dlog M falls as M^-0.9 from 10^10 to 10^12.5 Msun/h, and more steeply above.
_MASS_FUNCTION_SLOPE = 0.9 * math.log(10)
_NORMALIZATION_DEX = 0.2  # the width of the bin above the limit that normalises the power law
# Offsets in dex below the limit. The bins are narrowest at the limit, to resolve a sharp cutoff.
_OFFSET_EDGES = 4 * np.linspace(0, 1, 129) ** 2
_OFFSETS = (_OFFSET_EDGES[1:] + _OFFSET_EDGES[:-1]) / 2
# The 2 x 2 Gauss-Legendre nodes in the concentration and environment ranks.
_RANK_NODES = np.array([[1, 1, -1, -1], [1, -1, 1, -1]]) / math.sqrt(12)


class MassLimit(NamedTuple):
    """The lowest mass of a catalogue, and the amplitude of its mass function there."""

    log_mass: Float[AnyArray, ""]
    halos_per_dex: Float[AnyArray, ""]


def measure_mass_limit(
    log_masses: Float[np.ndarray, " halos"], multiplicities: Float[np.ndarray, " halos"] | None
) -> MassLimit:
    """Locate the limit by the first percentile, which a few lighter outliers do not move."""
    stride = 1 + len(log_masses) // 2**16
    sample = log_masses[::stride].astype(float)
    weights = np.ones(len(sample)) if multiplicities is None else multiplicities[::stride]
    if not weights.any():
        return MassLimit(np.array(sample.min()), np.array(0.0))
    percentile = np.quantile(sample, 0.01, weights=weights, method="inverted_cdf")
    limit = sample[(sample >= percentile - _NORMALIZATION_DEX / 4) & (weights > 0)].min()
    is_in_bin = (sample >= limit) & (sample < limit + _NORMALIZATION_DEX)
    count = stride * weights[is_in_bin].sum(dtype=float)
    halos_per_dex = (
        count * _MASS_FUNCTION_SLOPE / -math.expm1(-_MASS_FUNCTION_SLOPE * _NORMALIZATION_DEX)
    )
    return MassLimit(np.array(limit), np.array(halos_per_dex))


def extrapolate_halos(
    limit: MassLimit,
) -> tuple[Float[AnyArray, " bins"], Float[AnyArray, " bins"]]:
    """Return log masses below the limit, and the expected number of halos at each."""
    bin_weights = np.diff(np.exp(_MASS_FUNCTION_SLOPE * _OFFSET_EDGES)) / _MASS_FUNCTION_SLOPE
    return limit.log_mass - _OFFSETS, limit.halos_per_dex * bin_weights


def count_galaxies_below(limit: MassLimit, hod: AbstractHOD) -> Float[Array, ""]:
    """Estimate the number of galaxies that `hod` assigns to halos below `limit`."""
    log_masses, counts = extrapolate_halos(limit)
    centrals, satellites = hod.occupation(log_masses[:, None], *_RANK_NODES[:, None])
    return jnp.sum((jnp.minimum(centrals, 1) + satellites).mean(axis=1) * counts)


def describe_truncation(subject: str, fractions: Float[np.ndarray, "3"], limit: MassLimit) -> str:
    """Describe the largest of `fractions`: below the limit, of centrals, and of satellites."""
    cause = (
        f"it extends below their lowest mass, 10^{float(limit.log_mass):.2f} Msun/h; use lighter "
        "halos (log_m_min)",
        "it needs more centrals than their subsample has rows; use a denser subsample",
        "it needs more satellites than they have particles; use NFW satellites",
    )[fractions.argmax()]
    return (
        f"the halos lack about {fractions.sum():.0%} of the galaxies of {subject}: {cause}, or "
        "accept the truncated model with allow_truncation"
    )
