"""The configuration and the cache identity of a simulation that provides halos."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from jaxmf.io.inputs import InputFile, verify_inputs
from jaxmf.mocks import AbstractHOD, Halos
from jaxmf.mocks.halos.cosmologies import build_cosmology
from jaxmf.mocks.halos.sources import HALO_SOURCES, AbstractHaloSource, InputPath, LoadingCost
from jaxmf.pipeline.engine.config import IGNORE_CASE, Positive, Section, format_path
from jaxmf.pipeline.engine.store import Store, derive_prng_key
from jaxmf.pipeline.snapshots import identify_snapshot

SourceName: Any = Annotated[Literal[tuple(HALO_SOURCES)], IGNORE_CASE]


class HaloSection(Section):
    """The keys of a configuration table that select a halo source and its options."""

    source: SourceName | None = None
    path: str | None = None
    box_size: Positive | None = None
    cell_size: Positive | None = None
    log_m_min: Annotated[float, Field(ge=8, le=15)] | None = None
    particles: bool | None = None
    cleaned: bool | None = None
    allow_truncation: bool | None = None
    columns: Annotated[list[str], Field(min_length=7, max_length=7)] | None = None


@dataclasses.dataclass(frozen=True)
class Simulation:
    """One configured box of halos, which is not yet loaded."""

    name: str
    source: str
    parameters: dict[str, float]
    z: float
    box_size: float
    options: dict[str, Any]
    file: InputFile | None
    lineage: list[Any]  # the labels from which its PRNG keys are derived
    allow_truncation: bool = False  # not in the identity, because it changes no result

    @classmethod
    def locate(
        cls,
        defaults: HaloSection,
        section: HaloSection,
        directory: Path,
        cosmology: str,
        parameters: dict[str, float],
        *,
        z: float,
        phase: int,
        seed: int,
        hods: AbstractHOD,
        store: Store | None = None,
    ) -> "Simulation":
        """Resolve `section` for populating with `hods`. `store` is as for `identify_snapshot`."""
        own, base = (
            table.model_dump(include=set(HaloSection.model_fields), exclude_none=True)
            for table in (section, defaults)
        )
        source, box_size = own.pop("source", base["source"]), own.pop("box_size", base["box_size"])
        allow_truncation = own.pop("allow_truncation", base.get("allow_truncation", False))
        source_type, inherited = HALO_SOURCES[source], base if source == base["source"] else {}
        if inapplicable := set(own) - set(source_type.option_names):
            raise ValueError(f"{min(inapplicable)} does not apply to the source {source!r}")
        options = {k: v for k, v in (inherited | own).items() if k in source_type.option_names}
        file = None
        if "path" in options:
            path = format_path(options.pop("path"), cosmology=cosmology, phase=phase)
            # Version 0.5.1 read every snapshot with n_ncdm = 1, so its other mocks are stale.
            store = store if build_cosmology(parameters).n_ncdm == 1 else None
            file = identify_snapshot(directory, path, source_type, options, store)
        elif "path" in source_type.option_names:
            raise ValueError(f"the source {source!r} needs a path")
        options = source_type.resolve_options(options, hods)
        name, lineage = f"{cosmology}, phase {phase}", [seed, phase, box_size]
        return cls(name, source, parameters, z, box_size, options, file, lineage, allow_truncation)

    @property
    def identity(self) -> list[Any]:
        """The values that are hashed into the cache keys of its mocks."""
        file = self.file and self.file.identity
        return [self.source, self.parameters, self.z, self.options, file, self.lineage]

    @property
    def approximate(self) -> bool:
        """Whether its halos come from the approximate simulator, directly or through a file."""
        return self._build_source().is_approximate()

    def estimate_loading(self) -> LoadingCost:
        """Estimate the number of halos, and the seconds and bytes that `load` takes."""
        return self._build_source().estimate_loading()

    def load(self) -> Halos:
        """Generate or read the halos."""
        halos = self._build_source().load(derive_prng_key("halos", self.lineage))
        return halos.allow_truncation() if self.allow_truncation else halos

    def _build_source(self) -> AbstractHaloSource:
        verify = partial(verify_inputs, self.file)
        file = None if self.file is None else InputPath(self.file.path, self.file.size, verify)
        return HALO_SOURCES[self.source](self.parameters, self.z, self.box_size, self.options, file)
