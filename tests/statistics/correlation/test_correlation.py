from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_derivative, compute_relative_error

import jaxmf
from jaxmf import Catalog, CorrelationStatistic, correlation_multipoles
from jaxmf.statistics import pair_counts
from jaxmf.statistics.correlation.fast import PairFFTSplit

ELLS = (0, 2, 4)
EDGES = np.array([0.0, 2, 5, 11, 20])


def assert_matches_reference(actual, expected, dd, pair_weight, x64):
    """Assert agreement to rounding error in float64, and to 1% of the Poisson error in float32."""
    if x64:
        return np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)
    pairs = dd.sum(axis=1) / 2 / pair_weight
    poisson_error = (1 + expected[0]) * np.sqrt((2 * np.array(ELLS)[:, None] + 1) / pairs)
    return np.testing.assert_array_less(np.abs(actual - expected), 0.01 * poisson_error)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("case", ["c0_", "c1_"])
@pytest.mark.long_running
def test_box_multipoles_match_pycorr(reference_data, case, x64):
    data = np.load(reference_data / "reference/xi_box.npz")
    catalog = Catalog(data["positions"], data["weights"] if data[case + "use_weights"] else None)
    options = {"box_size": data["boxsize"], "los": str(data[case + "los"])}
    with jax.enable_x64(x64):
        result = correlation_multipoles(catalog, data["s_edges"], ells=ELLS, **options)
        if x64:
            pairs = pair_counts(catalog, data["s_edges"], **options)
            np.testing.assert_allclose(pairs.counts, data[case + "DD"], rtol=1e-12, atol=1e-9)
            np.testing.assert_allclose(pairs.norm, data[case + "DD_norm"], rtol=1e-12)
    np.testing.assert_allclose(result.s, data[case + "s"])
    assert_matches_reference(
        np.asarray(result.poles), data[case + "poles"], data[case + "DD"], 1, x64
    )


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.long_running
def test_survey_multipoles_match_pycorr_with_ignore_nan(reference_data, x64):
    data, sky = (
        np.load(reference_data / f"reference/{n}.npz") for n in ("xi_sky", "sky_catalogue")
    )
    galaxies, randoms = (
        Catalog(sky[f"{n}_positions"], sky[f"{n}_weights"]) for n in ("data", "randoms")
    )
    assert np.isnan(data["poles"][:, 0]).all()
    with jax.enable_x64(x64):
        statistic = CorrelationStatistic(data["s_edges"], randoms=randoms, ells=ELLS, mu_bins=241)
        result, random_pairs = statistic.multipoles(galaxies), statistic.pairs.random_pairs
        if x64:
            expected = data["RR"] / data["RR_norm"]
            np.testing.assert_allclose(random_pairs.normalised, expected, rtol=1e-12, atol=1e-17)
        for name, first, second in [("DD", galaxies, None), ("DR", galaxies, randoms)] * x64:
            pairs = pair_counts(first, data["s_edges"], others=second)
            np.testing.assert_allclose(pairs.counts, data[name], rtol=1e-12, atol=1e-9)
            np.testing.assert_allclose(pairs.norm, data[name + "_norm"], rtol=1e-12)
    weight = np.mean(galaxies.weights**2) ** 2 / np.mean(galaxies.weights) ** 2
    assert_matches_reference(
        np.asarray(result.poles), data["poles_ignore_nan"], data["DD"], weight, x64
    )


@pytest.mark.long_running
def test_multipoles_are_invariant_to_weight_scale_and_padding(rng):
    galaxies, randoms = (rng.uniform(100, 150, (count, 3)) for count in (300, 900))
    expected = correlation_multipoles(galaxies, EDGES, randoms=randoms).poles
    assert np.isfinite(expected).all()
    padded = np.concatenate([galaxies, np.zeros((5, 3)), np.full((5, 3), np.nan)])
    weights = {"weights": 1e19 * (np.arange(310) < 300), "random_weights": np.full(900, 0.5)}
    actual = correlation_multipoles(padded, EDGES, randoms=randoms, **weights).poles
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_disjoint_randoms_raise(rng):
    galaxies, randoms = (rng.uniform(100, 150, (count, 3)) for count in (300, 900))
    with pytest.raises(ValueError, match="no galaxy is near any random"):
        correlation_multipoles(galaxies, EDGES, randoms=-randoms)


@pytest.mark.long_running
def test_sparse_randoms_do_not_bias_unclustered_points(rng):
    """The first bin has about one pair of randoms in each cell of mu."""
    edges, trial_count = np.array([3.0, 5, 8]), 40

    @jax.jit
    def measure(galaxies, randoms):
        return correlation_multipoles(galaxies, edges, randoms=randoms).poles

    poles = [measure(*rng.uniform(500, 600, (2, 1000, 3))) for _ in range(trial_count)]
    error = np.std(poles, axis=0) / np.sqrt(trial_count)
    assert error[0].max() < 0.03
    np.testing.assert_array_less(np.abs(np.mean(poles, axis=0)), 4 * error)


