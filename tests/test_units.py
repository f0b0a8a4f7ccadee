"""Coordinates in other units are converted or rejected, and small sky fields are accepted."""

import h5py
import numpy as np
import pytest
from astropy import units
from astropy.table import Column
from helpers import DATA_DIRECTORY

import jaxmf
from jaxmf import read_catalog
from jaxmf.pipeline import MeasureSettings, measure_files
from jaxmf.survey import (
    HealpixMask,
    PolygonMask,
    RectangleMask,
    Region,
    SkyCatalog,
    read_sky_catalog,
)

# The sky north of 30 degrees, and that south of 30.
NORTH, SOUTH = (HealpixMask((np.arange(3072) < 736) == north) for north in (True, False))


def make_sky_catalog(rng, ra, dec):
    sines = rng.uniform(*np.sin(np.deg2rad(dec)), 3000)
    return SkyCatalog(rng.uniform(*ra, 3000), np.rad2deg(np.arcsin(sines)), np.full(3000, 0.05))


@pytest.mark.parametrize(("mask", "dec"), [(NORTH, (34, 90)), (SOUTH, (-90, 28)), (None, (-9, 60))])
def test_radians_hours_and_cz_are_diagnosed(rng, mask, dec):
    sky, region = make_sky_catalog(rng, (0, 360), dec), Region((0, 0.1), mask)
    assert region.select(sky).capacity == 3000
    for changes, message in (
        ({"ra": np.deg2rad(sky.ra), "dec": np.deg2rad(sky.dec)}, "seems to be in radians"),
        ({"ra": sky.ra / 15}, "seems to be in hours"),
        ({"z": 3e5 * sky.z}, "if they are cz, divide them by c"),
    ):
        with pytest.raises(ValueError, match=message):
            region.select(sky._replace(**changes))
    with pytest.raises(ValueError, match="near 1500; divide cz by c"):
        Region((1000, 2000), mask).select(sky._replace(z=3e4 * sky.z))


@pytest.mark.parametrize(
    ("ra", "dec"), [((0, 6), (-1.25, 1.25)), ((-1, 1), (-1, 1)), ((0, 24), (-10, 10))]
)
def test_small_fields_near_the_origin_are_accepted_as_degrees(rng, ra, dec):
    assert Region((0, 0.1)).select(make_sky_catalog(rng, ra, dec)).capacity == 3000
    assert Region((0, 0.1), SOUTH).select(make_sky_catalog(rng, ra, dec)).capacity == 3000


@pytest.mark.parametrize(("ra", "dec"), [((110, 260), (0, 60)), ((129, 141), (-2, 3))])
def test_partial_sky_in_radians_is_rejected_without_a_mask(rng, tmp_path, ra, dec):
    for name in ("galaxies", "randoms"):
        sky = make_sky_catalog(rng, ra, dec)
        np.save(tmp_path / name, np.column_stack([*np.deg2rad(sky[:2]), sky.z]))
    settings = MeasureSettings(radius=10, z_range=(0, 0.1), randoms=str(tmp_path / "randoms.npy"))
    with pytest.raises(ValueError, match="seems to be in radians"):
        measure_files([tmp_path / "galaxies.npy"], settings)
    # The same values are accepted as degrees if a mask or a unit confirms it.
    small_field = SkyCatalog(*np.deg2rad(sky[:2]), sky.z)
    assert (
        Region((0, 0.1), RectangleMask(*np.deg2rad([ra, dec]))).select(small_field).capacity == 3000
    )
    assert (
        Region((0, 0.1)).select(small_field._replace(ra=small_field.ra * units.deg)).capacity
        == 3000
    )


