"""Direct convolution with a short, even, separable kernel, in place and in cache-sized slabs."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmf._backend.loops import materialize, round_up_for_threading
from jaxmf._backend.tuning import get_tuning

# In nodes. Typical Gaussians, 1.8 to 3.2 cells wide, are negligible in float32 beyond it. Twice
# this radius would be slower than the FFT.
KERNEL_RADIUS = 16
# Lines whose length is a multiple of this evict each other from the L1 cache, so they are split
# into strips. At 512 and 1024 nodes, whole lines take 3 and 7 times as long.
_STRIP_WIDTH = 128


def convolve_separable(
    field: Float[Array, "x y z"],
    kernels: Float[Array, "3 distances"],
    periodic: bool,
    enabled: Bool[Array, ""],
) -> Float[Array, "x y z"]:
    """Convolve `field` with one kernel per axis, or return it unchanged if not `enabled`."""

    def sweep_slabs(field: Array, slab_axis: int) -> Array:
        side = field.shape[slab_axis]
        thickness = min(round_up_for_threading(get_tuning().tile_voxels * side / field.size), side)

        def convolve_slab(step: Array, field: Array) -> Array:
            start = jnp.minimum(step * thickness, side - thickness)
            read_slab = partial(jax.lax.dynamic_slice_in_dim, field, start, thickness, slab_axis)
            if slab_axis:
                sums = _convolve_columns(lambda: read_slab().swapaxes(0, 1), kernels[0], periodic)
                sums = sums.swapaxes(0, 1)
            else:
                along_z = _convolve_axis(read_slab, 2, kernels[2], periodic)
                sums = _convolve_columns(lambda: along_z, kernels[1], periodic)
            if side % thickness:  # the last slab overlaps the previous one
                planes = start + jax.lax.broadcasted_iota(start.dtype, sums.shape, slab_axis)
                sums = jnp.where(planes < step * thickness, read_slab(), sums)
            return jax.lax.dynamic_update_slice_in_dim(field, sums, start, slab_axis)

        return jax.lax.fori_loop(
            0, jnp.where(enabled, -(-side // thickness), 0), convolve_slab, field
        )

    return sweep_slabs(sweep_slabs(field, 0), 1)


def _convolve_columns(read: Callable[[], Array], kernel: Array, periodic: bool) -> Array:
    planes, rows, line_length = shape = jax.eval_shape(read).shape
    width = line_length if line_length % _STRIP_WIDTH else _STRIP_WIDTH

    def read_strips() -> Array:
        return read().reshape(planes, rows, -1, width).swapaxes(1, 2).reshape(-1, rows, width)

    sums = _convolve_axis(read_strips, 1, kernel, periodic)
    return sums.reshape(planes, -1, rows, width).swapaxes(1, 2).reshape(shape)


def _convolve_axis(read: Callable[[], Array], axis: int, kernel: Array, periodic: bool) -> Array:
    """Convolve ``read()`` along `axis`. A callable lets XLA fuse the read into the padding."""
    widths = [(KERNEL_RADIUS, KERNEL_RADIUS) if other == axis else (0, 0) for other in range(3)]
    padded = materialize(lambda: jnp.pad(read(), widths, mode="wrap" if periodic else "constant"))

    def get_shifted(offset: int) -> Array:
        end = padded.shape[axis] - KERNEL_RADIUS + offset
        return jax.lax.slice_in_dim(padded, KERNEL_RADIUS + offset, end, axis=axis)

    return materialize(
        lambda: (
            sum(kernel[d] * (get_shifted(-d) + get_shifted(d)) for d in range(KERNEL_RADIUS, 0, -1))
            + kernel[0] * get_shifted(0)
        )
    )
