"""Positions that do not fill their periodic box are rejected, and valid ones are accepted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmf
from jaxmf import Catalog
from jaxmf.fields import box_validation
from jaxmf.fields.box_validation import find_box_error, is_valid_in_box
from jaxmf.mocks import HOD, Halos, abundance_match, expected_counts, populate
from jaxmf.pipeline import MeasureSettings, measure_files

SIDE = 250.0
SIDES, GRID = np.full(3, SIDE), jaxmf.Grid(10, SIDE)
BOX = jaxmf.Box(GRID, 50.0)
POSITIONS = np.random.default_rng(0).uniform(0, SIDE, (30_000, 3)).astype(np.float32)
INVALID_CASES = {
    "Mpc": (POSITIONS / 0.6736, "1.48 times the box"),
    "multiplied by h": (POSITIONS * 0.6736, "0.674 times the box"),
    "box lengths": (POSITIONS / SIDE - 0.5, "0.004 times the box"),
    "slab": (POSITIONS[abs(POSITIONS[:, 1] - 90) > 4], "a slab .* thick in y"),
    "column": (POSITIONS[(POSITIONS[:, :2] < 200).any(axis=1)], "46.9 x 46.9 x 250"),
    "corner": (POSITIONS[(POSITIONS < 195).any(axis=1)], "46.9 x 46.9 x 46.9"),
    "wedge": (POSITIONS[POSITIONS[:, 0] > POSITIONS[:, 1]], "a sub-volume"),
    "padding": (np.pad(POSITIONS, ((0, 1000), (0, 0))), "a mock's padding"),
}
measure_under_jit = jax.jit(lambda catalog: BOX(catalog))


@pytest.mark.parametrize(("positions", "message"), INVALID_CASES.values(), ids=INVALID_CASES)
def test_every_entry_point_rejects_positions_that_do_not_fill_the_box(positions, message, tmp_path):
    np.save(path := tmp_path / "box.npy", positions)
    statistic = jaxmf.MinkowskiStatistic(BOX, [0.0])
    for call in (
        lambda: jaxmf.density_contrast(positions, GRID, 50.0),
        lambda: jaxmf.power_multipoles(positions, GRID, [0.03, 0.06]),
        lambda: jaxmf.correlation_multipoles(positions, [1, 2], box_size=SIDE),
        lambda: jaxmf.Snapshot(positions, 0 * positions, box_size=SIDE, cosmology=None),
        lambda: measure_files([path], MeasureSettings(box_size=[SIDE], radius=50)),
        lambda: statistic(positions),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ValueError, match=f"catalogue 1: .*{message}"):
        jaxmf.measure_batch(BOX, [POSITIONS, positions], devices=jax.devices()[:1], chunk_size=1)
    assert np.isnan(measure_under_jit(Catalog(positions).padded())).all()


def test_valid_positions_are_accepted_and_wrapped(rng):
    lattice = SIDE / 12 * (np.indices((12,) * 3).reshape(3, -1).T + 0.5)
    clumps = rng.uniform(0, SIDE, (300, 3)).repeat(30, axis=0) + rng.normal(0, 1, (9000, 3))
    cluster = rng.normal(0, 1, (500, 3))
    for positions in (
        POSITIONS - SIDE / 2,
        POSITIONS + rng.normal(0, 8, POSITIONS.shape),  # displaced, and not wrapped
        lattice,
        clumps,
        cluster,
        cluster + 100,
        (cluster + np.array([0, 100, 100])) % SIDE,
    ):
        expected = BOX.contrast(jaxmf.paint(positions % SIDE, GRID))
        np.testing.assert_allclose(BOX(positions), expected, atol=1e-4)
        actual = measure_under_jit(Catalog(np.float32(positions)).padded(2**15))
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_checks_false_disables_validation(tmp_path):
    half_box = POSITIONS[POSITIONS[:, 0] < SIDE / 2]
    expected = np.asarray(BOX.contrast(jaxmf.paint(half_box, GRID)))
    np.testing.assert_allclose(BOX(Catalog(half_box, checks=False)), expected, atol=1e-6)
    np.save(path := tmp_path / "box.npy", half_box)
    settings = MeasureSettings(box_size=[SIDE], radius=50, cell_size=25, checks=False)
    assert measure_files([path], settings).sigma0[0] == pytest.approx(expected.std(), rel=1e-4)


def test_device_validation_compiles_once_per_capacity(monkeypatch, compilations):
    monkeypatch.setattr(box_validation, "is_on_host", lambda _: False)
    catalogs = [jax.device_put(Catalog(rows)) for rows in (POSITIONS, INVALID_CASES["slab"][0])]
    assert find_box_error(catalogs[0].positions, catalogs[0].weights, SIDES) is None
    compilations.clear()
    assert "a slab" in find_box_error(catalogs[1].positions, catalogs[1].weights, SIDES)
    assert not compilations


def test_partial_halo_box_is_populated_but_has_no_number_density(tmp_path):
    masses, key = np.geomspace(1e12, 1e14, 1000), jax.random.key(0)
    positions, hod = POSITIONS[:1000], HOD(log_m_cut=13, log_m1=14, sigma=0.1, alpha=1, kappa=1)
    options = {"box_size": SIDE, "z": 0.5, "cosmology": jaxmf.cosmology.abacus()}

    def make_halos(rows, scale=1, **extra):
        return Halos(masses[rows], scale * positions[rows], 0 * positions[rows], **options, **extra)

    in_slab = positions[:, 0] < SIDE / 2
    with pytest.raises(ValueError, match="allow_partial=True"):
        make_halos(in_slab)
    with pytest.raises(ValueError, match="check the units"):
        make_halos(in_slab, scale=1.48, allow_partial=True)
    make_halos(in_slab, allow_partial=True).save(tmp_path / "slab.h5")
    slab, complement = Halos.load(tmp_path / "slab.h5"), make_halos(~in_slab, allow_partial=True)
    counts = [expected_counts(halos, hod) for halos in (slab, complement, make_halos(slice(None)))]
    np.testing.assert_allclose(counts[0].galaxies + counts[1].galaxies, counts[2].galaxies, 1e-5)
    assert jnp.isnan(counts[0].number_density)
    galaxies = populate(slab, hod, key)
    assert abs(galaxies.count - counts[0].galaxies) < 4 * counts[0].galaxies ** 0.5
    for call in (
        lambda: populate(slab, hod, key, number_density=1e-6),
        lambda: abundance_match(slab, key, number_density=1e-6),
        slab.with_environments,
    ):
        with pytest.raises(ValueError, match="needs halos that fill their box"):
            call()
    with pytest.raises(ValueError, match="the x positions span"):
        BOX(galaxies)


def test_the_early_exit_changes_no_result_in_a_mixed_batch(rng, set_tuning):
    """Only the first box takes the early exit. The second is valid, but has too few rows for it."""
    full = rng.uniform(0, SIDE, (12_000, 3))
    has_slab, has_hole = abs(full[:, 0] / SIDE - 0.5) > 0.013, (full > SIDE / 4).any(axis=1)
    padded = np.concatenate([full, np.zeros((20, 3))])
    batch = Catalog.stack([full, full[:1500], full[has_slab], full[has_hole], 0.96 * full, padded])
    sides, expected = np.full(3, SIDE), [True, True, False, False, False, False]
    assert [find_box_error(c.positions, c.weights, sides) is None for c in batch] == expected
    for has_early_exit in (True, False):
        set_tuning(use_branch_barriers=has_early_exit)
        validate = jax.vmap(lambda c: is_valid_in_box(c.positions, c.weights, sides))
        assert validate(batch).tolist() == expected
