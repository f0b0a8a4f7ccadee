"""The bias b_phi, from the response of the galaxy number density to sigma8."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    as_floats,
    as_parameter,
    fill_nan_if_invalid,
    is_concretely_false,
    pad_rows,
    round_up_capacity,
)
from jaxmf.cosmology import Cosmology, LinearPower
from jaxmf.fields import Grid
from jaxmf.mocks import HOD, Halos, approximate_halos, populate
from jaxmf.mocks.counts import compute_mean_counts, is_valid_for_halos, require_ranks
from jaxmf.mocks.halos.catalog import HaloRows

_SIGMA8_STEP = 0.05  # in ln sigma8, on each side of an approximate pair's centre
_LOG_MASS_BIN_WIDTH = 0.002  # dex: a fifth of the smallest HOD sigma that is in use
_RANK_BINS = 8
_HODS_PER_BATCH, _MAX_MIXTURE_COMPONENTS = 16, 64
_LIGHTEST_DEX, _MAX_LIGHTEST_FRACTION = 0.1, 0.05


def compute_sigma8_pair(centre: float) -> list[float]:
    """Return the sigma8 of two approximate boxes that are symmetric about `centre`."""
    return (centre * np.exp([_SIGMA8_STEP, -_SIGMA8_STEP])).tolist()


def as_sigma8_pair(sigma8: ArrayLike) -> Float[AnyArray, "2"]:
    """Validate that `sigma8` consists of two different values."""
    high, low = pair = as_parameter(sigma8, "sigma8", 1e-3, 5, (2,))
    if is_concretely_false(abs(high / low - 1) > 1e-3):
        raise ValueError(f"the two boxes have equal sigma8, {high:g}; b_phi needs different values")
    return pair


def compute_b_phi(counts: ArrayLike, sigma8: ArrayLike) -> Float[Array, "..."]:
    """Return ``2 ln(N1 / N2) / ln(sigma8_1 / sigma8_2)``, for the `counts` of one HOD."""
    (first, second), (high, low) = as_floats(counts, "counts"), as_sigma8_pair(sigma8)
    if is_concretely_false(((first > 0) & (second > 0)).all()):
        minima = f"{first.min():g} and {second.min():g}"
        raise ValueError(f"b_phi needs galaxies in both boxes, but their counts reach {minima}")
    return 2 * jnp.log(first / second) / jnp.log(high / low)


@dataclasses.dataclass(frozen=True)
class BPhiPrior:
    """A prior on b_phi for a `Sample`: its distribution over HOD draws, or a published Gaussian.

    Parameters
    ----------
    mean, std
        The mean and the standard deviation of b_phi.
    source
        A description of the prior's origin, which reports show.
    z
        The redshift. A `Sample` whose redshift differs by more than 0.2 raises `ValueError`. By
        default the redshift is not checked.
    values
        The b_phi of each HOD draw, which `empirical` needs; by default there are none.
    approximate
        Whether the prior was computed from approximate halos. Chains and figures report that.
    """

    mean: float
    std: float
    source: str
    z: float | None = None
    values: Float[np.ndarray, " draws"] | None = dataclasses.field(default=None, repr=False)
    approximate: bool = False

    def __str__(self) -> str:
        return f"b_phi = {self.mean:.3f} +- {self.std:.3f}, {self.source}"

    def gaussian(self) -> Any:
        """Return the NumPyro `Normal` distribution with this mean and standard deviation."""
        from numpyro.distributions import Normal

        if not self.std > 0:
            raise ValueError(
                f"std must be positive, got {self.std}; draw more HODs, or pass the mean as a "
                "fixed number"
            )
        return Normal(np.array(self.mean), np.array(self.std))

    def empirical(self) -> Any:
        """Return the histogram of `values`, smoothed over one bin, as a NumPyro distribution."""
        from numpyro.distributions import Categorical, MixtureSameFamily, Normal

        if self.values is None or not self.std > 0:
            problem = "values is None" if self.values is None else f"std is {self.std}"
            raise ValueError(f"an empirical prior needs draws that differ, but {problem}")
        bin_count = int(np.clip(len(self.values) ** 0.5, 8, _MAX_MIXTURE_COMPONENTS))
        counts, edges = np.histogram(self.values, bin_count)
        centres, width = np.convolve(edges, [0.5, 0.5], "valid")[counts > 0], edges[1] - edges[0]
        weights = Categorical(counts[counts > 0] / counts.sum())
        return MixtureSameFamily(weights, Normal(centres, np.full_like(centres, 0.6 * width)))


class _BinnedHalos(eqx.Module):
    """Halos that are binned in the properties on which an HOD depends, with one row per bin."""

    rows: Any
    densities: Float[AnyArray, " rows"]

    def __init__(self, halos: Halos):
        names = (
            "log_masses",
            "multiplicities",
            "particle_counts",
            "concentration_ranks",
            "environment_ranks",
        )
        columns = {
            name: np.asarray(column)[: len(halos)]
            for name in names
            if (column := getattr(halos.rows, name)) is not None
        }
        labels = np.zeros(len(halos), np.int64)
        for name, column in columns.items():
            if name == "log_masses":
                labels += (column / _LOG_MASS_BIN_WIDTH).astype(np.int64)
            else:
                scaled = 0.999 * (column + 0.5) if "rank" in name else np.log1p(column)
                labels = 256 * labels + (_RANK_BINS * scaled).astype(np.uint8)
        bin_indices = np.unique(labels, return_inverse=True)[1]
        counts = np.bincount(bin_indices)
        capacity = round_up_capacity(len(counts))
        fields: dict[str, Any] = dict.fromkeys(HaloRows._fields)
        for name, column in columns.items():
            fields[name] = pad_rows(np.bincount(bin_indices, column) / counts, capacity, 0.0)
        self.rows = jax.device_put(HaloRows(**fields))
        self.densities = jax.device_put(pad_rows(counts / np.prod(halos.box_size), capacity, 0.0))

    def __call__(self, hod: HOD) -> Float[Array, "2"]:
        """Return the number density of galaxies in all halos, and in the lightest ones."""
        densities = sum(compute_mean_counts(self.rows, hod)) * self.densities
        log_m_min = jnp.min(self.rows.log_masses, where=self.densities > 0, initial=20)
        is_lightest = self.rows.log_masses < log_m_min + _LIGHTEST_DEX
        totals = jnp.stack([densities.sum(), densities.sum(where=is_lightest)])
        return fill_nan_if_invalid(is_valid_for_halos(self.rows, hod), totals)


class SeparateUniverse(eqx.Module):
    """Two boxes of halos that differ only in sigma8. A call with an HOD returns its b_phi.

    The result comes from expected counts, so it has no HOD noise and supports `jit`, `vmap` and
    `grad`. It applies at the pair's mean sigma8, which for c000 and c004, the pair of
    arXiv:2607.01314, is 4% below that of c000.

    Parameters
    ----------
    first, second
        The two halo catalogues. They must have the same redshift, and should have the same initial
        phases, so that sample variance cancels.
    sigma8
        The sigma8 of `first` and of `second`. By default they come from the halos' cosmologies;
        AbacusSummit's headers do not contain them.
    """

    boxes: tuple[_BinnedHalos, _BinnedHalos]
    sigma8: Float[AnyArray, "2"]
    z: float = eqx.field(static=True)
    approximate: bool = eqx.field(static=True)

    __hash__ = object.__hash__  # `jax.jit` needs a hashable function

    def __init__(self, first: Halos, second: Halos, *, sigma8: ArrayLike | None = None):
        pair = first, second
        if sigma8 is None:
            cosmologies = first.cosmology, second.cosmology
            if any(c.sigma8 is None and c.a_s is None for c in cosmologies):
                raise ValueError(
                    "the halos' cosmology has neither sigma8 nor a_s; pass sigma8=(first, second)"
                )
            sigma8 = [float(c.sigma8 or LinearPower(c).sigma8) for c in cosmologies]
        self.sigma8 = as_sigma8_pair(sigma8)
        for name in ("z", "matter_fraction", "h", "n_s", "alpha_s", "n_eff", "w0", "wa"):
            one, other = (float(getattr(h if name == "z" else h.cosmology, name)) for h in pair)
            if abs(one - other) > (0.01 if name == "z" else 1e-3):
                raise ValueError(
                    f"the boxes must differ only in sigma8, but have {name} = {one:g} and {other:g}"
                )
        self.boxes = _BinnedHalos(first), _BinnedHalos(second)
        self.z, self.approximate = float(first.z), first.approximate or second.approximate

    @classmethod
    def from_simulator(
        cls,
        cosmology: Cosmology,
        grid: Grid,
        z: float,
        key: PRNGKeyArray,
        *,
        log_m_min: float = 11.0,
    ) -> "SeparateUniverse":
        """Generate two boxes of `approximate_halos`, with sigma8 raised and lowered by 5%.

        Parameters
        ----------
        cosmology
            The central cosmology, which must have an amplitude.
        grid
            The periodic grid of both boxes. Cells of 4 to 8 Mpc/h are suitable.
        z
            The redshift.
        key
            A JAX random key. Both boxes use it, and so have the same phases.
        log_m_min
            The log10 of the minimum halo mass in Msun/h. The default is low enough for the HODs of
            `LRG1`, `LRG2` and `LRG3`.
        """
        sigma8 = compute_sigma8_pair(float(LinearPower(cosmology).sigma8))
        cosmologies = (cosmology.replace(sigma8=value) for value in sigma8)
        return cls(*(approximate_halos(c, grid, z, key, log_m_min=log_m_min) for c in cosmologies))

    def __call__(self, hod: HOD) -> Float[Array, "*draws"]:
        """Compute b_phi.

        Parameters
        ----------
        hod
            One HOD, or a batch of them.

        Raises
        ------
        ValueError
            If `hod` needs lighter halos than the boxes contain. Under `jit` the result is NaN.
        """
        densities, lightest = jnp.moveaxis(self._compute_densities(hod), -1, 0)
        b_phi = compute_b_phi(densities, self.sigma8)
        fractions = jax.lax.stop_gradient(lightest[0] / densities[0])
        _require_mass_coverage(fractions.max())
        return fill_nan_if_invalid(fractions <= _MAX_LIGHTEST_FRACTION, b_phi)

    def _compute_densities(self, hod: HOD) -> Float[Array, "2 *draws 2"]:
        for box in self.boxes:
            require_ranks(box.rows, hod)
        return _compute_densities(self.boxes, hod)

    def prior(self, hods: HOD, *, min_density: float = 0.0) -> BPhiPrior:
        """Compute the distribution of b_phi over a batch of HODs.

        Parameters
        ----------
        hods
            At least 2 HODs, as `Tracer.draw` and `hods_from_chain` return.
        min_density
            HODs whose number density in either box does not exceed this, in (h/Mpc)^3, are
            excluded. By default only those with no galaxies are.

        Raises
        ------
        ValueError
            If the halos' minimum mass is too high for `hods`, or more than half are excluded.
        """
        if len(hods) < 2:
            raise ValueError(f"hods must be a batch of at least 2 HODs, got {len(hods)}")
        densities, lightest = np.moveaxis(np.asarray(self._compute_densities(hods), float), -1, 0)
        is_dense = (densities > min_density).all(axis=0)
        if is_dense.sum() < max(len(hods) / 2, 2):
            raise ValueError(
                f"only {is_dense.sum()} of the {len(hods)} HODs exceed min_density={min_density:g}"
            )
        _require_mass_coverage(np.mean(lightest[0, is_dense] / densities[0, is_dense]))
        values = np.asarray(compute_b_phi(densities[:, is_dense], self.sigma8), float)
        source = f"from {len(values):,} HODs in {'approximate ' * self.approximate}halos"
        return BPhiPrior(
            float(values.mean()), float(values.std()), source, self.z, values, self.approximate
        )


def sampled_b_phi(
    first: Halos, second: Halos, hod: HOD, key: PRNGKeyArray, sigma8: ArrayLike
) -> float:
    """Compute b_phi from the galaxy counts of one mock in each box, as in arXiv:2607.01314.

    For c000 and c004, the noise is up to ``38 / sqrt(N)`` for N galaxies; a `SeparateUniverse` has
    none.

    Parameters
    ----------
    first, second
        Two halo catalogues whose cosmologies differ only in sigma8.
    hod
        The HOD with which both are populated.
    key
        The JAX random key of both mocks.
    sigma8
        The sigma8 of `first` and of `second`.
    """
    density, lightest = _BinnedHalos(first)(hod)
    _require_mass_coverage(lightest / density)
    densities = [populate(box, hod, key).count / np.prod(box.box_size) for box in (first, second)]
    return float(compute_b_phi(densities, sigma8))


def _require_mass_coverage(lightest_fraction: np.floating | AnyArray) -> None:
    """Raise `ValueError` if the fraction of galaxies in the lightest halos is too large."""
    if is_concretely_false(~(lightest_fraction > _MAX_LIGHTEST_FRACTION)):
        raise ValueError(
            f"{float(lightest_fraction):.0%} of the galaxies are in the lightest {_LIGHTEST_DEX} "
            "dex of halos, so lighter hosts are missing and b_phi would be too high; lower "
            "log_m_min"
        )


@jax.jit
def _compute_densities(boxes: tuple[_BinnedHalos, _BinnedHalos], hod: HOD) -> Array:
    def compute_pair(hod: HOD) -> Array:
        return jnp.stack([box(hod) for box in boxes])

    if not hod.sigma.shape:
        return compute_pair(hod)
    return jax.lax.map(jax.checkpoint(compute_pair), hod, batch_size=_HODS_PER_BATCH).swapaxes(0, 1)
