"""Errors for derivatives that automatic differentiation would silently return as 0."""

from typing import Any

import equinox as eqx
import jax


@eqx.filter_custom_jvp
def forbid_derivative(values: Any, *, message: str) -> Any:
    """Return `values`, and raise ``ValueError(message)`` if any of them is differentiated.

    Use it on the inputs in which a kernel is a step function. The rule is part of the traced
    program, so it also applies under `jit`, `vmap` and any function that wraps the kernel.
    """
    return values


@forbid_derivative.def_jvp
def _forbid_derivative_jvp(primals: tuple, tangents: tuple, *, message: str) -> tuple:
    if jax.tree.leaves(tangents):
        raise ValueError(message)
    return primals[0], tangents[0]
