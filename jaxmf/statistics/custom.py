"""A user's statistic, behind the interface of the built-in ones."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from jaxmf._backend.fingerprint import compute_fingerprint
from jaxmf.statistics.base import AbstractStatistic
from jaxmf.statistics.options import AbstractOptions
from jaxmf.statistics.volume import AbstractVolume

# A statistic, or a function that builds one from a volume and keyword options.
StatisticSource: TypeAlias = AbstractStatistic | Callable[..., AbstractStatistic]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomOptions(AbstractOptions):
    """A user's statistic and the keyword options for it. `load` returns its `StatisticSource`."""

    load: Callable[[], Any]
    table: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fingerprint: str = ""

    @classmethod
    def from_source(cls, source: object, table: Mapping[str, Any]) -> "CustomOptions":
        """Wrap a Python object."""
        return cls(load=lambda: source, table=table, fingerprint=compute_fingerprint(source))

    @classmethod
    def from_reference(
        cls, reference: str, table: Mapping[str, Any], directory: Path
    ) -> "CustomOptions":
        """Import ``module:name``, from `directory` or else from Python's path."""
        source = _import_reference(reference, directory)
        if reference.startswith("__main__:"):  # which a worker cannot import
            return cls.from_source(source, table)
        fingerprint = compute_fingerprint(source, _get_package(reference))
        load = functools.partial(_import_unchanged, reference, directory, fingerprint)
        _SOURCES[reference, fingerprint] = source
        return cls(load=load, table=table, fingerprint=fingerprint)

    def prepare(self, volume: AbstractVolume) -> AbstractStatistic:
        return build_statistic(self.load(), volume, self.table)

    def as_table(self) -> dict[str, Any]:
        return dict(self.table)

    def identify(self, volumes: Sequence[AbstractVolume], calibration_key: str) -> list[Any]:
        # The labels reveal most changes to a file that the function reads.
        labels = self.prepare(volumes[0]).labels
        return [compute_fingerprint(self.table), self.fingerprint, labels]


def build_statistic(
    source: object, volume: AbstractVolume, table: Mapping[str, Any]
) -> AbstractStatistic:
    """Return `source` if it is a statistic, and otherwise ``source(volume, **table)``."""
    if isinstance(source, AbstractStatistic):
        if table:
            raise ValueError(f"it is already a statistic, so it takes no option {min(table)!r}")
        return source
    advice = "pass a statistic, or a function that takes a volume and returns one"
    if not callable(source):
        raise ValueError(f"{advice}, not {type(source).__name__}")
    try:
        inspect.signature(source).bind(volume, **table)
    except TypeError as error:
        raise ValueError(f"cannot call it with a volume and {dict(table)}: {error}") from None
    if not isinstance(statistic := source(volume, **table), AbstractStatistic):
        raise ValueError(f"{advice}; it returned {type(statistic).__name__}")
    return statistic


# What this process has imported, by its reference and fingerprint.
_SOURCES: dict[tuple[str, str], object] = {}


def _import_unchanged(reference: str, directory: Path, fingerprint: str) -> object:
    """Import it in a worker, whose results are stored under the planner's `fingerprint`."""
    if (reference, fingerprint) not in _SOURCES:
        source = _import_reference(reference, directory)
        if compute_fingerprint(source, _get_package(reference)) != fingerprint:
            raise ValueError(
                f"{reference} has changed since the configuration was loaded; run the command "
                "again, and compute any arrays that differ between processes inside its function"
            )
        _SOURCES[reference, fingerprint] = source
    return _SOURCES[reference, fingerprint]


def _get_package(reference: str) -> str:
    return reference.replace(":", ".").partition(".")[0]


def _import_reference(reference: str, directory: Path) -> object:
    module_name = reference.partition(":")[0]
    path, loaded = directory / f"{module_name}.py", sys.modules.get(module_name)
    if path.is_file() and loaded and getattr(loaded, "__file__", None) != str(path):
        if module_name in sys.stdlib_module_names:
            raise ValueError(f"{path} has the name of a standard module of Python; rename it")
        del sys.modules[module_name]  # that of another configuration
    sys.path.insert(0, str(directory))
    importlib.invalidate_caches()
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(f"cannot import {reference} from {directory}: {error}") from error
    finally:
        sys.path.remove(str(directory))
