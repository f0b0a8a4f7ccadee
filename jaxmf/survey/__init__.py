"""Sky coordinates, angular masks, a survey's selection, and its forward model."""

from jaxmf.survey.cuboid import Cuboid
from jaxmf.survey.forward import Survey
from jaxmf.survey.masks import (
    AbstractLookup,
    AbstractMask,
    Footprint,
    HealpixMask,
    PolygonMask,
    RectangleMask,
    read_mask,
)
from jaxmf.survey.radial import RedshiftShells
from jaxmf.survey.region import Region
from jaxmf.survey.selection import Selection
from jaxmf.survey.sky import SkyCatalog, direction, read_sky_catalog

__all__ = [
    "AbstractLookup",
    "AbstractMask",
    "Cuboid",
    "Footprint",
    "HealpixMask",
    "PolygonMask",
    "RectangleMask",
    "RedshiftShells",
    "Region",
    "Selection",
    "SkyCatalog",
    "Survey",
    "direction",
    "read_mask",
    "read_sky_catalog",
]
