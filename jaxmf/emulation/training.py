"""Training of an emulator, with its error estimated on held-out simulations."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxmf._backend.arrays import ArrayLike, as_table
from jaxmf._backend.random import as_key, make_numpy_generator
from jaxmf.emulation.emulator import Bounds, Emulator
from jaxmf.emulation.groups import MIN_GROUP_COUNT, infer_groups
from jaxmf.emulation.trainer import FitJob, FitResult, RowMask, Trainer, compute_column_scales
from jaxmf.emulation.training_loop import PAPER_RECIPE, Recipe

RECIPES: dict[Any, Recipe] = {"default": Recipe(), "paper": PAPER_RECIPE}
DENSITY_RECIPE = Recipe(width=48, depth=3, members=1, least_steps=7000)
MIN_ROWS, _HELD_OUT_FRACTION = 40, 0.12


def train(
    parameters: Mapping[str, ArrayLike] | ArrayLike,
    statistics: ArrayLike,
    key: PRNGKeyArray,
    *,
    groups: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    ranges: Mapping[str, Bounds] | None = None,
    covariance: ArrayLike | None = None,
    transform: str | None = None,
    test_groups: Collection | None = None,
    recipe: Recipe | str = "default",
    approximate: bool = False,
    progress: Callable[[int], Any] | None = None,
) -> Emulator:
    """Train an emulator, and measure its error on groups that are held out of training.

    Parameters
    ----------
    parameters
        The inputs, as an array of shape ``(samples, parameters)`` or a dictionary of columns. At
        least 40 samples are needed.
    statistics
        The data vectors, of shape ``(samples, entries)``.
    key
        A JAX random key.
    groups
        The label of each sample's simulation. Parameters that are constant within every group are
        treated as cosmological. By default the groups are inferred from repeated parameter values,
        and ambiguous repeats raise `ValueError`. If no value repeats, each sample is its own group.
    names
        The names of the parameters; ``p0``, ``p1``, ... by default. If `parameters` is a
        dictionary, its keys are used.
    ranges
        The declared ``(low, high)`` by parameter name, as in `Emulator.with_ranges`. The default is
        the range of the training samples.
    covariance
        The covariance matrix of the data. If it is given, the loss is based on the chi-square,
        which is recommended. By default each entry is scaled by its standard deviation over the
        samples.
    transform
        ``"log"`` or ``"arcsinh"``, for statistics that span orders of magnitude; none by default.
        Predictions and residuals are returned in the original units.
    test_groups
        The labels of groups to exclude from training and to measure the error on. By default the
        emulator is trained on all groups, and the error comes from two auxiliary networks that
        each hold out 12% of the groups. A recipe that is not `tailored` instead holds out 12% of
        the groups as its test set.
    recipe
        ``"default"``, ``"paper"`` for the recipe of arXiv:2501.01698, or a `Recipe`.
    approximate
        Whether the mocks use approximate halos. Chains that use the emulator are then labelled as
        approximate.
    progress
        A callback that receives the number of optimiser steps since its previous call. By default
        progress is not reported.

    Returns
    -------
    Emulator
        The trained emulator. Printing it shows its ranges and its held-out error.
    """
    names, inputs, outputs = _validate_training_set(names, parameters, statistics)
    row_labels = _resolve_groups(groups, test_groups, inputs, names)
    if not isinstance(recipe := RECIPES.get(recipe, recipe), Recipe):
        raise ValueError(f"recipe must be 'default', 'paper' or a Recipe, got {recipe!r}")
    rng = make_numpy_generator(as_key(key))
    labels, group_indices = np.unique(row_labels, return_inverse=True)
    if len(labels) < MIN_GROUP_COUNT:
        raise ValueError(
            f"groups must have at least {MIN_GROUP_COUNT} distinct labels, got {len(labels)}; for "
            "a single simulation, omit groups"
        )
    is_test = _select_test_rows(row_labels, test_groups)
    shuffled_groups = rng.permutation(np.unique(group_indices[~is_test]))
    fold_size = max(round(_HELD_OUT_FRACTION * len(shuffled_groups)), 1)
    folds = [
        np.isin(group_indices, shuffled_groups[start : start + fold_size])
        for start in (0, fold_size)
    ]
    if test_groups is None and not recipe.tailored:
        is_test = folds.pop()

    trainer = Trainer(
        inputs,
        outputs,
        group_indices,
        ~is_test,
        recipe=recipe,
        transform=transform,
        covariance=covariance,
        rng=rng,
        progress=progress or (lambda _: None),
    )
    bounds = np.array([inputs[~is_test].min(axis=0), inputs[~is_test].max(axis=0)])
    template = Emulator(
        trainer.build_scaler(~is_test), (), trainer.unit, bounds, bounds, None, names, transform, ""
    )
    template = template.with_ranges(ranges or {})  # This validates `ranges` before training starts.

    def build_emulator(*results: FitResult) -> Emulator:
        networks = tuple(result.network for result in results)
        return dataclasses.replace(template, inputs=results[0].scaler, members=networks)

    weight_decay, members, fold_results = _fit_networks(trainer, is_test, folds)
    emulator = build_emulator(*members)
    fold_emulators = map(build_emulator, fold_results)
    evaluations = list(zip(fold_emulators, folds, strict=False)) or [(emulator, is_test)]
    residuals = np.concatenate(
        [(outputs - np.asarray(each(inputs, extrapolate=True)))[rows] for each, rows in evaluations]
    )
    held_out_groups = np.concatenate([group_indices[rows] for _, rows in evaluations])
    if covariance is None:
        scaled_residuals = residuals / compute_column_scales(outputs)
    else:
        scaled_residuals = residuals / np.sqrt(np.diag(np.asarray(covariance)))
    provenance = {
        "jaxmf": version("jaxmf"),
        "recipe": dataclasses.asdict(recipe) | {"weight_decays": [weight_decay]},
        "whitened": covariance is not None,
        "rows": int(np.sum(~is_test)),
        "entries": outputs.shape[1],
        "groups": len(labels),
        "held_out_groups": len(np.unique(held_out_groups)),
        "test_groups": np.unique(row_labels[is_test]).astype(str).tolist(),
        "samples_sha256": hashlib.sha256(np.hstack([inputs, outputs]).tobytes()).hexdigest(),
        "key": np.asarray(jax.random.key_data(as_key(key))).tolist(),
        "error": float(np.sqrt(np.mean(scaled_residuals**2))),
        "mean_error": float(np.sqrt(np.mean(scaled_residuals.mean(axis=0) ** 2))),
        "error_unit": "of the samples' spread" if covariance is None else "of the data's error",
        "approximate": bool(approximate),
    }
    return dataclasses.replace(emulator, residuals=residuals, history=json.dumps(provenance))


def train_density(
    parameters: Mapping[str, ArrayLike] | ArrayLike,
    densities: ArrayLike,
    key: PRNGKeyArray,
    **options: Any,
) -> Emulator:
    """Train an emulator of the galaxy number density, for `DensityCut`.

    Parameters
    ----------
    parameters
        The inputs, as an array of shape ``(samples, parameters)`` or a dictionary of columns.
        Include every HOD of the design, not only those that reach the target density.
    densities
        The positive number density of each sample before downsampling, in the units of the cut's
        `minimum`, usually (h/Mpc)^3.
    key
        A JAX random key.
    **options
        Keyword arguments of `train`. Here `transform` defaults to ``"log"``, and `recipe` to one
        network with 3 hidden layers of 48 units.
    """
    options = {"recipe": DENSITY_RECIPE, "transform": "log", **options}
    return train(parameters, densities, key, **options)


def _validate_training_set(
    names: Sequence[str] | None,
    parameters: Mapping[str, ArrayLike] | ArrayLike,
    statistics: ArrayLike,
) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """Return the parameter names, and `parameters` and `statistics` as float64 tables."""

    def as_columns(values: ArrayLike, name: str) -> np.ndarray:
        return as_table(np.reshape(values, (-1, 1)) if np.ndim(values) == 1 else values, name)

    if isinstance(parameters, Mapping):
        shapes = {name: np.shape(column) for name, column in parameters.items()}
        if len(set(shapes.values())) != 1:
            raise ValueError(f"the columns of parameters must have one length, got shapes {shapes}")
        names, parameters = list(parameters), np.asarray(list(parameters.values())).T
    inputs, outputs = as_columns(parameters, "parameters"), as_columns(statistics, "statistics")
    row_count, parameter_count = inputs.shape
    names = tuple(f"p{n}" for n in range(parameter_count)) if names is None else tuple(names)
    if not MIN_ROWS <= row_count == len(outputs):
        raise ValueError(
            f"parameters and statistics must have the same number of rows, at least {MIN_ROWS}; "
            f"got {row_count} and {len(outputs)}"
        )
    if not len(set(names)) == len(names) == parameter_count:
        raise ValueError(f"names must have {parameter_count} distinct entries, got {names}")
    return names, inputs, outputs


def _resolve_groups(
    groups: ArrayLike | None,
    test_groups: Collection | None,
    inputs: np.ndarray,
    names: Sequence[str],
) -> np.ndarray:
    """Return each row's group label, inferred from `inputs` if `groups` is None."""
    if groups is None:
        groups = infer_groups(inputs, names)
        if test_groups is not None and not np.array_equal(groups, np.arange(len(inputs))):
            raise ValueError(
                "the samples share parameter values, so test_groups needs groups=, with a label "
                "for each sample's simulation"
            )
    if len(row_labels := np.ravel(groups)) != len(inputs):
        raise ValueError(
            f"groups must label each of {len(inputs)} rows, got {len(row_labels)} labels"
        )
    return row_labels


