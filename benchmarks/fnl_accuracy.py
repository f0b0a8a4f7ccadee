"""Validate the f_NL fits, b_phi, the Gaussian covariance and the coverage of intervals.

The check `table` needs JAXMF_REFERENCE_DATA.
"""

import argparse
import json
import os
from pathlib import Path

import fnl
import jax
import numpy as np
from numpyro.distributions import Normal, Uniform

import jaxmf
from jaxmf import png
from jaxmf.cosmology import LinearPower, abacus
from jaxmf.mocks import approximate_halos
from jaxmf.statistics import power_covariance

KEY = jax.random.key(0)


def reproduce_table_5() -> None:
    """Reproduce table 5 of arXiv:2607.01314 from its authors' data vectors."""
    reference_directory = Path(os.environ["JAXMF_REFERENCE_DATA"]) / "reference"
    paper = np.load(reference_directory / "paper_lrg3.npz")
    results = json.loads((reference_directory / "paper_results.json").read_text())
    wide_prior, format_interval = Normal(4.2, 2.0), "{:.1f} +{:.1f} -{:.1f}".format
    cases = [
        ("bfnl", None, "no_prior", "no_prior"),
        ("bfnl", wide_prior, "gauss_4.2_2.0", "bfnl_prior"),
        ("bphi", wide_prior, "gauss_4.2_2.0", "bphi_prior"),
        ("b-p", None, "b_p", "b_p"),
    ]
    for box in ("c000", "c300"):
        data = {"k": paper["k"], "poles": paper[f"{box}_poles"], "covariance": paper["cov"]}
        for mode, prior, quadrature_key, published_key in cases:
            sample = png.Sample(**data, cosmology=abacus(), z=1.1, b_phi_prior=prior, p=1.0)
            chain = png.fit(sample, KEY, mode=mode, effective_size=20_000)
            low, median, high = np.percentile(chain.samples["f_nl"], [16, 50, 84])
            rows = (median, high - median, median - low), results["quadrature"][box][quadrature_key]
            cells = (
                format_interval(*row) for row in (*rows, results["table5"][box][published_key])
            )
            print("|", box, "|", published_key, "|", " | ".join(cells), "|", flush=True)


def compare_b_phi() -> None:
    """Compare LRG3's b_phi from sigma8 with that from P(k) at f_NL = +-100, for one phase."""
    hod, small_grid, grid = png.LRG3.hod(), jaxmf.Grid(96, 1000.0), jaxmf.Grid(192, 2000.0)
    symmetric = png.SeparateUniverse.from_simulator(abacus(), small_grid, 1.1, KEY, log_m_min=12)
    pair = (approximate_halos(abacus(name), small_grid, 1.1, KEY) for name in ("c000", "c004"))
    one_sided = png.SeparateUniverse(*pair)
    print(f"symmetric pair {symmetric(hod):.2f}; c000 and c004 {one_sided(hod):.2f}")

    def measure_power(f_nl: float) -> jaxmf.statistics.PowerMultipoles:
        halos = approximate_halos(abacus(), grid, 1.1, KEY, f_nl=f_nl)
        weights = sum(hod.occupation(np.log10(halos.masses)))  # expected counts have no HOD noise
        options = {"weights": weights, "ells": (0,), "scheme": "cic", "interlacing": 1}
        return jaxmf.power_multipoles(
            halos.positions, jaxmf.Grid(128, 2000.0), np.linspace(0.004, 0.062, 30), **options
        )

    positive, negative, power = measure_power(100), measure_power(-100), LinearPower(abacus())
    linear = power(positive.k, 1.1), 1 / power.transfer(positive.k, 1.1)
    print(fit_bias(positive.modes, positive.poles[0], negative.poles[0], *linear))


def fit_bias(*columns: np.ndarray) -> str:
    """Fit each mode as the linear mode times b1 + b_phi f_NL alpha, where f_NL also shifts b1."""
    modes, positive, negative, linear, alpha = (np.asarray(column, float) for column in columns)
    high, low = np.sqrt(positive), np.sqrt(negative)
    b1 = np.sqrt(np.average((high + low) ** 2 / 4 / linear, weights=modes))
    bias_change = b1 * (high - low) / (high + low)
    (b_phi, shift), covariance = np.polyfit(
        100 * alpha, bias_change, 1, w=(modes * linear) ** 0.5, cov=True
    )
    error = np.sqrt(covariance[0, 0])
    return f"f_NL = +-100: b1 {b1:.2f} {shift:+.3f}, b_phi {b_phi:.2f} +- {error:.2f}"


