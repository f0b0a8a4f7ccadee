"""HOD fits and forecasts. Their public names are in `jaxmf.mocks`."""

from jaxmf.fitting.fisher import Forecast, fisher_forecast
from jaxmf.fitting.hod_fit import HODFit, fit_hod

__all__ = ["Forecast", "HODFit", "fisher_forecast", "fit_hod"]
