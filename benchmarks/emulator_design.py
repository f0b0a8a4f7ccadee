"""A small version of arXiv:2501.01698's training set: HODs on approximate halos, 85 cosmologies."""

from pathlib import Path
from tempfile import gettempdir

import jax
import numpy as np

import jaxmf
from jaxmf.cosmology import EMULATOR_COSMOLOGIES, abacus
from jaxmf.mocks import CMASS_RANGES, approximate_halos, hod_design, populate

BOX_SIZE, NUMBER_DENSITY, HOD_COUNT, COVARIANCE_MOCK_COUNT = 400.0, 2.4e-4, 200, 600
NAMES = ("omega_b", "omega_cdm", "sigma8", "n_s", "n_run", "n_eff", "w0", "wa", *CMASS_RANGES)
TEST_GROUPS, REPEAT_COUNT = range(5), 4
GRID = jaxmf.Grid(64, BOX_SIZE)
STATISTIC = jaxmf.MinkowskiStatistic(jaxmf.Box(GRID, 15.0), np.linspace(-0.7, 1.5, 15))


@jax.jit
def measure_hods(halos: jaxmf.mocks.Halos, hods: jaxmf.mocks.HOD, key: jax.Array) -> tuple:
    """Return each HOD's data vector, and its number density before downsampling."""

    def measure_hod(hod_and_key: tuple) -> tuple:
        options = {"los": "z", "capacity": 2**15, "allow_fewer": True}
        galaxies = populate(halos, *hod_and_key, number_density=NUMBER_DENSITY, **options)
        return STATISTIC(galaxies), galaxies.available_density

    return jax.lax.map(measure_hod, (hods, jax.random.split(key, len(hods))))


def generate_dataset(hod_count: int, covariance_mock_count: int) -> dict[str, np.ndarray]:
    """Measure the design. Test cosmologies are repeated, to separate HOD noise from model error."""
    rows, repeats = [], []
    for group, name in enumerate(EMULATOR_COSMOLOGIES):
        cosmology, hods = abacus(name), hod_design(hod_count, seed=group)
        halos = approximate_halos(cosmology, GRID, 0.5, jax.random.key(0)).allow_truncation()
        cosmological = [
            cosmology.omega_b,
            cosmology.omega_cdm,
            cosmology.sigma8,
            cosmology.n_s,
            cosmology.alpha_s,
            cosmology.n_ur + 1.0132,
            cosmology.w0,
            cosmology.wa,
        ]
        columns = {**vars(hods), "log_sigma": np.log10(hods.sigma)}
        parameters = np.column_stack(
            [np.tile(cosmological, (hod_count, 1)), *map(columns.get, CMASS_RANGES)]
        )
        statistics, densities = measure_hods(halos, hods, jax.random.key(group))
        rows.append((parameters, statistics, densities, [group] * hod_count))
        if group in TEST_GROUPS:
            keys = jax.random.split(jax.random.key(1000 + group), REPEAT_COUNT)
            repeats.append(np.stack([measure_hods(halos, hods, key)[0] for key in keys], axis=1))
    hod = jaxmf.mocks.HOD(log_m_cut=12.8, log_m1=13.9, sigma=0.25, alpha=1.1, kappa=1.0)
    phases = (
        approximate_halos(abacus(), GRID, 0.5, jax.random.key(1 + index))
        for index in range(covariance_mock_count)
    )
    mocks = (
        populate(halos, hod, jax.random.key(index), number_density=NUMBER_DENSITY, los="z")
        for index, halos in enumerate(phases)
    )
    names = ("parameters", "statistics", "densities", "groups")
    table = dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))
    return {
        **table,
        "repeats": np.concatenate(repeats),
        "mocks": jaxmf.measure_batch(STATISTIC, mocks),
    }


def load_dataset(scale: float = 1) -> dict[str, np.ndarray]:
    """Load the design from the temporary directory. Generating it takes 6 minutes on 2 cores."""
    hod_count = round(HOD_COUNT * scale**2)
    covariance_mock_count = max(round(COVARIANCE_MOCK_COUNT * scale**2), 100)
    path = Path(gettempdir()) / f"jaxmf_emulator_design_{hod_count}.npz"
    if not path.exists():
        np.savez(path, **generate_dataset(hod_count, covariance_mock_count))
    return dict(np.load(path))
