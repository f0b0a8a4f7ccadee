import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_derivative

import jaxmf
from jaxmf import Box, Catalog, Grid, MinkowskiStatistic, measure_batch
from jaxmf.statistics import CatalogError

GRID = Grid(32, 64)
BOX = Box(GRID, 4.5)
THRESHOLDS = [np.linspace(-0.3 - k / 20, 0.3 + k / 20, 3 + k) for k in range(4)]
STATISTIC = MinkowskiStatistic(BOX, THRESHOLDS, softness=0.02)


@pytest.fixture
def mocks(rng):
    return [rng.uniform(0, 64, (n, 3)) for n in rng.integers(1200, 1900, 7)]


def assert_vectors(actual, expected):
    for part, expected_part in zip(
        STATISTIC.split(actual), STATISTIC.split(np.array(expected)), strict=True
    ):
        np.testing.assert_allclose(part, expected_part, atol=2e-3 * np.abs(expected_part).max())


@pytest.mark.parametrize("unit", ["delta", "sigma", "volume"])
@pytest.mark.long_running
def test_each_functional_is_measured_at_its_own_thresholds(mocks, unit):
    grids = [grid + 0.5 for grid in THRESHOLDS]
    statistic, field = MinkowskiStatistic(BOX, grids, unit=unit), np.asarray(BOX(mocks[0]))
    convert = {
        "delta": lambda t: t,
        "sigma": lambda t: t * field.std(),
        "volume": lambda t: np.quantile(field, 1 - t, method="inverted_cdf"),
    }[unit]
    curves = jaxmf.minkowski_functionals(field, GRID, convert(np.concatenate(grids)))
    expected = [STATISTIC.split(curves[:, k])[k] for k in range(4)]
    assert_vectors(statistic.of_field(field), np.concatenate(expected))
    assert statistic.labels[3] == f"W1({unit}=0.15)"


@pytest.mark.long_running
def test_thresholds_from_mocks(mocks):
    statistic = MinkowskiStatistic.from_mocks(BOX, iter(mocks))
    mean = statistic.split(measure_batch(statistic, mocks).mean(axis=0))
    assert [len(curve) for curve in mean] == [60, 80, 100, 120]
    np.testing.assert_allclose(mean[0][[0, -1]], [0.99, 0.01], atol=2e-4)
    np.testing.assert_allclose(mean[1][[0, -1]] / mean[1].max(), 0.01, atol=1e-3)


@pytest.mark.long_running
def test_several_radii_equal_separate_statistics_from_one_painting(mocks):
    thresholds = {4.5: THRESHOLDS, 7.0: [-0.1, 0.1]}
    statistic = MinkowskiStatistic(BOX, thresholds, radii=list(thresholds), softness=0.02)
    wide = MinkowskiStatistic(BOX.at_radius(7.0), thresholds[7.0], softness=0.02)
    vector = statistic(mocks[0])
    np.testing.assert_allclose(vector, np.hstack([STATISTIC(mocks[0]), wide(mocks[0])]), 1e-4, 1e-9)
    assert statistic.labels[-1] == "W3(R=7, delta=0.1)"
    assert jaxmf.CutStatistic(statistic, radius=(5, None)).lengths == (0,) * 4 + (2,) * 4
    paintings = [
        len(re.findall(r"\bname=_paint\b", str(jax.make_jaxpr(each)(mocks[0]))))
        for each in (statistic, wide)
    ]
    assert paintings[0] == paintings[1] > 0
    with pytest.raises(ValueError, match=r"thresholds are for the radii \[4.5, 7.0\]"):
        MinkowskiStatistic(BOX, thresholds, radii=[4.5, 8])


@pytest.mark.long_running
def test_gradients_in_all_inputs_match_finite_differences(rng, mocks, float64):
    positions, weights = mocks[0], rng.uniform(0.5, 2, len(mocks[0]))

    @jax.jit
    def measure(flat):
        x, w, radius, size, shift = jnp.split(flat, np.cumsum([positions.size, len(weights), 3, 3]))
        box = Box(Grid(32, size), radius, scheme="tsc")
        statistic = MinkowskiStatistic(box, [t + shift for t in THRESHOLDS], softness=0.03)
        return statistic(Catalog(x.reshape(-1, 3), w))

    parts = [positions.ravel(), weights, np.full(3, 4.5), np.full(3, 64.0), np.zeros(1)]
    flat, start = np.concatenate(parts), 0
    for part in parts:
        indices = np.arange(start, start := start + len(part))
        assert_derivative(
            lambda x, indices=indices: measure(jnp.asarray(flat).at[indices].set(x)),
            part,
            rng,
            1e-7,
            1e-3,
        )


