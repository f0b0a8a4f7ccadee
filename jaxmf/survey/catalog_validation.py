"""Checks that a catalogue fills the survey in which it is measured.

Wrong units, a wrong mask or a wrong redshift range would otherwise give plausible curves.
"""

from collections.abc import Sequence

import numpy as np

from jaxmf.fields import Catalog
from jaxmf.survey.cap_volume import CapVolume
from jaxmf.survey.masks import AbstractMask
from jaxmf.survey.selection import Selection
from jaxmf.survey.sky import SkyCatalog, direction

# An empty part of the volume is significant if this many galaxies are expected in it.
_MIN_EXPECTED_COUNT = 100
_MAX_DENSITY_RATIO = 2
_MAX_SAMPLED_NODES = 200_000
_FOOTPRINT_ADVICE = "check that it fills the footprint, or choose a part of that with --ra-range"


def require_mostly_inside_mask(
    sky: SkyCatalog, z_range: Sequence[float], mask: AbstractMask, limits: AbstractMask | None
) -> None:
    """Raise `ValueError` if `mask` misses most galaxies within `z_range` and `limits`."""
    ra, dec, z = map(np.asarray, sky[:3])
    rows = (z > z_range[0]) & (z < z_range[1]) & (sky.weights != 0)
    vectors = direction(ra[rows], dec[rows])
    if limits is not None:
        vectors = vectors[limits.towards(vectors) > 0]
    if (inside_fraction := np.mean(mask.towards(vectors) > 0)) < 0.5:
        raise ValueError(
            f"only {inside_fraction:.0%} of its galaxies lie inside the mask; check the mask, and "
            "that ra and dec are equatorial degrees, or choose a part of the sky with --ra-range"
        )


def require_most_area(area: float, mask_area: float) -> None:
    """Raise `ValueError` if a completeness cut and vetoes leave under half of `mask_area`."""
    if area < 0.5 * mask_area:
        raise ValueError(
            f"--min-completeness and --veto keep only {area / mask_area:.0%} of the mask's area; "
            "lower the cut, and check that each veto marks the sky to leave out"
        )


def _require_most_volume(selection: Selection) -> None:
    completeness = np.asarray(selection.completeness)
    weights = completeness if selection.sampled else completeness > 0
    if (valid_fraction := weights[np.asarray(selection.mask)].sum() / weights.sum()) < 0.5:
        raise ValueError(
            f"--cut {selection.cut:g} loses most of the volume: it keeps {valid_fraction:.0%}; "
            "lower it" + (", or leave out --absolute-cut" if selection.absolute_cut else "")
        )


def _build_coarse_selection(volume: CapVolume) -> Selection:
    """Build a selection that only checks catalogues, and that sparse randoms can fill."""
    fraction = 1e-5 if volume.randoms is None else max(10 / volume.randoms.capacity, 1e-5)
    radius = float(np.cbrt(volume.bounding_volume * fraction))
    return volume.build_contrast(radius, cell_size=radius / 2.1)


class CoverageValidator:
    """Compares where galaxies are with where a cap's selection function expects them.

    It reuses a selection that a statistic has built, and first checks that one's cut.
    """

    def __init__(self, volume: CapVolume):
        if (selection := next(iter(volume.selections.values()), None)) is not None:
            _require_most_volume(selection)
        selection = selection or _build_coarse_selection(volume)
        self.grid, self.response = selection.grid, np.asarray(selection.response)
        completeness = np.asarray(selection.completeness).ravel()
        nodes = np.flatnonzero(completeness)
        if len(nodes) > _MAX_SAMPLED_NODES:
            nodes = np.random.default_rng(0).choice(nodes, _MAX_SAMPLED_NODES)
        indices = np.stack(np.unravel_index(nodes, self.grid.shape), axis=1)
        self.node_positions = np.asarray(self.grid.origin + indices * self.grid.cell_size)
        self.node_weights = weights = completeness[nodes] / completeness[nodes].sum(dtype=float)
        self.coordinates = _compute_coordinates(self.node_positions)
        self.terciles = {
            name: np.quantile(values, [1 / 3, 2 / 3], weights=weights, method="inverted_cdf")
            for name, values in self.coordinates.items()
        }
        self.median_response = np.median(self.response.ravel()[nodes])
        # A node represents its cell, and painting spreads randoms beyond the survey's edge.
        self.edge_tolerance = (2 if selection.sampled else 0.5) * self.grid.cell_size.max()

    def validate(self, catalog: Catalog) -> None:
        """Raise `ValueError` if `catalog` leaves part of the survey empty, or lies outside it."""
        has_weight = np.asarray(catalog.weights) != 0
        if has_weight.sum() < 2 * _MIN_EXPECTED_COUNT:
            return
        positions = np.asarray(catalog.positions)[has_weight]
        self._validate_support(positions)
        for name, values in _compute_coordinates(positions).items():
            self._validate_profile(name, values, np.asarray(catalog.weights)[has_weight])
        self._validate_sky(positions)

    def _validate_support(self, positions: np.ndarray) -> None:
        nearest = np.rint((positions - self.grid.origin) / self.grid.cell_size).astype(int)
        response = self.response.ravel()[np.ravel_multi_index(nearest.T, self.grid.shape, "clip")]
        if (fraction := np.mean(response < 0.02 * self.median_response)) > 0.02:
            raise ValueError(f"{fraction:.0%} of its galaxies lie where the selection expects none")

    def _validate_profile(self, name: str, values: np.ndarray, weights: np.ndarray) -> None:
        advice = _FOOTPRINT_ADVICE
        if name == "distance":
            advice = "narrow the redshift range, or give randoms that follow n(z)"
        counts = np.bincount(np.digitize(values, self.terciles[name]), weights, minlength=3)
        if counts.max() > _MAX_DENSITY_RATIO * counts.min():
            raise ValueError(
                "its density is {:.2f}, {:.2f} and {:.2f} times".format(*3 * counts / counts.sum())
                + f" the expected one in thirds of the survey by {name}; {advice}"
            )
        nodes, tolerance = self.coordinates[name], self.edge_tolerance
        is_empty = (nodes < values.min() - tolerance) | (nodes > values.max() + tolerance)
        if (fraction := self.node_weights @ is_empty) > max(
            0.01, _MIN_EXPECTED_COUNT / len(values)
        ):
            raise ValueError(f"it stops short of {fraction:.0%} of the survey by {name}; {advice}")

    def _validate_sky(self, positions: np.ndarray) -> None:
        import healpy

        point_sets = self.node_positions, positions
        for nside in 2 ** np.arange(7):
            pixels = (healpy.vec2pix(nside, *points.T) for points in point_sets)
            fractions, counts = (
                np.bincount(pixel, weights, minlength=12 * nside**2)
                for pixel, weights in zip(pixels, (self.node_weights, None), strict=True)
            )
            is_significant = fractions * min(map(len, point_sets)) > _MIN_EXPECTED_COUNT
            is_empty = is_significant & (counts < 0.02 * fractions * len(positions))
            if fractions[is_empty].sum() > 0.01:
                ra, dec = healpy.pix2ang(nside, is_empty.argmax(), lonlat=True)
                raise ValueError(
                    f"it leaves at least {fractions[is_empty].sum():.0%} of the sky empty, as near "
                    f"ra = {ra:.0f}, dec = {dec:.0f}; {_FOOTPRINT_ADVICE}"
                )


def _compute_coordinates(positions: np.ndarray) -> dict[str, np.ndarray]:
    distances = np.linalg.norm(positions, axis=1)
    return {"distance": distances, **dict(zip("xyz", positions.T, strict=True))}
