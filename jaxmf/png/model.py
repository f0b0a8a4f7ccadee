"""Linear redshift-space multipoles with the scale-dependent bias of local f_NL."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    Scalar,
    as_parameter,
    as_table,
    interpolate_uniform,
    is_traced,
)
from jaxmf.cosmology import Cosmology, LinearPower
from jaxmf.emulation.network import matmul_highest_precision
from jaxmf.mocks.halos.mass_function import COLLAPSE_THRESHOLD
from jaxmf.statistics.legendre import as_ells, evaluate_legendre
from jaxmf.statistics.power.window import Window

SHOT_NOISE_UNIT = 1e4  # (Mpc/h)^3, independent of the number density
_TABLE_NODES = np.linspace(0, 1, 4096)
_K_RANGE, _MAX_EXTRAPOLATION = (1e-5, 10.0), 0.15  # in h/Mpc, and in ln k
# The model is even in mu, so the positive half of a 16-point Gauss-Legendre rule suffices.
_MU, _MU_WEIGHTS = (values[8:] for values in np.polynomial.legendre.leggauss(16))


def compute_universal_b_phi(b1: float | AnyArray, p: float | AnyArray = 1.0) -> float | AnyArray:
    """Return ``2 delta_c (b1 - p)``. With p = 1 it is the b_phi of halos selected by mass."""
    return 2 * COLLAPSE_THRESHOLD * (b1 - p)


class Template(eqx.Module):
    """The tabulated linear theory of a `MultipoleModel`, at one redshift.

    Parameters
    ----------
    k
        The wavenumbers in h/Mpc: at least 4, positive and increasing.
    power
        The linear power spectrum of cold dark matter and baryons at `k`, in (Mpc/h)^3.
    alpha
        The ratio ``sqrt(P_phi / power)`` at `k`, where P_phi is the power spectrum of the
        primordial potential.
    growth_rate
        The linear growth rate f, from 0 to 2.
    """

    log_k_range: Float[AnyArray, "2"]
    logs: Float[AnyArray, "2 nodes"]  # of power and alpha, evenly spaced in ln k
    growth_rate: Float[AnyArray, ""]

    def __init__(self, k: ArrayLike, power: ArrayLike, alpha: ArrayLike, growth_rate: Scalar):
        from scipy.interpolate import CubicSpline

        if len(set(shapes := [np.shape(column) for column in (k, power, alpha)])) > 1:
            raise ValueError(f"k, power and alpha must have the same shape, got {shapes}")
        table = as_table([k, power, alpha], "a template")
        if not (table > 0).all():
            raise ValueError(f"k, power and alpha must be positive, but contain {table.min():g}")
        if table.shape[1] < 4 or not (np.diff(table[0]) > 0).all():
            raise ValueError(f"k must have at least 4 values and be increasing, got {table[0]}")
        self.log_k_range = np.log(table[0, [0, -1]])
        spline = CubicSpline(np.log(table[0]), np.log(table[1:]), axis=1)
        log_k_min, log_k_max = self.log_k_range
        self.logs = spline(log_k_min + (log_k_max - log_k_min) * _TABLE_NODES)
        self.growth_rate = as_parameter(growth_rate, "growth_rate", 0, 2)

    @classmethod
    def from_cosmology(cls, cosmology: Cosmology, z: float) -> "Template":
        """Compute the template with CAMB, for k from 10^-5 to 10 h/Mpc.

        Parameters
        ----------
        cosmology
            The cosmology, which must have an amplitude.
        z
            The redshift.
        """
        power, k = LinearPower(cosmology), np.geomspace(*_K_RANGE, len(_TABLE_NODES))
        alpha = 1 / np.asarray(power.transfer(k, z))
        return cls(k, power(k, z), alpha, np.asarray(cosmology.growth_rate(z)))


class MultipoleModel(eqx.Module):
    """The Kaiser model of the power-spectrum multipoles, with local f_NL and Lorentzian damping.

    ``P(k, mu) = J (b1 + B alpha + f mu^2)^2 P_lin / (1 + (k mu sigma_s)^2 / 2)^2 + sn0 S``,
    where B is b_phi f_NL and J is the Alcock-Paczynski volume factor. A call returns the multipoles
    with the shape ``(ells, bins)``, and supports `jit`, `vmap` and `grad`.

    Parameters
    ----------
    k
        The mean wavenumber of each bin, in h/Mpc.
    template
        The linear theory, which provides P_lin, alpha and f.
    ells
        The even orders of the multipoles; by default the monopole and the quadrupole.
    window
        A `Window`, such as a `box_window`. By default the model is evaluated at `k`.
    q_par, q_perp
        The Alcock-Paczynski ratios of true to fiducial distances, parallel and perpendicular to the
        line of sight. They may be traced. The default of 1 applies no distortion.
    shot_noise
        The unit S of ``sn0``, in (Mpc/h)^3; by default 10^4, for any number density.
    """

    power: Float[Array, "mu k"]
    alpha: Float[Array, "mu k"]
    kaiser: Float[Array, "mu 1"]
    along_squared: Float[Array, "mu k"]
    projector: Float[AnyArray, "inner_ells mu"]
    constant: Float[AnyArray, "inner_ells 1"]
    matrix: Float[AnyArray, "entries inner"] | None
    shape: tuple[int, int] = eqx.field(static=True)

    __hash__ = object.__hash__  # `jax.jit` needs a hashable function

    def __init__(
        self,
        k: ArrayLike,
        template: Template,
        *,
        ells: ArrayLike = (0, 2),
        window: Window | None = None,
        q_par: Scalar = 1.0,
        q_perp: Scalar = 1.0,
        shot_noise: float = SHOT_NOISE_UNIT,
    ):
        k, ells = as_table([k], "k")[0], as_ells(ells)
        self.shape, self.matrix = (len(ells), len(k)), None
        if window is not None:
            self.matrix, k, ells = window.checked(len(ells) * len(k))
        if not (k > 0).all():
            raise ValueError(f"k must be positive, but contains {k.min():g}")
        if not is_traced(template):
            low, high = np.exp(
                np.asarray(template.log_k_range) + _MAX_EXTRAPOLATION * np.array([-1, 1])
            )
            if not low <= k.min() <= k.max() <= high:
                raise ValueError(
                    f"k ranges from {k.min():.3g} to {k.max():.3g} h/Mpc, but the template covers "
                    f"only {low:.3g} to {high:.3g}"
                )
        ratios = as_parameter(q_par, "q_par", 0.1, 10), as_parameter(q_perp, "q_perp", 0.1, 10)
        self.power, self.alpha, self.kaiser, self.along_squared = _tabulate(template, k, *ratios)
        self.projector = np.array(
            [(2 * ell + 1) * evaluate_legendre(ell, _MU**2) * _MU_WEIGHTS for ell in ells]
        )
        self.constant = float(shot_noise) * (np.array(ells) == 0)[:, None]

    def __call__(
        self, b1: Scalar, b_phi_f_nl: Scalar = 0.0, sigma_s: Scalar = 0.0, sn0: Scalar = 0.0
    ) -> Float[Array, "ells bins"]:
        """Evaluate the multipoles, in (Mpc/h)^3.

        Parameters
        ----------
        b1
            The linear bias.
        b_phi_f_nl
            The product B of b_phi and f_NL; by default 0, for Gaussian initial conditions.
        sigma_s
            The damping length in Mpc/h; by default there is no damping.
        sn0
            The residual shot noise in units of S; by default there is none.
        """
        return _evaluate_multipoles(self, b1, b_phi_f_nl, sigma_s, sn0)


@jax.jit
def _tabulate(template: Template, k: Array, q_par: Array, q_perp: Array) -> tuple:
    """Return J P_lin, alpha, f mu^2 and (k mu)^2 at the true k and mu of each quadrature node."""
    parallel, perpendicular = _MU[:, None] / q_par, np.sqrt(1 - _MU**2)[:, None] / q_perp
    scale_squared, (log_k_min, log_k_max) = parallel**2 + perpendicular**2, template.log_k_range
    x = (jnp.log(k[None] ** 2 * scale_squared) / 2 - log_k_min) / (log_k_max - log_k_min)
    power, alpha = (jnp.exp(interpolate_uniform(row, _TABLE_NODES, x)) for row in template.logs)
    kaiser = template.growth_rate * parallel**2 / scale_squared
    return power / (q_par * q_perp**2), alpha, kaiser, (k[None] * parallel) ** 2


@jax.jit
def _evaluate_multipoles(
    model: MultipoleModel, b1: Array, b_phi_f_nl: Array, sigma_s: Array, sn0: Array
) -> Array:
    bias = b1 + b_phi_f_nl * model.alpha + model.kaiser
    amplitude = bias / (1 + model.along_squared * sigma_s**2 / 2)
    poles = matmul_highest_precision(model.projector, amplitude**2 * model.power)
    poles += sn0 * model.constant
    if model.matrix is None:
        return poles
    return matmul_highest_precision(model.matrix, poles.ravel()).reshape(model.shape)
