"""Crofton's counts of cubes, faces, edges and vertices, as one histogram of the field.

A face, edge or vertex enters the excursion set with the highest of its 2, 4 or 8 adjacent voxels,
which is called its *owner*. Ownership does not depend on the threshold, so every curve is a
cumulative histogram of the field, weighted by the counts of the elements that each voxel owns.
"""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer, Shaped, UInt16

from jaxmf._backend.loops import materialize
from jaxmf.statistics.histogram import compute_parallel_histogram, skip_unneeded_terms
from jaxmf.statistics.minkowski.tiles import Tiling

# The eight element types, each identified by the axes along which its adjacent voxels differ: the
# cube, three faces, three edges and the vertex.
_ELEMENT_TYPES = np.array(
    [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 0], [1, 1, 1]]
)
# A voxel's eight counts are the digits of one mixed-radix code, which just fits in 16 bits.
_RADICES = 2 ** _ELEMENT_TYPES.sum(axis=1) + 1
_DIGIT_WEIGHTS = np.cumprod(_RADICES) // _RADICES
_DIGIT_WEIGHT_BY_TYPE = {
    tuple(element_type): np.uint16(weight)
    for element_type, weight in zip(_ELEMENT_TYPES, _DIGIT_WEIGHTS, strict=True)
}
_RECIPROCALS = np.ceil(2**32 / (_DIGIT_WEIGHTS * _RADICES)).astype(np.uint32)
# These signs map counts to the Euler sums along the same axes:
# cubes, faces - cubes, edges - faces + cubes, and so on.
_TYPE_DIFFERENCES = _ELEMENT_TYPES[:, None] - _ELEMENT_TYPES[None, :]
_EULER_SIGNS = np.where(
    (_TYPE_DIFFERENCES >= 0).all(axis=2), (-1) ** np.abs(_TYPE_DIFFERENCES).sum(axis=2), 0
)
_COEFFICIENTS = (1, 2 / 9, 2 / 9, 1)


def encode_ownership(
    ranks: Shaped[Array, "planes rows z"],
    non_finite_rank: float | int,
    mask: Bool[Array, "x y z"] | None,
    periodic: bool,
    tiling: Tiling,
    start: Int[Array, "2"],
) -> UInt16[Array, " voxels"]:
    """Encode the counts of the elements that each voxel of a tile owns.

    `ranks` holds the tile's lines, as values that sort like the field's, with non-finite values
    ranked highest. An unmasked non-finite voxel always has a non-zero code, so the histogram
    detects it.
    """
    padded = materialize(lambda: _wrap_z(ranks))
    valid_voxels = (
        None if mask is None else materialize(lambda: _wrap_z(tiling.read_lines(mask, start)))
    )
    valid_blocks = None
    if valid_voxels is not None or not periodic:
        valid_blocks = materialize(
            lambda: _find_valid_blocks(valid_voxels, periodic, tiling, start)
        )

    def encode_tile() -> Array:
        codes = _apply_ownership_stencil(padded, valid_blocks)
        if valid_voxels is not None:
            interior = (slice(1, -1),) * 3
            codes = jnp.where(
                valid_voxels[interior] & (padded[interior] == non_finite_rank), 1, codes
            )
        return tiling.zero_overhang(codes, start)

    return materialize(encode_tile).ravel()


def _apply_ownership_stencil(ranks: Array, valid_blocks: Array | None) -> Array:
    shape = [side - 2 for side in ranks.shape]
    centre = _slice_window(ranks, (1, 1, 1), shape)
    is_owner_by_offset: dict[tuple[int, ...], Array] = {}
    codes_by_block: dict[tuple[int, ...], Array] = {(1, 1, 1): jnp.ones(shape, jnp.uint16)}
    for offset in sorted(itertools.product((-1, 0, 1), repeat=3), key=np.count_nonzero)[1:]:
        neighbour = _slice_window(ranks, np.add(offset, 1), shape)
        # Break ties in favour of the earlier voxel, so that every element has exactly one owner.
        is_owner = centre >= neighbour if offset > (0, 0, 0) else centre > neighbour
        for axis in np.flatnonzero(offset):
            is_owner &= is_owner_by_offset.get((*offset[:axis], 0, *offset[axis + 1 :]), True)
        is_owner_by_offset[offset] = is_owner
        block = tuple(np.minimum(offset, 0) + 1)
        partial_code = jnp.where(
            is_owner, _DIGIT_WEIGHT_BY_TYPE[tuple(np.abs(offset))], np.uint16(0)
        )
        codes_by_block[block] = codes_by_block.get(block, 0) + partial_code
    code = jnp.zeros(shape, jnp.uint16)
    for block, partial_code in codes_by_block.items():
        if valid_blocks is None:
            code += partial_code
        else:
            code += jnp.where(_slice_window(valid_blocks, block, shape), partial_code, 0)
    return code


