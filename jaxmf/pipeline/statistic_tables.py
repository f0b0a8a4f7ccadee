"""From the names of statistics and their tables to their options. It knows none by name."""

import dataclasses
import functools
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic

from jaxmf._backend.errors import add_context_to_errors, require_known_name
from jaxmf.pipeline.engine.config import IGNORE_CASE, Section, load_config
from jaxmf.statistics.custom import CustomOptions
from jaxmf.statistics.options import AbstractOptions
from jaxmf.statistics.registry import STATISTICS


def get_statistic_name(reference: str) -> str:
    """Return the name of a statistic's table and results: that of ``module:name`` is ``name``."""
    return reference.rpartition(":")[2].lower()


def build_options(
    references: Sequence[str],
    tables: Mapping[str, Mapping[str, Any]],
    directory: Path,
    sources: Mapping[str, object] | None = None,
) -> dict[str, AbstractOptions]:
    """Return each statistic's options by its name, with the built-in ones first.

    A reference is a built-in name, ``module:name`` in `directory`, or a key of `sources`.
    """
    sources = {name.lower(): source for name, source in (sources or {}).items()}
    names = {r if ":" in r else r.lower(): get_statistic_name(r) for r in [*references, *sources]}
    options = {}
    for name in filter({*names, *tables}.__contains__, STATISTICS):
        with add_context_to_errors(name):
            section = load_config(_build_section(STATISTICS[name]), tables.get(name, {}))[0]
            options[name] = STATISTICS[name](**section.model_dump(exclude_unset=True))
    for reference, name in names.items():
        if reference in STATISTICS and name not in sources:
            continue
        with add_context_to_errors(f"statistics, {reference}"):
            if not name.isidentifier() or name in {*STATISTICS, *options}:
                raise ValueError(f"its name {name!r} must be an identifier that no other one has")
            if ":" in reference:
                options[name] = CustomOptions.from_reference(
                    reference, tables.get(name, {}), directory
                )
            else:
                require_known_name(name, [*STATISTICS, *sources, "module:name"], "statistic")
                options[name] = CustomOptions.from_source(sources[name], tables.get(name, {}))
    return {name: each for name, each in options.items() if name in names.values()}


@functools.cache
def _build_section(options_class: type[AbstractOptions]) -> type[Section]:
    """Build a Pydantic model with the fields of `options_class`, which checks their types."""
    hints = typing.get_type_hints(options_class)
    fields: dict[str, Any] = {
        field.name: (Annotated[hints[field.name], IGNORE_CASE], None)
        for field in dataclasses.fields(options_class)
    }
    return pydantic.create_model(options_class.__name__, __base__=Section, **fields)
