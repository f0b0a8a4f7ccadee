"""The published files of a run. Files that a user created or modified are never changed."""

import json
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from jaxmf.io import hash_file, write_atomically
from jaxmf.pipeline.engine.store import Store

FAILURE_LOG = "failures.log"
OUTPUT_NAMES = (
    "report.html",
    "summary.json",
    "table.csv",
    FAILURE_LOG,
    "chains",
    "emulators",
    "figures",
)
_MANIFEST = "published"


class OutputFiles:
    """The files in `directory`. A manifest in `store` lists the published ones' SHA-256 digests."""

    def __init__(self, directory: Path, store: Store):
        self.directory, self.store = directory, store

    def write(self, files: Mapping[str, str | bytes | Path], *, remove_others: bool) -> None:
        """Write `files`, which maps relative paths to text, bytes or a file to copy.

        No file is renamed to its path until all are written. `remove_others` removes the unmodified
        files of earlier runs that are not in `files`. Raise `ValueError` if a file would replace
        one that no run wrote, or that was modified since.
        """
        manifest, digests = self._read_manifest(), {}
        with ExitStack() as renames:
            for name, content in files.items():
                (path := self.directory / name).parent.mkdir(exist_ok=True)
                temporary = renames.enter_context(write_atomically(path))
                if isinstance(content, Path):
                    shutil.copyfile(content, temporary)
                elif isinstance(content, bytes):
                    temporary.write_bytes(content)
                else:
                    temporary.write_bytes(content.encode(errors="replace"))
                digests[name] = [hash_file(temporary)]
            # List the old and new digests, in case the process is killed between two renames.
            merged = manifest | {name: manifest.get(name, []) + digests[name] for name in files}
            for name in files:
                if (self.directory / name).exists() and not self._is_unmodified(name, merged):
                    raise ValueError(
                        f"{self.directory / name} was not written by jaxmf, or was modified "
                        "since; move it and run again, which reuses all stored results"
                    )
            self._write_manifest(merged)
            for name in manifest.keys() - files.keys() if remove_others else ():
                self._unlink(name, manifest)
        self._write_manifest(digests if remove_others else manifest | digests)

    def remove(self, name: str) -> None:
        """Remove the file `name`, if a run wrote it and it is unmodified."""
        self._unlink(name, self._read_manifest())

    def _unlink(self, name: str, manifest: dict[str, list[str]]) -> None:
        parts = Path(name).parts
        if parts[0] in OUTPUT_NAMES and ".." not in parts and self._is_unmodified(name, manifest):
            (self.directory / name).unlink()

    def _is_unmodified(self, name: str, manifest: dict[str, list[str]]) -> bool:
        path = self.directory / name
        return name in manifest and path.is_file() and hash_file(path) in manifest[name]

    def _write_manifest(self, manifest: dict[str, list[str]]) -> None:
        names, digests = json.dumps(list(manifest)), json.dumps(list(manifest.values()))
        self.store.write(_MANIFEST, names=names, digests=digests)

    def _read_manifest(self) -> dict[str, list[str]]:
        stored = self.store.read(_MANIFEST) if _MANIFEST in self.store else {}
        names = json.loads(stored.get("names", "[]"))
        if "digests" in stored:
            return dict(zip(names, json.loads(stored["digests"]), strict=True))
        # Up to version 0.5.1 the manifest had only names, was written last, and omitted the log.
        paths = [
            path
            for path in filter(Path.is_file, map(self.directory.joinpath, names))
            if path.stat().st_mtime_ns <= self.store.path(_MANIFEST).stat().st_mtime_ns
        ]
        log = self.directory / FAILURE_LOG
        if log.is_file() and b"jaxmf/pipeline/executors.py" in log.read_bytes():
            paths.append(log)
        return {str(path.relative_to(self.directory)): [hash_file(path)] for path in paths}
