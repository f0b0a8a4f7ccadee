"""Window matrices, which map the model's multipoles to the measured ones."""

from typing import NamedTuple, TypeAlias, cast

import numpy as np

from jaxmf._backend.arrays import ArrayLike, as_table, as_triple
from jaxmf._backend.memory import require_memory
from jaxmf.statistics.legendre import as_ells, evaluate_legendre, get_los_axis
from jaxmf.statistics.power.multipoles import EDGE_TOLERANCE
from jaxmf.statistics.shells import as_edges

_NODES_PER_BIN, _MODEL_ELLS = 4, (0, 2, 4, 6, 8)
_WindowArrays: TypeAlias = tuple[np.ndarray, np.ndarray, tuple[int, ...]]


class Window(NamedTuple):
    """A window matrix, defined by ``measured.ravel() = matrix @ model.ravel()``.

    Both `measured` and `model` have the shape ``(ells, k)``, so the multipoles are concatenated.

    Parameters
    ----------
    matrix
        The matrix, with one row per measured value and ``len(ells) * len(k)`` columns.
    k
        The wavenumbers at which the model is evaluated, in h/Mpc.
    ells
        The orders of the model's multipoles.
    """

    matrix: ArrayLike
    k: ArrayLike
    ells: ArrayLike = (0, 2, 4)

    def checked(self, entries: int) -> _WindowArrays:
        """Validate the window, and return it with `matrix` and `k` as NumPy arrays.

        Parameters
        ----------
        entries
            The length of the measured data vector, which must equal the row count of `matrix`.
        """
        matrix, k = as_table(self.matrix, "the window"), as_table([self.k], "the window's k")[0]
        if matrix.shape != (expected_shape := (entries, len(ells := as_ells(self.ells)) * len(k))):
            advice = "; transpose it" if matrix.shape[::-1] == expected_shape else ""
            raise ValueError(
                f"the window has shape {matrix.shape}, but the k bins of the data and of the "
                f"window require {expected_shape}{advice}"
            )
        return cast(_WindowArrays, Window(matrix, k, ells))


def box_window(
    box_size: ArrayLike, k_edges: ArrayLike, *, ells: ArrayLike = (0, 2), los: str = "z"
) -> Window:
    """Build the window that averages over a periodic box's modes, as `power_multipoles` does.

    The first bins contain few modes, whose discrete directions mix the multipoles by tens of per
    cent.

    Parameters
    ----------
    box_size
        The side lengths in Mpc/h, as a scalar or a triple.
    k_edges
        The bin edges of the measurement, in h/Mpc. The first must be positive.
    ells
        The orders of the measured multipoles.
    los
        The line of sight of the measurement: ``"x"``, ``"y"`` or ``"z"``.
    """
    edges = np.asarray(as_edges(k_edges, "k_edges"), float)
    fundamentals = 2 * np.pi / as_triple(box_size, "box_size")
    if not (edges[0] > 0 and (fundamentals > 0).all()):
        raise ValueError(
            f"box_size and the first of k_edges must be positive, got {box_size} and {edges[0]:g}"
        )
    require_memory(
        200 * np.prod(edges[-1] / fundamentals), "this box's modes", "lower the last of k_edges"
    )
    # By symmetry, one octant represents all eight.
    axes = np.meshgrid(
        *[np.arange(0, edges[-1], float(fundamental)) for fundamental in fundamentals],
        indexing="ij",
    )
    k = np.sqrt(sum(axis**2 for axis in axes)).ravel()
    multiplicity = np.prod([1 + (axis > 0) for axis in axes], axis=0).ravel()
    k_parallel = axes[get_los_axis(los)].ravel()
    bin_indices = np.searchsorted(edges * (1 - EDGE_TOLERANCE), k, side="right") - 1

    ells, bin_count = as_ells(ells), len(edges) - 1
    matrix = np.zeros((len(ells), bin_count, len(_MODEL_ELLS), bin_count, _NODES_PER_BIN))
    nodes = np.polynomial.legendre.leggauss(_NODES_PER_BIN)[0]
    centres = np.convolve(np.log(edges), [0.5, 0.5], "valid")
    half_widths = np.diff(np.log(edges)) / 2
    for bin_index in range(bin_count):
        if not len(rows := np.flatnonzero(bin_indices == bin_index)):
            raise ValueError(
                f"the box has no mode in the bin from k = {edges[bin_index]:.4g} to "
                f"{edges[bin_index + 1]:.4g} h/Mpc; widen this bin of k_edges"
            )
        # Within a bin, the model is interpolated between the nodes by a cubic in ln k.
        coordinates = (np.log(k[rows]) - centres[bin_index]) / half_widths[bin_index]
        interpolation_weights = np.vander(coordinates, _NODES_PER_BIN) @ np.linalg.inv(
            np.vander(nodes)
        )
        mu_squared = (k_parallel[rows] / k[rows]) ** 2
        weights = multiplicity[rows] / multiplicity[rows].sum()
        projectors = [(2 * ell + 1) * evaluate_legendre(ell, mu_squared) * weights for ell in ells]
        polynomials = [evaluate_legendre(ell, mu_squared) for ell in _MODEL_ELLS]
        matrix[:, bin_index, :, bin_index] = np.einsum(
            "am,bm,mn->abn", projectors, polynomials, interpolation_weights
        )
    model_k = np.exp(centres[:, None] + half_widths[:, None] * nodes).ravel()
    return Window(matrix.reshape(len(ells) * bin_count, -1), model_k, _MODEL_ELLS)
