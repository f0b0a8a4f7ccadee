"""Validation of an f_NL configuration, and construction of its tasks."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxmf import png
from jaxmf._backend.errors import add_context_to_errors, require_known_name
from jaxmf.io.inputs import InputFile, identify_input
from jaxmf.mocks import HOD
from jaxmf.mocks.halos.cosmologies import get_abacus_parameters
from jaxmf.mocks.hod.design import build_hod, merge_parameters
from jaxmf.pipeline.engine.store import Store
from jaxmf.pipeline.fnl.schema import NO_WINDOW, Config, FitSection, PriorSection, SampleSection
from jaxmf.pipeline.fnl.tasks import PRESET_LOG_M_MIN, PRESETS, FitTask, PowerTask, PriorTask
from jaxmf.pipeline.simulations import HaloSection, Simulation
from jaxmf.png.bias import as_sigma8_pair, compute_sigma8_pair
from jaxmf.png.sample import is_within_cuts, require_same_redshift
from jaxmf.png.tracers import list_chain_files

# Galaxy counts need a low halo mass limit and a small volume; multipoles need the reverse.
_PAIR_DEFAULTS = HaloSection(source="approximate", box_size=600.0, log_m_min=PRESET_LOG_M_MIN)
_MOCK_DEFAULTS = HaloSection(source="approximate", box_size=2000.0, cell_size=10.4)


def make_file_stem(fit_name: str) -> str:
    """Convert `fit_name` to a file name of at most 150 bytes."""
    stem = re.sub(r"[^\w+=-]+", "_", fit_name).strip("_")
    return stem.encode()[:150].decode(errors="ignore") or "fit"


class FnlPlan:
    """The tasks of a configuration, in the dictionaries `priors`, `samples` and `fits`."""

    def __init__(self, config: Config, directory: Path, store: Store):
        self.config, self.directory, self.store = config, directory, store
        with add_context_to_errors("cosmology"):
            self.cosmology = get_abacus_parameters(config.cosmology)
        self.priors = _build_tasks("priors", config.priors, self._plan_prior)
        self.samples = _build_tasks("samples", config.samples, self._plan_sample)
        fits = config.fits or [FitSection(name="b-p", mode="b-p", corner=True)]
        if not config.fits and any(sample.prior for sample in config.samples):
            has_p = all(sample.p is not None for sample in self.samples.values())
            fits = [FitSection(name="bphi", mode="bphi", corner=True), *(fits if has_p else [])]
        self.fits = _build_tasks("fits", fits, self._plan_fit)
        for pair in itertools.combinations(self.fits, 2):
            if len({make_file_stem(name).lower() for name in pair}) == 1:
                raise ValueError(f"fits: the names {pair} differ only in case or punctuation")

    def _identify(self, name: str, **options: Any) -> InputFile:
        return identify_input(self.directory, name, by_content=True, **options)

    def _locate(self, base: HaloSection, halos: HaloSection, box: tuple, **options: Any) -> Any:
        """Return the `Simulation` of `box`, which is a cosmology's name and its parameters."""
        options |= {"seed": self.config.seed, "store": self.store}
        return Simulation.locate(base, halos, self.directory, *box, **options)

    def _plan_prior(self, section: PriorSection) -> PriorTask:
        if (halos := section.halos) is None:
            return PriorTask(section, [], None, 0)
        if halos.cosmologies:
            boxes = [(name, get_abacus_parameters(name)) for name in halos.cosmologies]
        elif halos.source in (None, "approximate"):
            sigma8s = compute_sigma8_pair(self.cosmology["sigma8"])
            boxes = [(self.config.cosmology, self.cosmology | {"sigma8": s}) for s in sigma8s]
        else:
            raise ValueError(f"source={halos.source!r} needs cosmologies, such as c112 and c113")
        as_sigma8_pair([parameters["sigma8"] for _, parameters in boxes])
        if boxes[0][1] | {"sigma8": 0} != boxes[1][1] | {"sigma8": 0}:
            raise ValueError(f"cosmologies={halos.cosmologies} must differ only in sigma8")
        chain = None
        if section.chain:
            chain = self._identify(section.chain, list_files=list_chain_files)
        task = PriorTask(section, [], chain, self.config.seed)
        options = {"z": _get_redshift(section), "phase": halos.phase, "hods": task.draw_hods()}
        pair = [self._locate(_PAIR_DEFAULTS, halos, box, **options) for box in boxes]
        if pair[0].file and pair[0].file == pair[1].file:
            raise ValueError(f"both boxes are {pair[0].file.path}; add {{cosmology}} to path")
        return dataclasses.replace(task, pair=pair)

    def _choose_phase(self, section: SampleSection) -> int:
        """Give each simulated box its own phase, as a joint fit assumes independent samples."""
        simulated = [s.name for s in self.config.samples if s.mock and s.mock.path is None]
        return simulated.index(section.name) if section.name in simulated else 0

    def _plan_sample(self, section: SampleSection) -> PowerTask:
        preset, z = PRESETS.get(section.preset or ""), _get_redshift(section)
        file_keys = {"multipoles", "covariance", "window", "catalog"}
        names = section.model_dump(include=file_keys, exclude_none=True)
        if section.window == NO_WINDOW:
            del names["window"]
        files = {key: self._identify(name) for key, name in names.items()}
        simulation, hod = None, {}
        if mock := section.mock:
            hod = merge_parameters(preset.means if preset else {}, mock.hod)
            phase = self._choose_phase(section) if mock.phase is None else mock.phase
            box, hods = (self.config.cosmology, self.cosmology), build_hod(hod)
            defaults = _MOCK_DEFAULTS.model_copy(update={"log_m_min": _choose_log_m_min(hods)})
            simulation = self._locate(defaults, mock, box, z=z, phase=phase, hods=hods)
            if simulation.source == "approximate":
                simulation.options["f_nl"] = mock.f_nl
        task = PowerTask(section, files, simulation, hod, self.cosmology, z)
        if not section.multipoles:
            png.box_window(task.box_size, task.k_edges)  # raises an error for an empty bin
        if section.prior:
            require_known_name(section.prior, self.priors, "prior")
        return task

    def _plan_fit(self, section: FitSection) -> FitTask:
        names = section.samples or list(self.samples)
        for name in names:
            require_known_name(name, self.samples, "sample")
        if len(set(names)) < len(names):
            raise ValueError(f"samples={names} contains a duplicate")
        samples = [self.samples[name] for name in names]
        _require_independent(samples)
        priors: list[Any] = [sample.section.prior for sample in samples]
        default_mode = "bphi" if any(priors) or section.priors is not None else "b-p"
        section = section.model_copy(update={"mode": section.mode or default_mode})
        if section.mode != "b-p":
            section.reject_keys(["p"], f"applies only to the mode b-p, not {section.mode}")
        for sample in samples:
            with add_context_to_errors(sample.name):
                if section.mode == "b-p" and section.p is None and sample.p is None:
                    raise ValueError(
                        "the mode b-p needs p, as f_NL scales with 1 / (b1 - p); give the sample "
                        "its p (1 for LRGs, about 1.6 for quasars), a preset or a prior"
                    )
                if sample.section.multipoles:
                    sample.build_sample(self.store, section)
                else:
                    centres = np.convolve(sample.k_edges, [0.5, 0.5], "valid")
                    cuts = sample.get_scale_cuts(section)
                    is_within_cuts(centres, len(sample.section.ells), **cuts)
        if section.priors and (section.mode == "b-p" or len(section.priors) != len(names)):
            expected = "the mode bfnl or bphi, and one name per sample or none"
            raise ValueError(f"priors={section.priors} needs {expected}")
        if section.priors is not None or section.mode == "b-p":
            priors = section.priors or [None] * len(names)
        for sample, name in zip(samples, priors, strict=True):
            if name is not None:
                require_known_name(name, self.priors, "prior")
                require_same_redshift(_get_redshift(self.priors[name].section), sample.z)
        members = list(zip(samples, map(self.priors.get, priors), strict=True))
        return FitTask(section, members, self.config.effective_size, self.config.seed)


