"""The AdamW training loop of one network, with early stopping."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import Scalar, pad_rows, round_up_capacity
from jaxmf.emulation.network import Network

# The minimum number of steps between validations, under the fixed learning-rate schedule.
_MIN_VALIDATION_INTERVAL = 250
# Otherwise the rate is halved after each plateau of this many epochs without an improvement.
_PLATEAU_EPOCHS, _MAX_PLATEAUS, _MAX_EPOCHS = 10, 3, 2000
# The robust loss is quadratic below this error norm, in units of the targets' standard deviation.
_ROBUST_LOSS_SCALE = 0.003


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The architecture and the training hyperparameters. The defaults are those of `train`.

    Parameters
    ----------
    width
        The number of units in each hidden layer.
    depth
        The number of hidden layers.
    members
        The number of networks in the ensemble, whose outputs are averaged.
    batch_size
        The number of samples in each AdamW step.
    learning_rate
        The peak learning rate of AdamW.
    weight_decays
        The candidate weight decays. The one with the lowest held-out error is used.
    epochs
        The number of passes over the training set, during which the learning rate falls linearly
        to 0 after a short warm-up. With None, the rate is instead halved whenever the validation
        loss has not improved for 10 epochs, and training stops after 30 such epochs.
    least_steps
        The minimum number of optimiser steps, which lengthens the schedule for a small training
        set. It is ignored if `epochs` is None.
    tailored
        Whether to use principal components as outputs, a robust loss, a regularised dependence on
        cosmology, and an output layer refitted by least squares. If False, the loss is the mean
        squared error of the standardised outputs.
    """

    width: int = 128
    depth: int = 4
    members: int = 2
    batch_size: int = 128
    learning_rate: float = 5e-3
    weight_decays: tuple[float, ...] = (0.015, 0.08)
    epochs: int | None = 70
    least_steps: int = 12_000
    tailored: bool = True

    def __post_init__(self) -> None:
        sizes = self.width, self.depth, self.members, self.batch_size, len(self.weight_decays)
        if (
            min(*sizes, self.epochs or 1) < 1
            or not self.learning_rate > 0
            or min(self.weight_decays) < 0
        ):
            raise ValueError(
                "width, depth, members, batch_size, epochs and learning_rate must be positive, and "
                f"weight_decays must have one or more non-negative values; got {self}"
            )


PAPER_RECIPE = Recipe(512, 4, 1, 256, 1e-3, (0.01,), epochs=None, tailored=False)


class Dataset(NamedTuple):
    """The scaled inputs and the targets that a network is fitted to."""

    inputs: Float[Array, "rows inputs"]
    targets: Float[Array, "rows outputs"]
    weights: Float[Array, " outputs"]  # The weight of each output's squared error.


@partial(jax.jit, static_argnums=3)
def _compute_batch_losses(network: Network, dataset: Dataset, rows: Array, robust: bool) -> Array:
    errors = network(dataset.inputs[rows]) - dataset.targets[rows]
    squared_norms = jnp.sum(errors**2 * dataset.weights[None], axis=1)
    # The robust loss is the error's norm, so that noisy mocks of extreme HODs do not dominate.
    return jnp.sqrt(squared_norms + _ROBUST_LOSS_SCALE**2) if robust else squared_norms


@partial(jax.jit, static_argnums=6)
def _run_optimizer_steps(
    network: Network,
    state: Any,
    dataset: Dataset,
    batches: Array,
    learning_rates: Array,
    weight_decay: Array,
    robust: bool,
) -> tuple[Network, Any]:
    """Take one AdamW step for each row of `batches`, which holds row indices of `dataset`."""
    import optax

    def compute_mean_loss(network: Network, rows: Array) -> Array:
        return _compute_batch_losses(network, dataset, rows, robust).mean()

    def take_step(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
        (network, state), (rows, learning_rate) = carry, inputs
        gradients = jax.grad(compute_mean_loss)(network, rows)
        optimizer = _build_optimizer(learning_rate, weight_decay)
        updates, state = optimizer.update(gradients, state, network)
        return (optax.apply_updates(network, updates), state), None

    return jax.lax.scan(take_step, (network, state), (batches, learning_rates))[0]


def _build_optimizer(learning_rate: Scalar, weight_decay: Scalar) -> Any:
    """Build AdamW with weight decay on the weight matrices, and none on the biases."""
    import optax

    def build_decay_mask(network: Network) -> Any:
        return jax.tree.map(lambda values: values.ndim == 2, network)

    return optax.adamw(learning_rate, b2=0.99, weight_decay=weight_decay, mask=build_decay_mask)


def optimize_network(
    network: Network,
    dataset: Dataset,
    split: tuple[np.ndarray, np.ndarray],
    recipe: Recipe,
    weight_decay: float,
    rng: np.random.Generator,
    progress: Callable[[int], Any],
) -> Network:
    """Train on the rows ``split[0]``, and return the network with the best loss on ``split[1]``."""
    training_rows, validation_rows = split
    # An epoch counts all rows of `dataset`, so that every ensemble member shares one compilation.
    steps_per_round = steps_per_epoch = max(len(dataset.inputs) // recipe.batch_size, 1)
    round_count = _MAX_EPOCHS
    if recipe.epochs is not None:
        total_steps = max(recipe.epochs * steps_per_epoch, recipe.least_steps)
        steps_per_round = min(max(steps_per_epoch, _MIN_VALIDATION_INTERVAL), total_steps)
        round_count = total_steps // steps_per_round
    network = jax.tree.map(lambda values: jnp.asarray(values, float), network)
    state, learning_rate = _build_optimizer(0.0, 0.0).init(network), recipe.learning_rate
    best_network, best_loss, stalled_rounds = network, np.inf, 0
    rows_per_round = steps_per_round * recipe.batch_size
    permutation_count = -(-rows_per_round // len(training_rows))
    for round_index in range(round_count):
        permutations = [rng.permutation(training_rows) for _ in range(permutation_count)]
        batches = np.concatenate(permutations)[:rows_per_round].reshape(steps_per_round, -1)
        schedule = np.ones(steps_per_round)
        if recipe.epochs is not None:
            fraction = (round_index + np.arange(steps_per_round) / steps_per_round) / round_count
            schedule = np.minimum(30 * fraction + 0.01, 1) * (1 - fraction)
        rates = learning_rate * schedule
        network, state = _run_optimizer_steps(
            network, state, dataset, batches, rates, np.array(weight_decay), recipe.tailored
        )
        loss = compute_losses(network, dataset, validation_rows, recipe.tailored).mean()
        progress(steps_per_round)
        stalled_rounds = 0 if loss < 0.999 * best_loss else stalled_rounds + 1
        if loss < best_loss:
            best_network, best_loss = network, loss
        if recipe.epochs is None and stalled_rounds and not stalled_rounds % _PLATEAU_EPOCHS:
            if stalled_rounds == _PLATEAU_EPOCHS * _MAX_PLATEAUS:
                break
            learning_rate /= 2
    if not np.isfinite(best_loss):
        raise ValueError(
            f"the training has diverged with learning_rate={recipe.learning_rate}; lower it in "
            "the recipe"
        )
    return best_network


def compute_losses(
    network: Network, dataset: Dataset, rows: np.ndarray, robust: bool
) -> np.ndarray:
    """Return the loss of each row of `dataset` whose index is in `rows`."""
    padded_rows = pad_rows(rows, round_up_capacity(len(rows)), 0)
    losses = _compute_batch_losses(network, dataset, padded_rows, robust)
    return np.asarray(losses, float)[: len(rows)]
