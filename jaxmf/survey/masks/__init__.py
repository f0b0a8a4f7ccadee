"""Angular masks: HEALPix maps, mangle polygons, rectangles, and footprints made of them."""

from jaxmf.survey.masks.base import AbstractLookup, AbstractMask
from jaxmf.survey.masks.files import read_mask
from jaxmf.survey.masks.footprint import Footprint
from jaxmf.survey.masks.healpix import HealpixMask
from jaxmf.survey.masks.polygons import PolygonMask, RectangleMask

__all__ = [
    "AbstractLookup",
    "AbstractMask",
    "Footprint",
    "HealpixMask",
    "PolygonMask",
    "RectangleMask",
    "read_mask",
]
