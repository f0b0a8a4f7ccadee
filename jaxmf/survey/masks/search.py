"""The device-side search for the polygon that contains each direction."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxmf._backend.arrays import pad_rows, round_up_capacity
from jaxmf._backend.compaction import find_nonzero_indices
from jaxmf._backend.loops import materialize, take_rows
from jaxmf._backend.tuning import get_tuning
from jaxmf.survey.masks.base import AbstractLookup
from jaxmf.survey.masks.index import BRANCH_OFFSET, MAX_TREE_ORDER, ROOT_ORDER, PolygonIndex
from jaxmf.survey.masks.pixels import Components, compute_face_coordinates

# The step limit of each pass. Most directions finish in the first; the rest are then compacted.
_STEP_LIMITS = 3, BRANCH_OFFSET
# Entire planes of grid nodes lie on edges such as RA = 0. They are offset to the east and north.
_TIE_BREAK_OFFSET = 1e-13  # rad


class PolygonLookup(AbstractLookup):
    """The tables of a `PolygonIndex`, with the value outside all polygons and that in each."""

    tree: Int[Array, "*batch entries"]
    depth: Int[Array, "*batch"]
    steps: Int[Array, "*batch steps 3"]
    circles: Float[Array, "*batch caps 4"]
    values: Shaped[Array, "*batch results"]

    @classmethod
    def from_index(cls, index: PolygonIndex, values: Shaped[np.ndarray, " n"]) -> "PolygonLookup":
        """Build a lookup of one value per polygon, padded so that masks share a compilation."""

        def pad_table(table: np.ndarray, min_length: int = 0) -> Array:
            capacity = round_up_capacity(max(len(table), min_length))
            return jax.device_put(pad_rows(table, capacity, 0))

        return cls(
            pad_table(index.tree, 2**17),
            jax.device_put(np.int32(index.depth)),
            pad_table(index.steps, 2**16),
            pad_table(index.circles),
            pad_table(np.insert(values, 0, 0)),
        )

    def along(self, unit: Components) -> Shaped[Array, " n"]:
        entries = self._find_leaves(unit)
        if len(entries):
            entries, _ = jax.lax.scan(
                lambda entries, limit: (self._advance_chains(entries, unit, limit), None),
                entries,
                jnp.array(_STEP_LIMITS, jnp.int32),
            )
        return take_rows(self.values, ~entries)

    def _find_leaves(self, unit: Components) -> Int[Array, " n"]:
        """Return the entry of the leaf that contains each direction."""
        max_depth = MAX_TREE_ORDER - ROOT_ORDER

        def find_root() -> tuple[Array, Array]:
            face, column, row = compute_face_coordinates(unit, 2**MAX_TREE_ORDER)
            root_row = (face << ROOT_ORDER) + (row >> max_depth)
            root = (root_row << ROOT_ORDER) + (column >> max_depth)
            return root, (row << MAX_TREE_ORDER) | column

        root, path = materialize(find_root)

        def descend_level(level: Array, entries: Array) -> Array:
            bits = path >> (max_depth - 1 - level)
            child = (bits & 1) + ((bits >> (MAX_TREE_ORDER - 1)) & 2)
            is_branch = entries >= BRANCH_OFFSET
            indices = jnp.where(is_branch, entries - BRANCH_OFFSET + child, 0)
            return jnp.where(is_branch, take_rows(self.tree, indices), entries)

        return jax.lax.fori_loop(np.int32(0), self.depth, descend_level, take_rows(self.tree, root))

    def _advance_chains(
        self, entries: Int[Array, " n"], unit: Components, max_steps: Int[Array, ""]
    ) -> Int[Array, " n"]:
        """Take up to `max_steps` steps for each direction that has no result yet."""
        group_size = min(get_tuning().mask_group_size, len(entries))
        queue, count = find_nonzero_indices(entries >= 0, len(entries))

        def advance_group(group_index: Array, entries: Array) -> Array:
            # The last group repeats some rows, which does not change their results.
            rows = jax.lax.dynamic_slice_in_dim(queue, group_index * group_size, group_size)
            x, y, z = (take_rows(component, rows) for component in unit)
            offset = _TIE_BREAK_OFFSET
            shifted = x - offset * (y - 0.01), y + offset * (x + 0.003), z + offset
            _, results = jax.lax.while_loop(
                lambda state: (state[0] < max_steps) & (state[1].max() >= 0),
                lambda state: (state[0] + 1, self._take_step(state[1], shifted)),
                (np.int32(0), take_rows(entries, rows)),
            )
            return entries.at[rows].set(results, mode="promise_in_bounds")

        return jax.lax.fori_loop(np.int32(0), -(-count // group_size), advance_group, entries)

    def _take_step(self, entries: Int[Array, " n"], unit: Components) -> Int[Array, " n"]:
        """Test one cap for each unresolved direction, and return the next entries."""
        steps = take_rows(self.steps, jnp.maximum(entries, 0))
        circles = take_rows(self.circles, steps[:, 0])
        (x, y, z), (a, b, c, height) = unit, (circles[:, column] for column in range(4))
        # The chord is the precise test for a small circle, and the cosine for a great one.
        is_within_chord = (x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2 < 2 * height
        is_inside = jnp.where(height < 0.5, is_within_chord, x * a + y * b + z * c > 1 - height)
        return jnp.where(entries < 0, entries, jnp.where(is_inside, steps[:, 1], steps[:, 2]))
