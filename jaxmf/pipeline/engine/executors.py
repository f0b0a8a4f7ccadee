"""Execution of tasks, in this process or on a Dask cluster."""

import logging
import os
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field, model_validator

from jaxmf._backend.extras import import_extra
from jaxmf.io.inputs import watch_inputs
from jaxmf.pipeline.engine.config import Section, load_config
from jaxmf.pipeline.engine.store import Store

_DEVICE_LOCK = threading.Lock()  # one task may need all of a device's memory


@runtime_checkable
class Task(Protocol):
    """A unit of work that reads entries of a store and writes the entries named in `outputs`.

    A task is a dataclass. The `InputFile`s in its fields are verified before it starts, and again
    before it writes each entry.
    """

    @property
    def name(self) -> str: ...

    @property
    def outputs(self) -> Sequence[str]: ...

    def __call__(self, store: Store) -> None: ...


class TaskFailure(NamedTuple):
    """The name of a failed task, its error message and its traceback."""

    task: str
    reason: str
    traceback: str


class Cluster(Section):
    """The table [cluster]. If it is empty, tasks run in this process."""

    workers: Annotated[int, Field(ge=1, le=10_000)] | None = None
    scheduler: str | None = None
    slurm: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _require_one_backend(self) -> "Cluster":
        if self.scheduler and (self.workers or self.slurm is not None):
            raise ValueError(f"scheduler={self.scheduler!r} excludes the keys workers and slurm")
        if self.slurm is not None and not (self.workers and "memory" in self.slurm):
            raise ValueError("SLURM needs workers and slurm.memory; set both keys")
        if keys := {"cores", "processes"} & set(self.slurm or ()):
            raise ValueError(f"a job has one worker; set slurm.job_cpu, not slurm.{min(keys)}")
        return self

    def with_overrides(self, workers: int | None, scheduler: str | None) -> "Cluster":
        """Return these settings, overridden by `workers` and `scheduler` unless both are None."""
        if workers is None and scheduler is None:
            return self
        table = {"workers": workers, "scheduler": scheduler}
        return load_config(Cluster, table if scheduler else table | {"slurm": self.slurm})[0]


def execute_tasks(
    tasks: Sequence[Task], store: Store, client: Any = None
) -> Iterator[TaskFailure | None]:
    """Yield None or a failure as each task finishes. A failure does not stop the other tasks."""
    is_float64 = bool(jnp.result_type(float) == np.float64)
    if client is None:
        yield from (_run_task(task, store, is_float64) for task in tasks)
        return
    futures = client.map(_run_task, tasks, store=store, is_float64=is_float64, pure=False)
    names = {future.key: task.name for future, task in zip(futures, tasks, strict=True)}
    try:
        for future in import_extra("distributed", "cluster").as_completed(futures):
            try:
                yield future.result()
            except Exception as error:  # the task killed several workers, or cannot be unpickled
                yield _describe_failure(names[future.key], error)
    finally:
        client.cancel(futures)


def _run_task(task: Task, store: Store, is_float64: bool) -> TaskFailure | None:
    try:
        with _DEVICE_LOCK, jax.enable_x64(is_float64):
            if not store.directory.is_dir():
                raise OSError(f"this worker needs a shared file system with {store.directory}")
            task(Store(store.directory, before_write=watch_inputs(task)))
    except Exception as error:
        return _describe_failure(task.name, error)
    return None


def _describe_failure(name: str, error: Exception) -> TaskFailure:
    return TaskFailure(name, str(error) or type(error).__name__, traceback.format_exc())


@contextmanager
def connect_client(settings: Cluster) -> Iterator[Any]:
    """Yield a Dask client, or None to run in this process. Close any cluster started here."""
    if not (settings.workers or settings.scheduler):
        yield None
        return
    distributed = import_extra("distributed", "cluster")
    if settings.scheduler:
        with distributed.Client(settings.scheduler) as client:
            yield client
        return
    build_cluster = _build_local_cluster if settings.slurm is None else build_slurm_cluster
    with build_cluster(settings) as cluster, distributed.Client(cluster) as client:
        if settings.slurm is not None:  # `adapt` also replaces jobs that reach their walltime
            cluster.adapt(minimum=settings.workers, maximum=settings.workers)
        yield client


def assign_gpus(workers: int) -> list[str]:
    """Return each local worker's CUDA_VISIBLE_DEVICES: one GPU, or none on the CPU backend."""
    if jax.default_backend() == "cpu":
        return [""] * workers
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(jax.local_device_count())))
    if len(gpus) < workers:
        raise ValueError(f"{workers} workers need a GPU each, but {len(gpus)} are visible")
    return gpus[:workers]


def _build_local_cluster(settings: Any) -> Any:
    import distributed

    local = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = local | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
    workers = [
        {"cls": distributed.Nanny, "options": options | {"env": {"CUDA_VISIBLE_DEVICES": gpu}}}
        for gpu in assign_gpus(settings.workers)
    ]
    scheduler = {"cls": distributed.Scheduler, "options": local}
    return distributed.SpecCluster(dict(enumerate(workers)), scheduler, silence_logs=logging.ERROR)


def build_slurm_cluster(settings: Any) -> Any:
    """Build a SLURM cluster with one worker per job. By default each job requests one GPU."""
    options = {"job_cpu": 8, "job_extra_directives": ["--gpus=1"]} | settings.slurm
    return import_extra("dask_jobqueue", "cluster").SLURMCluster(cores=1, processes=1, **options)
