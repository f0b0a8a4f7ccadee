import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from helpers import DATA_DIRECTORY
from numpyro.distributions import HalfNormal, Normal, Uniform
from scipy import special, stats

import jaxmf
from jaxmf.inference import (
    Chain,
    ConvergenceError,
    Covariance,
    DensityCut,
    Posterior,
    best_fit,
    cmass_priors,
    derived_cosmology,
    gaussianity,
    sample,
)
from jaxmf.inference.covariance import compute_percival_factor
from jaxmf.inference.ensemble import sample_initial_positions
from jaxmf.inference.likelihood import ProjectedData

pytestmark = pytest.mark.usefixtures("one_device")
KEY, ENTRY_COUNT = jax.random.key(0), 20
MIXING_MATRIX = [[1, 0.9, 0], [0, 0.3, 0], [0, 0, 20]]
DESIGN = np.random.default_rng(0).normal(size=(ENTRY_COUNT, 3)) @ MIXING_MATRIX
COVARIANCE = 0.6 ** np.abs(np.subtract.outer(np.arange(ENTRY_COUNT), np.arange(ENTRY_COUNT)))
PRIORS = {"a": Uniform(-10, 10), "b": Normal(0, 5), "c": HalfNormal(10), "offset": 2.0}
TRUTH, MIN_DENSITY = np.array([1.0, -1.0, 3.0]), np.exp(0.9)
DATA = np.random.default_rng(1).multivariate_normal(DESIGN @ TRUTH + 2, COVARIANCE)


def predict_linear(values):
    return jnp.asarray(DESIGN) @ jnp.stack([values[name] for name in "abc"]) + values["offset"]


def compute_density(values):
    return jnp.exp(values["a"])


def compute_derived(values):
    return {"sum": values["a"] + values["b"]}


def build_posterior(data=DATA, covariance=COVARIANCE, minimum=MIN_DENSITY, **options):
    """Build a linear Gaussian posterior. `eqx.Partial` lets all of them share one compilation."""
    return Posterior(
        eqx.Partial(predict_linear),
        data,
        covariance,
        PRIORS,
        density_cut=DensityCut(eqx.Partial(compute_density), minimum),
        derived=eqx.Partial(compute_derived),
        **options,
    )


def compute_analytic_posterior(minimum):
    """Return the mean, covariance and log evidence of the Gaussian truncated at a = ln(minimum)."""
    precision = DESIGN.T @ np.linalg.solve(COVARIANCE, DESIGN) + np.diag([0, 1 / 25, 1 / 100])
    covariance, score = np.linalg.inv(precision), DESIGN.T @ np.linalg.solve(COVARIANCE, DATA - 2)
    mean, bound, std = covariance @ score, np.log(minimum), np.sqrt(covariance[0, 0])
    marginal = stats.truncnorm((bound - mean[0]) / std, np.inf, mean[0], std)
    regression = covariance[0] / covariance[0, 0]
    log_peak = (mean @ score - (DATA - 2) @ np.linalg.solve(COVARIANCE, DATA - 2)) / 2
    volume = np.sqrt(2 * np.pi * np.linalg.det(covariance)) * 2 / (50 * (10 - bound))
    log_evidence = log_peak + np.log(volume) + special.log_ndtr((mean[0] - bound) / std)
    truncated_covariance = covariance + np.outer(regression, regression) * (marginal.var() - std**2)
    return mean + regression * (marginal.mean() - mean[0]), truncated_covariance, log_evidence


@pytest.fixture(scope="module")
def chain():
    """Sample with the chains sharded across all devices."""
    return sample(build_posterior(), KEY, devices=jax.devices())


@pytest.mark.parametrize("sampler", ["hmc", "nuts", "nested"])
@pytest.mark.optimized
def test_each_sampler_recovers_a_truncated_gaussian_posterior(sampler):
    # With the default number of live points, the evidence's error can exceed its bound by chance.
    options = {"sampler": sampler, "chains": 2048 if sampler == "nested" else None}
    # The cut is inactive, passes near the mode, or leaves only a far tail.
    for minimum in (np.exp(-9), MIN_DENSITY, np.exp(4)):
        chain = sample(build_posterior(minimum=minimum), KEY, effective_size=5000, **options)
        mean, covariance, log_evidence = compute_analytic_posterior(minimum)
        draws, stds = chain.draws.reshape(-1, 4)[:, :3], np.sqrt(np.diag(covariance))
        assert min(chain.effective_size.values()) >= 5000
        assert draws[:, 0].min() >= np.log(minimum) - 1e-6
        np.testing.assert_array_less(np.abs(draws.mean(axis=0) - mean), 0.07 * stds)
        np.testing.assert_array_less(
            np.abs(np.cov(draws.T) - covariance), 0.13 * np.outer(stds, stds)
        )
        if sampler == "nested":
            assert abs(chain.log_evidence - log_evidence) < 4 * chain.log_evidence_error < 0.5


