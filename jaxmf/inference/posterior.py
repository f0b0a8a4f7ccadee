"""The posterior: a likelihood, its priors and an optional density cut."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray, ArrayLike, as_floats, pad_rows
from jaxmf._backend.loops import wrap_to_bypass_jit_cache
from jaxmf.emulation.emulator import Emulator, ParameterValues, record_emulator_calls
from jaxmf.inference.covariance import Covariance
from jaxmf.inference.likelihood import GaussianLikelihood, GoodnessOfFit, Model, ProjectedData
from jaxmf.inference.priors import DensityCut, Priors

_NO_DATA_MESSAGE = "a Posterior from from_log_likelihood has no data vector"
_CHUNK_SIZE = 1024


class Target(eqx.Module):
    """The parts of a posterior that a sampler needs, as a pytree that can be passed to `jit`."""

    likelihood: Callable
    priors: Priors
    cut: DensityCut | None

    def terms(self, free: Float[Array, " free"]) -> tuple[Array, Array, Array]:
        """Return the log likelihood, the log prior without the cut, and the margin to the cut."""
        values = self.priors.to_dict(free)
        margin = jnp.ones(()) if self.cut is None else self.cut.margin(values)
        return jnp.reshape(self.likelihood(values), ()), self.priors.log_density(free), margin

    def compute_uncut_log_density(self, free: Float[Array, " free"]) -> Float[Array, ""]:
        """Return the log likelihood plus the log prior, ignoring the density cut."""
        log_likelihood, log_prior, _ = self.terms(free)
        return log_likelihood + log_prior


class Posterior:
    """The posterior of a model's parameters, given a data vector with Gaussian errors.

    Parameters
    ----------
    model
        An `Emulator`, a JAX function from a dictionary of parameters to a vector, or a list of
        these, whose outputs are concatenated.
    data
        The full data vector, before `bins` and `compression` are applied.
    covariance
        The covariance of `data`. Each term of a `Covariance` is multiplied by its Percival factor;
        a plain matrix is used without correction.
    priors
        A NumPyro distribution or a fixed value for each parameter, by name. No prior may extend
        beyond an emulator's declared range.
    bins
        The entries to fit, as a boolean mask, indices or a slice. By default all are fitted.
    compression
        A matrix that multiplies the selected entries; by default there is no compression. It must
        not be derived from the mocks of `covariance`; use `compressed` for that.
    density_cut
        A `DensityCut`, which sets the prior to 0 where the number density is too low. By default
        there is no cut.
    derived
        A JAX function from the dictionary of parameters to a dictionary of derived parameters,
        which are added to the chain. By default there are none.
    """

    def __init__(
        self,
        model: Model | Sequence[Model],
        data: ArrayLike,
        covariance: Covariance | ArrayLike,
        priors: Mapping[str, Any],
        *,
        bins: ArrayLike | slice | None = None,
        compression: ArrayLike | None = None,
        density_cut: DensityCut | None = None,
        derived: Callable | None = None,
    ):
        models = [_prepare_callable(each) for each in ([model] if callable(model) else model)]
        validated_priors, cut = self._validate_inputs(models, priors, density_cut, derived)
        self._projected_data: ProjectedData | None = ProjectedData(
            data, covariance, len(validated_priors.names), bins, compression
        )
        likelihood = self._projected_data.build_likelihood(models, self._output_shapes)
        self.target = Target(likelihood, validated_priors, cut)

    @classmethod
    def from_log_likelihood(
        cls,
        log_likelihood: Callable,
        priors: Mapping[str, Any],
        *,
        density_cut: DensityCut | None = None,
        derived: Callable | None = None,
    ) -> "Posterior":
        """Build a posterior from a custom log likelihood.

        Parameters
        ----------
        log_likelihood
            A JAX function from the dictionary of parameters to a scalar. For HMC it must be
            smooth, so express hard constraints through `priors` or `density_cut`.
        priors
            A NumPyro distribution or a fixed value for each parameter, by name.
        density_cut
            A `DensityCut`. By default there is no cut.
        derived
            A JAX function from the dictionary of parameters to a dictionary of derived
            parameters. By default there are none.
        """
        posterior, likelihood = cls.__new__(cls), _prepare_callable(log_likelihood)
        posterior.target = Target(
            likelihood, *posterior._validate_inputs([likelihood], priors, density_cut, derived)
        )
        posterior._projected_data = None
        return posterior

    def _validate_inputs(
        self,
        models: list,
        priors_by_name: Mapping[str, Any],
        cut: DensityCut | None,
        derived: Callable | None,
    ) -> tuple[Priors, DensityCut | None]:
        """Check the priors against the range of each emulator that receives their parameters.

        The single trace of each model also sets `_output_shapes` and `approximate`.
        """
        priors, self.derived = Priors(priors_by_name), derived and _prepare_callable(derived)
        cut = cut and DensityCut(_prepare_callable(cut.density), cut.minimum)
        ranges: dict[str, Any] = {name: (value, value) for name, value in priors.fixed.items()}
        ranges |= dict(zip(priors.names, priors.ranges.T, strict=True))

        def trace_models(free: Array) -> None:
            values = priors.to_dict(free)
            with record_emulator_calls() as calls:
                self._output_shapes = [jnp.asarray(model(values)).shape for model in models]
                if cut:
                    cut.density(values)
            for emulator, argument in calls:
                if isinstance(argument, Mapping):
                    names = [name for name in values if argument.get(name) is values[name]]
                    emulator.require_covers({name: ranges[name] for name in names})
            if duplicates := set(self.derived(values) if self.derived else ()) & set(values):
                raise ValueError(f"derived returns {min(duplicates)}, which is also in priors")
            self.approximate = any(emulator.approximate for emulator, _ in calls)
            used = {name for emulator, _ in calls for name in emulator.names}
            unused = [name for name in priors.names if name not in used]
            if unused and all(isinstance(model, Emulator) for model in models):
                raise ValueError(f"{unused[0]} has a prior, but the model has only {sorted(used)}")

        jax.eval_shape(trace_models, np.zeros(len(priors.names)))
        return priors, cut

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the free parameters, in the order of a parameter vector."""
        return self.target.priors.names

    @property
    def comparison(self) -> ProjectedData:
        """The data vector, its covariance, and the projection onto the fitted entries."""
        if self._projected_data is None:
            raise ValueError(_NO_DATA_MESSAGE)
        return self._projected_data

    def as_vector(self, parameters: ParameterValues) -> Float[Array, " free"]:
        """Return the free parameters as a vector in the order of `names`.

        Parameters
        ----------
        parameters
            A dictionary that has every free parameter, or a vector in the order of `names`.
        """
        if isinstance(parameters, Mapping):
            if missing := [name for name in self.names if name not in parameters]:
                raise ValueError(f"parameters has no value for {', '.join(missing)}")
            parameters = [parameters[name] for name in self.names]
        if (free := as_floats(parameters, "parameters")).shape != (len(self.names),):
            raise ValueError(
                f"parameters must have one value for each of {self.names}, got shape {free.shape}"
            )
        return jnp.asarray(free, float)

    def log_density(self, parameters: ParameterValues) -> Float[Array, ""]:
        """Return ``-chi^2 / 2`` plus the log priors, or -inf outside the priors or the density cut.

        Parameters
        ----------
        parameters
            The free parameters, as a dictionary or as a vector in the order of `names`.
        """
        return _compute_log_density(self.target, self.as_vector(parameters))

    def model(self) -> dict[str, Any]:
        """Define this posterior as a NumPyro model.

        Returns
        -------
        dict
            Every parameter by name, the fixed ones included, for use in an enclosing model.
        """
        import numpyro

        pairs = zip(self.names, self.target.priors.distributions, strict=True)
        free = jnp.stack([numpyro.sample(name, prior) for name, prior in pairs])
        log_likelihood, _, margin = self.target.terms(free)
        numpyro.factor("log_likelihood", jnp.where(margin >= 0, log_likelihood, -jnp.inf))
        return self.target.priors.to_dict(free)

    def prediction(self, parameters: ParameterValues) -> Float[np.ndarray, " entries"]:
        """Return the model's full data vector, before `bins` and `compression` are applied.

        Parameters
        ----------
        parameters
            The free parameters, as a dictionary or as a vector in the order of `names`.
        """
        values = self.target.priors.to_dict(self.as_vector(parameters))
        models = self._get_gaussian_likelihood().models
        return np.concatenate([model(values) for model in models], dtype=float)

    def derived_at(self, free: Float[np.ndarray, "*rows free"]) -> dict[str, np.ndarray]:
        """Return the derived parameters by name, for a batch of points.

        Parameters
        ----------
        free
            Vectors of the free parameters along the last axis, in the order of `names`.
        """
        if self.derived is None:
            return {}
        return map_rows(_compute_derived, (self.target.priors, self.derived), free)

    def goodness_of_fit(self, parameters: ParameterValues) -> dict[str, GoodnessOfFit]:
        """Return the chi-square of the fitted entries, and its p-value.

        After `compressed`, the result is still that of the uncompressed entries. A `compression`
        that leaves no degrees of freedom gives a p-value of NaN.

        Parameters
        ----------
        parameters
            The best-fit free parameters, as a dictionary or as a vector in the order of `names`.

        Returns
        -------
        dict
            ``chi_squared``, ``degrees_of_freedom`` and ``p_value`` for each cumulative sum of the
            covariance terms, with keys such as ``"data"`` and ``"data + emulator"``.
        """
        return self.comparison.compute_goodness_of_fit(self.prediction(parameters))

    def fisher(self, parameters: ParameterValues) -> Float[np.ndarray, "free free"]:
        """Return the Fisher matrix of the likelihood, without the priors' information.

        For a posterior from `from_log_likelihood`, it is the negative Hessian of that function.

        Parameters
        ----------
        parameters
            The fiducial free parameters, as a dictionary or as a vector in the order of `names`.
        """
        free = self.as_vector(parameters)
        if self._projected_data is None:
            return -np.asarray(_compute_likelihood_hessian(self.target, free), float)
        jacobian = np.asarray(_compute_residual_jacobian(self.target, free), float)
        return jacobian.T @ jacobian

    def compressed(self, parameters: ParameterValues) -> "Posterior":
        """Return a posterior whose data are compressed to one value per free parameter (MOPED).

        The Percival factors remain those of the uncompressed vector, because its covariance
        determines the compression.

        Parameters
        ----------
        parameters
            The point at which the compression preserves the Fisher matrix, as a dictionary or as a
            vector in the order of `names`.
        """
        result, data = copy.copy(self), copy.copy(self.comparison)
        free = self.as_vector(parameters)
        jacobian = np.asarray(_compute_residual_jacobian(self.target, free), float)
        data.whitening_matrix = np.linalg.qr(jacobian)[0].T @ data.whitening_matrix
        result._projected_data = data
        models = self._get_gaussian_likelihood().models
        likelihood = data.build_likelihood(models, self._output_shapes)
        result.target = Target(likelihood, self.target.priors, self.target.cut)
        return result

    def _get_gaussian_likelihood(self) -> GaussianLikelihood:
        if not isinstance(self.target.likelihood, GaussianLikelihood):
            raise ValueError(_NO_DATA_MESSAGE)
        return self.target.likelihood


