"""Galaxies by subhalo abundance matching, to test fits on mocks that do not follow an HOD."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import special

from jaxmf._backend.arrays import Scalar, as_parameter
from jaxmf._backend.random import as_key, make_numpy_generator
from jaxmf.cosmology import Cosmology
from jaxmf.mocks.distortions import apply_distortions, compute_ap_factors, resolve_los_axis
from jaxmf.mocks.galaxies import Galaxies
from jaxmf.mocks.halos.catalog import Halos
from jaxmf.mocks.halos.profile import compute_nfw_offsets, estimate_concentrations
from jaxmf.mocks.truncation import describe_truncation, extrapolate_halos

# The subhalo mass function is dN / dln(x) = amplitude x^-slope, where x is the ratio of a
# subhalo's peak mass to its host's mass.
_AMPLITUDE, _SLOPE, _MAX_MASS_RATIO = 0.1, 0.9, 0.5
# The increase of the mass proxy with the concentration rank, which mimics ranking by v_max.
_DEX_PER_RANK = 0.3
# Objects more than this many standard deviations of scatter below the threshold are ignored.
_SCATTER_CUTOFF = 4

_apply_distortions_jit = jax.jit(apply_distortions, static_argnums=3)


def abundance_match(
    halos: Halos,
    key: PRNGKeyArray,
    *,
    number_density: Scalar,
    scatter: Scalar = 0.15,
    completeness: Scalar = 1.0,
    los: str | None = None,
    fiducial: Cosmology | None = None,
) -> Galaxies:
    """Assign a galaxy to each of the highest-ranking halos and subhalos. Call it outside `jit`.

    Subhalos are drawn from a power law in peak mass, and follow their host's NFW profile. Objects
    are ranked by a mass proxy, which is higher for concentrated halos.

    Parameters
    ----------
    halos
        The host halos, which must fill their box.
    key
        The JAX random key for the subhalos, the scatter and the downsampling.
    number_density
        The density of the result, in (h/Mpc)^3 of the returned box.
    scatter
        The standard deviation of the Gaussian noise in the mass proxy, in dex.
    completeness
        The fraction of the matched galaxies that is kept at random, to leave `number_density`.
    los
        ``"x"``, ``"y"`` or ``"z"`` for redshift space along that axis, or None for real space.
    fiducial
        The cosmology of the Alcock-Paczynski distortion, as for `populate`. None applies none.
    """
    density = float(as_parameter(number_density, "number_density", 1e-12, 1e3))
    scatter = float(as_parameter(scatter, "scatter", 0, 1))
    completeness = float(as_parameter(completeness, "completeness", 1e-6, 1))
    halos.require_whole_box("abundance_match")
    rng, axis = make_numpy_generator(as_key(key)), resolve_los_axis(los, fiducial)
    ap_factors = compute_ap_factors(halos, axis, fiducial)
    galaxy_count = round(density * float(np.prod(ap_factors * halos.box_size)))
    if not 0 < (match_count := round(galaxy_count / completeness)) <= len(halos):
        raise ValueError(
            f"number_density={density:g} and completeness={completeness:g} require "
            f"{match_count:,} galaxies, which cannot be matched to {len(halos):,} halos"
        )
    rows = jax.tree.map(lambda column: np.asarray(column)[: len(halos)], halos.rows)
    threshold = np.partition(rows.log_masses, -match_count)[-match_count]
    log_m_min = threshold - _SCATTER_CUTOFF * scatter - _DEX_PER_RANK / 2
    centrals = np.flatnonzero(rows.log_masses >= log_m_min)

    # Subhalos are uniform in x^-slope, so their mean number is proportional to its range.
    min_power = _MAX_MASS_RATIO**-_SLOPE
    power_ranges = 10 ** (_SLOPE * (rows.log_masses[centrals] - log_m_min)) - min_power
    subhalo_counts = rng.poisson(_AMPLITUDE / _SLOPE * np.maximum(power_ranges, 0))
    powers = min_power + np.repeat(power_ranges, subhalo_counts) * rng.random(subhalo_counts.sum())
    hosts = np.concatenate([centrals, np.repeat(centrals, subhalo_counts)])
    ranks = rows.concentration_ranks
    rank_offsets = np.zeros(len(centrals)) if ranks is None else _DEX_PER_RANK * ranks[centrals]
    proxies = rows.log_masses[hosts] + np.concatenate([rank_offsets, -np.log10(powers) / _SLOPE])
    proxies = proxies + rng.normal(0, scatter, len(hosts))
    matched = np.argpartition(proxies, -match_count)[-match_count:]
    multiplicities = rows.multiplicities[hosts[matched]]
    _require_complete(halos, proxies[matched].min(), scatter, multiplicities)
    selected = np.sort(rng.choice(matched, galaxy_count, replace=False))

    is_central = selected < len(centrals)
    host_rows = jax.tree.map(lambda column: column[hosts[selected]], rows)
    concentrations = host_rows.concentrations
    if concentrations is None:
        concentrations = estimate_concentrations(
            host_rows.log_masses, host_rows.concentration_ranks, float(halos.z)
        )
    uniforms = jnp.asarray(rng.uniform(1e-6, 1, (3, galaxy_count)))
    offsets = np.asarray(jax.jit(compute_nfw_offsets)(uniforms, concentrations))
    positions = host_rows.positions + (~is_central * host_rows.radii)[:, None] * offsets
    dispersions = (~is_central * host_rows.dispersions)[:, None]
    velocities = host_rows.velocities + rng.normal(size=(galaxy_count, 3)) * dispersions
    positions, origin, box_size = _apply_distortions_jit(
        positions, velocities, halos, axis, ap_factors
    )
    return Galaxies(
        positions=positions,
        weights=np.ones(galaxy_count, positions.dtype),
        velocities=velocities.astype(positions.dtype),
        hosts=hosts[selected].astype(np.int32),
        is_central=is_central,
        box_size=box_size,
        origin=origin,
        available_density=jnp.asarray(density / completeness),
        reached_density=jnp.asarray(True),
        z=halos.z,
        cosmology=halos.cosmology,
        seed=rng.integers(2**32, size=2, dtype=np.uint32),
        distorted=axis is not None,
        los=None if axis is None else "xyz"[axis],
        checks=not halos.fills_box,
        approximate=halos.approximate,
    )


def _require_complete(
    halos: Halos, threshold: float, scatter: float, multiplicities: Float[np.ndarray, " matched"]
) -> None:
    """Raise `ValueError` if halos that the catalogue lacks would rank above `threshold`."""
    log_masses, counts = map(np.asarray, extrapolate_halos(halos.mass_limit))
    has_ranks = halos.rows.concentration_ranks is not None
    proxy_std = max(np.hypot(scatter, has_ranks * _DEX_PER_RANK / np.sqrt(12)), 1e-6)
    below_limit = counts @ special.ndtr((log_masses - threshold) / proxy_std)
    missing = np.array([below_limit, np.maximum(multiplicities - 1, 0).sum(), 0])
    fractions = missing / (len(multiplicities) + missing.sum())
    if missing.sum() >= 1 and fractions.sum() > halos.max_missing_fraction:
        raise ValueError(describe_truncation("this abundance match", fractions, halos.mass_limit))
