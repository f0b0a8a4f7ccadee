"""Results do not depend on the tuning constants, on whichever device runs the tests."""

import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_curves_close,
    compute_crofton_functionals,
    compute_relative_error,
    count_pairs_brute_force,
    make_gaussian_field,
)
from scipy import fft, ndimage
from scipy.spatial import KDTree
from scipy.special import eval_legendre, expit

import jaxmf
from jaxmf._backend import tuning
from jaxmf.mocks import HOD, Halos, populate
from jaxmf.mocks.halos.ranks import sum_neighbour_masses
from jaxmf.statistics import pair_counts

RNG = np.random.default_rng(0)
GRID, EDGES = jaxmf.Grid((12, 10, 14), 60.0), np.array([1.0, 5, 11, 20])
FIELD, MASK = make_gaussian_field(RNG, GRID.shape), RNG.random(GRID.shape) > 0.05
POSITIONS, WEIGHTS = RNG.uniform(0, 60, (300, 3)), RNG.uniform(0.5, 1.5, 300)
THRESHOLDS = np.array([0.3, -1.0, 0.0, 1.5])
# Two tiles of the product's size, each large enough to be split among all scatters.
TWO_TILE_GRID = jaxmf.Grid((128, 64, 64), (256, 192, 128))


def evaluate_with_gradient(function, argument):
    def compute_loss(argument):
        value = function(argument)
        return jnp.sum(value**2), value

    return jax.jit(jax.grad(compute_loss, has_aux=True))(argument)


def measure_hard_functionals():
    return jaxmf.minkowski_functionals(FIELD, GRID, THRESHOLDS, mask=MASK).T


def measure_smooth_functionals():
    def measure(field):
        return jaxmf.minkowski_functionals(field, GRID, THRESHOLDS, mask=MASK, softness=0.1)

    return evaluate_with_gradient(measure, FIELD)


def measure_power():
    return evaluate_with_gradient(
        lambda positions: jaxmf.power_multipoles(positions, GRID, [0.1, 0.3, 0.5]).poles, POSITIONS
    )


def count_pairs_in_box():
    def count_pairs(weights):
        return pair_counts(POSITIONS, EDGES, weights=weights, box_size=60, mu_bins=7).counts

    return evaluate_with_gradient(count_pairs, WEIGHTS)


def count_pairs_with_randoms():
    randoms = np.random.default_rng(1).uniform(100, 160, (4200, 3))
    return [pair_counts(POSITIONS + 100, EDGES, others=randoms, mu_bins=1).counts]


def sum_environments():
    return [sum_neighbour_masses(POSITIONS, WEIGHTS, POSITIONS, WEIGHTS, np.full(3, 60.0), 12.0)]


def draw_galaxies():
    box = {"box_size": 60, "z": 0.5, "cosmology": jaxmf.cosmology.abacus()}
    halos = Halos(10 ** (9.5 + 3.3 * WEIGHTS), POSITIONS, POSITIONS, **box)
    hod = HOD(log_m_cut=12.8, log_m1=13.9, sigma=0.2, alpha=1.0, kappa=1.0)
    galaxies = populate(halos, hod, jax.random.key(0), los="z").drawn()
    return [np.sort(galaxies.positions, axis=0)]


@pytest.mark.parametrize(
    "kernel",
    [
        measure_hard_functionals,
        measure_smooth_functionals,
        measure_power,
        count_pairs_in_box,
        count_pairs_with_randoms,
        sum_environments,
        draw_galaxies,
    ],
)
@pytest.mark.long_running
def test_cpu_and_accelerator_tunings_agree(kernel):
    results = []
    for constants in (tuning._CPU, tuning._ACCELERATOR):
        with tuning.override_tuning(constants):
            results.append(kernel())
    for actual, expected in zip(*results, strict=True):
        assert compute_relative_error(actual, expected) < 1e-5


def test_override_retraces_compiled_kernels(set_tuning):
    read_constant = jax.jit(lambda: tuning.get_tuning().histogram_copies)
    assert read_constant() != 7
    set_tuning(histogram_copies=7)
    assert read_constant() == 7


def lower_and_run(function, *arguments):
    """Return the StableHLO text of `function`, and the result of that same program."""
    lowered = jax.jit(function).lower(*arguments)
    return lowered.as_text(), lowered.compile()(*arguments)


def count_concurrent_scatters(program):
    """Return the largest number of scatters in `program` that have one result type."""
    result_types = re.findall(r'"stablehlo\.scatter".*?\}\) : [^\n]* -> (\S+)', program, re.DOTALL)
    return max(Counter(result_types).values())


@pytest.mark.optimized
def test_painting_and_smoothing_match_scipy_at_product_tuning(rng, product_tuning):
    shape, radius = (256, 256, 128), 2.7
    grid = jaxmf.Grid(shape, shape)
    # No galaxy has x > 200, so the planes 220 to 235 are beyond the direct kernel's support.
    positions = rng.uniform(0, (200, 256, 128), (2**16, 3)).astype(np.float32)
    weights = rng.uniform(0.5, 1.5, len(positions))

    def paint_and_smooth(positions, weights):
        return jaxmf.smooth(jaxmf.paint(positions, grid, weights=weights), grid, radius)

    program, actual = lower_and_run(paint_and_smooth, positions, weights)
    assert "stablehlo.sort" in program
    assert not np.asarray(actual)[220:236].any()  # an FFT would leave rounding errors

    counts = np.zeros(shape)
    for offset in np.ndindex(2, 2, 2):
        nodes = positions.astype(int) + offset
        node_weights = weights * (1 - np.abs(positions - nodes)).prod(axis=1)
        np.add.at(counts, tuple((nodes % shape).T), node_weights)
    expected = fft.irfftn(ndimage.fourier_gaussian(fft.rfftn(counts), radius, shape[2]), shape)
    np.testing.assert_array_less(np.abs(actual - expected).max(), 1e-5 * expected.max())


