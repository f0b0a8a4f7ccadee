import gc
import itertools
import os
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

# Test workers share one GPU, where there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests spend most of their time compiling, and JAX 0.10's older code generator is faster.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_llvm_disable_expensive_passes=true --xla_backend_optimization_level=1"
    + " --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10."),
)
# The workers, their subprocesses and later runs share one compilation cache.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ["JAX_NUM_CPU_DEVICES"] = "3"
# abacusutils would compile for half a minute, to read a few hundred halos.
os.environ.setdefault("NUMBA_DISABLE_JIT", "1")

import jax
import numpy as np
import pytest

from jaxmf._backend import tuning

jax.config.update("jax_numpy_rank_promotion", "raise")
_TEST_COUNTER = itertools.count()
_PRODUCT_CPU_TUNING = tuning._CPU
# Each concurrent scatter of a histogram is compiled separately, so most tests use only two.
tuning._CPU = tuning._CPU._replace(scatter_count=2)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects tests
def pytest_collection_modifyitems(items):
    """Run `optimized` tests first, so that they do not reuse unoptimised kernels."""
    items.sort(key=lambda item: item.get_closest_marker("optimized") is None)
    for item in items:
        if item.get_closest_marker("optimized"):
            item.add_marker(pytest.mark.long_running)


@pytest.fixture(autouse=True)
def _freeze_garbage_collector():
    """Exclude JAX's caches, which grow to millions of objects, from garbage collection."""
    gc.collect(1)
    gc.freeze()


@pytest.fixture(autouse=True)
def _limit_memory_maps():
    """Free compiled kernels before XLA crashes at Linux's default limit of 65,530 memory maps."""
    maps = Path("/proc/self/maps")
    if next(_TEST_COUNTER) % 10 == 0 and maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()


@pytest.fixture(autouse=True)
def _optimize_only_marked_tests(request):
    """Disable XLA's optimisations for tests that run too briefly to amortise them."""
    is_short = request.node.get_closest_marker("optimized") is None
    jax.config.update("jax_disable_most_optimizations", is_short)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def reference_data():
    if "JAXMF_REFERENCE_DATA" not in os.environ:
        pytest.skip("JAXMF_REFERENCE_DATA is not set")
    return Path(os.environ["JAXMF_REFERENCE_DATA"])


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def one_device(monkeypatch):
    """Expose only one device, because sharding chains across CPU devices is slower."""
    first_device = jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda *_, **__: first_device)


@pytest.fixture
def set_tuning():
    """Yield a function that overrides tuning constants until the end of the test."""
    with ExitStack() as overrides:

        def override_constants(**constants):
            overrides.enter_context(
                tuning.override_tuning(tuning.get_tuning()._replace(**constants))
            )

        yield override_constants


@pytest.fixture
def product_tuning():
    """Restore the CPU constants that the package ships, until the end of the test."""
    with tuning.override_tuning(_PRODUCT_CPU_TUNING):
        yield _PRODUCT_CPU_TUNING


@pytest.fixture
def compilations():
    """Yield a list that receives the duration of each compilation."""
    durations = []

    def record_compilation(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield durations
    jax.monitoring.unregister_event_duration_listener(record_compilation)
