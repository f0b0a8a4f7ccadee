"""Parser of numeric tables in delimited text."""

import csv
import io
import re
from typing import Any

import numpy as np

_SEPARATORS = (";", "|", ",", "\t", " ")
# Localised number formats match too, so that their row is rejected and not skipped as a title.
_NUMBER = re.compile(
    r"[-+\u2212]?((\d+([.,'\xa0\u202f]\d{3})*([.,]\d*)?|[.,]\d+)([ed][-+]?\d+)?|nan|inf)", re.I
)
_MISSING = re.compile(r"n/?a|null|none|#.*|[-?*.]*", re.I)
_SUMMARY = re.compile(r"(grand )?totals?|sums?|means?|averages?|medians?", re.I)
# A spreadsheet's #N/A or #DIV/0! is an invalid value, not a comment.
_COMMENT = re.compile(r"[ \t]*#(?!N/A|[A-Z/0]+[!?])")
_COMMENT_OR_EMPTY = re.compile(rf"^(?:{_COMMENT.pattern}.*|[ \t,;|\"]*)\n", re.MULTILINE)
_HORIZONTAL_RULE = re.compile(r"[-=+_\s,;|#\"]*")
# A leading "# columns:", and units in brackets.
_UNIT = r"\s*[(\[]([^)\]]*)[)\]]"
_HEADER_ANNOTATION = re.compile(rf"^\s*#+\s*(\w+:)?|{_UNIT}")


def parse_text_table(text: str) -> list[tuple[str | None, Any]]:
    """Return the name and values of each column. Names are None if there is no header."""
    from astropy.io import ascii

    if text.startswith("# %ECSV"):
        return list(ascii.read(text.splitlines(), format="ecsv", guess=False).columns.items())
    preamble, separator = _find_first_row(text)
    body = _COMMENT_OR_EMPTY.sub("", text[sum(map(len, preamble)) :] + "\n")
    body = body.replace("\t", " ") if separator == " " else body
    try:
        table = ascii.read(body, format="no_header", delimiter=separator, comment=None, guess=False)
    except ascii.InconsistentTableError as error:
        raise ValueError(_describe_ragged_row(text, len(preamble), separator)) from error
    header, names = _find_header(preamble, separator, len(table.columns))
    columns = list(zip(names, table.itercols(), strict=True))
    if names[-1] is None and np.ma.getmaskarray(columns[-1][1]).all():
        columns.pop()  # caused by a trailing separator on each row
    separator_pattern = re.escape(separator) if separator != " " and separator in header else r"\s"
    # Match a whole name, and not the suffix of another.
    name_start = rf'(?:^[#\s]*(?:\w+:)?|{separator_pattern})[\s"]*'
    for name, column in columns:
        if name and (unit := re.search(name_start + re.escape(name) + _UNIT, header)):
            column.unit = unit[1]
    _reject_count_row(body[: body.index("\n")], separator, table.columns[0])
    _reject_summary_row(list(table.itercols()))
    return columns


def _reject_count_row(line: str, separator: str, first_column: Any) -> None:
    """Raise `ValueError` for a leading row count (simulations) or column index row (pandas)."""
    fields, later_values = _split_fields(line, separator), first_column[1:]
    column_indices = [str(index) for index in range(len(fields))]
    is_count_row = fields[0] == str(len(later_values)) or fields == column_indices
    is_float = len(later_values) > 3 and later_values.dtype.kind == "f"
    if is_count_row and is_float and (later_values != np.rint(later_values)).all():
        raise ValueError(
            f"its first row counts the rows or the columns: {line.strip()[:99]}; put a # before it"
        )


def _reject_summary_row(columns: list[Any]) -> None:
    """Raise `ValueError` if the last row is labelled as a summary, or totals two columns."""
    has_label, total_count = False, 0
    for column in columns:
        if column.dtype.kind in "if" and len(column) > 4:
            values = np.ma.filled(column.astype(float), 0)
            earlier_values, last_value = np.asarray(values[:-1]), float(values[-1])
            # A total must also be an outlier, which excludes zeros and geometric series.
            total_count += (
                abs(last_value) > 2 * np.abs(earlier_values).max()
                and abs(earlier_values.sum() / last_value - 1) < 1e-3
            )
        elif column.dtype.kind == "U" and _SUMMARY.fullmatch(str(column[-1]).strip(" :")):
            has_label |= np.count_nonzero(column == column[-1]) == 1
    if has_label or total_count > 1:
        raise ValueError("its last row holds totals or means; remove it, or put a # before it")


def _split_fields(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line.strip(" \n")
    line = line.replace("\t", " ") if separator == " " else line
    fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [field.strip() for field in fields]


def _find_first_row(text: str) -> tuple[list[str], str]:
    """Return the lines above the first numeric row, and the separator of that row."""
    preamble: list[str] = []
    for line in io.StringIO(text[: 2**20]):
        for separator in () if _COMMENT.match(line) else _SEPARATORS:
            is_numeric = [
                bool(_NUMBER.fullmatch(field)) for field in _split_fields(line, separator)
            ]
            if sum(is_numeric) >= 3 or is_numeric == [True, True]:
                return preamble, separator
        preamble.append(line)
    raise ValueError("it holds no rows of numbers")


def _find_header(preamble: list[str], separator: str, column_count: int) -> tuple[str, list[Any]]:
    """Return the last line of `preamble` with a distinct name per column, and those names."""
    duplicate_line = None
    for line in reversed(preamble):
        if _HORIZONTAL_RULE.fullmatch(line):
            continue
        stripped_line, is_comment = _HEADER_ANNOTATION.sub("", line), _COMMENT.match(line)
        for names in (_split_fields(stripped_line, separator), _split_fields(stripped_line, " ")):
            nonempty_names = [name for name in names if name]
            number_count = sum(bool(_NUMBER.fullmatch(name)) for name in nonempty_names)
            # A spreadsheet pads a title with separators.
            if len(names) != column_count or not (number_count or any(names[1:])):
                continue
            if not number_count and len(set(nonempty_names)) == len(nonempty_names):
                return line, [name or None for name in names]
            missing_count = sum(bool(_MISSING.fullmatch(name)) for name in names)
            is_data_row = 2 * number_count >= column_count or (
                number_count and number_count + missing_count == column_count
            )
            if is_data_row and not is_comment:
                raise ValueError(f"its first row is not all numbers: {line.strip()}")
            # This may be a row of units below the header, so continue the search.
            duplicate_line = duplicate_line if is_comment or number_count else line
    if duplicate_line:
        raise ValueError(f"its header names a column twice: {duplicate_line.strip()}")
    return "", [None] * column_count


def _describe_ragged_row(text: str, first_row_index: int, separator: str) -> str:
    lines = text.split("\n")
    expected_count = len(_split_fields(lines[first_row_index], separator))
    for line_number, line in enumerate(lines[first_row_index:], start=first_row_index + 1):
        field_count = len(_split_fields(line, separator))
        if field_count != expected_count and not _COMMENT_OR_EMPTY.match(line + "\n"):
            return (
                f"line {line_number} has {field_count} fields, but line {first_row_index + 1} has "
                f"{expected_count}; put a # before a line that is not a row"
            )
    return "its rows differ in their number of fields"
