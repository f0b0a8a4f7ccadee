"""HEALPix geometry: the pixel of a direction on the device, and sets of pixels on the host."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmf._backend.loops import materialize

FULL_SKY_AREA = 4 * np.pi * np.rad2deg(1) ** 2  # deg^2
_MAX_ORDER = 29  # of the NESTED scheme, in which order k has nside = 2^k

# Vectors are three separate arrays, because XLA is slow to interleave their components.
Components = tuple[Float[Array, " n"], Float[Array, " n"], Float[Array, " n"]]
FaceCoordinates = tuple[Int[Array, " n"], Int[Array, " n"], Int[Array, " n"]]


def compute_face_coordinates(unit_vectors: Components, nside: int) -> FaceCoordinates:
    """Return each vector's base pixel, and its column and row in it (Gorski et al. 2005)."""
    x, y, z = unit_vectors
    is_lower_half = (y < 0) | ((y == 0) & (x < 0))
    is_odd = (y != 0) & ((x == 0) | ((x < 0) != is_lower_half))
    quadrant = 2 * is_lower_half.astype(jnp.int32) + is_odd
    # The longitude is relative to the quadrant, because float32 resolves 2 pi to only 5e-7 rad.
    adjacent, opposite = jnp.abs(jnp.where(is_odd, y, x)), jnp.abs(jnp.where(is_odd, x, y))
    longitude = jnp.arctan(opposite / jnp.where(adjacent > 0, adjacent, 1)) / (np.pi / 2)
    pole_distance = jnp.sqrt(3 * (x * x + y * y) / (1 + jnp.abs(z)))
    return _project_to_face(quadrant, longitude, jnp.abs(z) > 2 / 3, z, pole_distance, nside)


def compute_face_coordinates_from_angles(
    ra: Float[Array, " n"], dec: Float[Array, " n"], nside: int
) -> FaceCoordinates:
    """Return the face coordinates of angles in degrees, with one sine where a vector needs five."""
    is_polar = jnp.abs(dec) > np.rad2deg(np.arcsin(2 / 3))
    sine = materialize(
        lambda: jnp.sin(jnp.deg2rad(jnp.where(is_polar, 45 - jnp.abs(dec) / 2, dec)))
    )
    quadrants = ra / 90
    integer_part = jnp.floor(quadrants)
    quadrant = (integer_part - 4 * jnp.floor(integer_part / 4)).astype(jnp.int32)
    z = jnp.where(is_polar, dec, sine)
    return _project_to_face(quadrant, quadrants - integer_part, is_polar, z, 6**0.5 * sine, nside)


def _project_to_face(
    quadrant: Array, longitude: Array, is_polar: Array, z: Array, pole_distance: Array, nside: int
) -> FaceCoordinates:
    """Return face coordinates, for a `longitude` from 0 to 1 within the quadrant.

    Where `is_polar` is true, only the sign of `z` is read. Elsewhere, `pole_distance` is ignored.
    """
    ascending = jnp.where(is_polar, longitude * pole_distance, 0.5 + longitude - 0.75 * z)
    descending = jnp.where(is_polar, (1 - longitude) * pole_distance, 0.5 + longitude + 0.75 * z)
    max_index = jnp.where(is_polar, nside - 1, 2 * nside - 1).astype(jnp.int32)
    # These are the indices of the ascending and the descending edge lines.
    i, j = (jnp.clip((nside * v).astype(jnp.int32), 0, max_index) for v in (ascending, descending))

    i_wraps, j_wraps = i >= nside, j >= nside
    is_north, is_south = jnp.where(is_polar, z > 0, j_wraps), jnp.where(is_polar, z < 0, i_wraps)
    face = jnp.where(is_north == is_south, 4 + ((quadrant + is_north) & 3), quadrant)
    face = jnp.where(is_south & ~is_north, face + 8, face)
    i, j = jnp.where(i_wraps, i - nside, i), jnp.where(j_wraps, j - nside, j)
    column = jnp.where(is_polar, jnp.where(is_north, nside - 1 - j, i), j)
    return face, column, jnp.where(is_polar & is_south, j, nside - 1 - i)


