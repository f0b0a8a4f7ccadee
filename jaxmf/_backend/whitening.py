"""Validation and factorisation of covariance matrices, on the host and in float64."""

import numpy as np
from jaxtyping import Float

from jaxmf._backend.arrays import ArrayLike, as_table


def as_covariance(matrix: ArrayLike) -> Float[np.ndarray, "entries entries"]:
    """Return `matrix` in float64, if it is finite and symmetric with no negative variance."""
    matrix = as_table(matrix, "a covariance")
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"a covariance must be square, not of shape {matrix.shape}")
    scales = np.sqrt(np.abs(np.outer(np.diag(matrix), np.diag(matrix))))
    if (np.diag(matrix) < 0).any() or (np.abs(matrix - matrix.T) > 1e-4 * scales).any():
        raise ValueError(
            "a covariance must be symmetric, with no negative variance; its largest asymmetry is "
            f"{np.abs(matrix - matrix.T).max():g} and its smallest variance "
            f"{np.diag(matrix).min():g}"
        )
    return matrix


def compute_whitening_matrix(covariance: ArrayLike) -> Float[np.ndarray, "entries entries"]:
    """Return the matrix W for which a residual's chi-square is ``|W @ residual|^2``."""
    covariance = as_covariance(covariance)
    errors = np.sqrt(np.diag(covariance))
    if not errors.all():
        raise ValueError(f"entry {errors.argmin()} has no variance; leave it out")
    # Decompose the correlation matrix, because the entries span many orders of magnitude.
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(errors, errors))
    if eigenvalues[0] < -1e-6:
        raise ValueError(
            "the covariance is not positive definite: it has a negative eigenvalue, "
            f"{eigenvalues[0]:.3g} for unit variances"
        )
    if (rank := len(errors) - np.sum(eigenvalues < 1e-10)) < len(errors):
        raise ValueError(
            f"the covariance is singular, so not positive definite: only {rank} "
            f"of its {len(errors)} entries are independent; remove the redundant entries, or "
            "use more mocks than entries"
        )
    return (eigenvectors / np.sqrt(eigenvalues)).T / errors
