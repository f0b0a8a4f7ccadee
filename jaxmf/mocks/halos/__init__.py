"""Halo catalogues and their sources."""
