"""The fast method's FFT estimator for a survey.

At large separations, the numerator of the Landy-Szalay estimator is the auto-correlation of one
field, galaxies minus randoms. At intermediate separations DD and RR are counted exactly, and only
DR, the most expensive count, comes from FFTs.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from jaxmf.fields import Catalog, Grid
from jaxmf.fields.painting import is_off_grid
from jaxmf.statistics.correlation.exact import count_random_pairs
from jaxmf.statistics.correlation.fast import PairFFTSplit
from jaxmf.statistics.correlation.hankel import HankelTransform, choose_fft_shape
from jaxmf.statistics.legendre import evaluate_legendre, integrate_legendre
from jaxmf.statistics.modes import compute_cross_power, compute_yamamoto_multipole
from jaxmf.statistics.pairs.counts import PairCounts, validate_and_pad
from jaxmf.statistics.pairs.sums import PairBins

_ELLS = (0, 2, 4)
# The largest separation divided by the survey's distance. Errors grow as its square.
_MAX_OPENING_ANGLE = 1 / 3
_FILTER_MARGIN_CELLS = 6


class UnsupportedSurveyError(ValueError):
    """The fast method does not apply to a survey that the exact method can measure."""


class _CatalogModes(eqx.Module):
    """A catalogue's Fourier transform, unweighted and weighted by L_2 to the line of sight."""

    monopole: Complex[Array, "x y k"]
    quadrupole: Complex[Array, "x y k"]
    self_pair_fraction: Float[Array, ""]

    def subtract_modes(self, other: "_CatalogModes") -> "_CatalogModes":
        return jax.tree.map(jnp.subtract, self, other)


class SurveyFrame(eqx.Module):
    """A grid around a survey, rotated to minimise its volume and padded so that no pair wraps."""

    transform: HankelTransform
    rotation: Float[Array, "3 3"]
    distance: float = eqx.field(static=True)  # the typical distance from the observer, in Mpc/h

    def __init__(
        self, bins: PairBins, ells: tuple[int, ...], randoms: Catalog, split: PairFFTSplit
    ):
        from scipy.spatial.transform import Rotation

        if bins.box_size is not None or max(ells) > max(_ELLS):
            raise UnsupportedSurveyError(
                f"with randoms, method='fast' requires box_size=None and ells up to {max(_ELLS)}, "
                f"got box_size={bins.box_size} and ells={ells}"
            )
        s_edges = np.asarray(bins.s_edges)[split.random_bin_count :]
        subsample = _subsample_randoms(randoms, 8192)
        squared_distances = np.maximum(np.sum(subsample.positions**2, axis=1), s_edges[-1] ** 2 / 4)
        self.distance = float(np.average(1 / squared_distances, weights=subsample.weights) ** -0.5)
        if s_edges[-1] > _MAX_OPENING_ANGLE * self.distance:
            raise UnsupportedSurveyError(
                f"the survey is too near for the fast method: at {self.distance:.0f} Mpc/h from "
                f"the origin, s_edges may extend to {_MAX_OPENING_ANGLE * self.distance:.0f} "
                f"Mpc/h, got {s_edges[-1]:g}; use method='exact'"
            )

        margin = s_edges[-1] + _FILTER_MARGIN_CELLS * split.cell_size
        points = subsample.positions.T.copy()
        rotations = [
            np.eye(3),
            np.linalg.eigh(np.cov(points))[1],
            *Rotation.random(999, 0).as_matrix(),
        ]
        rotation = min(
            rotations, key=lambda rotation: np.prod(np.ptp(rotation.T @ points, axis=1) + margin)
        )
        rotated = rotation.T @ np.asarray(randoms.positions)[np.asarray(randoms.weights) != 0].T
        low, high = rotated.min(axis=1), rotated.max(axis=1)
        shape = np.array(choose_fft_shape((high - low + margin) / split.cell_size, field_count=9))
        sides = shape * split.cell_size
        grid = Grid(shape, sides, (low + high - sides) / 2, periodic=False)
        self.transform = HankelTransform(grid, split.cell_size, s_edges, _ELLS)
        self.rotation = jnp.asarray(rotation)

    def rotate_catalog(self, catalog: Catalog) -> Catalog:
        """Rotate `catalog` into the coordinates of the grid."""
        positions = jnp.matmul(catalog.positions, self.rotation, precision="highest")
        return Catalog(positions, catalog.weights)

    @jax.jit
    def compute_modes(self, catalog: Catalog) -> _CatalogModes:
        field, self_pair_fraction = self.transform.paint_normalised(self.rotate_catalog(catalog))
        quadrupole = compute_yamamoto_multipole(field, self.transform.grid, 2)
        return _CatalogModes(jnp.fft.rfftn(field), quadrupole, self_pair_fraction)

    def compute_moments(
        self, get_mode_pair: Callable[[], tuple[_CatalogModes, _CatalogModes]]
    ) -> Float[Array, "3 s"]:
        """Sum L_0, L_2 and L_4 over the pairs between the two fields of `get_mode_pair`."""

        def compute_spectrum(first_name: str, second_name: str) -> Array:
            first_modes, second_modes = get_mode_pair()
            forward_power = compute_cross_power(
                getattr(first_modes, first_name), getattr(second_modes, second_name)
            )
            reverse_power = compute_cross_power(
                getattr(second_modes, first_name), getattr(first_modes, second_name)
            )
            return (forward_power + reverse_power) / 2

        power_00, power_02, power_22 = self.transform.sum_modes(
            [
                lambda: compute_spectrum("monopole", "monopole"),
                lambda: compute_spectrum("monopole", "quadrupole"),
                lambda: compute_spectrum("quadrupole", "quadrupole"),
            ]
        )
        # Deriving L_4 from L_2 at both endpoints of a pair saves nine FFTs (Scoccimarro 2015).
        sums = self.transform(
            jnp.stack([power_00, power_02, (35 * power_22 - 10 * power_02 - 7 * power_00) / 18])
        )
        totals = [modes.monopole[0, 0, 0].real for modes in get_mode_pair()]
        return sums.at[0].add(totals[0] * totals[1] * self.transform.uniform_fraction)


