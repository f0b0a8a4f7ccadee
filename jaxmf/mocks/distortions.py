"""Redshift-space and Alcock-Paczynski (AP) distortions of a box, for a distant observer."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray
from jaxmf.cosmology import Cosmology
from jaxmf.mocks.halos.catalog import Halos
from jaxmf.statistics.legendre import get_los_axis


def resolve_los_axis(los: str | None, fiducial: Cosmology | None) -> int | None:
    """Return the index of the line-of-sight axis, or None for real space."""
    if fiducial is not None and los is None:
        raise ValueError("fiducial needs a line of sight, but los is None; give 'x', 'y' or 'z'")
    return None if los is None else get_los_axis(los)


def compute_ap_factors(
    halos: Halos, axis: int | None, fiducial: Cosmology | None
) -> Float[Array, "3"]:
    """Compute the Alcock-Paczynski scale factor of each axis."""
    if fiducial is None:
        return jnp.ones(3)
    # At z = 0 both distances are 0, and their ratio tends to 1.
    z, cosmology = jnp.maximum(halos.z, 1e-4), halos.cosmology
    transverse = fiducial.comoving_distance(z) / cosmology.comoving_distance(z)
    parallel = cosmology.expansion_rate(z) / fiducial.expansion_rate(z)
    return jnp.where(jnp.arange(3) == axis, parallel, transverse)


def apply_distortions(
    positions: Float[AnyArray, "rows 3"],
    velocities: Float[AnyArray, "rows 3"],
    halos: Halos,
    axis: int | None,
    ap_factors: Float[Array, "3"],
) -> tuple[Float[Array, "rows 3"], Float[Array, "3"], Float[Array, "3"]]:
    """Return the distorted and wrapped positions, and the origin and size of their box."""
    if axis is not None:
        positions = positions + velocities * (jnp.arange(3) == axis)[None] / halos.kms_per_mpch
    origin, box_size = (ap_factors * halos.origin)[None], (ap_factors * halos.box_size)[None]
    positions = ap_factors[None] * positions
    wrapped = positions - box_size * jnp.floor((positions - origin) / box_size)
    # Rounding can leave a position just outside either edge.
    is_outside = (wrapped < origin) | (wrapped >= origin + box_size)
    return jnp.where(is_outside, origin, wrapped), origin[0], box_size[0]
