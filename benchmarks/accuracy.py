"""Measure the bias of mean curves from a mask and from the lattice, in % of each curve's peak.

python benchmarks/accuracy.py
"""

import healpy
import jax
import jax.numpy as jnp
import numpy as np

import jaxmf
from jaxmf.statistics import Moments, gaussian_functionals, thresholds_in_sigma
from jaxmf.survey import HealpixMask, Region, Selection

NU = np.linspace(-3.5, 3.5, 29)
CELL_SIZE, RADIUS, GALAXIES_PER_NODE = 5.5, 15.0, 0.04  # as for CMASS


def print_row(name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    """Print each curve's largest mean difference over realisations, with its standard error."""
    differences = 100 * (actual - expected) / np.abs(expected.mean(axis=0)).max(axis=0)
    mean, error = differences.mean(axis=0), differences.std(axis=0) / np.sqrt(len(actual) - 1)
    max_indices = (np.abs(mean).argmax(axis=0), np.arange(4))
    cells = (
        f"{abs(m):.2f} ± {e:.2f}"
        for m, e in zip(mean[max_indices], error[max_indices], strict=True)
    )
    print("|", " | ".join([name, *cells]), "|", flush=True)


def map_realisations(function, count: int, *arguments) -> np.ndarray:
    keys, compiled = jax.random.split(jax.random.key(0), count), jax.jit(function)
    return np.stack([np.stack(compiled(key, *arguments)) for key in keys], axis=1)


def measure_curves(field: jax.Array, grid: jaxmf.Grid, mask: jax.Array | None = None) -> jax.Array:
    thresholds = thresholds_in_sigma(field, grid, NU, mask=mask)
    return jaxmf.minkowski_functionals(field, grid, thresholds, mask=mask)


def measure_with_mask(key: jax.Array, divided: Selection, undivided: Selection) -> list[jax.Array]:
    """Measure one lognormal field in a periodic box and a survey, without and with shot noise."""
    box = jaxmf.Box(jaxmf.Grid(divided.grid.shape, divided.grid.box_size), divided.radius)
    field_key, box_key, survey_key = jax.random.split(key, 3)
    field = jaxmf.smooth(jax.random.normal(field_key, box.grid.shape), box.grid, 2 * CELL_SIZE)
    density = jnp.exp(0.6 * field / field.std() - 0.18)
    observed = density * divided.completeness
    mean_completeness = jnp.mean(divided.completeness, where=divided.completeness > 0)
    inputs = [
        (box, density),
        (divided, observed),
        (undivided, observed),
        (box, jax.random.poisson(box_key, GALAXIES_PER_NODE * mean_completeness * density)),
        (divided, jax.random.poisson(survey_key, GALAXIES_PER_NODE * observed)),
    ]
    return [
        measure_curves(geometry.contrast(counts), geometry.grid, geometry.mask)
        for geometry, counts in inputs
    ]


def measure_on_lattice(key: jax.Array, cells_per_radius: float, skew: float) -> list[jax.Array]:
    grid = jaxmf.Grid(192, 192)
    field = jaxmf.smooth(
        jax.random.normal(key, grid.shape), grid, cells_per_radius, allow_coarse=True
    )
    field = jnp.where(skew > 0, jnp.exp(skew * field / field.std()), field)
    moments = Moments.from_field(field, grid)
    predictions = (
        gaussian_functionals(NU, moments, skewness=has_skewness) for has_skewness in (False, True)
    )
    return [measure_curves(field, grid), *predictions]


def main() -> None:
    print("| | W0 | W1 | W2 | W3 |\n|---|--:|--:|--:|--:|")
    ra, dec = healpy.pix2ang(128, np.arange(12 * 128**2), lonlat=True)
    completeness = 0.85 + 0.15 * np.sin(np.deg2rad(12 * ra)) * np.cos(np.deg2rad(9 * dec))
    region = Region((0.1, 0.25), HealpixMask(completeness * (dec > 0) * (ra < 120)))
    selections = [
        Selection.from_region(region, cell_size=CELL_SIZE, radius=RADIUS, divide=divide)
        for divide in (True, False)
    ]
    box, divided, undivided, noisy_box, noisy = map_realisations(
        measure_with_mask, 200, *selections
    )
    print_row("field through the mask", divided, box)
    print_row("the same with `divide=False`", undivided, box)
    print_row("galaxies through the mask", noisy, noisy_box)

    for cells in (1.0, 1.5, 2.0, 2.7, 4.0):
        measured, gaussian, _ = map_realisations(measure_on_lattice, 100, cells, 0.0)
        print_row(f"Gaussian field, radius of {cells:g} cells", measured, gaussian)
    measured, gaussian, corrected = map_realisations(measure_on_lattice, 100, 4.0, 0.1)
    print_row("lognormal field, Gaussian term", measured, gaussian)
    print_row("lognormal field, with the skewness term", measured, corrected)


if __name__ == "__main__":
    main()
