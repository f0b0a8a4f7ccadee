import subprocess
import sys

import pytest

from jaxmf._backend.fingerprint import compute_fingerprint

SOURCE = '''
import dataclasses, functools, logging
import equinox as eqx, jax, jaxmf, numpy as np

EDGES, NAMES, LOG = np.arange(3.0), {"a", "b", "c"}, logging.getLogger("user")

@dataclasses.dataclass
class Scale:
    factor: float = 2.0
    def apply(self, x):
        return self.factor * x

class Count(jaxmf.AbstractStatistic):
    labels: list[str]
    @eqx.filter_jit
    def __call__(self, catalog):
        return catalog.weights.sum()

TOTAL = jaxmf.FunctionStatistic(lambda catalog: catalog.weights.max(), ["total"])

@jax.jit
def transform(x):
    return x + 1

def unused():
    return 7

def build(volume, power=2):
    """A docstring."""
    LOG.debug(NAMES)  # a comment
    return [Scale().apply(transform(edge)) ** power for edge in EDGES] + [build, Count, TOTAL]

result = functools.partial(build, power=5)
'''


def get_fingerprint(source):
    exec(source, namespace := {"__name__": __name__})
    return compute_fingerprint(namespace["result"])


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("return 7", "return 8", True),
        ("# a comment", "\n\n", True),
        ("A docstring.", "Another.", True),
        ("arange(3.0)", "arange(1.0, 4.0)", False),
        ("x + 1", "x + 2", False),
        ("factor * x", "factor / x", False),
        ("= 2.0", "= 3.0", False),
        ("weights.sum", "weights.mean", False),
        ("weights.max", "weights.min", False),
        ("** power", "* power", False),
        ("power=5", "power=6", False),
        ('"c"', '"d"', False),
    ],
)
def test_a_fingerprint_follows_the_code_and_data_that_are_used(old, new, is_same):
    assert (get_fingerprint(SOURCE) == get_fingerprint(SOURCE.replace(old, new))) == is_same


@pytest.mark.long_running
def test_a_fingerprint_is_the_same_in_another_process():
    script = "from jaxmf._backend.fingerprint import compute_fingerprint\n" + SOURCE
    command = [sys.executable, "-c", script + "print(compute_fingerprint(result))"]
    first, second = (subprocess.run(command, capture_output=True, check=True) for _ in range(2))
    assert first.stdout == second.stdout
