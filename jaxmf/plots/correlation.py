"""Multipoles of the correlation function."""

from typing import Any

import numpy as np

from jaxmf.plots.curves import plot_mean
from jaxmf.statistics import CorrelationMultipoles


def plot_correlation(multipoles: CorrelationMultipoles, *, figure: Any = None) -> Any:
    """Return a Matplotlib figure of ``s^2 xi_ell``.

    Parameters
    ----------
    multipoles
        For a batch of catalogues, the figure shows their mean and standard deviation.
    figure
        An empty figure to draw in; by default a new one.
    """
    from matplotlib.figure import Figure

    bin_count, ells = multipoles.poles.shape[-1], multipoles.ells
    s = np.reshape(multipoles.s, (-1, bin_count))[0]
    curves = np.reshape(multipoles.poles, (-1, len(ells), bin_count)) * s**2

    figure = figure or Figure(figsize=(4.5 * len(ells), 3.4), layout="constrained")
    panels = figure.subplots(1, len(ells), squeeze=False)[0]
    for row, (ell, panel) in enumerate(zip(ells, panels, strict=True)):
        plot_mean(panel, s, curves[:, row], marker=".")
        if s[bin_count // 2] < s[-1] / 5:
            panel.set_xscale("log")
        panel.set_xlabel("$s$  [Mpc/$h$]")
        panel.set_ylabel(rf"$s^2 \xi_{ell}$  [(Mpc/$h)^2$]")
    panels[0].legend(frameon=False)
    return figure
