"""The figure of ``jaxmf measure``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxmf.plots.correlation import plot_correlation
from jaxmf.plots.curves import plot_mean
from jaxmf.plots.functionals import plot_functionals
from jaxmf.statistics import Curve

_COLUMN_COUNT = 2


def plot_measurement(result: Any) -> Any:
    """Draw a `pipeline.Measurement`. A statistic with no figure of its own gets its `curves`."""
    from matplotlib.figure import Figure

    rows: list[tuple[float, str, Callable[..., Any]]] = []  # each with its height and its title
    has_own_figure = {"minkowski": result.functionals, "correlation": result.correlation}
    if result.functionals is not None:
        thresholds, radii = np.atleast_2d(result.thresholds), np.ravel(result.settings["radius"])
        shape = len(result.catalogs), *thresholds.shape, 4
        functionals, gaussian = (x.reshape(shape) for x in (result.functionals, result.gaussian))
        for index, grid in enumerate(thresholds):
            options = {"gaussian": gaussian[:, index], "unit": result.settings["unit"]}
            draw = partial(plot_functionals, grid, functionals[:, index], **options)
            rows.append((6.5, f"R = {radii[index]:g} Mpc/h" if len(thresholds) > 1 else "", draw))
    if result.correlation is not None:
        rows.append((3.2, "", partial(plot_correlation, result.correlation)))
    panels: dict[str, list] = {}
    start = 0
    for curve in result.curves or ():
        name, end = result.statistics[start], start + len(curve.x)
        if has_own_figure.get(name) is None:
            panels.setdefault(name, []).append((curve, result.data_vectors[:, start:end]))
        start = end
    for name, curves in panels.items():
        rows.append((3.2 * -(-len(curves) // _COLUMN_COUNT), name, partial(_plot_curves, curves)))

    heights = [height for height, _, _ in rows]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    subfigures = figure.subfigures(len(rows), height_ratios=heights, squeeze=False)[:, 0]
    for subfigure, (_, title, plot) in zip(subfigures, rows, strict=True):
        plot(figure=subfigure)
        if title:
            subfigure.suptitle(title)
    if result.settings.get("approximate"):
        figure.suptitle("Approximate halos")
    return figure


def _plot_curves(curves: Sequence[tuple[Curve, np.ndarray]], *, figure: Any) -> None:
    column_count = min(len(curves), _COLUMN_COUNT)
    for index, (curve, vectors) in enumerate(curves):
        panel = figure.add_subplot(-(-len(curves) // column_count), column_count, index + 1)
        plot_mean(panel, np.asarray(curve.x), vectors * np.asarray(curve.factor), marker=".")
        panel.set(xlabel=curve.x_label, ylabel=curve.label)
