import dataclasses

import h5py
import jax
import numpy as np
import pytest
from helpers import DATA_DIRECTORY
from numpyro.distributions import Normal, Uniform

import jaxmf
from jaxmf.emulation import Emulator, Recipe, train, train_density
from jaxmf.emulation.emulator import InputScaler
from jaxmf.emulation.network import Network
from jaxmf.inference import Posterior

KEY, NAMES, X = jax.random.key(0), ("omega", "tilt", "cut", "slope"), np.linspace(0, 1, 6)
SMALL_RECIPE = Recipe(width=32, depth=2, batch_size=64, learning_rate=0.02, least_steps=1500)


def compute_truth(parameters):
    """Return a positive data vector whose entries span six orders of magnitude."""
    omega, tilt, cut, slope = np.moveaxis(parameters[..., None], -2, 0)
    return 10 ** (-6 * X) * np.exp(
        4 * omega * np.cos(3 * X) + tilt * X + np.sin(cut - 12 + slope * X)
    )


def make_design(cosmology_count=40, seed=0):
    """Return 1,200 rows of parameters, and the index of each row's cosmology."""
    rng, groups = np.random.default_rng(seed), np.arange(1200) % cosmology_count
    cosmological = rng.uniform([0.1, 0.9], [0.2, 1.1], (cosmology_count, 2))[groups]
    return np.hstack([cosmological, rng.uniform([12, 0.5], [13.5, 1.5], (1200, 2))]), groups


@pytest.fixture(scope="module")
def emulator():
    """Train without `groups`, so that `train` infers them."""
    parameters = make_design()[0]
    statistics = compute_truth(parameters) * np.random.default_rng(1).normal(1, 0.02, (1200, 6))
    options = {
        "transform": "log",
        "recipe": SMALL_RECIPE,
        "approximate": True,
        "ranges": {"cut": (11.9, 13.6)},
    }
    return train(parameters, statistics, KEY, names=NAMES, **options)


@pytest.mark.long_running
def test_error_on_new_cosmologies_is_below_the_training_noise(emulator):
    parameters = make_design(1200, seed=2)[0]
    assert np.std(emulator(parameters) / compute_truth(parameters)) < 0.01
    point, steps = parameters[0], 1e-5 * np.eye(4)
    jacobian = jax.jacfwd(emulator)(point)
    expected = (compute_truth(point + steps) - compute_truth(point - steps)).T / 2e-5
    relative_errors = np.abs(jacobian - expected) / compute_truth(point)[:, None]
    assert (relative_errors * np.ptp(parameters, axis=0)[None]).max() < 0.15
    by_name = dict(zip(NAMES, point, strict=True))
    np.testing.assert_allclose(jax.jit(emulator)(by_name), emulator(parameters)[0], rtol=1e-5)


def test_out_of_range_parameters_raise_or_give_nan_under_jit(emulator):
    in_range, out_of_range = np.array([0.22, 1, 11.9, 1]), np.array([0.15, 1, 11.7, 1])
    assert np.isfinite(emulator(in_range)).all()
    with pytest.raises(ValueError, match=r"cut is 11\.7, far beyond the training samples' 12"):
        emulator(out_of_range)
    with pytest.raises(ValueError, match="omega is 1, far beyond"):
        jax.jacfwd(emulator)(in_range[[1, 0, 2, 3]])
    assert np.isfinite(emulator(out_of_range, extrapolate=True)).all()
    assert np.isnan(jax.jit(emulator)(dict(zip(NAMES, out_of_range, strict=True)))).all()


def test_residuals_are_held_out_by_group_and_untransformed(emulator):
    assert emulator.residuals.shape == (2 * 5 * 30, 6)
    assert emulator.provenance["held_out_groups"] == 10
    rms = np.sqrt(np.mean(compute_truth(make_design()[0]) ** 2, axis=0))
    np.testing.assert_allclose(emulator.residuals.std(axis=0) / rms, 0.022, rtol=0.3)
    assert "approximate halos" in str(emulator)
    band = jaxmf.plots.plot_emulator_error(emulator, 0.02 * rms).axes[0].collections[1]
    assert 0.7 < np.abs(band.get_paths()[0].vertices[:, 1]).mean() < 1.4


