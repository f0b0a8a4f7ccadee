import jax
import jax.numpy as jnp
import numpy as np
import pytest
from astropy.table import Column, MaskedColumn
from helpers import assert_derivative
from scipy.interpolate import BSpline

from jaxmf import Catalog, Grid, paint

SCHEMES = {"ngp": 1, "cic": 2, "tsc": 3, "pcs": 4}
GRID = Grid((12, 9, 5), (120, 45, 100), origin=(-60, 3, 0))
NON_PERIODIC_GRID = Grid(10, 100, periodic=False)


@pytest.fixture
def catalog(rng):
    return Catalog(rng.uniform(-150, 150, (200, 3)), rng.uniform(0.5, 2, 200))


@pytest.mark.parametrize(("scheme", "order"), SCHEMES.items())
def test_painting_matches_scipy_b_splines(catalog, scheme, order):
    spline = BSpline.basis_element(np.arange(order + 1) - order / 2, extrapolate=False)
    cell_coordinates = (catalog.positions - GRID.origin) / GRID.cell_size
    node_weights = [
        np.nan_to_num(spline((u[:, None] - np.arange(n) + n / 2) % n - n / 2))
        for u, n in zip(cell_coordinates.T, GRID.shape, strict=True)
    ]
    expected = np.einsum("g,gi,gj,gk->ijk", catalog.weights, *node_weights)
    np.testing.assert_allclose(paint(catalog, GRID, scheme=scheme), expected, atol=2e-5)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_points_at_the_edges_wrap_and_conserve_weight(scheme):
    def paint_point(x):
        return paint(np.full((1, 3), x, np.float32), Grid(8, 1000), scheme=scheme)

    for x in (1000, np.nextafter(np.float32(1000), np.float32(0)), -1e-7):
        np.testing.assert_allclose(paint_point(x), paint_point(0), atol=1e-5)
        assert paint_point(x).sum() == pytest.approx(1)
    np.testing.assert_allclose(paint_point(2500), paint_point(500), atol=1e-6)


@pytest.mark.parametrize(
    ("scheme", "first", "last"),
    [("ngp", -5, 94.9), ("cic", 0, 90), ("tsc", 5, 85), ("pcs", 10, 80)],
)
def test_non_periodic_grid_rejects_points_beyond_its_edges(scheme, first, last):
    assert paint(
        [[first] * 3, [last] * 3], NON_PERIODIC_GRID, scheme=scheme
    ).sum() == pytest.approx(2)
    for x in (first - 0.2, last + 0.2, 1e30):
        with pytest.raises(ValueError, match=r"outside the grid.* row 1"):
            paint([[50, 50, 50], [50, x, 50]], NON_PERIODIC_GRID, scheme=scheme)


def test_invalid_rows_raise_eagerly_and_give_nan_under_jit(catalog):
    paint_under_jit = jax.jit(paint)
    assert np.isnan(paint_under_jit(np.array([[50.0, 50, 101]]), NON_PERIODIC_GRID)).all()
    for array, name in ((catalog.positions, "position"), (catalog.weights, "weight")):
        array[7] = np.nan
        with pytest.raises(ValueError, match=f"NaN or infinite {name}, the first in row 7"):
            paint(catalog, GRID)
        assert np.isnan(paint_under_jit(catalog, GRID)).all()


@pytest.mark.parametrize("fill_value", [0.0, np.nan])
@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.long_running
def test_padding_changes_no_value_or_gradient(rng, fill_value, periodic):
    grid = Grid(8, 80, origin=5, periodic=periodic)
    positions, weights = rng.uniform(10, 70, (30, 3)), rng.uniform(0.5, 2, 30)
    target = rng.normal(size=grid.shape)

    @jax.jit
    @jax.value_and_grad
    def compute_loss(inputs):
        return jnp.sum(target * paint(inputs[0], inputs[2], weights=inputs[1]))

    value, gradients = compute_loss((positions, weights, grid))
    padded = (np.vstack([positions, np.full((9, 3), fill_value)]), np.append(weights, np.zeros(9)))
    padded_value, padded_gradients = compute_loss((*padded, grid))
    assert padded_value == pytest.approx(float(value), rel=1e-5)
    for actual, expected in zip(*map(jax.tree.leaves, (padded_gradients, gradients)), strict=True):
        assert np.isfinite(actual).all()
        np.testing.assert_allclose(actual[: len(expected)], expected, atol=1e-5)

    weights[3] = 0
    assert compute_loss((positions, weights, grid))[1][1][3] == pytest.approx(
        float(gradients[1][3]), rel=1e-5
    )


