"""The volumes for which statistics are prepared."""

import abc
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxmf._backend.arrays import ArrayLike, as_triple
from jaxmf.fields import Box, Catalog, Grid
from jaxmf.fields.contrast import AbstractContrast
from jaxmf.fields.smoothing import MIN_CELLS_PER_RADIUS

if TYPE_CHECKING:
    from jaxmf.survey import Region

# arXiv:2501.01698 has 512 cells along 2,828 Mpc/h, for a radius of 15 Mpc/h.
DEFAULT_CELLS_PER_RADIUS = 15 / (2828 / 512)
DEFAULT_RANDOMS_PER_GALAXY = 10.0


class AbstractVolume(abc.ABC):
    """A periodic box or one cap of a survey, as a statistic needs to know it.

    Attributes
    ----------
    box_size
        The sides of a periodic box in Mpc/h, with any Alcock-Paczynski distortion; None for a cap.
    los
        The axis of a box's line of sight, or None for the one that each catalogue records.
    region
        The `survey.Region` of a cap; None for a box.
    number_density
        The galaxies' density in (h/Mpc)^3, or None if they are not downsampled to one.
    """

    box_size: Float[np.ndarray, "3"] | None = None
    los: str | None = None
    region: "Region | None" = None
    number_density: float | None = None

    @property
    @abc.abstractmethod
    def comoving_volume(self) -> float:
        """The volume that the galaxies fill, in (Mpc/h)^3."""

    @property
    @abc.abstractmethod
    def bounding_volume(self) -> float:
        """The volume of a box around the galaxies, in (Mpc/h)^3."""

    @abc.abstractmethod
    def build_grid(self, cell_size: ArrayLike) -> Grid:
        """Build a grid for FFTs that contains every galaxy.

        Parameters
        ----------
        cell_size
            In Mpc/h. A box rounds its number of cells to one that the FFT is fast for.
        """

    @abc.abstractmethod
    def build_contrast(
        self, radius: float, *, cell_size: ArrayLike | None = None, **options: Any
    ) -> AbstractContrast:
        """Build the `Box` or `survey.Selection` that turns catalogues into density contrasts.

        Parameters
        ----------
        radius
            The Gaussian smoothing radius in Mpc/h.
        cell_size
            In Mpc/h; by default `radius` / 2.7.
        options
            Those of `survey.Selection`. A box uses only ``scheme``.
        """

    def get_randoms(self, count_per_galaxy: float = DEFAULT_RANDOMS_PER_GALAXY) -> Catalog | None:
        """Return the randoms of a cap, or None for a box.

        Parameters
        ----------
        count_per_galaxy
            How many to draw from the mask. A catalogue of randoms is used whole.
        """
        return None


class PeriodicVolume(AbstractVolume):
    """A periodic box.

    Parameters
    ----------
    box_size
        One side or three, in Mpc/h.
    undistorted_size
        The side before an Alcock-Paczynski distortion. It sets the number of cells, so that the
        boxes of all cosmologies share one compilation. By default `box_size` does.
    number_density, los
        As for `AbstractVolume`.
    grid_shape
        The number of cells of every grid, in place of that of a cell size.
    allow_coarse
        As for `density_contrast`.
    """

    box_size: Float[np.ndarray, "3"]

    def __init__(
        self,
        box_size: ArrayLike,
        *,
        undistorted_size: float | None = None,
        number_density: float | None = None,
        los: str | None = None,
        grid_shape: ArrayLike | None = None,
        allow_coarse: bool = False,
    ):
        self.box_size = np.asarray(as_triple(box_size, "box_size"))
        self._undistorted_size = np.full(3, undistorted_size or self.box_size, float)
        self.number_density, self.los = number_density, los
        self._grid_shape, self._allow_coarse = grid_shape, allow_coarse

    @property
    def comoving_volume(self) -> float:
        return float(self.box_size.prod())

    @property
    def bounding_volume(self) -> float:
        return self.comoving_volume

    def build_grid(self, cell_size: ArrayLike) -> Grid:
        from scipy.fft import next_fast_len

        counts = self._undistorted_size / as_triple(cell_size, "cell_size")
        shape = [next_fast_len(max(round(count), 2), real=True) for count in counts.tolist()]
        return Grid(shape if self._grid_shape is None else self._grid_shape, self.box_size)

    def build_contrast(
        self, radius: float, *, cell_size: ArrayLike | None = None, **options: Any
    ) -> Box:
        cell_size = radius / DEFAULT_CELLS_PER_RADIUS if cell_size is None else cell_size
        grid = self.build_grid(cell_size := as_triple(cell_size, "cell_size"))
        grid.require_memory(fields=4)
        # Rounding the number of cells must not reject a cell_size that is small enough.
        is_resolved = radius >= MIN_CELLS_PER_RADIUS * np.max(cell_size) * (1 - 1e-6)
        allow_coarse = self._allow_coarse or bool(is_resolved and self._grid_shape is None)
        return Box(grid, radius, scheme=options.get("scheme", "cic"), allow_coarse=allow_coarse)
