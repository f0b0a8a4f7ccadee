import itertools

import jax
import numpy as np
import pytest

from jaxmf.emulation import Recipe, train, train_density
from jaxmf.emulation.groups import infer_groups
from jaxmf.inference import Covariance

KEY, NAMES = jax.random.key(0), ["omega", "tilt", "cut", "slope"]
RECIPE = Recipe(16, 2, 1, 64, 0.02, (0.015,), epochs=1, least_steps=750)


def cross_designs(*designs):
    """Return every combination of one row from each design; the first varies slowest."""
    return np.array([np.hstack(rows) for rows in itertools.product(*designs)])


def assert_same_partition(actual, expected):
    pair_count = len(set(zip(actual, expected, strict=True)))
    assert pair_count == len(set(actual)) == len(set(expected))


@pytest.mark.parametrize("cosmology_count", [3, 7, 40])
@pytest.mark.parametrize("shares_hods", [False, True])
def test_simulations_are_inferred(rng, cosmology_count, shares_hods):
    parameters = cross_designs(rng.random((cosmology_count, 2)), rng.random((500, 2)))
    if not shares_hods:
        parameters[:, 2:] = rng.random((len(parameters), 2))
    is_kept = rng.random(len(parameters)) < 0.8  # This imitates a density cut.
    expected = np.arange(len(parameters)) // 500
    assert_same_partition(infer_groups(parameters[is_kept], NAMES), expected[is_kept])


def test_simulations_that_vary_one_parameter_at_a_time_are_inferred(rng):
    cosmologies = np.array([[0, 0, 5], [1, 0, 5], [-1, 0, 5], [0, 1, 5], [0, -1, 5.0]])
    parameters = cross_designs(cosmologies, rng.random((100, 1)))
    assert_same_partition(infer_groups(parameters, NAMES), np.arange(500) // 100)


def test_rows_of_one_simulation_are_their_own_groups(rng):
    parameters = cross_designs(np.ones((1, 2)), rng.random((100, 2)))
    np.testing.assert_array_equal(infer_groups(parameters, NAMES), np.arange(100))


@pytest.mark.parametrize("function", [train, train_density])
@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 2), (50, 2)], {}, "2 of omega, tilt.*pass groups="),
        ([(20, 2), (30, 2)], {}, "20 of omega, tilt; 30 of cut, slope.*pass groups="),
        ([(3, 1), (50, 3)], {}, "3 of omega; 50 of tilt, cut, slope.*pass groups="),
        ([(5, 2), (50, 2)], {"test_groups": [0, 1]}, "test_groups needs groups="),
    ],
)
def test_ambiguous_simulations_raise_value_error(rng, function, shapes, options, message):
    parameters = cross_designs(*(rng.random(shape) for shape in shapes))
    with pytest.raises(ValueError, match=message):
        function(parameters, np.ones(len(parameters)), KEY, names=NAMES, **options)


@pytest.mark.long_running
def test_default_error_is_measured_on_held_out_cosmologies(reference_data):
    directory = reference_data / "data/emulator"
    parameters, statistics = (np.load(directory / f"test_{n}.npy") for n in ("params", "ds0_m0"))
    groups = np.arange(len(parameters)) // 999
    assert_same_partition(infer_groups(parameters, list("abcdefghijklmno")), groups)
    emulator = train(parameters, statistics, KEY, recipe=RECIPE)
    assert emulator.provenance["groups"] == 7
    assert len(emulator.residuals) == 2 * 999
    # Holding out single rows gives about 0.1; the mean of the other cosmologies scores 0.74.
    assert emulator.provenance["error"] > 0.4
    variances = np.diag(Covariance.from_mocks(emulator=emulator.residuals).matrix)
    rms = np.sqrt(np.mean(variances / statistics.var(axis=0)))
    assert rms == pytest.approx(emulator.provenance["error"], rel=1e-5)


def test_emulator_term_includes_the_mean_residual(rng):
    offset = np.array([5.0, -3.0, 0.0, 8.0])
    held_out, unseen = offset + rng.normal(size=(2, 4000, 4))
    matrix = Covariance.from_mocks(emulator=held_out).matrix
    chi_squared = np.sum(unseen * np.linalg.solve(matrix, unseen.T).T, axis=1)
    assert chi_squared.mean() == pytest.approx(4, rel=0.1)  # Without the mean, it is 102.


def test_changing_a_parameter_that_was_constant_in_training_raises(rng):
    parameters = {"w0": np.full(200, -1.0), "wa": np.zeros(200), "bias": rng.uniform(1, 3, 200)}
    emulator = train(parameters, parameters["bias"] ** 2, KEY, recipe=RECIPE)
    point = {"w0": -1.0, "wa": 0.0, "bias": 2.0}
    assert emulator(point)[0] == pytest.approx(4, rel=0.02)
    for name, value in {"w0": -0.9, "wa": 0.1}.items():
        with pytest.raises(ValueError, match=f"{name} is {value}, far beyond"):
            emulator(point | {name: value})
        assert np.isnan(jax.jit(emulator)(point | {name: value})).all()
