"""Memory limits, full disks, interrupts and files from newer versions."""

import gzip
import resource
import shutil
import sys
from contextlib import contextmanager

import h5py
import healpy
import numpy as np
import psutil
import pytest
from astropy.io import fits
from helpers import DATA_DIRECTORY

from jaxmf import read_catalog
from jaxmf._backend import memory
from jaxmf.emulation import Emulator
from jaxmf.inference import Chain
from jaxmf.io import read_toml
from jaxmf.mocks import Halos
from jaxmf.pipeline import Measurement
from jaxmf.pipeline.engine.output_directory import OutputDirectory
from jaxmf.survey import read_mask

LOADERS = {
    "chain_v1.h5": Chain.load,
    "emulator_v1.h5": Emulator.load,
    "halos_v1.h5": Halos.load,
    "measurement_v3.h5": Measurement.load,
}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="these memory limits need Linux")


@contextmanager
def set_resource_limit(kind, limit):
    original_limits = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, original_limits)


@linux_only
def test_free_memory_respects_ulimit():
    with set_resource_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + 3 * 10**8):
        free_bytes = memory.get_free_host_bytes()
    assert free_bytes == pytest.approx(3e8, rel=0.3)


@linux_only
@pytest.mark.parametrize(
    ("line", "name", "no_limit"),
    [
        ("0::/job/step", "job/%smemory.max", "max"),
        ("4:memory:/job/step", "memory/job/%smemory.limit_in_bytes", 2**63),
    ],
)
def test_free_memory_respects_parent_cgroup_limit(tmp_path, monkeypatch, line, name, no_limit):
    (step_limit_file := tmp_path / (name % "step/")).parent.mkdir(parents=True)
    step_limit_file.write_text(f"{no_limit}\n")
    (tmp_path / (name % "")).write_text(f"{psutil.Process().memory_info().rss + 3 * 10**8}\n")
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(memory, "_PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_free_host_bytes() == pytest.approx(3e8, rel=0.3)


def test_files_that_expand_beyond_free_memory_raise_memory_error(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_free_host_bytes", lambda: 10**8)
    (tmp_path / "rows.gz").write_bytes(gzip.compress(b"1 2 3\n" * 2**17) * 2000)
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("pos", (10**10, 3), "f4", chunks=(100, 3))
    partial_map = np.where(np.arange(3072) > 3000, 1, healpy.UNSEEN)
    healpy.write_map(tmp_path / "map.fits", partial_map, partial=True, dtype=float)
    fits.setval(tmp_path / "map.fits", "NSIDE", value=8192, ext=1)
    for read, name, message in (
        (read_catalog, "rows.gz", "decompressed start of .*rows.gz needs"),
        (read_toml, "rows.gz", "decompressed start of .*rows.gz needs"),
        (read_catalog, "rows.h5", "10,000,000,000 rows needs about 480.0 GB"),
        (read_mask, "map.fits", "nside 8192 needs about 19.3 GB"),
    ):
        with pytest.raises(MemoryError, match=message):
            read(tmp_path / name)


def read_directory_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.parametrize("name", [*LOADERS, "getdist", "report"])
def test_full_disk_or_interrupt_preserves_existing_files(tmp_path, monkeypatch, name):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    def save_result():
        if name == "report":
            OutputDirectory(tmp_path).publish_files(
                {"summary.json": "{}", "report.html": "new" * 1000}
            )
        elif name == "getdist":
            result.save_getdist(tmp_path / "a")
        else:
            result.save(tmp_path / "a.h5")

    sample_name = name if name in LOADERS else "chain_v1.h5"
    result = LOADERS[sample_name](DATA_DIRECTORY / sample_name)
    monkeypatch.setattr(Chain, "problems", [])  # the sample is too short to have converged
    for existing_name in ("a.h5", "a.txt", "a.ranges"):
        (tmp_path / existing_name).write_text("earlier")
    with (output := OutputDirectory(tmp_path)).acquire_for_run():
        output.publish_files({"summary.json": "earlier", "report.html": "earlier"})
    original_files = read_directory_files(tmp_path)
    with pytest.raises(OSError, match=r"too large: .*/(a\.\w+|report\.html)'"):  # noqa: SIM117
        with set_resource_limit(resource.RLIMIT_FSIZE, 1000):
            save_result()
    assert read_directory_files(tmp_path) == original_files
    monkeypatch.setattr("os.fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_result()
    assert read_directory_files(tmp_path) == original_files


@pytest.mark.parametrize(("name", "load"), [*LOADERS.items(), ("galaxies_v2.h5", read_catalog)])
def test_newer_format_version_is_rejected(tmp_path, name, load):
    path = shutil.copyfile(DATA_DIRECTORY / name, tmp_path / name)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] += 1
    with pytest.raises(ValueError, match=rf"{name}: its format version is [234], .*upgrade jaxmf"):
        load(path)
