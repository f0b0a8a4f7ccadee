"""Cases of `speed.py`: painting, smoothing and the Minkowski functionals."""

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from timing import (
    CORES,
    Baseline,
    Case,
    bind_eager,
    bind_interfaces,
    build_fft_baseline,
    import_peer,
)

import jaxmf

# The cell size and smoothing radius of arXiv:2501.01698, and 2 million galaxies at 512^3.
CELL_SIZE, RADIUS, GALAXIES_PER_NODE = 2828 / 512, 15.0, 2e6 / 512**3
BASELINE_THRESHOLD_COUNT = 8
UNIFORM_THRESHOLDS = np.linspace(-4, 4, 120, dtype=np.float32)
RANDOM_THRESHOLDS = np.random.default_rng(0).uniform(-4, 4, 360).astype(np.float32)
CURVE_THRESHOLDS = [np.linspace(-0.6 - k / 30, 1 + k / 7, 60 + 20 * k) for k in range(4)]


def make_grid(scale: float, shape: tuple[int, int, int] = (512, 512, 512)) -> jaxmf.Grid:
    nodes = np.round(np.multiply(shape, scale))
    return jaxmf.Grid(nodes, nodes * CELL_SIZE)


def format_shape(grid: jaxmf.Grid) -> str:
    return f"{grid.shape[0]}^3" if len(set(grid.shape)) == 1 else "x".join(map(str, grid.shape))


def make_gaussian_field(grid: jaxmf.Grid, seed: int) -> jax.Array:
    field = jaxmf.smooth(jax.random.normal(jax.random.key(seed), grid.shape), grid, RADIUS)
    return jax.block_until_ready(field / field.std())


