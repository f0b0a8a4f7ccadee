"""The power-spectrum multipoles of a catalogue as one data vector, and their options."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray, ArrayLike, Scalar, is_concretely_false, is_traced
from jaxmf.fields import Catalog, Grid
from jaxmf.fields.catalog import CatalogLike, as_randoms, validate_in_box
from jaxmf.fields.painting import get_scheme_order
from jaxmf.statistics.base import AbstractStatistic
from jaxmf.statistics.curves import Curve
from jaxmf.statistics.legendre import as_ells
from jaxmf.statistics.options import BYTES_PER_NODE, AbstractOptions, require_in_range
from jaxmf.statistics.power.multipoles import (
    EDGE_TOLERANCE,
    PowerMultipoles,
    describe_power_method,
    power_multipoles,
)
from jaxmf.statistics.shells import as_edges
from jaxmf.statistics.volume import DEFAULT_RANDOMS_PER_GALAXY, AbstractVolume

_NYQUIST_OVER_K = 2.0  # as in arXiv:2607.01314
_CHECKED_MODES = 48  # along each axis; further out, only a very narrow bin can be empty
_SECONDS_PER_NODE, _SECONDS_PER_ROW = 2e-8, 1e-7


class PowerStatistic(AbstractStatistic):
    """The multipoles of a catalogue's power spectrum, concatenated as ``poles.ravel()``.

    Parameters
    ----------
    grid
        The grid of the FFTs. With `randoms`, it must contain the survey, and cannot be traced.
    k_edges
        In h/Mpc. Every bin must have modes, and lie below the Nyquist frequency.
    ells
        The orders of the multipoles.
    scheme, interlacing, los, randoms, random_weights, norm
        As for `power_multipoles`.
    """

    box_grid: Grid | None
    k_edges: Float[AnyArray, " edges"]
    randoms: Catalog | None
    norm: Scalar | None
    # Static, because it determines the shape of the grid on which the norm is measured.
    survey_grid: tuple = eqx.field(static=True)
    ells: tuple[int, ...] = eqx.field(static=True)
    scheme: str = eqx.field(static=True)
    interlacing: int = eqx.field(static=True)
    los: str | None = eqx.field(static=True)

    def __init__(
        self,
        grid: Grid,
        k_edges: ArrayLike,
        *,
        ells: ArrayLike = (0, 2),
        scheme: str = "tsc",
        interlacing: int = 2,
        los: str | None = None,
        randoms: CatalogLike | None = None,
        random_weights: ArrayLike | None = None,
        norm: Scalar | None = None,
    ):
        get_scheme_order(scheme)
        self.k_edges, self.ells, self.norm = as_edges(k_edges, "k_edges"), as_ells(ells), norm
        self.scheme, self.interlacing, self.los = scheme.lower(), interlacing, los
        self.randoms, self.box_grid, self.survey_grid = None, grid, ()
        if (catalog := as_randoms(randoms, random_weights)) is not None:
            self.randoms, self.box_grid = jax.device_put(catalog.padded()), None
            box_size, origin = (tuple(each.tolist()) for each in (grid.box_size, grid.origin))
            self.survey_grid = grid.shape, box_size, origin, False
        elif not grid.periodic:
            raise ValueError("a grid that is not periodic needs randoms")
        if not is_traced(grid, self.k_edges):
            _validate_bins(grid, np.asarray(self.k_edges))

    @property
    def grid(self) -> Grid:
        """The grid of the FFTs."""
        return self.box_grid or Grid(*self.survey_grid)

    def __call__(self, catalog: CatalogLike) -> Float[Array, " entries"]:
        return jnp.ravel(self.multipoles(catalog).poles)

    def multipoles(self, catalog: CatalogLike) -> PowerMultipoles:
        """Measure the data vector as multipoles, with their mean k, modes and shot noise.

        Parameters
        ----------
        catalog
            The galaxies, with positions in Mpc/h.
        """
        names = "ells", "scheme", "interlacing", "los", "randoms", "norm"
        options = {name: getattr(self, name) for name in names}
        power = power_multipoles(catalog, self.grid, self.k_edges, **options)
        if is_concretely_false(power.modes.all()):
            raise ValueError(_describe_empty_bin(np.asarray(self.k_edges), np.asarray(power.modes)))
        return power

    def validate_catalog(self, catalog: Catalog) -> Catalog:
        if not catalog.checks or self.box_grid is None:
            return catalog
        box = validate_in_box(catalog.in_box(self.grid.period), self.grid.period)
        return Catalog(box.positions, box.weights, los=catalog.los, checks=False)

    def measure_details(self, catalog: Catalog) -> tuple[Float[AnyArray, " entries"], Any]:
        power = self.multipoles(catalog)
        names = "k", "poles", "modes", "shot_noise", "norm"
        return power.poles.ravel(), {f"power/{name}": getattr(power, name) for name in names}

    @property
    def labels(self) -> list[str]:
        """A name for each entry, such as ``P2(k=0.105)``, with the centre of its bin."""
        return [f"{curve.name}(k={k:.6g})" for curve in self.curves for k in np.asarray(curve.x)]

    @property
    def method(self) -> str:
        los = "fixed" if self.randoms is None else "firstpoint"
        return describe_power_method(self.scheme, max(self.interlacing, 1), True, los)

    @property
    def lengths(self) -> tuple[int, ...]:
        return (len(self.k_edges) - 1,) * len(self.ells)

    @property
    def curves(self) -> list[Curve]:
        return _describe_curves(self.k_edges, self.ells)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PowerOptions(AbstractOptions):
    """The options of P(k), from which a `Survey` prepares a `PowerStatistic` for each cap.

    Parameters
    ----------
    k_edges
        In h/Mpc; by default from 0.02 to 0.2 in steps of 0.02.
    ells, scheme, interlacing
        As for `PowerStatistic`.
    cell_size
        In Mpc/h. By default the Nyquist frequency is twice the last edge.
    randoms
        The number of a survey's randoms for each galaxy.
    """

    title: ClassVar[str] = "Power spectrum"

    k_edges: list[float] = dataclasses.field(default_factory=lambda: [n / 50 for n in range(1, 11)])
    ells: list[int] = dataclasses.field(default_factory=lambda: [0, 2])
    cell_size: float | None = None
    scheme: str = "tsc"
    interlacing: int = 2
    randoms: float = DEFAULT_RANDOMS_PER_GALAXY

    def __post_init__(self) -> None:
        as_edges(self.k_edges, "k_edges")
        as_ells(self.ells)
        get_scheme_order(self.scheme)
        require_in_range("cell_size", self.cell_size, 1e-6, 1e6)
        require_in_range("interlacing", self.interlacing, 0, 8)
        require_in_range("randoms", self.randoms, 1, 1000)

    def _build_grid(self, volume: AbstractVolume) -> Grid:
        return volume.build_grid(self.cell_size or np.pi / (_NYQUIST_OVER_K * self.k_edges[-1]))

    def prepare(self, volume: AbstractVolume) -> PowerStatistic:
        self.validate(volume)
        options = self._select_fields(["k_edges", "ells", "scheme", "interlacing"], [])
        randoms = volume.get_randoms(self.randoms)
        return PowerStatistic(self._build_grid(volume), los=volume.los, randoms=randoms, **options)

    def validate(self, volume: AbstractVolume) -> None:
        (grid := self._build_grid(volume)).require_memory(fields=5 if grid.periodic else 9)
        _validate_bins(grid, np.array(self.k_edges, float))

    def list_curves(self, volume: AbstractVolume) -> list[Curve]:
        return _describe_curves(self.k_edges, as_ells(self.ells))

    def estimate_cost(self, volume: AbstractVolume) -> tuple[float, float]:
        grid, grid_count = self._build_grid(volume), max(self.interlacing, 1)
        row_count = (volume.number_density or 0) * volume.comoving_volume
        fft_count = grid_count
        if not grid.periodic:
            row_count *= 1 + self.randoms
            fft_count += sum(2 * ell + 1 for ell in self.ells)
        seconds = _SECONDS_PER_NODE * fft_count * grid.size
        return seconds + _SECONDS_PER_ROW * grid_count * row_count, BYTES_PER_NODE * grid.size


def _describe_curves(k_edges: ArrayLike, ells: Sequence[int]) -> list[Curve]:
    k = np.convolve(np.asarray(k_edges), [0.5, 0.5], "valid")
    return [Curve(k, "k [h/Mpc]", f"$k P_{{{ell}}}$", k, f"P{ell}", "k") for ell in ells]


def _validate_bins(grid: Grid, k_edges: np.ndarray) -> None:
    """Raise `ValueError` for a bin in which `power_multipoles` would return NaN."""
    if k_edges[-1] > (nyquist := np.pi / float(grid.cell_size.max())) * (1 + EDGE_TOLERANCE):
        raise ValueError(
            f"k_edges reach {k_edges[-1]:g} h/Mpc, beyond the grid's Nyquist frequency of "
            f"{nyquist:.4g}; use smaller cells"
        )
    x, y, z = np.outer(2 * np.pi / np.asarray(grid.box_size), np.arange(_CHECKED_MODES))
    k = np.sqrt(np.add.outer(np.add.outer(x**2, y**2), z**2))
    mode_counts = np.histogram(k, k_edges * (1 - EDGE_TOLERANCE))[0]
    if not (has_modes := (mode_counts > 0) | (k_edges[1:] > min(x[-1], y[-1], z[-1]))).all():
        raise ValueError(_describe_empty_bin(k_edges, has_modes))


def _describe_empty_bin(k_edges: np.ndarray, mode_counts: np.ndarray) -> str:
    low, high = k_edges[mode_counts.argmin() :][:2]
    return f"k_edges has a bin from {low:g} to {high:g} h/Mpc with no mode of the grid; widen it"
