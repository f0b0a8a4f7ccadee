"""The linear power spectrum, from CAMB's transfer functions."""

from functools import lru_cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray, ArrayLike, as_floats, interpolate_uniform, is_traced
from jaxmf.cosmology.background import N_EFF_PER_MASSIVE_NEUTRINO, T_CMB, Cosmology

MAX_REDSHIFT = 49
_PIVOT_K = 0.05  # 1/Mpc
LOG_K = np.linspace(np.log(1e-4), np.log(30), 2048)  # h/Mpc
_LOG1P_REDSHIFTS = np.linspace(0, np.log1p(MAX_REDSHIFT), 16)
REDSHIFTS = np.expm1(_LOG1P_REDSHIFTS)  # one per row of `log_transfer`
_BACKGROUND_PARAMETERS = ("omega_b", "omega_cdm", "h", "omega_ncdm", "n_ur", "n_ncdm", "w0", "wa")


class LinearPower(eqx.Module):
    """The linear power spectrum of cold dark matter and baryons, up to z = 49.

    CAMB runs once for each background. The spectrum is differentiable in k, z, the amplitude, n_s
    and alpha_s. Outside 1e-4 < k < 30 h/Mpc, the transfer function is extrapolated as a power law.

    Parameters
    ----------
    cosmology
        A cosmology with `sigma8` or `a_s`. Its background parameters must not be traced.

    Attributes
    ----------
    a_s, sigma8
        The primordial amplitude, and that of all matter today in spheres of 8 Mpc/h.
    """

    cosmology: Cosmology
    # Divided by the growth factor, so that it is nearly independent of z.
    log_transfer: Float[AnyArray, "z k"]
    a_s: Float[AnyArray, ""]
    sigma8: Float[AnyArray, ""]

    def __init__(self, cosmology: Cosmology):
        background = [getattr(cosmology, name) for name in _BACKGROUND_PARAMETERS]
        if is_traced(background):
            raise ValueError(
                f"CAMB cannot be traced in {', '.join(_BACKGROUND_PARAMETERS)}; "
                "build the LinearPower outside jit, and pass it in"
            )
        require_amplitude(cosmology)
        cold_transfer, total_transfer = _compute_camb_transfers(*map(float, background))
        self.cosmology = cosmology
        self.log_transfer, self.a_s, self.sigma8 = _normalise_transfers(
            cosmology, cold_transfer, total_transfer
        )

    def __call__(self, k: ArrayLike, z: ArrayLike = 0.0) -> Float[Array, "..."]:
        """Return P(k) in (Mpc/h)^3. It is 0 at k = 0.

        Parameters
        ----------
        k
            Non-negative wavenumbers in h/Mpc, of any shape.
        z
            One redshift from 0 to 49. The default is today.
        """
        return _compute_power(self, *_validate_k_and_z(k, z))

    def transfer(self, k: ArrayLike, z: ArrayLike = 0.0) -> Float[Array, "..."]:
        """Return M in ``delta(k, z) = M phi(k)``, where f_NL acts on the potential phi.

        Parameters
        ----------
        k
            Non-negative wavenumbers in h/Mpc, of any shape.
        z
            One redshift from 0 to 49. The default is today.
        """
        return _compute_transfer(self, *_validate_k_and_z(k, z))

    def sigma(self, radius: ArrayLike, z: ArrayLike = 0.0) -> Float[Array, "..."]:
        """Return the standard deviation of the linear density contrast in spheres.

        Parameters
        ----------
        radius
            Radii from 0.3 to 300 Mpc/h, of any shape.
        z
            One redshift from 0 to 49. The default is today.
        """
        return _compute_sigma(
            self(np.exp(LOG_K), z), jnp.asarray(as_floats(radius, "radius"), float)
        )


def require_amplitude(cosmology: Cosmology) -> None:
    """Raise `ValueError` if `cosmology` has neither `sigma8` nor `a_s`."""
    if cosmology.sigma8 is None and cosmology.a_s is None:
        raise ValueError("the cosmology has no amplitude; give it sigma8 or a_s")


def _validate_k_and_z(k: ArrayLike, z: ArrayLike) -> tuple[AnyArray, AnyArray]:
    k, z = as_floats(k, "k"), as_floats(z, "z")
    if z.shape or not (is_traced(z) or 0 <= z <= MAX_REDSHIFT):
        raise ValueError(f"z must be one redshift from 0 to {MAX_REDSHIFT}, not {z}")
    if not is_traced(k) and not (k >= 0).all():
        raise ValueError(f"k cannot be negative or NaN, but its minimum is {k.min()}")
    return k, z