@pytest.mark.long_running
def test_vmap_of_grad_equals_a_loop(mocks):
    gradient = jax.jit(jax.grad(lambda catalog: STATISTIC(catalog).sum()))
    batch = Catalog.stack(mocks[:2])
    actual = jax.vmap(gradient)(batch).positions[1]
    expected = gradient(Catalog(mocks[1]).padded()).positions
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(("devices", "chunk_size"), [(1, 1), (3, 2), (2, None)])
@pytest.mark.long_running
def test_batches_equal_single_calls(mocks, devices, chunk_size):
    steps = []
    options = {"devices": jax.devices("cpu")[:devices], "chunk_size": chunk_size}
    actual = measure_batch(STATISTIC, iter(mocks), progress=steps.append, **options)
    assert_vectors(actual, [STATISTIC(mock) for mock in mocks])
    assert sum(steps) == 7
    assert chunk_size is None or steps[0] == devices * chunk_size


def test_a_stacked_catalog_is_accepted_as_a_batch(mocks):
    actual = measure_batch(lambda catalog: catalog.weights.sum(), Catalog.stack(mocks))
    assert actual.tolist() == [len(mock) for mock in mocks]
    assert jax.jit(Catalog.stack)(mocks).weights.sum(axis=1).tolist() == actual.tolist()


def test_thresholds_in_any_container():
    def get_shape(thresholds):
        return np.shape(MinkowskiStatistic(BOX, thresholds).thresholds[3])

    assert get_shape([0, 1, 2, 3]) == get_shape(np.ones((4, 4))) == get_shape(jnp.ones(4)) == (4,)
    assert jax.jit(lambda t: get_shape([[t, 2 * t]] * 4))(0.1) == (2,)


def test_each_device_measures_one_shard(mocks):
    def get_device_index(catalog):
        return {"device": jax.lax.axis_index("catalogs"), "galaxies": catalog.weights.sum()}

    actual = measure_batch(get_device_index, mocks, devices=jax.devices("cpu"), chunk_size=2)
    assert actual["device"].tolist() == [0, 0, 1, 1, 2, 2, 0]
    assert actual["galaxies"].tolist() == [len(mock) for mock in mocks]


@pytest.mark.long_running
def test_twenty_lengths_need_at_most_four_compilations(rng, compilations):
    statistic = MinkowskiStatistic(Box(Grid(10, 64), 13), [0.0, 0.1])
    catalogs = [rng.uniform(0, 64, (n, 3)) for n in rng.integers(1000, 8000, 20)]
    statistic(catalogs[0])
    del compilations[:]
    for catalog in catalogs:
        statistic(catalog)
    assert len(compilations) <= 4
    del compilations[:]
    measure_batch(statistic, catalogs, chunk_size=1)
    assert 1 <= len(compilations) <= 4


def test_an_invalid_catalogue_is_reported_with_its_index(mocks):
    mocks[4][9, 1] = np.nan
    with pytest.raises(
        CatalogError, match=r"catalogue 4: .* position, the first in row 9"
    ) as caught:
        measure_batch(STATISTIC, mocks, chunk_size=2, devices=jax.devices("cpu"))
    assert pickle.loads(pickle.dumps(caught.value)).index == 4
    with pytest.raises(CatalogError, match="catalogue 0: the catalogue is empty"):
        measure_batch(STATISTIC, [np.ones((0, 3))])
    with pytest.raises(ValueError, match="no catalogues"):
        measure_batch(STATISTIC, [])


def test_a_chunk_too_large_for_memory_is_an_error(mocks, monkeypatch):
    monkeypatch.setattr("jaxmf._backend.memory.get_free_bytes", lambda: 10**8)
    with pytest.raises(MemoryError, match="lower chunk_size"):
        measure_batch(STATISTIC, iter(mocks), chunk_size=10_000)
