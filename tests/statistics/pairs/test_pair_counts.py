import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_derivative, count_pairs_brute_force

import jaxmf
from jaxmf.statistics import pair_counts
from jaxmf.statistics.shells import Shells

# Every case has five edges, seven mu bins and fewer than 1,024 rows, to reuse compiled kernels.
EDGES = np.array([0.0, 2, 5, 11, 20])
BOX = np.array([60.0, 40, 50])


def measure_counts(positions, edges=EDGES, box=BOX, **options):
    return np.asarray(pair_counts(positions, edges, box_size=box, mu_bins=7, **options).counts)


def assert_matches_brute_force(positions, edges=EDGES, box=BOX, weights=None, second=None):
    expected = count_pairs_brute_force(
        positions,
        edges,
        box,
        second=second,
        weights=(weights, weights if second is None else None),
        mu_bins=7,
    )
    actual = measure_counts(positions, edges, box, weights=weights, others=second)
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)


def draw_clustered_points(rng, count, sides):
    """Draw points in five clusters, with offsets from almost zero to larger than the box."""
    centres = rng.uniform(0, sides, (5, 3))[rng.integers(5, size=count)]
    return centres + rng.normal(size=(count, 3)) * 10 ** rng.uniform(-2, 2.5, (count, 1))


@pytest.mark.usefixtures("float64")
@pytest.mark.long_running
def test_random_geometries_match_brute_force(rng):
    for _ in range(12):
        sides = 10 ** rng.uniform(1, 2.5, 3)
        max_separation = sides.min() / 2 * rng.choice([1, rng.uniform(0.02, 1)])
        edges = max_separation * np.append(
            np.sort(rng.uniform(size=4)) * [rng.integers(2), 1, 1, 1], 1
        )
        first, second = (draw_clustered_points(rng, rng.integers(2, 500), sides) for _ in range(2))
        weights = rng.normal(size=len(first))
        for box in (sides, None):
            assert_matches_brute_force(first, edges, box, weights)
            assert_matches_brute_force(first, edges, box, weights, second)


@pytest.mark.usefixtures("float64")
@pytest.mark.long_running
def test_degenerate_catalogs_match_brute_force(rng):
    points = rng.uniform(0, 40, (300, 3))
    lattice = np.indices((12, 8, 10)).reshape(3, -1).T * 5.0
    with_outlier = np.append(points, [[1e7, -1e7, 3e6]], axis=0)
    for positions in (points * [1, 1, 0], points * [0, 0, 1], np.ones((40, 3)), with_outlier):
        assert_matches_brute_force(positions)
        assert_matches_brute_force(positions + 100, box=None)
    # The lattice has separations equal to a bin edge and to half the box size.
    np.testing.assert_equal(
        measure_counts(lattice).sum(axis=1), count_pairs_brute_force(lattice, EDGES, BOX).sum(1)
    )
    assert measure_counts(np.ones((40, 3)))[0, 3] == 40 * 39


def test_points_on_box_faces_wrap_in_float32(rng):
    positions = rng.uniform(0, BOX, (500, 3)).astype(np.float32)
    for row, box_fraction in enumerate([0, 1, 1 - 1e-7, -1e-7 / 60, 2.5]):
        positions[row * 3 + np.arange(3), np.arange(3)] = box_fraction * BOX
    expected = count_pairs_brute_force(positions, EDGES, BOX, mu_bins=7)
    np.testing.assert_equal(measure_counts(positions), expected)
    np.testing.assert_equal(measure_counts(positions - BOX / 2), expected)
    np.testing.assert_equal(
        measure_counts(positions.astype(">f4")[:, ::-1], box=BOX[::-1], los="X"), expected
    )


def test_dense_cross_counts_with_small_capacity_match_brute_force(rng):
    sparse, dense = (rng.uniform(0, BOX, (count, 3)).astype("f4") for count in (100, 4000))
    expected = count_pairs_brute_force(sparse, EDGES, BOX, second=dense, mu_bins=7)
    assert np.abs(measure_counts(sparse, others=dense, capacity=1000) - expected).sum() <= 2