def test_test_groups_are_excluded_and_distant_cosmologies_shrink_to_the_mean():
    parameters, groups = make_design(3)
    statistics = np.log(compute_truth(parameters))
    shifted_statistics = statistics + 100.0 * (groups == 2)[:, None]
    options = {
        "groups": np.char.add("c", groups.astype(str)),
        "test_groups": ["c2"],
        "covariance": 1e-4 * np.eye(6),
        "recipe": SMALL_RECIPE,
    }
    emulator = train(parameters, shifted_statistics, KEY, **options)
    np.testing.assert_allclose(emulator.residuals.mean(), 100, atol=1)
    assert emulator.provenance["mean_error"] == pytest.approx(1e4, rel=0.01)
    assert np.abs(emulator(parameters[groups < 2]) - statistics[groups < 2]).mean() < 0.01
    distant, central = parameters[:50].copy(), parameters[:50].copy()
    distant[:, :2], central[:, :2] = 30, parameters[:2, :2].mean(axis=0)
    np.testing.assert_allclose(emulator(distant, extrapolate=True), emulator(central), atol=0.01)
    with pytest.raises(ValueError, match="p0 is 30, far beyond"):
        emulator(distant)


def test_training_without_a_fixed_epoch_count_stops_early():
    parameters, groups = make_design()
    expected, step_counts = compute_truth(parameters)[:, 2], []
    densities = expected * np.random.default_rng(1).normal(1, 0.03, 1200)
    recipe = Recipe(16, 2, 1, 64, 0.01, (0.01,), epochs=None, tailored=False)
    emulator = train_density(
        parameters, densities, KEY, groups=groups, recipe=recipe, progress=step_counts.append
    )
    assert 30 < len(step_counts) < 1000
    assert np.std(emulator(parameters)[:, 0] / expected) < 0.02
    assert len(emulator.provenance["test_groups"]) == 5


def test_emulator_round_trips_through_hdf5(emulator, tmp_path):
    emulator.save(tmp_path / "emulator.h5")
    loaded = Emulator.load(tmp_path / "emulator.h5")
    jax.tree.map(np.testing.assert_array_equal, loaded, emulator)
    stored, point = Emulator.load(DATA_DIRECTORY / "emulator_v1.h5"), np.array([0.15, 1, 12.7, 1])
    assert (stored.names, stored.transform, stored.ranges[0, 2]) == (NAMES, "log", 11.9)
    np.testing.assert_allclose(stored(point), compute_truth(point), rtol=0.02)


def test_input_scaler_is_stored_under_the_version_1_dataset_names(tmp_path):
    scaler = InputScaler(np.zeros(4), np.ones(4), np.eye(4), np.arange(4) < 2)
    emulator = dataclasses.replace(Emulator.load(DATA_DIRECTORY / "emulator_v1.h5"), inputs=scaler)
    emulator.save(path := tmp_path / "emulator.h5")
    with h5py.File(path) as file:
        assert set(file["inputs"]) == {"centre", "factor", "to_ball", "fading"}
    jax.tree.map(np.testing.assert_array_equal, Emulator.load(path).inputs, scaler)


