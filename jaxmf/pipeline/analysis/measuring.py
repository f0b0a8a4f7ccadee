"""The tasks that end in data vectors: designs, mocks, files, calibrations and covariances."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxmf._backend.random import make_numpy_generator
from jaxmf._backend.whitening import compute_whitening_matrix
from jaxmf.io.inputs import InputFile
from jaxmf.mocks import Galaxies, Halos, abundance_match, latin_hypercube, populate
from jaxmf.mocks.hod.design import build_hod
from jaxmf.mocks.populate import compute_galaxy_capacity
from jaxmf.pipeline.analysis.specs import MeasurementSpec
from jaxmf.pipeline.engine.store import Store, derive_prng_key, make_cache_key
from jaxmf.pipeline.simulations import Simulation
from jaxmf.statistics.batch import CatalogError, Observation
from jaxmf.statistics.options import AbstractOptions
from jaxmf.survey.measurement import MeasurementModel


@dataclasses.dataclass(frozen=True)
class DesignTask:
    """Draws a Latin hypercube of HODs for one cosmology."""

    name: str
    seed: int
    cosmology: dict[str, float]
    ranges: dict[str, list[float]]
    count: int

    @property
    def outputs(self) -> list[str]:
        return [make_cache_key("design", self.seed, self.cosmology, self.ranges, self.count)]

    def __call__(self, store: Store) -> None:
        rng = make_numpy_generator(derive_prng_key("design", self.seed, self.cosmology))
        ranges, seed = dict(sorted(self.ranges.items())), int(rng.integers(2**32))
        store.write(self.outputs[0], **latin_hypercube(ranges, self.count, seed))


class PopulationSpec(NamedTuple):
    """How halos are populated: by rows of a design, by one HOD, or by abundance matching."""

    hod: dict[str, float] | None
    design: str | None = None
    rows: tuple[int, int] = (0, 1)
    matching: dict[str, float] | None = None


@dataclasses.dataclass(frozen=True)
class MockBatch:
    """Mocks of one simulation that are stored together, in an entry for each statistic."""

    simulation: Simulation
    population: PopulationSpec
    measurement: MeasurementSpec
    rotations: int

    def get_entry(self, name: str) -> str:
        """Return the entry of the statistic `name`."""
        identity = self.measurement.identities[name]
        inputs = self.simulation.identity, self.population, self.rotations, identity
        # Version 0.5.1 cut all caps from the same part of the box.
        has_several_caps = len(self.measurement.geometry.masks) > 1
        return make_cache_key(name, inputs, *["separate caps"] * has_several_caps)

    def read_design(self, store: Store) -> dict[str, np.ndarray]:
        """Read the parameters that vary from row to row."""
        return store.read(self.population.design) if self.population.design else {}

    def populate_row(self, halos: Halos, row: int, design: dict[str, np.ndarray]) -> Galaxies:
        """Make the box of galaxies of one row."""
        simulation, geometry, spec = self.simulation, self.measurement.geometry, self.population
        key = derive_prng_key(
            "galaxies", simulation.lineage, simulation.parameters, spec.design, row
        )
        if spec.hod is None:
            matching: Any = dict(spec.matching or {})
            matched_density = geometry.density / matching.pop("completeness")
            density = min(matched_density, geometry.box_density)
            options = matching | geometry.distortions | {"completeness": density / matched_density}
            return abundance_match(halos, key, number_density=density, **options)
        hod = build_hod(spec.hod | {name: column[row] for name, column in design.items()})
        options = geometry.distortions | {"number_density": geometry.box_density}
        if geometry.survey:  # the same for all HODs, so that the survey is compiled once
            mean_count = geometry.box_density * simulation.box_size**3
            options["capacity"] = compute_galaxy_capacity(mean_count)
        return populate(halos, hod, key, allow_fewer=True, **options)

    def measure(self, halos: Halos, store: Store) -> None:
        """Store the missing statistics. A design's mocks that are too sparse get no data vector."""
        names, design = _list_missing(self, store), self.read_design(store)
        rows, densities = range(*self.population.rows), []

        def generate_boxes() -> Iterator[Galaxies]:
            for row in rows:
                box = self.populate_row(halos, row, design)
                densities.append(float(box.available_density))
                if not design or densities[-1] >= self.measurement.geometry.density:
                    yield box

        def observe(box: Galaxies, rotation: int) -> Observation:
            observation = model.geometry.observe_box(box, rotation)
            if not design:
                model.geometry.require_density(observation)
            return observation

        vectors: Sequence[Any] = [[]] * len(names)
        if (first := next(boxes := generate_boxes(), None)) is not None:
            model = self.measurement.get_model(names, store, first.box_size.tolist())
            boxes, rotations = itertools.chain([first], boxes), range(self.rotations)
            observations = (observe(box, rotation) for box in boxes for rotation in rotations)
            vectors = _measure(model, observations, len(rows), self.rotations)
        for name, values in zip(names, vectors, strict=True):
            store.write(self.get_entry(name), vectors=values, densities=densities)


