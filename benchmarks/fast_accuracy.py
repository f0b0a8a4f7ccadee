"""Compare the fast correlation function with the exact one, on mocks like CMASS.

Differences are in units of the mocks' scatter in each bin.
"""

import argparse

import mocks
import numpy as np

import jaxmf

ELLS = (0, 2, 4)


def print_rows(name: str, fast: np.ndarray, exact: np.ndarray) -> None:
    """Print a table row for each multipole, from arrays of shape (mocks, ells, bins)."""
    differences = (fast - exact) / exact.std(axis=0, ddof=1)
    for ell, values in zip(ELLS, differences.transpose(1, 0, 2), strict=True):
        rms, means = np.sqrt(np.mean(values**2, axis=0)), values.mean(axis=0)
        errors = values.std(axis=0, ddof=1) / np.sqrt(len(values))
        max_index = np.abs(means).argmax()
        print(
            f"| {len(values)} {name}, xi{ell} | {rms[18:].mean():.2f} | {rms.max():.2f} "
            f"| {abs(means[max_index]):.3f} ± {errors[max_index]:.3f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--boxes", type=int, default=200)
    parser.add_argument("--surveys", type=int, default=100)
    options = parser.parse_args()

    print("| | rms beyond 61 Mpc/h | largest rms | largest mean |\n|---|--:|--:|--:|")
    randoms = mocks.make_survey_randoms()
    for name, make_mock, count, geometry in (
        ("boxes", mocks.make_box_mock, options.boxes, {"box_size": 1200}),
        ("surveys", mocks.make_survey_mock, options.surveys, {"randoms": randoms}),
    ):
        if count:
            methods = ("fast", "exact")
            statistics = [
                jaxmf.CorrelationStatistic(ells=ELLS, method=method, **geometry)
                for method in methods
            ]
            poles = [
                [statistic.multipoles(mock).poles for statistic in statistics]
                for mock in map(make_mock, range(count))
            ]
            print_rows(name, *np.swapaxes(poles, 0, 1))


if __name__ == "__main__":
    main()
