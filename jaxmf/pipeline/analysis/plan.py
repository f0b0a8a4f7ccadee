"""From a configuration to its tasks. Nothing here measures, and invalid settings are errors."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxmf._backend.errors import add_context_to_errors, require_known_name
from jaxmf.io.inputs import MissingFileError, identify_input
from jaxmf.mocks.halos.cosmologies import build_cosmology, get_abacus_parameters
from jaxmf.mocks.hod.design import (
    build_hod,
    drop_parameters,
    get_parameter_values,
    merge_parameters,
)
from jaxmf.pipeline.analysis.fitting import (
    VARIATIONS,
    FitModel,
    FitTask,
    RecoveryMock,
    StoredDataVector,
)
from jaxmf.pipeline.analysis.measuring import (
    CalibrationTask,
    CovarianceTask,
    DesignTask,
    MeasureFilesTask,
    MeasureMocksTask,
    MockBatch,
    PopulationSpec,
)
from jaxmf.pipeline.analysis.schema import CMASS_HOD, Catalogs, Config, Data, Series
from jaxmf.pipeline.analysis.specs import GeometrySpec, MeasurementSpec
from jaxmf.pipeline.analysis.training import MockGroup, TrainingTask, build_recipe
from jaxmf.pipeline.engine.config import format_path
from jaxmf.pipeline.engine.store import Store, make_cache_key
from jaxmf.pipeline.simulations import HaloSection, Simulation
from jaxmf.pipeline.statistic_tables import build_options
from jaxmf.statistics.curves import count_entries, select_entries, split_indices

# Each stage's dependencies, in the order of the work. Cheap ones that read users' files are early.
STAGES = {
    "design": (),
    "thresholds": (),
    "measurements": ("thresholds",),
    "covariance": ("measurements",),
    "mocks": ("design", "thresholds"),
    "emulators": ("mocks", "covariance"),
    "validation": ("emulators",),
    "fit": ("emulators",),
    "report": ("validation", "fit"),
}
_MOCKS_PER_BATCH = 25  # the most that a killed task loses
Source = MockBatch | MeasureFilesTask


class Plan:
    """The tasks of each stage, in waves of which each depends only on earlier ones."""

    def __init__(
        self,
        config: Config,
        directory: Path,
        store: Store,
        sources: Mapping[str, Any] | None = None,
    ):
        self.config, self.directory, self.store = config, directory, store
        self.statistics = build_options(config.statistics, config.tables, directory, sources)
        if reserved := {*Config.model_fields, "density", "joint", "scan"} & set(self.statistics):
            raise ValueError(f"statistics: the name {min(reserved)!r} is reserved; choose another")
        with add_context_to_errors("hods"):
            self.fiducial_hod = merge_parameters(CMASS_HOD, config.hods.fiducial)
            build_hod(self.fiducial_hod)
            build_hod(merge_parameters(self.fiducial_hod, config.hods.ranges))
        self.geometry = self._build_geometry()
        self.waves: dict[str, list[list[Any]]] = {stage: [] for stage in STAGES}
        self._select_columns()
        self._add_calibrations()
        self._add_measurements()
        with add_context_to_errors("simulations"):
            names = sorted({*config.simulations.test, *config.simulations.cosmologies})
            designs, self.mocks, self.groups = zip(*map(self._build_group, names), strict=True)
        self.waves["design"], self.waves["mocks"] = [list(designs)], [list(self.mocks)]
        self._add_trainings()
        self._add_fits()

    def list_stages(self, stage: str) -> list[str]:
        """List `stage` after all stages that it depends on."""
        require_known_name(stage, STAGES, "stage")
        required = {stage}.union(*map(self.list_stages, STAGES[stage]))
        return [name for name in STAGES if name in required]

    def get_cosmology(self, name: str) -> dict[str, float]:
        """Return the parameters of one of the configuration's cosmologies, or of AbacusSummit's."""
        entries = [entry for entry in self.config.cosmology if entry.name == name]
        if len(entries) > 1:
            raise ValueError(f"the cosmology {name} is defined twice")
        if not entries:
            return get_abacus_parameters(name)
        changes = entries[0].model_dump(exclude={"name"}, exclude_none=True)
        build_cosmology(values := get_abacus_parameters("c000") | changes)  # which validates them
        return values

    def get_truth(self, section: Data) -> dict[str, float]:
        """Return the parameters of the data that are known."""
        cosmology = self.get_cosmology(section.cosmology) if section.cosmology else {}
        if section.files or section.galaxies == "abundance":
            return cosmology | section.hod
        hod = build_hod(merge_parameters(self.fiducial_hod, section.hod))
        return cosmology | get_parameter_values(hod, self.config.hods.ranges)

    def _build_geometry(self) -> GeometrySpec:
        config, masks = self.config, []
        for index, cap in enumerate(config.survey.caps if config.survey else ()):
            with add_context_to_errors(f"survey.caps[{index}]"):
                names = cap.mask or None, *cap.vetoes
                masks.append(
                    [n and identify_input(self.directory, n, by_content=True) for n in names]
                )
        with add_context_to_errors("simulations.fiducial"):
            fiducial = self.get_cosmology(config.simulations.fiducial)
        sizes = config.hods.number_density, fiducial, config.simulations.box_size
        geometry = GeometrySpec(*sizes, config.survey, [[f or None for f in cap] for cap in masks])
        with add_context_to_errors("survey"):
            geometry.get_volumes()
        return geometry

    def _select_columns(self) -> None:
        """Find each statistic's length, and the columns that its scale cuts keep, if it has any."""
        volume, curves = self.geometry.get_volumes()[0], {}
        for name, options in self.statistics.items():
            with add_context_to_errors(name):
                curves[name] = options.list_curves(volume)
        self.lengths = {name: count_entries(each) for name, each in curves.items()}
        self.columns: dict[str, list[int]] = {}
        with add_context_to_errors("scale_cuts"):
            indices = select_entries([*itertools.chain(*curves.values())], self.config.scale_cuts)
            parts = split_indices(indices, list(self.lengths.values()))
            for (name, length), columns in zip(self.lengths.items(), parts, strict=True):
                if not columns.size:
                    raise ValueError(f"they leave no entry of {name}; remove it from statistics")
                self.columns |= {name: columns.tolist()} if len(columns) < length else {}
        self.entry_count = len(indices)

    def _add_calibrations(self) -> None:
        scans, tasks = [], {}
        for name, options in self.statistics.items():
            with add_context_to_errors(name):
                calibration = options.calibration
            if calibration:
                spec = MeasurementSpec(self.geometry, {"scan": calibration.scan}, {})
                scans += (mocks := self._list_series("data", spec)[: calibration.mock_count])
                entries = [mock.get_entry("scan") for mock in mocks]
                tasks[name] = CalibrationTask("thresholds", options, entries, calibration.identity)
        self.waves["thresholds"] = [_group_by_simulation(scans), list(tasks.values())]
        calibrations = {name: task.outputs[0] for name, task in tasks.items()}
        self.measurement = MeasurementSpec(self.geometry, self.statistics, calibrations)

    def _add_measurements(self) -> None:
        config = self.config
        terms = ("data", "small_boxes", "phases") if config.covariance.phase_term else ("data",)
        self.series = {term: self._list_series(term, self.measurement) for term in terms}
        self.data_sections = {"data": config.data}
        self.data_sections |= {
            f"validation.mocks[{n}]": m for n, m in enumerate(config.validation.mocks)
        }
        self.data = list(itertools.starmap(self._build_data, self.data_sections.items()))
        sources = [*self.data, *itertools.chain(*self.series.values())]
        self.waves["measurements"], self.waves["covariance"] = [_group_by_simulation(sources)], [[]]
        self.covariances: dict[str, dict[str, str]] = {term: {} for term in terms}
        for term, name in itertools.product(terms, self.statistics):
            entries = [source.get_entry(name) for source in self.series[term]]
            task = CovarianceTask(
                f"{name} of {term}", entries, self.columns.get(name), term == "data"
            )
            self.waves["covariance"][0].append(task)
            self.covariances[term][name] = task.outputs[0]

    def _locate_simulation(
        self, section: HaloSection, cosmology: str, phase: int, hod: dict
    ) -> Simulation:
        """`hod` has the values, or the ranges, in which its HODs differ from the fiducial one."""
        base, parameters = self.config.simulations, self.get_cosmology(cosmology)
        options: dict[str, Any] = {"z": base.z, "phase": phase, "seed": self.config.seed}
        options |= {
            "hods": build_hod(merge_parameters(self.fiducial_hod, hod)),
            "store": self.store,
        }
        return Simulation.locate(base, section, self.directory, cosmology, parameters, **options)

    def _build_source(
        self,
        section: Catalogs,
        spec: MeasurementSpec,
        number: int,
        cosmology: str | None,
        population: PopulationSpec,
        rotations: int = 1,
    ) -> Source:
        """Describe one observation of a section."""
        if not section.files:
            section.reject_keys(["weight"], "needs files")
            hod = population.hod or {}
            simulation = self._locate_simulation(section, cosmology or "", number, hod)
            return MockBatch(simulation, population, spec, rotations)
        halo_keys = {*HaloSection.model_fields, "galaxies", "phase", "scatter", "completeness"}
        section.reject_keys(halo_keys - {"box_size"}, "is for halos, and does not apply to files")
        if len(section.files) not in (1, len(spec.geometry.masks)):
            raise ValueError("files must name one catalogue, or one for each cap of a survey")
        is_series = isinstance(section, Series)
        names = [format_path(name, number=number) if is_series else name for name in section.files]
        files = [identify_input(self.directory, name, by_content=not is_series) for name in names]
        return MeasureFilesTask(names[0], files, section.weight, [self.config.seed, number], spec)

    def _list_series(self, term: str, spec: MeasurementSpec) -> list[Source]:
        section, survey = getattr(self.config.covariance, term), self.config.survey
        spec = _adapt_to_box(spec, section.box_size, is_periodic=term == "small_boxes")
        rotations = survey.rotations if survey and term == "phases" else 1
        mock = self.config.simulations.fiducial, PopulationSpec(self.fiducial_hod), rotations
        sources: list[Source] = []
        last = section.first + section.count - 1 if section.last is None else section.last
        with add_context_to_errors(f"covariance.{term}"):
            for number in range(section.first, last + 1):
                try:
                    sources.append(self._build_source(section, spec, number, *mock))
                except MissingFileError:
                    if section.last is None:
                        raise
                if len(sources) == section.count:
                    _require_distinct_files(sources, "{number}" if section.files else "{phase}")
                    return sources
            raise ValueError(
                f"{len(sources)} of {section.count} exist, from {section.first} to {last}"
            )

    def _build_data(self, key: str, section: Data) -> Source:
        with add_context_to_errors(key):
            population = PopulationSpec(merge_parameters(self.fiducial_hod, section.hod))
            if section.galaxies == "abundance":
                matching = section.model_dump(include={"scatter", "completeness"})
                population = PopulationSpec(None, matching=matching)
            spec = _adapt_to_box(self.measurement, section.box_size, is_periodic=False)
            return self._build_source(section, spec, section.phase, section.cosmology, population)

    def _build_group(self, name: str) -> tuple[DesignTask, MeasureMocksTask, MockGroup]:
        config, hods, section = self.config, self.config.hods, self.config.simulations
        simulation = self._locate_simulation(section, name, section.phase, hods.ranges)
        is_test, parameters = name in section.test, simulation.parameters
        count = hods.test_count if hods.test_count and is_test else hods.count
        design = DesignTask(f"design of {name}", config.seed, parameters, hods.ranges, count)
        fixed, (entry,) = drop_parameters(self.fiducial_hod, hods.ranges), design.outputs
        rotations = config.survey.rotations if config.survey else 1
        batches = [
            MockBatch(simulation, PopulationSpec(fixed, entry, rows), self.measurement, rotations)
            for rows in itertools.pairwise([*range(0, count, _MOCKS_PER_BATCH), count])
        ]
        entries = {each: [batch.get_entry(each) for batch in batches] for each in self.statistics}
        fiducial = None if config.survey else self.geometry.fiducial
        origin = make_cache_key("origin", simulation.identity, fixed, [entry], fiducial)
        group = MockGroup(name, parameters, entry, origin, entries, is_test)
        return design, MeasureMocksTask(simulation.name, batches), group

    def _add_trainings(self) -> None:
        config, training = self.config, [group for group in self.groups if not group.is_test]
        custom_names = {entry.name for entry in config.cosmology}
        with add_context_to_errors("simulations"):
            if len(training) < 2:
                raise ValueError("at least 2 cosmologies must be left beside the test ones")
            for first, second in itertools.combinations(self.groups, 2):
                if first.cosmology == second.cosmology:
                    raise ValueError(f"{first.name} and {second.name} are one cosmology")
            _require_distinct_files([task.batches[0] for task in self.mocks], "{cosmology}")
            inputs = [name for name in training[0].cosmology if name != "n_ncdm"]  # an integer
            values = {name: [group.cosmology[name] for group in training] for name in inputs}
            if is_h_derived := not custom_names & {group.name for group in training}:
                del values["h"]
            elif len({g.cosmology["h"] for g in training if g.name not in custom_names}) > 1:
                raise ValueError(
                    "AbacusSummit's h follows from its other parameters, and that of your own "
                    "cosmologies does not; train on one kind"
                )
        varied = {name: [min(v), max(v)] for name, v in values.items() if min(v) < max(v)}
        constants = {name: v[0] for name, v in values.items() if name not in varied}
        all_values = {name: [group.cosmology[name] for group in self.groups] for name in varied}
        ranges = {name: [min(v), max(v)] for name, v in all_values.items()} | config.hods.ranges
        self.training_ranges, density = varied | config.hods.ranges, config.hods.number_density
        self.trainings = {
            name: TrainingTask(
                name,
                list(self.groups),
                list(ranges),
                density,
                self.covariances["data"].get(name),
                self.columns.get(name),
                build_recipe(name, config.emulators),
                config.seed,
                self.mocks[0].batches[0].simulation.approximate,
            )
            for name in (*self.statistics, "density")
        }
        self.waves["emulators"] = [list(self.trainings.values())]
        emulators = {name: task.outputs[0] for name, task in self.trainings.items()}
        z = config.simulations.z if config.fit.z is None else config.fit.z
        derived_z = z if is_h_derived else None
        self.model = FitModel(emulators, self.covariances, density, ranges, constants, derived_z)

    def _add_fits(self) -> None:
        config, names = self.config, list(self.statistics)

        def build_fit(title: str, data: Any, names: list, variation: str | None = None) -> FitTask:
            is_recovery = isinstance(data, RecoveryMock)
            model = self.model._replace(derived_z=None) if is_recovery else self.model
            return FitTask(
                title, data, names, self.columns, model, config.fit, config.seed, variation
            )

        def build_fits(section: Data, source: Source) -> dict[str, FitTask]:
            data = StoredDataVector(
                {n: source.get_entry(n) for n in names}, self.get_truth(section)
            )
            subsets = {name: [name] for name in names if len(names) > 1} | {"joint": names}
            return {n: build_fit(f"{n} fit of {section.name}", data, s) for n, s in subsets.items()}

        self.fits, *self.validation_fits = map(build_fits, self.data_sections.values(), self.data)
        inapplicable = set() if config.covariance.phase_term else {"no phase term"}
        if not config.fit.bbn or "omega_b" not in set(self.model.ranges) - set(config.fit.fixed):
            inapplicable.add("flat omega_b")
        self.variations = {
            name: build_fit(f"fit with {name}", self.fits["joint"].data, names, name)
            for name in VARIATIONS
            if config.fit.variations and name not in inapplicable
        }
        hod = get_parameter_values(build_hod(self.fiducial_hod), config.hods.ranges)
        self.recovery: dict[str, list[FitTask]] = {g.name: [] for g in self.groups if g.is_test}
        for group, rank in itertools.product(self.groups, range(config.validation.recovery)):
            if group.is_test:
                mock = RecoveryMock(group, rank, hod, self.model.density)
                self.recovery[group.name] += [
                    build_fit(f"recovery {rank} of {group.name}", mock, names)
                ]
        mock_fits = [fit for fits in self.validation_fits for fit in fits.values()]
        self.waves["validation"] = [[*itertools.chain(*self.recovery.values()), *mock_fits]]
        self.waves["fit"] = [list((self.fits | self.variations).values())]


