"""The halo mass function, conditional on the linear density of a cell."""

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from jaxmf.cosmology import LinearPower
from jaxmf.mocks.halos.profile import CRITICAL_DENSITY, compute_omega_m

COLLAPSE_THRESHOLD = 1.686
# Halo abundance responds to the density smoothed on the halo's own scale. Each mass class uses one
# field, with the Gaussian radius in Mpc/h of its heaviest halos; a smaller radius would concentrate
# those in a few peaks.
CLASS_EDGES = (16.0, 14.75, 14.0, 13.25)
CLASS_RADII = (8.5, 5.2, 2.9, 1.6)
# A field is quantised to one byte per cell, in levels whose step is in standard deviations.
LEVELS, LEVEL_STEP = 256, 0.05
MASS_STEPS = 256
_MIN_VARIANCE_RATIO = 0.15  # of the field at halos to the field in all cells


def _compute_log_multiplicity(peak_height: np.ndarray, omega_de: float) -> np.ndarray:
    """Compute ln f in ``dn / dln(1 / sigma) = f rho / M``.

    The form is that of Bhattacharya et al. (2011). The coefficients are fitted to the cleaned
    CompaSO mass function of AbacusSummit c000, as tabulated in amjsmith/hodpy, for z from 0.1
    to 0.95. They are linear in the dark energy fraction, so they are constant at early times.
    """
    x = (0.888 + 0.1082 * omega_de) * peak_height**2
    return np.log((0.2533 - 0.0031 * omega_de) * (1 + x**-0.9075) * x**0.8887) - x / 2


def compute_class_masses(log_m_min: float) -> Float[np.ndarray, "classes masses"]:
    """Return each class's log10 masses, descending. A class below `log_m_min` has zero width."""
    edges = np.maximum([*CLASS_EDGES, 0], log_m_min)
    return np.linspace(edges[:-1], edges[1:], MASS_STEPS + 1, axis=1)


def compute_cumulative_densities(
    power: LinearPower,
    z: float,
    log_masses: Float[np.ndarray, "classes masses"],
    field_sigmas: Float[np.ndarray, " classes"],
    amplitude: float,
) -> Float[np.ndarray, "classes levels masses"]:
    """Compute the density of each class's halos above each mass, at each level of its field.

    By the peak-background split, a density delta lowers the threshold for collapse. The first two
    derivatives of ln n in it fix a Gaussian distribution of the field at halos, whose ratio to
    that of all cells is their response. `amplitude` scales all small-scale fluctuations, as a
    long-wavelength potential does under local primordial non-Gaussianity.
    """
    cosmology = power.cosmology
    density = CRITICAL_DENSITY * float((cosmology.omega_b + cosmology.omega_cdm) / cosmology.h**2)
    # Fit a polynomial, because finite differences of float32 sigmas would be noisy.
    nodes = np.linspace(10.5, 16, 56)
    radii = np.cbrt(3 * 10**nodes / (4 * np.pi * density))
    log_sigma = np.polynomial.Chebyshev.fit(nodes, np.log(power.sigma(radii, z), dtype=float), 10)
    bin_centres = (log_masses[:, 1:] + log_masses[:, :-1]) / 2
    sigma = amplitude * np.exp(log_sigma(bin_centres))
    omega_de = 1 - compute_omega_m(cosmology, z)

    step = 0.01
    below, mean, above = (
        _compute_log_multiplicity((COLLAPSE_THRESHOLD - delta) / sigma, omega_de)
        for delta in (-step, 0, step)
    )
    abundance = np.exp(mean) * density / 10**bin_centres * np.diff(log_sigma(log_masses), axis=1)
    bias, curvature = (above - below) / (2 * step), (above - 2 * mean + below) / step**2

    field_std = amplitude * field_sigmas[:, None]
    centre = (bias * field_std)[:, None]
    variance = np.clip(1 + curvature * field_std**2, _MIN_VARIANCE_RATIO, 1)[:, None]
    levels = ((np.arange(LEVELS) - (LEVELS - 1) / 2) * LEVEL_STEP / amplitude)[None, :, None]
    halo_distribution, cell_distribution = (
        softmax(-((levels - centre) ** 2) / (2 * variance), axis=1),
        softmax(-(levels**2) / 2, axis=1),
    )
    return np.cumulative_sum(
        abundance[:, None] * halo_distribution / cell_distribution, axis=2, include_initial=True
    )
