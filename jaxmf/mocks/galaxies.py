"""The galaxy catalogue that `populate` and `abundance_match` return."""

import os
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmf._backend.arrays import AnyArray, pad_rows
from jaxmf.fields import Snapshot
from jaxmf.fields.files import MOCK_FORMAT, read_mock_attributes
from jaxmf.io import write_hdf5


class Galaxies(Snapshot):
    """A mock catalogue in a periodic box, with centrals first. Only rows of weight 1 are galaxies.

    The other rows are near misses, which carry half of the gradient, and padding. Every statistic
    ignores them, and `drawn` removes them. A fiducial cosmology changes `box_size`. The attributes
    of `Snapshot` are inherited.

    Attributes
    ----------
    hosts
        The row index of each galaxy's halo, or -1 for padding.
    is_central
        Whether each row is a central galaxy.
    available_density
        The mean number density before downsampling, in (h/Mpc)^3.
    reached_density
        Whether `available_density` is at least the requested `number_density`.
    z
        The redshift of the snapshot.
    approximate
        Whether the halos come from the approximate simulator.
    """

    hosts: Int[AnyArray, "*batch galaxies"]
    is_central: Bool[AnyArray, "*batch galaxies"]
    available_density: Float[AnyArray, "*batch"]
    reached_density: Bool[AnyArray, "*batch"]
    z: Float[AnyArray, "*batch"]
    approximate: bool = eqx.field(static=True)

    def __init__(self, **fields: Any):
        for name, values in fields.items():
            setattr(self, name, values)

    @property
    def is_padding(self) -> Bool[AnyArray, "*batch galaxies"]:
        """Whether each row is padding, as opposed to a galaxy or a near miss."""
        return self.hosts < 0

    def padded(self, capacity: int | None = None) -> "Galaxies":
        """Return this mock with padding rows appended.

        Parameters
        ----------
        capacity
            The total number of rows. The default is the next of a few standard sizes, which limits
            recompilation.
        """
        padded = super().padded(capacity)
        hosts = pad_rows(self.hosts, padded.capacity, -1, axis=-1)
        is_central = pad_rows(self.is_central, padded.capacity, False, axis=-1)
        return Galaxies(**vars(padded) | {"hosts": hosts, "is_central": is_central})

    @property
    def count(self) -> Float[AnyArray, "*batch"]:
        """The number of galaxies."""
        return self.weights.sum(axis=-1)

    def drawn(self) -> "Galaxies":
        """Return only the rows of weight 1, as NumPy arrays. Call it outside `jit`."""
        weights = np.asarray(self.weights)
        if weights.ndim != 1 or np.isnan(weights).any():
            raise ValueError(
                f"drawn needs a single valid mock, but the weights have shape {weights.shape} and "
                f"{np.isnan(weights).sum():,} of them are NaN"
            )

        def get_columns(mock: Galaxies) -> tuple:
            return mock.positions, mock.weights, mock.velocities, mock.hosts, mock.is_central

        return eqx.tree_at(
            get_columns, self, replace_fn=lambda rows: np.asarray(rows)[weights != 0]
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write the galaxies to an HDF5 file that `read_catalog` and `jaxmf measure` accept.

        Parameters
        ----------
        path
            The file to write. An existing file is replaced.
        """
        galaxies = self.drawn()
        with write_hdf5(path, *MOCK_FORMAT) as file:
            for name in ("positions", "velocities", "hosts", "is_central"):
                file[name] = getattr(galaxies, name)
            for name in ("box_size", "origin", "z", "reached_density", "distorted", "approximate"):
                file.attrs[name] = np.asarray(getattr(galaxies, name))
            if galaxies.los is not None:
                file.attrs["los"] = galaxies.los

    def __str__(self) -> str:
        source = "approximate halos" if self.approximate else "halos"
        if self.weights.ndim != 1:
            return f"a batch of {len(self.weights)} mocks from {source}"
        count, weights = float(self.count), np.asarray(self.weights)
        satellite_fraction = weights[~np.asarray(self.is_central)].sum() / max(count, 1)
        shortfall = "" if self.reached_density else ", short of the target"
        return (
            f"{count:,.0f} galaxies from {source}: {count / np.prod(self.box_size):.3g} (h/Mpc)^3"
            f"{shortfall}; {satellite_fraction:.1%} satellites"
        )


def is_approximate_mock(path: str | os.PathLike) -> bool:
    """Return whether a file holds galaxies that `Galaxies.save` wrote from approximate halos."""
    return bool(read_mock_attributes(path).get("approximate"))
