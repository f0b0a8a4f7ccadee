"""Fisher forecasts for the parameters of an HOD."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxmf._backend.arrays import ArrayLike, Scalar
from jaxmf.cosmology import Cosmology
from jaxmf.fitting.linearization import FreeParameters, MockModel
from jaxmf.inference import Covariance
from jaxmf.mocks.halos.catalog import Halos
from jaxmf.mocks.hod.base import AbstractHOD


@dataclasses.dataclass(frozen=True)
class Forecast:
    """Constraints on the free parameters of an HOD. Print it for a table.

    Attributes
    ----------
    hod
        The HOD at which the constraints are evaluated.
    names
        The names of the free parameters.
    ranges
        Their prior ranges, as a row of lower bounds and a row of upper bounds.
    jacobian
        The Jacobian of the mean data vector in the free parameters.
    fisher
        The Fisher matrix of the data alone, without the priors.
    covariance
        The posterior's second moments about `hod`, with the ranges as uniform priors.
    reached_density
        Whether the mocks had enough galaxies for the target density.
    approximate
        Whether any of the halos come from the approximate simulator.
    """

    hod: AbstractHOD
    names: tuple[str, ...]
    ranges: Float[np.ndarray, "2 free"]
    jacobian: Float[np.ndarray, "entries free"]
    fisher: Float[np.ndarray, "free free"]
    covariance: Float[np.ndarray, "free free"]
    reached_density: bool
    approximate: bool

    @property
    def errors(self) -> dict[str, float]:
        """The marginal standard deviation of each free parameter."""
        return dict(zip(self.names, np.sqrt(np.diag(self.covariance)).tolist(), strict=True))

    def __str__(self) -> str:
        lines = ["from approximate halos"] if self.approximate else []
        if not self.reached_density:
            lines.append("THIS HOD HAS TOO FEW GALAXIES for the target density")
        for (name, error), (low, high) in zip(self.errors.items(), self.ranges.T, strict=True):
            value = float(getattr(self.hod, name))
            is_prior_limited = min(value - low, high - value) < error or error > 0.2 * (high - low)
            remark = f"  limited by its range, {low:g} to {high:g}" if is_prior_limited else ""
            lines.append(f"{name:<10}{value:8.3f} +- {error:.3f}{remark}")
        return "\n".join(lines)


def fisher_forecast(
    halos: Halos | Sequence[Halos],
    statistic: Callable,
    covariance: Covariance | ArrayLike,
    hod: AbstractHOD,
    key: PRNGKeyArray,
    *,
    free: FreeParameters | None = None,
    number_density: Scalar | None = None,
    los: str | None = None,
    fiducial: Cosmology | None = None,
    draws: int = 32,
) -> Forecast:
    """Forecast the constraints on an HOD from data with a given covariance.

    Parameters
    ----------
    halos
        One halo catalogue, or several with different phases, which are used in turn.
    statistic
        A differentiable statistic or function of `Galaxies`, as for `fit_hod`.
    covariance
        The covariance of the data vector. An `inference.Covariance` gets its Percival factors,
        and a matrix is used as it is.
    hod
        The true HOD, at which the Jacobian is evaluated.
    key
        The JAX random key for the mocks.
    free
        The names of the free parameters, or a mapping from names to the ranges of their uniform
        priors. The defaults are the model's `default_free` and `fit_ranges`.
    number_density, los, fiducial
        The target density in (h/Mpc)^3, the line of sight and the fiducial cosmology, as for
        `populate`. The defaults give all galaxies, in real space.
    draws
        The number of mocks over which the Jacobian is averaged. Their HOD noise does not inflate
        the information. Nor does the halos' sample variance, if there are several catalogues.
    """
    if draws < 2:
        raise ValueError(f"draws must be at least 2, not {draws}")
    options = {"number_density": number_density, "los": los, "fiducial": fiducial}
    model = MockModel(halos, statistic, covariance, hod, key, free, options)
    model.require_complete(hod)
    values = model.get_free_values(hod)
    mocks = [model.linearize_mock(values, index) for index in range(draws)]
    jacobians = [mock.jacobian for mock in mocks]
    fisher = model.compute_fisher(jacobians)
    return Forecast(
        hod,
        model.names,
        np.array([model.low, model.high]),
        np.mean(jacobians, axis=0),
        fisher,
        model.compute_second_moments(fisher, values),
        all(mock.reached_density for mock in mocks),
        model.approximate,
    )
