"""The geometry of a survey: its caps, and how a periodic box is observed through them."""

from collections.abc import Sequence
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    as_parameter,
    fill_nan_if_invalid,
    is_concretely_false,
    is_traced,
)
from jaxmf._backend.random import as_key, derive_seeds
from jaxmf.cosmology import Cosmology
from jaxmf.fields import Catalog, Snapshot
from jaxmf.fields.catalog import validate_in_box
from jaxmf.statistics.batch import Observation
from jaxmf.survey.cap_volume import CapVolume
from jaxmf.survey.cuboid import DEFAULT_LATTICE, Cuboid, as_lattice
from jaxmf.survey.cut_sky import CutSkyDiagnostics, CutSkyTransform
from jaxmf.survey.geometry import AbstractGeometry, compact_rows
from jaxmf.survey.radial import RedshiftShells
from jaxmf.survey.separation import find_cap_offsets
from jaxmf.survey.sky import SkyCatalog

MAX_ROTATIONS = 3
_MIN_Z_OVERLAP = 0.8  # of the caps' redshift ranges, as a fraction of their union
_Z_TOLERANCE = 0.05  # times 1 + z, by which a snapshot may lie outside the redshift range


class SkyGeometry(AbstractGeometry):
    """The caps of one redshift bin. The options are those of `Survey`.

    With ``lattice=None`` it only selects galaxies on the sky, and takes no time to build.
    """

    volumes: tuple[CapVolume, ...] = eqx.field(static=True)
    weights: Float[AnyArray, " volumes"]  # the caps' areas in deg^2
    transforms: tuple[CutSkyTransform, ...]
    offsets: Float[AnyArray, "volumes 3"] | None  # as `find_cap_offsets` returns them
    shells: tuple[RedshiftShells, ...]  # in which galaxies on the sky are downsampled, if they are
    allow_fewer: bool = eqx.field(static=True)

    def __init__(
        self,
        volumes: Sequence[CapVolume],
        *,
        lattice: ArrayLike | None = DEFAULT_LATTICE,
        margin: float = 30.0,
        shell_width: float = 0.002,
        redshift_space: bool = True,
        allow_fewer: bool = False,
    ):
        regions, number_density = [each.region for each in volumes], volumes[0].number_density
        lows, highs = np.transpose([region.z_range for region in regions])
        if highs.min() - lows.max() < _MIN_Z_OVERLAP * (highs.max() - lows.min()):
            raise ValueError(
                "regions are caps, whose data vectors are averaged, but their z_range differ: "
                f"{[region.z_range for region in regions]}; build a Survey for each redshift "
                "bin, and concatenate their data vectors"
            )
        self.volumes, self.allow_fewer = tuple(volumes), bool(allow_fewer)
        self.weights = np.array([region.area for region in regions])
        if lattice is None:
            self.transforms, self.offsets = (), None
            self.shells = tuple(RedshiftShells(r, shell_width) for r in regions if number_density)
            return
        build_transform = partial(
            CutSkyTransform,
            number_density=number_density,
            shell_width=shell_width,
            lattice=as_lattice(lattice),
            margin=float(as_parameter(margin, "margin", 0, 1e3)),
            redshift_space=redshift_space,
            allow_fewer=allow_fewer,
        )
        # On the device, or every call would copy the tables there again.
        self.transforms = jax.device_put(tuple(map(build_transform, regions)))
        self.shells = tuple(each.shells for each in self.transforms if number_density)
        self.offsets = find_cap_offsets(tuple(regions), self.transforms)

    def observe_box(self, box: Snapshot, rotation: int) -> Observation:
        caps = range(len(self.volumes))
        return tuple(compact_rows(self.observe_cap(box, None, cap, rotation)[0]) for cap in caps)

    def observe_cap(
        self, box: object, key: ArrayLike | None, cap: int, rotation: int
    ) -> tuple[Catalog, CutSkyDiagnostics]:
        """Return one cap's galaxies, with the rows of weight 0 that a gradient needs."""
        if cap not in range(len(self.volumes)) or rotation not in range(MAX_ROTATIONS):
            raise ValueError(
                f"cap must be below {len(self.volumes)}, and rotation below {MAX_ROTATIONS}; got "
                f"cap={cap}, rotation={rotation}"
            )
        snapshot, seed = self.validate_box(box), self.derive_seeds(key)[cap, rotation]
        result = self.transform_box(snapshot, seed, cap, np.array(rotation, np.int32))
        self.raise_errors(cap, snapshot, result[1])
        return result

    def transform_box(
        self, box: Snapshot, seed: UInt32[Array, "2"], cap: int, rotation: Int[AnyArray, ""]
    ) -> tuple[Catalog, CutSkyDiagnostics]:
        """Do the traceable part of `observe_cap`. After an error, the weights are NaN."""
        offset = self.offsets[cap] if cap and self.offsets is not None else None
        return _transform_box(self.transforms[cap], offset, box, seed, rotation)

    def select(self, source: SkyCatalog, key: ArrayLike | None, cap: int) -> Catalog:
        volume = self.volumes[cap]
        return self.downsample(volume.region.select(source, checks=volume.checks), key, cap)

    def downsample(self, catalog: Catalog, key: ArrayLike | None, cap: int) -> Catalog:
        """Set weights to 0, so that each redshift shell of a cap has its number density."""
        number_density = (self.transforms or self.volumes)[cap].number_density
        if not self.shells or number_density is None:
            return catalog
        key = jax.random.split(_get_key(key), len(self.volumes))[cap]
        return self.shells[cap].thin(catalog, number_density, key, allow_fewer=self.allow_fewer)

    def get_filled_volume(self, volume: CapVolume) -> float:
        """Return the cap's volume times its mean completeness, or 0 if it is not downsampled."""
        return float(self.shells[self.volumes.index(volume)].volumes.sum()) if self.shells else 0.0

    def compute_box_size_needed(self, cosmology: Cosmology) -> Float[Array, " caps"]:
        """Return the side of the smallest cubic box that contains each cap, in Mpc/h."""
        return _compute_box_size_needed(self.transforms, cosmology)

    def derive_seeds(self, key: ArrayLike | None) -> UInt32[Array, "caps 3 2"]:
        """Return the seed of the downsampling for each cap and rotation."""
        seeds = derive_seeds(_get_key(key), MAX_ROTATIONS * len(self.volumes))
        return seeds.reshape(-1, MAX_ROTATIONS, 2)

    def validate_box(self, box: object) -> Snapshot:
        """Return the box, padded. Its weights are NaN if a check fails on traced values."""
        if not isinstance(box, Snapshot):
            raise TypeError(
                "pass populate's Galaxies or a Snapshot; for the sky, use Survey.measure"
            )
        if box.distorted:
            raise ValueError("the survey applies its own distortions; populate the box with no los")
        if box.weights.ndim != 1:
            raise ValueError("this is a batch of boxes; use jax.vmap")
        weights = validate_in_box(box, box.box_size).weights
        if box.z is not None:
            z = jax.lax.stop_gradient(box.z) if is_traced(box.z) else np.asarray(box.z)
            low, high = self.volumes[0].region.z_range
            tolerance = _Z_TOLERANCE * (1 + z)
            if is_concretely_false(is_in_range := (z > low - tolerance) & (z < high + tolerance)):
                raise ValueError(
                    f"the box is at z = {float(z):g}, but the survey covers {low:g} < z < "
                    f"{high:g}; use halos at the survey's redshift"
                )
            if is_traced(is_in_range):
                weights = fill_nan_if_invalid(is_in_range, jnp.asarray(weights))
        result = eqx.tree_at(lambda box: box.weights, box, weights)
        return result if is_traced(result) else result.padded()

    def raise_errors(self, cap: int, box: Snapshot, diagnostics: CutSkyDiagnostics) -> None:
        """Raise the error that made a cap's weights NaN, unless `diagnostics` are traced."""
        if is_traced(diagnostics := jax.lax.stop_gradient(diagnostics)):
            return
        transform, diagnostics = self.transforms[cap], jax.device_get(diagnostics)
        if not diagnostics.is_finite.all():
            raise ValueError("a galaxy has a NaN or infinite position, velocity or weight")
        if not (factor := diagnostics.required_scale.max()) <= 1:
            sides = np.asarray(jax.lax.stop_gradient(box.box_size))
            size = " x ".join(f"{side:,.0f}" for side in np.unique(np.ceil(factor * sides)))
            raise ValueError(
                f"cap {cap} does not fit in this box without using some volume twice; it needs "
                f"one of {size} Mpc/h, or another lattice"
            )
        if transform.number_density is not None and not self.allow_fewer:
            densities = diagnostics.densities.reshape(-1, len(transform.shells.volumes))
            transform.shells.require_density(densities.min(axis=0), transform.number_density)
        if not diagnostics.is_within_capacity.all():
            raise ValueError(
                f"cap {cap} selects more rows than its capacity of {transform.capacity}, because "
                "too many rows of the box have little or no weight; remove those whose weight is 0"
            )


def _get_key(key: ArrayLike | None) -> PRNGKeyArray:
    return jax.random.key(0) if key is None else as_key(key)


@jax.jit
def _transform_box(
    transform: CutSkyTransform, offset: Array | None, box: Snapshot, seed: Array, rotation: Array
) -> tuple[Catalog, CutSkyDiagnostics]:
    if offset is not None:
        axes = Cuboid(1.0, transform.lattice, rotation).axes
        shift = (offset[:, None] * axes).sum(axis=0) * box.box_size
        box = eqx.tree_at(lambda box: box.origin, box, box.origin + shift)
    return transform(box, seed, rotation)


@jax.jit
def _compute_box_size_needed(
    transforms: tuple[CutSkyTransform, ...], cosmology: Cosmology
) -> Array:
    cuboid = Cuboid(1.0, transforms[0].lattice)
    return jnp.stack([each.compute_observer_position(cosmology, cuboid)[1] for each in transforms])
