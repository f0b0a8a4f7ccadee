"""One catalogue and one set of settings give one data vector, for any statistic."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from astropy.table import Table

from jaxmf import FunctionStatistic
from jaxmf.pipeline import Analysis, MeasureSettings, measure_files
from jaxmf.pipeline.engine.store import derive_prng_key
from jaxmf.statistics import PowerOptions
from jaxmf.survey import RectangleMask, Region, Survey, read_sky_catalog

pytestmark = pytest.mark.usefixtures("one_device")
MODULE = """
import numpy as np
from scipy.spatial import KDTree
import jaxmf

def knn(volume, orders=(1,)):
    def measure(catalog):
        positions = catalog.positions
        if volume.box_size is not None:
            np.testing.assert_allclose(catalog.box_size, volume.box_size)
        return KDTree(positions).query(positions, k=np.add(orders, 1))[0].mean(axis=0)

    labels = [f"d{order}" for order in orders]
    return jaxmf.FunctionStatistic(measure, labels, on_host=True, coordinates={"order": orders})
"""
DENSITY = 2.4e-4
CONFIG = {
    "statistics": ["user_statistics:knn", "power", "correlation", "minkowski"],
    "cosmology": [{"name": name, "sigma8": 0.7 + 0.1 * n} for n, name in enumerate("atb")],
    "simulations": {"source": "approximate", "box_size": 240, "cell_size": 15, "z": 0.03}
    | {"log_m_min": 12.2, "cosmologies": ["a", "b"], "test": ["t"]},
    "hods": {"number_density": DENSITY, "count": 22, "test_count": 30}
    | {"ranges": {"log_m_cut": [12.5, 12.9]}},
    "minkowski": {"radius": [12, 16], "thresholds": [-0.2, 0.2]},
    "correlation": {"s_edges": [5, 15, 25]},
    "power": {"k_edges": [0.04, 0.1, 0.16], "ells": [0]},
    "knn": {"orders": [1, 2, 4]},
    "scale_cuts": {"s": [15, 25], "W3": [14, 20], "W2": [0, 14], "order": [2, 4]},
    "covariance": {"data": {"count": 30}, "phase_term": False},
    "emulators": {"width": 8, "depth": 1, "members": 1, "least_steps": 300}
    | {"weight_decays": [0.01]},
    "data": {"files": "box.npy"},
    "validation": {"recovery": 0},
    "fit": {"effective_size": 200},
}
SKY = {"z_range": (0.01, 0.045), "ra_range": (0, 90), "dec_range": (0, 90)}
SURVEY = {"z_range": SKY["z_range"], "margin": 10, "rotations": 2}
SURVEY["caps"] = [{"ra_range": SKY["ra_range"], "dec_range": SKY["dec_range"]}]
SETTINGS = {
    "statistic": ",".join(CONFIG["statistics"]),
    "number_density": DENSITY,
    "options": {name: CONFIG[name] for name in ("minkowski", "correlation", "power", "knn")},
    "scale_cuts": CONFIG["scale_cuts"],
}


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    Path("user_statistics.py").write_text(MODULE)
    np.save("box.npy", rng.uniform(0, 240, (4000, 3)))
    u = rng.random((3, 900))
    columns = [90 * u[0], np.rad2deg(np.arcsin(u[1])), 0.046 * np.cbrt(u[2])]
    Table(columns, names=["ra", "dec", "z"]).write("sky.csv")


def measure_data(analysis):
    """Run only the task of [data], and return its data vector after the scale cuts."""
    plan, store = analysis._plan, analysis._store
    with store.acquire_lock():
        plan.data[0](store)
    vectors = {
        name: store.read(plan.data[0].get_entry(name))["vectors"][0] for name in plan.lengths
    }
    return np.hstack([vector[plan.columns.get(name, ...)] for name, vector in vectors.items()])


@pytest.mark.long_running
def test_a_box_has_one_data_vector_in_both_commands():
    result = measure_files(["box.npy"], MeasureSettings(box_size=240, **SETTINGS))
    np.testing.assert_allclose(result.data_vectors[0], measure_data(Analysis(CONFIG, "out")), 1e-4)
    assert result.labels[:2] == ["W0(R=12, delta=-0.2)", "W0(R=12, delta=0.2)"]
    assert result.labels[-6:] == ["xi0(s=20)", "xi2(s=20)", "P0(k=0.07)", "P0(k=0.13)", "d2", "d4"]
    assert result.functionals.shape == (1, 2, 2, 4)
    assert result.details["power/shot_noise"] == pytest.approx(240**3 / result.galaxies, rel=1e-4)
    assert len(result.plot().axes) == 8 + 2 + 1 + 1
    result.save("result.h5")
    loaded = type(result).load("result.h5")
    assert (loaded.labels, loaded.settings) == (result.labels, result.settings)
    np.testing.assert_array_equal(loaded.details["power/poles"], result.details["power/poles"])
    assert len(loaded.plot().axes) == 12


@pytest.mark.optimized
def test_a_survey_has_one_data_vector_in_both_commands_and_in_python():
    result = measure_files(["sky.csv"], MeasureSettings(**SKY, **SETTINGS))
    analysis = Analysis(CONFIG | {"survey": SURVEY, "data": {"files": "sky.csv"}}, "out")
    np.testing.assert_allclose(result.data_vectors[0], measure_data(analysis), 1e-4)
    survey = Survey(
        Region(SKY["z_range"], RectangleMask(SKY["ra_range"], SKY["dec_range"])),
        CONFIG["minkowski"]["thresholds"],
        number_density=DENSITY,
        radius=[12, 16],
        correlation=CONFIG["correlation"],
        statistics=[
            PowerOptions(**CONFIG["power"]),
            lambda volume: sys.modules["user_statistics"].knn(volume, [1, 2, 4]),
        ],
        scale_cuts=CONFIG["scale_cuts"],
        margin=10,
        rotations=2,
        allow_fewer=True,
    )
    key = derive_prng_key("thinning", [0, 100_000])
    vector = survey.measure(read_sky_catalog("sky.csv"), key)
    np.testing.assert_allclose(result.data_vectors[0], vector, 1e-4)
    assert (survey.labels, survey.lengths) == (result.labels, (12, 2, 2, 2))

    # A training mock, through to the report.
    analysis.run()
    vectors = [analysis.training_set(name)[1][0] for name in analysis._plan.statistics]
    np.testing.assert_allclose(survey(analysis.mock("a", 0)), np.hstack(vectors), 1e-3, 1e-9)
    summary = json.loads(Path("out/summary.json").read_text())
    assert list(summary["fits"]) == ["minkowski", "correlation", "power", "knn", "joint"]
    assert summary["configuration"]["knn"] == {"orders": [1, 2, 4]}
    assert analysis.emulator("knn").residuals.shape == (30, 2)
    assert "<h3>knn</h3>" in Path("out/report.html").read_text()


def list_entries(config=CONFIG, **options):
    sys.modules.pop("user_statistics", None)
    plan = Analysis(config, "out", **options)._plan
    return {name: plan.mocks[0].batches[0].get_entry(name) for name in plan.statistics}


def test_only_the_statistic_that_changes_is_measured_again():
    def list_changed(*args, **options):
        return [n for n, entry in list_entries(*args, **options).items() if entry != entries.get(n)]

    entries = list_entries()
    assert list_changed(CONFIG | {"scale_cuts": {"radius": [0, 14]}}) == []
    assert list_changed(CONFIG | {"knn": {"orders": [1, 3]}}) == ["knn"]
    count = FunctionStatistic(lambda catalog: catalog.weights.sum(), ["count"])
    assert list_changed(statistics={"count": count}) == ["count"]
    Path("user_statistics.py").write_text(MODULE + "\ndef unused(): ...")
    assert list_changed() == []
    Path("user_statistics.py").write_text(MODULE.replace(".mean(axis=0)", ".std(0)"))
    assert list_changed() == ["knn"]


@pytest.mark.long_running
def test_mocks_reach_the_batch_on_the_device(monkeypatch):
    """A copy to the host would turn the positions into NumPy arrays."""
    types = []

    def record_types(function, observations, statistics, count):
        types.extend(isinstance(catalog.positions, jax.Array) for (catalog,) in observations)
        return np.zeros((len(types), 4))

    monkeypatch.setattr("jaxmf.survey.measurement.measure_observations", record_types)
    config = {key: value for key, value in CONFIG.items() if key not in ("knn", "scale_cuts")}
    analysis = Analysis(config | {"statistics": ["correlation"]}, "out")
    analysis.run("design")
    analysis._plan.mocks[0](analysis._store)
    assert types == [True] * 22


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"statistics": ["powr"], "knn": None}, "no statistic 'powr'; did you mean power"),
        ({"statistics": ["missing:knn"]}, "cannot import missing:knn"),
        ({"statistics": ["user_statistics:np"], "knn": None}, "pass a statistic, or a function"),
        ({"statistics": ["os:getcwd", "numpy:power"], "knn": None}, "that no other one has"),
        ({"knn": {"order": 1}}, "knn: cannot call it .* 'order'"),
        ({"power": {"k_edge": [0, 1]}}, "power: there is no key 'k_edge'; did you mean k_edges"),
        ({"power": {"k_edges": [0.001, 0.01]}}, "power, for .* no mode"),
        ({"minkowski": {"radius": [12, 12]}}, "minkowski: the radii must differ"),
        ({"minkowski": {"unit": "Volume"}}, "minkowski: unit = 'volume' needs thresholds"),
        ({"minkowsky": {}}, "did you mean minkowski"),
        ({"scale_cuts": {"s": [100, 200]}}, "scale_cuts: they leave no entry of correlation"),
    ],
)
def test_invalid_statistics_are_named_before_any_work(changes, message):
    config = {key: value for key, value in (CONFIG | changes).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        Analysis(config, "out")
