"""The keys of an analysis's configuration. docs/configuration.md explains them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from jaxmf._backend.errors import require_known_name
from jaxmf.cosmology import EMULATOR_COSMOLOGIES
from jaxmf.inference.priors import LAMBDA_CDM
from jaxmf.mocks import CMASS_RANGES
from jaxmf.pipeline.engine.config import IGNORE_CASE, Pair, Positive, Range, Section
from jaxmf.pipeline.engine.executors import Cluster
from jaxmf.pipeline.simulations import HaloSection, SourceName
from jaxmf.pipeline.statistic_tables import get_statistic_name
from jaxmf.statistics.registry import DEFAULT_STATISTICS, STATISTICS

Count = Annotated[int, Field(ge=1, le=100_000)]
Number = Annotated[int, Field(ge=0)]
Names = Annotated[list[str], Field(min_length=1)]
Paths = Annotated[
    Names, BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]
# The joint best fit of arXiv:2501.01698, from its Table 5.
CMASS_HOD = dict(zip(CMASS_RANGES, (12.77, 13.79, -2.9, 1.05, 2.7, 0.21, 1.09), strict=True))


class Simulations(HaloSection):
    """The simulations on which the emulators are trained."""

    source: SourceName
    box_size: Positive
    z: Annotated[float, Field(ge=0, le=10)] = 0.5
    phase: Number = 0
    cosmologies: Names = Field(default=list(EMULATOR_COSMOLOGIES))
    test: Names = Field(default=list(EMULATOR_COSMOLOGIES[:5]))
    fiducial: str = "c000"


class CustomCosmology(Section):
    """A named cosmology. Parameters that are not set have c000's values."""

    name: str
    omega_b: float | None = None
    omega_cdm: float | None = None
    sigma8: float | None = None
    n_s: float | None = None
    n_run: float | None = None
    n_eff: float | None = None
    w0: float | None = None
    wa: float | None = None
    h: float | None = None
    omega_ncdm: float | None = None


class Hods(Section):
    """The design of HODs."""

    number_density: Annotated[float, Field(gt=0, le=10)]
    count: Count = 625
    test_count: Count | None = None
    ranges: Annotated[dict[str, Range], Field(min_length=1)] = Field(
        default={name: list(ends) for name, ends in CMASS_RANGES.items()}
    )
    fiducial: dict[str, float] = Field(default={})


class Cap(Section):
    """One part of a survey's sky."""

    mask: str | None = None
    vetoes: list[str] = Field(default=[])
    ra_range: Pair | None = None
    dec_range: Range | None = None


class SurveySection(Section):
    """A survey. Without this section, the geometry is a periodic box."""

    z_range: Range
    caps: Annotated[list[Cap], Field(min_length=1)]
    min_completeness: Annotated[float, Field(ge=0, lt=1)] = 0.0
    rotations: Annotated[int, Field(ge=1, le=3)] = 3
    shell_width: Positive = 0.002
    margin: Annotated[float, Field(ge=0, le=1000)] = 30.0
    headroom: Annotated[float, Field(ge=1.2, le=100)] = 2.0


class Catalogs(HaloSection):
    """Catalogues that are read from files, or else made from halos."""

    files: Paths | None = None
    weight: str | None = None


class Series(Catalogs):
    """Numbered mocks. Up to `last`, missing ones are skipped."""

    count: Annotated[Count, Field(ge=2)]
    first: Number = 1
    last: Annotated[int, Field(ge=0, le=1_000_000)] | None = None


class CovarianceTerms(Section):
    """The mocks behind each term but the emulator's."""

    data: Series
    small_boxes: Series | None = None
    phases: Series | None = None
    phase_term: bool = True

    @model_validator(mode="after")
    def _require_phase_mocks(self) -> "CovarianceTerms":
        if self.phase_term and not (self.small_boxes and self.phases):
            raise ValueError(
                "the noise of the simulations' one phase needs small_boxes and phases; to leave "
                "it out, which makes the errors too small, set phase_term = false"
            )
        return self


