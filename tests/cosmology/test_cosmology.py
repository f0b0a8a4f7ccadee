import importlib.util

import jax
import numpy as np
import pytest
from astropy.io import ascii
from helpers import assert_derivative
from scipy.special import hyp2f1

from jaxmf.cosmology import (
    EMULATOR_COSMOLOGIES,
    Cosmology,
    LinearPower,
    abacus,
    at_fiducial_acoustic_scale,
    differentiable_power,
    from_jax_cosmo,
    to_jax_cosmo,
)
from jaxmf.cosmology.acoustic import compute_acoustic_angle

REDSHIFTS = np.array([0.0, 0.003, 0.1, 0.5, 1.0, 3.0])


@pytest.mark.parametrize(
    "changes", [{}, {"w0": -0.7, "wa": -0.5, "h": 0.6278}, {"omega_ncdm": 0.004, "n_ur": 2.6868}]
)
@pytest.mark.long_running
def test_background_and_growth_match_camb(changes):
    camb = pytest.importorskip("camb")
    cosmology = abacus("c000").replace(**changes)
    h, step = float(cosmology.h), 1.01
    parameters = camb.set_params(
        H0=100 * h,
        ombh2=0.02237,
        omch2=0.12,
        omnuh2_active=float(cosmology.omega_ncdm),
        mnu=None,
        nnu=float(cosmology.n_ur) + 1.0132,
        w=float(cosmology.w0),
        wa=float(cosmology.wa),
        dark_energy_model="ppf",
    )
    results, z = camb.get_background(parameters), np.append(REDSHIFTS, 1100)
    theta = results.get_derived_params()["thetastar"] / 100
    assert float(compute_acoustic_angle(cosmology)) == pytest.approx(theta, rel=1e-4)
    distance = h * results.comoving_radial_distance(z)
    np.testing.assert_allclose(cosmology.comoving_distance(z), distance, rtol=2e-5)
    np.testing.assert_allclose(
        cosmology.luminosity_distance(z), h * results.luminosity_distance(z), 2e-5
    )
    angular = h * results.angular_diameter_distance(z)
    np.testing.assert_allclose(cosmology.angular_diameter_distance(z), angular, rtol=2e-5)
    np.testing.assert_allclose(
        cosmology.expansion_rate(REDSHIFTS), results.hubble_parameter(REDSHIFTS) / (100 * h), 2e-5
    )

    z = np.outer([1 / step, 1, step], 1 + REDSHIFTS[2:]) - 1
    delta = results.get_redshift_evolution(2.0, z.ravel(), ["delta_nonu"])[:, 0].reshape(z.shape)
    growth = cosmology.growth_factor(REDSHIFTS[2:])
    np.testing.assert_allclose(growth / growth[0], delta[1] / delta[1, 0], rtol=5e-4)
    rate = np.log(delta[0] / delta[2]) / (2 * np.log(step))
    np.testing.assert_allclose(cosmology.growth_rate(REDSHIFTS[2:]), rate, rtol=5e-4)


def test_growth_without_neutrinos_is_hypergeometric():
    cosmology = Cosmology(omega_b=0.02, omega_cdm=0.127, h=0.7, omega_ncdm=0, n_ncdm=0, n_ur=0)
    assert cosmology.matter_fraction == pytest.approx(0.3)
    growth = hyp2f1(1 / 3, 1, 11 / 6, -7 / 3 / (1 + REDSHIFTS) ** 3) / (1 + REDSHIFTS)
    # The tolerance allows for photons, which the closed form omits.
    np.testing.assert_allclose(cosmology.growth_factor(REDSHIFTS), growth / growth[0], rtol=5e-4)


def test_redshift_inverts_distance():
    cosmology, z = abacus("c002"), np.append(0, np.geomspace(1e-5, 1e4, 50))
    np.testing.assert_allclose(cosmology.redshift_at(cosmology.comoving_distance(z)), z, rtol=1e-4)


