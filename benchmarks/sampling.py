"""Cases of `speed.py`: training an emulator, and sampling 11 parameters through a 4 x 512 one.

dynesty evaluates the same network in NumPy, with the same whitening folded into its output layer.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import gettempdir

import emulator_design
import jax
import numpy as np
from filelock import FileLock
from scipy import special
from timing import Baseline, Case, bind_eager, import_peer

from jaxmf import inference
from jaxmf.emulation import Emulator, train, train_density
from jaxmf.inference.posterior import Target
from jaxmf.mocks import CMASS_RANGES

KEY = jax.random.key(0)
TRAINING_OPTIONS = {
    "names": emulator_design.NAMES,
    "ranges": inference.COSMOLOGY_RANGES | CMASS_RANGES,
}
TRUTH = [0.02237, 0.12, 0.81, 0.965, 0, 3.046, -1, 0, 12.9, 13.9, -0.7, 1.0, 2.0, 0.3, 0.9]
SURVEY_VOLUME = 1.7e9
BBN_MEAN, BBN_STD = 0.02268, 0.00038


def train_emulator(dataset: dict[str, np.ndarray], recipe: str) -> Emulator:
    """Train on the HODs that reach the target number density."""
    is_dense = dataset["densities"] >= emulator_design.NUMBER_DENSITY
    samples = dataset["parameters"][is_dense], dataset["statistics"][is_dense]
    groups = dataset["groups"][is_dense]
    return train(*samples, KEY, groups=groups, recipe=recipe, **TRAINING_OPTIONS)


def load_emulators(scale: float = 1) -> list[Emulator]:
    """Return the emulators of the statistic and the density, cached in the temporary directory."""
    # `gpu.py` calls this from two processes.
    with FileLock(Path(gettempdir(), "jaxmf_emulators.lock")):
        dataset = emulator_design.load_dataset(scale)
        groups = dataset["groups"]
        paths = [
            Path(gettempdir(), f"jaxmf_{name}_{len(groups)}.h5") for name in ("paper", "density")
        ]
        if not all(map(Path.exists, paths)):
            train_emulator(dataset, "paper").save(paths[0])
            samples = dataset["parameters"], dataset["densities"]
            train_density(*samples, KEY, groups=groups, **TRAINING_OPTIONS).save(paths[1])
    return list(map(Emulator.load, paths))


def build_posterior(scale: float) -> inference.Posterior:
    """Build the posterior of a noisy data vector, with the covariance of the CMASS volume."""
    emulator, density_emulator = load_emulators(scale)
    mocks = emulator_design.load_dataset(scale)["mocks"]
    covariance = np.cov(mocks.T) * emulator_design.BOX_SIZE**3 / SURVEY_VOLUME
    data = np.random.default_rng(0).multivariate_normal(
        emulator(TRUTH), covariance, method="cholesky"
    )
    cut = inference.DensityCut(density_emulator, emulator_design.NUMBER_DENSITY)
    return inference.Posterior(
        emulator, data, covariance, inference.cmass_priors(), density_cut=cut
    )


def convert_to_numpy(emulator: Emulator, fixed: dict, free_names: tuple) -> Callable:
    """Return the emulator's first network as a NumPy function of the free parameters."""
    parameters = np.array([fixed.get(name, 0) for name in emulator.names], float)
    free_indices = [emulator.names.index(name) for name in free_names]
    network, scaler = jax.tree.map(np.asarray, emulator.members[0]), emulator.inputs
    *hidden_layers, output_layer = zip(network.weights, network.biases, strict=True)

    def evaluate_network(values: np.ndarray) -> np.ndarray:
        parameters[free_indices] = values
        x = ((parameters - scaler.centre) * scaler.factor).astype(np.float32)
        for weight, bias in hidden_layers:
            x = x @ weight + bias
            x *= special.expit(x)
        return x @ output_layer[0] + output_layer[1]

    return evaluate_network


def sample_with_dynesty(sampler_class: type, target: Target, min_ess: int) -> np.ndarray:
    priors, (low, high) = target.priors, target.priors.ranges
    compute_residual, compute_log_density = (
        convert_to_numpy(emulator, priors.fixed, priors.names)
        for emulator in (*target.likelihood.parts, target.cut.density)
    )
    min_log_density = np.log(target.cut.minimum / target.cut.density.unit[0])
    cdf_low, cdf_high = special.ndtr((np.array([low[0], high[0]]) - BBN_MEAN) / BBN_STD)

    def transform_unit_cube(quantiles: np.ndarray) -> np.ndarray:
        values = low + quantiles * (high - low)
        cdf = cdf_low + quantiles[0] * (cdf_high - cdf_low)
        values[0] = BBN_MEAN + BBN_STD * special.ndtri(cdf)
        return values

    def compute_log_likelihood(values: np.ndarray) -> float:
        if compute_log_density(values)[0] < min_log_density:
            return -np.inf
        return -float(np.sum(compute_residual(values) ** 2)) / 2

    rng = np.random.default_rng(0)
    sampler = sampler_class(compute_log_likelihood, transform_unit_cube, len(low), rstate=rng)
    sampler.run_nested(n_effective=min_ess, print_progress=False)
    return sampler.results.samples_equal(rng)


def training_cases(scale: float) -> Iterator[Case]:
    dataset = emulator_design.load_dataset(scale)
    baseline = Baseline("the paper's recipe", partial(train_emulator, dataset, "paper"))
    name = f"training, {len(dataset['groups']):,} HODs"
    yield Case(name, bind_eager(lambda: train_emulator(dataset, "default").residuals), [baseline])


def sampling_cases(scale: float) -> Iterator[Case]:
    fit, min_ess, hmc_draws, baselines = build_posterior(scale), round(20_000 * scale**3), [], []

    def run_hmc() -> None:
        chain = inference.sample(fit, KEY, effective_size=min_ess)
        hmc_draws[:] = [chain.draws.reshape(-1, len(chain.names))]

    def run_dynesty() -> None:
        draws = sample_with_dynesty(sampler_class, fit.target, min_ess)
        shift = (draws.mean(axis=0) - hmc_draws[0].mean(axis=0)) / hmc_draws[0].std(axis=0)
        np.testing.assert_array_less(np.abs(shift), 0.1 + 5 / min_ess**0.5)

    if sampler_class := import_peer("dynesty", "DynamicNestedSampler"):
        baselines.append(Baseline("dynesty", run_dynesty))
    yield Case(f"HMC, {min_ess:,} effective samples", bind_eager(run_hmc), baselines)
    if jax.default_backend() != "cpu":
        long_run = bind_eager(inference.sample, fit, KEY, effective_size=10 * min_ess)
        yield Case(f"HMC, {10 * min_ess:,} effective samples", long_run)
