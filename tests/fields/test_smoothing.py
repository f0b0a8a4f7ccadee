import re

import jax
import numpy as np
import pytest
from helpers import assert_curves_close, assert_derivative, compute_relative_error
from scipy import ndimage

import jaxmf
from jaxmf import Box, Grid, density_contrast, smooth, smooth_scales

GRID = Grid((24, 20, 16), (48, 30, 40))


@pytest.mark.parametrize("shape", [(24, 20, 16), (15, 21, 17)])
def test_each_mode_is_damped_by_the_window(shape, float64):
    grid, radius = Grid(shape, np.multiply(shape, (1, 2, 3))), np.array([2.0, 0.0, 7.0])
    x = np.indices(shape).T * grid.cell_size
    for mode in ((1, 2, 0), (2, -3, 1), (0, shape[1] // 2, shape[2] // 2)):
        k = 2 * np.pi * np.array(mode) / grid.box_size
        wave = np.cos(x @ k + 0.3).T
        expected = wave * np.exp(-0.5 * np.sum((k * radius) ** 2))
        np.testing.assert_allclose(smooth(wave, grid, radius), expected, atol=1e-14)


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(("periodic", "mode"), [(True, "wrap"), (False, "constant")])
@pytest.mark.long_running
def test_every_method_matches_scipy(rng, set_tuning, direct, periodic, mode):
    set_tuning(direct_smoothing_min_nodes=1 if direct else np.inf, tile_voxels=2000)
    field = rng.normal(size=(18, 35, 23 + direct)).astype(np.float32)
    grid = Grid(field.shape, field.shape, periodic=periodic)
    for radius in ((2.0, 2.7, 3.2), (2.5, 6.0, 0.0)):
        expected = ndimage.gaussian_filter(field.astype(float), radius, mode=mode, truncate=8)
        np.testing.assert_allclose(smooth(field, grid, radius), expected, atol=3e-7)

    def compute_gradients(field, radius):
        return jax.grad(lambda *x: (smooth(x[0], grid, x[1]) ** 2).sum(), (0, 1))(field, radius)

    actual = compute_gradients(field, 2.7)
    with jax.enable_x64():
        for gradient, expected in zip(
            actual, compute_gradients(field.astype(float), 2.7), strict=True
        ):
            assert compute_relative_error(gradient, expected) < 1e-5


@pytest.mark.parametrize("periodic", [True, False])
def test_direct_convolution_in_strips_supports_vmap_and_derivatives(rng, set_tuning, periodic):
    # Each line has two strips. Each slab has two planes, and the last slab overlaps.
    fields = rng.normal(size=(2, 19, 17, 256)).astype(np.float32)

    def compute_results(fields, radii):
        grid = Grid(fields.shape[1:], fields.shape[1:], periodic=periodic)

        def compute_loss(field, radius):
            return (smooth(field, grid, radius) * fields[1]).sum()

        smoothed = jax.vmap(lambda field, radius: smooth(field, grid, radius))(fields, radii)
        mixed_derivative = jax.jacfwd(jax.grad(compute_loss), argnums=1)(fields[0], radii[0])
        return smoothed, mixed_derivative

    set_tuning(direct_smoothing_min_nodes=1, tile_voxels=8000)
    actual = jax.jit(compute_results)(fields, np.array([2.5, 5.0]))
    with jax.enable_x64():  # float64 never uses direct convolution
        expected = jax.jit(compute_results)(fields.astype(float), np.array([2.5, 5.0]))
        assert max(map(compute_relative_error, actual, expected)) < 1e-5


def test_no_loop_copies_the_whole_field():
    grid = Grid(256, 256)
    measure = jax.jit(lambda x, box: jaxmf.MinkowskiStatistic(box, [0.0, 0.1])(x))
    program = measure.lower(np.ones((10**5, 3)), Box(grid, 2.7)).compile().as_text()
    bodies = set(re.findall(r"body=(%[\w.\-]+)", program))
    loops = [
        computation
        for computation in program.split("\n\n")
        if computation.split(" ", 1)[0] in bodies
    ]
    assert loops
    assert not any(re.search(r"f32\[(256,256,256|16777216)\]\S* copy\(", loop) for loop in loops)


def test_multiple_radii_match_separate_smoothing(rng):
    positions = rng.uniform(0, GRID.box_size, (500, 3))
    counts, radii = jaxmf.paint(positions, GRID), [5.0, 8.0]
    expected = [smooth(counts, GRID, radius) for radius in radii]
    np.testing.assert_allclose(smooth_scales(counts, GRID, radii), expected, atol=1e-7)
    actual = Box(GRID, 5).at_radius(8).contrast(counts)
    np.testing.assert_allclose(actual, density_contrast(positions, GRID, 8), atol=1e-6)
    np.testing.assert_allclose(actual, expected[1] / counts.mean() - 1, atol=1e-6)


def test_radius_and_box_size_gradients_match_finite_differences(rng, float64):
    field = rng.normal(size=GRID.shape)
    for periodic in (True, False):

        def smooth_field(sizes, periodic=periodic):
            return smooth(field, Grid(GRID.shape, sizes[0], periodic=periodic), sizes[1])

        assert_derivative(smooth_field, [GRID.box_size, [5, 6, 7]], rng)


def test_statistics_are_invariant_under_centring_the_box(rng):
    positions = rng.uniform(0, GRID.box_size, (800, 3))
    centred = Grid(GRID.shape, GRID.box_size, origin=-GRID.box_size / 2)

    def measure(positions, grid):
        field = density_contrast(positions, grid, 5)
        return jaxmf.minkowski_functionals(field, grid, np.linspace(-0.2, 0.2, 9), softness=0.02)

    for grid in (GRID, centred):
        assert_curves_close(
            measure(positions - GRID.box_size / 2, grid), measure(positions, GRID), 1e-3
        )


def test_coarse_cells_are_rejected_unless_allowed(rng):
    positions, field = rng.uniform(0, GRID.box_size, (500, 3)), np.ones(GRID.shape)
    for call in (
        lambda: smooth(field, GRID, 4),
        lambda: smooth_scales(field, GRID, [6, 4]),
        lambda: density_contrast(positions, GRID, 4),
        lambda: jax.jit(lambda x: density_contrast(x, GRID, 4))(positions),
        lambda: jax.grad(lambda r: density_contrast(positions, GRID, r).std())(4.0),
    ):
        with pytest.raises(ValueError, match=r"spans only 1\.60"):
            call()
    for function, values in ((density_contrast, positions), (smooth, field)):
        for radius in (2.0, 2.7, 4.9):  # 0.8, 1.08 and 1.96 cells
            assert np.isnan(jax.jit(function)(values, GRID, radius)).all()
        assert np.isfinite(jax.jit(function)(values, GRID, 5.0)).all()
    assert np.isnan(jax.jit(smooth_scales)(field, GRID, [6.0, 2.7])).all()

    density = smooth(jaxmf.paint(positions, GRID), GRID, 4, allow_coarse=True)
    coarse = Box(GRID, 5, allow_coarse=True).at_radius(4)
    np.testing.assert_allclose(coarse(positions), density / density.mean() - 1, atol=1e-5)
    with pytest.raises(ValueError, match="too coarse"):
        coarse.at_radius(2)


def test_box_rejects_three_distinct_radii(rng):
    with pytest.raises(ValueError, match="not three radii"):
        Box(GRID, (5, 6, 7))
    counts = rng.poisson(1.0, GRID.shape)
    expected = smooth(counts, GRID, (5, 5, 7)) / counts.mean() - 1
    np.testing.assert_allclose(Box(GRID, (5, 5, 7)).contrast(counts), expected, atol=1e-6)


def test_invalid_arguments_are_rejected():
    positions = np.ones((5, 3))
    with pytest.raises(ValueError, match="must not be negative"):
        density_contrast(positions, GRID, -6)
    with pytest.raises(ValueError, match="catalogue is empty"):
        density_contrast(positions, GRID, 6, weights=np.zeros(5))
    with pytest.raises(ValueError, match="periodic grid"):
        density_contrast(positions, Grid(8, 8, periodic=False), 6)
