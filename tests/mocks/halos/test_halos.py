"""Halo catalogues: ranks, readers, files and input validation."""

import shutil
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
from astropy.table import Table
from helpers import DATA_DIRECTORY

import jaxmf
from jaxmf.cosmology import abacus
from jaxmf.mocks import (
    HOD,
    Draws,
    Halos,
    Particles,
    expected_counts,
    populate,
    read_compaso,
    read_halos,
    read_prepared,
)
from jaxmf.mocks.halos import compaso
from jaxmf.mocks.halos.compaso import _sample_particles
from jaxmf.mocks.halos.ranks import rank_in_mass_bins, sum_neighbour_masses

KEY, BOX = jax.random.key(0), {"box_size": 32.0, "z": 0.5, "cosmology": abacus()}
MINI_LRG = HOD(log_m_cut=13.3, log_m1=14.3, sigma=0.3, alpha=1.0, kappa=0.4, f_ic=0.97)
SNAPSHOT, PREPARED = "Mini_N64_L32/halos/z0.000", "ref_hod/Mini_N64_L32/z0.000"


def make_columns(count=400):
    rng = np.random.default_rng(2)
    phase_space = rng.uniform(-16, 16, (count, 3)), rng.normal(0, 300, (count, 3))
    return [
        column.astype(np.float32) for column in (10 ** rng.uniform(12, 12.5, count), *phase_space)
    ]


def sum_masses_brute_force(centres, radii, positions, masses):
    distances = np.linalg.norm((centres[:, None] - positions[None] + 16) % 32 - 16, axis=2)
    return ((distances > radii[:, None]) & (distances <= 10)) @ masses


@pytest.fixture
def abacus_data(reference_data):
    pytest.importorskip("abacusnbody")
    return reference_data / "data/halos"


def test_ranks_are_uniform_within_each_mass_bin():
    log_masses = np.array([12.01, 12.02, 12.03, 13.0, 10.5, 10.5, 15.9, 15.9, 14.01, 14.01, 14.01])
    values = np.array([5.0, 1, 3, 7, 1, 2, 1, 2, 0, 0, 9])
    expected = [0.5, -0.5, 0, 0, 0, 0, 0, 0, -0.25, -0.25, 0.5]
    np.testing.assert_array_equal(rank_in_mass_bins(values, log_masses), expected)


