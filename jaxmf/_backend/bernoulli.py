"""Bernoulli samples that are exactly 0 or 1, with derivatives that keep their shot noise.

The derivative of a statistic's mean with respect to the probability of one galaxy is the change
that this galaxy causes. It is estimated as the mean of two derivatives with respect to the galaxy's
weight: at 1 if it was drawn, and at 0 if it is a near miss, whose threshold is slightly above its
mean. The estimate is unbiased for any statistic that is quadratic in the weights.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# Near misses per drawn galaxy. More would reduce the gradient's noise, but slow all later steps.
NEAR_MISS_RATIO = 1 / 3
# Rarer misses would each carry too much of the gradient, so it moves to the drawn rows.
_MIN_MISS_PROBABILITY = 0.02


def is_candidate(threshold: Float[Array, " rows"], mean: Float[Array, " rows"]) -> Array:
    """Return whether each row is drawn or is a near miss."""
    return (threshold <= (1 + NEAR_MISS_RATIO) * mean) & (mean > 0)


def sample_bernoulli_with_gradient(
    threshold: Float[Array, " rows"],
    mean: Float[Array, " rows"],
    candidate: Bool[Array, " rows"],
    uniform: Bool[Array, " rows"] | bool = True,
) -> Float[Array, " rows"]:
    """Return 1 for each `candidate` row with ``threshold <= mean``, and 0 for the others.

    `threshold` is a uniform variate where `uniform` is true, and a Poisson arrival time elsewhere.
    """
    probability = jnp.where(candidate, jax.lax.stop_gradient(mean), 1)
    is_drawn = candidate & (threshold <= probability)
    miss_probability = jnp.where(uniform, jnp.maximum(1 - probability, 0), jnp.inf)
    miss_weight = 0.5 / jnp.minimum(
        NEAR_MISS_RATIO * probability, jnp.maximum(miss_probability, _MIN_MISS_PROBABILITY)
    )
    hit_weight = (
        1 - jnp.minimum(NEAR_MISS_RATIO * probability, miss_probability) * miss_weight
    ) / probability
    tangent_weight = jnp.where(is_drawn, hit_weight, jnp.where(candidate, miss_weight, 0))
    return is_drawn + tangent_weight * zero_primal(mean)


@jax.custom_jvp
def zero_primal(values: Array) -> Array:
    """Return exact zeros with the tangent of `values`.

    The compiler could leave a rounding error in ``values - stop_gradient(values)``.
    """
    return jnp.zeros_like(values)


zero_primal.defjvps(lambda tangent, _, __: tangent)
