"""Fourier modes of a grid: their frequencies, their multipoles, and sums over shells of |k|."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int

from jaxmf._backend.arrays import AnyArray
from jaxmf._backend.loops import materialize, take_rows
from jaxmf._backend.tuning import get_tuning
from jaxmf.fields import Grid
from jaxmf.statistics.histogram import compute_histogram
from jaxmf.statistics.legendre import compute_real_harmonics, evaluate_legendre
from jaxmf.statistics.shells import Shells


def compute_frequencies(grid: Grid) -> list[Float[np.ndarray, "_x _y _z"]]:
    """Return the `rfftn` frequencies of each axis in cycles per cell, shaped for broadcasting."""
    x, y, z = grid.shape
    return list(np.ix_(np.fft.fftfreq(x), np.fft.fftfreq(y), np.fft.rfftfreq(z)))


def compute_cross_power(
    modes: Complex[Array, "x y z"], other_modes: Array | None = None
) -> Float[Array, "x y z"]:
    """Return ``Re(modes * conj(other_modes))``. By default `other_modes` is `modes`."""
    other_modes = modes if other_modes is None else other_modes
    return modes.real * other_modes.real + modes.imag * other_modes.imag


def compute_yamamoto_multipole(
    field: Float[Array, "x y z"], grid: Grid, ell: int
) -> Complex[Array, "x y k"]:
    """Return the FFT of `field` times ``L_ell(k . x / |k| |x|)``, with the observer at x = 0."""
    powers, coefficients = compute_real_harmonics(ell)
    nodes = np.ix_(*map(np.arange, grid.shape))
    x = [grid.origin[axis] + grid.cell_size[axis] * nodes[axis] for axis in range(3)]
    k = [
        frequency / cell_size
        for frequency, cell_size in zip(compute_frequencies(grid), grid.cell_size, strict=True)
    ]

    def sum_xy_terms(coefficients: Array, x: Array, y: Array, z_power: int) -> Array:
        rows = np.flatnonzero(powers[:, 2] == z_power)
        terms = [coefficients[i] * x ** int(powers[i, 0]) * y ** int(powers[i, 1]) for i in rows]
        return reduce(jnp.add, terms)

    def evaluate_harmonic(coefficients: Array, vector: Sequence[AnyArray]) -> Array:
        x, y, z = (jnp.asarray(component, field.dtype) for component in vector)
        # Horner's scheme in z, so that the terms in x and y are computed once per row.
        value = 0 * z
        for power in range(ell, -1, -1):
            value = value * z + materialize(partial(sum_xy_terms, coefficients, x, y, power))
        squared_length = x * x + y * y + z * z
        return value / jnp.where(squared_length > 0, squared_length, 1) ** (ell // 2)

    @jax.checkpoint
    def add_harmonic(total: Array, coefficients: Array) -> tuple[Array, None]:
        modes = jnp.fft.rfftn(field * evaluate_harmonic(coefficients, x))
        factor = evaluate_harmonic(coefficients, k)
        return total + jax.lax.complex(modes.real * factor, modes.imag * factor), None

    shape = (*grid.shape[:2], grid.shape[2] // 2 + 1)
    zeros = jnp.zeros(shape, jnp.result_type(field.dtype, jnp.complex64))
    return jax.lax.scan(add_harmonic, zeros, jnp.asarray(coefficients, field.dtype))[0]


def sum_in_shells(
    spectra: Sequence[Callable[[], Float[Array, "x y z"]]],
    grid: Grid,
    k_edges: Float[AnyArray, " edges"],
    compute_axis_factor: Callable[[int, np.ndarray], AnyArray],
    multipoles: tuple[int, Sequence[int]] | None = None,
) -> tuple[Float[Array, "sums shells"], Float[Array, " shells"], Int[Array, " shells"]]:
    """Return the sums of `spectra`, the sum of |k| and the mode count in each shell of |k|.

    Both k and -k are counted. The mode k = 0 is counted, but contributes nothing to the sums.

    Parameters
    ----------
    spectra
        Functions that return real spectra, even in k, in the layout of `rfftn`. Evaluating them
        lazily avoids storing a full spectrum.
    compute_axis_factor
        A function of an axis and the |frequency| along it. Each mode is multiplied by its value for
        all three axes.
    multipoles
        The line-of-sight axis and the orders ell. If given, the single spectrum is summed once per
        order, weighted by the Legendre polynomial.
    """
    plane_count, *plane_shape = (side // 2 + 1 for side in grid.shape)
    slab_count = math.ceil(plane_count / max(get_tuning().tile_voxels // math.prod(plane_shape), 1))
    # The x indices extend past the last plane, to pad the last slab.
    mode_indices = [
        np.arange(slab_count * math.ceil(plane_count / slab_count)),
        *map(np.arange, plane_shape),
    ]
    shells, bin_count = Shells(k_edges), len(k_edges) + 1

    tables = []  # per axis: k squared, the factor, and each entry's multiplicity
    for axis, (mode_index, side) in enumerate(zip(mode_indices, grid.shape, strict=True)):
        multiplicity = np.where(2 * mode_index % side == 0, 1, 2) * (2 * mode_index <= side)
        # Folding sums both signs along x and y, so it double-counts self-conjugate frequencies.
        factor = (
            compute_axis_factor(axis, np.minimum(mode_index / side, 0.5))
            * multiplicity
            / (2 if axis < 2 else 1)
        )
        k = mode_index * (2 * np.pi / grid.box_size[axis])
        tables.append(jnp.stack([jnp.asarray(row, float) for row in (k * k, factor, multiplicity)]))

    def fold_signs(spectrum: Callable[[], Array]) -> Array:
        """Sum the modes that differ only in the signs of kx and ky, leaving a quarter to bin."""
        rows, (x, y), (nx, ny, _) = spectrum(), np.ix_(*mode_indices[:2]), grid.shape
        rows = rows.reshape(nx * ny, -1)
        signs = itertools.product((1, -1), repeat=2)
        indices = (jnp.asarray(x_sign * x % nx * ny + y_sign * y % ny) for x_sign, y_sign in signs)
        return reduce(jnp.add, (take_rows(rows, index) for index in indices))

    @jax.checkpoint
    def sum_slab(slab: tuple[Array, list[Array]]) -> tuple[Array, Array]:
        x, values = slab
        axis_tables = x.T[:, :, None, None], tables[1][:, None, :, None], tables[2][:, None, None]
        k_squared = axis_tables[0][0] + axis_tables[1][0] + axis_tables[2][0]
        factor, multiplicity = (
            axis_tables[0][row] * axis_tables[1][row] * axis_tables[2][row] for row in (1, 2)
        )
        factor = jnp.where(k_squared > 0, factor, 0)
        safe_k_squared = jnp.where(k_squared > 0, k_squared, 1)
        values = [value * factor for value in values]
        if multipoles is not None:
            mu_squared = axis_tables[multipoles[0]][0] / safe_k_squared
            values = [values[0] * evaluate_legendre(ell, mu_squared) for ell in multipoles[1]]
        values.append(jnp.where(k_squared > 0, jnp.sqrt(safe_k_squared) * multiplicity, 0))
        index = materialize(lambda: shells.index(jax.lax.stop_gradient(k_squared))).ravel()
        sums = [compute_histogram(index, value.ravel(), bin_count) for value in values]
        stacked_sums = jnp.stack(sums)
        counts = compute_histogram(index, multiplicity.astype(jnp.int32).ravel(), bin_count)
        return stacked_sums, counts

    rows = (tables[0].T, [materialize(partial(fold_signs, spectrum)) for spectrum in spectra])
    slabs = jax.tree.map(lambda values: values.reshape(slab_count, -1, *values.shape[1:]), rows)
    sums, counts = jax.lax.map(sum_slab, slabs)
    sums = sums.sum(axis=0)[:, 1:-1]
    return sums[:-1], sums[-1], counts.sum(axis=0, dtype=jnp.int32)[1:-1]