def make_clustered_galaxies(grid: jaxmf.Grid, rng: np.random.Generator) -> jax.Array:
    """Return positions in clusters of about four galaxies, in random order."""
    count = round(GALAXIES_PER_NODE * grid.size)
    centres = rng.uniform(0, grid.box_size, (count // 4, 3))
    positions = centres[rng.integers(len(centres), size=count)] + rng.normal(0, 5, (count, 3))
    return jnp.asarray(positions % grid.box_size, jnp.float32)


@jax.jit
def measure_naively(field: jax.Array, thresholds: jax.Array) -> jax.Array:
    """Evaluate Crofton's formulae with one pass over `field` for each threshold."""

    def measure_at(threshold: jax.Array) -> jax.Array:
        def dilate(cells: jax.Array, axis: int) -> jax.Array:
            return cells | jnp.roll(cells, -1, axis)

        cubes = field > threshold
        faces = [dilate(cubes, axis) for axis in range(3)]
        edges = [dilate(faces[axis], (axis + 1) % 3) for axis in range(3)]
        n3, n0 = cubes.sum(), dilate(edges[0], 2).sum()
        n2, n1 = (sum(part.sum() for part in parts) for parts in (faces, edges))
        sums = [n3, 2 / 9 * (n2 - 3 * n3), 2 / 9 * (n1 - 2 * n2 + 3 * n3), n0 - n1 + n2 - n3]
        return jnp.stack(sums) / (field.size * CELL_SIZE ** jnp.arange(4))

    return jax.lax.map(measure_at, thresholds)


def generate_painting_baselines(
    galaxies: jax.Array, grid: jaxmf.Grid, scheme: str
) -> Iterator[Baseline]:
    positions, side, calls = np.array(galaxies), float(grid.box_size[0]), {}
    if assign := import_peer("MAS_library", "MA"):
        calls["Pylians"] = lambda field: assign(positions, field, side, scheme.upper())
    if scheme == "tsc" and (tsc := import_peer("abacusnbody.analysis.tsc", "tsc_parallel")):
        calls["abacusutils"] = lambda field: tsc(positions, field, side, nthread=CORES)

    def paint_with(name: str) -> np.ndarray:
        calls[name](field := np.zeros(grid.shape, np.float32))
        return field

    expected = np.asarray(jaxmf.paint(galaxies, grid, scheme=scheme))
    for name in calls:
        np.testing.assert_allclose(paint_with(name)[:8], expected[:8], atol=1e-3)
        yield Baseline(name, partial(paint_with, name))


def smooth_with_scipy(field: np.ndarray) -> np.ndarray:
    modes = scipy.fft.rfftn(field, workers=CORES)
    x, y, z = (
        np.exp(-0.5 * (2 * np.pi * np.fft.fftfreq(n, CELL_SIZE) * RADIUS) ** 2).astype(np.float32)
        for n in field.shape
    )
    modes *= x[:, None, None]
    modes *= np.outer(y, z[: modes.shape[2]])
    return scipy.fft.irfftn(modes, field.shape, workers=CORES, overwrite_x=True)


def fields_cases(scale: float) -> Iterator[Case]:
    grid = make_grid(scale)
    galaxies = make_clustered_galaxies(grid, np.random.default_rng(0))
    for scheme in ("cic", "tsc"):
        calls = bind_interfaces(partial(jaxmf.paint, scheme=scheme), galaxies, grid)
        baselines = list(generate_painting_baselines(galaxies, grid, scheme))
        yield Case(f"painting, {scheme.upper()}, {format_shape(grid)}", calls, baselines)
    for grid in (make_grid(scale), make_grid(scale, (301, 427, 255))):
        field = jax.random.normal(jax.random.key(0), grid.shape)
        calls = bind_interfaces(jaxmf.smooth, field, grid, RADIUS)
        baseline = Baseline("SciPy's FFT", partial(smooth_with_scipy, np.asarray(field)))
        yield Case(f"smoothing, {format_shape(grid)}", calls, [baseline])


def run_acm(count_slice: Callable, field: jax.Array) -> jax.Array:
    with jax.enable_x64():
        return sum_acm_slices(count_slice, field, UNIFORM_THRESHOLDS)


@partial(jax.jit, static_argnums=0)
def sum_acm_slices(count_slice: Callable, field: jax.Array, thresholds: jax.Array) -> jax.Array:
    """Run acm's kernel inside one `jit`, on 32 slices at a time as acm does from Python."""
    planes = jnp.stack([field, jnp.roll(field, -1, 0)], axis=1)
    sums, volumes = jax.lax.map(
        lambda pair: count_slice(pair, thresholds, -1e30), planes, batch_size=32
    )
    return sums.sum(axis=0) / (volumes.sum() * CELL_SIZE ** jnp.arange(4))


def generate_estimator_baselines(grid: jaxmf.Grid, field: jax.Array) -> Iterator[Baseline]:
    """Yield the other estimators for `UNIFORM_THRESHOLDS`, checking each against jaxmf."""
    expected = np.asarray(jaxmf.minkowski_functionals(field, grid, UNIFORM_THRESHOLDS))
    peak = np.abs(expected).max(axis=0)
    subset = slice(None, None, len(UNIFORM_THRESHOLDS) // BASELINE_THRESHOLD_COUNT)

    def assert_close(curves: jax.Array, rows: slice) -> None:
        np.testing.assert_allclose(curves / peak, expected[rows] / peak, atol=1e-5)

    if measure := import_peer("MFs_library", "MFs"):

        def run_pylians() -> None:
            with contextlib.redirect_stdout(io.StringIO()):
                assert_close(
                    measure(values, CELL_SIZE, -1e30, UNIFORM_THRESHOLDS).MFs3D, slice(None)
                )

        values = np.array(field)
        yield Baseline("Pylians", run_pylians)
    # Importing acm switches JAX to float64, which only its own calls may use.
    is_float64 = jax.config.jax_enable_x64
    count_slice = import_peer("acm.estimators.galaxy_clustering.jaxmf", "minkowski_slice_jax")
    jax.config.update("jax_enable_x64", is_float64)
    if count_slice:
        acm = Baseline("acm", partial(run_acm, count_slice, field))
        assert_close(np.asarray(acm.call()), slice(None))
        yield acm
    yield Baseline(
        "plain JAX",
        lambda: assert_close(measure_naively(field, UNIFORM_THRESHOLDS[subset]), subset),
        len(UNIFORM_THRESHOLDS) / BASELINE_THRESHOLD_COUNT,
    )


def measure_masked(
    field: jax.Array, grid: jaxmf.Grid, thresholds: jax.Array, mask: jax.Array
) -> jax.Array:
    return jaxmf.minkowski_functionals(field, grid, thresholds, mask=mask)


def functionals_cases(scale: float) -> Iterator[Case]:
    hard, grid = jaxmf.minkowski_functionals, make_grid(scale)
    field, size = make_gaussian_field(grid, seed=0), format_shape(grid)
    fft, forward = build_fft_baseline(field), ("eager", "jit", "vmap")
    calls = bind_interfaces(hard, field, grid, UNIFORM_THRESHOLDS, only=forward)
    yield Case(f"hard, 120 even, {size}", calls, [*generate_estimator_baselines(grid, field), fft])
    fewer_thresholds = Baseline("120 even", calls["eager"])
    for name, thresholds in (("even", np.linspace(-4, 4, 360)), ("uneven", RANDOM_THRESHOLDS)):
        calls = bind_interfaces(hard, field, grid, thresholds, only=forward)
        yield Case(f"hard, 360 {name}, {size}", calls, [fewer_thresholds, fft])
    calls = bind_interfaces(
        measure_masked, field, grid, RANDOM_THRESHOLDS, field.T > -1, only=forward
    )
    yield Case(f"hard, 360, masked, {size}", calls, [fft])
    soft = partial(hard, softness=0.1)
    yield Case(f"smooth, 360, {size}", bind_interfaces(soft, field, grid, RANDOM_THRESHOLDS), [fft])
    for grid in (make_grid(scale, (301, 427, 255)), make_grid(scale, (64, 64, 64))):
        field = jnp.exp(make_gaussian_field(grid, seed=1)) - 1
        calls = bind_interfaces(hard, field, grid, RANDOM_THRESHOLDS, only=forward)
        yield Case(
            f"hard, 360, lognormal, {format_shape(grid)}", calls, [build_fft_baseline(field)]
        )


def vector_cases(scale: float) -> Iterator[Case]:
    grid = make_grid(scale)
    galaxies, size = make_clustered_galaxies(grid, np.random.default_rng(0)), format_shape(grid)
    fft = build_fft_baseline(jnp.ones(grid.shape))
    for name, radius, softness, only in (
        ("hard", RADIUS, 0.0, ("eager", "jit", "vmap")),
        ("hard, twice the radius", 2 * RADIUS, 0.0, ("eager",)),
        ("smooth", RADIUS, 0.03, ("eager", "grad")),
    ):
        statistic = jaxmf.MinkowskiStatistic(
            jaxmf.Box(grid, radius), CURVE_THRESHOLDS, softness=softness
        )
        calls = bind_interfaces(lambda rows, measure: measure(rows), galaxies, statistic, only=only)
        yield Case(f"galaxies to data vector, {name}, {size}", calls, [fft], 4 * grid.size)


def large_cases(scale: float) -> Iterator[Case]:
    """Compare eight times the nodes and galaxies with ten calls at the default size."""

    def bind_statistic(grid: jaxmf.Grid) -> partial:
        statistic = jaxmf.MinkowskiStatistic(jaxmf.Box(grid, RADIUS), CURVE_THRESHOLDS)
        return partial(statistic, make_clustered_galaxies(grid, np.random.default_rng(0)))

    def bind_estimator(grid: jaxmf.Grid) -> partial:
        return partial(
            jaxmf.minkowski_functionals, make_gaussian_field(grid, seed=0), grid, UNIFORM_THRESHOLDS
        )

    default_grid, large_grid = make_grid(scale), make_grid(2 * scale)
    for name, bind in (
        ("galaxies to data vector", bind_statistic),
        ("hard, 120 even", bind_estimator),
    ):
        baseline = Baseline(f"ten at {format_shape(default_grid)}", bind(default_grid), 10)
        yield Case(f"{name}, {format_shape(large_grid)}", {"eager": bind(large_grid)}, [baseline])


def batch_cases(scale: float) -> Iterator[Case]:
    """Measure small mocks with different numbers of galaxies."""
    grid, rng = jaxmf.Grid(64, 64 * CELL_SIZE), np.random.default_rng(1)
    lengths = rng.integers(9000, 12000, round(256 * scale**3))
    mocks = [rng.uniform(0, 64 * CELL_SIZE, (n, 3)) for n in lengths]
    statistic = jaxmf.MinkowskiStatistic(jaxmf.Box(grid, RADIUS), np.linspace(-0.5, 0.5, 90))
    baselines = [Baseline("single calls", lambda: [statistic(mock) for mock in mocks])]
    name, intermediate_bytes = f"{len(mocks)} mocks at 64^3", 4 * grid.size * len(mocks)
    calls = bind_eager(jaxmf.measure_batch, statistic, mocks)
    yield Case(f"{name}, measure_batch", calls, baselines, intermediate_bytes)
    calls = {"jit": partial(jax.jit(jax.vmap(statistic)), jaxmf.Catalog.stack(mocks))}
    yield Case(f"{name}, vmap", calls, baselines, intermediate_bytes)
