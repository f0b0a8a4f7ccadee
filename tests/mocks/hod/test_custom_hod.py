"""A user's subclass of `AbstractHOD` works wherever the LRG model does."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxmf.cosmology import abacus
from jaxmf.mocks import (
    AbstractHOD,
    Halos,
    capacity_needed,
    expected_counts,
    fisher_forecast,
    fit_hod,
    populate,
)

KEY, HALO_COUNT, CAPACITY = jax.random.key(0), 4000, 8192
LOG_MASSES = np.linspace(12, 14.5, HALO_COUNT)
RANKS = np.tile([-0.5, 0.25], HALO_COUNT // 2)


class PowerLawHOD(AbstractHOD):
    log_m_min: float
    log_m1: float = 14.0

    def compute_occupation(self, log_mass, ranks):
        centrals = jax.nn.sigmoid((log_mass - self.log_m_min) / 0.1)
        return centrals, centrals * 10 ** (log_mass - self.log_m1)


class EnvironmentHOD(AbstractHOD):
    slope: float
    bias: float = 0.5
    satellites: float = eqx.field(static=True, default=0.0)

    parameter_limits: ClassVar = {"slope": (-1, 1)}
    rank_parameters: ClassVar = {"environment_ranks": ("slope",)}

    def compute_occupation(self, log_mass, ranks):
        return (log_mass > 13) * (0.5 + self.slope * ranks["environment_ranks"]), self.satellites

    def get_velocity_biases(self):
        return self.bias, 1.0


MODEL = PowerLawHOD(log_m_min=13)


def make_halos(**columns):
    positions = np.random.default_rng(0).uniform(0, 100, (HALO_COUNT, 3))
    box = {"box_size": 100, "z": 0, "cosmology": abacus()}
    return Halos(10**LOG_MASSES, positions, 0 * positions, **box, **columns)


@pytest.fixture(scope="module")
def halos():
    return make_halos()


def compute_binned_means(log_m_min, log_m1):
    """Return the mean numbers of centrals and satellites in 8 bins of halo mass."""
    centrals = special.expit((LOG_MASSES - log_m_min) / 0.1)
    return np.reshape([centrals, centrals * 10 ** (LOG_MASSES - log_m1)], (2, 8, -1)).sum(axis=2)


def compute_binned_jacobian():
    differences = [
        compute_binned_means(13 + a, 14 + b) - compute_binned_means(13 - a, 14 - b)
        for a, b in 1e-5 * np.eye(2)
    ]
    return np.sum(differences, axis=1).T / 2e-5


def count_in_mass_bins(galaxies):
    return jnp.zeros(8).at[galaxies.hosts // 500].add(galaxies.weights)


def test_expected_counts_and_gradient_match_direct_sums(halos):
    counts = expected_counts(halos, MODEL)
    np.testing.assert_allclose(counts[:2], compute_binned_means(13, 14).sum(axis=1), rtol=1e-5)
    gradient = jax.jit(jax.grad(lambda hod: expected_counts(halos, hod).galaxies))(MODEL)
    expected = compute_binned_jacobian().sum(axis=0)
    np.testing.assert_allclose([gradient.log_m_min, gradient.log_m1], expected, rtol=1e-4)


@pytest.mark.long_running
def test_populate_has_the_expected_mean_and_gradient_under_jit_and_vmap(halos):
    hods = MODEL.replace(log_m_min=np.full(64, 13.0))
    assert (len(hods), str(hods[0])) == (64, "log_m_min=13, log_m1=14")
    assert capacity_needed(halos, hods[:2]) == CAPACITY

    def count_galaxies(hod, halos, key):
        return populate(halos, hod, key, capacity=CAPACITY).count

    evaluate_batch = jax.jit(jax.vmap(jax.value_and_grad(count_galaxies), (0, None, 0)))
    counts, gradients = evaluate_batch(hods, halos, jax.random.split(KEY, 64))
    actual = np.array([counts, gradients.log_m_min, gradients.log_m1])
    expected = [compute_binned_means(13, 14).sum(), *compute_binned_jacobian().sum(axis=0)]
    tolerance = 4 * actual.std(axis=1) / 8
    np.testing.assert_array_less(np.abs(actual.mean(axis=1) - expected), tolerance)
    np.testing.assert_array_less(tolerance, 0.05 * np.abs(expected))


@pytest.mark.long_running
def test_fit_and_forecast_recover_a_custom_model(halos):
    means, jacobian = compute_binned_means(13, 14).sum(axis=0), compute_binned_jacobian()
    covariance, free = np.diag(means), {"log_m_min": (12.5, 14), "log_m1": (13.5, 15)}
    fisher = jacobian.T @ np.linalg.solve(covariance, jacobian)
    forecast = fisher_forecast(halos, count_in_mass_bins, covariance, MODEL, KEY, free=free)
    np.testing.assert_allclose(np.linalg.eigvals(np.linalg.solve(fisher, forecast.fisher)), 1, 0.15)

    start = PowerLawHOD(log_m_min=13.5, log_m1=14.6)
    fit = fit_hod(halos, count_in_mass_bins, means, covariance, start, KEY, free=free)
    residual = np.array([fit.hod.log_m_min - 13, fit.hod.log_m1 - 14])
    assert isinstance(fit.hod, PowerLawHOD)
    assert fit.converged
    assert residual @ fisher @ residual < 1
    with pytest.raises(ValueError, match="fit_ranges has no range for log_m_min, log_m1"):
        fit_hod(halos, count_in_mass_bins, means, covariance, start, KEY)


def test_a_model_receives_its_ranks_and_sets_velocity_biases(halos):
    ranked = make_halos(environment_ranks=RANKS, dispersions=np.full(HALO_COUNT, 400.0))
    hod = EnvironmentHOD(slope=1.0)
    assert hod.get_parameter_names() == ("slope", "bias")
    expected = np.sum((LOG_MASSES > 13) * (0.5 + RANKS))
    assert expected_counts(ranked, hod).galaxies == pytest.approx(expected, abs=1)
    galaxies = populate(ranked, hod, KEY).drawn()
    assert (RANKS[galaxies.hosts] == 0.25).all()
    assert galaxies.velocities.std() == pytest.approx(0.5 * 400, rel=0.05)

    with pytest.raises(ValueError, match="slope needs halos with environment_ranks"):
        expected_counts(halos, hod)
    count_galaxies = jax.jit(lambda hod: expected_counts(halos, hod).galaxies)
    assert np.isnan(count_galaxies(hod))
    assert count_galaxies(hod.replace(slope=0)) == pytest.approx(1200, abs=1)


class RequiredRankHOD(PowerLawHOD):
    rank_parameters: ClassVar = {"concentration_ranks": ()}


class NegativeHOD(PowerLawHOD):
    def compute_occupation(self, log_mass, ranks):
        return log_mass - self.log_m_min, 0


class UnknownColumnHOD(PowerLawHOD):
    rank_parameters: ClassVar = {"spins": ()}


class UnknownParameterHOD(PowerLawHOD):
    fit_ranges: ClassVar = {"logM1": (13, 15)}


@pytest.mark.parametrize(
    ("model", "fields", "message"),
    [
        (PowerLawHOD, {}, "needs a value for log_m_min"),
        (PowerLawHOD, {"log_m_min": 13, "sigma": 1}, "has no sigma"),
        (PowerLawHOD, {"log_m_min": np.nan}, "log_m_min must be"),
        (PowerLawHOD, {"log_m_min": 11.9}, "log_m_min=11.9, log_m1=14: .* below their lowest mass"),
        (EnvironmentHOD, {"slope": 2}, "slope must be a number from -1 to 1"),
        (RequiredRankHOD, {"log_m_min": 13}, "RequiredRankHOD needs halos with concentration"),
        (NegativeHOD, {"log_m_min": 13}, "negative, infinite or NaN occupation"),
        (UnknownColumnHOD, {"log_m_min": 13}, "has the column 'spins'"),
        (UnknownParameterHOD, {"log_m_min": 13}, "name 'logM1'"),
    ],
)
def test_an_invalid_model_raises_a_descriptive_error(halos, model, fields, message):
    with pytest.raises((ValueError, TypeError), match=message):
        populate(halos, model(**fields), KEY)
