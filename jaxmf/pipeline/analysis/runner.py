"""The public interface of an analysis. Modules that need Pydantic are imported at their use."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmf._backend.errors import require_known_name
from jaxmf.emulation import Emulator
from jaxmf.inference import Chain, Posterior
from jaxmf.io import read_toml
from jaxmf.mocks import Galaxies
from jaxmf.pipeline.engine.output_directory import OutputDirectory, ProgressCallback


class Analysis:
    """A configuration, and the directory that holds its results. Creating one checks all settings.

    Parameters
    ----------
    config
        A TOML file, whose paths are relative to its own directory; or the same as a dictionary.
    out
        The output directory.
    statistics
        Your own statistics by name, in addition to the configuration's. Each is a statistic, or a
        function that builds one from an `AbstractVolume`. If the configuration lists its name
        in ``statistics``, the table of that name holds the function's keyword arguments.
    """

    def __init__(
        self,
        config: str | os.PathLike | Mapping[str, Any],
        out: str | os.PathLike,
        *,
        statistics: Mapping[str, Any] | None = None,
    ):
        from jaxmf.pipeline.analysis.checks import validate_plan
        from jaxmf.pipeline.analysis.plan import Plan
        from jaxmf.pipeline.analysis.schema import Config
        from jaxmf.pipeline.engine.config import load_config

        self.out = Path(out)
        self._directory = OutputDirectory(self.out)
        self._store = self._directory.store
        self._plan = Plan(*load_config(Config, config), self._store, statistics)
        validate_plan(self._plan)

    @classmethod
    def demo(cls, out: str | os.PathLike, seed: int = 0) -> "Analysis":
        """Create the analysis of ``jaxmf demo`` in the directory `out`, with the random `seed`."""
        return cls(read_toml(Path(__file__).with_name("demo.toml")) | {"seed": seed}, out)

    def estimate(self, stage: str = "report") -> Any:
        """Estimate the time, memory and disk of the tasks left until `stage`. Print the result."""
        from jaxmf.pipeline.analysis.costs import estimate_stages

        stages = self._plan.list_stages(stage)
        return estimate_stages(self._plan, {name: self._list_unfinished(name) for name in stages})

    def run(
        self,
        stage: str = "report",
        *,
        workers: int | None = None,
        scheduler: str | None = None,
        client: Any = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Run the tasks whose results are not in the store.

        Parameters
        ----------
        stage
            The last stage to run, after those that it depends on.
        workers, scheduler
            They replace those in the configuration's [cluster].
        client
            A Dask client of your own.
        progress
            Called with a stage, the number of its tasks that have ended, and the number to run.

        Raises
        ------
        TaskError
            After the other tasks of the stage have run. Another call retries the failed ones.
        ConvergenceError
            If a fit to the data has not converged. The report is written, and says so.
        """
        from jaxmf.pipeline.analysis.report import build_report_files

        stages = {name: self._plan.waves[name] for name in self._plan.list_stages(stage)}
        cluster = self._plan.config.cluster.with_overrides(workers, scheduler)
        with self._directory.acquire_for_run():
            self._directory.run(stages, cluster, client, progress)
            if stage == "report":
                self._directory.publish_files(build_report_files(self._plan, self._store))
        for fit in self._plan.fits.values() if "fit" in stages else ():
            fit.load_chain(self._store).require_converged()

    def _list_unfinished(self, stage: str) -> list[Any]:
        return self._directory.list_pending_tasks(*self._plan.waves[stage])

    def _get_task(self, stage: str, tasks: Mapping[str, Any], name: str) -> Any:
        """Return ``tasks[name]``. Raise `ValueError` if `stage` has not finished."""
        require_known_name(name, tasks, "result")
        if any(map(self._list_unfinished, self._plan.list_stages(stage))):
            raise ValueError(f"the stage {stage} has not finished; call run({stage!r})")
        return tasks[name]

    def mock(self, cosmology: str, row: int) -> Galaxies:
        """Make again the box of galaxies behind one `row` of the design of a named `cosmology`."""
        names = (group.name for group in self._plan.groups)
        task = self._get_task("design", dict(zip(names, self._plan.mocks, strict=True)), cosmology)
        if row not in range(count := task.batches[-1].population.rows[1]):
            raise ValueError(f"{cosmology} has rows from 0 to {count - 1}, and no row {row}")
        batch = task.batches[0]
        return batch.populate_row(batch.simulation.load(), row, batch.read_design(self._store))

    def training_set(self, statistic: str) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """Return the parameters, data vectors and cosmologies of `statistic`, for `train`."""
        task = self._get_task("mocks", self._plan.trainings, statistic)
        *samples, indices = task.read_samples(self._store)
        return *samples, np.array([group.name for group in self._plan.groups])[indices]

    def emulator(self, statistic: str) -> Emulator:
        """Load the emulator of `statistic`, which is a statistic's name or ``"density"``."""
        task = self._get_task("emulators", self._plan.trainings, statistic)
        return task.load_emulator(self._store)

    def posterior(self, fit: str = "joint") -> Posterior:
        """Build the posterior of `fit`: ``"joint"``, a statistic's name or a variation's."""
        fits = self._plan.fits | self._plan.variations
        return self._get_task("emulators", fits, fit).build_posterior(self._store)[0]

    def chain(self, fit: str = "joint") -> Chain:
        """Load the chain of `fit`: ``"joint"``, a statistic's name or a variation's."""
        fits = self._plan.fits | self._plan.variations
        return self._get_task("fit", fits, fit).load_chain(self._store)
