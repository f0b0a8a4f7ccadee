"""Cases of `speed.py`: mask lookups, in BOSS's polygons if JAXMF_REFERENCE_DATA is set."""

import gzip
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import healpy
import numpy as np
from timing import Baseline, Case, bind_eager, bind_interfaces, import_peer

from jaxmf.survey import (
    AbstractMask,
    Footprint,
    HealpixMask,
    PolygonMask,
    RectangleMask,
    direction,
    read_mask,
)

PLATE_COUNT, HOLE_COUNT = 2000, 500_000


def load_mangle_text() -> tuple[str, bytes]:
    """Return a label and the content of a mangle file: BOSS's, or synthetic plates."""
    if data_directory := os.environ.get("JAXMF_REFERENCE_DATA"):
        path = Path(data_directory, "data/masks/DR12.BOSS.ply.gz")
        return "BOSS", gzip.decompress(path.read_bytes())
    centers = np.transpose(healpy.pix2vec(16, np.arange(PLATE_COUNT)))
    plates = (
        f"polygon {n} ( 1 caps, 1 weight, 0 pixel, 0.0025 str):\n{x} {y} {z} 4e-4\n"
        for n, (x, y, z) in enumerate(centers)
    )
    return f"{PLATE_COUNT:,} plates", f"{PLATE_COUNT} polygons\n{''.join(plates)}".encode()


def masks_cases(scale: float) -> Iterator[Case]:
    name, text = load_mangle_text()
    with tempfile.NamedTemporaryFile(suffix=".ply") as file:
        Path(file.name).write_bytes(text)
        mask, mangle_class = read_mask(file.name), import_peer("pymangle", "Mangle")
        read_baseline = mangle_class and Baseline("pymangle", partial(mangle_class, file.name))
        calls = bind_eager(lambda: read_mask(file.name).lookup)
        yield Case(f"reading and indexing a mask, {name}", calls, [read_baseline])
        pymangle_mask = mangle_class and mangle_class(file.name)

    count, baselines = round(1e6 * scale**3), []
    points = mask.draw_randoms(count)
    if pymangle_mask:
        np.testing.assert_array_equal(pymangle_mask.polyid(*points), mask.polygon_id(*points))
        baselines.append(Baseline("pymangle", partial(pymangle_mask.weight, *points)))

    def make_lookup_cases(
        name: str, mask: AbstractMask, baselines: list[Baseline]
    ) -> Iterator[Case]:
        calls = bind_eager(mask.completeness, *points)
        yield Case(f"{count:,} angles in float64, {name}", calls, baselines)
        vectors, interfaces = direction(*points), ("eager", "jit", "vmap")
        calls = bind_interfaces(
            lambda rows, lookup: lookup(rows), vectors, mask.lookup, only=interfaces
        )
        yield Case(f"{count:,} vectors, {name}", calls)

    yield from make_lookup_cases(name, mask, baselines)
    hole_count = round(HOLE_COUNT * scale**3)
    radii = np.random.default_rng(0).lognormal(np.log(0.015), 0.6, hole_count)
    vetoes = PolygonMask.circles(*mask.draw_randoms(hole_count, seed=1), radii)
    footprint = Footprint(mask, vetoes, within=RectangleMask(ra=(90, 280)))
    yield from make_lookup_cases(f"with {hole_count:,} holes", footprint, [])
    values = mask.completeness(*healpy.pix2ang(512, np.arange(12 * 512**2), lonlat=True))
    healpy_baseline = Baseline("healpy", lambda: values[healpy.ang2pix(512, *points, lonlat=True)])
    yield from make_lookup_cases("HEALPix map", HealpixMask(values), [healpy_baseline])
