"""Reading angular masks from files."""

import io
import os

from jaxmf.io import translate_astropy_errors
from jaxmf.io.formats import (
    BINARY_MEMORY_FACTOR,
    FITS_SIGNATURE,
    GZIP_ERRORS,
    has_signature,
    open_decompressed,
    read_all_bytes,
)
from jaxmf.survey.masks.base import AbstractMask
from jaxmf.survey.masks.healpix import read_healpix
from jaxmf.survey.masks.mangle import read_mangle_fits, read_mangle_text


def read_mask(path: str | os.PathLike) -> AbstractMask:
    """Read an angular mask, and return a `PolygonMask` or a `HealpixMask`.

    Parameters
    ----------
    path
        A file of mangle polygons, in text or FITS, or a HEALPix FITS map. It may be gzipped. The
        format is detected from the content, not from the file name.
    """
    from astropy.io import fits

    with translate_astropy_errors(path), open_decompressed(path) as file:
        try:
            is_fits = has_signature(file, FITS_SIGNATURE)
        except GZIP_ERRORS as error:
            raise ValueError(f"the file is truncated or corrupt from line 1: {error}") from error
        if not is_fits:
            with io.TextIOWrapper(file, "utf-8-sig", "replace") as text:
                # The line length is limited, because a file of another format may have no newline.
                return read_mangle_text(iter(lambda: text.readline(2**16), ""))
        with fits.open(
            io.BytesIO(read_all_bytes(file, BINARY_MEMORY_FACTOR)), lazy_load_hdus=False
        ) as hdus:
            for hdu in hdus:
                if isinstance(hdu, fits.BinTableHDU) and any(
                    name.upper() in ("XCAPS", "CMCAPS") for name in hdu.columns.names if name
                ):
                    return read_mangle_fits(hdu.data)
            if len(hdus) < 2 or "ORDERING" not in hdus[1].header:
                raise ValueError(
                    "the file has neither polygons in the columns XCAPS and CMCAPS, nor a HEALPix "
                    "map with the header keyword ORDERING"
                )
            return read_healpix(hdus)
