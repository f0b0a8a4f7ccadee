"""Whole jobs, from files to results."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from jaxmf.pipeline.analysis import Analysis
from jaxmf.pipeline.engine.output_directory import TaskError
from jaxmf.pipeline.fnl import FnlAnalysis
from jaxmf.pipeline.measure.result import Measurement

if TYPE_CHECKING:
    from jaxmf.pipeline.measure.runner import measure_files
    from jaxmf.pipeline.measure.settings import MeasureSettings

__all__ = [
    "Analysis",
    "FnlAnalysis",
    "MeasureSettings",
    "Measurement",
    "TaskError",
    "measure_files",
]


def __getattr__(name: str) -> Any:
    # These need Pydantic, which `import jaxmf` does not load.
    if name not in __all__:
        raise AttributeError(f"module 'jaxmf.pipeline' has no attribute {name!r}")
    return getattr(_import_module("jaxmf.pipeline.measure.runner"), name)
