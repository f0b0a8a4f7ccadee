"""Inputs that change after planning, and the identity of an Abacus snapshot."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA_DIRECTORY

from jaxmf.io.inputs import identify_input
from jaxmf.mocks.halos.cosmologies import get_abacus_parameters
from jaxmf.pipeline import Analysis, FnlAnalysis, TaskError
from jaxmf.pipeline.analysis.schema import SurveySection
from jaxmf.pipeline.analysis.specs import GeometrySpec
from jaxmf.pipeline.engine.store import Store
from jaxmf.survey.measurement import MeasurementModel

CONFIG = {
    "statistics": ["correlation"],
    "cosmology": [{"name": name, "sigma8": 0.6 + 0.1 * n} for n, name in enumerate("atb")],
    "simulations": {"source": "approximate", "box_size": 100}
    | {"cosmologies": ["a", "b"], "test": ["t"]},
    "hods": {"number_density": 1e-4, "count": 20},
    "correlation": {"s_edges": [3, 12], "ells": [0]},
    "covariance": {"data": {"files": "{number}.npy", "count": 8}, "phase_term": False},
    "data": {"files": "data.npy"},
}
ABACUS = CONFIG | {
    "simulations": CONFIG["simulations"] | {"source": "abacus", "path": "{cosmology}/halos/z0.500"}
}
READ_FILES = [
    "{}/halos/z0.500/halo_info/halo_info_000.asdf",
    "{}/halos/z0.500/halo_rv_A/halo_rv_A_000.asdf",
    "cleaning/{}/z0.500/cleaned_halo_info/cleaned_halo_info_000.asdf",
    "cleaning/{}/z0.500/cleaned_rvpid/cleaned_rvpid_000.asdf",
]
UNREAD_FILE = "{}/halos/z0.500/halo_pid_A/halo_pid_A_000.asdf"
# The name that version 0.5.1 gives to the mocks of the cosmology "a".
RELEASED_ENTRY = "correlation/f3ff83b99fd11fe2e3b3058eecdef764"


def write_catalog(name, x):
    """Write galaxies that fill the box. The first is at `x`, which `mock_measure` returns."""
    positions = np.random.default_rng(0).uniform(0, 100, (100, 3))
    positions[0, 0] = x
    np.save(name, positions)


def write_snapshot_file(name, mtime=1000):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("never opened")
    os.utime(name, (mtime, mtime))


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    def mock_measure(self, observations, count):
        return np.array([catalog.positions[0, :1] for (catalog,) in observations])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(MeasurementModel, "measure_batch", mock_measure)
    for x, name in enumerate(["data", *"12345678"]):
        write_catalog(name, x)
        os.utime(f"{name}.npy", (1000, 1000))
    for template in [*READ_FILES, UNREAD_FILE]:
        for name in "atb":
            write_snapshot_file(template.format(name))


def read_measurements(analysis):
    sources = [*analysis._plan.data, *analysis._plan.series["data"]]
    return [analysis._store.read(source.outputs[0])["vectors"].item() for source in sources]


@pytest.mark.parametrize("name", ["data.npy", "3.npy"])
@pytest.mark.parametrize("is_during_read", [False, True])
def test_a_changed_catalog_is_not_stored_under_its_old_identity(name, is_during_read, monkeypatch):
    analysis, read = Analysis(CONFIG, "out"), GeometrySpec.read
    shutil.copy2(name, "original")

    def change_read_and_restore(self, files, *args):
        if files[0].path.name == name:
            write_catalog(name, 50)
        catalogs = read(self, files, *args)
        if files[0].path.name == name:
            os.replace(shutil.copy2("original", "copy"), name)
        return catalogs

    with monkeypatch.context() as patch:
        if is_during_read:
            patch.setattr(GeometrySpec, "read", change_read_and_restore)
        else:
            write_catalog(name, 50)
        with pytest.raises(TaskError, match=f"1 of the tasks.*{name} (has changed|was modified)"):
            analysis.run("measurements")
    shutil.copy2("original", name)
    (analysis := Analysis(CONFIG, "out")).run("measurements")
    assert read_measurements(analysis) == list(range(9))


def test_a_data_file_that_is_rewritten_with_the_same_content_is_accepted():
    analysis = Analysis(CONFIG, "out")
    write_catalog("data", 0)
    analysis.run("measurements")
    assert read_measurements(analysis) == list(range(9))


def test_a_truncated_entry_is_recomputed():
    (analysis := Analysis(CONFIG, "out")).run("measurements")
    os.truncate(analysis._store.path(analysis._plan.data[0].outputs[0]), 1000)
    assert analysis.estimate("measurements").total.tasks == 1
    analysis.run("measurements")
    assert read_measurements(analysis) == list(range(9))


@pytest.mark.parametrize("name", ["poles.txt", "covariance.txt"])
def test_fnl_refuses_a_changed_file(name):
    k = np.linspace(0.025, 0.105, 9)
    np.savetxt("poles.txt", np.column_stack([k, 500 / k, 200 / k]))
    np.savetxt("covariance.txt", 1e6 * np.eye(18))
    sample = {"name": "a", "z": 1.0, "multipoles": "poles.txt", "covariance": "covariance.txt"}
    sample |= {"box_size": 500, "k_range": [0.02, 0.11], "k_bins": 9}
    fit = {"name": "fit", "mode": "b-p", "p": 1.0}
    analysis = FnlAnalysis({"samples": [sample], "fits": [fit]}, "out")
    np.savetxt(name, 1.01 * np.loadtxt(name))
    with pytest.raises(TaskError, match=f"{name} has changed since"):
        analysis.run()
    assert not Path("out/store/chains").exists()

    # With the fit stored, only the report reads the file.
    entry = analysis._plan.fits["fit"].outputs[0]
    shutil.copyfile(DATA_DIRECTORY / "chain_v1.h5", analysis._plan.store.prepare_path(entry))
    with pytest.raises(ValueError, match=f"^[^:]*{name} has changed since"):
        analysis.run()
    assert not Path("out/report.html").exists()


@pytest.mark.parametrize("name", ["hod_1.txt", "hod_2.txt"])
def test_fnl_refuses_a_chain_that_changed_or_gained_a_file(name, rng):
    def write_chain(path):
        np.savetxt(path, rng.normal([1, 5, 12.8, 13.9, 0.3, 1, 1], 0.01, (50, 7)))

    Path("hod.paramnames").write_text("log_m_cut\nlog_m1\nsigma\nalpha\nkappa\n")
    write_chain("hod_1.txt")
    prior = {"name": "own", "chain": "hod", "z": 1.1, "draws": 20, "halos": {}}
    sample = {"name": "a", "preset": "LRG3", "mock": {"f_nl": 0}}
    analysis = FnlAnalysis({"priors": [prior], "samples": [sample]}, "out")
    write_chain(name)
    with pytest.raises(TaskError, match=f"{name} has changed since"):
        analysis.run()


def test_a_changed_mask_is_not_cached_under_its_old_identity():
    def write_mask(cap_height):
        Path("mask.ply").write_text(f"polygon 0 ( 1 caps, 1 weight ):\n0 0 1 {cap_height}\n")

    write_mask(0.5)
    survey = {"z_range": [0.45, 0.55], "caps": [{"mask": "mask.ply"}]}
    files = [[identify_input(Path(), "mask.ply", by_content=True)]]
    spec = GeometrySpec(1e-4, get_abacus_parameters("c000"), 100.0, SurveySection(**survey), files)
    write_mask(0.25)
    with pytest.raises(ValueError, match=r"mask\.ply has changed since"):
        spec.get_volumes()


def test_fnl_keeps_a_released_stores_identity_of_a_snapshot(released_store):
    mock = {"source": "abacus", "path": "a/halos/z0.500", "box_size": 2000}
    analysis = FnlAnalysis({"samples": [{"name": "a", "preset": "LRG3", "mock": mock}]}, "out")
    identity = analysis._plan.samples["a"].simulation.file.identity
    assert identity == ["a/halos/z0.500", [(12, 1000 * 10**9)] * 3]


@pytest.mark.parametrize("template", READ_FILES)
def test_a_changed_snapshot_is_not_read(template):
    (analysis := Analysis(ABACUS, "out")).run("design")
    write_snapshot_file(template.format("a"), 2000)
    with pytest.raises(ValueError, match=f"{template.format('a')} has changed since"):
        analysis.mock("a", 0)


def test_a_slab_that_arrives_after_planning_is_detected():
    (analysis := Analysis(ABACUS, "out")).run("design")
    for template in READ_FILES:
        write_snapshot_file(template.format("a").replace("000", "001"))
    with pytest.raises(ValueError, match=r"halo_info_001\.asdf has changed since"):
        analysis.mock("a", 0)


def get_mock_entry(**options):
    config = ABACUS | {"simulations": ABACUS["simulations"] | options}
    return Analysis(config, "out")._plan.mocks[0].outputs[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [True, True, True, True, False]),
        ({"particles": False}, [True, False, True, False, False]),
        ({"cleaned": False}, [True, True, False, False, False]),
    ],
)
def test_a_snapshots_identity_follows_the_files_that_are_read(options, expected):
    changed = []
    for template in [*READ_FILES, UNREAD_FILE]:
        before = get_mock_entry(**options)
        write_snapshot_file(template.format("a"), 2000)
        changed.append(get_mock_entry(**options) != before)
    assert changed == expected


def test_cleaning_files_are_found_inside_a_simulation_and_missing_ones_are_named():
    Path("a/cleaning").mkdir()
    shutil.move("cleaning/a/z0.500/cleaned_halo_info", "a/cleaning/z0.500")
    with pytest.raises(ValueError, match=r"no file .*a/cleaning/z0\.500/cleaned_rvpid_000\.asdf"):
        get_mock_entry()
    shutil.rmtree("cleaning")
    with pytest.raises(ValueError, match=r"no parent of .*b/halos/z0\.500 has a directory named"):
        get_mock_entry(particles=False)


@pytest.fixture
def released_store():
    shutil.copytree(DATA_DIRECTORY / "store_v1", "out/store")
    os.utime("out/store/format.h5", (3000, 3000))
    return Store(Path("out/store"))


def test_a_released_store_keeps_its_abacus_mocks_until_a_read_file_changes(released_store):
    assert get_mock_entry() == RELEASED_ENTRY
    assert not (released_store.directory / "snapshots").exists()
    Analysis(ABACUS, "out").run("design")
    Path(UNREAD_FILE.format("a")).unlink()
    assert get_mock_entry() == RELEASED_ENTRY
    write_snapshot_file(READ_FILES[2].format("a"), 500)
    assert get_mock_entry() != RELEASED_ENTRY


def test_released_mocks_are_not_reused_after_their_cleaning_files_changed(released_store):
    write_snapshot_file(READ_FILES[2].format("a"), 4000)
    assert get_mock_entry() != RELEASED_ENTRY
