"""Catalogues of galaxy positions and weights."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    as_floats,
    fill_nan_if_invalid,
    is_on_host,
    is_traced,
    pad_rows,
    round_up_capacity,
)
from jaxmf.fields.box_validation import find_box_error, is_valid_in_box
from jaxmf.fields.line_of_sight import UNKNOWN_LOS, validate_los


class Catalog(eqx.Module):
    """A catalogue of Cartesian positions, with weights.

    Rows of weight 0 are padding: they change no result, whatever their position, including NaN.

    Parameters
    ----------
    positions
        Positions in Mpc/h, of shape ``(galaxies, 3)``. Leading axes make a batch, for `jax.vmap`.
    weights
        Weights of shape ``(galaxies,)``. By default, every galaxy has weight 1.
    los
        The line of sight, ``"x"``, ``"y"`` or ``"z"``, of a box in redshift space. Statistics
        measure along it. By default, the catalogue records none.
    checks
        Whether a statistic of a periodic box rejects these positions if they do not fill the box.
    """

    positions: Float[AnyArray, "*batch galaxies 3"]
    weights: Float[AnyArray, "*batch galaxies"]
    los: str | None = eqx.field(static=True)
    checks: bool = eqx.field(static=True)

    def __init__(
        self,
        positions: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        los: str | None = None,
        checks: bool = True,
    ):
        if hasattr(positions, "ra"):
            raise ValueError("positions must be Cartesian; convert the sky with Region.select")
        self.positions = as_floats(positions, "positions", "Mpc/h")
        shape = self.positions.shape
        if self.positions.size == 0:
            raise ValueError(f"the catalogue is empty: positions has shape {shape}")
        if len(shape) < 2 or shape[-1] != 3:
            hint = "; transpose them" if len(shape) == 2 and shape[0] == 3 else ""
            raise ValueError(f"positions must have shape (galaxies, 3), not {shape}{hint}")
        if weights is None:
            weights = (np if is_on_host(self.positions) else jnp).ones(shape[:-1], np.float32)
        self.weights = _as_weights(weights, shape[:-1])
        self.los = los if los in (None, UNKNOWN_LOS) else validate_los(los)
        self.checks = bool(checks)

    @property
    def capacity(self) -> int:
        """The number of rows, padding included."""
        return self.weights.shape[-1]

    def padded(self, capacity: int | None = None) -> "Catalog":
        """Return this catalogue with rows of weight 0 appended.

        Parameters
        ----------
        capacity
            The total number of rows. By default it is the next standard size, so that catalogues of
            similar lengths share one compilation.
        """
        capacity = round_up_capacity(self.capacity) if capacity is None else capacity
        if capacity < self.capacity:
            raise ValueError(
                f"capacity={capacity} cannot hold the catalogue's {self.capacity} rows"
            )
        return Catalog(
            pad_rows(self.positions, capacity, np.nan, axis=-2),
            pad_rows(self.weights, capacity, 0.0, axis=-1),
            los=self.los,
            checks=self.checks,
        )

    def rescaled(self) -> tuple["Catalog", Float[Array, ""]]:
        """Return this catalogue with weights scaled to below 2, and the divisor.

        Products of large weights, such as masses, would otherwise overflow float32.
        """
        weights = jnp.asarray(self.weights, float)
        # A power of two, so that no weight is rounded.
        exponent = jnp.frexp(jax.lax.stop_gradient(jnp.abs(weights).max()))[1]
        divisor = jnp.ldexp(jnp.ones((), weights.dtype), exponent - 1)
        positions = jnp.asarray(self.positions, float)
        return Catalog(positions, weights / divisor, los=self.los, checks=self.checks), divisor

    @staticmethod
    def stack(catalogs: Sequence["CatalogLike"], capacity: int | None = None) -> "Catalog":
        """Pad catalogues of any lengths and stack them into one batch, for `jax.vmap`.

        If any member has an array on an accelerator, the batch is stacked there, with no copy to
        the host. Otherwise it consists of NumPy arrays, unless it is traced.

        Parameters
        ----------
        catalogs
            The catalogues, or arrays of their positions in Mpc/h.
        capacity
            The number of rows of each member. By default it is the smallest standard size that
            holds the longest catalogue.
        """
        if not (catalogs := [as_single_catalog(catalog) for catalog in catalogs]):
            raise ValueError("there are no catalogues to stack")
        if len({jax.tree.structure(catalog) for catalog in catalogs}) > 1:
            axes = {catalog.los for catalog in catalogs}
            # A catalogue with no `los` is measured along z.
            los = "z" if axes == {None, "z"} else axes.pop() if len(axes) == 1 else UNKNOWN_LOS
            checks = any(catalog.checks for catalog in catalogs)
            catalogs = [Catalog(c.positions, c.weights, los=los, checks=checks) for c in catalogs]
        capacity = capacity or round_up_capacity(max(catalog.capacity for catalog in catalogs))
        return _stack_leaves([catalog.padded(capacity) for catalog in catalogs])

    def __getitem__(self, index: ArrayLike | slice | None) -> Any:
        """Select members of a batch by a NumPy-style `index`."""
        if self.weights.ndim == 1:
            raise ValueError("this is one catalogue and not a batch; put it in a list")
        return jax.tree.map(lambda values: values[index], self)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self.weights)))

    def in_box(self, box_size: AnyArray | None) -> "Catalog":
        """Return this catalogue as a plain `Catalog`, to measure in a periodic box.

        Parameters
        ----------
        box_size
            The three side lengths in Mpc/h, or None if there is no box. A catalogue that records
            its own box, such as a `Snapshot`, raises `ValueError` if they differ.
        """
        return self

    def require_finite(self, objects: str = "galaxies") -> None:
        """Raise a `ValueError` that names the first row with a non-finite weight or position.

        Parameters
        ----------
        objects
            The plural noun for the rows in the error message.
        """
        positions, weights = np.asarray(self.positions), np.asarray(self.weights)
        for name, is_invalid in (
            ("weight", ~np.isfinite(weights)),
            ("position", ~np.isfinite(positions).all(axis=-1) & (weights != 0)),
        ):
            if is_invalid.any():
                raise ValueError(
                    f"{is_invalid.sum()} {objects} have a NaN or infinite {name}, "
                    f"the first in row {is_invalid.argmax()}"
                )


# A catalogue, or an array of its positions.
CatalogLike: TypeAlias = Catalog | ArrayLike


def as_single_catalog(positions: CatalogLike) -> Catalog:
    """Convert `positions` to one unbatched catalogue. A subclass keeps its type."""
    catalog = positions if isinstance(positions, Catalog) else Catalog(positions)
    if catalog.positions.ndim != 2:
        raise ValueError(
            f"positions must have shape (galaxies, 3), not {catalog.positions.shape}; "
            "use jax.vmap or measure_batch for a batch"
        )
    return catalog


def as_catalog(
    positions: CatalogLike, weights: ArrayLike | None = None, box_size: AnyArray | None = None
) -> Catalog:
    """Return a plain `Catalog` for `box_size`, with its weights multiplied by `weights`."""
    if not isinstance(positions, Catalog):
        return as_single_catalog(Catalog(positions, weights))
    catalog = as_single_catalog(positions).in_box(box_size)
    if weights is None:
        return catalog
    weights = catalog.weights * _as_weights(weights, catalog.weights.shape)
    return Catalog(catalog.positions, weights, los=catalog.los, checks=catalog.checks)


def validate_in_box(
    catalog: Catalog, box_size: AnyArray | None, *, allow_partial: bool = False
) -> Catalog:
    """Raise `ValueError` unless the catalogue fills the box; under `jit`, make its weights NaN.

    The result has its static fields `los` and `checks` reset, so they cause no recompilation.
    """
    weights = catalog.weights
    if box_size is not None and catalog.checks:
        inputs: Any = catalog.positions, weights, box_size
        if is_traced(inputs):  # under an eager `grad`, this yields concrete values
            inputs = jax.lax.stop_gradient(inputs)
        if is_traced(inputs):
            is_valid = is_valid_in_box(*inputs, allow_partial=allow_partial)
            weights = fill_nan_if_invalid(is_valid, jnp.asarray(weights))
        elif error := find_box_error(*inputs, allow_partial=allow_partial):
            raise ValueError(f"{error} (if this is intended, pass Catalog(..., checks=False))")
    return Catalog(catalog.positions, weights, checks=False)


def as_randoms(randoms: CatalogLike | None, weights: ArrayLike | None) -> Catalog | None:
    """Apply `as_catalog` to optional `randoms`, and name them in any error."""
    if randoms is None:
        if weights is not None:
            raise ValueError("random_weights need randoms")
        return None
    try:
        return as_catalog(randoms, weights)
    except ValueError as error:
        raise ValueError(f"randoms: {error}") from error


def _stack_leaves(catalogs: list[Catalog]) -> Catalog:
    """Stack catalogues of one structure and capacity, in NumPy if all are on the host."""
    jax_arrays = [leaf for leaf in jax.tree.leaves(catalogs) if isinstance(leaf, jax.Array)]
    if all(map(is_on_host, jax_arrays)):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *catalogs)
    if not is_traced(jax_arrays):
        devices = {device for array in jax_arrays for device in array.devices()}
        if len(devices) > 1:  # `jnp.stack` rejects arrays that are committed to different devices
            target = min(devices, key=lambda device: (device.platform == "cpu", device.id))
            catalogs = jax.device_put(catalogs, target)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *catalogs)


def _as_weights(weights: ArrayLike, shape: tuple[int, ...]) -> AnyArray:
    weights = as_floats(weights, "weights")
    if weights.shape != shape:
        raise ValueError(f"weights must have shape {shape}, one per galaxy, not {weights.shape}")
    return weights
