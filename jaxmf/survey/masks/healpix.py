"""HEALPix completeness maps."""

from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import ArrayLike, as_floats
from jaxmf._backend.loops import materialize_on_cpu, take_rows
from jaxmf._backend.memory import require_memory
from jaxmf.survey.masks.base import MAX_COMPLETENESS, AbstractLookup, AbstractMask
from jaxmf.survey.masks.pixels import (
    FULL_SKY_AREA,
    Components,
    Cover,
    compute_face_coordinates,
    compute_face_coordinates_from_angles,
)

_MAX_NSIDE = 8192  # so that pixels have 32-bit indices
_BYTES_PER_PIXEL = 24  # the peak memory while a map is read and validated
_FRAME_NAMES = {
    "C": ("C", "Q", "CELESTIAL", "EQUATORIAL", "ICRS", "FK5"),
    "G": ("G", "GALACTIC"),
    "E": ("E", "ECLIPTIC"),
}


class HealpixLookup(AbstractLookup):
    """A map ordered by face, row and column, and the rotation into its coordinate frame."""

    values: Float[Array, "*batch pixels"]
    rotation: Float[Array, "*batch 3 3"] | None
    nside: int = eqx.field(static=True)

    def along(self, unit: Components) -> Float[Array, " n"]:
        if self.rotation is not None:
            x, y, z = (
                row[0] * unit[0] + row[1] * unit[1] + row[2] * unit[2] for row in self.rotation
            )
            unit = x, y, z
        return self._gather_values(*compute_face_coordinates(unit, self.nside))

    def at_angles(self, ra: Float[Array, " n"], dec: Float[Array, " n"]) -> Float[Array, " n"]:
        if self.rotation is not None:
            return super().at_angles(ra, dec)
        return self._gather_values(*compute_face_coordinates_from_angles(ra, dec, self.nside))

    def _gather_values(self, face: Array, column: Array, row: Array) -> Array:
        indices = materialize_on_cpu(lambda: (face * self.nside + row) * self.nside + column)
        return take_rows(self.values, indices)


class HealpixMask(AbstractMask):
    """A HEALPix completeness map.

    Parameters
    ----------
    values
        The completeness, from 0 to 1, of each of the ``12 nside^2`` pixels of the sky. Pixels that
        are UNSEEN or NaN are outside the footprint.
    nested
        Whether the pixel ordering is NESTED. The default is RING.
    frame
        The coordinate frame of the map: ``"C"`` (equatorial, the default), ``"G"`` (galactic) or
        ``"E"`` (ecliptic). Queries are always in equatorial coordinates.
    """

    def __init__(self, values: ArrayLike, *, nested: bool = False, frame: str = "C"):
        import healpy

        values = np.asarray(as_floats(values, "a HEALPix map"))
        if values.ndim != 1 or not values.size or not healpy.isnpixok(values.size):
            raise ValueError(f"values must have 12 nside^2 pixels, got shape {values.shape}")
        self.values = np.where(np.isnan(values) | healpy.mask_bad(values), 0, values)
        if self.values.min() < 0 or self.values.max() > MAX_COMPLETENESS:
            raise ValueError(
                f"completeness must be from 0 to 1, but the map's values range from "
                f"{self.values.min():g} to {self.values.max():g}"
            )
        if not self.values.any():
            raise ValueError("the mask is empty: its completeness is 0 everywhere")
        code = next((code for code, names in _FRAME_NAMES.items() if frame.upper() in names), None)
        if code is None:
            raise ValueError(f"frame must be 'C', 'G' or 'E', got {frame!r}")
        self.nside, self.nested = int(healpy.npix2nside(values.size)), nested
        if self.nside > _MAX_NSIDE or (nested and self.nside.bit_count() > 1):
            raise ValueError(
                f"nside must be at most {_MAX_NSIDE}, and a power of 2 if NESTED, got {self.nside}"
            )
        if _has_wrong_ordering(self.values > 0, self.nside, nested):
            declared, other = ("NESTED", "RING") if nested else ("RING", "NESTED")
            raise ValueError(
                f"the map is declared as {declared}, but its footprint is contiguous only as "
                f"{other}; correct nested={nested}, or the keyword ORDERING in its file"
            )
        self._rotation = np.eye(3) if code == "C" else healpy.Rotator(coord=["C", code]).mat

    def bounds(self, min_completeness: float = 0.0) -> Float[np.ndarray, "2 3"]:
        import healpy

        centers, radius = self._compute_centers(min_completeness), healpy.max_pixrad(self.nside)
        return np.clip([centers.min(axis=1) - radius, centers.max(axis=1) + radius], -1, 1)

    def cover(self, min_completeness: float = 0.0) -> Cover:
        import healpy

        order = self.nside.bit_length() - 1
        if self._is_equatorial and self.nside == 2**order:
            pixels = np.flatnonzero(self.values > min_completeness)
            return Cover.from_order(
                order, pixels if self.nested else healpy.ring2nest(self.nside, pixels)
            )
        if order < 3:
            return Cover.from_order(0, np.arange(12))
        # A pixel lies within the twice wider pixel that contains its centre, and its neighbours.
        nside, centers = 2 ** (order - 1), self._compute_centers(min_completeness)
        parents = np.unique(healpy.vec2pix(nside, *centers, nest=True))
        pixels = np.union1d(parents, healpy.get_all_neighbours(nside, parents, nest=True))
        return Cover.from_order(order - 1, pixels[pixels >= 0])

    @property
    def _is_equatorial(self) -> bool:
        return np.array_equal(self._rotation, np.eye(3))

    def _compute_centers(self, min_completeness: float) -> Float[np.ndarray, "3 pixels"]:
        """Return the equatorial unit vectors of the pixels above the cut."""
        import healpy

        pixels = np.flatnonzero(self.values > min_completeness)
        return self._rotation.T @ np.array(healpy.pix2vec(self.nside, pixels, nest=self.nested))

    def _compute_area(self, min_completeness: float) -> float:
        return float(FULL_SKY_AREA * np.mean(self.values > min_completeness))

    def _build_lookup(self) -> HealpixLookup:
        import healpy

        rows, columns = np.ogrid[: self.nside, : self.nside]
        faces = (healpy.xyf2pix(self.nside, columns, rows, face, self.nested) for face in range(12))
        values = np.concatenate([self.values[pixels.ravel()] for pixels in faces])
        rotation = None if self._is_equatorial else jax.device_put(self._rotation)
        return HealpixLookup(jax.device_put(values), rotation, self.nside)


