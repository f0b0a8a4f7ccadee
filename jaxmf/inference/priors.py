"""Priors as NumPyro distributions, the number-density cut, and the priors of arXiv:2501.01698."""

from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxmf._backend.arrays import AnyArray, Scalar, as_parameter
from jaxmf.cosmology import at_fiducial_acoustic_scale
from jaxmf.mocks import CMASS_RANGES

COSMOLOGY_RANGES = MappingProxyType(
    {
        "omega_b": (0.0207, 0.0243),
        "omega_cdm": (0.103, 0.140),
        "sigma8": (0.678, 0.938),
        "n_s": (0.901, 1.025),
        "n_run": (-0.038, 0.038),
        "n_eff": (2.1902, 3.9022),
        "w0": (-1.27, -0.70),
        "wa": (-0.628, 0.621),
    }
)
"""The lower and upper bounds of each cosmological parameter, from Table 1 of arXiv:2501.01698.

The running of the spectral index is named ``n_run``, because ``alpha_s`` is a velocity bias.
"""

LAMBDA_CDM = {"n_run": 0.0, "n_eff": 3.046, "w0": -1.0, "wa": 0.0}
_DERIVED_COSMOLOGY_INPUTS = ("omega_b", "omega_cdm", "sigma8", "n_eff", "w0", "wa")
BBN_MEAN, _BBN_STD = 0.02268, 0.00038


def cmass_priors(extensions: Collection[str] = (), *, bbn: float | None = BBN_MEAN) -> dict:
    """Return the priors of arXiv:2501.01698, which are uniform over the ranges of its Table 1.

    Parameters
    ----------
    extensions
        The parameters to free, among ``n_run``, ``n_eff``, ``w0`` and ``wa``. By default all four
        are fixed at their LCDM values.
    bbn
        The mean of the Gaussian prior on ``omega_b`` from big bang nucleosynthesis, whose standard
        deviation is 0.00038. The default is 0.02268. Pass the true value when fitting a mock, or
        None for a uniform prior.

    Returns
    -------
    dict
        The `priors` argument of `Posterior`. It has ``omega_b``, ``omega_cdm``, ``sigma8``,
        ``n_s``, the four extensions, and the HOD parameters with ``log_sigma``. The running of the
        spectral index is named ``n_run``, because ``alpha_s`` is a velocity bias.
    """
    from numpyro.distributions import Uniform

    extensions = [extensions] if isinstance(extensions, str) else extensions
    if unknown := set(extensions) - set(LAMBDA_CDM):
        raise ValueError(f"extensions must be among {', '.join(LAMBDA_CDM)}, got {min(unknown)!r}")
    ranges = {**COSMOLOGY_RANGES, **CMASS_RANGES}
    priors: dict[str, Any] = {name: Uniform(*bounds) for name, bounds in ranges.items()}
    if bbn is not None:
        priors["omega_b"] = build_bbn_prior(bbn, *ranges["omega_b"])
    return priors | {name: value for name, value in LAMBDA_CDM.items() if name not in extensions}


def build_bbn_prior(mean: float, low: float, high: float) -> Any:
    """Build the Gaussian BBN prior on omega_b, truncated to the range from `low` to `high`."""
    from numpyro.distributions import TruncatedNormal

    location = as_parameter(mean, "the mean of the BBN prior", low, high)
    return TruncatedNormal(location, _BBN_STD, low=np.asarray(low), high=np.asarray(high))


