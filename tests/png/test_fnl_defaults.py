"""The covariance, the window and p of an f_NL fit, in the Python interface."""

import jax
import numpy as np
import pytest
from helpers.fnl import K_EDGES, QUASAR_B_PHI, THEORY, simulate_quasars
from numpyro.distributions import Normal

from jaxmf import Grid, png, power_multipoles
from jaxmf.statistics import PowerMultipoles, effective_volume, power_covariance

pytestmark = pytest.mark.usefixtures("one_device")
KEY = jax.random.key(0)


@pytest.fixture
def quasars():
    pytest.importorskip("camb")
    return simulate_quasars(effective_volume=5e9)


def make_power(k, poles, number_density):
    modes, shot_noise, norm = np.zeros(len(k), int), np.array(1 / number_density), np.array(1.0)
    return PowerMultipoles(k, poles, K_EDGES, modes, shot_noise, norm, (0, 2), "")


@pytest.mark.parametrize("density", [5e-4, 3e-5])
def test_effective_volume_gives_the_fkp_error(density):
    power, mode_density = 1e4, 4 * np.pi / 3 * np.diff(K_EDGES**3) / (2 * np.pi) ** 3
    volume = effective_volume([0.4, 0.5, 0.6], [density, density / 2], area=17_000)
    options = {"ells": (0,), "number_density": density, "effective_volume": volume}
    covariance = power_covariance(K_EDGES, np.full((1, 47), power), **options)
    np.testing.assert_allclose(
        np.diag(covariance), 2 * power**2 / (volume * mode_density), rtol=1e-5
    )
    with pytest.raises(ValueError, match="exactly one of volume"):
        power_covariance(K_EDGES, np.full((1, 47), power), **options, volume=1e9)


@pytest.mark.long_running
def test_covariance_matches_the_scatter_of_clustered_mocks(rng):
    """The mocks are Poisson samples of a Gaussian field, and shot noise dominates the variance."""
    side, cells, density, mock_count = 800.0, 16, 1e-4, 600
    grid, edges = Grid(cells, side), np.array([0.02, 0.035, 0.05])
    cell_volume, power = (side / cells) ** 3, 1e4
    nodes = np.indices(grid.shape).reshape(3, -1).T * side / cells
    contrast = rng.normal(0, np.sqrt(power / cell_volume), (mock_count, len(nodes)))
    counts = rng.poisson(density * cell_volume * np.maximum(1 + contrast, 0))
    # One point for each cell, weighted by its count, so that there is no aliasing. The estimator
    # treats each point as one weighted galaxy, so its shot noise is added back.
    options = {"ells": (0, 2), "scheme": "ngp", "interlacing": 1, "compensate": False}

    @jax.jit
    def measure(weights):
        measured = power_multipoles(nodes, grid, edges, weights=weights, **options)
        return measured.poles.at[0].add(measured.shot_noise).ravel()

    variances = np.var([measure(row.astype(float)) for row in counts], axis=0, ddof=1)

    for fkp_power in (1e4, 3e4):
        volume = side**3 * (density * fkp_power / (1 + density * fkp_power)) ** 2
        survey = {"number_density": density, "effective_volume": volume, "fkp_power": fkp_power}
        expected = power_covariance(edges, [[power] * 2, [0] * 2], ells=(0, 2), **survey)
        # Four standard errors of a variance. Counting the shot noise twice gives 0.25.
        np.testing.assert_allclose(variances / np.diag(expected), 1, atol=0.23)


def test_simulated_and_measured_samples_count_the_shot_noise_once(quasars):
    expected = simulate_quasars(volume=5e9 * 1.5**2).covariance  # n P is 2
    power = make_power(quasars.k, quasars.poles, 2e-4)
    measured = png.Sample.from_power(power, effective_volume=5e9, window="none", **THEORY)
    for sample in (quasars, measured):
        np.testing.assert_allclose(sample.covariance, expected, rtol=2e-3)
    with pytest.raises(ValueError, match="takes no volume"):
        png.Sample.from_power(power, volume=5e9, box_size=2000, **THEORY)


def test_paper_recipe_reproduces_the_published_covariance(reference_data):
    pytest.importorskip("camb")
    paper = np.load(reference_data / "reference/paper_lrg3.npz")
    power = make_power(paper["k"], paper["c000_poles"], float(paper["nbar"]))
    options = {"covariance_recipe": "paper", "window": "none", **THEORY}
    sample = png.Sample.from_power(power, effective_volume=png.LRG3.effective_volume, **options)
    np.testing.assert_allclose(sample.covariance, paper["cov"], rtol=1e-4)


def test_from_power_requires_a_window(quasars):
    power = make_power(quasars.k, quasars.poles, 2e-4)
    with pytest.raises(ValueError, match="convolved with a window"):
        png.Sample.from_power(power, effective_volume=5e9, **THEORY)


def test_p_has_no_default(quasars):
    data = {"k": quasars.k, "poles": quasars.poles, "covariance": quasars.covariance, **THEORY}
    for function in (png.posterior, png.forecast, lambda sample: png.fit(sample, KEY)):
        with pytest.raises(ValueError, match="'b-p' needs p"):
            function(png.Sample(**data))

    truth = {"f_nl": 50.0, "b1": 2.1, "sigma_s": 3.0, "sn0": 0.0}
    for posterior in (
        png.posterior(quasars),
        png.posterior(png.Sample(**data, p=1.6)),
        png.posterior(png.Sample(**data, p=1.0), priors={"p": 1.6}),
    ):
        np.testing.assert_allclose(posterior.prediction(truth), quasars.poles.ravel(), rtol=1e-5)


def test_forecast_rejects_a_prior_that_gives_heavy_tails(quasars):
    with pytest.raises(ValueError, match=r"prior of b_phi, 4\.2\d \+- [12].* call fit"):
        png.forecast(quasars, priors={"b_phi": Normal(4.21, 2.0)})
    actual = png.forecast(quasars, priors={"b_phi": Normal(QUASAR_B_PHI, 0.01)}).errors["f_nl"]
    product_error = png.forecast(quasars, mode="bfnl").errors["b_phi_f_nl"]
    prior_variance = 600**2 / 12
    expected = ((QUASAR_B_PHI / product_error) ** 2 + 1 / prior_variance) ** -0.5
    assert actual == pytest.approx(expected, rel=0.01)
