"""The cost of an analysis, from rates that were measured on 2 CPU cores."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmf.pipeline.analysis.fitting import FitTask
from jaxmf.pipeline.analysis.measuring import MeasureFilesTask, MeasureMocksTask, MockBatch
from jaxmf.pipeline.analysis.plan import Plan
from jaxmf.pipeline.analysis.specs import MeasurementSpec
from jaxmf.pipeline.analysis.training import TrainingTask
from jaxmf.statistics.curves import count_entries

# In seconds.
_CAMB, _PER_BYTE_READ, _PER_MOCK, _PER_STEP, _PER_FIT = 1.0, 1e-8, 0.035, 1e-3, 8.0
_PER_HALO_POPULATED, _PER_GALAXY, _PER_GALAXY_OBSERVED = 1.5e-8, 1e-7, 5e-8
_PROCESS, _PER_FILE, _PER_SAMPLE = 1.2e9, 4096, 500  # bytes
_DENSE_FRACTION = 0.82  # of the HODs in arXiv:2501.01698, which reach its number density


class Cost(NamedTuple):
    """The cost of some tasks."""

    tasks: int = 1
    mocks: int = 0
    seconds: float = 0.0
    memory: float = _PROCESS  # bytes, of the largest
    disk: float = _PER_FILE


def _sum_costs(costs: Sequence[Cost]) -> Cost:
    tasks, mocks, seconds, memory, disk = np.array([[0] * 5, *costs], float).T
    return Cost(int(tasks.sum()), int(mocks.sum()), seconds.sum(), memory.max(), disk.sum())


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The cost of each stage."""

    stages: dict[str, Cost]

    @property
    def total(self) -> Cost:
        """The cost of all stages."""
        return _sum_costs(list(self.stages.values()))

    def __str__(self) -> str:
        lines = [f"{'':<13}{'tasks':>8}{'mocks':>9}{'time':>11}{'memory':>11}{'disk':>11}"]
        for name, cost in (self.stages | {"total": self.total}).items():
            units = (3600, "h"), (60, "min")
            size, unit = next((each for each in units if cost.seconds > 2 * each[0]), (1, "s"))
            lines.append(
                f"{name:<13}{cost.tasks:>8,}{cost.mocks:>9,}{cost.seconds / size:>7,.1f} {unit:<3}"
                f"{cost.memory / 1e9:>8,.1f} GB{cost.disk / 1e6:>8,.0f} MB"
            )
        lines.append("Times are rough, and for one worker on 2 CPU cores.")
        return "\n".join(lines)


def estimate_stages(plan: Plan, stages: Mapping[str, Sequence[Any]]) -> Estimate:
    """Estimate the cost of the tasks of each stage."""
    measurements: dict[int, Any] = {}

    def estimate_measurement(spec: MeasurementSpec) -> tuple[float, float, int]:
        """Return the seconds and the memory for one rotation, and the number of entries."""
        if id(spec) not in measurements:
            options, volumes = spec.statistics.values(), spec.geometry.get_volumes()
            costs = [each.estimate_cost(volume) for each in options for volume in volumes]
            length = sum(count_entries(each.list_curves(volumes[0])) for each in options)
            measurements[id(spec)] = *np.sum(costs, axis=0).tolist(), length
        return measurements[id(spec)]

    def estimate_batch(batch: MockBatch, halo_count: float, halo_bytes: float) -> Cost:
        geometry, count = batch.measurement.geometry, len(range(*batch.population.rows))
        seconds, memory, length = estimate_measurement(batch.measurement)
        galaxy_count = geometry.box_density * batch.simulation.box_size**3
        seconds += _PER_GALAXY_OBSERVED * galaxy_count * len(geometry.masks)
        seconds *= batch.rotations * (_DENSE_FRACTION if batch.population.design else 1)
        seconds += _PER_MOCK + _PER_HALO_POPULATED * halo_count + _PER_GALAXY * galaxy_count
        disk = _PER_FILE * len(batch.measurement.statistics) + 4 * count * length
        return Cost(0, count, count * seconds, _PROCESS + halo_bytes + memory, disk)

    def estimate_task(task: Any) -> Cost:
        if isinstance(task, MeasureFilesTask):
            seconds, memory, length = estimate_measurement(task.measurement)
            size = sum(file.size for file in task.files)
            disk = _PER_FILE * len(task.measurement.statistics) + 4 * length
            return Cost(1, 1, seconds + _PER_BYTE_READ * size, _PROCESS + memory + 4 * size, disk)
        if isinstance(task, MeasureMocksTask):
            halo_count, seconds, memory = task.batches[0].simulation.estimate_loading()
            seconds += _CAMB * bool(task.batches[0].population.design)
            batches = [estimate_batch(batch, halo_count, memory) for batch in task.batches]
            return _sum_costs([Cost(1, 0, seconds, _PROCESS + memory, 0), *batches])
        if isinstance(task, TrainingTask):
            row_count = sum(mocks.batches[-1].population.rows[1] for mocks in plan.mocks)
            memory = _PROCESS + 60 * row_count * plan.lengths.get(task.statistic, 1)
            return Cost(1, 0, _PER_STEP * max(row_count / 2, 12_000), memory, 2e6)
        if isinstance(task, FitTask):
            size = max(task.options.effective_size, 6000)
            return Cost(1, 0, _PER_FIT * size / 6000, _PROCESS, _PER_SAMPLE * size)
        return Cost()

    return Estimate(
        {name: _sum_costs([*map(estimate_task, each)]) for name, each in stages.items()}
    )
