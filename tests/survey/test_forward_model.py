import equinox as eqx
import healpy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import KDTree

import jaxmf
from jaxmf.cosmology import EMULATOR_COSMOLOGIES, abacus
from jaxmf.mocks import HOD, Halos, populate
from jaxmf.survey import (
    Cuboid,
    Footprint,
    HealpixMask,
    PolygonMask,
    RedshiftShells,
    Region,
    Survey,
    read_mask,
)

KEY, BOX_SIZE, ROW_COUNT, DENSITY = jax.random.key(0), 400.0, 2**17, 1e-3
THRESHOLDS, TRUE_COSMOLOGY = np.linspace(-0.2, 0.2, 5), abacus("c002")


def make_box(
    seed=0, velocity_dispersion=300.0, box_size=BOX_SIZE, cosmology=TRUE_COSMOLOGY, **options
):
    rng = np.random.default_rng(seed)
    positions = np.float32(rng.uniform(0, box_size, (ROW_COUNT, 3)))
    velocities = np.float32(rng.normal(0, velocity_dispersion, (ROW_COUNT, 3)))
    return jaxmf.Snapshot(positions, velocities, box_size=box_size, cosmology=cosmology, **options)


@pytest.fixture(scope="module")
def region():
    """Return a region with one hole, and a completeness of 0.7 in its northern half."""
    ra, dec = healpy.pix2ang(64, np.arange(12 * 64**2), lonlat=True)
    values = np.where(dec > 20, 0.7, 1.0) * ((abs(ra - 150) < 30) & (abs(dec - 20) < 20))
    return Region((0.06, 0.1), Footprint(HealpixMask(values), PolygonMask.circles(150, 10, 4.0)))


@pytest.fixture(scope="module")
def survey(region):
    options = {"radius": 12.0, "cell_size": 5.5, "shell_width": 0.005, "softness": 0.05}
    return Survey(
        region, THRESHOLDS, number_density=DENSITY, correlation=False, rotations=2, **options
    )


@pytest.mark.parametrize(
    ("lattice", "turns", "sides"),
    [
        (((1, 1, 0), (0, 1, 0), (0, 0, 1)), 0, (2**0.5, 2**-0.5, 1)),
        (((1, 1, 1), (1, 0, 0), (0, 1, 0)), 1, (3**0.5, (2 / 3) ** 0.5, 2**-0.5)),
        (((2, 1, 0), (1, 0, 1), (1, 0, 0)), 2, (5**0.5, 1.2**0.5, 6**-0.5)),
    ],
)
def test_remapping_is_bijective_and_preserves_separations(lattice, turns, sides, rng):
    cuboid, points = Cuboid(100.0, lattice, turns), rng.uniform(-50, 50, (4000, 3))
    np.testing.assert_allclose(cuboid.sides, 100 * np.array(sides), rtol=1e-6)
    positions = np.asarray(cuboid.remap(points))
    assert ((positions > -1e-4) & (positions < np.asarray(cuboid.sides) + 1e-4)).all()
    # Displacements are multiples of the box, so the map is injective; and it fills the cuboid.
    image_indices = (positions @ np.asarray(cuboid.axes) - points) / 100
    np.testing.assert_allclose(image_indices, np.round(image_indices), atol=1e-5)
    counts = np.histogramdd(positions / np.asarray(cuboid.sides), 2, [(0, 1)] * 3)[0]
    np.testing.assert_allclose(counts, 500, atol=90)

    displacements = rng.normal(0, 0.1, points.shape)
    rotated = cuboid.rotate(displacements)
    errors = np.abs(cuboid.remap(points + displacements) - positions - rotated).max(axis=1)
    is_near_face = np.minimum(positions, np.asarray(cuboid.sides) - positions).min(axis=1) < 0.8
    assert (np.asarray(errors)[~is_near_face] < 1e-4).all()
    np.testing.assert_allclose(*np.linalg.norm([displacements, rotated], axis=2), rtol=1e-5)


