"""The smoothed density contrast of a catalogue."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    fill_nan_if_invalid,
    is_concretely_false,
    is_traced,
)
from jaxmf.fields.catalog import Catalog, CatalogLike, as_catalog, validate_in_box
from jaxmf.fields.convolution import convolve
from jaxmf.fields.grid import Grid
from jaxmf.fields.painting import get_scheme_order, paint
from jaxmf.fields.smoothing import MIN_CELLS_PER_RADIUS, compute_cells_per_radius, validate_radius


class AbstractContrast(eqx.Module):
    """A volume that is prepared once, and converts any number of catalogues to contrasts."""

    grid: eqx.AbstractVar[Grid]
    radius: eqx.AbstractVar[Float[AnyArray, "3"]]
    scheme: eqx.AbstractVar[str]
    allow_coarse: eqx.AbstractVar[bool]
    mask: eqx.AbstractVar[Bool[Array, "x y z"] | None]

    def __call__(self, catalog: CatalogLike) -> Float[Array, "x y z"]:
        """Paint a catalogue, and return its smoothed density contrast.

        Parameters
        ----------
        catalog
            A `Catalog`, or positions of shape ``(galaxies, 3)`` in Mpc/h.
        """
        catalog = self.validate_catalog(as_catalog(catalog, box_size=self.grid.period))
        return self.contrast(paint(catalog, self.grid, scheme=self.scheme))

    def validate_catalog(self, catalog: Catalog) -> Catalog:
        """Return a catalogue after checking that it matches this volume.

        A mismatch raises `ValueError`, or makes the weights NaN under `jit`.

        Parameters
        ----------
        catalog
            The catalogue to validate.
        """
        return validate_in_box(catalog, self.grid.period)

    def contrast(self, counts: ArrayLike) -> Float[Array, "x y z"]:
        """Return the smoothed density contrast of galaxies that are already painted.

        Parameters
        ----------
        counts
            The summed weight at each node of the grid, as `paint` returns it.
        """
        contrast, has_galaxies = _compute_contrast(
            self, self.grid.as_field(counts, working_copies=3)
        )
        if is_concretely_false(has_galaxies):
            raise ValueError("the catalogue is empty: its weights have no positive, finite sum")
        return contrast

    @abc.abstractmethod
    def corrected(self, counts: Float[Array, "x y z"]) -> Float[Array, "x y z"]:
        """Correct smoothed counts to those of a uniform selection.

        Parameters
        ----------
        counts
            The smoothed sum of weights at each node of the grid.
        """

    @abc.abstractmethod
    def at_radius(self, radius: ArrayLike) -> "AbstractContrast":
        """Return the same volume and grid with another smoothing radius.

        Parameters
        ----------
        radius
            The Gaussian radius in Mpc/h: a scalar, or a triple with at least two equal values.
        """


class Box(AbstractContrast):
    """A periodic box, which converts catalogues to smoothed density contrasts.

    Parameters
    ----------
    grid
        A periodic grid that covers the box.
    radius
        The Gaussian smoothing radius in Mpc/h: a scalar, or a triple with at least two equal
        values. It must be at least 2 cells.
    scheme
        The mass assignment scheme, as for `paint`. The default is cloud-in-cell.
    allow_coarse
        Whether to accept a radius of 1 to 2 cells, as for `density_contrast`.
    """

    grid: Grid
    radius: Float[AnyArray, "3"]
    scheme: str = eqx.field(static=True)
    allow_coarse: bool = eqx.field(static=True)
    mask: None

    def __init__(
        self, grid: Grid, radius: ArrayLike, *, scheme: str = "cic", allow_coarse: bool = False
    ):
        if not grid.periodic:
            raise ValueError(
                "a box needs a periodic grid, but grid.periodic is False; for a survey, use "
                "survey.Selection"
            )
        get_scheme_order(scheme)
        self.grid, self.scheme, self.mask = grid, scheme, None
        self.radius = validate_smoothing_radius(radius, grid, allow_coarse)
        self.allow_coarse = allow_coarse

    def corrected(self, counts: Float[Array, "x y z"]) -> Float[Array, "x y z"]:
        return counts

    def at_radius(self, radius: ArrayLike) -> "Box":
        return Box(self.grid, radius, scheme=self.scheme, allow_coarse=self.allow_coarse)


def density_contrast(
    positions: CatalogLike,
    grid: Grid,
    radius: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    scheme: str = "cic",
    allow_coarse: bool = False,
) -> Float[Array, "x y z"]:
    """Return ``n / mean(n) - 1`` in a periodic box, for the painted and smoothed density n.

    Parameters
    ----------
    positions
        A `Catalog`, or an array of shape ``(galaxies, 3)`` in Mpc/h. They must fill the box.
    grid
        A periodic grid that covers the box.
    radius
        The Gaussian smoothing radius in Mpc/h, as for `smooth`, except that a triple must have at
        least two equal values.
    weights
        One weight per galaxy, which multiplies a `Catalog`'s own. The default is 1.
    scheme
        The mass assignment scheme, as for `paint`. The default is cloud-in-cell.
    allow_coarse
        Whether to accept a radius of 1 to 2 cells, which biases W2 and W3 by up to 30%. It suits a
        comparison of data and mocks on the same cells.
    """
    box = Box(grid, radius, scheme=scheme, allow_coarse=allow_coarse)
    return box(as_catalog(positions, weights, grid.period))


def validate_smoothing_radius(
    radius: ArrayLike, grid: Grid, allow_coarse: bool
) -> Float[AnyArray, "3"]:
    """Return the smoothing radius of an `AbstractContrast` per axis, or raise `ValueError`."""
    radius = validate_radius(radius, grid, _get_min_cells(allow_coarse))
    # A kernel that is stretched along the line of sight has only two different values.
    if not is_traced(radius) and len(np.unique(radius)) == 3:
        raise ValueError(
            f"radius={radius.tolist()} would be one kernel with a width for each axis, and not "
            "three radii; give the statistic radii=, or call at_radius for each"
        )
    return radius


def _get_min_cells(allow_coarse: bool) -> int:
    """Return the minimum radius in cells. Below 1, the discrete Gaussian kernel rings."""
    return 1 if allow_coarse else MIN_CELLS_PER_RADIUS


@jax.jit
def _compute_contrast(volume: AbstractContrast, counts: Array) -> tuple[Array, Bool[Array, ""]]:
    grid, radius, mask = volume.grid, jnp.asarray(volume.radius), volume.mask
    density = volume.corrected(convolve(counts, grid, radius))
    mean = jnp.mean(density, where=mask)
    has_galaxies = jnp.isfinite(mean) & (mean > 0)
    is_resolved = compute_cells_per_radius(radius, grid) >= _get_min_cells(volume.allow_coarse)
    scale = fill_nan_if_invalid(has_galaxies & is_resolved, 1 / mean)
    return _scale_and_subtract_one(density, scale, mask), has_galaxies


@jax.custom_jvp
def _scale_and_subtract_one(density: Array, scale: Array, mask: Array | None) -> Array:
    """Compute ``density * scale - 1`` in place: a one-step loop stops XLA allocating a field."""
    step_count = jax.lax.optimization_barrier(1)
    return jax.lax.fori_loop(0, step_count, lambda _, n: _apply_mask(n * scale - 1, mask), density)


@_scale_and_subtract_one.defjvp
def _scale_and_subtract_one_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Compute the tangent from the contrast, so that the density is not also kept in memory."""
    (_, scale, mask), contrast = primals, _scale_and_subtract_one(*primals)
    return contrast, _apply_mask(tangents[0] * scale + (contrast + 1) * (tangents[1] / scale), mask)


def _apply_mask(field: Array, mask: Array | None) -> Array:
    return field if mask is None else jnp.where(mask, field, 0)
