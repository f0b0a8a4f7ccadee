"""Stores that version 0.5.1 wrote, through the stage "emulators", from the files beside them."""

import shutil

import numpy as np
import pytest
from helpers import DATA_DIRECTORY

from jaxmf.pipeline import Analysis

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(autouse=True)
def _unpack_stores(tmp_path, monkeypatch):
    shutil.unpack_archive(DATA_DIRECTORY / "stores_0.5.1.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["box", "survey"])
@pytest.mark.long_running
def test_a_released_store_resumes_without_redoing_a_mock(name):
    analysis = Analysis(f"{name}.toml", name)
    assert analysis.estimate("emulators").total.tasks == 0
    parameters, vectors, _ = analysis.training_set("minkowski")
    residuals = analysis.emulator("minkowski")(parameters) - vectors
    assert np.all(residuals.std(axis=0) < 2 * vectors.std(axis=0))


@pytest.mark.optimized
def test_mocks_that_are_made_again_equal_the_released_ones():
    """Only in a box: a survey's downsampling hashes positions, so it follows their rounding."""
    analysis = Analysis("box.toml", "box")
    store, entries = analysis._store, analysis._plan.mocks[0].outputs
    expected = [store.read(entry) for entry in entries]
    for entry in entries:
        store.path(entry).unlink()
    analysis.run("mocks")
    for entry, released in zip(entries, expected, strict=True):
        # Rounding may move a galaxy or a voxel across a threshold.
        errors = (store.read(entry)["vectors"] - released["vectors"]) / released["vectors"].std(0)
        assert np.abs(errors).mean() < 0.02
        np.testing.assert_allclose(store.read(entry)["densities"], released["densities"], rtol=1e-4)
