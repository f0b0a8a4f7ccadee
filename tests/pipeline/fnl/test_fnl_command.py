"""The command `jaxmf fnl` and `FnlAnalysis`: defaults, validation, cache keys and outputs."""

import csv
import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import REPOSITORY_ROOT
from helpers.fnl import K_EDGES, QUASAR_B_PHI, TRACER, make_power_law_halos, simulate_quasars

from jaxmf import png
from jaxmf.cli import main
from jaxmf.inference import Chain
from jaxmf.pipeline import FnlAnalysis

pytestmark = pytest.mark.usefixtures("one_device")
SECTION = {"name": "a", "z": 1.1, "multipoles": "poles.csv", "number_density": 2e-4}
DECONVOLVED = SECTION | {"window": "none", "effective_volume": 5e9}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    pytest.importorskip("camb")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def quasars(_change_directory):
    """Return the sample of `simulate_quasars`, and write it to poles.csv."""
    sample = simulate_quasars(effective_volume=5e9)
    write_multipoles(sample.k, sample.poles)
    return sample


def write_multipoles(k, poles, header="k,P0,P2"):
    np.savetxt("poles.csv", np.vstack([k, poles]).T, delimiter=",", header=header)


def build_sample(section):
    """Return the `Sample` that the command fits for `section`."""
    plan = FnlAnalysis({"samples": [section | {"p": 1.6}]}, "out")._plan
    return plan.samples["a"].build_sample(plan.store, plan.fits["b-p"].section)


@pytest.mark.optimized
def test_command_fits_multipoles_and_measures_a_box(capsys, rng):
    sample = png.Sample.simulated(K_EDGES, **TRACER, volume=5e9, f_nl=40.0, b_phi=4.0)
    write_multipoles(sample.k, sample.poles, header="k,p0,P2")
    np.savetxt("covariance.txt", sample.covariance, delimiter=";", newline=";\n")
    np.save("box.npy", rng.uniform(0, 300, (1000, 3)))
    for name, sigma8 in {"c000": 0.807952, "c004": 0.75}.items():
        make_power_law_halos(sigma8).save(f"{name}.h5")
    Path("fnl.toml").write_text("""
        [[priors]]
        name = "<b>own</b>"
        preset = "LRG3"
        draws = 50
        hod = { log_m1 = 20, log_m_cut = 12.8 }
        empirical = true
        [priors.halos]
        source = "saved"
        path = "{cosmology}.h5"
        box_size = 100
        cosmologies = ["c000", "c004"]
        [[samples]]
        name = "high"
        z = 1.1
        multipoles = "poles.csv"
        covariance = "covariance.txt"
        window = "none"
        prior = "<b>own</b>"
        [[samples]]
        name = "box"
        z = 1.1
        catalog = "box.npy"
        box_size = 300
        k_range = [0.02, 0.1]
        k_bins = 4
        [[fits]]
        name = "=one/$"
        samples = ["high"]
        mode = "bphi"
        corner = true
    """)
    # NumPyro's mixture distributions promote ranks implicitly.
    with pytest.raises(SystemExit, match=r"^0$"), jax.numpy_rank_promotion("allow"):
        main(["fnl", "fnl.toml", "--out", "out"])
    (row,) = csv.DictReader(Path("out/table.csv").read_text().splitlines())
    assert (row["fit"], float(row["median"])) == ("'=one/$", pytest.approx(40, abs=3))
    assert f"f_NL = {float(row['median']):6.1f}" in capsys.readouterr().out
    assert "<b>" not in Path("out/report.html").read_text()
    assert len(list(Path("out/figures").iterdir())) == 4
    assert Chain.load("out/chains/=one.h5").free[:2] == ("f_nl", "b_phi_high")

    Path("c000.h5").replace("c004.h5")
    make_power_law_halos(0.75).save("c000.h5")
    with pytest.raises(ValueError, match=r"has sigma8 = 0\.75, but the configuration says 0\.80"):
        FnlAnalysis("fnl.toml", "swapped").run()


@pytest.mark.usefixtures("quasars")
def test_gaussian_covariance_counts_the_shot_noise_once():
    expected = simulate_quasars(volume=5e9 * 1.5**2).covariance  # n P is 2
    np.testing.assert_allclose(build_sample(DECONVOLVED).covariance, expected, rtol=2e-3)

    preset_volume = png.LRG3.effective_volume * 1.5**2
    for keys, volume in [
        ({"window": "none", "preset": "LRG3"}, preset_volume),
        ({"window": "none", "effective_volume": 5e9, "fkp_power": 5e3}, 2e10),
        ({"box_size": 3000, "preset": "LRG3"}, preset_volume),
        ({"box_size": 2000, "preset": "LRG3"}, 8e9),
        ({"box_size": 3000}, 27e9),
    ]:
        variances = np.diag(build_sample(SECTION | keys).covariance)
        expected = np.diag(simulate_quasars(volume=volume).covariance)
        # A box's window shifts the best fit, at which the covariance is evaluated.
        assert np.mean(variances / expected) == pytest.approx(1, 0.02)


def test_paper_recipe_key_reproduces_the_published_covariance(reference_data):
    paper = np.load(reference_data / "reference/paper_lrg3.npz")
    write_multipoles(paper["k"], paper["c000_poles"])
    keys = {"covariance_recipe": "paper", "window": "none", "preset": "LRG3"}
    sample = build_sample(SECTION | keys | {"number_density": float(paper["nbar"])})
    np.testing.assert_allclose(sample.covariance, paper["cov"], rtol=1e-4)


