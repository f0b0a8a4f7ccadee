"""The remapping of a periodic box to a cuboid of the same volume."""

from collections.abc import Sequence
from typing import TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmf._backend.arrays import AnyArray, ArrayLike, as_floats, as_triple

Lattice: TypeAlias = tuple[tuple[int, ...], ...]
# This gives sides of sqrt(2), 1 / sqrt(2) and 1 times the box's, as in arXiv:2501.01698.
DEFAULT_LATTICE: Lattice = ((1, 1, 0), (0, 1, 0), (0, 0, 1))


def as_lattice(lattice: ArrayLike) -> Lattice:
    """Check that `lattice` is a unimodular 3 x 3 matrix, and return it as hashable tuples."""
    vectors = np.asarray(lattice)
    if vectors.shape != (3, 3) or (vectors % 1).any() or abs(round(np.linalg.det(vectors))) != 1:
        raise ValueError(
            f"lattice must be a 3 x 3 integer matrix with a determinant of 1 or -1, got {lattice}"
        )
    return tuple(map(tuple, vectors.astype(int).tolist()))


def rotate_components(
    matrix: Float[AnyArray, "3 3"], components: AnyArray | Sequence[AnyArray]
) -> list[Array]:
    """Multiply x, y and z by `matrix` elementwise, as a GPU's matrix product loses precision."""
    x, y, z = components
    return [matrix[i, 0] * x + matrix[i, 1] * y + matrix[i, 2] * z for i in range(3)]


class Cuboid(eqx.Module):
    """The remapping of Carlson & White, which is bijective and piecewise rigid.

    The pieces join along the box's periodic faces, so the cuboid has no internal discontinuity.

    Parameters
    ----------
    box_size
        The sides of the periodic box, as a scalar or a triple, in Mpc/h.
    lattice
        Three integer vectors between periodic images, in units of the box's sides, with a
        determinant of 1 or -1. The cuboid's edges are their Gram-Schmidt orthogonalisation. The
        default gives sides of sqrt(2), 1 / sqrt(2) and 1 times those of a cubic box.
    turns
        The number of cyclic permutations of the box's axes to apply first. Each takes x, y and z
        to y, z and x. The default applies none.
    """

    axes: Float[Array, "3 3"]  # the cuboid's unit axes as rows, in the box's frame
    images: Float[Array, "3 3"]  # the lattice vectors along those axes; lower triangular

    def __init__(
        self,
        box_size: ArrayLike,
        lattice: ArrayLike = DEFAULT_LATTICE,
        turns: int | np.integer | Int[AnyArray, ""] = 0,
    ):
        permuted_lattice = jnp.roll(jnp.array(as_lattice(lattice), float), -turns, axis=1)
        vectors = permuted_lattice * as_triple(box_size, "box_size")[None]
        axes: list[Array] = []
        for vector in vectors:
            for axis in axes:
                vector -= jnp.sum(vector * axis) * axis
            axes.append(vector / jnp.linalg.norm(vector))
        self.axes = jnp.stack(axes)
        self.images = jnp.sum(vectors[:, None] * self.axes[None], axis=2)

    @property
    def sides(self) -> Float[Array, "3"]:
        """The side lengths of the cuboid, in Mpc/h."""
        return jnp.diagonal(self.images)

    def remap(self, positions: ArrayLike) -> Float[Array, "rows 3"]:
        """Return positions in the cuboid, from 0 to `sides`, in Mpc/h.

        Parameters
        ----------
        positions
            Positions in the box or in any periodic image of it, with shape ``(rows, 3)``, in Mpc/h.
        """
        components = as_floats(positions, "positions", "Mpc/h").T
        return jnp.stack(self.remap_components(components), axis=1)

    def rotate(self, velocities: ArrayLike) -> Float[Array, "rows 3"]:
        """Return velocities along the cuboid's axes, in km/s.

        Parameters
        ----------
        velocities
            Velocities along the box's axes, with shape ``(rows, 3)``, in km/s.
        """
        components = as_floats(velocities, "velocities", "km/s").T
        return jnp.stack(rotate_components(self.axes, components), axis=1)

    def remap_components(self, positions: AnyArray | Sequence[AnyArray]) -> list[Array]:
        """Remap positions like `remap`, but take and return x, y and z as separate arrays.

        Parameters
        ----------
        positions
            The x, y and z coordinates in the box, in Mpc/h.
        """
        coordinates = rotate_components(self.axes, positions)
        # `images` is lower triangular, so wrapping one axis leaves the later axes unchanged.
        for wrapped_axis in (2, 1, 0):
            image = self.images[wrapped_axis]
            image_index = jnp.floor(coordinates[wrapped_axis] / image[wrapped_axis])
            for axis in range(wrapped_axis + 1):
                coordinates[axis] -= image_index * image[axis]
        return coordinates
