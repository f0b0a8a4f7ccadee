"""Multipoles of the two-point correlation function, in boxes and in surveys."""

import copy
import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    as_triple,
    fill_nan_if_invalid,
    is_concretely_false,
    is_traced,
)
from jaxmf.fields.catalog import Catalog, CatalogLike, as_catalog, as_randoms, validate_in_box
from jaxmf.fields.line_of_sight import require_no_los, resolve_los
from jaxmf.statistics.base import AbstractStatistic
from jaxmf.statistics.correlation.exact import PairEstimator
from jaxmf.statistics.correlation.fast import BoxMeshEstimator, PairFFTSplit
from jaxmf.statistics.correlation.fast_survey import SurveyFrame, SurveyMeshEstimator
from jaxmf.statistics.curves import Curve
from jaxmf.statistics.legendre import as_ells, get_los_axis
from jaxmf.statistics.pairs.counts import (
    DEFAULT_MU_BINS,
    build_pair_bins,
    raise_count_error,
    validate_and_pad,
)
from jaxmf.statistics.pairs.sums import PairBins

Method = Literal["exact", "fast"]
PAPER_S_EDGES = (*range(1, 4), *range(4, 31, 3), *range(31, 152, 5))


class CorrelationMultipoles(eqx.Module):
    """The multipoles xi_ell(s) of a correlation function.

    Parameters
    ----------
    s_edges
        The edges of the bins, in Mpc/h.
    poles
        The multipoles, with a row for each order.
    ells
        Their orders.
    method
        A description of the estimator that measured them.
    """

    s_edges: Float[AnyArray, "... edges"]
    poles: Float[AnyArray, "*batch ells bins"]
    ells: tuple[int, ...] = eqx.field(static=True)
    method: str = eqx.field(static=True)

    @property
    def s(self) -> Float[AnyArray, "... bins"]:
        """The centre of each bin, in Mpc/h."""
        return (self.s_edges[..., 1:] + self.s_edges[..., :-1]) / 2


