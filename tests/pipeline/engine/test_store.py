"""Corrupted entries, the store's lock, and users' files in an output directory."""

import errno
import fcntl
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import DATA_DIRECTORY

from jaxmf import read_catalog
from jaxmf.emulation import Emulator
from jaxmf.inference import Chain
from jaxmf.io import write_hdf5
from jaxmf.io.checksum import verify_checksum
from jaxmf.mocks import Halos
from jaxmf.pipeline import Measurement, TaskError
from jaxmf.pipeline.engine.executors import Cluster
from jaxmf.pipeline.engine.output_directory import OutputDirectory
from jaxmf.pipeline.engine.store import Store


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flip_bit(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


def test_every_flipped_byte_and_truncation_of_an_entry_is_detected():
    store = Store(Path())
    store.write("entry", vectors=np.arange(5.0), summary='{"mean": 0.5}', shot_noise=3.0)
    content = store.path("entry").read_bytes()
    assert "entry" in store
    for offset in range(len(content)):
        with pytest.raises(ValueError, match="corrupted"):
            verify_checksum(io.BytesIO(flip_bit(content, offset)))
    variants = [flip_bit(content, content.index(token)) for token in (b"0.5", b"HDF", b"crc32")]
    variants += [content[:size] for size in (0, 7, 100, len(content) // 2, len(content) - 21)]
    variants += [content[:size].ljust(len(content), b"\0") for size in (0, len(content) // 2)]
    for variant in variants:
        store.path("entry").write_bytes(variant)
        assert "entry" not in store


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("chain_v1", Chain),
        ("emulator_v1", Emulator),
        ("halos_v1", Halos),
        ("measurement_v2", Measurement),
    ],
)
def test_a_corrupted_file_is_rejected_and_is_absent_from_a_store(name, loader):
    store = Store(Path())
    shutil.copyfile(DATA_DIRECTORY / f"{name}.h5", path := store.path("entry"))
    assert "entry" in store
    loaded = loader.load(path)
    path.write_bytes(path.read_bytes()[:-100])
    assert "entry" not in store
    loaded.save(store.prepare_path("entry"))
    assert "entry" in store
    path.write_bytes(flip_bit(path.read_bytes(), path.stat().st_size // 2))
    assert "entry" not in store
    with pytest.raises(ValueError, match=r"cannot read entry\.h5: it is corrupted"):
        loader.load(path)


def test_a_saved_mock_may_be_edited_but_not_corrupted(rng):
    positions = rng.uniform(0, 64, (50, 3)).astype(np.float32)
    with write_hdf5("mock.h5", "jaxmf galaxies", 1) as file:
        file["positions"] = positions
    content = Path("mock.h5").read_bytes()
    with h5py.File("mock.h5", "r+") as file:
        file["positions"][0] = 1
    np.testing.assert_array_equal(read_catalog("mock.h5").positions, [[1, 1, 1], *positions[1:]])
    Path("mock.h5").write_bytes(flip_bit(content, content.index(positions.tobytes())))
    with pytest.raises(ValueError, match="does not match its CRC-32"):
        read_catalog("mock.h5")


def test_lock_excludes_the_flock_of_the_released_version_in_both_directions():
    store = Store(Path("store"))
    with store.acquire_lock(), open("store/lock", "a") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert Path("store/lock").exists()
    with open("store/lock", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(ValueError, match="another run is using"), store.acquire_lock():
            pass


@pytest.mark.long_running
def test_lock_is_released_when_its_process_is_killed():
    script = """
import pathlib, sys
from jaxmf.pipeline.engine.store import Store
with Store(pathlib.Path("store")).acquire_lock():
    print("acquired", flush=True)
    sys.stdin.read()
"""
    store, pipes = Store(Path("store")), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == b"acquired\n"
        with pytest.raises(ValueError, match="another run is using"), store.acquire_lock():
            pass
        process.kill()
    with store.acquire_lock():
        assert "format" in store


def test_a_file_system_without_flock_is_an_error_and_gets_no_soft_lock(monkeypatch):
    def mock_flock(*_):
        raise OSError(errno.ENOSYS, "flock is not implemented")

    monkeypatch.setattr(fcntl, "flock", mock_flock)
    with pytest.raises(OSError, match="not implemented"), Store(Path("store")).acquire_lock():
        pass


def publish_files(files):
    output = OutputDirectory(Path("out"))
    with output.acquire_for_run():
        output.publish_files(files)


def read_outputs():
    paths = (path for path in Path("out").rglob("*") if "store" not in path.parts)
    return {str(path.relative_to("out")): path.read_text() for path in paths if path.is_file()}


@pytest.mark.parametrize("name", ["report.html", "summary.json", "chains/a.h5", "figures/a.png"])
@pytest.mark.parametrize("was_published", [False, True])
def test_a_users_file_in_the_output_directory_is_kept(name, was_published):
    publish_files({"table.csv": "first"} | ({name: "first"} if was_published else {}))
    Path("out", name).parent.mkdir(exist_ok=True)
    Path("out", name).write_text("user")
    with pytest.raises(ValueError, match=f"{name} was not written by jaxmf, or was modified"):
        publish_files({"table.csv": "second", name: "second"})
    assert read_outputs() == {"table.csv": "first", name: "user"}
    publish_files({"emulators/a.h5": "third"})
    assert read_outputs() == {"emulators/a.h5": "third", name: "user"}


def test_outputs_are_replaced_after_an_interrupt_between_two_renames(monkeypatch):
    replace = Path.replace

    def replace_or_interrupt(path, target):
        if target.name == "report.html":
            raise KeyboardInterrupt
        return replace(path, target)

    publish_files({"report.html": "first", "table.csv": "first"})
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            publish_files({"report.html": "second", "table.csv": "second"})
    assert read_outputs() == {"report.html": "first", "table.csv": "second"}
    publish_files({"report.html": "third", "table.csv": "third"})
    assert read_outputs() == {"report.html": "third", "table.csv": "third"}


def test_outputs_of_the_released_version_are_replaced_unless_modified():
    shutil.copytree(DATA_DIRECTORY / "store_v1", "out/store")
    names = ["report.html", "summary.json", "table.csv"]
    for name in names:
        Path("out", name).write_text("released")
    Path("out/failures.log").write_text('a\nTraceback\n  File "/lib/jaxmf/pipeline/executors.py"')
    (store := Store(Path("out/store"))).write("published", names=json.dumps(names))
    os.utime("out/table.csv", (0, store.path("published").stat().st_mtime + 1))
    publish_files({"report.html": "new"})
    assert read_outputs() == {"report.html": "new", "table.csv": "released"}


class FailingTask:
    name, outputs = "failing", ("entry",)

    def __call__(self, store):
        raise ValueError("bad input")


def test_a_users_failures_log_is_kept():
    publish_files({})
    Path("out/failures.log").write_text("user")
    output = OutputDirectory(Path("out"))
    with (
        pytest.raises(TaskError, match=r"bad input\. No log was written"),
        output.acquire_for_run(),
    ):
        output.run({"stage": [[FailingTask()]]}, Cluster(), None, None)
    assert read_outputs() == {"failures.log": "user"}


def test_a_users_directory_named_store_is_rejected():
    Path("out/store").mkdir(parents=True)
    Path("out/store/format.h5").write_text("user")
    with pytest.raises(ValueError, match=r"contains format\.h5 and is not a jaxmf store"):
        publish_files({})
    assert [path.read_text() for path in Path("out/store").iterdir()] == ["user"]
