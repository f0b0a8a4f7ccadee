"""Partition of a field into tiles that fit in the cache."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from jaxmf._backend.loops import (
    find_nearest_divisor,
    find_threaded_divisor,
    round_up_for_threading,
    take_rows,
)


class Tiling(NamedTuple):
    """Tiles of `plane_count` x `row_count` full lines along z. The last may overhang the grid."""

    shape: tuple[int, ...]
    plane_count: int
    row_count: int

    @classmethod
    def build_square(cls, shape: tuple[int, ...], tile_voxels: int) -> "Tiling":
        """Build tiles with a roughly square cross-section, which minimises the halo."""
        line_count = max(1, tile_voxels // shape[2])
        row_count = _choose_tile_length(
            shape[1], max(math.isqrt(2 * line_count), line_count // shape[0])
        )
        plane_count = round_up_for_threading(
            _choose_tile_length(shape[0], max(1, line_count // row_count))
        )
        return cls(shape, min(plane_count, shape[0]), row_count)

    @classmethod
    def build_contiguous(cls, shape: tuple[int, ...], tile_voxels: int) -> "Tiling":
        """Build tiles that are a reshape of the field, so that their gradient needs no scatter."""
        line_count = max(1, tile_voxels // shape[2])
        row_count = find_nearest_divisor(shape[1], line_count)
        plane_count = (
            find_threaded_divisor(shape[0], line_count / row_count) if row_count == shape[1] else 1
        )
        return cls(shape, plane_count, row_count)

    @property
    def tile_starts(self) -> Int[Array, "tiles 2"]:
        """The first plane and row of every tile."""
        starts = jnp.mgrid[0 : self.shape[0] : self.plane_count, 0 : self.shape[1] : self.row_count]
        return starts.reshape(2, -1).T.astype(jnp.int32)

    def get_coordinates(self, start: Int[Array, "2"]) -> tuple[Array, Array]:
        """Return a tile's unwrapped plane and row indices, including a halo of one."""
        return (
            start[0] + jnp.arange(-1, self.plane_count + 1, dtype=jnp.int32),
            start[1] + jnp.arange(-1, self.row_count + 1, dtype=jnp.int32),
        )

    def read_lines(self, field: Shaped[Array, "x y z"], start: Int[Array, "2"]) -> Array:
        """Read a tile's lines from `field`, with a periodic halo of one in x and y."""
        x, y = self.get_coordinates(start)
        nx, ny, nz = self.shape
        return take_rows(field.reshape(-1, nz), (x % nx * ny)[:, None] + (y % ny)[None, :])

    def zero_overhang(self, tile: Shaped[Array, "planes rows z"], start: Array) -> Array:
        """Set the part of `tile` that lies outside the grid to zero."""
        nx, ny, _ = self.shape
        if nx % self.plane_count == 0 and ny % self.row_count == 0:
            return tile
        x, y = self.get_coordinates(start)
        return jnp.where((x[1:-1, None, None] < nx) & (y[None, 1:-1, None] < ny), tile, 0)


def _choose_tile_length(length: int, target: int) -> int:
    """Return a tile length near `target` that leaves little or no overhang."""
    if abs(math.log((divisor := find_nearest_divisor(length, target)) / target)) < 0.4:
        return divisor
    return math.ceil(length / math.ceil(length / target))
