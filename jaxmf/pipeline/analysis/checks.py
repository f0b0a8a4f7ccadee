"""Checks for errors that would otherwise appear hours into an analysis."""

import itertools

import numpy as np

from jaxmf._backend.errors import add_context_to_errors, require_known_name
from jaxmf.emulation.emulator import MAX_EXTRAPOLATION
from jaxmf.emulation.training import MIN_ROWS
from jaxmf.inference import derived_cosmology
from jaxmf.inference.covariance import compute_percival_factor
from jaxmf.inference.priors import BBN_MEAN, LAMBDA_CDM
from jaxmf.mocks.halos.cosmologies import build_cosmology
from jaxmf.mocks.hod.design import drop_parameters
from jaxmf.pipeline.analysis.measuring import MockBatch
from jaxmf.pipeline.analysis.plan import Plan

_Z_TOLERANCE = 0.05


def validate_plan(plan: Plan) -> None:
    """Raise a `ValueError` that names any invalid setting."""
    _validate_counts(plan)
    _validate_parameters(plan)
    _validate_geometry(plan)


def _validate_counts(plan: Plan) -> None:
    config, name = plan.config, next(iter(plan.statistics))
    test_count = (config.hods.test_count or config.hods.count) * len(set(config.simulations.test))
    counts = {f"covariance.{t}.count": len(s) for t, s in plan.series.items() if t != "phases"}
    for key, count in (counts | {"hods.test_count, over all test cosmologies": test_count}).items():
        with add_context_to_errors(key):
            compute_percival_factor(count, plan.entry_count, 0)
    if config.hods.count * sum(not group.is_test for group in plan.groups) < MIN_ROWS:
        raise ValueError(f"hods.count: an emulator needs {MIN_ROWS} mocks or more to learn from")
    covariance_entries = {mock.get_entry(name) for mock in plan.series["data"]}
    if any(source.get_entry(name) in covariance_entries for source in plan.data):
        raise ValueError("a mock that is fitted is one of the covariance's; give it another phase")
    if config.validation.recovery > (config.hods.test_count or config.hods.count):
        raise ValueError("validation.recovery: a test cosmology has fewer HODs than that")


def _validate_parameters(plan: Plan) -> None:
    config, ranges, options = plan.config, plan.training_ranges, plan.config.fit
    tables: dict[str, dict] = {"priors": options.priors, "fixed": options.fixed}
    tables["extensions"] = {name: ranges.get(name) for name in options.extensions}
    for table, values in tables.items():
        for name, limits in values.items():
            with add_context_to_errors(f"fit.{table}"):
                require_known_name(name, ranges, "varied parameter")
                _require_within(name, limits, ranges[name], "the training set's", MAX_EXTRAPOLATION)
    if both := set(options.fixed) & {*options.priors, *options.extensions}:
        raise ValueError(f"fit.fixed: {min(both)} cannot be both fixed and free")

    truths = {key: plan.get_truth(section) for key, section in plan.data_sections.items()}
    truths |= {f"simulations.test, {g.name}": g.cosmology for g in plan.groups if g.is_test}
    assumed = {name: LAMBDA_CDM[name] for name in options.fixed_extensions & set(ranges)}
    assumed |= {"omega_b": BBN_MEAN} if options.bbn and "omega_b" in ranges else {}
    priors = drop_parameters(
        plan.model.ranges | options.priors, {*options.fixed_extensions, *options.fixed}
    )
    for key, truth in truths.items():
        is_fitted = config.validation.recovery or not key.startswith("simulations")
        with add_context_to_errors(key):
            for name, value in (assumed | truth).items():
                if name in ranges:
                    _require_within(
                        name, value, ranges[name], "the training set's", MAX_EXTRAPOLATION
                    )
                elif name in plan.model.constants:
                    _require_within(
                        name, value, [plan.model.constants[name]] * 2, "the training set's"
                    )
                if name in priors and is_fitted:
                    _require_within(name, value, priors[name], "its prior's")
    if plan.model.derived_z is not None:
        for entry in config.cosmology:
            with add_context_to_errors(f"the cosmology {entry.name}"):
                _require_acoustic_scale(plan.get_cosmology(entry.name))


def _require_acoustic_scale(parameters: dict[str, float]) -> None:
    if abs((h := float(derived_cosmology(0.0)(parameters)["h"])) - parameters["h"]) > 0.003:
        raise ValueError(
            f"AbacusSummit's simulations have Planck's acoustic scale, so it needs h = {h:.4f}"
        )


def _require_within(
    name: str, values: object, limits: list[float], owner: str, tolerance: float = 0.0
) -> None:
    low, high = limits
    margin = tolerance * (high - low) + 1e-6 * max(-low, high)
    if not np.all(np.abs(np.asarray(values) - (low + high) / 2) <= (high - low) / 2 + margin):
        raise ValueError(f"{name} = {values} is beyond {owner} {low:g} to {high:g}")


def _validate_geometry(plan: Plan) -> None:
    config = plan.config
    sources = {f"covariance.{term}": mocks[0] for term, mocks in plan.series.items()}
    sources |= dict(zip(plan.data_sections, plan.data, strict=True))
    sources |= {f"simulations, {task.name}": task.batches[0] for task in plan.mocks}
    if config.survey:
        with add_context_to_errors("simulations"):
            z_range, z = config.survey.z_range, config.simulations.z
            _require_within("z", z, z_range, "the survey's", _Z_TOLERANCE / np.ptp(z_range))
    validated = []
    for key, source in sources.items():
        geometry, side = source.measurement.geometry, source.measurement.geometry.box_size
        if geometry.identity not in validated:
            validated.append(geometry.identity)
            for name, volume in itertools.product(plan.statistics, geometry.get_volumes()):
                with add_context_to_errors(
                    f"{name}, for {'the survey' if geometry.survey else key}"
                ):
                    plan.statistics[name].validate(volume)
        with add_context_to_errors(key):
            if geometry.survey and isinstance(source, MockBatch):
                cosmology = build_cosmology(source.simulation.parameters)
                sides = geometry.get_geometry().compute_box_size_needed(cosmology)
                if (size := float(sides.max())) > side:
                    raise ValueError(
                        f"the survey needs a box_size of {np.ceil(size):g}, not {side:g}"
                    )
            elif not geometry.survey and key.startswith(
                ("data", "validation", "covariance.phases")
            ):
                # Each term of the covariance is for the volume of what it represents.
                reference = plan if key == "covariance.phases" else sources["covariance.data"]
                if side != (size := reference.measurement.geometry.box_size):
                    raise ValueError(f"its box_size must be {size:g}, to match its covariance")
