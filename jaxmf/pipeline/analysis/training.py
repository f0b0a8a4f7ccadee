"""The task that trains an emulator."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxmf.emulation import Emulator, Recipe, train, train_density
from jaxmf.emulation.training import DENSITY_RECIPE, RECIPES
from jaxmf.pipeline.analysis.measuring import read_vectors
from jaxmf.pipeline.analysis.schema import Emulators
from jaxmf.pipeline.engine.store import Store, derive_prng_key, make_cache_key


class MockGroup(NamedTuple):
    """The mocks of one cosmology."""

    name: str
    cosmology: dict[str, float]
    design: str
    origin: str  # a hash of all that the densities depend on
    batches: dict[str, list[str]]  # the entries of each statistic
    is_test: bool

    def read_hods(self, store: Store, density: float) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the design with each mock's ``density``, and which mocks have a data vector."""
        entries = next(iter(self.batches.values()))
        densities = np.concatenate([store.read(entry)["densities"] for entry in entries])
        return store.read(self.design) | {"density": densities}, densities >= density


def build_recipe(statistic: str, section: Emulators) -> Recipe:
    """Return the named recipe, or that of the density, with the section's changes."""
    changes = section.model_dump(exclude={"recipe"}, exclude_none=True)
    changes = {key: tuple(v) if isinstance(v, list) else v for key, v in changes.items()}
    recipe = DENSITY_RECIPE if statistic == "density" else RECIPES[section.recipe]
    return dataclasses.replace(recipe, **changes)


@dataclasses.dataclass(frozen=True)
class TrainingTask:
    """Trains the emulator of one statistic, or of the density."""

    statistic: str
    groups: list[MockGroup]
    names: list[str]  # of the parameters
    density: float
    covariance: str | None
    columns: list[int] | None  # that scale cuts keep; they are hashed through `covariance`
    recipe: Recipe
    seed: int
    approximate: bool

    @property
    def name(self) -> str:
        return f"the {self.statistic} emulator"

    @property
    def outputs(self) -> list[str]:
        mocks = [(g.origin, g.batches.get(self.statistic), g.is_test) for g in self.groups]
        inputs = self.statistic, mocks, self.names, self.density, self.covariance
        return [make_cache_key("emulators", (*inputs, vars(self.recipe), self.seed))]

    def read_samples(self, store: Store) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """Return the parameters, the data vectors, and the index of each row's group."""
        parameters, vectors, group_indices = [], [], []
        for index, group in enumerate(self.groups):
            hods, rows = group.read_hods(store, self.density)
            if self.statistic == "density":
                # An HOD may give almost no galaxies, and only densities near the cut matter.
                vectors += list(np.maximum(hods["density"], self.density / 100)[:, None])
                rows[:] = True
            else:
                vectors += list(read_vectors(store, group.batches[self.statistic], self.columns))
            values = np.broadcast_arrays(*map((group.cosmology | hods).__getitem__, self.names))
            parameters.append(np.array(values)[:, rows])
            group_indices += [index] * rows.sum()
        by_name = dict(zip(self.names, np.concatenate(parameters, axis=1), strict=True))
        return by_name, np.array(vectors), np.array(group_indices)

    def __call__(self, store: Store) -> None:
        parameters, vectors, groups = self.read_samples(store)
        if len(empty := np.setdiff1d(np.arange(len(self.groups)), groups)):
            raise ValueError(
                f"no HOD of {self.groups[empty[0]].name} reaches hods.number_density; lower it, "
                "or move hods.ranges to lower masses"
            )
        options: dict[str, Any] = {"groups": groups, "approximate": self.approximate}
        options["test_groups"] = [n for n, group in enumerate(self.groups) if group.is_test]
        inputs = parameters, vectors, derive_prng_key("emulator", self.seed, self.statistic)
        if self.covariance is None:
            emulator = train_density(*inputs, recipe=self.recipe, **options)
        else:
            covariance = np.atleast_2d(np.cov(store.read(self.covariance)["vectors"].T))
            emulator = train(*inputs, recipe=self.recipe, covariance=covariance, **options)
        emulator.save(store.prepare_path(self.outputs[0]))

    def load_emulator(self, store: Store) -> Emulator:
        """Load the stored emulator."""
        return Emulator.load(store.path(self.outputs[0]))
