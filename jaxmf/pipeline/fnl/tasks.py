"""The tasks of an f_NL analysis: priors, multipoles and fits."""

import dataclasses
import json
from typing import Any

import numpy as np

from jaxmf import png
from jaxmf.fields import Catalog, read_catalog
from jaxmf.fields.files import read_los
from jaxmf.fields.line_of_sight import resolve_los
from jaxmf.inference import Chain, ConvergenceError, Covariance, Term
from jaxmf.io.inputs import InputFile
from jaxmf.mocks import HOD, populate
from jaxmf.mocks.galaxies import is_approximate_mock
from jaxmf.mocks.halos.cosmologies import build_cosmology
from jaxmf.mocks.hod.design import build_hod
from jaxmf.pipeline.engine.store import Store, derive_prng_key, make_cache_key
from jaxmf.pipeline.fnl.schema import NO_WINDOW, FitSection, PriorSection, SampleSection
from jaxmf.pipeline.simulations import Simulation
from jaxmf.png.files import read_matrix, read_multipoles, read_window
from jaxmf.statistics import PowerMultipoles, PowerOptions
from jaxmf.statistics.power.covariance import compute_geometric_volume
from jaxmf.statistics.volume import PeriodicVolume

PRESETS = {"lrg1": png.LRG1, "lrg2": png.LRG2, "lrg3": png.LRG3}
PRESET_LOG_M_MIN = 11.0  # halos above this limit host all the galaxies of the presets
_INTERLACING = 3  # as in arXiv:2607.01314
_FIT_METHODS_VERSION = 2  # increment when only fits change, to keep stored priors and mocks


@dataclasses.dataclass(frozen=True)
class PriorTask:
    """The computation of b_phi for each HOD draw. If `pair` is empty, it has no outputs."""

    section: PriorSection
    pair: list[Simulation]
    chain: InputFile | None
    seed: int

    @property
    def name(self) -> str:
        return f"the prior {self.section.name}"

    @property
    def preset(self) -> png.Tracer:
        """The tracer that the section names, if it has the key `preset`."""
        return PRESETS[self.section.preset or ""]

    @property
    def identity(self) -> list[Any]:
        """The values that are hashed into cache keys."""
        settings = self.section.model_dump(exclude={"name", "halos", "chain", "empirical"})
        if self.section.preset:
            # Cache keys of stored priors use these field names, and do not depend on p.
            fields = settings["preset"] = dataclasses.asdict(self.preset)
            fields["volume"] = fields.pop("effective_volume")
            del fields["p"]
        # Only an unchanged preset in light enough halos is known to pass the check of halo masses,
        # so no other prior may come from a store that was written without that check.
        is_unchanged = self.section.preset and not self.section.hod and self.section.z is None
        if not is_unchanged or any(
            box.file or box.options["log_m_min"] > PRESET_LOG_M_MIN for box in self.pair
        ):
            settings["mass_coverage_checked"] = True
        digests = self.chain.identity if self.chain else []
        return [settings, [box.identity for box in self.pair], digests, self.seed]

    @property
    def outputs(self) -> list[str]:
        return [make_cache_key("priors", self.identity)] if self.pair else []

    def draw_hods(self) -> HOD:
        """Draw the batch of HODs from the chain or the preset."""
        options: dict[str, Any] = {"count": self.section.draws, "seed": self.seed}
        options |= self.section.hod
        if self.chain:
            return png.hods_from_chain(self.chain.path, **options)
        return self.preset.draw(**options)

    def __call__(self, store: Store) -> None:
        sigma8 = [box.parameters["sigma8"] for box in self.pair]
        universe = png.SeparateUniverse(*(box.load() for box in self.pair), sigma8=sigma8)
        min_density = 0.0 if self.chain else self.preset.min_density
        fields = dataclasses.asdict(universe.prior(self.draw_hods(), min_density=min_density))
        store.write(self.outputs[0], values=fields.pop("values"), fields=json.dumps(fields))

    def load_prior(self, store: Store) -> png.BPhiPrior:
        """Return the explicit, the published or the stored prior."""
        if self.section.gaussian:
            mean, std = self.section.gaussian
            return png.BPhiPrior(mean, std, "as given", self.section.z)
        if self.section.published and self.preset.published_prior:
            return self.preset.published_prior
        stored = store.read(self.outputs[0])
        return png.BPhiPrior(values=stored["values"], **json.loads(stored["fields"]))


