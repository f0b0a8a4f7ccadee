import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_curves_close,
    assert_derivative,
    compute_crofton_functionals,
    compute_relative_error,
    make_gaussian_field,
)
from scipy.special import expit

from jaxmf import Grid, minkowski_functionals

SHAPE, CELL = (24, 20, 16), np.array([1.0, 1.5, 2.5])
GRID = Grid(SHAPE, CELL * SHAPE)
THRESHOLDS = np.float32([0.3, -2.1, 1.7, 0.3, -0.9, 0.0, 2.6, -0.4, 0.9, -1.5, 0.31])


@pytest.fixture
def field(rng):
    return make_gaussian_field(rng, SHAPE, 1.2)


def compute_direct_sum(field, thresholds, softness, mask=None, periodic=True):
    def step(excess):
        return expit(excess / softness)

    return compute_crofton_functionals(
        field.astype(float), CELL, thresholds.astype(float), mask, periodic, step
    )


@pytest.mark.parametrize("softness", [3, 0.5, 0.1, 0.01, 1e-3, 1e-5])
def test_curves_match_direct_sum_of_sigmoids(rng, field, softness):
    for mask in (None, rng.random(SHAPE) < 0.97):
        actual = minkowski_functionals(field, GRID, THRESHOLDS, mask=mask, softness=softness)
        assert_curves_close(actual, compute_direct_sum(field, THRESHOLDS, softness, mask), 1e-4)


@pytest.mark.parametrize("softness", [0.1, 1e-3])
def test_non_periodic_grid_with_small_tiles_matches_direct_sum(field, set_tuning, softness):
    set_tuning(tile_voxels=100, histogram_copies=3)
    grid = Grid(SHAPE, CELL * SHAPE, periodic=False)
    thresholds = np.linspace(-2, 2, 30, dtype=np.float32)
    actual = minkowski_functionals(field, grid, thresholds, softness=softness)
    assert_curves_close(
        actual, compute_direct_sum(field, thresholds, softness, periodic=False), 1e-4
    )


def test_many_thresholds_require_minimum_softness(field):
    thresholds = np.linspace(-3, 3, 500, dtype=np.float32)
    actual = minkowski_functionals(field, GRID, thresholds, softness=6e-4)
    assert_curves_close(actual, compute_direct_sum(field, thresholds, 6e-4), 1e-4)
    with pytest.raises(ValueError, match="1e-4 of their range"):
        minkowski_functionals(field, GRID, thresholds, softness=1e-5)


@pytest.mark.parametrize("softness", [1.0, 0.1, 0.003])
@pytest.mark.long_running
def test_gradients_match_direct_sum(rng, field, softness):
    mask = rng.random(SHAPE) < 0.97
    peaks = np.abs(compute_direct_sum(field, THRESHOLDS, softness, mask)).max(axis=0)
    cotangent = rng.normal(size=(len(THRESHOLDS), 4)) / peaks

    def measure_binned(field, thresholds, softness, cell):
        grid = Grid(SHAPE, cell * np.array(SHAPE))
        return minkowski_functionals(field, grid, thresholds, mask=mask, softness=softness)

    def measure_directly(field, thresholds, softness, cell):
        return compute_crofton_functionals(
            field, cell, thresholds, mask, step=lambda x: jax.nn.sigmoid(x / softness), xp=jnp
        )

    def compute_gradients(function, dtype):
        inputs = (np.where(mask, field, np.nan), THRESHOLDS, softness, CELL)
        _, pullback = jax.vjp(function, *(np.asarray(value, dtype) for value in inputs))
        return [np.asarray(part) for part in pullback(cotangent.astype(dtype))]

    actual = compute_gradients(measure_binned, np.float32)
    with jax.enable_x64():
        expected = compute_gradients(measure_directly, np.float64)
    for gradient, expected_gradient in zip(actual, expected, strict=True):
        assert compute_relative_error(gradient, expected_gradient) < 1e-3
    assert not actual[0][~mask].any()


@pytest.mark.long_running
def test_gradient_matches_finite_differences(rng, field, float64):
    assert_derivative(
        lambda field: minkowski_functionals(field, GRID, THRESHOLDS, softness=0.1), field, rng, 1e-8
    )


@pytest.mark.long_running
def test_second_derivative_of_volume_matches_analytic_value(field, float64):
    def compute_volume(shift):
        return minkowski_functionals(field.astype(float) + shift, GRID, [0.5], softness=0.2)[0, 0]

    s = expit((field - 0.5) / 0.2)
    expected = np.mean(s * (1 - s) * (1 - 2 * s)) / 0.2**2
    assert jax.grad(jax.grad(compute_volume))(0.0) == pytest.approx(expected, rel=1e-2)


def test_curves_match_hard_curves_convolved_with_logistic_kernel(field):
    dense_thresholds = np.linspace(-7, 7, 20001)
    s = expit((dense_thresholds[None] - THRESHOLDS[:, None]) / 0.2)
    kernel = s * (1 - s) / 0.2 * (dense_thresholds[1] - dense_thresholds[0])
    expected = kernel @ np.asarray(minkowski_functionals(field, GRID, dense_thresholds))
    assert_curves_close(
        minkowski_functionals(field, GRID, THRESHOLDS, softness=0.2), expected, 1e-3
    )


def test_traced_softness_selects_smooth_estimator(field):
    measure = jax.jit(lambda s: minkowski_functionals(field, GRID, THRESHOLDS, softness=s))
    assert_curves_close(measure(0.1), compute_direct_sum(field, THRESHOLDS, 0.1), 1e-4)
    assert np.isnan(measure(0.0)).all()
    assert np.isnan(measure(-0.1)).all()


@pytest.mark.long_running
def test_large_constant_field_keeps_float32_precision():
    field = np.full((256, 256, 256), 0.0123, np.float32)
    actual = minkowski_functionals(field, Grid(256, 256), [0.0], softness=0.1)
    np.testing.assert_allclose(actual[0], [expit(0.123), 0, 0, 0], atol=1e-4)
