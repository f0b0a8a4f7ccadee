"""Measuring many catalogues, a chunk at a time, on all local devices."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmf._backend.arrays import round_up_capacity
from jaxmf._backend.loops import wrap_to_bypass_jit_cache
from jaxmf._backend.memory import get_free_bytes, require_memory
from jaxmf._backend.tuning import get_tuning
from jaxmf.fields.catalog import Catalog, CatalogLike, as_single_catalog
from jaxmf.statistics.base import AbstractStatistic

# The catalogues that are measured together: one box, or each cap of a survey.
Observation: TypeAlias = tuple[Catalog, ...]
_REPLICATED, _SHARDED = PartitionSpec(), PartitionSpec("catalogs")


class CatalogError(ValueError):
    """One catalogue of a batch could not be measured.

    Parameters
    ----------
    index
        The catalogue's index in the batch.
    reason
        The message of the error that it caused.
    """

    def __init__(self, index: int, reason: str):
        super().__init__(index, reason)
        self.index, self.reason = index, reason

    def __str__(self) -> str:
        return f"catalogue {self.index}: {self.reason}"


def measure_batch(
    statistic: Callable[[Catalog], Any],
    catalogs: Iterable[CatalogLike],
    *,
    chunk_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: Callable[[int], Any] | None = None,
) -> Any:
    """Apply a statistic to catalogues of any lengths, and stack the results in NumPy arrays.

    Parameters
    ----------
    statistic
        Any statistic, or a JAX function of one `Catalog`, which may return a pytree.
    catalogs
        They are consumed as needed, so a generator can read them from disk.
    chunk_size
        The number of catalogues that each device measures at once. By default, as many as are
        faster together and fit in memory.
    devices
        All local devices by default.
    progress
        Called with the number of catalogues that each step finishes.

    Raises
    ------
    CatalogError
        If a catalogue is invalid, with its index and the cause.
    """
    statistics = [statistic] if isinstance(statistic, AbstractStatistic) else []
    return measure_observations(
        statistic,
        zip(catalogs, strict=True),
        statistics,
        count=len(catalogs) if isinstance(catalogs, Sized) else math.inf,
        chunk_size=chunk_size,
        devices=devices,
        progress=progress,
    )


def measure_observations(
    function: Callable[..., Any],
    observations: Iterable[Sequence[Any]],
    statistics: Sequence[AbstractStatistic],
    *,
    count: float,
    chunk_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: Callable[[int], Any] | None = None,
) -> Any:
    """Stack ``function(*catalogs)`` for at most `count` observations, as `measure_batch` does.

    `statistics` are those that `function` applies to each catalogue of an observation, if known.
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    pending: Iterator[Observation] = (
        _validate_observation(index, catalogs, statistics)
        for index, catalogs in enumerate(observations)
    )
    if (first := next(pending, None)) is None:
        raise ValueError("there are no catalogues to measure")
    pending = itertools.chain([first], pending)
    steps: Iterator[tuple[list[int], Any]]
    if any(statistic.on_host for statistic in statistics):
        steps = _run_eagerly(function, pending)
    else:
        devices = jax.local_devices() if devices is None else devices
        mesh = Mesh(np.array(devices[: int(min(count, len(devices)))]), ("catalogs",))
        steps = _run_in_chunks(function, pending, first, mesh, count, chunk_size)
    indices, results = [], []
    for step_indices, result in steps:
        indices += step_indices
        results.append(result)
        if progress:
            progress(len(step_indices))
    order = slice(None) if indices == sorted(indices) else np.argsort(indices)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[order], *results)


def _validate_observation(
    index: int, catalogs: Sequence[Any], statistics: Sequence[AbstractStatistic]
) -> Observation:
    try:
        if isinstance(catalogs[0], str | os.PathLike):
            raise ValueError("it is a path; pass map(jaxmf.read_catalog, paths)")
        members = tuple(map(as_single_catalog, catalogs))
        pairs = zip(statistics, members, strict=False)
        return tuple(statistic.validate_catalog(member) for statistic, member in pairs) or members
    except ValueError as error:
        raise CatalogError(index, str(error)) from error


def _call_eagerly(function: Callable[..., Any], index: int, observation: Observation) -> Any:
    try:
        return function(*observation)
    except ValueError as error:
        raise CatalogError(index, str(error)) from error


def _run_eagerly(
    function: Callable[..., Any], observations: Iterable[Observation]
) -> Iterator[tuple[list[int], Any]]:
    """Call host code directly: in a callback, it could not call JAX or raise its own errors."""
    for index, observation in enumerate(observations):
        result = _call_eagerly(function, index, observation)
        if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(result)):
            raise CatalogError(index, "the statistic is NaN")
        yield [index], jax.tree.map(lambda leaf: np.asarray(leaf)[None], result)


