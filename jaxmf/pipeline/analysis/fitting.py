"""The task that fits one data vector."""

import dataclasses
import json
from typing import Any, NamedTuple

import numpy as np

from jaxmf.emulation import Emulator
from jaxmf.inference import (
    Chain,
    ConvergenceError,
    Covariance,
    DensityCut,
    Posterior,
    best_fit,
    derived_cosmology,
    sample,
)
from jaxmf.inference.priors import BBN_MEAN, LAMBDA_CDM, build_bbn_prior
from jaxmf.mocks.hod.design import sample_quantile_design
from jaxmf.pipeline.analysis.measuring import read_vectors
from jaxmf.pipeline.analysis.schema import FitOptions
from jaxmf.pipeline.analysis.training import MockGroup
from jaxmf.pipeline.engine.store import Store, derive_prng_key, make_cache_key

# Appendix B of arXiv:2501.01698.
VARIATIONS = ("no emulator error", "no phase term", "flat omega_b", "no density prior")
_PRIOR_POINTS = 4096
_FIT_METHODS_VERSION = 3  # raised when a likelihood or a summary changes, so no mock is redone


class StoredDataVector(NamedTuple):
    """A data vector that has its own entries."""

    entries: dict[str, str]
    truth: dict[str, float]

    def locate(self, store: Store) -> tuple[dict[str, list[str]], int, dict[str, float]]:
        """Return each statistic's entries, the row in them, and the known true parameters."""
        return {name: [entry] for name, entry in self.entries.items()}, 0, self.truth


class RecoveryMock(NamedTuple):
    """A mock of a test cosmology, ranked by the distance of its HOD from the fiducial one."""

    group: MockGroup
    rank: int
    fiducial: dict[str, float]
    density: float

    def locate(self, store: Store) -> tuple[dict[str, list[str]], int, dict[str, float]]:
        """Return the same as `StoredDataVector.locate`."""
        hods, is_dense = self.group.read_hods(store, self.density)
        if self.rank >= is_dense.sum():
            raise ValueError(f"it has only {is_dense.sum()} mocks; lower validation.recovery")
        offsets = [
            (hods[n] - value)[is_dense] / np.ptp(hods[n]) for n, value in self.fiducial.items()
        ]
        row = np.argsort(np.linalg.norm(offsets, axis=0))[self.rank]
        truth = {name: float(hods[name][is_dense][row]) for name in self.fiducial}
        return self.group.batches, int(row), self.group.cosmology | truth


class FitModel(NamedTuple):
    """The inputs that all fits have in common. Its strings are the names of entries."""

    emulators: dict[str, str]
    covariance: dict[str, dict[str, str]]  # by term, and then by statistic
    density: float
    ranges: dict[str, list[float]]  # of the design, for each parameter that it varies
    constants: dict[str, float]  # the cosmological parameters that it does not
    derived_z: float | None  # the redshift of f sigma_8, if h follows from the acoustic scale


