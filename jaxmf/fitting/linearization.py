"""A statistic's Jacobian in the parameters of an HOD, by differentiation through the mock."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxmf._backend.arrays import AnyArray, ArrayLike
from jaxmf._backend.loops import wrap_to_bypass_jit_cache
from jaxmf._backend.random import as_key
from jaxmf._backend.whitening import as_covariance, compute_whitening_matrix
from jaxmf.inference import Covariance
from jaxmf.mocks.counts import require_compatible, require_complete
from jaxmf.mocks.galaxies import Galaxies
from jaxmf.mocks.halos.catalog import Halos
from jaxmf.mocks.hod.base import AbstractHOD, get_default_free
from jaxmf.mocks.hod.design import as_ranges
from jaxmf.mocks.populate import capacity_needed, populate
from jaxmf.statistics.base import AbstractStatistic

FreeParameters: TypeAlias = Sequence[str] | Mapping[str, ArrayLike]


class Linearization(NamedTuple):
    """The data vector of one mock, and its Jacobian in the free parameters."""

    vector: Float[np.ndarray, " entries"]
    jacobian: Float[np.ndarray, "entries free"]
    reached_density: bool


class MockModel:
    """A stochastic model of a data vector, which draws mocks from each halo catalogue in turn."""

    def __init__(
        self,
        halos: Halos | Sequence[Halos],
        statistic: Callable,
        covariance: Covariance | ArrayLike,
        hod: AbstractHOD,
        key: PRNGKeyArray,
        free: FreeParameters | None,
        options: dict[str, Any],
    ):
        self.catalogs = [halos] if isinstance(halos, Halos) else list(halos)
        self.measure, self.hod = _as_measurement(statistic), hod
        self.key, self.options = as_key(key), options
        ranges = _resolve_free_ranges(hod, free)
        self.names, (self.low, self.high) = tuple(ranges), as_ranges(ranges)
        if isinstance(covariance, Covariance):
            covariance = covariance.total(len(ranges))
        self.covariance = as_covariance(covariance)
        self.whitening_matrix, self.capacity = compute_whitening_matrix(self.covariance), 0
        self.approximate = any(catalog.approximate for catalog in self.catalogs)
        for catalog, bounds in itertools.product(self.catalogs, (self.low, self.high)):
            require_compatible(catalog, self.build_hod(bounds))
        values = self.get_free_values(hod)
        for name, value, low, high in zip(self.names, values, self.low, self.high, strict=True):
            if value < low or value > high:
                raise ValueError(
                    f"{name}={value:g} starts outside its range, {low:g} to {high:g}; change the "
                    "value, or the range in free"
                )

    def get_free_values(self, hod: AbstractHOD) -> Float[np.ndarray, " free"]:
        """Return the values of the free parameters of `hod`."""
        return np.array([getattr(hod, name) for name in self.names], float)

    def build_hod(self, values: Float[np.ndarray, " free"]) -> AbstractHOD:
        """Return the HOD whose free parameters have `values`."""
        return self.hod.replace(**dict(zip(self.names, values, strict=True)))

    def require_complete(self, hod: AbstractHOD) -> None:
        """Raise `ValueError` if any catalogue lacks too many of the galaxies of `hod`."""
        for halos in self.catalogs:
            require_complete(halos, hod)

    def linearize_mock(self, values: np.ndarray, index: int) -> Linearization:
        """Draw the mock with this `index` at the free parameters `values`, and linearise it."""
        halos, hod = self.catalogs[index % len(self.catalogs)], self.build_hod(values)
        halos = halos.allow_truncation()  # only the result of a fit must be free of truncation
        # The capacity never decreases, because each new value costs a compilation.
        self.capacity = max(self.capacity, capacity_needed(halos, hod, **self.options))
        options = {**self.options, "capacity": self.capacity, "allow_fewer": True}
        key = jax.random.fold_in(self.key, index)
        results = _linearize(hod, self.names, halos, self.measure, key, options)
        vector, jacobian, reached_density = (np.asarray(result, float) for result in results)
        if vector.shape != self.covariance.shape[:1]:
            raise ValueError(
                f"the statistic has shape {vector.shape}, but covariance has shape "
                f"{self.covariance.shape}"
            )
        if not np.isfinite(vector).all() or not np.isfinite(jacobian).all():
            try:
                self.measure(populate(halos, hod, key, **options))  # an eager call names the cause
            except ValueError as error:
                raise ValueError(f"at {hod}: {error}") from error
            raise ValueError(f"the statistic or its derivative is NaN at {hod}")
        if not jacobian.any():
            raise ValueError(
                f"the statistic has no gradient in {', '.join(self.names)}; functionals need a "
                "softness, and velocity biases need redshift space"
            )
        return Linearization(vector, jacobian, bool(reached_density))

    def compute_fisher(self, jacobians: Sequence[np.ndarray], first_index: int = 0) -> np.ndarray:
        """Compute the Fisher matrix from the Jacobians of the mocks from `first_index` onwards.

        The square of a noisy Jacobian would count its noise as information, so only products of
        independent ones are used: from different catalogues if possible, else from different keys.
        """
        widths, catalog_count = self.high - self.low, len(self.catalogs)
        whitened = self.whitening_matrix @ np.array(jacobians) * widths
        groups = first_index + np.arange(len(whitened))
        groups = groups % catalog_count if catalog_count > 1 else groups
        means = np.array([whitened[groups == group].mean(axis=0) for group in np.unique(groups)])
        total, pair_count = means.sum(axis=0), len(means) * (len(means) - 1)
        products = (total.T @ total - np.einsum("gij,gik->jk", means, means)) / pair_count
        eigenvalues, eigenvectors = np.linalg.eigh(products)
        projected = (eigenvectors * np.maximum(eigenvalues, 0)) @ eigenvectors.T
        return projected / np.outer(widths, widths)

    def compute_second_moments(self, fisher: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Compute the posterior's second moments about `values`, by importance sampling.

        The priors are uniform, and the likelihood is Gaussian in the powers of the parameters that
        `hod.fit_exponents` gives.
        """
        exponents = np.array([self.hod.fit_exponents.get(name, 1) for name in self.names])
        low, high, centre = (point**exponents for point in (self.low, self.high, values))
        derivatives = exponents * values ** (exponents - 1)
        # This Gaussian factor keeps the proposal near the ranges in unconstrained directions.
        extra_precision = (2.5 / (high - low)) ** 2
        precision = fisher / np.outer(derivatives, derivatives) + np.diag(extra_precision)
        offsets = np.random.default_rng(0).multivariate_normal(
            0 * centre, np.linalg.inv(precision), 2**19, method="eigh"
        )
        offsets = offsets[((centre + offsets > low) & (centre + offsets < high)).all(axis=1)]
        points = (centre + offsets) ** (1 / exponents)
        # The weights remove that factor, and make the prior uniform in the original parameters.
        weights = np.exp(offsets**2 @ extra_precision / 2)
        weights /= np.prod(points ** (exponents - 1), axis=1)
        return (points - values).T * weights @ (points - values) / weights.sum()


