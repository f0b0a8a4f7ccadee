"""Conversion to and from jax-cosmo, and a linear spectrum differentiable in every parameter."""

import warnings
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmf._backend.arrays import FloatScalar, interpolate_uniform, is_concretely_false
from jaxmf._backend.extras import import_extra
from jaxmf.cosmology.background import N_EFF_PER_MASSIVE_NEUTRINO, Cosmology
from jaxmf.cosmology.linear import LOG_K, REDSHIFTS, LinearPower, require_amplitude

_STANDARD_N_EFF = 3.046
_NEUTRINO_PHOTON_RATIO = 7 / 8 * (4 / 11) ** (4 / 3)
_MATTER_ERA_REDSHIFT = 20.0


def _import_jax_cosmo() -> ModuleType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about pkg_resources and escapes in its docstrings
        return import_extra("jax_cosmo", "jax-cosmo")


def to_jax_cosmo(cosmology: Cosmology) -> Any:
    """Convert to a new ``jax_cosmo.Cosmology``, with massive neutrinos as cold dark matter.

    Convert inside each traced function: the result caches tracers, and must not be reused.

    Parameters
    ----------
    cosmology
        A cosmology with an amplitude, ``alpha_s = 0`` and N_eff = 3.046. If it has `a_s`, CAMB
        computes its sigma8.
    """
    n_eff_error = cosmology.n_eff - _STANDARD_N_EFF
    if is_concretely_false((cosmology.alpha_s == 0) & (n_eff_error > -0.01) & (n_eff_error < 0.01)):
        raise ValueError(
            f"jax-cosmo has no running or N_eff, but alpha_s={cosmology.alpha_s} and "
            f"n_eff={cosmology.n_eff}; replace alpha_s and n_ur to give 0 and {_STANDARD_N_EFF}"
        )
    sigma8 = LinearPower(cosmology).sigma8 if cosmology.sigma8 is None else cosmology.sigma8
    baryon_fraction = cosmology.omega_b / cosmology.h**2
    shared_parameters = {name: getattr(cosmology, name) for name in ("h", "n_s", "w0", "wa")}
    cold_fraction = cosmology.matter_fraction - baryon_fraction
    return _import_jax_cosmo().Cosmology(
        cold_fraction, baryon_fraction, sigma8=sigma8, Omega_k=0.0, **shared_parameters
    )


def from_jax_cosmo(other: Any, *, omega_ncdm: float = 0.0) -> Cosmology:
    """Convert a ``jax_cosmo.Cosmology`` to a `Cosmology` with N_eff = 3.046.

    Parameters
    ----------
    other
        The cosmology to convert. It must be flat, and have no growth index ``gamma``.
    omega_ncdm
        The physical density ``Omega h^2`` to move from its cold dark matter to one massive
        neutrino. By default, all neutrinos are massless.
    """
    if is_concretely_false(jnp.asarray(other.Omega_k) == 0) or other.gamma is not None:
        raise ValueError(
            "jaxmf's cosmologies are flat and follow general relativity, so Omega_k must be 0 and "
            f"gamma None; got Omega_k={other.Omega_k} and gamma={other.gamma}"
        )
    massive_count = int(omega_ncdm > 0)
    return Cosmology(
        omega_b=other.Omega_b * other.h**2,
        omega_cdm=other.Omega_c * other.h**2 - omega_ncdm,
        omega_ncdm=omega_ncdm,
        n_ncdm=massive_count,
        n_ur=_STANDARD_N_EFF - N_EFF_PER_MASSIVE_NEUTRINO * massive_count,
        **{name: getattr(other, name) for name in ("h", "n_s", "sigma8", "w0", "wa")},
    )


