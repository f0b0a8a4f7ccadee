"""The analysis of arXiv:2501.01698, from one configuration."""

from jaxmf.pipeline.analysis.runner import Analysis

__all__ = ["Analysis"]
