"""Conversion between a `Cosmology` and the named parameters of a simulation."""

from collections.abc import Mapping
from typing import Any

from jaxmf.cosmology import Cosmology, abacus
from jaxmf.cosmology.background import N_EFF_PER_MASSIVE_NEUTRINO


def get_abacus_parameters(name: str) -> dict[str, float]:
    """Return the parameters of an AbacusSummit cosmology, under the names that a chain uses."""
    cosmology = abacus(name.lower())
    values = {key: getattr(cosmology, key) for key in ("omega_b", "omega_cdm", "sigma8", "n_s")}
    values |= {"n_run": cosmology.alpha_s, "n_eff": round(float(cosmology.n_eff), 6)}
    values |= {key: getattr(cosmology, key) for key in ("w0", "wa", "h", "omega_ncdm")}
    # Only where `build_cosmology` cannot infer it: it is hashed into cache keys and PRNG keys.
    if cosmology.n_ncdm > 1:
        values["n_ncdm"] = cosmology.n_ncdm
    return {key: float(value) for key, value in values.items()}


def build_cosmology(parameters: Mapping[str, float]) -> Cosmology:
    """Invert `get_abacus_parameters`. ``n_ncdm`` defaults to 1 if omega_ncdm > 0."""
    values: dict[str, Any] = dict(parameters)
    n_ncdm = int(values.pop("n_ncdm", values["omega_ncdm"] > 0))
    n_ur, alpha_s = values.pop("n_eff") - N_EFF_PER_MASSIVE_NEUTRINO * n_ncdm, values.pop("n_run")
    return Cosmology(**values, n_ur=n_ur, n_ncdm=n_ncdm, alpha_s=alpha_s)
