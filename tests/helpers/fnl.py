"""Synthetic inputs for the tests of `jaxmf.png` and of `jaxmf fnl`."""

import numpy as np

from jaxmf import png
from jaxmf.cosmology import abacus
from jaxmf.mocks import Halos

K_EDGES = np.linspace(0.006, 0.1, 48)
THEORY = {"cosmology": abacus(), "z": 1.1}
TRACER = {"number_density": 2e-4, "b1": 2.1, **THEORY}
QUASAR_B_PHI = 2 * 1.686 * (2.1 - 1.6)


def simulate_quasars(**volume):
    """Return a noiseless sample with p = 1.6 and f_NL = 50, for a volume or effective volume."""
    return png.Sample.simulated(K_EDGES, **TRACER, f_nl=50.0, b_phi=QUASAR_B_PHI, **volume)


def make_power_law_halos(sigma8, count=60_000):
    """Return halos with n(>M) proportional to sigma8^2 / M, so that b_phi is 4 for any HOD."""
    rng = np.random.default_rng(0)
    masses = 2e16 * sigma8**2 / (np.arange(count * sigma8**2) + 10.5)
    positions, velocities = rng.uniform(0, 100, (2, len(masses), 3))
    box = {"box_size": 100.0, "z": 1.1, "cosmology": abacus().replace(sigma8=sigma8)}
    ranks = rng.uniform(-0.5, 0.5, len(masses))
    return Halos(masses, positions, velocities, environment_ranks=ranks, approximate=True, **box)