def _find_valid_blocks(
    valid_voxels: Array | None, periodic: bool, tiling: Tiling, start: Array
) -> Array:
    """Return which of the 2x2x2 blocks that overlap a tile are valid."""
    shape = (tiling.plane_count + 1, tiling.row_count + 1, tiling.shape[2] + 1)
    is_valid = jnp.ones(shape, bool)
    if valid_voxels is not None:
        for corner in itertools.product((0, 1), repeat=3):
            is_valid &= _slice_window(valid_voxels, corner, shape)
    if not periodic:
        x, y = tiling.get_coordinates(start)
        first_voxels = jnp.ix_(x[:-1], y[:-1], jnp.arange(-1, tiling.shape[2]))
        for first, side in zip(first_voxels, tiling.shape, strict=True):
            is_valid &= (first >= 0) & (first < side - 1)
    return is_valid


def _wrap_z(lines: Array) -> Array:
    return jnp.concatenate([lines[..., -1:], lines, lines[..., :1]], axis=-1)


def _slice_window(array: Array, corner: tuple | np.ndarray, shape: tuple | list) -> Array:
    return array[tuple(slice(low, low + side) for low, side in zip(corner, shape, strict=True))]


def decode_count_rows(codes: UInt16[Array, " voxels"]) -> Int[Array, "voxels 8"]:
    """Decode the eight counts of each code into one row of an array."""
    return _extract_digit(codes[:, None], _RECIPROCALS[None], _RADICES[None])


def decode_count_columns(codes: UInt16[Array, " voxels"]) -> list[Int[Array, " voxels"]]:
    """Decode the eight counts of each code into eight separate arrays."""
    return [
        _extract_digit(codes, *constants) for constants in zip(_RECIPROCALS, _RADICES, strict=True)
    ]


def _extract_digit(
    codes: Array, reciprocal: np.ndarray | np.integer, radix: np.ndarray | np.integer
) -> Array:
    # Avoid integer division, which does not vectorise. Overflow discards the higher digits, and
    # leaves the others as a binary fraction.
    fraction = codes.astype(jnp.uint32) * reciprocal + np.uint32(16)
    return ((fraction >> 4) * radix.astype(np.uint32) >> 28).astype(jnp.int32)


def convert_counts_to_functionals(
    counts: Sequence[Array] | Array, cell_size: Float[Array, "3"]
) -> list[Array]:
    """Return W0 to W3 times the block count. The integers cancel exactly, before any rounding."""
    functionals: list[Array] = [jnp.zeros((), cell_size.dtype)] * 4
    for element_type, signs in zip(_ELEMENT_TYPES, _EULER_SIGNS, strict=True):
        euler_sum = sum(int(sign) * counts[other] for other, sign in enumerate(signs) if sign)
        order = element_type.sum()
        scale = _COEFFICIENTS[order] / math.prod(
            cell_size[axis] for axis in np.flatnonzero(element_type)
        )
        functionals[order] += jnp.astype(euler_sum, cell_size.dtype) * scale
    return functionals


def sum_counts_by_bin(
    index: Integer[Array, " voxels"], codes: UInt16[Array, " voxels"], bin_count: int
) -> Int[Array, "bins 8"]:
    """Sum the element counts of `codes` exactly in each bin."""

    # GPUs have vector atomics only for float32, which makes it three times as fast as int32.
    def compute_terms(index: Array, codes: Array) -> tuple[Array, Array]:
        return skip_unneeded_terms(codes != 0, index), decode_count_rows(codes).astype(jnp.float32)

    return compute_parallel_histogram(compute_terms, (index, codes), bin_count, jnp.int32)
