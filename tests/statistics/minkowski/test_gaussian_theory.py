import jax
import numpy as np
import pytest
from helpers import (
    assert_curves_close,
    assert_derivative,
    compute_peak_relative_error,
    make_gaussian_field,
)
from scipy import stats

from jaxmf import Grid, minkowski_functionals
from jaxmf.statistics import Moments, gaussian_functionals, thresholds_in_sigma

GRID, NU = Grid(128, 256), np.linspace(-3.5, 3.5, 29)
K = np.linspace(0, 2, 400)


def measure_mean_curves(fields):
    def measure(field):
        curves = minkowski_functionals(field, GRID, thresholds_in_sigma(field, GRID, NU))
        return curves, Moments.from_field(field, GRID)

    return jax.tree.map(lambda *values: np.mean(values, axis=0), *map(measure, fields))


def test_white_noise_moments_match_analytic_values():
    moments = Moments.from_power(K, np.full_like(K, 7.0), 5.0)
    assert moments.sigma0**2 == pytest.approx(7 / (4 * np.pi * 25) ** 1.5, rel=1e-5)
    assert moments.sigma1 / moments.sigma0 == pytest.approx(np.sqrt(1.5) / 5, rel=1e-5)
    with pytest.raises(ValueError, match="4 / radius"):
        Moments.from_power(K, np.ones_like(K), 1.0)


@pytest.mark.optimized
def test_gaussian_fields_match_prediction_from_power_spectrum(rng):
    curves, measured = measure_mean_curves(
        make_gaussian_field(rng, GRID.shape, 3.0) for _ in range(24)
    )
    moments = Moments.from_power(K, np.ones_like(K), 6.0)
    assert measured.sigma1 == pytest.approx(float(moments.sigma1 / moments.sigma0), rel=5e-3)
    # Discretisation alone causes errors of 1% of W2's peak and 2% of W3's.
    assert_curves_close(curves, gaussian_functionals(NU, moments), [0.005, 0.01, 0.03, 0.05])


@pytest.mark.optimized
def test_skewness_term_reduces_error_for_weakly_lognormal_field(rng):
    fields = (np.exp(0.1 * make_gaussian_field(rng, GRID.shape, 3.0)) for _ in range(24))
    curves, moments = measure_mean_curves(fields)
    np.testing.assert_allclose(moments.skewness, 3, atol=0.3)
    corrected = compute_peak_relative_error(
        gaussian_functionals(NU, moments, skewness=True), curves
    )
    np.testing.assert_array_less(corrected, [0.005, 0.015, 0.04, 0.05])
    np.testing.assert_array_less(
        2.5 * corrected, compute_peak_relative_error(gaussian_functionals(NU, moments), curves)
    )


def test_skewness_term_is_exact_to_first_order(float64):
    def compute_error(sigma):
        # A lognormal field has the curves of a Gaussian field, at transformed thresholds.
        moments = Moments(*map(np.array, (sigma, sigma, [3.0, 3.0, 3.0])))
        shifted = np.log1p(NU * np.sqrt(np.expm1(sigma**2))) / sigma + sigma / 2
        exact = gaussian_functionals(shifted, moments)
        np.testing.assert_allclose(exact[:, 0], stats.norm.sf(shifted))
        return compute_peak_relative_error(gaussian_functionals(NU, moments, skewness=True), exact)

    np.testing.assert_allclose(compute_error(0.02) / compute_error(0.01), 4, rtol=0.1)


def test_moments_ignore_masked_voxels(set_tuning):
    set_tuning(tile_voxels=90)
    grid = Grid((40, 12, 12), (80, 12, 12), periodic=False)
    x = np.broadcast_to(2.0 * np.arange(40)[:, None, None], grid.shape)
    moments = Moments.from_field(
        np.where(x < 48, np.sin(2 * np.pi * x / 40), np.nan), grid, mask=x < 48
    )
    assert moments.sigma0 == pytest.approx(0.5**0.5, rel=1e-5)
    assert moments.sigma1 == pytest.approx(0.5**0.5 * 2 * np.pi / 40, rel=1e-3)
    with pytest.raises(ValueError, match="five cells thick"):
        Moments.from_field(x, grid, mask=x < 8)


def test_power_spectrum_derivative_matches_finite_differences(rng, float64):
    def predict(power):
        return gaussian_functionals(NU, Moments.from_power(K, power, 6.0))

    assert_derivative(predict, 1 / (K + 0.1), rng)


def test_undersampled_power_spectrum_is_rejected():
    """For white noise, sigma0^2 is P / (4 pi R^2)^1.5."""
    k = np.linspace(0, 1, 21)
    sigma0 = Moments.from_power(k, np.ones(21), 15.0).sigma0
    np.testing.assert_allclose(sigma0, (4 * np.pi * 15.0**2) ** -0.75, rtol=1e-4)
    with pytest.raises(ValueError, match="in steps of at most"):
        Moments.from_power(k[::4], np.ones(6), 15.0)
    assert np.isnan(jax.jit(Moments.from_power)(k[::4], np.ones(6), 15.0).sigma0)
