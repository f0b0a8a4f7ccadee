"""A case of `speed.py`: training mocks of arXiv:2501.01698, as `jaxmf run` makes and stores them.

A 2 Gpc/h box of 31 million halos is populated, observed in two caps and three rotations, and
measured with 360 functionals and the fast xi.
"""

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from timing import Case, bind_eager

from jaxmf.pipeline import Analysis
from jaxmf.statistics.correlation.statistic import PAPER_S_EDGES


def list_caps() -> list[dict[str, Any]]:
    """Return CMASS's caps if JAXMF_REFERENCE_DATA is set, and otherwise rectangles like them."""
    if "JAXMF_REFERENCE_DATA" not in os.environ:
        limits = ([120, 250], [0, 60]), ([320, 40], [-5, 30])
        return [{"ra_range": ra, "dec_range": dec} for ra, dec in limits]
    directory = Path(os.environ["JAXMF_REFERENCE_DATA"], "data/masks").absolute()
    names = (f"CMASS_{cap}_completeness_n128.fits.gz" for cap in ("North", "South"))
    return [{"mask": str(directory / name)} for name in names]


def build_config(scale: float) -> dict[str, Any]:
    """Redshifts and separations shrink with the box, so that the caps fit in it."""
    factor = 1 if scale == 1 else 0.8 * scale
    return {
        "simulations": {
            "source": "approximate",
            "box_size": 2000 * scale,
            "z": 0.5 * factor,
            "allow_truncation": True,
            "cosmologies": ["c112", "c113"],
            "test": ["c000"],
        },
        "hods": {
            "number_density": 2.4e-4,
            "ranges": {"log_m_cut": [12.6, 13.0], "log_m1": [13.3, 14.4], "alpha": [0.5, 1.5]},
        },
        "survey": {
            "z_range": [0.45 * factor, 0.58 * factor],
            "min_completeness": 0.5,
            "caps": list_caps(),
        },
        "minkowski": {"threshold_mocks": 1},
        "correlation": {"s_edges": [s for s in PAPER_S_EDGES if s <= 151 * factor]},
        "covariance": {"data": {"count": 2048}, "phase_term": False},
        "data": {"cosmology": "c000"},
    }


def training_mock_cases(scale: float) -> Iterator[Case]:
    """Time one batch of the stage `mocks`, whose simulation is loaded once for all its batches."""
    output_directory = tempfile.TemporaryDirectory()
    hod_count = 2 if jax.default_backend() == "cpu" else 25
    analysis = Analysis(build_config(scale), output_directory.name)
    analysis.run("thresholds")
    analysis.run("design")
    batch, store = analysis._plan.mocks[-1].batches[0], analysis._store
    batch = dataclasses.replace(batch, population=batch.population._replace(rows=(0, hod_count)))
    halos = batch.simulation.load()

    def measure_batch(_: tempfile.TemporaryDirectory) -> None:
        """The argument keeps the directory alive for as long as the case."""
        for name in batch.measurement.statistics:
            store.path(batch.get_entry(name)).unlink(missing_ok=True)
        batch.measure(halos, store)
        for (
            name
        ) in batch.measurement.statistics:  # a mock that is too sparse would cost almost nothing
            vectors = store.read(batch.get_entry(name))["vectors"]
            assert len(vectors) == hod_count
            assert np.isfinite(vectors).all()

    name = f"a training mock of `jaxmf run`, {len(halos):,} halos"
    yield Case(name, bind_eager(measure_batch, output_directory), item_count=hod_count)
