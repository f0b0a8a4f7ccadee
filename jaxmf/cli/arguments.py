"""Parsing the text of ``jaxmf measure``'s options into its settings."""

import tomllib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic

from jaxmf.pipeline import MeasureSettings
from jaxmf.statistics.shells import MAX_SHELLS

_LIST_SYNTAX = {
    "box_size": "L or LX,LY,LZ",
    "grid_shape": "N or NX,NY,NZ",
    "radius": "R or R1,R2,...",
    "ells": "a list such as 0,2",
}


def parse_settings(arguments: dict[str, Any]) -> MeasureSettings:
    """Convert the command's `arguments`. An error names the flag."""
    values = {name: value for name, value in arguments.items() if value is not None}
    for name in _LIST_SYNTAX.keys() & values:
        numbers = _parse_numbers(values[name], f"{_get_flag(name)} must be {_LIST_SYNTAX[name]}")
        values[name] = numbers[0] if name == "radius" and len(numbers) == 1 else numbers
    for name in {"s_edges", "k_edges"} & values.keys():
        values[name] = _parse_edges(values[name], _get_flag(name))
    values["options"] = _parse_options(values.pop("option", ())) or None
    values["scale_cuts"] = dict(map(_parse_scale_cut, values.pop("scale_cut", ()))) or None
    try:
        return MeasureSettings(**values)
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        message = details["msg"].removeprefix("Value error, ")
        if details["type"] != "value_error":
            message = f"{message.removeprefix('Input ')}, not {details['input']}"
        flags = [_get_flag(str(name)) for name in details["loc"][:1]]
        raise ValueError(" ".join([*flags, message])) from None


def _get_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_numbers(text: str, syntax: str, separator: str = ",") -> list[float]:
    try:
        return [float(number) for number in text.split(separator)]
    except ValueError:
        raise ValueError(f"{syntax}, not {text!r}") from None


def _parse_edges(text: str, flag: str) -> list[float]:
    syntax = f"{flag} must be A,B,C,... or FIRST:LAST:STEP"
    if text.count(":") != 2:
        return _parse_numbers(text, syntax)
    first, last, step = _parse_numbers(text, syntax, ":")
    bin_count = (last - first) / step if step > 0 else 0
    if not 0.5 < bin_count <= MAX_SHELLS or abs(bin_count - round(bin_count)) > 1e-6:
        raise ValueError(f"{syntax}, with 1 to {MAX_SHELLS:,} whole steps, not {text!r}")
    return np.linspace(first, last, round(bin_count) + 1).tolist()


def _parse_options(lines: Sequence[str]) -> dict[str, Any]:
    syntax = "--option must be NAME.KEY=VALUE in TOML, such as power.interlacing=3"
    try:
        tables = tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{syntax}, with text in quotes; {error}") from None
    if not all(isinstance(table, dict) for table in tables.values()):
        raise ValueError(f"{syntax}, not {' '.join(lines)!r}")
    return tables


def _parse_scale_cut(text: str) -> tuple[str, tuple[float | None, float | None]]:
    try:
        name, limits = text.split("=")
        low, high = (float(limit) if limit.strip() else None for limit in limits.split(":"))
    except ValueError:
        raise ValueError(f"--scale-cut must be NAME=LOW:HIGH, not {text!r}") from None
    return name.strip(), (low, high)
