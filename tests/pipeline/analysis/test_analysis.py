import copy
import json
import os
import shutil
import signal
import threading
import time
import tomllib
from html.parser import HTMLParser
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
from astropy.table import Table
from helpers import REPOSITORY_ROOT

import jaxmf
from jaxmf.cli import main
from jaxmf.inference import Chain, ConvergenceError
from jaxmf.pipeline import Analysis, TaskError
from jaxmf.pipeline.engine.executors import (
    Cluster,
    assign_gpus,
    build_slurm_cluster,
    connect_client,
)
from jaxmf.pipeline.engine.store import Store
from jaxmf.pipeline.simulations import Simulation

pytestmark = pytest.mark.usefixtures("one_device")
EXAMPLES = REPOSITORY_ROOT / "examples"
MARKUP = "<script>$\\x</script> & {{ 1 }}"
RECIPE = {"width": 16, "depth": 2, "members": 1, "least_steps": 1500, "weight_decays": [0.01]}
SIGMA8S = {"a": 0.6, "b": 0.7, "c": 0.9, "d": 1.0, MARKUP: 0.8, "new": 0.75}
BOX = {
    "title": MARKUP,
    "cosmology": [{"name": name, "sigma8": sigma8} for name, sigma8 in SIGMA8S.items()],
    "simulations": {
        "source": "approximate",
        "box_size": 160,
        "cell_size": 10,
        "log_m_min": 12.2,
        "cosmologies": list("abcd"),
        "test": [MARKUP],
    },
    "hods": {
        "number_density": 2.4e-4,
        "count": 15,
        "test_count": 50,
        "ranges": {"log_m_cut": [12.4, 13.3], "alpha_c": [0, 3]},
    },
    "minkowski": {"radius": 11, "cell_size": 5, "counts": [2, 2, 2, 2], "threshold_mocks": 2},
    "correlation": {"s_edges": [3, 12, 25]},
    "covariance": {"data": {"count": 40}, "small_boxes": {"count": 40}, "phases": {"count": 5}},
    "emulators": RECIPE,
    "data": {"cosmology": "new", "name": MARKUP},
    "validation": {"recovery": 1},
    "fit": {"effective_size": 200},
}


def update_config(config, **changes):
    """Return a copy with each ``section__key=value``. None removes the key."""
    config = copy.deepcopy(config)
    for path, value in changes.items():
        *tables, key = path.split("__")
        table = config
        for name in tables:
            table = table.setdefault(name, {})
        table.pop(key) if value is None else table.update({key: value})
    return config


def count_remaining_tasks(config, out):
    return {name: c.tasks for name, c in Analysis(config, out).estimate().stages.items() if c.tasks}


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


