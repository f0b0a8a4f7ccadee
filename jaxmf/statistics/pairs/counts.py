"""The public interface of pair counts, and the validation of its input."""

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
from jaxmf._backend.memory import require_memory
from jaxmf._backend.tuning import get_tuning
from jaxmf.fields.catalog import Catalog, CatalogLike, as_catalog, validate_in_box
from jaxmf.fields.line_of_sight import require_no_los, resolve_los
from jaxmf.statistics.legendre import get_los_axis
from jaxmf.statistics.pairs.cells import CellList
from jaxmf.statistics.pairs.primitive import count_auto_pairs, count_cross_pairs
from jaxmf.statistics.pairs.sums import PairBins
from jaxmf.statistics.shells import Shells, as_edges, require_distinct

DEFAULT_MU_BINS = 241
MAX_CELLS = 2**22
# Runs and table entries have 32-bit indices.
MAX_ROWS = 10**8
_BYTES_PER_ROW = 100


class PairCounts(eqx.Module):
    """Summed products of weights in cells of (s, mu). An auto-correlation counts each pair twice.

    Attributes
    ----------
    counts
        The sum of the products of weights in each cell, of shape ``(s, mu)``.
    norm
        The same sum over all pairs, at any separation.
    s_edges
        The edges of the separation bins, in Mpc/h.
    """

    counts: Float[Array, "*batch s mu"]
    norm: Float[Array, "*batch"]
    s_edges: Float[Array, "*batch edges"]

    @property
    def mu_edges(self) -> Float[np.ndarray, " edges"]:
        """The edges of the mu bins, evenly spaced from -1 to 1."""
        return np.linspace(-1, 1, self.counts.shape[-1] + 1)

    @property
    def normalised(self) -> Float[Array, "*batch s mu"]:
        """The weighted fraction of all pairs in each cell, ``counts / norm``."""
        return self.counts / self.norm[..., None, None]


def pair_counts(
    positions: CatalogLike,
    s_edges: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    others: CatalogLike | None = None,
    box_size: ArrayLike | None = None,
    los: str | None = None,
    mu_bins: int = DEFAULT_MU_BINS,
    capacity: int | None = None,
) -> PairCounts:
    """Count pairs exactly, in bins of separation s and of its cosine mu to the line of sight.

    The counts are differentiable in the weights. They are step functions of the positions, the
    edges and the box size, and differentiating with respect to those raises `ValueError`.

    Parameters
    ----------
    positions
        A `Catalog`, or an array of shape ``(galaxies, 3)`` in Mpc/h.
    s_edges
        Increasing bin edges in Mpc/h. A bin includes its lower edge. In a periodic box, the last
        edge must not exceed half the shortest side.
    weights
        One weight per galaxy, which multiplies the weights of a `Catalog`. The default is 1.
    others
        A second catalogue, for cross pair counts. Separation vectors point from `positions` to
        `others`. By default, pairs are counted within `positions`.
    box_size
        The side lengths of a periodic box in Mpc/h, as a scalar or a triple. By default there is no
        box: the observer is at the origin, and each pair's line of sight is the direction to its
        midpoint.
    los
        The line of sight in a box: ``"x"``, ``"y"`` or ``"z"``. The default is the axis that the
        catalogue records, or z if it records none.
    mu_bins
        The number of equal-width bins from mu = -1 to 1.
    capacity
        The maximum number of pairs to hold in memory at once; the default depends on the device. It
        affects the speed but not the result, and traced calls do not require it.
    """
    period = None if box_size is None else as_triple(box_size, "box_size")
    catalog = as_catalog(positions, weights, period)
    others = None if others is None else as_catalog(others, box_size=period)
    for recorded_los in (catalog.los, None if others is None else others.los):
        if period is None and mu_bins != 1:
            require_no_los(recorded_los)
        elif period is not None and recorded_los is not None:
            los = resolve_los(los, recorded_los)
    bins = build_pair_bins(s_edges, box_size, resolve_los(los, None), mu_bins, capacity)
    # A catalogue may cover part of the box, because raw counts do not use the mean density.
    catalog = validate_in_box(catalog, period, allow_partial=True)
    others = others and validate_in_box(others, period, allow_partial=True)
    result, is_valid = count_pairs(
        bins, validate_and_pad(catalog), others and validate_and_pad(others)
    )
    if is_concretely_false(is_valid):
        raise_count_error(bins, catalog)
        raise_count_error(bins, others or catalog, "other objects")
        max_weights = [
            float(np.abs(jax.lax.stop_gradient(sample.weights)).max())
            for sample in (catalog, others or catalog)
        ]
        raise ValueError(
            f"products of weights up to {max_weights[0]:.3g} and {max_weights[1]:.3g} are "
            f"outside the range of {result.counts.dtype}; divide the weights by their mean"
        )
    return result


