"""The abundance, bias and displacements of the approximate halo simulator."""

import inspect

import h5py
import jax
import numpy as np
import pytest

import jaxmf
from jaxmf.cosmology import LinearPower, abacus
from jaxmf.mocks import (
    HOD,
    approximate_halos,
    expected_counts,
    populate,
)
from jaxmf.mocks.halos import lpt
from jaxmf.mocks.halos.mass_function import compute_class_masses, compute_cumulative_densities

pytest.importorskip("camb")

KEY, GRID = jax.random.key(0), jaxmf.Grid((48, 50, 45), 600.0, origin=-300.0)
LRG3 = HOD(log_m_cut=12.68, log_m1=13.6, sigma=0.37, alpha=0.72, kappa=0.51, f_ic=0.19)


def simulate_halos(name="c000", seed=0, **options):
    return approximate_halos(abacus(name), GRID, 1.1, jax.random.key(seed), **options)


@pytest.fixture(scope="module")
def halos():
    return simulate_halos()


def compute_low_k_modes(positions):
    """Return the density's Fourier modes below 0.045 h/Mpc by direct sums, and their k vectors."""
    steps = np.arange(-4, 5) * 2 * np.pi / 600
    phases = (np.outer(np.float32(steps), np.float32(coordinates)) for coordinates in positions.T)
    x, y, z = (np.cos(phase) - 1j * np.sin(phase) for phase in phases)
    modes = np.array([(row * y) @ z.T for row in x]) / len(positions)
    k = np.stack(np.meshgrid(steps, steps, steps, indexing="ij"), axis=-1)
    is_low_k = (np.linalg.norm(k, axis=-1) < 0.045) & k.any(axis=-1)
    return modes[is_low_k], k[is_low_k]


def compute_linear_modes(k):
    """Return the simulator's initial conditions at the wave vectors `k`."""
    arguments = (LinearPower(abacus()), GRID, np.array(1.1), np.array(0.0), True)
    modes = lpt.sample_initial_conditions(jax.random.split(KEY)[0], *arguments)[0]
    all_modes = np.fft.fftn(np.fft.irfftn(modes, GRID.shape, (0, 1, 2))) / GRID.size
    return all_modes[tuple(np.rint(k.T * 600 / (2 * np.pi)).astype(int))] * np.exp(
        300j * k.sum(axis=1)
    )


def fit_slope(y, x):
    return np.vdot(x, y).real / np.vdot(x, x).real


def test_the_mass_function_matches_abacussummit(reference_data):
    log_masses = compute_class_masses(12.0)
    with h5py.File(reference_data / "data/halos/abacus_mass_functions_c000_ph000.hdf5") as file:
        for group in file.values():
            cumulative = compute_cumulative_densities(
                LinearPower(abacus()), group["z"][0], log_masses, np.zeros(4), 1.0
            )
            model = (np.diff(cumulative[:, 0]) / -np.diff(log_masses)).ravel()
            bin_centres = (log_masses[:, 1:] + log_masses[:, :-1]).ravel() / 2
            reference = 10 ** np.interp(bin_centres, group["log_mass"], group["log_n"])
            np.testing.assert_allclose(
                model[bin_centres < 14.5], reference[bin_centres < 14.5], rtol=0.05
            )


@pytest.mark.long_running
def test_halos_follow_their_mass_function_and_fill_the_box(halos):
    log_masses = compute_class_masses(12.0)
    cumulative = (
        compute_cumulative_densities(LinearPower(abacus()), 1.1, log_masses, np.zeros(4), 1.0)[:, 0]
        * 600**3
    )
    edges = log_masses[:, ::64]
    expected = np.diff(cumulative[:, ::64])[::-1, ::-1].ravel()[:7]
    actual = np.histogram(np.log10(halos.masses), np.unique(edges))[0][:7]
    np.testing.assert_array_less(np.abs(actual - expected), 0.01 * expected + 5 * np.sqrt(expected))
    assert (halos.positions.min(), halos.positions.max()) == pytest.approx((-300, 300), abs=0.01)
    assert halos.approximate
    assert "approximate" in str(populate(halos.allow_truncation(), LRG3, KEY))


