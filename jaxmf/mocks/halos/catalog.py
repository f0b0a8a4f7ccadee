"""The halo catalogue of a periodic box, independent of its source."""

import os
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    Scalar,
    as_floats,
    as_triple,
    pad_rows,
    round_up_capacity,
)
from jaxmf.cosmology import Cosmology
from jaxmf.fields.box_validation import find_box_error
from jaxmf.io import read_hdf5, write_hdf5
from jaxmf.mocks.halos import profile
from jaxmf.mocks.halos.ranks import ENVIRONMENT_RADIUS, rank_in_mass_bins, sum_neighbour_masses
from jaxmf.mocks.truncation import MAX_MISSING_FRACTION, MassLimit, measure_mass_limit

_KIND, _FORMAT_VERSION = "jaxmf halos", 1
_MASS_RANGE = (1e7, 1e17)
# A particle's flat index and the sum of both lengths are 32-bit integers.
MAX_ROWS = 2**29


class Particles(NamedTuple):
    """Dark matter particles that can host satellites.

    Parameters
    ----------
    hosts
        The row index of each particle's halo.
    positions, velocities
        Arrays of shape ``(particles, 3)``, in Mpc/h and km/s. Both are in the frame of the box.
    """

    hosts: ArrayLike
    positions: ArrayLike
    velocities: ArrayLike


class Draws(NamedTuple):
    """Explicit random numbers to use instead of a key, as AbacusHOD stores with a catalogue.

    Parameters
    ----------
    centrals, satellites
        Uniform numbers from 0 to 1, one for each halo and one for each particle respectively.
    velocities
        The velocity of each halo's central relative to the halo at ``alpha_c = 1``, in km/s.
    """

    centrals: ArrayLike
    satellites: ArrayLike
    velocities: ArrayLike


class HaloRows(NamedTuple):
    """The halo columns, padded to a standard length with rows of multiplicity 0."""

    log_masses: Float[AnyArray, " rows"]
    positions: Float[AnyArray, "rows 3"]
    velocities: Float[AnyArray, "rows 3"]
    multiplicities: Float[AnyArray, " rows"]
    dispersions: Float[AnyArray, " rows"]
    radii: Float[AnyArray, " rows"]
    concentrations: Float[AnyArray, " rows"] | None  # for NFW satellites
    particle_counts: Float[AnyArray, " rows"] | None  # for satellites on particles
    concentration_ranks: Float[AnyArray, " rows"] | None
    environment_ranks: Float[AnyArray, " rows"] | None