def test_long_float32_sums_are_accurate(rng):
    positions = rng.uniform(0, 10, (6000, 3))
    result = pair_counts(positions, [0, 20], weights=np.full(6000, 0.3), mu_bins=1, capacity=4096)
    assert float(result.counts.sum()) == pytest.approx(6000 * 5999 * 0.09, rel=1e-5)


@pytest.mark.usefixtures("float64")
@pytest.mark.long_running
def test_weight_derivatives_match_finite_differences(rng):
    first, second = rng.uniform(0, BOX, (60, 3)), rng.uniform(0, BOX, (60, 3))

    @jax.jit
    def count_auto_and_cross(weights):
        others = jaxmf.Catalog(second, weights[::-1] ** 2)
        options = {"weights": weights, "box_size": BOX, "mu_bins": 6}
        return jnp.stack(
            [pair_counts(first, EDGES, others=x, **options).counts for x in (None, others)]
        )

    assert_derivative(
        count_auto_and_cross, rng.uniform(size=60) * (np.arange(60) > 9), rng, tolerance=1e-7
    )


def test_weight_hessian_is_twice_the_adjacency_matrix(rng):
    positions = rng.uniform(0, 30, (12, 3))

    def compute_total(weights):
        return pair_counts(positions, EDGES, weights=weights, mu_bins=1).counts.sum()

    is_in_range = np.linalg.norm(positions[None] - positions[:, None], axis=2) < EDGES[-1]
    hessian = jax.jit(jax.hessian(compute_total))(np.arange(12.0) % 3)
    np.testing.assert_array_equal(hessian, 2 * (is_in_range - np.eye(12)))


def test_traced_calls_need_no_capacity_and_return_nan_for_invalid_input(rng):
    positions = rng.uniform(0, BOX, (200, 3)).astype(np.float32)
    batch = jaxmf.Catalog.stack(
        [positions, positions[:150], np.where(positions > 59, np.nan, positions), positions]
    )
    boxes = np.stack([BOX, BOX, BOX, BOX / 2])
    measure = jax.jit(
        jax.vmap(lambda c, e, b: pair_counts(c, e, box_size=b, mu_bins=7), (0, None, 0))
    )
    result = measure(batch, EDGES, boxes)
    np.testing.assert_array_equal(
        result.counts[:2], [measure_counts(positions), measure_counts(positions[:150])]
    )
    assert result.norm[1] == 150 * 149
    assert np.isnan(result.counts[2:]).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"edges": [0, 2, 5, 11, 20.1]}, "beyond half the shortest side"),
        ({"edges": [0, 5, 2]}, "strictly increasing"),
        ({"edges": [3]}, "must list the edges"),
        ({"edges": [0, 1e-9, 1, 19.99999, 20]}, "too narrow"),
        ({"positions": np.ones((3, 9))}, "transpose"),
        ({"positions": [[0, 0, 0], [1, np.nan, 1]]}, "position, the first in row 1"),
        ({"weights": [1, np.inf]}, "weight, the first in row 1"),
        ({"weights": [0, 0]}, "is empty"),
        ({"weights": [1e19, 1e19]}, r"weights up to 1e\+19 .* outside the range of float32"),
        ({"weights": [1e-20, 1e-20]}, "outside the range of float32"),
        ({"box": None, "los": "x"}, "los='x' requires a periodic box"),
        ({"los": "w"}, "los must be"),
    ],
)
def test_invalid_input_raises_specific_error(overrides, message):
    with pytest.raises(ValueError, match=message):
        measure_counts(**{"positions": [[0, 0, 0], [1, 1, 1]]} | overrides)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_shell_index_matches_searchsorted_near_edges(rng, dtype):
    with jax.enable_x64(dtype == "float64"):
        find_indices = jax.jit(lambda edges, values: Shells(edges).index(values))
        for edges in (
            np.arange(200),
            np.geomspace(1e-3, 1e3, 200),
            np.sort(rng.uniform(1, 9, 200)),
        ):
            squares = edges.astype(dtype) ** 2
            adjacent_values = [
                np.nextafter(squares[1:], np.array(end, dtype)) for end in (0, np.inf)
            ]
            values = np.concatenate([squares, *adjacent_values, np.array([0, 1e30], dtype)])
            actual = find_indices(edges.astype(dtype), values)
            np.testing.assert_array_equal(actual, np.searchsorted(squares, values, side="right"))