@pytest.mark.optimized
def test_hard_functionals_match_the_definition_at_product_tuning(rng, product_tuning):
    grid = TWO_TILE_GRID
    field, mask = make_gaussian_field(rng, grid.shape), rng.random(grid.shape) > 0.02

    def measure(field, mask):
        return jaxmf.minkowski_functionals(field, grid, THRESHOLDS, mask=mask)

    program, actual = lower_and_run(measure, field, mask)
    assert count_concurrent_scatters(program) >= product_tuning.scatter_count > 8
    assert_curves_close(
        actual, compute_crofton_functionals(field, grid.cell_size, THRESHOLDS, mask), 1e-5
    )


@pytest.mark.optimized
def test_soft_functionals_and_gradient_match_the_definition_at_product_tuning(rng, product_tuning):
    grid, softness = TWO_TILE_GRID, 0.1
    field = make_gaussian_field(rng, grid.shape)

    def measure_reference(field):
        return compute_crofton_functionals(
            field, grid.cell_size, THRESHOLDS, step=lambda x: expit(x / softness)
        )

    expected = measure_reference(field.astype(float))
    cotangent = rng.normal(size=expected.shape) / np.abs(expected).max(axis=0)

    def compute_loss(field):
        curves = jaxmf.minkowski_functionals(field, grid, THRESHOLDS, softness=softness)
        return jnp.sum(cotangent * curves), curves

    program, (gradient, actual) = lower_and_run(jax.grad(compute_loss, has_aux=True), field)
    assert count_concurrent_scatters(program) >= product_tuning.scatter_count > 8
    assert_curves_close(actual, expected, 1e-4)
    perturbation, gradient = rng.normal(0, 1e-7, grid.shape), np.asarray(gradient, float)
    difference = np.vdot(cotangent, measure_reference(field + perturbation) - expected)
    typical_difference = 1e-7 * np.linalg.norm(gradient)
    assert abs(np.vdot(gradient, perturbation) - difference) < 5e-3 * typical_difference


@pytest.mark.optimized
def test_pair_counts_match_brute_force_at_product_tuning(rng, product_tuning):
    # About 3 million ordered pairs are in range, so the loop takes several steps.
    positions = rng.uniform(0, 100, (2500, 3)).astype(np.float32)
    weights, edges = rng.uniform(0.5, 1.5, len(positions)), np.linspace(0, 49, 8)

    def count_pairs(positions, weights):
        return pair_counts(positions, edges, weights=weights, box_size=100, mu_bins=7).counts

    program, actual = lower_and_run(count_pairs, positions, weights)
    assert count_concurrent_scatters(program) >= product_tuning.scatter_count > 8
    expected = count_pairs_brute_force(positions, edges, 100, weights=(weights, weights), mu_bins=7)
    assert compute_relative_error(actual, expected) < 3e-5


@pytest.mark.optimized
def test_fast_correlation_matches_a_kd_tree_at_product_tuning(rng, product_tuning):
    side, edges, row_count = 400, np.arange(0, 131, 10), 8000
    centres = rng.uniform(0, side, (row_count // 4, 3))
    positions = (centres.repeat(4, axis=0) + rng.normal(0, 15, (row_count, 3))) % side
    statistic = jaxmf.CorrelationStatistic(edges, box_size=side, method="fast", ells=(0,))
    assert statistic.method.startswith("fast, from s = 60")

    program, actual = lower_and_run(lambda positions: statistic(positions), positions)
    assert count_concurrent_scatters(program) >= product_tuning.scatter_count > 8

    tree = KDTree(positions, boxsize=side)
    random_counts = row_count * (row_count - 1) * 4 * np.pi / 3 * np.diff(edges**3) / side**3
    expected = np.diff(tree.count_neighbors(tree, edges)) / random_counts - 1
    pulls = (np.asarray(actual) - expected) / np.sqrt(2 / random_counts)
    assert np.abs(pulls[:6]).max() < 0.05
    # The FFT bins have blurred edges, which move some of the Poisson noise between them.
    assert np.sqrt(np.mean(pulls[6:] ** 2)) < 0.7


@pytest.mark.optimized
def test_power_matches_a_direct_sum_at_product_tuning(rng, product_tuning):
    grid, edges = jaxmf.Grid((256, 128, 128), 1000), np.array([0.005, 0.015, 0.024, 0.03])
    positions = rng.uniform(0, 1000, (2**16, 3)).astype(np.float32)

    def measure(positions):
        power = jaxmf.power_multipoles(positions, grid, edges, ells=(0, 2))
        return power.poles * power.norm

    program, actual = lower_and_run(measure, positions)
    assert "stablehlo.sort" in program

    axis_k = 2 * np.pi / 1000 * np.arange(-4, 5)
    x, y, z = np.exp(-1j * positions.T[:, None] * axis_k[:, None])
    power = np.abs([(row * y) @ z.T for row in x]) ** 2
    k = np.linalg.norm(np.meshgrid(axis_k, axis_k, axis_k, indexing="ij"), axis=0)
    mu, mode_counts = axis_k / np.maximum(k, 1e-9), np.histogram(k, edges)[0]
    sums = [np.histogram(k, edges, weights=power * eval_legendre(ell, mu))[0] for ell in (0, 2)]
    expected = np.array([sums[0] / mode_counts - len(positions), 5 * sums[1] / mode_counts])
    assert_curves_close(actual.T, expected.T, 1e-3)
