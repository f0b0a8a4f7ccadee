"""A trained emulator and its file format."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    as_floats,
    fill_nan_if_invalid,
    is_concretely_false,
)
from jaxmf.emulation.network import Network, matmul_highest_precision
from jaxmf.io import read_hdf5, write_hdf5

# Values by name, or an array with the parameters along its last axis. A dictionary may have
# further entries of any type, which are ignored.
ParameterValues: TypeAlias = Mapping[str, Any] | ArrayLike
# A lower and an upper bound.
Bounds: TypeAlias = Sequence[Any] | AnyArray

_FILE_KIND, _FORMAT_VERSION = "jaxmf emulator", 1
# The dataset name of each field of `InputScaler`, in the file's group "inputs".
_SCALER_DATASETS = {
    "centre": "centre",
    "factor": "factor",
    "whitening_matrix": "to_ball",
    "shrinkage_mask": "fading",
}
# A declared range may extend beyond each end of the sampled range by this fraction of its width.
MAX_EXTRAPOLATION = 0.1
# The same limit in scaled inputs. It is 10% of the range of a uniformly sampled parameter, and
# 100% of that of a cosmological parameter, whose input is scaled down by a factor of 10.
_MAX_SCALED_EXTRAPOLATION = MAX_EXTRAPOLATION * 12**0.5
_INVERSE_TRANSFORMS = {None: lambda values: values, "log": jnp.exp, "arcsinh": jnp.sinh}
_RECORDED_CALLS: ContextVar[list | None] = ContextVar("emulator calls", default=None)


@contextmanager
def record_emulator_calls() -> Iterator[list[tuple["Emulator", Any]]]:
    """Yield a list to which every emulator call appends the emulator and its argument."""
    calls: list = []
    token = _RECORDED_CALLS.set(calls)
    try:
        yield calls
    finally:
        _RECORDED_CALLS.reset(token)


class InputScaler(eqx.Module):
    """The map from parameters to a network's standardised inputs."""

    centre: Float[AnyArray, " inputs"]
    factor: Float[AnyArray, " inputs"]
    # These two are set only if the training cosmologies are too few to span their parameter space.
    # The matrix maps them all into the unit ball, and the mask selects the cosmological inputs.
    whitening_matrix: Float[AnyArray, "inputs inputs"] | None = None
    shrinkage_mask: Bool[AnyArray, " inputs"] | None = None

    def __call__(self, rows: Float[AnyArray, "rows inputs"]) -> Float[Array, "rows inputs"]:
        scaled = (jnp.asarray(rows, float) - self.centre[None]) * self.factor[None]
        if self.whitening_matrix is None or self.shrinkage_mask is None:
            return scaled
        # Gradients are unconstrained outside the ball, so inputs shrink to the mean cosmology.
        whitened = matmul_highest_precision(scaled, self.whitening_matrix)
        squared_norm = jnp.sum(whitened**2, axis=1, keepdims=True)
        return jnp.where(self.shrinkage_mask[None], scaled / jnp.maximum(squared_norm, 1), scaled)