@pytest.mark.long_running
def test_background_gradients_match_finite_differences(rng, float64):
    @jax.jit
    def predict(x):
        names = ("omega_cdm", "h", "omega_ncdm", "n_ur", "w0", "wa")
        cosmology = abacus().replace(**dict(zip(names, x[:6], strict=True)))
        distances = (cosmology.comoving_distance(x[6]) / 1e3, cosmology.redshift_at(1e3 * x[6]))
        return jax.numpy.stack(
            [*distances, cosmology.growth_factor(x[6]), cosmology.growth_rate(x[6])]
        )

    assert_derivative(predict, [0.12, 0.67, 0.001, 2.0, -0.9, 0.1, 0.5], rng, tolerance=1e-6)
    assert jax.grad(abacus().comoving_distance)(0.0) == pytest.approx(2997.92458)


def test_presets_match_the_published_table(reference_data):
    table = ascii.read(reference_data / "data/cosmologies/cosmologies.csv")
    column_names = {"n_ur": "N_ur", "n_ncdm": "N_ncdm", "w0": "w0_fld", "wa": "wa_fld"}
    column_names["sigma8"] = "sigma8_m"
    for row in table:
        for name, value in vars(abacus("c" + row["root"].strip()[-3:])).items():
            if name != "a_s":
                assert value == sum(map(float, str(row[column_names.get(name, name)]).split(",")))


def test_h_from_the_acoustic_scale_matches_the_abacus_grid():
    assert (len(EMULATOR_COSMOLOGIES), EMULATOR_COSMOLOGIES[33]) == (85, "c130")
    grid = jax.tree.map(lambda *values: np.stack(values), *map(abacus, EMULATOR_COSMOLOGIES[33:]))
    free_parameters = {name: getattr(grid, name) for name in ("omega_b", "omega_cdm", "w0", "wa")}
    actual = jax.vmap(at_fiducial_acoustic_scale)(n_eff=grid.n_ur + 1.0132, **free_parameters)
    # CAMB itself is up to 0.0011 from the table, which was made with CLASS.
    np.testing.assert_allclose(actual.h, grid.h, atol=0.0013)
    assert float(at_fiducial_acoustic_scale().h) == pytest.approx(0.6736, abs=1e-5)
    with pytest.raises(ValueError, match="no Hubble constant"):
        at_fiducial_acoustic_scale(omega_cdm=0.9)


def test_f_sigma8_matches_published_best_fits():
    fits = [(0.0221, 0.1166, 0.8044), (0.0226, 0.1186, 0.8008), (0.0228, 0.1156, 0.7908)]
    for (omega_b, omega_cdm, sigma8), expected in zip(fits, (0.464, 0.465, 0.455), strict=True):
        cosmology = at_fiducial_acoustic_scale(omega_b=omega_b, omega_cdm=omega_cdm, sigma8=sigma8)
        assert float(cosmology.f_sigma8(0.519)) == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("name", ["c000", "c002", "c003", "c004"])
def test_linear_power_matches_class(reference_data, name):
    pytest.importorskip("camb")
    k, expected = np.loadtxt(reference_data / f"data/cosmologies/{name}_CLASS_power.txt.gz").T
    rows = (k > 0.001) & (k < 1)
    np.testing.assert_allclose(LinearPower(abacus(name))(k, z=1)[rows], expected[rows], rtol=1e-3)


def test_amplitudes_and_primordial_transfer_are_consistent():
    pytest.importorskip("camb")
    power, k = LinearPower(abacus().replace(a_s=2.083e-9)), np.array([0.0, 0.002, 0.1])
    np.testing.assert_allclose([power.sigma8, power.sigma(8)], [0.807952, 0.811355], rtol=2e-4)
    potential = 9 / 25 * 2 * np.pi**2 * 2.083e-9 * (k[1:] * 0.6736 / 0.05) ** -0.0351 / k[1:] ** 3
    np.testing.assert_allclose(power(k, 1), [0, *(power.transfer(k[1:], 1) ** 2 * potential)], 1e-5)
    # Poisson's equation, outside the horizon at equality and while matter dominates.
    poisson = 2 / 3 * (2e-4 * 2997.92) ** 2 / (0.3152 * 10)
    assert float(power.transfer(2e-4, z=9)) == pytest.approx(poisson, rel=0.01)


