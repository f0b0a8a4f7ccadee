"""Halo catalogues, mock galaxies from halo occupation distributions (HODs), and HOD fits."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from jaxmf.mocks.abundance import abundance_match
from jaxmf.mocks.counts import ExpectedCounts, expected_counts
from jaxmf.mocks.galaxies import Galaxies
from jaxmf.mocks.halos.approximate import approximate_halos
from jaxmf.mocks.halos.catalog import Draws, Halos, Particles
from jaxmf.mocks.halos.compaso import read_compaso, read_prepared
from jaxmf.mocks.halos.tables import read_halos
from jaxmf.mocks.hod.base import AbstractHOD
from jaxmf.mocks.hod.design import CMASS_RANGES, hod_design, latin_hypercube
from jaxmf.mocks.hod.lrg import HOD
from jaxmf.mocks.populate import capacity_needed, populate

if TYPE_CHECKING:
    from jaxmf.fitting.fisher import Forecast, fisher_forecast
    from jaxmf.fitting.hod_fit import HODFit, fit_hod

__all__ = [
    "CMASS_RANGES",
    "HOD",
    "AbstractHOD",
    "Draws",
    "ExpectedCounts",
    "Forecast",
    "Galaxies",
    "HODFit",
    "Halos",
    "Particles",
    "abundance_match",
    "approximate_halos",
    "capacity_needed",
    "expected_counts",
    "fisher_forecast",
    "fit_hod",
    "hod_design",
    "latin_hypercube",
    "populate",
    "read_compaso",
    "read_halos",
    "read_prepared",
]


def __getattr__(name: str) -> Any:
    # `jaxmf.fitting` imports this package, so its public names are loaded at their first use.
    if name not in __all__:
        raise AttributeError(f"module 'jaxmf.mocks' has no attribute {name!r}")
    return getattr(_import_module("jaxmf.fitting"), name)


def __dir__() -> list[str]:
    return __all__
