"""Each halo source resolves its options, loads its halos and checks them."""

import jax
import numpy as np
import pytest

from jaxmf.cosmology import abacus
from jaxmf.mocks import HOD, Halos
from jaxmf.mocks.halos.cosmologies import build_cosmology, get_abacus_parameters
from jaxmf.mocks.halos.sources import HALO_SOURCES, InputPath

KEY, PARAMETERS = jax.random.key(0), get_abacus_parameters("c000")
LRG = HOD(log_m_cut=12.8, log_m1=13.9, sigma=0.25, alpha=1.1, kappa=1.0)


def make_source(name, path, hods=LRG, z=0.5):
    options = HALO_SOURCES[name].resolve_options({}, hods)
    return HALO_SOURCES[name](PARAMETERS, z, 32.0, options, InputPath(path, path.stat().st_size))


@pytest.fixture
def table(rng):
    return np.column_stack([10 ** rng.uniform(12, 13, 400), rng.uniform(0, 32, (400, 6))])


@pytest.mark.parametrize(
    ("name", "hods", "expected"),
    [
        ("approximate", LRG.replace(b_cen=0.1), {"cell_size": 8.0, "log_m_min": 12.0}),
        ("abacus", LRG.replace(a_cen=0.1), {"environments": False}),
        ("table", LRG.replace(b_cen=0.1, b_sat=-0.1), {"environments": True}),
        ("saved", LRG.replace(b_sat=[0, 0.1]), {"environments": True}),
    ],
)
def test_resolved_options_are_those_in_existing_cache_keys(name, hods, expected):
    assert HALO_SOURCES[name].resolve_options({}, hods) == expected


def test_a_table_gets_environment_ranks_only_if_the_hod_needs_them(table, tmp_path):
    np.savetxt(path := tmp_path / "halos.txt", table, header="mass x y z vx vy vz")
    source = make_source("table", path)
    assert not source.is_approximate()
    assert source.load(KEY).rows.environment_ranks is None
    halos = make_source("table", path, LRG.replace(b_cen=0.1)).load(KEY)
    assert np.any(halos.rows.environment_ranks)
    np.testing.assert_allclose(halos.masses, table[:, 0], rtol=3e-6)


def test_saved_halos_must_match_the_configuration(table, tmp_path):
    box = {"box_size": 32.0, "z": 0.5, "cosmology": abacus(), "approximate": True}
    Halos(table[:, 0], table[:, 1:4], table[:, 4:], **box).save(path := tmp_path / "halos.h5")
    assert make_source("saved", path).is_approximate()
    assert len(make_source("saved", path).load(KEY)) == 400
    with pytest.raises(ValueError, match=r"has z = 0\.5, but the configuration says 0\.8"):
        make_source("saved", path, z=0.8).load(KEY)


@pytest.mark.parametrize(("name", "n_ncdm"), [("c009", 0), ("c000", 1), ("c019", 2)])
def test_a_configured_cosmology_keeps_its_massive_neutrinos(name, n_ncdm):
    cosmology = build_cosmology(get_abacus_parameters(name))
    assert (cosmology.n_ncdm, cosmology.n_ur) == (n_ncdm, pytest.approx(abacus(name).n_ur))
