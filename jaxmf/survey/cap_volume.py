"""One cap of a survey, as statistics are prepared for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmf._backend.arrays import ArrayLike, as_triple
from jaxmf.fields import Catalog, Grid
from jaxmf.statistics.volume import (
    DEFAULT_CELLS_PER_RADIUS,
    DEFAULT_RANDOMS_PER_GALAXY,
    AbstractVolume,
)
from jaxmf.survey.masks import AbstractMask, Footprint, HealpixMask, RectangleMask
from jaxmf.survey.region import Region
from jaxmf.survey.selection import Selection

# A grid for FFTs is longer than the cap by this factor, and by the cells that painting needs.
_GRID_PADDING, _MARGIN_CELLS = 1.2, 8


class CapVolume(AbstractVolume):
    """A `Region`, whose selection function is its mask, or else a catalogue of `randoms`.

    Randoms for a mask are drawn with `seed`, at `randoms_density` if that is given. `allow_coarse`
    and `checks` are those of `Selection`. Statistics share its selections and randoms.
    """

    region: Region

    def __init__(
        self,
        region: Region,
        *,
        number_density: float | None = None,
        seed: int = 0,
        randoms: Catalog | None = None,
        randoms_density: float | None = None,
        allow_coarse: bool = False,
        checks: bool = True,
    ):
        self.region, self.number_density, self.randoms = region, number_density, randoms
        self._seed, self._randoms_density = seed, randoms_density
        self._allow_coarse, self.checks = allow_coarse, checks
        self.selections: dict[str, Selection] = {}
        self.used_randoms: dict[float, Catalog] = {}

    @property
    def comoving_volume(self) -> float:
        return self.region.volume

    @property
    def bounds(self) -> np.ndarray:
        """The lowest and the highest corner of a box around the galaxies, in Mpc/h."""
        if self.randoms is None:
            return self.region.bounds
        return np.quantile(np.asarray(self.randoms.positions), [0, 1], axis=0)

    @property
    def bounding_volume(self) -> float:
        return float(np.ptp(self.bounds, axis=0).prod())

    def build_grid(self, cell_size: ArrayLike) -> Grid:
        from scipy.fft import next_fast_len

        cells, (low, high) = as_triple(cell_size, "cell_size"), self.bounds
        counts = np.ceil(_GRID_PADDING * (high - low) / cells).astype(int) + _MARGIN_CELLS
        shape = [next_fast_len(count, real=True) for count in counts.tolist()]
        sides = np.array(shape) * cells
        return Grid(shape, sides, (low + high - sides) / 2, periodic=False)

    def build_contrast(
        self, radius: float, *, cell_size: ArrayLike | None = None, **options: Any
    ) -> Selection:
        cell_size = radius / DEFAULT_CELLS_PER_RADIUS if cell_size is None else cell_size
        options = {"allow_coarse": self._allow_coarse, "checks": self.checks} | options
        options |= {"radius": radius, "cell_size": cell_size}
        if (key := repr(sorted(options.items()))) not in self.selections:
            self.selections[key] = (
                Selection.from_region(self.region, **options)
                if self.randoms is None
                else Selection.from_randoms(self.randoms, **options)
            )
        return self.selections[key]

    def get_randoms(self, count_per_galaxy: float = DEFAULT_RANDOMS_PER_GALAXY) -> Catalog:
        if self.randoms is not None:
            return self.used_randoms.setdefault(0, self.randoms)
        if not (density := self._randoms_density or count_per_galaxy * (self.number_density or 0)):
            raise ValueError("without a number_density, xi and P(k) need a randoms_density")
        if density not in self.used_randoms:
            count = density * self.region.volume
            self.used_randoms[density] = self.region.draw_randoms(count, self._seed)
        return self.used_randoms[density]


def build_footprint(
    mask: AbstractMask | None,
    vetoes: Sequence[AbstractMask] = (),
    min_completeness: float = 0.0,
    ra_range: Sequence[float] | None = None,
    dec_range: Sequence[float] | None = None,
) -> AbstractMask:
    """Combine the parts of a cap's sky. No `mask` and no range stand for the whole sky."""
    mask, limits = mask or HealpixMask(np.ones(12)), None
    if ra_range or dec_range:
        limits = RectangleMask(ra_range or (0, 360), dec_range or (-90, 90))
    if not (vetoes or min_completeness or limits):
        return mask
    return Footprint(mask, vetoes, min_completeness, within=limits)
