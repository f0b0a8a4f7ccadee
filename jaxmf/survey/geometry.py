"""The interface of geometries, and the periodic box."""

import abc
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxmf._backend.arrays import AnyArray, round_up_capacity
from jaxmf._backend.compaction import find_nonzero_indices
from jaxmf._backend.loops import take_rows
from jaxmf._backend.random import make_numpy_generator
from jaxmf.fields import Catalog, Snapshot
from jaxmf.fields.snapshot import BoxCatalog
from jaxmf.statistics.batch import Observation
from jaxmf.statistics.volume import AbstractVolume, PeriodicVolume

_MIN_DENSITY_FRACTION = 0.95


class AbstractGeometry(eqx.Module):
    """Where galaxies are observed. It knows no statistic.

    An observation is a catalogue for each of its `volumes`, downsampled to their number density.
    """

    volumes: eqx.AbstractVar[tuple[AbstractVolume, ...]]
    weights: eqx.AbstractVar[Float[AnyArray, " volumes"]]  # in the mean of their data vectors

    @abc.abstractmethod
    def observe_box(self, box: Snapshot, rotation: int) -> Observation:
        """Observe a mock in one rotation, on the device. The result has no gradient."""

    @abc.abstractmethod
    def select(self, source: Any, key: PRNGKeyArray, cap: int) -> Catalog:
        """Return the galaxies of a catalogue from a file that enter the volume of index `cap`."""

    def require_density(self, observation: Observation) -> None:
        """Raise `ValueError` if a whole volume, and not only some shells, has too few galaxies."""
        for volume, catalog in zip(self.volumes, observation, strict=True):
            count = float(catalog.weights.sum())
            expected = (volume.number_density or 0) * self.get_filled_volume(volume)
            if count < _MIN_DENSITY_FRACTION * expected - 5 * expected**0.5:
                raise ValueError(
                    f"it reaches only {count / expected:.0%} of number_density = "
                    f"{volume.number_density:g}; lower that"
                    + ", or narrow z_range"
                    * (volume.region is not None)
                )

    def get_filled_volume(self, volume: Any) -> float:
        """Return the expected number of galaxies in `volume` for a number density of 1."""
        return volume.comoving_volume


class BoxGeometry(AbstractGeometry):
    """A periodic box. `populate` has already downsampled and distorted its mocks."""

    volumes: tuple[PeriodicVolume] = eqx.field(static=True)
    weights: Float[AnyArray, " volumes"]

    def __init__(self, volume: PeriodicVolume):
        self.volumes, self.weights = (volume,), np.ones(1)

    def observe_box(self, box: Snapshot, rotation: int) -> Observation:
        return (self._attach_box(compact_rows(box), box.los),)

    def select(self, source: Catalog, key: PRNGKeyArray, cap: int) -> Catalog:
        (volume,), catalog = self.volumes, source
        if volume.number_density is not None:
            draws = make_numpy_generator(key).random(source.capacity) * float(source.weights.sum())
            is_selected = draws < volume.number_density * volume.comoving_volume
            catalog = compact_rows(Catalog(source.positions, source.weights * is_selected))
        return self._attach_box(catalog, source.los)

    def _attach_box(self, catalog: Catalog, los: str | None) -> Catalog:
        """Record the box, so that a user's statistic can read it and cannot assume another."""
        box_size = self.volumes[0].box_size
        return BoxCatalog(catalog.positions, catalog.weights, box_size, los=los, checks=False)


def compact_rows(catalog: Catalog) -> Catalog:
    """Remove the rows of weight 0, which only a gradient needs, without leaving the device."""
    catalog = Catalog(catalog.positions, catalog.weights).padded()
    return _gather_rows(catalog, round_up_capacity(int(jnp.count_nonzero(catalog.weights))))


@partial(jax.jit, static_argnums=1)
def _gather_rows(catalog: Catalog, capacity: int) -> Catalog:
    rows, row_count = find_nonzero_indices(catalog.weights != 0, capacity)
    is_present = jnp.arange(capacity) < row_count
    positions = take_rows(jnp.asarray(catalog.positions), rows)
    weights = take_rows(jnp.asarray(catalog.weights), rows)
    return Catalog(
        jnp.where(is_present[:, None], positions, jnp.nan), jnp.where(is_present, weights, 0)
    )
