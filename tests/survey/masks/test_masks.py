import healpy
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits

from jaxmf.survey import HealpixMask, direction, read_mask

NSIDE = 32


@pytest.fixture
def ring_map():
    ra, dec = healpy.pix2ang(NSIDE, np.arange(12 * NSIDE**2), lonlat=True)
    return np.where((dec > 10) & (ra < 200), 0.5 + ra / 400, 0)


@pytest.fixture
def points(rng):
    return rng.uniform(-360, 720, 2000), np.rad2deg(np.arcsin(rng.uniform(-1, 1, 2000)))


@pytest.mark.parametrize(
    ("name", "nested", "fill_value", "partial"),
    [
        ("ring.fits", False, 0, False),
        ("nested.fits.gz", True, np.nan, False),
        ("unseen.fits", False, healpy.UNSEEN, False),
        ("partial.fits", True, healpy.UNSEEN, True),
    ],
)
def test_all_fits_layouts_give_the_same_completeness(
    tmp_path, ring_map, points, name, nested, fill_value, partial
):
    values = np.where(ring_map > 0, ring_map, fill_value)
    values = values[healpy.nest2ring(NSIDE, np.arange(values.size))] if nested else values
    healpy.write_map(tmp_path / name, values, nest=nested, partial=partial, dtype=float)
    mask = read_mask(tmp_path / name)
    expected = ring_map[healpy.ang2pix(NSIDE, *points, lonlat=True)]
    np.testing.assert_allclose(mask.completeness(*points), expected, rtol=1e-6)
    assert mask.area() == pytest.approx(200 * np.rad2deg(1 - np.sin(np.deg2rad(10))), rel=0.02)


def test_map_with_the_wrong_ordering_is_rejected(tmp_path, ring_map):
    healpy.write_map(tmp_path / "map.fits", healpy.reorder(ring_map, r2n=True), dtype=float)
    with pytest.raises(ValueError, match=r"declared as RING, but .* contiguous only as NESTED"):
        read_mask(tmp_path / "map.fits")
    with pytest.raises(ValueError, match="declared as NESTED"):
        HealpixMask(ring_map, nested=True)
    # Thin stripes and scattered holes are valid in either ordering.
    ra, dec = healpy.pix2ang(NSIDE, np.arange(ring_map.size), lonlat=True)
    for is_inside in ((dec == 0) & (ra % 17 < 14), abs(dec) < 3, np.arange(ra.size) % 97 == 0):
        assert HealpixMask(is_inside).area() == pytest.approx(41253 * is_inside.mean(), rel=1e-4)


def test_galactic_map_is_rotated_to_equatorial_coordinates(tmp_path, ring_map, points):
    healpy.write_map(tmp_path / "galactic.fits", ring_map, coord="G", dtype=float)
    mask, galactic = read_mask(tmp_path / "galactic.fits"), SkyCoord(*points, unit="deg").galactic
    expected = ring_map[healpy.ang2pix(NSIDE, galactic.l.deg, galactic.b.deg, lonlat=True)]
    assert np.isclose(mask.completeness(*points), expected).mean() > 0.998
    vectors, (low, high) = direction(*points)[expected > 0], mask.bounds()
    assert ((vectors >= low) & (vectors <= high)).all()
    np.testing.assert_allclose([vectors.min(axis=0), vectors.max(axis=0)], [low, high], atol=0.2)


@pytest.mark.parametrize(("nside", "nested"), [(NSIDE, True), (12, False)])
def test_pixel_lookup_matches_healpy_including_pixel_edges(rng, nside, nested):
    mask = HealpixMask(rng.random(12 * nside**2), nested=nested)
    lattice = np.mgrid[-9:10, -9:10, -9:10].reshape(3, -1).T
    vectors = np.concatenate([lattice[lattice.any(axis=1)], rng.normal(size=(9000, 3))])
    expected = mask.values[healpy.vec2pix(nside, *vectors.T, nest=nested)]
    np.testing.assert_array_equal(mask.towards(vectors), expected)
    # This avoids dec = 0 and 30, where four pixels meet and rounding decides the result.
    meridians = np.mgrid[-360:721:45, -90:91:36].reshape(2, -1)
    ra, dec = np.hstack([meridians, rng.uniform([-720, -90], [720, 90], (9000, 2)).T])
    expected = mask.values[healpy.ang2pix(nside, ra, dec, nest=nested, lonlat=True)]
    np.testing.assert_array_equal(mask.completeness(ra, dec), expected)


def test_cover_contains_the_footprint_of_a_rotated_map(ring_map, points):
    mask = HealpixMask(ring_map, frame="G")
    cover, vectors = mask.cover(), direction(*points)[mask.completeness(*points) > 0]
    assert np.isin(healpy.vec2pix(2 ** cover.orders[0], *vectors.T, nest=True), cover.pixels).all()
    assert mask.area() < cover.area < 1.4 * mask.area()


def test_survey_masks_have_the_reference_areas(reference_data):
    sdss = read_mask(reference_data / "data/sdss_dr7/footprint_n256.fits.gz")
    assert sdss.area() == pytest.approx(7553, abs=1)
    north = read_mask(reference_data / "data/masks/CMASS_North_completeness_n128.fits.gz")
    assert north.area(0.9) == pytest.approx(6408, abs=1)


def test_ambiguous_or_invalid_maps_are_rejected(tmp_path, ring_map):
    path = tmp_path / "map.fits"
    healpy.write_map(path, [ring_map, ring_map], dtype=float)
    with pytest.raises(ValueError, match="contains 2 maps"):
        read_mask(path)
    fits.delval(path, "ORDERING", ext=1)
    with pytest.raises(ValueError, match=r"map.fits.*ORDERING"):
        read_mask(path)
    for values, message in (
        (100 * ring_map, "from 0 to 1"),
        (0 * ring_map, "empty"),
        ([1] * 13, "pixels"),
    ):
        with pytest.raises(ValueError, match=message):
            HealpixMask(values)
    with pytest.raises(ValueError, match="dec must be between -90 and 90 degrees, got 120"):
        HealpixMask(ring_map).completeness(10, 120)
