"""Cases of `speed.py`: the HOD, and the approximate simulator."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from timing import BATCH, CORES, Baseline, Case, bind_eager, import_peer

import jaxmf
from jaxmf.mocks import HOD, Draws, Halos, Particles, capacity_needed, expected_counts, populate

COSMOLOGY, KEY = jaxmf.cosmology.abacus("c000"), jax.random.key(0)
# LRG1 of arXiv:2607.01314, with AbacusHOD's names and as an `HOD`.
ABACUS_PARAMETERS = {"logM_cut": 12.79, "logM1": 13.88, "sigma": 0.15, "alpha": 1.07, "kappa": 1.4}
ABACUS_PARAMETERS |= {"alpha_c": 0.33, "alpha_s": 0.8, "ic": 0.7}
LRG1 = HOD(**dict(zip(jaxmf.mocks.hod.lrg.PARAMETERS, ABACUS_PARAMETERS.values(), strict=False)))


def bind_populate_interfaces(halos: Halos) -> dict[str, partial]:
    """Return a call that generates one mock for each interface."""
    make_mock = partial(populate, los="z", capacity=capacity_needed(halos, LRG1))

    def compute_loss(hod: HOD, halos: Halos) -> jax.Array:
        galaxies = make_mock(halos, hod, KEY)
        return galaxies.weights @ galaxies.positions[:, 2]

    batched = jax.jit(jax.vmap(make_mock, (None, None, 0)))
    return {
        "eager": partial(populate, halos, LRG1, KEY, los="z"),
        "jit": partial(jax.jit(make_mock), halos, LRG1, KEY),
        "vmap": partial(batched, halos, LRG1, jax.random.split(KEY, BATCH)),
        "grad": partial(jax.jit(jax.value_and_grad(compute_loss)), LRG1, halos),
    }


def hod_cases(scale: float) -> Iterator[Case]:
    """Populate 10 million halos above 10^12 Msun/h, with 20 million particles or NFW profiles."""
    rng, count, side = np.random.default_rng(0), round(1e7 * scale**3), 1370 * scale
    small_box = jaxmf.mocks.approximate_halos(COSMOLOGY, jaxmf.Grid(64, 500.0), 0.5, KEY)
    masses = rng.choice(small_box.masses, count).astype(np.float32)
    positions = side * (rng.random((count, 3), np.float32) - 0.5)
    velocities = 300 * rng.standard_normal((count, 3), np.float32)
    counts = 1 + rng.multinomial(count, masses / masses.sum(dtype=np.float64).item() * (1 - 1e-6))
    hosts = np.repeat(np.arange(count, dtype=np.int32), counts)
    particles = Particles(hosts, positions[hosts], 2 * velocities[hosts])
    draws = Draws(rng.random(count, np.float32), rng.random(len(hosts), np.float32), velocities)
    make_halos = partial(
        Halos, masses, positions, velocities, box_size=side, z=0.5, cosmology=COSMOLOGY
    )

    yield Case(f"populate, NFW, {count:,} halos", bind_populate_interfaces(make_halos()))
    halos, baselines = make_halos(particles=particles, draws=draws), []
    if gen_gals := import_peer("abacusnbody.hod.GRAND_HOD", "gen_gals"):
        run_abacus = bind_gen_gals(gen_gals, halos, particles, draws, counts)
        galaxy_count = populate(halos, LRG1, halos.draws, los="z").count
        np.testing.assert_allclose(len(run_abacus()["LRG"]["x"]), galaxy_count, rtol=1e-5)
        baselines.append(Baseline("AbacusHOD", run_abacus))
    yield Case(f"populate, particles, {count:,} halos", bind_populate_interfaces(halos), baselines)
    yield Case("expected counts", bind_eager(expected_counts, halos, LRG1))


def bind_gen_gals(gen_gals, halos: Halos, particles: Particles, draws: Draws, counts: np.ndarray):
    """Bind `gen_gals` to the float64 arrays that AbacusHOD stages, so that staging is not timed."""
    hosts, zeros = particles.hosts.astype(int), np.zeros(len(particles.hosts))
    halo_columns = {"pos": halos.positions, "vel": halos.velocities, "mass": halos.masses}
    halo_columns |= {"multis": halos.multiplicities, "randoms": draws.centrals}
    halo_columns["veldev"] = draws.velocities
    halo_columns |= dict.fromkeys(("deltac", "fenv", "shear"), zeros[: len(halos)])
    particle_columns = {
        "pos": particles.positions,
        "vel": particles.velocities,
        "randoms": draws.satellites,
        "hvel": halo_columns["vel"][hosts],
        "hmass": halo_columns["mass"][hosts],
        "weights": 1 / counts[hosts],
    }
    unused = ("deltac", "fenv", "shear", "ranks", "ranksv", "ranksp", "ranksr", "ranksc")
    particle_columns |= dict.fromkeys(unused, zeros)
    staged = [
        {prefix + name: np.asarray(values, float) for name, values in table.items()}
        for prefix, table in (("h", halo_columns), ("p", particle_columns))
    ]
    staged[0]["hid"], staged[1]["phid"], staged[1]["pinds"] = np.arange(len(halos)), hosts, hosts
    box = {"z": 0.5, "velz2kms": float(halos.kms_per_mpch), "Lbox": float(halos.box_size[0])}
    tracers = {"LRG": ABACUS_PARAMETERS | dict.fromkeys(("s", "s_v", "s_p", "s_r"), 0.0)}
    box |= {"origin": None, "Mpart": 2.1e9}
    return partial(gen_gals, *staged, tracers, box, CORES, False, True, False, False)


def simulator_cases(scale: float) -> Iterator[Case]:
    """Simulate a box of 2 Gpc/h at z = 0.5, down to 10^12 Msun/h."""
    grid = jaxmf.Grid(2 * round(128 * scale), 2000 * scale)
    calls = bind_eager(jaxmf.mocks.approximate_halos, COSMOLOGY, grid, 0.5, KEY)
    yield Case(f"approximate halos, {grid.shape[0]}^3", calls)
