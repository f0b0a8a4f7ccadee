"""Compare float32 on JAX's default device with float64 on the CPU, and with its own repeats.

Each difference is a result's maximum, relative to the result's largest absolute value.
Chi-squares are compared absolutely, at draws from the posterior.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import fnl
import jax
import jax.numpy as jnp
import minkowski
import numpy as np
import sampling

import jaxmf
from jaxmf import inference, png

REPEAT_COUNT, DRAW_COUNT = 20, 256
POSTERIORS = {
    "11 parameters": partial(sampling.build_posterior, 1),
    "f_NL": lambda: png.posterior(fnl.simulate_samples([None] * 3, f_nl=30.0), mode="bfnl"),
}


def add_gradient(function: Callable, *arguments: Any) -> Callable:
    """Return a call for the value, and the gradient of its squared sum in the first argument."""

    def compute_loss(*arguments: Any) -> tuple[jax.Array, jax.Array]:
        value = function(*arguments)
        return jnp.sum(value**2), value

    differentiate = jax.jit(jax.grad(compute_loss, has_aux=True))
    return lambda: differentiate(*arguments)[::-1]


def build_statistic_calls() -> dict[str, Callable]:
    """Measure 250,000 galaxies on 256^3 nodes. Gradients are in their weights."""
    grid = minkowski.make_grid(0.5)
    positions = jnp.asarray(
        minkowski.make_clustered_galaxies(grid, np.random.default_rng(0)), float
    )
    weights = jnp.asarray(np.random.default_rng(1).uniform(0.8, 1.2, len(positions)), float)
    box, k_edges = jaxmf.Box(grid, minkowski.RADIUS), np.linspace(0.01, 0.4, 40)
    statistics = {
        "smooth functionals": jaxmf.MinkowskiStatistic(
            box, minkowski.CURVE_THRESHOLDS, softness=0.03
        ),
        "P(k)": lambda catalog: jaxmf.power_multipoles(catalog, grid, k_edges).poles,
        "exact xi": jaxmf.CorrelationStatistic(box_size=grid.box_size),
    }

    def measure(statistic: Callable, weights: jax.Array, positions: jax.Array) -> jax.Array:
        return statistic(jaxmf.Catalog(positions, weights))

    hard = jaxmf.MinkowskiStatistic(box, minkowski.CURVE_THRESHOLDS)
    return {"hard functionals": lambda: [measure(hard, weights, positions)]} | {
        name: add_gradient(partial(measure, statistic), weights, positions)
        for name, statistic in statistics.items()
    }


def build_posterior_call(posterior: inference.Posterior, draws: np.ndarray) -> Callable:
    """Return a call for chi-square at each draw, and its gradient in units of the draws' spread."""
    target = posterior.target
    evaluate = jax.jit(jax.vmap(jax.value_and_grad(lambda free: -2 * target.terms(free)[0])))

    def call() -> list[np.ndarray]:
        values, gradients = jax.device_get(evaluate(jnp.asarray(draws, float)))
        return [values, gradients * draws.std(axis=0)]

    return call


def compute_reference(name: str | None = None, draws: np.ndarray | None = None) -> dict[str, Any]:
    """Evaluate one posterior, or by default the statistics, in float64 on the CPU."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    if name is None:
        return {name: jax.device_get(call()) for name, call in build_statistic_calls().items()}
    return {name: build_posterior_call(POSTERIORS[name](), draws)()}


def format_row(name: str, repeats: list, expected: list) -> str:
    cells = []
    for index, (values, exact) in enumerate(zip(zip(*repeats, strict=True), expected, strict=True)):
        scale = 1 if name in POSTERIORS and index == 0 else np.abs(exact).max()
        if name.endswith("functionals") and index == 0:  # each curve has its own unit
            lengths = [len(thresholds) for thresholds in minkowski.CURVE_THRESHOLDS]
            scale = np.maximum.reduceat(np.abs(exact), np.cumsum([0, *lengths[:-1]])).repeat(
                lengths
            )
        cells += [np.max(np.abs(values[0] - exact) / scale), np.max(np.ptp(values, axis=0) / scale)]
    return f"| {name} | {' | '.join(f'{cell:.0e}' if cell else '0' for cell in cells)} |"


def compare_precisions() -> list[str]:
    """Return the lines of a table."""
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        references, calls = [pool.submit(compute_reference)], build_statistic_calls()
        repeats = {}

        def repeat_calls() -> None:
            for name in [name for name in calls if name not in repeats]:
                repeats[name] = [jax.device_get(calls[name]()) for _ in range(REPEAT_COUNT)]

        repeat_calls()
        for name, build_posterior in reversed(POSTERIORS.items()):
            posterior = build_posterior()
            chain = inference.sample(posterior, sampling.KEY, effective_size=DRAW_COUNT)
            draws = chain.draws.reshape(-1, len(chain.names))[:DRAW_COUNT, : len(posterior.names)]
            references.append(pool.submit(compute_reference, name, draws))
            calls[name] = build_posterior_call(posterior, draws)
        repeat_calls()
        expected = {name: parts for future in references for name, parts in future.result().items()}
    header = ["| | value's error | its spread | gradient's error | its spread |", "|---" * 5 + "|"]
    return header + [format_row(name, repeats[name], expected[name]) for name in calls]


if __name__ == "__main__":
    print(*compare_precisions(), sep=os.linesep)