def test_environments_are_the_same_in_slabs_as_in_the_whole_box(rng):
    masses, positions, velocities = make_columns()
    radii, box = rng.uniform(0.1, 4, len(masses)).astype(np.float32), np.full(3, 32.0)
    expected = sum_masses_brute_force(positions, radii, positions, masses)
    slabs = (positions[:, 0] + 16) // 4
    slab_columns = [(positions[slabs == slab], masses[slabs == slab]) for slab in range(8)]
    actual = sum(
        sum_neighbour_masses(positions, radii, *columns, box, 10.0) for columns in slab_columns
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    halos = Halos(masses, positions, velocities, radii=radii, **BOX).with_environments()
    ranks = rank_in_mass_bins(expected, np.log10(masses))
    np.testing.assert_array_equal(np.asarray(halos.rows.environment_ranks)[:400], ranks)


def test_prepared_files_reproduce_the_lrgs_of_abacushods_test(abacus_data):
    halos = read_prepared(abacus_data / PREPARED, abacus_data / SNAPSHOT)
    galaxies = populate(halos, MINI_LRG, halos.draws, los="z").drawn()
    reference = Table.read(abacus_data / PREPARED / "galaxies_rsd/LRGs.dat", format="ascii.ecsv")
    actual = np.hstack([galaxies.positions, galaxies.velocities]).T
    np.testing.assert_allclose(
        actual, [reference[name] for name in reference.colnames[:6]], atol=1e-5
    )
    np.testing.assert_allclose(halos.masses[galaxies.hosts], reference["mass"], rtol=3e-6)


def test_ambiguous_or_truncated_prepared_files_raise_an_error(abacus_data, tmp_path):
    directory = Path(
        shutil.copytree(abacus_data / PREPARED, tmp_path / "z", copy_function=shutil.copyfile)
    )
    directory.chmod(0o755)
    first = next(directory.glob("halos_xcom_1_*"))
    shutil.copy(first, directory / first.name.replace("600", "601"))
    with pytest.raises(ValueError, match=r"seed600.*seed601"):
        read_prepared(directory, abacus_data / SNAPSHOT)
    assert len(read_prepared(directory, abacus_data / SNAPSHOT, pattern="*seed600*")) == 355
    first.write_bytes(first.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"cannot read .*halos_xcom_1"):
        read_prepared(directory, abacus_data / SNAPSHOT, pattern="*seed600*")
    with pytest.raises(ValueError, match="has no halo_info"):
        read_compaso(directory, KEY)


@pytest.mark.long_running
def test_compaso_halos_match_prepared_halos_and_can_be_populated(abacus_data):
    from abacusnbody.data.compaso_halo_catalog import CompaSOHaloCatalog

    halos = read_compaso(abacus_data / SNAPSHOT, KEY)
    prepared = read_prepared(abacus_data / PREPARED, abacus_data / SNAPSHOT)
    np.testing.assert_allclose(*(expected_counts(h, MINI_LRG) for h in (halos, prepared)), 1e-4)
    assert halos.multiplicities.sum() == pytest.approx(prepared.multiplicities.sum(), rel=0.1)
    assert halos.cosmology.matter_fraction == pytest.approx(abacus().matter_fraction, rel=1e-5)

    all_halos = CompaSOHaloCatalog(abacus_data / SNAPSHOT, fields=["N", "x_L2com"]).halos
    radii, ranks = (np.asarray(rows)[: len(halos)] for rows in halos.rows[5::4])
    neighbour_masses = sum_masses_brute_force(
        halos.positions, radii, np.array(all_halos["x_L2com"]), np.array(all_halos["N"])
    )
    np.testing.assert_array_equal(
        ranks, rank_in_mass_bins(neighbour_masses, np.log10(halos.masses))
    )

    hod = MINI_LRG.replace(log_m_cut=12, log_m1=13, b_cen=-0.1)
    mock = populate(halos.allow_truncation(), hod, KEY).drawn()
    offsets = (mock.positions - halos.positions[mock.hosts] + 16) % 32 - 16
    scaled_radii = np.linalg.norm(offsets, axis=1) / radii[mock.hosts]
    assert (~mock.is_central).sum() > 20
    assert 0.1 < np.median(scaled_radii[~mock.is_central]) < 0.7
    assert scaled_radii.max() < 3


@pytest.mark.parametrize("name", ["c000", "c009", "c010", "c019", "c020", "c131"])
def test_headers_give_abacussummits_cosmologies(abacus_data, monkeypatch, name):
    """The snapshot gets the header that abacusutils distributes for the cosmology."""
    from abacusnbody.metadata import get_meta

    header = get_meta(f"AbacusSummit_base_{name}_ph000", 0.5)
    box = compaso._read_header(abacus_data / SNAPSHOT)
    header |= {key: box[key] for key in ("BoxSizeHMpc", "ParticleMassHMsun")}
    monkeypatch.setattr(compaso, "_read_header", lambda _: header)
    actual = read_prepared(abacus_data / PREPARED, abacus_data / SNAPSHOT).cosmology
    for key in ("n_ncdm", "n_eff", "omega_ncdm", "omega_cdm", "h", "n_s", "alpha_s", "w0", "wa"):
        # Omega_Smooth has three significant digits.
        expected = pytest.approx(getattr(abacus(name), key), rel=1e-4, abs=1e-6)
        assert getattr(actual, key) == expected, key


@pytest.mark.parametrize(("omega_smooth", "n_ncdm"), [(0.00142, 1), (0.0, 0)])
def test_a_header_without_neutrino_counts_has_the_standard_n_eff(
    abacus_data, monkeypatch, omega_smooth, n_ncdm
):
    header = compaso._read_header(abacus_data / SNAPSHOT) | {"Omega_Smooth": omega_smooth}
    monkeypatch.setattr(compaso, "_read_header", lambda _: header)
    options = {"particles": False, "environment_radius": None}
    cosmology = read_compaso(abacus_data / SNAPSHOT, KEY, **options).cosmology
    assert (cosmology.n_ncdm, cosmology.n_eff) == (n_ncdm, pytest.approx(3.046))


@pytest.mark.parametrize(("particles", "cleaned"), [(True, True), (False, True), (True, False)])
def test_the_listed_files_are_those_that_abacusutils_opens(
    abacus_data, monkeypatch, particles, cleaned
):
    import asdf

    opened, open_asdf = set(), asdf.open
    monkeypatch.setattr(asdf, "open", lambda path, **kw: opened.add(path) or open_asdf(path, **kw))
    options = {"particles": particles, "cleaned": cleaned}
    read_compaso(abacus_data / SNAPSHOT, KEY, environment_radius=None, **options)
    assert set(compaso.list_snapshot_files(abacus_data / SNAPSHOT, **options)) == opened


def test_particles_are_sampled_uniformly_without_replacement(rng):
    halos = {"N": np.tile([5, 300, 900], 500), "npoutA": np.tile([4, 8, 3], 500)}
    halos["npstartA"] = np.cumsum(halos["npoutA"]) - halos["npoutA"]
    hosts, rows = _sample_particles(halos, 1e11, rng)
    np.testing.assert_array_equal(np.bincount(hosts), np.tile([0, 5, 3], 500))
    assert len(set(rows)) == len(rows)
    frequencies = np.bincount(rows % 15) / 500
    np.testing.assert_allclose(frequencies, [0] * 4 + [5 / 8] * 8 + [1] * 3, atol=0.09)


def make_small_halos():
    _, positions, velocities = make_columns(3)
    particles = Particles([2, 0], positions[[2, 0]] + 0.1, velocities[:2])
    draws = Draws([0.1, 0.2, 0.3], [0.01, 0.9], velocities / 2)
    columns = {"multiplicities": [1, 2, 1], "environment_ranks": [-0.5, 0, 0.5], "draws": draws}
    return Halos(*make_columns(3), particles=particles, approximate=True, **columns, **BOX)


def test_saved_halos_and_galaxies_round_trip(tmp_path):
    halos = make_small_halos()
    halos.save(tmp_path / "halos.h5")
    for path in (tmp_path / "halos.h5", DATA_DIRECTORY / "halos_v1.h5"):
        loaded = Halos.load(path)
        assert "3 approximate halos" in str(loaded)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), loaded, halos)

    hod = MINI_LRG.replace(log_m_cut=11)
    galaxies = populate(halos.allow_truncation(), hod, halos.draws, los="z")
    galaxies.save(tmp_path / "galaxies.h5")
    for path in (tmp_path / "galaxies.h5", DATA_DIRECTORY / "galaxies_v1.h5"):
        np.testing.assert_allclose(
            jaxmf.read_catalog(path).positions, galaxies.drawn().positions, 1e-5
        )
        with h5py.File(path) as file:
            assert file.attrs["approximate"]


