"""Exact pair counts."""
