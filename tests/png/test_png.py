"""The f_NL model, its fits and forecasts, and priors on b_phi."""

import json
import shutil

import h5py
import jax
import numpy as np
import pytest
from helpers import DATA_DIRECTORY
from helpers.fnl import K_EDGES, TRACER, make_power_law_halos
from numpyro.distributions import Normal
from scipy import special, stats

import jaxmf
from jaxmf import png
from jaxmf.cosmology import LinearPower, abacus
from jaxmf.inference import Covariance
from jaxmf.inference.covariance import compute_percival_factor
from jaxmf.mocks import expected_counts
from jaxmf.png.bias import compute_b_phi
from jaxmf.png.model import compute_universal_b_phi

pytestmark = pytest.mark.usefixtures("one_device")
KEY = jax.random.key(0)
SURVEY = TRACER | {"volume": 5e9}


@pytest.fixture(autouse=True)
def _require_camb():
    pytest.importorskip("camb")


def test_model_matches_desilike(reference_data):
    arrays = np.load(reference_data / "reference/png_theory.npz")
    for case in json.loads((reference_data / "reference/png_theory.json").read_text())["cases"]:
        power, alpha, expected = (
            arrays[f"{case['id']}_{key}"] for key in ("pk_lin", "alpha", "poles")
        )
        b_phi = case.get("bphi", compute_universal_b_phi(case["b1"], case.get("p", 1)))
        product = case.get("bfnl_loc", b_phi * case.get("fnl_loc", 0))
        options = {"q_par": case["qpar"], "q_perp": case["qper"], "shot_noise": case["shotnoise"]}
        for template, tolerance in (
            (png.Template(arrays["k_lin"], power, alpha, case["f"]), 1e-4),
            (png.Template.from_cosmology(abacus(), case["z"]), 3e-3),
        ):
            model = png.MultipoleModel(arrays["k"], template, ells=(0, 2, 4), **options)
            actual = model(case["b1"], product, case["sigmas"], case["sn0"])
            np.testing.assert_array_less(np.abs(actual - expected) / expected[:1], tolerance)


def test_box_window_averages_the_model_over_the_modes():
    template, power = png.Template.from_cosmology(abacus(), 1.1), LinearPower(abacus())
    sides, edges = np.array([900, 1000, 1100]), np.linspace(0.006, 0.046, 6)
    modes = (np.indices((21,) * 3).reshape(3, -1).T - 10) * 2 * np.pi / sides
    modes = modes[modes.any(axis=1)]
    k = np.linalg.norm(modes, axis=1)
    mu, alpha = modes[:, 0] / k, 1 / np.asarray(power.transfer(k, 1.1))
    mode_power = (2 + 300 * alpha + template.growth_rate * mu**2) ** 2 * np.asarray(power(k, 1.1))
    mode_power = mode_power / (1 + (5 * k * mu) ** 2 / 2) ** 2 + 1e3
    expected = [
        stats.binned_statistic(k, mode_power * weight, bins=edges)[0]
        for weight in (1, 7.5 * mu**2 - 2.5)
    ]
    window = png.box_window(sides, edges, los="x")
    actual = png.MultipoleModel(edges[1:], template, window=window)(2.0, 300.0, 5.0, 0.1)
    np.testing.assert_array_less(np.abs(actual - np.array(expected)) / expected[0][None], 3e-4)


@pytest.mark.optimized
def test_fits_reproduce_table_5_of_arxiv_2607_01314(reference_data):
    paper = np.load(reference_data / "reference/paper_lrg3.npz")
    results = json.loads((reference_data / "reference/paper_results.json").read_text())
    for pair in results["separate_universe"]:
        actual = compute_b_phi([pair["n_c000"], pair["n_c004"]], [0.807952, 0.75])
        assert actual == pytest.approx(pair["bphi"], rel=1e-4)
    cases = [("b-p", None, "b_p"), ("bfnl", None, "no_prior")]
    cases += [(mode, Normal(4.2, 2.0), "gauss_4.2_2.0") for mode in ("bfnl", "bphi")]
    for box in ("c000", "c300"):
        data = {"k": paper["k"], "poles": paper[f"{box}_poles"], "covariance": paper["cov"]}
        for mode, prior, name in cases:
            sample = png.Sample(**data, cosmology=abacus(), z=1.1, b_phi_prior=prior, p=1.0)
            chain = png.fit([sample], KEY, mode=mode)
            assert not chain.divergences
            for column, row in {"f_nl": name, "b_phi_f_nl": "B"}.items():
                if column in chain.names:
                    median, above, below = results["quadrature"][box][row]
                    actual = np.percentile(chain.samples[column], [16, 50, 84])
                    expected = [median - below, median, median + above]
                    np.testing.assert_allclose(actual, expected, atol=0.1 * (above + below) / 2)


