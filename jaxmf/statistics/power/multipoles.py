"""Multipoles of the power spectrum, in boxes and in surveys."""

import math
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, Int

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    as_floats,
    fill_nan_if_invalid,
    is_concretely_false,
    is_traced,
)
from jaxmf.fields import Catalog, Grid, paint
from jaxmf.fields.catalog import CatalogLike, as_catalog, as_randoms, validate_in_box
from jaxmf.fields.line_of_sight import require_no_los, resolve_los
from jaxmf.fields.painting import (
    get_scheme_order,
    paint_sorted,
    require_paintable,
    sort_for_locality,
)
from jaxmf.statistics.legendre import as_ells, get_los_axis
from jaxmf.statistics.modes import (
    compute_cross_power,
    compute_frequencies,
    compute_yamamoto_multipole,
    sum_in_shells,
)
from jaxmf.statistics.shells import Shells, as_edges, require_distinct

# A mode within this relative distance below an edge counts as on the edge, so that rounding cannot
# move a whole shell of modes to another bin.
EDGE_TOLERANCE = 5e-7
_NORM_CELL_SIZE = 10.0
_MAX_INTERLACING = 8


class PowerMultipoles(eqx.Module):
    """Power-spectrum multipoles P_ell(k), with the shot noise subtracted.

    Attributes
    ----------
    k
        The mean wavenumber of each bin's modes, in h/Mpc.
    poles
        The multipoles in (Mpc/h)^3, of shape ``(ells, bins)``. Bins with no modes, or that extend
        above the Nyquist frequency, are NaN.
    k_edges
        The bin edges in h/Mpc.
    modes
        The number of modes in each bin, counting both k and -k.
    shot_noise
        The shot noise that was subtracted from the monopole, in (Mpc/h)^3.
    norm
        The volume integral of the squared mean weighted density, in (h/Mpc)^3.
    ells
        The order of each row of `poles`.
    method
        A description of the estimator.
    los
        The line-of-sight axis of a measurement in a box, or None.
    """

    k: Float[AnyArray, "*batch bins"]
    poles: Float[AnyArray, "*batch ells bins"]
    k_edges: Float[AnyArray, "*batch edges"]
    modes: Int[AnyArray, "*batch bins"]
    shot_noise: Float[AnyArray, "*batch"]
    norm: Float[AnyArray, "*batch"]
    ells: tuple[int, ...] = eqx.field(static=True)
    method: str = eqx.field(static=True)
    los: str | None = eqx.field(static=True, default=None)

    def rebin(self, factor: int) -> "PowerMultipoles":
        """Merge adjacent bins, with the same result as a measurement in the wider bins.

        Parameters
        ----------
        factor
            The number of bins to merge into one. It must divide the number of bins.
        """
        bin_count = self.k.shape[-1]
        if factor < 1 or bin_count % factor:
            raise ValueError(f"factor must divide the {bin_count} bins, got {factor}")

        def sum_groups(values: AnyArray) -> Array:
            return jnp.asarray(values).reshape(*values.shape[:-1], -1, factor).sum(axis=-1)

        def average_groups(values: AnyArray, modes: AnyArray) -> Array:
            return _divide_or_nan(
                sum_groups(jnp.where(modes > 0, values, 0) * modes), sum_groups(modes)
            )

        k = average_groups(self.k, self.modes)
        poles = average_groups(self.poles, self.modes[..., None, :])
        edges, modes = self.k_edges[..., ::factor], sum_groups(self.modes)
        return PowerMultipoles(
            k, poles, edges, modes, self.shot_noise, self.norm, self.ells, self.method, self.los
        )


class _PowerOptions(NamedTuple):
    ells: tuple[int, ...]
    scheme: str
    interlacing: int
    compensate: bool
    axis: int
    norm_shape: tuple[int, ...] | None


