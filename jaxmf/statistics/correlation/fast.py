"""The fast method's split between pair counts and FFTs, and its FFT estimator for a box."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf.fields import Catalog, Grid
from jaxmf.statistics.correlation.hankel import HankelTransform, choose_fft_shape
from jaxmf.statistics.modes import compute_cross_power
from jaxmf.statistics.pairs.sums import PairBins

_MAX_CELL_SIZE = 6.0  # Mpc/h; small enough to resolve the acoustic peak
_CELL_TO_BIN_RATIO = 1.2
# The ranges of exact counts. That of DR is shorter: DR has no peak at s = 0, and little noise.
_DD_RANGE_IN_CELLS, _DR_RANGE_IN_CELLS = 10.0, 4.5


class PairFFTSplit(NamedTuple):
    """The numbers of leading s bins that are counted exactly, and the FFT cell size in Mpc/h."""

    galaxy_bin_count: int  # for DD
    random_bin_count: int  # for DR
    cell_size: float

    @classmethod
    def from_edges(cls, s_edges: Float[np.ndarray, " edges"]) -> "PairFFTSplit":
        """Choose the split whose cells resolve every bin in the outer half of the range of s."""
        min_remaining_width = np.minimum.accumulate(np.diff(s_edges)[::-1])[::-1]
        max_cell_sizes = np.minimum(_CELL_TO_BIN_RATIO * min_remaining_width, _MAX_CELL_SIZE)
        cell_size = float(f"{max_cell_sizes[np.searchsorted(s_edges[1:], s_edges[-1] / 2)]:.3g}")
        galaxy_bin_count = np.sum(
            (s_edges[:-1] < _DD_RANGE_IN_CELLS * cell_size) | (max_cell_sizes < 0.99 * cell_size)
        )
        random_bin_count = np.sum(
            (s_edges[:-1] < _DR_RANGE_IN_CELLS * cell_size) | (max_cell_sizes < cell_size / 2)
        )
        return cls(int(galaxy_bin_count), int(random_bin_count), cell_size)


class BoxMeshEstimator(eqx.Module):
    """The FFT estimator of DD / RR - 1 in a periodic box, for the bins after the exact ones."""

    transform: HankelTransform
    ells: tuple[int, ...] = eqx.field(static=True)
    axis: int = eqx.field(static=True)

    def __init__(self, bins: PairBins, ells: tuple[int, ...], split: PairFFTSplit):
        assert bins.axis is not None
        s_edges, sides = (
            np.asarray(bins.s_edges)[split.galaxy_bin_count :],
            np.asarray(bins.box_size),
        )
        grid = Grid(choose_fft_shape(sides / split.cell_size, field_count=3), sides)
        self.transform = HankelTransform(grid, split.cell_size, s_edges, ells)
        self.ells, self.axis = ells, bins.axis

    def __call__(self, catalog: Catalog) -> Float[Array, "ells s"]:
        field, self_pair_fraction = self.transform.paint_normalised(catalog)
        modes, orders = jnp.fft.rfftn(field), np.array(self.ells)[:, None]
        sums = self.transform.sum_modes(
            [lambda: compute_cross_power(modes)], (self.axis, self.ells)
        )
        poles = (2 * orders + 1) * self.transform(sums) / self.transform.uniform_fraction[None]
        # Counts are normalised by the total weight of the pairs of distinct galaxies.
        return (poles + (orders == 0) * self_pair_fraction) / (1 - self_pair_fraction)
