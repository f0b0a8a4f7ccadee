"""Statistics that are built from others: concatenations and scale cuts."""

import itertools
from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray
from jaxmf.fields import Catalog
from jaxmf.fields.catalog import CatalogLike
from jaxmf.statistics.base import AbstractStatistic
from jaxmf.statistics.curves import Curve, cut_curves, select_entries, split_indices


class JointStatistic(AbstractStatistic):
    """Several statistics of one catalogue, concatenated. `split` returns each one's data vector.

    Parameters
    ----------
    parts
        The statistics, in the order of the data vector.
    """

    parts: tuple[AbstractStatistic, ...]

    def __init__(self, *parts: object):
        statistics = tuple(part for part in parts if isinstance(part, AbstractStatistic))
        if not parts or len(statistics) < len(parts):
            raise TypeError(
                "pass statistics, as in JointStatistic(minkowski, correlation); wrap a function "
                f"in FunctionStatistic. Got {[type(part).__name__ for part in parts]}"
            )
        self.parts = statistics

    def __call__(self, catalog: CatalogLike) -> Float[Array, " entries"]:
        return jnp.concatenate([part(catalog) for part in self.parts])

    def validate_catalog(self, catalog: Catalog) -> Catalog:
        validated = [part.validate_catalog(catalog) for part in self.parts]
        return catalog if any(each.checks for each in validated) else validated[0]

    @property
    def labels(self) -> list[str]:
        """The parts' labels. If two parts share any, each starts with the index of its part."""
        part_labels = [part.labels for part in self.parts]
        has_duplicates = any(set(a) & set(b) for a, b in itertools.combinations(part_labels, 2))
        return [
            f"{index}:" * has_duplicates + label
            for index, labels in enumerate(part_labels)
            for label in labels
        ]

    @property
    def method(self) -> str:
        return "; ".join(part.method for part in self.parts)

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(sum(part.lengths) for part in self.parts)

    @property
    def curves(self) -> list[Curve]:
        return [curve for part in self.parts for curve in part.curves]

    @property
    def on_host(self) -> bool:
        return any(part.on_host for part in self.parts)


class CutStatistic(AbstractStatistic):
    """A statistic without the entries that lie outside some ranges of scales.

    Parameters
    ----------
    statistic
        The statistic to cut. `split` still returns each of its parts, which may be empty.
    cuts
        The lowest and the highest scale to keep, with None for no limit. The names are ``s``
        (Mpc/h) and ``k`` (h/Mpc), which are compared with the centres of bins, and ``radius``
        (Mpc/h); or one curve, such as ``xi2``, ``P0`` or ``W3``; or a `FunctionStatistic`'s
        coordinate.

    Attributes
    ----------
    indices
        The indices of the remaining entries in the whole data vector.
    """

    statistic: AbstractStatistic
    indices: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, statistic: AbstractStatistic, **cuts: Sequence[float | None]):
        self.statistic = statistic
        self.indices = tuple(select_entries(statistic.curves, cuts).tolist())

    def __call__(self, catalog: CatalogLike) -> Float[AnyArray, " entries"]:
        return self.select(self.statistic(catalog))

    def with_reached_density(
        self, catalog: CatalogLike
    ) -> tuple[Float[AnyArray, " entries"], Array | bool]:
        vector, has_reached_density = self.statistic.with_reached_density(catalog)
        return self.select(vector), has_reached_density

    def select(self, vector: AnyArray) -> AnyArray:
        """Apply the cuts to data vectors that were measured without them.

        Parameters
        ----------
        vector
            One whole data vector, or an array whose last axis is one.
        """
        if vector.shape[-1] != (length := sum(self.statistic.lengths)):
            raise ValueError(f"a whole data vector has {length} entries, not {vector.shape[-1]}")
        return vector[..., np.array(self.indices)]

    def validate_catalog(self, catalog: Catalog) -> Catalog:
        return self.statistic.validate_catalog(catalog)

    @property
    def labels(self) -> list[str]:
        return list(map(self.statistic.labels.__getitem__, self.indices))

    @property
    def method(self) -> str:
        return self.statistic.method

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(map(len, split_indices(self.indices, self.statistic.lengths)))

    @property
    def curves(self) -> list[Curve]:
        return cut_curves(self.statistic.curves, self.indices)

    @property
    def on_host(self) -> bool:
        return self.statistic.on_host
