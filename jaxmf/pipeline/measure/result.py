"""The result of measuring catalogues, and its file."""

import dataclasses
import json
import os
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxmf.io import read_hdf5, write_hdf5
from jaxmf.plots.measurement import plot_measurement
from jaxmf.statistics import CorrelationMultipoles, Curve

_KIND, _VERSION = "jaxmf measurement", 3
_MINKOWSKI = ("thresholds", "functionals", "contrasts", "gaussian", "sigma0", "sigma1", "skewness")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    """The statistics of catalogues, named as in the file. Those that it lacks are None.

    Parameters
    ----------
    catalogs, galaxies, total_weights
        Each catalogue's path, and the number and the total weight of the galaxies that were used.
    settings
        Every option, and the grid, volume and methods that they led to.
    data_vectors, labels, statistics, curves
        Each catalogue's data vector after the scale cuts; each entry's name and statistic; and
        their coordinates.
    thresholds, functionals, contrasts, gaussian, sigma0, sigma1, skewness
        The thresholds, W0 to W3, the thresholds as density contrasts, the Gaussian prediction, and
        the field's moments. Several radii add an axis after that of the catalogues.
    correlation
        The multipoles of xi, with a first axis of catalogues.
    details
        Other statistics' by-products by their paths in the file, such as ``"power/shot_noise"``.
    """

    catalogs: list[str]
    galaxies: Int[np.ndarray, " catalogs"]
    total_weights: Float[np.ndarray, " catalogs"]
    settings: dict[str, Any]
    data_vectors: Float[np.ndarray, "catalogs entries"] | None = None
    labels: list[str] | None = None
    statistics: list[str] | None = None
    curves: list[Curve] | None = None
    thresholds: Float[np.ndarray, "*radii thresholds"] | None = None
    functionals: Float[np.ndarray, "catalogs *radii thresholds 4"] | None = None
    contrasts: Float[np.ndarray, "catalogs *radii thresholds"] | None = None
    gaussian: Float[np.ndarray, "catalogs *radii thresholds 4"] | None = None
    sigma0: Float[np.ndarray, "catalogs *radii"] | None = None
    sigma1: Float[np.ndarray, "catalogs *radii"] | None = None
    skewness: Float[np.ndarray, "catalogs *radii 3"] | None = None
    correlation: CorrelationMultipoles | None = None
    details: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @staticmethod
    def is_stored_in(path: str | os.PathLike) -> bool:
        """Return whether the file `path` is a measurement that this version can read."""
        try:
            with read_hdf5(path, _KIND, _VERSION):
                return True
        except ValueError:
            return False

    def save(self, path: str | os.PathLike) -> None:
        """Write the HDF5 file `path`, atomically."""
        values = vars(self) | self.details | {"correlation": None, "details": None}
        values["settings"] = json.dumps(self.settings, indent=1)
        if self.curves is not None:
            curves = [curve._asdict() for curve in self.curves]
            values["curves"] = json.dumps(curves, default=lambda array: array.tolist())
        if self.correlation is not None:
            for name in ("s", "s_edges", "poles", "ells", "method"):
                values[f"correlation/{name}"] = getattr(self.correlation, name)
        with write_hdf5(path, _KIND, _VERSION) as file:
            file.update({name: value for name, value in values.items() if value is not None})
            file.attrs["details"] = json.dumps(list(self.details))

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Measurement":
        """Read the file `path`, from `save` or from ``jaxmf measure``."""
        with read_hdf5(path, _KIND, _VERSION) as file:
            arrays, texts = ["galaxies", "total_weights"], ["catalogs"]
            fields: dict[str, Any] = {"settings": json.loads(file["settings"][()])}
            if "functionals" in file or not {"correlation", "data_vectors"} & set(file):
                arrays += _MINKOWSKI
            if "data_vectors" in file:
                arrays, texts = [*arrays, "data_vectors"], [*texts, "labels", "statistics"]
                fields["curves"] = [Curve(**each) for each in json.loads(file["curves"][()])]
                fields["details"] = {n: file[n][()] for n in json.loads(file.attrs["details"])}
            if group := file.get("correlation"):
                ells, method = tuple(group["ells"][()].tolist()), group["method"].asstr()[()]
                bins = group["s_edges"][()], group["poles"][()]
                fields["correlation"] = CorrelationMultipoles(*bins, ells, method)
            fields |= {name: file[name].asstr()[()].tolist() for name in texts}
            return cls(**fields, **{name: file[name][()] for name in arrays})

    def plot(self) -> Any:
        """Return a Matplotlib figure of all that was measured."""
        return plot_measurement(self)
