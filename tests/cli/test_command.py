import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import healpy
import numpy as np
import pytest
from astropy.table import Table
from helpers import DATA_DIRECTORY, assert_curves_close, count_pairs_brute_force
from matplotlib.figure import Figure

import jaxmf
from jaxmf.cli import main
from jaxmf.pipeline import Measurement, MeasureSettings, measure_files

BOX = "a.npy --box-size 64 --radius 6 --cell-size 2 --out out.h5"
SURVEY = "sky.fits --mask mask.fits --z-range 0.01 0.05 --radius 15 --cell-size 6 --out out.h5"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    np.save(directory / "a.npy", rng.uniform(0, 64, (1500, 3)))
    Table(rng.uniform(-32, 32, (1800, 3)), names=list("XYZ")).write(directory / "b.csv")
    healpy.write_map(directory / "mask.fits", np.arange(12 * 16**2) < 6 * 16**2 + 32, dtype=float)
    (directory / "north.ply").write_text("1 polygons\npolygon 0 ( 1 caps, 1 weight ):\n0 0 1 1\n")
    for name, count in (("sky.fits", 12_000), ("randoms.fits", 60_000)):
        u = rng.random((3, count))
        columns = [360 * u[0], np.rad2deg(np.arcsin(u[1])), 0.055 * np.cbrt(u[2])]
        Table(columns, names=["RA", "DEC", "Z"]).write(directory / name)
    return directory


@pytest.fixture(autouse=True)
def _copy_inputs(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path, dirs_exist_ok=True))