@pytest.mark.long_running
def test_sparse_randoms_preserve_multipoles_of_clustered_points(rng):
    """A box's RR is analytic, so randoms in it only add noise: 4% of 1 + xi0 in the first bin."""
    centres = rng.uniform(0, 100, (500, 3))
    galaxies = np.concatenate([centres, centres + rng.normal(0, [1, 1, 4], centres.shape)]) % 100
    options = {"s_edges": [2, 5, 8], "box_size": 100}
    expected = correlation_multipoles(galaxies, **options).poles
    actual = correlation_multipoles(
        galaxies, randoms=rng.uniform(0, 100, (1600, 3)), **options
    ).poles
    assert expected[1, 0] > 1.5
    np.testing.assert_allclose(actual, expected, rtol=0.15, atol=0.4)


def test_pooling_affects_only_bins_with_sparse_randoms(rng):
    galaxies, randoms = (rng.uniform(100, 150, (count, 3)) for count in (300, 900))
    measure = partial(correlation_multipoles, galaxies, EDGES, randoms=randoms)
    pooled, separate = measure().poles, measure(mu_bins=241).poles
    np.testing.assert_allclose(pooled[:, 2:], separate[:, 2:], atol=1e-6)
    assert np.abs(pooled - separate)[0, 0] > 0.01


def draw_clustered_galaxies(rng, host_count, low, high, get_los=lambda x: np.array([0, 0, 1.0])):
    """Draw hosts in 15 Mpc/h clusters, compressed along the line of sight, with fingers of God."""
    centres = rng.uniform(low, high, (host_count // 4, 3))[
        rng.integers(host_count // 4, size=host_count)
    ]
    offsets, los = rng.normal(0, 15, (host_count, 3)), get_los(centres)
    points = centres + offsets - 0.3 * los * np.sum(offsets * los, axis=1, keepdims=True)
    parents = points[: host_count // 6]
    return np.concatenate(
        [points, parents + get_los(parents) * rng.normal(0, 5, (len(parents), 1))]
    )


def compute_normalised_residuals(fast, exact, galaxy_count, pair_fractions):
    """Return ``fast - exact`` in units of the Poisson error."""
    errors = np.sqrt((2 * np.array(exact.ells)[:, None] + 1) * 2 / pair_fractions) / galaxy_count
    return np.asarray(fast.poles - exact.poles) / errors


@pytest.mark.long_running
def test_fast_method_matches_exact_method_in_box(rng):
    sides, edges = np.array([420.0, 360, 390]), np.arange(0, 131, 10)
    positions = draw_clustered_galaxies(rng, 12_000, 0, sides)[:, [0, 2, 1]]
    catalog = Catalog(positions, rng.uniform(0.9, 1.1, len(positions)))
    options = {"box_size": sides[[0, 2, 1]], "los": "y", "ells": ELLS}
    exact = correlation_multipoles(catalog, edges, **options)
    fast = correlation_multipoles(catalog, edges, method="fast", **options)
    assert (exact.method, fast.method) == ("exact", "fast, from s = 60 in cells of 6")
    pair_fractions = 4 * np.pi / 3 * np.diff(edges**3) / sides.prod()
    residuals = compute_normalised_residuals(fast, exact, len(positions), pair_fractions)
    assert np.abs(residuals[:, :6]).max() < 1e-2
    # The smoothed bin edges move Poisson noise between bins, and conserve its sum.
    assert np.sqrt(np.mean(residuals[:, 6:] ** 2)) < 0.7
    assert np.abs(residuals[:, 6:].mean(axis=1)).max() < 0.25


@pytest.fixture(scope="module")
def survey():
    """Build a cap twice as deep as the largest s, like CMASS, at a third of its distance."""
    rng = np.random.default_rng(0)
    low, high = np.array([260.0, -270, -270]), np.array([590.0, 270, 270])

    def apply_footprint(points):
        distance = np.linalg.norm(points, axis=1)
        is_inside = (distance > 340) & (distance < 540) & (points[:, 0] > 0.9 * distance)
        return points[is_inside] @ np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]])

    galaxies = draw_clustered_galaxies(
        rng, 20_000, low, high, lambda x: x / np.linalg.norm(x, axis=1)[:, None]
    )
    randoms, edges = apply_footprint(rng.uniform(low, high, (150_000, 3))), np.arange(0, 101, 10)
    fast = CorrelationStatistic(edges, randoms=randoms, method="fast")
    return apply_footprint(galaxies), randoms, fast


