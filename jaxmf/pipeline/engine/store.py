"""An on-disk cache of results, each named by a hash of all its inputs."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxmf.io import is_intact, read_hdf5, write_hdf5

_KIND, _FORMAT_VERSION = "jaxmf store", 1
# Increment this when a change alters what a task computes, so that old and new results never mix.
_METHODS_VERSION = 1


def _hash_json(value: Any) -> bytes:
    text = json.dumps(value, sort_keys=True, default=lambda section: section.model_dump())
    return hashlib.sha256(text.encode()).digest()


def make_cache_key(kind: str, *inputs: Any) -> str:
    """Return the entry name for a result that depends on `inputs`: settings and other entries."""
    digest = _hash_json([_METHODS_VERSION, jnp.result_type(float).name, inputs])
    return f"{kind}/{digest.hex()[:32]}"


def derive_prng_key(*labels: Any) -> PRNGKeyArray:
    """Derive a PRNG key from `labels`, so that it is independent of the order of execution."""
    return jax.random.wrap_key_data(jnp.asarray(np.frombuffer(_hash_json(labels)[:8], "<u4")))


class Store:
    """A directory of HDF5 entries. Each is written once, atomically.

    `before_write` is called before each entry is written, and prevents that by raising an error.
    """

    def __init__(self, directory: Path, before_write: Callable[[], None] | None = None):
        self.directory, self._before_write = directory, before_write
        self._deferred: dict[str, dict[str, Any]] = {}

    def __contains__(self, entry: str) -> bool:
        """Return whether `entry` is intact. A corrupted one is absent, and so is recomputed."""
        return is_intact(self.path(entry))

    def path(self, entry: str) -> Path:
        """Return the path of the file of `entry`."""
        return self.directory / f"{entry}.h5"

    def prepare_path(self, entry: str) -> Path:
        """Call `before_write` and return the path of `entry`, to be written immediately."""
        if self._before_write:
            self._before_write()
        self.path(entry).parent.mkdir(exist_ok=True)
        return self.path(entry)

    def write(self, entry: str, **arrays: Any) -> None:
        """Write named arrays or strings to `entry`."""
        with write_hdf5(self.prepare_path(entry), _KIND, _FORMAT_VERSION) as file:
            file.update(arrays)

    def defer_write(self, entry: str, **arrays: Any) -> None:
        """Write an entry when the store is next locked. Planning itself must write nothing."""
        self._deferred[entry] = arrays

    def read(self, entry: str) -> dict[str, Any]:
        """Read the named arrays of `entry`."""
        with read_hdf5(self.path(entry), _KIND, _FORMAT_VERSION) as file:
            return {name: values[()] for name, values in file.items()}

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the store for one run. The kernel releases the lock if the process is killed."""
        self.directory.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in self.directory.iterdir()}
        if names and "lock" not in names and "format" not in self:
            raise ValueError(
                f"{self.directory} contains {min(names)} and is not a jaxmf store; choose another "
                "output directory"
            )
        # The file marks a store, so it must persist. A soft lock would outlive a killed process.
        options: dict[str, Any] = {"preserve_lock_file": True, "fallback_to_soft": False}
        try:
            lock = filelock.FileLock(self.directory / "lock", **options).acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"another run is using {self.directory.parent}") from None
        with lock:
            if "format" not in self:
                self.write("format")
            self.read("format")  # raises an error for the store of a newer jaxmf
            for temporary in self.directory.glob(f"*/.{'[0-9a-f]' * 8}.*.h5"):
                temporary.unlink()
            while self._deferred:
                entry, arrays = self._deferred.popitem()
                self.write(entry, **arrays)
            yield
