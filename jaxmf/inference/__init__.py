"""Covariances, priors, posteriors, samplers and chains."""

from jaxmf.inference.chain import Chain, ConvergenceError
from jaxmf.inference.covariance import Covariance, Term, gaussianity
from jaxmf.inference.optimum import BestFit, best_fit
from jaxmf.inference.posterior import Posterior
from jaxmf.inference.priors import COSMOLOGY_RANGES, DensityCut, cmass_priors, derived_cosmology
from jaxmf.inference.sampling import sample

__all__ = [
    "COSMOLOGY_RANGES",
    "BestFit",
    "Chain",
    "ConvergenceError",
    "Covariance",
    "DensityCut",
    "Posterior",
    "Term",
    "best_fit",
    "cmass_priors",
    "derived_cosmology",
    "gaussianity",
    "sample",
]
