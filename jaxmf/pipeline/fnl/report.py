"""The output files of an f_NL analysis: the report, table, summary, chains and figures."""

import csv
import io
import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jaxmf import plots, png
from jaxmf.inference import Chain
from jaxmf.pipeline.engine.html_report import render_html, render_png
from jaxmf.pipeline.engine.store import Store
from jaxmf.pipeline.fnl.plan import FnlPlan, make_file_stem
from jaxmf.pipeline.fnl.tasks import FitTask, PowerTask

FORMAT, FORMAT_VERSION = "jaxmf f_NL summary", 1
_COLUMNS = ("median", "lower", "upper", "mean", "std")


def build_output_files(plan: FnlPlan, store: Store) -> dict[str, str | bytes | Path]:
    """Return the content of each file, by its path relative to the output directory."""
    chains = {name: fit.load_chain(store) for name, fit in plan.fits.items()}
    priors = {name: task.load_prior(store) for name, task in plan.priors.items()}
    fits = {name: _describe_fit(fit, chains[name]) for name, fit in plan.fits.items()}
    summary = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "jaxmf_version": version("jaxmf"),
        "title": plan.config.title,
        "approximate": [f"the prior {name}" for name, prior in priors.items() if prior.approximate]
        + [task.name for task in plan.samples.values() if task.approximate],
        "priors": {
            name: {"mean": prior.mean, "std": prior.std, "source": prior.source}
            for name, prior in priors.items()
        },
        "samples": {name: _describe_sample(task) for name, task in plan.samples.items()},
        "fits": fits,
        "configuration": plan.config.model_dump(exclude={"cluster"}, exclude_none=True),
    }

    converged = {name: chain for name, chain in chains.items() if chain.converged}
    figures = {"multipoles": plots.plot_multipoles(list(_build_samples(plan, store)))}
    if converged:
        truths = {name: fit.get("truth") for name, fit in fits.items()}
        figures["f_nl"] = plots.plot_f_nl(converged, truths)
    if priors:
        figures["priors"] = plots.plot_b_phi(priors)
    stems = {name: make_file_stem(name) for name in plan.fits}
    corners = {
        name: f"corner_{stems[name]}" for name in converged if plan.fits[name].section.corner
    }
    for name, figure in corners.items():
        # Plot only free parameters: in bfnl, f_nl is not paired with the other columns.
        free = list(converged[name].free)
        subset = [column for column in free if column.startswith(("f_nl", "b_phi", "b1"))]
        figures[figure] = plots.plot_corner(
            converged[name], names=subset if len(free) > 5 else free
        )
    images = {name: render_png(figure) for name, figure in figures.items()}
    return {
        "report.html": render_html("fnl.html", **summary, figures=images, corners=corners),
        "summary.json": json.dumps(summary, indent=1, allow_nan=False),
        "table.csv": _format_csv(fits),
        **{f"figures/{name}.png": image for name, image in images.items()},
        **{f"chains/{stems[name]}.h5": store.path(plan.fits[name].outputs[0]) for name in stems},
    }


def _build_samples(plan: FnlPlan, store: Store) -> Iterator[png.Sample]:
    """Yield each sample with the scale cuts of the first fit that uses it."""
    for task in plan.samples.values():
        fits = [fit for fit in plan.fits.values() if any(task is used for used, _ in fit.members)]
        yield from (task.build_sample(store, fit.section) for fit in fits[:1])


def _describe_sample(task: PowerTask) -> dict[str, Any]:
    """Return the window and the covariance with which a sample is fitted."""
    section, recipe = task.section, "Gaussian"
    if section.covariance_recipe == "paper":
        recipe += ", as in arXiv:2607.01314, which counts the shot noise twice"
    return {"window": section.window or "periodic box", "covariance": section.covariance or recipe}


def _describe_fit(fit: FitTask, chain: Chain) -> dict[str, Any]:
    description = {
        "mode": fit.section.mode,
        "samples": [sample.section.name for sample, _ in fit.members],
        "priors": [prior.section.name for _, prior in fit.members if prior],
        **chain.diagnostics(),
    }
    if fit.section.mode == "b-p":
        p = fit.section.p
        description["p"] = [sample.p if p is None else p for sample, _ in fit.members]
    truths = {sample.section.mock and sample.section.mock.f_nl for sample, _ in fit.members}
    if len(truths) == 1 and None not in truths:
        description["truth"] = truths.pop()
    return description | ({"parameters": chain.statistics()} if chain.converged else {})


def _format_csv(fits: dict[str, Any]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["fit", "mode", "converged", "truth", *_COLUMNS])
    for name, fit in fits.items():
        values = map(fit.get("parameters", {}).get("f_nl", {}).get, _COLUMNS)
        # Escape names that a spreadsheet would evaluate as formulas.
        label = "'" * name.lstrip().startswith(("=", "+", "-", "@")) + name
        writer.writerow([label, fit["mode"], not fit["problems"], fit.get("truth"), *values])
    return text.getvalue()
