import jax
import numpy as np
import pytest

from jaxmf import Grid, JointStatistic, PowerStatistic, measure_batch, power_multipoles

GRID, EDGES = Grid(16, 160), [0.03, 0.1, 0.2]


def test_the_vector_is_the_multipoles_in_order(rng):
    catalogs = [rng.uniform(0, 160, (count, 3)) for count in (700, 900)]
    statistic = PowerStatistic(GRID, EDGES)
    expected = [power_multipoles(each, GRID, EDGES, ells=(0, 2)) for each in catalogs]
    vectors = measure_batch(JointStatistic(statistic), catalogs, devices=jax.devices()[:1])
    np.testing.assert_allclose(vectors, [power.poles.ravel() for power in expected], atol=0.05)
    assert statistic.labels == ["P0(k=0.065)", "P0(k=0.15)", "P2(k=0.065)", "P2(k=0.15)"]
    assert (statistic.method, statistic.lengths) == (expected[0].method, (2, 2))


def test_a_survey_statistic_can_be_an_argument_of_jit(rng):
    galaxies, randoms = (rng.uniform(340, 440, (count, 3)) for count in (500, 3000))
    grid = Grid(16, 160, origin=310, periodic=False)
    statistic = PowerStatistic(grid, EDGES, ells=[0], randoms=randoms)
    expected = power_multipoles(galaxies, grid, EDGES, ells=[0], randoms=randoms).poles.ravel()
    vector = jax.jit(PowerStatistic.__call__)(statistic, galaxies)
    np.testing.assert_allclose(vector, expected, rtol=1e-3, atol=0.05)


@pytest.mark.parametrize(
    ("edges", "message"),
    [([0.1, 0.4], "beyond the grid's Nyquist"), ([0.01, 0.03, 0.1], "from 0.01 to 0.03 h/Mpc")],
)
def test_a_bin_that_would_be_nan_is_an_error(edges, message):
    with pytest.raises(ValueError, match=message):
        PowerStatistic(GRID, edges)
