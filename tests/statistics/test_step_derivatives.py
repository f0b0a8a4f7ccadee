"""Differentiating a step function raises an error, however the kernel is wrapped."""

import jax
import numpy as np
import pytest

import jaxmf
from jaxmf.mocks import HOD, Halos, populate
from jaxmf.statistics import pair_counts

GRID, EDGES = jaxmf.Grid(8, 50.0), np.array([0.0, 5, 11, 20])
POSITIONS = np.random.default_rng(0).uniform(0, 50, (99, 3))
FIELD = np.random.default_rng(1).normal(size=GRID.shape)
HARD_STATISTIC = jaxmf.MinkowskiStatistic(jaxmf.Box(GRID, 15.0), [-0.1, 0.1])
XI_STATISTIC = jaxmf.CorrelationStatistic(EDGES, box_size=50)

STEP_FUNCTIONS = {
    "field": (lambda x: jaxmf.minkowski_functionals(FIELD * x, GRID, [0.5]), "softness"),
    "thresholds": (lambda x: jaxmf.minkowski_functionals(FIELD, GRID, x[None]), "softness"),
    "statistic": (lambda x: HARD_STATISTIC(POSITIONS * x), "softness"),
    "joint": (
        lambda x: jaxmf.JointStatistic(XI_STATISTIC, HARD_STATISTIC)(
            jaxmf.Catalog(POSITIONS, x + FIELD.ravel()[:99] ** 2)
        ),
        "softness",
    ),
    "xi in positions": (lambda x: XI_STATISTIC(POSITIONS * x), "xi has no gradient"),
    "xi in box_size": (
        lambda x: jaxmf.correlation_multipoles(POSITIONS, EDGES, box_size=50 * x).poles,
        "xi has no gradient",
    ),
    "pairs in s_edges": (lambda x: pair_counts(POSITIONS, EDGES * x).counts, "xi has no gradient"),
    "pairs in others": (
        lambda x: pair_counts(POSITIONS, EDGES, others=POSITIONS + x).counts,
        "xi has no gradient",
    ),
    "ngp": (lambda x: jaxmf.paint(POSITIONS * x, GRID, scheme="ngp"), "ngp"),
}
TRANSFORMS = {
    "grad": lambda function: jax.grad(function)(1.0),
    "jvp of jit": lambda function: jax.jvp(jax.jit(function), (1.0,), (1.0,)),
    "jit of vmap of grad": lambda function: jax.jit(jax.vmap(jax.grad(function)))(np.ones(2)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("step", STEP_FUNCTIONS)
def test_differentiating_step_function_raises(step, transform):
    function, message = STEP_FUNCTIONS[step]
    with pytest.raises(ValueError, match=message):
        TRANSFORMS[transform](lambda x: function(x).sum())


def test_step_function_of_constants_is_allowed_under_grad():
    def compute_loss(weights):
        catalog = jaxmf.Catalog(POSITIONS, weights)
        scale = HARD_STATISTIC(jax.lax.stop_gradient(catalog))[0]
        return scale * jaxmf.paint(catalog, GRID, scheme="ngp").sum()

    gradient = jax.grad(jax.jit(compute_loss))(np.ones(99))
    np.testing.assert_allclose(gradient, HARD_STATISTIC(POSITIONS)[0], rtol=1e-6)


@pytest.mark.long_running
def test_wrapped_xi_is_differentiable_in_occupation_but_not_velocity_bias(rng):
    positions, velocities = rng.uniform(0, 50, (500, 3)), rng.normal(0, 300, (500, 3))
    box = {"box_size": 50, "z": 0.5, "cosmology": jaxmf.cosmology.abacus()}
    halos = Halos(10 ** rng.uniform(11.5, 14, 500), positions, velocities, **box)
    hod = HOD(log_m_cut=12.8, log_m1=13.9, sigma=0.2, alpha=1.0, kappa=1.0)

    def run_forecast(free):
        options = {"free": free, "los": "z", "draws": 2}
        return jaxmf.mocks.fisher_forecast(
            halos, lambda g: XI_STATISTIC(g), np.eye(6), hod, jax.random.key(0), **options
        )

    with pytest.raises(ValueError, match="xi has no gradient in positions"):
        run_forecast(["log_m_cut", "alpha_s"])

    def compute_monopole(log_m1):
        return XI_STATISTIC(
            populate(halos, hod.replace(log_m1=log_m1), jax.random.key(0), los="z")
        )[0]

    assert jax.grad(compute_monopole)(13.9) < 0  # fewer satellites, fewer close pairs