def test_intervals_have_nominal_coverage_with_a_covariance_from_few_mocks(rng):
    """The posteriors are analytic here; `benchmarks/intervals.py` tests sampled ones."""
    cholesky_factor, z_scores = np.linalg.cholesky(COVARIANCE), []
    for _ in range(1500):
        noise = rng.normal(size=(51, ENTRY_COUNT)) @ cholesky_factor.T
        matrix = Covariance.from_mocks(noise[1:]).corrected(parameters=3)["data"]
        covariance = np.linalg.inv(DESIGN.T @ np.linalg.solve(matrix, DESIGN))
        estimate = covariance @ DESIGN.T @ np.linalg.solve(matrix, noise[0])
        z_scores.append(estimate[0] / covariance[0, 0] ** 0.5)
    assert np.mean(np.abs(z_scores) < 0.9945) == pytest.approx(0.68, abs=0.04)
    assert np.mean(np.abs(z_scores) < 1.96) == pytest.approx(0.95, abs=0.02)


def test_p_values_are_uniform_with_covariances_from_few_mocks(rng):
    p_values, scales = [], np.linspace(0.3, 1.5, ENTRY_COUNT)
    for _ in range(400):
        data_noise, emulator_noise = rng.normal(size=(2, 61, ENTRY_COUNT))
        covariance = Covariance.from_mocks(data_noise[1:], emulator=emulator_noise[1:] * scales)
        data = data_noise[0] + emulator_noise[0] * scales
        projected = ProjectedData(data, covariance, 3, None, None)
        whitening = projected.whitening_matrix
        estimate = np.linalg.lstsq(whitening @ DESIGN, whitening @ data)[0]
        results = projected.compute_goodness_of_fit(DESIGN @ estimate)
        p_values.append(results["data + emulator"].p_value)
    assert stats.kstest(p_values, "uniform").pvalue > 1e-3


def test_percival_factors_match_the_published_values():
    """The sizes and the expected factors are those of arXiv:2501.01698."""
    factors = [compute_percival_factor(count, 432, 11) for count in (2048, 2512, 1786)]
    np.testing.assert_allclose(factors, [1.588, 1.445, 1.716], atol=5e-4)


def test_each_covariance_term_has_its_own_percival_factor(rng):
    scales = 10.0 ** -np.arange(ENTRY_COUNT)
    data, residuals, boxes, phases = (
        rng.normal(5, 1, (count, ENTRY_COUNT)) * scales for count in (60, 90, 120, 25)
    )
    covariance = Covariance.from_mocks(
        data, emulator=residuals, small_boxes=8 * boxes, phases=phases
    )
    ratio = np.mean(phases.var(axis=0, ddof=1) / boxes.var(axis=0, ddof=1))
    posterior = build_posterior(DATA * scales, covariance, bins=slice(2, 12))
    matrices = {60: np.cov(data.T), 90: residuals.T @ residuals / 90, 120: np.cov(boxes.T)}
    expected = [
        compute_percival_factor(count, 10, 3) * matrix[2:12, 2:12]
        for count, matrix in matrices.items()
    ]
    np.testing.assert_allclose(
        list(posterior.comparison.terms.values()), expected * np.array([[[1]], [[1]], [[ratio]]])
    )
    results = posterior.goodness_of_fit(TRUTH)
    assert list(results) == ["data", "data + emulator", "data + emulator + phase"]
    residual = (DESIGN @ TRUTH + 2 - DATA * scales)[2:12] / scales[2:12]
    chi_squared = residual @ np.linalg.solve(
        expected[0] / np.outer(scales, scales)[2:12, 2:12], residual
    )
    assert results["data"][:2] == pytest.approx((chi_squared, 7), rel=1e-5)
    assert list(covariance.without("emulator").terms) == ["data", "phase"]
    assert len(jaxmf.plots.plot_covariance_budget(posterior).axes[0].collections) == 3


def test_gaussianity_accepts_boss_mocks_and_rejects_heavy_tails(reference_data, rng):
    mocks = np.load(next(reference_data.glob("data/covariance/dr12_*.npy")))[..., 1].astype(float)
    np.testing.assert_allclose(Covariance.from_mocks(mocks).terms["data"].matrix, np.cov(mocks.T))
    result = gaussianity(mocks)
    assert result.chi_squared.mean() == pytest.approx(result.law.mean()) == 40 * 2047 / 2048
    assert result.p_value > 0.01
    assert gaussianity(mocks * rng.lognormal(0, 0.2, (2048, 1))).p_value < 1e-6
    # With few mocks, the chi-square distribution is much wider than the scaled Beta distribution.
    result = gaussianity(rng.normal(size=(200, 150)))
    assert result.p_value > 0.01 > stats.kstest(result.chi_squared, "chi2", (150,)).pvalue


