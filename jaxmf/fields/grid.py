"""The regular lattice on which fields are sampled."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxmf._backend.arrays import AnyArray, ArrayLike, as_floats, as_triple, is_traced
from jaxmf._backend.memory import require_memory

# Flat indices and voxel counts are 32-bit integers.
MAX_NODES = 2**31 - 1


class Grid(eqx.Module):
    """A lattice with node ``(i, j, k)`` at ``origin + (i, j, k) * box_size / shape``.

    Parameters
    ----------
    shape
        The number of nodes along each axis: an integer or a triple.
    box_size
        The side lengths in Mpc/h: a scalar or a triple. Results are differentiable in it.
    origin
        The position of node ``(0, 0, 0)`` in Mpc/h: a scalar or a triple. The default is 0.
    periodic
        Whether opposite faces are joined, as they are by default. If false, galaxies, smoothing and
        excursion sets do not wrap.
    """

    shape: tuple[int, int, int] = eqx.field(static=True)
    box_size: Float[AnyArray, "3"]
    origin: Float[AnyArray, "3"]
    periodic: bool = eqx.field(static=True)

    def __init__(
        self, shape: ArrayLike, box_size: ArrayLike, origin: ArrayLike = 0.0, periodic: bool = True
    ):
        node_counts = as_triple(shape, "shape")
        if np.any(node_counts < 1) or np.any(node_counts % 1):
            raise ValueError(f"shape must be positive whole numbers, not {shape}")
        self.shape = (int(node_counts[0]), int(node_counts[1]), int(node_counts[2]))
        self.box_size = as_triple(box_size, "box_size")
        self.origin = as_triple(origin, "origin")
        self.periodic = bool(periodic)
        if not is_traced(self.box_size) and np.any(self.box_size <= 0):
            raise ValueError(f"box_size must be positive, not {box_size}")
        if self.size > MAX_NODES:
            raise MemoryError(
                f"{self.description} needs {4e-9 * self.size:,.0f} GB of memory for each field "
                "and is past the limit of 2^31 nodes (1290^3); use larger cells"
            )

    @property
    def size(self) -> int:
        """The number of nodes."""
        return math.prod(self.shape)

    @property
    def cell_size(self) -> Float[AnyArray, "3"]:
        """The spacing of nodes along each axis, in Mpc/h."""
        return self.box_size / np.array(self.shape, self.box_size.dtype)

    @property
    def period(self) -> Float[AnyArray, "3"] | None:
        """The `box_size` of a periodic grid, and None for any other."""
        return self.box_size if self.periodic else None

    @property
    def description(self) -> str:
        """A description of the grid, for error messages."""
        return "a grid of {} x {} x {} nodes".format(*self.shape)

    def as_field(self, field: ArrayLike, working_copies: float = 0) -> Float[AnyArray, "x y z"]:
        """Validate the shape and type of `field`, and that `working_copies` fit in memory."""
        field = as_floats(field, "field")
        if field.shape != self.shape:
            raise ValueError(f"the field has shape {field.shape}, but the grid {self.shape}")
        if not is_traced(field):
            self.require_memory(working_copies)
        return field

    def as_mask(self, mask: ArrayLike | None) -> Bool[AnyArray, "x y z"] | None:
        """Validate `mask`, and convert it to one boolean per node. None is returned unchanged."""
        if mask is None:
            return None
        mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
        if mask.shape != self.shape:
            raise ValueError(f"the mask has shape {mask.shape}, but the grid {self.shape}")
        if mask.dtype != bool and (is_traced(mask) or not np.isin(mask, (0, 1)).all()):
            raise ValueError(f"the mask must be boolean, True where valid, not {mask.dtype}")
        return mask if mask.dtype == bool else mask == 1

    def require_finite(self, field: AnyArray, mask: AnyArray | None) -> None:
        """Raise `ValueError` for an empty `mask`, or for a non-finite valid voxel of `field`."""
        is_invalid = np.array(~jnp.isfinite(field))
        if mask is not None:
            if not mask.any():
                raise ValueError("the mask is empty: no voxel is valid")
            is_invalid &= np.asarray(mask)
        if is_invalid.any():
            first_index = tuple(map(int, np.unravel_index(is_invalid.argmax(), self.shape)))
            raise ValueError(
                f"{is_invalid.sum()} valid voxels are NaN or infinite, the first at {first_index}"
            )

    def require_memory(self, fields: float) -> None:
        """Raise `MemoryError` unless `fields` arrays of this shape fit in the free memory."""
        required_bytes = fields * self.size * jnp.result_type(float).itemsize
        require_memory(required_bytes, self.description, "use larger cells")
