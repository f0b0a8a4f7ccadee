"""The implementation of ``jaxmf measure``."""
