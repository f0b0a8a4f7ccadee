"""Halos without an N-body run: Poisson draws from the initial conditions, moved by 2LPT."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8, UInt32

from jaxmf._backend.arrays import Scalar, as_parameter, compute_poisson_capacity, is_traced
from jaxmf._backend.loops import materialize, take_rows
from jaxmf._backend.memory import require_memory
from jaxmf._backend.random import as_key, derive_seeds, sample_uniform
from jaxmf.cosmology import Cosmology, LinearPower
from jaxmf.fields import Grid
from jaxmf.mocks.halos import lpt
from jaxmf.mocks.halos.catalog import MAX_ROWS, Halos
from jaxmf.mocks.halos.mass_function import (
    CLASS_RADII,
    LEVEL_STEP,
    LEVELS,
    MASS_STEPS,
    compute_class_masses,
    compute_cumulative_densities,
)
from jaxmf.mocks.halos.profile import compute_omega_m
from jaxmf.mocks.halos.ranks import rank_in_mass_bins
from jaxmf.mocks.poisson_process import sample_arrivals

_WORKING_FIELDS = 9
_BYTES_PER_HALO = 130
# The class whose field approximates the mass within 10 Mpc/h of a halo.
_ENVIRONMENT_CLASS = 1
_AMPLITUDE_STEP = 0.01


class _CellModel(NamedTuple):
    """The fields and look-up tables that determine the mean halo counts of each cell."""

    levels: list[UInt8[Array, " cells"]]  # of each class's field
    boost: Float[Array, " cells"] | None  # of the small-scale amplitude, by f_NL
    log_counts: Float[Array, " table"]  # of halos above each mass in one cell, flattened
    response: Float[Array, " table"]  # the derivative of `log_counts` with respect to `boost`


def approximate_halos(
    cosmology: Cosmology,
    grid: Grid,
    z: Scalar,
    key: PRNGKeyArray,
    *,
    f_nl: Scalar = 0.0,
    log_m_min: Scalar = 12.0,
) -> Halos:
    """Generate halos with realistic abundance and large-scale clustering, and NFW satellites.

    They are meant for tests, forecasts and prototypes; the manual lists their inaccuracies. One
    key and grid give the same phases, and mostly the same halos, in every cosmology and at every
    f_NL. Call it outside `jit` and `vmap`.

    Parameters
    ----------
    cosmology
        The cosmology, which must have a power spectrum amplitude.
    grid
        A periodic grid that covers the box. Cells of 4 to 8 Mpc/h are suitable; there is no
        structure inside a cell.
    z
        The redshift, from 0 to 10.
    key
        The JAX random key for the initial conditions and the halos.
    f_nl
        The amplitude of local primordial non-Gaussianity: the primordial potential is
        ``phi + f_NL (phi^2 - <phi^2>)``. The default gives Gaussian initial conditions.
    log_m_min
        log10 of the lowest halo mass in Msun/h, from 11 to 15. An HOD's `log_m_cut` must be about
        3 `sigma` above it.
    """
    if is_traced(cosmology, grid, z, key, f_nl, log_m_min):
        raise ValueError(
            "approximate_halos cannot be traced, because the number of halos depends on its "
            "arguments; call it outside jit and vmap"
        )
    if not grid.periodic or min(grid.shape) < 2:
        raise ValueError(
            "approximate halos need a periodic grid with at least 2 nodes per axis, but grid has "
            f"periodic={grid.periodic} and shape {grid.shape}"
        )
    z, f_nl = float(as_parameter(z, "z", 0, 10)), float(as_parameter(f_nl, "f_nl", -1e3, 1e3))
    log_masses = compute_class_masses(float(as_parameter(log_m_min, "log_m_min", 11, 15)))
    grid.require_memory(_WORKING_FIELDS)
    power, (field_key, halo_key) = LinearPower(cosmology), jax.random.split(as_key(key))
    # The mean count does not depend on the fields, so check the memory before computing them.
    zero_sigmas = np.zeros(len(log_masses))
    mean_densities = compute_cumulative_densities(power, z, log_masses, zero_sigmas, 1.0)[:, 0, -1]
    _require_halo_memory(mean_densities.sum() * np.prod(grid.box_size))

    modes, cells = _build_linear_fields(field_key, power, grid, z, f_nl, log_masses)
    means = _compute_mean_counts(cells)
    capacity = compute_poisson_capacity(float(means.sum()))
    drawn = _sample_halos(cells, means, log_masses, derive_seeds(halo_key, 3), grid, capacity)
    log_mass, nodes, offsets, concentration_ranks, environments, count = drawn
    del cells, means, drawn
    if not 0 < (count := int(count)) <= capacity:
        raise ValueError(
            f"the box contains no halo at z={z:g} with log_m_min={log_m_min}; enlarge the box, or "
            "lower z or log_m_min"
        )

    def to_host(values: Array) -> np.ndarray:
        return np.asarray(values)[..., :count]

    displacements, velocities = _compute_motions(modes, grid, cosmology, z, nodes, offsets, count)
    del modes
    positions = displacements
    for axis, (node, offset) in enumerate(zip(to_host(nodes), to_host(offsets), strict=True)):
        cell, side = (positions.dtype.type(v[axis]) for v in (grid.cell_size, grid.box_size))
        coordinate = (positions[:, axis] + (node.astype(offset.dtype) + offset) * cell) % side
        positions[:, axis] = np.where(coordinate < side, coordinate, 0) + float(grid.origin[axis])
    del nodes, offsets, node, offset, coordinate
    return Halos(
        10 ** to_host(log_mass),
        positions,
        velocities,
        box_size=grid.box_size,
        origin=grid.origin,
        z=z,
        cosmology=cosmology,
        concentration_ranks=to_host(concentration_ranks),
        environment_ranks=rank_in_mass_bins(to_host(environments), to_host(log_mass)),
        approximate=True,
    )


def _require_halo_memory(halo_count: float) -> None:
    advice = "raise log_m_min, or use a smaller box"
    if halo_count > 0.9 * MAX_ROWS:
        raise MemoryError(f"{halo_count:,.0f} halos are past the limit of {MAX_ROWS:,}; {advice}")
    require_memory(_BYTES_PER_HALO * halo_count, f"a catalogue of {halo_count:,.0f} halos", advice)


def _build_linear_fields(
    key: Array, power: LinearPower, grid: Grid, z: float, f_nl: float, log_masses: np.ndarray
) -> tuple[Array, _CellModel]:
    modes, potential, spectrum = lpt.sample_initial_conditions(
        key, power, grid, np.array(z), np.array(f_nl), f_nl == 0
    )
    levels, sigmas = [], []
    for radius in CLASS_RADII:
        level, sigma = _quantize_density(modes, spectrum, grid, np.array(radius))
        levels.append(level)
        sigmas.append(float(sigma))
    lower, middle, upper = (
        np.log(
            compute_cumulative_densities(power, z, log_masses, np.array(sigmas), 1 + boost).ravel()
            + 1e-35
        )
        for boost in (-_AMPLITUDE_STEP, 0, _AMPLITUDE_STEP)
    )
    tables = middle + np.log(np.prod(grid.cell_size)), (upper - lower) / (2 * _AMPLITUDE_STEP)
    boost = None if potential is None else 2 * f_nl * potential.ravel()
    return modes, _CellModel(levels, boost, *map(jnp.asarray, tables))


@jax.jit
def _quantize_density(
    modes: Array, spectrum: Array, grid: Grid, radius: Array
) -> tuple[Array, Array]:
    field, sigma = lpt.compute_smoothed_density(modes, spectrum, grid, radius)
    level = jnp.floor(field.ravel() / (sigma * LEVEL_STEP) + LEVELS / 2)
    return jnp.clip(level, 0, LEVELS - 1).astype(jnp.uint8), sigma


def _compute_table_offsets(cells: _CellModel) -> list[Int[Array, " cells"]]:
    """Return the index in the flattened table of each cell's row of masses, for each class."""
    levels = enumerate(cells.levels)
    return [
        (class_index * LEVELS + level.astype(jnp.int32)) * (MASS_STEPS + 1)
        for class_index, level in levels
    ]


