import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_curves_close, compute_crofton_functionals, make_gaussian_field

from jaxmf import Grid, minkowski_functionals
from jaxmf.statistics.minkowski.bins import BinLookup
from jaxmf.statistics.minkowski.crofton import decode_count_rows

SHAPE, CELL = (24, 20, 16), np.array([1.0, 1.5, 2.5])
GRID = Grid(SHAPE, CELL * SHAPE)
THRESHOLDS = np.linspace(-2.5, 2.5, 11, dtype=np.float32)


@pytest.fixture
def field(rng):
    return make_gaussian_field(rng, SHAPE, 1.2)


@pytest.mark.parametrize(
    ("voxels", "expected"),
    [
        ([np.s_[3, 3, 3]], (1, 2 / 3, 2 / 3, 1)),
        ([np.s_[3, 3, 3], np.s_[4, 4, 4]], (2, 4 / 3, 4 / 3, 1)),
        ([np.s_[0, 0, 0], np.s_[7, 7, 7]], (2, 4 / 3, 4 / 3, 1)),
        ([np.s_[3, 3, :]], (8, 32 / 9, 16 / 9, 0)),
        ([np.s_[3]], (64, 128 / 9, 0, 0)),
        ([np.s_[:]], (512, 0, 0, 0)),
    ],
    ids=["voxel", "corner", "wrapped corner", "rod", "slab", "everything"],
)
def test_voxel_shapes_have_known_functionals(voxels, expected):
    field = np.zeros((8, 8, 8))
    for part in voxels:
        field[part] = 1
    np.testing.assert_allclose(
        512 * minkowski_functionals(field, Grid(8, 8), [0.5])[0], expected, 1e-6
    )


def test_ball_torus_and_shell_match_analytic_values():
    x, y, z = np.ogrid[:48, :48, :48]
    x, y, z = x - 23.6, y - 23.8, z - 23.3
    r = np.sqrt(x**2 + y**2 + z**2)

    def measure(field):
        return 48**3 * minkowski_functionals(field, Grid(48, 48), [0.0])[0]

    ball = (4 / 3 * np.pi * 20**3, 4 * np.pi * 20**2 / 6, 4 * 20 / 3, 1)
    np.testing.assert_allclose(measure(20 - r), ball, rtol=3e-3)
    assert measure(6 - np.hypot(np.hypot(x, y) - 14, z))[3] == 0
    assert measure(4 - abs(r - 14))[3] == pytest.approx(2)


def test_functionals_match_pylians(reference_data):
    data = np.load(reference_data / "reference/minkowski_grid.npz")
    field, thresholds = data["field"], data["thresholds"]
    grid = Grid(field.shape, data["cell_size"] * np.array(field.shape))
    assert_curves_close(minkowski_functionals(field, grid, thresholds), data["periodic"], 5e-7)
    masked_curves = minkowski_functionals(field, grid, thresholds, mask=data["mask"])
    assert_curves_close(masked_curves, data["masked"], 5e-7)
    tied_curves = minkowski_functionals(data["tied_field"], grid, data["tied_thresholds"])
    assert_curves_close(tied_curves, data["tied"], 5e-7)


@pytest.mark.parametrize(
    ("shape", "periodic", "is_masked", "tile_voxels"),
    [
        (SHAPE, True, False, 2**18),
        (SHAPE, True, True, 2**18),
        ((13, 7, 9), True, False, 100),
        ((13, 7, 9), True, True, 1),
        ((13, 7, 9), False, False, 100),
        ((13, 7, 9), False, True, 250),
        ((1, 9, 2), True, False, 2**18),
    ],
)
@pytest.mark.long_running
def test_noise_with_ties_matches_brute_force(
    rng, set_tuning, shape, periodic, is_masked, tile_voxels
):
    set_tuning(tile_voxels=tile_voxels)
    grid = Grid(shape, CELL * shape, periodic=periodic)
    for levels in (1, 2, 1000) * 3:
        field = (np.round(levels * rng.normal(size=shape)) / levels).astype(np.float32)
        mask = rng.random(shape) < 0.9 if is_masked else None
        if is_masked and levels == 2:  # mask entire tiles
            mask[3:11] = False
        # The thresholds are unsorted, contain duplicates, and equal values of the field.
        thresholds = rng.permutation([*rng.choice(field.ravel(), 7), 0, 0, 0, -np.inf, np.inf])
        expected = compute_crofton_functionals(field, CELL, thresholds, mask, periodic)
        actual = minkowski_functionals(field, grid, thresholds, mask=mask)
        np.testing.assert_allclose(actual, expected, atol=2e-7)


