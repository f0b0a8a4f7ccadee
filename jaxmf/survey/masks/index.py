"""An index of spherical polygons: a tree of HEALPix pixels, whose leaves list the caps to test.

Most leaves lie entirely in one polygon or outside all polygons, and store that result. The others
point to a chain of steps. Each step tests one cap whose boundary crosses the pixel, and gives the
next step or the result.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmf.survey.masks.pixels import Cover, compute_max_pixel_radius, compute_pixel_centers

ROOT_ORDER, MAX_TREE_ORDER = 6, 16
# An entry of at least this value points to four children, and a smaller non-negative one to a
# step. A negative entry is a result: ~0 for no polygon, and ~(k + 1) for polygon k.
BRANCH_OFFSET = 2**30
_PIXEL_MARGIN = 1e-6  # rad, by which float32 may assign a direction to the wrong pixel
_TEST_CHUNK_SIZE = 2**15


class PolygonIndex(NamedTuple):
    """The lookup tables, and the leaves that may intersect a polygon."""

    tree: Int[np.ndarray, " entries"]  # the roots come first, by face, row and column
    depth: int  # the number of levels below the roots
    steps: Int[np.ndarray, "steps 3"]  # a circle, and the next entries for inside and outside it
    circles: Float[np.ndarray, "caps 4"]  # a unit axis and 1 - cos(radius), which is at most 1
    leaves: Cover
    max_weights: Float[np.ndarray, " leaves"]  # over the polygons that may intersect each leaf
    is_resolved: Bool[np.ndarray, " leaves"]  # whether the leaf needs no cap test


class _Level(NamedTuple):
    """The pixels of one order, their candidate polygons, and each candidate's crossing caps."""

    pixels: np.ndarray
    candidate_counts: np.ndarray  # for each pixel
    polygons: np.ndarray  # for each candidate
    cap_counts: np.ndarray  # for each candidate; 0 if it contains the entire pixel
    caps: np.ndarray

    def select_pixels(self, is_selected: np.ndarray) -> "_Level":
        is_candidate_selected = np.repeat(is_selected, self.candidate_counts)
        return _Level(
            self.pixels[is_selected],
            self.candidate_counts[is_selected],
            self.polygons[is_candidate_selected],
            self.cap_counts[is_candidate_selected],
            self.caps[np.repeat(is_candidate_selected, self.cap_counts)],
        )

    def count_tests(self) -> np.ndarray:
        """Return the number of caps that cross each pixel."""
        return np.add.reduceat(self.cap_counts, _compute_starts(self.candidate_counts))


def build_index(
    caps: Float[np.ndarray, "caps 4"],
    counts: Int[np.ndarray, " polygons"],
    weights: Float[np.ndarray, " polygons"],
) -> PolygonIndex:
    """Index polygons of `counts` caps each. Where they overlap, the first takes precedence."""
    import healpy

    circles, is_inverted = _convert_to_circles(caps)
    radii = 2 * np.arcsin(np.sqrt(np.maximum(circles[:, 3], 0) / 2))
    level = _Level(
        pixels=np.zeros(1, int),
        candidate_counts=np.array([len(counts)]),
        polygons=np.arange(len(counts), dtype=np.int32),
        cap_counts=counts,
        caps=np.arange(len(caps), dtype=np.int32),
    )
    tree, leaves = [np.full(12 * 4**ROOT_ORDER, ~0, np.int32)], []
    steps: list[np.ndarray] = []
    # The budget counts entries and steps: 32 per cap for small masks, and 4 for very large ones.
    size_budget, size = 2**14 + min(32 * len(caps), 2**22 + 4 * len(caps)), 0
    for order in range(MAX_TREE_ORDER + 1):
        level, slots = _subdivide_level(level, order, circles, radii, is_inverted)
        if order < ROOT_ORDER:
            continue
        if order == ROOT_ORDER:
            column, row, face = healpy.pix2xyf(2**order, level.pixels, nest=True)
            slots = (face * 2**order + row) * 2**order + column
        # Within the budget every crossed pixel is subdivided, and beyond it those with many tests.
        test_counts, total_size = level.count_tests(), size + len(level.caps)
        is_branch = test_counts > (0 if total_size < size_budget else max(4, 2 ** (order - 8)))
        is_branch &= order < MAX_TREE_ORDER and total_size < 2**22 + 3 * size_budget

        leaf_level, level = level.select_pixels(~is_branch), level.select_pixels(is_branch)
        entries, chains = _build_chains(leaf_level, sum(map(len, steps)), is_inverted)
        tree[-1][slots[~is_branch]] = entries
        steps.append(chains)
        max_weights = np.maximum.reduceat(
            weights[leaf_level.polygons], _compute_starts(leaf_level.candidate_counts)
        )
        is_resolved = test_counts[~is_branch] == 0
        leaves.append((*Cover.from_order(order, leaf_level.pixels), max_weights, is_resolved))
        if not is_branch.any():
            break
        first_children = sum(map(len, tree)) + 4 * np.arange(len(level.pixels))
        tree[-1][slots[is_branch]] = BRANCH_OFFSET + first_children
        tree.append(np.full(4 * len(level.pixels), ~0, np.int32))
        size += len(tree[-1]) + len(chains)

    orders, pixels, max_weights, is_resolved = map(np.concatenate, zip(*leaves, strict=True))
    tables = np.concatenate(tree), len(tree) - 1, np.concatenate(steps), circles
    return PolygonIndex(*tables, Cover(orders, pixels), max_weights, is_resolved)