@pytest.mark.long_running
def test_lrg3_has_the_density_bias_and_infall_of_n_body_halos(halos):
    """The mock of arXiv:2607.01314 has n = 1.8956e-4 (h/Mpc)^3, and a best fit of b1 = 2.13."""
    halos = halos.allow_truncation()
    assert expected_counts(halos, LRG3).number_density == pytest.approx(1.8956e-4, rel=0.15)
    complete_hod = LRG3.replace(f_ic=1)
    galaxy_modes, k = compute_low_k_modes(populate(halos, complete_hod, KEY).drawn().positions)
    linear = compute_linear_modes(k)
    assert fit_slope(galaxy_modes, linear) == pytest.approx(2.13, rel=0.07)
    shifted = halos.positions + halos.velocities * [0, 0, 1] / halos.kms_per_mpch
    infall = compute_low_k_modes(shifted)[0] - compute_low_k_modes(halos.positions)[0]
    mu_squared = k[:, 2] ** 2 / np.sum(k**2, axis=1)
    assert fit_slope(infall, mu_squared * linear) == pytest.approx(0.8885, rel=0.05)
    power = LinearPower(abacus())(np.linalg.norm(k, axis=1), 1.1)
    assert np.mean(np.abs(linear) ** 2 * 600**3 / power) == pytest.approx(
        1, abs=4 / (len(k) / 2) ** 0.5
    )

    ranks = np.asarray(halos.rows.environment_ranks)[: len(halos)]
    dense, sparse = (
        fit_slope(compute_low_k_modes(halos.positions[s * ranks > 0])[0], linear) for s in (1, -1)
    )
    assert dense > sparse + 1


@pytest.mark.long_running
def test_f_nl_gives_the_b_phi_of_separate_universes(halos):
    lower = simulate_halos("c004")
    b_phi = 2 * np.log(len(halos) / len(lower)) / np.log(0.807952 / 0.75)
    gaussian, k = compute_low_k_modes(halos.positions)
    linear = compute_linear_modes(k)
    assert b_phi == pytest.approx(2 * 1.686 * (fit_slope(gaussian, linear) - 1), rel=0.15)
    assert np.corrcoef(compute_low_k_modes(lower.positions)[0].real, gaussian.real)[0, 1] > 0.99

    up, down = (compute_low_k_modes(simulate_halos(f_nl=f_nl).positions)[0] for f_nl in (500, -500))
    potential = linear / LinearPower(abacus()).transfer(np.linalg.norm(k, axis=1), 1.1)
    assert fit_slope((up - down) / 1000, np.asarray(potential)) == pytest.approx(b_phi, rel=0.15)


def test_2lpt_matches_the_analytic_result_for_two_plane_waves():
    x, y, _ = np.indices(GRID.shape) * GRID.cell_size[:, None, None, None] * 2 * np.pi / 600
    modes = np.fft.rfftn(np.cos(x) + np.cos(y)).astype(np.complex64)
    source = lpt.compute_second_order_source(modes, GRID)
    np.testing.assert_allclose(
        np.fft.irfftn(source, GRID.shape, (0, 1, 2)), np.cos(x) * np.cos(y), atol=1e-3
    )
    shift = (
        lpt.compute_flow_component(modes, source, np.array([1, 3 / 7]), GRID, np.array(0))
        * 2
        * np.pi
        / 600
    )
    np.testing.assert_allclose(shift, -np.sin(x) * (1 + 3 / 14 * np.cos(y)), atol=4e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": jaxmf.Grid(8, 100, periodic=False)}, "periodic"),
        ({"log_m_min": 1e12}, "log_m_min must be"),
        ({"grid": jaxmf.Grid(8, 1e5)}, "past the limit"),
        ({"key": 0}, "jax.random.key"),
    ],
)
def test_invalid_arguments_raise_before_any_field_is_computed(options, message):
    defaults = {"cosmology": abacus(), "grid": GRID, "z": 0.5, "key": KEY}
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        # Unwrapped, because the run-time type check would reject an integer key first.
        inspect.unwrap(approximate_halos)(**defaults | options)
