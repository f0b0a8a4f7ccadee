import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import assert_curves_close, assert_derivative
from scipy.special import eval_legendre

from jaxmf import Catalog, Grid, power_multipoles
from jaxmf.statistics import effective_volume, power_covariance
from jaxmf.survey import Region

GRID = Grid((24, 20, 15), (240, 180, 150))
EDGES = np.array([0, 0.05, 0.08, 0.11, 0.14])


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("case", ["c0_", "c1_", "c2_", "c3_"])
@pytest.mark.long_running
def test_box_multipoles_match_pypower(reference_data, case, x64):
    data = np.load(reference_data / "reference/power_box.npz")
    with jax.enable_x64(x64):
        result = power_multipoles(
            data["positions"],
            Grid(data[case + "nmesh"], data["boxsize"]),
            data[case + "k_edges"],
            weights=data["weights"] if data[case + "use_weights"] else None,
            scheme=str(data[case + "resampler"]),
            interlacing=int(data[case + "interlacing"]),
            los=str(data[case + "los"]),
        )
    tolerance = 1e-11 if x64 else 1e-4
    assert_curves_close(np.asarray(result.poles).T, data[case + "poles"].T, tolerance)
    np.testing.assert_array_equal(result.modes, data[case + "nmodes"])
    for actual, name in ((result.k, "k"), (result.shot_noise, "shotnoise"), (result.norm, "norm")):
        np.testing.assert_allclose(actual, data[case + name], rtol=tolerance / 10)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.long_running
def test_survey_multipoles_match_pypower(reference_data, x64):
    data, sky = (
        np.load(reference_data / f"reference/{n}.npz") for n in ("power_sky", "sky_catalogue")
    )
    galaxies, randoms = (
        Catalog(sky[f"{n}_positions"], sky[f"{n}_weights"]) for n in ("data", "randoms")
    )
    grid = Grid(data["nmesh"], data["boxsize"], data["boxcenter"] - data["boxsize"] / 2)
    with jax.enable_x64(x64):
        result = power_multipoles(galaxies, grid, data["k_edges"], randoms=randoms, interlacing=3)
    scale = float(result.norm) / data["norm"]
    assert scale == pytest.approx(1, abs=1e-3)
    residuals = (
        np.abs(np.asarray(result.poles) * scale - data["poles"]).max(axis=1) / data["shotnoise"]
    )
    np.testing.assert_array_less(residuals, [1e-12 if x64 else 1e-5, 1e-5, 1e-5])
    np.testing.assert_allclose(float(result.shot_noise) * scale, data["shotnoise"], rtol=1e-6)


def compute_direct_sum(positions, weights, sides, axis=None):
    """Compute multipoles without a grid. If `axis` is None, use the first-point line of sight."""
    k = 2 * np.pi * (np.indices((13, 13, 13)).reshape(3, -1).T - 6) / sides
    k_norm = np.linalg.norm(k, axis=1)
    los = positions if axis is None else np.eye(3)[[axis]]
    mu = k @ los.T / np.maximum(k_norm[:, None] * np.linalg.norm(los, axis=1), 1e-30)
    waves = np.exp(-1j * k @ positions.T) * weights * (k_norm[:, None] > 0)
    modes, poles = np.histogram(k_norm, EDGES)[0], []
    for ell in (0, 2, 4):
        power = (np.sum(waves * eval_legendre(ell, mu), axis=1) * waves.sum(axis=1).conj()).real
        poles.append((2 * ell + 1) * np.histogram(k_norm, EDGES, weights=power)[0] / modes)
    return np.array(poles) - [[weights @ weights], [0], [0]], modes


@pytest.mark.parametrize(
    ("scheme", "interlacing", "tolerance"), [("pcs", 2, 1e-3), ("ngp", 0, 0.4)]
)
@pytest.mark.long_running
def test_non_cubic_box_matches_direct_sum(rng, set_tuning, scheme, interlacing, tolerance):
    set_tuning(tile_voxels=300)
    positions, weights = rng.uniform(-90, 90, (400, 3)), rng.uniform(size=400)
    expected, modes = compute_direct_sum(positions, weights, GRID.box_size, axis=1)
    options = {"weights": weights, "scheme": scheme, "interlacing": interlacing}
    result = power_multipoles(Catalog(positions, checks=False), GRID, EDGES, los="y", **options)
    np.testing.assert_array_equal(result.modes, modes)
    assert_curves_close((result.poles * result.norm).T, expected.T, tolerance)

    order = [1, 2, 0]
    permuted_grid = Grid(np.array(GRID.shape)[order], GRID.box_size[order])
    permuted_result = power_multipoles(
        Catalog(positions[:, order], checks=False), permuted_grid, EDGES, los="x", **options
    )
    assert_curves_close(permuted_result.poles.T, result.poles.T, 1e-5)


