"""Multipoles of the two-point correlation function."""

from jaxmf.statistics.correlation.statistic import (
    CorrelationMultipoles,
    CorrelationStatistic,
    correlation_multipoles,
)

__all__ = ["CorrelationMultipoles", "CorrelationStatistic", "correlation_multipoles"]
