"""Cases of `speed.py`: P(k) and xi. Corrfunc and jax-power work in float32, their fastest mode."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import mocks
import numpy as np
from timing import CORES, Baseline, Case, bind_eager, bind_interfaces, import_peer

import jaxmf
from jaxmf.statistics import pair_counts

K_EDGES = np.linspace(0, 0.4, 101)
S_EDGES = np.asarray(jaxmf.CorrelationStatistic(box_size=1200).bins.s_edges)


def add_random_weights(positions: np.ndarray) -> jaxmf.Catalog:
    weights = np.random.default_rng(0).uniform(0.8, 1.2, len(positions))
    return jaxmf.Catalog(positions, weights.astype(np.float32))


def check_monopole(monopole: np.ndarray, catalog: jaxmf.Catalog, grid: jaxmf.Grid) -> None:
    """Compare a peer's P0, with its shot noise, in the bins of more than 100 modes."""
    reference = jaxmf.power_multipoles(catalog, grid, K_EDGES)
    is_well_sampled = np.asarray(reference.modes) > 100
    expected = reference.poles[0] + reference.shot_noise
    # The catalogue repeats in each octant, so that some narrow bins have no power at all.
    np.testing.assert_allclose(
        monopole[is_well_sampled], expected[is_well_sampled], rtol=0.02, atol=0.01
    )


def prepare_jax_power(catalog: jaxmf.Catalog, grid: jaxmf.Grid) -> Baseline | None:
    """Prepare jax-power's bins beforehand, and run the rest in one `jit` in float32."""
    if not import_peer("jaxpower", "MeshAttrs"):
        return None
    import jaxpower

    mesh = jaxpower.MeshAttrs(
        meshsize=grid.shape, boxsize=grid.box_size, boxcenter=grid.box_size / 2, dtype=np.float32
    )
    bins = jaxpower.BinMesh2SpectrumPoles(mesh, edges=K_EDGES, ells=(0, 2, 4))

    @jax.jit
    def measure(catalog: jaxmf.Catalog, bins: Any) -> Any:
        particles = jaxpower.ParticleField(catalog.positions, catalog.weights, attrs=mesh)
        modes = particles.paint(resampler="tsc", interlacing=2, compensate=True, out="complex")
        return jaxpower.compute_mesh2_spectrum(modes, bin=bins, los="z")

    run_peer = partial(measure, jax.device_put(catalog), bins)
    monopole = np.asarray(run_peer().get(0).value()) * (grid.size / catalog.capacity) ** 2
    check_monopole(monopole, catalog, grid)
    return Baseline("jax-power", run_peer)


def prepare_cucount(
    catalog: jaxmf.Catalog, others: jaxmf.Catalog | None = None, side: float | None = None
) -> Callable[[], jax.Array] | None:
    """Return a jitted call of cucount, which needs float64, on arrays that are on the device."""
    if not import_peer("cucount.jax", "count2"):
        return None
    import cucount.jax as cucount

    reference = pair_counts(catalog, S_EDGES, others=others, box_size=side)
    with jax.enable_x64():
        particles = [
            cucount.Particles(jnp.asarray(rows.positions, float), jnp.asarray(rows.weights, float))
            for rows in (catalog, others or catalog)
        ]
        bins = cucount.BinAttrs(s=S_EDGES, mu=(reference.mu_edges, "z" if side else "midpoint"))
        box = {"boxsize": side, "boxcenter": side / 2, "periodic": True} if side else {}
        mesh = cucount.MeshAttrs(*particles, battrs=bins, **box)
    count = jax.jit(partial(cucount.count2, battrs=bins, mattrs=mesh))

    def call() -> jax.Array:
        with jax.enable_x64():
            return count(*particles)["weight"]

    np.testing.assert_allclose(
        np.asarray(call()).sum(axis=1), reference.counts.sum(axis=1), rtol=2e-3
    )
    return call


def power_cases(scale: float) -> Iterator[Case]:
    """Measure P(k) of 2 million galaxies at 256^3, with interlaced TSC."""
    side, nodes = 2000 * scale, 2 * round(128 * scale)
    rng, grid = np.random.default_rng(0), jaxmf.Grid(nodes, side)
    octant = mocks.make_box_mock(0, side / 2, density=2.5e-4)
    positions = rng.permutation(
        (octant + side / 2 * np.indices((2, 2, 2)).T.reshape(8, 1, 3)).reshape(-1, 3)
    )
    catalog = jaxmf.Catalog(positions.astype(np.float32) % np.float32(side))

    def measure(catalog: jaxmf.Catalog) -> jax.Array:
        return jaxmf.power_multipoles(catalog, grid, K_EDGES).poles[:, 1:]

    baselines = []
    if calc_power := import_peer("abacusnbody.analysis.power_spectrum", "calc_power"):
        options = {"kbins": 100, "mubins": 1, "k_max": 0.4, "nmesh": nodes, "poles": [0, 2, 4]}
        run_peer = partial(calc_power, catalog.positions, side, nthread=CORES, **options)
        check_monopole(np.asarray(run_peer()["poles"])[:, 0], catalog, grid)
        baselines.append(Baseline("abacusutils", run_peer))
    baselines.append(prepare_jax_power(catalog, grid))
    name = f"P(k), {catalog.capacity:,} galaxies, {nodes}^3"
    yield Case(name, bind_interfaces(measure, catalog), baselines, 8 * grid.size)