@pytest.mark.long_running
def test_gradients_match_finite_differences(rng, catalog, float64):
    assert_derivative(lambda x: paint(x, GRID, scheme="tsc"), catalog.positions, rng)
    assert_derivative(lambda w: paint(catalog.positions, GRID, weights=w), catalog.weights, rng)
    assert_derivative(lambda size: paint(catalog, Grid(GRID.shape, size)), GRID.box_size, rng)


def test_result_is_independent_of_chunk_size(catalog, set_tuning):
    expected = paint(catalog, GRID)
    set_tuning(paint_updates_per_step=700)
    np.testing.assert_allclose(paint(catalog, GRID), expected, atol=1e-6)


def test_big_endian_arrays_columns_and_lists_are_accepted(catalog):
    positions, weights = catalog.positions.astype("f4"), catalog.weights.astype("f4")
    expected = paint(positions, GRID, weights=weights)
    rows = np.zeros(200, [("position", ">f4", 3), ("flag", "u1"), ("weight", ">f8")])
    rows["position"], rows["weight"] = positions, weights
    for convert in (np.asarray, Column, MaskedColumn, np.ndarray.tolist):
        actual = paint(convert(rows["position"]), GRID, weights=convert(rows["weight"]))
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    with pytest.raises(ValueError, match="NaN or infinite weight"):
        paint(positions, GRID, weights=MaskedColumn(weights, mask=weights > 1))


def test_catalog_weights_multiply_the_weights_argument(catalog):
    actual = paint(catalog.padded(256), GRID, weights=np.full(256, 2))
    assert actual.sum() == pytest.approx(2 * catalog.weights.sum())


def test_stacked_catalogs_of_unequal_length_paint_under_vmap(rng):
    catalogs = [rng.uniform(0, 100, (n, 3)) for n in (5, 300, 70)]
    actual = jax.vmap(paint, (0, None))(Catalog.stack(catalogs), GRID)
    np.testing.assert_allclose(actual, [paint(c, GRID) for c in catalogs], atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: paint(np.ones((3, 50)), GRID), r"not \(3, 50\); transpose"),
        (lambda: paint(np.ones((2, 50, 3)), GRID), "use jax.vmap"),
        (lambda: paint(np.ones((0, 3)), GRID), "catalogue is empty"),
        (lambda: paint(np.ones((5, 3)), GRID, weights=np.ones(4)), r"shape \(5,\)"),
        (lambda: paint(np.ones((5, 3)), GRID, scheme="sph"), "ngp, cic, tsc, pcs"),
        (lambda: Catalog(np.ones((5, 3))).padded(4), "cannot hold"),
        (lambda: Grid(10.5, 1), "whole numbers"),
        (lambda: Grid((4, 4), 1), "scalar or a triple"),
        (lambda: Grid(4, -1), "must be positive"),
        (lambda: Grid(4, np.nan), "must be finite"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_oversized_grid_raises_memory_error_before_allocation(monkeypatch):
    with pytest.raises(MemoryError, match="past the limit"):
        Grid(5000, 1)
    monkeypatch.setattr("jaxmf._backend.memory.get_free_bytes", lambda: 10**9)
    with pytest.raises(MemoryError, match=r"needs about 4.0 GB of memory, but 1.0 GB is free"):
        paint(np.ones((5, 3)), Grid(1000, 1))
