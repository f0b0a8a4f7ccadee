"""Figures of multipoles with their best fit, priors on b_phi, and posteriors of f_NL."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxmf.inference import Chain
from jaxmf.plots.inference import new_figure
from jaxmf.png import BPhiPrior, Sample


def plot_multipoles(samples: Sequence[Sample]) -> Any:
    """Plot the fitted multipoles and the best-fitting model, and return the Matplotlib figure.

    Parameters
    ----------
    samples
        The samples. Each has its own panel, which shows the entries within its scale cuts.
    """
    row_count = -(-len(samples) // 3)
    figure = new_figure(any(sample.approximate for sample in samples), 0.6 + 2.6 * row_count)
    for index, sample in enumerate(samples):
        axes = figure.add_subplot(row_count, min(len(samples), 3), index + 1, xlabel="k [h/Mpc]")
        model, errors = np.asarray(sample.model(*sample.best_fit())), np.zeros(sample.poles.shape)
        errors[sample.fitted] = np.sqrt(np.diag(sample.covariance))
        for row, (ell, mask) in enumerate(zip(sample.ells, sample.fitted, strict=True)):
            k, style = sample.k[mask], {"color": f"C{row}", "linewidth": 1}
            axes.errorbar(k, k * sample.poles[row, mask], k * errors[row, mask], fmt=".", **style)
            axes.plot(k, k * model[row, mask], label=f"$P_{ell}$", **style)
        axes.set_title(sample.name or "", parse_math=False)
    figure.supylabel(r"$k P_\ell$ [(Mpc/h)$^2$]")
    figure.axes[0].legend(frameon=False, ncols=3)
    return figure


def plot_b_phi(priors: Mapping[str, BPhiPrior]) -> Any:
    """Plot each prior's Gaussian and the histogram of its draws, and return the Matplotlib figure.

    Parameters
    ----------
    priors
        The priors on b_phi, by their labels in the legend.
    """
    figure = new_figure(any(prior.approximate for prior in priors.values()))
    axes, lines = figure.subplots(), []
    for index, prior in enumerate(priors.values()):
        z_scores, color = np.linspace(-4, 4, 200), f"C{index % 10}"
        density = np.exp(-(z_scores**2) / 2) / (prior.std * np.sqrt(2 * np.pi))
        lines += axes.plot(prior.mean + prior.std * z_scores, density, color=color)
        if prior.values is not None:
            axes.hist(prior.values, 40, density=True, alpha=0.25, color=color)
    axes.set(xlabel=r"$b_\phi$", yticks=[])
    for text in axes.legend(lines, list(priors), frameon=False).texts:
        text.set_parse_math(False)
    return figure


def plot_f_nl(chains: Mapping[str, Chain], truths: Mapping[str, Any] | None = None) -> Any:
    """Plot each f_NL posterior with its median and 68% limits, and return the Matplotlib figure.

    Parameters
    ----------
    chains
        Converged chains, by the labels of their rows.
    truths
        The true f_NL to mark in each row, by the same labels. By default none is marked.
    """
    figure = new_figure(
        any(chain.approximate for chain in chains.values()), 1.4 + 0.36 * len(chains)
    )
    axes = figure.subplots()
    for row, (name, chain) in enumerate(chains.items()):
        chain.require_converged()
        values, limits = chain.samples["f_nl"], chain.statistics()["f_nl"]
        counts, edges = np.histogram(values, 80, tuple(np.percentile(values, [0.1, 99.9])))
        axes.stairs(
            row - 0.8 * counts / counts.max(), edges, baseline=row, fill=True, alpha=0.4, color="C0"
        )
        axes.plot([limits[key] for key in ("lower", "median", "upper")], [row] * 3, "C0|-")
        if (truth := (truths or {}).get(name)) is not None:
            axes.vlines(truth, row - 0.8, row + 0.1, color="C3")
    axes.set_yticks(range(len(chains)), list(chains), parse_math=False)
    axes.set(xlabel="$f_{NL}$", ylim=(len(chains) - 0.6, -1))
    return figure
