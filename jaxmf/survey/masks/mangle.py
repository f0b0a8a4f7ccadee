"""Mangle's polygon files, in text and FITS. Their pixel numbers and areas are ignored."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxmf._backend.arrays import as_floats
from jaxmf.io.formats import GZIP_ERRORS
from jaxmf.survey.masks.polygons import CAP_REQUIREMENT, PolygonMask, is_invalid_cap

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_INTEGER = r"\d{1,18}"  # so that it fits in 64 bits
_ATTRIBUTE = (
    rf"(?:(?P<caps>{_INTEGER})\s+caps?|(?P<weight>{_NUMBER})\s+weight|{_NUMBER}\s+(?:pixel|str))"
)
_COUNT_LINE, _KEYWORD_LINE, _POLYGON_LINE, _CAP_LINE = (
    re.compile(pattern, re.ASCII | re.IGNORECASE)
    for pattern in (
        rf"({_INTEGER})\s+polygons?",
        r"snapped|balkanized|pixelization\s+-?\d+[a-z]|real\s+\d+",
        rf"(?!.*cap.*cap|.*weight.*weight)polygon\s+(?P<id>-?{_INTEGER})"
        rf"(?:\s+(?P<bare_count>{_INTEGER})|\s*\(\s*(?:{_ATTRIBUTE}\s*(?:,\s*|(?=\))))+\)\s*:?)",
        rf"{_NUMBER}(?:\s+{_NUMBER}){{3}}",
    )
)
_POLYGON_SYNTAX = "'polygon ID ( K caps, W weight, ... ):'"


def read_mangle_text(lines: Iterable[str]) -> PolygonMask:
    """Parse mangle's text format. Each error names the line that causes it."""
    ids: list[int] = []
    counts: list[int] = []
    weights, cap_lines, cap_line_numbers = [], [], []
    declared_count, remaining_caps, line_number = None, 0, 0
    for line_number, line in _enumerate_content_lines(lines):
        if remaining_caps:
            if not _CAP_LINE.fullmatch(line):
                expected = f"cap {counts[-1] - remaining_caps + 1} of {counts[-1]}, as 'x y z cm'"
                raise _make_syntax_error(line_number, line, expected)
            cap_lines.append(line)
            cap_line_numbers.append(line_number)
            remaining_caps -= 1
        elif (polygon := _POLYGON_LINE.fullmatch(line)) and (
            cap_count := polygon["caps"] or polygon["bare_count"]
        ):
            if len(ids) == declared_count:
                raise ValueError(
                    f"line {line_number} starts a polygon beyond the {declared_count} that the "
                    "header declares"
                )
            remaining_caps = int(cap_count)
            ids.append(int(polygon["id"]))
            counts.append(remaining_caps)
            weights.append(float(polygon["weight"] or 1))
            if not math.isfinite(weights[-1]):
                raise _make_syntax_error(line_number, line, "a finite weight")
        elif ids or line.lower().startswith("polygon"):
            raise _make_syntax_error(line_number, line, _POLYGON_SYNTAX)
        elif declared_count is None and (count := _COUNT_LINE.fullmatch(line)):
            declared_count = int(count[1])
        elif not _KEYWORD_LINE.fullmatch(line):
            expected = "a mangle header such as '12 polygons' (a HEALPix map must be FITS)"
            raise _make_syntax_error(line_number, line, expected)

    if remaining_caps:
        raise ValueError(f"it ends at line {line_number}, so polygon {ids[-1]} is truncated")
    if not ids or len(ids) < (declared_count or 0):
        parsed = f"{len(ids)} of its {declared_count}" if declared_count else "no"
        raise ValueError(f"it ends at line {line_number}, after {parsed} polygons")
    caps = np.loadtxt(cap_lines, ndmin=2) if cap_lines else np.zeros((0, 4))
    if (is_invalid := is_invalid_cap(caps)).any():
        row = is_invalid.argmax()
        raise ValueError(
            f"line {cap_line_numbers[row]} is {cap_lines[row][:99]!r}, but {CAP_REQUIREMENT}"
        )
    return PolygonMask(caps, counts, weights, ids)


def _enumerate_content_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is neither blank nor a comment."""
    line_number, is_unterminated = 0, False
    try:
        for line_number, line in enumerate(lines, start=1):
            if (content := line.strip()) and not content.startswith("#"):
                yield line_number, content
                is_unterminated = not line[-1].isspace() and content[-1] != ":"
    except GZIP_ERRORS as error:
        raise ValueError(
            f"the file is truncated or corrupt after line {line_number}: {error}"
        ) from error
    # A truncated number still parses, so only the missing newline reveals it.
    if is_unterminated:
        raise ValueError(
            f"line {line_number} has no final newline, so the file may be truncated; if it is "
            "complete, add the newline"
        )


def _make_syntax_error(line_number: int, line: str, expected: str) -> ValueError:
    return ValueError(f"line {line_number} should be {expected}, but is {line[:99]!r}")


def read_mangle_fits(table: Any) -> PolygonMask:
    """Read the polygons in an astropy `FITS_rec`. Their ids are their row indices, from 0."""
    names = {name.upper() for name in table.names}
    if missing := {"XCAPS", "CMCAPS", "NCAPS", "WEIGHT"} - names:
        raise ValueError(f"the polygon table has no {' or '.join(sorted(missing))} column")
    if not len(table):
        raise ValueError("the polygon table has no rows")

    def read_column(name: str) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # casting a signalling NaN would warn
            return np.asarray(as_floats(table[name], name), float)

    # A file with one cap per polygon omits the cap axis of its arrays.
    heights = read_column("CMCAPS").reshape(len(table), -1, 1)
    axes, max_caps = read_column("XCAPS"), heights.shape[1]
    if axes.shape[1:] not in ((max_caps, 3), (3 * max_caps,)):
        raise ValueError(f"XCAPS must have {max_caps} vectors per row, got shape {axes.shape[1:]}")
    caps = np.concatenate([axes.reshape(-1, max_caps, 3), heights], axis=2)
    counts, weights = (read_column(name).reshape(len(table)) for name in ("NCAPS", "WEIGHT"))
    is_enabled = np.arange(max_caps) < counts[:, None]
    if "USE_CAPS" in names:
        flags = np.asarray(table["USE_CAPS"]).reshape(len(table), 1)
        if flags.dtype.kind not in "iu":
            raise ValueError(f"USE_CAPS must contain integers, got {flags.dtype.name}")
        # Caps beyond the last bit of the flags are always enabled.
        bit_count = min(max_caps, 8 * flags.itemsize)
        is_enabled[:, :bit_count] &= (flags.astype(np.int64) >> np.arange(bit_count)) & 1 == 1
    is_invalid = is_invalid_cap(caps.reshape(-1, 4)).reshape(is_enabled.shape) & is_enabled
    for is_malformed, requirement in (
        (~np.isin(counts, np.arange(max_caps + 1)), f"NCAPS must be from 0 to {max_caps}"),
        (~np.isfinite(weights), "WEIGHT must be finite"),
        (is_invalid.any(axis=1), CAP_REQUIREMENT),
    ):
        if is_malformed.any():
            raise ValueError(f"row {is_malformed.argmax()} is malformed: {requirement}")
    return PolygonMask(caps[is_enabled], is_enabled.sum(axis=1), weights)
