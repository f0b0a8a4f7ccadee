"""Picklable descriptions of a geometry and a measurement, which each process builds once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import PRNGKeyArray

from jaxmf._backend.errors import add_context_to_errors
from jaxmf.fields import read_catalog
from jaxmf.io.inputs import InputFile, verify_inputs
from jaxmf.mocks.halos.cosmologies import build_cosmology
from jaxmf.pipeline.analysis.schema import SurveySection
from jaxmf.pipeline.engine.store import Store, make_cache_key
from jaxmf.statistics.batch import Observation
from jaxmf.statistics.options import AbstractOptions
from jaxmf.statistics.volume import PeriodicVolume
from jaxmf.survey import Region, read_mask, read_sky_catalog
from jaxmf.survey.cap_volume import CapVolume, build_footprint
from jaxmf.survey.geometry import BoxGeometry, compact_rows
from jaxmf.survey.measurement import MeasurementModel
from jaxmf.survey.sky_geometry import SkyGeometry


@dataclasses.dataclass(frozen=True)
class _Request:
    key: str
    build: Callable[[], Any] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=16)
def _get_cached(request: _Request) -> Any:
    return request.build()


@dataclasses.dataclass(frozen=True)
class GeometrySpec:
    """A periodic box, or with `survey` the caps of a survey."""

    density: float
    fiducial: dict[str, float]
    box_size: float
    survey: SurveySection | None
    masks: list[list[InputFile | None]]  # of each cap: its own, and then the vetoes

    @property
    def identity(self) -> list[Any]:
        """All that it contributes to the names of entries."""
        if self.survey is None:
            return [self.density, self.fiducial, self.box_size]
        sky = self.survey.model_dump(exclude={"rotations", "caps"})
        limits = [[cap.ra_range, cap.dec_range] for cap in self.survey.caps]
        files = [[file and file.identity for file in cap] for cap in self.masks]
        return [self.density, self.fiducial, sky, limits, files]

    @property
    def box_density(self) -> float:
        """The density of a mock's box. A survey must still find enough in its sparsest shell."""
        return self.density * (self.survey.headroom if self.survey else 1)

    @property
    def distortions(self) -> dict[str, Any]:
        """The options of `populate` for redshift space. A survey applies its own distortions."""
        return {} if self.survey else {"los": "z", "fiducial": build_cosmology(self.fiducial)}

    def get_volumes(self, sides: Sequence[float] | None = None) -> list[Any]:
        """Return the caps; or the box, whose Alcock-Paczynski distortion may change its `sides`."""
        if self.survey is None:
            options: dict[str, Any] = {"undistorted_size": self.box_size, "allow_coarse": True}
            return [PeriodicVolume(sides or self.box_size, number_density=self.density, **options)]
        return _get_cached(_Request(make_cache_key("caps", self.identity), self._build_caps))

    def _build_caps(self) -> list[CapVolume]:
        assert self.survey is not None
        survey, cosmology, volumes = self.survey, build_cosmology(self.fiducial), []
        for index, (cap, files) in enumerate(zip(survey.caps, self.masks, strict=True)):
            with verify_inputs(files):  # The caps are cached under the files' identities.
                mask, *vetoes = (read_mask(file.path) if file else None for file in files)
            limits = survey.min_completeness, cap.ra_range, cap.dec_range
            footprint = build_footprint(mask, list(filter(None, vetoes)), *limits)
            region = Region(survey.z_range, footprint, cosmology=cosmology)
            # Data and mocks share the cells, and so the bias of coarse ones.
            volumes += [
                CapVolume(region, number_density=self.density, seed=index, allow_coarse=True)
            ]
        return volumes

    def get_geometry(self, sides: Sequence[float] | None = None) -> Any:
        """Return the geometry of `get_volumes`."""
        if self.survey is None:
            return BoxGeometry(*self.get_volumes(sides))
        options = self.survey.model_dump(include={"margin", "shell_width"})
        build = functools.partial(SkyGeometry, self.get_volumes(), allow_fewer=True, **options)
        return _get_cached(_Request(make_cache_key("geometry", self.identity), build))

    def read(
        self, files: Sequence[InputFile], weight: str | None, key: PRNGKeyArray
    ) -> Observation:
        """Read one file, or one for each cap, and downsample the galaxies as a mock's are."""
        geometry = self.get_geometry()
        if self.survey is None:
            box = read_catalog(files[0].path, weight=weight, box_size=self.box_size)
            return (geometry.select(box, key, 0),)
        skies, catalogs = [read_sky_catalog(file.path, weight=weight) for file in files], []
        for cap in range(len(self.masks)):
            with add_context_to_errors(files[cap % len(files)].path):
                catalogs.append(compact_rows(geometry.select(skies[cap % len(files)], key, cap)))
        return tuple(catalogs)


@dataclasses.dataclass(frozen=True)
class MeasurementSpec:
    """A geometry, statistics by name, and the entries of their calibrations."""

    geometry: GeometrySpec
    statistics: dict[str, AbstractOptions]
    calibrations: dict[str, str]

    @functools.cached_property
    def identities(self) -> dict[str, list[Any]]:
        """All that each statistic's data vector depends on, except for the galaxies."""
        volumes, identities = self.geometry.get_volumes(), {}
        for name, options in self.statistics.items():
            with add_context_to_errors(name):
                identity = options.identify(volumes, self.calibrations.get(name, ""))
            identities[name] = [self.geometry.identity, *identity]
        return identities

    def get_options(self, name: str, store: Store) -> AbstractOptions:
        """Return a statistic's options, completed by its calibration."""
        options, entry = self.statistics[name], self.calibrations.get(name)
        return options.with_calibration(store.read(entry)) if entry else options

    def get_model(
        self, names: Sequence[str], store: Store, sides: Sequence[float] | None = None
    ) -> MeasurementModel:
        """Return the statistics `names`, prepared for the geometry. A survey takes many seconds."""
        sides = None if self.geometry.survey else sides

        def build() -> MeasurementModel:
            options = [self.get_options(name, store) for name in names]
            return MeasurementModel(self.geometry.get_geometry(sides), options)

        key = make_cache_key("model", names, [self.identities[name] for name in names], sides)
        return _get_cached(_Request(key, build))