def test_priors_must_stay_in_the_declared_range(emulator):
    priors = {"omega": Uniform(0.12, 0.18), "tilt": 1.0, "cut": Uniform(11.9, 13.6), "slope": 1.0}

    def build_posterior(**overrides):
        return Posterior(emulator, np.ones(6), np.eye(6), priors | overrides)

    assert build_posterior().approximate
    assert build_posterior().log_density([0.15, 20.0]) == -np.inf
    for overrides, message in [
        ({"cut": Uniform(11.8, 13)}, "the prior of cut, 11.8 to 13, extends beyond"),
        ({"slope": Normal(1, 0.01)}, "truncate it"),
        ({"tilt": 1.2}, "the prior of tilt"),
        ({"other": Normal(0, 1)}, "other has a prior, but the model"),
    ]:
        with pytest.raises(ValueError, match=message):
            build_posterior(**overrides)
    for wrapped in (lambda values: 2 * emulator(values), jax.jit(emulator)):
        with pytest.raises(ValueError, match="the prior of tilt"):
            Posterior(wrapped, np.ones(6), np.eye(6), priors | {"tilt": 1.2})
    with pytest.raises(ValueError, match="by at most 10%"):
        emulator.with_ranges({"cut": (11.8, 13.5)})


def test_float32_chi_square_matches_float64_for_entries_over_six_decades(rng):
    network = Network.init_random((11, 512, 512, 512, 512, 432), 2.0, rng)
    scales = 10 ** rng.uniform(-7, -1, 432)
    # The signal is 100 sigma and the mean 1,000 sigma. Adjacent entries have a correlation of 0.9.
    network = network.compose_affine(np.diag(scales), 10 * scales)
    lags = np.abs(np.subtract.outer(np.arange(432), np.arange(432)))
    covariance = 1e-4 * np.outer(scales, scales) * 0.9**lags
    bounds, names = np.outer([-1.0, 1], np.ones(11)), tuple("abcdefghijk")
    scaler, history = InputScaler(np.zeros(11), np.ones(11)), '{"approximate": false}'
    emulator = Emulator(scaler, (network,), None, bounds, bounds, None, names, None, history)

    def predict_in_float64(x):
        layers = [
            [np.asarray(values, float) for values in layer]
            for layer in zip(network.weights, network.biases, strict=True)
        ]
        for weight, bias in layers[:-1]:
            x = x @ weight + bias
            x = x / (1 + np.exp(-x))
        return x @ layers[-1][0] + layers[-1][1]

    truth = np.float32(rng.uniform(-0.8, 0.8, 11))
    data = rng.multivariate_normal(predict_in_float64(truth), covariance, method="cholesky")
    posterior = Posterior(emulator, data, covariance, dict.fromkeys(names, Uniform(-1, 1)))
    for point in np.float32(truth + rng.normal(0, 2e-4, (8, 11))):
        residual = predict_in_float64(point) - data
        expected = residual @ np.linalg.solve(covariance, residual)
        actual = -2 * (posterior.log_density(point) + 11 * np.log(2))
        assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"statistics": np.ones((5, 6))}, "same number of rows.*got 1200 and 5"),
        ({"statistics": np.full((1200, 6), np.nan)}, "row 0, column 0 is nan"),
        ({"statistics": -np.ones((1200, 6)), "transform": "log"}, "needs positive"),
        ({"groups": np.zeros(1200)}, "at least 3 distinct labels, got 1"),
        ({"groups": np.arange(5)}, "groups must label each of 1200"),
        ({"test_groups": [99]}, r"test_groups=\[99\] must be a non-empty subset"),
        ({"names": list("aabc")}, "names must have 4 distinct entries"),
        ({"ranges": {"p2": (0, 20)}}, "by at most 10%"),
        ({"covariance": np.ones((6, 6))}, "singular"),
        ({"recipe": "best"}, "recipe must be"),
    ],
)
def test_invalid_training_arguments_raise_a_descriptive_error(overrides, message):
    parameters, groups = make_design()
    arguments = {"statistics": compute_truth(parameters), "groups": groups} | overrides
    with pytest.raises(ValueError, match=message):
        train(parameters, key=KEY, **arguments)


def test_training_fits_repeated_realisations_of_each_point():
    parameters = np.repeat(make_design(1200)[0][:400], 3, axis=0)
    statistics = compute_truth(parameters)
    emulator = train(parameters, statistics, KEY, transform="log", recipe=SMALL_RECIPE)
    errors = np.log(emulator(parameters) / statistics)
    assert errors.std() < 0.1 * np.log(statistics).std(axis=0).mean()
