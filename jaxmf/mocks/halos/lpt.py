"""Initial conditions on a grid, and their second-order Lagrangian displacements."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int, PRNGKeyArray

from jaxmf._backend.loops import materialize, take_rows
from jaxmf.cosmology import LinearPower
from jaxmf.fields import Grid
from jaxmf.statistics.modes import compute_frequencies

Modes = Complex[Array, "x y k"]
# The smoothing radius in Mpc/h. A halo moves as a whole, so smaller scales would only add noise.
_DISPLACEMENT_RADIUS = 1.6


def _compute_wavenumbers(grid: Grid) -> list[Array]:
    return [
        2 * np.pi * f / size
        for f, size in zip(compute_frequencies(grid), grid.cell_size, strict=True)
    ]


def _compute_k_squared(grid: Grid) -> Array:
    x, y, z = _compute_wavenumbers(grid)
    return x * x + y * y + z * z


def _divide_or_zero(values: Array, divisor: Array) -> Array:
    return jnp.where(divisor == 0, 0, values / jnp.where(divisor == 0, 1, divisor))


def _scale_modes(modes: Modes, factor: Array) -> Modes:
    return jax.lax.complex(modes.real * factor, modes.imag * factor)


def _compute_window(grid: Grid, radius: Array | float, order: int) -> Array:
    """Return a Gaussian window, narrowed to offset interpolation by a spline of this order."""
    x, y, z = (
        materialize(partial(jnp.exp, k**2 / 2 * (order * size**2 / 12 - radius**2)))
        for k, size in zip(_compute_wavenumbers(grid), grid.cell_size, strict=True)
    )
    return x * y * z


@partial(jax.jit, static_argnums=5)
def sample_initial_conditions(
    key: PRNGKeyArray, power: LinearPower, grid: Grid, z: Array, f_nl: Array, is_gaussian: bool
) -> tuple[Modes, Float[Array, "x y z"] | None, Float[Array, "x y k"]]:
    """Return the linear density modes, the Gaussian potential if f_NL != 0, and P(k) / V_cell."""
    k = jnp.sqrt(_compute_k_squared(grid))
    spectrum = power(k, z) / jnp.prod(grid.cell_size)
    modes = _scale_modes(jnp.fft.rfftn(jax.random.normal(key, grid.shape)), jnp.sqrt(spectrum))
    if is_gaussian:
        return modes, None, spectrum
    transfer = power.transfer(k, z)
    potential = jnp.fft.irfftn(
        _scale_modes(modes, _divide_or_zero(jnp.ones(()), transfer)), grid.shape
    )
    return modes + _scale_modes(jnp.fft.rfftn(potential**2), f_nl * transfer), potential, spectrum


@jax.jit
def compute_smoothed_density(
    modes: Modes, spectrum: Float[Array, "x y k"], grid: Grid, radius: Array
) -> tuple[Float[Array, "x y z"], Float[Array, ""]]:
    """Return the density for nearest-cell look-up, and its ensemble standard deviation."""
    window, last_frequencies = _compute_window(grid, radius, order=1), compute_frequencies(grid)[2]
    multiplicities = np.where((last_frequencies == 0) | (last_frequencies == 0.5), 1, 2)
    variance = jnp.sum(spectrum * window**2 * multiplicities) / float(grid.size)
    return jnp.fft.irfftn(_scale_modes(modes, window), grid.shape), jnp.sqrt(variance)


def _get_k_component(grid: Grid, axis: Array, is_odd: Array | bool = True) -> Array:
    """Return one component of k. An odd derivative has no Nyquist mode."""
    components = zip(_compute_wavenumbers(grid), compute_frequencies(grid), strict=True)
    x, y, z = (
        jnp.where((axis == i) & ~(is_odd & (np.abs(f) == 0.5)), k, 0)
        for i, (k, f) in enumerate(components)
    )
    return x + y + z


@jax.jit
def compute_second_order_source(modes: Modes, grid: Grid) -> Modes:
    """Sum phi_ii phi_jj - phi_ij^2 over pairs of axes, where the Laplacian of phi is delta."""
    modes = _scale_modes(modes, _compute_window(grid, _DISPLACEMENT_RADIUS, order=0))

    def subtract_tidal_term(source: Array, axes: Array) -> tuple[Array, None]:
        is_odd = axes[0] != axes[1]
        k_product = _get_k_component(grid, axes[0], is_odd) * _get_k_component(
            grid, axes[1], is_odd
        )
        factor = _divide_or_zero(k_product, _compute_k_squared(grid))
        tidal_field = jnp.fft.irfftn(_scale_modes(modes, factor), grid.shape)
        return source - jnp.where(is_odd, 1, 0.5) * tidal_field**2, None

    pairs = jnp.array(list(itertools.combinations_with_replacement(range(3), 2)))
    source = jnp.fft.irfftn(modes, grid.shape) ** 2 / 2
    source = jax.lax.scan(subtract_tidal_term, source, pairs)[0]
    return jnp.fft.rfftn(source)


@jax.jit
def compute_flow_component(
    modes: Modes, source: Modes, factors: Float[Array, "2"], grid: Grid, axis: Array
) -> Float[Array, "x y z"]:
    """Compute one component of a curl-free field, whose convergence is both orders by `factors`."""
    gradient = _divide_or_zero(_get_k_component(grid, axis), _compute_k_squared(grid))
    combined = _scale_modes(
        modes, factors[0] * _compute_window(grid, _DISPLACEMENT_RADIUS, order=2)
    )
    combined += _scale_modes(source, factors[1] * _compute_window(grid, 0.0, order=2))
    return jnp.fft.irfftn(
        jax.lax.complex(-combined.imag * gradient, combined.real * gradient), grid.shape
    )


@jax.jit
def interpolate_trilinear(
    field: Float[Array, "x y z"], nodes: Int[Array, "3 rows"], offsets: Float[Array, "3 rows"]
) -> Float[Array, " rows"]:
    """Interpolate a periodic field at `offsets` of up to one cell from the grid indices `nodes`."""
    axis_terms = []
    for node, offset, length in zip(nodes, offsets, field.shape, strict=True):
        neighbour = node + jnp.where(offset < 0, -1, 1)
        neighbour = jnp.where(
            neighbour < 0, length - 1, jnp.where(neighbour == length, 0, neighbour)
        )
        axis_terms.append([(node, 1 - jnp.abs(offset)), (neighbour, jnp.abs(offset))])
    flat, (_, rows, columns) = field.ravel(), field.shape
    corners = [
        take_rows(flat, (i * rows + j) * columns + k) * (a * b * c)
        for (i, a), (j, b), (k, c) in itertools.product(*axis_terms)
    ]
    return sum(corners[1:], corners[0])