def test_histogram_in_sixteen_unequal_chunks_matches_brute_force(rng, set_tuning):
    set_tuning(scatter_count=16)
    field = rng.normal(size=(53, 51, 55)).astype(np.float32)
    actual = minkowski_functionals(field, Grid(field.shape, CELL * field.shape), [-1, 0.5])
    np.testing.assert_allclose(
        actual, compute_crofton_functionals(field, CELL, [-1, 0.5], None, True), atol=2e-7
    )


def test_float64_resolves_differences_below_float32_precision(field, float64):
    nearly_flat = 1 + 1e-10 * field.astype(float)
    thresholds = 1 + 1e-10 * THRESHOLDS.astype(float)
    actual = minkowski_functionals(nearly_flat, GRID, thresholds)
    assert_curves_close(actual, compute_crofton_functionals(nearly_flat, CELL, thresholds), 1e-14)


@pytest.mark.long_running
def test_counts_are_exact_beyond_float32_integer_range():
    field = np.ones((272, 256, 256), np.float32)
    field[5, 5, 5] = 0
    actual = minkowski_functionals(field, Grid(field.shape, field.shape), [0.5])[0]
    np.testing.assert_allclose(actual * field.size, [field.size - 1, 2 / 3, -2 / 3, 1], rtol=1e-6)


def test_result_is_independent_of_histogram_copies(rng, set_tuning):
    set_tuning(histogram_copies=7)
    field = make_gaussian_field(rng, (15, 17, 19), 1)
    actual = minkowski_functionals(field, Grid(field.shape, CELL * field.shape), THRESHOLDS)
    assert_curves_close(actual, compute_crofton_functionals(field, CELL, THRESHOLDS), 1e-6)


def test_every_ownership_code_decodes_to_its_digits():
    digits = np.unravel_index(np.arange(60750), (2, 3, 3, 3, 5, 5, 5, 9), order="F")
    np.testing.assert_array_equal(decode_count_rows(jnp.arange(60750, dtype=jnp.uint16)).T, digits)


@pytest.mark.parametrize("count", [1, 360, 40_000])
def test_bin_lookup_matches_binary_search(rng, count):
    find_indices = jax.jit(lambda edges, values: BinLookup(edges).index(lambda: values))
    for edges in (
        np.linspace(-3, 3, count),
        rng.normal(size=count),
        np.geomspace(1e-20, 1e20, count),
        rng.choice([-3e38, -1, 1, 1 + 1e-7, 3e38], count),
        np.full(count, 0.3),
    ):
        edges = edges.astype(np.float32)
        adjacent_values = [np.nextafter(edges, np.float32(side)) for side in (-np.inf, np.inf)]
        values = np.concatenate([edges, *adjacent_values, rng.normal(size=999).astype(np.float32)])
        expected = np.searchsorted(np.unique(edges), values)
        np.testing.assert_array_equal(find_indices(edges, values), expected)


def test_uniform_and_logarithmic_edges_map_to_separate_cells():
    logarithmic = np.geomspace(1e-3, 1e2, 360)
    for edges in (np.linspace(-4, 4, 360), logarithmic, logarithmic - 1):
        assert jax.jit(BinLookup)(edges).max_edges_per_cell == 1


def test_functionals_are_invariant_to_translation_and_axis_permutation(field):
    expected = minkowski_functionals(field, GRID, THRESHOLDS)
    shifted = np.roll(field, (5, 7, 3), (0, 1, 2))
    np.testing.assert_array_equal(minkowski_functionals(shifted, GRID, THRESHOLDS), expected)
    permuted_grid = Grid(np.roll(SHAPE, 1), np.roll(GRID.box_size, 1))
    assert_curves_close(
        minkowski_functionals(field.transpose(2, 0, 1), permuted_grid, THRESHOLDS), expected, 1e-6
    )


