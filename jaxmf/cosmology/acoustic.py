"""Cosmologies whose Hubble constant follows from the acoustic scale of the CMB."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import FloatScalar, Scalar, as_floats, is_concretely_false
from jaxmf.cosmology.background import (
    N_EFF_PER_MASSIVE_NEUTRINO,
    OMEGA_PHOTONS,
    Cosmology,
    compute_expansion_rate,
)
from jaxmf.cosmology.summit import abacus


def at_fiducial_acoustic_scale(*, n_eff: Scalar = 3.046, **parameters: Scalar) -> Cosmology:
    """Return c000 with changed parameters, and with the h that preserves its angle theta_*.

    This is how the AbacusSummit grid sets h. It works under `jit`, `vmap` and `grad`.

    Parameters
    ----------
    n_eff
        The effective number of neutrinos, one of which is massive. The default is that of c000.
    **parameters
        Any of ``omega_b``, ``omega_cdm``, ``sigma8``, ``n_s``, ``alpha_s``, ``w0`` and ``wa``, as
        for `Cosmology`. The others keep the values of c000.

    Raises
    ------
    ValueError
        If no h from 0.1 to 2 gives that angle. Under `jit`, h is NaN if there is no solution.
    """
    allowed_names = ("omega_b", "omega_cdm", "sigma8", "n_s", "alpha_s", "w0", "wa")
    if unknown_names := parameters.keys() - allowed_names:
        raise ValueError(
            f"cannot set {min(unknown_names)}; choose from n_eff, {', '.join(allowed_names)}"
        )
    fiducial = abacus("c000")
    cosmology = fiducial.replace(
        n_ur=as_floats(n_eff, "n_eff") - N_EFF_PER_MASSIVE_NEUTRINO, **parameters
    )
    h = _solve_for_h(cosmology, fiducial)
    if is_concretely_false((h > 0.1) & (h < 2)):
        raise ValueError(
            "no Hubble constant from h = 0.1 to 2 gives Planck's acoustic scale for "
            f"n_eff={n_eff} and {parameters}"
        )
    return cosmology.replace(h=h)


@jax.jit
def compute_acoustic_angle(cosmology: Cosmology) -> Float[Array, ""]:
    """Return theta_* in radians: the sound horizon at last scattering over its distance."""
    a_star = 1 / (1 + _compute_last_scattering_redshift(cosmology))
    nodes, weights = np.polynomial.legendre.leggauss(24)

    def integrate_conformal_time(
        a_start: FloatScalar, a_end: FloatScalar, baryon_loading: FloatScalar
    ) -> Array:
        # Integrate over sqrt(a), in which conformal time is linear during matter domination.
        half_width = (a_end**0.5 - a_start**0.5) / 2
        sqrt_a = a_start**0.5 + half_width * (nodes + 1)
        rate = sqrt_a**3 * compute_expansion_rate(cosmology, -2 * jnp.log(sqrt_a))
        return jnp.sum(2 * half_width * weights / (rate * jnp.sqrt(1 + baryon_loading * sqrt_a**2)))

    sound_horizon = (
        integrate_conformal_time(0.0, a_star, 0.75 * cosmology.omega_b / OMEGA_PHOTONS) / 3**0.5
    )
    return sound_horizon / integrate_conformal_time(a_star, 1.0, 0.0)


def _compute_last_scattering_redshift(cosmology: Cosmology) -> Array:
    """Return z_* from a fit to CAMB.

    The fit covers omega_b 0.018 to 0.027, omega_cdm 0.08 to 0.17 and N_eff 1.8 to 4.5.
    """
    b = jnp.log(cosmology.omega_b / 0.02237)
    m = jnp.log((cosmology.omega_b + cosmology.omega_cdm) / 0.14237)
    n = cosmology.n_eff - 3.046
    terms = jnp.stack([b, m, n, b * b, b * m, m * m, b * n, m * n])
    coefficients = np.array(
        [-0.02768, 0.01141, 0.0009006, 0.01182, -0.009169, 0.002934, -0.0008298, 1.467e-05]
    )
    return 1089.89 * jnp.exp(jnp.sum(coefficients * terms))


@jax.jit
def _solve_for_h(cosmology: Cosmology, fiducial: Cosmology) -> Array:
    target_angle = compute_acoustic_angle(fiducial)

    def compute_residual(log_h: Array) -> Array:
        return jnp.log(compute_acoustic_angle(cosmology.replace(h=jnp.exp(log_h))) / target_angle)

    def take_newton_step(log_h: Array, _: None) -> tuple[Array, None]:
        residual, derivative = jax.jvp(compute_residual, (log_h,), (jnp.ones_like(log_h),))
        return log_h - residual / derivative, None

    log_h = jax.lax.scan(take_newton_step, jnp.log(fiducial.h), length=4)[0]
    # Far from Planck's parameters, no flat cosmology has the target angle.
    return jnp.where(jnp.abs(compute_residual(log_h)) < 1e-5, jnp.exp(log_h), jnp.nan)
