"""Conversions are tested with stubs, and with the real packages if they are installed."""

from types import SimpleNamespace

import numpy as np
import pytest

import jaxmf
from jaxmf.statistics import from_pycorr, from_pypower


def import_cosmodesi_package(name, attribute):
    package = pytest.importorskip(name, reason=f"cosmodesi's {name} is not installed")
    if not hasattr(package, attribute):
        pytest.skip(f"this {name} is not cosmodesi's")
    return package


def make_pycorr_stub(xi, mu_edges, **overrides):
    edges = [np.arange(len(xi) + 1.0), mu_edges]
    fields = {"corr": xi, "edges": edges, "mode": "smu", "name": "landyszalay"}
    return SimpleNamespace(**fields | overrides)


@pytest.mark.parametrize("lowest_mu", [-1, 0])
def test_from_pycorr_recovers_known_multipoles(lowest_mu):
    edges = np.linspace(lowest_mu, 1, 2001)
    xi = np.outer([1, 2], 3 + np.diff(edges**3 - edges) / np.diff(edges) / 2)
    result = from_pycorr(make_pycorr_stub(xi, edges), ells=(0, 2, 4))
    np.testing.assert_allclose(result.poles, [[3, 6], [1, 2], [0, 0]], atol=1e-4)
    assert (result.s.tolist(), result.method) == ([0.5, 1.5], "exact")


def test_from_pycorr_excludes_empty_cells(reference_data):
    data = np.load(reference_data / "reference/xi_sky.npz")
    result = from_pycorr(make_pycorr_stub(data["xi"], data["mu_edges"]), ells=(0, 2, 4))
    np.testing.assert_allclose(result.poles, data["poles_ignore_nan"], atol=1e-5)


def test_unsupported_objects_raise():
    xi, edges = np.ones((2, 4)), np.linspace(-1, 1, 5)
    with pytest.raises(ValueError, match="mode must be 'smu', got 'rppi'"):
        from_pycorr(make_pycorr_stub(xi, edges, mode="rppi"))
    with pytest.raises(ValueError, match="must span -1 to 1 or 0 to 1"):
        from_pycorr(make_pycorr_stub(xi, edges * 0.8))
    for convert in (from_pycorr, from_pypower):
        with pytest.raises(TypeError, match="got ndarray"):
            convert(xi)
    assert (
        from_pycorr(make_pycorr_stub(xi, edges, name="davispeebles")).method
        == "pycorr davispeebles"
    )


PYPOWER_ATTRS = {"resampler1": "tsc", "interlacing1": 2, "los_type": "global"}


def test_from_pypower_preserves_even_multipoles_and_method():
    poles = SimpleNamespace(
        get_power=lambda complex: np.array([[5.0, 4], [9, 9], [2, 1]]),
        **{"ells": (0, 1, 2), "k": [0.1, 0.2], "edges": [[0, 0.15, 0.25]], "nmodes": [10, 30]},
        **{"shotnoise": 7.0, "wnorm": 3.0, "attrs": PYPOWER_ATTRS},
    )
    result = from_pypower(SimpleNamespace(poles=poles))
    np.testing.assert_allclose(result.rebin(2).poles, [[4.25], [1.25]])
    expected = jaxmf.power_multipoles(np.eye(3), jaxmf.Grid(4, 4), [0, 2], ells=(0, 2))
    assert (result.ells, result.method) == (expected.ells, expected.method)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("is_survey", [False, True])
def test_from_pycorr_matches_jaxmf_on_real_estimators(rng, is_survey):
    pycorr = import_cosmodesi_package("pycorr", "TwoPointCorrelationFunction")
    galaxies, randoms, edges = *rng.uniform(0, 100, (2, 900, 3)), np.arange(0.0, 31, 5)
    pycorr_options = (
        {"randoms_positions1": randoms.T.copy()} if is_survey else {"boxsize": 100, "los": "z"}
    )
    pycorr_result = pycorr.TwoPointCorrelationFunction(
        "smu", (edges, np.linspace(-1, 1, 41)), galaxies.T.copy(), **pycorr_options
    )
    jaxmf_options = {"randoms": randoms} if is_survey else {"box_size": 100}
    expected = jaxmf.correlation_multipoles(galaxies, edges, mu_bins=40, **jaxmf_options)
    for variant in (pycorr_result, pycorr_result.wrap()):
        result = from_pycorr(variant)
        np.testing.assert_allclose(result.poles, expected.poles, atol=1e-9)
        assert result.method == expected.method


@pytest.mark.filterwarnings("ignore")
def test_from_pypower_matches_real_multipoles(rng):
    pypower = import_cosmodesi_package("pypower", "PowerSpectrumMultipoles")
    power = rng.normal(size=(3, 4)) + 1j * rng.normal(size=(3, 4))
    options = {
        "wnorm": 2.0,
        "shotnoise_nonorm": 3.0,
        "power_zero_nonorm": [5, 0, 0],
        "attrs": PYPOWER_ATTRS,
    }
    pypower_result = pypower.PowerSpectrumMultipoles(
        np.arange(5.0), np.arange(4) + 0.6, power, np.array([7, 20, 50, 90]), (0, 1, 2), **options
    )
    for result, expected in (
        (from_pypower(pypower_result), pypower_result),
        (from_pypower(pypower_result).rebin(2), pypower_result[::2]),
    ):
        np.testing.assert_allclose(result.poles, expected(ell=[0, 2], complex=False), rtol=1e-5)
        np.testing.assert_allclose(result.k, expected.k, rtol=1e-6)
        assert float(result.shot_noise) == 1.5
