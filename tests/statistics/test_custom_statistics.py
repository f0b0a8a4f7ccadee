import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import KDTree

from jaxmf import (
    AbstractStatistic,
    Catalog,
    CorrelationStatistic,
    CutStatistic,
    FunctionStatistic,
    JointStatistic,
    measure_batch,
)
from jaxmf.statistics import CatalogError

SIDE = 100.0


def compute_centroid(catalog):
    weights = catalog.weights[:, None]
    return jnp.sum(weights * jnp.where(weights != 0, catalog.positions, 0), axis=0) / weights.sum()


def compute_neighbour_distances(catalog):
    assert isinstance(catalog.positions, np.ndarray)
    return KDTree(catalog.positions).query(catalog.positions, k=[2, 3])[0].mean(axis=0)


CENTROID = FunctionStatistic(compute_centroid, list("xyz"), coordinates={"axis": [0, 1, 2]})
NEIGHBOURS = FunctionStatistic(compute_neighbour_distances, ["first", "second"], on_host=True)


@pytest.fixture
def catalogs(rng):
    return [rng.uniform(0, SIDE, (count, 3)) for count in (300, 500, 400)]


def compute_expected(positions):
    distances = np.sort(np.linalg.norm(positions[:, None] - positions, axis=2), axis=1)
    return [*positions.mean(axis=0), *distances[:, 1:3].mean(axis=0)]


def test_jax_and_host_functions_join_and_batch_without_their_padding(catalogs):
    joint, expected = JointStatistic(CENTROID, NEIGHBOURS), list(map(compute_expected, catalogs))
    assert (joint.labels, joint.lengths) == (["x", "y", "z", "first", "second"], (3, 2))
    stack = Catalog.stack(catalogs)
    for vectors in (
        list(map(joint, catalogs)),
        measure_batch(joint, catalogs),
        measure_batch(joint, stack),
        jax.jit(jax.vmap(joint))(stack),
        jax.jit(lambda statistic: jax.vmap(statistic)(stack))(joint),
    ):
        np.testing.assert_allclose(vectors, expected, rtol=1e-4)
    centroids = measure_batch(CENTROID, catalogs, chunk_size=2)
    np.testing.assert_allclose(centroids, np.array(expected)[:, :3], rtol=1e-4)


def test_only_a_jax_function_has_a_gradient(catalogs):
    gradient = jax.grad(lambda x: CENTROID(x)[0])(jnp.asarray(catalogs[0]))
    np.testing.assert_allclose(gradient, np.tile([1 / 300, 0, 0], (300, 1)), rtol=1e-5)
    with pytest.raises(ValueError, match="on_host=True, so it has no gradient"):
        jax.grad(lambda x: NEIGHBOURS(x)[0])(jnp.asarray(catalogs[0]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda c: c.positions.mean(axis=0), "NaN or infinity for x; rows of weight 0 are padding"),
        (lambda c: jnp.full(3, c.weights.mean()), "depends on the number of rows"),
        (lambda c: c.weights[:2], r"the shape \(2,\), but there are 3 labels"),
    ],
)
def test_a_function_that_padding_would_corrupt_is_an_error(catalogs, function, message):
    with pytest.raises(CatalogError, match=message):
        measure_batch(FunctionStatistic(function, list("xyz")), catalogs)


def test_a_subclass_needs_only_a_call_and_labels(catalogs):
    class Count(AbstractStatistic):
        labels: list[str]
        factor: float = eqx.field(default=2.0)

        def __call__(self, catalog):
            return self.factor * catalog.weights.sum(keepdims=True)

    joint = JointStatistic(Count(["count"]), CENTROID)
    assert measure_batch(joint, catalogs)[:, 0].tolist() == [600, 1000, 800]
    assert (joint.method, len(joint.curves)) == ("Count; compute_centroid", 2)


def test_scale_cuts_select_by_scale_and_by_curve(catalogs):
    joint = JointStatistic(CorrelationStatistic([2, 6, 10, 20, 30], box_size=SIDE), CENTROID)
    cut = CutStatistic(joint, s=(8, None), XI2=(None, 20), axis=(1, 1))
    assert cut.labels == ["xi0(s=8)", "xi0(s=15)", "xi0(s=25)", "xi2(s=8)", "xi2(s=15)", "y"]
    assert (cut.lengths, [curve.x.tolist() for curve in cut.curves[1:]]) == ((5, 1), [[8, 15], [1]])
    np.testing.assert_array_equal(
        cut(catalogs[0]), joint(catalogs[0])[np.array([1, 2, 3, 5, 6, 9])]
    )
    for cuts, message in (
        ({"k": (0, 1)}, "there is no scale or curve 'k'"),
        ({"s": (20, 10)}, "low <= high"),
        ({"s": (40, 50), "axis": (5, 6)}, "leave no entry"),
    ):
        with pytest.raises(ValueError, match=message):
            CutStatistic(joint, **cuts)
