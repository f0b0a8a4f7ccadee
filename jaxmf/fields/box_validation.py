"""Validation that positions fill a periodic box. Other positions would wrap into a wrong field.

The checks use a sample of fixed size, in NumPy on the host and in JAX under a transformation.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmf._backend.arrays import AnyArray, is_on_host, pad_rows, round_up_capacity
from jaxmf._backend.tuning import get_tuning

_SAMPLE_SIZE = 2**14
# An empty volume is significant if this many independent points are expected in it.
_MIN_EXPECTED_COUNT = 30
# Padding from `populate` puts at least this many sampled rows at the lowest corner.
_MIN_PADDING_COUNT = 8
_LENGTH_TOLERANCE = 0.02  # as a fraction of a side
_AXIS_BINS, _AXIS_CELLS = 256, 16
# The shapes, in cells, of the cubes and columns that are tested for emptiness at every offset.
_WINDOW_SHAPES = np.array(
    [[width] * 3 for width in (3, 4, 7)]
    + [np.roll([_AXIS_CELLS, width, width], axis) for width in (2, 3) for axis in range(3)]
)


class _Diagnostics(NamedTuple):
    spans: Float[AnyArray, "3"]  # in Mpc/h
    has_wrong_span: Bool[AnyArray, "3"]
    gaps: Float[AnyArray, "3"]  # the widest significant gap as a fraction of the side, or 0
    has_empty_window: Bool[AnyArray, " shapes"]  # one flag per row of _WINDOW_SHAPES
    corner_count: AnyArray | np.number  # sampled rows at the lowest corner
    valid_count: AnyArray | np.number  # valid sampled rows

    @property
    def is_valid(self) -> AnyArray | np.bool:
        has_error = self.has_wrong_span.any() | self.gaps.any() | self.has_empty_window.any()
        has_padding = self.corner_count >= _MIN_PADDING_COUNT
        return ~(has_error | has_padding) | (self.valid_count < _MIN_EXPECTED_COUNT)


def find_box_error(
    positions: Float[AnyArray, "rows 3"],
    weights: Float[AnyArray, " rows"] | None,
    box_size: Float[AnyArray, "3"],
    *,
    allow_partial: bool = False,
) -> str | None:
    """Describe how the rows of nonzero weight fail to fill the box; return None if they fill it.

    A single compact cluster is valid. With `allow_partial`, so is anything that fits in the box.
    """
    sides = np.asarray(box_size, float)
    if weights is None or is_on_host(positions):
        sample, is_valid = select_sample(np, *jax.tree.map(np.asarray, (positions, weights)))
        with np.errstate(all="ignore"):  # a sample with no valid row divides by 0, and is accepted
            if _is_clearly_valid(np, sample, is_valid, sides.astype(np.float32)):
                return None
            diagnostics = _compute_diagnostics(
                np, sample, is_valid, sides.astype(np.float32), allow_partial
            )
    else:
        # The statistics pad to the same capacity, so a new length causes no extra compilation.
        capacity = round_up_capacity(len(positions))
        padded = pad_rows(positions, capacity, np.nan), pad_rows(weights, capacity, 0.0)
        diagnostics = jax.device_get(_diagnose_on_device(*padded, sides, allow_partial))
    if diagnostics.is_valid:
        return None
    if diagnostics.corner_count >= _MIN_PADDING_COUNT:
        return (
            "many rows lie exactly at the box's corner, like a mock's padding; pass the Galaxies "
            "themselves, or their weights with their positions"
        )
    if diagnostics.has_wrong_span.any():
        axis = diagnostics.has_wrong_span.argmax()
        span, side = diagnostics.spans[axis], sides[axis]
        return (
            f"the {'xyz'[axis]} positions span {span:.6g}, but the box is {side:g} Mpc/h: "
            f"{span / side:.3g} times the box; check the units and the box size"
        )
    if diagnostics.gaps.any():
        axis = diagnostics.gaps.argmax()
        location = f"a slab {diagnostics.gaps[axis] * sides[axis]:.3g} Mpc/h thick in {'xyz'[axis]}"
    else:
        shapes = _WINDOW_SHAPES[diagnostics.has_empty_window]
        lengths = shapes[shapes.prod(axis=1).argmax()] * sides / _AXIS_CELLS
        location = "a sub-volume of at least {:.3g} x {:.3g} x {:.3g} Mpc/h".format(*lengths)
    return f"the positions leave {location} empty; check that no part of the box is missing"


def is_valid_in_box(
    positions: Float[AnyArray, "rows 3"],
    weights: Float[AnyArray, " rows"],
    box_size: Float[AnyArray, "3"],
    *,
    allow_partial: bool = False,
) -> Bool[Array, ""]:
    """Return whether `find_box_error` would accept the positions, which may be traced."""
    if not get_tuning().use_branch_barriers:  # A branch would wait for the host.
        return _diagnose_on_device(positions, weights, box_size, allow_partial).is_valid
    return _validate_with_early_exit(positions, weights, box_size, allow_partial)


@partial(jax.jit, static_argnums=3)
def _validate_with_early_exit(
    positions: Array, weights: Array, sides: Array, allow_partial: bool
) -> Bool[Array, ""]:
    sample, is_valid = select_sample(jnp, positions, weights)
    sides = sides.astype(sample.dtype)

    def diagnose(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # It depends on the state, so that XLA does not move the work out of the loop.
        diagnostics = _compute_diagnostics(jnp, sample, is_valid | state[0], sides, allow_partial)
        return jnp.array(True), jnp.asarray(diagnostics.is_valid)

    # Under `vmap`, a loop of one step is skipped if no member needs it, and a `cond` is not.
    is_done = _is_clearly_valid(jnp, sample, is_valid, sides)
    return jax.lax.while_loop(lambda state: ~state[0], diagnose, (is_done, is_done))[1]


def _is_clearly_valid(
    xp: Any,
    sample: Float[AnyArray, "3 rows"],
    is_valid: Bool[AnyArray, " rows"],
    sides: Float[AnyArray, "3"],
) -> Any:
    """Test a cheap, sufficient condition: the rows span the box, and leave no small part empty."""
    sample = xp.where(is_valid[None], sample, sample[:, is_valid.argmax(), None])
    low = sample.min(axis=1)
    offsets, spans = sample - low[:, None], sample.max(axis=1) - low
    bin_count = _AXIS_BINS // 2  # A gap of `_LENGTH_TOLERANCE` contains a whole bin.
    bins = (offsets * (bin_count / (spans * (1 + 1e-6)))[:, None]).astype(np.int32) & (
        bin_count - 1
    )
    x, y, z = bins // (bin_count // _AXIS_CELLS)
    cells = _find_occupied(xp, (x * _AXIS_CELLS + y) * _AXIS_CELLS + z, _AXIS_CELLS**3)
    steps = bin_count * np.arange(3, dtype=np.int32)[:, None]
    has_no_gap = _find_occupied(xp, (bins[:, ::4] + steps).ravel(), 3 * bin_count).all()
    # Each of the `_WINDOW_SHAPES` contains a whole column, or an aligned block of 2^3 cells.
    cells = cells.reshape((_AXIS_CELLS,) * 3)
    blocks = cells[::2] | cells[1::2]
    blocks = blocks[:, ::2] | blocks[:, 1::2]
    is_filled = (blocks[..., ::2] | blocks[..., 1::2]).all() & has_no_gap
    for axis in range(3):
        is_filled &= cells.any(axis).all()
    has_padding = ((bins[0] | bins[1] | bins[2] == 0) & is_valid).sum() >= _MIN_PADDING_COUNT
    return is_filled & ~has_padding & (xp.abs(spans / sides - 1) < _LENGTH_TOLERANCE / 2).all()


def _find_occupied(xp: Any, indices: Int[AnyArray, " rows"], length: int) -> Bool[AnyArray, " _"]:
    if xp is np:
        return np.bincount(indices, minlength=length) > 0
    return jnp.zeros(length, np.int32).at[indices].add(1, mode="promise_in_bounds") > 0


@cache
def _get_sample_fractions() -> Float[np.ndarray, " sample"]:
    """Return stratified, jittered offsets, because a constant stride would alias a lattice."""
    return (np.arange(_SAMPLE_SIZE) + np.random.default_rng(0).random(_SAMPLE_SIZE)) / _SAMPLE_SIZE


def select_sample(
    xp: Any, positions: Float[AnyArray, "rows 3"], weights: Float[AnyArray, " rows"] | None
) -> tuple[Float[AnyArray, "3 sample"], Bool[AnyArray, " sample"]]:
    """Return the coordinates of a fixed sample of rows, and whether each row is valid."""
    if len(positions) > _SAMPLE_SIZE:
        rows = (_get_sample_fractions() * len(positions)).astype(np.int64)
        positions = positions.take(rows, axis=0)
        weights = None if weights is None else weights.take(rows)
    sample = xp.array(positions.T, np.float32, **({"order": "C"} if xp is np else {}))
    is_valid = xp.isfinite(sample).all(axis=0)
    return sample, is_valid if weights is None else is_valid & (weights != 0)


def _compute_diagnostics(
    xp: Any,
    sample: Float[AnyArray, "3 rows"],
    is_valid: Bool[AnyArray, " rows"],
    sides: Float[AnyArray, "3"],
    allow_partial: bool,
) -> _Diagnostics:
    valid_count = is_valid.sum().astype(sample.dtype)
    # Invalid rows repeat a valid one, so that they change no extremum.
    sample = xp.where(is_valid[None], sample, sample[:, is_valid.argmax(), None])
    mask = is_valid.astype(sample.dtype)
    low, high = sample.min(axis=1), sample.max(axis=1)
    spans, offsets = high - low, sample - low[:, None]
    mean = (offsets * mask[None]).sum(axis=1) / valid_count

    lengths = xp.maximum(spans * (1 + 1e-6), 1e-9 * sides)
    # The side of the uniform box with this variance, which is robust to unwrapped displacements.
    squares = ((offsets - mean[:, None]) / lengths[:, None]) ** 2 * mask[None]
    variances = xp.maximum(squares.sum(axis=1) / valid_count, 1e-12)
    widths = xp.sqrt(12 * variances) * lengths
    # A uniform box has a ratio of 1 and a kurtosis of 1.8; a ball 0.77, and a Gaussian 3.
    kurtosis = ((squares**2).sum(axis=1) / valid_count / variances**2).mean()
    is_concentrated = ((widths / lengths).mean() < 0.85) | (kurtosis > 2.25)
    corner_count = ((offsets == 0).all(axis=0) & is_valid).sum() * (spans > 0).all()

    # The origin of the box is unknown, so use the candidate that leaves the fewest rows outside.
    centers = xp.stack([sides / 2 - low, -low, mean])
    is_outside = xp.abs(offsets[None] - centers[:, :, None]) > sides[None, :, None] / 2
    outside_count = (is_outside & is_valid[None, None]).sum(axis=2).min(axis=0)
    is_too_wide = outside_count > _LENGTH_TOLERANCE * valid_count
    is_too_wide &= widths > (1 + _LENGTH_TOLERANCE + 2 / xp.sqrt(valid_count)) * sides
    if allow_partial:
        is_too_wide &= ~is_concentrated
        no_gaps, no_windows = xp.zeros(3), xp.zeros(len(_WINDOW_SHAPES), bool)
        return _Diagnostics(spans, is_too_wide, no_gaps, no_windows, corner_count, valid_count)

    lengths = xp.minimum(lengths, sides)
    scaled = xp.minimum(offsets * (_AXIS_BINS / lengths)[:, None], 2.0**30)
    bins = scaled.astype(np.int32) & (_AXIS_BINS - 1)
    x, y, z = bins // (_AXIS_BINS // _AXIS_CELLS)
    cells = _count_indices(xp, (x * _AXIS_CELLS + y) * _AXIS_CELLS + z, mask, _AXIS_CELLS**3)
    # The mean size of a point's clump, which is 1 for a Poisson sample. Clumps, not points, are
    # independent.
    clump_size = xp.maximum((cells**2).sum() / valid_count - valid_count / _AXIS_CELLS**3, 1)
    min_gap = xp.maximum(_LENGTH_TOLERANCE, _MIN_EXPECTED_COUNT * clump_size / valid_count)
    gaps, is_lattice = _find_gaps(xp, bins, mask, valid_count)

    # A box in a larger unit is uniform, and starts at the origin or surrounds it. A cluster is
    # concentrated, or wraps around a face, or is small and far from the origin.
    is_wrapped = (spans > 0.9 * sides) & (gaps > 0.5)
    extent = xp.where(is_wrapped, 1 - gaps, spans / sides).max()
    is_concentrated |= is_wrapped.any()
    is_off_origin = (xp.abs(low) > spans).any()
    is_cluster = (is_concentrated & (extent < 0.5)) | (is_off_origin & (extent < 0.1))
    is_cluster |= extent == 0
    is_too_narrow = spans < (1 - min_gap - xp.where(is_lattice, 1.5 * gaps, 0)) * sides
    has_empty_window = _find_empty_windows(xp, cells.reshape((_AXIS_CELLS,) * 3), clump_size)
    return _Diagnostics(
        spans,
        is_too_wide | (is_too_narrow & ~is_cluster),
        xp.where((gaps > min_gap) & ~is_lattice & ~is_cluster, gaps, 0),
        has_empty_window & ~is_cluster,
        corner_count,
        valid_count,
    )


@partial(jax.jit, static_argnums=3)
def _diagnose_on_device(
    positions: Array, weights: Array, sides: Array, allow_partial: bool
) -> _Diagnostics:
    sample, is_valid = select_sample(jnp, positions, weights)
    return _compute_diagnostics(jnp, sample, is_valid, sides.astype(sample.dtype), allow_partial)


def _count_indices(
    xp: Any, indices: Int[AnyArray, " rows"], mask: Float[AnyArray, " rows"], length: int
) -> Float[AnyArray, " length"]:
    size = {"minlength" if xp is np else "length": length}
    return xp.bincount(indices, mask, **size).astype(mask.dtype)


def _find_gaps(
    xp: Any,
    bins: Int[AnyArray, "3 rows"],
    mask: Float[AnyArray, " rows"],
    valid_count: AnyArray | np.number,
) -> tuple[Float[AnyArray, "3"], Bool[AnyArray, "3"]]:
    """Return each axis's longest gap over its length, and whether it repeats as in a lattice."""
    indices = (bins + _AXIS_BINS * np.arange(3, dtype=np.int32)[:, None]).ravel()
    counts = _count_indices(xp, indices, xp.tile(mask, 3), 3 * _AXIS_BINS).reshape(3, -1)
    steps = np.arange(_AXIS_BINS, dtype=np.int32)[None]
    occupied = xp.where(counts > 0, steps, 0)
    previous = np.maximum.accumulate(occupied, 1) if xp is np else jax.lax.cummax(occupied, 1)
    runs = steps - previous
    longest = runs.max(axis=1)
    similar_count = (runs == (longest[:, None] + 1) // 2).sum(axis=1)
    return longest / _AXIS_BINS, similar_count >= xp.maximum(xp.cbrt(valid_count) / 2, 2)


def _find_empty_windows(
    xp: Any, cells: Float[AnyArray, "x y z"], clump_size: AnyArray | np.number
) -> Bool[AnyArray, " shapes"]:
    """Return, for each shape, whether an empty window is too improbable to be a void."""
    steps = np.arange(_AXIS_CELLS)
    distances = (steps[None] - steps[:, None]) % _AXIS_CELLS
    x, y, z = (distances[None, None] < _WINDOW_SHAPES.T[:, :, None, None]).astype(cells.dtype)
    sums = (x @ cells.reshape(1, _AXIS_CELLS, -1)).reshape(-1, *cells.shape)
    sums = (y[:, None] @ sums @ z.transpose(0, 2, 1)[:, None]).reshape(len(x), -1)
    occupied_count = (sums > 0).sum(axis=1).astype(cells.dtype)
    mean = sums.sum(axis=1) / occupied_count
    variance = (sums**2).sum(axis=1) / occupied_count - mean**2
    # A hole's edges add variance too, but clustering falls with scale at least as r^-1.2.
    max_dispersion = clump_size * (_WINDOW_SHAPES.prod(axis=1) ** 0.6).astype(cells.dtype)
    dispersion = xp.clip(variance / mean, clump_size, max_dispersion) + 1e-3
    # The void probability of a negative binomial, or of independent clumps if that is larger.
    rate = xp.minimum(xp.log(dispersion) / (dispersion - 1), 1 / clump_size)
    return (occupied_count < sums.shape[1]) & (rate * sums.mean(axis=1) > _MIN_EXPECTED_COUNT)
