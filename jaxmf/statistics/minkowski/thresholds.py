"""Selection of thresholds by standard deviation, by volume fraction, or from mean curves."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray, ArrayLike, fill_nan_if_invalid, is_concretely_false
from jaxmf.fields import Grid
from jaxmf.statistics.minkowski.functionals import as_thresholds, minkowski_functionals

DEFAULT_THRESHOLD_COUNTS = (60, 80, 100, 120)
# Four iterations bracket a threshold to 2^-24 of the field's range.
_ITERATION_COUNT, _SUBINTERVAL_COUNT = 4, 64


def thresholds_in_sigma(
    field: ArrayLike, grid: Grid, nu: ArrayLike, *, mask: ArrayLike | None = None
) -> Float[Array, " thresholds"]:
    """Return the thresholds ``mean + nu * sigma``, from the valid voxels of a field.

    Parameters
    ----------
    field
        An array of shape ``grid.shape``, with one value per node.
    grid
        The grid of `field`.
    nu
        A 1-D array of offsets from the field's mean, in units of its standard deviation.
    mask
        A boolean array that is True where `field` is valid. By default all voxels are valid.
    """
    field, mask = grid.as_field(field), grid.as_mask(mask)
    mean, sigma = compute_mean_and_sigma(field, mask)
    if is_concretely_false(jnp.isfinite(sigma)):
        grid.require_finite(field, mask)
    return mean + sigma * as_thresholds(nu).astype(sigma.dtype)


@jax.jit
def compute_mean_and_sigma(
    field: Array, mask: Array | None
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the mean and standard deviation of the valid voxels of `field`."""
    # Masked NaNs would otherwise propagate to the gradient.
    field = field if mask is None else jnp.where(mask, field, 0)
    return jnp.mean(field, where=mask), jnp.std(field, where=mask)


def thresholds_by_volume(
    field: ArrayLike, grid: Grid, fractions: ArrayLike, *, mask: ArrayLike | None = None
) -> Float[Array, " thresholds"]:
    """Return the thresholds at which the volume fraction W0 equals `fractions`.

    Curves at these thresholds are invariant under any increasing transformation of the field. The
    derivative of a threshold is the mean derivative of the voxels within a few hundredths of a
    standard deviation of it.

    Parameters
    ----------
    field
        An array of shape ``grid.shape``, with one value per node.
    grid
        The grid of `field`.
    fractions
        A 1-D array of the fractions of the valid volume above each threshold, from 0 to 1.
    mask
        A boolean array that is True where `field` is valid. By default all voxels are valid.
    """
    field, mask, fractions = grid.as_field(field), grid.as_mask(mask), as_thresholds(fractions)
    validate_fractions(fractions)
    thresholds = _solve_volume_thresholds_jit((field, fractions.astype(field.dtype)), grid, mask)
    if is_concretely_false(jnp.isfinite(thresholds).all()):
        minkowski_functionals(field, grid, [0.0], mask=mask)  # raises an error with the cause
    return thresholds


def validate_fractions(fractions: Float[AnyArray, " thresholds"]) -> None:
    """Raise `ValueError` unless all `fractions` lie between 0 and 1."""
    if is_concretely_false(((fractions >= 0) & (fractions <= 1)).all()):
        fractions = jax.lax.stop_gradient(fractions)
        raise ValueError(
            f"volume fractions must lie between 0 and 1, got {fractions.min()} to {fractions.max()}"
        )


