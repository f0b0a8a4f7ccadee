"""Queries of the free memory, and a check that an allocation fits in it."""

import sys
from contextlib import suppress
from pathlib import Path

import jax

_PROCESS_CGROUP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MAX_UNCHECKED_BYTES = 2**27


def get_free_bytes() -> int:
    """Return the number of bytes that the default device can still allocate."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return get_free_host_bytes()


def get_free_host_bytes() -> int:
    """Return the free host memory in bytes, within the limits of ``ulimit`` and cgroups."""
    import psutil

    free_bytes = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        for kind, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free_bytes.append(limit - used_bytes)
        # Subtract the RSS, because a cgroup's own usage includes reclaimable page cache.
        free_bytes += [limit - usage.rss for limit in _read_cgroup_limits()]
    return max(0, min(free_bytes))


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits of this process's cgroup and its ancestors, which SLURM uses."""
    limits = []
    for line in (
        _PROCESS_CGROUP_FILE.read_text().splitlines() if _PROCESS_CGROUP_FILE.exists() else ()
    ):
        _, controller, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"  # version 1 or 2
        group = Path(path.lstrip("/"))
        for directory in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((_CGROUP_ROOT / controller / directory / name).read_text()))
    return limits


def require_memory(
    required_bytes: float, description: str, advice: str, *, on_host: bool = False
) -> None:
    """Raise `MemoryError` if `required_bytes` are not free, before the OOM killer intervenes."""
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    free_bytes = get_free_host_bytes() if on_host else get_free_bytes()
    if required_bytes > free_bytes:
        raise MemoryError(
            f"{description} needs about {required_bytes / 1e9:,.1f} GB of memory, "
            f"but {free_bytes / 1e9:,.1f} GB is free; {advice}"
        )
