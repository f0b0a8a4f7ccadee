"""Cases of `speed.py`: the forward model, from a 2 Gpc/h box to the CMASS North cap."""

import os
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from timing import Case, bind_eager, bind_interfaces, build_fft_baseline

import jaxmf
from jaxmf.mocks import HOD, Galaxies, approximate_halos, populate
from jaxmf.survey import AbstractMask, Region, Selection, Survey, read_mask

DENSITY, BOX_DENSITY, BOX_SIZE, Z_RANGE = 2.4e-4, 3.125e-4, 2000.0, (0.45, 0.58)
CMASS_HOD = HOD(log_m_cut=12.8, log_m1=13.9, sigma=0.15, alpha=1.1, kappa=1.0, alpha_c=0.3)
THRESHOLDS = [np.linspace(-0.8, 1.5, count) for count in (60, 80, 100, 120)]


@cache
def load_north_mask() -> AbstractMask:
    """Return the CMASS North mask if JAXMF_REFERENCE_DATA is set, or else a similar rectangle."""
    if "JAXMF_REFERENCE_DATA" not in os.environ:
        return jaxmf.survey.RectangleMask(ra=(120, 250), dec=(0, 60))
    mask_directory = Path(os.environ["JAXMF_REFERENCE_DATA"]) / "data/masks"
    return jaxmf.survey.Footprint(
        read_mask(mask_directory / "CMASS_North_completeness_n128.fits.gz"), min_completeness=0.5
    )


def make_box(seed: int, scale: float = 1) -> Galaxies:
    """Return a real-space mock, which has 2.5 million galaxies at `scale` 1."""
    key, grid = jax.random.key(seed), jaxmf.Grid(2 * round(128 * scale), BOX_SIZE * scale)
    halos = approximate_halos(jaxmf.cosmology.abacus(), grid, 0.5, key, log_m_min=12.3)
    return populate(halos, CMASS_HOD, jax.random.fold_in(key, 1), number_density=BOX_DENSITY)


def measure_on_full_cube(survey: Survey, galaxies: Galaxies) -> jax.Array:
    """Measure the functionals on a periodic 512^3 grid, aligned with the survey's cropped one."""
    cropped_grid = survey.statistics[0].parts[0].geometry.grid
    padding = (512 - np.array(cropped_grid.shape)) // 2
    origin = cropped_grid.origin - cropped_grid.cell_size * padding
    cube = jaxmf.Grid(512, 512 * cropped_grid.cell_size, origin)
    selection = Selection(cube, survey.regions[0].completeness_on(cube), 15.0)
    return jaxmf.MinkowskiStatistic(selection, THRESHOLDS)(survey.observe(galaxies))


def survey_cases(scale: float) -> Iterator[Case]:
    """Yield cases for one rotation of one cap, with redshifts scaled so that it fits the box."""
    galaxies = make_box(0, scale)
    if scale != 1:
        galaxies = eqx.tree_at(lambda box: box.z, galaxies, galaxies.z * 0.8 * scale)
    region = Region(np.multiply(Z_RANGE, 1 if scale == 1 else 0.8 * scale), load_north_mask())
    build_survey = partial(Survey, region, THRESHOLDS, number_density=DENSITY, rotations=1)
    survey = build_survey(correlation=False)
    baselines = [build_fft_baseline(jnp.ones((round(512 * scale),) * 3))]
    if scale == 1:
        full_cube_vector = measure_on_full_cube(survey, galaxies)
        vectors = (
            np.split(vector, [60, 140, 240]) for vector in (survey(galaxies), full_cube_vector)
        )
        for actual, expected in zip(*vectors, strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())

    def measure_with_weights(weights: jax.Array, survey: Survey, galaxies: Galaxies) -> jax.Array:
        return survey(eqx.tree_at(lambda box: box.weights, galaxies, weights))

    yield Case("survey, preparing", bind_eager(build_survey, correlation=False))
    yield Case("box to galaxies on the sky", bind_eager(survey.observe, galaxies))
    interfaces = ("eager", "jit", "vmap")
    calls = bind_interfaces(lambda box, survey: survey(box), galaxies, survey, only=interfaces)
    yield Case("box to a survey's 360 functionals", calls, baselines)
    smooth_survey = build_survey(correlation=False, softness=0.05)
    calls = bind_interfaces(
        measure_with_weights, galaxies.weights, smooth_survey, galaxies, only=("eager", "grad")
    )
    yield Case("the same, smooth", calls, baselines)
