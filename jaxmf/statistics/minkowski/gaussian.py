"""Minkowski functionals of a Gaussian field, and their first-order correction (Matsubara 2003)."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import erfc
from jaxtyping import Array, Float

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    as_floats,
    fill_nan_if_invalid,
    is_concretely_false,
)
from jaxmf._backend.loops import find_threaded_divisor, materialize, take_rows
from jaxmf._backend.tuning import get_tuning
from jaxmf.fields import Grid

_BALL_VOLUMES = (1, 2, math.pi, 4 * math.pi / 3)
# Fourth-order central differences, for offsets from -2 to 2.
_FIRST_DERIVATIVE = (1 / 12, -2 / 3, 0, 2 / 3, -1 / 12)
_SECOND_DERIVATIVE = (-1 / 12, 4 / 3, -5 / 2, 4 / 3, -1 / 12)


class Moments(eqx.Module):
    """The moments of a smoothed field d that enter eq. 3.5 of arXiv:2501.01698.

    Parameters
    ----------
    sigma0
        The standard deviation of d.
    sigma1
        The root mean square of the gradient of d, in h/Mpc.
    skewness
        The three skewness parameters ``<d^3> / sigma0^4``,
        ``-(3/4) <d^2 lap d> / (sigma0 sigma1)^2`` and ``-(9/4) <|grad d|^2 lap d> / sigma1^4``.
    """

    sigma0: Float[AnyArray, "*batch"]
    sigma1: Float[AnyArray, "*batch"]
    skewness: Float[AnyArray, "*batch 3"]

    @classmethod
    def from_power(cls, k: ArrayLike, power: ArrayLike, radius: ArrayLike) -> "Moments":
        """Compute the moments of a smoothed Gaussian field from its power spectrum.

        Parameters
        ----------
        k
            Wavenumbers in h/Mpc. They must increase to at least ``4 / radius``, in steps of at most
            ``1 / radius``.
        power
            The unsmoothed power spectrum at `k`, in (Mpc/h)^3. For galaxies, include the shot
            noise.
        radius
            The standard deviation of the Gaussian smoothing kernel, in Mpc/h.
        """
        k, power = jnp.asarray(as_floats(k, "k")), as_floats(power, "power")
        radius = as_floats(radius, "radius", "Mpc/h")
        if k.ndim != 1 or power.shape != k.shape or radius.ndim != 0:
            raise ValueError(
                "k and power must be 1-D arrays of equal length and radius a scalar, got shapes "
                f"{k.shape}, {power.shape} and {radius.shape}"
            )
        steps = jnp.diff(k)
        is_resolved = (steps > 0) & ((steps * radius <= 1.001) | (k[:-1] * radius >= 4))
        if is_concretely_false(is_valid := is_resolved.all() & (k[-1] * radius >= 4)):
            k, steps, radius = jax.lax.stop_gradient((k, steps, radius))
            raise ValueError(
                "k must increase to at least 4 / radius in steps of at most 1 / radius, got "
                f"radius={radius} and k up to {k[-1]} in steps of up to {steps.max(initial=0)}"
            )
        integrand = k**2 * power * jnp.exp(-((k * radius) ** 2)) / (2 * jnp.pi**2)
        sigma0, sigma1 = (jnp.sqrt(jnp.trapezoid(integrand * k**n, k)) for n in (0, 2))
        return cls(
            fill_nan_if_invalid(is_valid, sigma0),
            fill_nan_if_invalid(is_valid, sigma1),
            jnp.zeros(3, sigma0.dtype),
        )

    @classmethod
    def from_field(
        cls, field: ArrayLike, grid: Grid, *, mask: ArrayLike | None = None
    ) -> "Moments":
        """Measure the moments of a smoothed field with fourth-order finite differences.

        Parameters
        ----------
        field
            The smoothed field, of shape ``grid.shape``.
        grid
            The grid of `field`, which sets the cell size and the periodicity.
        mask
            A boolean array that is True where `field` is valid; by default all voxels are. The
            averages use the voxels whose two neighbours on each side are valid along every axis.
        """
        field, mask = grid.as_field(field, working_copies=2), grid.as_mask(mask)
        moments = _measure_moments(field, grid, mask)
        if is_concretely_false(jnp.isfinite(moments.sigma0) & jnp.isfinite(moments.sigma1)):
            grid.require_finite(field, mask)
            raise ValueError(
                "the valid region of field is nowhere five cells thick, which the finite "
                f"differences require; the grid has shape {grid.shape}"
            )
        if is_concretely_false(jnp.isfinite(moments.skewness).all()):
            raise ValueError(
                f"the field is flat (sigma0={jax.lax.stop_gradient(moments.sigma0)}); use a "
                "smoothing radius that is smaller than the grid"
            )
        return moments


def gaussian_functionals(
    nu: ArrayLike, moments: Moments, *, skewness: bool = False
) -> Float[Array, "thresholds 4"]:
    """Predict the mean W0 to W3 of an isotropic Gaussian field.

    Parameters
    ----------
    nu
        The thresholds relative to the mean, in units of ``moments.sigma0``.
    moments
        The moments of the smoothed field, from `Moments.from_power` or `Moments.from_field`.
    skewness
        Whether to add the non-Gaussian correction of first order in sigma0, which is accurate for
        sigma0 up to about 0.2.
    """
    nu = jnp.asarray(as_floats(nu, "nu"))
    # Hermite polynomials times exp(-nu^2 / 2), which keeps the one of order -1 finite.
    hermite = {-2: 0 * nu, -1: math.sqrt(math.pi / 2) * erfc(nu / math.sqrt(2))}
    hermite[0] = jnp.exp(-(nu**2) / 2)
    for n in range(5):
        hermite[n + 1] = nu * hermite[n] - n * hermite[n - 1]

    s0, s1, s2 = moments.skewness * moments.sigma0
    wavenumber = moments.sigma1 / (math.sqrt(3) * moments.sigma0)
    curves = []
    for k in range(4):
        profile = hermite[k - 1]
        if skewness:
            profile += s0 * hermite[k + 2] / 6 + k * s1 * hermite[k] / 3
            profile += k * (k - 1) * s2 * hermite[k - 2] / 6
        volume_ratio = _BALL_VOLUMES[3] / (_BALL_VOLUMES[3 - k] * _BALL_VOLUMES[k])
        curves.append((2 * math.pi) ** (-(k + 1) / 2) * volume_ratio * wavenumber**k * profile)
    return jnp.stack(curves, axis=-1)


def _slice_neighbours(padded: Array, axis: int) -> list[Array]:
    """Return five views of an array with a halo of two, shifted by -2 to 2 along `axis`."""
    interior = [slice(2, -2)] * 3
    side = padded.shape[axis] - 4
    return [padded[(*interior[:axis], slice(i, i + side), *interior[axis + 1 :])] for i in range(5)]


@jax.jit
def _measure_moments(field: Array, grid: Grid, mask: Array | None) -> Moments:
    is_interior = None
    if mask is not None or not grid.periodic:
        is_interior = jnp.ones(grid.shape, bool) if mask is None else mask
        padded = jnp.pad(is_interior, 2, "wrap" if grid.periodic else "constant")
        for neighbour in itertools.chain(*(_slice_neighbours(padded, axis) for axis in range(3))):
            is_interior &= neighbour

    mean, side = jnp.mean(field, where=is_interior), grid.shape[0]
    plane_count = find_threaded_divisor(side, 4 * get_tuning().tile_voxels * side / grid.size)

    def sum_slab(start: Array) -> Array:
        def read_padded_slab() -> Array:
            """Wrap the halo on any grid: no voxel near a non-periodic boundary is interior."""
            rows = (start + jnp.arange(-2, plane_count + 2)) % side
            slab = take_rows(field, rows) - mean
            slab = slab if mask is None else jnp.where(take_rows(mask, rows), slab, 0)
            return jnp.pad(slab, ((0, 0), (2, 2), (2, 2)), "wrap")

        is_valid = None
        if is_interior is not None:
            is_valid = jax.lax.dynamic_slice_in_dim(is_interior, start, plane_count)
        products = _compute_products(
            materialize(read_padded_slab), jnp.asarray(grid.cell_size, field.dtype)
        )
        return jnp.stack([jnp.sum(product, where=is_valid) for product in products])

    voxel_count = grid.size if is_interior is None else is_interior.sum(dtype=jnp.int32)
    means = jax.lax.map(sum_slab, jnp.arange(0, side, plane_count)).sum(axis=0) / voxel_count
    variance, gradient_variance = means[:2]
    norms = [variance**2, -4 / 3 * variance * gradient_variance, -4 / 9 * gradient_variance**2]
    return Moments(jnp.sqrt(variance), jnp.sqrt(gradient_variance), means[2:] / jnp.stack(norms))


def _compute_products(padded: Array, cell_size: Array) -> list[Array | float]:
    """Return the terms to average: d^2, |grad d|^2, d^3, d^2 lap d and |grad d|^2 lap d."""

    def apply_stencil(axis: int, stencil: tuple[float, ...]) -> Array | float:
        return sum(
            coefficient * value
            for coefficient, value in zip(stencil, _slice_neighbours(padded, axis), strict=True)
        )

    d, scale = padded[2:-2, 2:-2, 2:-2], 1 / cell_size**2
    gradient_squared, laplacian = materialize(
        lambda: (
            sum(apply_stencil(axis, _FIRST_DERIVATIVE) ** 2 * scale[axis] for axis in range(3)),
            sum(apply_stencil(axis, _SECOND_DERIVATIVE) * scale[axis] for axis in range(3)),
        )
    )
    return [d**2, gradient_squared, d**3, d**2 * laplacian, gradient_squared * laplacian]