@pytest.mark.long_running
def test_linear_power_and_h_gradients_match_finite_differences(rng, float64):
    pytest.importorskip("camb")

    @jax.jit
    def predict(x):
        power = LinearPower(abacus().replace(sigma8=x[0], n_s=x[1], alpha_s=x[2]))
        h = at_fiducial_acoustic_scale(omega_cdm=x[5], w0=-x[1]).h
        return jax.numpy.log(jax.numpy.stack([power(x[3], x[4]), power.sigma(x[0], x[4]), h]))

    assert_derivative(predict, [0.8, 0.96, 0.01, 0.1, 0.5, 0.12], rng, step=1e-7)


def test_invalid_arguments_are_rejected():
    for z in (-0.1, np.nan, 2e4):
        with pytest.raises(ValueError, match="redshifts must lie between"):
            abacus().comoving_distance([0.5, z])
    assert np.isnan(jax.jit(lambda z: abacus().comoving_distance(z))(-0.1))
    with pytest.raises(ValueError, match="distances must lie between"):
        abacus().redshift_at(1e5)
    with pytest.raises(ValueError, match="h must be a number from"):
        abacus().replace(h=67.36)
    with pytest.raises(ValueError, match="unknown cosmology"):
        abacus("planck")
    with pytest.raises(ValueError, match="has no amplitude"):
        LinearPower(Cosmology(omega_b=0.02, omega_cdm=0.1, h=0.7))
    with pytest.raises(ValueError, match="CAMB cannot be traced"):
        jax.jit(LinearPower)(abacus())


def test_jax_cosmo_conversion_round_trips():
    if not importlib.util.find_spec("jax_cosmo"):
        pytest.skip("the jax-cosmo extra is not installed")
    original = abacus("c002")
    converted = to_jax_cosmo(original)
    assert converted.Omega_m == pytest.approx(original.matter_fraction)
    round_trip = from_jax_cosmo(converted, omega_ncdm=float(original.omega_ncdm))
    jax.tree.map(np.testing.assert_allclose, round_trip, original)
    with pytest.raises(ValueError, match="no running or N_eff"):
        to_jax_cosmo(abacus("c003"))


def test_differentiable_power_matches_camb():
    if not all(map(importlib.util.find_spec, ("jax_cosmo", "camb"))):
        pytest.skip("the jax-cosmo extra is not installed")
    anchor, k = LinearPower(abacus()), np.geomspace(1e-3, 1, 50)

    def compute_spectrum(cosmology):
        return differentiable_power(cosmology, anchor)(k, 0.5)

    # c001 has 8% less cold dark matter, and the same acoustic scale.
    other = abacus("c001")
    midpoint = jax.tree.map(lambda a, b: (a + b) / 2, abacus(), other)
    compute_jvp = jax.jit(
        lambda cosmology, tangent: jax.jvp(compute_spectrum, (cosmology,), (tangent,))
    )
    step = jax.tree.map(np.subtract, other, abacus())
    exact = LinearPower(other)(k, 0.5)
    np.testing.assert_allclose(compute_jvp(abacus(), step)[0], anchor(k, 0.5), rtol=1e-4)
    np.testing.assert_allclose(compute_jvp(other, step)[0], exact, rtol=0.01)
    value, tangent = compute_jvp(midpoint, step)
    np.testing.assert_allclose(tangent / value, np.log(exact / anchor(k, 0.5)), atol=0.01)
    assert np.abs(tangent / value).max() > 0.1


@pytest.mark.parametrize("amplitude", [{}, {"sigma8": None, "a_s": 2.1e-9}])
def test_differentiable_power_matches_camb_response_to_neutrino_mass(amplitude):
    if not all(map(importlib.util.find_spec, ("jax_cosmo", "camb"))):
        pytest.skip("the jax-cosmo extra is not installed")
    # The cosmology and the mass differ from those to which the free streaming was fitted.
    light, k = abacus("c001").replace(**amplitude), np.geomspace(1e-3, 1, 50)
    anchor, heavy = LinearPower(light), light.replace(omega_ncdm=0.0018)
    expected = np.log(LinearPower(heavy)(k, 0.5) / anchor(k, 0.5))
    actual = np.log(differentiable_power(heavy, anchor)(k, 0.5) / anchor(k, 0.5))
    np.testing.assert_allclose(actual, expected, atol=0.15 * np.abs(expected).max())