@pytest.mark.parametrize("scheme", ["ngp", "cic", "tsc", "pcs"])
@pytest.mark.long_running
def test_compensated_shot_noise_is_flat(scheme):
    # Averaging over one galaxy's position in a cell equals averaging over Poisson catalogues.
    offsets = (np.polynomial.legendre.leggauss(12)[0] + 1) / 2 + (scheme in ("ngp", "tsc")) / 2
    quadrature_weights = np.polynomial.legendre.leggauss(12)[1] / 2
    positions = np.stack(np.meshgrid(offsets, offsets, offsets), axis=-1).reshape(-1, 1, 3)
    options = {"scheme": scheme, "interlacing": 0, "ells": 0}
    result = jax.vmap(lambda x: power_multipoles(x, Grid(6, 6), [1, 2, 3.1], **options))(positions)
    mean = np.einsum(
        "i,j,k,ijkb->b", *[quadrature_weights] * 3, result.poles.reshape(12, 12, 12, 2)
    )
    np.testing.assert_allclose(mean / 6**3, 0, atol=1e-4)


@pytest.mark.parametrize("x64", [False, True])
def test_modes_on_bin_edges_are_counted_in_upper_bin(x64):
    squares = np.sum((np.indices((32, 32, 32)) - 16) ** 2, axis=0)
    expected = np.histogram(squares, np.arange(18) ** 2 - 0.5)[0]
    with jax.enable_x64(x64):
        for side, dtype in ((1000, float), (737.3, np.float32), (2000 / 3, np.float32)):
            edges = np.arange(18, dtype=dtype) * dtype(2 * np.pi / side)
            result = power_multipoles(np.eye(3), Grid(32, side), edges, interlacing=0, ells=0)
            np.testing.assert_array_equal(result.modes[:16], expected[:16])
            assert np.isnan(result.poles[0]).tolist() == [False] * 16 + [True]


def test_rebinned_result_matches_padded_coarse_measurement(rng):
    positions = rng.uniform(0, GRID.box_size, (500, 3))
    # The second of the narrow bins contains no mode.
    rebinned = power_multipoles(positions, GRID, [0, 0.01, 0.02, 0.08, 0.14]).rebin(2)
    padded = np.concatenate([positions, np.zeros((9, 3)), np.full((9, 3), np.nan)])
    coarse = power_multipoles(padded, GRID, [0, 0.02, 0.14], weights=1e18 * (np.arange(518) < 500))
    coarse = eqx.tree_at(lambda result: result.norm, coarse, coarse.norm / 1e36)
    for actual, expected in zip(*map(jax.tree.leaves, (rebinned, coarse)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_sorted_painting_matches_unsorted_painting(rng, set_tuning):
    catalog = Catalog(rng.uniform(-240, 480, (40_000, 3)), rng.uniform(size=40_000), checks=False)
    expected = power_multipoles(catalog, GRID, EDGES, interlacing=0)
    set_tuning(sorted_painting_min_nodes=1)
    # Use a different number of edges, to force retracing.
    actual = power_multipoles(catalog, GRID, EDGES[:-1], interlacing=0)
    assert_curves_close(actual.poles.T, expected.poles[:, :-1].T, 1e-3)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("is_survey", [False, True])
@pytest.mark.long_running
def test_position_and_weight_derivatives_match_finite_differences(rng, is_survey):
    randoms = rng.uniform(30, 120, (300, 3)) if is_survey else None

    @jax.jit
    def compute_poles(rows):
        options = {"weights": rows[:, 3] / 100, "randoms": randoms, "ells": (0, 2)}
        return power_multipoles(
            Catalog(rows[:, :3], checks=False), GRID, [*EDGES, 9], **options
        ).poles[:, :-1]

    assert_derivative(compute_poles, rng.uniform(30, 120, (50, 4)), rng, step=1e-5)


def test_traced_survey_matches_direct_sum(rng):
    grid = Grid((40, 30, 25), GRID.box_size, origin=(-60, 20, 0))
    galaxies, randoms = (rng.uniform((-40, 40, 20), (150, 180, 130), (n, 3)) for n in (100, 400))
    weights = np.append(np.ones(100), np.full(400, -0.25))
    expected, _ = compute_direct_sum(np.concatenate([galaxies, randoms]), weights, grid.box_size)
    measure = jax.jit(lambda d, r: power_multipoles(d, grid, EDGES, randoms=r))
    result = measure(galaxies, randoms)
    assert_curves_close((result.poles * result.norm).T, expected.T, [1e-3, 0.02, 0.05])
    assert float(result.norm) == pytest.approx(100**2 / (190 * 140 * 110), rel=0.3)
    assert np.isnan(measure(galaxies - 30, randoms).poles).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, np.nan]}, "weight, the first in row 1"),
        ({"weights": [0, 0]}, "galaxies is empty"),
        ({"interlacing": -1}, "interlacing must be"),
        ({"grid": Grid(8, 100, periodic=False)}, "needs randoms"),
        ({"randoms": [[50, 50, 50], [50, 50, 160]]}, "1 randoms lie outside the grid"),
        ({"randoms": [[50, 50, 50]], "los": "x"}, "los='x' requires a periodic box"),
    ],
)
def test_invalid_input_raises_specific_error(options, message):
    defaults = {"positions": np.full((2, 3), 50), "grid": GRID, "k_edges": EDGES}
    with pytest.raises(ValueError, match=message):
        power_multipoles(**defaults | options)


