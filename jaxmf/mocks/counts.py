"""The expected galaxy counts of an HOD, as exact and differentiable sums over the halos."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import AnyArray, fill_nan_if_invalid, is_concretely_false, is_traced
from jaxmf._backend.loops import find_nearest_divisor
from jaxmf._backend.tuning import get_tuning
from jaxmf.mocks.halos.catalog import HaloRows, Halos
from jaxmf.mocks.hod.base import RANK_COLUMNS, AbstractHOD, format_parameters, get_default_free
from jaxmf.mocks.truncation import count_galaxies_below, describe_truncation


class ExpectedCounts(NamedTuple):
    """The means of a mock over all random keys of `populate`, before any downsampling.

    Attributes
    ----------
    centrals, satellites
        The numbers of central and of satellite galaxies in the box.
    number_density
        The density of all galaxies in (h/Mpc)^3. It is NaN for halos that fill only a part of
        their box.
    mean_mass
        The mean mass of a galaxy's host halo, in Msun/h.
    """

    centrals: Float[Array, "*batch"]
    satellites: Float[Array, "*batch"]
    number_density: Float[Array, "*batch"]
    mean_mass: Float[Array, "*batch"]

    @property
    def galaxies(self) -> Float[Array, "*batch"]:
        """The total number of centrals and satellites."""
        return self.centrals + self.satellites

    @property
    def satellite_fraction(self) -> Float[Array, "*batch"]:
        """The fraction of the galaxies that are satellites."""
        return self.satellites / self.galaxies


def expected_counts(halos: Halos, hod: AbstractHOD) -> ExpectedCounts:
    """Compute the mean numbers of galaxies, their density and their mean host mass.

    The results have no sampling noise, are smooth in the HOD's parameters, and work under `jit`,
    `vmap` and `grad`.

    Parameters
    ----------
    halos
        The host halos.
    hod
        A single HOD; use `jax.vmap` for a batch. If it loses over 2% of its galaxies to the halos'
        limits, that is an error, or NaN under `jit`; see `Halos.allow_truncation`.
    """
    require_compatible(halos, hod)
    counts = compute_counts_unchecked(halos, hod)
    if is_concretely_false(~jnp.isnan(jax.lax.stop_gradient(counts.centrals))):
        require_complete(halos, hod)
    return counts


def require_complete(halos: Halos, hod: AbstractHOD) -> None:
    """Raise `ValueError` if the halos lack more than `max_missing_fraction` of the galaxies."""
    halos, hod = jax.lax.stop_gradient((halos, hod))
    fractions = np.asarray(_sum_over_halos(halos, hod)[1])
    subject = f"the HOD with {format_parameters(hod, get_default_free(hod))}"
    if np.isnan(fractions).any():
        raise ValueError(f"{subject} has a negative, infinite or NaN occupation at some halo mass")
    if fractions.sum() > halos.max_missing_fraction:
        raise ValueError(describe_truncation(subject, fractions, halos.mass_limit))


def require_compatible(halos: Halos, hod: AbstractHOD) -> None:
    """Raise an error unless `hod` is a single valid HOD whose columns `halos` has."""
    if not isinstance(halos, Halos) or not isinstance(hod, AbstractHOD):
        raise TypeError(
            f"halos and hod must be Halos and an AbstractHOD, not {type(halos).__name__} and "
            f"{type(hod).__name__}"
        )
    if hod.batch_shape:
        raise ValueError(
            f"hod is a batch of HODs of shape {hod.batch_shape}; use jax.vmap, or select one with "
            "hod[i]"
        )
    require_ranks(halos.rows, hod)


def require_ranks(rows: HaloRows, hod: AbstractHOD) -> None:
    """Check the concrete parameters of an HOD or a batch against their limits and the columns."""
    if not is_traced(hod):
        hod.replace()  # validates the values, which an optimiser may have updated
    for column, names in hod.rank_parameters.items():
        if getattr(rows, column) is not None:
            continue
        nonzero = [n for n in names if is_concretely_false((getattr(hod, n) == 0).all())]
        if nonzero or not names:
            subject = nonzero[0] if nonzero else type(hod).__name__
            raise ValueError(f"{subject} needs halos with {column}; {RANK_COLUMNS[column]}")


def is_valid_for_halos(rows: HaloRows, hod: AbstractHOD) -> Bool[Array, ""]:
    """Return whether `require_ranks` would pass, for parameters that may be traced."""
    is_valid = hod.in_range()
    for column in hod.rank_parameters:
        if getattr(rows, column) is None:
            is_valid &= jnp.logical_not(hod.needs_column(column))
    return is_valid


def compute_mean_counts(
    rows: HaloRows, hod: AbstractHOD
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """Return each row's mean centrals and satellites, at most one per halo and per particle."""
    return _clip_to_rows(rows, *_compute_occupation(rows, hod))


