"""The built-in statistics, by the names that configurations and commands use."""

from jaxmf.statistics.correlation.options import CorrelationOptions
from jaxmf.statistics.minkowski.options import MinkowskiOptions
from jaxmf.statistics.options import AbstractOptions
from jaxmf.statistics.power.statistic import PowerOptions

# In the order of a joint data vector. Add new ones at the end, as the order is hashed into stores.
STATISTICS: dict[str, type[AbstractOptions]] = {
    "minkowski": MinkowskiOptions,
    "correlation": CorrelationOptions,
    "power": PowerOptions,
}
DEFAULT_STATISTICS = ("minkowski", "correlation")  # those of arXiv:2501.01698
BASELINE_STATISTIC = "correlation"  # with which a report compares the other constraints
