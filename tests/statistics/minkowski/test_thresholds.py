import jax
import numpy as np
import pytest
from helpers import assert_curves_close, assert_derivative, make_gaussian_field
from scipy import optimize, stats

from jaxmf import Grid, minkowski_functionals
from jaxmf.statistics import (
    Moments,
    gaussian_functionals,
    thresholds_by_volume,
    thresholds_in_sigma,
)
from jaxmf.statistics.minkowski.thresholds import choose_thresholds

GRID = Grid(32, 32)
FRACTIONS = np.array([0.5, 0.99, 0.01, 0.2, 0.7])


@pytest.fixture
def field(rng):
    return make_gaussian_field(rng, GRID.shape)


def test_sigma_thresholds_ignore_masked_voxels(rng, field, float64):
    mask, nu = rng.random(GRID.shape) < 0.5, np.array([-1, 0, 2.5])
    field = np.where(mask, 3 * field.astype(float) + 1, np.nan)
    expected = field[mask].mean() + nu * field[mask].std()
    np.testing.assert_allclose(thresholds_in_sigma(field, GRID, nu, mask=mask), expected)
    assert_derivative(lambda f: thresholds_in_sigma(f, GRID, nu, mask=mask), field, rng)


def test_volume_thresholds_match_fractions_to_voxel_precision(field):
    mask = np.broadcast_to(np.arange(32) < 20, GRID.shape)
    skewed = np.exp(1.5 * field)
    thresholds = thresholds_by_volume(np.where(mask, skewed, np.nan), GRID, FRACTIONS, mask=mask)
    curves = minkowski_functionals(skewed, GRID, thresholds, mask=mask)
    np.testing.assert_allclose(curves[:, 0], FRACTIONS, atol=2 / mask.sum())
    thresholds = thresholds_by_volume(field, GRID, FRACTIONS, mask=mask)
    assert_curves_close(minkowski_functionals(field, GRID, thresholds, mask=mask), curves, 2e-3)


@pytest.mark.long_running
def test_volume_threshold_derivatives_match_quantile_derivatives(field):
    def compute_thresholds(scale, shift, fractions):
        return thresholds_by_volume(scale * field + shift, GRID, fractions)

    by_scale, by_shift, by_fraction = jax.jit(jax.jacrev(compute_thresholds, (0, 1, 2)))(
        1.0, 0.0, FRACTIONS
    )
    quantiles = np.quantile(field, 1 - FRACTIONS)
    np.testing.assert_allclose(by_scale, quantiles, atol=0.01)
    np.testing.assert_allclose(by_shift, 1, atol=1e-3)
    assert by_fraction[0, 0] == pytest.approx(-1 / stats.norm.pdf(0), rel=0.15)


def test_chosen_thresholds_span_one_percent_tails_of_gaussian_curves():
    nu = np.linspace(-6, 6, 1201)
    curves = gaussian_functionals(nu, Moments.from_power(np.arange(9.0), np.ones(9), 1.0))
    grids = choose_thresholds(nu, curves)
    assert [len(grid) for grid in grids] == [60, 80, 100, 120]
    tails = [
        lambda x: stats.norm.sf(x),
        lambda x: np.exp(-(x**2) / 2),
        lambda x: x * np.exp((1 - x**2) / 2),
        lambda x: (x**2 - 1) * np.exp(-(x**2) / 2),
    ]
    for grid, tail in zip(grids, tails, strict=True):
        end = optimize.brentq(lambda x, tail=tail: tail(x) - 0.01, 2, 6)
        np.testing.assert_allclose(grid, np.linspace(-end, end, len(grid)), atol=1e-3)
    with pytest.raises(ValueError, match="both 1% tails of W2"):
        choose_thresholds(nu[270:], curves[270:])


def test_invalid_arguments_raise(field):
    with pytest.raises(ValueError, match="between 0 and 1"):
        thresholds_by_volume(field, GRID, [50])
    field[1, 2, 3] = np.nan
    for convert in (thresholds_in_sigma, thresholds_by_volume):
        with pytest.raises(ValueError, match=r"first at \(1, 2, 3\)"):
            convert(field, GRID, FRACTIONS)
