"""Fast, differentiable statistics of galaxy catalogues. Lengths are in Mpc/h."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxmf import (
        cosmology,
        emulation,
        inference,
        mocks,
        pipeline,
        plots,
        png,
        statistics,
        survey,
    )
    from jaxmf.fields import (
        Box,
        Catalog,
        Grid,
        Snapshot,
        density_contrast,
        paint,
        read_catalog,
        smooth,
        smooth_scales,
    )
    from jaxmf.statistics import (
        AbstractStatistic,
        CorrelationStatistic,
        CutStatistic,
        FunctionStatistic,
        JointStatistic,
        MinkowskiStatistic,
        PowerStatistic,
        correlation_multipoles,
        measure_batch,
        minkowski_functionals,
        power_multipoles,
    )

__all__ = [
    "AbstractStatistic",
    "Box",
    "Catalog",
    "CorrelationStatistic",
    "CutStatistic",
    "FunctionStatistic",
    "Grid",
    "JointStatistic",
    "MinkowskiStatistic",
    "PowerStatistic",
    "Snapshot",
    "correlation_multipoles",
    "cosmology",
    "density_contrast",
    "emulation",
    "inference",
    "measure_batch",
    "minkowski_functionals",
    "mocks",
    "paint",
    "pipeline",
    "plots",
    "png",
    "power_multipoles",
    "read_catalog",
    "smooth",
    "smooth_scales",
    "statistics",
    "survey",
]


def __getattr__(name: str) -> Any:
    # Names load on first use, so that the command can start without waiting for JAX.
    if name == "__version__":
        return _import_module("importlib.metadata").version("jaxmf")
    if name not in __all__:
        raise AttributeError(f"module 'jaxmf' has no attribute {name!r}")
    for package in map(_import_module, ("jaxmf.fields", "jaxmf.statistics")):
        if name in package.__all__:
            return globals().setdefault(name, getattr(package, name))
    return _import_module(f"jaxmf.{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
