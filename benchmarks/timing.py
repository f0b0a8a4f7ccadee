"""The types of the speed benchmark's cases, and the measurement of their time and memory."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import psutil

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
INTERFACES = ("eager", "jit", "vmap", "grad")
BATCH = 2
# The calls of a case are interleaved, so that a transient slowdown affects all of them equally.
_MIN_REPEATS, _MAX_REPEATS = 3, 9
_TIME_BUDGET = 3.0  # seconds, after which a call that has `_MIN_REPEATS` is not repeated
_SINGLE_CALL_SECONDS = 30.0  # a call that takes longer is timed only once


class Baseline(NamedTuple):
    """A peer or a reference operation. If `call` does part of the work, `factor` scales it up."""

    name: str
    call: Callable[[], Any]
    factor: float = 1


class Case(NamedTuple):
    """One operation, as a `partial` for each interface, with its baselines."""

    name: str
    calls: dict[str, partial]
    baselines: Sequence[Baseline | None] = ()
    intermediate_bytes: float = 0  # written and read, besides the arguments and the result
    item_count: int = 1  # items per call; the steady-state times are per item


def bind_eager(function: Callable, *arguments: Any, **options: Any) -> dict[str, partial]:
    """Bind the arguments of `function`, for the eager interface only."""
    return {"eager": partial(function, *arguments, **options)}


def bind_interfaces(
    function: Callable, first: Any, *rest: Any, only: Sequence[str] = INTERFACES
) -> dict[str, partial]:
    """Bind each interface in `only`, batched and differentiated in `first`, with no constants."""

    def compute_loss(*arguments: Any) -> jax.Array:
        return jnp.sum(function(*arguments) ** 2)

    first, batch = jax.device_put(first), None
    if "vmap" in only:
        batch = jax.tree.map(lambda leaf: jnp.stack([leaf] * BATCH), first)
    calls = {
        "eager": partial(function, first, *rest),
        "jit": partial(jax.jit(function), first, *rest),
        "vmap": partial(jax.jit(jax.vmap(function, (0, *[None] * len(rest)))), batch, *rest),
        "grad": partial(jax.jit(jax.value_and_grad(compute_loss)), first, *rest),
    }
    return {name: calls[name] for name in only}


def import_peer(module: str, name: str) -> Callable | None:
    try:
        return getattr(import_module(module), name)
    except ImportError:
        print(f"{module} cannot be imported, so it is not timed.", file=sys.stderr)
        return None


@jax.jit
def _run_fft_round_trip(field: jax.Array) -> jax.Array:
    return jnp.fft.irfftn(jnp.fft.rfftn(field), s=field.shape)


def build_fft_baseline(field: jax.Array) -> Baseline:
    return Baseline("FFT pair", partial(_run_fft_round_trip, field))


def time_call(call: Callable[[], Any]) -> float:
    """Return the wall time of `call` in seconds, including asynchronous work."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _measure_steady_times(first_times: dict[Callable, float]) -> list[float]:
    """Return each call's minimum time, given the time of its first call in `first_times`."""
    times = {call: [first] * (first > _SINGLE_CALL_SECONDS) for call, first in first_times.items()}
    for repeat in range(_MAX_REPEATS):
        for call, durations in times.items():
            is_required = repeat < _MIN_REPEATS and first_times[call] <= _SINGLE_CALL_SECONDS
            if is_required or sum(durations) < _TIME_BUDGET:
                durations.append(time_call(call))
    return list(map(min, times.values()))


@contextmanager
def sample_resident_memory() -> Iterator[list[int]]:
    """Yield a list that collects the resident bytes of this process and its children."""
    process, finished = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def poll() -> None:
        while not finished.wait(0.02):
            with suppress(psutil.NoSuchProcess):
                samples.append(sum(p.memory_info().rss for p in [process, *process.children()]))

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield samples
    finally:
        finished.set()
        thread.join()


@cache
def measure_bandwidth() -> float:
    """Return the bytes per second of an in-place update of an array that exceeds all caches."""
    state = [jnp.zeros(2**26)]
    increment = jax.jit(lambda values: values + 1, donate_argnums=0)

    def call() -> list:
        state.append(increment(state.pop()))
        return state

    return 2 * state[0].nbytes / _measure_steady_times({call: time_call(call)})[0]


def _count_bytes(*trees: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(trees))


def _measure_first_call(call: partial) -> dict[str, float]:
    """Time the first call. Its memory is the size of its arguments plus its peak allocation."""
    results, argument_bytes = [], _count_bytes(call.args)
    with sample_resident_memory() as samples:
        first = time_call(lambda: results.append(jax.block_until_ready(call())))
    memory = argument_bytes + max(samples) - samples[0]
    if jax.default_backend() != "cpu":
        memory = jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    return {"first": first, "memory": memory, "bytes": argument_bytes + _count_bytes(results)}


@cache
def _time_first_baseline_call(baseline: Baseline) -> float:
    return time_call(baseline.call)


def warm_up(case: Case) -> dict[str, dict[str, float]]:
    """Make the first call of each interface and baseline, and return the interfaces' costs."""
    interfaces = {name: _measure_first_call(call) for name, call in case.calls.items()}
    for baseline in filter(None, case.baselines):
        _time_first_baseline_call(baseline)
    return interfaces


def measure_case(case: Case, interfaces: dict[str, dict[str, float]]) -> dict[str, Any]:
    """Add steady-state times to the result of `warm_up`. Those of `vmap` are for the batch."""
    baselines = list(filter(None, case.baselines))
    first = {case.calls[name]: row["first"] for name, row in interfaces.items()}
    first |= {baseline.call: _time_first_baseline_call(baseline) for baseline in baselines}
    min_times = iter(_measure_steady_times(first))
    for row in interfaces.values():
        row["seconds"] = next(min_times) / case.item_count
    transferred_bytes = next(iter(interfaces.values()))["bytes"] + 2 * case.intermediate_bytes
    return {
        "name": case.name,
        "interfaces": interfaces,
        "floor": transferred_bytes / measure_bandwidth(),
        "baselines": {baseline.name: baseline.factor * next(min_times) for baseline in baselines},
    }
