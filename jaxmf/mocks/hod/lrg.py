"""The halo occupation distribution of luminous red galaxies (LRGs), as in AbacusHOD."""

import math
from collections.abc import Mapping
from typing import ClassVar, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray, ArrayLike
from jaxmf.mocks.hod.base import AbstractHOD

_ASSEMBLY_BIASES = ("a_cen", "a_sat", "b_cen", "b_sat")


@final
class HOD(AbstractHOD):
    """AbacusHOD's model of luminous red galaxies, which is differentiable in all its parameters.

    A halo of mass M has ``n_cen = f_ic / 2 * erfc(log10(M_cut / M) / (sqrt(2) sigma))`` centrals
    and ``n_sat = n_cen * ((M - kappa M_cut) / M_1)^alpha`` satellites on average, with no
    satellites below ``kappa M_cut``. A satellite does not need a central. Parameters of shape
    ``(draws,)`` make a batch, for `jax.vmap`.

    Parameters
    ----------
    log_m_cut, log_m1
        log10 of M_cut and of M_1, in Msun/h.
    sigma
        The width of the centrals' cutoff in dex. It is not a logarithm, although arXiv:2501.01698
        and acm sample log10(sigma).
    alpha
        The slope of the satellites' power law.
    kappa
        The lowest mass of a halo with satellites, in units of M_cut.
    alpha_c, alpha_s
        The velocity biases. A central moves within its halo at `alpha_c` times the halo's
        dispersion, and a satellite at `alpha_s` times its particle's velocity relative to the
        halo. The defaults mean no bias.
    f_ic
        The completeness, which scales both centrals and satellites.
    a_cen, a_sat, b_cen, b_sat
        The assembly biases, 0 by default. `log_m_cut` (cen) and `log_m1` (sat) increase by a times
        the halo's concentration rank plus b times its environment rank. Ranks are from -0.5 to 0.5.
    """

    log_m_cut: Float[AnyArray, "*batch"]
    log_m1: Float[AnyArray, "*batch"]
    sigma: Float[AnyArray, "*batch"]
    alpha: Float[AnyArray, "*batch"]
    kappa: Float[AnyArray, "*batch"]
    alpha_c: Float[AnyArray, "*batch"]
    alpha_s: Float[AnyArray, "*batch"]
    f_ic: Float[AnyArray, "*batch"]
    a_cen: Float[AnyArray, "*batch"]
    a_sat: Float[AnyArray, "*batch"]
    b_cen: Float[AnyArray, "*batch"]
    b_sat: Float[AnyArray, "*batch"]

    # A value outside these limits is an input error, such as a mass instead of its logarithm.
    parameter_limits: ClassVar[Mapping[str, tuple[float, float]]] = {
        "log_m_cut": (8, 17),
        "log_m1": (8, 20),
        "sigma": (1e-6, 10),
        "alpha": (0, 10),
        "kappa": (0, 1000),
        "f_ic": (0, 10),
        **dict.fromkeys(("alpha_c", "alpha_s", *_ASSEMBLY_BIASES), (-10, 10)),
    }
    rank_parameters: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "concentration_ranks": ("a_cen", "a_sat"),
        "environment_ranks": ("b_cen", "b_sat"),
    }
    fit_ranges: ClassVar[Mapping[str, tuple[float, float]]] = {
        "log_m_cut": (11.5, 14.5),
        "log_m1": (12.5, 15.5),
        "sigma": (0.001, 1.0),
        "alpha": (0.2, 2.0),
        "kappa": (0.0, 8.0),
        "alpha_c": (0.0, 1.0),
        "alpha_s": (0.0, 2.0),
        "f_ic": (0.01, 1.0),
        **dict.fromkeys(_ASSEMBLY_BIASES, (-1.0, 1.0)),
    }
    default_free: ClassVar[tuple[str, ...]] = ("log_m_cut", "log_m1", "sigma", "alpha", "kappa")
    # The degeneracy with log_m_cut is linear in sigma^2. An ellipse in sigma is far too narrow.
    fit_exponents: ClassVar[Mapping[str, int]] = {"sigma": 2}

    def __init__(
        self,
        *,
        log_m_cut: ArrayLike,
        log_m1: ArrayLike,
        sigma: ArrayLike,
        alpha: ArrayLike,
        kappa: ArrayLike,
        alpha_c: ArrayLike = 0.0,
        alpha_s: ArrayLike = 1.0,
        f_ic: ArrayLike = 1.0,
        a_cen: ArrayLike = 0.0,
        a_sat: ArrayLike = 0.0,
        b_cen: ArrayLike = 0.0,
        b_sat: ArrayLike = 0.0,
    ):
        values = (log_m_cut, log_m1, sigma, alpha, kappa, alpha_c, alpha_s, f_ic)
        fields = zip(PARAMETERS, (*values, a_cen, a_sat, b_cen, b_sat), strict=True)
        super().__init__(**dict(fields))

    def compute_occupation(
        self, log_mass: Float[Array, "..."], ranks: Mapping[str, float | AnyArray]
    ) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        concentration, environment = ranks["concentration_ranks"], ranks["environment_ranks"]
        log_m_cut = self.log_m_cut + self.a_cen * concentration + self.b_cen * environment
        log_m1 = self.log_m1 + self.a_sat * concentration + self.b_sat * environment
        scaled_offset = (log_m_cut - log_mass) / (math.sqrt(2) * self.sigma)
        centrals = jax.lax.erfc(scaled_offset) / 2 * self.f_ic
        # The excess mass is in units of M_cut, because squares of masses overflow float32.
        excess = jnp.exp(math.log(10) * (log_mass - log_m_cut)) - self.kappa
        log_ratio = jnp.log(jnp.where(excess > 0, excess, 1)) + math.log(10) * (log_m_cut - log_m1)
        return centrals, jnp.where(excess > 0, centrals * jnp.exp(self.alpha * log_ratio), 0)

    def get_velocity_biases(self) -> tuple[AnyArray, AnyArray]:
        return self.alpha_c, self.alpha_s


PARAMETERS = HOD.get_parameter_names()
