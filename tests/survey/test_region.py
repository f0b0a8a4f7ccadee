import healpy
import numpy as np
import pytest

from jaxmf import Grid
from jaxmf.survey import Footprint, HealpixMask, PolygonMask, Region, SkyCatalog

Z_RANGE = 0.02, 0.04


def make_banded_mask(**options):
    """Return a float32 map whose completeness is 0.6, 0.8 and 1 in three bands of latitude."""
    longitude, latitude = healpy.pix2ang(16, np.arange(12 * 16**2), lonlat=True)
    values = np.float32([0, 0.6, 0.8, 1])[np.digitize(latitude, [0, 15, 30])]
    return HealpixMask(values * (longitude < 90), **options)


@pytest.mark.parametrize("has_vetoes", [False, True], ids=["no vetoes", "vetoes"])
@pytest.mark.long_running
def test_min_completeness_equals_the_cut_of_a_footprint(has_vetoes, rng):
    mask, vetoes = make_banded_mask(), [PolygonMask.circles(45, 50, 8)] * has_vetoes
    uncut_mask = Footprint(mask, vetoes) if has_vetoes else mask
    actual = Region(Z_RANGE, uncut_mask, min_completeness=0.8)
    expected = Region(Z_RANGE, Footprint(mask, vetoes, min_completeness=0.8))
    assert actual.mask is uncut_mask
    assert expected.footprint is expected.mask
    assert actual.area == expected.area == uncut_mask.area(0.8)

    sky = SkyCatalog(rng.uniform(0, 90, 200), rng.uniform(0, 90, 200), np.full(200, 0.03))
    grid = Grid(12, 132.0, periodic=False)
    for evaluate in (
        lambda region: region.effective_area,
        lambda region: region.bounds,
        lambda region: region.select(sky).positions,
        lambda region: region.draw_randoms(1000, seed=3).positions,
        lambda region: region.completeness_on(grid),
    ):
        np.testing.assert_array_equal(evaluate(actual), evaluate(expected))
    # The cut is exclusive, although float32(0.8) exceeds float64(0.8).
    np.testing.assert_array_equal(actual.draw_randoms(1000).weights, 1)


@pytest.mark.parametrize("frame", ["C", "G"])
def test_invalid_min_completeness_is_rejected(frame):
    for value, message in ((-0.1, "0 or more"), (np.nan, "0 or more"), (1, "mask is empty")):
        with pytest.raises(ValueError, match=message):
            Region(Z_RANGE, make_banded_mask(frame=frame), min_completeness=value)
