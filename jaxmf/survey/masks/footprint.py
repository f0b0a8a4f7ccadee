"""A mask combined with a completeness cut, angular limits and vetoes."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf.survey.masks.base import AbstractLookup, AbstractMask
from jaxmf.survey.masks.pixels import Components, Cover
from jaxmf.survey.masks.polygons import PolygonMask


class FootprintLookup(AbstractLookup):
    """The lookup of a `Footprint`, which combines the lookups of its masks."""

    mask: AbstractLookup
    min_completeness: Float[Array, "*batch"]
    within: AbstractLookup | None
    vetoes: tuple[AbstractLookup, ...]

    def along(self, unit: Components) -> Float[Array, " n"]:
        values = self.mask.along(unit)
        # Compare in the dtype of the values, so that a stored 0.8 does not exceed a cut of 0.8.
        is_inside = values > self.min_completeness.astype(values.dtype)
        if self.within is not None:
            is_inside &= self.within.along(unit) > 0
        for veto in self.vetoes:
            is_inside &= veto.along(unit) == 0
        return jnp.where(is_inside, values, 0)


class Footprint(AbstractMask):
    """The part of a mask that a survey uses.

    Parameters
    ----------
    mask
        The mask that gives the completeness.
    vetoes
        One or more masks of holes; the default is none. Polygons veto their whole interior,
        regardless of their weights. Any other mask vetoes the directions where it is not 0.
    min_completeness
        Directions whose completeness before vetoes does not exceed this are excluded. The default
        applies no cut.
    within
        Only directions where this mask is above 0 are included, such as a `RectangleMask` around
        one galactic cap. The default applies no limits.
    """

    def __init__(
        self,
        mask: AbstractMask,
        vetoes: AbstractMask | Iterable[AbstractMask] = (),
        min_completeness: float = 0.0,
        *,
        within: AbstractMask | None = None,
    ):
        self.vetoes = (vetoes,) if isinstance(vetoes, AbstractMask) else tuple(vetoes)
        for argument in (mask, within or mask, *self.vetoes):
            if not isinstance(argument, AbstractMask):
                raise TypeError(
                    f"mask, vetoes and within must be mask objects, got {type(argument).__name__}; "
                    "for a file, use read_mask(path)"
                )
        if not 0 <= min_completeness < np.inf:
            raise ValueError(f"min_completeness must be 0 or more, got {min_completeness}")
        self.mask, self.min_completeness, self.within = mask, float(min_completeness), within
        if not len(self.cover().pixels):
            qualifier = " within these limits" if within else ""
            raise ValueError(f"the mask is empty{qualifier} at min_completeness={min_completeness}")

    @functools.cached_property
    def without_vetoes(self) -> AbstractMask:
        mask, within = self.mask.without_vetoes, self.within and self.within.without_vetoes
        if not self.vetoes and mask is self.mask and within is self.within:
            return self
        return Footprint(mask, (), self.min_completeness, within=within)

    def cover(self, min_completeness: float = 0.0) -> Cover:
        cover = self.mask.cover(max(min_completeness, self.min_completeness))
        return cover if self.within is None else cover.compute_intersection(self.within.cover())

    def bounds(self, min_completeness: float = 0.0) -> Float[np.ndarray, "2 3"]:
        bounds = self.mask.bounds(max(min_completeness, self.min_completeness))
        if self.within is None:
            return bounds
        return np.clip(self.cover(min_completeness).compute_bounds(), *bounds)

    @functools.cached_property
    def _merged_vetoes(self) -> list[AbstractMask]:
        """The vetoes with all polygons in one index, so that more files cost no more lookups."""
        polygons = [veto for veto in self.vetoes if isinstance(veto, PolygonMask)]
        others = [veto for veto in self.vetoes if not isinstance(veto, PolygonMask)]
        return [*others, PolygonMask.union(polygons)] if polygons else others

    def _build_lookup(self) -> FootprintLookup:
        within = None if self.within is None else self.within.lookup
        vetoes = tuple(veto.lookup for veto in self._merged_vetoes)
        min_completeness = jax.device_put(np.float64(self.min_completeness))
        return FootprintLookup(self.mask.lookup, min_completeness, within, vetoes)

    def _compute_area(self, min_completeness: float) -> float:
        if self.vetoes or self.within is not None:
            return super()._compute_area(min_completeness)
        return self.mask.area(max(min_completeness, self.min_completeness))