def test_window_is_required_and_applied(quasars):
    with pytest.raises(ValueError, match="convolved with a window"):
        build_sample(SECTION | {"effective_volume": 5e9})

    # This window removes up to 40% of the power at low k, as an integral constraint does.
    window = png.Window(np.diag(np.tile(1 - 0.4 * (0.007 / quasars.k) ** 2, 2)), quasars.k, (0, 2))
    np.savez("window.npz", **window._asdict())
    write_multipoles(quasars.k, (window.matrix @ quasars.poles.ravel()).reshape(2, -1))
    sample = build_sample(DECONVOLVED | {"window": "window.npz"})
    assert sample.best_fit()[1] == pytest.approx(50 * QUASAR_B_PHI, rel=0.01)


@pytest.mark.optimized
@pytest.mark.usefixtures("quasars")
def test_key_p_is_required_and_reported():
    with pytest.raises(ValueError, match="the sample a: the mode b-p needs p"):
        FnlAnalysis({"samples": [DECONVOLVED]}, "out")

    FnlAnalysis({"samples": [DECONVOLVED | {"p": 1.6}], "effective_size": 1000}, "out").run()
    summary = json.loads(Path("out/summary.json").read_text())
    fit = summary["fits"]["b-p"]
    assert fit["parameters"]["f_nl"]["median"] == pytest.approx(50, abs=7)  # 23 for p = 1
    assert (fit["p"], summary["samples"]["a"]["window"]) == ([1.6], "none")
    for cell in ("<td>p = 1.6</td>", "<td>none</td><td>Gaussian</td>"):
        assert cell in Path("out/report.html").read_text()

    prior = {"name": "given", "gaussian": [1.7, 0.2]}
    config = {"samples": [DECONVOLVED | {"prior": "given"}], "priors": [prior]}
    assert list(FnlAnalysis(config, "out")._plan.fits) == ["bphi"]


def test_mocks_inherit_the_approximate_flag_and_get_distinct_phases():
    make_power_law_halos(0.807952).save("halos.h5")
    saved = {"source": "saved", "path": "halos.h5", "box_size": 100}
    section = {"name": "a", "preset": "LRG3", "mock": saved, "k_range": [0.06, 0.3], "k_bins": 3}
    assert FnlAnalysis({"samples": [section]}, "out")._plan.samples["a"].approximate
    samples = [section | {"name": name, "mock": {"f_nl": 0}} for name in "ab"]
    tasks = FnlAnalysis({"samples": samples}, "out")._plan.samples.values()
    assert len({tuple(task.simulation.lineage) for task in tasks}) == 2


@pytest.mark.usefixtures("quasars")
def test_invalid_configurations_are_rejected_at_construction():
    section = SECTION | {"preset": "LRG3", "window": "none"}
    with pytest.raises(ValueError, match=r"the sample a: its 47 values of k.* 40 bins"):
        FnlAnalysis({"samples": [section | {"k_bins": 40}]}, "out")
    published = {"name": "p", "preset": "LRG1", "published": True}
    with pytest.raises(ValueError, match=r"prior is for z = 0\.5"):
        FnlAnalysis({"samples": [section | {"prior": "p"}], "priors": [published]}, "out")
    with pytest.raises(ValueError, match=r"'a b', 'A/b'.* differ only in case or punctuation"):
        FnlAnalysis({"samples": [section], "fits": [{"name": "a b"}, {"name": "A/b"}]}, "out")


def test_example_configuration_is_valid_and_has_no_chains_before_a_run():
    example = runpy.run_path(str(REPOSITORY_ROOT / "examples/fnl_paper.py"))
    with pytest.raises(ValueError, match="have not finished"):
        FnlAnalysis(example["build_config"](), "paper").chains()


@pytest.mark.usefixtures("quasars")
def test_joint_fit_rejects_dependent_samples():
    with pytest.raises(ValueError, match="have the same multipoles"):
        FnlAnalysis({"samples": [DECONVOLVED | {"name": name, "p": 1} for name in "ab"]}, "out")
    for phase in (0, 1):
        Path(f"ph{phase}.csv").touch()
    mock = {"source": "table", "path": "ph{phase}.csv", "box_size": 2000}
    samples = [{"name": name, "preset": name, "mock": mock} for name in ("LRG1", "LRG2")]
    with pytest.raises(ValueError, match="both default to phase 0"):
        FnlAnalysis({"samples": samples}, "out")
    samples = [sample | {"mock": mock | {"phase": phase}} for phase, sample in enumerate(samples)]
    tasks = FnlAnalysis({"samples": samples}, "out")._plan.samples.values()
    assert [task.simulation.file.path.name for task in tasks] == ["ph0.csv", "ph1.csv"]


def test_cache_keys_of_version_0_5_1_are_kept_for_priors_and_mocks_but_not_fits():
    mock = {"f_nl": 30, "log_m_min": 12.0}  # that version's default, which loses 5% of LRG3
    sample = {"name": "a", "preset": "LRG3", "prior": "p", "mock": mock}
    config = {"priors": [{"name": "p", "preset": "LRG3", "halos": {}}], "samples": [sample]}
    plan = FnlAnalysis(config, "out")._plan
    assert plan.priors["p"].outputs == ["priors/4bd99dc61369d0422ec0b5a183479805"]
    assert plan.samples["a"].outputs == ["multipoles/64b6a2580be1c369ee4c3cd1656f4c0c"]
    assert plan.fits["bphi"].outputs != ["chains/e84644f71b5cf1553bc7a62bbd36a824"]
    assert plan.fits["b-p"].outputs != ["chains/f8631f27929ebc921fdd6eab3f60e75f"]
    # That version stored a b_phi that is too high for these halos.
    config["priors"][0]["halos"] = {"log_m_min": 12.5}
    assert FnlAnalysis(config, "out")._plan.priors["p"].outputs != [
        "priors/3a9fc4ff76a2d21a3d446465137c19cf"
    ]