def power_multipoles(
    positions: CatalogLike,
    grid: Grid,
    k_edges: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    ells: ArrayLike = (0, 2, 4),
    scheme: str = "tsc",
    interlacing: int = 2,
    los: str | None = None,
    compensate: bool = True,
    randoms: CatalogLike | None = None,
    random_weights: ArrayLike | None = None,
    norm: ArrayLike | None = None,
) -> PowerMultipoles:
    """Measure the multipoles of the power spectrum, in the conventions of pypower.

    The estimator is ``P_ell(k) = (2 ell + 1) <|F(k)|^2 L_ell(mu)> / norm`` minus the shot noise,
    where F is the Fourier transform of the weighted galaxies.

    Parameters
    ----------
    positions
        A `Catalog`, or an array of shape ``(galaxies, 3)`` in Mpc/h.
    grid
        The FFT grid. Without `randoms` it must be periodic, and it defines the box.
    k_edges
        Increasing bin edges in h/Mpc. A bin includes its lower edge.
    weights
        One weight per galaxy, which multiplies the weights of a `Catalog`. The default is 1.
    ells
        The multipole orders: distinct even integers from 0 to 8.
    scheme
        The mass-assignment scheme: ``"ngp"``, ``"cic"``, ``"tsc"`` or ``"pcs"``.
    interlacing
        The number of shifted grids that are averaged to cancel aliasing, at most 8. Both 0 and 1
        disable interlacing.
    los
        The line of sight in a box: ``"x"``, ``"y"`` or ``"z"``. The default is the axis that the
        catalogue records, or z if it records none.
    compensate
        Whether to divide by the window function of the mass-assignment scheme.
    randoms
        A random catalogue, which selects the FKP estimator for surveys. F is then the transform of
        galaxies minus randoms, and the line of sight runs from the origin to the first point of
        each pair. Positions do not wrap, so all must lie on the grid.
    random_weights
        One weight per random, by default 1. Multiply any FKP weights into both `weights` and
        `random_weights`.
    norm
        The normalisation in (h/Mpc)^3. By default it is measured: in a box as the squared total
        weight over the volume, and in a survey from galaxies times randoms in 10 Mpc/h cells.
    """
    catalog, k_edges = as_catalog(positions, weights, grid.period), as_edges(k_edges, "k_edges")
    randoms = as_randoms(randoms, random_weights)
    if randoms is not None and any(as_ells(ells)):
        require_no_los(catalog.los)
    axis = get_los_axis(resolve_los(los, catalog.los if randoms is None else None))
    if interlacing not in range(_MAX_INTERLACING + 1):
        raise ValueError(f"interlacing must be from 0 to {_MAX_INTERLACING}, got {interlacing}")
    if randoms is None and not grid.periodic:
        raise ValueError("a grid with periodic=False needs randoms, got randoms=None")
    if randoms is not None:
        if axis != 2:
            raise ValueError(
                f"los={los!r} requires a periodic box; with randoms, the line of sight is the "
                "direction from the origin"
            )
        grid = Grid(grid.shape, grid.box_size, grid.origin, periodic=False)
    catalog = validate_in_box(catalog, grid.period)
    norm = None if norm is None else as_floats(norm, "norm")
    if norm is not None and norm.shape != ():
        raise ValueError(f"norm must be a scalar, got shape {norm.shape}")
    if norm is not None and is_concretely_false(norm > 0):
        raise ValueError(f"norm must be positive, got {norm}")
    get_scheme_order(scheme)
    norm_shape = _choose_norm_shape(randoms, grid) if randoms is not None and norm is None else None
    options = _PowerOptions(
        as_ells(ells), scheme.lower(), max(int(interlacing), 1), bool(compensate), axis, norm_shape
    )

    if not is_traced(catalog):
        grid.require_memory(fields=5 if randoms is None else 9)
    padded = [
        sample if sample is None or is_traced(sample) else sample.padded()
        for sample in (catalog, randoms)
    ]
    result, is_valid = _compute_power_multipoles(*padded, grid, k_edges, norm, options)
    if is_concretely_false(is_valid):
        require_distinct(k_edges, "k_edges")
        for name, sample in (("galaxies", catalog), ("randoms", randoms or catalog)):
            for shift in range(options.interlacing):
                require_paintable(
                    sample, _shift_grid(grid, shift / options.interlacing), scheme, name
                )
            if not jax.lax.stop_gradient(sample.weights).sum() > 0:
                raise ValueError(
                    f"the catalogue of {name} is empty: its weights have no positive sum"
                )
        raise ValueError(
            "the measured norm is not positive; check that the galaxies and the randoms overlap"
        )
    return result


