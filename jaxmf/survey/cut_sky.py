"""The transform from a periodic box to the galaxies that one cap of a survey observes."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32
from scipy import constants

from jaxmf._backend.arrays import (
    AnyArray,
    compute_poisson_capacity,
    fill_nan_if_invalid,
    interpolate_uniform,
)
from jaxmf._backend.bernoulli import NEAR_MISS_RATIO, is_candidate, sample_bernoulli_with_gradient
from jaxmf._backend.compaction import find_nonzero_indices
from jaxmf._backend.loops import materialize, take_rows
from jaxmf._backend.random import sample_uniform_by_position
from jaxmf.cosmology import Cosmology
from jaxmf.fields import Catalog, Snapshot
from jaxmf.survey.cuboid import Cuboid, Lattice, rotate_components
from jaxmf.survey.masks import AbstractLookup
from jaxmf.survey.placement import Placement
from jaxmf.survey.radial import RedshiftShells
from jaxmf.survey.region import Region

_SPEED_OF_LIGHT = constants.c / 1e3  # km/s
_TABLE_SIZE = 1024


class CutSkyDiagnostics(NamedTuple):
    """The values that explain why a cut-sky mock is invalid."""

    required_scale: Float[Array, "*batch"]  # the required sides, as a multiple of the box's
    densities: Float[Array, "*batch shells"]  # before downsampling, in (h/Mpc)^3
    has_target_density: Bool[Array, "*batch"]  # whether every shell has at least the target density
    is_within_capacity: Bool[Array, "*batch"]  # whether the selected rows are within the capacity
    is_finite: Bool[Array, "*batch"]  # whether the positions, velocities and weights are finite


class CutSkyTransform(eqx.Module):
    """One region, placed in a remapped box. The parameters are those of `Survey`."""

    placement: Placement
    lookup: AbstractLookup
    shells: RedshiftShells
    fiducial_distances: Float[AnyArray, " nodes"]  # at uniform steps across the redshift range
    number_density: Float[AnyArray, ""] | None
    lattice: Lattice = eqx.field(static=True)
    margin: float = eqx.field(static=True)
    redshift_space: bool = eqx.field(static=True)
    allow_fewer: bool = eqx.field(static=True)
    capacity: int | None = eqx.field(static=True)

    def __init__(
        self,
        region: Region,
        *,
        number_density: float | None,
        shell_width: float,
        lattice: Lattice,
        margin: float,
        redshift_space: bool,
        allow_fewer: bool,
    ):
        self.lattice, self.margin = lattice, float(margin)
        self.redshift_space, self.allow_fewer = bool(redshift_space), bool(allow_fewer)
        self.shells = RedshiftShells(region, shell_width)
        z_min, z_max = region.z_range
        self.fiducial_distances = region.distances(np.linspace(z_min, z_max, _TABLE_SIZE))
        distance_range = np.maximum(region.distance_range + np.array([-margin, margin]), 0)
        self.placement = Placement(region, Cuboid(1.0, lattice).sides, distance_range)
        self.lookup = region.footprint.lookup
        self.number_density = self.capacity = None
        if number_density is not None:
            self.number_density = np.array(number_density, float)
            # Both the HOD and the downsampling add rows of weight 0, which carry gradients.
            row_count = (1 + NEAR_MISS_RATIO) ** 2 * number_density * self.shells.volumes.sum()
            self.capacity = compute_poisson_capacity(float(row_count))

    def _compute_true_distance_range(self, cosmology: Cosmology) -> Float[Array, "2"]:
        """Return the range of comoving distances from which a galaxy can enter the survey."""
        z_range = jnp.asarray(self.shells.z_edges)[jnp.array([0, -1])]
        margins = jnp.array([-self.margin, self.margin])
        return jnp.maximum(cosmology.comoving_distance(z_range) + margins, 0)

    def compute_observer_position(
        self, cosmology: Cosmology, cuboid: Cuboid
    ) -> tuple[Float[Array, "3"], Array]:
        """Return the observer's position, and the smallest scale of `cuboid` that fits the cap."""
        low, high = self.placement.compute_bounds(self._compute_true_distance_range(cosmology))
        return (cuboid.sides - low - high) / 2, jnp.max((high - low) / cuboid.sides)

    def __call__(
        self, box: Snapshot, seed: UInt32[Array, "2"], turns: Int[AnyArray, ""]
    ) -> tuple[Catalog, CutSkyDiagnostics]:
        """Return the galaxies in the fiducial cosmology. Their weights are NaN if a check fails."""
        cuboid = Cuboid(box.box_size, self.lattice, turns)
        observer_position, required_scale = self.compute_observer_position(box.cosmology, cuboid)
        min_distance, max_distance = self._compute_true_distance_range(box.cosmology)
        redshifts = box.cosmology.redshift_at(jnp.linspace(min_distance, max_distance, _TABLE_SIZE))
        weights = jnp.asarray(box.weights, float)

        def transform_rows(positions: AnyArray, velocities: AnyArray) -> tuple[list[Array], Array]:
            """Return the observed x, y and z in the equatorial frame, and the observed distance."""
            remapped = cuboid.remap_components([positions[:, i] - box.origin[i] for i in range(3)])
            x, y, z = (remapped[i] - observer_position[i] for i in range(3))
            distance = jnp.sqrt(x * x + y * y + z * z + 1e-12)
            redshift = _interpolate_table(redshifts, min_distance, max_distance, distance)
            if self.redshift_space:
                u, v, w = rotate_components(cuboid.axes, velocities.T)
                redshift += (1 + redshift) * (u * x + v * y + w * z) / (distance * _SPEED_OF_LIGHT)
            z_min, z_max = self.shells.z_edges[0], self.shells.z_edges[-1]
            observed_distance = _interpolate_table(self.fiducial_distances, z_min, z_max, redshift)
            equatorial = rotate_components(self.placement.rotation.T, (x, y, z))
            return [axis * (observed_distance / distance) for axis in equatorial], observed_distance

        # All rows are transformed without derivatives, and only the selected rows with them.
        def locate_all_rows() -> tuple[Array, ...]:
            components, distances = jax.lax.stop_gradient(
                transform_rows(box.positions, box.velocities)
            )
            is_excluded = box.is_padding | (distances < 0)
            shell = self.shells.shell_of(jnp.where(is_excluded, jnp.nan, distances**2))
            is_inside = shell < len(self.shells.volumes)
            return shell, *(jnp.where(is_inside, axis, jnp.nan) for axis in components), distances

        shell, *components, distances = materialize(locate_all_rows)
        is_finite = jnp.all(jnp.isfinite(weights) & (jnp.isfinite(distances) | (weights == 0)))
        completeness = self.lookup(jnp.stack(components, axis=1)).astype(weights.dtype)
        draws = materialize(lambda: sample_uniform_by_position(seed ^ box.seed, box.positions))
        scaled_draws = jnp.where(completeness > 0, draws / completeness, 1)
        target = self.number_density
        thresholds, densities = self.shells.shares_kept(shell, weights, scaled_draws, target)

        def find_candidates() -> Array:
            probabilities = jax.lax.stop_gradient(take_rows(thresholds, shell)) * completeness
            return is_candidate(draws, probabilities) & ((weights != 0) | (draws <= probabilities))

        capacity = min(self.capacity or box.capacity, box.capacity)
        rows, row_count = find_nonzero_indices(materialize(find_candidates), capacity)
        is_used = jnp.arange(capacity) < row_count
        row_thresholds = take_rows(thresholds, take_rows(shell, rows))
        probabilities = row_thresholds * take_rows(completeness, rows)
        selected_weights = take_rows(weights, rows) * sample_bernoulli_with_gradient(
            take_rows(draws, rows), probabilities, is_used
        )
        # Padding repeats row 0, which may be NaN; that must not propagate to the gradients.
        phase_space = [
            jnp.where(is_used[:, None], take_rows(jnp.asarray(values, float), rows), 0)
            for values in (box.positions, box.velocities)
        ]
        positions = jnp.stack(materialize(lambda: transform_rows(*phase_space)[0]), axis=1)
        positions = jnp.where(is_used[:, None], positions, jnp.nan)

        has_target_density = jnp.array(True) if target is None else (densities >= target).all()
        is_within_capacity = row_count <= capacity
        is_valid = (required_scale <= 1) & is_within_capacity & is_finite
        is_valid &= has_target_density | self.allow_fewer
        diagnostics = CutSkyDiagnostics(
            required_scale, densities, has_target_density, is_within_capacity, is_finite
        )
        return Catalog(positions, fill_nan_if_invalid(is_valid, selected_weights)), diagnostics


def _interpolate_table(
    table: AnyArray, start: float | Array, stop: float | Array, x: Array
) -> Array:
    """Interpolate linearly in a table whose nodes are uniform from `start` to `stop`."""
    return interpolate_uniform(table, np.linspace(0, 1, _TABLE_SIZE), (x - start) / (stop - start))
