"""One curve for many catalogues."""

from typing import Any

import numpy as np
from jaxtyping import Real

from jaxmf._backend.arrays import AnyArray


def plot_mean(
    panel: Any, x: Real[AnyArray, " x"], curves: Real[AnyArray, "catalogs x"], marker: str
) -> None:
    """Draw the mean, in a band of one standard deviation."""
    mean, scatter = np.mean(curves, axis=0), np.std(curves, axis=0, ddof=int(len(curves) > 1))
    label = "measured" if len(curves) == 1 else f"mean of {len(curves)}, and scatter"
    panel.axhline(0, color="0.85", linewidth=0.8)
    panel.fill_between(x, mean - scatter, mean + scatter, alpha=0.25, linewidth=0)
    panel.plot(x, mean, marker=marker, label=label)