@pytest.mark.long_running
def test_cut_sky_mock_matches_a_stepwise_reference(survey, region):
    """The reference repeats each step separately, in float64."""
    galaxies, transform = make_box(), survey.observers[0]
    cuboid = Cuboid(BOX_SIZE, turns=1)
    observer_position = np.asarray(transform.compute_observer_position(TRUE_COSMOLOGY, cuboid)[0])
    positions = np.asarray(cuboid.remap(galaxies.positions), float) - observer_position
    distances = np.linalg.norm(positions, axis=1)
    velocities = np.asarray(cuboid.rotate(galaxies.velocities))
    radial_velocities = np.sum(velocities * positions, axis=1) / distances
    true_z = np.asarray(TRUE_COSMOLOGY.redshift_at(distances), float)
    z = (1 + true_z) * (1 + radial_velocities / 299792.458) - 1
    angles = jaxmf.survey.sky.compute_angles(positions @ np.asarray(transform.placement.rotation))
    expected = region.select(jaxmf.survey.SkyCatalog(*angles, z), checks=False).positions

    mock = survey.observe(galaxies, KEY, rotation=1)
    actual = np.asarray(mock.positions)[np.asarray(mock.weights) == 1]
    errors, rows = KDTree(expected).query(actual)
    assert np.mean(errors < 2e-3) > 0.999
    assert len(set(rows)) == len(rows)
    # Each shell has the target density, and the galaxies follow the completeness.
    np.testing.assert_allclose(transform.shells.densities(mock), DENSITY, rtol=0.015)
    incomplete_fractions = [
        np.mean(region.mask.towards(points) < 1) for points in (actual, expected)
    ]
    odds = [fraction / (1 - fraction) for fraction in incomplete_fractions]
    assert odds[0] / odds[1] == pytest.approx(0.7, abs=0.08)
    assert region.effective_area == pytest.approx(
        region.area * (1 - 0.3 * incomplete_fractions[1]), rel=0.01
    )

    # The observable volume, including the margin, lies inside the cuboid.
    directions = region.draw_randoms(2000).positions
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    directions = directions @ np.asarray(transform.placement.rotation).T
    distance_range = TRUE_COSMOLOGY.comoving_distance(np.array(region.z_range))
    for distance in distance_range + np.array([-30, 30]):
        boundary = float(distance) * directions + observer_position
        assert ((boundary > 0) & (boundary < np.asarray(cuboid.sides))).all()


@pytest.mark.long_running
def test_data_vector_is_the_mean_over_rotations_and_compiles_once(survey, region, compilations):
    vector, statistic = survey(make_box(), KEY), survey.statistics[0]
    mocks = [survey.observe(make_box(), KEY, rotation=rotation) for rotation in (0, 1)]
    mock_vectors = np.array([statistic(mock) for mock in mocks])
    np.testing.assert_allclose(vector, mock_vectors.mean(axis=0), rtol=1e-4, atol=1e-9)
    assert not np.allclose(*mock_vectors, rtol=1e-2)
    assert len(survey.labels) == len(vector) == sum(survey.lengths)
    # `measure` gives a similar vector from sky coordinates, at a slightly lower density.
    sparser_survey = eqx.tree_at(
        lambda s: s.observers[0].number_density, survey, np.array(0.97 * DENSITY)
    )
    np.testing.assert_allclose(
        sparser_survey.measure(region.to_sky(mocks[0]))[:5], mock_vectors[0, :5], atol=0.05
    )

    compilations.clear()
    other_box = make_box(1, box_size=410.0, cosmology=abacus("c001"))
    second = survey(other_box, KEY)
    assert not compilations
    batch = jaxmf.measure_batch(
        survey, [make_box(), other_box], chunk_size=2, devices=jax.devices()[:1]
    )
    np.testing.assert_allclose(batch, [vector, second], rtol=1e-3, atol=1e-8)


@pytest.mark.optimized
def test_hod_gradients_propagate_through_downsampling(survey):
    """Differentiate the galaxy count, which is fixed, and the close pairs, which satellites add."""
    snapshot = make_box(2)
    halos = Halos(
        np.full(ROW_COUNT, 1e13),
        snapshot.positions,
        snapshot.velocities,
        box_size=BOX_SIZE,
        z=0.08,
        cosmology=TRUE_COSMOLOGY,
    ).allow_truncation()
    hod = HOD(log_m_cut=12.0, log_m1=13.3, sigma=0.1, alpha=1.0, kappa=0.0, f_ic=0.8, alpha_s=0)

    def count_galaxies_and_pairs(log_m1, survey, halos, key):
        galaxies = populate(halos, hod.replace(log_m1=log_m1), key, capacity=2 * ROW_COUNT)
        mock = survey.observe(galaxies, key)
        # The cells are so small that nearly all pairs within a cell belong to one halo.
        cells = tuple((jnp.floor(jnp.nan_to_num(mock.positions) / 2).astype(int) % 128).T)
        cell_counts = jnp.zeros((128,) * 3).at[cells].add(mock.weights)[cells]
        return jnp.stack([mock.weights.sum(), jnp.sum(mock.weights * cell_counts)])

    @jax.jit
    def compute_jvp(log_m1, *arguments):
        return jax.jvp(lambda x: count_galaxies_and_pairs(x, *arguments), (log_m1,), (1.0,))

    keys = jax.random.split(KEY, 24)
    (upper, _), (_, derivatives), (lower, _) = (
        np.swapaxes([compute_jvp(x, survey, halos, key) for key in keys], 0, 1)
        for x in (13.4, 13.3, 13.2)
    )
    residuals = derivatives - (upper - lower) / 0.2
    tolerance = 4 * residuals.std(axis=0) / np.sqrt(len(keys))
    np.testing.assert_array_less(np.abs(residuals.mean(axis=0)), tolerance)
    assert tolerance.max() < 0.4 * abs(derivatives[:, 1].mean())


