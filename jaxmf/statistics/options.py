"""A statistic's options, from which it is prepared for any volume."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxmf.fields import Catalog
from jaxmf.statistics.base import AbstractStatistic
from jaxmf.statistics.curves import Curve
from jaxmf.statistics.volume import AbstractVolume

BYTES_PER_NODE = 30  # of a grid, while a field is measured


class Calibration(NamedTuple):
    """A measurement of mocks that must precede a statistic's own, as for its thresholds."""

    scan: "AbstractOptions"  # what to measure
    mock_count: int
    identity: Any  # all else that the result of `calibrate` depends on


@dataclasses.dataclass(frozen=True, kw_only=True)
class AbstractOptions(abc.ABC):
    """All that commands and `Survey` know of a statistic. Its fields are configuration keys."""

    title: ClassVar[str] = ""  # in reports

    @abc.abstractmethod
    def prepare(self, volume: AbstractVolume) -> AbstractStatistic:
        """Build the statistic for catalogues that fill `volume`."""

    def validate(self, volume: AbstractVolume) -> None:
        """Raise `ValueError` if `prepare` would. An override may skip its slow steps."""
        self.prepare(volume)

    def list_curves(self, volume: AbstractVolume) -> list[Curve]:
        """Return the statistic's `curves`. An override may avoid preparing it."""
        return self.prepare(volume).curves

    def estimate_cost(self, volume: AbstractVolume) -> tuple[float, float]:
        """Estimate the seconds on 2 CPU cores, and the bytes, that one catalogue takes."""
        return 0.0, 0.0

    @property
    def depends_on_los(self) -> bool:
        """Whether the statistic of a box depends on which axis is the line of sight."""
        return True

    def as_table(self) -> dict[str, Any]:
        """Return the options as a table of a configuration."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def identify(self, volumes: Sequence[AbstractVolume], calibration_key: str) -> list[Any]:
        """Return, as JSON values, all that a data vector depends on beyond galaxies and volumes.

        It is hashed into the names of a store's entries. `calibration_key` names the calibration.
        """
        return [self.as_table(), calibration_key]

    def with_defaults_for(self, volume: AbstractVolume, catalog: Catalog) -> "AbstractOptions":
        """Fill in what `calibration` would, from one catalogue and no mocks."""
        return self

    @property
    def calibration(self) -> Calibration | None:
        """The measurement that `calibrate` needs, or None if the options are complete."""
        return None

    def calibrate(self, mean_scan: Float[np.ndarray, " entries"]) -> dict[str, np.ndarray]:
        """Compute the arrays that complete the options, from the mocks' mean data vector."""
        return {}

    def with_calibration(self, arrays: Mapping[str, np.ndarray]) -> "AbstractOptions":
        """Complete the options with the result of `calibrate`."""
        return self

    def _select_fields(self, always: Sequence[str], if_changed: Sequence[str]) -> dict[str, Any]:
        """Omit `if_changed` at their defaults, so that a new field renames no stored entry."""
        changed = [name for name in if_changed if getattr(self, name) != getattr(type(self), name)]
        return {name: getattr(self, name) for name in (*always, *changed)}


def require_in_range(name: str, values: Any, low: float, high: float) -> None:
    """Raise `ValueError` unless `values` is None, or all of them lie from `low` to `high`."""
    if values is not None and not all(low <= value <= high for value in np.ravel(values)):
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {values}")
