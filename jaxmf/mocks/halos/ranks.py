"""Secondary halo properties for assembly bias: environments, and ranks at fixed mass."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from jaxmf._backend.arrays import pad_rows, round_up_capacity
from jaxmf._backend.tuning import get_tuning
from jaxmf.statistics.pairs.cells import CellList
from jaxmf.statistics.pairs.tiles import TileSide, fold_over_tiles

ENVIRONMENT_RADIUS = 10.0  # Mpc/h
_LOG_MASS_EDGES = np.linspace(11, 15.5, 101)
_TILE_SHAPE = (8, 16)


def rank_in_mass_bins(
    values: Real[np.ndarray, " halos"], log_masses: Float[np.ndarray, " halos"]
) -> Float[np.ndarray, " halos"]:
    """Rank `values` from -0.5 to 0.5 within each of AbacusHOD's 100 bins of mass.

    A halo that is alone in its bin, or outside all bins, gets 0. Equal values get their mean rank,
    so that the result does not depend on the row order, which correlates with position.
    """
    low, bin_width = _LOG_MASS_EDGES[0], _LOG_MASS_EDGES[1] - _LOG_MASS_EDGES[0]
    bins = np.clip(np.floor((log_masses - low) / bin_width), -1, 100).astype(np.int8)
    order = np.argsort(bins, kind="stable")
    bin_ends = np.searchsorted(bins[order], np.arange(101, dtype=np.int8))
    ranks = np.zeros(len(values), np.float32)
    for rows in np.split(order, bin_ends)[1:-1]:
        if len(rows) > 1:
            _, value_index, tie_counts = np.unique(
                values[rows], return_inverse=True, return_counts=True
            )
            mean_ranks = np.cumsum(tie_counts) - (tie_counts + 1) / 2
            ranks[rows] = (mean_ranks / (len(rows) - 1) - 0.5)[value_index]
    return ranks


def sum_neighbour_masses(
    centres: Float[np.ndarray, "centres 3"],
    inner_radii: Float[np.ndarray, " centres"],
    positions: Float[np.ndarray, "halos 3"],
    masses: Float[np.ndarray, " halos"],
    box_size: Float[np.ndarray, "3"],
    radius: float,
) -> Float[np.ndarray, " centres"]:
    """Sum the halo masses between each centre's inner radius and `radius`, in a periodic box."""
    if not 0 < radius <= box_size.min() / 2:
        raise ValueError(
            "the environment's radius must be above 0 and at most half the box size, "
            f"{box_size.min() / 2:g} Mpc/h, not {radius}"
        )
    # Only centres within `radius` of the halos along x are sorted; for a slab, those are few.
    slice_count = max(int(box_size[0] / radius), 1)
    halo_slices, centre_slices = (
        np.floor(points[:, 0] * (slice_count / box_size[0])).astype(np.int32) % slice_count
        for points in (positions, centres)
    )
    is_occupied = np.bincount(halo_slices, minlength=slice_count) > 0
    rows = np.flatnonzero(
        (is_occupied | np.roll(is_occupied, 1) | np.roll(is_occupied, -1))[centre_slices]
    )

    def pad_columns(points: np.ndarray, values: np.ndarray) -> tuple:
        length = round_up_capacity(len(values))
        return pad_rows(points, length, np.nan), pad_rows(values, length, 0.0)

    centre_columns, halo_columns = (
        pad_columns(centres[rows], inner_radii[rows]),
        pad_columns(positions, masses),
    )
    tile_count = get_tuning().pairs_per_step // (_TILE_SHAPE[0] * _TILE_SHAPE[1])
    sums = np.zeros(len(centres), np.float32)
    padded_sums = _sum_neighbour_masses(
        centre_columns, halo_columns, box_size, np.array(radius, float), tile_count
    )
    sums[rows] = np.asarray(padded_sums)[: len(rows)]
    return sums


@partial(jax.jit, static_argnums=4)
def _sum_neighbour_masses(
    centre_columns: tuple, halo_columns: tuple, box_size: Array, radius: Array, tile_count: int
) -> Array:
    centres, halos = (
        CellList(points, values, jnp.isfinite(points[:, 0]), box_size, radius, _TILE_SHAPE[0])
        for points, values in (centre_columns, halo_columns)
    )

    def accumulate_tile(sums: Array, centre: TileSide, halo: TileSide) -> Array:
        x, y, z = (halo.values[axis] - centre.values[axis] for axis in range(3))
        distance_squared, inner_radius = x * x + y * y + z * z, centre.values[3]
        # An inner radius of 0 marks a row past the end of its block.
        is_neighbour = (
            (inner_radius > 0)
            & (distance_squared > inner_radius**2)
            & (distance_squared <= radius**2)
        )
        return centre.add_by_row(sums, jnp.where(is_neighbour, halo.values[3], 0))

    zeros = jnp.zeros(len(centres.rows), halos.values.dtype)
    shape = (*_TILE_SHAPE, min(tile_count, len(zeros)))
    sums = fold_over_tiles(
        accumulate_tile,
        zeros,
        centres,
        halos,
        box_size=box_size,
        max_separation=radius,
        shape=shape,
    )
    return zeros.at[centres.rows].set(sums)
