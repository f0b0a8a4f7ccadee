"""Conversion of results from cosmodesi's pycorr and pypower. Neither package is imported."""

from typing import Any

import numpy as np

from jaxmf._backend.arrays import ArrayLike
from jaxmf.statistics.correlation import CorrelationMultipoles
from jaxmf.statistics.correlation.exact import project_multipoles
from jaxmf.statistics.legendre import as_ells
from jaxmf.statistics.power.multipoles import PowerMultipoles, describe_power_method


def from_pycorr(estimator: Any, *, ells: ArrayLike = (0, 2)) -> CorrelationMultipoles:
    """Convert a pycorr correlation function to `CorrelationMultipoles`.

    Cells with no random pairs are excluded, as with pycorr's ``ignore_nan=True``. The result's `s`
    is the midpoint of each bin, whereas pycorr's may be the mean over the bin's pairs.

    Parameters
    ----------
    estimator
        The result of pycorr's ``TwoPointCorrelationFunction`` in mode ``"smu"``, with bins of mu
        that span -1 to 1 or 0 to 1.
    ells
        The multipole orders: distinct even integers from 0 to 8.
    """
    if not all(hasattr(estimator, name) for name in ("corr", "edges", "mode")):
        raise TypeError(f"estimator must be a pycorr estimator, got {type(estimator).__name__}")
    if estimator.mode != "smu":
        raise ValueError(f"estimator.mode must be 'smu', got {estimator.mode!r}")
    s_edges, mu_edges = (np.asarray(edges, float) for edges in estimator.edges)
    if not np.allclose(mu_edges[[0, -1]], [-1, 1]) and not np.allclose(mu_edges[[0, -1]], [0, 1]):
        raise ValueError(
            f"the mu edges of estimator must span -1 to 1 or 0 to 1, got {mu_edges[0]:g} to "
            f"{mu_edges[-1]:g}"
        )
    xi, ells = np.asarray(estimator.corr, float), as_ells(ells)
    # The method "exact" is equivalent to these two estimators.
    is_supported = estimator.name in ("natural", "landyszalay")
    method = "exact" if is_supported else f"pycorr {estimator.name}"
    return CorrelationMultipoles(
        s_edges, project_multipoles(xi, ~np.isnan(xi), mu_edges, ells), ells, method
    )


def from_pypower(result: Any) -> PowerMultipoles:
    """Convert the even multipoles of a pypower measurement to `PowerMultipoles`.

    Parameters
    ----------
    result
        A pypower ``CatalogFFTPower``, or its ``poles`` attribute.
    """
    poles = getattr(result, "poles", result)
    if not all(hasattr(poles, name) for name in ("get_power", "ells", "nmodes", "wnorm")):
        raise TypeError(
            f"result must be a pypower CatalogFFTPower or its poles, got {type(result).__name__}"
        )
    even_rows = [row for row, ell in enumerate(poles.ells) if ell % 2 == 0]
    return PowerMultipoles(
        k=np.asarray(poles.k, float),
        poles=np.asarray(poles.get_power(complex=False), float)[even_rows],
        k_edges=np.asarray(poles.edges[0], float),
        modes=np.rint(poles.nmodes).astype(int),
        shot_noise=np.asarray(np.real(poles.shotnoise), float),
        norm=np.asarray(np.real(poles.wnorm), float),
        ells=as_ells([poles.ells[row] for row in even_rows]),
        method=_describe_pypower_method(poles.attrs),
    )


def _describe_pypower_method(attrs: dict[str, Any]) -> str:
    if not {"resampler1", "interlacing1", "los_type"} <= attrs.keys():
        return "pypower"
    los = "fixed" if attrs["los_type"] == "global" else attrs["los_type"]
    return describe_power_method(attrs["resampler1"], max(int(attrs["interlacing1"]), 1), True, los)
