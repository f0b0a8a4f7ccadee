"""Multipoles of the correlation function from exact pair counts."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import AnyArray, is_concretely_false
from jaxmf.fields import Catalog
from jaxmf.statistics.legendre import integrate_legendre
from jaxmf.statistics.pairs.cells import CellList
from jaxmf.statistics.pairs.counts import (
    PairCounts,
    count_pairs,
    raise_count_error,
    validate_and_pad,
)
from jaxmf.statistics.pairs.sums import PairBins
from jaxmf.statistics.shells import compute_shell_volumes

# Dividing by a Poisson count of mean n biases xi by 1 / n.
MIN_CELL_PAIRS, _PAIRS_PER_GROUP = 100, 1000


class PairEstimator(eqx.Module):
    """The natural estimator DD / RR - 1, or with randoms Landy-Szalay, (DD - DR - RD + RR) / RR.

    DR is counted in the first `random_bin_count` bins of s, and set equal to RR in the others.
    """

    bins: PairBins
    randoms: Catalog | None
    random_cells: CellList | None
    random_pairs: PairCounts | None
    denominator: Float[Array, "s mu"] | None  # RR, as a fraction of all pairs of randoms
    ells: tuple[int, ...] = eqx.field(static=True)
    random_bin_count: int = eqx.field(static=True)

    def __init__(
        self,
        bins: PairBins,
        ells: tuple[int, ...],
        randoms: Catalog | None,
        random_bin_count: int,
        *,
        pool_sparse_cells: bool = True,
    ):
        self.bins, self.ells, self.random_bin_count = bins, ells, random_bin_count
        if randoms is None:
            self.randoms = self.random_cells = self.random_pairs = self.denominator = None
            return
        self.randoms = jax.jit(Catalog.rescaled)(validate_and_pad(randoms))[0]
        self.random_cells = (
            _build_cell_list(bins.slice_s_bins(0, random_bin_count), self.randoms)
            if random_bin_count
            else None
        )
        self.random_pairs = count_random_pairs(bins, self.randoms)
        self.denominator = self.random_pairs.normalised
        if pool_sparse_cells:
            self.denominator = _pool_sparse_cells(self.random_pairs, self.randoms.weights)

    def __call__(self, catalog: Catalog) -> tuple[Float[Array, "ells s"], Bool[Array, ""]]:
        """Return the multipoles of `catalog`, and whether the catalogue is valid."""
        bins = self.bins
        pairs, is_valid = count_pairs(bins, catalog, None)
        if self.random_pairs is None or self.denominator is None:
            shell_volumes = compute_shell_volumes(jnp.asarray(bins.s_edges))
            expected = shell_volumes[:, None] / (
                bins.mu_bins * jnp.prod(jnp.asarray(bins.box_size))
            )
            excess = pairs.normalised - expected
        else:
            expected = data_random = self.random_pairs.normalised
            if self.random_bin_count:
                near_bins = bins.slice_s_bins(0, self.random_bin_count)
                cross_pairs = count_pairs(near_bins, catalog, self.randoms, self.random_cells)[0]
                data_random = data_random.at[: self.random_bin_count].set(cross_pairs.normalised)
                is_valid &= cross_pairs.counts.any()
            excess = (pairs.normalised - data_random) + (expected - data_random[:, ::-1])
            expected = self.denominator
        xi = excess / jnp.where(expected == 0, 1, expected)
        is_defined = jnp.broadcast_to(expected != 0, xi.shape)
        has_pairs = (pairs.norm > 0) & (jnp.count_nonzero(catalog.weights) > 1)
        return project_multipoles(xi, is_defined, pairs.mu_edges, self.ells), is_valid & has_pairs


def count_random_pairs(bins: PairBins, randoms: Catalog) -> PairCounts:
    """Count RR, and raise `ValueError` if a bin of s has no pairs."""
    pairs, is_valid = count_pairs(bins, randoms, None)
    if is_concretely_false(is_valid):
        raise_count_error(bins, randoms, "randoms")
    has_pairs = pairs.counts.any(axis=1)
    if is_concretely_false(has_pairs.all()):
        low, high = np.asarray(bins.s_edges)[int(has_pairs.argmin()) :][:2]
        raise ValueError(
            f"no two randoms are {low:g} to {high:g} Mpc/h apart; use more randoms, or exclude "
            "this bin from s_edges"
        )
    return pairs


@jax.jit
def _pool_sparse_cells(pairs: PairCounts, weights: Float[Array, " rows"]) -> Float[Array, "s mu"]:
    """Return RR, averaged over ranges of |mu| in the bins of s that have too few pairs.

    Only the denominator of xi is averaged, so the multipoles keep their resolution in mu.
    """
    fractions, mu_count = pairs.normalised, pairs.counts.shape[1]
    effective_row_count = weights.sum() ** 2 / jnp.sum(weights**2)
    # Each pair is counted at both mu and -mu, so half of the pairs and cells are independent.
    pair_count = fractions.sum(axis=1, keepdims=True) * effective_row_count**2 / 2
    mu = np.abs(pairs.mu_edges[1:] + pairs.mu_edges[:-1])[None] / 2
    group = (mu * jnp.clip(pair_count // _PAIRS_PER_GROUP, 1, mu_count)).astype(jnp.int32)

    def average_groups(values: Array, group: Array) -> Array:
        total = jax.ops.segment_sum(values, group, mu_count)
        return total[group] / jnp.bincount(group, length=mu_count)[group]

    is_sparse = pair_count < MIN_CELL_PAIRS * mu_count / 2
    return jnp.where(is_sparse, jax.vmap(average_groups)(fractions, group), fractions)


def project_multipoles(
    xi: Float[AnyArray, "s mu"],
    is_defined: Bool[AnyArray, "s mu"],
    mu_edges: Float[np.ndarray, " edges"],
    ells: Sequence[int],
) -> Float[Array, "ells s"]:
    """Average ``(2 ell + 1) L_ell xi`` over the cells of mu where `is_defined` is true."""
    integrals = (2 * np.array(ells)[:, None] + 1) * integrate_legendre(ells, mu_edges)
    width = jnp.sum(is_defined * np.diff(mu_edges)[None], axis=1)
    return jnp.sum(jnp.where(is_defined, xi, 0)[None] * integrals[:, None], axis=2) / width[None]


@jax.jit
def _build_cell_list(bins: PairBins, catalog: Catalog) -> CellList:
    bins, catalog = jax.lax.stop_gradient((bins, catalog))
    return bins.build_cell_list(catalog.positions, catalog.weights)
