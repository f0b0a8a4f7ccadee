"""The interface of every statistic."""

import abc
import itertools
from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import AnyArray
from jaxmf.fields import Catalog
from jaxmf.fields.catalog import CatalogLike
from jaxmf.statistics.curves import Curve


class AbstractStatistic(eqx.Module):
    """A function from a catalogue to a labelled data vector.

    A subclass defines `__call__` and `labels`, and may override the other members. Its fields are
    those of an Equinox module. It must ignore rows of weight 0, whose positions may be NaN.

    Attributes
    ----------
    labels
        A name for each entry of the data vector, as a field or a property.
    """

    if TYPE_CHECKING:  # mypy does not let a property override a field

        @property
        def labels(self) -> list[str]: ...

    else:
        labels: eqx.AbstractVar[list[str]]

    # By identity, because `jax.jit(statistic)` hashes its argument, and arrays have no hash.
    __hash__ = object.__hash__

    @abc.abstractmethod
    def __call__(self, catalog: CatalogLike) -> Float[AnyArray, " entries"]:
        """Measure the data vector.

        Parameters
        ----------
        catalog
            The galaxies, with positions in Mpc/h.
        """

    @property
    def method(self) -> str:
        """A description of the estimator. Data, mocks and model must all share it."""
        return type(self).__name__

    @property
    def lengths(self) -> tuple[int, ...]:
        """The number of entries in each part of the data vector. By default it has one part."""
        return (len(self.labels),)

    @property
    def curves(self) -> list[Curve]:
        """The coordinates of the entries, for figures and scale cuts. By default their indices."""
        ends = np.cumsum([0, *self.lengths])
        return [Curve(np.arange(start, end)) for start, end in itertools.pairwise(ends)]

    @property
    def on_host(self) -> bool:
        """Whether it runs NumPy or SciPy code, so that batches must call it without `jit`."""
        return False

    def split(self, vector: AnyArray) -> tuple[AnyArray, ...]:
        """Split data vectors into the parts that `lengths` lists.

        Parameters
        ----------
        vector
            One data vector, or an array whose last axis is one.
        """
        ends = np.cumsum([0, *self.lengths])
        if vector.shape[-1] != ends[-1]:
            raise ValueError(f"a data vector has {ends[-1]} entries, not {vector.shape[-1]}")
        return tuple(vector[..., start:end] for start, end in itertools.pairwise(ends))

    def validate_catalog(self, catalog: Catalog) -> Catalog:
        """Raise `ValueError` for input that a traced call would not detect, or detect slowly.

        `measure_batch` calls this on the host, and measures the result.

        Parameters
        ----------
        catalog
            One member of the batch. The result has ``checks=False`` if no check is left to do.
        """
        return catalog

    def with_reached_density(
        self, catalog: CatalogLike, /
    ) -> tuple[Float[AnyArray, " entries"], Bool[Array, ""] | bool]:
        """Return the data vector, and whether any downsampling reached its target density.

        Parameters
        ----------
        catalog
            As for a call.
        """
        return self(catalog), True

    def measure_details(self, catalog: Catalog) -> tuple[Float[AnyArray, " entries"], Any]:
        """Return the data vector, and a pytree of by-products for ``jaxmf measure`` to store.

        Parameters
        ----------
        catalog
            As for a call.
        """
        return self(catalog), {}

    def summarize_details(self, details: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the named datasets and the settings that ``jaxmf measure`` stores.

        Parameters
        ----------
        details
            The by-products of `measure_details` in NumPy arrays, with a first axis of catalogues.
        """
        return details, {}