def compute_pixel_centers(order: int, pixels: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n 3"]:
    """Return the unit vectors of the centres of NESTED pixels."""
    import healpy

    return np.stack(healpy.pix2vec(2**order, pixels, nest=True), axis=1)


def compute_max_pixel_radius(order: int) -> float:
    """Return the largest angle between a pixel's centre and its corners, in radians."""
    import healpy

    return float(healpy.max_pixrad(2**order))


class Cover(NamedTuple):
    """Disjoint NESTED pixels of mixed orders, whose union contains a footprint."""

    orders: Int[np.ndarray, " pixels"]
    pixels: Int[np.ndarray, " pixels"]

    @classmethod
    def from_order(cls, order: int, pixels: Int[np.ndarray, " pixels"]) -> "Cover":
        """Build a cover from pixels that all have the same order."""
        return cls(np.full(len(pixels), order), pixels)

    @property
    def area(self) -> float:
        """The total area of the pixels, in square degrees."""
        return float(FULL_SKY_AREA / 12 * np.sum(0.25**self.orders))

    def select_pixels(self, is_selected: Bool[np.ndarray, " pixels"]) -> "Cover":
        """Return the subset of the pixels for which `is_selected` is true."""
        return Cover(self.orders[is_selected], self.pixels[is_selected])

    def compute_intersection(self, other: "Cover") -> "Cover":
        """Intersect two covers. Any two pixels are either disjoint, or one contains the other."""
        from_self = self.select_pixels(other._find_containing_orders(self) <= self.orders)
        from_other = other.select_pixels(self._find_containing_orders(other) < other.orders)
        return Cover(*map(np.concatenate, zip(from_self, from_other, strict=True)))

    def compute_bounds(self) -> Float[np.ndarray, "2 3"]:
        """Return the lower and upper corners of a bounding box of the cover's unit vectors."""
        low, high = np.ones(3), -np.ones(3)
        for order in np.unique(self.orders).tolist():
            centers = compute_pixel_centers(order, self.pixels[self.orders == order])
            radius = compute_max_pixel_radius(order)
            low = np.minimum(low, centers.min(axis=0) - radius)
            high = np.maximum(high, centers.max(axis=0) + radius)
        return np.clip([low, high], -1, 1)

    def sample_directions(
        self, count: int, rng: np.random.Generator, *, stratified: bool = True
    ) -> Float[np.ndarray, "count 3"]:
        """Draw uniform unit vectors: one in each of `count` equal-area strata, or independently."""
        starts, lengths = self._compute_ranges()
        sort_order = np.argsort(starts)
        starts, lengths = starts[sort_order], lengths[sort_order]
        ends = np.cumsum(lengths)
        draws = (np.arange(count) + rng.random(count)) / count if stratified else rng.random(count)
        indices = np.minimum((draws * ends[-1]).astype(np.int64), ends[-1] - 1)
        offsets = (starts + lengths - ends)[np.searchsorted(ends, indices, side="right")]
        return compute_pixel_centers(_MAX_ORDER, indices + offsets)

    def _compute_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel as the start and length of a range of indices at `_MAX_ORDER`."""
        lengths = 4 ** (_MAX_ORDER - self.orders.astype(np.int64))
        return self.pixels * lengths, lengths

    def _find_containing_orders(self, other: "Cover") -> np.ndarray:
        """Return the order of the pixel that contains the start of each pixel of `other`.

        The result is `_MAX_ORDER + 1` where this cover has no such pixel.
        """
        orders = np.full(len(other.pixels), _MAX_ORDER + 1)
        if len(self.pixels):
            (starts, lengths), queries = self._compute_ranges(), other._compute_ranges()[0]
            sort_order = np.argsort(starts)
            rows = sort_order[np.searchsorted(starts[sort_order], queries, side="right") - 1]
            is_contained = (queries >= starts[rows]) & (queries < starts[rows] + lengths[rows])
            orders[is_contained] = self.orders[rows[is_contained]]
        return orders
