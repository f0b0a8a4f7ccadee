"""The output directory of a run: pending tasks, failures and published files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from jaxmf.pipeline.engine.output_files import FAILURE_LOG, OUTPUT_NAMES, OutputFiles
from jaxmf.pipeline.engine.store import Store

ProgressCallback = Callable[[str, int, int], Any]
_MAX_LISTED_FAILURES = 3


class TaskError(ValueError):
    """Some tasks failed. Each item of `failures` has a ``task``, ``reason`` and ``traceback``."""

    failures: list[Any]


class OutputDirectory:
    """The directory that contains a configuration's store and published files."""

    def __init__(self, path: Path):
        self.path, self.store = path, Store(path.absolute() / "store")
        self._outputs = OutputFiles(path, self.store)

    @contextmanager
    def acquire_for_run(self) -> Iterator[None]:
        """Lock the directory for one run. Raise `ValueError` if another program wrote outputs."""
        if not self.store.path("format").exists():
            for path in filter(Path.exists, map(self.path.joinpath, OUTPUT_NAMES)):
                raise ValueError(f"{path} is not from a run of jaxmf; choose another directory")
        with self.store.acquire_lock():
            self._outputs.remove(FAILURE_LOG)
            yield

    def list_pending_tasks(self, *batches: Sequence[Any]) -> list[Any]:
        """Return the tasks of `batches` that have an output missing from the store."""
        tasks = (task for batch in batches for task in batch)
        return [task for task in tasks if not all(entry in self.store for entry in task.outputs)]

    def run(
        self,
        stages: Mapping[str, list],
        cluster: Any,
        client: Any,
        progress: ProgressCallback | None,
    ) -> None:
        """Run each stage's batches of tasks in order. A failure stops the run after its batch."""
        from jaxmf.pipeline.engine.executors import connect_client, execute_tasks

        report_progress = progress or (lambda *_: None)
        with ExitStack() as resources:
            for stage, batches in stages.items():
                if not (total := len(self.list_pending_tasks(*batches))):
                    continue
                report_progress(stage, finished := 0, total)
                client = client or resources.enter_context(connect_client(cluster))
                for batch in batches:
                    failures = []
                    for failure in execute_tasks(
                        self.list_pending_tasks(batch), self.store, client
                    ):
                        failures += [failure] if failure else []
                        report_progress(stage, finished := finished + 1, total)
                    if failures:
                        raise self._build_error(stage, sorted(failures))

    def _build_error(self, stage: str, failures: list[Any]) -> TaskError:
        reasons = "; ".join(f"{f.task}: {f.reason}" for f in failures[:_MAX_LISTED_FAILURES])
        try:
            text = "\n".join(f"{failure.task}\n{failure.traceback}" for failure in failures)
            self._outputs.write({FAILURE_LOG: text}, remove_others=False)
            advice = f"See {self.path / FAILURE_LOG}, and run again to retry"
        except OSError:  # the disk is full, which the tasks' errors already report
            advice = "Run again to retry"
        except ValueError as conflict:
            advice = f"No log was written: {conflict}"
        if (self.path / "report.html").exists():
            advice += "; report.html is from an earlier run"
        error = TaskError(f"{len(failures)} of the tasks in {stage} failed. {reasons}. {advice}")
        error.failures = failures
        return error

    def publish_files(self, files: Mapping[str, str | bytes | Path]) -> None:
        """Write text, bytes or copies of entries. No file is replaced until all are written."""
        # Stale outputs of an earlier configuration would look current. Their entries remain stored.
        self._outputs.write(files, remove_others=True)
