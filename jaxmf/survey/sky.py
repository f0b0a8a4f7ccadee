"""Equatorial coordinates, and catalogues in those coordinates."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxmf._backend.arrays import AnyArray, ArrayLike, Scalar, as_floats, is_traced
from jaxmf.io import open_table
from jaxmf.survey.catalog_formats import read_sky_columns


class SkyCatalog(NamedTuple):
    """A catalogue of galaxies or randoms in equatorial coordinates and redshift.

    Parameters
    ----------
    ra, dec
        The right ascension and declination of each object, in degrees or with astropy units.
    z
        The redshift of each object.
    weights
        The weight of each object. The default gives every object a weight of 1.
    """

    ra: ArrayLike
    dec: ArrayLike
    z: ArrayLike
    weights: ArrayLike | None = None


def read_sky_catalog(
    path: str | os.PathLike, *, columns: Sequence[str] | None = None, weight: str | None = None
) -> SkyCatalog:
    """Read a survey's galaxies or randoms.

    Parameters
    ----------
    path
        A file in any format that `read_catalog` accepts.
    columns
        The names of the right ascension, declination and redshift columns. The default is ra, dec,
        and redshift or z. Angles are in degrees, unless a column declares another unit, as in FITS
        or in a text header such as ``ra [rad]``.
    weight
        The name of the weight column, or ``"none"`` for weights of 1. By default, BOSS, Patchy and
        DESI files are recognised by their columns, and get that survey's weights without the FKP
        factor. Other files use their column of weights, if they have one.
    """
    with open_table(path) as table:
        return SkyCatalog(*read_sky_columns(table, columns, weight))


def direction(ra: ArrayLike, dec: ArrayLike) -> Float[AnyArray, "*shape 3"]:
    """Return unit vectors, with x towards RA = 0 and z towards the north celestial pole.

    Parameters
    ----------
    ra, dec
        The right ascensions and declinations, in degrees or with astropy units. They are broadcast
        against each other.
    """
    xp = jnp if is_traced(ra, dec) else np
    return xp.stack(compute_unit_components(*validate_angles(ra, dec)), axis=-1)


def validate_angles(ra: ArrayLike, dec: ArrayLike) -> tuple[AnyArray, AnyArray]:
    """Check the coordinates, and return them in degrees, broadcast and at full precision."""
    xp = jnp if is_traced(ra, dec) else np
    ra_degrees = xp.asarray(as_floats(ra, "ra", "deg"), float)
    dec_degrees = xp.asarray(as_floats(dec, "dec", "deg"), float)
    if xp is np:
        if (is_invalid := ~np.isfinite(ra_degrees)).any():
            raise ValueError(f"ra must be finite, got {ra_degrees[is_invalid][0]}")
        if (is_invalid := ~(np.abs(dec_degrees) <= 90)).any():
            raise ValueError(
                f"dec must be between -90 and 90 degrees, got {dec_degrees[is_invalid][0]}"
            )
    ra_degrees, dec_degrees = xp.broadcast_arrays(ra_degrees, dec_degrees)
    return ra_degrees, dec_degrees


def compute_unit_components(ra: AnyArray, dec: AnyArray) -> tuple[Scalar, Scalar, Scalar]:
    """Return the x, y and z of `direction`, for validated angles in degrees."""
    xp = jnp if is_traced(ra, dec) else np
    ra, dec = xp.deg2rad(ra), xp.deg2rad(dec)
    cos_dec = xp.cos(dec)
    return cos_dec * xp.cos(ra), cos_dec * xp.sin(ra), xp.sin(dec)


def compute_angles(vectors: Float[np.ndarray, "n 3"]) -> tuple[np.ndarray, np.ndarray]:
    """Invert `direction`: return ra and dec in degrees, for vectors of any length."""
    x, y, z = vectors.T
    return np.rad2deg(np.arctan2(y, x)) % 360, np.rad2deg(np.arctan2(z, np.hypot(x, y)))