@pytest.mark.parametrize(
    "attach_unit",
    [
        lambda degrees: (degrees * units.deg).to("rad"),
        lambda degrees: (degrees * units.deg).to("hourangle"),
        lambda degrees: Column(np.deg2rad(degrees), unit="radians"),
    ],
)
def test_astropy_angles_are_converted(rng, attach_unit):
    sky, region = make_sky_catalog(rng, (129, 141), (-2, 3)), Region((0, 0.1))
    ra, dec = attach_unit(sky.ra), attach_unit(sky.dec)
    actual = region.select(SkyCatalog(ra, dec, sky.z)).positions
    np.testing.assert_allclose(actual, region.select(sky).positions, atol=1e-9)
    for make_mask, arguments in (
        (RectangleMask, ([130, 135], [0, 2])),
        (PolygonMask.circles, ([135], [0], [2])),
    ):
        expected = make_mask(*arguments).completeness(sky.ra, sky.dec)
        assert 0.1 < expected.mean() < 0.9
        mask = make_mask(*(attach_unit(np.array(values)) for values in arguments))
        np.testing.assert_array_equal(mask.completeness(ra, dec), expected)


def test_other_astropy_quantities_are_converted_or_rejected(rng):
    from astropy.cosmology.units import littleh

    rows = rng.uniform(0, 100, (50, 3))
    positions, velocities = 1e3 * rows * units.kpc / littleh, 1e3 * rows * units.m / units.s
    box = jaxmf.Snapshot(positions, velocities, box_size=100, cosmology=None)
    np.testing.assert_allclose([box.positions, box.velocities], [rows, rows])
    np.testing.assert_allclose(jaxmf.Catalog(Column(rows, unit="Mpc/h")).positions, rows)
    with pytest.raises(ValueError, match="positions has the unit 'Mpc'; convert it to Mpc/h"):
        jaxmf.Catalog(rows * units.Mpc)
    with pytest.raises(ValueError, match="z has the unit 'km / s'"):
        Region((0, 0.1)).select(SkyCatalog([1.0], [1.0], [0.05] * units.km / units.s))


@pytest.mark.parametrize(
    ("header", "ra", "dec"),
    [
        ("ra [rad],dec (Radians),z", 180 / np.pi, 90 / np.pi),
        ("RA [h],Dec [deg],z []", 15, 0.5),
        ("ra,dec,z,err ra [arcsec],d-dec (arcsec)", 1, 0.5),
        ("RA(2000),DEC(J2000),z(0)", 1, 0.5),
    ],
)
def test_angles_are_converted_from_text_header_units(tmp_path, header, ra, dec):
    (tmp_path / "sky.csv").write_text(f"{header}\n1,0.5,0.1{',7' * (header.count(',') - 2)}\n")
    np.testing.assert_allclose(read_sky_catalog(tmp_path / "sky.csv"), [[ra], [dec], [0.1], [1]])


def test_read_catalog_validates_positions_against_box_size(tmp_path, rng):
    np.save(path := tmp_path / "a.npy", rng.uniform(0, 500, (1000, 3)))
    assert read_catalog(path, box_size=500).capacity == 1000
    for unit_ratio in (1e-3, 0.67, 1 / 0.67, 500):
        with pytest.raises(ValueError, match="check the units and the box size"):
            read_catalog(path, box_size=500 * unit_ratio)


def test_saved_mock_is_rejected_for_a_slightly_different_box_size():
    with h5py.File(path := DATA_DIRECTORY / "galaxies_v1.h5") as file:
        sides, count = file.attrs["box_size"], len(file["positions"])
    assert read_catalog(path, box_size=sides).capacity == count
    with pytest.raises(ValueError, match="measure it with its own box size"):
        read_catalog(path, box_size=1.005 * sides)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_position_arrays_in_wrong_units_are_rejected(unit, rng):
    positions, grid = unit * rng.uniform(0, 1000, (300, 3)), jaxmf.Grid(16, 1000.0)
    statistic = jaxmf.MinkowskiStatistic(jaxmf.Box(grid, 150.0), [0.0])
    for measure in (
        lambda: jaxmf.density_contrast(positions, grid, 150.0),
        lambda: jaxmf.power_multipoles(positions, grid, [0.01, 0.02]),
        lambda: jaxmf.correlation_multipoles(positions, [10, 20], box_size=1000),
        lambda: statistic(positions),
        lambda: jaxmf.measure_batch(jaxmf.JointStatistic(statistic), [positions]),
    ):
        with pytest.raises(ValueError, match="times the box; check the units"):
            measure()