@dataclasses.dataclass(frozen=True)
class PowerTask:
    """The multipoles of one sample: measured in a periodic box, or read from a file."""

    section: SampleSection
    files: dict[str, InputFile]
    simulation: Simulation | None
    hod: dict[str, float]
    cosmology: dict[str, float]
    z: float

    @property
    def name(self) -> str:
        return f"the sample {self.section.name}"

    @property
    def box_size(self) -> Any:
        """The side of the box in Mpc/h, or None for a survey."""
        return self.simulation.box_size if self.simulation else self.section.box_size

    @property
    def preset(self) -> png.Tracer | None:
        """The tracer that the section names."""
        return PRESETS.get(self.section.preset or "")

    @property
    def p(self) -> float | None:
        """The section's p, or else its preset's."""
        return self.preset.p if self.preset and self.section.p is None else self.section.p

    @property
    def approximate(self) -> bool:
        """Whether its galaxies are in approximate halos."""
        if self.simulation:
            return self.simulation.approximate
        return "catalog" in self.files and is_approximate_mock(self.files["catalog"].path)

    @property
    def los(self) -> str:
        """The section's line of sight, or by default that of its saved mock."""
        if "catalog" not in self.files or "los" in self.section.model_fields_set:
            return self.section.los
        return resolve_los(None, read_los(self.files["catalog"].path))

    @property
    def k_edges(self) -> np.ndarray:
        """The bin edges in h/Mpc."""
        k_min, k_max = self.section.k_range
        return np.linspace(k_min, k_max, self.section.k_bins + 1)

    @property
    def outputs(self) -> list[str]:
        if self.section.multipoles:
            return []
        source = self.simulation.identity if self.simulation else self.files["catalog"].identity
        settings = self.section.model_dump(include={"ells", "los", "k_range", "k_bins", "box_size"})
        return [make_cache_key("multipoles", source, self.hod, settings | {"los": self.los})]

    @property
    def identity(self) -> list[Any]:
        """The values that are hashed into cache keys."""
        settings = self.section.model_dump(exclude={"prior", "mock", *self.files})
        files = {key: file.identity for key, file in self.files.items()}
        preset = self.preset and [self.preset.effective_volume, self.preset.p]
        return [settings, files, self.outputs, self.cosmology, self.z, preset]

    def __call__(self, store: Store) -> None:
        section = self.section
        galaxies: Catalog
        if self.simulation:
            key = derive_prng_key("galaxies", self.simulation.lineage, self.z)
            galaxies = populate(self.simulation.load(), build_hod(self.hod), key, los=self.los)
        else:
            galaxies = read_catalog(self.files["catalog"].path, box_size=self.box_size)
        edges = self.k_edges.tolist()
        options = PowerOptions(k_edges=edges, ells=section.ells, interlacing=_INTERLACING)
        power = options.prepare(PeriodicVolume(self.box_size, los=self.los)).multipoles(galaxies)
        store.write(self.outputs[0], k=power.k, poles=power.poles, shot_noise=power.shot_noise)

    def get_scale_cuts(self, fit: FitSection) -> dict[str, np.ndarray]:
        """Return the `k_min` and `k_max` of `fit`, which default to the sample's `k_range`."""
        k_min, k_max = self.section.k_range
        return {"k_min": np.squeeze(fit.k_min or k_min), "k_max": np.squeeze(fit.k_max or k_max)}

    def build_sample(self, store: Store, fit: FitSection, **options: Any) -> png.Sample:
        """Build the `Sample` for `fit`. `options` are further arguments of `Sample`."""
        section, edges = self.section, self.k_edges
        if section.multipoles:
            k, poles = read_multipoles(self.files["multipoles"].path, section.ells)
            shot_noise = 1 / (section.number_density or np.inf)
        else:
            stored = store.read(self.outputs[0])
            k, poles, shot_noise = stored["k"], stored["poles"], stored["shot_noise"]
        is_off_bins = len(k) != section.k_bins or ((k < edges[:-1]) | (k > edges[1:])).any()
        if is_off_bins and (self.box_size or not section.covariance):
            raise ValueError(
                f"its {len(k)} values of k, from {k[0]:.4g} to {k[-1]:.4g}, are not one in each of "
                f"the {section.k_bins} bins of k_range; set k_range and k_bins to match them"
            )
        options |= {"cosmology": build_cosmology(self.cosmology), "z": self.z, "name": section.name}
        options |= self.get_scale_cuts(fit) | section.model_dump(include={"q_par", "q_perp"})
        options |= {"approximate": self.approximate, "p": self.p}
        if "window" in self.files:
            options["window"] = read_window(self.files["window"].path)
        if section.covariance:
            if side := self.box_size:
                options["window"] = png.box_window(side, edges, ells=section.ells, los=self.los)
            term = Term(read_matrix(self.files["covariance"].path), section.covariance_mocks)
            covariance = Covariance({"data": term})
            return png.Sample(k=k, poles=poles, ells=section.ells, covariance=covariance, **options)
        modes, norm = np.zeros(len(k), int), np.array(np.nan)  # placeholders, which are not read
        arrays = k, poles, edges, modes, np.array(shot_noise), norm
        power = PowerMultipoles(*arrays, tuple(section.ells), "")
        if section.window == NO_WINDOW:
            options["window"] = NO_WINDOW
        options |= section.model_dump(include={"fkp_power", "covariance_recipe"})
        options["los"] = self.los
        options["effective_volume"] = self._select_effective_volume(float(shot_noise))
        return png.Sample.from_power(power, box_size=self.box_size, **options)

    def _select_effective_volume(self, shot_noise: float) -> float | None:
        """Return the section's value, else the preset's, or None if the box has larger errors."""
        section = self.section
        if section.effective_volume or not self.preset:
            return section.effective_volume
        volume: Any = self.preset.effective_volume
        if section.covariance_recipe != "paper":
            volume = compute_geometric_volume(volume, 1 / shot_noise, section.fkp_power)
        is_box_smaller = self.box_size and self.box_size**3 < volume
        return None if is_box_smaller else self.preset.effective_volume


