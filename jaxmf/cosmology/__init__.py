"""Distances, growth and linear power."""

from jaxmf.cosmology.acoustic import at_fiducial_acoustic_scale
from jaxmf.cosmology.background import Cosmology
from jaxmf.cosmology.jax_cosmo import differentiable_power, from_jax_cosmo, to_jax_cosmo
from jaxmf.cosmology.linear import LinearPower
from jaxmf.cosmology.summit import EMULATOR_COSMOLOGIES, abacus

__all__ = [
    "EMULATOR_COSMOLOGIES",
    "Cosmology",
    "LinearPower",
    "abacus",
    "at_fiducial_acoustic_scale",
    "differentiable_power",
    "from_jax_cosmo",
    "to_jax_cosmo",
]