class SurveyMeshEstimator(eqx.Module):
    """The FFT part of xi: ``2 (RR - DR) / RR`` in the intermediate bins, and all of xi beyond.

    `near_random_pairs` is RR in the bins where DD is counted exactly.
    """

    frame: SurveyFrame
    random_modes: _CatalogModes
    unmixing: Float[Array, "ells 3 s"]
    unclustered_ratio: Float[
        Array, "ells intermediate"
    ]  # the grid's DR / RR for unclustered galaxies
    ells: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        frame: SurveyFrame,
        bins: PairBins,
        ells: tuple[int, ...],
        randoms: Catalog,
        split: PairFFTSplit,
        near_random_pairs: PairCounts | None,
    ):
        # At large s, RR only scales xi and adds no noise to it, so a subsample of the randoms is
        # sufficient.
        subsample = _subsample_randoms(randoms, max(randoms.capacity // 8, 2**17))
        far_random_pairs = count_random_pairs(
            bins.slice_s_bins(split.galaxy_bin_count, None),
            validate_and_pad(subsample).rescaled()[0],
        )
        fractions = [
            pairs.normalised for pairs in (near_random_pairs, far_random_pairs) if pairs is not None
        ]
        edges = np.asarray(bins.s_edges)[split.random_bin_count :]
        s = (edges[1:] + edges[:-1]) / 2
        mixing = _compute_mixing_matrix(
            jnp.concatenate(fractions)[-len(s) :], s / frame.distance, far_random_pairs.mu_edges
        )
        self.unmixing = jnp.linalg.inv(mixing).transpose(1, 2, 0)[np.array(ells) // 2]
        self.frame = frame
        self.ells = ells
        self.random_modes = frame.compute_modes(validate_and_pad(randoms))

        # The grid's RR over the exact RR is 1, except for wide-angle terms, which scale as s^2, and
        # for the smoothing of RR's noise, which is absent from DR.
        s_squared = s[None, : split.galaxy_bin_count - split.random_bin_count] ** 2
        excess = (
            _compute_auto_ratio_to_rr(frame, self.unmixing, self.random_modes)[:, : s_squared.size]
            - self._monopole_mask
        )
        denominator = max(np.sum(s_squared**2), 1e-30)
        slope = jnp.sum(excess * s_squared, axis=1, keepdims=True) / denominator
        self.unclustered_ratio = self._monopole_mask + slope * s_squared

    def __call__(self, catalog: Catalog) -> Float[Array, "ells s"]:
        galaxy_modes, random_modes = self.frame.compute_modes(catalog), self.random_modes
        data_random = _compute_ratio_to_rr(
            self.frame, self.unmixing, lambda: (galaxy_modes, random_modes)
        )
        excess = _compute_ratio_to_rr(
            self.frame, self.unmixing, lambda: (galaxy_modes.subtract_modes(random_modes),) * 2
        )
        # Counts are normalised by the total weight of the pairs of distinct objects.
        self_pair_fraction = galaxy_modes.self_pair_fraction + random_modes.self_pair_fraction
        excess = (excess + self._monopole_mask * self_pair_fraction) / (
            1 - galaxy_modes.self_pair_fraction
        )
        intermediate_bin_count = self.unclustered_ratio.shape[1]
        intermediate = 2 * (self.unclustered_ratio - data_random[:, :intermediate_bin_count])
        return jnp.concatenate([intermediate, excess[:, intermediate_bin_count:]], axis=1)

    def require_on_grid(self, catalog: Catalog) -> None:
        """Raise `ValueError` if any galaxy of `catalog` lies outside the grid."""
        is_outside = is_off_grid(
            self.frame.rotate_catalog(catalog), self.frame.transform.grid, "cic"
        )
        if is_outside.any():
            raise ValueError(
                f"{is_outside.sum()} galaxies lie far outside the randoms, "
                f"the first in row {is_outside.argmax()}"
            )

    @property
    def _monopole_mask(self) -> np.ndarray:
        return (np.array(self.ells) == 0)[:, None] * 1.0


def _compute_ratio_to_rr(
    frame: SurveyFrame, unmixing: Array, get_mode_pair: Callable
) -> Float[Array, "ells s"]:
    """Return the multipoles of the pair counts between two fields, divided by RR."""
    return jnp.sum(unmixing * frame.compute_moments(get_mode_pair)[None], axis=1)


@jax.jit
def _compute_auto_ratio_to_rr(
    frame: SurveyFrame, unmixing: Array, modes: _CatalogModes
) -> Float[Array, "ells s"]:
    return _compute_ratio_to_rr(frame, unmixing, lambda: (modes, modes))


def _subsample_randoms(randoms: Catalog, max_row_count: int) -> Catalog:
    rows = np.flatnonzero(randoms.weights)
    rows = np.random.default_rng(0).choice(rows, min(max_row_count, len(rows)), replace=False)
    return Catalog(np.asarray(randoms.positions)[rows], np.asarray(randoms.weights)[rows])


def _compute_mixing_matrix(
    random_pairs: Float[Array, "s mu"],
    angles: Float[np.ndarray, " s"],
    mu_edges: Float[np.ndarray, " edges"],
) -> Float[Array, "s 3 3"]:
    """Return how each multipole of xi enters each moment, through edge and wide-angle effects."""
    mu, half_angle = (mu_edges[1:] + mu_edges[:-1])[None] / 2, angles[:, None] / 2
    endpoint_mu_squared = [
        (mu + angle) ** 2 / (1 + 2 * mu * angle + angle * angle)
        for angle in (half_angle, -half_angle)
    ]
    bin_means = integrate_legendre(_ELLS, mu_edges) / np.diff(mu_edges)[None]
    # Add the wide-angle term to the mean over each mu bin, which differs from the midpoint value.
    wide_angle_term = (
        evaluate_legendre(2, endpoint_mu_squared[0]) + evaluate_legendre(2, endpoint_mu_squared[1])
    ) / 2 - evaluate_legendre(2, mu**2)
    measured_legendre = np.stack(
        np.broadcast_arrays(bin_means[:1], bin_means[1:2] + wide_angle_term, bin_means[2:])
    )
    return jnp.einsum(
        "sm,Lsm,lm->sLl", random_pairs, measured_legendre, bin_means, precision="highest"
    )
