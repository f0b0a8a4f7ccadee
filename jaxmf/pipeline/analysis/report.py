"""The report: one HTML page, summary.json, and copies of the chains and the emulators."""

import json
from pathlib import Path
from typing import Any

from jaxmf import plots
from jaxmf.pipeline.analysis.plan import Plan
from jaxmf.pipeline.analysis.summary import build_summary, read_data_mocks, run_gaussianity_tests
from jaxmf.pipeline.engine.html_report import render_html, render_png
from jaxmf.pipeline.engine.store import Store
from jaxmf.statistics.curves import Curve, cut_curves
from jaxmf.statistics.registry import BASELINE_STATISTIC


def build_report_files(plan: Plan, store: Store) -> dict[str, str | bytes | Path]:
    """Return the content of each file, by its path in the output directory."""
    summary, fits = build_summary(plan, store), plan.fits | plan.variations
    titles = {name: each.title or name for name, each in plan.statistics.items()} | {
        "joint": "Joint"
    }
    figures = _draw_figures(plan, store, summary, titles)
    return {
        "report.html": render_html("analysis.html", **summary, labels=titles, figures=figures),
        "summary.json": json.dumps(summary, indent=1, allow_nan=False, default=repr),
        **{f"chains/{n.replace(' ', '_')}.h5": store.path(f.outputs[0]) for n, f in fits.items()},
        **{f"emulators/{n}.h5": store.path(task.outputs[0]) for n, task in plan.trainings.items()},
    }


def _list_curves(plan: Plan, store: Store) -> list[Curve]:
    volume, curves = plan.geometry.get_volumes()[0], []
    for name, length in plan.lengths.items():
        uncut = plan.measurement.get_options(name, store).list_curves(volume)
        cut = cut_curves(uncut, plan.columns.get(name, range(length)))
        curves += [curve._replace(label=curve.label or name) for curve in cut]
    return curves


def _draw_figures(
    plan: Plan, store: Store, summary: dict[str, Any], titles: dict[str, str]
) -> dict[str, bytes]:
    posterior, truth = plan.fits["joint"].build_posterior(store)
    tests = {titles[name]: test for name, test in run_gaussianity_tests(plan, store).items()}
    figures = {
        "budget": render_png(plots.plot_covariance_budget(posterior)),
        "gaussianity": render_png(plots.plot_gaussianity(tests)),
    }
    for name, mocks in read_data_mocks(plan, store).items():
        emulator = plan.trainings[name].load_emulator(store)
        figures[f"emulator {name}"] = render_png(
            plots.plot_emulator_error(emulator, mocks.std(axis=0, ddof=1))
        )
    if parameters := summary["parameters"]:
        best = {name: row["best_fit"] for name, row in parameters.items()}
        figures["best_fit"] = render_png(
            plots.plot_best_fit(posterior, best, _list_curves(plan, store))
        )

    hod = [name for name in posterior.names if name in plan.config.hods.ranges]
    cosmological = [name for name in posterior.names if name not in hod]
    order = sorted(plan.fits, key=lambda name: name != BASELINE_STATISTIC)
    fits = {titles[name]: plan.fits[name] for name in order}
    corners = {"cosmology": (fits, cosmological), "hod": (fits, hod)}
    if plan.variations:
        corners["variations"] = {"Baseline": plan.fits["joint"]} | plan.variations, cosmological
    for figure, (tasks, names) in corners.items():
        chains = {
            label: c for label, fit in tasks.items() if (c := fit.load_chain(store)).converged
        }
        if chains and names:
            options: dict[str, Any] = {"names": names, "labels": list(chains), "truth": truth}
            options["filled"] = figure != "variations"
            figures[figure] = render_png(plots.plot_corner(*chains.values(), **options))
    recovered = {
        name: [fit["parameters"] for fit in tasks if "parameters" in fit]
        for name, tasks in summary["recovery"].items()
    }
    if any(recovered.values()) and cosmological:
        figures["recovery"] = render_png(
            plots.plot_recovery(recovered, cosmological, approximate=posterior.approximate)
        )
    return figures