def _select_test_rows(row_labels: np.ndarray, test_groups: Collection | None) -> RowMask:
    """Return the mask of the rows whose label is in `test_groups`."""
    if test_groups is None:
        return np.zeros(len(row_labels), bool)
    is_test = np.isin(row_labels, list(test_groups))
    training_row_count = np.sum(~is_test)
    is_subset = np.isin(list(test_groups), row_labels).all()
    if not (is_subset and is_test.any() and training_row_count >= MIN_ROWS):
        labels = np.array2string(np.unique(row_labels), separator=", ", threshold=20)
        raise ValueError(
            f"test_groups={test_groups} must be a non-empty subset of the group labels {labels} "
            f"and must leave at least {MIN_ROWS} training rows; it leaves {training_row_count}"
        )
    return is_test


def _fit_networks(
    trainer: Trainer, is_test: RowMask, folds: list[RowMask]
) -> tuple[float, list[FitResult], list[FitResult]]:
    """Select the weight decay, and fit the ensemble's members with it.

    Return the weight decay, the members and, if there is no test set, one network for each fold
    that was fitted without that fold.
    """
    weight_decays, member_count = trainer.recipe.weight_decays, trainer.recipe.members
    weight_decay, is_training, fold_results = weight_decays[0], ~is_test, []
    # If there is only one training group, it cannot be held out.
    is_held_out = folds[0] & (is_training & ~folds[0]).any()
    if len(weight_decays) > 1 or is_training.all():
        trials = trainer.run_jobs(
            [FitJob(is_training & ~is_held_out, each, is_held_out) for each in weight_decays]
        )
        best_index = int(np.argmin([trial.score for trial in trials]))
        weight_decay, fold_results = weight_decays[best_index], [trials[best_index]]
    member_jobs = [FitJob(is_training, weight_decay)] * member_count
    if not is_training.all():
        return weight_decay, trainer.run_jobs(member_jobs), []
    *members, fold_result = trainer.run_jobs([*member_jobs, FitJob(~folds[1], weight_decay)])
    return weight_decay, members, [*fold_results, fold_result]
