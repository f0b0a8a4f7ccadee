"""Local primordial non-Gaussianity (PNG): fits of f_NL to power-spectrum multipoles.

The priors on b_phi come from HOD posteriors, as in arXiv:2607.01314.
"""

from jaxmf.png.bias import BPhiPrior, SeparateUniverse, sampled_b_phi
from jaxmf.png.fitting import fit, forecast, posterior
from jaxmf.png.model import MultipoleModel, Template
from jaxmf.png.sample import Sample
from jaxmf.png.tracers import LRG1, LRG2, LRG3, Tracer, hods_from_chain
from jaxmf.statistics.power.window import Window, box_window

__all__ = [
    "LRG1",
    "LRG2",
    "LRG3",
    "BPhiPrior",
    "MultipoleModel",
    "Sample",
    "SeparateUniverse",
    "Template",
    "Tracer",
    "Window",
    "box_window",
    "fit",
    "forecast",
    "hods_from_chain",
    "posterior",
    "sampled_b_phi",
]
