"""A survey, prepared once to turn boxes of galaxies, and the real ones, into data vectors."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    Scalar,
    as_floats,
    as_parameter,
    is_concretely_false,
    is_traced,
)
from jaxmf.cosmology import Cosmology
from jaxmf.fields import Catalog, Snapshot
from jaxmf.statistics import (
    AbstractStatistic,
    Curve,
    CutStatistic,
    JointStatistic,
    effective_volume,
)
from jaxmf.statistics.correlation.options import CorrelationOptions
from jaxmf.statistics.curves import ScaleCuts
from jaxmf.statistics.custom import CustomOptions
from jaxmf.statistics.minkowski.options import MinkowskiOptions
from jaxmf.statistics.minkowski.statistic import Thresholds, as_radii, as_threshold_grids
from jaxmf.statistics.options import AbstractOptions
from jaxmf.survey.cap_volume import CapVolume
from jaxmf.survey.cuboid import DEFAULT_LATTICE
from jaxmf.survey.cut_sky import CutSkyDiagnostics, CutSkyTransform
from jaxmf.survey.measurement import MeasurementModel
from jaxmf.survey.region import Region
from jaxmf.survey.sky import SkyCatalog
from jaxmf.survey.sky_geometry import MAX_ROTATIONS, SkyGeometry


class Survey(AbstractStatistic):
    """The forward model of arXiv:2501.01698, for any masks, redshifts and statistics.

    A box is remapped to a cuboid, each cap is cut from it in the box's own cosmology, and the
    galaxies are put back at their redshifts in the regions' cosmology. They are downsampled and
    measured. The data vector is the mean over the caps, weighted by area.

    Parameters
    ----------
    regions
        One `Region` for each cap, all of one redshift bin. Each takes its own part of the box.
    thresholds
        As for `MinkowskiStatistic`; None for no Minkowski functionals.
    number_density
        Each redshift shell is downsampled to this, in (h/Mpc)^3. None keeps all galaxies.
    radius
        The smoothing radius in Mpc/h, or a list of radii, which share one painting.
    cell_size
        Of the functionals' grid, in Mpc/h. By default the smallest radius is 2.7 cells.
    unit, softness
        As for `MinkowskiStatistic`.
    selection
        Options of `Selection`. arXiv:2501.01698 has ``{"divide": False, "absolute_cut": True}``.
    correlation
        Options of `CorrelationStatistic`, or False for no xi. Its method is "fast" by default,
        where that applies.
    statistics
        Further statistics, which follow those two in the data vector. Each is a statistic, a
        function that builds one from a cap's `AbstractVolume`, or `statistics.PowerOptions`.
    scale_cuts
        The scales to keep, as for `CutStatistic`, such as ``{"s": (20, 150)}``.
    randoms_density
        For xi and P(k), in (h/Mpc)^3; by default ten times `number_density`.
    rotations
        The number of rotations of the box to average, from 1 to 3. More than one lowers the noise
        of a training mock, but no longer scatters like a survey, so never use it for a covariance.
    lattice
        As for `Cuboid`.
    margin
        The farthest that a velocity can move a galaxy, in Mpc/h. The cuboid must have this room.
    shell_width
        The width in redshift of the shells that are downsampled.
    redshift_space
        Whether velocities shift the redshifts.
    allow_fewer
        Whether a shell with too few galaxies keeps them all. By default that is an error.
    """

    model: MeasurementModel
    scale_cut: CutStatistic | None
    rotations: int = eqx.field(static=True)

    def __init__(
        self,
        regions: Region | Sequence[Region],
        thresholds: Thresholds | None,
        *,
        number_density: float | None,
        radius: ArrayLike = 15.0,
        cell_size: ArrayLike | None = None,
        unit: str = "delta",
        softness: Scalar = 0.0,
        selection: Mapping[str, Any] | None = None,
        correlation: Mapping[str, Any] | bool = True,
        statistics: Sequence[Any] = (),
        scale_cuts: ScaleCuts | None = None,
        randoms_density: float | None = None,
        rotations: int = 1,
        lattice: ArrayLike = DEFAULT_LATTICE,
        margin: float = 30.0,
        shell_width: float = 0.002,
        redshift_space: bool = True,
        allow_fewer: bool = False,
    ):
        regions = (regions,) if isinstance(regions, Region) else tuple(regions)
        if not regions or not all(isinstance(region, Region) for region in regions):
            raise TypeError("regions must be a Region for each cap")
        if rotations not in range(1, MAX_ROTATIONS + 1):
            raise ValueError(f"rotations must be 1, 2 or 3, not {rotations}")
        if number_density is not None:
            number_density = float(as_parameter(number_density, "number_density", 1e-12, 1e3))

        field_options, options = dict(selection or {}), []
        volume_options: dict[str, Any] = {"number_density": number_density}
        volume_options["randoms_density"] = randoms_density
        for key in {"allow_coarse", "checks"}.intersection(field_options):
            volume_options[key] = field_options.pop(key)
        if thresholds is not None:
            field_options |= {"cell_size": cell_size, "unit": unit, "softness": softness}
            options.append(_build_minkowski_options(thresholds, radius, field_options))
        if correlation is not False:
            table = {} if correlation is True else correlation
            options.append(CorrelationOptions(**_convert_arrays(table)))
        options += map(_as_options, statistics)
        if not options:
            raise ValueError("there is nothing to measure: give thresholds, or allow correlation")

        geometry = SkyGeometry(
            [CapVolume(region, seed=cap, **volume_options) for cap, region in enumerate(regions)],
            lattice=lattice,
            margin=margin,
            shell_width=shell_width,
            redshift_space=redshift_space,
            allow_fewer=allow_fewer,
        )
        self.model, self.rotations = MeasurementModel(geometry, options), rotations
        self.scale_cut = CutStatistic(self.statistics[0], **scale_cuts) if scale_cuts else None

    def __call__(self, catalog: Any, key: ArrayLike | None = None) -> Float[Array, " n"]:
        """Measure the data vector of a box.

        Parameters
        ----------
        catalog
            `Galaxies` in real space, or a `Snapshot`.
        key
            It selects the galaxies that downsampling removes. It may be left out, because the
            selection also depends on each one's position, and on the key that populated the box.
        """
        return self.with_reached_density(catalog, key)[0]

    def with_reached_density(
        self, box: Any, key: ArrayLike | None = None
    ) -> tuple[Float[Array, " entries"], Bool[Array, ""]]:
        """Return a box's data vector, and whether every shell had enough galaxies.

        The flag can be false only with `allow_fewer`.

        Parameters
        ----------
        box, key
            As for a call.
        """
        box, caps = self._geometry.validate_box(box), range(len(self.regions))
        if self.on_host and not is_traced(box, key):
            vector, diagnostics = self._measure_eagerly(box, key)
        else:
            vector, diagnostics = _measure_box(self, box, self._geometry.derive_seeds(key))
            for cap in caps:
                self._geometry.raise_errors(cap, box, diagnostics[cap])
            if is_concretely_false(~jnp.isnan(jax.lax.stop_gradient(vector)).any()):
                self._measure_eagerly(box, key)  # which raises the cause
        return self._apply_cuts(vector), jnp.array(
            [each.has_target_density for each in diagnostics]
        ).all()

    def _measure_eagerly(
        self, box: Snapshot, key: ArrayLike | None
    ) -> tuple[Array, Sequence[CutSkyDiagnostics]]:
        vectors, diagnostics = [], []
        for rotation in range(self.rotations):
            caps = range(len(self.regions))
            results = [self._geometry.observe_cap(box, key, cap, rotation) for cap in caps]
            vectors.append(self.model.measure(tuple(catalog for catalog, _ in results)))
            diagnostics += [each for _, each in results]
        return jnp.mean(jnp.stack(vectors), axis=0), diagnostics

    def observe(
        self, box: Any, key: ArrayLike | None = None, *, cap: int = 0, rotation: int = 0
    ) -> Catalog:
        """Return the mock of one cap that enters the data vector, with rows of weight 0.

        Parameters
        ----------
        box, key
            As for a call.
        cap
            The index of the region.
        rotation
            The rotation of the box: 0, 1 or 2.
        """
        return self._geometry.observe_cap(box, key, cap, rotation)[0]

    def measure(
        self, galaxies: SkyCatalog | Sequence[SkyCatalog], key: ArrayLike | None = None
    ) -> Float[Array, " entries"]:
        """Measure the data vector of galaxies on the sky, downsampled as those of a box are.

        Parameters
        ----------
        galaxies
            One catalogue that contains all caps, or a list with one for each.
        key
            It selects the galaxies that downsampling removes.
        """
        skies = [galaxies] * len(self.regions) if isinstance(galaxies, SkyCatalog) else galaxies
        if len(skies) != len(self.regions) or not all(isinstance(s, SkyCatalog) for s in skies):
            raise TypeError(f"give one SkyCatalog, or a list of {len(self.regions)}")
        observation = tuple(self.select(sky, key, cap=cap) for cap, sky in enumerate(skies))
        return self._apply_cuts(self.model.measure(observation))

    def select(self, sky: SkyCatalog, key: ArrayLike | None = None, *, cap: int = 0) -> Catalog:
        """Return the galaxies of one cap that enter `measure`, with rows of weight 0.

        Parameters
        ----------
        sky, key
            As for `measure`.
        cap
            The index of the region.
        """
        return self._geometry.select(sky, key, cap)

    def average(self, vectors: Sequence[AnyArray]) -> Float[Array, " entries"]:
        """Average data vectors, weighted by the caps' areas.

        Parameters
        ----------
        vectors
            One for each cap.
        """
        return self.model.average(vectors)

    def box_size_needed(self, cosmology: Cosmology) -> Float[Array, " caps"]:
        """Return the side of the smallest cubic box that contains each cap, in Mpc/h.

        Parameters
        ----------
        cosmology
            That of the box.
        """
        return self._geometry.compute_box_size_needed(cosmology)

    def effective_volume(self, power: float = 1e4) -> float:
        """Return the volume times ``(n P / (1 + n P))^2``, in (Mpc/h)^3.

        Parameters
        ----------
        power
            P, in (Mpc/h)^3.
        """
        if (density := self._geometry.volumes[0].number_density) is None:
            raise ValueError("this survey has no number_density; see statistics.effective_volume")
        compute = partial(effective_volume, number_density=[density], power=power)
        volumes = (compute(r.z_range, area=r.area, cosmology=r.cosmology) for r in self.regions)
        return sum(map(float, volumes))

    def _apply_cuts(self, vector: Array) -> Array:
        return vector if self.scale_cut is None else jnp.asarray(self.scale_cut.select(vector))

    @property
    def _geometry(self) -> SkyGeometry:
        assert isinstance(self.model.geometry, SkyGeometry)
        return self.model.geometry

    @property
    def regions(self) -> tuple[Region, ...]:
        """The caps."""
        return tuple(volume.region for volume in self._geometry.volumes)

    @property
    def areas(self) -> Float[AnyArray, " caps"]:
        """The area of each cap, in square degrees."""
        return self._geometry.weights

    @property
    def observers(self) -> tuple[CutSkyTransform, ...]:
        """Each cap's placement in the box, and its redshift shells."""
        return self._geometry.transforms

    @property
    def statistics(self) -> tuple[JointStatistic, ...]:
        """The statistics of each cap, before any scale cuts."""
        return self.model.statistics

    @property
    def volume(self) -> float:
        """The volume of all caps, in (Mpc/h)^3."""
        return sum(region.volume for region in self.regions)

    @property
    def labels(self) -> list[str]:
        return (self.scale_cut or self.statistics[0]).labels

    @property
    def method(self) -> str:
        return self.statistics[0].method

    @property
    def lengths(self) -> tuple[int, ...]:
        """The number of entries of each statistic."""
        return (self.scale_cut or self.statistics[0]).lengths

    @property
    def curves(self) -> list[Curve]:
        return (self.scale_cut or self.statistics[0]).curves

    @property
    def on_host(self) -> bool:
        return self.statistics[0].on_host


