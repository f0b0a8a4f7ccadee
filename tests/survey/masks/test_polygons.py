import equinox as eqx
import healpy
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmf import Grid
from jaxmf.survey import (
    Footprint,
    HealpixMask,
    PolygonMask,
    RectangleMask,
    Region,
    SkyCatalog,
    direction,
    read_mask,
)

ARCSECOND = 1 / 3600
FULL_SKY_AREA = 4 * np.pi * np.rad2deg(1) ** 2


def find_first_polygon(mask, vectors):
    """Return the index of the first polygon that contains each vector, by testing every cap."""
    indices = np.full(len(vectors), -1)
    for row, caps in reversed(list(enumerate(np.split(mask.caps, np.cumsum(mask.counts)[:-1])))):
        d, cm = 1 - caps[:, :3] @ vectors.T, caps[:, 3:]
        indices[np.where(cm < 0, d > -cm, d < cm).all(axis=0)] = row
    return indices


def assert_matches_brute_force(mask, vectors):
    ra, dec = healpy.vec2ang(vectors, lonlat=True)
    rows = find_first_polygon(mask, direction(ra, dec))
    assert np.mean(rows >= 0) > 0.02
    np.testing.assert_array_equal(mask.polygon_id(ra, dec), np.append(mask.ids, -1)[rows])
    np.testing.assert_array_equal(mask.completeness(ra, dec), np.append(mask.weights, 0)[rows])


def sample_directions(rng, count):
    return direction(rng.uniform(0, 360, count), np.rad2deg(np.arcsin(rng.uniform(-1, 1, count))))


@pytest.fixture(scope="module")
def overlapping_polygons():
    """Return overlapping polygons with caps of all sizes and both signs."""
    rng = np.random.default_rng(0)
    counts = rng.integers(3, 7, 30)
    caps = np.column_stack([sample_directions(rng, counts.sum()), rng.uniform(-2, 2, counts.sum())])
    return PolygonMask(caps, counts, rng.choice([0, 0.8, 0.9, 1], 30), rng.permutation(99)[:30])


@pytest.fixture(scope="module")
def holes():
    rng = np.random.default_rng(1)
    return PolygonMask.circles(*healpy.vec2ang(sample_directions(rng, 40), lonlat=True), 8.0)


def test_first_overlapping_polygon_takes_precedence(overlapping_polygons, rng):
    assert_matches_brute_force(overlapping_polygons, sample_directions(rng, 16_000))
    # A polygon with no caps, or a cap with cm = 2, is the full sky; cm = 0 or -2 is empty.
    caps = [[0, 0, 1, 0], [0, 0, 1, -2], [1, 0, 0, 0.5], [0, 1, 0, 2]]
    assert_matches_brute_force(PolygonMask(caps, [1, 1, 2, 0, 0]), sample_directions(rng, 2000))


@pytest.mark.parametrize("name", ["DR12.BOSS", "DR14.LRG_N"])
@pytest.mark.optimized
def test_survey_masks_match_pymangle(reference_data, name):
    mask = read_mask(reference_data / f"data/masks/{name}.ply.gz")
    expected = np.load(reference_data / f"reference/mangle_{name}.npz")
    points = expected["ra"], expected["dec"]
    np.testing.assert_array_equal(mask.polygon_id(*points), expected["polygon"])
    np.testing.assert_array_equal(np.float32(mask.completeness(*points)), expected["weight"])
    if name == "DR12.BOSS":
        assert mask.area() == pytest.approx(10_338, abs=0.5)


@pytest.mark.long_running
def test_sdss_window_with_holes_matches_brute_force(reference_data, rng):
    window, holes = (
        read_mask(reference_data / f"data/masks/{name}.dr4plussafe0.slice.ply.gz")
        for name in ("window", "holes")
    )
    assert window.area() == pytest.approx(185.15, abs=0.01)
    near_holes = PolygonMask.union([holes]).cover().sample_directions(2000, rng)
    vectors = np.concatenate([window.cover().sample_directions(2000, rng), near_holes])
    weights = np.append(window.weights, 0)[find_first_polygon(window, vectors)]
    is_vetoed = find_first_polygon(holes, vectors) >= 0
    assert np.count_nonzero(weights[is_vetoed]) > 100
    np.testing.assert_array_equal(window.towards(vectors), weights)
    actual = Footprint(window, [holes], 0.9).towards(vectors)
    np.testing.assert_array_equal(actual, weights * (weights > 0.9) * ~is_vetoed)


@pytest.mark.parametrize(
    "name", ["polygon.fits", "polygon_no_id.fits", "polygon_one_cap.fits", "polygon.ply"]
)
def test_pydl_polygons_match_brute_force(reference_data, name, rng):
    mask = read_mask(reference_data / "data/masks/pydl" / name)
    assert_matches_brute_force(mask, mask.cover(-1).sample_directions(4000, rng))


