"""Run the tests, the precision check and the speed benchmark on one GPU, within 8 minutes.

Nearly all of that is compilation, so all parts compile in parallel on the host's cores. Then the
groups of cases are timed one at a time, with the GPU otherwise idle. It needs 16 cores and 80 GB of
GPU memory; with less, name fewer parts.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import speed
import timing

GROUPS = ("training_mock", "functionals", "vector", "power", "box_xi", "survey_xi", "sampling")
CHECKS = ("tests", "precision")
TEST_TIMEOUT = 360  # seconds


def run_check(name: str, barrier: Any) -> list[str]:
    """Return the lines to print. A failure of the tests raises an error."""
    try:
        if name == "precision":
            from precision import compare_precisions

            return compare_precisions()
        command = [sys.executable, "-m", "pytest", "-q", "-n", str(max(timing.CORES - 2, 1))]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=TEST_TIMEOUT)
        return []
    finally:
        barrier.wait()


def run_group(group: str, barrier: Any, lock: Any) -> list[dict[str, Any]]:
    """Compile a group's cases, wait for all other parts, and time the cases under `lock`."""
    try:
        cases = [(case, timing.warm_up(case)) for case in speed.generate_cases(group, 1.0)]
    finally:
        barrier.wait()
    with lock:
        rows = [timing.measure_case(*case) for case in cases]
        print(*map(speed.format_row, rows), sep="\n", flush=True)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = [*CHECKS, *GROUPS]
    parser.add_argument("parts", nargs="*", default=defaults, help=" ".join(defaults))
    parser.add_argument("--json", type=Path, default=Path("speed.json"), help="the output file")
    options, start = parser.parse_args(), time.perf_counter()
    if unknown := set(options.parts) - {*CHECKS, *speed.GROUPS}:
        parser.error(f"there is no part {min(unknown)}")

    context, part_count = multiprocessing.get_context("spawn"), len(options.parts)
    with context.Manager() as manager, ProcessPoolExecutor(part_count, context) as pool:
        barrier, lock = manager.Barrier(part_count), manager.Lock()
        futures = {
            name: pool.submit(run_check, name, barrier)
            if name in CHECKS
            else pool.submit(run_group, name, barrier, lock)
            for name in options.parts
        }
        errors = {name: error for name, future in futures.items() if (error := future.exception())}
    results = {name: future.result() for name, future in futures.items() if name not in errors}
    print(*results.pop("precision", []), *results.pop("tests", []), sep="\n")
    report = {"machine": speed.describe_machine(), "scale": 1.0, "groups": results}
    options.json.write_text(json.dumps(report, indent=1))
    print(report["machine"], f"in {time.perf_counter() - start:.0f} s")
    for name, error in errors.items():
        print(f"{name} failed: {error}\n{error.__cause__}", file=sys.stderr)
    return bool(errors)


if __name__ == "__main__":
    sys.exit(main())
