"""Legendre-weighted pair counts in shells, computed from the Fourier modes of a grid.

Each count is a Hankel transform of the power spectrum. A low-pass filter tapers the modes smoothly
towards the Nyquist frequency. It smooths the edges of a shell by about one cell, and suppresses the
ringing of strong small-scale clustering in shells at sufficiently large separations.
"""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray
from jaxmf._backend.memory import require_memory
from jaxmf.fields import Catalog, Grid, paint
from jaxmf.statistics.modes import sum_in_shells
from jaxmf.statistics.shells import compute_shell_volumes

_TAPER_START = 0.45  # as a fraction of the cutoff wavenumber
# The width of a k shell times the largest separation. At 0.03, xi0 is biased by 0.05 sigma.
_PHASE_STEP = 0.005
_MAX_MODE_SHELLS = 2**16


class HankelTransform(eqx.Module):
    """The transform from spectra of painted fields to pair counts in bins of s, for each ell.

    The filter depends only on `cell_size`, so any grid of at least that resolution gives the same
    sums.
    """

    grid: Grid
    cutoff: Float[AnyArray, ""]  # in h/Mpc
    k_edges: Float[Array, " edges"]
    kernel: Float[Array, "ells s k"]
    # The fraction of all pairs that k = 0 contributes to each bin; the mode sums omit it.
    uniform_fraction: Float[Array, " s"]

    def __init__(
        self, grid: Grid, cell_size: float, s_edges: Float[AnyArray, " _edges"], ells: Sequence[int]
    ):
        from scipy.interpolate import CubicSpline
        from scipy.special import spherical_jn

        self.grid, self.cutoff = grid, np.array(np.pi / cell_size)
        k_max = np.sqrt(3) * self.cutoff
        shell_count = min(int(k_max * s_edges[-1] / _PHASE_STEP), _MAX_MODE_SHELLS)
        k_edges = np.linspace(0, k_max, shell_count + 1)
        k = (k_edges[1:] + k_edges[:-1]) / 2
        phases = np.outer(s_edges, k)
        x = np.arange(0, phases.max() + 0.1, 0.01)

        def integrate_over_bins(ell: int) -> np.ndarray:
            integral = CubicSpline(x, x**2 * spherical_jn(ell, x)).antiderivative()
            return (-1) ** (ell // 2) * 4 * np.pi * np.diff(integral(phases), axis=0) / k**3

        self.uniform_fraction = jnp.asarray(compute_shell_volumes(s_edges) / grid.box_size.prod())
        self.k_edges = jnp.asarray(k_edges)
        self.kernel = jnp.asarray(
            np.stack([integrate_over_bins(ell) for ell in ells]) / grid.box_size.prod()
        )

    def paint_normalised(self, catalog: Catalog) -> tuple[Float[Array, "x y z"], Float[Array, ""]]:
        """Paint `catalog` with unit total weight. Also return its fraction of self-pairs."""
        weights = catalog.weights / catalog.weights.sum()
        return paint(Catalog(catalog.positions, weights), self.grid), jnp.sum(weights**2)

    def sum_modes(
        self,
        spectra: Sequence[Callable[[], Array]],
        multipoles: tuple[int, Sequence[int]] | None = None,
    ) -> Float[Array, "sums k"]:
        """Call `sum_in_shells` with the low-pass filter, deconvolving the CIC window."""

        def compute_axis_factor(axis: int, frequency: np.ndarray) -> Array:
            k = 2 * np.pi * frequency / self.grid.cell_size[axis]
            x = jnp.clip((k / self.cutoff - _TAPER_START) / (1 - _TAPER_START), 0, 1)
            taper = 1 - x + jnp.sin(2 * np.pi * x) / (2 * np.pi)  # twice differentiable
            return taper / np.sinc(frequency) ** 4

        return sum_in_shells(spectra, self.grid, self.k_edges, compute_axis_factor, multipoles)[0]

    def __call__(self, sums: Float[Array, "ells k"]) -> Float[Array, "ells s"]:
        return jnp.sum(self.kernel * sums[:, None], axis=2)


def choose_fft_shape(min_shape: Float[AnyArray, "3"], field_count: int) -> list[int]:
    """Round `min_shape` up to even, fast FFT lengths, and check the memory for the fields."""
    from scipy.fft import next_fast_len

    required_bytes = field_count * float(np.prod(min_shape)) * jnp.result_type(float).itemsize
    require_memory(required_bytes, "the fast method's grid", "use wider bins, or the exact method")
    return [2 * next_fast_len(int(np.ceil(side / 2 - 1e-9))) for side in min_shape]
