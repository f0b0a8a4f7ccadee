"""The options of the correlation function."""

import dataclasses
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from jaxmf.statistics.correlation.exact import MIN_CELL_PAIRS
from jaxmf.statistics.correlation.fast import PairFFTSplit
from jaxmf.statistics.correlation.fast_survey import UnsupportedSurveyError
from jaxmf.statistics.correlation.statistic import (
    PAPER_S_EDGES,
    CorrelationStatistic,
    Method,
    describe_curves,
)
from jaxmf.statistics.curves import Curve
from jaxmf.statistics.legendre import as_ells
from jaxmf.statistics.options import BYTES_PER_NODE, AbstractOptions, require_in_range
from jaxmf.statistics.pairs.counts import DEFAULT_MU_BINS
from jaxmf.statistics.shells import as_edges, compute_shell_volumes
from jaxmf.statistics.volume import DEFAULT_RANDOMS_PER_GALAXY, AbstractVolume

_SECONDS_PER_PAIR, _SECONDS_PER_NODE = 4e-9, 5e-8
_WARNING_CELL_PAIRS = 20  # of randoms in a cell of (s, mu); dividing by fewer biases xi by 5%


@dataclasses.dataclass(frozen=True, kw_only=True)
class CorrelationOptions(AbstractOptions):
    """The table ``[correlation]``, which docs/configuration.md describes."""

    title: ClassVar[str] = "2PCF"

    s_edges: list[float] = dataclasses.field(default_factory=lambda: [*map(float, PAPER_S_EDGES)])
    ells: list[int] = dataclasses.field(default_factory=lambda: [0, 2])
    method: Method | None = None
    randoms: float = DEFAULT_RANDOMS_PER_GALAXY
    mu_bins: int | None = None
    capacity: int | None = None

    def __post_init__(self) -> None:
        as_edges(self.s_edges, "s_edges")
        as_ells(self.ells)
        require_in_range("randoms", self.randoms, 1, 1000)

    @property
    def _preferred_method(self) -> str:
        """An explicit `mu_bins` asks for pycorr's estimator."""
        return self.method or ("exact" if self.mu_bins else "fast")

    @property
    def depends_on_los(self) -> bool:
        return any(self.ells)

    def prepare(self, volume: AbstractVolume) -> CorrelationStatistic:
        self.validate(volume)
        build = partial(
            CorrelationStatistic,
            box_size=volume.box_size,
            los=volume.los,
            randoms=volume.get_randoms(self.randoms),
            **self._select_fields(["s_edges", "ells", "mu_bins", "capacity"], []),
        )
        try:
            statistic = build(method=self._preferred_method)
        except UnsupportedSurveyError:
            if self.method:
                raise
            statistic = build(method="exact")
        if self.mu_bins:  # The default pools sparse cells.
            _warn_of_sparse_randoms(statistic)
        return statistic

    def validate(self, volume: AbstractVolume) -> None:
        if volume.box_size is not None and self.s_edges[-1] > (side := volume.box_size.min()) / 2:
            raise ValueError(
                f"s_edges reach {self.s_edges[-1]:g} Mpc/h, beyond half the box of {side:g}; "
                "lower them"
            )

    def list_curves(self, volume: AbstractVolume) -> list[Curve]:
        return describe_curves(self.s_edges, as_ells(self.ells))

    def estimate_cost(self, volume: AbstractVolume) -> tuple[float, float]:
        edges, last_bins, node_count = np.array(self.s_edges), [-1, -1], 0.0
        split, density = PairFFTSplit.from_edges(edges), volume.number_density or 1e-4
        if self._preferred_method == "fast" and split.galaxy_bin_count < len(edges) - 1:
            last_bins = [split.galaxy_bin_count, split.random_bin_count]
            node_count = volume.bounding_volume / split.cell_size**3
        # Tiles of pairs reach about one mean separation further.
        spheres = 4.2 * (edges[last_bins] + density ** (-1 / 3)) ** 3
        partners = density * spheres @ [0.5, self.randoms * (volume.box_size is None)]
        seconds = _SECONDS_PER_PAIR * partners * density * volume.comoving_volume
        return float(seconds + _SECONDS_PER_NODE * node_count), 2 * BYTES_PER_NODE * node_count

    def identify(self, volumes: Sequence[AbstractVolume], calibration_key: str) -> list[Any]:
        table = self._select_fields(["s_edges", "ells", "randoms"], ["mu_bins"])
        # Stores of version 0.5.1 hold xi without pooling, which is the same for dense randoms.
        is_pooled = any(map(self._may_pool_randoms, volumes))
        return [table | {"method": self._preferred_method}, *["pooled RR"] * is_pooled]

    def _may_pool_randoms(self, volume: AbstractVolume) -> bool:
        if volume.box_size is not None or volume.number_density is None:
            return False
        shell_volume = compute_shell_volumes(np.array(self.s_edges)).min()
        density = self.randoms * volume.number_density
        pair_count = density**2 * volume.comoving_volume * shell_volume
        # The factor 2 allows for the pairs that are lost at the edges and holes of the survey.
        return bool(pair_count / DEFAULT_MU_BINS < 2 * MIN_CELL_PAIRS)


def _warn_of_sparse_randoms(statistic: CorrelationStatistic) -> None:
    pairs = statistic.pairs
    if pairs is None or pairs.randoms is None or pairs.random_pairs is None:
        return
    randoms_count = float(np.count_nonzero(pairs.randoms.weights))
    cell_pairs = pairs.random_pairs.normalised.mean(axis=1) * randoms_count**2
    if (sparse_bins := np.flatnonzero(cell_pairs < _WARNING_CELL_PAIRS)).size:
        warnings.warn(
            f"below s = {pairs.bins.s_edges[sparse_bins[-1] + 1]:g} Mpc/h, a cell of mu holds as "
            f"few as {cell_pairs.min():.2g} pairs of randoms, which biases xi there by 5% or more; "
            "use more randoms, or leave out mu_bins",
            stacklevel=3,
        )
