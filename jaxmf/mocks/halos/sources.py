"""The sources from which a configured simulation loads its halos, and their registry."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, final

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxmf.fields import Grid
from jaxmf.mocks.halos.approximate import approximate_halos
from jaxmf.mocks.halos.catalog import Halos, is_approximate_file
from jaxmf.mocks.halos.compaso import list_snapshot_files, read_compaso
from jaxmf.mocks.halos.cosmologies import build_cosmology
from jaxmf.mocks.halos.ranks import ENVIRONMENT_RADIUS
from jaxmf.mocks.halos.tables import read_halos
from jaxmf.mocks.hod.base import AbstractHOD

_DEFAULT_CELL_SIZE, _DEFAULT_LOG_M_MIN = 8.0, 12.0
_SECONDS_PER_CELL, _SECONDS_PER_GENERATED_HALO, _SECONDS_PER_BYTE_READ = 1.5e-7, 4e-7, 1e-8
_BYTES_PER_HALO, _BYTES_PER_CELL = 110, 30


class LoadingCost(NamedTuple):
    """An estimate of the size of a halo catalogue, and of the time and memory to load it."""

    halo_count: float
    seconds: float
    memory_bytes: float


class InputPath(NamedTuple):
    """The file or directory that a source reads."""

    path: Path
    size_bytes: int
    verify: Callable[[], AbstractContextManager] = nullcontext  # entered around each read


@dataclasses.dataclass(frozen=True)
class AbstractHaloSource(abc.ABC):
    """One box of halos that is not yet loaded. `options` are the result of `resolve_options`."""

    parameters: Mapping[str, float]  # of the cosmology, for `build_cosmology`
    z: float
    box_size: float
    options: Mapping[str, Any]
    file: InputPath | None = None

    option_names: ClassVar[tuple[str, ...]]  # a source that lists "path" requires a `file`

    @classmethod
    @abc.abstractmethod
    def resolve_options(cls, options: Mapping[str, Any], hods: AbstractHOD) -> dict[str, Any]:
        """Add defaults to `options`, and what `hods` need. The result is hashed into cache keys."""

    @classmethod
    def get_file_selection(cls, options: Mapping[str, Any]) -> dict[str, bool]:
        """Return the keywords of `list_files`, which are none if the input is a single file."""
        return {}

    @staticmethod
    def list_files(path: Path, /, **selection: bool) -> list[Path]:
        """List the files that `load` reads from the input at `path`."""
        return [path]

    @abc.abstractmethod
    def is_approximate(self) -> bool:
        """Return whether the halos come from the approximate simulator, without loading them."""

    @abc.abstractmethod
    def estimate_loading(self) -> LoadingCost:
        """Estimate the cost of `load`."""

    @abc.abstractmethod
    def load(self, key: PRNGKeyArray) -> Halos:
        """Generate or read the halos. `key` determines any phases and subsamples."""

    def _estimate_halo_count(self, lowest_log_mass: float) -> float:
        """Estimate the number of halos from a power-law mass function at z = 0.5."""
        log_m_min = max(self.options.get("log_m_min", _DEFAULT_LOG_M_MIN), lowest_log_mass)
        return 3.9e-3 * 10 ** (1.08 * (12 - log_m_min)) * self.box_size**3

    def _get_keywords(self, *excluded: str) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name not in excluded}


@final
class ApproximateSource(AbstractHaloSource):
    """Halos from `approximate_halos`, which always have environment ranks."""

    option_names = ("cell_size", "log_m_min")

    @classmethod
    def resolve_options(cls, options: Mapping[str, Any], hods: AbstractHOD) -> dict[str, Any]:
        return {"cell_size": _DEFAULT_CELL_SIZE, "log_m_min": _DEFAULT_LOG_M_MIN, **options}

    def is_approximate(self) -> bool:
        return True

    def estimate_loading(self) -> LoadingCost:
        halo_count = self._estimate_halo_count(11.0)
        cell_count = float(np.prod(self._build_grid().shape))
        seconds = _SECONDS_PER_CELL * cell_count + _SECONDS_PER_GENERATED_HALO * halo_count
        memory_bytes = _BYTES_PER_HALO * halo_count + _BYTES_PER_CELL * cell_count
        return LoadingCost(halo_count, seconds, memory_bytes)

    def load(self, key: PRNGKeyArray) -> Halos:
        cosmology, keywords = build_cosmology(self.parameters), self._get_keywords("cell_size")
        return approximate_halos(cosmology, self._build_grid(), self.z, key, **keywords)

    def _build_grid(self) -> Grid:
        from scipy.fft import next_fast_len

        cells_per_side = max(round(self.box_size / self.options["cell_size"]), 2)
        return Grid(next_fast_len(cells_per_side, real=True), self.box_size)


class AbstractFileSource(AbstractHaloSource):
    """Halos that are read from files, and then checked against the configured box and cosmology."""

    file: InputPath

    @classmethod
    def resolve_options(cls, options: Mapping[str, Any], hods: AbstractHOD) -> dict[str, Any]:
        # Ranking the environments is slow, and only assembly bias needs it.
        return {**options, "environments": bool(hods.needs_column("environment_ranks"))}

    def is_approximate(self) -> bool:
        return False

    def estimate_loading(self) -> LoadingCost:
        halo_count = self._estimate_halo_count(11.7)  # lighter AbacusSummit halos are subsampled
        seconds = _SECONDS_PER_BYTE_READ * self.file.size_bytes
        return LoadingCost(halo_count, seconds, _BYTES_PER_HALO * halo_count)

    def load(self, key: PRNGKeyArray) -> Halos:
        with self.file.verify():
            halos = self._read_halos(key, **self._get_keywords("environments"))
        if self.options["environments"] and halos.rows.environment_ranks is None:
            halos = halos.with_environments()
        self._require_consistent(halos)
        return halos

    @abc.abstractmethod
    def _read_halos(self, key: PRNGKeyArray, **keywords: Any) -> Halos:
        """Read the halos from `file`, with the configured options as `keywords`."""

    def _require_consistent(self, halos: Halos) -> None:
        """Raise `ValueError` if the box, redshift or cosmology of `halos` is not as configured."""
        cosmology = build_cosmology(self.parameters)
        comparisons: dict[str, Any] = {"box_size": (halos.box_size, self.box_size, 0.01)}
        comparisons["z"] = halos.z, self.z, 0.03
        for name in ("matter_fraction", "h", "w0", "wa"):
            comparisons[name] = getattr(halos.cosmology, name), getattr(cosmology, name), 1e-3
        if halos.cosmology.sigma8 is not None:
            # The tolerance admits sigma8 of the cold matter, which is 0.003 higher.
            comparisons["sigma8"] = halos.cosmology.sigma8, cosmology.sigma8, 5e-3
        for name, (actual, expected, tolerance) in comparisons.items():
            if not np.allclose(actual, expected, rtol=0, atol=tolerance):
                raise ValueError(
                    f"{self.file.path} has {name} = {np.max(actual):g}, but the configuration "
                    f"says {float(expected):g}"
                )


@final
class CompaSOSource(AbstractFileSource):
    """Halos from the directory of an AbacusSummit snapshot."""

    option_names = ("path", "log_m_min", "particles", "cleaned")

    @classmethod
    def get_file_selection(cls, options: Mapping[str, Any]) -> dict[str, bool]:
        return {name: options.get(name, True) for name in ("particles", "cleaned")}

    @staticmethod
    def list_files(path: Path, /, **selection: bool) -> list[Path]:
        return list_snapshot_files(path, **selection)

    def _read_halos(self, key: PRNGKeyArray, **keywords: Any) -> Halos:
        radius = ENVIRONMENT_RADIUS if self.options["environments"] else None
        return read_compaso(self.file.path, key, environment_radius=radius, **keywords)


@final
class TableSource(AbstractFileSource):
    """Halos from a table, in any format that `read_halos` accepts."""

    option_names = ("path", "columns")

    def _read_halos(self, key: PRNGKeyArray, **keywords: Any) -> Halos:
        keywords |= {"box_size": self.box_size, "z": self.z}
        return read_halos(self.file.path, cosmology=build_cosmology(self.parameters), **keywords)


@final
class SavedSource(AbstractFileSource):
    """Halos from a file that `Halos.save` wrote."""

    option_names = ("path",)

    def is_approximate(self) -> bool:
        with self.file.verify():
            return is_approximate_file(self.file.path)

    def _read_halos(self, key: PRNGKeyArray, **keywords: Any) -> Halos:
        return Halos.load(self.file.path)


# The keys are the values of ``source`` in a configuration, and are hashed into cache keys.
HALO_SOURCES: dict[str, type[AbstractHaloSource]] = {
    "approximate": ApproximateSource,
    "abacus": CompaSOSource,
    "table": TableSource,
    "saved": SavedSource,
}