@pytest.mark.long_running
def test_numpyro_model_matches_log_density(chain):
    posterior = build_posterior()
    for point in ([1.2, -1.0, 3.0], chain.draws[3, 7, :3]):
        values = dict(zip("abc", point, strict=True))
        actual = numpyro.infer.util.log_density(posterior.model, (), {}, values)[0]
        assert actual == pytest.approx(float(posterior.log_density(values)), abs=1e-3)
    assert actual == pytest.approx(chain.log_density[3, 7], abs=1e-3)
    for excluded_point in ([0.8, -1, 3], [11, -1, 3], [1, -1, -0.1]):
        assert posterior.log_density(excluded_point) == -np.inf
    for boundary_point in ([10.0, 50, 0], [-10.0, -50, 0]):
        assert np.isfinite(jax.grad(posterior.log_density)(np.array(boundary_point))).all()


def test_best_fit_fisher_matrix_and_compression_match_analytic_values(chain):
    fisher = DESIGN.T @ np.linalg.solve(COVARIANCE, DESIGN)
    posterior = build_posterior(minimum=np.exp(-9))
    np.testing.assert_allclose(posterior.fisher(TRUTH), fisher, rtol=1e-4)
    maximum = best_fit(posterior, chain)
    mean, covariance, _ = compute_analytic_posterior(np.exp(-9))
    actual = np.array([maximum.parameters[name] for name in "abc"])
    np.testing.assert_array_less(np.abs(actual - mean), 0.02 * np.sqrt(np.diag(covariance)))
    truncated = build_posterior(minimum=np.exp(mean[0] + 0.5))
    assert best_fit(truncated, chain).parameters["a"] == pytest.approx(mean[0] + 0.5, abs=1e-3)

    moped = posterior.compressed(TRUTH)
    differences = [p.log_density(TRUTH + 0.01) - p.log_density(TRUTH) for p in (posterior, moped)]
    assert differences[0] == pytest.approx(float(differences[1]), abs=2e-3)
    assert moped.goodness_of_fit(TRUTH) == posterior.goodness_of_fit(TRUTH)
    projected = build_posterior(compression=np.linalg.solve(COVARIANCE, DESIGN).T)
    assert np.isnan(projected.goodness_of_fit(TRUTH)["data"].p_value)
    np.testing.assert_allclose(projected.fisher(TRUTH), fisher, rtol=1e-4)
    assert len(jaxmf.plots.plot_best_fit(posterior, maximum.parameters, (5, 15)).axes) == 4


def test_chain_round_trips_through_hdf5_and_getdist(chain, tmp_path):
    import getdist

    np.testing.assert_allclose(
        chain.samples["sum"], chain.samples["a"] + chain.samples["b"], atol=1e-6
    )
    chain.save(tmp_path / "chain.h5")
    assert str(Chain.load(tmp_path / "chain.h5")) == str(chain)
    stored = Chain.load(DATA_DIRECTORY / "chain_v1.h5")
    assert (stored.names, stored.fixed) == (chain.names, {"offset": 2})
    assert stored.draws.shape == (4, 10, 4)
    chain.save_getdist(tmp_path / "run")
    for samples in (
        getdist.loadMCSamples(str(tmp_path / "run"), no_cache=True),
        chain.to_getdist(),
    ):
        np.testing.assert_allclose(samples.getMeans(), chain.draws.mean(axis=(0, 1)), rtol=1e-6)
        assert (samples.getLower("c"), samples.getUpper("c")) == (0, None)
        assert samples.paramNames.parWithName("sum").isDerived
    assert len(jaxmf.plots.plot_corner(chain, names=["a", "b"], truth={"a": 1.0}).axes) == 3


@pytest.mark.long_running
def test_unconverged_chain_raises_and_cannot_be_exported(tmp_path):
    with pytest.raises(ConvergenceError, match="effective samples of 1,000,000") as caught:
        sample(build_posterior(), KEY, effective_size=10**6, max_draws=20)
    caught.value.chain.save(tmp_path / "chain.h5")
    chain = Chain.load(tmp_path / "chain.h5")
    assert str(chain).startswith("NOT CONVERGED")
    for export in (chain.to_getdist, lambda: jaxmf.plots.plot_corner(chain)):
        with pytest.raises(ConvergenceError):
            export()

    def compute_log_likelihood(values):
        return jnp.logaddexp(*(-((values["x"] - mode) ** 2) / 2e-4 for mode in (-1, 1)))

    bimodal = Posterior.from_log_likelihood(compute_log_likelihood, {"x": Normal(0, 1)})
    with pytest.raises(ConvergenceError, match="may be multimodal"):
        sample(bimodal, KEY, max_draws=150)


