"""The numbers of a finished analysis, as they go into summary.json."""

from importlib.metadata import version
from typing import Any

import numpy as np

from jaxmf.inference import gaussianity
from jaxmf.inference.covariance import Gaussianity
from jaxmf.pipeline.analysis.fitting import FitTask
from jaxmf.pipeline.analysis.measuring import MockBatch
from jaxmf.pipeline.analysis.plan import Plan
from jaxmf.pipeline.engine.store import Store
from jaxmf.statistics.registry import BASELINE_STATISTIC

FORMAT, FORMAT_VERSION = "jaxmf summary", 1


def read_data_mocks(plan: Plan, store: Store) -> dict[str, np.ndarray]:
    """Read each statistic's data vectors of the mocks behind the covariance's first term."""
    return {name: store.read(e)["vectors"] for name, e in plan.model.covariance["data"].items()}


def run_gaussianity_tests(plan: Plan, store: Store) -> dict[str, Gaussianity]:
    """Test the mocks' Gaussianity for each fit to the data."""
    mocks = read_data_mocks(plan, store)
    return {
        n: gaussianity(np.hstack([mocks[p] for p in fit.statistics]))
        for n, fit in plan.fits.items()
    }


def build_summary(plan: Plan, store: Store) -> dict[str, Any]:
    """Build the summary, whose keys docs/analysis.md describes."""

    def load_summaries(fits: dict[str, FitTask]) -> dict[str, Any]:
        return {name: fit.load_summary(store) for name, fit in fits.items()}

    config, fits = plan.config, load_summaries(plan.fits)
    recovery = {
        name: [fit.load_summary(store) for fit in tasks] for name, tasks in plan.recovery.items()
    }
    sources = {"training mocks": plan.mocks[0].batches[0], "data": plan.data[0]}
    sources |= {f"covariance.{term}": mocks[0] for term, mocks in plan.series.items()}
    sources |= {m.name: s for m, s in zip(config.validation.mocks, plan.data[1:], strict=True)}
    mock_fits = zip(config.validation.mocks, plan.validation_fits, strict=True)
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "jaxmf_version": version("jaxmf"),
        "title": config.title,
        "approximate": [
            name
            for name, source in sources.items()
            if isinstance(source, MockBatch) and source.simulation.approximate
        ],
        "converged": not any(fit["problems"] for fit in fits.values()),
        "parameters": fits["joint"].get("parameters", {}),
        "fits": fits,
        "gains": _compute_gains(fits),
        "variations": load_summaries(plan.variations),
        "emulators": {
            name: {
                key: task.load_emulator(store).provenance[key]
                for key in ("rows", "error", "mean_error")
            }
            for name, task in plan.trainings.items()
            if name != "density"
        },
        "gaussianity": {
            name: test.p_value for name, test in run_gaussianity_tests(plan, store).items()
        },
        "recovery": recovery,
        "recovery_pulls": _compute_pulls([fit for tasks in recovery.values() for fit in tasks]),
        "validation_mocks": [
            {"name": mock.name, "fits": load_summaries(tasks)} for mock, tasks in mock_fits
        ],
        "mocks": _count_mocks(plan, store),
        "configuration": config.model_dump(exclude={"cluster", "tables"}, exclude_none=True)
        | {name: options.as_table() for name, options in plan.statistics.items()},
    }


def _compute_gains(fits: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Return how many times tighter each fit is than that of the baseline statistic."""
    base = fits.get(BASELINE_STATISTIC, {}).get("parameters")
    return {
        name: {n: base[n]["std"] / row["std"] for n, row in fit["parameters"].items() if row["std"]}
        for name, fit in fits.items()
        if base and name != BASELINE_STATISTIC and "parameters" in fit
    }


def _compute_pulls(fits: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    tables, pulls = [fit["parameters"] for fit in fits if "parameters" in fit], {}
    for name in tables[0] if tables else ():
        values = np.array([(t[name]["mean"] - t[name]["truth"]) / t[name]["std"] for t in tables])
        ranks = np.abs([table[name]["rank"] - 0.5 for table in tables])
        pulls[name] = {
            "fits": len(tables),
            "mean": float(values.mean()),
            "rms": float(np.sqrt(np.mean(values**2))),
            "inside_68": float(np.mean(ranks < 0.6827 / 2)),
            "inside_95": float(np.mean(ranks < 0.9545 / 2)),
        }
    return pulls


def _count_mocks(plan: Plan, store: Store) -> dict[str, int]:
    is_dense = np.concatenate(
        [group.read_hods(store, plan.model.density)[1] for group in plan.groups]
    )
    counts = {
        "cosmologies": len(plan.groups),
        "design": len(is_dense),
        "measured": int(is_dense.sum()),
    }
    return counts | {term: len(mocks) for term, mocks in plan.series.items()}