@pytest.fixture
def run(capsys):
    def run(arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["measure", *arguments.split()])
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.mark.long_running
def test_sdss_from_a_shell(reference_data):
    directory = reference_data / "data/sdss_dr7"
    options = "--z-range 0.02 0.106 --radius 6 --cell-size 2 --thresholds -0.9 3 40 --out sdss.h5"
    inputs = [directory / "galaxies.fits", "--mask", directory / "footprint_n256.fits.gz"]
    command = [sys.executable, "-m", "jaxmf", "measure", *inputs, *options.split()]
    assert "116,925" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    expected = np.load(reference_data / "reference/minkowski_sdss_dr7.npz")
    with h5py.File("sdss.h5") as file:
        np.testing.assert_allclose(file["thresholds"], expected["thresholds"], atol=1e-12)
        assert_curves_close(
            file["functionals"][0], expected["corrected"], [0.003, 0.003, 0.003, 0.02]
        )
    assert Path("sdss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long_running
def test_boxes_equal_the_library(run):
    status, summary, errors = run(f"{BOX} b.csv")
    assert (status, errors) == (0, "")
    assert "32 x 32 x 32" in summary
    result, grid = Measurement.load("out.h5"), jaxmf.Grid(32, 64)
    assert (result.catalogs, result.galaxies.tolist()) == (["a.npy", "b.csv"], [1500, 1800])
    assert result.settings["grid"]["cell_size"] == [2, 2, 2]
    for path, actual in zip(result.catalogs, result.functionals, strict=True):
        field = jaxmf.density_contrast(jaxmf.read_catalog(path), grid, 6)
        assert_curves_close(
            actual, jaxmf.minkowski_functionals(field, grid, result.thresholds), 2e-3
        )
    assert_curves_close(result.gaussian[0, :, :2], result.functionals[0, :, :2], 0.2)
    assert result.functionals[0, 0, 0] > 0.99 > 0.01 > result.functionals[0, -1, 0]


@pytest.mark.long_running
def test_several_radii_and_statistics_with_scale_cuts(run):
    flags = "--statistic minkowski,power --radius 6,9 --k-edges 0.1:0.5:0.2 --scale-cut radius=7:"
    status, summary, errors = run(f"{BOX} {flags} --option power.interlacing=3 --grid-shape 34")
    assert (status, errors) == (0, "")
    assert "484 of minkowski, 4 of power" in summary
    result, grid, catalog = Measurement.load("out.h5"), jaxmf.Grid(34, 64), np.load("a.npy")
    field = jaxmf.density_contrast(catalog, grid, 9)
    expected = jaxmf.minkowski_functionals(field, grid, result.thresholds[1])
    assert_curves_close(result.functionals[0, 1], expected, 2e-3)
    np.testing.assert_array_equal(result.data_vectors[0, :484], result.functionals[0, 1].T.ravel())
    power = jaxmf.power_multipoles(catalog, grid, [0.1, 0.3, 0.5], ells=(0, 2), interlacing=3)
    np.testing.assert_allclose(result.data_vectors[0, 484:], power.poles.ravel(), atol=1e-3)


def test_a_saved_mock_gives_its_own_box(run):
    shutil.copyfile(DATA_DIRECTORY / "galaxies_v1.h5", "mock.h5")
    with h5py.File("mock.h5", "r+") as file:
        file.clear()
        file["positions"], file.attrs["box_size"] = np.load("a.npy"), np.full(3, 64.0)
    settings = MeasureSettings(radius=6)
    assert measure_files(["mock.h5"], settings).settings["box_size"] == [64, 64, 64]
    status, _, errors = run(BOX.replace("a.npy", "mock.h5").replace("64", "64.5"))
    assert status == 1
    assert "its box is 64 x 64 x 64 Mpc/h, not 64.5 x" in errors


@pytest.mark.long_running
def test_volume_thresholds_in_an_uneven_box(run):
    np.save("a.npy", np.load("a.npy") * [1, 1, 0.5])
    assert run(BOX.replace("64", "64,64,32") + " --unit volume --thresholds 0.9 0.1 5")[0] == 0
    result = Measurement.load("out.h5")
    assert result.settings["grid"]["shape"] == [32, 32, 16]
    for curves in (result.functionals, result.gaussian):
        np.testing.assert_allclose(curves[0, :, 0], result.thresholds, atol=1e-3)


@pytest.mark.long_running
def test_a_survey_from_its_map_or_its_randoms(run):
    results = []
    for arguments in (SURVEY, SURVEY.replace("--mask mask.fits", "--randoms randoms.fits")):
        assert run(f"{arguments} --unit sigma")[0] == 0
        results.append(Measurement.load("out.h5"))
        np.testing.assert_allclose(results[-1].contrasts[0, -1], 4 * results[-1].sigma0, rtol=0.1)
    assert results[1].settings["randoms"] == "randoms.fits"
    assert_curves_close(*(result.functionals[0, :, :2] for result in results), 0.15)


@pytest.mark.long_running
def test_a_varying_density_can_be_downsampled_to_a_constant_one(run):
    table = Table.read("sky.fits")
    table[(table["Z"] < 0.04) | (np.arange(len(table)) % 3 == 0)].write("sky.fits", overwrite=True)
    assert "by distance" in run(SURVEY)[2]
    assert run(f"{SURVEY} --number-density 3e-4")[0] == 0
    result = Measurement.load("out.h5")
    distances = jaxmf.cosmology.abacus().comoving_distance(np.array([0.01, 0.05]))
    volume = result.settings["area"] * np.deg2rad(1) ** 2 / 3 * np.diff(distances**3)
    assert result.galaxies == pytest.approx(3e-4 * volume, rel=0.02)


@pytest.mark.long_running
def test_a_survey_with_vetoes_and_limits(run):
    for name, cap in (("pole.ply", "0 0 1 0.03"), ("star.ply", "0.8 0 0.6 0.01")):
        Path(name).write_text(f"polygon 0 ( 1 caps, 0 weight ):\n{cap}\n")
    options = "--veto pole.ply --veto star.ply --ra-range 135 129.375 --dec-range -30 90"
    status, summary, errors = run(f"{SURVEY} {options}")
    assert (status, errors) == (0, "")
    result, sky = Measurement.load("out.h5"), Table.read("sky.fits")
    x, _, z = jaxmf.survey.direction(sky["RA"], sky["DEC"]).T
    is_selected = (
        ((sky["RA"] > 135) | (sky["RA"] < 129.375)) & (z < 0.97) & (0.8 * x + 0.6 * z < 0.99)
    )
    assert result.galaxies == [np.sum(is_selected & (sky["Z"] > 0.01) & (sky["Z"] < 0.05))]
    assert result.settings["veto"] == ["pole.ply", "star.ply"]
    area = 2 * np.pi * ((0.97 + 1 / 48) * 63 / 64 - 0.01) * np.rad2deg(1) ** 2
    assert result.settings["area"] == pytest.approx(area, rel=1e-4)
    assert "deg^2" in summary


@pytest.mark.long_running
def test_both_statistics_of_boxes(run):
    status, summary, errors = run(f"{BOX} b.csv --statistic both --s-edges 0:20:5 --los x")
    assert (status, errors) == (0, "")
    assert "xi0, xi2 in 4 bins from 0 to 20 Mpc/h; exact" in summary
    result = Measurement.load("out.h5")
    assert result.functionals.shape == (2, 121, 4)
    assert result.correlation.s.tolist() == [2.5, 7.5, 12.5, 17.5]
    for path, actual in zip(result.catalogs, result.correlation.poles, strict=True):
        pairs = count_pairs_brute_force(
            jaxmf.read_catalog(path).positions, np.arange(0, 21, 5), 64, axis=0
        )
        count = result.galaxies[result.catalogs.index(path)]
        expected = count * (count - 1) * 4 * np.pi / 3 * np.diff(np.arange(0, 21, 5) ** 3) / 64**3
        np.testing.assert_allclose(actual[0], pairs.sum(axis=1) / expected - 1, atol=1e-4)
    assert len(result.plot().axes) == 6


@pytest.mark.long_running
def test_a_surveys_correlation_draws_randoms_from_its_mask(run):
    arguments = "sky.fits --mask mask.fits --z-range 0.01 0.05 --out out.h5 --s-edges 2,10,20"
    status, summary, _ = run(f"{arguments} --statistic correlation")
    result = Measurement.load("out.h5")
    assert (status, result.functionals) == (0, None)
    assert "from the mask" in summary
    # The galaxies are not clustered, and each bin holds at least 50,000 pairs.
    np.testing.assert_allclose(result.correlation.poles, np.zeros((1, 2, 2)), atol=0.04)


@pytest.mark.filterwarnings("default:below s")
@pytest.mark.long_running
def test_sparse_randoms_are_pooled_by_default_and_otherwise_reported(run):
    arguments = "sky.fits --randoms randoms.fits --z-range 0.01 0.05 --s-edges 0,1,20 --out out.h5"
    status, summary, errors = run(f"{arguments} --statistic correlation --mu-bins 241")
    assert status == 0
    assert "from randoms.fits" in summary
    assert errors.startswith("jaxmf: warning: below s = 1 Mpc/h")
    separate = Measurement.load("out.h5").correlation.poles[0, 0]
    assert run(f"{arguments} --statistic correlation")[::2] == (0, "")
    pooled = Measurement.load("out.h5").correlation.poles[0, 0]
    assert pooled[0] != separate[0]
    assert pooled[1] == pytest.approx(separate[1], abs=1e-5)


def write_earlier_output():
    """Write out.h5 and out.png with the format and the PNG header of version 0.5.1."""
    shutil.copyfile(DATA_DIRECTORY / "measurement_v2.h5", "out.h5")
    Figure(figsize=(9, 0.1)).savefig("out.png", dpi=130)


def read_directory():
    return {path: path.read_bytes() for path in Path().iterdir()}


def remove_ra_range(name, first_ra, last_ra):
    table = Table.read(name)
    table[(table["RA"] < first_ra) | (table["RA"] > last_ra)].write(name, overwrite=True)


def transform_columns(**changes):
    table = Table.read("sky.fits")
    for name, transform in changes.items():
        table[name] = transform(table[name])
    table.write("sky.fits", overwrite=True)


@pytest.mark.parametrize(
    ("prepare", "arguments", "message"),
    [
        (
            None,
            BOX.replace("a.npy", "sky.fits"),
            "sky.fits: it has no column 'x'; its columns are: RA",
        ),
        (None, f"{BOX} missing.csv", "missing.csv: there is no such file"),
        (lambda: Path("a.npy").write_bytes(bytes(99)), BOX, "cannot read a.npy"),
        (None, SURVEY.replace("mask.fits", "b.csv"), "cannot read b.csv"),
        (None, f"{BOX} --cell-size 0.001", "GB of memory"),
        (None, f"{BOX} --cell-size 0.05", "GB of memory"),
        (None, f"{SURVEY} --cell-size 0.01", "GB of memory"),
        (None, f"{BOX} --cell-size 8", "too coarse"),
        (None, f"{BOX} --box-size 68", "positions span 63.9"),
        (None, f"{BOX} --box-size 58", "positions span 63.9"),
        (None, f"{BOX} --box-size 1,2", "scalar or a triple"),
        (None, f"{BOX} --radius 0", "--radius must be positive"),
        (None, f"{BOX} --thresholds 0 1 0", "--thresholds should be greater"),
        (None, f"{BOX} --statistic powr", "did you mean power"),
        (None, f"{BOX} --k-edges 0.1,0.2", "needs --statistic power"),
        (None, f"{BOX} --option power.ells=[0]", "no measured statistic 'power'"),
        (None, f"{BOX} --option minkowski.unit=sigma", "text in quotes"),
        (None, f"{BOX} --scale-cut radius=7", "must be NAME=LOW:HIGH"),
        (None, f"{BOX} --number-density 0.1", "a.npy: it reaches only 6% of number_density"),
        (None, f"{SURVEY} --randoms randoms.fits --number-density 1e-3", "and no --randoms"),
        (None, f"{BOX} --mask mask.fits", "--mask is for surveys"),
        (None, f"{BOX} --veto north.ply", "--veto is for surveys"),
        (None, f"{SURVEY} --veto none.ply", "none.ply: there is no such file"),
        (None, f"{SURVEY} --veto north.ply --out north.ply", "is an input"),
        (None, f"{SURVEY} --veto north.ply", "keep only 2% of the mask's area"),
        (None, f"{SURVEY} --mask north.ply --min-completeness 1", "north.ply: the mask is empty"),
        (None, f"{SURVEY} --dec-range -80 -40", "mask.fits: the mask is empty within"),
        (None, f"{SURVEY} --absolute-cut --cut 0.97", "loses most of the volume"),
        (
            lambda: Path("north.ply").write_text("polygon 0 ( 2 caps ):\n0 0 1 1\n"),
            f"{SURVEY} --mask north.ply",
            "north.ply: it ends at line 2",
        ),
        (None, f"{BOX} --out a.npy", "is an input"),
        (None, f"{BOX} --out b.csv", "b.csv holds other data"),
        (None, f"{BOX} --unit volume --thresholds 1 99 5", "error: volume fractions"),
        (None, f"{SURVEY} --z-range 0.01 0.057", "stops short of"),
        (lambda: remove_ra_range("sky.fits", 90, 140), SURVEY, "of the sky empty"),
        (
            lambda: remove_ra_range("randoms.fits", 90, 180),
            f"{SURVEY} --randoms randoms.fits",
            "expects none",
        ),
        (None, "a.npy --radius 6 --out out.h5", "give --box-size"),
        (None, "sky.fits --mask mask.fits --radius 6 --out out.h5", "need --z-range"),
        (None, "a.npy --box-size 64 --out out.h5", "need --radius"),
        (None, f"{BOX} --s-edges 1,2", "needs --statistic correlation"),
        (None, f"{BOX} --statistic both", "beyond half the box of 64; lower"),
        (None, f"{BOX} --statistic both --s-edges 0:10:3", "whole steps"),
        (None, f"{BOX} --statistic both --s-edges 5,2", "strictly increasing"),
        (None, f"{BOX} --statistic both --ells 0,1", "even numbers"),
        (None, f"{SURVEY} --statistic both --los x", "--los is for boxes"),
        (None, f"{SURVEY} --statistic correlation --xi-method fast", "too near for the fast"),
        (None, f"{SURVEY} --statistic correlation --z-range 0.01 0.08", "by distance"),
        (None, f"{SURVEY} --z-range 0.01 0.08", "by distance"),
        (
            lambda: transform_columns(RA=np.deg2rad, DEC=np.deg2rad),
            SURVEY,
            "seems to be in radians",
        ),
        (lambda: transform_columns(RA=lambda ra: ra / 15), SURVEY, "seems to be in hours"),
        (lambda: transform_columns(RA=lambda ra: ra / 3), SURVEY, "fills the footprint"),
        (
            lambda: transform_columns(DEC=lambda dec: dec - 60),
            SURVEY,
            "of its galaxies lie inside the mask",
        ),
        (lambda: transform_columns(Z=lambda z: 3e5 * z), SURVEY, "no galaxy has 0.01 < z < 0.05"),
    ],
)
def test_errors_are_one_line_and_lose_nothing(run, monkeypatch, prepare, arguments, message):
    monkeypatch.setattr("jaxmf._backend.memory.get_free_bytes", lambda: 10**10)
    if prepare:
        prepare()
    write_earlier_output()
    before = read_directory()
    status, summary, errors = run(arguments)
    assert (status, summary, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert read_directory() == before


def test_a_failed_write_replaces_neither_file(run, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(h5py.Group, "__setitem__", raise_disk_full)
    write_earlier_output()
    before = read_directory()
    status, _, errors = run(BOX)
    assert (status, read_directory()) == (1, before)
    assert "No space left" in errors


def write_users_figure(path):
    Figure(figsize=(9, 1)).savefig(path, format="png")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("out.h5", lambda path: path.write_text("notes")),
        ("out.h5", lambda path: shutil.copyfile("north.ply", path)),
        ("out.h5", lambda path: shutil.copyfile("mask.fits", path)),
        ("out.h5", lambda path: shutil.copyfile(DATA_DIRECTORY / "chain_v1.h5", path)),
        ("out.h5", lambda path: path.write_bytes(Path("a.npy").read_bytes()[:500])),
        ("out.png", lambda path: path.write_text("notes")),
        ("out.png", write_users_figure),
        ("out.png", lambda path: Path("out.h5").unlink()),
    ],
)
def test_other_files_are_never_replaced(run, name, write):
    write_earlier_output()
    write(Path(name))
    before = read_directory()
    status, _, errors = run(BOX)
    assert (status, read_directory()) == (1, before)
    assert errors.startswith(f"jaxmf: error: {name} ")


def test_a_file_that_appears_during_the_measurement_is_not_replaced(run, monkeypatch):
    def measure_and_write(*args, **kwargs):
        Path("out.h5").write_text("notes")
        return Measurement.load(DATA_DIRECTORY / "measurement_v2.h5")

    monkeypatch.setattr("jaxmf.cli.measure.measure_files", measure_and_write)
    assert (run(BOX)[0], Path("out.h5").read_text()) == (1, "notes")
    assert not Path("out.png").exists()


def test_earlier_output_and_empty_files_are_replaced(run):
    write_earlier_output()
    released_figure = Path("out.png").read_bytes()
    assert run(BOX)[0] == 0
    assert Path("out.png").read_bytes() != released_figure
    Path("out.h5").write_bytes(b"")
    assert run(BOX)[0] == 0
    assert Measurement.load("out.h5").catalogs == ["a.npy"]


def test_coarse_cells_are_rejected_unless_the_checks_are_off(run):
    status, _, errors = run(f"{BOX} --radius 3 --cell-size 2")
    assert status == 1
    assert "the cells are too coarse" in errors
    assert run(f"{BOX} --radius 3 --cell-size 2 --no-checks")[0] == 0


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_format_version_opens_and_a_newer_one_is_rejected(version):
    result = Measurement.load(DATA_DIRECTORY / f"measurement_v{version}.h5")
    assert (result.catalogs, result.settings["radius"]) == (["mock.npy"], 6)
    assert result.thresholds.tolist() == [-0.1, 0, 0.1]
    assert (result.labels is None) == (version < 3)
    if version == 1:
        assert result.correlation is None
    else:
        assert (result.correlation.method, result.correlation.poles.shape) == ("exact", (1, 2, 3))
    result.save("copy.h5")
    np.testing.assert_equal(*map(dataclasses.asdict, (Measurement.load("copy.h5"), result)))
    with h5py.File("copy.h5", "r+") as file:
        file.attrs["format_version"] = 4
    with pytest.raises(ValueError, match=r"version is 4.*upgrade jaxmf"):
        Measurement.load("copy.h5")
