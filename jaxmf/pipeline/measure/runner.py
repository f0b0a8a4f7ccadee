"""From catalogue files to a `Measurement`."""

import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmf._backend.errors import add_context_to_errors
from jaxmf.mocks.galaxies import is_approximate_mock
from jaxmf.pipeline.measure.result import Measurement
from jaxmf.pipeline.measure.settings import MeasureSettings
from jaxmf.pipeline.measure.sources import BoxSource, SurveySource
from jaxmf.statistics import CatalogError, CutStatistic
from jaxmf.statistics.batch import Observation
from jaxmf.survey.measurement import MeasurementModel


def measure_files(
    paths: Sequence[str | os.PathLike],
    settings: MeasureSettings,
    *,
    progress: Callable[[int], Any] | None = None,
) -> Measurement:
    """Measure catalogues in files, as ``jaxmf measure`` does.

    Parameters
    ----------
    paths
        The files. They are read one chunk at a time.
    settings
        The geometry and the statistics.
    progress
        Called with the number of catalogues that each step finishes.
    """
    if not paths:
        raise ValueError("there are no catalogues to measure")
    options = settings.build_statistics()
    source: BoxSource | SurveySource
    if settings.z_range is None:
        source = BoxSource(settings, options.values(), paths[0])
    else:
        source = SurveySource(settings, options.values())
    first, (volume,) = source.read(paths[0]), source.geometry.volumes
    with add_context_to_errors(paths[0]):
        completed = [each.with_defaults_for(volume, first) for each in options.values()]
    model = MeasurementModel(source.geometry, completed)
    (joint,), counts, total_weights = model.statistics, [], []
    cut = CutStatistic(joint, **(settings.scale_cuts or {}))

    def read_observations() -> Iterator[Observation]:
        for catalog in itertools.chain([first], map(source.read, paths[1:])):
            counts.append(np.count_nonzero(catalog.weights))
            total_weights.append(np.asarray(catalog.weights).sum(dtype=float))
            yield (catalog,)

    try:
        vectors, details = model.measure_details(read_observations(), len(paths), progress)
    except CatalogError as error:
        raise ValueError(f"{paths[error.index]}: {error.reason}") from error

    datasets: dict[str, Any] = {}
    used_settings = dataclasses.asdict(settings) | source.details
    for statistic, statistic_details in zip(joint.parts, details, strict=True):
        arrays, values = statistic.summarize_details(statistic_details)
        datasets, used_settings = datasets | arrays, used_settings | values
    used_settings["precision"] = jnp.result_type(float).name
    used_settings["approximate"] = any(map(is_approximate_mock, paths))
    used_settings["methods"] = {
        n: part.method for n, part in zip(options, joint.parts, strict=True)
    }
    names = np.repeat(list(options), cut.lengths).tolist()
    fields = {field.name for field in dataclasses.fields(Measurement)}
    return Measurement(
        catalogs=[os.fsencode(path).decode(errors="replace") for path in paths],
        galaxies=np.array(counts),
        total_weights=np.array(total_weights),
        settings=json.loads(json.dumps(used_settings, default=lambda x: np.asarray(x).tolist())),
        data_vectors=np.asarray(cut.select(vectors)),
        labels=cut.labels,
        statistics=names,
        curves=cut.curves,
        details={name: values for name, values in datasets.items() if name not in fields},
        **{name: values for name, values in datasets.items() if name in fields},
    )
