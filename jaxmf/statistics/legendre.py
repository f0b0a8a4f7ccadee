"""Multipole orders, the line-of-sight axis, and Legendre polynomials."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from jaxtyping import Float, Int

from jaxmf._backend.arrays import AnyArray, ArrayLike
from jaxmf.fields.line_of_sight import validate_los

MAX_ELL = 8


def as_ells(ells: ArrayLike) -> tuple[int, ...]:
    """Validate the multipole orders `ells`. Odd multipoles of an auto-correlation vanish."""
    orders = np.atleast_1d(ells).tolist()
    allowed = range(0, MAX_ELL + 1, 2)
    if not orders or any(ell not in allowed for ell in orders) or len(set(orders)) < len(orders):
        raise ValueError(f"ells must be distinct even numbers from 0 to {MAX_ELL}, got {ells}")
    return tuple(map(int, orders))


def get_los_axis(los: str) -> int:
    """Return the axis index of the line of sight `los`."""
    return "xyz".index(validate_los(los))


def evaluate_legendre(ell: int, mu_squared: AnyArray) -> AnyArray:
    """Evaluate the Legendre polynomial of even order `ell` from mu^2, without a square root."""
    value = 0 * mu_squared
    for coefficient in np.polynomial.legendre.leg2poly([0] * ell + [1])[::-2]:
        value = value * mu_squared + float(coefficient)
    return value


def integrate_legendre(
    ells: Sequence[int], mu_edges: Float[np.ndarray, " edges"]
) -> Float[np.ndarray, "ells bins"]:
    """Integrate the Legendre polynomial of each order in `ells` over each bin of mu."""
    return np.stack([np.diff(np.polynomial.Legendre.basis(ell).integ()(mu_edges)) for ell in ells])


@cache
def compute_real_harmonics(
    ell: int,
) -> tuple[Int[np.ndarray, "terms 3"], Float[np.ndarray, "m terms"]]:
    """Return polynomials Y_m with ``sum Y_m(a) Y_m(b) = L_ell(a . b)`` for unit vectors a and b.

    The result is the exponents of x, y and z in each monomial, and each polynomial's coefficients.
    """
    powers = np.array([(x, y, ell - x - y) for x in range(ell + 1) for y in range(ell + 1 - x)])
    points = np.random.default_rng(0).normal(size=(8 * len(powers), 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    pseudoinverse = np.linalg.pinv(np.prod(points[:, None] ** powers[None], axis=2))
    # By the addition theorem, this quadratic form has rank 2 ell + 1.
    eigenvalues, eigenvectors = np.linalg.eigh(
        pseudoinverse @ evaluate_legendre(ell, (points @ points.T) ** 2) @ pseudoinverse.T
    )
    return powers, (eigenvectors * np.sqrt(np.abs(eigenvalues))[None]).T[-(2 * ell + 1) :]