def _look_up_count(cells: _CellModel, entry: Int[Array, " cells"]) -> Float[Array, " cells"]:
    log_count = take_rows(cells.log_counts, entry)
    if cells.boost is not None:
        log_count += cells.boost * take_rows(cells.response, entry)
    return jnp.exp(log_count)


@jax.jit
def _compute_mean_counts(cells: _CellModel) -> Float[Array, " cells"]:
    first, *others = (
        _look_up_count(cells, row + MASS_STEPS) for row in _compute_table_offsets(cells)
    )
    return sum(others, first)


@partial(jax.jit, static_argnums=5)
def _sample_halos(
    cells: _CellModel,
    means: Array,
    log_masses: Array,
    streams: UInt32[Array, "3 2"],
    grid: Grid,
    capacity: int,
) -> tuple[Array, ...]:
    """Sample halos as Poisson arrivals, at the mass whose cumulative count is the arrival time."""
    cell, order, time, count = sample_arrivals(means, streams[0], capacity)
    levels, boost = jax.tree.map(
        lambda values: take_rows(values, cell), (cells.levels, cells.boost)
    )
    hosts = cells._replace(levels=levels, boost=boost)

    def select_class() -> tuple[Array, Array]:
        *heavier, row = _compute_table_offsets(hosts)
        remaining, is_assigned = time, jnp.zeros(capacity, bool)
        for start in heavier:
            total = _look_up_count(hosts, start + MASS_STEPS)
            row = jnp.where(~is_assigned & (remaining < total), start, row)
            is_assigned |= remaining < total
            remaining = jnp.where(is_assigned, remaining, remaining - total)
        return row, remaining

    row, remaining = materialize(select_class)

    def bisect_entries(iteration: Array, entry: Array) -> Array:
        midpoint = entry + (MASS_STEPS // 2 >> iteration)
        return jnp.where(_look_up_count(hosts, midpoint) <= remaining, midpoint, entry)

    entry = jax.lax.fori_loop(jnp.int32(0), jnp.int32(np.log2(MASS_STEPS)), bisect_entries, row)
    above, below = _look_up_count(hosts, entry), _look_up_count(hosts, entry + 1)
    fraction = jnp.clip((remaining - above) / jnp.maximum(below - above, 1e-30), 0, 1)
    heaviest, lightest = (
        take_rows(log_masses[:, i], row // (LEVELS * (MASS_STEPS + 1))) for i in (0, -1)
    )
    log_mass = heaviest + (lightest - heaviest) * (entry - row + fraction) / MASS_STEPS

    axes = jnp.arange(3, dtype=jnp.int32)[:, None]
    strides = np.array([grid.shape[1] * grid.shape[2], grid.shape[2], 1], np.int32)[:, None]
    nodes = jax.lax.rem(cell[None] // strides, np.array(grid.shape, np.int32)[:, None])
    offsets = sample_uniform(streams[1], cell[None], 3 * order[None] + axes) - 0.5
    ranks = sample_uniform(streams[2], cell, order) - 0.5
    return log_mass, nodes, offsets, ranks, levels[_ENVIRONMENT_CLASS], count


def _compute_motions(
    modes: Array,
    grid: Grid,
    cosmology: Cosmology,
    z: float,
    nodes: Array,
    offsets: Array,
    count: int,
) -> list[np.ndarray]:
    """Compute displacements in Mpc/h and velocities in km/s, one field in memory at a time."""
    # The fits of Bouchet et al. (1995), for the second-order growth factor and growth rate.
    omega_m = compute_omega_m(cosmology, z)
    growth = np.array([1, 3 / 7 * omega_m ** (-1 / 143)])
    rates = np.array([float(cosmology.growth_rate(z)), 2 * omega_m ** (6 / 11)])
    source, motions = lpt.compute_second_order_source(modes, grid), []
    for factors in (growth, growth * rates * float(cosmology.kms_per_mpch(z))):
        motions.append(np.empty((count, 3), offsets.dtype))
        for axis in range(3):
            field = lpt.compute_flow_component(modes, source, factors, grid, np.array(axis))
            motions[-1][:, axis] = np.asarray(lpt.interpolate_trilinear(field, nodes, offsets))[
                :count
            ]
    return motions