def _has_wrong_ordering(is_inside: Bool[np.ndarray, " pixels"], nside: int, nested: bool) -> bool:
    """Return whether the footprint has a much shorter perimeter in the other ordering."""
    import healpy

    pixels = np.flatnonzero(is_inside)
    transition_count = np.count_nonzero(is_inside[1:] != is_inside[:-1])
    # A few runs of pixels, or a thin band of rings, are plausible in either ordering.
    if nside.bit_count() > 1 or transition_count < 40 or np.ptp(pixels) < 16 * 4 * nside:
        return False
    pixels = np.random.default_rng(0).choice(pixels, 2**14)

    def measure_perimeter(is_nested: bool) -> int:
        neighbors = healpy.get_all_neighbours(nside, pixels, nest=is_nested)
        return int(np.count_nonzero(~is_inside[neighbors[neighbors >= 0]]))

    return measure_perimeter(nested) > 3 * measure_perimeter(not nested) + 100


def read_healpix(hdus: Sequence) -> HealpixMask:
    """Read the map in an astropy `HDUList`, whose header gives the ordering and the frame."""
    import healpy

    header = hdus[1].header
    ordering = str(header["ORDERING"]).strip().upper()
    if ordering not in ("RING", "NEST", "NESTED"):
        raise ValueError(f"the header keyword ORDERING must be RING or NESTED, got {ordering!r}")
    # A small partial-sky file can expand to a very large full-sky map.
    if (nside := int(header.get("NSIDE", 0))) > _MAX_NSIDE:
        raise ValueError(f"nside must be at most {_MAX_NSIDE}, got {nside}")
    required_bytes = _BYTES_PER_PIXEL * 12 * nside**2
    require_memory(required_bytes, f"a map of nside {nside}", "lower its resolution", on_host=True)
    values = healpy.read_map(hdus, field=None, nest=None, dtype=np.float32)
    if values.ndim != 1:
        raise ValueError(f"the file contains {len(values)} maps; save only the completeness map")
    frame = str(header.get("COORDSYS") or "C").strip()
    return HealpixMask(values, nested=ordering != "RING", frame=frame)