@dataclasses.dataclass(frozen=True)
class MeasureMocksTask:
    """Measures all batches of one simulation, which it loads once."""

    name: str
    batches: list[MockBatch]

    @property
    def outputs(self) -> list[str]:
        return [b.get_entry(name) for b in self.batches for name in b.measurement.statistics]

    def __call__(self, store: Store) -> None:
        halos = None
        for batch in (batch for batch in self.batches if _list_missing(batch, store)):
            halos = batch.simulation.load() if halos is None else halos
            batch.measure(halos, store)


@dataclasses.dataclass(frozen=True)
class MeasureFilesTask:
    """Measures one observation that is on disk."""

    name: str
    files: list[InputFile]
    weight: str | None
    lineage: list[Any]  # all that its downsampling follows from
    measurement: MeasurementSpec

    def get_entry(self, name: str) -> str:
        """Return the entry of the statistic `name`."""
        import h5py

        files, spec = [file.identity for file in self.files], self.measurement
        inputs = [files, self.weight, self.lineage, spec.identities[name]]
        # A saved mock is measured along its own axis, and version 0.5.1 measured it along z.
        if spec.statistics[name].depends_on_los and not spec.geometry.survey:
            inputs += ["recorded los"] * h5py.is_hdf5(self.files[0].path)
        return make_cache_key(name, *inputs)

    @property
    def outputs(self) -> list[str]:
        return list(map(self.get_entry, self.measurement.statistics))

    def __call__(self, store: Store) -> None:
        names, key = _list_missing(self, store), derive_prng_key("thinning", self.lineage)
        observation = self.measurement.geometry.read(self.files, self.weight, key)
        model = self.measurement.get_model(names, store)
        model.geometry.require_density(observation)
        for name, vectors in zip(names, _measure(model, [observation], 1, 1), strict=True):
            store.write(self.get_entry(name), vectors=vectors, densities=[])


def _list_missing(source: MockBatch | MeasureFilesTask, store: Store) -> list[str]:
    return [name for name in source.measurement.statistics if source.get_entry(name) not in store]


def _measure(
    model: MeasurementModel, observations: Iterable[Observation], mock_count: int, rotations: int
) -> Sequence[Any]:
    """Return each statistic's data vectors, averaged over the rotations of each mock."""
    try:
        vectors = model.measure_batch(observations, mock_count * rotations)
    except CatalogError as error:
        raise ValueError(error.reason) from error
    return model.statistics[0].split(vectors.reshape(-1, rotations, vectors.shape[1]).mean(axis=1))


def read_vectors(
    store: Store, entries: Sequence[str], columns: Sequence[int] | None = None
) -> Float[np.ndarray, "mocks entries"]:
    """Read the data vectors of several entries; only `columns`, if scale cuts give any."""
    rows = (row for entry in entries for row in store.read(entry)["vectors"])
    return np.array([row if columns is None else row[list(columns)] for row in rows], float)


@dataclasses.dataclass(frozen=True)
class CalibrationTask:
    """Completes a statistic's options, such as its thresholds, from the mean scan of mocks."""

    name: str
    options: AbstractOptions
    scans: list[str]
    identity: Any

    @property
    def outputs(self) -> list[str]:
        return [make_cache_key("thresholds", self.scans, self.identity)]

    def __call__(self, store: Store) -> None:
        mean_scan = read_vectors(store, self.scans).mean(axis=0)
        store.write(self.outputs[0], **self.options.calibrate(mean_scan))


@dataclasses.dataclass(frozen=True)
class CovarianceTask:
    """Collects one statistic's data vectors of all mocks behind a term of the covariance."""

    name: str
    entries: list[str]
    columns: list[int] | None
    must_be_invertible: bool

    @property
    def outputs(self) -> list[str]:
        return [make_cache_key("covariance", self.entries, *filter(None, [self.columns]))]

    def __call__(self, store: Store) -> None:
        vectors = read_vectors(store, self.entries, self.columns)
        if self.must_be_invertible:  # so that it fails before the training mocks are made
            compute_whitening_matrix(np.atleast_2d(np.cov(vectors.T)))
        store.write(self.outputs[0], vectors=vectors)
