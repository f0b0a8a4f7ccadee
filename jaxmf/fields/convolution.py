"""Convolution with a Gaussian, by the fastest method that is exact to rounding."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jaxtyping import Array, Float

from jaxmf._backend.loops import define_loop_primitive
from jaxmf._backend.tuning import get_tuning
from jaxmf.fields.grid import Grid
from jaxmf.fields.neighbours import KERNEL_RADIUS, convolve_separable

_TRUNCATION_TOLERANCE = 3e-7


def convolve(
    field: Float[Array, "x y z"], grid: Grid, radius: Float[Array, "3"]
) -> Float[Array, "x y z"]:
    """Multiply the modes of a field by ``exp(-k^2 R^2 / 2)``."""
    width = (radius / grid.cell_size).astype(field.dtype)
    is_large = (
        grid.size >= get_tuning().direct_smoothing_min_nodes and min(grid.shape) > KERNEL_RADIUS
    )
    method = _convolve_p.bind if is_large and field.dtype == jnp.float32 else _convolve_general
    return method(field, width, periodic=grid.periodic)


def _compute_window(node_count: int, width: Float[Array, ""]) -> Float[Array, " modes"]:
    k = 2 * jnp.pi * jnp.fft.fftfreq(node_count, dtype=width.dtype)
    return jnp.exp(-0.5 * (k * width) ** 2)


def _compute_kernel(side: int, width: Float[Array, ""]) -> Float[Array, " side"]:
    """Return the weight at each distance, from a line long enough that wrapping is negligible."""
    return jnp.fft.ifft(_compute_window(4 * side, width)).real[:side]


def _convolve_general(field: Array, width: Float[Array, "3"], *, periodic: bool) -> Array:
    """Convolve at any `width`, in cells: by FFT if `periodic`, else by Toeplitz matrices."""
    if periodic:
        x, y, z = (_compute_window(side, width[axis]) for axis, side in enumerate(field.shape))
        window = (x[:, None] * y[None, :])[..., None] * z[None, None, : len(z) // 2 + 1]
        return jnp.fft.irfftn(jnp.fft.rfftn(field) * window, s=field.shape)
    # A Toeplitz matrix for each axis needs no padding, whose size would depend on the width.
    for axis, side in enumerate(field.shape):
        distance = jnp.abs(jnp.arange(side)[:, None] - jnp.arange(side)[None, :])
        # Contracting the leading axis moves it last, so three contractions restore the order.
        field = jnp.tensordot(
            field, _compute_kernel(side, width[axis])[distance], (0, 0), precision="highest"
        )
    return field


def _convolve_direct_if_narrow(field: Array, width: Float[Array, "3"], *, periodic: bool) -> Array:
    # A window that is truncated at the Nyquist frequency rings out to any distance.
    nyquist_amplitude = jnp.exp(-0.5 * (jnp.pi * width) ** 2)
    tail_weight = jax.scipy.special.erfc((KERNEL_RADIUS + 0.5) / (2**0.5 * width))
    is_narrow = jnp.all(jnp.maximum(nyquist_amplitude, tail_weight) < _TRUNCATION_TOLERANCE)
    # Select the method by loops of zero or more steps, which work in place; a branch would allocate
    # a new field.
    kernels = jax.vmap(partial(_compute_kernel, KERNEL_RADIUS + 1))(width)
    field = convolve_separable(field, kernels, periodic, enabled=is_narrow)

    def run_fallback(_: Array, field: Array) -> Array:
        # The barrier stops XLA from hoisting the window out of a loop that may never run.
        return _convolve_general(*jax.lax.optimization_barrier((field, width)), periodic=periodic)

    return jax.lax.fori_loop(0, jnp.where(is_narrow, 0, 1), run_fallback, field)


def _compute_field_jvp(tangent: Array, field: Array, width: Array, *, periodic: bool) -> Array:
    return _convolve_p.bind(tangent, width, periodic=periodic)


def _compute_width_jvp(tangent: Array, field: Array, width: Array, *, periodic: bool) -> Array:
    return jax.jvp(partial(_convolve_general, field, periodic=periodic), (width,), (tangent,))[1]


def _transpose_convolution(cotangent: Any, field: Any, width: Array, *, periodic: bool) -> list:
    """Convolve `cotangent`: the kernel is even, so the convolution is its own transpose."""
    return [_convolve_p.bind(ad.instantiate_zeros(cotangent), width, periodic=periodic), None]


_convolve_p = define_loop_primitive(
    "convolve", _convolve_direct_if_narrow, lambda field, *_, **__: field
)
ad.defjvp(_convolve_p, _compute_field_jvp, _compute_width_jvp)
ad.primitive_transposes[_convolve_p] = _transpose_convolution