@pytest.mark.parametrize(
    ("ra", "dec"), [((20, 70), (-10, 35)), ((300, 60), (0, 90)), ((-200, 90), (-90, -5))]
)
def test_rectangle_has_half_open_limits_and_exact_area(ra, dec):
    """The coordinates are integer degrees, so that many points lie exactly on the limits."""
    mask, (x, y) = RectangleMask(ra, dec), np.mgrid[0:360:5, -85:90:5]
    width = (ra[1] - ra[0]) % 360
    is_inside = ((x - ra[0]) % 360 < width) & (y >= dec[0]) & (y < dec[1])
    np.testing.assert_array_equal(mask.completeness(x, y), is_inside)
    assert mask.area() == pytest.approx(
        FULL_SKY_AREA * width / 720 * np.ptp(np.sin(np.deg2rad(dec)))
    )
    vectors, (low, high) = direction(x, y)[is_inside], mask.bounds()
    assert ((vectors >= low) & (vectors <= high)).all()
    np.testing.assert_allclose([vectors.min(axis=0), vectors.max(axis=0)], [low, high], atol=0.12)


def test_shared_edge_of_adjacent_polygons_has_no_gap():
    hemispheres = PolygonMask([[0, 1, 0, 1], [0, -1, 0, 1]], [1, 1])
    assert hemispheres.towards([[1, 0, 0], [-3, 0, 2], [0, 0, 1]]).tolist() == [1, 1, 1]


@pytest.mark.long_running
def test_footprint_combines_cut_limits_and_vetoes(overlapping_polygons, holes, rng):
    vectors, limits = sample_directions(rng, 16_000), RectangleMask((200, 100), (-50, 80))
    weighted_holes = PolygonMask(holes.caps[:20], holes.counts[:20], [0, -1, 7, 0] * 5)
    other_holes = PolygonMask(holes.caps[20:], holes.counts[20:])
    footprint = Footprint(overlapping_polygons, [weighted_holes, other_holes], 0.8, within=limits)
    unvetoed = overlapping_polygons.towards(vectors)
    unvetoed *= (unvetoed > 0.8) * limits.towards(vectors)
    expected = unvetoed * (find_first_polygon(holes, vectors) < 0)
    np.testing.assert_array_equal(footprint.towards(vectors), expected)
    assert footprint.area() == pytest.approx(FULL_SKY_AREA * np.mean(expected > 0), rel=0.06)
    low, high = footprint.bounds()
    assert ((vectors[expected > 0] >= low) & (vectors[expected > 0] <= high)).all()

    nested = Footprint(Footprint(overlapping_polygons, holes), min_completeness=0.8, within=limits)
    np.testing.assert_array_equal(nested.without_vetoes.towards(vectors), unvetoed)

    ra, dec = footprint.draw_randoms(5000)
    assert len(ra) == 5000
    assert footprint.completeness(ra, dec).min() > 0.8
    mean = direction(ra, dec).mean(axis=0)
    np.testing.assert_allclose(mean, vectors[expected > 0].mean(axis=0), atol=0.06)


@pytest.mark.optimized
def test_areas_of_disc_and_annulus_match_analytic_values():
    def compute_disc_area(radius):
        return FULL_SKY_AREA * np.sin(np.deg2rad(radius) / 2) ** 2

    duplicated = PolygonMask.circles(40, 20, [ARCSECOND, ARCSECOND])
    assert duplicated.area() == pytest.approx(compute_disc_area(ARCSECOND), rel=1e-3)
    annulus = Footprint(PolygonMask.circles(40, 20, 10), PolygonMask.circles(41, 22, 3))
    assert annulus.area() == pytest.approx(compute_disc_area(10) - compute_disc_area(3), rel=1e-4)


def test_lookup_supports_jit_vmap_and_grad(overlapping_polygons, holes, rng):
    footprint = Footprint(overlapping_polygons, holes, 0.8)
    vectors = np.float32(sample_directions(rng, 3000) * 10 ** rng.uniform(-30, 30, (3000, 1)))
    expected = np.float32(footprint.towards(vectors))
    vectors[:3], expected[:3] = [[np.nan, 0, 1], [0, 0, 0], [np.inf, 1, 0]], 0

    def compute_total(scale, vectors, lookup):
        values = jax.vmap(lookup)(scale * vectors)
        return scale * values.sum(), values

    compute_gradient = jax.jit(jax.grad(compute_total, has_aux=True))
    gradient, actual = compute_gradient(1.0, vectors.reshape(3, -1, 3), footprint.lookup)
    np.testing.assert_array_equal(actual.ravel(), expected)
    assert gradient == pytest.approx(expected.sum(), rel=1e-5)
    assert "callback" not in compute_gradient.lower(1.0, vectors[None], footprint.lookup).as_text()


