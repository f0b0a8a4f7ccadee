"""The Minkowski functionals of a catalogue, as one data vector."""

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray, ArrayLike, Scalar, as_floats, is_traced
from jaxmf._backend.loops import vmap_in_groups
from jaxmf._backend.tuning import get_tuning
from jaxmf.fields import Catalog, paint
from jaxmf.fields.catalog import CatalogLike, as_catalog
from jaxmf.fields.contrast import AbstractContrast
from jaxmf.statistics.base import AbstractStatistic
from jaxmf.statistics.batch import measure_batch
from jaxmf.statistics.curves import Curve
from jaxmf.statistics.minkowski.functionals import as_softness, as_thresholds, minkowski_functionals
from jaxmf.statistics.minkowski.gaussian import Moments, gaussian_functionals
from jaxmf.statistics.minkowski.thresholds import (
    DEFAULT_THRESHOLD_COUNTS,
    choose_thresholds,
    thresholds_by_volume,
    thresholds_in_sigma,
    validate_fractions,
)

Unit = Literal["delta", "sigma", "volume"]
Thresholds: TypeAlias = ArrayLike | Mapping[Any, ArrayLike]
# The mean curves at these thresholds determine the others. They are densest around 0.
SCAN_THRESHOLDS = 0.1 * np.sinh(np.linspace(np.arcsinh(-100), np.arcsinh(3000), 1024))
_AXIS_LABELS = {"delta": r"$\delta$", "sigma": r"$\delta / \sigma$", "volume": "volume fraction"}


