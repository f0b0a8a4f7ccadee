"""Grids, catalogues, and the fields made from them."""

from jaxmf.fields.catalog import Catalog
from jaxmf.fields.contrast import Box, density_contrast
from jaxmf.fields.files import read_catalog
from jaxmf.fields.grid import Grid
from jaxmf.fields.painting import paint
from jaxmf.fields.smoothing import smooth, smooth_scales
from jaxmf.fields.snapshot import Snapshot

__all__ = [
    "Box",
    "Catalog",
    "Grid",
    "Snapshot",
    "density_contrast",
    "paint",
    "read_catalog",
    "smooth",
    "smooth_scales",
]
