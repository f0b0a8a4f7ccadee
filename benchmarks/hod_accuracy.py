"""Measure the accuracy of the HOD's gradient, of its fit and of the approximate simulator.

The check `halos` needs JAXMF_REFERENCE_DATA, and `power` the jax-cosmo extra.
"""

import argparse
import itertools
import os
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import h5py
import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxmf
from jaxmf.cosmology import EMULATOR_COSMOLOGIES, LinearPower, abacus, differentiable_power
from jaxmf.mocks import HOD, approximate_halos, capacity_needed, populate

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
LRG3 = HOD(log_m_cut=12.68, log_m1=13.6, sigma=0.37, alpha=0.72, kappa=0.51, f_ic=0.19)
CMASS = HOD(log_m_cut=12.8, log_m1=13.9, sigma=0.25, alpha=1.1, kappa=1.0, alpha_c=0.3, alpha_s=0.9)
STEP_SIZES = {"log_m_cut": 0.05, "log_m1": 0.1, "sigma": 0.05, "alpha": 0.15, "kappa": 0.5}
STEP_SIZES |= {"alpha_c": 0.2, "alpha_s": 0.15}


def check_gradient(mock_count: int = 600) -> None:
    """Compare the mean gradient with central differences, relative to each curve's peak."""
    grid, options = jaxmf.Grid(72, 400.0), {"number_density": 2.4e-4, "los": "z"}
    halos = approximate_halos(abacus("c000"), grid, 0.5, jax.random.key(0))
    statistic = jaxmf.MinkowskiStatistic(
        jaxmf.Box(grid, 15), np.linspace(-0.8, 1.6, 25), softness=0.05
    )
    capacity = capacity_needed(halos, CMASS, **options)

    @jax.jit
    def compute_derivatives(halos: jaxmf.mocks.Halos, key: jax.Array) -> jax.Array:
        def measure(shift: jax.Array) -> jax.Array:
            values = {name: getattr(CMASS, name) + shift[i] for i, name in enumerate(STEP_SIZES)}
            hod = CMASS.replace(**values)
            return statistic(populate(halos, hod, key, capacity=capacity, **options))

        steps = jnp.diag(jnp.array(list(STEP_SIZES.values())))
        upper, lower = jnp.split(jax.lax.map(measure, jnp.concatenate([steps, -steps])), 2)
        derivatives = jax.lax.map(jax.linearize(measure, jnp.zeros(len(STEP_SIZES)))[1], steps)
        return jnp.stack([derivatives, (upper - lower) / 2]).reshape(2, len(STEP_SIZES), 4, -1)

    keys = jax.random.split(jax.random.key(1), mock_count)
    derivatives, differences = np.stack(
        [compute_derivatives(halos, key) for key in keys], axis=1
    ).astype(float)
    peak = np.abs(differences.mean(axis=0)).max(axis=-1)
    errors = np.abs((derivatives - differences).mean(axis=0))
    noise = (derivatives - differences).std(axis=0).max(axis=-1) / np.sqrt(mock_count)
    print("| worst error (noise), % | W0 | W1 | W2 | W3 |\n|---|--:|--:|--:|--:|")
    for name, *rows in zip(
        STEP_SIZES, 100 * errors.max(axis=-1) / peak, 100 * noise / peak, strict=True
    ):
        print("|", name, *(f"| {e:.0f} ({n:.0f})" for e, n in zip(*rows, strict=True)), "|")


def check_halos() -> None:
    """Compare the mass function, and LRG3's density and power, with AbacusSummit."""
    reference_directory, grid = Path(os.environ["JAXMF_REFERENCE_DATA"]), jaxmf.Grid(256, 2000.0)
    key, edges = jax.random.key(0), np.linspace(12, 14.5, 11)
    with h5py.File(
        reference_directory / "data/halos/abacus_mass_functions_c000_ph000.hdf5"
    ) as file:
        for group in ("0", "8", "14"):
            z, log_masses = file[group]["z"][0], np.linspace(12.005, 14.495, 250)
            density = 10 ** np.interp(log_masses, file[group]["log_mass"], file[group]["log_n"])
            expected = density.reshape(10, -1).sum(axis=1) * 0.01 * 2000**3
            actual = np.histogram(np.log10(approximate_halos(abacus(), grid, z, key).masses), edges)
            print(f"mass function at z = {z}, over N-body:", (actual[0] / expected).round(3))

    paper = np.load(reference_directory / "reference/paper_lrg3.npz")
    halos = approximate_halos(abacus(), grid, 1.1, key).allow_truncation()
    galaxies = populate(halos, LRG3, jax.random.key(1), los="z")
    poles = jaxmf.power_multipoles(galaxies, grid, np.linspace(0.02, 0.1, 41), ells=(0, 2)).poles
    ratios = poles.mean(axis=1) / paper["c000_poles"][:, 7:].mean(axis=1)
    print(f"LRG3 over N-body: density {galaxies.count / 8e9 / paper['nbar']:.3f}; P0, P2", ratios)


def check_fit(trial_count: int = 6) -> None:
    """Measure the error of the example's fit, as chi-squares that include both mocks' noise."""
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLES_DIRECTORY / "fit_hod.py")))
    covariance, statistic = example.estimate_covariance(), example.build_statistic(example.GRID)
    halos, keys = example.make_halos(example.GRID, 999), jax.random.split(jax.random.key(0), 24)

    def compute_mean_vector(hod: HOD) -> np.ndarray:
        return np.mean(
            [statistic(populate(halos, hod, key, **example.OBSERVATION)) for key in keys], 0
        )

    true_vector = compute_mean_vector(example.TRUTH)
    print("| free | seconds | converged | by the fit's errors | between data vectors | 99.7% |")
    for trial, free in itertools.product(
        range(trial_count), (HOD.default_free, HOD.default_free[:2])
    ):
        start = time.perf_counter()
        result = example.run_fit(covariance, trial, free)
        seconds = time.perf_counter() - start
        offset = np.array(
            [getattr(result.hod, name) - getattr(example.TRUTH, name) for name in free]
        )
        # Unlike the chi-square of the parameters, this one is valid along a curved degeneracy.
        shift = compute_mean_vector(result.hod) - true_vector
        distances = (
            offset @ np.linalg.solve(result.covariance, offset),
            shift @ np.linalg.solve(2 * covariance.total(len(free)), shift),
            stats.chi2.ppf(0.997, len(free)),
        )
        print(
            f"| {len(free)} | {seconds:.0f} | {result.converged}",
            *(f"| {d:.1f}" for d in distances),
            "|",
            flush=True,
        )


def check_power() -> None:
    """Compare `differentiable_power` from c000 with CAMB, in the 85 `EMULATOR_COSMOLOGIES`."""
    anchor, k = LinearPower(abacus()), np.geomspace(1e-3, 1, 300)
    errors = [
        np.abs(differentiable_power(cosmology, anchor)(k, 0.5) / LinearPower(cosmology)(k, 0.5) - 1)
        for cosmology in map(abacus, EMULATOR_COSMOLOGIES)
    ]
    max_errors = np.max(errors, axis=1)
    print(
        f"largest error: {np.median(max_errors):.2%} in the median, {max_errors.max():.2%} at worst"
    )


if __name__ == "__main__":
    checks = {
        "gradient": check_gradient,
        "halos": check_halos,
        "fit": check_fit,
        "power": check_power,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", default=list(checks), help=", ".join(checks))
    for name in parser.parse_args().checks:
        checks[name]()