class Emulator(eqx.Module):
    """A function from parameters to a data vector that supports `jit`, `vmap` and `grad`.

    Create one with `train` or `Emulator.load`.

    Attributes
    ----------
    names
        The names of the parameters, in the order of an input array's last axis.
    ranges
        The declared ranges, which no prior may exceed: lower bounds in row 0, upper in row 1.
    sampled_ranges
        The ranges of the training samples, in the same layout.
    residuals
        The true minus the predicted data vector of each held-out sample, for the `emulator`
        argument of `Covariance.from_mocks`.
    transform
        The transform of the statistics that the networks learned: ``"log"``, ``"arcsinh"`` or None.
    """

    inputs: InputScaler
    members: tuple[Network, ...]  # Their mean is the transformed data vector.
    unit: Float[AnyArray, " entries"] | None  # The divisor of each entry before the transform.
    ranges: Float[AnyArray, "2 inputs"]
    sampled_ranges: Float[AnyArray, "2 inputs"]
    residuals: Float[AnyArray, "held_out entries"] | None
    names: tuple[str, ...] = eqx.field(static=True)
    transform: str | None = eqx.field(static=True)
    history: str = eqx.field(static=True)  # The JSON form of `provenance`.

    __hash__ = object.__hash__  # `jax.jit` requires a hashable function.

    def __call__(
        self, parameters: ParameterValues, *, extrapolate: bool = False
    ) -> Float[Array, "*batch entries"]:
        """Predict the data vector.

        Parameters
        ----------
        parameters
            A dictionary of values by name, which are broadcast together, or an array of shape
            ``(..., inputs)`` in the order of `names`.
        extrapolate
            Whether to allow values far beyond the training samples. By default they raise
            `ValueError`, or give NaN under `jit`. The limit is 10% of the sampled range, or 100%
            for a cosmological parameter. A parameter that was constant in training must keep its
            value.
        """
        if (calls := _RECORDED_CALLS.get()) is not None:
            calls.append((self, parameters))
        if isinstance(parameters, Mapping):
            if missing := [name for name in self.names if name not in parameters]:
                raise ValueError(f"parameters has no value for {', '.join(missing)}")
            columns = [jnp.asarray(parameters[name], float) for name in self.names]
            parameters = jnp.stack(jnp.broadcast_arrays(*columns), axis=-1)
        values = as_floats(parameters, "parameters")
        if values.shape[-1:] != (len(self.names),):
            raise ValueError(
                f"parameters must have one value for each of {self.names}, got shape {values.shape}"
            )
        outputs, is_out_of_range, is_valid = _predict_and_check(self, values, bool(extrapolate))
        if is_concretely_false(jax.lax.stop_gradient(is_valid)):
            index = tuple(np.argwhere(jax.lax.stop_gradient(is_out_of_range))[0])
            value = float(jax.lax.stop_gradient(values)[index])
            low, high = np.asarray(self.sampled_ranges)[:, index[-1]]
            raise ValueError(
                f"{self.names[index[-1]]} is {value:.6g}, far beyond the training samples' "
                f"{low:.6g} to {high:.6g}; check the parameters' order and units and the sampler's "
                "initial position, or pass extrapolate=True"
            )
        return outputs

    @property
    def provenance(self) -> dict[str, Any]:
        """The training recipe, a description of the training set, and the held-out error."""
        return json.loads(self.history)

    @property
    def approximate(self) -> bool:
        """Whether the emulator was trained on mocks of approximate halos."""
        return self.provenance["approximate"]

    @property
    def widest_ranges(self) -> dict[str, Float[np.ndarray, "2"]]:
        """The widest ranges that `with_ranges` accepts: the sampled ones plus 10% at each end."""
        low, high = np.asarray(self.sampled_ranges, float)
        margin = MAX_EXTRAPOLATION * (high - low)
        return dict(zip(self.names, np.stack([low - margin, high + margin], axis=1), strict=True))

    def with_ranges(self, ranges: Mapping[str, Bounds]) -> "Emulator":
        """Return a copy with other declared ranges.

        Parameters
        ----------
        ranges
            ``(low, high)`` by parameter name, within `widest_ranges`. Omitted parameters keep
            their declared range.
        """
        declared = np.array(self.ranges, float)
        for name, bounds in ranges.items():
            if name not in self.names:
                raise ValueError(f"ranges has the key {name!r}, but the names are {self.names}")
            low, high = np.asarray(self.sampled_ranges, float)[:, self.names.index(name)]
            tolerance = 1e-6 * max(-low, high)
            min_low, max_high = self.widest_ranges[name] + tolerance * np.array([-1, 1])
            if (
                np.asarray(bounds).shape != (2,)
                or not min_low <= bounds[0] <= bounds[1] <= max_high
            ):
                raise ValueError(
                    f"the range of {name}, {bounds}, must be an increasing pair, and may exceed "
                    f"that of the samples, {low:.6g} to {high:.6g}, by at most "
                    f"{MAX_EXTRAPOLATION:.0%}"
                )
            declared[:, self.names.index(name)] = bounds
        return dataclasses.replace(self, ranges=declared)

    def require_covers(self, ranges: Mapping[str, Bounds]) -> None:
        """Raise `ValueError` if a prior's range extends beyond the declared range.

        Parameters
        ----------
        ranges
            The priors' ``(low, high)`` by parameter name. Omitted parameters are not checked.
        """
        for name, (low, high) in zip(self.names, np.asarray(self.ranges, float).T, strict=True):
            prior_low, prior_high = ranges.get(name, (low, high))
            tolerance = 1e-6 * max(abs(low), abs(high))
            if not low - tolerance <= prior_low <= prior_high <= high + tolerance:
                raise ValueError(
                    f"the prior of {name}, {prior_low:.6g} to {prior_high:.6g}, extends beyond the "
                    f"emulator's range, {low:.6g} to {high:.6g}; truncate it, or see with_ranges"
                )

    def followed_by(self, matrix: np.ndarray, offset: np.ndarray) -> "Emulator":
        """Return an emulator of ``self(parameters) @ matrix + offset``, without `residuals`.

        The affine map is folded into the output layer, so it adds no cost. This is valid only if
        `transform` is None.

        Parameters
        ----------
        matrix
            The linear part, of shape ``(entries, outputs)``.
        offset
            The constant part, of shape ``(outputs,)``.
        """
        members = tuple(member.compose_affine(matrix, offset) for member in self.members)
        return dataclasses.replace(self, members=members, residuals=None)

    def __str__(self) -> str:
        info = self.provenance
        source = " of approximate halos" * self.approximate
        lines = [f"an emulator of {info['entries']} entries, from {info['rows']:,} samples{source}"]
        lines += [
            f"  {name}: {low:.5g} to {high:.5g}"
            for name, low, high in zip(self.names, *self.ranges, strict=True)
        ]
        lines.append(
            f"on {info['held_out_groups']} held-out groups, the rms error is {info['error']:.3g} "
            f"{info['error_unit']}, of which the mean error is {info['mean_error']:.3g}"
        )
        return "\n".join(lines)

    def save(self, path: str | os.PathLike) -> None:
        """Write the emulator to an HDF5 file, atomically.

        Parameters
        ----------
        path
            The output file. An existing file is replaced.
        """
        arrays = {
            f"inputs/{dataset}": getattr(self.inputs, field)
            for field, dataset in _SCALER_DATASETS.items()
        }
        arrays |= {
            name: getattr(self, name) for name in ("unit", "ranges", "sampled_ranges", "residuals")
        }
        for index, member in enumerate(self.members):
            for field, layers in vars(member).items():
                arrays |= {f"members/{index}/{field}/{n}": layer for n, layer in enumerate(layers)}
        with write_hdf5(path, _FILE_KIND, _FORMAT_VERSION) as file:
            file["names"], file["provenance"] = self.names, self.history
            file["transform"] = self.transform or "none"
            for name, values in arrays.items():
                if values is not None:
                    file[name] = np.asarray(values)

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Emulator":
        """Read an emulator from an HDF5 file.

        Parameters
        ----------
        path
            A file that `save` wrote.
        """

        def list_children(group: Any) -> list[Any]:
            return [group[str(index)] for index in range(len(group))]

        def read_layers(group: Any) -> tuple[Array, ...]:
            return tuple(jnp.asarray(layer[()]) for layer in list_children(group))

        def read_network(group: Any) -> Network:
            return Network(read_layers(group["weights"]), read_layers(group["biases"]))

        with read_hdf5(path, _FILE_KIND, _FORMAT_VERSION) as file:
            transform = file["transform"].asstr()[()]
            scaler_fields = {
                field: file["inputs"][dataset][()]
                for field, dataset in _SCALER_DATASETS.items()
                if dataset in file["inputs"]
            }
            return cls(
                inputs=InputScaler(**scaler_fields),
                members=tuple(map(read_network, list_children(file["members"]))),
                unit=None if transform == "none" else file["unit"][()],
                **{name: file[name][()] for name in ("ranges", "sampled_ranges", "residuals")},
                names=tuple(file["names"].asstr()[()]),
                transform=None if transform == "none" else transform,
                history=file["provenance"].asstr()[()],
            )


