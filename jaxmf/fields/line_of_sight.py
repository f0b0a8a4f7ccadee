"""The line-of-sight axis of a box in redshift space."""

import numpy as np
from jaxtyping import Float, Int

# The `los` of a catalogue that is in redshift space, but along no single known axis.
UNKNOWN_LOS = "unknown"
_MIN_PAIR_COUNT = 10


def validate_los(los: object) -> str:
    """Return `los` as "x", "y" or "z"."""
    if not isinstance(los, str) or los.lower() not in ("x", "y", "z"):
        raise ValueError(f"los must be 'x', 'y' or 'z', not {los!r}")
    return los.lower()


def resolve_los(requested: str | None, recorded: str | None) -> str:
    """Return the axis to measure along, from a statistic's `los` and a catalogue's `los`."""
    if requested is None:
        if recorded == UNKNOWN_LOS:
            raise ValueError(
                "the catalogue is in redshift space, but records no single line of sight; give "
                "los (--los), or pass mocks with different ones to measure_batch as a list"
            )
        return recorded or "z"
    requested = validate_los(requested)
    if recorded not in (None, UNKNOWN_LOS, requested):
        raise ValueError(
            f"los is {requested!r}, but the catalogue is in redshift space along {recorded!r}; "
            f"set los to {recorded!r}, or leave it out"
        )
    return requested


def require_no_los(recorded: str | None) -> None:
    """Raise `ValueError` for a box in redshift space, which has no observer at the origin."""
    if recorded is not None:
        raise ValueError(
            f"the catalogue is a box in redshift space (los={recorded!r}), and cannot be seen from "
            "the origin; measure it in its periodic box, without randoms"
        )


def infer_los(
    positions: Float[np.ndarray, "rows 3"],
    velocities: Float[np.ndarray, "rows 3"],
    hosts: Int[np.ndarray, " rows"],
    box_size: Float[np.ndarray, "3"],
) -> str:
    """Return the axis along which separations in a halo correlate with relative velocities."""
    order = np.argsort(hosts, kind="stable")
    is_pair = np.diff(hosts[order]) == 0
    first, second = order[:-1][is_pair], order[1:][is_pair]
    separations = positions[second] - positions[first]
    separations = separations - box_size * np.round(separations / box_size)
    relative_velocities = velocities[second] - velocities[first]
    norms = np.linalg.norm(separations, axis=0) * np.linalg.norm(relative_velocities, axis=0)
    is_correlated = (separations * relative_velocities).sum(axis=0) > 0.9 * norms
    if len(first) < _MIN_PAIR_COUNT or is_correlated.sum() != 1:
        return UNKNOWN_LOS
    return "xyz"[is_correlated.argmax()]
