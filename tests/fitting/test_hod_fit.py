"""HOD fits and forecasts, on galaxy counts in bins of halo mass, whose moments are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmf
from jaxmf.cosmology import abacus
from jaxmf.inference.covariance import Covariance, Term, compute_percival_factor
from jaxmf.mocks import HOD, Halos, fisher_forecast, fit_hod, populate
from jaxmf.statistics.base import AbstractStatistic

KEY, LOG_MASSES = jax.random.key(0), np.linspace(12, 14.5, 4000)
TRUTH = HOD(log_m_cut=12.9, log_m1=13.9, sigma=0.35, alpha=1.0, kappa=0.5, f_ic=0.6)
START = TRUTH.replace(log_m_cut=13.7, log_m1=14.8, sigma=0.8)
FREE = {"log_m_cut": (12, 14), "log_m1": (13, 15), "sigma": (0.05, 1)}


class MassBinCounts(AbstractStatistic):
    """A statistic that reports whether it reached its target density, as a `Survey` does."""

    reached_density: np.ndarray

    labels = property(lambda self: [f"bin {index}" for index in range(8)])
    method = property(lambda self: "counts in bins of halo mass")
    lengths = property(lambda self: (8,))

    def __call__(self, galaxies):
        return jnp.zeros(8).at[galaxies.hosts // 500].add(galaxies.weights)

    def with_reached_density(self, galaxies):
        return self(galaxies), self.reached_density


STATISTIC = MassBinCounts(np.array(True))


def compute_moments(hod):
    """Return the mean and the variance of the count in each bin."""
    centrals, satellites = np.reshape(hod.occupation(LOG_MASSES), (2, 8, -1))
    return np.sum(centrals + satellites, 1), np.sum(centrals * (1 - centrals) + satellites, 1)


@pytest.fixture(scope="module")
def catalogs():
    rng, box = np.random.default_rng(0), {"box_size": 100, "z": 0, "cosmology": abacus()}
    shape = (2, len(LOG_MASSES), 3)
    return [Halos(10**LOG_MASSES, *rng.uniform(0, 100, shape), **box) for _ in range(2)]


@pytest.fixture(scope="module")
def covariance():
    return np.diag(compute_moments(TRUTH)[1])


@pytest.fixture(scope="module")
def data(catalogs):
    return STATISTIC(populate(catalogs[0], TRUTH, jax.random.key(1)))


@pytest.mark.long_running
def test_fit_and_forecast_match_the_analytic_fisher_matrix(catalogs, covariance, data, tmp_path):
    def compute_shifted_mean(name, step):
        return compute_moments(TRUTH.replace(**{name: getattr(TRUTH, name) + step}))[0]

    differences = [compute_shifted_mean(n, 0.01) - compute_shifted_mean(n, -0.01) for n in FREE]
    jacobian = np.array(differences).T / 0.02
    fisher = jacobian.T @ np.linalg.solve(covariance, jacobian)
    forecast = fisher_forecast(catalogs, STATISTIC, covariance, TRUTH, KEY, free=FREE)
    np.testing.assert_allclose(np.linalg.eigvals(np.linalg.solve(fisher, forecast.fisher)), 1, 0.15)

    fit = fit_hod(catalogs, STATISTIC, data, covariance, START, KEY, free=FREE)
    residual = np.array([getattr(fit.hod, name) - getattr(TRUTH, name) for name in FREE])
    assert fit.converged
    assert fit.reached_density
    assert residual @ fisher @ residual < 14.2
    np.testing.assert_allclose(fit.covariance, 1.5 * forecast.covariance, rtol=0.5, atol=2e-4)
    assert "log_m1" in str(fit)
    jaxmf.plots.plot_hod_fit(fit, truth=TRUTH).savefig(tmp_path / "fit.png", dpi=20)


def test_a_fit_reports_its_diagnostics_and_applies_the_percival_factor(catalogs, covariance, data):
    estimated, statistic = (
        Covariance({"data": Term(covariance, 30)}),
        MassBinCounts(np.array(False)),
    )
    fit = fit_hod(catalogs, statistic, data, estimated, START, KEY, free=FREE, steps=8)
    assert "NOT CONVERGED" in str(fit)
    assert "TOO FEW GALAXIES" in str(fit)
    np.testing.assert_allclose(
        fit.data_errors**2, np.diag(covariance) * compute_percival_factor(30, 8, 3), 1e-6
    )


@pytest.mark.long_running
def test_invalid_fit_arguments_raise_descriptive_errors(catalogs, covariance, data):
    hard_statistic = jaxmf.MinkowskiStatistic(jaxmf.Box(jaxmf.Grid(16, 100), 15), [0, 1])
    for statistic, matrix, free, message in [
        (hard_statistic, covariance, FREE, "give the statistic a softness"),
        (lambda mock: STATISTIC(mock), covariance, {"alpha_c": (0, 1)}, "no gradient in alpha_c"),
        (STATISTIC, np.ones((8, 8)), FREE, "singular"),
        (STATISTIC, covariance, ["logM1"], "free must name"),
        (STATISTIC, covariance, ["b_cen"], "with_environments"),
        (STATISTIC, covariance, {"sigma": (0.1, 0.5)}, "starts outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_hod(catalogs, statistic, data, matrix, START, KEY, free=free)
