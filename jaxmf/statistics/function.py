"""A user's function as a statistic."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import ArrayLike, as_floats, is_concretely_false, is_traced
from jaxmf._backend.derivatives import forbid_derivative
from jaxmf.fields import Catalog
from jaxmf.fields.catalog import CatalogLike, as_single_catalog
from jaxmf.statistics.base import AbstractStatistic
from jaxmf.statistics.curves import Curve

_PADDING_ADVICE = (
    "rows of weight 0 are padding, with NaN positions: weight each row by catalog.weights, and "
    "mask its position with jnp.where"
)
_COLUMNS = ("positions", "weights", "velocities", "hosts", "is_central")
# The statistics that are known to ignore padding, by their ids.
_VERIFIED: weakref.WeakValueDictionary[int, AbstractStatistic] = weakref.WeakValueDictionary()


class FunctionStatistic(AbstractStatistic):
    """A function of a catalogue, as a statistic.

    Parameters
    ----------
    function
        It takes one `Catalog` and returns one number for each label. A JAX function must ignore
        rows of weight 0, whose positions may be NaN, as jaxmf's own functions do.
    labels
        A name for each entry of the data vector.
    on_host
        Whether `function` is NumPy or SciPy code. It then receives NumPy arrays with no rows of
        weight 0. It still works under `jit` and `vmap`, through a callback, but has no gradient.
    coordinates
        One named coordinate with a value for each entry, such as ``{"r": radii}``, for figures
        and scale cuts. By default figures show the index.
    """

    function: Callable[[Catalog], Any]
    entry_labels: tuple[str, ...] = eqx.field(static=True)
    is_host_function: bool = eqx.field(static=True)
    coordinate: tuple[str, tuple[float, ...]] | None = eqx.field(static=True)
    function_name: str = eqx.field(static=True)

    def __init__(
        self,
        function: Callable[[Catalog], Any],
        labels: Iterable[str],
        *,
        on_host: bool = False,
        coordinates: Mapping[str, ArrayLike] | None = None,
    ):
        if not callable(function):
            raise TypeError(f"function must be callable, got {type(function).__name__}")
        if isinstance(labels, str) or not (entry_labels := tuple(map(str, labels))):
            raise ValueError(f"labels must list a name for each entry, got {labels!r}")
        self.entry_labels, self.is_host_function = entry_labels, bool(on_host)
        self.function_name = getattr(function, "__name__", type(function).__name__)
        # The arrays of a JAX module stay leaves. Anything else is static, and compared by identity.
        is_pytree = isinstance(function, eqx.Module) and not on_host
        self.function = function if is_pytree else jax.tree_util.Partial(lambda c: function(c))
        self.coordinate = None
        if coordinates is not None:
            shapes = {name: np.shape(values) for name, values in coordinates.items()}
            if list(shapes.values()) != [(len(entry_labels),)]:
                raise ValueError(
                    f"coordinates must have one name with {len(entry_labels)} values, one for each "
                    f"label, got the shapes {shapes}"
                )
            ((name, values),) = coordinates.items()
            self.coordinate = name, tuple(as_floats(values, "coordinates").tolist())

    def __call__(self, catalog: CatalogLike) -> Float[Array, " entries"]:
        catalog = as_single_catalog(catalog)
        if self.on_host and is_traced(catalog):
            return self._call_back(catalog)
        vector = self._call_on_host(catalog) if self.on_host else self.function(catalog)
        vector = self._validate_shape(jnp.asarray(vector, float))
        if is_concretely_false(jnp.isfinite(vector).all()):
            catalog.require_finite()
            label = self.entry_labels[int(jnp.isfinite(vector).argmin())]
            has_padding = not self.on_host and not np.all(catalog.weights)
            raise ValueError(
                f"{self.function_name} returned NaN or infinity for {label}"
                + f"; {_PADDING_ADVICE}" * has_padding
            )
        return vector

    def validate_catalog(self, catalog: Catalog) -> Catalog:
        """Check, for the first `catalog` only, that the function ignores padding."""
        if not self.on_host and id(self) not in _VERIFIED:
            padded = catalog.padded()
            vector, padded_vector = self(catalog), self(padded.padded(2 * padded.capacity))
            if not np.allclose(padded_vector, vector, 1e-2, 1e-3 * np.abs(vector).max()):
                raise ValueError(
                    f"the result of {self.function_name} depends on the number of rows; "
                    f"{_PADDING_ADVICE}"
                )
            _VERIFIED[id(self)] = self
        return catalog

    def _validate_shape(self, vector: Any) -> Any:
        if vector.size != len(self.entry_labels) or vector.ndim > 1:
            raise ValueError(
                f"{self.function_name} returned the shape {vector.shape}, but there are "
                f"{len(self.entry_labels)} labels"
            )
        return vector.reshape(-1)

    def _call_on_host(self, catalog: Catalog) -> np.ndarray:
        catalog = jax.tree.map(np.asarray, catalog)
        catalog.require_finite()
        return self._validate_shape(np.asarray(self.function(_drop_padding(catalog)), float))

    def _call_back(self, catalog: Catalog) -> Array:
        result_type = jax.ShapeDtypeStruct((len(self.entry_labels),), jnp.result_type(float))

        def call(catalog: Catalog) -> np.ndarray:
            # Traced code signals invalid input by NaN weights, and expects NaN back.
            is_valid = np.isfinite(np.asarray(catalog.weights)).all()
            vector = self._call_on_host(catalog) if is_valid else np.nan
            return np.full(result_type.shape, vector, result_type.dtype)

        message = f"{self.function_name} has on_host=True, so it has no gradient; write it in JAX"
        # Under `vmap` a leaf may wrap a NumPy constant, on which JAX 0.11's custom rules fail.
        catalog = forbid_derivative(jax.lax.optimization_barrier(catalog), message=message)
        return jax.pure_callback(call, result_type, catalog, vmap_method="sequential")

    @property
    def labels(self) -> list[str]:
        return list(self.entry_labels)

    @property
    def method(self) -> str:
        return self.function_name

    @property
    def curves(self) -> list[Curve]:
        if self.coordinate is None:
            return super().curves
        name, values = self.coordinate
        return [Curve(np.array(values), name, scale_name=name)]

    @property
    def on_host(self) -> bool:
        return self.is_host_function


def _drop_padding(catalog: Catalog) -> Catalog:
    """Remove the rows of weight 0 from every column of a catalogue on the host."""
    has_weight = np.asarray(catalog.weights) != 0
    names = [name for name in _COLUMNS if name in vars(catalog)]
    return eqx.tree_at(
        lambda each: [getattr(each, name) for name in names],
        catalog,
        replace_fn=lambda column: column[has_weight],
    )
