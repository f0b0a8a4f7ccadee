"""Inference of each training sample's simulation from its repeated parameter values."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

MIN_GROUP_COUNT = 3
# A design that is reused in every simulation has many more points than there are simulations.
_MIN_DESIGN_RATIO = 10
_ADVICE = (
    "pass groups= with a label for each sample's simulation, or groups=np.arange(rows) if the "
    "samples share no simulation"
)


def infer_groups(
    parameters: Float[np.ndarray, "rows inputs"], names: Sequence[str]
) -> Int[np.ndarray, " rows"]:
    """Label each row by its simulation; by its own index if no parameter's values repeat.

    Raises
    ------
    ValueError
        If values repeat but do not identify the simulations. Holding out single rows would then
        understate the error of a new cosmology.
    """
    factors = [(_label_rows(parameters[:, each]), each) for each in _find_factors(parameters)]
    if not factors:
        return np.arange(len(parameters))
    factors.sort(key=lambda factor: factor[0].max())
    (labels, columns), counts = factors[0], [labels.max() + 1 for labels, _ in factors]
    # A single parameter that is crossed with the others is a grid, such as one of redshifts.
    is_ambiguous = len(factors) > 1 and (
        len(columns) == 1 or counts[1] < _MIN_DESIGN_RATIO * counts[0]
    )
    if is_ambiguous or counts[0] < MIN_GROUP_COUNT:
        repeated = "; ".join(
            f"{count} of {', '.join(names[column] for column in columns)}"
            for count, (_, columns) in zip(counts, factors, strict=True)
        )
        raise ValueError(
            f"the samples repeat a few values ({repeated}), which do not identify "
            f"{MIN_GROUP_COUNT} or more simulations to hold out; {_ADVICE}"
        )
    return labels


def _label_rows(values: Float[np.ndarray, "rows columns"]) -> Int[np.ndarray, " rows"]:
    """Number the distinct rows of `values` from 0."""
    return np.unique(values, axis=0, return_inverse=True)[1].ravel()


def _find_factors(parameters: Float[np.ndarray, "rows inputs"]) -> list[list[int]]:
    """Partition the indices of the columns with repeated values into sets that vary together."""
    from scipy.sparse.csgraph import connected_components

    counts = np.array([len(np.unique(column)) for column in parameters.T])
    repeated = np.flatnonzero((counts > 1) & (counts <= len(parameters) / 2))
    is_linked = np.eye(len(counts), dtype=bool)
    for first, second in itertools.combinations(repeated, 2):
        # Crossed columns have counts[first] * counts[second] distinct pairs. Columns that change
        # together, or one at a time about a fiducial point, have fewer than the sum.
        pair_count = _label_rows(parameters[:, [first, second]]).max() + 1
        is_linked[first, second] = pair_count < counts[first] + counts[second]
    components = connected_components(is_linked, directed=False)[1][repeated]
    return [repeated[components == each].tolist() for each in np.unique(components)]