class MinkowskiStatistic(AbstractStatistic):
    """The functionals W0, W1, W2 and W3 of a catalogue, concatenated, for each smoothing radius.

    Parameters
    ----------
    geometry
        A `Box` or a `survey.Selection`.
    thresholds
        One list for all functionals, or four lists. With `radii`, they may also be a dictionary
        that has either for each radius, or four lists for each radius in turn.
    radii
        Several smoothing radii in Mpc/h, in place of the geometry's own. They share one painting.
    unit
        ``"delta"`` for the density contrast itself, ``"sigma"`` for each field's own standard
        deviation, or ``"volume"`` for the fraction of the volume above the threshold.
    softness
        As for `minkowski_functionals`, always in units of the density contrast.
    """

    geometries: tuple[AbstractContrast, ...]  # one for each radius
    thresholds: tuple[Float[AnyArray, " _thresholds"], ...]  # four for each radius
    softness: Float[AnyArray, ""] | None
    unit: str = eqx.field(static=True)
    has_common_thresholds: bool = eqx.field(static=True)  # for all functionals at each radius

    def __init__(
        self,
        geometry: AbstractContrast,
        thresholds: Thresholds,
        *,
        radii: ArrayLike | None = None,
        unit: str = "delta",
        softness: Scalar = 0.0,
    ):
        if unit not in get_args(Unit):
            raise ValueError(f"unit must be one of {', '.join(get_args(Unit))}, not {unit!r}")
        if not isinstance(geometry, AbstractContrast):
            raise TypeError("geometry must be a Box(grid, radius) or a survey.Selection")
        values = None if radii is None else as_radii(radii)
        self.geometries = (geometry,) if values is None else tuple(map(geometry.at_radius, values))
        self.unit, self.softness = unit, as_softness(softness)
        self.thresholds = grids = as_threshold_grids(thresholds, values)
        self.has_common_thresholds = not is_traced(grids) and all(
            grid.shape == grids[0].shape and np.array_equal(grid, grids[index - index % 4])
            for index, grid in enumerate(grids)
        )
        for grid in grids if unit == "volume" else ():
            validate_fractions(grid)

    @classmethod
    def from_mocks(
        cls,
        geometry: AbstractContrast,
        mocks: Iterable[CatalogLike],
        *,
        counts: Sequence[int] = DEFAULT_THRESHOLD_COUNTS,
        radii: ArrayLike | None = None,
        unit: str = "delta",
        softness: Scalar = 0.0,
    ) -> "MinkowskiStatistic":
        """Choose thresholds that span the mocks' mean curves, as arXiv:2501.01698 does.

        W0's run from a volume fraction of 0.99 to 0.01, and the others' between the outermost
        points where a curve is 1% of its peak. The curves are hard, whatever the `softness`.

        Parameters
        ----------
        geometry, radii, unit, softness
            As for the class.
        mocks
            Catalogues like those that will be measured.
        counts
            The number of thresholds for each of the four functionals.
        """
        if unit == "volume":
            raise ValueError("unit='volume' needs no mocks; pass the fractions as thresholds")
        scan = cls(geometry, SCAN_THRESHOLDS, radii=radii, unit=unit)
        mean_scan = measure_batch(scan, mocks).mean(axis=0, dtype=float)
        thresholds = choose_from_scan(mean_scan, counts)
        return cls(geometry, thresholds, radii=radii, unit=unit, softness=softness)

    @property
    def geometry(self) -> AbstractContrast:
        """The `Box` or `survey.Selection` at the first radius."""
        return self.geometries[0]

    def __call__(self, catalog: CatalogLike) -> Float[Array, " entries"]:
        catalog = as_catalog(catalog, box_size=self.geometry.grid.period)
        # Here if it can run on the host. Traced, it is faster in `_paint`, one group at a time.
        if self.geometry.grid.periodic and not is_traced(catalog):
            catalog = self.geometry.validate_catalog(catalog)
        if not is_traced(self, catalog):
            self.geometry.grid.require_memory(fields=3 + min(len(self.geometries), 2))
            vector = jax.block_until_ready(_measure_jitted(self, catalog.padded()))
            if is_traced(vector) or not np.isnan(np.asarray(vector)).any():
                return vector
        elif is_traced(jax.lax.stop_gradient((self, catalog))):  # and not only by an eager `grad`
            return _measure_in_groups_jitted((self, catalog))
        return _measure(self, catalog)  # eagerly, so that each step can raise its own error

    def validate_catalog(self, catalog: Catalog) -> Catalog:
        if not (catalog.checks and self.geometry.grid.periodic):
            return catalog
        box = self.geometry.validate_catalog(catalog.in_box(self.geometry.grid.period))
        return Catalog(box.positions, box.weights, los=catalog.los, checks=False)

    def of_field(self, contrast: ArrayLike) -> Float[Array, " entries"]:
        """Measure the data vector of a smoothed field. The statistic must have one radius.

        Parameters
        ----------
        contrast
            The density contrast on the geometry's grid.
        """
        if len(self.geometries) > 1:
            raise ValueError(f"one field cannot serve {len(self.geometries)} radii")
        return self._measure_field(0, contrast)

    def curves_at(
        self, contrast: ArrayLike, thresholds: Float[AnyArray, " thresholds"], radius_index: int = 0
    ) -> tuple[Float[AnyArray, " thresholds"], Float[Array, "thresholds 4"]]:
        """Return any thresholds as density contrasts, and all four functionals at each.

        Parameters
        ----------
        contrast
            The smoothed density contrast on the geometry's grid.
        thresholds
            In this statistic's `unit`.
        radius_index
            The index in `radii` of the radius whose valid nodes are used.
        """
        grid, mask = self.geometry.grid, self.geometries[radius_index].mask
        if self.unit != "delta":
            convert = thresholds_in_sigma if self.unit == "sigma" else thresholds_by_volume
            thresholds = convert(contrast, grid, thresholds, mask=mask)
        softness = 0.0 if self.softness is None else self.softness
        curves = minkowski_functionals(contrast, grid, thresholds, mask=mask, softness=softness)
        return thresholds, curves

    def _paint(self, catalog: Catalog) -> Float[Array, "x y z"]:
        geometry = self.geometry
        catalog = geometry.validate_catalog(as_catalog(catalog, box_size=geometry.grid.period))
        return paint(catalog, geometry.grid, scheme=geometry.scheme)

    def _measure_field(self, radius_index: int, contrast: ArrayLike) -> Float[Array, " entries"]:
        grids = self.thresholds[4 * radius_index : 4 * radius_index + 4]
        _, curves = self.curves_at(contrast, jnp.concatenate(grids), radius_index)
        orders = np.repeat(np.arange(4), list(map(len, grids)))
        return curves[np.arange(len(orders)), orders]

    def measure_details(self, catalog: Catalog) -> tuple[Float[AnyArray, " entries"], Any]:
        """Return the vector of `catalog`, and each radius's moments and Gaussian prediction."""
        if not self.has_common_thresholds:
            return self(catalog), []
        counts, details = self._paint(catalog), []
        for index, geometry in enumerate(self.geometries):
            field, thresholds = geometry.contrast(counts), self.thresholds[4 * index]
            contrasts, functionals = self.curves_at(field, thresholds, index)
            moments = Moments.from_field(field, geometry.grid, mask=geometry.mask)
            nu = contrasts / moments.sigma0
            if self.unit == "volume":
                nu = -jax.scipy.special.ndtri(jnp.clip(thresholds, 1e-7, 1 - 1e-7))
            curves = {"functionals": functionals, "gaussian": gaussian_functionals(nu, moments)}
            details.append(curves | vars(moments) | {"contrasts": contrasts})
        return jnp.concatenate([each["functionals"].T.ravel() for each in details]), details

    def summarize_details(self, details: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        grid, mask = self.geometry.grid, self.geometry.mask
        node_count = grid.size if mask is None else np.count_nonzero(mask)
        settings: dict[str, Any] = {"scheme": self.geometry.scheme, "unit": self.unit}
        settings["radius"] = np.squeeze(self._list_radii()).tolist()
        settings["softness"] = 0.0 if self.softness is None else float(self.softness)
        settings["volume"] = float(node_count * np.prod(grid.cell_size))
        settings["grid"] = {"shape": list(grid.shape), "periodic": grid.periodic}
        settings["grid"] |= {"cell_size": grid.cell_size.tolist(), "origin": grid.origin.tolist()}
        if not details:
            return {}, settings
        datasets = jax.tree.map(lambda *rows: np.stack(rows, axis=1), *details)
        datasets["thresholds"] = np.array(self.thresholds[::4])
        ranges = [[float(row[0]), float(row[-1]), len(row)] for row in datasets["thresholds"]]
        if len(details) == 1:
            datasets = details[0] | {"thresholds": self.thresholds[0]}
        if not datasets["functionals"][..., 1:].any():
            warnings.warn("no threshold cuts through the field; check their unit", stacklevel=3)
        return datasets, settings | {"thresholds": ranges[0] if len(details) == 1 else ranges}

    def _list_radii(self) -> list[float]:
        return [float(np.max(geometry.radius)) for geometry in self.geometries]

    @property
    def labels(self) -> list[str]:
        """A name for each entry, such as ``W2(delta=-0.25)`` or ``W2(R=15, delta=-0.25)``."""
        prefixes = [""] if len(self.geometries) == 1 else [f"R={r:g}, " for r in self._list_radii()]
        return [
            f"W{index % 4}({prefixes[index // 4]}{self.unit}={threshold:.6g})"
            for index, grid in enumerate(self.thresholds)
            for threshold in grid
        ]

    @property
    def method(self) -> str:
        return "hard" if self.softness is None else f"softness {self.softness:.6g}"

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(len(grid) for grid in self.thresholds)

    @property
    def curves(self) -> list[Curve]:
        return describe_curves(self.thresholds, self._list_radii(), self.unit)


def as_radii(radii: ArrayLike) -> list[Any]:
    """Check one or several smoothing radii, and list them."""
    values = as_floats(radii, "radii", "Mpc/h")
    if values.ndim > 1 or not values.size:
        raise ValueError(f"radii must be a list of numbers, got the shape {values.shape}")
    if is_traced(values):
        return list(values.reshape(-1))
    if len(np.unique(values)) < values.size:
        raise ValueError(f"the radii must differ from each other, got {values.tolist()}")
    return np.ravel(values).tolist()


def as_threshold_grids(thresholds: Any, radii: Sequence[Any] | None) -> tuple[AnyArray, ...]:
    """Convert any form of `MinkowskiStatistic`'s `thresholds` to four arrays for each radius."""
    if isinstance(thresholds, Mapping):
        if radii is None or set(thresholds) != set(radii):
            raise ValueError(f"thresholds are for the radii {list(thresholds)}, but radii={radii}")
        return tuple(itertools.chain(*(as_threshold_grids(thresholds[r], None) for r in radii)))
    radius_count = len(radii) if radii else 1
    is_nested = np.iterable(thresholds) and np.iterable(next(iter(thresholds), None))
    grids = list(thresholds) if is_nested else [thresholds] * 4
    if len(grids) not in (4, 4 * radius_count):
        raise ValueError(
            f"give one list of thresholds or four{', or four for each radius' * (radius_count > 1)}"
            f", not {len(grids)}"
        )
    return tuple(map(as_thresholds, grids)) * (4 * radius_count // len(grids))


def choose_from_scan(
    mean_scan: Float[np.ndarray, " entries"], counts: Sequence[int]
) -> list[np.ndarray]:
    """Choose four grids for each radius, from a mean data vector at `SCAN_THRESHOLDS`."""
    scans = mean_scan.reshape(-1, 4, len(SCAN_THRESHOLDS))
    return [grid for scan in scans for grid in choose_thresholds(SCAN_THRESHOLDS, scan.T, counts)]


def describe_curves(grids: Sequence[ArrayLike], radii: Sequence[float], unit: str) -> list[Curve]:
    """Return a curve for each functional at each radius."""
    return [
        Curve(
            np.asarray(grid),
            _AXIS_LABELS[unit],
            f"$W_{order}$" + f", R = {radius:g}" * (len(radii) > 1),
            name=f"W{order}",
            scale_name="radius",
            scale=radius,
        )
        for grid, (radius, order) in zip(grids, itertools.product(radii, range(4)), strict=True)
    ]


def _measure(statistic: MinkowskiStatistic, catalog: Catalog) -> Array:
    counts = statistic._paint(catalog)
    vectors: list[Array] = []
    for index, geometry in enumerate(statistic.geometries):
        if vectors:  # The barrier orders the radii, so that one smoothed field exists at a time.
            counts, vectors[-1] = jax.lax.optimization_barrier((counts, vectors[-1]))
        vectors.append(statistic._measure_field(index, geometry.contrast(counts)))
    return jnp.concatenate(vectors)


_measure_jitted = jax.jit(_measure)


@eqx.filter_custom_jvp
def _measure_in_groups(inputs: tuple[MinkowskiStatistic, Catalog]) -> Array:
    """Under `vmap`, measure as many catalogues at a time as keep their fields in the cache."""
    group_size = get_tuning().tile_voxels // inputs[0].geometry.grid.size
    return vmap_in_groups(_measure_jitted, group_size)(*inputs)


@_measure_in_groups.def_jvp
def _measure_in_groups_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return eqx.filter_jvp(lambda inputs: _measure_jitted(*inputs), primals, tangents)


_measure_in_groups_jitted = jax.jit(_measure_in_groups)
