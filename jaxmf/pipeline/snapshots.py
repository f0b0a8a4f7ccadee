"""The identity of a snapshot's files, which is hashed into the cache keys of its mocks."""

import dataclasses
import json
from functools import partial
from pathlib import Path

from jaxmf.io.checksum import has_checksum
from jaxmf.io.inputs import InputFile, MissingFileError, identify_input
from jaxmf.mocks.halos.sources import AbstractHaloSource
from jaxmf.pipeline.engine.store import Store, make_cache_key


def identify_snapshot(
    directory: Path, name: str, source: type[AbstractHaloSource], options: dict, store: Store | None
) -> InputFile:
    """Identify the input `name` by the files that `source` reads with `options`.

    Version 0.5.1 identified a directory by all files in its subdirectories, without the cleaning
    files. A `store` of that version keeps its mocks: it records that identity with the files that
    are read, and uses it for as long as those are unchanged.
    """
    if not (selection := source.get_file_selection(options)):
        return identify_input(directory, name)
    if not (path := directory / Path(name).expanduser()).exists():
        raise MissingFileError(f"there is no directory {path}")
    snapshot = identify_input(directory, name, list_files=partial(source.list_files, **selection))
    if store is None:
        return snapshot

    entry = make_cache_key("snapshots", name, *selection.values())
    identity, current_files = snapshot.identity, json.dumps(snapshot.identity)
    if store.path(entry).exists():
        if entry in store and (record := store.read(entry))["files"].decode() == current_files:
            identity = json.loads(record["identity"])
    elif _predates_checksums(store):
        statuses = map(Path.stat, sorted(path.glob("*/*")))
        stamps = [(status.st_size, status.st_mtime_ns) for status in statuses]
        # No mock is older than the store or the snapshot, so it used any older cleaning file.
        earliest_ns = max(store.path("format").stat().st_mtime_ns, *(time for _, time in stamps))
        if all(status.mtime_ns <= earliest_ns for status in snapshot.statuses):
            identity = [name, stamps]
        store.defer_write(entry, files=current_files, identity=json.dumps(identity))
    return dataclasses.replace(snapshot, identity=identity)


def _predates_checksums(store: Store) -> bool:
    if "format" not in store:
        return False
    with open(store.path("format"), "rb") as file:
        return not has_checksum(file)