@pytest.mark.optimized
def test_fast_method_matches_exact_method_in_survey(survey):
    galaxies, randoms, fast = survey
    exact = CorrelationStatistic(fast.bins.s_edges, randoms=randoms)
    pair_fractions = np.sum(np.asarray(exact.pairs.random_pairs.normalised), axis=1)
    results = fast.multipoles(galaxies), exact.multipoles(galaxies)
    residuals = compute_normalised_residuals(*results, len(galaxies), pair_fractions)
    assert np.abs(residuals[:, :3]).max() < 1e-2
    assert np.sqrt(np.mean(residuals[:, 3:6] ** 2)) < 0.4
    assert np.sqrt(np.mean(residuals[:, 6:] ** 2)) < 0.7
    assert np.abs(residuals[:, 6:].mean(axis=1)).max() < 0.3
    with pytest.raises(ValueError, match="1 galaxies lie far outside the randoms"):
        fast(np.append(galaxies, [[0, 0, -900]], axis=0))


@pytest.mark.usefixtures("float64")
@pytest.mark.long_running
def test_fast_method_is_differentiable_in_weights(rng):
    positions = rng.uniform(0, 180, (200, 3))
    statistic = CorrelationStatistic([60, 75, 90], box_size=180, method="fast", mu_bins=8)
    measure = jax.jit(lambda weights: statistic(Catalog(positions, weights)))
    assert_derivative(measure, rng.uniform(size=200) * (np.arange(200) > 9), rng, tolerance=1e-6)


def test_fast_method_splits_pair_counts_and_ffts_at_expected_bins():
    default_edges = np.asarray(CorrelationStatistic(box_size=400).bins.s_edges)
    split = PairFFTSplit.from_edges(default_edges)
    assert (
        default_edges[split.galaxy_bin_count],
        default_edges[split.random_bin_count],
        split.cell_size,
    ) == (61, 28, 6)
    assert PairFFTSplit.from_edges(np.arange(0.0, 101, 2)) == (12, 6, 2.4)
    assert CorrelationStatistic(EDGES, box_size=50, method="fast").method == "exact"


@pytest.mark.long_running
def test_default_statistic_concatenates_with_functionals(rng):
    xi = CorrelationStatistic(box_size=320)
    assert (len(xi.labels), xi.labels[0], xi.labels[-1]) == (72, "xi0(s=1.5)", "xi2(s=148.5)")
    functionals = jaxmf.MinkowskiStatistic(jaxmf.Box(jaxmf.Grid(16, 320), 50), [-0.1, 0, 0.1])
    joint = jaxmf.JointStatistic(functionals, xi)
    assert (joint.labels, joint.method) == (functionals.labels + xi.labels, "hard; exact")

    assert jaxmf.JointStatistic(xi, xi).labels[72] == "1:xi0(s=1.5)"

    mocks = [rng.uniform(0, 320, (count, 3)) for count in (900, 700, 1000, 800)]
    first, second = joint.split(jaxmf.measure_batch(joint, mocks))
    assert compute_relative_error(first[1], jax.jit(functionals)(mocks[1])) < 1e-5
    np.testing.assert_allclose(xi.split(second[3]), xi.multipoles(mocks[3]).poles, atol=1e-5)
    with pytest.raises(jaxmf.statistics.CatalogError, match=r"catalogue 3: .* no pairs"):
        jaxmf.measure_batch(joint, [*mocks[:3], mocks[0][:1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give box_size .* or randoms"),
        ({"box_size": 50, "method": "quick"}, "'exact' or 'fast'"),
        ({"box_size": 50, "ells": (0, 1)}, "even numbers"),
        ({"box_size": 50, "random_weights": [1]}, "need randoms"),
        ({"randoms": np.ones((3, 5))}, "randoms: positions must have shape"),
        ({"randoms": [[0, 0, 1], [0, np.nan, 2]]}, "1 randoms have a NaN"),
        ({"randoms": [[0, 0, 1], [0, 0, 2]]}, "no two randoms are 2 to 5 Mpc/h apart"),
    ],
)
def test_invalid_input_raises_specific_error(options, message):
    with pytest.raises(ValueError, match=message):
        correlation_multipoles(np.eye(3), EDGES, **options)


def test_fast_method_rejects_oversized_grid_and_traced_box():
    with pytest.raises(MemoryError, match="use wider bins"):
        CorrelationStatistic(np.arange(0, 150.0), box_size=4000, method="fast")
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(lambda side: CorrelationStatistic(box_size=side, method="fast"))(jnp.array(900.0))
