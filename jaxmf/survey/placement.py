"""The rotation that fits a survey's region into a cuboid."""

from types import ModuleType

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray
from jaxmf.survey.region import Region

_DIRECTION_COUNT, _ACTIVE_DIRECTION_COUNT = 2**19, 2**10
_EXTREME_DIRECTION_COUNT, _PROBES_PER_DIRECTION = 32, 512
_INITIAL_ROTATION_COUNT, _REFINED_ROTATION_COUNT, _ITERATION_COUNT = 4096, 6, 5


class Placement(eqx.Module):
    """The rotation that fits a region into the smallest cuboid of given proportions.

    It is nearly independent of the cosmology, which scales all distances by similar factors.
    """

    rotation: Float[AnyArray, "3 3"]  # from the equatorial frame to the cuboid's
    direction_bounds: Float[AnyArray, "2 3"]  # of the footprint's rotated unit vectors

    def __init__(
        self, region: Region, sides: Float[AnyArray, "3"], distance_range: Float[np.ndarray, "2"]
    ):
        from scipy.optimize import minimize
        from scipy.spatial.transform import Rotation

        rng, cover = np.random.default_rng(0), region.footprint.cover()

        def select_inside(vectors: np.ndarray) -> np.ndarray:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
            return vectors[region.footprint.without_vetoes.towards(vectors) > 0]

        directions = select_inside(cover.sample_directions(_DIRECTION_COUNT, rng))
        active_set = directions[:: 1 + len(directions) // _ACTIVE_DIRECTION_COUNT]

        def compute_scale(rotation_vectors: np.ndarray) -> np.ndarray | np.floating:
            rotated = Rotation.from_rotvec(rotation_vectors).as_matrix() @ active_set.T
            direction_bounds = np.stack([rotated.min(axis=-1), rotated.max(axis=-1)])
            low, high = np.asarray(_compute_bounds(direction_bounds, distance_range, np))
            return np.max((high - low) / np.asarray(sides), axis=-1)

        candidates = Rotation.random(_INITIAL_ROTATION_COUNT, rng).as_rotvec()
        candidates = candidates[np.argsort(compute_scale(candidates))[:_REFINED_ROTATION_COUNT]]
        # Few directions ever touch a face, so each iteration adds those to the active set.
        for _ in range(_ITERATION_COUNT):
            candidates = np.array(
                [minimize(compute_scale, start, method="Nelder-Mead").x for start in candidates]
            )
            rotated = Rotation.from_rotvec(candidates).as_matrix() @ directions.T
            rows = np.concatenate([rotated.argmin(axis=-1), rotated.argmax(axis=-1)]).ravel()
            active_set = np.concatenate([active_set, directions[rows]])
        best_index = np.argmin(compute_scale(candidates))
        self.rotation = Rotation.from_rotvec(candidates[best_index]).as_matrix()

        # The footprint extends between the samples, so it is resampled around the extreme ones.
        spacing = np.deg2rad(np.sqrt(cover.area / _DIRECTION_COUNT))
        ranks = np.r_[:_EXTREME_DIRECTION_COUNT, -_EXTREME_DIRECTION_COUNT:0]
        rows = np.argsort(rotated[best_index])[:, ranks].ravel()
        extremes = directions[rows].repeat(_PROBES_PER_DIRECTION, axis=0)
        probes = select_inside(np.vstack([extremes, rng.normal(extremes, spacing)]))
        rotated = self.rotation @ probes.T
        angles = np.arccos(np.clip([rotated.min(axis=1), rotated.max(axis=1)], -1, 1))
        margins = np.array([[0.1], [-0.1]]) * spacing
        self.direction_bounds = np.cos(np.clip(angles + margins, 0, np.pi))

    def compute_bounds(self, distance_range: Float[AnyArray, "2"]) -> Float[Array, "2 3"]:
        """Return the region's bounding box along the cuboid's axes, relative to the observer."""
        return jnp.asarray(_compute_bounds(self.direction_bounds, distance_range, jnp))


def _compute_bounds(
    direction_bounds: AnyArray, distance_range: AnyArray, xp: ModuleType
) -> AnyArray:
    inner, outer = distance_range[0] * direction_bounds, distance_range[1] * direction_bounds
    return xp.stack([xp.minimum(inner[0], outer[0]), xp.maximum(inner[1], outer[1])])