@pytest.mark.optimized
def test_a_box_analysis_writes_its_report_and_reruns_only_what_changed(tmp_path):
    matched = {"name": "matched", "cosmology": "new", "galaxies": "abundance"}
    config = update_config(BOX, validation__mocks=[matched], fit__variations=True)
    (analysis := Analysis(config, tmp_path)).run()
    summary, page = (
        json.loads((tmp_path / "summary.json").read_text()),
        ReportParser(tmp_path / "report.html"),
    )
    truths = {name: row["truth"] for name, row in summary["parameters"].items()}
    assert truths == pytest.approx({"sigma8": 0.75, "log_m_cut": 12.77, "alpha_c": 0.21})
    assert summary["parameters"]["sigma8"]["prior_std"] == pytest.approx(0.4 / 12**0.5, rel=1e-3)
    for row in summary["parameters"].values():
        assert abs(row["mean"] - row["truth"]) < 3.5 * row["std"]
    chain = Chain.load(tmp_path / "chains/joint.h5")
    assert chain.samples["sigma8"].mean() == summary["parameters"]["sigma8"]["mean"]
    assert list(summary["variations"]) == ["no emulator error", "no phase term", "no density prior"]
    assert list(analysis.posterior("no phase term").comparison.terms) == ["data", "emulator"]
    assert "truth" not in summary["validation_mocks"][0]["fits"]["joint"]["parameters"]["alpha_c"]
    assert "script" not in page.tags
    assert page.text.count(MARKUP) >= 4
    assert len(page.sources) == 9
    assert all(source.startswith("data:image/png") for source in page.sources)

    # The HODs that are too sparse train only the density.
    hods, densities, groups = analysis.training_set("density")
    assert len(analysis.training_set("minkowski")[1]) == np.sum(densities >= 2.4e-4) < 110
    mock = analysis.mock("b", 3)
    assert mock.available_density == densities[groups == "b"][3]
    assert np.ptp(np.floor(np.sort(hods["alpha_c"][groups == "b"]) * 5) - np.arange(15)) == 0

    assert count_remaining_tasks(config | {"title": "Other"}, tmp_path) == {}
    assert count_remaining_tasks(update_config(config, fit__fixed={"alpha_c": 1}), tmp_path) == {
        "validation": 4,
        "fit": 6,
    }
    assert count_remaining_tasks(update_config(config, data__phase=7), tmp_path) == {
        "measurements": 1,
        "fit": 6,
    }
    longer = count_remaining_tasks(update_config(config, covariance__data={"count": 43}), tmp_path)
    assert (longer["measurements"], longer["emulators"], "mocks" in longer) == (3, 2, False)
    smoother = count_remaining_tasks(update_config(config, minkowski__radius=12), tmp_path)
    assert [smoother[stage] for stage in ("covariance", "emulators", "fit")] == [3, 1, 5]

    # A corrupted mock, emulator and chain are computed again, with the same results.
    plan, store = analysis._plan, analysis._store
    for task in (plan.mocks[0], plan.trainings["density"], plan.fits["joint"]):
        content = bytearray(store.path(task.outputs[0]).read_bytes())
        content[len(content) // 2] ^= 1
        store.path(task.outputs[0]).write_bytes(content)
    assert count_remaining_tasks(config, tmp_path) == {"mocks": 1, "emulators": 1, "fit": 1}
    analysis.run("fit")
    assert count_remaining_tasks(config, tmp_path) == {}
    np.testing.assert_allclose(analysis.chain().draws, chain.draws)

    with pytest.raises(ConvergenceError):
        Analysis(update_config(BOX, fit__max_draws=8, validation__recovery=0), tmp_path).run()
    assert json.loads((tmp_path / "summary.json").read_text())["parameters"] == {}
    assert "NOT CONVERGED" in ReportParser(tmp_path / "report.html").text
    assert not (tmp_path / "chains/no_phase_term.h5").exists()


@pytest.fixture
def table_config(tmp_path, monkeypatch, rng):
    """Return a configuration of the functionals alone, with halos and mocks in files."""
    monkeypatch.chdir(tmp_path)
    for name in [*"abcd", "t", *range(1, 21)]:
        x, y, z = rng.uniform(0, 160, (3, 3000))
        halos = {"mass": 10 ** rng.uniform(12.5, 14, 3000), "vx": x, "vy": y, "vz": z}
        np.savez(f"{name}.npz", x=x, y=y, z=z, **halos)
    return update_config(
        BOX,
        statistics=["minkowski"],
        cosmology=[*BOX["cosmology"][:4], {"name": "t"}],
        simulations={"source": "table", "path": "{cosmology}.npz", "box_size": 160}
        | {"allow_truncation": True}
        | {"cosmologies": list("abcd"), "test": ["t"]},
        covariance={"data": {"files": "{number}.npz", "count": 20}, "phase_term": False},
        data={"files": "a.npz"},
    )


def read_stored_vectors(directory):
    entries = {}
    for path in Path(directory).glob("store/minkowski/*.h5"):
        with h5py.File(path) as file:
            entries[path.name] = file["vectors"][()].tolist()
    return entries


@pytest.mark.optimized
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="two local workers need two GPUs")
def test_failures_interrupts_and_a_killed_worker_lose_nothing(table_config, monkeypatch):
    pytest.importorskip("distributed")
    loads, load, write = [], Simulation.load, Store.write
    monkeypatch.setattr(Simulation, "load", lambda self: loads.append(self.name) or load(self))
    content = Path("b.npz").read_bytes()
    Path("b.npz").write_bytes(content[:1000])
    with pytest.raises(
        TaskError, match=r"1 of the tasks in mocks failed\. b, phase 0: cannot read"
    ):
        Analysis(table_config, "one").run()
    assert "Traceback" in Path("one/failures.log").read_text()
    assert count_remaining_tasks(table_config, "one")["mocks"] == 1
    with pytest.raises(ValueError, match="emulators has not finished"):
        Analysis(table_config, "one").emulator("minkowski")
    Path("b.npz").write_bytes(content)
    Analysis(table_config, "one").run("mocks")
    assert [name[0] for name in loads] == list("abcdtb")
    assert not Path("one/failures.log").exists()

    def write_and_interrupt(self, entry, **arrays):
        write(self, entry, **arrays)
        if len(arrays.get("densities", ())) == 25:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Store, "write", write_and_interrupt)
        Analysis(table_config, "two").run("mocks")
    mtimes = {path: path.stat().st_mtime_ns for path in Path("two").glob("store/minkowski/*")}
    Analysis(table_config, "two").run("mocks")
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in mtimes.items())
    assert len(mtimes) == len(read_stored_vectors("two")) - 1

    with connect_client(Cluster(workers=2)) as client:
        process_ids, killed = client.run(os.getpid), []

        def kill_a_busy_worker():
            while not killed:
                busy = [w for w, keys in client.processing().items() if keys]
                if busy and Path("three/store/thresholds").exists():
                    os.kill(killed.append(busy[0]) or process_ids[busy[0]], signal.SIGKILL)
                time.sleep(0.02)

        threading.Thread(target=kill_a_busy_worker, daemon=True).start()
        Analysis(table_config, "three").run("mocks", scheduler=client.scheduler.address)
    assert killed
    assert read_stored_vectors("two") == read_stored_vectors("three")
    assert read_stored_vectors("one") | read_stored_vectors("two") == read_stored_vectors("one")


