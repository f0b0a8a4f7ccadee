"""The expansion of a flat universe with w0-wa dark energy and massive neutrinos."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import constants

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    FloatScalar,
    Scalar,
    as_floats,
    as_parameter,
    is_concretely_false,
    is_traced,
)
from jaxmf._backend.loops import search_sorted

HUBBLE_DISTANCE = constants.c / 1e5  # Mpc/h
MAX_REDSHIFT = 10_000
N_EFF_PER_MASSIVE_NEUTRINO = 1.0132  # per massive neutrino

T_CMB = 2.7255  # K
_CRITICAL_DENSITY = 3 * (0.1 / constants.parsec) ** 2 / (8 * np.pi * constants.G)  # kg/m^3 at h = 1
OMEGA_PHOTONS = 4 * constants.sigma * T_CMB**4 / constants.c**3 / _CRITICAL_DENSITY
# CLASS's temperatures, relative to the photons', which AbacusSummit's parameters assume.
_OMEGA_MASSLESS, _OMEGA_RELATIVISTIC = (
    7 / 8 * temperature**4 * OMEGA_PHOTONS for temperature in ((4 / 11) ** (1 / 3), 0.71611)
)
# Quadrature over the Fermi-Dirac distribution, in momentum over temperature.
_MOMENTA, _OCCUPANCY = np.polynomial.laguerre.laggauss(24)
_OCCUPANCY = _OCCUPANCY * _MOMENTA**2 / (1 + np.exp(-_MOMENTA))
_OCCUPANCY /= _OCCUPANCY @ _MOMENTA
# Tables are uniform in ln(1 + z).
_NODES, _STEP = np.linspace(0, np.log1p(MAX_REDSHIFT), 257, retstep=True)


class Cosmology(eqx.Module):
    """A flat cosmology, which is differentiable in all its continuous parameters.

    Parameters
    ----------
    omega_b, omega_cdm
        The physical densities ``Omega h^2`` of baryons and of cold dark matter.
    h
        The Hubble constant in units of 100 km/s/Mpc.
    omega_ncdm
        The physical density of massive neutrinos. The default corresponds to 0.06 eV.
    n_ur, n_ncdm
        The numbers of massless and of massive neutrino species. The massive ones have equal masses,
        and each adds 1.0132 to N_eff. The defaults give N_eff = 3.046.
    w0, wa
        The equation of state of dark energy, ``w0 + wa (1 - a)``. The defaults are a cosmological
        constant.
    sigma8, a_s
        The amplitude of fluctuations: that of all matter today in spheres of 8 Mpc/h, or the
        primordial one at k = 0.05 / Mpc. Give at most one; distances and growth need neither.
    n_s, alpha_s
        The primordial spectral index at k = 0.05 / Mpc, and its running. The defaults are those of
        AbacusSummit's c000.
    """

    omega_b: Float[AnyArray, ""]
    omega_cdm: Float[AnyArray, ""]
    h: Float[AnyArray, ""]
    omega_ncdm: Float[AnyArray, ""]
    n_ur: Float[AnyArray, ""]
    w0: Float[AnyArray, ""]
    wa: Float[AnyArray, ""]
    sigma8: Float[AnyArray, ""] | None
    a_s: Float[AnyArray, ""] | None
    n_s: Float[AnyArray, ""]
    alpha_s: Float[AnyArray, ""]
    n_ncdm: int = eqx.field(static=True)

    def __init__(
        self,
        *,
        omega_b: Scalar,
        omega_cdm: Scalar,
        h: Scalar,
        omega_ncdm: Scalar = 0.0006442,
        n_ur: Scalar = 2.0328,
        n_ncdm: int = 1,
        w0: Scalar = -1.0,
        wa: Scalar = 0.0,
        sigma8: Scalar | None = None,
        a_s: Scalar | None = None,
        n_s: Scalar = 0.9649,
        alpha_s: Scalar = 0.0,
    ):
        self.omega_b = as_parameter(omega_b, "omega_b", 0, 1)
        self.omega_cdm = as_parameter(omega_cdm, "omega_cdm", 0, 1)
        self.h = as_parameter(h, "h", 0.1, 2)
        self.omega_ncdm = as_parameter(omega_ncdm, "omega_ncdm", 0, 0.1 if n_ncdm > 0 else 0)
        self.n_ur = as_parameter(n_ur, "n_ur", 0, 20)
        self.w0, self.wa = as_parameter(w0, "w0", -10, 10), as_parameter(wa, "wa", -10, 10)
        if sigma8 is not None and a_s is not None:
            raise ValueError(f"give sigma8 or a_s, not both; got sigma8={sigma8} and a_s={a_s}")
        self.sigma8 = None if sigma8 is None else as_parameter(sigma8, "sigma8", 0, 5)
        self.a_s = None if a_s is None else as_parameter(a_s, "a_s", 0, 1e-7)
        self.n_s = as_parameter(n_s, "n_s", 0, 2)
        self.alpha_s = as_parameter(alpha_s, "alpha_s", -1, 1)
        self.n_ncdm = n_ncdm

    def replace(self, **changes: Scalar | None) -> "Cosmology":
        """Return a copy of this cosmology with some parameters changed.

        Parameters
        ----------
        **changes
            New values for any parameters of `Cosmology`. Setting `sigma8` or `a_s` clears the
            other.
        """
        amplitudes = dict.fromkeys(("sigma8", "a_s"))
        cleared = amplitudes if amplitudes.keys() & changes else {}
        return Cosmology(**{**vars(self), **cleared, **changes})

    @property
    def matter_fraction(self) -> FloatScalar:
        """Omega_m today, massive neutrinos included."""
        return (self.omega_b + self.omega_cdm + self.omega_ncdm) / self.h**2

    @property
    def n_eff(self) -> FloatScalar:
        """The effective number of neutrinos, massive ones included."""
        return self.n_ur + N_EFF_PER_MASSIVE_NEUTRINO * self.n_ncdm

    def expansion_rate(self, z: ArrayLike) -> Float[Array, "..."]:
        """Return E(z) = H(z) / H0.

        Parameters
        ----------
        z
            Redshifts from 0 to 10,000, of any shape.
        """
        return compute_expansion_rate(self, _as_log1p_redshift(z))

    def kms_per_mpch(self, z: ArrayLike) -> Float[Array, "..."]:
        """Return the peculiar velocity, in km/s, that gives a redshift-space shift of 1 Mpc/h.

        Parameters
        ----------
        z
            Redshifts from 0 to 10,000, of any shape.
        """
        return 100 * self.expansion_rate(z) / (1 + as_floats(z, "z"))

    def comoving_distance(self, z: ArrayLike) -> Float[Array, "..."]:
        """Return the comoving distance in Mpc/h.

        Parameters
        ----------
        z
            Redshifts from 0 to 10,000, of any shape. Other values raise `ValueError`, or give NaN
            if they are traced.
        """
        return _compute_distance(self, _as_log1p_redshift(z))

    def angular_diameter_distance(self, z: ArrayLike) -> Float[Array, "..."]:
        """Return the comoving distance divided by 1 + z, in Mpc/h.

        Parameters
        ----------
        z
            Redshifts from 0 to 10,000, of any shape.
        """
        return self.comoving_distance(z) / (1 + as_floats(z, "z"))

    def luminosity_distance(self, z: ArrayLike) -> Float[Array, "..."]:
        """Return the comoving distance multiplied by 1 + z, in Mpc/h.

        Parameters
        ----------
        z
            Redshifts from 0 to 10,000, of any shape.
        """
        return self.comoving_distance(z) * (1 + as_floats(z, "z"))

    def redshift_at(self, distance: ArrayLike) -> Float[Array, "..."]:
        """Return the redshift at a comoving distance. This inverts `comoving_distance`.

        Parameters
        ----------
        distance
            Comoving distances in Mpc/h, of any shape, from 0 to that of z = 10,000.
        """
        z = _compute_redshift(self, as_floats(distance, "distance"))
        if is_concretely_false(~jnp.isnan(z).any()):
            raise ValueError(f"distances must lie between 0 and that of z = {MAX_REDSHIFT}")
        return z

    def growth_factor(self, z: ArrayLike) -> Float[Array, "..."]:
        """Return the linear growth factor of cold dark matter and baryons, which is 1 today.

        It applies on scales where neutrinos stream freely.

        Parameters
        ----------
        z
            Redshifts from 0 to 10,000, of any shape.
        """
        return _compute_growth(self, _as_log1p_redshift(z))[0]

    def growth_rate(self, z: ArrayLike) -> Float[Array, "..."]:
        """Return the linear growth rate, f = d ln(growth_factor) / d ln(a).

        Parameters
        ----------
        z
            Redshifts from 0 to 10,000, of any shape.
        """
        return _compute_growth(self, _as_log1p_redshift(z))[1]

    def f_sigma8(self, z: ArrayLike) -> Float[Array, "..."]:
        """Return the growth rate times sigma8(z). The cosmology must have `sigma8`.

        Parameters
        ----------
        z
            Redshifts from 0 to 10,000, of any shape.
        """
        if self.sigma8 is None:
            raise ValueError("f_sigma8 needs a cosmology with sigma8; see LinearPower.sigma8")
        factor, rate = _compute_growth(self, _as_log1p_redshift(z))
        return rate * factor * self.sigma8


def _as_log1p_redshift(z: ArrayLike) -> Array:
    """Validate `z` and return ln(1 + z), or NaN for a traced redshift outside the tables."""
    z = as_floats(z, "z")
    is_in_range = (z >= 0) & (z <= MAX_REDSHIFT)
    if not is_traced(z) and not is_in_range.all():
        raise ValueError(
            f"redshifts must lie between 0 and {MAX_REDSHIFT}, not {z[~is_in_range][0]}"
        )
    return jnp.log1p(jnp.where(is_in_range, jnp.asarray(z, float), jnp.nan))


def _compute_radiation_density(cosmology: Cosmology, a: FloatScalar) -> Array:
    """Return omega a^4 of photons and all neutrinos, including non-relativistic ones."""
    omega = OMEGA_PHOTONS + cosmology.n_ur * _OMEGA_MASSLESS + jnp.zeros_like(a)
    if cosmology.n_ncdm == 0:
        return omega
    relativistic = cosmology.n_ncdm * _OMEGA_RELATIVISTIC
    # in units of today's temperature
    mass = cosmology.omega_ncdm / (relativistic * _OCCUPANCY.sum())
    energies = jnp.sqrt(_MOMENTA[None] ** 2 + jnp.reshape(mass * a, (-1, 1)) ** 2)
    return omega + relativistic * jnp.sum(energies * _OCCUPANCY[None], axis=1).reshape(omega.shape)


@jax.jit
def compute_expansion_rate(cosmology: Cosmology, x: Array) -> Array:
    """Return E at x = ln(1 + z), with no upper limit on z."""
    a, omega_cold = jnp.exp(-x), cosmology.omega_b + cosmology.omega_cdm
    omega_dark_today = cosmology.h**2 - omega_cold - _compute_radiation_density(cosmology, 1.0)
    omega_dark = omega_dark_today * jnp.exp(
        3 * (1 + cosmology.w0 + cosmology.wa) * x - 3 * cosmology.wa * (1 - a)
    )
    return (
        jnp.sqrt((omega_cold * a + _compute_radiation_density(cosmology, a)) / a**4 + omega_dark)
        / cosmology.h
    )


def _get_nodes() -> Array:
    """Return a copy of `_NODES`: JAX caches an array's conversion, whatever the precision."""
    return jnp.asarray(_NODES.astype(jnp.result_type(float)))