@pytest.mark.long_running
def test_data_vector_is_differentiable_in_the_velocities(survey):
    galaxies = make_box()

    def compute_entry(scale, survey, galaxies):
        scaled = eqx.tree_at(
            lambda snapshot: snapshot.velocities, galaxies, scale * galaxies.velocities
        )
        vector, has_target_density = survey.with_reached_density(scaled, KEY)
        return vector[7], has_target_density

    compute_value_and_gradient = jax.jit(jax.value_and_grad(compute_entry, has_aux=True))
    (value, has_target_density), gradient = compute_value_and_gradient(1.0, survey, galaxies)
    assert value == pytest.approx(float(survey(galaxies, KEY)[7]), rel=1e-4)
    assert np.isfinite(gradient)
    assert gradient != 0
    assert has_target_density
    (value, has_target_density), _ = compute_value_and_gradient(
        1.0, survey, make_box(box_size=600.0)
    )
    assert np.isnan(value)
    assert not has_target_density


def test_weighted_data_are_downsampled_to_the_target_in_every_shell(region, rng):
    shells, points = RedshiftShells(region, 0.005), region.draw_randoms(2**15)
    # The density decreases with distance, as in a light cone.
    radial_weights = (200 / np.linalg.norm(points.positions, axis=1)) ** 2
    data = jaxmf.Catalog(
        points.positions, points.weights * radial_weights * rng.uniform(1, 1.5, 2**15)
    )
    counts = np.histogram(
        np.linalg.norm(data.positions, axis=1), shells.distances, weights=data.weights
    )
    np.testing.assert_allclose(shells.densities(data), counts[0] / shells.volumes, rtol=1e-3)
    assert shells.volumes.sum() == pytest.approx(region.volume * points.weights.mean(), rel=0.01)

    target = 0.9 * float(shells.densities(data).min())
    downsampled = shells.thin(data, target, KEY)
    np.testing.assert_allclose(shells.densities(downsampled), target, rtol=0.01)
    order = rng.permutation(2**15)
    shuffled = shells.thin(jaxmf.Catalog(data.positions[order], data.weights[order]), target, KEY)
    assert np.mean(shuffled.weights != downsampled.weights[order]) < 1e-4
    with pytest.raises(ValueError, match=r"too few galaxies .* z = 0\.0975"):
        shells.thin(data, 1.3 * target, KEY)


def test_invalid_boxes_raise_errors_that_name_the_cause(survey, region):
    required_size = float(survey.box_size_needed(TRUE_COSMOLOGY)[0])
    assert 200 < required_size < BOX_SIZE
    survey.observe(make_box(box_size=1.001 * required_size))
    with pytest.raises(
        ValueError, match=f"twice; it needs one of {np.ceil(required_size):.0f} Mpc/h"
    ):
        survey.observe(make_box(box_size=0.999 * required_size))
    with pytest.raises(ValueError, match="shells have too few galaxies"):
        survey.observe(make_box(box_size=600.0))
    with pytest.raises(ValueError, match="NaN or infinite"):
        survey.observe(make_box(velocity_dispersion=np.nan))
    with pytest.raises(ValueError, match="too many rows"):
        survey.observe(
            make_box(box_size=required_size * 1.01, weights=np.full(ROW_COUNT, 0.2, np.float32))
        )
    with pytest.raises(ValueError, match="populate the box with no los"):
        survey(make_box(distorted=True))
    with pytest.raises(TypeError, match="Snapshot"):
        survey(make_box().positions)
    with pytest.raises(ValueError, match="determinant"):
        Survey(region, THRESHOLDS, number_density=DENSITY, lattice=np.diag([2, 1, 1]))
    box = make_box()
    with pytest.raises(ValueError, match="check the units and the box size"):
        jaxmf.Snapshot(
            box.positions, box.velocities, box_size=2 * BOX_SIZE, cosmology=TRUE_COSMOLOGY
        )