def test_an_output_directory_is_locked_and_other_files_are_preserved(table_config):
    with (
        Store(Path("out/store")).acquire_lock(),
        pytest.raises(ValueError, match="another run is using"),
    ):
        Analysis(table_config, "out").run("design")
    with h5py.File("out/store/format.h5", "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(ValueError, match="upgrade jaxmf"):
        Analysis(table_config, "out").run("design")
    Path("summary.json").write_text("mine")
    with pytest.raises(ValueError, match=r"summary\.json is not from a run"):
        Analysis(table_config, ".").run("design")


def test_local_workers_get_a_gpu_each(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7,5")
    assert assign_gpus(2) == ["4", "7"]
    with pytest.raises(ValueError, match="4 workers need a GPU each"):
        assign_gpus(4)


def test_slurm_jobs_have_one_worker_and_one_gpu():
    pytest.importorskip("dask_jobqueue")
    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options = {"memory": "8GB", "queue": "gpu", "scheduler_options": private}
    with build_slurm_cluster(Cluster(workers=3, slurm=options)) as cluster:
        script = cluster.job_script()
    for line in ("#SBATCH --gpus=1", "#SBATCH -p gpu", "--cpus-per-task=8", "--nthreads 1"):
        assert line in script


@pytest.mark.optimized
def test_the_cmass_configuration_runs_at_a_small_size(reference_data, tmp_path, monkeypatch, rng):
    """One real simulation stands for all, and the sky is in the layouts of BOSS and Patchy."""
    pytest.importorskip("abacusnbody")
    monkeypatch.chdir(tmp_path)
    paper, read = tomllib.loads((EXAMPLES / "cmass.toml").read_text()), {}

    def read_once_for_each_suite(directory, key, **options):
        suite = directory.parents[2]
        read[suite] = read.get(suite) or jaxmf.mocks.read_compaso(directory, key, **options)
        return read[suite]

    monkeypatch.setattr("jaxmf.mocks.halos.sources.read_compaso", read_once_for_each_suite)
    names = [f"base_{name}_ph000" for name in "abc"] + [f"base_c000_ph00{n}" for n in (0, 1)]
    for name in names + [f"small_c000_ph{3000 + 2 * n}" for n in range(18)]:
        root = Path("AbacusSummit") / ("small" if "small" in name else "")
        for parent, kind in ((".", "halos"), ("cleaning", ".")):
            (link := root / parent / f"AbacusSummit_{name}" / kind / "z0.500").parent.mkdir(
                parents=True
            )
            shutil.copytree(
                reference_data / "data/halos" / parent / "Mini_N64_L32" / kind / "z0.000", link
            )

    def draw_sky(sign, count=500):
        return (
            360 * rng.random(count),
            sign * np.rad2deg(np.arcsin(rng.random(count))),
            0.0045 * np.cbrt(rng.random(count)),
        )

    Path("boss").mkdir()
    Path("patchy").mkdir()
    for cap, sign in enumerate((1, -1)):
        polygons = dict.fromkeys(paper["survey"]["caps"][cap]["vetoes"][:1], "1 0 0 1e-3")
        paper["survey"]["caps"][cap]["vetoes"] = list(polygons)
        for name, limit in (
            polygons | {paper["survey"]["caps"][cap]["mask"]: f"0 0 {sign} 1"}
        ).items():
            Path(name).write_text(f"1 polygons\npolygon 0 ( 1 caps, 1 weight ):\n{limit}\n")
        weights = dict.fromkeys(("WEIGHT_SYSTOT", "WEIGHT_CP", "WEIGHT_NOZ", "COMP"), np.ones(500))
        Table(dict(zip(("RA", "DEC", "Z"), draw_sky(sign), strict=True)) | weights).write(
            paper["data"]["files"][cap]
        )
        for number in range(1, 31):
            columns = [*draw_sky(sign), *np.outer([11, 3e-4, 2, 1, 1], np.ones(500))]
            np.savetxt(
                paper["covariance"]["data"]["files"][cap].format(number=number),
                np.transpose(columns),
            )
    toy = update_config(
        paper,
        cosmology=[{"name": name, "sigma8": SIGMA8S[name]} for name in "abc"],
        simulations=paper["simulations"]
        | {"box_size": 32, "z": 0, "cosmologies": list("abc"), "test": ["c000"]},
        hods={"number_density": 4e-3, "count": 14, "test_count": 20}
        | {"ranges": {"log_m_cut": [11.2, 11.6], "log_m1": [12.8, 13.4]}}
        | {"fiducial": {"log_m_cut": 11.4, "log_m1": 13.0, "f_ic": 0.8}},
        survey=paper["survey"]
        | {"z_range": [0.0005, 0.0035], "margin": 0.5, "shell_width": 0.003, "rotations": 1},
        minkowski=paper["minkowski"]
        | {
            "radius": 2.0,
            "cell_size": 0.9,
            "absolute_cut": False,
            "softness": 0.1,
            "counts": [2] * 4,
            "threshold_mocks": 3,
        },
        correlation=paper["correlation"] | {"s_edges": [2, 6], "randoms": 100},
        covariance__data__count=30,
        covariance__small_boxes=paper["covariance"]["small_boxes"] | {"box_size": 32, "count": 18},
        covariance__phases__count=2,
        emulators=RECIPE,
        validation={"recovery": 0},
        fit={"effective_size": 200},
    )
    (analysis := Analysis(toy, "out")).run()
    summary = json.loads(Path("out/summary.json").read_text())
    assert list(summary["fits"]) == ["minkowski", "correlation", "joint"]
    assert list(summary["parameters"]) == ["sigma8", "log_m_cut", "log_m1"]
    assert all(0 < row["std"] < 1.2 * row["prior_std"] for row in summary["parameters"].values())
    assert "BOSS CMASS" in ReportParser(Path("out/report.html")).text
    posterior = analysis.posterior()
    terms = {name: term.mocks for name, term in posterior.comparison.covariance.terms.items()}
    assert terms == {"data": 30, "emulator": 20, "phase": 18}
    assert not posterior.approximate
    with pytest.raises(TaskError, match=r"has z = 0, but the configuration says 0\.05"):
        Analysis(update_config(toy, simulations__z=0.05), "out").run("measurements")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hods__cont": 3}, "hods: there is no key 'cont'; did you mean count"),
        ({"hods__count": "3"}, "hods.count: input should be a valid integer, not '3'"),
        ({"hods__number_density": None}, "hods.number_density: it is required"),
        ({"hods__ranges": {"log_m_cut": [13, 12]}}, "hods.ranges.log_m_cut: the first end"),
        ({"hods__ranges": {"m_cut": [12, 13]}}, "hods: an HOD has no m_cut"),
        ({"hods__test_count": 10}, "hods.test_count.*10 mocks are too few for 12 entries"),
        ({"covariance__phases": None}, "covariance: the noise of the simulations' one phase"),
        ({"covariance__data__count": 16}, "covariance.data.count: 16 mocks are too few"),
        (
            {"covariance__data__files": "m{number}.npy"},
            r"covariance.data: there is no file .*m1\.npy",
        ),
        ({"covariance__data__files": __file__}, "put {number} in its name"),
        ({"covariance__data__box_size": 100}, "its box_size must be"),
        ({"simulations__source": "abacus"}, "does not apply to the source|needs a path"),
        ({"correlation__s_edges": [3, 90]}, "s_edges reach 90 Mpc/h, beyond half the box"),
        ({"data__cosmology": "c001"}, "data: omega_b = 0.02242 is beyond the training set"),
        ({"fit__priors": {"sigma8": [0.1, 1.0]}}, "fit.priors: sigma8 .* is beyond"),
        ({"fit__extensions": ["w0"]}, "fit.extensions: there is no varied parameter 'w0'"),
        ({"emulators__width": 0}, "emulators.width: input should be greater"),
        ({"data__cosmology": "c000", "data__phase": 3}, "is one of the covariance's"),
        ({"data__galaxies": "abundance", "data__hod": {"alpha": 1}}, "hod does not apply"),
        ({"fit__priors": {"sigma8": [0.77, 1]}}, "data: sigma8 = 0.75 is beyond its prior"),
        ({"simulations__test": ["c000", "C000"]}, "C000 and c000 are one cosmology"),
        ({"simulations__cosmologies": ["a", "c131", "c134"]}, "train on one kind"),
        ({"survey": {"z_range": [0.9, 1.1], "caps": [{}]}}, "z = 0.5 is beyond the survey's"),
        ({"cluster": {"slurm": {}}}, "cluster: SLURM needs workers"),
    ],
)
def test_invalid_settings_are_named_before_any_work(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        Analysis(update_config(BOX, **changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.long_running
def test_a_dry_run_accepts_a_bom_crlf_and_any_letter_case(tmp_path, capsys):
    text = (Path(jaxmf.__file__).parent / "pipeline/analysis/demo.toml").read_text()
    saved = text.replace("[hods]", "[HODs]").replace('"approximate"', '"Approximate"')
    (tmp_path / "demo.toml").write_text(saved, "utf-8-sig", newline="\r\n")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["run", str(tmp_path / "demo.toml"), "--out", str(tmp_path / "out"), "--dry-run"])
    estimate = Analysis.demo(tmp_path / "out").estimate()
    assert capsys.readouterr().out == f"{estimate}\n"
    assert estimate.stages["mocks"][:2] == (12, 10 * 32 + 2 * 60)
    assert not (tmp_path / "out").exists()