class Data(Catalogs):
    """The data of a fit: observed catalogues, or a mock."""

    name: str = "data"
    cosmology: str | None = None
    phase: Number = 100_000
    galaxies: Annotated[Literal["hod", "abundance"], IGNORE_CASE] = "hod"
    hod: dict[str, float] = Field(default={})
    scatter: Annotated[float, Field(ge=0, le=1)] = 0.15
    completeness: Annotated[float, Field(gt=0, le=1)] = 0.7

    @model_validator(mode="after")
    def _require_origin(self) -> "Data":
        if not (self.files or self.cosmology):
            raise ValueError("give files, or the cosmology of a mock")
        if self.galaxies == "abundance":
            self.reject_keys(["hod"], "does not apply to abundance matching")
        else:
            self.reject_keys(["scatter", "completeness"], 'needs galaxies = "abundance"')
        return self


class Emulators(Section):
    """The training of the emulators: a named recipe, and any changes to it."""

    recipe: Annotated[Literal["default", "paper"], IGNORE_CASE] = "default"
    width: Annotated[int, Field(ge=1, le=8192)] | None = None
    depth: Annotated[int, Field(ge=1, le=32)] | None = None
    members: Annotated[int, Field(ge=1, le=32)] | None = None
    least_steps: Annotated[int, Field(ge=1)] | None = None
    weight_decays: Annotated[list[Annotated[float, Field(ge=0)]], Field(min_length=1)] | None = None


class Validation(Section):
    """Fits to mocks whose parameters are known."""

    recovery: Annotated[int, Field(ge=0, le=1000)] = 10
    mocks: list[Data] = Field(default=[])


class FitOptions(Section):
    """The priors and the sampler."""

    extensions: list[Annotated[Literal["n_run", "n_eff", "w0", "wa"], IGNORE_CASE]] = Field(
        default=[]
    )
    priors: dict[str, Range] = Field(default={})
    fixed: dict[str, float] = Field(default={})
    bbn: bool = True
    z: Annotated[float, Field(ge=0, le=10)] | None = None
    sampler: Annotated[Literal["hmc", "nuts", "nested"], IGNORE_CASE] = "hmc"
    effective_size: Annotated[int, Field(ge=100, le=10_000_000)] = 4000
    max_draws: Annotated[int, Field(ge=8, le=1_000_000)] = 10_000
    variations: bool = False

    @property
    def fixed_extensions(self) -> set[str]:
        """The extensions of LCDM that stay fixed. A prior frees one too."""
        return set(LAMBDA_CDM) - {*self.extensions, *self.priors, *self.fixed}


class Config(Section):
    """A whole analysis."""

    title: str = "Analysis"
    seed: Number = 0
    statistics: Names = Field(default=list(DEFAULT_STATISTICS))
    simulations: Simulations
    cosmology: list[CustomCosmology] = Field(default=[])
    hods: Hods
    survey: SurveySection | None = None
    tables: dict[str, dict[str, Any]]  # of the statistics, by their names
    scale_cuts: dict[str, Pair] = Field(default={})
    covariance: CovarianceTerms
    emulators: Emulators = Emulators()
    data: Data
    validation: Validation = Validation()
    fit: FitOptions = FitOptions()
    cluster: Cluster = Cluster()

    @model_validator(mode="before")
    @classmethod
    def _collect_tables(cls, given: Any) -> Any:
        """Move the statistics' tables, whose keys are not fixed, into `tables`."""
        references = given.get("statistics") if isinstance(given.get("statistics"), list) else []
        names = {*STATISTICS, *map(get_statistic_name, map(str, references))} - {*cls.model_fields}
        for key in given:
            require_known_name(key, sorted({*cls.model_fields, *names} - {"tables"}), "key")
        tables = {key: table for key, table in given.items() if key in names}
        return {key: value for key, value in given.items() if key not in names} | {"tables": tables}