def test_a_text_table_gives_its_host_halos(tmp_path):
    masses, positions, velocities = make_columns(5)
    rows = np.column_stack([[-1, -1, 7, -1, -1], velocities, positions, masses])
    np.savetxt(tmp_path / "halos.csv", rows, delimiter=";", header="PID;VX;VY;VZ;X;Y;Z;Mass")
    halos = read_halos(tmp_path / "halos.csv", **BOX)
    np.testing.assert_allclose(halos.masses, masses[[0, 1, 3, 4]], rtol=3e-6)
    np.testing.assert_array_equal(halos.velocities, velocities[[0, 1, 3, 4]])
    np.testing.assert_array_equal(halos.origin, -16)


@pytest.mark.parametrize(
    ("column", "change", "message"),
    [
        (0, np.log10, r"masses, in Msun/h, must lie from 1e\+07"),
        (0, lambda masses: masses[:0], "there must be from 1"),
        (1, lambda positions: 1000 * positions, "check the units and the box size"),
        (1, lambda positions: positions / 32, "check the units and the box size"),
        (1, np.transpose, r"shape \(2000, 3\), not \(3, 2000\)"),
        (2, lambda velocities: velocities * 1e3, "in km/s"),
        (2, lambda v: np.where(np.arange(2000)[:, None] == 7, np.nan, v), "row 7"),
    ],
)
def test_invalid_halo_columns_raise_a_descriptive_error(column, change, message):
    columns = make_columns(2000)
    columns[column] = change(columns[column])
    with pytest.raises(ValueError, match=message):
        Halos(*columns, **BOX)