def _convert_arrays(table: Mapping[str, Any]) -> dict[str, Any]:
    """Convert arrays and tuples to lists, as options hold them."""
    is_array = (np.ndarray, np.generic, jax.Array, tuple, range)
    return {n: np.asarray(v).tolist() if isinstance(v, is_array) else v for n, v in table.items()}


def _build_minkowski_options(
    thresholds: Thresholds, radius: ArrayLike, table: dict[str, Any]
) -> AbstractOptions:
    radii = as_radii(radius)
    if table["cell_size"] is not None:
        table["cell_size"] = as_floats(table["cell_size"], "cell_size", "Mpc/h")
    grids = [grid.tolist() for grid in as_threshold_grids(thresholds, radii)]
    return MinkowskiOptions(radius=radii, thresholds=grids, **_convert_arrays(table))


def _as_options(statistic: object) -> AbstractOptions:
    if isinstance(statistic, AbstractOptions):
        return statistic
    return CustomOptions(load=lambda: statistic)


@eqx.filter_jit
def _measure_box(
    survey: Survey, box: Snapshot, seeds: Array
) -> tuple[Array, Sequence[CutSkyDiagnostics]]:
    def measure_rotation(cap: int, rotation: Array) -> tuple[Array, CutSkyDiagnostics]:
        seed = seeds[cap, rotation]
        galaxies, diagnostics = survey._geometry.transform_box(box, seed, cap, rotation)
        return survey.statistics[cap](galaxies), diagnostics

    def measure_cap(cap: int) -> tuple[Array, CutSkyDiagnostics]:
        # A gradient then holds the fields of one rotation at a time.
        measure = jax.checkpoint(partial(measure_rotation, cap), prevent_cse=False)
        vectors, diagnostics = jax.lax.map(measure, jnp.arange(survey.rotations, dtype=jnp.int32))
        return vectors.mean(axis=0), diagnostics

    vectors, diagnostics = zip(*map(measure_cap, range(len(survey.regions))), strict=True)
    return survey.average(vectors), diagnostics
