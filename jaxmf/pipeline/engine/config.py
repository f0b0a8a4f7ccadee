"""Strict configuration sections, and validation errors that name the key."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from jaxmf._backend.errors import require_known_name
from jaxmf.io import read_toml


def _require_increasing(bounds: list[float]) -> list[float]:
    if not bounds[0] < bounds[1]:
        raise ValueError(f"the first end of a range must be less than the second, got {bounds}")
    return bounds


Positive = Annotated[float, Field(gt=0)]
Pair = Annotated[list[float], Field(min_length=2, max_length=2)]
Range = Annotated[Pair, AfterValidator(_require_increasing)]
IGNORE_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Section(pydantic.BaseModel):
    """The base class of a configuration's tables: immutable, strictly typed, no unknown keys."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _require_known_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            require_known_name(key, cls.model_fields, "key")
        return table

    def reject_keys(self, keys: Iterable[str], reason: str) -> None:
        """Raise `ValueError` with `reason` if any of `keys` was set, as it would be ignored."""
        if ignored_keys := self.model_fields_set.intersection(keys):
            raise ValueError(f"{min(ignored_keys)} {reason}")


S = TypeVar("S", bound=Section)


def load_config(schema: type[S], source: str | os.PathLike | Mapping[str, Any]) -> tuple[S, Path]:
    """Validate a TOML file or a mapping. Return it with the base directory of its paths."""
    if isinstance(source, Mapping):
        table, directory = source, Path.cwd()
    else:
        table, directory = read_toml(source), Path(source).absolute().parent
    try:
        return schema.model_validate(_as_toml_value(table)), directory
    except pydantic.ValidationError as error:
        raise ValueError("; ".join(map(_format_error, error.errors()))) from None


def _as_toml_value(value: Any) -> Any:
    """Recursively lower-case the keys, and convert tuples, paths and arrays to TOML types."""
    if isinstance(value, Mapping):
        keys = [str(key).lower() for key in value]
        if duplicates := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"the key {duplicates[0]!r} is given twice, in different letter cases")
        return dict(zip(keys, map(_as_toml_value, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(_as_toml_value, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _format_error(error: Any) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        message = "it is required"
    elif error["type"] == "model_type":
        message = "it must be a table"
    elif error["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}, not {str(error['input'])[:60]!r}"
    return f"{key[1:]}: {message}" if key else message


def format_path(template: str, **fields: Any) -> str:
    """Substitute `fields` for the placeholders in the path `template`."""
    try:
        return template.format(**fields)
    except (LookupError, ValueError, AttributeError, TypeError) as error:
        allowed = " and ".join(f"{{{name}}}" for name in fields)
        message = f"the path {template!r} may contain only {allowed}; double any other brace"
        raise ValueError(message) from error
