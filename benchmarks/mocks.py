"""Fast mocks with roughly the clustering of CMASS, on all scales and in redshift space."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.fft import next_fast_len

DENSITY = 2.4e-4  # (h/Mpc)^3
_CELL_SIZE = 6.0  # Mpc/h
_GROWTH_OVER_BIAS = 0.38
_SATELLITES_PER_HOST = 0.12
_HALO_RADIUS, _HOST_DISPERSION, _SATELLITE_DISPERSION = 0.6, 2.0, 5.0  # Mpc/h
_DISTANCES = (1200.0, 1500.0)  # redshifts 0.45 to 0.58


def _evaluate_power(k: jax.Array) -> jax.Array:
    """Return a power spectrum with a broad peak and baryon acoustic oscillations."""
    oscillations = 1 + 0.08 * jnp.sin(105 * k) * jnp.exp(-((k / 0.2) ** 2)) * k / (k + 0.02)
    return 6.5e6 * k / (1 + (k / 0.02) ** 2) ** 1.26 * oscillations


@partial(jax.jit, static_argnums=1)
def _generate_fields(key: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, list[jax.Array]]:
    """Return a lognormal density of mean 1, and the linear displacements along each axis."""
    fft = (jnp.fft.fftfreq, jnp.fft.fftfreq, jnp.fft.rfftfreq)
    k = jnp.ix_(*(2 * np.pi * f(side, _CELL_SIZE) for f, side in zip(fft, shape, strict=True)))
    k_squared = jnp.maximum(sum(component**2 for component in k), 1e-12)
    xi = jnp.fft.irfftn(_evaluate_power(jnp.sqrt(k_squared)), shape) / _CELL_SIZE**3
    amplitude = jnp.sqrt(jnp.maximum(jnp.fft.rfftn(jnp.log1p(xi)).real, 0)).at[0, 0, 0].set(0)
    modes = jnp.fft.rfftn(jax.random.normal(key, shape)) * amplitude
    density = jnp.exp(jnp.fft.irfftn(modes, shape) - jnp.log1p(xi[0, 0, 0]) / 2)
    shifts = [
        jnp.fft.irfftn(1j * _GROWTH_OVER_BIAS * component / k_squared * modes, shape)
        for component in k
    ]
    return density, shifts


def _generate_galaxies(seed: int, sides: np.ndarray, density: float) -> tuple[np.ndarray, ...]:
    """Return real-space positions, and their coherent and random line-of-sight displacements."""
    rng = np.random.default_rng(seed)
    shape = tuple(np.rint(sides / _CELL_SIZE).astype(int).tolist())
    fields = jax.device_get(_generate_fields(jax.random.key(seed), shape))
    field, shifts = jax.tree.map(np.ravel, fields)
    expected = np.cumsum(field, dtype=float) * _CELL_SIZE**3 * density / (1 + _SATELLITES_PER_HOST)
    draws = np.sort(rng.uniform(0, expected[-1], rng.poisson(expected[-1])))
    host_cells, host_count = np.searchsorted(expected, draws), len(draws)
    # The offsets are Gaussian, because uniform offsets would imprint the lattice on xi.
    offsets = rng.normal(0, 0.42, (host_count, 3))
    hosts = _CELL_SIZE * (np.stack(np.unravel_index(host_cells, shape), axis=1) + offsets)
    # Only every tenth host has satellites.
    satellite_count = rng.poisson(_SATELLITES_PER_HOST * host_count)
    host_indices = 10 * rng.integers(host_count // 10, size=satellite_count)
    satellites = hosts[host_indices] + rng.normal(0, _HALO_RADIUS, (satellite_count, 3))
    host_shifts = rng.normal(0, _HOST_DISPERSION, host_count)
    virial_shifts = rng.normal(0, _SATELLITE_DISPERSION, satellite_count)
    random = np.append(host_shifts, host_shifts[host_indices] + virial_shifts)
    cells = np.append(host_cells, host_cells[host_indices])
    coherent = np.stack([shift[cells] for shift in shifts], axis=1)
    return np.concatenate([hosts, satellites]), coherent, random


def make_box_mock(seed: int, side: float = 1200.0, density: float = DENSITY) -> np.ndarray:
    """Return a periodic box with redshift-space distortions along z, in random row order."""
    positions, coherent, random = _generate_galaxies(seed, np.full(3, side), density)
    positions[:, 2] += coherent[:, 2] + random
    positions = np.random.default_rng(seed).permutation(positions % side)
    return positions.astype(np.float32) % np.float32(side)


def _is_in_survey(positions: np.ndarray) -> np.ndarray:
    """Select a cap like CMASS North: 6,900 square degrees without its holes, 1.1 (Gpc/h)^3."""
    distance = np.linalg.norm(positions, axis=1)
    ra = np.rad2deg(np.arctan2(positions[:, 1], positions[:, 0]))
    dec = np.rad2deg(np.arcsin(positions[:, 2] / distance))
    in_hole = (ra % 3 < 0.7) & (dec % 3 < 0.7)
    on_sky = (np.abs(ra) < 69) & (dec > -3) & (dec < 60) & ~in_hole
    return on_sky & (distance > _DISTANCES[0]) & (distance < _DISTANCES[1])


_LOWER_CORNER, _UPPER_CORNER = np.array([150.0, -1450, -150]), np.array([1550.0, 1450, 1350])


def make_survey_mock(seed: int) -> np.ndarray:
    """Return the galaxies of the cap, each displaced along its own line of sight."""
    sides = _CELL_SIZE * np.array(
        [next_fast_len(int(n)) for n in (_UPPER_CORNER - _LOWER_CORNER) / _CELL_SIZE]
    )
    positions, coherent, random = _generate_galaxies(seed, sides, DENSITY)
    positions += _LOWER_CORNER
    los = positions / np.linalg.norm(positions, axis=1, keepdims=True)
    positions += los * (np.sum(coherent * los, axis=1) + random)[:, None]
    return np.random.default_rng(seed).permutation(positions[_is_in_survey(positions)]).astype("f4")


def make_survey_randoms(density_ratio: float = 10, seed: int = 10**6) -> np.ndarray:
    """Return uniform points in the cap, at `density_ratio` times the density of the galaxies."""
    count = round(density_ratio * DENSITY * np.prod(_UPPER_CORNER - _LOWER_CORNER))
    positions = np.random.default_rng(seed).uniform(_LOWER_CORNER, _UPPER_CORNER, (count, 3))
    return positions[_is_in_survey(positions)].astype(np.float32)
