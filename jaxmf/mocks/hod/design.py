"""Latin hypercube designs for training emulators, and HODs from named parameters."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxmf._backend.arrays import ArrayLike, as_parameter
from jaxmf._backend.memory import require_memory
from jaxmf.mocks.hod.lrg import HOD, PARAMETERS

# Table 1 of arXiv:2501.01698.
CMASS_RANGES = MappingProxyType(
    {
        "log_m_cut": (12.4, 13.3),
        "log_m1": (13.0, 15.0),
        "log_sigma": (-3.0, 0.0),
        "alpha": (0.5, 1.5),
        "kappa": (0.0, 8.0),
        "alpha_c": (0.0, 0.8),
        "alpha_s": (0.0, 1.5),
    }
)


def as_ranges(ranges: Mapping[str, ArrayLike]) -> Float[np.ndarray, "2 parameters"]:
    """Validate named ranges, and return their lower and upper bounds as two rows."""
    if not ranges:
        raise ValueError("ranges is empty; there must be at least one parameter")
    for name, bounds in ranges.items():
        pair = np.asarray(bounds)
        if pair.shape != (2,) or not -np.inf < pair[0] < pair[1] < np.inf:
            raise ValueError(f"the range of {name} must be two increasing numbers, not {bounds}")
    return np.array(list(ranges.values()), float).T


def latin_hypercube(
    ranges: Mapping[str, ArrayLike], count: int, seed: int = 0
) -> dict[str, Float[np.ndarray, " count"]]:
    """Sample a Latin hypercube: one value in each of `count` equal strata of every range.

    Parameters
    ----------
    ranges
        The lower and the upper bound of each named parameter.
    count
        The number of points.
    seed
        The seed of NumPy's random generator.
    """
    from scipy.stats import qmc

    require_memory(40 * count * len(ranges), f"a design of {count:,}", "lower count", on_host=True)
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    low, high = as_ranges(ranges)
    points = qmc.scale(qmc.LatinHypercube(len(ranges), rng=seed).random(count), low, high)
    return dict(zip(ranges, points.T, strict=True))


def sample_quantile_design(
    distributions: Mapping[str, Any], count: int, seed: int = 0
) -> dict[str, Float[np.ndarray, " count"]]:
    """Sample a Latin hypercube with strata of equal probability under NumPyro distributions."""
    quantiles = latin_hypercube(dict.fromkeys(distributions, (1e-6, 1 - 1e-6)), count, seed)
    return {name: np.asarray(d.icdf(quantiles[name]), float) for name, d in distributions.items()}


def hod_design(
    count: int, seed: int = 0, *, ranges: Mapping[str, ArrayLike] = CMASS_RANGES, **fixed: ArrayLike
) -> HOD:
    """Sample a batch of `HOD` models on a Latin hypercube.

    Parameters
    ----------
    count
        The number of HODs.
    seed
        The seed of NumPy's random generator.
    ranges
        The lower and the upper bound of each parameter. A range of ``log_sigma`` is uniform in
        log10 of sigma. The defaults are those of Table 1 of arXiv:2501.01698.
    **fixed
        Parameters that take the given value, even if they have a range.
    """
    free = drop_parameters(ranges, fixed)
    return build_hod({**latin_hypercube(free, count, seed), **fixed})


def build_hod(values: Mapping[str, ArrayLike]) -> HOD:
    """Build an `HOD` from named parameters, in which ``log_sigma`` may replace sigma."""
    if unknown := set(values) - {*PARAMETERS, "log_sigma"}:
        raise ValueError(f"an HOD has no {', '.join(sorted(unknown))}; it has {PARAMETERS}")
    parameters = dict(values)
    if missing := [n for n in PARAMETERS[:5] if not {n, f"log_{n}"} & set(parameters)]:
        raise ValueError(f"an HOD needs {', '.join(missing)}")
    if "log_sigma" in parameters:
        if "sigma" in parameters:
            raise ValueError("give sigma or log_sigma, not both")
        parameters["sigma"] = 10.0 ** as_parameter(
            parameters.pop("log_sigma"), "log_sigma", -6, 1, np.shape(values["log_sigma"])
        )
    return HOD(**parameters)


def drop_parameters(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return `values` without `names`. ``sigma`` and ``log_sigma`` count as the same name."""
    dropped = {name.replace("log_sigma", "sigma") for name in names}
    return {n: v for n, v in values.items() if n.replace("log_sigma", "sigma") not in dropped}


def merge_parameters(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the HOD parameters `values`, overridden by `changes`."""
    return drop_parameters(values, changes) | dict(changes)


def get_parameter_values(hod: HOD, names: Iterable[str]) -> dict[str, float]:
    """Return the named parameters of a single HOD, in the form that `build_hod` takes."""
    return {n: float(np.log10(hod.sigma) if n == "log_sigma" else getattr(hod, n)) for n in names}
