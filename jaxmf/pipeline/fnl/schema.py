"""The schema of an f_NL configuration. docs/fnl-command.md explains the keys."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from jaxmf.pipeline.engine.config import IGNORE_CASE, Pair, Positive, Range, Section
from jaxmf.pipeline.engine.executors import Cluster
from jaxmf.pipeline.simulations import HaloSection
from jaxmf.statistics.legendre import as_ells
from jaxmf.statistics.power.covariance import FKP_POWER

Preset = Annotated[Literal["lrg1", "lrg2", "lrg3"], IGNORE_CASE]
Redshift = Annotated[float, Field(ge=0, le=10)]
ScaleCut = Annotated[list[float], BeforeValidator(lambda k: k if isinstance(k, list) else [k])]
Ells = Annotated[list[int], AfterValidator(lambda ells: list(as_ells(ells)))]
NO_WINDOW = "none"


def _require_valid_suffix(name: str) -> str:
    if name.split() != [name] or set(name) & set("*?"):
        raise ValueError(f"{name!r} is a suffix of parameters, so must be one word with no * or ?")
    return name


class _BoxSection(HaloSection):
    @model_validator(mode="after")
    def _require_box_size(self) -> "_BoxSection":
        if self.source not in (None, "approximate") and self.box_size is None:
            raise ValueError(f"box_size is required for source={self.source!r}")
        return self


class PairSection(_BoxSection):
    """Two halo catalogues whose cosmologies differ only in sigma8."""

    cosmologies: Annotated[list[str], Field(min_length=2, max_length=2)] | None = None
    phase: Annotated[int, Field(ge=0)] = 0


class PriorSection(Section):
    """A prior on b_phi: computed from HODs and halos, published, or an explicit Gaussian."""

    name: str
    preset: Preset | None = None
    chain: str | None = None
    halos: PairSection | None = None
    published: bool = False
    gaussian: Pair | None = None
    z: Redshift | None = None
    draws: Annotated[int, Field(ge=2, le=1_000_000)] = 1000
    hod: dict[str, float] = Field(default={})
    empirical: bool = False

    @model_validator(mode="after")
    def _validate_keys(self) -> "PriorSection":
        _require_one_of(self, "halos", "published", "gaussian")
        if self.halos:
            _require_one_of(self, "preset", "chain")
            if self.chain and self.z is None:
                raise ValueError(f"chain={self.chain!r} needs z, the redshift of the halos")
        else:
            self.reject_keys(["chain", "draws", "hod", "empirical"], "needs halos")
        if self.published and not self.preset:
            raise ValueError("published = true needs a preset")
        if self.gaussian and not self.gaussian[1] > 0:
            raise ValueError(f"gaussian must be [mean, std] with std > 0, got {self.gaussian}")
        return self


class MockSection(_BoxSection):
    """A periodic galaxy mock with a known f_NL."""

    f_nl: Annotated[float, Field(ge=-1000, le=1000)] = 0.0
    phase: Annotated[int, Field(ge=0)] | None = None
    hod: dict[str, float] = Field(default={})


class SampleSection(Section):
    """One tracer in one redshift bin."""

    name: Annotated[str, AfterValidator(_require_valid_suffix)]
    preset: Preset | None = None
    z: Redshift | None = None
    effective_volume: Positive | None = None
    fkp_power: Positive = FKP_POWER
    covariance_recipe: Annotated[Literal["default", "paper"], IGNORE_CASE] = "default"
    prior: str | None = None
    p: float | None = None
    ells: Ells = Field(default=[0, 2])
    multipoles: str | None = None
    covariance: str | None = None
    covariance_mocks: Annotated[int, Field(ge=2)] | None = None
    window: str | None = None
    number_density: Positive | None = None
    catalog: str | None = None
    mock: MockSection | None = None
    box_size: Positive | None = None
    los: Annotated[Literal["x", "y", "z"], IGNORE_CASE] = "z"
    q_par: Positive = 1.0
    q_perp: Positive = 1.0
    k_range: Range = Field(default=[0.006, 0.1])
    k_bins: Annotated[int, Field(ge=3, le=2000)] = 47

    @model_validator(mode="after")
    def _validate_keys(self) -> "SampleSection":
        _require_one_of(self, "multipoles", "catalog", "mock")
        needs_gaussian = self.multipoles and not self.covariance
        for key, is_required in {
            "z": not self.preset,
            "box_size": self.catalog,
            "covariance": self.covariance_mocks,
            "number_density": needs_gaussian,
            "effective_volume": needs_gaussian and not (self.preset or self.box_size),
        }.items():
            if is_required and getattr(self, key) is None:
                raise ValueError(f"the key {key} is required")
        if self.window and (self.box_size or self.mock):
            raise ValueError(f"window={self.window!r} conflicts with the window of a periodic box")
        if self.multipoles and not (self.window or self.box_size):
            raise ValueError(
                "measured multipoles are convolved with a window, without which f_NL is biased; "
                f"give a survey's window file, a box's box_size, or window = \"{NO_WINDOW}\" if it "
                "has been deconvolved"
            )
        if self.covariance:
            gaussian_keys = ["effective_volume", "number_density", "covariance_recipe"]
            self.reject_keys(gaussian_keys, "applies only without a covariance file")
        if not self.effective_volume:
            self.reject_keys(["fkp_power"], "needs effective_volume")
        if not self.multipoles:
            self.reject_keys(["number_density", "q_par", "q_perp"], "needs multipoles")
        if self.mock:
            self.reject_keys(["box_size"], "must be set in the table mock")
        return self


class FitSection(Section):
    """One fit to a subset of the samples."""

    name: str
    samples: Annotated[list[str], Field(min_length=1)] | None = None
    mode: Annotated[Literal["bfnl", "bphi", "b-p"], IGNORE_CASE] | None = None
    priors: list[str] | None = None
    p: float | None = None
    f_nl_range: Range = Field(default=[-300.0, 300.0])
    k_min: ScaleCut | None = None
    k_max: ScaleCut | None = None
    corner: bool = False


class Config(Section):
    """The top-level table of an f_NL configuration."""

    title: str = "Local f_NL"
    seed: Annotated[int, Field(ge=0)] = 0
    cosmology: str = "c000"
    effective_size: Annotated[int, Field(ge=100, le=1_000_000)] = 4000
    priors: list[PriorSection] = Field(default=[])
    samples: Annotated[list[SampleSection], Field(min_length=1)]
    fits: list[FitSection] = Field(default=[])
    cluster: Cluster = Cluster()


def _require_one_of(section: Any, *keys: str) -> None:
    if len(set_keys := [key for key in keys if getattr(section, key)]) != 1:
        raise ValueError(f"exactly one of {', '.join(keys)} must be set, got {set_keys}")
