"""The interface of a halo occupation distribution (HOD) model."""

import abc
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import AnyArray, ArrayLike, as_floats, as_parameter

# The optional columns of a halo catalogue that a model may depend on, and how to obtain each.
RANK_COLUMNS = {
    "concentration_ranks": "give concentrations",
    "environment_ranks": "call with_environments()",
}
_UNBOUNDED = (-math.inf, math.inf)
# The run-time type checks of the tests do not support `typing.Self`.
_Model = TypeVar("_Model", bound="AbstractHOD")


class AbstractHOD(eqx.Module):
    """The base class of HOD models, which give the mean number of galaxies in each halo.

    A subclass declares its parameters as fields and implements `compute_occupation`. The class
    attributes below are optional. A field with ``static=True`` is an option, not a parameter.

    Parameters
    ----------
    **fields
        The value of each field. Parameters are converted to floating-point arrays and broadcast
        to one shape. A shape of ``(draws,)`` makes a batch of HODs, for `jax.vmap`.

    Attributes
    ----------
    parameter_limits
        The lowest and the highest valid value of each parameter. A value outside them is an
        error, or gives NaN under `jit`. Parameters that are not listed are unbounded.
    rank_parameters
        The halo columns that the model reads, out of ``"concentration_ranks"`` and
        ``"environment_ranks"``. Each maps to the parameters that multiply it, and the halos may
        lack the column while those are all 0. An empty tuple means that it is always required.
    fit_ranges
        The default range of each parameter's uniform prior in `fit_hod` and `fisher_forecast`.
    default_free
        The parameters that those functions vary by default. If it is empty, they vary all.
    fit_exponents
        The power of a parameter in which the likelihood is approximately Gaussian, for the errors
        of fits and forecasts. Parameters that are not listed have the exponent 1.
    """

    parameter_limits: ClassVar[Mapping[str, tuple[float, float]]] = {}
    rank_parameters: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    fit_ranges: ClassVar[Mapping[str, tuple[float, float]]] = {}
    default_free: ClassVar[tuple[str, ...]] = ()
    fit_exponents: ClassVar[Mapping[str, int]] = {}

    def __init__(self, **fields: Any):
        fields = _add_defaults(type(self), fields)
        parameters = {name: as_floats(fields[name], name) for name in self.get_parameter_names()}
        shape = max((value.shape for value in parameters.values()), key=len, default=())
        for name, value in parameters.items():
            limits = self.parameter_limits.get(name, _UNBOUNDED)
            fields[name] = as_parameter(value, name, *limits, shape=shape)
        for name, value in fields.items():
            setattr(self, name, value)

    def __check_init__(self) -> None:
        model, names = type(self).__name__, self.get_parameter_names()
        if not names:
            raise TypeError(f"{model} must declare at least one parameter as a field")
        if unknown := set(self.rank_parameters) - set(RANK_COLUMNS):
            raise ValueError(
                f"{model}.rank_parameters has the column {min(unknown)!r}; the columns are "
                f"{', '.join(RANK_COLUMNS)}"
            )
        tables = self.parameter_limits, self.fit_ranges, self.default_free, self.fit_exponents
        if unknown := set().union(*tables, *self.rank_parameters.values()) - set(names):
            raise ValueError(
                f"the class attributes of {model} name {min(unknown)!r}, but its parameters are "
                f"{', '.join(names)}"
            )

    @abc.abstractmethod
    def compute_occupation(
        self, log_mass: Float[Array, "..."], ranks: Mapping[str, float | AnyArray]
    ) -> tuple[float | AnyArray, float | AnyArray]:
        """Compute the mean numbers of centrals and of satellites in each halo.

        Write it with `jax.numpy`, for one HOD. At every mass, both means must be non-negative
        and finite, with finite derivatives. That includes padding rows, at ``log_mass = 0``.

        Parameters
        ----------
        log_mass
            log10 of the halo masses in Msun/h.
        ranks
            The columns that `rank_parameters` lists, from -0.5 to 0.5, which broadcast against
            `log_mass`. A column that the halos lack is 0.
        """

    def get_velocity_biases(self) -> tuple[float | AnyArray, float | AnyArray]:
        """Return the factors on the velocities of centrals and satellites relative to their halo.

        The defaults, 0 and 1, put centrals at rest and move satellites like the dark matter.
        """
        return 0.0, 1.0

    @classmethod
    def get_parameter_names(cls) -> tuple[str, ...]:
        """Return the names of the fields that are not static, in the order of their declaration."""
        fields = dataclasses.fields(cls)
        return tuple(field.name for field in fields if not field.metadata.get("static"))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of each parameter, which is ``()`` for a single HOD."""
        return np.shape(getattr(self, self.get_parameter_names()[0]))

    def needs_column(self, column: str) -> bool | np.bool | Bool[Array, ""]:
        """Return whether this HOD, or any member of a batch, depends on a halo column.

        Parameters
        ----------
        column
            The name of the column, such as ``"environment_ranks"``.
        """
        if not (names := self.rank_parameters.get(column)):
            return column in self.rank_parameters
        return sum(abs(getattr(self, name)).sum() for name in names) != np.float32(0)

    def occupation(
        self,
        log_mass: ArrayLike,
        concentration_rank: float | AnyArray = 0.0,
        environment_rank: float | AnyArray = 0.0,
    ) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        """Return the mean numbers of centrals and of satellites, n_cen and n_sat.

        Parameters
        ----------
        log_mass
            log10 of the halo masses in Msun/h.
        concentration_rank, environment_rank
            The halos' ranks at fixed mass, from -0.5 to 0.5. The default is the median halo.
        """
        log_mass = jnp.asarray(as_floats(log_mass, "log_mass"), float)
        ranks = {"concentration_ranks": concentration_rank, "environment_ranks": environment_rank}
        # Reading an undeclared column must fail, because nothing checks that the halos have it.
        means = self.compute_occupation(log_mass, {c: ranks[c] for c in self.rank_parameters})
        centrals, satellites = (jnp.asarray(mean, float) for mean in means)
        centrals, satellites, _ = jnp.broadcast_arrays(centrals, satellites, log_mass)
        return centrals, satellites

    def in_range(self) -> Bool[Array, ""]:
        """Return whether all parameters are within `parameter_limits`.

        The constructor cannot check traced values, and an optimiser's updates bypass it.
        """
        names = self.get_parameter_names()
        limits = jnp.array([self.parameter_limits.get(name, _UNBOUNDED) for name in names], float)
        values = jnp.stack([getattr(self, name) for name in names])
        return jnp.all((values >= limits[:, 0]) & (values <= limits[:, 1]))

    def replace(self: _Model, **changes: Any) -> _Model:
        """Return a copy of this HOD with some fields changed.

        Parameters
        ----------
        **changes
            The new value of each field that changes.
        """
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return type(self)(**fields | changes)

    def __getitem__(self: _Model, index: ArrayLike | slice) -> _Model:
        """Select members of a batch with a NumPy index."""
        return self.replace(**{n: getattr(self, n)[index] for n in self.get_parameter_names()})

    def __iter__(self: _Model) -> Iterator[_Model]:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("this is one HOD and not a batch, so it has no length")
        return self.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        if self.batch_shape:
            return f"a batch of {len(self)} HODs"
        return format_parameters(self, self.get_parameter_names())


def format_parameters(hod: AbstractHOD, names: Iterable[str]) -> str:
    """Format the named parameters of a single HOD as ``name=value`` pairs."""
    return ", ".join(f"{name}={float(getattr(hod, name)):.4g}" for name in names)


def get_default_free(hod: AbstractHOD) -> tuple[str, ...]:
    """Return the names of the parameters that a fit varies by default."""
    return hod.default_free or hod.get_parameter_names()


def _add_defaults(model: type[AbstractHOD], values: dict[str, Any]) -> dict[str, Any]:
    """Return a value for every field of `model`, or raise `TypeError` as a dataclass would."""
    fields = {field.name: field for field in dataclasses.fields(model)}
    if unknown := set(values) - set(fields):
        raise TypeError(f"{model.__name__} has no {min(unknown)}; it has {', '.join(fields)}")
    completed = {}
    for name, field in fields.items():
        if name in values:
            completed[name] = values[name]
        elif field.default is not dataclasses.MISSING:
            completed[name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            completed[name] = field.default_factory()
        else:
            raise TypeError(f"{model.__name__} needs a value for {name}")
    return completed
