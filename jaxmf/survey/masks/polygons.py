"""Masks made of spherical polygons, as in mangle (Swanson et al. 2008)."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmf._backend.arrays import ArrayLike, as_floats
from jaxmf.survey.masks.base import MAX_COMPLETENESS, AbstractMask, evaluate_angles_on_host
from jaxmf.survey.masks.index import PolygonIndex, build_index
from jaxmf.survey.masks.pixels import Cover
from jaxmf.survey.masks.search import PolygonLookup
from jaxmf.survey.sky import direction, validate_angles

CAP_REQUIREMENT = "a cap must be a unit vector x y z, followed by cm between -2 and 2"


class PolygonMask(AbstractMask):
    """A mask of weighted spherical polygons. Where they overlap, the first takes precedence.

    A polygon is the intersection of its caps, or the full sky if it has none. With
    ``d = 1 - r . (x, y, z)``, a direction r is in a cap if ``d < cm``, or ``d > -cm`` for cm < 0.

    Parameters
    ----------
    caps
        One row ``x, y, z, cm`` for each cap, grouped by polygon.
    counts
        The number of caps in each polygon.
    weights
        The completeness in each polygon. The default is 1.
    ids
        The integer that `polygon_id` returns for each polygon. The default is its index.
    """

    def __init__(
        self,
        caps: ArrayLike,
        counts: ArrayLike,
        weights: ArrayLike | None = None,
        ids: ArrayLike | None = None,
    ):
        self.caps, counts = np.array(as_floats(caps, "caps"), float), np.asarray(counts)
        if not (counts.ndim == 1 and counts.size and ((counts >= 0) & (counts % 1 == 0)).all()):
            raise ValueError(
                f"counts must list the number of caps in each of one or more polygons, got {counts}"
            )
        self.counts = counts.astype(int)
        self.caps = self.caps if self.caps.size else np.zeros((0, 4))
        if self.caps.shape != (shape := (int(self.counts.sum()), 4)):
            raise ValueError(f"caps must have shape {shape}, got {self.caps.shape}")
        if (is_invalid := is_invalid_cap(self.caps)).any():
            row = is_invalid.argmax()
            raise ValueError(f"cap {row} is {self.caps[row].tolist()}, but {CAP_REQUIREMENT}")
        weights = np.ones(len(counts)) if weights is None else as_floats(weights, "weights")
        self.weights = np.array(weights, float)
        self.ids = np.arange(len(counts)) if ids is None else np.array(ids, np.int64)
        if not self.weights.shape == self.ids.shape == counts.shape:
            raise ValueError(
                f"weights and ids must have the shape of counts, {counts.shape}, got "
                f"{self.weights.shape} and {self.ids.shape}"
            )
        if (is_invalid := ~np.isfinite(self.weights)).any():
            row = is_invalid.argmax()
            raise ValueError(f"weights must be finite, but weights[{row}] is {self.weights[row]}")

    @staticmethod
    def circles(ra: ArrayLike, dec: ArrayLike, radius: ArrayLike) -> "PolygonMask":
        """Build a mask of circles with weight 1, such as the holes around stars.

        Parameters
        ----------
        ra, dec
            The equatorial coordinates of the centres, in degrees or with astropy units.
        radius
            The angular radii, above 0 and at most 180 degrees. The three arguments are broadcast.
        """
        angles = *validate_angles(ra, dec), as_floats(radius, "radius", "deg")
        ra, dec, radii = (np.ravel(angle) for angle in np.broadcast_arrays(*angles))
        if (is_invalid := ~((radii > 0) & (radii <= 180))).any():
            raise ValueError(
                f"radius must be above 0 and at most 180 degrees, got {radii[is_invalid][0]:g}"
            )
        heights = 2 * np.sin(np.deg2rad(radii.astype(float)) / 2) ** 2
        return PolygonMask(np.column_stack([direction(ra, dec), heights]), np.ones(len(radii), int))

    @staticmethod
    def union(masks: Sequence["PolygonMask"]) -> "PolygonMask":
        """Build a mask that is 1 inside any polygon of several masks.

        Parameters
        ----------
        masks
            The masks to combine. Their weights and ids are ignored.
        """
        caps, counts = zip(*((mask.caps, mask.counts) for mask in masks), strict=True)
        return PolygonMask(np.concatenate(caps), np.concatenate(counts))

    def polygon_id(self, ra: ArrayLike, dec: ArrayLike) -> Int[np.ndarray, "..."]:
        """Return the id of the polygon that contains each point, or -1 outside all polygons.

        Parameters
        ----------
        ra, dec
            The equatorial coordinates of the points, in degrees or with astropy units.
        """
        with jax.enable_x64():
            ordinals = evaluate_angles_on_host(self._ordinal_lookup, ra, dec)
        return np.asarray(np.insert(self.ids, 0, -1)[ordinals.astype(int)])

    def cover(self, min_completeness: float = 0.0) -> Cover:
        return self._index.leaves.select_pixels(self._index.max_weights > min_completeness)

    @functools.cached_property
    def _index(self) -> PolygonIndex:
        return build_index(self.caps, self.counts, self.weights)

    @functools.cached_property
    def _ordinal_lookup(self) -> PolygonLookup:
        # The 1-based ordinals are floats, so that this shares a compilation with `lookup`.
        with jax.core.eval_context():
            return PolygonLookup.from_index(self._index, np.arange(len(self.ids)) + 1.0)

    def _build_lookup(self) -> PolygonLookup:
        # The constructor does not check this range, because the weights of a veto are ignored.
        if (is_invalid := (self.weights < 0) | (self.weights > MAX_COMPLETENESS)).any():
            raise ValueError(
                f"completeness must be from 0 to 1, but polygon {self.ids[is_invalid][0]} has a "
                f"weight of {self.weights[is_invalid][0]:g}"
            )
        return PolygonLookup.from_index(self._index, self.weights)

    def _compute_area(self, min_completeness: float) -> float:
        leaves, is_resolved = self._index.leaves, self._index.is_resolved
        is_above_cut = self._index.max_weights > min_completeness
        boundary = leaves.select_pixels(is_above_cut & ~is_resolved)
        interior = leaves.select_pixels(is_above_cut & is_resolved)
        return interior.area + self._estimate_area(boundary, min_completeness)


class RectangleMask(PolygonMask):
    """A mask with a completeness of 1 between limits in right ascension and declination.

    Each interval includes its first limit and excludes its second. The default is the full sky.

    Parameters
    ----------
    ra
        The western and eastern limits, in degrees. ``(300, 60)`` and ``(-60, 60)`` both pass
        through 0.
    dec
        The southern and northern limits, in degrees.
    """

    def __init__(self, ra: ArrayLike = (0, 360), dec: ArrayLike = (-90, 90)):
        ra = np.asarray(as_floats(ra, "ra", "deg"), float)
        dec = np.asarray(as_floats(dec, "dec", "deg"), float)
        if dec.shape != (2,) or not -90 <= dec[0] < dec[1] <= 90:
            raise ValueError(f"dec must be two increasing limits within +-90, got {dec.tolist()}")
        if ra.shape != (2,) or not (np.isfinite(ra).all() and -360 < ra[1] - ra[0] <= 360):
            raise ValueError(f"ra must be two limits at most 360 apart, got {ra.tolist()}")
        if ra[0] == ra[1]:
            raise ValueError(f"ra must be two different limits, got {ra.tolist()}")
        self.ra, self.dec = tuple(ra.tolist()), tuple(dec.tolist())
        self._ra_width = (ra[1] - ra[0]) % 360 or 360

        # The sign selects the side of each limit that is inside the mask.
        dec_caps = [
            [0, 0, 1, sign * 2 * np.sin(np.deg2rad(90 - limit) / 2) ** 2]
            for limit, sign in zip(dec, (1, -1), strict=True)
            if abs(limit) < 90
        ]
        west, east = ([*direction(ra[k] + 90, 0), sign] for k, sign in enumerate((1, -1)))
        if self._ra_width == 360:
            polygons = [dec_caps]
        elif self._ra_width <= 180:
            polygons = [[*dec_caps, west, east]]
        else:
            polygons = [[*dec_caps, west], [*dec_caps, east]]
        caps = [cap for polygon in polygons for cap in polygon]
        super().__init__(caps, list(map(len, polygons)), ids=[0] * len(polygons))

    def _compute_area(self, min_completeness: float) -> float:
        height = np.rad2deg(np.ptp(np.sin(np.deg2rad(self.dec))))
        return float(self._ra_width * height * (min_completeness < 1))


def is_invalid_cap(caps: Float[np.ndarray, "caps 4"]) -> Bool[np.ndarray, " caps"]:
    """Return whether each row violates `CAP_REQUIREMENT` by more than a rounding error."""
    lengths = np.linalg.norm(np.clip(caps[:, :3], -2, 2), axis=1)
    return ~((np.abs(lengths - 1) < 1e-3) & (np.abs(caps[:, 3]) < 2.001))
