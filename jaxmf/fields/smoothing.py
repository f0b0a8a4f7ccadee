"""Gaussian smoothing."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    as_triple,
    fill_nan_if_invalid,
    is_concretely_false,
    is_traced,
)
from jaxmf.fields.convolution import convolve
from jaxmf.fields.grid import Grid

# Below this, the lattice biases the functionals by more than a few per cent.
MIN_CELLS_PER_RADIUS = 2


def smooth(
    field: ArrayLike, grid: Grid, radius: ArrayLike, *, allow_coarse: bool = False
) -> Float[Array, "x y z"]:
    """Convolve a field with the Gaussian whose transform is ``exp(-k^2 R^2 / 2)``.

    Beyond the edges of a grid that is not periodic, the field is taken to be 0.

    Parameters
    ----------
    field
        One real value per node of the grid.
    grid
        The grid on which the field is sampled.
    radius
        R in Mpc/h: a scalar, or one value per axis. Keep it above 2.5 cells; below 2 is an error,
        or gives NaN if it is traced. A radius of 0 leaves that axis unsmoothed.
    allow_coarse
        Whether to accept a radius of under 2 cells.
    """
    field = grid.as_field(field, working_copies=3)
    min_cells = 0 if allow_coarse else MIN_CELLS_PER_RADIUS
    radius = validate_radius(radius, grid, min_cells)
    return _invalidate_if_coarse(smooth_unchecked(field, grid, radius), radius, grid, min_cells)


def smooth_scales(
    field: ArrayLike,
    grid: Grid,
    radii: Iterable[ArrayLike] | ArrayLike,
    *,
    allow_coarse: bool = False,
) -> Float[Array, "radii x y z"]:
    """Apply `smooth` to one field for each of several radii, and stack the results.

    Parameters
    ----------
    field
        One real value per node of the grid.
    grid
        The grid on which the field is sampled.
    radii
        One or more radii in Mpc/h, each a scalar or a triple, as for `smooth`.
    allow_coarse
        Whether to accept a radius of under 2 cells.
    """
    if not np.iterable(radii) or not (radius_list := list(radii)):
        raise ValueError(f"radii must be a sequence of one or more radii, not {radii!r}")
    min_cells = 0 if allow_coarse else MIN_CELLS_PER_RADIUS
    xp = jnp if is_traced(radius_list) else np
    triples = xp.stack([validate_radius(radius, grid, min_cells) for radius in radius_list])
    fields = _convolve_scales(grid.as_field(field, working_copies=3 + len(triples)), grid, triples)
    min_radius = xp.where(triples == 0, np.inf, triples).min(axis=0)
    return _invalidate_if_coarse(fields, min_radius, grid, min_cells)


def compute_cells_per_radius(radius: Float[AnyArray, "3"], grid: Grid) -> AnyArray | np.floating:
    """Return the smallest ratio of `radius` to cell size among the smoothed axes."""
    # Under an eager `grad`, this yields concrete values, which can still be validated.
    if is_traced(radius, grid):
        radius, grid = jax.lax.stop_gradient((radius, grid))
    xp = jnp if is_traced(radius, grid) else np
    # The tolerance allows for rounding in a cell size that should divide the radius exactly.
    return xp.min(xp.where(radius == 0, xp.inf, radius / grid.cell_size)) * (1 + 1e-6)


def validate_radius(radius: ArrayLike, grid: Grid, min_cells: float) -> Float[AnyArray, "3"]:
    """Return `radius` per axis. Raise `ValueError` if it is concrete and under `min_cells`."""
    radius = as_triple(radius, "radius")
    ratio = compute_cells_per_radius(radius, grid)
    if is_concretely_false(ratio > 0):
        raise ValueError(f"radius must not be negative, but is {radius.tolist()}")
    if is_concretely_false(ratio >= min_cells):
        override = ", or allow_coarse=True (--no-checks) if data and mocks share these cells"
        raise ValueError(
            f"the cells are too coarse: the smoothing radius spans only {ratio:.2f} of them, which "
            f"biases the functionals; use a cell size of at most 1/{MIN_CELLS_PER_RADIUS} of the "
            "radius" + (override if ratio >= 1 else "")
        )
    return radius


def _invalidate_if_coarse(field: Array, radius: AnyArray, grid: Grid, min_cells: float) -> Array:
    """Return NaN for a traced radius that `validate_radius` would have rejected."""
    ratio = compute_cells_per_radius(radius, grid)
    if not is_traced(ratio):
        return field
    return fill_nan_if_invalid(jnp.asarray((ratio > 0) & (ratio >= min_cells)), field)


# `smooth` without the validation of its arguments.
smooth_unchecked = jax.jit(convolve)


@jax.jit
def _convolve_scales(field: Array, grid: Grid, radii: Array) -> Array:
    return jax.lax.map(lambda radius: convolve(field, grid, radius), radii)