def compare_covariance(mock_count: int = 400) -> None:
    """Compare the Gaussian errors of P0 and P2 with the scatter of FKP-weighted mock surveys."""
    side, cells, power = 800.0, 20, 1e4
    cell_size, edges = side / cells, np.array([0.02, 0.04, 0.06])
    corners = np.indices((cells,) * 3).reshape(3, -1).T * cell_size
    offset, rng = np.array([-400.0, -400.0, 2000.0]), np.random.default_rng(0)
    grid = jaxmf.Grid(32, 1100.0, offset - 150)

    def draw_points(counts: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cell_indices = np.repeat(np.arange(len(corners)), counts)
        positions = corners[cell_indices] + cell_size * rng.random((len(cell_indices), 3))
        return positions + offset, weights[cell_indices]

    print("| n(z) | mean P0 | error over scatter | with the shot noise twice |\n|---|--:|--:|--:|")
    for near, far in ((5e-4, 5e-4), (5e-4, 6.5e-5), (3e-5, 3e-5)):
        density = np.interp(corners[:, 2], [0, side - cell_size], [near, far])
        weights, means = 1 / (1 + density * power), density * cell_size**3
        randoms, random_weights = draw_points(rng.poisson(10 * means), weights)
        options = {"ells": (0, 2), "randoms": randoms, "random_weights": random_weights}
        options |= {"scheme": "cic", "interlacing": 1, "norm": np.sum(means * density * weights**2)}
        mocks = []
        for _ in range(mock_count):
            contrast = rng.normal(0, np.sqrt(power / cell_size**3), len(corners))
            points, point_weights = draw_points(
                rng.poisson(means * np.maximum(1 + contrast, 0)), weights
            )
            mocks.append(
                jaxmf.power_multipoles(points, grid, edges, weights=point_weights, **options)
            )
        poles = np.array([mock.poles for mock in mocks])
        volume = np.sum((density * power * weights) ** 2) * cell_size**3
        shared = {"ells": (0, 2), "number_density": 1 / float(mocks[0].shot_noise)}
        matrices = (
            power_covariance(edges, poles.mean(axis=0), **shared, **{name: volume})
            for name in ("effective_volume", "volume")
        )
        variances = poles.var(axis=0, ddof=1).ravel()
        ratios = (f"{np.sqrt(np.mean(np.diag(matrix) / variances)):.2f}" for matrix in matrices)
        print(
            f"| {near:g} to {far:g} | {poles[:, 0].mean():.0f} | {' | '.join(ratios)} |", flush=True
        )


def measure_coverage(trial_count: int = 100) -> None:
    """Measure the coverage of three bins in `bphi`, with all true values drawn from the priors."""
    rng, ranks, divergences = np.random.default_rng(0), [], 0
    priors = {"b1": Uniform(1.5, 2.5), "sigma_s": Uniform(0.0, 6.0), "sn0": Normal(0.0, 0.1)}
    bases = fnl.simulate_samples([Normal(mean, 2.0) for mean in (3.0, 3.6, 3.9)])
    templates = [png.Template.from_cosmology(abacus(), tracer.z) for tracer, *_ in fnl.TRACERS]
    for trial in range(trial_count):
        truth, samples = {"f_nl": rng.uniform(-300, 300)}, []
        for index, (base, template) in enumerate(zip(bases, templates, strict=True), start=1):
            b_phi, b1 = rng.normal(base.b_phi_prior.loc, 2), rng.uniform(1.5, 2.5)
            truth |= {f"b_phi_{index}": b_phi, f"b1_{index}": b1}
            poles = base.model(b1, b_phi * truth["f_nl"], rng.uniform(0, 6), rng.normal(0, 0.1))
            noise = np.linalg.cholesky(base.covariance) @ rng.normal(size=poles.size)
            shared = {"k": base.k, "covariance": base.covariance, "b_phi_prior": base.b_phi_prior}
            samples.append(
                png.Sample(poles=poles + noise.reshape(2, -1), template=template, **shared)
            )
        chain = png.fit(
            samples, jax.random.key(trial), mode="bphi", priors=priors, effective_size=500
        )
        ranks.append([np.mean(chain.samples[name] < value) for name, value in truth.items()])
        divergences += chain.divergences
    print(f"{trial_count} trials, {divergences} divergences; for {', '.join(truth)}")
    for level in (0.68, 0.95):
        rates = np.mean(np.abs(np.array(ranks) - 0.5) < level / 2, axis=0)
        print(f"{level:.0%}: {rates.round(3)} +- {np.sqrt(level * (1 - level) / trial_count):.3f}")


if __name__ == "__main__":
    checks = {
        "table": reproduce_table_5,
        "bias": compare_b_phi,
        "covariance": compare_covariance,
        "coverage": measure_coverage,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", default=list(checks), help=", ".join(checks))
    for name in parser.parse_args().checks:
        checks[name]()