def _tabulate_distances(cosmology: Cosmology) -> tuple[Array, Array]:
    """Return the distances at `_NODES`, by Simpson's rule, and their derivatives."""
    x = jnp.linspace(0, _NODES[-1], 2 * len(_NODES) - 1)
    derivatives = HUBBLE_DISTANCE * jnp.exp(x) / compute_expansion_rate(cosmology, x)
    increments = _STEP / 6 * (derivatives[:-1:2] + 4 * derivatives[1::2] + derivatives[2::2])
    return jnp.cumulative_sum(increments, include_initial=True), derivatives[::2]


def _interpolate_hermite(x: Array, nodes: AnyArray, values: AnyArray, derivatives: Array) -> Array:
    """Evaluate the cubic Hermite spline through `values` and `derivatives` at `x`."""
    nodes, values = jnp.asarray(nodes), jnp.asarray(values)
    left = jnp.clip(search_sorted(nodes, x, side="right") - 1, 0, len(nodes) - 2)
    width, difference = nodes[left + 1] - nodes[left], values[left + 1] - values[left]
    t = (x - nodes[left]) / width
    curvature = (1 - t) * (derivatives[left] * width - difference) - t * (
        derivatives[left + 1] * width - difference
    )
    return values[left] + t * (difference + (1 - t) * curvature)


