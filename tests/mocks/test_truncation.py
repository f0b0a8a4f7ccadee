"""An HOD that the halos truncate raises an error, which gives the missing fraction."""

import re

import jax
import numpy as np
import pytest

import jaxmf
from jaxmf.mocks import (
    HOD,
    Halos,
    Particles,
    abundance_match,
    capacity_needed,
    expected_counts,
    fisher_forecast,
    populate,
)

KEY, HALO_COUNT = jax.random.key(0), 30_000
MASSES = 1e11 * ((np.arange(HALO_COUNT) + 0.5) / HALO_COUNT) ** (-1 / 0.9)
POSITIONS = np.random.default_rng(0).uniform(0, 100, (HALO_COUNT, 3))
LOW_MASS_HOD = HOD(log_m_cut=11.8, log_m1=13.5, sigma=0.1, alpha=1.0, kappa=1.0)


def make_halos(min_mass, **options):
    rows = min_mass < MASSES
    box = {"box_size": 100.0, "z": 0.5, "cosmology": jaxmf.cosmology.abacus()}
    return Halos(MASSES[rows], POSITIONS[rows], 0 * POSITIONS[rows], **box, **options)


def count_galaxies(hod, min_mass):
    return float(np.sum(hod.occupation(np.log10(MASSES[min_mass < MASSES]))))


@pytest.mark.parametrize(("log_m_cut", "sigma"), [(11.8, 0.1), (11.97, 0.001), (12.3, 0.3)])
def test_the_error_gives_the_fraction_below_the_lowest_mass(log_m_cut, sigma):
    hod, halos = LOW_MASS_HOD.replace(log_m_cut=log_m_cut, sigma=sigma), make_halos(1e12)
    with pytest.raises(ValueError, match=r"below their lowest mass, 10\^12\.00") as error:
        expected_counts(halos, hod)
    expected = 100 * (1 - count_galaxies(hod, 1e12) / count_galaxies(hod, 0))
    assert float(re.search(r"about (\d+)%", str(error.value))[1]) == pytest.approx(expected, abs=1)
    actual = expected_counts(halos.allow_truncation(), hod).galaxies
    assert actual == pytest.approx(count_galaxies(hod, 1e12), rel=1e-4)


@pytest.mark.long_running
def test_every_entry_point_rejects_a_truncated_hod():
    halos = make_halos(1e12)
    for call in (
        lambda: populate(halos, LOW_MASS_HOD, KEY),
        lambda: capacity_needed(halos, LOW_MASS_HOD),
        lambda: fisher_forecast(halos, lambda g: g.count[None], np.eye(1), LOW_MASS_HOD, KEY),
        lambda: abundance_match(halos, KEY, number_density=3.5e-3, scatter=0.5),
    ):
        with pytest.raises(ValueError, match="below their lowest mass"):
            call()
    count_drawn = jax.jit(lambda hod: populate(halos, hod, KEY, capacity=8192).count)
    assert np.isnan(count_drawn(LOW_MASS_HOD))
    expected = count_galaxies(resolved := LOW_MASS_HOD.replace(log_m_cut=12.3), 0)
    assert abs(count_drawn(resolved) - expected) < 4 * expected**0.5


def test_a_subsample_that_is_too_sparse_raises_an_error():
    hod, count = LOW_MASS_HOD.replace(log_m_cut=12.5), np.sum(MASSES > 1e12)
    with pytest.raises(ValueError, match="more centrals than their subsample has rows"):
        expected_counts(make_halos(1e12, multiplicities=np.full(count, 2.0)), hod)
    particles = Particles(np.arange(count), POSITIONS[:count], 0 * POSITIONS[:count])
    with pytest.raises(ValueError, match="more satellites than they have particles"):
        expected_counts(make_halos(1e12, particles=particles), hod)
