"""Compare cut-sky mocks of the CMASS North cap with the periodic boxes they come from.

Set JAXMF_REFERENCE_DATA to use the cap's real mask.
"""

import argparse
from collections import defaultdict
from functools import partial

import jax
import numpy as np
from survey import BOX_DENSITY, BOX_SIZE, DENSITY, Z_RANGE, load_north_mask, make_box

import jaxmf
from jaxmf.cosmology import abacus
from jaxmf.survey import Footprint, PolygonMask, Region, Survey

NU, S_EDGES = np.linspace(-2, 3, 21), np.arange(10.0, 151, 10)
build_survey = partial(
    Survey, thresholds=NU, unit="sigma", number_density=DENSITY, redshift_space=False
)


def build_surveys() -> tuple[dict[str, Survey], float]:
    """Return the surveys by name, and the factor by which the wrong cosmology scales lengths."""
    region, xi_options = Region(Z_RANGE, load_north_mask()), {"s_edges": S_EDGES}
    holes = PolygonMask.circles(*load_north_mask().draw_randoms(200_000), radius=0.03)
    vetoed_region = Region(Z_RANGE, Footprint(load_north_mask(), holes))
    print(f"The holes cover {1 - vetoed_region.area / region.area:.1%} of the cap.")
    wrong_region = Region(Z_RANGE, load_north_mask(), cosmology=abacus("c160"))
    stretch = (wrong_region.volume / region.volume) ** (1 / 3)
    rescaled_options = {"radius": 15 * stretch, "number_density": DENSITY / stretch**3}
    return {
        "no distortions": build_survey(region, correlation=xi_options),
        "with small holes": build_survey(vetoed_region, correlation=xi_options),
        "redshift space": build_survey(region, correlation=xi_options, redshift_space=True),
        "wrong fiducial, rescaled": build_survey(
            wrong_region, correlation=False, **rescaled_options
        ),
    }, stretch


def main(box_count: int) -> None:
    cases, stretch = build_surveys()
    periodic_statistic = jaxmf.JointStatistic(
        jaxmf.MinkowskiStatistic(jaxmf.Box(jaxmf.Grid(360, BOX_SIZE), 15.0), NU, unit="sigma"),
        jaxmf.CorrelationStatistic(S_EDGES, box_size=BOX_SIZE, method="fast"),
    )
    actual, expected = defaultdict(list), defaultdict(list)
    for seed in range(box_count):
        galaxies = make_box(seed)
        is_selected = np.random.default_rng(seed).random(galaxies.capacity) < DENSITY / BOX_DENSITY
        shifts = galaxies.velocities * np.array([[0, 0, 1]]) / abacus().kms_per_mpch(0.5)
        real_space_vector, redshift_space_vector = (
            periodic_statistic(
                jaxmf.Catalog(galaxies.positions + shift, galaxies.weights * is_selected)
            )
            for shift in (0, shifts)
        )
        for name, survey in cases.items():
            mocks = (survey.observe(galaxies, jax.random.key(seed), rotation=n) for n in range(3))
            actual[name].append([survey.statistics[0](mock) for mock in mocks])
            expected[name].append(
                redshift_space_vector if name == "redshift space" else real_space_vector
            )

    functional_count, bin_count = 4 * len(NU), len(S_EDGES) - 1
    print(f"The wrong fiducial cosmology stretches lengths by {stretch:.3f}.\n")
    print("| | W0 | W1 | W2 | W3 | xi0 | xi2 |\n|---|--:|--:|--:|--:|--:|--:|")
    for name, vectors in actual.items():
        vectors, truth = np.array(vectors, float), np.array(expected[name], float)
        if name.startswith("wrong"):
            vectors = vectors * np.repeat(stretch ** np.arange(4), len(NU))
            truth = truth[:, :functional_count]
        offsets = vectors.mean(axis=1) - truth
        peaks = np.abs(truth.mean(axis=0)[:functional_count]).reshape(4, -1).max(axis=1)
        # The units are per cent of each functional's peak, and one mock's scatter for xi.
        xi_scatter = vectors[..., functional_count:].std(axis=(0, 1), ddof=1)
        units = np.r_[np.repeat(peaks / 100, len(NU)), xi_scatter]
        means = offsets.mean(axis=0) / units
        errors = offsets.std(axis=0, ddof=1) / units / box_count**0.5
        blocks = np.split(np.arange(len(units)), np.cumsum([len(NU)] * 4 + [bin_count]))
        worst_indices = [block[np.abs(means[block]).argmax()] for block in blocks if len(block)]
        print("|", name, *(f"| {means[i]:.2f} ± {errors[i]:.2f}" for i in worst_indices), "|")
        if name == "redshift space":
            quadrupole_bins = functional_count + bin_count + np.arange(2, 7)
            ratio = vectors[..., quadrupole_bins].mean() / truth[:, quadrupole_bins].mean()
            error = (
                offsets[:, quadrupole_bins].mean(axis=1).std(ddof=1)
                / abs(truth[:, quadrupole_bins].mean())
                / box_count**0.5
            )
    print(f"\nxi2 from 30 to 80 Mpc/h, over the box's: {ratio:.3f} ± {error:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--boxes", type=int, default=12)
    main(parser.parse_args().boxes)