def _compute_occupation(rows: HaloRows, hod: AbstractHOD) -> tuple[Array, Array]:
    ranks = (0.0 if (rank := getattr(rows, column)) is None else rank for column in RANK_COLUMNS)
    # A negative mean would lower the expected counts but not the drawn ones.
    centrals, satellites = (
        jnp.where(mean < 0, jnp.nan, mean) for mean in hod.occupation(rows.log_masses, *ranks)
    )
    return centrals * rows.multiplicities, satellites * rows.multiplicities


def _clip_to_rows(rows: HaloRows, centrals: Array, satellites: Array) -> tuple[Array, Array]:
    if rows.particle_counts is not None:
        satellites = _clip_above(satellites, rows.particle_counts)
    return _clip_above(centrals, 1.0), satellites


def _clip_above(values: Array, limit: AnyArray | float) -> Array:
    # `minimum` would halve the gradient at a tie, and f_ic = 1 gives a tie in all massive halos.
    return jnp.where(values > limit, limit, values)


def compute_counts_unchecked(halos: Halos, hod: AbstractHOD) -> ExpectedCounts:
    """Compute `expected_counts` without raising errors. An invalid or truncated HOD gives NaN."""
    return _sum_over_halos(halos, hod)[0]


@jax.jit
def _sum_over_halos(halos: Halos, hod: AbstractHOD) -> tuple[ExpectedCounts, Float[Array, "3"]]:
    """Return the counts, and the missing fractions that `describe_truncation` takes."""

    @jax.checkpoint
    def sum_chunk(rows: HaloRows) -> tuple[Array, ...]:
        occupation = _compute_occupation(rows, hod)
        centrals, satellites = _clip_to_rows(rows, *occupation)
        masses = jnp.exp(math.log(10) * (rows.log_masses - 13))
        # An occupation above 1 per halo, as from f_ic > 1, does not count as missing centrals.
        missing_centrals = jnp.maximum(jnp.minimum(occupation[0], rows.multiplicities) - 1, 0)
        terms = centrals, satellites, (centrals + satellites) * masses
        missing = jax.lax.stop_gradient((missing_centrals, occupation[1] - satellites))
        return tuple(term.sum() for term in (*terms, *missing))

    # Chunks keep the memory of a gradient, or of a batch of HODs, independent of the halo count.
    chunk_size = find_nearest_divisor(len(halos.rows.log_masses), get_tuning().halos_per_step)
    chunks = jax.tree.map(lambda rows: rows.reshape(-1, chunk_size, *rows.shape[1:]), halos.rows)
    totals = [values.sum() for values in jax.lax.map(sum_chunk, chunks)]
    below_limit = count_galaxies_below(*jax.lax.stop_gradient((halos.mass_limit, hod)))
    missing = jnp.stack([below_limit, *totals[3:]])
    # Less than one missing galaxy is accepted, however small the total is.
    fractions = jnp.where(missing.sum() < 1, 0, missing / (totals[0] + totals[1] + missing.sum()))
    # A NaN occupation must give NaN fractions, but XLA's `minimum` and `maximum` may drop a NaN.
    fractions = jnp.where(jnp.isnan(totals[0] + totals[1]), jnp.nan, fractions)
    fractions = jax.lax.stop_gradient(fractions)
    is_valid = is_valid_for_halos(halos.rows, hod) & (fractions.sum() <= halos.max_missing_fraction)
    centrals, satellites, mass = (fill_nan_if_invalid(is_valid, total) for total in totals[:3])
    galaxies = centrals + satellites
    mean_mass = 1e13 * (mass / jnp.where(galaxies == 0, 1, galaxies))
    volume = jnp.prod(halos.box_size) if halos.fills_box else jnp.nan
    return ExpectedCounts(centrals, satellites, galaxies / volume, mean_mass), fractions
