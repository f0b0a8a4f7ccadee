"""Conversion and validation of array inputs, on the host or under a JAX transformation."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np


@runtime_checkable
class SupportsArray(Protocol):
    """An object that `numpy.asarray` converts, such as a pandas series or an HDF5 dataset."""

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray: ...


# Setup values stay in NumPy float64, so that they can be validated even inside `jit`.
AnyArray: TypeAlias = jax.Array | np.ndarray
# One number, which may be traced.
Scalar: TypeAlias = float | np.generic | AnyArray
# A `Scalar` that supports floating-point arithmetic. NumPy reduces 0-d arrays to `np.floating`.
FloatScalar: TypeAlias = float | np.floating | AnyArray
# One number or any array of them: nested lists, FITS and astropy columns, and tracers too.
ArrayLike: TypeAlias = Scalar | Sequence[Any] | SupportsArray
# Unit spellings in table headers that astropy does not parse as angles.
_ANGLE_NAMES = {"degrees": "deg", "radians": "rad", "h": "hourangle", "hours": "hourangle"}


def is_traced(*values: Any) -> bool:
    """Return whether any leaf of `values` is a JAX tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _convert_to_unit(values: Any, name: str, unit: str | None) -> Any:
    """Convert `values` to `unit` if they carry an astropy unit, which NumPy would drop."""
    if isinstance(values, list | tuple):
        if len(values) and hasattr(values[0], "unit"):
            return [_convert_to_unit(value, name, unit) for value in values]
        return values
    if (source_unit := getattr(values, "unit", None)) is None:
        return values
    from astropy import units
    from astropy.cosmology.units import littleh

    is_quantity = isinstance(values, units.Quantity)
    if unit == "deg":
        source_unit = _ANGLE_NAMES.get(str(source_unit).lower(), source_unit)
    source_unit = units.Unit(source_unit, parse_strict="silent")
    # The unit of a table column may be arbitrary text, or empty.
    if (
        source_unit == ""
        or isinstance(source_unit, units.UnrecognizedUnit)
        or not (is_quantity or unit)
    ):
        return values
    base, *per_h = unit.split("/h") if unit else [""]
    # Astropy reads the h of "Mpc/h" as hours.
    for target_unit in (units.Unit(base) / h for h in ((littleh, units.hour) if per_h else (1,))):
        if source_unit.is_equivalent(target_unit):
            magnitudes = values.filled(np.nan) if hasattr(values, "mask") else values
            return source_unit.to(target_unit) * np.asarray(magnitudes, float)
    advice = f"convert it to {unit}" if unit else "pass plain numbers, in the documented unit"
    raise ValueError(f"{name} has the unit {str(source_unit)!r}; {advice}")


def as_floats(values: ArrayLike, name: str, unit: str | None = None) -> AnyArray:
    """Convert real `values` to a native-endian float array. JAX arrays stay on their device.

    Astropy quantities and columns are converted to `unit`: "deg", "km/s", "Mpc/h" or "Msun/h".
    A quantity that does not convert, or for which no `unit` is given, is a `ValueError`.
    """
    values = _convert_to_unit(values, name, unit)
    if isinstance(values, list | tuple) and is_traced(values):
        values = jnp.asarray(values)
    if not isinstance(values, jax.Array):
        if np.ma.is_masked(values):
            values = np.ma.filled(values.astype(float), np.nan)
        values = np.asarray(values)
    if not (values.dtype.kind in "biuf" or jnp.issubdtype(values.dtype, jnp.floating)):
        raise ValueError(f"{name} must hold real numbers, not {values.dtype}")
    if values.dtype.kind == "f" and values.dtype.itemsize == 4:
        return values if values.dtype.isnative else values.astype(np.float32)
    return values if values.dtype == np.float64 else values.astype(float)


def as_triple(values: ArrayLike, name: str) -> AnyArray:
    """Broadcast a scalar or a triple to one value per axis."""
    values = as_floats(values, name, "Mpc/h")
    if values.shape not in ((), (3,)):
        raise ValueError(f"{name} must be a scalar or a triple, not of shape {values.shape}")
    if is_traced(values):
        return jnp.broadcast_to(values, (3,))
    values = np.full(3, values, float)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, not {values.tolist()}")
    return values


def as_table(values: ArrayLike, name: str) -> np.ndarray:
    """Convert `values` to a finite two-dimensional NumPy array of float64."""
    table = np.asarray(as_floats(values, name), float)
    if table.ndim != 2 or not table.size:
        raise ValueError(f"{name} must have rows and columns, not shape {table.shape}")
    if len(non_finite_indices := np.argwhere(~np.isfinite(table))):
        row, column = non_finite_indices[0]
        raise ValueError(
            f"{name} must be finite, but row {row}, column {column} is {table[row, column]}"
        )
    return table


def as_parameter(
    value: ArrayLike, name: str, low: float, high: float, shape: tuple[int, ...] = ()
) -> AnyArray:
    """Convert a scalar, or a batch of `shape`, and validate its range unless it is traced."""
    value = as_floats(value, name)
    is_in_range = (value >= low) & (value <= high)
    if value.shape not in ((), shape) or is_concretely_false(is_in_range.all()):
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value}")
    return value if value.shape == shape else value + np.zeros(shape, value.dtype)


def fill_nan_if_invalid(is_valid: jax.Array, values: jax.Array) -> jax.Array:
    """Return `values` where `is_valid` is true, and NaN, with NaN gradients, elsewhere.

    Use it to signal invalid input under `jax.jit`.
    """
    return values * jnp.where(is_valid, 1, jnp.nan).astype(values.dtype)


def is_concretely_false(is_valid: AnyArray | np.bool) -> bool:
    """Return whether `is_valid` is false and not traced, so that the caller can raise an error."""
    # Blocking first raises a failed allocation; `bool` alone would hang on it in JAX 0.10.
    return not is_traced(is_valid) and not jax.block_until_ready(is_valid)


def is_on_host(values: AnyArray) -> bool:
    """Return whether NumPy can read `values` without a copy, and so avoid a compilation."""
    return isinstance(values, np.ndarray) or (
        jax.default_backend() == "cpu" and not is_traced(values)
    )


def pad_rows(values: AnyArray, length: int, fill: float, axis: int = 0) -> AnyArray:
    """Pad `axis` of `values` with `fill`, up to `length`."""
    if values.shape[axis] == length:
        return values
    widths = [(0, 0)] * values.ndim
    widths[axis] = (0, length - values.shape[axis])
    return (np if is_on_host(values) else jnp).pad(values, widths, constant_values=fill)


def round_up_capacity(length: int) -> int:
    """Round `length` up to a standard capacity, because each new size costs a compilation."""
    power = max(1024, 1 << (length - 1).bit_length())
    step = power if power <= 2**18 else power // 8
    return -(-max(length, 1) // step) * step


def compute_poisson_capacity(mean: float) -> int:
    """Return a standard capacity that a (sub-)Poisson count exceeds with probability < 1e-14."""
    return round_up_capacity(math.ceil(mean + 8 * math.sqrt(mean) + 32))


def interpolate_uniform(table: AnyArray, nodes: np.ndarray, x: jax.Array) -> jax.Array:
    """Interpolate `table` linearly between uniform `nodes`, and extrapolate beyond them."""
    fractional_index = (x - nodes[0]) / (nodes[1] - nodes[0])
    left = jnp.clip(jnp.floor(fractional_index), 0, len(nodes) - 2).astype(jnp.int32)
    table = jnp.asarray(table)
    return table[left] + (fractional_index - left) * (table[left + 1] - table[left])