@jax.jit
def differentiable_power(cosmology: Cosmology, anchor: LinearPower) -> LinearPower:
    """Return the linear power of any cosmology, traced or not, without running CAMB again.

    The result is the anchor's spectrum, times the change in jax-cosmo's Eisenstein & Hu transfer
    function, in the growth and in the free streaming of neutrinos. It is exact at the anchor; the
    manual gives its error elsewhere. This needs the ``jax-cosmo`` extra.

    Parameters
    ----------
    cosmology
        A cosmology with `sigma8` or `a_s`. The result is differentiable in all its parameters.
    anchor
        The `LinearPower` of a nearby cosmology, built outside `jit`.
    """
    require_amplitude(cosmology)
    # Transfer functions are compared at equal k in 1/Mpc, where h does not enter.
    log_k = jnp.log(cosmology.h / anchor.cosmology.h) + LOG_K
    interpolate_rows = jax.vmap(lambda row: interpolate_uniform(row, LOG_K, log_k))
    shifted_log_transfer = interpolate_rows(anchor.log_transfer)
    k = jnp.exp(LOG_K) * cosmology.h
    log_ratio = _compute_fitted_log_transfer(cosmology, k)
    log_ratio -= _compute_fitted_log_transfer(anchor.cosmology, k)
    # Both terms use the anchor's matter density, so they cancel unless the neutrino mass changes.
    reference = anchor.cosmology
    omega_cold = reference.omega_b + reference.omega_cdm
    log_growth = jnp.log(reference.growth_factor(REDSHIFTS))
    free_streaming = _compute_free_streaming(cosmology, omega_cold, k, log_growth)
    free_streaming -= _compute_free_streaming(reference, omega_cold, k, log_growth)
    unnormalised = eqx.tree_at(
        lambda power: (power.cosmology, power.log_transfer),
        anchor,
        (cosmology, shifted_log_transfer + log_ratio[None] + free_streaming),
    )
    sigma8 = anchor.sigma8 * unnormalised.sigma(8.0) / anchor.sigma(8.0)
    # sigma8 refers to all matter, and neutrino clustering is negligible on its scale.
    sigma8 *= (omega_cold + reference.omega_ncdm) / (omega_cold + cosmology.omega_ncdm)
    if cosmology.sigma8 is None:
        scale = jnp.sqrt(jnp.asarray(cosmology.a_s) / anchor.a_s)
    else:
        scale = cosmology.sigma8 / sigma8
    amplitudes = anchor.a_s * scale**2, sigma8 * scale
    return eqx.tree_at(lambda power: (power.a_s, power.sigma8), unnormalised, amplitudes)


def _compute_free_streaming(
    cosmology: Cosmology,
    omega_cold: FloatScalar,
    k: Float[Array, " k"],
    log_growth: Float[Array, " z"],
) -> Float[Array, "z k"]:
    """Return the massive-neutrino correction to the fitted log transfer, at `k` in 1/Mpc.

    It is a step at the free-streaming scale, fitted to CAMB for one neutrino of up to 0.5 eV.
    """
    mass = 0.1 + 1e3 * cosmology.omega_ncdm / jnp.maximum(cosmology.n_ncdm, 1)
    step = 1 - (1 + (k[None] / (0.005355 * mass**0.456)) ** 2.284) ** -0.2815
    clustering, streaming = 1.779 + 0.605 * log_growth[:, None], -2.174 * mass**0.234
    fraction = cosmology.omega_ncdm / (omega_cold + cosmology.omega_ncdm)
    return (clustering * (1 - step) + streaming * step) * fraction


def _compute_fitted_log_transfer(cosmology: Cosmology, k: Float[Array, " k"]) -> Float[Array, " k"]:
    """Return ln(delta / phi) today at `k` in 1/Mpc, up to cosmology-independent terms."""
    jax_cosmo, omega_matter = _import_jax_cosmo(), cosmology.matter_fraction * cosmology.h**2
    # The fit assumes a fixed radiation density, so a higher one is absorbed by rescaling the matter
    # densities and k.
    radiation_ratio = (1 + _NEUTRINO_PHOTON_RATIO * cosmology.n_eff) / (
        1 + _NEUTRINO_PHOTON_RATIO * _STANDARD_N_EFF
    )
    omega_cold = (omega_matter - cosmology.omega_b) / radiation_ratio
    omega_baryons = cosmology.omega_b / radiation_ratio
    rescaled_cosmology = jax_cosmo.Cosmology(
        omega_cold, omega_baryons, h=1.0, n_s=1.0, sigma8=1.0, Omega_k=0.0, w0=-1.0, wa=0.0
    )
    transfer = jax_cosmo.transfer.Eisenstein_Hu(rescaled_cosmology, k / jnp.sqrt(radiation_ratio))
    return jnp.log(transfer / (omega_matter * cosmology.growth_factor(_MATTER_ERA_REDSHIFT)))
