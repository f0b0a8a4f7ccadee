"""The four Minkowski curves."""

from typing import Any

import numpy as np

from jaxmf._backend.arrays import ArrayLike
from jaxmf.plots.curves import plot_mean

_PANELS = (
    "$W_0$, volume",
    r"$W_1$, area  [$h$/Mpc]",
    r"$W_2$, mean curvature  [$(h$/Mpc$)^2$]",
    r"$W_3$, Euler characteristic  [$(h$/Mpc$)^3$]",
)
_AXES = {
    "delta": r"threshold $\delta$",
    "sigma": r"threshold $\nu = \delta / \sigma$",
    "volume": "fraction of the volume above the threshold",
}


def plot_functionals(
    thresholds: ArrayLike,
    functionals: ArrayLike,
    *,
    gaussian: ArrayLike | None = None,
    unit: str = "delta",
    figure: Any = None,
) -> Any:
    """Return a Matplotlib figure of W0 to W3, beside any Gaussian prediction.

    Parameters
    ----------
    thresholds, unit
        The thresholds, and their unit for the axis label: ``"delta"``, ``"sigma"`` or ``"volume"``.
    functionals, gaussian
        Of shape ``(thresholds, 4)``. With a leading axis of catalogues, the figure shows their
        mean and standard deviation.
    figure
        An empty figure to draw in; by default a new one.
    """
    from matplotlib.figure import Figure

    order = np.argsort(np.asarray(thresholds))
    x = np.asarray(thresholds)[order]
    curves = np.asarray(functionals).reshape(-1, len(x), 4)[:, order]

    figure = figure or Figure(figsize=(9, 6.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True)
    for k, panel in enumerate(panels.flat):
        plot_mean(panel, x, curves[..., k], marker="o" if len(x) < 20 else "")
        if gaussian is not None:
            expected = np.asarray(gaussian).reshape(-1, len(x), 4).mean(axis=0)[order, k]
            panel.plot(
                x, expected, "--", color="0.3", label=r"Gaussian, same $\sigma_0$ and $\sigma_1$"
            )
        panel.set_ylabel(_PANELS[k])
        panel.ticklabel_format(axis="y", scilimits=(-2, 3), useMathText=True)
    for panel in panels[1]:
        panel.set_xlabel(_AXES[unit])
    panels[0, 0].legend(frameon=False)
    return figure
