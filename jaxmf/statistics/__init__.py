"""Minkowski functionals, two-point statistics, their Gaussian theory, and your own statistics."""

from jaxmf.statistics.base import AbstractStatistic
from jaxmf.statistics.batch import CatalogError, measure_batch
from jaxmf.statistics.convert import from_pycorr, from_pypower
from jaxmf.statistics.correlation import (
    CorrelationMultipoles,
    CorrelationStatistic,
    correlation_multipoles,
)
from jaxmf.statistics.curves import Curve
from jaxmf.statistics.function import FunctionStatistic
from jaxmf.statistics.joint import CutStatistic, JointStatistic
from jaxmf.statistics.minkowski.functionals import minkowski_functionals
from jaxmf.statistics.minkowski.gaussian import Moments, gaussian_functionals
from jaxmf.statistics.minkowski.statistic import MinkowskiStatistic
from jaxmf.statistics.minkowski.thresholds import thresholds_by_volume, thresholds_in_sigma
from jaxmf.statistics.pairs.counts import PairCounts, pair_counts
from jaxmf.statistics.power.covariance import effective_volume, power_covariance
from jaxmf.statistics.power.multipoles import PowerMultipoles, power_multipoles
from jaxmf.statistics.power.statistic import PowerOptions, PowerStatistic
from jaxmf.statistics.volume import AbstractVolume, PeriodicVolume

__all__ = [
    "AbstractStatistic",
    "AbstractVolume",
    "CatalogError",
    "CorrelationMultipoles",
    "CorrelationStatistic",
    "Curve",
    "CutStatistic",
    "FunctionStatistic",
    "JointStatistic",
    "MinkowskiStatistic",
    "Moments",
    "PairCounts",
    "PeriodicVolume",
    "PowerMultipoles",
    "PowerOptions",
    "PowerStatistic",
    "correlation_multipoles",
    "effective_volume",
    "from_pycorr",
    "from_pypower",
    "gaussian_functionals",
    "measure_batch",
    "minkowski_functionals",
    "pair_counts",
    "power_covariance",
    "power_multipoles",
    "thresholds_by_volume",
    "thresholds_in_sigma",
]