def _is_out_of_range(
    emulator: Emulator, rows: Float[Array, "rows inputs"]
) -> Bool[Array, "rows inputs"]:
    """Flag values beyond the extrapolation limit. No value within `widest_ranges` is flagged."""
    (low, high), scaler = emulator.sampled_ranges[:, None], emulator.inputs
    distance = jnp.maximum(low - rows, rows - high) - 1e-5 * jnp.maximum(-low, high)
    # A constant parameter has a factor of 0: the networks ignore its value.
    is_unconstrained = (distance * scaler.factor[None] > _MAX_SCALED_EXTRAPOLATION) | (low == high)
    return (distance > MAX_EXTRAPOLATION * (high - low)) & is_unconstrained


@jax.jit
def _predict_and_check(
    emulator: Emulator, parameters: Array, extrapolate: Array
) -> tuple[Array, ...]:
    """Return the predictions, the mask of out-of-range parameters, and whether it is all false."""
    rows = jnp.asarray(parameters.reshape(-1, parameters.shape[-1]), float)
    is_out_of_range = _is_out_of_range(emulator, rows) & ~extrapolate
    rows = fill_nan_if_invalid(~is_out_of_range, emulator.inputs(rows))
    first, *others = (member(rows) for member in emulator.members)
    outputs = _INVERSE_TRANSFORMS[emulator.transform](sum(others, first) / len(emulator.members))
    outputs = outputs if emulator.unit is None else outputs * emulator.unit[None]
    outputs = outputs.reshape(*parameters.shape[:-1], outputs.shape[-1])
    return outputs, is_out_of_range.reshape(parameters.shape), ~is_out_of_range.any()