def _run_in_chunks(
    function: Callable[..., Any],
    observations: Iterable[Observation],
    first: Observation,
    mesh: Mesh,
    count: float,
    chunk_size: int | None,
) -> Iterator[tuple[list[int], Any]]:
    """Yield the indices and the results of each chunk."""
    arrays, structure = eqx.partition(wrap_to_bypass_jit_cache(function), eqx.is_array)
    arrays = jax.device_put(arrays, NamedSharding(mesh, _REPLICATED))
    leaves, treedef = jax.tree.flatten(structure)
    static = (tuple(leaves), treedef, mesh)
    capacities = [0] * len(first)

    def transfer(chunk: list[Observation], size: int) -> Observation:
        chunk, stacks = chunk + chunk[-1:] * (size * mesh.size - len(chunk)), []
        for cap, catalogs in enumerate(zip(*chunk, strict=True)):
            # It only grows, so that lengths on both sides of a standard size compile once.
            longest = round_up_capacity(max(catalog.capacity for catalog in catalogs))
            capacities[cap] = max(capacities[cap], longest)
            stacks.append(Catalog.stack(catalogs, capacities[cap]))
        return jax.device_put(tuple(stacks), NamedSharding(mesh, _SHARDED))

    is_cpu = mesh.devices[0].platform == "cpu"
    measure = _measure_on_cpu_devices if is_cpu and mesh.size > 1 else _measure_on_devices
    usage: Any = measure.lower(arrays, transfer([first], 1), static).compile().memory_analysis()
    item_bytes = usage.temp_size_in_bytes + usage.output_size_in_bytes + 16 * sum(capacities)
    item_bytes *= mesh.size if is_cpu else 1  # CPU devices share one memory.
    if chunk_size is None:
        # A power of two, so that a little more or less free memory costs no compilation.
        max_size = min(get_tuning().batch_bytes, get_free_bytes() / 2) / item_bytes
        chunk_size = 2 ** int(np.clip(np.log2(max_size), 0, 8))
    size = int(min(chunk_size, np.ceil(count / mesh.size)))
    advice = "use larger cells" if size == 1 else "lower chunk_size"
    require_memory(item_bytes * size, "the measurement", advice)

    chunks = _group_into_chunks(observations, size * mesh.size)
    transfers = ((chunk, transfer(list(chunk.values()), size)) for chunk in chunks)
    current = next(transfers, None)
    while current:
        running = measure(arrays, current[1], static)
        chunk, current = current[0], next(transfers, None)  # read while the devices work
        yield list(chunk), _fetch_results(running, function, chunk)


def _group_into_chunks(
    observations: Iterable[Observation], size: int
) -> Iterator[dict[int, Observation]]:
    """Yield observations by index, in chunks of one type and one line of sight."""
    groups: dict[Any, dict[int, Observation]] = {}
    for index, observation in enumerate(observations):
        structure = jax.tree.structure(observation)
        groups.setdefault(structure, {})[index] = observation
        if len(groups[structure]) == size:
            yield groups.pop(structure)
    yield from groups.values()


def _fetch_results(running: Any, function: Callable, chunk: dict[int, Observation]) -> Any:
    """Copy a chunk's results to the host. For a NaN, an eager call raises the cause."""
    jax.block_until_ready(running)  # which raises a failed allocation
    results = jax.tree.map(lambda rows: np.asarray(rows)[: len(chunk)], running)
    for row, (index, observation) in enumerate(chunk.items()):
        if any(np.isnan(rows[row]).any() for rows in jax.tree.leaves(results)):
            _call_eagerly(function, index, observation)
            raise CatalogError(index, "the statistic is NaN")
    return results


def _measure_chunk(arrays: Any, chunk: Observation, static: tuple) -> Any:
    leaves, treedef, mesh = static

    def measure_shard(arrays: Any, shard: Observation) -> Any:
        function = eqx.combine(arrays, jax.tree.unflatten(treedef, leaves))
        if len(shard[0].weights) > 1:
            return jax.vmap(lambda observation: function(*observation))(shard)
        # Without `vmap`, branches on the data stay branches.
        result = function(*jax.tree.map(lambda rows: rows[0], shard))
        return jax.tree.map(lambda leaf: leaf[None], result)

    specs: dict[str, Any] = {"in_specs": (_REPLICATED, _SHARDED), "out_specs": _SHARDED}
    return jax.shard_map(measure_shard, mesh=mesh, check_vma=False, **specs)(arrays, chunk)


_measure_on_devices = jax.jit(_measure_chunk, static_argnums=2)
# CPU devices share one thread pool, and XLA deadlocks if all its threads wait in threaded FFTs.
_measure_on_cpu_devices = jax.jit(
    _measure_chunk, static_argnums=2, compiler_options={"xla_cpu_multi_thread_eigen": False}
)
