"""An emulator's error, the covariance, best fits, recovery tests and corner plots."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxmf._backend.arrays import ArrayLike
from jaxmf.emulation import Emulator
from jaxmf.inference import Chain, Posterior
from jaxmf.inference.covariance import Gaussianity
from jaxmf.statistics.curves import ENTRY_LABEL, Curve

_SYMBOLS = {
    "omega_b": r"\omega_b",
    "omega_cdm": r"\omega_{cdm}",
    "sigma8": r"\sigma_8",
    "n_s": "n_s",
    "n_run": "n_{run}",
    "n_eff": "N_{eff}",
    "w0": "w_0",
    "wa": "w_a",
    "h": "h",
    "omega_m": r"\Omega_m",
    "f_sigma8": r"f\sigma_8",
    "log_m_cut": r"\log M_{cut}",
    "log_m1": r"\log M_1",
    "log_sigma": r"\log\sigma",
    "alpha": r"\alpha",
    "kappa": r"\kappa",
    "alpha_c": r"\alpha_c",
    "alpha_s": r"\alpha_s",
    "f_nl": "f_{NL}",
    "b_phi_f_nl": r"b_\phi f_{NL}",
    "b_phi": r"b_\phi",
    "b1": "b_1",
    "sigma_s": r"\Sigma_s",
    "sn0": "s_{n,0}",
}


def _format_symbol(name: str) -> str:
    """Format `name` in TeX. Any part that is not a known parameter's name stays text."""
    known = max((key for key in _SYMBOLS if f"{name}_".startswith(f"{key}_")), key=len, default="")
    text = re.sub(r"[^A-Za-z0-9+.,=-]", r"\\;", name.removeprefix(known))
    return _SYMBOLS.get(known, "") + (rf"\mathrm{{{text}}}" if text else "")