class CorrelationStatistic(AbstractStatistic):
    """The multipoles of a catalogue's xi, concatenated. The randoms are prepared once.

    Parameters
    ----------
    s_edges
        In Mpc/h. The default gives the 72 entries of arXiv:2501.01698: from 1 to 4 in steps of 1,
        to 31 in steps of 3, and to 151 in steps of 5.
    box_size, los, randoms, random_weights, ells, method, mu_bins, capacity
        As for `correlation_multipoles`.
    """

    bins: PairBins
    ells: tuple[int, ...] = eqx.field(static=True)
    los: str | None = eqx.field(static=True)  # None for each catalogue's own
    description: str = eqx.field(static=True)
    pairs: PairEstimator | None
    mesh: BoxMeshEstimator | SurveyMeshEstimator | None

    def __init__(
        self,
        s_edges: ArrayLike = PAPER_S_EDGES,
        *,
        box_size: ArrayLike | None = None,
        los: str | None = None,
        randoms: CatalogLike | None = None,
        random_weights: ArrayLike | None = None,
        ells: ArrayLike = (0, 2),
        method: str = "exact",
        mu_bins: int | None = None,
        capacity: int | None = None,
    ):
        if method not in get_args(Method):
            raise ValueError(f"method must be 'exact' or 'fast', not {method!r}")
        randoms = as_randoms(randoms, random_weights)
        if box_size is None and randoms is None:
            raise ValueError("give box_size for a periodic box, or randoms for a survey")
        estimator = partial(PairEstimator, pool_sparse_cells=mu_bins is None)
        mu_bins = DEFAULT_MU_BINS if mu_bins is None else mu_bins
        self.bins = bins = build_pair_bins(
            s_edges, box_size, resolve_los(los, None), mu_bins, capacity
        )
        self.ells = ells = as_ells(ells)
        # Pairs of randoms are counted here, along one axis for all catalogues.
        self.los = None if los is None and randoms is None else resolve_los(los, None)
        if method == "fast" and is_traced(bins, randoms):
            raise ValueError(
                "the fast method sizes its grid from s_edges, box_size and randoms, so they "
                "cannot be traced; build a CorrelationStatistic first, and pass that in"
            )
        split = PairFFTSplit.from_edges(np.asarray(bins.s_edges)) if method == "fast" else None
        if split is None or split.galaxy_bin_count == bins.shape[0]:
            self.pairs = estimator(bins, ells, randoms, bins.shape[0])
            self.mesh, self.description = None, "exact"
            return

        first_fft_edge = bins.s_edges[split.galaxy_bin_count]
        self.description = f"fast, from s = {first_fft_edge:.6g} in cells of {split.cell_size:g}"
        if randoms is None:
            self.mesh = BoxMeshEstimator(bins, ells, split)
        else:
            raise_count_error(bins, randoms, "randoms")
            frame = SurveyFrame(bins, ells, randoms, split)  # validates before the slow count
        near_bins = bins.slice_s_bins(0, split.galaxy_bin_count)
        pairs = (
            estimator(near_bins, ells, randoms, split.random_bin_count)
            if split.galaxy_bin_count
            else None
        )
        if randoms is not None:
            random_pairs = pairs.random_pairs if pairs else None
            self.mesh = SurveyMeshEstimator(frame, bins, ells, randoms, split, random_pairs)
        self.pairs = pairs

    def __call__(self, catalog: CatalogLike) -> Float[Array, " entries"]:
        return jnp.ravel(self.multipoles(catalog).poles)

    def multipoles(self, catalog: CatalogLike) -> CorrelationMultipoles:
        """Measure the data vector as multipoles, with their bins and their method.

        Parameters
        ----------
        catalog
            The galaxies, with positions in Mpc/h.
        """
        catalog = as_catalog(catalog, box_size=self.bins.box_size)
        statistic = self._align_with_los(catalog.los)
        has_randoms = self.pairs is not None and self.pairs.randoms is not None
        catalog = validate_in_box(catalog, self.bins.box_size, allow_partial=has_randoms)
        poles, is_valid = _compute_poles(statistic, validate_and_pad(catalog))
        if is_concretely_false(is_valid):
            raise_count_error(self.bins, catalog)
            if isinstance(self.mesh, SurveyMeshEstimator):
                self.mesh.require_on_grid(catalog)
            weights = np.asarray(jax.lax.stop_gradient(catalog.weights), float)
            if np.count_nonzero(weights) < 2 or weights.sum() ** 2 <= weights @ weights:
                raise ValueError("the catalogue has no pairs: it needs two positive weights")
            raise ValueError("no galaxy is near any random; check their units and their frames")
        return CorrelationMultipoles(self.bins.s_edges, poles, self.ells, self.method)

    def _align_with_los(self, recorded: str | None) -> "CorrelationStatistic":
        """Return this statistic along the line of sight that a catalogue records."""
        if not any(self.ells):
            return self
        if self.bins.axis is None:
            require_no_los(recorded)
            return self
        if (axis := get_los_axis(resolve_los(self.los, recorded))) == self.bins.axis:
            return self
        bins = dataclasses.replace(self.bins, axis=axis)
        pairs = self.pairs and PairEstimator(
            dataclasses.replace(self.pairs.bins, axis=axis),
            self.ells,
            None,
            self.pairs.random_bin_count,
        )
        if (mesh := copy.copy(self.mesh)) is not None:
            object.__setattr__(mesh, "axis", axis)  # a static field, which `tree_at` cannot set
        parts = bins, pairs, mesh
        return eqx.tree_at(
            lambda s: (s.bins, s.pairs, s.mesh), self, parts, is_leaf=lambda node: node is None
        )

    @property
    def labels(self) -> list[str]:
        """A name for each entry, such as ``xi2(s=33.5)``."""
        return [f"{curve.name}(s={s:.6g})" for curve in self.curves for s in np.asarray(curve.x)]

    @property
    def method(self) -> str:
        return self.description

    @property
    def lengths(self) -> tuple[int, ...]:
        return (self.bins.shape[0],) * len(self.ells)

    @property
    def curves(self) -> list[Curve]:
        return describe_curves(self.bins.s_edges, self.ells)

    def summarize_details(self, details: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        s_edges = np.asarray(self.bins.s_edges)
        multipoles = CorrelationMultipoles(s_edges, details, self.ells, self.method)
        settings = {"s_edges": s_edges.tolist(), "xi_method": self.method.split(",")[0]}
        return {"correlation": multipoles}, settings

    def measure_details(self, catalog: Catalog) -> tuple[Float[AnyArray, " entries"], Any]:
        poles = self.multipoles(catalog).poles
        return poles.ravel(), poles


def describe_curves(s_edges: ArrayLike, ells: Sequence[int]) -> list[Curve]:
    """Return a curve for each multipole."""
    s = np.convolve(np.asarray(s_edges), [0.5, 0.5], "valid")
    return [Curve(s, "s [Mpc/h]", rf"$s^2 \xi_{{{ell}}}$", s**2, f"xi{ell}", "s") for ell in ells]


def correlation_multipoles(
    positions: CatalogLike,
    s_edges: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    box_size: ArrayLike | None = None,
    los: str | None = None,
    randoms: CatalogLike | None = None,
    random_weights: ArrayLike | None = None,
    ells: ArrayLike = (0, 2),
    method: str = "exact",
    mu_bins: int | None = None,
    capacity: int | None = None,
) -> CorrelationMultipoles:
    """Measure the multipoles of the correlation function, in pycorr's conventions.

    They are ``xi_ell(s) = (2 ell + 1) / 2 * integral of xi(s, mu) L_ell(mu)``. For many catalogues
    with the same randoms, build a `CorrelationStatistic`.

    Parameters
    ----------
    positions, weights, s_edges, box_size, los, capacity
        As for `pair_counts`. A box has ``xi = DD / RR - 1``, with RR from its volume.
    randoms, random_weights
        They select the Landy-Szalay estimator. Cells of mu that hold no pair of randoms are left
        out, and the mean is over the others.
    ells
        The orders of the multipoles.
    mu_bins
        By default 241, and in a bin of s with under 100 pairs of randoms in each, RR is averaged
        over several, because dividing by a small count biases xi. A number gives pycorr's
        estimator with exactly that many.
    method
        ``"exact"`` counts every pair. ``"fast"`` counts close ones, and takes the rest from FFTs.
    """
    period = None if box_size is None else as_triple(box_size, "box_size")
    catalog = as_catalog(positions, weights, period)
    if not is_traced(catalog):
        catalog.require_finite()  # before the slow count of the randoms
    if period is not None and randoms is not None:
        los = resolve_los(los, catalog.los)
    statistic = CorrelationStatistic(
        s_edges,
        box_size=box_size,
        los=los,
        randoms=randoms,
        random_weights=random_weights,
        ells=ells,
        method=method,
        mu_bins=mu_bins,
        capacity=capacity,
    )
    return statistic.multipoles(catalog)


@jax.jit
def _compute_poles(
    statistic: CorrelationStatistic, catalog: Catalog
) -> tuple[Array, Bool[Array, ""]]:
    catalog = catalog.rescaled()[0]
    poles, is_valid = jnp.zeros((len(statistic.ells), statistic.bins.shape[0])), jnp.array(True)
    if statistic.pairs is not None:
        near, is_valid = statistic.pairs(catalog)
        poles = poles.at[:, : near.shape[1]].add(near)
    if statistic.mesh is not None:
        far = statistic.mesh(catalog)
        poles, is_valid = poles.at[:, -far.shape[1] :].add(far), is_valid & jnp.isfinite(far).all()
    return fill_nan_if_invalid(is_valid, poles), is_valid
