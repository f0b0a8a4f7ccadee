"""Gradient-based fits of an HOD to a data vector, without an emulator."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import special

from jaxmf._backend.arrays import ArrayLike, Scalar, as_floats
from jaxmf.cosmology import Cosmology
from jaxmf.fitting.fisher import Forecast
from jaxmf.fitting.linearization import FreeParameters, MockModel
from jaxmf.inference import Covariance
from jaxmf.mocks.halos.catalog import Halos
from jaxmf.mocks.hod.base import AbstractHOD

# Both are in the coordinates in which each uniform prior is a standard Gaussian.
_MAX_STEP_NORM, _MAX_INITIAL_OFFSET = 0.4, 2.0


@dataclasses.dataclass(frozen=True)
class HODFit(Forecast):
    """The best-fit HOD and its errors, which include the sample variance of the model's halos.

    It also has the attributes of `Forecast`.

    Attributes
    ----------
    data, data_errors
        The data vector, and the standard deviation of each entry.
    model, chi_squared
        The mean data vector near the best-fit HOD, and its chi-square.
    history, chi_squared_history
        The free parameters at each step, and the chi-square of that step's mock, which includes
        its HOD noise.
    converged
        Whether the means of the last two quarters of the steps agree well within the errors.
    """

    data: Float[np.ndarray, " entries"]
    data_errors: Float[np.ndarray, " entries"]
    model: Float[np.ndarray, " entries"]
    chi_squared: float
    history: Float[np.ndarray, "steps free"]
    chi_squared_history: Float[np.ndarray, " steps"]
    converged: bool

    def __str__(self) -> str:
        degrees_of_freedom = max(len(self.data) - len(self.names), 1)
        p_value = special.chdtrc(degrees_of_freedom, self.chi_squared)
        lines = [] if self.converged else ["NOT CONVERGED: restart from this HOD, or raise steps"]
        warning = ": A BAD FIT, whose errors are unreliable" if p_value < 1e-3 else ""
        chi_squared = f"chi-square {self.chi_squared:.1f}"
        lines.append(f"{chi_squared} for {degrees_of_freedom} degrees of freedom{warning}")
        return "\n".join([*lines, super().__str__()])


def fit_hod(
    halos: Halos | Sequence[Halos],
    statistic: Callable,
    data: ArrayLike,
    covariance: Covariance | ArrayLike,
    start: AbstractHOD,
    key: PRNGKeyArray,
    *,
    free: FreeParameters | None = None,
    number_density: Scalar | None = None,
    los: str | None = None,
    fiducial: Cosmology | None = None,
    steps: int = 80,
    optimizer: Any = None,
    progress: Callable[[int], Any] | None = None,
) -> HODFit:
    """Fit an HOD by stochastic natural-gradient descent, with a new mock at every step.

    Parameters
    ----------
    halos
        One halo catalogue, or several with different phases, which are used in turn. Each should
        have the volume of the data, because `covariance` is used for its sample variance too.
    statistic
        A `MinkowskiStatistic` or a `Survey` with a softness, or any differentiable function of
        `Galaxies`.
    data
        The same statistic of the data, with the same softness.
    covariance
        The covariance of `data`. An `inference.Covariance` from mocks gets its Percival factors,
        and a matrix is used as it is.
    start
        The initial HOD, of any model. It also gives the values of the fixed parameters.
    key
        The JAX random key for the mocks.
    free
        The names of the free parameters, or a mapping from names to the ranges of their uniform
        priors. The defaults are the model's `default_free` and `fit_ranges`; `HOD` varies
        log_m_cut, log_m1, sigma, alpha and kappa.
    number_density, los, fiducial
        The target density in (h/Mpc)^3, the line of sight and the fiducial cosmology, as for
        `populate`. The defaults give all galaxies, in real space.
    steps
        The number of iterations, at least 8. The result is the mean over their second half.
    optimizer
        An Optax transformation, which receives Gauss-Newton steps as its gradients. The default
        clips them, and scales them by a decaying learning rate.
    progress
        A callback that is called with 1 after each step.

    Returns
    -------
    HODFit
        The result. Its string form says whether the fit has not converged, has a high chi-square,
        has too few galaxies, or is limited by a prior range.
    """
    import optax

    options = {"number_density": number_density, "los": los, "fiducial": fiducial}
    model = MockModel(halos, statistic, covariance, start, key, free, options)
    data = np.asarray(as_floats(data, "data"), float)
    if data.shape != model.whitening_matrix.shape[:1] or not np.isfinite(data).all():
        raise ValueError(
            f"data must be {len(model.covariance)} finite numbers to match covariance, but has "
            f"shape {data.shape} and {np.sum(~np.isfinite(data))} non-finite values"
        )
    if steps < 8:
        raise ValueError(f"steps must be at least 8, not {steps}")
    widths, variance_factor = model.high - model.low, 1 + 1 / len(model.catalogs)
    quantiles = (model.get_free_values(start) - model.low) / widths
    whitening_matrix = model.whitening_matrix / np.sqrt(variance_factor)

    if optimizer is None:
        rate = optax.cosine_decay_schedule(0.8, steps, alpha=0.2)
        optimizer = optax.chain(optax.clip_by_global_norm(_MAX_STEP_NORM), optax.sgd(rate))
    position = np.clip(special.ndtri(quantiles), -_MAX_INITIAL_OFFSET, _MAX_INITIAL_OFFSET)
    state, history, mocks, mean_jacobian = optimizer.init(jnp.asarray(position)), [], [], None
    for step in range(steps):
        history.append(model.low + widths * special.ndtr(position))
        mocks.append(model.linearize_mock(history[-1], step))
        residual = whitening_matrix @ (mocks[-1].vector - data)
        new_jacobian = whitening_matrix @ mocks[-1].jacobian
        # The Jacobian comes from earlier mocks, because noise that correlates with the residual
        # would bias the fit towards HODs of low variance.
        mean_jacobian = new_jacobian if mean_jacobian is None else mean_jacobian
        jacobian = mean_jacobian * widths * np.exp(-(position**2) / 2) / np.sqrt(2 * np.pi)
        curvature = jacobian.T @ jacobian + np.eye(len(position))
        direction = np.linalg.solve(curvature, jacobian.T @ residual + position)
        update, state = optimizer.update(jnp.asarray(direction), state, jnp.asarray(position))
        position = position + np.asarray(update)
        # The average favours recent Jacobians at first. Later it includes all of them, because
        # their noise would otherwise drive a random walk.
        window = 1.5 + max(step - steps / 5, 0)
        mean_jacobian = mean_jacobian + (new_jacobian - mean_jacobian) / window
        if progress:
            progress(1)

    burn_in, trajectory = steps // 2, np.array(history)
    vectors, jacobians, reached = (np.array(column) for column in zip(*mocks, strict=True))
    fisher = model.compute_fisher(list(jacobians[burn_in:]), burn_in) / variance_factor
    best, mean = trajectory[burn_in:].mean(axis=0), vectors[burn_in:].mean(axis=0)
    model.require_complete(model.build_hod(best))
    second_moments = model.compute_second_moments(fisher, best)
    quarters = np.array_split(trajectory[burn_in:], 2)
    drift = quarters[0].mean(axis=0) - quarters[1].mean(axis=0)
    return HODFit(
        hod=model.build_hod(best),
        names=model.names,
        ranges=np.array([model.low, model.high]),
        jacobian=jacobians[burn_in:].mean(axis=0),
        fisher=fisher,
        covariance=second_moments,
        reached_density=bool(reached[burn_in:].mean() > 0.5),
        approximate=model.approximate,
        data=data,
        data_errors=np.sqrt(np.diag(model.covariance)),
        model=mean,
        chi_squared=float(np.sum((whitening_matrix @ (mean - data)) ** 2)),
        history=trajectory,
        chi_squared_history=np.sum(((vectors - data) @ whitening_matrix.T) ** 2, axis=1),
        converged=bool(drift @ np.linalg.solve(second_moments, drift) < len(drift) / 2),
    )
