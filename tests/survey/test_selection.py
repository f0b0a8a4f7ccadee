import equinox as eqx
import healpy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_curves_close, assert_derivative, compute_relative_error
from scipy import ndimage

import jaxmf
from jaxmf import Catalog, Grid, MinkowskiStatistic
from jaxmf.survey import HealpixMask, Region, Selection, SkyCatalog, read_mask, read_sky_catalog


@pytest.fixture(scope="module")
def region():
    """Return a wedge whose completeness oscillates between 0.7 and 1."""
    ra, dec = healpy.pix2ang(64, np.arange(12 * 64**2), lonlat=True)
    completeness = 0.85 + 0.15 * np.sin(np.deg2rad(12 * ra)) * np.cos(np.deg2rad(9 * dec))
    return Region((0.02, 0.08), HealpixMask(completeness * (dec > 0) * (ra < 120)))


def sample_unclustered_galaxies(region, rng, count):
    """Draw unclustered galaxies beyond the region, downsample them by its mask, and select."""
    ra, dec = rng.uniform(0, 130, count), np.rad2deg(np.arcsin(rng.uniform(-0.1, 1, count)))
    z = np.linspace(0, 0.09, 200)
    z = np.interp(
        rng.uniform(0, 250**3, count), np.asarray(region.cosmology.comoving_distance(z)) ** 3, z
    )
    completeness = region.mask.completeness(ra, dec)
    is_observed = rng.random(count) < np.where(completeness, completeness, 1)
    return region.select(SkyCatalog(ra[is_observed], dec[is_observed], z[is_observed]))


@pytest.mark.parametrize(("name", "divide"), [("corrected", True), ("uncorrected", False)])
@pytest.mark.long_running
def test_sdss_functionals_match_the_reference(reference_data, name, divide):
    reference = np.load(reference_data / "reference/minkowski_sdss_dr7.npz")
    data_directory = reference_data / "data/sdss_dr7"
    region = Region(reference["z_range"], read_mask(data_directory / "footprint_n256.fits.gz"))
    galaxies = region.select(read_sky_catalog(data_directory / "galaxies.fits"))
    selection = Selection.from_region(region, cell_size=2, radius=6, divide=divide)
    assert galaxies.capacity == reference["num_galaxies"]
    assert selection.volume == pytest.approx(8 * reference["num_valid_nodes"], rel=1e-4)
    assert selection.grid.size < 0.7 * reference["shape"].prod()
    actual = MinkowskiStatistic(selection, reference["thresholds"])(galaxies).reshape(4, -1).T
    assert_curves_close(actual, reference[name], [0.003, 0.003, 0.003, 0.02])


@pytest.mark.optimized
def test_masked_fields_give_the_functionals_of_the_periodic_box(region):
    selection = Selection.from_region(region, cell_size=2, radius=5)
    grid = Grid(selection.grid.shape, selection.grid.box_size)
    nu = np.linspace(-3, 3, 13)
    survey, box = (MinkowskiStatistic(g, nu, unit="sigma") for g in (selection, jaxmf.Box(grid, 5)))

    @jax.jit
    def measure_curves(key, survey, box):
        density = jnp.exp(1.2 * jax.random.normal(key, grid.shape))
        contrast = survey.geometry.contrast(density * survey.geometry.completeness)
        return survey.of_field(contrast), box.of_field(box.geometry.contrast(density))

    keys = jax.random.split(jax.random.key(0), 100)
    curves = [measure_curves(keys[n], survey, box) for n in range(len(keys))]
    actual, expected = np.mean(curves, axis=0).reshape(2, 4, -1)
    assert_curves_close(actual.T, expected.T, 0.03)


@pytest.mark.long_running
def test_mask_and_contrast_match_a_scipy_implementation(region, rng):
    galaxies = sample_unclustered_galaxies(region, rng, 20_000)
    for options in ({}, {"divide": False, "absolute_cut": True, "cut": 0.8}):
        selection = Selection.from_region(region, cell_size=6, radius=15, **options)
        completeness = np.asarray(selection.completeness)
        counts = jaxmf.paint(galaxies, selection.grid)
        response, density = (
            ndimage.gaussian_filter(np.asarray(field, float), 2.5, mode="constant", truncate=8)
            for field in (completeness, counts)
        )
        is_valid = response > (0.8 if options else 0.9 * np.median(response[completeness > 0]))
        assert (is_valid != selection.mask).sum() <= 2
        is_valid = np.asarray(selection.mask)
        density = density[is_valid] / (1 if options else response[is_valid])
        np.testing.assert_allclose(
            selection(galaxies)[is_valid], density / density.mean() - 1, atol=1e-5
        )
        assert not selection(galaxies)[~is_valid].any()


