"""Compare the held-out errors and training times of the default recipe and arXiv:2501.01698's.

The comparison `real` needs JAXMF_REFERENCE_DATA.
"""

import argparse
import os
import time
from pathlib import Path

import emulator_design
import jax
import numpy as np

from jaxmf.emulation import train

KEY = jax.random.key(0)


def compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def compare_on_real_data(recipes: list[str]) -> None:
    """Cross-validate on density-split monopoles of 7 AbacusSummit cosmologies, leaving one out."""
    directory = Path(os.environ["JAXMF_REFERENCE_DATA"]) / "data/emulator"
    parameters = np.load(directory / "test_params.npy")
    statistics = np.hstack(
        [np.load(directory / f"test_ds{quintile}_m0.npy") for quintile in (0, 4)]
    )
    groups, hod_indices = np.divmod(np.arange(len(parameters)), 999)
    is_training_hod = hod_indices >= 100
    samples = parameters[is_training_hod], statistics[is_training_hod]
    print("| error / samples' std | new HOD | new cosmology | seconds |\n|---|--:|--:|--:|")
    for recipe in recipes:
        rows = []
        for test_group in range(7):
            start = time.perf_counter()
            options = {"groups": groups[is_training_hod], "test_groups": [test_group]}
            emulator = train(*samples, KEY, recipe=recipe, **options)
            predictions = np.asarray(emulator(parameters, extrapolate=True))
            errors = (predictions - statistics) / statistics.std(axis=0)
            is_test = groups == test_group
            hod_error = compute_rms(errors[~is_test & ~is_training_hod])
            rows.append([hod_error, compute_rms(errors[is_test]), time.perf_counter() - start])
        print(
            "| {} | {:.4f} | {:.2f} | {:.0f} |".format(recipe, *np.mean(rows, axis=0)), flush=True
        )


def compare_on_design(recipes: list[str]) -> None:
    """Train on the Minkowski functionals of 85 cosmologies, with c000 to c004 as the test set."""
    dataset = emulator_design.load_dataset()
    is_dense = dataset["densities"] >= emulator_design.NUMBER_DENSITY
    is_test = np.isin(dataset["groups"], emulator_design.TEST_GROUPS)
    samples = dataset["parameters"][is_dense], dataset["statistics"][is_dense]
    options = {"groups": dataset["groups"][is_dense], "test_groups": emulator_design.TEST_GROUPS}
    covariance, repeat_count = np.cov(dataset["mocks"].T), dataset["repeats"].shape[1]
    scalings = np.diag(np.diag(covariance) ** -0.5), np.linalg.inv(np.linalg.cholesky(covariance)).T
    print("| error / data's error | each entry | whitened | seconds |\n|---|--:|--:|--:|")
    cases = [(recipe, None) for recipe in recipes] + [("default", covariance)]
    for recipe, matrix in cases:
        start = time.perf_counter()
        emulator = train(
            *samples, KEY, recipe=recipe, covariance=matrix, approximate=True, **options
        )
        seconds = time.perf_counter() - start
        predictions = np.asarray(emulator(dataset["parameters"][is_test], extrapolate=True))
        residuals = (predictions[:, None] - dataset["repeats"])[is_dense[is_test]]
        # Cross products of the residuals against independent mocks are unbiased by HOD noise.
        cross_products = [
            np.mean(scaled.sum(axis=1) ** 2 - np.sum(scaled**2, axis=1))
            for scaled in (residuals @ scaling for scaling in scalings)
        ]
        errors = np.sqrt(np.array(cross_products) / (repeat_count * (repeat_count - 1)))
        name = recipe + (", with the covariance" if matrix is not None else "")
        print("| {} | {:.3f} | {:.2f} | {:.0f} |".format(name, *errors, seconds), flush=True)


if __name__ == "__main__":
    checks = {"real": compare_on_real_data, "design": compare_on_design}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", default=list(checks), help=", ".join(checks))
    parser.add_argument("--recipes", nargs="*", default=["paper", "default"])
    arguments = parser.parse_args()
    for name in arguments.checks:
        checks[name](arguments.recipes)
