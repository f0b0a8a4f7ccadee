"""Figures."""

from jaxmf.plots.correlation import plot_correlation
from jaxmf.plots.functionals import plot_functionals
from jaxmf.plots.hod_fit import plot_hod_fit
from jaxmf.plots.inference import (
    plot_best_fit,
    plot_corner,
    plot_covariance_budget,
    plot_emulator_error,
    plot_gaussianity,
    plot_recovery,
)
from jaxmf.plots.png import plot_b_phi, plot_f_nl, plot_multipoles
from jaxmf.plots.survey import plot_densities, plot_footprint, plot_placement

__all__ = [
    "plot_b_phi",
    "plot_best_fit",
    "plot_corner",
    "plot_correlation",
    "plot_covariance_budget",
    "plot_densities",
    "plot_emulator_error",
    "plot_f_nl",
    "plot_footprint",
    "plot_functionals",
    "plot_gaussianity",
    "plot_hod_fit",
    "plot_multipoles",
    "plot_placement",
    "plot_recovery",
]
