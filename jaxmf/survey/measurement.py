"""The one path from observations to data vectors, for every command and `Survey`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray
from jaxmf.fields import Catalog
from jaxmf.statistics import JointStatistic
from jaxmf.statistics.batch import Observation, measure_observations
from jaxmf.statistics.options import AbstractOptions
from jaxmf.survey.geometry import AbstractGeometry


class MeasurementModel(eqx.Module):
    """A geometry, with statistics prepared for each of its volumes. It knows none by name."""

    geometry: AbstractGeometry
    statistics: tuple[JointStatistic, ...]  # one for each volume

    def __init__(self, geometry: AbstractGeometry, options: Sequence[AbstractOptions]):
        self.geometry = geometry
        self.statistics = tuple(
            JointStatistic(*(each.prepare(volume) for each in options))
            for volume in geometry.volumes
        )
        if any(each.labels != self.statistics[0].labels for each in self.statistics[1:]):
            raise ValueError("the caps are averaged, so their statistics must have the same labels")

    def average(self, vectors: Sequence[AnyArray]) -> Float[Array, " entries"]:
        """Average one data vector for each volume."""
        return _average(self.geometry.weights, vectors)

    def measure(self, observation: Observation) -> Float[Array, " entries"]:
        """Measure one observation."""
        return _measure(self.statistics, self.geometry.weights, *observation)

    def measure_batch(
        self, observations: Iterable[Observation], count: int
    ) -> Float[np.ndarray, "observations entries"]:
        """Measure at most `count` observations in batches, without copying them to the host."""
        # Without the geometry, so that boxes of different sizes share one compilation.
        function = eqx.Partial(_measure, self.statistics, self.geometry.weights)
        return measure_observations(function, observations, self.statistics, count=count)

    def measure_details(
        self, observations: Iterable[Observation], count: int, progress: Callable[[int], Any] | None
    ) -> tuple[Float[np.ndarray, "observations entries"], list[Any]]:
        """Like `measure_batch` for one volume, but also return each statistic's by-products."""
        (joint,) = self.statistics
        function = eqx.Partial(_measure_details, joint)
        return measure_observations(function, observations, [joint], count=count, progress=progress)


def _average(weights: AnyArray, vectors: Sequence[AnyArray]) -> Array:
    if len(vectors) == 1:
        return jnp.asarray(vectors[0])
    return jnp.average(jnp.stack(vectors), axis=0, weights=jnp.asarray(weights))


def _measure(statistics: Sequence[JointStatistic], weights: AnyArray, *catalogs: Catalog) -> Array:
    vectors: list[Array] = []
    for statistic, catalog in zip(statistics, catalogs, strict=True):
        if vectors:  # The barrier orders the caps, so that one cap's fields exist at a time.
            catalog, vectors[-1] = jax.lax.optimization_barrier((catalog, vectors[-1]))
        vectors.append(statistic(catalog))
    return _average(weights, vectors)


def _measure_details(joint: JointStatistic, catalog: Catalog) -> tuple[Array, list[Any]]:
    vectors, details = zip(*(part.measure_details(catalog) for part in joint.parts), strict=True)
    return jnp.concatenate(vectors), list(details)