def _adapt_to_box(
    spec: MeasurementSpec, box_size: float | None, is_periodic: bool
) -> MeasurementSpec:
    changes: dict[str, Any] = {"survey": None, "masks": []} if is_periodic else {}
    changes |= {"box_size": box_size} if box_size else {}
    geometry = dataclasses.replace(spec.geometry, **changes)
    return dataclasses.replace(spec, geometry=geometry) if changes else spec


def _require_distinct_files(sources: Sequence[Source], placeholder: str) -> None:
    files = (s.files if isinstance(s, MeasureFilesTask) else [s.simulation.file] for s in sources)
    for column in zip(*files, strict=True):
        paths = [file.path for file in column if file]
        if len(set(paths)) < len(paths):
            raise ValueError(f"several mocks would read {paths[0]}; put {placeholder} in its name")


def _group_by_simulation(sources: Iterable[Source]) -> list[Any]:
    """Return a task for each observation on disk, and one for all batches of each simulation."""
    tasks: dict[str, Any] = {}
    for source in sources:
        if isinstance(source, MeasureFilesTask):
            tasks[source.outputs[0]] = source
        else:
            key = make_cache_key("simulation", source.simulation.identity)
            tasks.setdefault(key, MeasureMocksTask(source.simulation.name, [])).batches.append(
                source
            )
    return list(tasks.values())
