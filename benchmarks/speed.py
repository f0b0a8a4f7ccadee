"""Time all of jaxmf on JAX's default device, and other libraries (peers) in the same run.

A peer is timed if it can be imported, on all cores, after a check that it gives the same result.
Each group runs in a new process.
"""

import argparse
import json
import multiprocessing
import platform
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import timing

# Each group's module defines `<group>_cases(scale)`, where `scale` multiplies the box sizes.
GROUPS = {
    "fields": "minkowski",
    "functionals": "minkowski",
    "vector": "minkowski",
    "large": "minkowski",
    "batch": "minkowski",
    "power": "two_point",
    "box_xi": "two_point",
    "survey_xi": "two_point",
    "masks": "masks",
    "hod": "hod",
    "simulator": "hod",
    "survey": "survey",
    "training_mock": "training_mock",
    "training": "sampling",
    "sampling": "sampling",
    "fnl": "fnl",
    "commands": "commands",
}
SCALES = {"quick": 0.375, "full": 1.0}
COLUMNS = (*timing.INTERFACES, "first call", "GB", "floor", "baseline, and its time over jaxmf's")


def format_row(row: dict[str, Any]) -> str:
    """Format a table row. The first call, memory and ratios are those of the first interface."""
    interfaces, primary = row["interfaces"], next(iter(row["interfaces"].values()))
    times = [
        interfaces[name]["seconds"] / (timing.BATCH if name == "vmap" else 1)
        if name in interfaces
        else 0
        for name in timing.INTERFACES
    ]
    cells = [f"{t:.3g}" if t else "" for t in times]
    cells += [f"{primary['first']:.3g}", f"{primary['memory'] / 1e9:.1f}"]
    cells.append(f"{row['floor']:.1g}" if row["floor"] > 1e-4 else "")
    comparisons = (
        f"{name} {seconds:.3g}: **{seconds / primary['seconds']:.3g}**"
        for name, seconds in row["baselines"].items()
    )
    return f"| {row['name']} | {' | '.join(cells)} | {'; '.join(comparisons)} |"


def describe_machine() -> dict[str, Any]:
    return {
        "device": jax.devices()[0].device_kind,
        "cores": timing.CORES,
        "python": platform.python_version(),
        "jax": jax.__version__,
        "gigabytes_a_second": round(timing.measure_bandwidth() / 1e9, 1),
    }


def generate_cases(group: str, scale: float) -> Iterator[timing.Case]:
    return getattr(import_module(GROUPS[group]), f"{group}_cases")(scale)


def print_header(description: dict[str, Any]) -> None:
    print(", ".join(f"{name}: {value}" for name, value in description.items()), end="\n\n")
    print(
        f"| seconds | {' | '.join(COLUMNS)} |\n|---|{'--:|' * (len(COLUMNS) - 1)}---|", flush=True
    )


def run_group(
    group: str, scale: float, name_filter: str, interfaces: list[str]
) -> list[dict[str, Any]]:
    timing.measure_bandwidth()
    rows = []
    for case in generate_cases(group, scale):
        calls = {name: call for name, call in case.calls.items() if name in interfaces}
        if calls and name_filter in case.name:
            case = case._replace(calls=calls)
            jax.clear_caches()  # discard what the checks against peers compiled
            rows.append(timing.measure_case(case, timing.warm_up(case)))
            print(format_row(rows[-1]), flush=True)
        del case, calls
    return rows


def run_in_subprocess(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"all by default: {', '.join(GROUPS)}")
    parser.add_argument("--size", choices=SCALES, default="quick")
    parser.add_argument("--volume", type=float, default=1, help="an extra factor on all volumes")
    parser.add_argument("--only", default="", help="run the rows whose names contain this")
    parser.add_argument("--interfaces", nargs="+", choices=timing.INTERFACES)
    parser.add_argument("--json", type=Path, default=Path("speed.json"), help="the output file")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)}")

    scale = SCALES[options.size] * options.volume ** (1 / 3)
    report = {"machine": run_in_subprocess(describe_machine), "scale": scale, "groups": {}}
    print_header(report["machine"])
    for group in options.groups or GROUPS:
        filters = options.only, options.interfaces or timing.INTERFACES
        report["groups"][group] = run_in_subprocess(run_group, group, scale, *filters)
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