@pytest.mark.long_running
def test_default_data_vector_uses_one_rotation(survey, region):
    options = {"radius": 12.0, "cell_size": 5.5, "shell_width": 0.005, "softness": 0.05}
    default_survey = Survey(
        region, THRESHOLDS, number_density=DENSITY, correlation=False, **options
    )
    expected = survey.statistics[0](survey.observe(make_box(), KEY))
    np.testing.assert_allclose(default_survey(make_box(), KEY), expected, rtol=1e-4, atol=1e-9)


def test_multiple_redshift_bins_or_repeated_radii_are_rejected(region):
    with pytest.raises(ValueError, match="a Survey for each redshift bin"):
        Survey([region, Region((0.1, 0.15), region.mask)], THRESHOLDS, number_density=DENSITY)
    with pytest.raises(ValueError, match="the radii must differ"):
        Survey(region, THRESHOLDS, number_density=DENSITY, radius=(10, 10, 20))


@pytest.mark.long_running
def test_caps_select_disjoint_volumes_of_the_box(region):
    """The caps are identical, so without a shift they would contain the same galaxies."""
    labelled_box = make_box(weights=1 + np.arange(ROW_COUNT, dtype=np.float32) / ROW_COUNT)
    options = {"radius": 40.0, "correlation": False, "redshift_space": False}
    survey = Survey([region, region], THRESHOLDS, number_density=None, **options)
    for rotation in (0, 2):
        first, second = (
            np.trim_zeros(
                np.unique(survey.observe(labelled_box, cap=cap, rotation=rotation).weights)
            )
            for cap in (0, 1)
        )
        assert len(second) == pytest.approx(len(first), rel=0.1)
        assert len(first) > 5000
        assert len(np.intersect1d(first, second)) < 0.01 * len(first)


def test_box_outside_the_redshift_range_is_rejected(survey):
    for call in (survey, survey.observe):
        with pytest.raises(ValueError, match=r"at z = 2, but the survey covers 0\.06 < z < 0\.1"):
            call(make_box(z=2.0))
    count_galaxies = jax.jit(lambda survey, snapshot: survey.observe(snapshot).weights.sum())
    assert np.isnan(count_galaxies(survey, make_box(z=2.0)))
    assert count_galaxies(survey, make_box(z=0.125)) == survey.observe(make_box()).weights.sum()


def test_galaxies_outside_the_footprint_are_rejected(survey, region):
    statistic, inside = survey.statistics[0], region.draw_randoms(5000)
    low, high = region.bounds
    unselected = jaxmf.Catalog(np.random.default_rng(0).uniform(low, high, (5000, 3)))
    with pytest.raises(ValueError, match="of the galaxies lie outside the survey"):
        statistic(unselected)
    assert np.isfinite(statistic(inside)).all()


def test_figures_show_the_placement_densities_and_footprint(survey, region):
    mock = survey.observe(make_box())
    plots = jaxmf.plots
    line = plots.plot_placement(survey, make_box()).axes[0].lines[0]
    assert 0 < line.get_xdata().min() < line.get_xdata().max() < 2**0.5 * BOX_SIZE
    stairs = plots.plot_densities(survey.observers[0].shells, [mock], ["mock"]).axes[0].patches[0]
    np.testing.assert_allclose(stairs.get_data().values, DENSITY, rtol=0.02)
    plotted_values = plots.plot_footprint(region.mask).axes[0].collections[0].get_array()
    np.testing.assert_allclose(np.unique(plotted_values.compressed()), [0.7, 1])


@pytest.mark.long_running
def test_cmass_caps_fit_the_default_cuboid_and_have_the_published_volumes(reference_data):
    mask_paths = [f"data/masks/CMASS_{cap}_completeness_n128.fits.gz" for cap in ("North", "South")]
    caps = [
        Region((0.45, 0.58), read_mask(reference_data / path), min_completeness=0.5)
        for path in mask_paths
    ]
    options = {"radius": 100.0, "correlation": False}
    survey = Survey(caps, THRESHOLDS, number_density=2.4e-4, **options)
    required_size = np.array(
        [survey.box_size_needed(abacus(name)) for name in EMULATOR_COSMOLOGIES]
    )
    assert 1990 < required_size.max() < 2000
    assert EMULATOR_COSMOLOGIES[required_size[:, 0].argmax()] == "c160"
    assert len(survey.observers[0].shells.z) == 65
    area_ratio = (6912 + 2558) / survey.areas.sum()
    sides = np.cbrt(area_ratio * np.array([survey.volume, survey.effective_volume()]))
    np.testing.assert_array_equal(sides.round(-2), [1200, 900])
    mean = survey.average([np.ones(1), np.zeros(1)])
    np.testing.assert_allclose(mean, caps[0].area / (caps[0].area + caps[1].area), rtol=1e-6)