@dataclasses.dataclass(frozen=True)
class FitTask:
    """Stores a chain and its summary. That of an unconverged chain has only diagnostics."""

    name: str
    data: StoredDataVector | RecoveryMock
    statistics: list[str]
    columns: dict[str, list[int]]  # that scale cuts keep; they are hashed through the covariance
    model: FitModel
    options: FitOptions
    seed: int
    variation: str | None = None

    @property
    def outputs(self) -> list[str]:
        model, data = self.model, self.data
        emulators = [model.emulators[name] for name in (*self.statistics, "density")]
        terms = {t: [each[n] for n in self.statistics] for t, each in model.covariance.items()}
        vector = (
            [[data.entries[n] for n in self.statistics], data.truth]
            if isinstance(data, StoredDataVector)
            else data
        )
        options = self.options.model_dump(exclude={"variations", "z"})
        inputs = vector, emulators, terms, model[2:], options, self.seed, self.variation
        return [make_cache_key(kind, inputs, _FIT_METHODS_VERSION) for kind in ("chains", "fits")]

    def _build_priors(self, emulator: Emulator, truth: dict[str, float]) -> dict[str, Any]:
        from numpyro.distributions import Uniform

        # As arrays, so that all fits compile alike.
        options, widest = self.options, emulator.widest_ranges
        # Where no mock is dense enough to learn from, the density cut leaves no prior either.
        requested = self.model.ranges | options.priors
        ranges = {name: np.clip(requested[name], *widest[name]) for name in emulator.names}
        priors: dict[str, Any] = {name: Uniform(*map(np.asarray, ranges[name])) for name in ranges}
        if "omega_b" in priors and options.bbn and self.variation != "flat omega_b":
            priors["omega_b"] = build_bbn_prior(truth.get("omega_b", BBN_MEAN), *ranges["omega_b"])
        priors |= {
            n: truth.get(n, LAMBDA_CDM[n]) for n in sorted(options.fixed_extensions & set(priors))
        }
        known = truth if isinstance(self.data, RecoveryMock) else {}
        return (
            priors | self.model.constants | {n: known.get(n, v) for n, v in options.fixed.items()}
        )

    def build_posterior(self, store: Store) -> tuple[Posterior, dict[str, float]]:
        """Return the posterior, and the true parameters that are known."""
        model, names, (keys, row, truth) = self.model, self.statistics, self.data.locate(store)
        data = np.hstack([read_vectors(store, keys[n], self.columns.get(n))[row] for n in names])
        loaded = [Emulator.load(store.path(model.emulators[name])) for name in (*names, "density")]
        *emulators, density = (e.with_ranges(e.widest_ranges) for e in loaded)
        mocks = {
            term: np.hstack([store.read(entries[name])["vectors"] for name in names])
            for term, entries in model.covariance.items()
            if term == "data" or self.variation != "no phase term"
        }
        if self.variation != "no emulator error":
            mocks["emulator"] = np.hstack(
                [np.asarray(emulator.residuals) for emulator in emulators]
            )
        posterior = Posterior(
            emulators,
            data,
            Covariance.from_mocks(**mocks),
            self._build_priors(emulators[0], truth),
            density_cut=None
            if self.variation == "no density prior"
            else DensityCut(density, model.density),
            derived=None if model.derived_z is None else derived_cosmology(model.derived_z),
        )
        return posterior, truth

    def __call__(self, store: Store) -> None:
        posterior, truth = self.build_posterior(store)
        options = self.options.model_dump(include={"sampler", "effective_size", "max_draws"})
        try:
            chain = sample(
                posterior, derive_prng_key("fit", self.seed, self.statistics, truth), **options
            )
        except ConvergenceError as error:
            chain = error.chain
        summary = chain.diagnostics()
        if chain.converged:
            summary |= _summarize_parameters(posterior, chain, truth)
        chain.save(store.prepare_path(self.outputs[0]))
        store.write(self.outputs[1], summary=json.dumps(summary))

    def load_chain(self, store: Store) -> Chain:
        """Load the stored chain."""
        return Chain.load(store.path(self.outputs[0]))

    def load_summary(self, store: Store) -> dict[str, Any]:
        """Load the stored diagnostics and constraints."""
        return json.loads(store.read(self.outputs[1])["summary"])


def _summarize_parameters(
    posterior: Posterior, chain: Chain, truth: dict[str, float]
) -> dict[str, Any]:
    best, priors = best_fit(posterior, chain).parameters, posterior.target.priors
    prior = sample_quantile_design(
        dict(zip(priors.names, priors.distributions, strict=True)), _PRIOR_POINTS
    )
    # A mock's HOD may be unknown, and no derived parameter depends on it.
    known = {name: truth.get(name, best[name]) for name in priors.names}
    points = {n: np.append([best[n], known[n]], prior[n]) for n in priors.names}
    columns = points | posterior.derived_at(np.column_stack(list(points.values())))
    parameters = chain.statistics()
    for name, row in parameters.items():
        row |= {"best_fit": float(columns[name][0]), "prior_std": float(columns[name][2:].std())}
        if name in truth or ("sigma8" in truth and name not in chain.free):
            row["truth"] = truth.get(name, float(columns[name][1]))
            row["rank"] = float(np.mean(chain.samples[name] < row["truth"]))
    goodness = {name: fit._asdict() for name, fit in posterior.goodness_of_fit(best).items()}
    return {"parameters": parameters, "goodness_of_fit": goodness}