def test_new_posterior_uses_current_closure_values():
    data = {}

    def compute_log_likelihood(values):
        return -((values["x"] - data["x"]) ** 2)

    for data["x"] in (1.0, 3.0):
        posterior = Posterior.from_log_likelihood(compute_log_likelihood, {"x": Uniform(0, 1)})
        assert posterior.log_density([0.5]) == -((0.5 - data["x"]) ** 2)


@pytest.mark.long_running
def test_nested_sampling_integrates_a_piecewise_constant_likelihood():
    def compute_log_likelihood(values):
        return jnp.where(values["x"] < 0.5, -jnp.inf, jnp.where(values["x"] < 0.9, 0, np.log(4.0)))

    posterior = Posterior.from_log_likelihood(compute_log_likelihood, {"x": Uniform(0, 1)})
    chain = sample(posterior, KEY, sampler="nested")
    assert chain.log_evidence == pytest.approx(np.log(0.8), abs=0.1)
    assert np.mean(chain.samples["x"] > 0.9) == pytest.approx(0.5, abs=0.05)


def test_cmass_priors_and_derived_cosmology_match_reference_values():
    priors = cmass_priors()
    assert sum(not isinstance(prior, float) for prior in priors.values()) == 11
    assert (priors["n_eff"], priors["omega_b"].base_dist.scale) == (3.046, 0.00038)
    assert isinstance(cmass_priors(["w0", "wa"], bbn=None)["w0"], Uniform)
    values = priors | {"omega_b": 0.02237, "omega_cdm": 0.12, "sigma8": 0.807952}
    actual = derived_cosmology(0.5)(values)
    with pytest.raises(ValueError, match="needs n_eff, w0, wa"):
        derived_cosmology(0.5)({"omega_b": 0.022, "omega_cdm": 0.12, "sigma8": 0.8, "N_ur": 3.0})
    assert actual["h"] == pytest.approx(0.6736, abs=1e-4)
    assert actual["f_sigma8"] == pytest.approx(float(jaxmf.cosmology.abacus().f_sigma8(0.5)), 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: build_posterior(covariance=Covariance.from_mocks(COVARIANCE)),
            "data term, 20 mocks are too few",
        ),
        (lambda: build_posterior(covariance=np.ones((20, 20))), "singular.*only 1 of its 20"),
        (lambda: build_posterior(covariance=np.triu(COVARIANCE)), "symmetric"),
        (
            lambda: build_posterior(DATA[:5], COVARIANCE[:5, :5]),
            r"5 entries, but the model gives \[\(20,\)\]",
        ),
        (lambda: build_posterior(DATA * np.nan), "data must be finite"),
        (lambda: build_posterior(bins=np.ones(3, bool)), "bins must select among the 20"),
        (lambda: build_posterior(bins=[1, 1]), r"distinct entries.*got \[1, 1\]"),
        (
            lambda: Posterior(predict_linear, DATA, COVARIANCE, PRIORS | {"a": (0, 1)}),
            "a must be a fixed number",
        ),
        (lambda: sample(build_posterior(minimum=1e6), KEY), "leaves almost none of the prior"),
        (lambda: sample(build_posterior(), KEY, sampler="emcee"), "sampler must be"),
        (lambda: sample(build_posterior(), KEY, effective_size=0), "effective_size .* got 0"),
        (lambda: sample(build_posterior(), KEY, max_draws=7), "max_draws .* 8, got 7"),
        (lambda: sample(build_posterior(), KEY, chains=4), "16 for 3 free parameters, got 4"),
        (lambda: cmass_priors(["m_nu"]), "extensions must be among .* got 'm_nu'"),
    ],
)
def test_invalid_input_raises_a_descriptive_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_initial_positions_follow_the_prior_inside_the_density_cut():
    target = build_posterior(minimum=np.exp(8)).target  # This cut leaves 10% of the prior.
    positions = sample_initial_positions(target, jax.random.key(0), 256)
    a_values = np.asarray(jax.jit(jax.vmap(target.priors.constrain))(positions)[0])[:, 0]
    assert stats.kstest(a_values, "uniform", (8, 2)).pvalue > 1e-4
    assert a_values.min() > 8
