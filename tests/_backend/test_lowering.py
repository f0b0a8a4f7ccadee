"""Check without a GPU that kernels lower for CUDA, with no host callback or long serial loop."""

import re
from functools import partial

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import DATA_DIRECTORY
from jax.extend.core import subjaxprs
from numpyro.distributions import Uniform

import jaxmf
from jaxmf import png
from jaxmf._backend import tuning
from jaxmf.emulation import Emulator, training_loop
from jaxmf.emulation.network import Network
from jaxmf.inference import Posterior
from jaxmf.inference.transitions import ChainState, KernelParameters, advance_chains
from jaxmf.mocks import HOD, Halos, populate
from jaxmf.statistics import Moments
from jaxmf.survey import PolygonMask, RectangleMask, Region, Survey

GRID, KEY = jaxmf.Grid(512, 2828.0), jax.random.key(0)
MAX_SCAN_LENGTH = 64


def make_float32_spec(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def add_gradient(function):
    return jax.value_and_grad(lambda *arguments: function(*arguments).sum())


# Each case is a function followed by its arguments.
def build_functionals_case(softness):
    box = jaxmf.Box(GRID, 15.0)
    statistic = jaxmf.MinkowskiStatistic(box, np.linspace(-1, 2, 90), softness=softness)
    return add_gradient(statistic) if softness else statistic, make_float32_spec(2_000_000, 3)


def build_power_case():
    measure = partial(jaxmf.power_multipoles, grid=GRID, k_edges=np.linspace(0, 0.4, 101))
    return add_gradient(lambda positions: measure(positions).poles), make_float32_spec(2_000_000, 3)


def build_correlation_case():
    statistic = jaxmf.CorrelationStatistic(box_size=1200, method="fast")
    measure = add_gradient(lambda weights, rows: statistic(jaxmf.Catalog(rows, weights)))
    return measure, make_float32_spec(400_000), make_float32_spec(400_000, 3)


def build_mask_case():
    lookup = PolygonMask.circles([10, 12], [0, 1], [3, 2]).lookup
    return lambda vectors: lookup(vectors), make_float32_spec(1_000_000, 3)


def build_mock_case():
    positions = np.random.default_rng(0).uniform(0, 100, (2**16, 3))
    options = {"box_size": 100, "z": 0.5, "cosmology": jaxmf.cosmology.abacus()}
    halos = Halos(np.full(len(positions), 1e13), positions, positions, **options)
    populate_halos = partial(populate, key=KEY, los="z", number_density=1e-2, capacity=2**16)
    hod = HOD(log_m_cut=12.8, log_m1=13.9, sigma=0.2, alpha=1.0, kappa=1.0)
    return add_gradient(lambda hod, halos: populate_halos(halos, hod).weights), hod, halos


def build_survey_case():
    region = Region((0.06, 0.1), RectangleMask(ra=(120, 180), dec=(0, 40)))
    options = {"radius": 12.0, "cell_size": 5.5, "softness": 0.05, "rotations": 1}
    model = Survey(region, [0.0, 0.1], number_density=1e-3, correlation=False, **options)
    rows = np.random.default_rng(0).uniform(0, 400, (2**17, 3))
    box = jaxmf.Snapshot(rows, rows, box_size=400, cosmology=jaxmf.cosmology.abacus())

    def measure(weights, model, box):
        return model(eqx.tree_at(lambda box: box.weights, box, weights), KEY)

    return add_gradient(measure), make_float32_spec(len(rows)), model, box


def build_moments_case():
    return lambda field: Moments.from_field(field, GRID), make_float32_spec(*GRID.shape)


def build_training_case():
    network = Network.init_random((11, 128, 128, 40), 1.0, np.random.default_rng(0))
    dataset = training_loop.Dataset(
        make_float32_spec(17_000, 11), make_float32_spec(17_000, 40), make_float32_spec(40)
    )
    state, batches = (
        training_loop._build_optimizer(0.0, 0.0).init(network),
        np.zeros((50, 128), np.int32),
    )
    return (
        partial(training_loop._run_optimizer_steps, robust=True),
        network,
        state,
        dataset,
        batches,
        make_float32_spec(50),
        0.1,
    )


def build_emulator_hmc_case():
    emulator = Emulator.load(DATA_DIRECTORY / "emulator_v1.h5")
    priors = {
        name: Uniform(*bounds)
        for name, bounds in zip(emulator.names, emulator.ranges.T, strict=True)
    }
    entry_count = emulator.residuals.shape[1]
    return build_hmc_case(
        Posterior(emulator, np.ones(entry_count), np.eye(entry_count), priors).target
    )


def build_fnl_hmc_case():
    pytest.importorskip("camb")
    tracer = {"z": 1.1, "volume": 5e9, "number_density": 2e-4, "b1": 2.1}
    edges, cosmology = np.linspace(0.006, 0.1, 48), jaxmf.cosmology.abacus()
    return build_hmc_case(
        png.posterior(png.Sample.simulated(edges, cosmology=cosmology, **tracer)).target
    )


def build_hmc_case(target):
    parameter_count = len(target.priors.names)
    leaves, structure = jax.tree.flatten(target)
    arrays, static_leaves = eqx.partition(leaves, eqx.is_array)
    state = ChainState(
        make_float32_spec(1024, parameter_count),
        make_float32_spec(1024),
        make_float32_spec(1024, parameter_count),
    )
    parameters = KernelParameters(
        make_float32_spec(parameter_count, parameter_count),
        make_float32_spec(),
        np.array(8, np.int32),
        make_float32_spec(),
        make_float32_spec(),
    )

    def take_step(arrays, *arguments):
        return advance_chains(
            arrays, (tuple(static_leaves), structure), "hmc", *arguments, (KEY, 0)
        )

    return take_step, arrays, state, parameters


def find_loops(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("scan", "while"):
            yield equation
        if equation.primitive.name == "pair_sum":  # Its loops appear only when it is lowered.
            body = jax.make_jaxpr(partial(equation.primitive.impl, **equation.params))
            yield from find_loops(body(*(value.aval for value in equation.invars)).jaxpr)
    for subjaxpr in subjaxprs(jaxpr):
        yield from find_loops(subjaxpr)


def compute_max_array_size(jaxpr):
    sizes = (getattr(out.aval, "size", 0) for equation in jaxpr.eqns for out in equation.outvars)
    return max([0, *sizes, *map(compute_max_array_size, subjaxprs(jaxpr))])


@pytest.mark.parametrize(
    "build_case",
    [
        *(
            pytest.param(partial(build_functionals_case, s), id=f"softness {s}")
            for s in (0.0, 0.03)
        ),
        build_moments_case,
        build_power_case,
        build_correlation_case,
        build_mask_case,
        build_mock_case,
        build_survey_case,
        build_training_case,
        build_emulator_hmc_case,
        build_fnl_hmc_case,
    ],
)
@pytest.mark.long_running
def test_kernels_lower_for_cuda_with_no_callback_or_serial_loop(build_case, set_tuning):
    set_tuning(**tuning._ACCELERATOR._asdict())
    function, *arguments = build_case()
    traced = jax.jit(function).trace(*arguments)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)|lapack", text)
    for loop in find_loops(traced.jaxpr.jaxpr):
        if loop.primitive.name == "scan":
            assert loop.params["length"] <= MAX_SCAN_LENGTH
        else:  # The trip count depends on the data, so each iteration must be parallel.
            assert compute_max_array_size(loop.params["body_jaxpr"].jaxpr) >= 1024
