"""Measure the coverage of the sampler's credible intervals on simulated data vectors.

Each trial draws 11 parameters from the prior inside the density cut, a noise realisation, and a
covariance from 300 mocks. The noise is that of the CMASS volume plus a small emulator's error.
"""

import argparse
import time

import emulator_design
import jax
import numpy as np
from sampling import SURVEY_VOLUME, TRAINING_OPTIONS, load_emulators

from jaxmf import inference
from jaxmf.emulation import Recipe, train
from jaxmf.inference.ensemble import sample_initial_positions


def main(trial_count: int) -> None:
    _, density_emulator = load_emulators()
    dataset, rng, key = emulator_design.load_dataset(), np.random.default_rng(0), jax.random.key(0)
    is_dense = dataset["densities"] >= emulator_design.NUMBER_DENSITY
    box_covariance = np.cov(dataset["mocks"].T)
    samples = dataset["parameters"][is_dense], dataset["statistics"][is_dense]
    options = TRAINING_OPTIONS | {"groups": dataset["groups"][is_dense], "recipe": Recipe(64, 3, 1)}
    emulator = train(*samples, key, covariance=box_covariance, **options)
    cut = inference.DensityCut(density_emulator, emulator_design.NUMBER_DENSITY)
    survey_covariance = box_covariance * emulator_design.BOX_SIZE**3 / SURVEY_VOLUME
    cholesky_factor = np.linalg.cholesky(survey_covariance + np.cov(emulator.residuals.T))

    def simulate_posterior(mean: np.ndarray) -> inference.Posterior:
        noise = rng.normal(size=(301, len(cholesky_factor))) @ cholesky_factor.T
        covariance, priors = inference.Covariance.from_mocks(noise[1:]), inference.cmass_priors()
        return inference.Posterior(emulator, mean + noise[0], covariance, priors, density_cut=cut)

    template = simulate_posterior(np.zeros(len(cholesky_factor)))
    ranks, failure_count, start = [], 0, time.perf_counter()
    for trial, position in enumerate(sample_initial_positions(template.target, key, trial_count)):
        truth = np.asarray(template.target.priors.constrain(position)[0])
        posterior = simulate_posterior(template.prediction(truth))
        try:
            chain = inference.sample(posterior, jax.random.key(1 + trial))
        except inference.ConvergenceError as error:
            print(f"trial {trial}: {error}", flush=True)
            chain, failure_count = error.chain, failure_count + 1
        ranks.append(np.mean(chain.draws < truth, axis=(0, 1)))
    seconds = time.perf_counter() - start
    print(f"{failure_count} of {trial_count} trials did not converge; {seconds:.0f} s in total")
    for level in (0.68, 0.95):
        coverages = np.mean(np.abs(np.array(ranks) - 0.5) < level / 2, axis=0)
        standard_error = np.sqrt(level * (1 - level) / trial_count)
        by_name = ", ".join(
            f"{name} {coverage:.1%}"
            for name, coverage in zip(template.names, coverages, strict=True)
        )
        print(
            f"{level:.0%} intervals: mean coverage {coverages.mean():.1%}; "
            f"+- {standard_error:.1%} for {by_name}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=200)
    main(parser.parse_args().trials)
