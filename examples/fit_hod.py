"""Recover an HOD from the Minkowski functionals of a mock, and write hod_fit.png."""

import jax
import numpy as np

import jaxmf
from jaxmf.mocks import HOD, approximate_halos, fit_hod, populate

TRUTH = HOD(log_m_cut=12.8, log_m1=13.9, sigma=0.25, alpha=1.1, kappa=1.0)
START = {"log_m_cut": 12.3, "log_m1": 14.8, "sigma": 0.7, "alpha": 0.6, "kappa": 4.0}
OBSERVATION = {"number_density": 2.4e-4, "los": "z"}
# The covariance comes from boxes of an eighth of the volume, with the same cell size.
GRID, SMALL_GRID = jaxmf.Grid(192, 1000.0), jaxmf.Grid(96, 500.0)


def build_statistic(grid):
    thresholds = np.linspace(-0.7, 2.0, 10)
    return jaxmf.MinkowskiStatistic(jaxmf.Box(grid, 12.0), thresholds, softness=0.05)


def make_halos(grid, seed):
    halos = approximate_halos(jaxmf.cosmology.abacus("c000"), grid, 0.5, jax.random.key(seed))
    # The data come from halos with the model's mass limit, so a fit with a wide sigma is valid.
    return halos.allow_truncation()


def make_mock(grid, seed):
    return populate(make_halos(grid, seed), TRUTH, jax.random.key(seed + 1), **OBSERVATION)


def estimate_covariance(mock_count=300):
    mocks = (make_mock(SMALL_GRID, 1000 + 2 * index) for index in range(mock_count))
    vectors = jaxmf.measure_batch(build_statistic(SMALL_GRID), mocks)
    return jaxmf.inference.Covariance.from_mocks(vectors * (SMALL_GRID.size / GRID.size) ** 0.5)


def run_fit(covariance, trial=0, free=tuple(START)):
    statistic = build_statistic(GRID)
    data = statistic(make_mock(GRID, 4 * trial))
    # The model's halos have other phases than those of the data.
    halos, key = make_halos(GRID, 4 * trial + 2), jax.random.key(4 * trial + 3)
    start = TRUTH.replace(**{name: START[name] for name in free})
    return fit_hod(halos, statistic, data, covariance, start, key, free=free, **OBSERVATION)


if __name__ == "__main__":
    result = run_fit(estimate_covariance())
    print(result)
    jaxmf.plots.plot_hod_fit(result, truth=TRUTH).savefig("hod_fit.png", dpi=90)
