import blackjax.diagnostics
import jax
import numpy as np
import pytest
from scipy import signal

from jaxmf.inference.diagnostics import compute_bulk_ess, compute_r_hat


def make_autoregressive_draws(rng, correlation, shape):
    noise = rng.normal(size=(shape[0], shape[1] + 100))
    return signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise)[:, 100:]


def test_diagnostics_match_blackjax(rng):
    shape = (16, 401)
    stationary = make_autoregressive_draws(rng, 0.5, shape)
    columns = {
        "stationary": stationary,
        "slow": make_autoregressive_draws(rng, 0.9, shape),
        "drifting": stationary + np.linspace(-0.4, 0.4, shape[1]),
        "tied": np.round(stationary),
        "heavy tails": np.sinh(3 * stationary),
        "unequal widths": stationary * np.linspace(0.5, 2, shape[0])[:, None],
    }
    draws = np.stack(list(columns.values()), axis=-1).astype(np.float32)
    with jax.numpy_rank_promotion("allow"):
        expected_ess = jax.jit(blackjax.diagnostics.ess_bulk)(draws)
        expected_r_hat = jax.jit(blackjax.diagnostics.rhat)(draws)
    # The libraries truncate the sum of autocorrelations at slightly different lags.
    np.testing.assert_allclose(compute_bulk_ess(draws), expected_ess, rtol=0.02)
    np.testing.assert_allclose(compute_r_hat(draws), expected_r_hat, rtol=1e-5)


def test_ess_matches_the_analytic_value_of_an_autoregressive_process(rng):
    draws = make_autoregressive_draws(rng, 0.5, (64, 1000))[..., None]
    assert compute_bulk_ess(draws)[0] == pytest.approx(64_000 * (1 - 0.5) / (1 + 0.5), rel=0.08)


def test_diagnostics_are_defined_for_constant_and_antithetic_draws(rng):
    draws = np.dstack([np.ones((16, 100)), make_autoregressive_draws(rng, -0.9, (16, 100))])
    np.testing.assert_array_equal(compute_bulk_ess(draws), [0, 1600])
    assert compute_r_hat(draws)[0] == np.inf


def test_new_chain_length_triggers_no_compilation(rng, compilations):
    for length in (100, 131, 400):
        compilations.clear()
        draws = rng.normal(size=(16, length, 3))
        assert compute_bulk_ess(draws).min() > 0.7 * 16 * length
        assert compute_r_hat(draws).max() < 1.01
        assert length == 100 or not compilations
