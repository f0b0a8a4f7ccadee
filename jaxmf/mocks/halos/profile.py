"""The internal structure of a halo without particles, modelled as a virialised NFW sphere."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.loops import materialize
from jaxmf.cosmology import Cosmology

CRITICAL_DENSITY = 2.775366e11  # Msun/h per (Mpc/h)^3, at z = 0
_GRAVITATIONAL_CONSTANT = 4.300917e-9  # (km/s)^2 Mpc / Msun
_CONCENTRATION_SCATTER = 0.11  # dex


def compute_omega_m(cosmology: Cosmology, z: float) -> float:
    """Compute the matter density parameter Omega_m at redshift `z`."""
    return float(cosmology.matter_fraction * (1 + z) ** 3 / float(cosmology.expansion_rate(z)) ** 2)


def compute_virial_radii(
    masses: Float[np.ndarray, " halos"], cosmology: Cosmology, z: float
) -> Float[np.ndarray, " halos"]:
    """Compute comoving radii in Mpc/h, at the overdensity of Bryan & Norman (1998)."""
    omega_m = compute_omega_m(cosmology, z)
    overdensity = 18 * np.pi**2 + 82 * (omega_m - 1) - 39 * (omega_m - 1) ** 2
    density = overdensity / omega_m * float(cosmology.matter_fraction) * CRITICAL_DENSITY
    return np.cbrt(masses * (3 / (4 * np.pi * density)))


def compute_virial_dispersions(
    masses: Float[np.ndarray, " halos"], radii: Float[np.ndarray, " halos"], z: float
) -> Float[np.ndarray, " halos"]:
    """Compute 1D dispersions in km/s as the circular speed over sqrt(2), as if isothermal."""
    return np.sqrt(masses * (_GRAVITATIONAL_CONSTANT * (1 + z) / 2) / radii)


def estimate_concentrations(
    log_masses: Float[np.ndarray, " halos"], ranks: Float[np.ndarray, " halos"] | None, z: float
) -> Float[np.ndarray, " halos"]:
    """Compute virial concentrations (Dutton & Maccio 2014), with uniform scatter set by `ranks`."""
    intercept = float(0.537 + 0.488 * np.exp(-0.718 * z**1.08))
    scatter = 0.0 if ranks is None else 12**0.5 * _CONCENTRATION_SCATTER * ranks
    return 10 ** (intercept + (0.024 * min(z, 4) - 0.097) * (log_masses - 12) + scatter)


def compute_enclosing_radius(
    mass_fraction: Float[Array, " rows"], concentration: Float[Array, " rows"]
) -> Float[Array, " rows"]:
    """Compute the radius that encloses `mass_fraction`, in units of the halo's radius."""
    mass = mass_fraction * (jnp.log1p(concentration) - concentration / (1 + concentration))
    # Newton's method for y = ln(1 + r / r_s), in which the mass is y + exp(-y) - 1.
    y = jnp.sqrt(2 * mass) + mass / 2
    for _ in range(2):
        derivative = -jnp.expm1(-y)
        y -= (y - derivative - mass) / derivative
    return jnp.minimum(jnp.expm1(y) / concentration, 1)


def compute_nfw_offsets(uniforms: Float[Array, "3 rows"], concentrations: Array) -> Array:
    """Transform uniform draws to offsets from a halo's centre, in units of its radius."""

    def compute_components() -> tuple[Array, Array, Array]:
        radius = compute_enclosing_radius(uniforms[0], concentrations)
        cos_theta, azimuth = 2 * uniforms[1] - 1, 2 * np.pi * uniforms[2]
        transverse = radius * jnp.sqrt(1 - cos_theta**2)
        return transverse * jnp.cos(azimuth), transverse * jnp.sin(azimuth), radius * cos_theta

    return jnp.stack(materialize(compute_components), axis=1)