class Halos(eqx.Module):
    """Host halos in a periodic box. Build them outside `jit`, and pass them in as an argument.

    Parameters
    ----------
    masses, positions, velocities
        The masses in Msun/h, comoving positions in Mpc/h and peculiar velocities in km/s, with one
        row for each halo.
    box_size, origin
        The side lengths and the lowest corner of the box in Mpc/h, as scalars or triples. By
        default the box starts at 0, or at ``-box_size / 2`` if the positions do.
    z, cosmology
        The redshift and the cosmology of the snapshot.
    particles
        The particles that host satellites. By default, satellites follow an NFW profile instead.
    radii, concentrations, dispersions
        The comoving radii in Mpc/h, their ratios to the NFW scale radius, and the one-dimensional
        velocity dispersions in km/s. By default they are derived from the masses, which are then
        taken to be virial.
    concentration_ranks, environment_ranks
        Ranks at fixed mass from -0.5 to 0.5, for assembly bias. By default the former are computed
        from `concentrations` if those are given; `with_environments` computes the latter.
    multiplicities
        The number of halos that each row represents in a subsampled catalogue, 1 by default.
    kms_per_mpch
        The velocity that shifts a galaxy by 1 Mpc/h in redshift space. The default is
        ``100 E(z) / (1 + z)`` km/s.
    draws
        Random numbers that are stored with the catalogue, to pass to `populate` as its key.
    approximate
        Whether the halos are not from an N-body run. Everything derived from them is so labelled.
    allow_partial
        Whether to accept halos that fill only a part of the box, such as a slab. They can be
        populated, but a number density, a survey and the statistics need the whole volume and
        raise an error.
    """

    rows: HaloRows
    particles: Particles | None  # padded with a host of -1
    draws: Draws | None
    count: Int[AnyArray, ""]
    box_size: Float[AnyArray, "3"]
    origin: Float[AnyArray, "3"]
    z: Float[AnyArray, ""]
    kms_per_mpch: Float[AnyArray, ""]
    cosmology: Cosmology
    mass_limit: MassLimit
    max_missing_fraction: Float[AnyArray, ""]  # of an HOD's galaxies
    approximate: bool = eqx.field(static=True)
    fills_box: bool = eqx.field(static=True)

    def __init__(
        self,
        masses: ArrayLike,
        positions: ArrayLike,
        velocities: ArrayLike,
        *,
        box_size: ArrayLike,
        z: Scalar,
        cosmology: Cosmology,
        origin: ArrayLike | None = None,
        particles: Particles | None = None,
        radii: ArrayLike | None = None,
        concentrations: ArrayLike | None = None,
        dispersions: ArrayLike | None = None,
        concentration_ranks: ArrayLike | None = None,
        environment_ranks: ArrayLike | None = None,
        multiplicities: ArrayLike | None = None,
        kms_per_mpch: Scalar | None = None,
        draws: Draws | None = None,
        approximate: bool = False,
        allow_partial: bool = False,
    ):
        masses = as_floats(masses, "masses, in Msun/h,", "Msun/h")
        count, z = len(masses), float(z)
        if not 0 < count <= MAX_ROWS:
            raise ValueError(f"there must be from 1 to {MAX_ROWS:,} halos, not {count:,}")
        self.count, self.z, self.cosmology = np.array(count, np.int32), np.array(z), cosmology
        default_kms_per_mpch = float(cosmology.kms_per_mpch(z))
        kms_per_mpch = default_kms_per_mpch if kms_per_mpch is None else kms_per_mpch
        self.kms_per_mpch = np.array(kms_per_mpch, float)
        self.box_size, self.approximate = as_triple(box_size, "box_size"), bool(approximate)

        def as_optional_column(values: ArrayLike | None, name: str, *limits_and_unit: Any) -> Any:
            return None if values is None else _as_column(values, name, (count,), *limits_and_unit)

        masses = _as_column(masses, "masses, in Msun/h,", (count,), *_MASS_RANGE, "Msun/h")
        positions = _as_column(positions, "positions", (count, 3), -np.inf, np.inf, "Mpc/h")
        velocities = _as_column(velocities, "velocities, in km/s,", (count, 3), -3e4, 3e4, "km/s")
        self.fills_box = _validate_positions(positions, self.box_size, allow_partial)
        self.origin = _infer_origin(positions, np.asarray(self.box_size), origin)
        log_masses = np.log10(masses)
        radii = as_optional_column(radii, "radii, in Mpc/h,", 1e-5, 20, "Mpc/h")
        radii = profile.compute_virial_radii(masses, cosmology, z) if radii is None else radii
        dispersions = as_optional_column(dispersions, "dispersions, in km/s,", 0, 3e4, "km/s")
        if dispersions is None:
            dispersions = profile.compute_virial_dispersions(masses, radii, z)
        concentrations = as_optional_column(concentrations, "concentrations", 0.01, 1e4)
        ranks = as_optional_column(concentration_ranks, "concentration_ranks", -0.5, 0.5)
        if ranks is None and concentrations is not None:
            ranks = rank_in_mass_bins(concentrations, log_masses)
        if concentrations is None and particles is None:
            concentrations = profile.estimate_concentrations(log_masses, ranks, z)
        multiplicities = as_optional_column(multiplicities, "multiplicities", 0, 1e12)
        self.particles, particle_counts = None, None
        if particles is not None:
            hosts, *phase_space = _validate_particles(particles, count)
            particle_counts = np.bincount(hosts, minlength=count)
            self.particles = Particles(
                _pad_to_capacity(hosts, -1, np.int32), *map(_pad_to_capacity, phase_space)
            )

        self.mass_limit = measure_mass_limit(log_masses, multiplicities)
        self.max_missing_fraction = np.array(MAX_MISSING_FRACTION)
        rows = HaloRows(
            log_masses,
            positions,
            velocities,
            np.ones_like(masses) if multiplicities is None else multiplicities,
            dispersions,
            radii,
            concentrations if particles is None else None,
            particle_counts,
            ranks,
            as_optional_column(environment_ranks, "environment_ranks", -0.5, 0.5),
        )
        self.rows = jax.tree.map(_pad_to_capacity, rows)
        self.draws = None if draws is None else self.checked_draws(draws)

    def __len__(self) -> int:
        return int(self.count)

    def __str__(self) -> str:
        sides = " x ".join(f"{side:g}" for side in self.box_size)
        kind = "approximate halos" if self.approximate else "halos"
        satellites = "NFW satellites" if self.particles is None else "satellites on particles"
        return f"{len(self):,} {kind} at z = {self.z:g} in {sides} Mpc/h, with {satellites}"

    def _remove_padding(self, values: AnyArray) -> np.ndarray:
        return np.asarray(values)[: len(self)]

    def _count_particles(self) -> int:
        return 0 if self.particles is None else int(np.sum(np.asarray(self.particles.hosts) >= 0))

    @property
    def masses(self) -> Float[np.ndarray, " halos"]:
        """The halo masses in Msun/h."""
        return 10 ** self._remove_padding(self.rows.log_masses).astype(float)

    @property
    def positions(self) -> Float[np.ndarray, "halos 3"]:
        """The comoving positions in Mpc/h."""
        return self._remove_padding(self.rows.positions)

    @property
    def velocities(self) -> Float[np.ndarray, "halos 3"]:
        """The peculiar velocities in km/s."""
        return self._remove_padding(self.rows.velocities)

    @property
    def multiplicities(self) -> Float[np.ndarray, " halos"]:
        """The number of halos that each row represents."""
        return self._remove_padding(self.rows.multiplicities)

    def allow_truncation(self) -> "Halos":
        """Return halos that accept any HOD, and omit the galaxies that they cannot host.

        Those are the galaxies below the lowest mass, and any beyond the rows or the particles of
        a subsample. By default, losing more than 2% is an error. `save` does not store this flag.
        """
        return eqx.tree_at(lambda halos: halos.max_missing_fraction, self, np.array(np.inf))

    def require_whole_box(self, purpose: str) -> None:
        """Raise `ValueError` if these halos fill only a part of their box.

        Parameters
        ----------
        purpose
            The name of the operation that needs the whole box, for the error message.
        """
        if not self.fills_box:
            raise ValueError(f"{purpose} needs halos that fill their box, and these fill a part")

    def with_environments(self, radius: float = ENVIRONMENT_RADIUS) -> "Halos":
        """Return these halos with environment ranks, by the mass of their neighbouring halos.

        Parameters
        ----------
        radius
            Neighbours are counted from each halo's own radius out to this one, in Mpc/h.
        """
        self.require_whole_box("with_environments")
        masses, radii = self.masses * self.multiplicities, self._remove_padding(self.rows.radii)
        box_size = np.asarray(self.box_size)
        neighbour_masses = sum_neighbour_masses(
            self.positions, radii, self.positions, masses, box_size, radius
        )
        ranks = _pad_to_capacity(
            rank_in_mass_bins(neighbour_masses, self._remove_padding(self.rows.log_masses))
        )
        return eqx.tree_at(lambda h: h.rows, self, self.rows._replace(environment_ranks=ranks))

    def checked_draws(self, draws: Draws) -> Draws:
        """Validate random numbers for these halos and their particles, and pad them to match.

        Parameters
        ----------
        draws
            The random numbers. They are returned unchanged if they are already padded.
        """
        if self.particles is None:
            raise ValueError("Draws need halos with particles, and these have none; pass a key")
        padded = (self.rows.log_masses, self.particles.hosts, self.rows.velocities)
        if all(
            isinstance(values, Array) and values.shape == np.shape(column)
            for values, column in zip(draws, padded, strict=True)
        ):
            return draws
        particle_count = self._count_particles()
        return Draws(
            _pad_to_capacity(
                _as_column(draws.centrals, "the centrals' draws", (len(self),), 0, 1), 1.0
            ),
            _pad_to_capacity(
                _as_column(draws.satellites, "the satellites' draws", (particle_count,), 0, 1), 1.0
            ),
            _pad_to_capacity(
                _as_column(
                    draws.velocities, "the velocity draws", (len(self), 3), -3e4, 3e4, "km/s"
                )
            ),
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write the halos to an HDF5 file, which loads much faster than a simulation's own files.

        Parameters
        ----------
        path
            The file to write. An existing file is replaced.
        """
        particle_count = self._count_particles()
        tables = {"halos": self.rows, "particles": self.particles, "draws": self.draws}
        with write_hdf5(path, _KIND, _FORMAT_VERSION) as file:
            for name in ("box_size", "origin", "z", "kms_per_mpch", "approximate"):
                file.attrs[name] = getattr(self, name)
            parameters = {k: v for k, v in vars(self.cosmology).items() if v is not None}
            file.create_group("cosmology").attrs.update(parameters)
            for group, table in tables.items():
                for name, values in (table._asdict() if table else {}).items():
                    is_per_particle = group == "particles" or name == "satellites"
                    length = particle_count if is_per_particle else len(self)
                    if values is not None and name != "particle_counts":
                        file[f"{group}/{name}"] = np.asarray(values)[:length]

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Halos":
        """Read halos from a file that `save` wrote.

        Parameters
        ----------
        path
            The HDF5 file to read.
        """
        with read_hdf5(path, _KIND, _FORMAT_VERSION) as file:

            def read_columns(group: str) -> dict[str, np.ndarray]:
                return {name: values[...] for name, values in file[group].items()}

            halos = read_columns("halos")
            parameters = {k: v.item() for k, v in file["cosmology"].attrs.items()}
            names = ("box_size", "origin", "z", "kms_per_mpch")
            return cls(
                10 ** halos.pop("log_masses").astype(float),
                **halos,
                **{name: file.attrs[name] for name in names},
                cosmology=Cosmology(**parameters),
                particles=Particles(**read_columns("particles")) if "particles" in file else None,
                draws=Draws(**read_columns("draws")) if "draws" in file else None,
                approximate=bool(file.attrs["approximate"]),
                allow_partial=True,
            )


def is_approximate_file(path: str | os.PathLike) -> bool:
    """Return whether a file from `Halos.save` holds approximate halos, without loading them."""
    with read_hdf5(path, _KIND, _FORMAT_VERSION) as file:
        return bool(file.attrs["approximate"])


def _as_column(
    values: ArrayLike, name: str, shape: tuple, low: float, high: float, unit: str | None = None
) -> np.ndarray:
    values = np.asarray(as_floats(values, name, unit))
    if values.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {values.shape}")
    minimum, maximum = (values.min(), values.max()) if values.size else (0, 0)
    if not np.isfinite([minimum, maximum]).all():
        row = np.nonzero(~np.isfinite(values))[0][0]
        raise ValueError(f"{name} must be finite, but row {row} is {values[row]}")
    if values.size and (minimum < low or maximum > high):
        raise ValueError(
            f"{name} must lie from {low:g} to {high:g}, not {minimum:g} to {maximum:g}"
        )
    return values


def _pad_to_capacity(values: np.ndarray, fill: float = 0.0, dtype: Any = float) -> Array:
    """Pad to a standard length on the device, because each new length recompiles `populate`."""
    values = values.astype(jnp.result_type(dtype), copy=False)
    return jax.device_put(pad_rows(values, round_up_capacity(len(values)), fill))


def _validate_positions(positions: np.ndarray, box_size: AnyArray, allow_partial: bool) -> bool:
    """Return whether the positions fill the box, or raise `ValueError` if they must and do not."""
    if (error := find_box_error(positions, None, box_size)) is None:
        return True
    if overflow := find_box_error(positions, None, box_size, allow_partial=True):
        raise ValueError(overflow)
    if not allow_partial:
        raise ValueError(f"{error} (for a part of the box, pass allow_partial=True)")
    return False


def _infer_origin(
    positions: np.ndarray, box_size: np.ndarray, origin: ArrayLike | None
) -> AnyArray:
    sample = positions[:: 1 + len(positions) // 2**16]
    if origin is None:
        origin = np.where(sample.min(axis=0) < -0.1 * box_size, -box_size / 2, 0)
    return as_triple(origin, "origin")


def _validate_particles(particles: Particles, halo_count: int) -> tuple[np.ndarray, ...]:
    hosts = np.asarray(particles.hosts)
    if hosts.ndim != 1 or hosts.dtype.kind not in "iu" or len(hosts) > MAX_ROWS:
        raise ValueError(
            f"the particles' hosts must be a list of at most {MAX_ROWS:,} integers, not "
            f"{hosts.dtype} of shape {hosts.shape}"
        )
    if hosts.size and not 0 <= hosts.min() <= hosts.max() < halo_count:
        raise ValueError(
            f"the particles' hosts must be row indices of the halos, from 0 to {halo_count - 1}, "
            f"not {hosts.min()} to {hosts.max()}"
        )
    shape = (len(hosts), 3)
    return (
        hosts.astype(np.int32, copy=False),
        _as_column(
            particles.positions, "the particles' positions", shape, -np.inf, np.inf, "Mpc/h"
        ),
        _as_column(particles.velocities, "the particles' velocities", shape, -3e4, 3e4, "km/s"),
    )