def _prepare_callable(function: Any) -> Any:
    """Unwrap a jitted `Emulator`, or wrap any other function so that `jit` retraces it."""
    # `jit` would hide an emulator from the range checks, and compile its weights as constants.
    wrapped = getattr(function, "__wrapped__", None)
    return wrapped if isinstance(wrapped, Emulator) else wrap_to_bypass_jit_cache(function)


def map_rows(function: Callable, shared: Any, draws: np.ndarray) -> Any:
    """Apply ``function(shared, row)`` along the last axis of `draws`, in fixed-size chunks."""
    rows = draws.reshape(-1, draws.shape[-1])
    chunks = (rows[start : start + _CHUNK_SIZE] for start in range(0, len(rows), _CHUNK_SIZE))
    # Padding gives every chunk one shape, and so one compilation.
    results = [
        _map_chunk(function, shared, pad_rows(chunk, _CHUNK_SIZE, np.nan)) for chunk in chunks
    ]

    def concatenate_chunks(*outputs: Array) -> np.ndarray:
        values = np.concatenate(outputs, dtype=float)[: len(rows)]
        return values.reshape(*draws.shape[:-1], *values.shape[1:])

    return jax.tree.map(concatenate_chunks, *results)


@eqx.filter_jit
def _map_chunk(function: Callable, shared: Any, rows: Float[AnyArray, "rows columns"]) -> Any:
    return jax.vmap(lambda row: function(shared, row))(rows)


def _compute_derived(priors_and_function: tuple, free: Array) -> dict[str, Array]:
    priors, function = priors_and_function
    return dict(function(priors.to_dict(free)))


@eqx.filter_jit
def _compute_log_density(target: Target, free: Array) -> Array:
    log_likelihood, log_prior, margin = target.terms(free)
    # The model may be NaN outside the priors' support.
    return jnp.where((margin >= 0) & (log_prior != -jnp.inf), log_likelihood + log_prior, -jnp.inf)


@eqx.filter_jit
def _compute_residual_jacobian(target: Any, free: Array) -> Array:
    compute_residual = target.likelihood.compute_residual
    return jax.jacfwd(lambda free: compute_residual(target.priors.to_dict(free)))(free)


@eqx.filter_jit
def _compute_likelihood_hessian(target: Target, free: Array) -> Array:
    return jax.hessian(lambda free: target.terms(free)[0])(free)
