"""Catalogues that record their periodic box."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, UInt32

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    Scalar,
    as_floats,
    as_parameter,
    as_triple,
    fill_nan_if_invalid,
    is_concretely_false,
    is_traced,
    pad_rows,
)
from jaxmf.fields.box_validation import find_box_error
from jaxmf.fields.catalog import Catalog


class BoxCatalog(Catalog):
    """A `Catalog` that records its periodic box, so that no statistic measures it in another."""

    box_size: Float[AnyArray, "*batch 3"]

    def __init__(
        self, positions: ArrayLike, weights: ArrayLike | None, box_size: ArrayLike, **options: Any
    ):
        super().__init__(positions, weights, **options)
        self.box_size = as_triple(box_size, "box_size")

    def in_box(self, box_size: AnyArray | None) -> Catalog:
        if box_size is None:
            return Catalog(self.positions, self.weights, los=self.los, checks=self.checks)
        recorded, requested = (
            jax.lax.stop_gradient(sides) if is_traced(sides) else np.asarray(sides)
            for sides in (self.box_size, box_size)
        )
        is_same_box = ((recorded <= 1.0001 * requested) & (requested <= 1.0001 * recorded)).all()
        if is_concretely_false(is_same_box):
            raise ValueError(
                f"the galaxies fill a box of {recorded.tolist()} Mpc/h, not {requested.tolist()}; "
                "measure them with their own box_size"
            )
        weights = self.weights
        if is_traced(is_same_box):
            weights = fill_nan_if_invalid(jnp.asarray(is_same_box), jnp.asarray(weights))
        return Catalog(self.positions, weights, los=self.los, checks=self.checks)

    def padded(self, capacity: int | None = None) -> Any:
        """Pad to `capacity` rows as `Catalog.padded` does, and keep the box."""
        padded_catalog = super().padded(capacity)
        return eqx.tree_at(
            lambda box: (box.positions, box.weights),
            self,
            (padded_catalog.positions, padded_catalog.weights),
        )


class Snapshot(BoxCatalog):
    """A `Catalog` of a whole periodic box, with the data that a survey needs to observe it.

    Parameters
    ----------
    positions
        Positions in Mpc/h, of shape ``(galaxies, 3)``.
    velocities
        Peculiar velocities in km/s, of shape ``(galaxies, 3)``.
    box_size
        The side lengths in Mpc/h: a scalar or a triple.
    cosmology
        The `Cosmology` of the simulation.
    z
        The redshift of the snapshot, which is unknown by default. A `Survey` rejects a box whose
        `z` is outside its range.
    weights
        Weights of shape ``(galaxies,)``. By default, every galaxy has weight 1.
    origin
        The lowest corner of the box in Mpc/h: a scalar or a triple. The default is 0.
    distorted
        Whether the positions already include redshift-space or Alcock-Paczynski distortions.
        Setting `los` implies it.
    los
        The line of sight, ``"x"``, ``"y"`` or ``"z"``, if the positions are in redshift space.
    checks
        Whether to reject positions that do not fill the box. Positions that are not traced are
        validated on construction.
    """

    velocities: Float[AnyArray, "*batch galaxies 3"]
    origin: Float[AnyArray, "*batch 3"]
    cosmology: Any
    z: Float[AnyArray, "*batch"] | None
    # Seeds later random draws. A mock derives it from its key.
    seed: UInt32[AnyArray, "*batch 2"]
    distorted: bool = eqx.field(static=True)

    def __init__(
        self,
        positions: ArrayLike,
        velocities: ArrayLike,
        *,
        box_size: ArrayLike,
        cosmology: Any,
        z: Scalar | None = None,
        weights: ArrayLike | None = None,
        origin: ArrayLike = 0.0,
        distorted: bool = False,
        los: str | None = None,
        checks: bool = True,
    ):
        super().__init__(positions, weights, box_size, los=los, checks=checks)
        self.velocities = as_floats(velocities, "velocities", "km/s")
        if self.positions.ndim != 2 or self.velocities.shape != self.positions.shape:
            raise ValueError(
                "positions and velocities must both have shape (galaxies, 3), not "
                f"{self.positions.shape} and {self.velocities.shape}"
            )
        self.origin = as_triple(origin, "origin")
        self.z = None if z is None else as_parameter(z, "z", 0, 1e4)
        self.cosmology, self.seed = cosmology, np.zeros(2, np.uint32)
        self.distorted = distorted or los is not None
        if checks and not is_traced(self.positions, self.weights, self.box_size):
            if error := find_box_error(self.positions, self.weights, self.box_size):
                raise ValueError(f"{error} (if this is intended, pass checks=False)")
            self.checks = False  # statistics need only compare their box with this one

    @property
    def is_padding(self) -> Bool[AnyArray, "*batch galaxies"]:
        """Whether each row is padding, which has weight 0 and no gradient in its weight."""
        return (self.weights == 0) & jnp.isnan(self.positions[..., 0])

    def padded(self, capacity: int | None = None) -> "Snapshot":
        """Return this snapshot with rows of weight 0 appended.

        Parameters
        ----------
        capacity
            The total number of rows. By default it is the next standard size.
        """
        padded_box = super().padded(capacity)
        velocities = pad_rows(self.velocities, padded_box.capacity, 0.0, axis=-2)
        return eqx.tree_at(lambda box: box.velocities, padded_box, velocities)
