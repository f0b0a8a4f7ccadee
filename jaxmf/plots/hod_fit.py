"""The figure of an HOD fit's optimisation history and residuals."""

from typing import Any

import numpy as np

from jaxmf.mocks import HOD, HODFit


def plot_hod_fit(fit: HODFit, *, truth: HOD | None = None) -> Any:
    """Plot an HOD fit's parameter and chi-square histories and its residuals.

    Parameters
    ----------
    fit
        The result of `fit_hod`.
    truth
        The true HOD, whose parameters are marked by dashed lines. By default none is marked.

    Returns
    -------
    matplotlib.figure.Figure
        The figure. Its title warns of approximate halos and of a fit that has not converged.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False)[:, 0]
    axes_row = top.subplots(1, len(fit.names), squeeze=False)[0]
    for axes, (name, error), trace in zip(axes_row, fit.errors.items(), fit.history.T, strict=True):
        best = float(getattr(fit.hod, name))
        axes.plot(trace, label="steps")
        axes.axhspan(best - error, best + error, alpha=0.25, linewidth=0, label="fit")
        if truth is not None:
            axes.axhline(float(getattr(truth, name)), color="0.2", linestyle="--", label="truth")
        axes.set(title=name, xlabel="step")
    axes_row[0].legend(frameon=False)

    loss_axes, residual_axes = bottom.subplots(1, 2, width_ratios=(1, 2))
    loss_axes.semilogy(fit.chi_squared_history)
    loss_axes.axhline(len(fit.data), color="0.2", linestyle=":", label="entries")
    loss_axes.set(xlabel="step", ylabel=r"$\chi^2$ of one mock")
    loss_axes.legend(frameon=False)
    residual_axes.axhspan(-1, 1, color="0.9")
    residual_axes.plot(np.subtract(fit.data, fit.model) / fit.data_errors, ".")
    residual_axes.set(xlabel="entry of the data vector", ylabel="(data - model) / error")
    warnings = {"Approximate halos": fit.approximate, "NOT CONVERGED": not fit.converged}
    figure.suptitle("; ".join(text for text, applies in warnings.items() if applies))
    return figure