@pytest.mark.optimized
def test_bimodal_posterior_matches_importance_weighting():
    """A strong detection with a uniform b_phi prior has two disjoint modes, of opposite sign."""
    sample = png.Sample.simulated(K_EDGES, **SURVEY, f_nl=200.0, key=KEY)
    chain = png.fit(sample, KEY, mode="bphi")
    reference = jaxmf.inference.sample(png.posterior(sample, mode="bfnl"), KEY, effective_size=8000)
    products, actual = reference.samples["b_phi_f_nl"], chain.samples
    assert np.mean(actual["f_nl"] > 0) == pytest.approx(0.5, abs=0.02)
    # Uniform priors imply the prior ln(3000 / B) on B, and log-uniform |f_NL| from B / 10 to 300.
    weights = np.log(3000 / products)
    assert np.log(np.abs(actual["f_nl"])).mean() == pytest.approx(
        np.average(np.log(30 * products) / 2, weights=weights), abs=0.02
    )
    pair = np.array([actual["f_nl"] * actual["b_phi"], actual["b1"]])
    expected = np.array([products, reference.samples["b1"]])
    shifts = pair.mean(axis=1) - np.average(expected, axis=1, weights=weights)
    np.testing.assert_array_less(np.abs(shifts), 0.07 * expected.std(axis=1))
    np.testing.assert_allclose(np.cov(pair), np.cov(expected, aweights=weights), rtol=0.12)
    joint = png.posterior(sample, mode="bphi")
    assert joint.log_density(chain.draws[3, 5]) == pytest.approx(chain.log_density[3, 5], abs=0.01)


@pytest.mark.optimized
def test_forecast_matches_the_fit_and_scale_cuts_apply_to_the_covariance(rng):
    sample = png.Sample.simulated(K_EDGES, **SURVEY, f_nl=30.0)
    np.testing.assert_allclose(
        sample.best_fit(), [2.1, 30 * 2 * 1.686 * 1.1, 3, 0], atol=2e-3, rtol=1e-3
    )
    error = png.forecast(sample).errors["f_nl"]
    chain = png.fit(sample, KEY)
    assert chain.samples["f_nl"].std() == pytest.approx(error, rel=0.07)
    assert png.forecast([sample, sample]).errors["f_nl"] == pytest.approx(error / 2**0.5, rel=0.01)

    # Entries outside the scale cuts may be NaN.
    poles = np.where(sample.k > 0.09, np.nan, sample.poles)
    options = {"cosmology": abacus(), "z": 1.1}
    mocks = Covariance.from_mocks(noise := rng.normal(size=(200, 94)))
    cut = png.Sample(k=sample.k, poles=poles, covariance=mocks, k_max=(0.09, 0.05), **options)
    rows = np.r_[:42, 47:69]
    np.testing.assert_allclose(
        cut.covariance, np.cov(noise[:, rows].T) * compute_percival_factor(200, 64, 4)
    )

    modes, shot_noise, norm = np.zeros(47, int), np.array(5e3), np.array(1.0)
    power = jaxmf.statistics.PowerMultipoles(
        sample.k, sample.poles, K_EDGES, modes, shot_noise, norm, (0, 2), ""
    )
    measured = png.Sample.from_power(
        power, effective_volume=5e9 * (2 / 3) ** 2, window="none", **options
    )
    np.testing.assert_allclose(measured.covariance, sample.covariance, rtol=2e-3)


def test_default_mode_is_bphi_if_b_phi_has_a_prior():
    without_prior = png.Sample.simulated(K_EDGES, **SURVEY)
    with_prior = png.Sample.simulated(K_EDGES, **SURVEY, b_phi_prior=png.LRG3.published_prior)
    assert "b_phi" in png.posterior(with_prior).names
    assert "b_phi" in png.posterior(without_prior, priors={"b_phi": Normal(4.0, 1.0)}).names
    for sample, options in [
        (without_prior, {}),
        (with_prior, {"mode": "b-p"}),
        (with_prior, {"priors": {"p": 1.6}}),
    ]:
        assert "b_phi" not in png.posterior(sample, **options).names


