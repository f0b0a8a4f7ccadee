"""A survey's selection function on a grid, prepared once for any number of catalogues."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    as_triple,
    fill_nan_if_invalid,
    is_concretely_false,
    is_traced,
)
from jaxmf.fields import Catalog, Grid, paint
from jaxmf.fields.box_validation import select_sample
from jaxmf.fields.catalog import CatalogLike, as_catalog
from jaxmf.fields.contrast import AbstractContrast, validate_smoothing_radius
from jaxmf.fields.painting import get_scheme_order
from jaxmf.fields.smoothing import smooth_unchecked
from jaxmf.survey.region import Region

# Above this relative noise, the randoms' shot noise would decide which nodes pass the cut.
_MAX_RANDOMS_NOISE = 0.1
_DEFAULT_CUT = 0.9
_MAX_OUTSIDE_EXCESS = 0.02
# The selection, its smoothed form and the mask, then a catalogue's counts and their smoothing.
_WORKING_FIELD_COUNT = 7


class Selection(AbstractContrast):
    """A selection function, which turns a survey's galaxies into a masked density contrast.

    The counts and the selection M are smoothed with the same kernel, and their ratio is the
    density. Build one with `from_region` or `from_randoms`, and pass it only galaxies that lie
    inside the survey.

    Parameters
    ----------
    grid
        A non-periodic grid that contains the entire survey.
    completeness
        The selection M at each node of `grid`, which is 0 outside the survey.
    radius
        The radius of the Gaussian smoothing in Mpc/h, as for `density_contrast`.
    scheme
        The mass assignment scheme, as for `paint`. The default is cloud-in-cell.
    allow_coarse
        Whether to accept a radius of only 1 to 2 cells, as for `density_contrast`.
    cut
        A node is valid where the smoothed M exceeds this fraction of its median in the survey.
    absolute_cut
        Whether to compare the smoothed M with `cut` itself, as arXiv:2501.01698 does. Vetoes can
        then exclude most nodes.
    divide
        Whether to divide the smoothed counts by the smoothed M. arXiv:2501.01698 does not, which
        leaves a deficit of up to 10% at the edges.
    sampled
        Whether M consists of painted randoms, which leave most nodes of the survey at 0.
    checks
        Whether to reject a cut that loses most of the volume which the default cut keeps, and
        catalogues with galaxies outside the survey.
    """

    grid: Grid
    radius: Float[AnyArray, "3"]
    completeness: Float[Array, "x y z"]
    response: Float[Array, "x y z"]  # the smoothed M
    mask: Bool[Array, "x y z"]
    outside_level: Float[Array, ""]  # the `response` below which a node is outside the survey
    outside_fraction: Float[Array, ""]  # the fraction of M at such nodes
    scheme: str = eqx.field(static=True)
    allow_coarse: bool = eqx.field(static=True)
    cut: float = eqx.field(static=True)
    absolute_cut: bool = eqx.field(static=True)
    divide: bool = eqx.field(static=True)
    sampled: bool = eqx.field(static=True)
    checks: bool = eqx.field(static=True)

    def __init__(
        self,
        grid: Grid,
        completeness: ArrayLike,
        radius: ArrayLike,
        *,
        scheme: str = "cic",
        allow_coarse: bool = False,
        cut: float = _DEFAULT_CUT,
        absolute_cut: bool = False,
        divide: bool = True,
        sampled: bool = False,
        checks: bool = True,
    ):
        get_scheme_order(scheme)
        if not cut > 0:
            raise ValueError(f"cut must be positive, got {cut}")
        if absolute_cut and sampled:
            raise ValueError("absolute_cut=True cannot be used with randoms (sampled=True)")
        self.grid, self.scheme, self.cut, self.checks = grid, scheme, float(cut), checks
        self.absolute_cut, self.divide, self.sampled = absolute_cut, divide, sampled
        self.radius = validate_smoothing_radius(radius, grid, allow_coarse)
        self.allow_coarse = allow_coarse
        field = jnp.asarray(grid.as_field(completeness, working_copies=_WORKING_FIELD_COUNT), float)
        self.completeness, self.response = field, smooth_unchecked(field, grid, self.radius)
        self.mask, is_valid = _compute_mask(field, self.response, self.cut, absolute_cut, sampled)
        self.outside_level, self.outside_fraction = _measure_outside_tail(field, self.response)
        if is_concretely_false(is_valid):
            raise ValueError("the selection's completeness is all zero, negative or not finite")
        if is_concretely_false(self.mask.any()):
            raise ValueError(f"the mask is empty: the smoothed selection never exceeds cut={cut}")
        if checks and (absolute_cut or cut > _DEFAULT_CUT) and not is_traced(self.mask):
            default_mask, _ = _compute_mask(field, self.response, _DEFAULT_CUT, False, sampled)
            if (fraction := np.count_nonzero(self.mask) / np.count_nonzero(default_mask)) < 0.5:
                raise ValueError(
                    f"cut={cut:g} loses most of the volume: it keeps {fraction:.0%} of the nodes "
                    "that the default keeps; lower it"
                    + (", or make it relative" if absolute_cut else "")
                )

    @classmethod
    def from_region(
        cls, region: Region, *, cell_size: ArrayLike, radius: ArrayLike, **options: Any
    ) -> "Selection":
        """Build the selection of a sample whose density is independent of redshift.

        Parameters
        ----------
        region
            The survey's region, to which the grid is cropped.
        cell_size
            The grid spacing in Mpc/h, as a scalar or a triple. Nodes lie at integer multiples of
            it from the observer.
        radius
            The radius of the Gaussian smoothing, in Mpc/h.
        **options
            Further keyword arguments of `Selection`.
        """
        grid = _build_enclosing_grid(region.bounds, cell_size, margin=np.zeros(3))
        return cls(grid, region.completeness_on(grid), radius, **options)

    @classmethod
    def from_randoms(
        cls,
        randoms: CatalogLike,
        *,
        cell_size: ArrayLike,
        radius: ArrayLike,
        scheme: str = "cic",
        **options: Any,
    ) -> "Selection":
        """Build the selection that randoms sample. Their shot noise adds to that of the galaxies.

        Parameters
        ----------
        randoms
            Cartesian positions in Mpc/h, or a `Catalog` such as the result of `Region.select`.
            Noise of more than 10% in their smoothed density raises `ValueError`.
        cell_size
            The grid spacing in Mpc/h, as for `from_region`.
        radius
            The radius of the Gaussian smoothing, in Mpc/h.
        scheme
            The mass assignment scheme of the randoms and the galaxies, as for `paint`.
        **options
            Further keyword arguments of `Selection`.
        """
        randoms = as_catalog(randoms)
        randoms.require_finite()
        weights = np.asarray(randoms.weights, float)
        if not weights.sum() > 0:
            raise ValueError(
                f"the catalogue of randoms is empty: its weights sum to {weights.sum():g}"
            )
        positions = np.asarray(randoms.positions)[weights != 0]
        bounds = np.stack([positions.min(axis=0), positions.max(axis=0)])
        # Galaxies may lie slightly beyond the outermost randoms.
        grid = _build_enclosing_grid(bounds, cell_size, margin=as_triple(radius, "radius"))
        counts = paint(randoms, grid, scheme=scheme)
        selection = cls(grid, counts, radius, scheme=scheme, sampled=True, **options)

        kernel_widths = np.maximum(np.sqrt(4 * np.pi) * selection.radius / grid.cell_size, 1)
        median = float(_compute_median_response(selection.completeness, selection.response, True))
        noise = np.sqrt(weights @ weights / weights.sum() / np.prod(kernel_widths) / median)
        if noise > _MAX_RANDOMS_NOISE:
            raise ValueError(
                f"there are too few randoms: their smoothed density has at least {noise:.0%} noise;"
                f" use {(noise / _MAX_RANDOMS_NOISE) ** 2:.1f} times as many, or a larger radius"
            )
        return selection

    @property
    def volume(self) -> float:
        """The volume of the valid nodes, in (Mpc/h)^3."""
        return float(np.count_nonzero(self.mask) * np.prod(self.grid.cell_size))

    def validate_catalog(self, catalog: Catalog) -> Catalog:
        if self.checks and catalog.checks:
            padded = catalog if is_traced(catalog) else catalog.padded()
            excess = _measure_outside_excess(*jax.lax.stop_gradient((self, padded)))
            if is_concretely_false(is_inside := ~(excess > _MAX_OUTSIDE_EXCESS)):
                raise ValueError(
                    f"at least {float(excess):.0%} of the galaxies lie outside the survey, and "
                    "would add density at its edge; pass only those that Region.select returns"
                )
            if is_traced(is_inside):
                catalog = Catalog(
                    catalog.positions, fill_nan_if_invalid(is_inside, jnp.asarray(catalog.weights))
                )
        return super().validate_catalog(catalog)

    def corrected(self, counts: Float[Array, "x y z"]) -> Float[Array, "x y z"]:
        if not self.divide:
            return counts
        response = _get_cached_response((self.completeness, self.grid, self.radius), self.response)
        return counts / jnp.where(self.mask, response, 1)

    def at_radius(self, radius: ArrayLike) -> "Selection":
        """Return the selection of the same survey and grid, with the valid nodes of another radius.

        Parameters
        ----------
        radius
            The new radius of the Gaussian smoothing, in Mpc/h.
        """
        names = ("scheme", "allow_coarse", "cut", "absolute_cut", "divide", "sampled", "checks")
        options = {name: getattr(self, name) for name in names}
        return Selection(self.grid, self.completeness, radius, **options)


@jax.jit
def _measure_outside_tail(completeness: Array, response: Array) -> tuple[Array, Array]:
    """Return the smoothed M at 1.3 radii beyond an edge, and the fraction of M below that level."""
    completeness, response = jax.lax.stop_gradient((completeness, response))
    level = 0.1 * jnp.sum(completeness * response) / completeness.sum()
    return level, jnp.sum(completeness, where=response < level) / completeness.sum()


@jax.jit
def _measure_outside_excess(selection: Selection, catalog: Catalog) -> Float[Array, ""]:
    """Return a lower bound on the fraction of galaxies outside, beyond those that M predicts."""
    grid = selection.grid
    sample, is_valid = select_sample(jnp, catalog.positions, catalog.weights)
    nodes = jnp.rint((sample - grid.origin[:, None]) / grid.cell_size[:, None]).astype(jnp.int32)
    # `paint` rejects a galaxy outside the grid, and reports its row.
    is_valid &= ((nodes >= 0) & (nodes < np.array(grid.shape, np.int32)[:, None])).all(axis=0)
    is_outside = selection.response.at[*nodes].get(mode="clip") < selection.outside_level
    count = jnp.sum(is_outside & is_valid)
    # Twice the expectation and four standard deviations allow for clustering.
    return (count - 4 * jnp.sqrt(count)) / is_valid.sum() - 2 * selection.outside_fraction


@partial(jax.jit, static_argnums=(2, 3, 4))
def _compute_mask(
    completeness: Array, response: Array, cut: float, absolute_cut: bool, sampled: bool
) -> tuple[Bool[Array, "x y z"], Bool[Array, ""]]:
    """Return the nodes that pass the cut, and whether `completeness` is a valid selection."""
    level = 1 if absolute_cut else _compute_median_response(completeness, response, sampled)
    is_valid = (completeness.min() >= 0) & (completeness.max() > 0) & (completeness.max() < jnp.inf)
    return is_valid & (response > cut * level), is_valid


@partial(jax.jit, static_argnums=2)
def _compute_median_response(
    completeness: Array, response: Array, sampled: bool
) -> Float[Array, ""]:
    """Return the median inside the survey, or at the randoms. Bisection is faster than a sort."""
    completeness, response = jax.lax.stop_gradient((completeness, response))
    weights = completeness if sampled else (completeness > 0).astype(response.dtype)
    half_weight = weights.sum() / 2

    def bisect_bracket(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        midpoint = (low + high) / 2
        is_too_low = jnp.where(response <= midpoint, weights, 0).sum() < half_weight
        return jnp.where(is_too_low, midpoint, low), jnp.where(is_too_low, high, midpoint)

    bracket = jnp.zeros_like(half_weight), response.max()
    return jax.lax.fori_loop(0, 26, bisect_bracket, bracket)[1]


@eqx.filter_custom_jvp
def _get_cached_response(inputs: tuple, response: Array) -> Array:
    """Return the cached `response`, with the derivatives of ``smooth_unchecked(*inputs)``."""
    return response


@_get_cached_response.def_jvp
def _get_cached_response_jvp(primals: tuple, tangents: tuple) -> tuple:
    _, tangent = eqx.filter_jvp(lambda inputs: smooth_unchecked(*inputs), primals[:1], tangents[:1])
    return primals[1], tangent


def _build_enclosing_grid(bounds: np.ndarray, cell_size: ArrayLike, margin: AnyArray) -> Grid:
    """Build a grid around `bounds`, aligned with the observer and padded for any scheme."""
    cell_size = as_triple(cell_size, "cell_size")
    if not (cell_size > 0).all():
        raise ValueError(f"cell_size must be positive, got {cell_size.tolist()}")
    first_index = np.floor((bounds[0] - margin) / cell_size) - 2
    shape = np.ceil((bounds[1] + margin) / cell_size) + 2 - first_index + 1
    shape[0] += -shape[0] % 4  # so that the smooth estimator's tiles can span several planes
    grid = Grid(shape, shape * cell_size, first_index * cell_size, periodic=False)
    grid.require_memory(_WORKING_FIELD_COUNT)
    return grid