@dataclasses.dataclass(frozen=True)
class FitTask:
    """One fit. Its chain is stored even if it has not converged."""

    section: FitSection
    members: list[tuple[PowerTask, PriorTask | None]]
    effective_size: int
    seed: int

    @property
    def name(self) -> str:
        return f"the fit {self.section.name}"

    @property
    def outputs(self) -> list[str]:
        members = [(s.identity, p and [p.identity, p.section.empirical]) for s, p in self.members]
        settings = self.section.model_dump(exclude={"name", "samples", "priors", "corner"})
        inputs = members, settings, self.effective_size, self.seed, _FIT_METHODS_VERSION
        return [make_cache_key("chains", *inputs)]

    def __call__(self, store: Store) -> None:
        from numpyro.distributions import Uniform

        section, samples = self.section, []
        for power, prior in self.members:
            b_phi_prior: Any = prior and prior.load_prior(store)
            samples.append(power.build_sample(store, section, b_phi_prior=b_phi_prior))
            if prior and prior.section.empirical:
                samples[-1].b_phi_prior = b_phi_prior.empirical()
        options: dict[str, Any] = {"mode": section.mode, "effective_size": self.effective_size}
        options["priors"] = {"f_nl": Uniform(*map(np.array, section.f_nl_range))}
        options["priors"] |= section.model_dump(include={"p"}, exclude_none=True)
        try:
            chain = png.fit(samples, derive_prng_key("fit", self.outputs), **options)
        except ConvergenceError as error:
            chain = error.chain
        chain.save(store.prepare_path(self.outputs[0]))

    def load_chain(self, store: Store) -> Chain:
        """Load the stored chain."""
        return Chain.load(store.path(self.outputs[0]))
