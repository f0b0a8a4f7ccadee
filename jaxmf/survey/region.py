"""The volume that a survey covers: a redshift range and an angular footprint."""

import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from jaxmf._backend.arrays import ArrayLike, as_floats, pad_rows, round_up_capacity
from jaxmf.cosmology import Cosmology, abacus
from jaxmf.fields import Catalog, Grid
from jaxmf.fields.catalog import CatalogLike, as_catalog
from jaxmf.survey.masks import AbstractMask, Footprint, HealpixMask
from jaxmf.survey.masks.base import prepare_random_draw
from jaxmf.survey.masks.pixels import FULL_SKY_AREA
from jaxmf.survey.sky import SkyCatalog, compute_angles, direction
from jaxmf.survey.vetoes import apply_vetoes

_GALAXIES_PER_PIXEL = 20  # on average, so that an empty pixel is statistically significant
_MIN_CZ = 100  # km/s; as a redshift, this value is far beyond any galaxy


class Region:
    """A redshift range combined with an angular mask, with the observer at the origin.

    Parameters
    ----------
    z_range
        The minimum and maximum redshift, both exclusive.
    mask
        A `HealpixMask`, a `PolygonMask` or a `Footprint`. The default is the full sky.
    min_completeness
        Directions whose completeness does not exceed this are excluded. The default applies no
        cut, and arXiv:2501.01698 uses 0.9.
    cosmology
        The cosmology that converts redshifts to distances. The default is AbacusSummit's c000.

    Attributes
    ----------
    footprint
        `mask` with the cut at `min_completeness` applied.
    distance_range
        The comoving distances of `z_range`, in Mpc/h.
    """

    def __init__(
        self,
        z_range: ArrayLike,
        mask: AbstractMask | None = None,
        *,
        min_completeness: float = 0.0,
        cosmology: Cosmology | None = None,
    ):
        z_range = np.asarray(z_range, float)
        if z_range.shape != (2,) or not 0 <= z_range[0] < z_range[1]:
            raise ValueError(f"z_range must be two increasing redshifts, got {z_range.tolist()}")
        if not isinstance(mask, AbstractMask | None):
            raise TypeError(
                f"mask must be a mask object, got {type(mask).__name__}; for a file, use "
                "read_mask(path)"
            )
        self.z_range = tuple(z_range.tolist())
        self.mask = mask or HealpixMask(np.ones(12))
        self.min_completeness = min_completeness
        self.footprint = (
            Footprint(self.mask, min_completeness=min_completeness)
            if min_completeness
            else self.mask
        )
        self.cosmology = cosmology or abacus("c000")
        if not self.area > 0:
            raise ValueError(f"the mask is empty at min_completeness={min_completeness}")
        self.distance_range = self.distances(z_range)

    @property
    def area(self) -> float:
        """The area of the footprint, in square degrees."""
        return self.footprint.area()

    @functools.cached_property
    def effective_area(self) -> float:
        """The area multiplied by its mean completeness, in square degrees."""
        directions = self.footprint.cover().sample_directions(2**20, np.random.default_rng(0))
        completeness = self.footprint.towards(directions)
        return self.area * float(completeness[completeness > 0].mean(dtype=float))

    @property
    def volume(self) -> float:
        """The comoving volume, in (Mpc/h)^3."""
        steradians = self.area * np.deg2rad(1) ** 2
        return float(steradians / 3 * np.diff(self.distance_range**3)[0])

    @property
    def bounds(self) -> Float[np.ndarray, "2 3"]:
        """The lower and upper corners of a bounding box of the region, in Mpc/h."""
        corners = np.multiply.outer(self.distance_range, self.footprint.bounds())
        return np.stack([corners.min(axis=(0, 1)), corners.max(axis=(0, 1))])

    def select(self, sky: SkyCatalog, *, checks: bool = True) -> Catalog:
        """Return the objects inside the region, at their Cartesian positions in Mpc/h.

        The mask may select any part of the catalogue, such as one galactic cap.

        Parameters
        ----------
        sky
            The galaxies or randoms. Rows of weight 0 are dropped.
        checks
            Whether to raise `ValueError` if the mask excludes most of the catalogue while the
            catalogue leaves over a quarter of the mask empty, or if the coordinates are plausible
            only as radians, hours or cz.
        """
        columns = map(as_floats, sky[:3], ("ra", "dec", "z"), ("deg", "deg", None))
        ra, dec, z = (np.asarray(column, float) for column in columns)
        weights = np.ones_like(z) if sky.weights is None else as_floats(sky.weights, "weights")
        if z.ndim != 1 or not ra.shape == dec.shape == z.shape == weights.shape:
            raise ValueError(
                "ra, dec, z and weights must be one-dimensional and of equal length, got shapes "
                f"{ra.shape}, {dec.shape}, {z.shape} and {weights.shape}"
            )
        Catalog(np.stack([ra, dec, z], axis=1), weights).require_finite()

        z_min, z_max = self.z_range
        rows = np.flatnonzero((z > z_min) & (z < z_max) & (np.asarray(weights) != 0))
        if not rows.size:
            raise ValueError(
                f"no galaxy has {z_min:g} < z < {z_max:g}; the redshifts range from "
                f"{np.nanmin(z):g} to {np.nanmax(z):g}"
                + ("; if they are cz, divide them by c" if np.nanmedian(z) > _MIN_CZ else "")
            )
        if checks:
            if (median_z := np.median(z[rows])) > _MIN_CZ:
                raise ValueError(f"the redshifts z are near {median_z:g}; divide cz by c")
            if getattr(sky.ra, "unit", None) is None:
                self._require_degrees(ra[rows], dec[rows])
        vectors = np.asarray(direction(ra[rows], dec[rows]))
        is_inside = self.footprint.towards(vectors) > 0
        if not is_inside.any():
            raise ValueError(
                "no galaxy lies inside the mask; check that ra and dec are equatorial degrees"
            )
        if checks and (inside_fraction := is_inside.mean()) < 0.5:
            empty_fraction = self._estimate_empty_fraction(vectors)
            if empty_fraction > 0.25:
                raise ValueError(
                    f"only {inside_fraction:.0%} of its galaxies lie inside the mask, and they "
                    f"leave {empty_fraction:.0%} of it empty; check the mask, and that ra and dec "
                    "are equatorial degrees"
                )
        positions = vectors[is_inside] * self.distances(z[rows[is_inside]])[:, None]
        return Catalog(positions, np.asarray(weights)[rows[is_inside]])

    def to_sky(self, galaxies: CatalogLike) -> SkyCatalog:
        """Convert Cartesian positions to ra, dec and redshift, which inverts `select`.

        Parameters
        ----------
        galaxies
            Positions in Mpc/h, or a `Catalog`. Rows of weight 0 are dropped.
        """
        catalog = as_catalog(galaxies)
        catalog.require_finite()
        has_weight = np.asarray(catalog.weights) != 0
        positions = np.asarray(catalog.positions, float)[has_weight]
        z = _evaluate_padded(self.cosmology.redshift_at, np.linalg.norm(positions, axis=1))
        return SkyCatalog(*compute_angles(positions), z, np.asarray(catalog.weights)[has_weight])

    def draw_randoms(self, count: float, seed: int = 0) -> Catalog:
        """Draw Cartesian points of uniform density in the region, weighted by the completeness.

        Parameters
        ----------
        count
            The number of points, which is rounded to an integer.
        seed
            The seed of NumPy's random generator.
        """
        count, rng = prepare_random_draw(count, seed)
        (low, high), (min_distance, max_distance) = self.bounds, self.distance_range
        accepted_count, batches = 0, []
        while accepted_count < count:
            points = rng.uniform(low, high, (2**18, 3))
            distances = np.linalg.norm(points, axis=1)
            points = points[(distances > min_distance) & (distances < max_distance)]
            completeness = self.footprint.towards(points)
            batches.append(np.column_stack([points, completeness])[completeness > 0])
            accepted_count += len(batches[-1])
        table = np.concatenate(batches)[:count]
        return Catalog(table[:, :3], table[:, 3])

    def completeness_on(self, grid: Grid) -> Float[np.ndarray, "x y z"]:
        """Return the completeness at each node of a grid, which is 0 outside the region.

        Vetoes lower it by the fraction of the node's cell that they cover.

        Parameters
        ----------
        grid
            The grid, in Cartesian coordinates with the observer at the origin.
        """
        origin, cell_size = np.asarray(grid.origin), np.asarray(grid.cell_size)
        x, y, z = coordinates = [
            origin[axis] + cell_size[axis] * np.arange(side) for axis, side in enumerate(grid.shape)
        ]
        min_distance, max_distance = self.distance_range
        unvetoed_mask, yz_squared = self.footprint.without_vetoes, np.add.outer(y**2, z**2)
        completeness = np.zeros(grid.shape, np.float32)
        for plane, plane_x in zip(completeness, x, strict=True):
            low, high = min_distance**2 - plane_x**2, max_distance**2 - plane_x**2
            j, k = np.nonzero((yz_squared > low) & (yz_squared < high))
            positions = np.stack([np.full(len(j), plane_x), y[j], z[k]], axis=1)
            plane[j, k] = unvetoed_mask.towards(positions)
        if unvetoed_mask is not self.footprint:
            apply_vetoes(completeness, coordinates, cell_size, self.footprint)
        return completeness

    def distances(self, z: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Return comoving distances in the region's cosmology, in Mpc/h.

        Parameters
        ----------
        z
            A one-dimensional array of redshifts.
        """
        return _evaluate_padded(self.cosmology.comoving_distance, z)

    def _require_degrees(self, ra: Float[np.ndarray, " n"], dec: Float[np.ndarray, " n"]) -> None:
        """Raise `ValueError` if the angles match the mask as radians or hours, but not as degrees.

        Small values alone are no evidence, because they may be a small field near the origin.
        """
        if len(ra) < 12 * _GALAXIES_PER_PIXEL or np.abs(ra).max() > 24:
            return
        conversions = {"radians": (np.rad2deg(ra), np.rad2deg(dec)), "hours": (15 * ra, dec)}
        for unit, (new_ra, new_dec) in conversions.items():
            min_ra = -180 if unit == "radians" else 0
            if new_ra.min() < min_ra or new_ra.max() > 360.001 or np.abs(new_dec).max() > 90:
                continue
            vectors, spans_all_ra = np.asarray(direction(new_ra, new_dec)), np.ptp(new_ra) > 359
            if self.area < FULL_SKY_AREA / 2:
                is_plausible = (
                    spans_all_ra or np.mean(self.mask.towards(vectors) > 0) > 0.9
                ) and self._estimate_empty_fraction(vectors) < 0.25
            elif unit == "radians":
                # Any catalogue matches so large a mask, but no real field ends at exactly 2 pi.
                is_plausible = spans_all_ra or not _is_uniform_in_declination(ra, dec)
            else:
                # No real field is under 24 degrees wide in ra and this extended in dec.
                is_plausible = np.ptp(dec) > 50
            if is_plausible and self._estimate_empty_fraction(np.asarray(direction(ra, dec))) > 0.5:
                raise ValueError(
                    f"ra ranges from {ra.min():.4g} to {ra.max():.4g} and seems to be in {unit}; "
                    "convert the angles to degrees, or if they are degrees, give the field's mask "
                    "or limits"
                )

    def _estimate_empty_fraction(self, vectors: Float[np.ndarray, "galaxies 3"]) -> float:
        """Estimate the fraction of the footprint without galaxies, or return 0 if they are few.

        This uses the finest HEALPix order whose occupied pixels average `_GALAXIES_PER_PIXEL`.
        """
        import healpy

        probes = self.footprint.cover().sample_directions(2**14, np.random.default_rng(0))
        probes = probes[self.footprint.towards(probes) > 0]
        galaxy_pixels = np.unique(healpy.vec2pix(2**12, *vectors.T, nest=True))
        probe_pixels = healpy.vec2pix(2**12, *probes.T, nest=True)
        for shift in range(0, 25, 2):
            occupied_pixels = np.unique(galaxy_pixels >> shift)
            if len(probes) and len(vectors) >= _GALAXIES_PER_PIXEL * len(occupied_pixels):
                return float(np.mean(~np.isin(probe_pixels >> shift, occupied_pixels)))
        return 0.0


def _is_uniform_in_declination(ra: Float[np.ndarray, " n"], dec: Float[np.ndarray, " n"]) -> bool:
    """Return whether the counts rule out the cos(dec) that angles in radians would follow."""
    bin_count = int(np.clip(np.sqrt(len(ra) / _GALAXIES_PER_PIXEL), 3, 24))
    counts, _, edges = np.histogram2d(ra, dec, bin_count)
    # Bins adjacent to an empty one may be partly outside the footprint.
    is_interior = ndimage.binary_erosion(counts > 0, border_value=1)
    log_cosines = np.log(np.cos((edges[1:] + edges[:-1]) / 2))[np.nonzero(is_interior)[1]]
    if len(log_cosines) < 6 or np.ptp(log_cosines) < 1e-6:
        return False
    (slope, _), covariance = np.polyfit(log_cosines, np.log(counts[is_interior]), 1, cov=True)
    return bool(slope < min(0.5, 1 - 4 * np.sqrt(covariance[0, 0])))


def _evaluate_padded(function: Callable, values: np.ndarray) -> np.ndarray:
    """Evaluate `function` on padded `values`, so that a new length needs no compilation."""
    padded = pad_rows(values, round_up_capacity(len(values)), 0.0)
    return np.asarray(function(padded), float)[: len(values)]