def derived_cosmology(z: float) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Return a `derived` function for `Posterior` that computes h, Omega_m and f sigma_8.

    It adds the columns ``h``, ``omega_m`` and ``f_sigma8`` to the chain, with h set by Planck's
    acoustic scale. Its inputs are ``omega_b``, ``omega_cdm``, ``sigma8``, ``n_eff``, ``w0`` and
    ``wa``, which must each be free or fixed.

    Parameters
    ----------
    z
        The redshift at which f sigma_8 is evaluated.
    """
    return eqx.Partial(_compute_derived_cosmology, np.array(z, float))


def _compute_derived_cosmology(z: Scalar, values: Mapping[str, Any]) -> dict[str, Any]:
    if missing := [name for name in _DERIVED_COSMOLOGY_INPUTS if name not in values]:
        raise ValueError(f"derived_cosmology needs {', '.join(missing)}, with a prior or fixed")
    inputs = {name: values[name] for name in _DERIVED_COSMOLOGY_INPUTS}
    cosmology = at_fiducial_acoustic_scale(**inputs)
    return {
        "h": cosmology.h,
        "omega_m": cosmology.matter_fraction,
        "f_sigma8": cosmology.f_sigma8(z),
    }


class DensityCut(eqx.Module):
    """A constraint that sets the prior to 0 where an HOD's number density is below the sample's.

    Parameters
    ----------
    density
        The number density as a function of the dictionary of parameters: an emulator from
        `train_density`, or any JAX function.
    minimum
        The lowest allowed number density, in the units of `density`, usually (h/Mpc)^3.
    """

    density: Callable
    minimum: Float[AnyArray, ""]

    def __init__(self, density: Callable, minimum: Scalar):
        self.density, self.minimum = density, as_parameter(minimum, "minimum", 1e-30, 1e30)

    def margin(self, values: Mapping[str, Any]) -> Float[Array, ""]:
        """Return ``ln(density / minimum)``, which is negative where the prior is 0.

        Parameters
        ----------
        values
            The dictionary of parameters that is passed to `density`.
        """
        return jnp.log(jnp.maximum(jnp.reshape(self.density(values), ()) / self.minimum, 1e-30))


class Priors(eqx.Module):
    """Named priors and fixed values, with a bijection from unconstrained coordinates."""

    distributions: tuple[Any, ...]
    fixed: dict[str, Float[AnyArray, ""]]
    ranges: Float[AnyArray, "2 free"]
    names: tuple[str, ...] = eqx.field(static=True)
    # For each free parameter, whether its lower and its upper bound are finite.
    is_bounded: tuple[tuple[bool, bool], ...] = eqx.field(static=True)

    def __init__(self, priors: Mapping[str, Any]):
        from numpyro.distributions import Distribution, ImproperUniform

        free = {name: prior for name, prior in priors.items() if isinstance(prior, Distribution)}
        if not free:
            raise ValueError(
                f"priors has no free parameter among {list(priors)}; give at least one a NumPyro "
                "distribution"
            )
        for name, prior in free.items():
            if (
                prior.shape() != ()
                or prior.support.is_discrete
                or isinstance(prior, ImproperUniform)
            ):
                raise ValueError(
                    f"the prior of {name} must be proper, continuous and scalar, got "
                    f"{type(prior).__name__} with shape {prior.shape()}"
                )
        fixed = {name: value for name, value in priors.items() if name not in free}
        for name, value in fixed.items():
            if not np.isrealobj(value) or np.ndim(value):
                raise ValueError(
                    f"{name} must be a fixed number or have a prior such as Uniform, got {value!r}"
                )
        self.names, self.distributions = tuple(free), tuple(free.values())
        self.fixed = {name: as_parameter(value, name, -1e38, 1e38) for name, value in fixed.items()}
        self.ranges = np.array(
            [
                [float(getattr(prior.support, attribute, default)) for prior in free.values()]
                for attribute, default in (("lower_bound", -np.inf), ("upper_bound", np.inf))
            ]
        )
        self.is_bounded = tuple((bool(low), bool(high)) for low, high in np.isfinite(self.ranges).T)

    def to_dict(self, free: Float[AnyArray, " free"]) -> dict[str, Any]:
        """Return the fixed and free parameters by name, given the vector of the free ones."""
        return {**self.fixed, **{name: free[i] for i, name in enumerate(self.names)}}

    def log_density(self, free: Float[AnyArray, " free"]) -> Float[Array, ""]:
        """Return the joint log prior density, which is -inf outside the support."""
        is_inside = (free >= self.ranges[0]) & (free <= self.ranges[1])
        clipped = jnp.where(is_inside, free, jnp.clip(free, *self.ranges))
        terms = [prior.log_prob(clipped[i]) for i, prior in enumerate(self.distributions)]
        return jnp.where(is_inside.all(), sum(terms), -jnp.inf)

    def draw(self, keys: Key[Array, " free"], count: int) -> Float[Array, "count free"]:
        """Draw `count` samples of the free parameters, using one key for each parameter."""
        pairs = zip(self.distributions, keys, strict=True)
        return jnp.stack([prior.sample(key, (count,)) for prior, key in pairs], axis=1)

    def _describe_supports(self) -> tuple[np.ndarray, np.ndarray, Array, Array]:
        """Return masks of the intervals and half-lines, and each support's offset and scale.

        The offset is the lower bound if that is finite, else the upper bound with a scale of -1.
        """
        has_low, has_high = np.array(self.is_bounded).T
        low, high = jnp.where(has_low, self.ranges[0], 0), jnp.where(has_high, self.ranges[1], 0)
        scale = jnp.where(has_low & has_high, high - low, np.where(has_high, -1, 1))
        return has_low & has_high, has_low ^ has_high, jnp.where(has_low, low, high), scale

    def constrain(self, position: Float[Array, " free"]) -> tuple[Float[Array, " free"], Array]:
        """Map an unconstrained `position` to the free parameters and the log Jacobian determinant.

        Intervals use the Gaussian CDF. A parameter with a uniform posterior is then exactly
        Gaussian in `position`, where HMC is most efficient.
        """
        is_interval, is_half_line, offset, scale = self._describe_supports()
        exponent = jnp.where(is_half_line, position, 0)
        scaled = jnp.where(is_half_line, jnp.exp(exponent), position)
        scaled = jnp.where(is_interval, jax.lax.erfc(-position * 0.5**0.5) / 2, scaled)
        log_derivative = jnp.where(is_interval, -(position**2 + np.log(2 * np.pi)) / 2, exponent)
        free = jnp.clip(offset + scale * scaled, *self.ranges)
        return free, jnp.sum(log_derivative + jnp.log(jnp.abs(scale)))

    def unconstrain(self, free: Float[Array, " free"]) -> Float[Array, " free"]:
        """Map the free parameters to unconstrained coordinates, inverting `constrain`."""
        is_interval, is_half_line, offset, scale = self._describe_supports()
        scaled = (free - offset) / scale
        probit = 2**0.5 * jax.lax.erf_inv(jnp.clip(2 * scaled - 1, -1 + 1e-6, 1 - 1e-6))
        logarithm = jnp.log(jnp.maximum(scaled, 1e-30))
        return jnp.where(is_interval, probit, jnp.where(is_half_line, logarithm, scaled))