def _resolve_free_ranges(hod: AbstractHOD, free: FreeParameters | None) -> Mapping[str, ArrayLike]:
    """Return the range of each free parameter, with the model's defaults where `free` has none."""
    if not isinstance(hod, AbstractHOD):
        raise TypeError(f"the HOD must be an AbstractHOD, not {type(hod).__name__}")
    free = get_default_free(hod) if free is None else free
    names, known_names = [free] if isinstance(free, str) else list(free), hod.get_parameter_names()
    if not set(names) <= set(known_names) or len(set(names)) < len(names):
        raise ValueError(f"free must name some of {', '.join(known_names)}, each once, not {names}")
    if isinstance(free, Mapping):
        return free
    if missing := [name for name in names if name not in hod.fit_ranges]:
        raise ValueError(
            f"{type(hod).__name__}.fit_ranges has no range for {', '.join(missing)}; add it, or "
            f"pass free={{{missing[0]!r}: (low, high), ...}}"
        )
    return {name: hod.fit_ranges[name] for name in names}


def _as_measurement(statistic: Callable) -> Callable:
    """Return a callable pytree with the signature of `AbstractStatistic.with_reached_density`."""
    if isinstance(statistic, AbstractStatistic):
        return statistic.with_reached_density
    return eqx.Partial(_apply_function, wrap_to_bypass_jit_cache(statistic))


def _apply_function(function: Callable, galaxies: Galaxies) -> tuple[AnyArray, bool]:
    return function(galaxies), True


@eqx.filter_jit
def _linearize(
    hod: AbstractHOD, names: tuple, halos: Halos, measure: Callable, key: Array, options: dict
) -> tuple[Array, ...]:
    def measure_mock(values: Array) -> tuple:
        varied = hod.replace(**dict(zip(names, values, strict=True)))
        galaxies = populate(halos, varied, key, **options)
        vector, reached_density = measure(galaxies)  # a `Survey` does its own downsampling
        return vector, reached_density & galaxies.reached_density

    values = jnp.stack([getattr(hod, name) for name in names])
    vector, jvp, reached_density = jax.linearize(measure_mock, values, has_aux=True)
    # The tangents run sequentially, because under `vmap` each would need a copy of every field.
    return vector, jax.lax.map(jvp, jnp.eye(len(names), dtype=values.dtype)).T, reached_density
