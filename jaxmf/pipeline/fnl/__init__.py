"""The command `jaxmf fnl`, which runs the analysis of arXiv:2607.01314 from a configuration."""

from jaxmf.pipeline.fnl.runner import FnlAnalysis

__all__ = ["FnlAnalysis"]