def describe_power_method(scheme: str, interlacing: int, compensated: bool, los: str) -> str:
    """Return the description of the estimator for `PowerMultipoles.method`."""
    window = "compensated" if compensated else "not compensated"
    return f"{scheme}, interlacing {interlacing}, {window}, {los} line of sight"


@partial(jax.jit, static_argnums=5)
def _compute_power_multipoles(
    catalog: Catalog,
    randoms: Catalog | None,
    grid: Grid,
    k_edges: Array,
    norm: Array | None,
    options: _PowerOptions,
) -> tuple[PowerMultipoles, Bool[Array, ""]]:
    ells, k_edges = options.ells, jnp.asarray(k_edges, float)
    catalog, weight_scale = catalog.rescaled()
    total_weight, self_pair_weight = catalog.weights.sum(), jnp.sum(catalog.weights**2)
    norm = None if norm is None else norm / weight_scale / weight_scale
    catalog, has_weight = sort_for_locality(catalog, grid), total_weight > 0
    bin_modes = partial(
        sum_in_shells,
        grid=grid,
        k_edges=k_edges * (1 - EDGE_TOLERANCE),
        compute_axis_factor=lambda _, frequency: _compute_compensation(frequency, options),
    )
    if randoms is None:
        modes = _compute_interlaced_modes([(1.0, catalog)], grid, options)
        sums, k_sums, mode_counts = bin_modes(
            [partial(compute_cross_power, modes)], multipoles=(options.axis, ells)
        )
        norm = total_weight**2 / grid.box_size.prod() if norm is None else norm
    else:
        randoms = sort_for_locality(randoms.rescaled()[0], grid)
        alpha = total_weight / jnp.sum(randoms.weights)
        self_pair_weight += alpha**2 * jnp.sum(randoms.weights**2)
        modes = _compute_interlaced_modes([(1.0, catalog), (-alpha, randoms)], grid, options)
        field = jnp.fft.irfftn(modes, grid.shape)
        multipole_modes = (
            compute_yamamoto_multipole(field, grid, ell) if ell else modes for ell in ells
        )
        sums, k_sums, mode_counts = bin_modes(
            [partial(compute_cross_power, modes, other_modes) for other_modes in multipole_modes]
        )
        if norm is None:
            assert options.norm_shape is not None
            norm = alpha * _integrate_density_product(catalog, randoms, options.norm_shape)
        has_weight &= alpha > 0

    is_valid = (
        has_weight & (norm > 0) & jnp.isfinite(modes[0, 0, 0]) & Shells(k_edges).is_resolvable
    )
    norm = fill_nan_if_invalid(is_valid, norm)
    orders = np.array(ells)[:, None]
    is_below_nyquist = k_edges[1:] <= np.pi / grid.cell_size.max() * (1 + EDGE_TOLERANCE)
    usable_counts = jnp.where(is_below_nyquist, mode_counts, 0)
    poles = (
        (2 * orders + 1) * sums - (orders == 0) * self_pair_weight * usable_counts[None]
    ) / norm
    los = "fixed" if randoms is None else "firstpoint"
    method = describe_power_method(options.scheme, options.interlacing, options.compensate, los)
    k, poles = _divide_or_nan(k_sums, usable_counts), _divide_or_nan(poles, usable_counts[None])
    axis = "xyz"[options.axis] if randoms is None else None
    scales = self_pair_weight / norm, norm * weight_scale * weight_scale
    return PowerMultipoles(k, poles, k_edges, mode_counts, *scales, ells, method, axis), is_valid