@pytest.mark.parametrize("softness", [0.0, 0.1])
class TestBothEstimators:
    def test_masked_voxels_are_ignored(self, field, softness):
        mask = np.broadcast_to(np.arange(24)[:, None, None] < 12, SHAPE)
        expected = minkowski_functionals(field, GRID, THRESHOLDS, mask=mask, softness=softness)
        for fill_value in (np.nan, np.inf, -np.inf, 1e30):
            filled = np.where(mask, field, np.float32(fill_value))
            actual = minkowski_functionals(filled, GRID, THRESHOLDS, mask=mask, softness=softness)
            assert_curves_close(actual, expected, 1e-6)

    @pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
    def test_non_finite_valid_voxel_is_reported_by_index(self, field, softness, value):
        field[3, 4, 5] = value
        isolated = np.ones(SHAPE, bool)
        isolated[2] = isolated[4] = False
        for mask in (None, isolated):
            with pytest.raises(ValueError, match=r"NaN or infinite, the first at \(3, 4, 5\)"):
                minkowski_functionals(field, GRID, THRESHOLDS, mask=mask, softness=softness)

    def test_invalid_input_returns_nan_under_jit(self, field, softness):
        measure = jax.jit(
            lambda f, t, m: minkowski_functionals(f, GRID, t, mask=m, softness=softness)
        )
        all_valid = np.ones(SHAPE, bool)
        assert np.isfinite(measure(field, THRESHOLDS, all_valid)).all()
        assert np.isnan(measure(field, THRESHOLDS, ~all_valid)).all()
        assert np.isnan(measure(field, np.where(THRESHOLDS, THRESHOLDS, np.nan), all_valid)).all()
        field[0, 0, 0] = np.nan
        assert np.isnan(measure(field, THRESHOLDS, all_valid)).all()

    @pytest.mark.parametrize("tile_voxels", [2**10, 2**14])
    @pytest.mark.long_running
    def test_vmap_matches_loop(self, rng, set_tuning, softness, tile_voxels):
        fields = np.stack([make_gaussian_field(rng, SHAPE) for _ in range(4)])
        thresholds = THRESHOLDS * np.float32([[1], [0.5], [0.9], [1.1]])
        masks = rng.random(fields.shape) < 0.97

        def measure(field, thresholds, mask):
            return minkowski_functionals(field, GRID, thresholds, mask=mask, softness=softness)

        expected_batch = list(map(measure, fields, thresholds, masks))
        set_tuning(tile_voxels=tile_voxels)
        for actual, expected in zip(
            jax.vmap(measure)(fields, thresholds, masks), expected_batch, strict=True
        ):
            assert_curves_close(actual, expected, 2e-6)


def test_box_size_gradient_matches_dimensional_scaling(field):
    def measure(scale):
        return minkowski_functionals(field, Grid(SHAPE, scale * GRID.box_size), THRESHOLDS)

    expected = -np.arange(4)[None] * measure(1.0)
    np.testing.assert_allclose(jax.jacrev(measure)(1.0), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mask": np.zeros(SHAPE, bool)}, "mask is empty"),
        ({"mask": np.full(SHAPE, 0.9)}, "mask must be boolean"),
        ({"mask": np.ones((24, 20), bool)}, r"mask has shape \(24, 20\)"),
        ({"field": np.ones((16, 20, 24))}, r"field has shape \(16, 20, 24\)"),
        ({"field": np.ones(SHAPE, complex)}, "real numbers"),
        ({"thresholds": []}, "list of numbers"),
        ({"thresholds": [0, np.nan]}, "must not be NaN"),
        ({"softness": -0.1}, "softness must be 0 or positive"),
    ],
)
def test_invalid_arguments_raise(field, overrides, message):
    with pytest.raises(ValueError, match=message):
        minkowski_functionals(
            **{"field": field, "grid": GRID, "thresholds": THRESHOLDS} | overrides
        )


def test_tile_split_across_cores_matches_brute_force(rng):
    shape, thresholds = (52, 50, 53), [-1.0, 0.2, 1.5]
    field, grid = make_gaussian_field(rng, shape), Grid(shape, CELL * shape)
    hard, soft = (minkowski_functionals(field, grid, thresholds, softness=s) for s in (0.0, 1.0))
    assert_curves_close(hard, compute_crofton_functionals(field, CELL, thresholds), 1e-6)
    sigmoid = compute_crofton_functionals(
        field, CELL, thresholds, step=lambda excess: 1 / (1 + np.exp(-excess))
    )
    assert_curves_close(soft, sigmoid, 1e-4)