def build_pair_bins(
    s_edges: ArrayLike, box_size: ArrayLike | None, los: str, mu_bins: int, capacity: int | None
) -> PairBins:
    """Validate the options of `pair_counts`, and return them as `PairBins`."""
    s_edges, axis = as_edges(s_edges, "s_edges"), get_los_axis(los)
    if not isinstance(mu_bins, int | np.integer) or not 1 <= mu_bins <= MAX_CELLS // len(s_edges):
        raise ValueError(
            f"mu_bins must be an integer from 1 to {MAX_CELLS // len(s_edges):,}, got {mu_bins}"
        )
    if capacity is not None and capacity < 1:
        raise ValueError(f"capacity must be at least 1, got {capacity}")
    pairs_per_step = int(min(get_tuning().pairs_per_step, capacity or np.inf))
    if box_size is None:
        if axis != 2:
            raise ValueError(
                f"los={los!r} requires a periodic box; without box_size, each pair's line of sight "
                "is the direction to its midpoint"
            )
        return PairBins(s_edges, None, int(mu_bins), None, pairs_per_step)
    bins = PairBins(s_edges, as_triple(box_size, "box_size"), int(mu_bins), axis, pairs_per_step)
    if not is_traced(bins) and is_concretely_false(_fits_in_box(bins)):
        raise ValueError(
            f"s_edges extend to {s_edges[-1]:g} Mpc/h, beyond half the shortest side of "
            f"box_size={np.asarray(box_size).tolist()}"
        )
    return bins


def validate_and_pad(catalog: Catalog) -> Catalog:
    """Pad `catalog` to a standard capacity, or raise `MemoryError` if it is too large."""
    if catalog.capacity > MAX_ROWS:
        raise MemoryError(
            f"the catalogue has {catalog.capacity:,} rows, past the limit of {MAX_ROWS:,} for pair "
            "counts"
        )
    if is_traced(catalog):
        return catalog
    require_memory(_BYTES_PER_ROW * catalog.capacity, "counting pairs", "use fewer rows")
    return catalog.padded()


@jax.jit
def count_pairs(
    bins: PairBins, catalog: Catalog, others: Catalog | None, other_cells: CellList | None = None
) -> tuple[PairCounts, Bool[Array, ""]]:
    """Return the pair counts and a validity flag. The counts are NaN if the flag is false."""
    weights, is_valid = _mask_invalid_weights(catalog)
    if others is None:
        counts, other_weights = count_auto_pairs(bins, catalog.positions, weights), weights
        norm = weights.sum() ** 2 - jnp.sum(weights**2)
    else:
        other_weights, are_others_valid = _mask_invalid_weights(others)
        near, far = (catalog.positions, weights), (others.positions, other_weights)
        counts = count_cross_pairs(bins, near, far, other_cells)
        norm, is_valid = weights.sum() * other_weights.sum(), is_valid & are_others_valid
    # Products of weights can overflow or underflow, as those of halo masses in Msun/h do.
    limits = jnp.finfo(weights.dtype)
    max_product = jnp.abs(weights).max() * jnp.abs(other_weights).max()
    is_valid &= (
        jnp.isfinite(norm) & jnp.isfinite(counts).all() & (max_product > limits.tiny / limits.eps)
    )
    is_valid &= Shells(bins.s_edges).is_resolvable & _fits_in_box(bins)
    edges = jnp.asarray(bins.s_edges, float)
    counts, norm = fill_nan_if_invalid(is_valid, counts), fill_nan_if_invalid(is_valid, norm)
    return PairCounts(counts, norm, edges), is_valid


def raise_count_error(bins: PairBins, catalog: Catalog, name: str = "galaxies") -> None:
    """Raise `ValueError` if `bins` or `catalog` would make the flag of `count_pairs` false."""
    if is_traced(bins, catalog):  # under an eager `grad`, the primal values are concrete
        bins, catalog = jax.lax.stop_gradient((bins, catalog))
    require_distinct(bins.s_edges, "s_edges")
    catalog.require_finite(name)
    if not np.any(catalog.weights):
        raise ValueError(f"the catalogue of {name} is empty: all its weights are 0")
    if not _fits_in_box(bins):
        raise ValueError(
            f"s_edges extend to {bins.s_edges[-1]} Mpc/h, beyond half the shortest side of "
            f"box_size={bins.box_size}"
        )


def _mask_invalid_weights(catalog: Catalog) -> tuple[Array, Bool[Array, ""]]:
    """Return the weights, zeroed where the position is not finite, and a validity flag."""
    weights = jnp.asarray(catalog.weights, float)
    has_position = jnp.isfinite(catalog.positions).all(axis=1)
    is_valid = jnp.all(jnp.isfinite(weights) & (has_position | (weights == 0)))
    is_valid &= jnp.any(weights != 0)
    return jnp.where(has_position, weights, 0), is_valid


def _fits_in_box(bins: PairBins) -> AnyArray | np.bool:
    if bins.box_size is None:
        return np.True_
    return bins.s_edges[-1] <= bins.box_size.min() / 2 * (1 + 1e-7)
