"""Minkowski functionals of a field."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    as_floats,
    fill_nan_if_invalid,
    is_concretely_false,
    is_traced,
)
from jaxmf._backend.loops import materialize
from jaxmf._backend.tuning import get_tuning
from jaxmf.fields import Grid
from jaxmf.statistics.minkowski.hard import compute_hard_sums
from jaxmf.statistics.minkowski.soft import compute_soft_sums

MAX_THRESHOLDS = 100_000


def minkowski_functionals(
    field: ArrayLike,
    grid: Grid,
    thresholds: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    softness: ArrayLike = 0.0,
) -> Float[Array, "thresholds 4"]:
    """Measure W0 to W3 of the voxels strictly above each threshold, by Crofton's formula.

    The four columns are the volume, one sixth of the surface area, the integrated mean curvature
    divided by 3 pi, and the Euler characteristic. Each is per unit volume, so W_k is in (h/Mpc)^k.
    The cost does not depend on the number of thresholds.

    Parameters
    ----------
    field
        An array of shape ``grid.shape``, with one value per node.
    grid
        The grid of `field`, which sets the cell size and the periodicity.
    thresholds
        A 1-D array in the units of `field`, in any order. It is rounded to the dtype of `field`.
    mask
        A boolean array that is True where `field` is valid; by default all voxels are. A 2x2x2
        block is counted only if all its voxels are valid, so the mask's boundary adds no surface.
        Values outside the mask are ignored, including NaN.
    softness
        A concrete 0 selects the hard estimator, which has no gradient in `field` or `thresholds`.
        Any other value, including a traced one, replaces the step function by a sigmoid of this
        width in the units of `field`. The result equals the hard curves convolved with a logistic
        kernel. Start with a tenth of the field's standard deviation, and use the same value for the
        data and the model.

    Raises
    ------
    ValueError
        If a valid voxel is not finite or the mask is empty; under `jit` the curves are NaN instead.
        Also if the hard estimator is differentiated with respect to `field` or `thresholds`.
    """
    field, mask = grid.as_field(field), grid.as_mask(mask)
    thresholds, sigmoid_width = as_thresholds(thresholds), as_softness(softness)
    curves, has_volume, is_valid = _compute_functionals(
        field, grid, thresholds, mask, sigmoid_width, get_tuning().tile_voxels
    )
    if is_concretely_false(has_volume):
        raise ValueError("the mask is empty: no 2x2x2 block of voxels is valid")
    if is_concretely_false(is_valid):
        grid.require_finite(field, mask)
        thresholds, sigmoid_width = jax.lax.stop_gradient((thresholds, sigmoid_width))
        raise ValueError(
            "the smooth estimator requires finite thresholds and a positive softness, which for "
            "more than 380 thresholds must be at least 1e-4 of their range; got "
            f"softness={sigmoid_width} and {len(thresholds)} thresholds from {thresholds.min()} "
            f"to {thresholds.max()}. Use softness=0 for the hard estimator"
        )
    return curves


def as_thresholds(thresholds: ArrayLike) -> Float[AnyArray, " thresholds"]:
    """Validate `thresholds`, and return them as a 1-D floating-point array."""
    thresholds = as_floats(thresholds, "thresholds")
    if thresholds.ndim != 1 or thresholds.size == 0:
        raise ValueError(
            f"thresholds must be a non-empty list of numbers, got shape {thresholds.shape}"
        )
    if thresholds.size > MAX_THRESHOLDS:
        raise ValueError(
            f"thresholds may have at most {MAX_THRESHOLDS:,} entries, got {thresholds.size:,}"
        )
    if not is_traced(thresholds) and np.isnan(thresholds).any():
        raise ValueError(
            f"thresholds must not be NaN, got NaN at index {np.isnan(thresholds).argmax()}"
        )
    return thresholds


def as_softness(softness: ArrayLike) -> Float[AnyArray, ""] | None:
    """Validate `softness`. Return None for a concrete 0, which selects the hard estimator."""
    softness = as_floats(softness, "softness")
    if softness.ndim != 0:
        raise ValueError(f"softness must be a scalar, got shape {softness.shape}")
    if is_traced(softness):
        return softness
    if not 0 <= float(softness) < np.inf:
        raise ValueError(f"softness must be 0 or positive, and finite, got {softness}")
    return softness if float(softness) else None


@partial(jax.jit, static_argnums=5)
def _compute_functionals(
    field: Array,
    grid: Grid,
    thresholds: Array,
    mask: Array | None,
    softness: Array | None,
    tile_voxels: int,
) -> tuple[Array, Bool[Array, ""], Bool[Array, ""]]:
    # Each threshold is looked up in the sorted thresholds. If XLA recomputed them for each use, it
    # could round them differently, and a threshold would get its neighbour's result.
    rounded_thresholds = materialize(lambda: thresholds.astype(field.dtype))
    inputs = (field, jnp.asarray(grid.cell_size, field.dtype), rounded_thresholds)
    layout = (mask, grid.periodic, tile_voxels)
    if softness is None:
        sums, block_count, is_valid = compute_hard_sums(*inputs, *layout)
    else:
        sums, block_count, is_valid = compute_soft_sums(
            *inputs, softness.astype(field.dtype), *layout
        )
    is_valid &= ~jnp.isnan(thresholds).any() & jnp.all(grid.box_size > 0)
    return (
        fill_nan_if_invalid(is_valid & (block_count > 0), sums / block_count.astype(sums.dtype)),
        block_count > 0,
        is_valid,
    )
