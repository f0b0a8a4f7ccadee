"""Cases of `speed.py`: f_NL fits, and a prior on b_phi."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from timing import Baseline, Case, bind_eager

from jaxmf import png
from jaxmf.cosmology import abacus
from jaxmf.mocks import Halos

K_EDGES = np.linspace(0.006, 0.1, 48)
# Each tracer with its number density in (h/Mpc)^3 and its b1.
TRACERS = [(png.LRG1, 5e-4, 1.8), (png.LRG2, 5e-4, 2.0), (png.LRG3, 1.9e-4, 2.13)]


def simulate_samples(priors: list, **options) -> list[png.Sample]:
    """Simulate the last ``len(priors)`` redshift bins, each with its prior on b_phi."""
    return [
        png.Sample.simulated(
            K_EDGES,
            cosmology=abacus(),
            z=tracer.z,
            effective_volume=tracer.effective_volume,
            number_density=number_density,
            b1=b1,
            b_phi_prior=prior,
            **options,
        )
        for (tracer, number_density, b1), prior in zip(TRACERS[-len(priors) :], priors, strict=True)
    ]


def run_numpyro_nuts(data: list[png.Sample], mode: str, size: int) -> None:
    """Run one chain of NumPyro's NUTS for `size` steps, the requested effective sample size."""
    from numpyro.infer import MCMC, NUTS

    model = png.posterior(data, mode=mode).model
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=size, progress_bar=False)
    mcmc.run(jax.random.key(1))
    jax.block_until_ready(mcmc.get_samples())


def build_separate_universe(count: int) -> png.SeparateUniverse:
    rng = np.random.default_rng(0)
    masses = 2e11 * rng.uniform(1e-4, 1, count) ** -0.95
    positions = rng.random((count, 3), np.float32) * 700
    ranks = {
        f"{name}_ranks": rng.uniform(-0.5, 0.5, count) for name in ("concentration", "environment")
    }
    pair = [
        Halos(
            masses * sigma8,
            positions,
            positions,
            box_size=700,
            z=1.1,
            cosmology=abacus().replace(sigma8=sigma8),
            **ranks,
        )
        for sigma8 in (0.85, 0.77)
    ]
    return png.SeparateUniverse(*pair)


def fnl_cases(scale: float) -> Iterator[Case]:
    size, count = round(20_000 * scale**3), round(1e7 * scale**3)
    for mode, bin_count in (("b-p", 1), ("bphi", 3)):
        data = simulate_samples(
            [png.BPhiPrior(3.5, 2.0, "")] * bin_count, f_nl=30.0, key=jax.random.key(0)
        )
        calls = bind_eager(png.fit, data, jax.random.key(1), mode=mode, effective_size=size)
        nuts = Baseline("as many NUTS steps", partial(run_numpyro_nuts, data, mode, size))
        yield Case(
            f"f_NL, {mode}, {bin_count} of 3 bins, {size:,} effective samples", calls, [nuts]
        )
    calls = bind_eager(build_separate_universe(count).prior, png.LRG3.draw(1000))
    yield Case(f"b_phi of 1,000 HODs, 2 x {count:,} halos", calls)