@pytest.mark.long_running
def test_b_phi_from_expected_and_sampled_counts_matches_the_power_law():
    pair = make_power_law_halos(0.9), make_power_law_halos(0.75)
    hod = png.LRG3.hod(sigma=0.2, b_cen=-0.3, b_sat=-0.17)
    universe = png.SeparateUniverse(*pair)

    def compute_unbinned(hod):
        return compute_b_phi([expected_counts(box, hod).galaxies for box in pair], [0.9, 0.75])

    assert universe(hod) == pytest.approx(float(compute_unbinned(hod)), abs=2e-3)
    assert universe(hod.replace(log_m1=20.0)) == pytest.approx(4, abs=0.1)
    gradients = [jax.grad(function)(hod).alpha for function in (universe, compute_unbinned)]
    assert gradients[0] == pytest.approx(float(gradients[1]), rel=0.02)
    dense = hod.replace(f_ic=1.0, log_m_cut=12.2)
    noise = 16 / np.sqrt(expected_counts(pair[1], dense).galaxies)
    assert abs(png.sampled_b_phi(*pair, dense, KEY, [0.9, 0.75]) - universe(dense)) < 4 * noise

    hods = png.LRG2.draw(400)
    # One draw in each of 400 equally probable intervals of a Gaussian with three times the std.
    quantiles = special.ndtr((np.sort(hods.log_m_cut) - 12.64) / 0.51)
    np.testing.assert_allclose(quantiles, (np.arange(400) + 0.5) / 400, atol=0.51 / 400)
    assert hods.sigma.min() == pytest.approx(0.01)
    prior = universe.prior(hods)
    assert prior.values[7] == pytest.approx(float(universe(hods[7])), abs=1e-3)
    assert (prior.mean, prior.std) == (prior.values.mean(), prior.values.std())
    assert prior.empirical().mean == pytest.approx(prior.mean, abs=0.1 * prior.std)
    low_mass_hod = hod.replace(log_m_cut=11.0)
    for call in (
        lambda: universe.prior(png.LRG2.draw(400, log_m_cut=11.0)),
        lambda: universe(low_mass_hod),
        lambda: jax.grad(universe)(low_mass_hod),
        lambda: png.sampled_b_phi(*pair, low_mass_hod, KEY, [0.9, 0.75]),
    ):
        with pytest.raises(ValueError, match="lower log_m_min"):
            call()
    assert np.isnan(jax.jit(universe)(low_mass_hod))
    with pytest.raises(ValueError, match="equal sigma8"):
        png.SeparateUniverse(pair[0], pair[0])
    with pytest.raises(ValueError, match="a_cen needs halos with"):
        universe(png.LRG2.draw(4, a_cen=0.1))


def test_hods_from_chain_reads_tables_and_getdist_roots(tmp_path):
    names = ["logM_cut", "logM1", "logsigma", "alpha", "kappa", "ic", "Bcent", "chi2"]
    rows = np.array(
        [[3, 0, 12.5, 13.5, -1, 1, 0.5, 0.9, -0.1, 7], [1, 0, 13, 14, -2, 1, 0.5, 0.8, 0, 9]]
    )
    np.savetxt(
        tmp_path / "table.csv", rows, delimiter=";", header=";".join(["Weight", "lnp", *names])
    )
    np.savetxt(tmp_path / "root_1.txt", rows)
    (tmp_path / "root.paramnames").write_text("".join(f"{name}\t label\n" for name in names))
    for source in ("table.csv", "root"):
        hods = png.hods_from_chain(tmp_path / source, 8, alpha_c=0.2)
        assert sorted(hods.log_m_cut) == [12.5] * 6 + [13] * 2
        first = hods[int(hods.log_m_cut.argmin())]
        assert (first.sigma, first.f_ic, first.b_cen, first.alpha_c) == pytest.approx(
            (0.1, 0.9, -0.1, 0.2)
        )
    shutil.copyfile(DATA_DIRECTORY / "chain_v1.h5", tmp_path / "newer.h5")
    with h5py.File(tmp_path / "newer.h5", "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(ValueError, match="upgrade jaxmf"):
        png.hods_from_chain(tmp_path / "newer.h5", 8)
    with pytest.raises(ValueError, match="lacks log_m1, sigma"):
        png.hods_from_chain({"log_m_cut": [12.5], "alpha": [1], "kappa": [1]}, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": K_EDGES}, r"poles has shape \(2, 47\), but 48 k bins"),
        ({"covariance": np.eye(47)}, "47 k bins have 94 entries"),
        ({"covariance": np.eye(94) - 0.5 * np.eye(94)[::-1] * 3}, "not positive definite"),
        ({"poles": np.where(np.arange(47) == 5, [[1], [np.nan]], 1)}, "P2 is nan at k = 0.018"),
        ({"k_max": 0.009}, "only 2 entries"),
        ({"window": png.Window(np.ones((30, 94)), K_EDGES[:10])}, "transpose it"),
        ({"b_phi_prior": png.LRG1.published_prior}, "prior is for z = 0.5"),
    ],
)
def test_invalid_sample_arguments_are_rejected(changes, message):
    valid = {"k": K_EDGES[1:], "poles": np.ones((2, 47)), "covariance": np.eye(94)}
    with pytest.raises(ValueError, match=message):
        png.Sample(**valid | changes, cosmology=abacus(), z=1.1)
