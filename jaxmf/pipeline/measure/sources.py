"""The geometry that the settings describe, and how its catalogues are read."""

import os
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import numpy as np

from jaxmf._backend.arrays import as_triple, round_up_capacity
from jaxmf._backend.errors import add_context_to_errors
from jaxmf.cosmology import abacus
from jaxmf.fields import Catalog, read_catalog
from jaxmf.fields.files import read_mock_attributes
from jaxmf.fields.line_of_sight import resolve_los
from jaxmf.pipeline.engine.store import derive_prng_key
from jaxmf.pipeline.measure.settings import NO_GEOMETRY, MeasureSettings
from jaxmf.statistics.options import AbstractOptions
from jaxmf.statistics.volume import PeriodicVolume
from jaxmf.survey import Region, catalog_validation, read_mask, read_sky_catalog
from jaxmf.survey.cap_volume import CapVolume, build_footprint
from jaxmf.survey.geometry import BoxGeometry
from jaxmf.survey.sky_geometry import SkyGeometry

_DOWNSAMPLING_LABELS = "thinning", [0, 100_000]  # those of `jaxmf run`'s [data] by default


class BoxSource:
    """Periodic boxes. Unless the settings give their size, the first file must."""

    def __init__(
        self, settings: MeasureSettings, options: Collection[AbstractOptions], first_path: Any
    ):
        self.settings, self.uses_los = settings, any(each.depends_on_los for each in options)
        if (
            box_size := settings.box_size or read_mock_attributes(first_path).get("box_size")
        ) is None:
            raise ValueError(NO_GEOMETRY)
        volume = PeriodicVolume(
            as_triple(np.squeeze(box_size), "--box-size"),
            number_density=settings.number_density,
            los=settings.los,
            grid_shape=settings.grid_shape and np.squeeze(settings.grid_shape),
            allow_coarse=not settings.checks,
        )
        self.geometry = BoxGeometry(volume)
        self.details: dict[str, Any] = {"volume": volume.comoving_volume}
        self.details["box_size"] = np.asarray(box_size).tolist()
        for each in options:
            each.validate(volume)

    def read(self, path: str | os.PathLike) -> Catalog:
        """Read one box of galaxies."""
        settings, los = self.settings, None
        sides = self.geometry.volumes[0].box_size if settings.checks else None
        box = read_catalog(path, columns=settings.columns, weight=settings.weight, box_size=sides)
        with add_context_to_errors(path):
            if self.uses_los:
                los = resolve_los(settings.los, box.los)
                axes = {los, *self.details.get("los", los).split(",")}
                self.details["los"] = ",".join(sorted(axes))
            catalog = Catalog(box.positions, box.weights, los=los)
            catalog = self.geometry.select(catalog, derive_prng_key(*_DOWNSAMPLING_LABELS), 0)
            self.geometry.require_density((catalog,))
        return catalog


class SurveySource:
    """Catalogues on the sky that share one selection function."""

    def __init__(self, settings: MeasureSettings, options: Collection[AbstractOptions]):
        self.settings = settings
        self.mask = mask = build_footprint(read_mask(settings.mask) if settings.mask else None)
        vetoes, limits = (
            list(map(read_mask, settings.veto)),
            (settings.ra_range, settings.dec_range),
        )
        with add_context_to_errors(settings.mask) if settings.mask else nullcontext():
            footprint = build_footprint(mask, vetoes, settings.min_completeness, *limits)
            area = footprint.area()
        self.limits = build_footprint(None, (), 0.0, *limits) if any(limits) else None
        self.region = Region(
            settings.z_range or (), footprint, cosmology=abacus(settings.cosmology)
        )
        if settings.checks and (vetoes or settings.min_completeness):
            catalog_validation.require_most_area(
                area, build_footprint(mask, (), 0.0, *limits).area()
            )
        parameters = {n: float(v) for n, v in vars(self.region.cosmology).items() if v is not None}
        self._details: dict[str, Any] = {"cosmological_parameters": parameters}
        self._details |= {"area": area} if settings.mask or not settings.randoms else {}
        self.volume = CapVolume(
            self.region,
            number_density=settings.number_density,
            randoms=self._select(settings.randoms, settings.randoms_weight),
            allow_coarse=not settings.checks,
            checks=settings.checks,
        )
        self.geometry = SkyGeometry([self.volume], lattice=None, allow_fewer=True)
        for each in options:
            each.validate(self.volume)
        self.validator = (
            catalog_validation.CoverageValidator(self.volume) if settings.checks else None
        )

    @property
    def details(self) -> dict[str, Any]:
        """What the result records of the survey."""
        counts = [randoms.capacity for randoms in self.volume.used_randoms.values()]
        return self._details | ({"randoms_count": max(counts)} if counts else {})

    def read(self, path: str | os.PathLike) -> Catalog:
        """Read the galaxies of one file that lie inside the survey."""
        catalog = self._select(path, self.settings.weight)
        with add_context_to_errors(path):
            catalog = self.geometry.downsample(catalog, derive_prng_key(*_DOWNSAMPLING_LABELS), 0)
            self.geometry.require_density((catalog,))
            if self.validator:
                self.validator.validate(catalog)
        if self.volume.number_density is None:
            # It sets the number of randoms. Rounded, so that similar catalogues get the same ones.
            self.volume.number_density = round_up_capacity(catalog.capacity) / self.region.volume
        return catalog

    def _select(self, path: str | os.PathLike | None, weight: str | None) -> Any:
        if path is None:
            return None
        sky = read_sky_catalog(path, columns=self.settings.columns, weight=weight)
        with add_context_to_errors(path):
            catalog = self.region.select(sky, checks=self.settings.checks)
            if self.settings.checks:
                limits = self.region.z_range, self.mask, self.limits
                catalog_validation.require_mostly_inside_mask(sky, *limits)
        return catalog