def new_figure(approximate: bool, height: float = 3.6) -> Any:
    """Create a figure as wide as a page, with a title if it comes from approximate halos."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, height), layout="constrained")
    if approximate:
        figure.suptitle("Approximate halos")
    return figure


def plot_emulator_error(emulator: Emulator, errors: ArrayLike) -> Any:
    """Return a Matplotlib figure of an emulator's held-out residuals.

    Parameters
    ----------
    emulator
        A trained emulator.
    errors
        The data's standard deviation in each entry, in units of which the residuals are drawn.
    """
    residuals, errors = np.asarray(emulator.residuals), np.asarray(errors)
    if np.shape(errors) != residuals.shape[1:]:
        raise ValueError(f"give an error for each of the {residuals.shape[1]} entries")
    figure, relative = new_figure(emulator.approximate), residuals / errors
    panel, entries = figure.subplots(), np.arange(len(errors))
    for percent in (95, 68):
        band = np.percentile(relative, [50 - percent / 2, 50 + percent / 2], axis=0)
        panel.fill_between(
            entries, *band, color="C0", alpha=0.9 - percent / 140, label=f"{percent}%", lw=0
        )
    panel.plot(relative.mean(axis=0), color="C1", label="mean")
    panel.hlines([-1, 1], 0, entries[-1], color="0.3", linestyle=":")
    panel.set(xlabel=ENTRY_LABEL, ylabel="(mock - emulator) / data error")
    panel.legend(frameon=False, ncols=3)
    return figure


def plot_covariance_budget(posterior: Posterior) -> Any:
    """Return a Matplotlib figure of each covariance term's fraction of the variances.

    Parameters
    ----------
    posterior
        Its terms are drawn with their Percival factors.
    """
    terms, figure = posterior.comparison.terms, new_figure(posterior.approximate)
    variances, panel = np.array([np.diag(term) for term in terms.values()]), figure.subplots()
    fractions = variances / variances.sum(axis=0)
    panel.stackplot(np.arange(fractions.shape[1]), fractions, labels=list(terms), step="mid")
    panel.set(xlabel="fitted entry", ylabel="fraction of the variance", ylim=(0, 1), xmargin=0)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def plot_best_fit(
    posterior: Posterior, parameters: Mapping[str, Any] | ArrayLike, lengths: Iterable[Any] = ()
) -> Any:
    """Return a Matplotlib figure of data, model and residuals.

    Parameters
    ----------
    posterior, parameters
        The model is taken at these, such as ``best_fit(posterior, chain).parameters``.
    lengths
        Parts of the data vector that get their own panels, such as a statistic's ``lengths``;
        or its ``curves``, which also give the axes.
    """
    comparison, model = posterior.comparison, posterior.prediction(parameters)
    parts = list(lengths) or [len(model)]
    counts = [np.size(part.x) if isinstance(part, Curve) else part for part in parts]
    if sum(counts) != len(model):
        raise ValueError(f"lengths must sum to the {len(model)} entries, not to {sum(counts)}")
    errors = np.sqrt(sum(np.diag(term.matrix) for term in comparison.covariance.terms.values()))
    rows = -(-len(counts) // 3)
    figure = new_figure(posterior.approximate, height=1 + 3 * rows)
    grid_spec = figure.add_gridspec(2 * rows, -(-len(counts) // rows), height_ratios=(2, 1) * rows)
    for index, part in enumerate(np.split(np.arange(len(model)), np.cumsum(counts)[:-1])):
        curve = parts[index] if isinstance(parts[index], Curve) else Curve(part)
        (row, column), is_fitted = divmod(index, grid_spec.ncols), np.isin(part, comparison.bins)
        data_panel = figure.add_subplot(grid_spec[2 * row, column], ylabel=curve.label)
        residual_panel = figure.add_subplot(
            grid_spec[2 * row + 1, column], sharex=data_panel, xlabel=curve.x_label
        )
        x = np.asarray(curve.x)[is_fitted]
        data, error = (
            (values[part] * curve.factor)[is_fitted] for values in (comparison.data, errors)
        )
        data_panel.errorbar(x, data, error, fmt=".", label="data")
        data_panel.plot(curve.x, model[part] * curve.factor, label="model", zorder=3)
        data_panel.ticklabel_format(axis="y", scilimits=(-2, 3), useMathText=True)
        data_panel.tick_params(labelbottom=False)
        residual_panel.axhspan(-1, 1, color="0.9")
        residual_panel.plot(x, ((comparison.data - model) / errors)[part][is_fitted], ".")
    figure.axes[0].legend(frameon=False)
    figure.axes[1].set_ylabel("residual / error")
    chi_squared, degrees_of_freedom, _ = list(posterior.goodness_of_fit(parameters).values())[-1]
    figure.supxlabel(f"$\\chi^2$ = {chi_squared:.1f} for {degrees_of_freedom} degrees of freedom")
    return figure


def plot_gaussianity(tests: Mapping[str, Gaussianity]) -> Any:
    """Return a Matplotlib figure of mocks' chi-squares, beside their distribution.

    Parameters
    ----------
    tests
        The result of `inference.gaussianity` for each panel, by its title.
    """
    figure = new_figure(approximate=False, height=3)
    panels = figure.subplots(1, len(tests), squeeze=False)[0]
    for panel, (name, test) in zip(panels, tests.items(), strict=True):
        edges = panel.hist(test.chi_squared, "auto", density=True, alpha=0.6, label="mocks")[1]
        values = np.linspace(edges[0], edges[-1], 200)
        panel.plot(values, test.law.pdf(values), label="if Gaussian")
        panel.set(xlabel="$\\chi^2$", yticks=[])
        panel.set_title(f"{name}: p = {test.p_value:.2g}", parse_math=False)
    panels[0].legend(frameon=False)
    return figure


def plot_recovery(
    fits: Mapping[str, Sequence[Mapping]], names: Sequence[str], *, approximate: bool = False
) -> Any:
    """Return a Matplotlib figure of fitted parameters beside their true values.

    Parameters
    ----------
    fits
        The fits of each named group of mocks. A fit maps each parameter to a dictionary of its
        ``mean``, ``std`` and ``truth``.
    names
        The parameters to show.
    approximate
        Whether to state in the title that the halos are approximate.
    """
    figure = new_figure(approximate, height=0.8 + 1.5 * len(names))
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for panel, name in zip(panels, names, strict=True):
        for index, group in enumerate(fits.values()):
            means, errors, truths = (
                [fit[name][key] for fit in group] for key in ("mean", "std", "truth")
            )
            x = index + 0.8 * ((np.arange(len(group)) + 0.5) / max(len(group), 1) - 0.5)
            panel.errorbar(x, means, errors, fmt="o", markersize=3, color="C0")
            panel.hlines(truths[:1], index - 0.45, index + 0.45, color="0.2")
        panel.set_ylabel(f"${_format_symbol(name)}$")
    panels[-1].set_xticks(range(len(fits)), list(fits), parse_math=False)
    return figure


def plot_corner(
    *chains: Chain,
    names: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    truth: dict[str, float] | None = None,
    filled: bool = True,
) -> Any:
    """Return GetDist's triangle plot as a Matplotlib figure. An unconverged chain is an error.

    Parameters
    ----------
    chains, labels
        One or more chains, and their names in the legend.
    names
        The parameters to show; by default the first chain's free ones.
    truth
        The values to mark, by the names of their parameters.
    filled
        Whether the contours are filled.
    """
    from getdist import plots
    from matplotlib import pyplot

    if unknown := set(names or ()) - set(chains[0].names):
        raise ValueError(f"the chain has no {min(unknown)}, only {', '.join(chains[0].names)}")
    pairs = zip(chains, labels or [f"chain {n + 1}" for n in range(len(chains))], strict=True)
    plotter = plots.get_subplot_plotter(subplot_size=1.5)
    samples = [chain.to_getdist(label) for chain, label in pairs]
    for parameter in (parameter for each in samples for parameter in each.paramNames.names):
        parameter.label = _format_symbol(parameter.name)
    plotter.triangle_plot(samples, list(names or chains[0].free), filled=filled, markers=truth)
    if len(chains) == 1 and chains[0].approximate:  # or else the legend says so
        plotter.fig.suptitle("Approximate halos", x=1, horizontalalignment="right")
    pyplot.close(plotter.fig)  # which leaves the figure object usable
    return plotter.fig
