"""Statistics measure along the line of sight that a catalogue records."""

import h5py
import jax
import numpy as np
import pytest
from helpers import DATA_DIRECTORY

import jaxmf
from jaxmf import Catalog, CorrelationStatistic, read_catalog
from jaxmf.mocks import HOD, Halos, populate
from jaxmf.pipeline import MeasureSettings, measure_files
from jaxmf.statistics import pair_counts

SIDE, EDGES = 100.0, [2.0, 6.0, 12.0]
STATISTIC = CorrelationStatistic(EDGES, box_size=SIDE)


@pytest.fixture(scope="module")
def mock():
    """Populate halos whose satellites are displaced along x by redshift-space distortions."""
    rng = np.random.default_rng(0)
    rows = 10 ** rng.uniform(12, 14.3, 500), rng.uniform(0, SIDE, (500, 3)), np.zeros((500, 3))
    halos = Halos(*rows, box_size=SIDE, z=0.5, cosmology=jaxmf.cosmology.abacus())
    hod = HOD(log_m_cut=12.8, log_m1=13.5, sigma=0.1, alpha=1.0, kappa=1.0)
    return populate(halos, hod, jax.random.key(0), los="x").drawn()


@pytest.fixture(scope="module")
def expected(mock):
    """Measure the same galaxies with x and z swapped, and without metadata."""
    vector = np.asarray(STATISTIC(mock.positions[:, ::-1]))
    assert vector[2] > 1 > 0 > STATISTIC(mock.positions)[2]
    return vector


@pytest.mark.long_running
def test_pair_statistics_use_recorded_los(mock, expected):
    np.testing.assert_allclose(STATISTIC(mock), expected, rtol=1e-4)
    actual = jaxmf.correlation_multipoles(mock, EDGES, box_size=SIDE, weights=2 * mock.weights)
    np.testing.assert_allclose(actual.poles.ravel(), expected, rtol=1e-4)
    np.testing.assert_array_equal(
        pair_counts(mock, EDGES, box_size=SIDE).counts,
        pair_counts(mock.positions, EDGES, box_size=SIDE, los="x").counts,
    )


def test_mesh_statistics_use_recorded_los(mock):
    def measure(catalog, **options):
        grid, edges = jaxmf.Grid(8, SIDE), [30.0, 33.0, 36.0]
        power = jaxmf.power_multipoles(catalog, grid, [0.1, 0.2], interlacing=0, **options)
        fast = CorrelationStatistic(np.add(edges, 10), box_size=SIDE, method="fast", **options)
        assert fast.pairs is None
        return np.append(power.poles, fast(catalog))

    np.testing.assert_allclose(measure(mock), measure(mock.positions, los="x"), rtol=1e-5)


def test_conflicting_los_or_survey_geometry_raises(mock):
    grid = jaxmf.Grid(8, SIDE)
    for call in (
        lambda: CorrelationStatistic(EDGES, box_size=SIDE, los="z")(mock),
        lambda: jaxmf.power_multipoles(mock, grid, [0.1, 0.2], los="z"),
        lambda: pair_counts(mock, EDGES, box_size=SIDE, others=Catalog(mock.positions, los="y")),
        lambda: STATISTIC(Catalog.stack([mock, mock.positions])[0]),
    ):
        with pytest.raises(ValueError, match="is in redshift space"):
            call()
    with pytest.raises(ValueError, match="cannot be seen from the origin"):
        jaxmf.power_multipoles(mock, grid, [0.1, 0.2], randoms=mock.positions)


def test_batch_supports_mixed_los_axes(mock):
    def measure(catalog):
        return jaxmf.power_multipoles(catalog, jaxmf.Grid(8, SIDE), [0.1, 0.2], interlacing=0).poles

    along_x = Catalog(mock.positions, los="x", checks=False)
    along_z = Catalog(mock.positions, checks=False)
    catalogs = [along_x, along_z, along_z, along_x]
    actual = jaxmf.measure_batch(measure, catalogs, chunk_size=2, devices=jax.devices()[:1])
    np.testing.assert_allclose(actual, list(map(measure, catalogs)), rtol=1e-3)
    assert abs(actual[0, 1] - actual[1, 1]) > 0.1 * abs(actual[0, 1])


def test_saved_mock_preserves_los_and_box_size(mock, expected, tmp_path):
    mock.save(path := tmp_path / "mock.h5")
    np.testing.assert_allclose(STATISTIC(read_catalog(path)), expected, rtol=1e-4)
    with pytest.raises(ValueError, match="measure them with their own box_size"):
        CorrelationStatistic(EDGES, box_size=1.01 * SIDE)(read_catalog(path))

    options = {"statistic": "correlation", "s_edges": EDGES}
    result = measure_files([path], MeasureSettings(**options))
    np.testing.assert_allclose(result.correlation.poles.ravel(), expected, rtol=1e-4)
    assert result.settings["los"] == "x"
    with pytest.raises(ValueError, match=r"mock\.h5: los is 'y', but the catalogue"):
        measure_files([path], MeasureSettings(**options, los="y"))


def test_format_version_1_infers_los_from_satellites_or_requires_it(mock, tmp_path):
    mock.save(path := tmp_path / "mock.h5")
    with h5py.File(path, "r+") as file:
        del file.attrs["los"]
        file.attrs["format_version"] = 1
    assert read_catalog(path).los == "x"
    with h5py.File(path, "r+") as file:
        file["hosts"][:] = np.arange(mock.capacity)
    with pytest.raises(ValueError, match="records no single line of sight; give los"):
        STATISTIC(read_catalog(path))
    along_x = CorrelationStatistic(EDGES, box_size=SIDE, los="x")
    np.testing.assert_array_equal(along_x(read_catalog(path)), STATISTIC(mock))


def test_format_version_2_is_readable():
    catalog = read_catalog(path := DATA_DIRECTORY / "galaxies_v2.h5")
    assert (catalog.los, catalog.box_size.tolist()) == ("y", [SIDE] * 3)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(catalog.positions, file["positions"])