@jax.jit
def _compute_transfer(power: LinearPower, k: Array, z: Array) -> Array:
    log_transfer = interpolate_uniform(power.log_transfer, _LOG1P_REDSHIFTS, jnp.log1p(z))
    growth = jnp.where(z <= MAX_REDSHIFT, power.cosmology.growth_factor(z), jnp.nan)
    log_k = jnp.log(jnp.where(k == 0, 1, k))
    values = growth * jnp.exp(interpolate_uniform(log_transfer, LOG_K, log_k))
    return jnp.where(k == 0, 0, values)


@jax.jit
def _compute_power(power: LinearPower, k: Array, z: Array) -> Array:
    potential = power.a_s * _compute_potential_power(power.cosmology, jnp.where(k == 0, 1, k))
    return _compute_transfer(power, k, z) ** 2 * potential


def _compute_potential_power(cosmology: Cosmology, k: AnyArray) -> Array:
    """Return the power spectrum of phi, which is 3/5 of the curvature, for a_s = 1."""
    log_k = jnp.log(k * cosmology.h / _PIVOT_K)
    tilt = jnp.exp((cosmology.n_s - 1 + cosmology.alpha_s / 2 * log_k) * log_k)
    return 9 / 25 * 2 * np.pi**2 * tilt / k**3


@jax.jit
def _compute_sigma(spectrum: Float[Array, " k"], radius: Array) -> Array:
    k = np.exp(LOG_K)
    x = jnp.ravel(radius)[:, None] * k[None]
    # Use the Taylor series where the closed form has catastrophic cancellation in float32.
    series, safe_x = 1 - x**2 / 10 + x**4 / 280, jnp.maximum(x, 0.3)
    closed_form = 3 * (jnp.sin(safe_x) - safe_x * jnp.cos(safe_x)) / safe_x**3
    window = jnp.where(x < 0.3, series, closed_form)
    weights = k**3 * spectrum * (LOG_K[1] - LOG_K[0]) / (2 * np.pi**2)
    return jnp.sqrt(jnp.sum(weights[None] * window**2, axis=1)).reshape(radius.shape)


@jax.jit
def _normalise_transfers(
    cosmology: Cosmology, cold_transfer: Array, total_transfer: Array
) -> tuple[Array, Array, Array]:
    spectrum = jnp.exp(2 * total_transfer) * _compute_potential_power(cosmology, np.exp(LOG_K))
    unit_sigma8 = _compute_sigma(spectrum, jnp.array(8.0))
    a_s = cosmology.a_s if cosmology.sigma8 is None else (cosmology.sigma8 / unit_sigma8) ** 2
    a_s, growth = jnp.asarray(a_s), cosmology.growth_factor(REDSHIFTS)
    return cold_transfer - jnp.log(growth)[:, None], a_s, unit_sigma8 * jnp.sqrt(a_s)


@lru_cache(maxsize=128)
def _compute_camb_transfers(*background: float) -> tuple[np.ndarray, np.ndarray]:
    """Return ln M of cold dark matter and baryons at `REDSHIFTS`, and of all matter today."""
    import camb
    from scipy.interpolate import CubicSpline

    omega_b, omega_cdm, h, omega_ncdm, n_ur, n_ncdm, w0, wa = background
    settings = camb.CAMBparams(WantCls=False, DoLensing=False)
    settings.set_dark_energy(w=w0, wa=wa, dark_energy_model="ppf")
    settings.set_cosmology(
        H0=100 * h,
        ombh2=omega_b,
        omch2=omega_cdm,
        mnu=None,
        omnuh2_active=omega_ncdm,
        num_massive_neutrinos=int(n_ncdm),
        nnu=n_ur + N_EFF_PER_MASSIVE_NEUTRINO * n_ncdm,
        TCMB=T_CMB,
    )
    k = np.exp(LOG_K)
    settings.set_matter_power(np.expm1(_LOG1P_REDSHIFTS)[::-1], kmax=1.1 * h * k[-1], silent=True)
    data = camb.get_transfer_functions(settings).get_matter_transfer_data()

    def resample_transfer(name: str, row: int) -> np.ndarray:
        # CAMB gives delta / (k^2 curvature), with k in 1/Mpc.
        spline = CubicSpline(np.log(data.transfer_z("k/h")), np.log(data.transfer_z(name, row)))
        return spline(LOG_K) + np.log(5 / 3 * (h * k) ** 2)

    rows = range(len(_LOG1P_REDSHIFTS))[::-1]
    cold_transfer = np.stack([resample_transfer("delta_nonu", row) for row in rows])
    return cold_transfer, resample_transfer("delta_tot", rows[0])