def test_float32_resolves_edges_to_3e_7_radians(rng):
    for radius in (ARCSECOND, 1, 42, 59, 61, 90, 179.999):
        center = sample_directions(rng, 1)[0]
        mask = PolygonMask.circles(*healpy.vec2ang(center, lonlat=True), radius)
        tangents = np.cross(center, sample_directions(rng, 2000))
        tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
        is_inside = rng.random((2000, 1)) < 0.5
        angles = np.deg2rad(radius) + np.where(is_inside, -3e-7, 3e-7)
        vectors = np.cos(angles) * center[None] + np.sin(angles) * tangents
        np.testing.assert_array_equal(mask.lookup(np.float32(1234 * vectors)), is_inside[:, 0])


def test_lookup_built_during_tracing_is_concrete():
    mask = HealpixMask(np.arange(12) / 12)
    jax.eval_shape(lambda vectors: mask.lookup(vectors), jnp.ones((5, 3)))
    assert np.asarray(mask.lookup.values).shape == (12,)
    assert eqx.filter_eval_shape(mask.lookup, jnp.ones((0, 3))).shape == (0,)


@pytest.fixture(scope="module")
def vetoed_region():
    """Return a region with one large veto, and holes much smaller than a cell that cover 7%."""
    field = RectangleMask((30, 60), (20, 50))
    ra, dec = field.draw_randoms(999)
    radius = np.sqrt(-np.log(0.93) * field.area() / len(ra) / np.pi)
    vetoes = [PolygonMask.circles(ra, dec, radius), PolygonMask.circles(45, 35, 4)]
    return Region((0.02, 0.04), Footprint(field, vetoes))


@pytest.mark.long_running
def test_vetoes_scale_completeness_by_the_unvetoed_cell_fraction(vetoed_region, rng):
    """The field spans the corner where three faces of the cube meet."""
    grid = Grid((16, 18, 18), (96, 90, 90), (18, 20, 15), periodic=False)
    actual, footprint = vetoed_region.completeness_on(grid), vetoed_region.mask
    unvetoed = Region(vetoed_region.z_range, footprint.without_vetoes).completeness_on(grid)
    assert not actual[unvetoed == 0].any()
    assert actual.sum() / unvetoed.sum() == pytest.approx(
        footprint.area() / footprint.mask.area(), abs=0.01
    )
    nodes = grid.origin + np.argwhere(unvetoed) * grid.cell_size
    points = nodes[:, None] + grid.cell_size * rng.uniform(-0.5, 0.5, (len(nodes), 500, 3))
    expected = footprint.towards(points).sum(1) / footprint.mask.towards(points).sum(1)
    assert expected.min() == 0 == actual[unvetoed > 0].min()
    assert np.std(actual[unvetoed > 0] - expected) < 0.02 < 0.2 < np.std(footprint.towards(nodes))


def test_select_accepts_a_subset_mask_and_rejects_a_misaligned_mask(rng):
    ra, dec = rng.uniform(0, 100, 4000), rng.uniform(0, 40, 4000)
    sky = SkyCatalog(ra, dec, np.full(4000, 0.05))
    subset = Region((0, 0.1), RectangleMask((70, 100), (0, 40))).select(sky)
    assert subset.capacity == np.count_nonzero(ra > 70)
    shifted = Region((0, 0.1), RectangleMask((70, 170), (0, 40)))
    with pytest.raises(ValueError, match=r"only 3.% of its galaxies .* leave [67].% of it empty"):
        shifted.select(sky)
    assert shifted.select(sky, checks=False).capacity == subset.capacity


def test_invalid_mask_arguments_are_rejected(overlapping_polygons):
    south = RectangleMask(dec=(-90, 0))
    for call, message in (
        (lambda: PolygonMask([[0, 0, 2, 1]], [1]), "cap 0 is .* unit vector"),
        (lambda: PolygonMask([[0, 0, 1, 1]], [2]), r"shape \(2, 4\)"),
        (lambda: PolygonMask([], []), "one or more polygons"),
        (lambda: PolygonMask([], [0], [np.nan]), r"weights\[0\] is nan"),
        (lambda: PolygonMask([], [0], [95], [7]).completeness(0, 0), "polygon 7 has a weight"),
        (lambda: PolygonMask.circles(0, 0, -1), "radius"),
        (lambda: Region((0, 1), PolygonMask([], [0], [0])), "mask is empty"),
        (lambda: RectangleMask(dec=(30, 10)), "increasing"),
        (lambda: RectangleMask(ra=(5, 5)), "different"),
        (lambda: RectangleMask(ra=(0, 400)), "360 apart"),
        (
            lambda: Footprint(overlapping_polygons, min_completeness=1),
            "empty at min_completeness=1",
        ),
        (lambda: Footprint(south, within=RectangleMask(dec=(9, 90))), "empty within"),
        (lambda: overlapping_polygons.lookup(np.ones((3, 5))), r"shape \(..., 3\)"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
