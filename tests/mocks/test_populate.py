"""Expected counts, mocks and gradients of the LRG model; designs; abundance matching."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxmf
from jaxmf._backend.compaction import find_nonzero_indices
from jaxmf._backend.random import hash_threefry
from jaxmf.cosmology import abacus
from jaxmf.mocks import (
    HOD,
    Draws,
    Halos,
    Particles,
    capacity_needed,
    expected_counts,
    hod_design,
    latin_hypercube,
    populate,
)
from jaxmf.mocks.hod.lrg import PARAMETERS

KEY, HALO_COUNT, BOX_SIZE, CAPACITY = jax.random.key(0), 3000, 300.0, 8192
BOX = {"box_size": BOX_SIZE, "z": 0.5, "cosmology": abacus()}
LRG = HOD(log_m_cut=12.8, log_m1=13.8, sigma=0.3, alpha=1.1, kappa=0.8, alpha_c=0.3, f_ic=0.8)


def make_columns():
    rng = np.random.default_rng(1)
    phase_space = rng.uniform(0, BOX_SIZE, (HALO_COUNT, 3)), rng.normal(0, 300, (HALO_COUNT, 3))
    return 10 ** rng.uniform(12, 14.3, HALO_COUNT), *phase_space


@pytest.fixture(scope="module")
def halos():
    return Halos(*make_columns(), **BOX)


def draw_mock(halos, hod=LRG, key=KEY, **options):
    """Populate with a fixed capacity, so that the tests share one compilation."""
    return populate(halos, hod, key, **{"los": "z", "capacity": CAPACITY, **options})


def compute_occupation(masses, hod):
    cut, m1 = 10**hod.log_m_cut, 10**hod.log_m1
    centrals = hod.f_ic / 2 * special.erfc(np.log10(cut / masses) / (2**0.5 * hod.sigma))
    return centrals, centrals * (np.maximum(masses - hod.kappa * cut, 0) / m1) ** hod.alpha


def test_the_hash_matches_threefry_test_vectors():
    # The known answers that come with Random123.
    for seed, row, order, word in [(0, 0, 0, 0x6B200159), (*[2**32 - 1] * 3, 0x1CB996FC)]:
        assert jax.jit(hash_threefry)(np.full(2, seed, np.uint32), *np.uint32([row, order])) == word


def test_compaction_matches_numpy_flatnonzero(rng):
    compact = jax.jit(find_nonzero_indices, static_argnums=1)
    for true_fraction in (0, 0.003, 0.2, 1):
        flags = rng.random(1001) < true_fraction
        rows, count = compact(flags, 300)
        expected = np.flatnonzero(flags)[:300]
        assert count == flags.sum()
        np.testing.assert_array_equal(rows, np.pad(expected, (0, 300 - len(expected))))


@pytest.mark.parametrize("case", ["c0", "c1", "c2"])
def test_abacushods_draws_reproduce_its_galaxies(reference_data, case):
    reference = np.load(reference_data / "reference/hod_lrg.npz")
    halos = Halos(
        *(reference[f"halo_{name}"] for name in ("mass", "pos", "vel")),
        particles=Particles(*(reference[f"part_{name}"] for name in ("halo", "pos", "vel"))),
        multiplicities=reference["halo_multiplicity"],
        concentration_ranks=reference["halo_c_rank"],
        environment_ranks=reference["halo_env_rank"],
        kms_per_mpch=reference["kms_per_mpch"],
        **BOX,
    ).allow_truncation()
    hod = HOD(**dict(zip(PARAMETERS, reference[f"{case}_params"], strict=True)))
    draws = Draws(reference["halo_uniform"], reference["part_uniform"], reference["halo_vdev"])
    galaxies = draw_mock(halos, hod, draws).drawn()
    np.testing.assert_array_equal(galaxies.hosts, reference[f"{case}_halo"])
    assert galaxies.is_central.sum() == reference[f"{case}_n_cen"]
    np.testing.assert_allclose(galaxies.positions, reference[f"{case}_pos"], atol=3e-5, rtol=0)
    np.testing.assert_allclose(galaxies.velocities, reference[f"{case}_vel"], atol=1e-3, rtol=0)
    assert halos.kms_per_mpch == pytest.approx(float(abacus().kms_per_mpch(0.5)), rel=2e-4)


def test_expected_counts_and_gradient_match_direct_sums(halos):
    def compute_reference(hod):
        centrals, satellites = compute_occupation(halos.masses, hod)
        total = centrals.sum() + satellites.sum()
        return total, satellites.sum() / total, (centrals + satellites) @ halos.masses / total

    counts = expected_counts(halos, LRG)
    actual = counts.number_density * BOX_SIZE**3, counts.satellite_fraction, counts.mean_mass
    np.testing.assert_allclose(actual, compute_reference(LRG), rtol=2e-5)
    compute_gradient = jax.jit(jax.grad(lambda hod: expected_counts(halos, hod).galaxies))
    # On both sides of kappa M_cut, and with a step for a central's mean.
    for hod in (LRG, LRG.replace(f_ic=1.0, kappa=0.0), LRG.replace(sigma=0.05, kappa=8)):
        for name in ("log_m_cut", "log_m1", "sigma", "alpha", "f_ic"):
            value = getattr(hod, name)
            upper, lower = (
                compute_reference(hod.replace(**{name: value + step}))[0] for step in (0, -1e-6)
            )
            assert getattr(compute_gradient(hod), name) == pytest.approx(
                (upper - lower) / 1e-6, rel=2e-3, abs=0.2
            )
    assert np.isfinite(jax.tree.leaves(compute_gradient(LRG.replace(sigma=1e-3, alpha=0.5)))).all()


@pytest.mark.optimized
def test_centrals_are_bernoulli_and_satellites_poisson_at_large_means(halos):
    hod = LRG.replace(log_m_cut=13.9, log_m1=13.0, kappa=0.1, alpha=1.0)
    centrals, satellites = compute_occupation(halos.masses, hod)
    assert satellites.max() > 12
    counts = np.zeros((2, 60, HALO_COUNT))
    for n in range(60):
        mock = draw_mock(halos, hod, jax.random.key(n), number_density=1.7e-4).drawn()
        np.add.at(counts[:, n], (1 - mock.is_central, mock.hosts), 1)
    keep_fraction = 1.7e-4 * BOX_SIZE**3 / (centrals.sum() + satellites.sum())
    assert keep_fraction < 1
    means = keep_fraction * np.array([centrals, satellites])[:, None, satellites > 1]
    scores = counts[..., satellites > 1] - means
    scores /= np.sqrt([means[0] * (1 - means[0]), means[1]])
    error = 1 / np.sqrt(scores[0].size)
    np.testing.assert_allclose(scores.mean(axis=(1, 2)), 0, atol=4 * error)
    np.testing.assert_allclose(scores.var(axis=(1, 2)), 1, atol=8 * error)
    assert abs(np.mean(scores[0] * scores[1])) < 4 * error


def test_satellites_follow_nfw_and_velocities_are_biased_gaussians():
    masses, *phase_space = make_columns()
    structure = {"radii": 1.5, "concentrations": 6.0, "dispersions": 400.0}
    structure = {name: np.full(HALO_COUNT, value) for name, value in structure.items()}
    halos = Halos(masses, *phase_space, **structure, **BOX)
    assert not np.any(halos.rows.concentration_ranks)  # equal values get their mean rank
    mock = draw_mock(halos, LRG.replace(alpha_s=1.3)).drawn()
    central, relative_velocities = mock.is_central, mock.velocities - halos.velocities[mock.hosts]
    offsets = mock.positions - halos.positions[mock.hosts]
    offsets[:, 2] -= mock.velocities[:, 2] / halos.kms_per_mpch
    offsets = (offsets + BOX_SIZE / 2) % BOX_SIZE - BOX_SIZE / 2
    assert np.abs(offsets[central]).max() < 1e-4

    def compute_enclosed_mass(x):
        return np.log1p(6 * x) - 6 * x / (1 + 6 * x)

    radii = np.linalg.norm(offsets[~central], axis=1)
    uniform = [
        compute_enclosed_mass(radii / 1.5) / compute_enclosed_mass(1),
        *((offsets[~central].T / radii + 1) / 2),
        *special.ndtr(relative_velocities[~central].T / (1.3 * 400)),
    ]
    for values in [*uniform, special.ndtr(relative_velocities[central].ravel() / (0.3 * 400))]:
        assert stats.kstest(values, "uniform").pvalue > 1e-4
    assert np.abs(np.corrcoef(uniform) - np.eye(7)).max() < 4.5 / np.sqrt(len(radii))


def test_different_hods_use_common_random_numbers_for_one_key(halos):
    first, second = (draw_mock(halos, LRG.replace(log_m_cut=cut)).drawn() for cut in (12.8, 13.1))
    rows = [
        dict(zip(m.hosts[m.is_central], m.positions.tolist(), strict=False))
        for m in (first, second)
    ]
    assert len(rows[1]) < 0.9 * len(rows[0])
    assert all(rows[0][host] == position for host, position in rows[1].items())


def test_near_misses_have_zero_weight_and_change_no_result(halos):
    mock = populate(halos, LRG, KEY, los="z")
    assert mock.capacity == capacity_needed(halos, LRG) < 3 * mock.count
    assert set(np.unique(mock.weights)) == {0, 1}
    misses = np.sum((mock.weights == 0) & np.any(mock.positions != 0, axis=1))
    assert 0.2 < misses / mock.count < 0.4
    np.testing.assert_array_equal(mock.drawn().positions, draw_mock(halos).drawn().positions)
    grid = jaxmf.Grid(8, BOX_SIZE)
    np.testing.assert_allclose(
        jaxmf.paint(mock, grid), jaxmf.paint(mock.drawn().positions, grid), 1e-5
    )
    assert f"{mock.count:,.0f} galaxies from halos" in str(mock)


@pytest.mark.parametrize("satellites", ["NFW", "particles"])
@pytest.mark.optimized
def test_the_gradient_includes_shot_noise(satellites):
    """The statistic counts pairs within halos, for which mean occupations as weights are biased."""
    masses, positions, velocities = make_columns()
    hosts = np.repeat(np.arange(HALO_COUNT), 4)
    particles = Particles(hosts, positions[hosts], velocities[hosts])
    halos = Halos(*make_columns(), particles=None if satellites == "NFW" else particles, **BOX)
    names, density = ("log_m_cut", "log_m1", "sigma", "alpha", "kappa"), 6e-5

    def sum_squared_counts(hod, halos, key):
        mock = draw_mock(halos, hod, key, number_density=density)
        return jnp.sum(jnp.zeros(HALO_COUNT).at[mock.hosts].add(mock.weights) ** 2)

    def compute_mean_squared_counts(hod):
        means = np.array(compute_occupation(masses, hod))
        centrals, satellite_means = means * density * BOX_SIZE**3 / means.sum()
        variance = (
            centrals * (1 - centrals)
            + satellite_means
            - satellite_means**2 / 4 * (satellites != "NFW")
        )
        return np.sum((centrals + satellite_means) ** 2 + variance)

    batch = jax.jit(jax.vmap(jax.value_and_grad(sum_squared_counts), (None, None, 0)))
    values, gradients = batch(LRG, halos, jax.random.split(KEY, 400))
    assert abs(values.mean() - compute_mean_squared_counts(LRG)) < 4 * values.std() / 20
    perturbed = [[LRG.replace(**{n: getattr(LRG, n) + s}) for s in (1e-4, -1e-4)] for n in names]
    expected = (
        np.array(
            [
                compute_mean_squared_counts(upper) - compute_mean_squared_counts(lower)
                for upper, lower in perturbed
            ]
        )
        / 2e-4
    )
    actual = np.array([getattr(gradients, name) for name in names])
    tolerance = 4 * actual.std(axis=1) / 20
    np.testing.assert_array_less(np.abs(actual.mean(axis=1) - expected), tolerance)
    assert tolerance.max() < 0.05 * np.abs(expected).max()


def test_rsd_wraps_periodically_and_a_fiducial_cosmology_scales_the_box(halos):
    edge = Halos([1e15], [[1, 2, BOX_SIZE - 0.1]], [[0, 0, 2000]], **BOX).allow_truncation()
    mock = draw_mock(edge, LRG.replace(f_ic=1, alpha_c=0)).drawn()
    np.testing.assert_allclose(mock.positions[0], [1, 2, 2000 / 88.16 - 0.1], rtol=3e-4)

    cosmology, fiducial = abacus(), abacus("c002")
    transverse = fiducial.comoving_distance(0.5) / cosmology.comoving_distance(0.5)
    ap_factors = np.array(
        [transverse, transverse, cosmology.expansion_rate(0.5) / fiducial.expansion_rate(0.5)]
    )
    assert abs(ap_factors - 1).min() > 0.01
    unscaled, scaled = draw_mock(halos), draw_mock(halos, fiducial=fiducial)
    np.testing.assert_allclose(scaled.box_size, BOX_SIZE * ap_factors, rtol=1e-6)
    np.testing.assert_allclose(scaled.positions, unscaled.positions * ap_factors[None], atol=1e-3)
    grid = jaxmf.Grid(8, BOX_SIZE)
    with pytest.raises(ValueError, match="measure them with their own box_size"):
        jaxmf.paint(scaled, grid)
    assert np.isnan(jax.jit(jaxmf.paint)(scaled, grid)).all()
    assert jaxmf.Catalog.stack([unscaled, scaled])[1].box_size[2] == scaled.box_size[2]
    expected = float(unscaled.available_density / ap_factors.prod())
    assert scaled.available_density == pytest.approx(expected, rel=1e-5)


def test_low_density_and_capacity_overflow_raise_or_give_nan(halos):
    with pytest.raises(ValueError, match="too few for number_density"):
        draw_mock(halos, number_density=1e-2)
    sparse = draw_mock(halos, number_density=1e-2, allow_fewer=True)
    assert not sparse.reached_density
    assert sparse.count == draw_mock(halos).count
    assert "short of the target" in str(sparse)

    dense_hod = LRG.replace(log_m1=12.0)
    with pytest.raises(ValueError, match="overflow a capacity of 8,192"):
        draw_mock(halos, dense_hod)

    def count_galaxies(hod, density, halos):
        mock = draw_mock(halos, hod, number_density=density)
        return mock.count, mock.weights

    differentiate = jax.jit(jax.grad(count_galaxies, has_aux=True))
    assert np.isfinite(differentiate(LRG, 5e-5, halos)[1]).all()
    for hod, density in [(LRG, 1e-2), (LRG.replace(b_cen=0.1), 5e-5), (dense_hod, 1e-3)]:
        gradients, weights = differentiate(hod, density, halos)
        assert np.isnan(weights).all()
        assert np.isnan(gradients.log_m1)
    assert "callback" not in differentiate.lower(LRG, 5e-5, halos).as_text()
    with pytest.raises(ValueError, match="needs capacity="):
        jax.jit(populate)(halos, LRG, KEY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h: LRG.replace(log_m_cut=1e13), "log_m_cut must be a number from 8 to 17"),
        (lambda h: LRG.replace(sigma=-1.2), "sigma must be"),
        (lambda h: LRG.replace(kappa=np.nan), "kappa must be"),
        (lambda h: populate(h, LRG.replace(b_sat=0.1), KEY), "with_environments"),
        (lambda h: populate(h, LRG.replace(a_cen=0.1), KEY), "give concentrations"),
        (lambda h: populate(h, hod_design(3), KEY), "batch of HODs"),
        # Unwrapped, because the run-time type check would reject the integer first.
        (lambda h: inspect.unwrap(populate)(h, LRG, 0), "jax.random.key"),
        (lambda h: populate(h, LRG, KEY, los="w"), "los must be"),
        (lambda h: populate(h, LRG, KEY, fiducial=abacus()), "line of sight"),
        (lambda h: populate(h, LRG, KEY, number_density=-1), "number_density must be"),
        (lambda h: populate(h, LRG.replace(log_m1=8, alpha=2), KEY), "the limit is"),
        (lambda h: latin_hypercube({"a": (1, 0)}, 5), "two increasing numbers"),
        (lambda h: hod_design(5, logM1=13), "has no logM1"),
    ],
)
def test_invalid_input_raises_a_descriptive_error(halos, call, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        call(halos)


def test_a_design_fills_every_stratum(halos):
    halos, hods = halos.allow_truncation(), hod_design(20, seed=3, alpha_c=0.2)
    for values, low, high in [(hods.log_m1, 13, 15), (np.log10(hods.sigma), -3, 0)]:
        np.testing.assert_array_equal(np.sort((values - low) / (high - low) * 20) // 1, range(20))
    assert (hods.alpha_c == 0.2).all()
    np.testing.assert_array_equal(hods.kappa, hod_design(20, seed=3, alpha_c=0.2).kappa)
    assert capacity_needed(halos, hods) == max(capacity_needed(halos, hod) for hod in hods)


def test_abundance_matching_selects_the_highest_ranks(rng):
    masses = 1e15 / (1 + np.arange(4000)) ** 0.9
    phase_space = rng.uniform(0, 100, (4000, 3)), rng.normal(0, 300, (4000, 3))
    halos = Halos(masses, *phase_space, box_size=100.0, z=0.5, cosmology=abacus())
    mock = jaxmf.mocks.abundance_match(halos, jax.random.key(0), number_density=5e-4, scatter=0.0)
    centrals, satellites = mock.hosts[mock.is_central], mock.hosts[~mock.is_central]
    np.testing.assert_array_equal(centrals, np.arange(500 - len(satellites)))
    # Subhalos above the lightest central, by the integral of 0.1 x^-0.9 dln(x) up to 1/2.
    expected = np.sum(np.maximum((masses / masses[len(centrals)]) ** 0.9 - 2**0.9, 0)) / 9
    assert abs(len(satellites) - expected) < 4 * expected**0.5
    offsets = (np.asarray(mock.positions) - halos.positions[mock.hosts] + 50) % 100 - 50
    scaled_radii = np.linalg.norm(offsets, axis=1) / np.asarray(halos.rows.radii)[mock.hosts]
    assert scaled_radii[mock.is_central].max() < 1e-3 < scaled_radii[~mock.is_central].min()
    assert scaled_radii.max() < 1.001


def test_centrals_satellites_velocities_and_downsampling_are_independent():
    """The halos are identical, so only reused random numbers could cause correlations."""
    halos = Halos(
        np.full(HALO_COUNT, 1e13),
        *make_columns()[1:],
        dispersions=np.full(HALO_COUNT, 400.0),
        **BOX,
    )
    halos = halos.allow_truncation()
    hod = LRG.replace(log_m_cut=13.0, log_m1=13.0, kappa=0.0, alpha=1.0, f_ic=1.0)
    # Each halo has a mean of 0.5 centrals and 0.5 satellites, of which half are kept.
    mock = draw_mock(halos, hod, number_density=0.5 * HALO_COUNT / BOX_SIZE**3).drawn()
    central, hosts = mock.is_central, mock.hosts
    counts = np.array(
        [np.bincount(hosts[kind], minlength=HALO_COUNT) for kind in (central, ~central)]
    )
    np.testing.assert_allclose(counts.mean(axis=1), 0.25, atol=0.04)
    assert abs(np.corrcoef(counts)[0, 1]) < 4 / np.sqrt(HALO_COUNT)

    scaled_velocities = (mock.velocities - halos.velocities[hosts]) / 400
    for rows, scale, other in ((central, hod.alpha_c, 1), (~central, hod.alpha_s, 0)):
        quantiles = special.ndtr(scaled_velocities[rows].T / scale)
        assert min(stats.kstest(axis, "uniform").pvalue for axis in quantiles) > 1e-4
        correlations = np.corrcoef([*quantiles, counts[other, hosts[rows]]]) - np.eye(4)
        assert np.abs(correlations).max() < 4 / np.sqrt(rows.sum())
