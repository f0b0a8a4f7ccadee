"""The Gaussian likelihood of a data vector."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from jaxmf._backend.arrays import AnyArray, ArrayLike, as_table
from jaxmf._backend.whitening import as_covariance, compute_whitening_matrix
from jaxmf.emulation import Emulator
from jaxmf.emulation.network import matmul_highest_precision
from jaxmf.inference.covariance import Covariance, Term

Model = Callable[[Mapping[str, Any]], Any]


class GoodnessOfFit(NamedTuple):
    """A chi-square, its degrees of freedom, and the probability of exceeding it."""

    chi_squared: float
    degrees_of_freedom: int
    p_value: float


class _WhitenedResidual(eqx.Module):
    """The contribution of one arbitrary model to the whitened residual."""

    model: Model
    data: Float[Array, " entries"]
    matrix: Float[Array, "entries whitened"]

    def __call__(self, values: Mapping[str, Any]) -> Float[Array, " whitened"]:
        return matmul_highest_precision(self.model(values) - self.data, self.matrix)


class GaussianLikelihood(eqx.Module):
    """The log likelihood ``-chi^2 / 2``, as a function of a dictionary of parameters."""

    models: tuple[Model, ...]
    parts: tuple[Model, ...]  # One for each model. Their sum is the whitened residual.

    def __init__(
        self, models: Sequence[Model], data: Sequence[np.ndarray], whitening_matrix: np.ndarray
    ):
        self.models = tuple(models)
        parts: list[Model] = []
        blocks = np.split(whitening_matrix.T, np.cumsum([len(segment) for segment in data]))
        for model, segment, block in zip(models, data, blocks, strict=False):
            if isinstance(model, Emulator) and model.transform is None:
                # Folding in float64 cancels the large means of data and model before rounding.
                parts.append(model.followed_by(block, -segment @ block))
            else:
                parts.append(
                    _WhitenedResidual(model, jnp.asarray(segment, float), jnp.asarray(block, float))
                )
        self.parts = tuple(parts)

    def compute_residual(self, values: Mapping[str, Any]) -> Float[Array, " whitened"]:
        """Return the whitened difference of the model and the data."""
        first, *others = (part(values) for part in self.parts)
        return sum(others, first)

    def __call__(self, values: Mapping[str, Any]) -> Float[Array, ""]:
        return -jnp.sum(self.compute_residual(values) ** 2) / 2


class ProjectedData:
    """A data vector and its covariance on the host, with the projection onto the fitted entries."""

    def __init__(
        self,
        data: ArrayLike,
        covariance: Covariance | ArrayLike,
        parameter_count: int,
        bins: ArrayLike | slice | None,
        compression: ArrayLike | None,
    ):
        if len(shape := np.shape(data)) != 1:
            raise ValueError(f"data must be one vector, got shape {shape}")
        (entry_count,) = shape
        if not isinstance(covariance, Covariance):
            covariance = Covariance({"data": Term(as_covariance(covariance))})
        if covariance.entries != entry_count:
            raise ValueError(
                f"data has {entry_count} entries, but covariance has {covariance.entries}"
            )
        self.data, self.covariance = as_table([data], "data")[0], covariance
        self.bins = _resolve_bins(bins, entry_count)
        self.projection = np.eye(entry_count)[self.bins]
        if compression is not None:
            matrix = as_table(compression, "compression")
            if matrix.shape[1] != len(self.bins):
                raise ValueError(
                    f"compression needs a column for each of {len(self.bins)} bins, got shape "
                    f"{matrix.shape}"
                )
            self.projection = matrix @ self.projection
        self.parameter_count = parameter_count
        self.terms = covariance.projected(self.projection).corrected(parameter_count)
        total = np.sum(list(self.terms.values()), axis=0)
        self.whitening_matrix = compute_whitening_matrix(total) @ self.projection

    def build_likelihood(self, models: Sequence[Model], shapes: list[tuple]) -> GaussianLikelihood:
        """Build the likelihood of `models`, whose outputs have `shapes` and are concatenated."""
        if any(len(shape) != 1 for shape in shapes) or sum(n for (n,) in shapes) != len(self.data):
            raise ValueError(f"data has {len(self.data)} entries, but the model gives {shapes}")
        segments = np.split(self.data, np.cumsum(shapes)[:-1])
        return GaussianLikelihood(models, segments, self.whitening_matrix)

    def compute_goodness_of_fit(self, prediction: AnyArray) -> dict[str, GoodnessOfFit]:
        """Return the goodness of fit for each cumulative sum of the covariance terms."""
        residual = self.projection @ (np.asarray(prediction, float) - self.data)
        degrees_of_freedom, results = max(len(residual) - self.parameter_count, 1), {}
        # A model can fit as many compressed values as it has parameters, so they cannot test it.
        if len(residual) < len(self.bins) and len(residual) <= self.parameter_count:
            degrees_of_freedom = 0
        uncorrected = list(self.covariance.projected(self.projection).terms.values())
        for term_count, total in enumerate(np.cumsum(list(self.terms.values()), axis=0), start=1):
            chi_squared = float(np.sum((compute_whitening_matrix(total) @ residual) ** 2))
            p_value = np.nan
            if degrees_of_freedom:
                p_value = _compute_p_value(residual, uncorrected[:term_count], degrees_of_freedom)
            name = " + ".join(list(self.terms)[:term_count])
            results[name] = GoodnessOfFit(chi_squared, degrees_of_freedom, p_value)
        return results


def _resolve_bins(bins: Any, entry_count: int) -> np.ndarray:
    """Return the indices that `bins` selects. It is None for all entries, or any NumPy index."""
    try:
        indices = np.arange(entry_count)[slice(None) if bins is None else bins]
    except IndexError as error:
        raise ValueError(f"bins must select among the {entry_count} entries: {error}") from error
    if indices.ndim != 1 or not 0 < len(indices) == len(set(indices)):
        raise ValueError(
            "bins must select one or more distinct entries, by a boolean mask, indices or a "
            f"slice; got {bins!r}"
        )
    return indices


def _compute_p_value(residual: np.ndarray, terms: list[Term], degrees_of_freedom: int) -> float:
    """Return the p-value of `residual` under Hotelling's T-squared distribution.

    `terms` must have no Percival factors, which would bias the p-value upwards.
    """
    whitening = compute_whitening_matrix(sum(term.matrix for term in terms))
    chi_squared = np.sum((whitening @ residual) ** 2)
    whitened_terms = [(whitening @ matrix @ whitening.T, mocks) for matrix, mocks in terms if mocks]
    # The sum of the terms is approximated by one sample covariance with the same sampling variance.
    variance = sum(
        (np.sum(matrix**2) + np.trace(matrix) ** 2) / (mocks - 1)
        for matrix, mocks in whitened_terms
    )
    if not variance:
        return float(special.chdtrc(degrees_of_freedom, chi_squared))
    effective_mocks = len(residual) * (len(residual) + 1) / variance
    denominator_dof = effective_mocks - degrees_of_freedom + 1
    f_statistic = chi_squared * denominator_dof / (effective_mocks * degrees_of_freedom)
    return float(special.fdtrc(degrees_of_freedom, denominator_dof, f_statistic))
