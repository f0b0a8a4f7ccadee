"""Measure the throughput, the fraction of time in kernels and the memory of the stage `mocks`.

Kernels run on XLA's threads, so the main thread's CPU time is overhead: Python, NumPy, compilation
and I/O.
"""

import argparse
import tempfile
import time

import numpy as np
from timing import sample_resident_memory

from jaxmf.pipeline import Analysis


def main(side: float, hods: int) -> None:
    names = ["c112", "c113", "c000"]
    config = {
        "simulations": {
            "source": "approximate",
            "box_size": side,
            "cosmologies": names,
            "test": ["c000"],
        },
        "hods": {"number_density": 2.4e-4, "count": hods, "ranges": {"log_m_cut": [12.4, 13.0]}},
        "minkowski": {"counts": [4] * 4, "threshold_mocks": 1},
        "correlation": {"s_edges": [1, 10, 30, 60]},
        "covariance": {"data": {"count": 100}, "phase_term": False},
        "data": {"cosmology": "c000"},
    }
    with tempfile.TemporaryDirectory() as output_directory:
        (analysis := Analysis(config, output_directory)).run("thresholds")
        analysis.run("design")
        expected = analysis.estimate("mocks").total
        start, thread_start = time.perf_counter(), time.thread_time()
        with sample_resident_memory() as samples:
            analysis.run("mocks")
        seconds, overhead = time.perf_counter() - start, time.thread_time() - thread_start
    peaks = ", ".join(f"{segment.max() / 1e9:.2f}" for segment in np.array_split(samples, 6))
    rate = 3600 * expected.mocks / seconds
    print(f"{expected.mocks:,} mocks in {seconds:.0f} s: {rate:,.0f} an hour")
    print(f"{1 - overhead / seconds:.0%} in kernels; peak GB in each sixth of the run: {peaks}")
    print(f"the dry run estimated {expected.seconds:.0f} s and {expected.memory / 1e9:.1f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=float, default=1000, help="the box size in Mpc/h")
    parser.add_argument("--hods", type=int, default=100, help="HODs in each of three cosmologies")
    main(**vars(parser.parse_args()))