def _convert_to_circles(caps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return circles of at most a hemisphere, and whether each cap is its circle's complement."""
    lengths = np.linalg.norm(caps[:, :3], axis=1)
    # This preserves the file's plane, even if its axis was rounded.
    heights = (np.abs(caps[:, 3]) + (lengths - 1)) / lengths
    heights = np.where(caps[:, 3] == 0, 0, np.where(np.abs(caps[:, 3]) >= 2, 2, heights))
    is_large = heights > 1
    axes = caps[:, :3] / np.where(is_large, -lengths, lengths)[:, None]
    circles = np.column_stack([axes, np.where(is_large, 2 - heights, heights)])
    return circles, is_large != (caps[:, 3] < 0)


def _subdivide_level(
    level: _Level, order: int, circles: np.ndarray, radii: np.ndarray, is_inverted: np.ndarray
) -> tuple[_Level, np.ndarray]:
    """Return the child pixels that still have a candidate, and their indices among all children."""
    fanout = 4 if order else 12
    children = level.pixels[:, None] * fanout + np.arange(fanout)
    centers = compute_pixel_centers(order, children.ravel()).reshape(-1, fanout, 3)
    # `parents` maps each candidate to its pixel, and `owners` each cap test to its candidate.
    parents = np.repeat(np.arange(len(children), dtype=np.int32), level.candidate_counts)
    owners = np.repeat(np.arange(len(parents), dtype=np.int32), level.cap_counts)

    # A pixel is inside a cap if the dot product of its centre and the axis is above `high`, and
    # outside it if that is below `low`.
    pixel_radius = compute_max_pixel_radius(order) + _PIXEL_MARGIN
    inner = np.where(radii > pixel_radius, np.cos(radii - pixel_radius), 2)
    outer = np.where(radii > 0, np.cos(radii + pixel_radius), 2)
    axes = circles[:, :3] * np.where(is_inverted, -1, 1)[:, None]
    low, high = np.where(is_inverted, -inner, outer), np.where(is_inverted, -outer, inner)
    needs_test = np.empty((fanout, len(owners)), bool)
    may_intersect = np.ones((fanout, len(parents)), bool)
    for start in range(0, len(owners), _TEST_CHUNK_SIZE):
        rows = slice(start, start + _TEST_CHUNK_SIZE)
        caps, owner = level.caps[rows], owners[rows]
        products = np.einsum("nck,nk->cn", centers.take(parents[owner], 0), axes.take(caps, 0))
        needs_test[:, rows] = products <= high[caps]
        for flags, is_outside in zip(may_intersect, products < low[caps], strict=True):
            flags[owner[is_outside]] = False

    child_fields = []
    for child in range(fanout):
        is_candidate = may_intersect[child]
        tests = np.flatnonzero(needs_test[child] & is_candidate[owners])
        cap_counts = np.bincount(owners[tests], minlength=len(parents))
        if (containing := np.flatnonzero(is_candidate & (cap_counts == 0))).size:
            # A polygon that contains the entire pixel takes precedence over all later ones.
            first_containing = np.full(len(children), len(parents))
            np.minimum.at(first_containing, parents[containing], containing)
            is_candidate &= np.arange(len(parents)) <= first_containing[parents]
            tests = tests[is_candidate[owners[tests]]]
        candidates = np.flatnonzero(is_candidate)
        counts = np.bincount(parents[candidates], minlength=len(children))
        nonempty = np.flatnonzero(counts)
        contents = level.polygons[candidates], cap_counts[candidates], level.caps[tests]
        child_fields.append(
            (children[nonempty, child], counts[nonempty], *contents, fanout * nonempty + child)
        )
    *fields, slots = map(np.concatenate, zip(*child_fields, strict=True))
    return _Level(*fields), slots


def _build_chains(
    level: _Level, offset: int, is_inverted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's entry, and the steps that test its candidates, starting at `offset`."""
    results, first_steps = ~(level.polygons + 1), _compute_starts(level.cap_counts)
    has_tests = level.cap_counts > 0
    entries = np.where(has_tests, offset + first_steps, results)
    next_entries = np.roll(entries, -1)
    next_entries[np.cumsum(level.candidate_counts) - 1] = ~0
    on_failure = np.repeat(next_entries, level.cap_counts)
    on_success = offset + 1 + np.arange(len(level.caps))
    on_success[(first_steps + level.cap_counts - 1)[has_tests]] = results[has_tests]
    targets = np.where(is_inverted[level.caps], [on_failure, on_success], [on_success, on_failure])
    steps = np.column_stack([level.caps, *targets]).astype(np.int32)
    return entries[_compute_starts(level.candidate_counts)], steps


def _compute_starts(counts: np.ndarray) -> np.ndarray:
    """Return the exclusive prefix sum of `counts`."""
    return np.cumsum(counts) - counts
