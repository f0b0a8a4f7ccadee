"""Paths, assertions, and reference implementations that are written from the definitions."""

import itertools
from pathlib import Path

import jax
import numpy as np

REPOSITORY_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = REPOSITORY_ROOT / "tests/data"


def compute_crofton_functionals(
    field, cell, thresholds, mask=None, periodic=True, step=None, xp=np
):
    """Compute the functionals by Crofton's formula, from eight maxima per block and threshold."""
    step = step or (lambda excess: (excess > 0) * 1.0)
    is_valid = np.ones(field.shape, bool) if mask is None else mask
    field = xp.where(is_valid, field, 0)

    def list_corners(array, axes, roll):
        subsets = (s for n in range(len(axes) + 1) for s in itertools.combinations(axes, n))
        return [roll(array, (-1,) * len(s), s) if s else array for s in subsets]

    is_valid_block = np.all(list_corners(is_valid, (0, 1, 2), np.roll), axis=0)
    if not periodic:
        is_valid_block[-1], is_valid_block[:, -1], is_valid_block[:, :, -1] = False, False, False

    def count_elements(*axes):
        maxima = xp.max(xp.stack(list_corners(field, axes, xp.roll)), axis=0)[is_valid_block]
        return step(maxima[None] - xp.asarray(thresholds)[:, None]).sum(axis=1)

    planes = list(itertools.combinations(range(3), 2))
    cubes, faces, edges = (
        count_elements(),
        [count_elements(a) for a in range(3)],
        {p: count_elements(*p) for p in planes},
    )
    w1 = sum((faces[a] - cubes) / cell[a] for a in range(3))
    w2 = sum((edges[a, b] - faces[a] - faces[b] + cubes) / (cell[a] * cell[b]) for a, b in planes)
    w3 = (count_elements(0, 1, 2) - sum(edges.values()) + sum(faces) - cubes) / (
        cell[0] * cell[1] * cell[2]
    )
    return xp.stack([cubes, 2 / 9 * w1, 2 / 9 * w2, w3], axis=1) / is_valid_block.sum()


def make_gaussian_field(rng, shape, width=2.0):
    """Return white noise that is smoothed over `width` cells and scaled to unit variance."""
    k = np.meshgrid(*(2 * np.pi * np.fft.fftfreq(n) for n in shape), indexing="ij", sparse=True)
    window = np.exp(-0.5 * width**2 * sum(component**2 for component in k))[
        ..., : shape[2] // 2 + 1
    ]
    field = np.fft.irfftn(np.fft.rfftn(rng.normal(size=shape)) * window, shape, (0, 1, 2))
    return (field / field.std()).astype(np.float32)


def count_pairs_brute_force(
    first, edges, box=None, *, second=None, weights=(None, None), axis=2, mu_bins=241
):
    """Histogram every ordered pair in (s, mu), in float64."""
    a, b = (np.asarray(x, float) for x in (first, first if second is None else second))
    wa, wb = (np.ones(len(x)) if w is None else w for x, w in zip((a, b), weights, strict=True))
    vectors = b[None] - a[:, None]
    if box is not None:
        vectors -= np.asarray(box) * np.round(vectors / box)
    s, products = np.sqrt(np.sum(vectors**2, axis=2)), np.outer(wa, wb)
    i, j = np.nonzero((s < edges[-1]) & ((second is not None) | ~np.eye(*s.shape, dtype=bool)))
    line_of_sight = a[i] + b[j] if box is None else np.eye(3)[[axis]]
    lengths = s[i, j] * np.linalg.norm(line_of_sight, axis=1)
    mu = np.sum(vectors[i, j] * line_of_sight, axis=1) / np.where(lengths > 0, lengths, 1)
    bins = (edges, np.linspace(-1, 1, mu_bins + 1))
    return np.histogram2d(s[i, j], np.clip(mu, -1, 1), bins, weights=products[i, j])[0]


def compute_peak_relative_error(actual, expected):
    """Return the largest error of each curve, as a fraction of its peak."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    return np.abs(actual - expected).max(axis=0) / np.abs(expected).max(axis=0)


def assert_curves_close(actual, expected, tolerance):
    np.testing.assert_array_less(compute_peak_relative_error(actual, expected), tolerance)


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def assert_derivative(function, x, rng, step=1e-6, tolerance=1e-4):
    """Compare forward and reverse mode with a central difference, in a random direction."""
    x = np.asarray(x, float)
    direction = np.asarray(rng.normal(size=x.shape))
    difference = (function(x + step * direction) - function(x - step * direction)) / (2 * step)
    _, forward = jax.jvp(function, (x,), (direction,))
    assert compute_relative_error(forward, difference) < tolerance
    _, pullback = jax.vjp(function, x)
    reverse = np.vdot(pullback(forward)[0], direction)
    np.testing.assert_allclose(reverse, np.vdot(forward, forward), rtol=1e-8)
