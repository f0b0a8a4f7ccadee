"""The options of the Minkowski functionals."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from jaxmf.fields import Catalog
from jaxmf.fields.contrast import AbstractContrast
from jaxmf.fields.painting import get_scheme_order
from jaxmf.statistics.curves import Curve
from jaxmf.statistics.minkowski.statistic import (
    SCAN_THRESHOLDS,
    MinkowskiStatistic,
    Unit,
    as_radii,
    as_threshold_grids,
    choose_from_scan,
    describe_curves,
)
from jaxmf.statistics.minkowski.thresholds import DEFAULT_THRESHOLD_COUNTS, compute_mean_and_sigma
from jaxmf.statistics.options import BYTES_PER_NODE, AbstractOptions, Calibration, require_in_range
from jaxmf.statistics.volume import DEFAULT_CELLS_PER_RADIUS, AbstractVolume

_DEFAULT_RANGES = {"sigma": (-4, 4, 81), "volume": (0.99, 0.01, 99)}
_SCAN = SCAN_THRESHOLDS.tolist()
_SECONDS_PER_NODE = 1e-8


@dataclasses.dataclass(frozen=True, kw_only=True)
class MinkowskiOptions(AbstractOptions):
    """The table ``[minkowski]``, which docs/configuration.md describes."""

    title: ClassVar[str] = "Minkowski functionals"

    radius: float | list[float] = 15.0
    cell_size: float | list[float] | None = None
    scheme: str = "cic"
    thresholds: list[float] | list[list[float]] | None = None
    counts: list[int] = dataclasses.field(default_factory=lambda: list(DEFAULT_THRESHOLD_COUNTS))
    threshold_mocks: int = 16
    unit: Unit = "delta"
    softness: float = 0.0
    cut: float = 0.9
    absolute_cut: bool = False
    divide: bool = True

    def __post_init__(self) -> None:
        require_in_range("radius", self.radii, 1e-6, 1e6)
        require_in_range("cell_size", self.cell_size, 1e-6, 1e6)
        require_in_range("counts", self.counts, 2, 2000)
        require_in_range("threshold_mocks", self.threshold_mocks, 1, 100_000)
        require_in_range("softness", self.softness, 0, np.inf)
        get_scheme_order(self.scheme)
        if len(self.counts) != 4:
            raise ValueError(f"counts must have an entry for each of W0 to W3, got {self.counts}")
        if self.thresholds is not None:
            as_threshold_grids(self.thresholds, self.radii)

    @property
    def radii(self) -> list[float]:
        """The smoothing radii in Mpc/h."""
        return as_radii(self.radius)

    @property
    def depends_on_los(self) -> bool:
        return False

    def _build_contrast(self, volume: AbstractVolume) -> AbstractContrast:
        options = self._select_fields(["cell_size", "scheme", "cut", "absolute_cut", "divide"], [])
        return volume.build_contrast(min(self.radii), **options)

    def _list_contrasts(self, volume: AbstractVolume) -> list[AbstractContrast]:
        contrast = self._build_contrast(volume)
        return [contrast] if len(self.radii) == 1 else list(map(contrast.at_radius, self.radii))

    def prepare(self, volume: AbstractVolume) -> MinkowskiStatistic:
        assert self.thresholds is not None, "call with_calibration or with_defaults_for first"
        return MinkowskiStatistic(
            self._build_contrast(volume),
            self.thresholds,
            radii=self.radii if len(self.radii) > 1 else None,
            unit=self.unit,
            softness=self.softness,
        )

    def validate(self, volume: AbstractVolume) -> None:
        self._list_contrasts(volume)

    def list_curves(self, volume: AbstractVolume) -> list[Curve]:
        thresholds = self.thresholds or [np.full(count, 0.0) for count in self.counts]
        return describe_curves(as_threshold_grids(thresholds, self.radii), self.radii, self.unit)

    def estimate_cost(self, volume: AbstractVolume) -> tuple[float, float]:
        cell_size = self.cell_size or min(self.radii) / DEFAULT_CELLS_PER_RADIUS
        node_count = volume.bounding_volume / float(np.mean(cell_size)) ** 3
        return _SECONDS_PER_NODE * node_count * len(self.radii), BYTES_PER_NODE * node_count

    def identify(self, volumes: Sequence[AbstractVolume], calibration_key: str) -> list[Any]:
        field = self._select_fields(
            ["radius", "cell_size", "unit", "divide", "absolute_cut"], ["scheme", "cut"]
        )
        is_scan = self.thresholds == _SCAN and not self.softness
        return [field, is_scan or [self.thresholds or calibration_key, self.softness]]

    def with_defaults_for(self, volume: AbstractVolume, catalog: Catalog) -> AbstractOptions:
        if self.thresholds is not None:
            return self
        if self.unit in _DEFAULT_RANGES:
            thresholds = np.linspace(*_DEFAULT_RANGES[self.unit])
            return dataclasses.replace(self, thresholds=thresholds.tolist())
        geometries = self._list_contrasts(volume)
        sigmas = (compute_mean_and_sigma(each(catalog), each.mask)[1] for each in geometries)
        grids = [_span_contrasts(float(sigma)).tolist() for sigma in sigmas]
        return dataclasses.replace(self, thresholds=[grid for grid in grids for _ in range(4)])

    @property
    def calibration(self) -> Calibration | None:
        if self.thresholds is not None:
            return None
        if self.unit == "volume":
            raise ValueError("unit = 'volume' needs thresholds, which are then volume fractions")
        scan = dataclasses.replace(self, thresholds=_SCAN, softness=0.0)
        return Calibration(scan, self.threshold_mocks, self.counts)

    def calibrate(self, mean_scan: Float[np.ndarray, " entries"]) -> dict[str, np.ndarray]:
        grids = choose_from_scan(mean_scan, self.counts)
        return {f"W{order}": np.concatenate(grids[order::4]) for order in range(4)}

    def with_calibration(self, arrays: Mapping[str, np.ndarray]) -> AbstractOptions:
        by_order = [arrays[f"W{order}"].reshape(len(self.radii), -1).tolist() for order in range(4)]
        grids = [grid for at_radius in zip(*by_order, strict=True) for grid in at_radius]
        return dataclasses.replace(self, thresholds=grids)


def _span_contrasts(sigma: float) -> Float[np.ndarray, "121"]:
    """Return round thresholds from -4 to at least 4 sigma, shifted up where they would pass -1."""
    step = float(f"{max(8 * sigma - max(4 * sigma - 1, 0) / 2, 1e-6) / 120:.2g}")
    first = -step * round(min(4 * sigma, 1) / step)
    return np.linspace(round(first, 12), round(first + 120 * step, 12), 121)