@pytest.mark.parametrize("x64", [False, True])
def test_covariance_and_effective_volume_match_reference_data(reference_data, x64):
    data, table = (
        np.load(reference_data / f"reference/{n}.npz") for n in ("box_covariance", "lrg_nz")
    )
    caps = np.array([table["area_ngc"], table["area_sgc"]])
    with jax.enable_x64(x64):
        for case in ("c0_", "c1_", "c2_"):
            options = {name: data[case + name] for name in ("volume", "ells")}
            options["number_density"] = data[case + "nbar"]
            actual = power_covariance(data[case + "k_edges"], data[case + "poles"], **options)
            np.testing.assert_allclose(actual, data[case + "cov"], rtol=1e-11 if x64 else 1e-4)
        for z_range, area, expected in zip(
            *(table[n] for n in ("z_ranges", "areas", "v_eff")), strict=True
        ):
            densities = [table["nbar_ngc"], table["nbar_sgc"]]
            actual = effective_volume(
                table["z_edges"], densities, caps * area / caps.sum(), z_range=z_range
            )
            assert float(actual) == pytest.approx(expected, rel=1e-5)


@pytest.mark.long_running
def test_covariance_matches_scatter_of_poisson_catalogs(rng):
    edges, grid = np.array([0.15, 0.25, 0.35]), Grid(20, 160)
    measure = jax.vmap(lambda x: power_multipoles(x, grid, edges, ells=(0, 2)).poles.ravel())
    scatter = np.cov(measure(rng.uniform(0, 160, (400, 200, 3))).T)
    expected = power_covariance(
        edges, np.zeros((2, 2)), ells=(0, 2), volume=160**3, number_density=200 / 160**3
    )
    errors = np.sqrt(np.diag(expected))
    # Four standard errors of a variance from 400 samples.
    np.testing.assert_allclose(scatter / np.outer(errors, errors), np.eye(4), atol=0.28)


def test_effective_volume_of_uniform_shell_matches_analytic_value():
    volume = effective_volume([0.4, 0.5, 0.7], [1e-4, 1e-4], 41252.96, z_range=(0.45, 0.6))
    assert float(volume) == pytest.approx(Region((0.45, 0.6)).volume / 4, rel=1e-5)
    with pytest.raises(ValueError, match="within the table"):
        effective_volume([0.4, 0.5], [1e-4], 100, z_range=(0.4, 0.6))
    with pytest.raises(ValueError, match="must have shape"):
        effective_volume([0.4, 0.5], [1e-4, 1e-4], 100)


def test_power_is_translation_invariant_and_compiles_once_for_many_row_counts(rng, compilations):
    positions = rng.uniform(0, GRID.box_size, (1000, 3))
    edges = EDGES[[0, 2, 4]]
    expected = power_multipoles(positions, GRID, edges)
    del compilations[:]
    centred = power_multipoles(positions - GRID.box_size / 2, GRID, edges)
    # The shift is not an integer number of cells, so the aliasing differs slightly.
    assert_curves_close(centred.poles.T, expected.poles.T, 1e-2)
    for length in range(500, 1000, 25):
        actual = power_multipoles(positions[:length], GRID, edges)
        assert actual.shot_noise == pytest.approx(np.prod(GRID.box_size) / length, rel=1e-5)
    assert len(compilations) <= 2
