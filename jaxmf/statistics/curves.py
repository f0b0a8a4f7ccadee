"""The coordinates of a data vector's entries, for figures and scale cuts."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int

from jaxmf._backend.arrays import ArrayLike
from jaxmf._backend.errors import require_known_name

ENTRY_LABEL = "entry of the data vector"
# The lowest and the highest scale to keep, by the name of a scale or of one curve.
ScaleCuts: TypeAlias = Mapping[str, Sequence[float | None]]


class Curve(NamedTuple):
    """Consecutive entries of a data vector that are drawn in one panel.

    Parameters
    ----------
    x
        The coordinate of each entry.
    x_label, label
        The labels of the horizontal and the vertical axis.
    factor
        What the entries are multiplied by in a figure, such as ``s**2``.
    name
        The name by which a scale cut selects this curve alone, such as ``"xi2"``.
    scale_name
        The name by which a scale cut selects all curves of its kind, such as ``"s"``.
    scale
        The scale of all entries, such as a smoothing radius. By default each entry's is its `x`.
    """

    x: ArrayLike
    x_label: str = ENTRY_LABEL
    label: str = ""
    factor: ArrayLike = 1.0
    name: str = ""
    scale_name: str = ""
    scale: float | None = None


def count_entries(curves: Sequence[Curve]) -> int:
    """Return the length of the data vector that `curves` describe."""
    return sum(np.size(curve.x) for curve in curves)


def select_entries(curves: Sequence[Curve], cuts: ScaleCuts) -> Int[np.ndarray, " entries"]:
    """Return the indices of the entries whose scales are within all `cuts`, ends included."""
    names = [{curve.name.lower(), curve.scale_name.lower()} - {""} for curve in curves]
    is_selected = [np.ones(np.size(curve.x), bool) for curve in curves]
    for name, limits in cuts.items():
        if not any(names):
            raise ValueError(f"cannot cut in {name!r}: the statistic has no named coordinates")
        require_known_name(name.lower(), sorted(set().union(*names)), "scale or curve")
        if np.shape(np.array(limits, object)) != (2,):
            raise ValueError(f"the cut in {name} must be (low, high), got {limits}")
        low = -np.inf if limits[0] is None else limits[0]
        high = np.inf if limits[1] is None else limits[1]
        if not low <= high:
            raise ValueError(f"the cut in {name} must have low <= high, got {limits}")
        for curve, curve_names, flags in zip(curves, names, is_selected, strict=True):
            if name.lower() in curve_names:
                scales = np.asarray(curve.x if curve.scale is None else curve.scale, float)
                tolerance = 1e-6 * np.abs(scales)  # for the rounding of a bin's centre
                flags &= (scales + tolerance >= low) & (scales - tolerance <= high)
    if not (indices := np.flatnonzero(np.concatenate(is_selected))).size:
        raise ValueError(f"the scale cuts {dict(cuts)} leave no entry of the data vector")
    return indices


def split_indices(indices: ArrayLike, lengths: Sequence[int]) -> list[Int[np.ndarray, " _part"]]:
    """Convert indices into a data vector to indices into each of its consecutive parts."""
    indices = np.asarray(indices)
    bounds = itertools.pairwise(np.cumsum([0, *lengths]))
    return [indices[(indices >= start) & (indices < end)] - start for start, end in bounds]


def cut_curves(curves: Sequence[Curve], indices: ArrayLike) -> list[Curve]:
    """Return the curves of the entries at `indices`. Curves with no such entry are left out."""
    parts = split_indices(indices, [np.size(curve.x) for curve in curves])
    return [
        curve._replace(
            x=np.asarray(curve.x)[part],
            factor=np.broadcast_to(np.asarray(curve.factor), np.shape(curve.x))[part],
        )
        for curve, part in zip(curves, parts, strict=True)
        if part.size
    ]
