"""The settings of ``jaxmf measure``."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field

from jaxmf._backend.errors import require_known_name
from jaxmf.pipeline.statistic_tables import build_options, get_statistic_name
from jaxmf.statistics.correlation.statistic import PAPER_S_EDGES
from jaxmf.statistics.minkowski.functionals import MAX_THRESHOLDS
from jaxmf.statistics.options import AbstractOptions
from jaxmf.statistics.registry import DEFAULT_STATISTICS, STATISTICS

NO_GEOMETRY = (
    "give --box-size for a box; for a survey, give --z-range with --mask, --randoms, "
    "--ra-range or --dec-range"
)
_SURVEY_FLAGS = (
    *("z_range", "mask", "veto", "ra_range", "dec_range", "randoms", "randoms_weight"),
    *("cosmology", "min_completeness", "cut", "absolute_cut", "divide"),
)
# These set the option of the same name, in each built-in statistic that has it.
_FIELD_FLAGS = (
    *("radius", "cell_size", "scheme", "cut", "absolute_cut", "divide"),
    *("thresholds", "unit", "softness"),
)
_TWO_POINT_FLAGS = ("s_edges", "k_edges", "ells", "mu_bins", "xi_method")


def _require_positive(value: Any) -> Any:
    if value is not None and not all(0 < each < np.inf for each in np.ravel(value)):
        raise ValueError(f"must be positive, not {value}")
    return value


_POSITIVE = pydantic.AfterValidator(_require_positive)
_AS_LIST = BeforeValidator(lambda value: value if value is None else np.ravel(value).tolist())
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Path = Annotated[str, BeforeValidator(os.fspath)]


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config={"extra": "forbid"})
class MeasureSettings:
    """The options of ``jaxmf measure``, under the same names. docs/command.md has the details.

    Parameters
    ----------
    statistic
        Names and commas, such as ``"minkowski,power"`` or ``"module:name"``; or ``"both"``.
    radius, cell_size, scheme, grid_shape
        The smoothing radius or radii and the cells in Mpc/h, the mass assignment, and a box's grid.
    box_size, los
        The sides of periodic boxes in Mpc/h, and the axis of their line of sight.
    z_range, mask, veto, ra_range, dec_range, min_completeness, randoms, cosmology
        A survey's redshifts, footprint and randoms, and the AbacusSummit cosmology for distances.
    number_density
        The density in (h/Mpc)^3 to which catalogues are downsampled. By default they are not.
    cut, absolute_cut, divide
        As for `survey.Selection`.
    thresholds, unit, softness
        The first and last threshold and their number; and as for `MinkowskiStatistic`.
    s_edges, k_edges, ells, mu_bins, xi_method
        As for `CorrelationStatistic` and `PowerStatistic`.
    options
        Any statistic's table of ``jaxmf run``, by its name.
    scale_cuts
        The scales that the data vectors keep, as for `CutStatistic`.
    columns, weight, randoms_weight
        The names of the coordinates' columns, and of the weights'.
    checks
        Whether a catalogue that does not fill its box or survey is an error.
    """

    statistic: str = "minkowski"
    radius: Annotated[float | list[float] | None, _POSITIVE] = None
    cell_size: Annotated[float | None, _POSITIVE] = None
    scheme: str | None = None
    box_size: Annotated[list[float] | None, _AS_LIST, _POSITIVE] = None
    grid_shape: Annotated[list[int] | None, _AS_LIST] = None
    number_density: Annotated[float | None, _POSITIVE] = None
    z_range: tuple[float, float] | None = None
    mask: _Path | None = None
    veto: Annotated[tuple[_Path, ...], _AS_LIST] = ()
    ra_range: tuple[float, float] | None = None
    dec_range: tuple[float, float] | None = None
    randoms: _Path | None = None
    cosmology: str = "c000"
    min_completeness: float = 0.0
    cut: float = 0.9
    absolute_cut: bool = False
    divide: bool = True
    thresholds: tuple[_Finite, _Finite, Annotated[int, Field(ge=1, le=MAX_THRESHOLDS)]] | None = (
        None
    )
    unit: str = "delta"
    softness: float = 0.0
    s_edges: tuple[float, ...] = PAPER_S_EDGES
    k_edges: tuple[float, ...] | None = None
    ells: Annotated[tuple[int, ...], _AS_LIST] = (0, 2)
    mu_bins: int | None = None
    los: str | None = None
    xi_method: str | None = None
    options: dict[str, dict[str, Any]] | None = None
    scale_cuts: dict[str, tuple[float | None, float | None]] | None = None
    columns: tuple[str, str, str] | None = None
    weight: str | None = None
    randoms_weight: str | None = None
    checks: bool = True

    def __post_init__(self) -> None:
        if self.box_size is not None:
            self._require_default(_SURVEY_FLAGS, "is for surveys, and --box-size for boxes")
        elif self.z_range is None:
            self._require_default(_SURVEY_FLAGS, "is for surveys, which need --z-range")
        elif not (self.mask or self.randoms or self.ra_range or self.dec_range):
            raise ValueError(NO_GEOMETRY)
        else:
            self._require_default(["los", "grid_shape"], "is for boxes, and not for a survey")
        if self.randoms:
            reason = "needs a mask and no --randoms, whose n(z) the galaxies would no longer follow"
            self._require_default(["number_density"], reason)
        if self.randoms_weight and not self.randoms:
            raise ValueError("--randoms-weight needs --randoms")
        self._build_tables()

    def _list_references(self) -> list[str]:
        is_both = self.statistic.lower() == "both"
        return [*DEFAULT_STATISTICS] if is_both else self.statistic.replace(",", " ").split()

    def build_statistics(self) -> dict[str, AbstractOptions]:
        """Return the options of each statistic, by its name."""
        return build_options(self._list_references(), self._build_tables(), Path.cwd())

    def _build_tables(self) -> dict[str, dict[str, Any]]:
        """Convert the flags to a table for each statistic."""
        values = self._get_changed([*_FIELD_FLAGS, *_TWO_POINT_FLAGS])
        if self.thresholds is not None:
            values["thresholds"] = np.linspace(*self.thresholds)
        tables: dict[str, dict] = {get_statistic_name(r): {} for r in self._list_references()}
        if not tables:
            raise ValueError("--statistic must name at least one statistic")
        for name, table in (self.options or {}).items():
            require_known_name(name.lower(), tables, "measured statistic")
            tables[name.lower()] = dict(table)
        for flag in (*_FIELD_FLAGS, *_TWO_POINT_FLAGS):
            key = flag.removeprefix("xi_")
            owners = [n for n, cls in STATISTICS.items() if key in cls.__dataclass_fields__]
            if flag in _TWO_POINT_FLAGS and not set(owners) & set(tables):
                self._require_default([flag], f"needs --statistic {' or '.join(owners)}")
            for table in (tables[name] for name in owners if name in tables):
                if flag in values:
                    table.setdefault(key, values[flag])
                elif flag == "radius" and key not in table:
                    raise ValueError("the Minkowski functionals need --radius")
        return tables

    def _get_changed(self, names: Iterable[str]) -> dict[str, Any]:
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return {n: getattr(self, n) for n in names if getattr(self, n) != defaults[n]}

    def _require_default(self, names: Iterable[str], reason: str) -> None:
        for name in self._get_changed(names):
            raise ValueError(f"--{name.replace('_', '-')} {reason}")
