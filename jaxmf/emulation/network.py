"""Multilayer perceptrons."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray


def matmul_highest_precision(left: AnyArray, right: AnyArray) -> Array:
    """Multiply at full precision. TF32, the GPU default, has too few digits for a likelihood."""
    return jnp.matmul(left, right, precision="highest")


class Network(eqx.Module):
    """A multilayer perceptron with SiLU activations and a linear output layer."""

    weights: tuple[Float[AnyArray, "..."], ...]
    biases: tuple[Float[AnyArray, "..."], ...]

    @classmethod
    def init_random(
        cls, layer_sizes: tuple[int, ...], gain: float, rng: np.random.Generator
    ) -> "Network":
        """Draw Gaussian weights of variance ``gain / fan_in``, and set the biases to 0."""
        shapes = list(itertools.pairwise(layer_sizes))
        weights = (rng.normal(0, (gain / n) ** 0.5, (n, m)).astype(np.float32) for n, m in shapes)
        return cls(tuple(weights), tuple(np.zeros(m, np.float32) for _, m in shapes))

    def compute_features(self, inputs: Float[Array, "rows inputs"]) -> Float[Array, "rows width"]:
        """Return the activations of the last hidden layer."""
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            inputs = jax.nn.silu(matmul_highest_precision(inputs, weight) + bias[None])
        return inputs

    def __call__(self, inputs: Float[Array, "rows inputs"]) -> Float[Array, "rows outputs"]:
        features = self.compute_features(inputs)
        return matmul_highest_precision(features, self.weights[-1]) + self.biases[-1][None]

    def replace_output_layer(self, weight: np.ndarray, bias: np.ndarray) -> "Network":
        """Return a copy whose output layer has `weight` and `bias`."""
        weights, biases = (*self.weights[:-1], weight), (*self.biases[:-1], bias)
        return jax.tree.map(lambda values: jnp.asarray(values, float), Network(weights, biases))

    def compose_affine(self, matrix: np.ndarray, offset: np.ndarray) -> "Network":
        """Fold the map ``outputs @ matrix + offset`` into the output layer, in float64."""
        weight, bias = (np.asarray(layers[-1], float) for layers in (self.weights, self.biases))
        return self.replace_output_layer(weight @ matrix, bias @ matrix + offset)