def _divide_or_nan(sums: Array, counts: Array) -> Array:
    """Return ``sums / counts``, or NaN where `counts` is 0. Other bins' gradients stay finite."""
    return jnp.where(counts > 0, sums / jnp.maximum(counts, 1), jnp.nan)


def _shift_grid(grid: Grid, cell_fraction: float) -> Grid:
    """Return `grid` with its origin moved by minus `cell_fraction` cells along each axis."""
    return Grid(
        grid.shape, grid.box_size, grid.origin - cell_fraction * grid.cell_size, grid.periodic
    )


def _compute_interlaced_modes(
    terms: list[tuple], grid: Grid, options: _PowerOptions
) -> Complex[Array, "x y k"]:
    """Return the FFT of the (factor, catalogue) `terms`, summed and averaged over shifted grids."""
    transforms = []
    for shift in np.arange(options.interlacing) / options.interlacing:
        fields = [
            factor * paint_sorted(catalog, _shift_grid(grid, float(shift)), options.scheme)
            for factor, catalog in terms
        ]
        modes = jnp.fft.rfftn(sum(fields[1:], fields[0]))
        if shift:
            x, y, z = (
                jnp.asarray(np.exp(2j * np.pi * shift * frequency))
                for frequency in compute_frequencies(grid)
            )
            modes = modes * (x * y) * z
        transforms.append(modes)
    return sum(transforms[1:], transforms[0]) * (1 / options.interlacing)


def _compute_compensation(frequency: np.ndarray, options: _PowerOptions) -> np.ndarray:
    """Return the inverse of the squared mass-assignment window along one axis."""
    if not options.compensate:
        return np.ones_like(frequency)
    order = get_scheme_order(options.scheme)
    if options.interlacing > 1:
        return np.sinc(frequency) ** (-2 * order)
    # The window summed over all aliases, which leaves the shot noise flat (Jing 2005).
    series = ([1], [1, -2 / 3], [1, -1, 2 / 15], [1, -4 / 3, 2 / 5, -4 / 315])[order - 1]
    return 1 / np.polynomial.polynomial.polyval(np.sin(np.pi * frequency) ** 2, series)


def _choose_norm_shape(randoms: Catalog, grid: Grid) -> tuple[int, ...]:
    """Return the shape of a grid that contains the randoms and has a node at their centre."""
    if not is_traced(randoms):
        positions = np.asarray(randoms.positions)[np.asarray(randoms.weights) != 0]
        extent = np.ptp(positions, axis=0) if len(positions) else np.zeros(3)
        # Randoms that are NaN or off the grid raise a specific error later.
        extent = np.nan_to_num(extent if is_traced(grid) else np.minimum(extent, grid.box_size))
    elif not is_traced(grid.box_size):
        extent = np.asarray(grid.box_size)
    else:
        raise ValueError("norm must be given when both randoms and grid are traced, got norm=None")
    shape = tuple(2 * math.ceil(side / _NORM_CELL_SIZE / 2) + 6 for side in extent)
    Grid(shape, 1.0).require_memory(fields=2)
    return shape


def _integrate_density_product(
    catalog: Catalog, randoms: Catalog, shape: tuple[int, ...]
) -> Float[Array, ""]:
    """Integrate the product of the densities of `catalog` and `randoms` over the volume."""
    positions, has_weight = jax.lax.stop_gradient(randoms.positions), randoms.weights[:, None] != 0
    low = jnp.min(positions, axis=0, where=has_weight, initial=jnp.inf)
    high = jnp.max(positions, axis=0, where=has_weight, initial=-jnp.inf)
    sides = _NORM_CELL_SIZE * np.array(shape)
    grid = Grid(shape, sides, (low + high - sides) / 2)
    # A galaxy outside this grid has no adjacent randoms, and must not wrap around onto any.
    distance = jnp.abs(catalog.positions - (low + high)[None] / 2)
    is_on_grid = (distance < sides[None] / 2 - _NORM_CELL_SIZE).all(axis=1)
    product = paint(catalog, grid, weights=is_on_grid) * paint(randoms, grid)
    return jnp.sum(product) / _NORM_CELL_SIZE**3
