"""The public interface of `jaxmf fnl`. Modules that need Pydantic are imported lazily."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxmf.inference import Chain
from jaxmf.pipeline.engine.output_directory import OutputDirectory, ProgressCallback


class FnlAnalysis:
    """The analysis that ``jaxmf fnl`` runs. Like an `Analysis`, it reuses stored results.

    Parameters
    ----------
    config
        The path of a TOML file, or an equivalent dictionary. It is validated immediately.
    out
        The output directory, which receives the results and the store.
    """

    def __init__(self, config: str | os.PathLike | Mapping[str, Any], out: str | os.PathLike):
        from jaxmf.pipeline.engine.config import load_config
        from jaxmf.pipeline.fnl.plan import FnlPlan
        from jaxmf.pipeline.fnl.schema import Config

        self.out = Path(out)
        self._output_directory = OutputDirectory(self.out)
        self._plan = FnlPlan(*load_config(Config, config), self._output_directory.store)

    def run(
        self,
        *,
        workers: int | None = None,
        scheduler: str | None = None,
        client: Any = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Run the tasks with no stored result, and write the report, table, chains and figures.

        Parameters
        ----------
        workers
            The number of Dask workers. By default the configuration's [cluster] decides.
        scheduler
            The address of a running Dask scheduler, which also overrides [cluster].
        client
            An existing Dask client to use. By default one is created if the settings need it.
        progress
            A function that is called with a stage's name and its finished and total task counts.

        Raises
        ------
        TaskError
            If a task fails.
        ConvergenceError
            If a fit has not converged. The files are written first.
        """
        from jaxmf.io.inputs import verify_inputs
        from jaxmf.pipeline.fnl.report import build_output_files

        plan, output = self._plan, self._output_directory
        stages = {"priors": plan.priors, "multipoles": plan.samples, "fits": plan.fits}
        batches = {stage: [list(tasks.values())] for stage, tasks in stages.items()}
        with output.acquire_for_run():
            cluster = plan.config.cluster.with_overrides(workers, scheduler)
            output.run(batches, cluster, client, progress)
            # The report reads the samples' files again.
            with verify_inputs([sample.files for sample in plan.samples.values()]):
                files = build_output_files(plan, output.store)
            output.publish_files(files)
        for chain in self.chains().values():
            chain.require_converged()

    def chains(self) -> dict[str, Chain]:
        """Load each fit's chain, by the fit's name. Raise `ValueError` if one is not stored."""
        if self._output_directory.list_pending_tasks(list(self._plan.fits.values())):
            raise ValueError(f"the fits in {self.out} have not finished; call run()")
        return {name: fit.load_chain(self._plan.store) for name, fit in self._plan.fits.items()}

    def table(self) -> str:
        """Format the priors, and each fit's median f_NL with its 68% limits, as a text table."""
        chains, store = self.chains(), self._plan.store
        lines = [f"{name}: {task.load_prior(store)}" for name, task in self._plan.priors.items()]
        for name, chain in chains.items():
            result = "NOT CONVERGED"
            if chain.converged:
                row = chain.statistics()["f_nl"]
                above, below = (row[end] - row["median"] for end in ("upper", "lower"))
                result = f"f_NL = {row['median']:6.1f} {above:+6.1f} {below:+6.1f}"
            result += "  (approximate)" * chain.approximate
            lines.append(f"{name:<{max(map(len, chains))}}  {result}")
        return "\n".join(lines)