def test_grid_is_cropped_to_the_region_and_aligned_with_the_observer(region):
    grid = Selection.from_region(region, cell_size=6, radius=15).grid
    max_distance = region.distance_range[1]
    np.testing.assert_allclose(grid.box_size, np.array([1.5, 1, 1]) * max_distance, atol=10 * 6)
    assert not (grid.origin % 6).any()
    occupied_volume = np.count_nonzero(region.completeness_on(grid)) * 6**3
    assert occupied_volume == pytest.approx(region.volume, rel=0.04)


def test_completeness_cut_excludes_both_galaxies_and_nodes(region, rng):
    cut_region = Region(region.z_range, region.mask, min_completeness=0.9)
    galaxies = sample_unclustered_galaxies(cut_region, rng, 5000)
    assert region.mask.towards(galaxies.positions).min() > 0.9
    grid = Selection.from_region(cut_region, cell_size=6, radius=15).grid
    values = cut_region.completeness_on(grid)
    assert values[values > 0].min() > 0.9


@pytest.mark.long_running
def test_selection_from_randoms_matches_the_selection_from_the_mask(region, rng):
    galaxies = sample_unclustered_galaxies(region, rng, 3000)
    randoms = sample_unclustered_galaxies(region, rng, 600_000)
    from_randoms = Selection.from_randoms(randoms, cell_size=6, radius=15)
    from_mask = Selection(from_randoms.grid, region.completeness_on(from_randoms.grid), 15)
    assert from_randoms.volume == pytest.approx(from_mask.volume, rel=0.05)
    is_valid = np.asarray(from_randoms.mask & from_mask.mask)
    assert (
        compute_relative_error(from_randoms(galaxies)[is_valid], from_mask(galaxies)[is_valid])
        < 0.15
    )

    halved = Catalog(randoms.positions, randoms.weights / 2).padded()
    actual = Selection.from_randoms(halved, cell_size=6, radius=15)(galaxies)
    assert np.mean(np.abs(actual - from_randoms(galaxies)) < 1e-4) > 0.9999
    with pytest.raises(ValueError, match="too few randoms"):
        Selection.from_randoms(galaxies, cell_size=6, radius=15)


@pytest.mark.long_running
def test_gradient_in_the_radius_includes_the_selection(region, rng, float64):
    selection = Selection.from_region(region, cell_size=6, radius=15)
    galaxies = sample_unclustered_galaxies(region, rng, 3000)
    counts = jaxmf.paint(galaxies, selection.grid)
    compute_contrast = jax.jit(lambda radius: selection.at_radius(radius).contrast(counts))
    assert_derivative(compute_contrast, 15.0, rng)
    leaf_gradient = eqx.filter_grad(lambda selection: selection.contrast(counts).std())(selection)
    argument_gradient = jax.grad(lambda radius: compute_contrast(radius).std())(np.array(15.0))
    assert leaf_gradient.radius.sum() == pytest.approx(float(argument_gradient))


def test_at_radius_matches_a_new_selection_eagerly_and_under_jit(region, rng):
    selection = Selection.from_region(region, cell_size=6, radius=15)
    expected = Selection.from_region(region, cell_size=6, radius=25)
    for actual in (selection.at_radius(25), jax.jit(Selection.at_radius)(selection, 25.0)):
        assert (actual.mask != expected.mask).sum() <= 2
        np.testing.assert_allclose(actual.response, expected.response, atol=1e-6)


def test_invalid_region_and_selection_arguments_are_rejected(region):
    selection = Selection.from_region(region, cell_size=6, radius=15)
    for call, message in (
        (lambda: selection([[0, -400, 0]]), "outside the grid"),
        (lambda: region.select(SkyCatalog([10], [10], [15000])), "redshifts range from 15000"),
        (lambda: region.select(SkyCatalog([10], [-10], [0.05])), "inside the mask"),
        (lambda: region.select(SkyCatalog([1, 2], [1, 2], [0.05, np.nan])), "NaN .* row 1"),
        (lambda: selection(SkyCatalog([10], [10], [0.05])), "Region.select"),
        (lambda: Region((0.1, 0.05)), "increasing"),
        (lambda: Region((0, 0.1), region.mask, min_completeness=1), "mask is empty"),
        (lambda: Selection.from_region(region, cell_size=6, radius=5), "too coarse"),
        (lambda: Selection.from_region(region, cell_size=6, radius=15, cut=2), "mask is empty"),
        (
            lambda: Selection.from_region(
                region, cell_size=6, radius=15, cut=0.85, absolute_cut=True
            ),
            "loses most of the volume",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            call()