def measure_xi(weights: jax.Array, positions: jax.Array, statistic: Callable) -> jax.Array:
    return statistic(jaxmf.Catalog(positions, weights))


def box_xi_cases(scale: float) -> Iterator[Case]:
    """Measure xi of 415,000 galaxies in a box of 1,200 Mpc/h."""
    side, baselines = 1200 * scale, []
    catalog = add_random_weights(mocks.make_box_mock(0, side))
    if count := import_peer("Corrfunc.theory", "DDsmu"):
        columns = catalog.positions.T.copy()
        run_peer = partial(count, 1, CORES, S_EDGES, 1.0, 120, *columns, boxsize=side)
        reference = pair_counts(catalog.positions, S_EDGES, box_size=side).counts.sum(axis=1)
        np.testing.assert_allclose(
            run_peer()["npairs"].reshape(36, -1).sum(axis=1), reference, rtol=2e-3
        )
        weights = {"weights1": catalog.weights, "weight_type": "pair_product"}
        baselines = [
            Baseline("Corrfunc", partial(run_peer, **weights)),
            Baseline("unweighted", run_peer),
        ]
    if cucount := prepare_cucount(catalog, side=side):
        baselines.append(Baseline("cucount", cucount))
    for method in ("exact", "fast"):
        statistic = jaxmf.CorrelationStatistic(box_size=side, method=method)
        calls = bind_interfaces(
            measure_xi, catalog.weights, jax.device_put(catalog.positions), statistic
        )
        yield Case(f"box xi, {method}, {catalog.capacity:,} galaxies", calls, baselines)


def survey_xi_cases(scale: float) -> Iterator[Case]:
    """Measure xi of up to 275,000 galaxies in a cap like CMASS North, with 10 times the randoms."""
    galaxies, fraction, baselines = mocks.make_survey_mock(0), min(scale**2, 1), []
    catalog = add_random_weights(galaxies[: round(fraction * len(galaxies))])
    randoms = add_random_weights(mocks.make_survey_randoms(10 * fraction))
    if count := import_peer("Corrfunc.mocks", "DDsmu_mocks"):
        arguments = (1, CORES, 1.0, 120, S_EDGES, *convert_to_sky(catalog.positions))
        options = {
            "is_comoving_dist": True,
            "weights1": catalog.weights,
            "weight_type": "pair_product",
        }
        cross = dict(zip(("RA2", "DEC2", "CZ2"), convert_to_sky(randoms.positions), strict=True))
        cross["weights2"] = randoms.weights

        def run_peer() -> list:
            with warnings.catch_warnings(action="ignore"):  # Corrfunc warns of float32's precision
                return [count(1, *arguments, **options), count(0, *arguments, **options, **cross)]

        baselines = [Baseline("Corrfunc", run_peer)]
    if count_auto := prepare_cucount(catalog):
        count_cross = prepare_cucount(catalog, randoms)
        baselines.append(Baseline("cucount", lambda: [count_auto(), count_cross()]))

    def count_exactly(catalog: jaxmf.Catalog, randoms: jaxmf.Catalog) -> list:
        return [pair_counts(catalog, S_EDGES, others=others) for others in (None, randoms)]

    name = f"{catalog.capacity:,} galaxies"
    yield Case(
        f"survey xi, exact DD and DR, {name}",
        bind_eager(count_exactly, *jax.device_put((catalog, randoms))),
        baselines,
    )
    prepared = []

    def prepare() -> None:
        prepared[:] = [jaxmf.CorrelationStatistic(randoms=randoms, method="fast")]

    yield Case("survey xi, fast, preparing", bind_eager(prepare))
    if not prepared:
        prepare()
    calls = bind_interfaces(
        measure_xi, catalog.weights, jax.device_put(catalog.positions), prepared[0]
    )
    yield Case(f"survey xi, fast, {name}", calls, baselines)


def convert_to_sky(positions: np.ndarray) -> tuple[np.ndarray, ...]:
    (x, y, z), distance = positions.T, np.linalg.norm(positions, axis=1)
    return np.rad2deg(np.arctan2(y, x)) % 360, np.rad2deg(np.arcsin(z / distance)), distance