def _require_independent(samples: Sequence[PowerTask]) -> None:
    """Raise `ValueError` if two samples of a joint fit share their data or their default phase."""
    for first, second in itertools.combinations(samples, 2):
        pair = f"{first.name} and {second.name}"
        for key in {"multipoles", "catalog"} & first.files.keys() & second.files.keys():
            if first.files[key].identity == second.files[key].identity:
                raise ValueError(f"{pair} have the same {key}, which a joint fit would count twice")
        mocks = first.section.mock, second.section.mock
        paths = [mock.path for mock in mocks if mock and mock.path and mock.phase is None]
        if len(paths) == 2 and (paths[0] == paths[1] or all("{phase" in path for path in paths)):
            raise ValueError(
                f"{pair} both default to phase 0, but a joint fit assumes independence; "
                "set each mock's phase"
            )


def _get_redshift(section: PriorSection | SampleSection) -> Any:
    """Return the section's z, or else its preset's. A Gaussian prior may have neither."""
    return PRESETS[section.preset].z if section.preset and section.z is None else section.z


def _build_tasks(table: str, sections: Sequence[Any], build_task: Callable) -> dict[str, Any]:
    tasks = {}
    for index, section in enumerate(sections):
        with add_context_to_errors(f"{table}[{index}]"):
            if section.name in tasks:
                raise ValueError(f"name={section.name!r} is used twice")
            tasks[section.name] = build_task(section)
    return tasks


def _choose_log_m_min(hod: HOD) -> float:
    """Return the mass limit, from 11 to 12, below which the HOD has under 2% of its galaxies."""
    limit = float(hod.log_m_cut - 2.07 * hod.sigma**2 - 1.6 * hod.sigma)
    return min(max(limit // 0.1 / 10, 11.0), 12.0)
