"""The weighted number density in redshift shells, and downsampling to a constant density."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxmf._backend.arrays import (
    AnyArray,
    Scalar,
    as_floats,
    as_parameter,
    fill_nan_if_invalid,
    is_concretely_false,
    is_traced,
)
from jaxmf._backend.bernoulli import is_candidate, sample_bernoulli_with_gradient, zero_primal
from jaxmf._backend.loops import materialize, take_rows
from jaxmf._backend.random import as_key, derive_seeds, sample_uniform_by_position
from jaxmf.fields.catalog import Catalog, CatalogLike, as_catalog
from jaxmf.statistics.shells import Shells, compute_shell_volumes
from jaxmf.survey.masks.pixels import FULL_SKY_AREA
from jaxmf.survey.region import Region

_DRAW_BIN_COUNT = 256  # in each shell's histogram of the uniform draws
_MAX_SHELL_COUNT = 10_000


class RedshiftShells(eqx.Module):
    """A region divided into shells of equal width in redshift.

    Densities are in (h/Mpc)^3 in the region's cosmology, and refer to a completeness of 1.

    Parameters
    ----------
    region
        The region whose redshift range, footprint and cosmology define the shells.
    width
        The width of a shell in redshift. It is adjusted to divide the redshift range evenly.
    """

    z_edges: Float[AnyArray, " edges"]
    distances: Float[AnyArray, " edges"]  # comoving, in Mpc/h
    volumes: Float[AnyArray, " shells"]  # weighted by the completeness, in (Mpc/h)^3

    def __init__(self, region: Region, width: float = 0.002):
        z_min, z_max = region.z_range
        if not (z_max - z_min) / _MAX_SHELL_COUNT <= width:
            raise ValueError(f"width must give at most {_MAX_SHELL_COUNT:,} shells, got {width}")
        self.z_edges = np.linspace(z_min, z_max, max(round((z_max - z_min) / width), 1) + 1)
        self.distances = region.distances(self.z_edges)
        self.volumes = compute_shell_volumes(self.distances) * region.effective_area / FULL_SKY_AREA

    @property
    def z(self) -> Float[AnyArray, " shells"]:
        """The central redshift of each shell."""
        return (self.z_edges[1:] + self.z_edges[:-1]) / 2

    def densities(self, galaxies: CatalogLike) -> Float[Array, " shells"]:
        """Return the weighted number density n(z) of each shell, in (h/Mpc)^3.

        Parameters
        ----------
        galaxies
            Cartesian positions in Mpc/h, or a `Catalog`, inside the footprint, such as the result
            of `Region.select`.
        """
        return _compute_densities(self, _validate_and_pad(galaxies))

    def thin(
        self,
        galaxies: CatalogLike,
        number_density: Scalar,
        key: PRNGKeyArray,
        *,
        allow_fewer: bool = False,
    ) -> Catalog:
        """Downsample each shell to one density, by setting the weights of random rows to 0.

        The result has the same rows, and meets the target to within a few galaxies in every shell.

        Parameters
        ----------
        galaxies
            Cartesian positions in Mpc/h, or a `Catalog`, inside the footprint.
        number_density
            The target density, in (h/Mpc)^3.
        key
            The random key. A galaxy's draw depends on the key and its position, not on its row.
        allow_fewer
            Whether a shell below the target keeps all its galaxies. By default such a shell raises
            `ValueError`, or makes the weights NaN under `jit`.
        """
        catalog = as_catalog(galaxies)
        target = as_parameter(number_density, "number_density", 1e-12, 1e3)
        weights, densities = _downsample_shells(
            self, _validate_and_pad(catalog), target, as_key(key)
        )
        if not allow_fewer:
            self.require_density(densities, target)
            weights = fill_nan_if_invalid((densities >= target).all(), weights)
        return Catalog(catalog.positions, weights[: catalog.capacity])

    def require_density(self, densities: Float[AnyArray, " shells"], target: Scalar) -> None:
        """Raise `ValueError` if a shell is below the target density. Traced values are not checked.

        Parameters
        ----------
        densities
            The number density of each shell, in (h/Mpc)^3.
        target
            The required number density, in (h/Mpc)^3.
        """
        densities, target = jax.lax.stop_gradient(densities), as_floats(target, "target")
        if is_concretely_false((densities >= target).all()):
            shell = int(densities.argmin())
            raise ValueError(
                f"{np.sum(densities < target)} of {len(densities)} shells have too few galaxies "
                f"for number_density={float(target):.4g}: the shell at z = {self.z[shell]:.4f} has "
                f"{densities[shell]:.4g}; lower number_density, narrow z_range, or pass "
                "allow_fewer=True"
            )

    def shell_of(self, squared_distances: Float[Array, " rows"]) -> Int[Array, " rows"]:
        """Return each row's shell index from 0, or the number of shells for a row outside them.

        Parameters
        ----------
        squared_distances
            The squared comoving distances from the observer, in (Mpc/h)^2. NaN counts as outside.
        """
        shell = Shells(self.distances).index(squared_distances) - 1
        return jnp.where((shell < 0) | jnp.isnan(squared_distances), len(self.volumes), shell)

    def shares_kept(
        self,
        shell: Int[Array, " rows"],
        weights: Float[Array, " rows"],
        uniform_draws: Float[Array, " rows"],
        target: Float[AnyArray, ""] | None,
    ) -> tuple[Float[Array, " shells_and_outside"], Float[Array, " shells"]]:
        """Compute each shell's threshold on `uniform_draws` that downsamples it to `target`.

        Return the thresholds, followed by 0 for the rows outside all shells, and each shell's
        number density before downsampling, in (h/Mpc)^3.

        Parameters
        ----------
        shell
            The shell index of each row, from `shell_of`.
        weights
            The weight of each row.
        uniform_draws
            A uniform random number for each row. Rows with a draw of 1 or more are not counted.
        target
            The target density, in (h/Mpc)^3. None gives thresholds of 1, which keep every row.
        """
        shell_count = len(self.volumes)
        bin_count = shell_count * _DRAW_BIN_COUNT

        def compute_bin_indices() -> Array:
            draw_bins = (jnp.minimum(uniform_draws, 1) * _DRAW_BIN_COUNT).astype(jnp.int32)
            return jnp.where(uniform_draws < 1, shell * _DRAW_BIN_COUNT + draw_bins, bin_count)

        histogram = jnp.zeros(bin_count, weights.dtype)
        histogram = histogram.at[materialize(compute_bin_indices)].add(weights, mode="drop")
        histogram = histogram.reshape(shell_count, _DRAW_BIN_COUNT)
        densities = histogram.sum(axis=1) / self.volumes
        thresholds = jnp.ones(shell_count, weights.dtype)
        if target is not None:
            # Inverting the cumulative weight meets the target without adding shot noise.
            cumulative_weights = jnp.cumulative_sum(
                jax.lax.stop_gradient(histogram), axis=1, include_initial=True
            )
            edges = jnp.linspace(0, 1, _DRAW_BIN_COUNT + 1)
            target_counts = jax.lax.stop_gradient(target * self.volumes)
            thresholds = jax.vmap(jnp.interp, (0, 0, None))(
                target_counts, cumulative_weights, edges
            )
            thresholds += zero_primal(target / jnp.where(densities > target, densities, target))
        return jnp.append(thresholds, 0), densities


def _validate_and_pad(galaxies: CatalogLike) -> Catalog:
    catalog = as_catalog(galaxies)
    if is_traced(catalog):
        return catalog
    catalog.require_finite()
    return catalog.padded()


def _assign_shells(shells: RedshiftShells, catalog: Catalog) -> tuple[Array, Array]:
    """Return the shell indices, and the weights, which are NaN if a position is not finite."""
    x, y, z = jnp.asarray(catalog.positions, float).T
    squared_distances = x * x + y * y + z * z
    is_valid = jnp.all(jnp.isfinite(squared_distances) | (catalog.weights == 0))
    weights = fill_nan_if_invalid(is_valid, jnp.asarray(catalog.weights, float))
    return shells.shell_of(squared_distances), weights


@jax.jit
def _compute_densities(shells: RedshiftShells, catalog: Catalog) -> Array:
    shell, weights = _assign_shells(shells, catalog)
    return shells.shares_kept(shell, weights, jnp.zeros_like(weights), None)[1]


@jax.jit
def _downsample_shells(
    shells: RedshiftShells, catalog: Catalog, target: Array, key: Array
) -> tuple[Array, Array]:
    shell, weights = _assign_shells(shells, catalog)
    uniform_draws = sample_uniform_by_position(derive_seeds(key, 1)[0], catalog.positions)
    thresholds, densities = shells.shares_kept(shell, weights, uniform_draws, target)
    probabilities = take_rows(thresholds, shell)
    indicators = sample_bernoulli_with_gradient(
        uniform_draws, probabilities, is_candidate(uniform_draws, probabilities)
    )
    return weights * indicators, densities