@eqx.filter_custom_jvp
def _solve_volume_thresholds(inputs: tuple[Array, Array], grid: Grid, mask: Array | None) -> Array:
    field, fractions = inputs
    low = jnp.min(field, where=mask, initial=jnp.inf)
    high = jnp.max(field, where=mask, initial=-jnp.inf)
    steps = jnp.linspace(0, 1, _SUBINTERVAL_COUNT + 1, dtype=field.dtype)[None]

    def refine_bracket(bracket: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        low, high = (end[:, None] for end in bracket)
        candidates = jnp.where(steps < 1, low + (high - low) * steps, high)
        volume = minkowski_functionals(field, grid, candidates.ravel(), mask=mask)[:, 0]
        lower_index = jnp.sum(
            volume.reshape(candidates.shape)[:, 1:-1] > fractions[:, None], axis=1
        )
        rows = jnp.arange(len(candidates))
        bracket = candidates[rows, lower_index], candidates[rows, lower_index + 1]
        return bracket, jnp.isfinite(volume[0])

    initial_bracket = (jnp.full_like(fractions, low), jnp.full_like(fractions, high))
    (_, thresholds), is_valid = jax.lax.scan(
        refine_bracket, initial_bracket, length=_ITERATION_COUNT
    )
    return fill_nan_if_invalid(is_valid[0] & (fractions >= 0) & (fractions <= 1), thresholds)


@_solve_volume_thresholds.def_jvp
def _solve_volume_thresholds_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Differentiate ``W0(field, thresholds) = fractions`` implicitly, with a softened W0."""
    (field, fractions), grid, mask = primals
    thresholds = _solve_volume_thresholds(*primals)
    softness = 0.02 * compute_mean_and_sigma(field, mask)[1]

    def compute_volume(field: Array, thresholds: Array) -> Array:
        return minkowski_functionals(field, grid, thresholds, mask=mask, softness=softness)[:, 0]

    _, volume_derivative = jax.jvp(
        lambda values: compute_volume(field, values), (thresholds,), (jnp.ones_like(thresholds),)
    )
    _, residual_tangent = eqx.filter_jvp(
        lambda inputs: inputs[1] - compute_volume(inputs[0], thresholds), primals[:1], tangents[:1]
    )
    if residual_tangent is None:
        return thresholds, jnp.zeros_like(fractions)
    return thresholds, residual_tangent / volume_derivative


_solve_volume_thresholds_jit = jax.jit(_solve_volume_thresholds)


def choose_thresholds(
    thresholds: ArrayLike, curves: ArrayLike, counts: Sequence[int] = DEFAULT_THRESHOLD_COUNTS
) -> tuple[np.ndarray, ...]:
    """Return one uniform grid of thresholds per functional, over its curve's informative range.

    The grid of W0 spans volume fractions from 0.99 to 0.01. The others span the outermost points
    where the curve's absolute value is 1% of its peak.

    Parameters
    ----------
    thresholds, curves
        Densely sampled mean functionals, of shapes ``(n,)`` and ``(n, 4)``.
    counts
        The number of thresholds for each functional.
    """
    thresholds, curves = np.asarray(as_thresholds(thresholds), float), np.asarray(curves, float)
    if curves.shape != (len(thresholds), 4) or not np.isfinite(curves).all():
        raise ValueError(
            f"curves must be finite and of shape ({len(thresholds)}, 4), got shape {curves.shape} "
            f"with {np.sum(~np.isfinite(curves))} non-finite values"
        )
    if len(counts) != 4:
        raise ValueError(f"counts must have one entry for each of four functionals, got {counts}")
    sort_order = np.argsort(thresholds)
    thresholds, curves = thresholds[sort_order], np.abs(curves[sort_order])
    margins = curves - 0.01 * curves.max(axis=0)
    margins[:, 0] = np.minimum(curves[:, 0] - 0.01, 0.99 - curves[:, 0])

    grids = []
    for order, (margin, count) in enumerate(zip(margins.T, counts, strict=True)):
        inside_indices = np.flatnonzero(margin > 0)
        if (
            not inside_indices.size
            or inside_indices[0] == 0
            or inside_indices[-1] == len(margin) - 1
        ):
            raise ValueError(
                f"thresholds from {thresholds[0]:g} to {thresholds[-1]:g} do not cover both 1% "
                f"tails of W{order}; extend their range"
            )
        brackets = (
            [inside_indices[0] - 1, inside_indices[0]],
            [inside_indices[-1] + 1, inside_indices[-1]],
        )
        low, high = (np.interp(0, margin[bracket], thresholds[bracket]) for bracket in brackets)
        grids.append(np.linspace(low, high, count))
    return tuple(grids)