@jax.jit
def _compute_distance(cosmology: Cosmology, x: Array) -> Array:
    return _interpolate_hermite(x, _get_nodes(), *_tabulate_distances(cosmology))


@jax.jit
def _compute_redshift(cosmology: Cosmology, distance: Array) -> Array:
    distances, derivatives = _tabulate_distances(cosmology)
    z = jnp.expm1(_interpolate_hermite(distance, distances, _get_nodes(), 1 / derivatives))
    return jnp.where((distance >= 0) & (distance <= distances[-1] * (1 + 1e-6)), z, jnp.nan)


@jax.jit
def _compute_growth(cosmology: Cosmology, x: Array) -> tuple[Array, Array]:
    omega_cold = cosmology.omega_b + cosmology.omega_cdm

    # With p = a^2 E dD/dln(a), the equation needs no derivative of E.
    def compute_derivatives(state: Array, x: Array) -> Array:
        a_squared_e = compute_expansion_rate(cosmology, x) * jnp.exp(-2 * x)
        source = 1.5 * omega_cold / cosmology.h**2 * jnp.exp(-x)
        return -jnp.stack([state[1], source * state[0]]) / a_squared_e

    def take_runge_kutta_step(state: Array, x: Array) -> tuple[Array, Array]:
        k1 = compute_derivatives(state, x)
        k2 = compute_derivatives(state - _STEP / 2 * k1, x - _STEP / 2)
        k3 = compute_derivatives(state - _STEP / 2 * k2, x - _STEP / 2)
        k4 = compute_derivatives(state - _STEP * k3, x - _STEP)
        return state - _STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4), jnp.concatenate([state, k1])

    # Meszaros's growing mode, which is exact for matter and radiation alone.
    nodes, a = _get_nodes(), 1 / (1 + MAX_REDSHIFT)
    a_equality = _compute_radiation_density(cosmology, a) / omega_cold
    initial_state = jnp.stack(
        [a + 2 / 3 * a_equality, a**3 * compute_expansion_rate(cosmology, nodes[-1])]
    )
    table = jax.lax.scan(take_runge_kutta_step, initial_state, nodes, reverse=True)[1]
    factor, momentum = (
        _interpolate_hermite(x, nodes, table[:, i], table[:, i + 2]) for i in (0, 1)
    )
    return factor / table[0, 0], momentum * jnp.exp(2 * x) / (
        compute_expansion_rate(cosmology, x) * factor
    )
