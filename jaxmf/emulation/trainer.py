"""Preprocessing of a training set, and concurrent fits of networks to subsets of its rows."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmf._backend.arrays import ArrayLike
from jaxmf._backend.whitening import compute_whitening_matrix
from jaxmf.emulation.emulator import InputScaler
from jaxmf.emulation.network import Network
from jaxmf.emulation.training_loop import Dataset, Recipe, compute_losses, optimize_network

RowMask = Bool[np.ndarray, " rows"]
_TRANSFORMS: dict[str, Callable] = {"log": np.log, "arcsinh": np.arcsinh}
_VALIDATION_FRACTION = 0.1
# With fewer held-out groups, their error is too noisy to select a weight decay.
_MIN_SCORING_GROUPS = 4
# Small inputs keep a network nearly linear in them, unless the data require curvature.
_COSMOLOGY_SCALE = 0.1
# The floor on the standard deviation of the standardised cosmologies along any principal axis.
_MIN_COSMOLOGY_STD = 0.1
_RIDGE_PENALTY = 1e-5


class FitJob(NamedTuple):
    """The rows and the weight decay with which one network is fitted."""

    is_training: RowMask
    weight_decay: float
    is_held_out: RowMask | None = None  # This is set for a network that is scored on these rows.


class FitResult(NamedTuple):
    """A network that predicts the transformed statistics, with its input scaler and its score."""

    network: Network
    scaler: InputScaler
    score: float  # The mean norm of the whitened error on held-out or validation rows.


class Trainer:
    """A training set whose scales come from the `is_training` rows. See `train` for the options."""

    def __init__(
        self,
        parameters: Float[np.ndarray, "rows inputs"],
        statistics: Float[np.ndarray, "rows entries"],
        group_indices: Int[np.ndarray, " rows"],
        is_training: RowMask,
        *,
        recipe: Recipe,
        transform: str | None,
        covariance: ArrayLike | None,
        rng: np.random.Generator,
        progress: Callable[[int], Any],
    ):
        self.parameters, self.group_indices, self.recipe = parameters, group_indices, recipe
        self.rng, self.progress = rng, progress
        # Every fit validates on those of its rows that have the smallest draws.
        self.uniform_draws = rng.random(len(parameters))
        self.outputs, self.unit = statistics, None
        if transform is not None:
            if transform not in _TRANSFORMS:
                raise ValueError(f"transform must be None, 'log' or 'arcsinh', got {transform!r}")
            if transform == "log" and not (statistics > 0).all():
                raise ValueError(
                    "transform='log' needs positive statistics, but their minimum is "
                    f"{statistics.min():.6g}; try 'arcsinh'"
                )
            median = np.median(np.abs(statistics[is_training]), axis=0)
            self.unit = np.where(median > 0, median, 1)
            self.outputs = _TRANSFORMS[transform](statistics / self.unit)

        self.whitening_matrix = np.diag(1 / compute_column_scales(self.outputs[is_training]))
        if covariance is not None:
            whitening = compute_whitening_matrix(covariance)
            if len(whitening) != statistics.shape[1]:
                raise ValueError(
                    f"covariance has {len(whitening)} entries, but statistics has "
                    f"{statistics.shape[1]}"
                )
            # Errors propagate through a transform with about its derivative at the median.
            self.whitening_matrix = (whitening * (1 if self.unit is None else self.unit)).T
        first_rows = np.unique(group_indices, return_index=True)[1]
        is_group_constant = (parameters == parameters[first_rows][group_indices]).all(axis=0)
        # Cosmological inputs start with zero weights, so without another input nothing would train.
        is_group_constant &= not is_group_constant.all()
        has_shared_groups = len(first_rows) <= len(parameters) / 2
        self.is_cosmological = is_group_constant & recipe.tailored & has_shared_groups

    def build_scaler(self, is_selected: RowMask) -> InputScaler:
        """Build the input standardisation for the selected rows."""
        rows = self.parameters[is_selected]
        centre, is_varying = rows.mean(axis=0), np.ptp(rows, axis=0) > 0
        factor = is_varying / compute_column_scales(rows)
        shrinkage_mask = self.is_cosmological & is_varying
        cosmologies = np.unique((rows - centre) * factor * shrinkage_mask, axis=0)
        factor = factor * np.where(self.is_cosmological, _COSMOLOGY_SCALE, 1)
        if len(cosmologies) > shrinkage_mask.sum():
            return InputScaler(centre, factor)
        eigenvalues, eigenvectors = np.linalg.eigh(cosmologies.T @ cosmologies / len(cosmologies))
        stds = np.sqrt(np.maximum(eigenvalues, _MIN_COSMOLOGY_STD**2))
        whitening = shrinkage_mask[:, None] * eigenvectors / stds
        whitening /= np.linalg.norm(cosmologies @ whitening, axis=1).max() * _COSMOLOGY_SCALE
        return InputScaler(centre, factor, whitening, shrinkage_mask)

    def run_jobs(self, jobs: Sequence[FitJob]) -> list[FitResult]:
        """Run `jobs` in parallel threads, because one small network cannot saturate a machine."""
        is_x64_enabled = jnp.result_type(float) == np.float64

        def run_job(job: FitJob, rng: np.random.Generator) -> FitResult:
            with jax.enable_x64(is_x64_enabled):  # The setting is thread-local.
                return self._fit_network(job, rng)

        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(run_job, jobs, self.rng.spawn(len(jobs))))

    def _fit_network(self, job: FitJob, rng: np.random.Generator) -> FitResult:
        recipe, scaler = self.recipe, self.build_scaler(job.is_training)
        rows = np.flatnonzero(job.is_training)
        validation_count = int(np.ceil(_VALIDATION_FRACTION * len(rows)))
        shuffled_rows = rows[np.argsort(self.uniform_draws[rows])]
        validation_rows, training_rows = np.split(shuffled_rows, [validation_count])

        mean = self.outputs[rows].mean(axis=0)
        targets = (self.outputs - mean) @ self.whitening_matrix
        if recipe.tailored:
            components = np.linalg.eigh(targets[rows].T @ targets[rows])[1][:, ::-1]
            targets = targets @ components[:, : recipe.width]
        stds = targets[rows].std(axis=0)
        stds = np.maximum(stds, 1e-6 * stds.max() + 1e-30)
        weights = jnp.asarray(stds**2 / np.sum(stds**2))
        dataset = Dataset(scaler(self.parameters), jnp.asarray(targets / stds), weights)

        network, split = self._init_network(len(stds), rng), (training_rows, validation_rows)
        network = optimize_network(
            network, dataset, split, recipe, job.weight_decay, rng, self.progress
        )
        if recipe.tailored:
            fitted_rows = rows if job.is_held_out is None else training_rows
            network = self._refit_output_layer(network, dataset, fitted_rows)
        else:
            unscaling_matrix = stds[:, None] * np.linalg.inv(self.whitening_matrix)
            network = network.compose_affine(unscaling_matrix, mean)

        scoring_rows = validation_rows
        if (
            job.is_held_out is not None
            and len(set(self.group_indices[job.is_held_out])) >= _MIN_SCORING_GROUPS
        ):
            scoring_rows = np.flatnonzero(job.is_held_out)
        errors = (np.asarray(network(dataset.inputs)) - self.outputs)[scoring_rows]
        score = float(np.linalg.norm(errors @ self.whitening_matrix, axis=1).mean())
        return FitResult(network, scaler, score)

    def _init_network(self, output_count: int, rng: np.random.Generator) -> Network:
        hidden_sizes = [self.recipe.width] * self.recipe.depth
        layer_sizes = (len(self.is_cosmological), *hidden_sizes, output_count)
        if not self.recipe.tailored:
            return Network.init_random(layer_sizes, 1 / 3, rng)
        # Zero-initialise the output layer and the first-layer weights of the cosmological inputs,
        # so that directions which the training set does not constrain have no random slope.
        network = Network.init_random(layer_sizes, 2, rng)
        first, *hidden, last = network.weights
        return Network((first * ~self.is_cosmological[:, None], *hidden, 0 * last), network.biases)

    def _refit_output_layer(self, network: Network, dataset: Dataset, rows: np.ndarray) -> Network:
        """Refit the output layer to all entries by ridge regression.

        This removes the shrinkage from weight decay, and restores the truncated components.
        """
        features = np.asarray(network.compute_features(dataset.inputs), float)[rows]
        features, mean = np.column_stack([features, np.ones(len(rows))]), self.outputs[rows].mean(0)
        # Weighting each row by the inverse norm of its error matches the robust loss.
        weighted = features / compute_losses(network, dataset, rows, robust=True)[:, None]
        gram = weighted.T @ features
        gram += _RIDGE_PENALTY * np.mean(np.diag(gram)) * np.eye(len(gram))
        coefficients = np.linalg.solve(gram, weighted.T @ (self.outputs[rows] - mean))
        return network.replace_output_layer(coefficients[:-1], coefficients[-1] + mean)


def compute_column_scales(rows: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, " columns"]:
    """Return each column's standard deviation, or 1 for a constant column (not rounding noise)."""
    return np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0), 1)
