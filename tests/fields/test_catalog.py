"""`Catalog.stack` keeps host arrays on the host, and accelerator arrays on the accelerator."""

import jax
import numpy as np
import pytest

from jaxmf import Catalog, Snapshot
from jaxmf.cosmology import abacus

ROW_COUNTS = (5, 300, 70)


@pytest.fixture(params=["Catalog", "Snapshot"])
def catalogs(request, rng):
    positions = [rng.uniform(0, 100, (count, 3)).astype(np.float32) for count in ROW_COUNTS]
    if request.param == "Catalog":
        return list(map(Catalog, positions))
    return [Snapshot(rows, -rows, box_size=100, cosmology=abacus()) for rows in positions]


def assert_batches_equal(actual, expected, array_type):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert isinstance(leaf, array_type)
        np.testing.assert_allclose(leaf, expected_leaf, rtol=1e-6)


def forbid_jax_arrays(function):
    def check_and_call(values, *arguments, **options):
        assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))
        return function(values, *arguments, **options)

    return check_and_call


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_numpy_catalogs_stack_in_numpy(catalogs, monkeypatch, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    batch = Catalog.stack(catalogs)
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(batch))
    np.testing.assert_array_equal(batch.weights.sum(axis=1), ROW_COUNTS)
    np.testing.assert_array_equal(batch.positions[2, : ROW_COUNTS[2]], catalogs[2].positions)


def test_jax_catalogs_on_a_cpu_stack_in_numpy(catalogs, monkeypatch, compilations):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    actual = Catalog.stack(jax.device_put(catalogs))
    assert not compilations
    assert_batches_equal(actual, Catalog.stack(catalogs), np.ndarray)


@pytest.mark.parametrize("device_indices", [(0, 0, 0), (None, 0, None), (-1, None, 0)])
def test_accelerator_catalogs_stack_without_a_host_copy(catalogs, monkeypatch, device_indices):
    expected = Catalog.stack(catalogs)
    members = [
        catalog if index is None else jax.device_put(catalog, jax.local_devices()[index])
        for catalog, index in zip(catalogs, device_indices, strict=True)
    ]
    with monkeypatch.context() as patch, jax.transfer_guard_device_to_host("disallow"):
        patch.setattr(jax, "default_backend", lambda: "gpu")
        # The transfer guard has no effect on a CPU, so also intercept NumPy's conversions.
        for name in ("asarray", "pad", "stack"):
            patch.setattr(np, name, forbid_jax_arrays(getattr(np, name)))
        actual = Catalog.stack(members)
    assert_batches_equal(actual, expected, jax.Array)
