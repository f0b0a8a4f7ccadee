"""Helpers for loops that process a large array in chunks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Int, Shaped

from jaxmf._backend.tuning import get_tuning

Result = TypeVar("Result")


def take_rows(table: Shaped[Array, "rows ..."], index: Int[Array, "..."]) -> Array:
    """Gather rows of `table` without bounds checks, which would cost as much as the gather."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def search_sorted(edges: Array, values: Array, side: str = "left") -> Int[Array, "..."]:
    """Call `jnp.searchsorted` with the method that suits the device."""
    return jnp.searchsorted(edges, values, side=side, method=get_tuning().search_method)


def materialize(compute: Callable[[], Result]) -> Result:
    """Run `compute` as a separate kernel, and store its result in memory.

    XLA would otherwise fuse a stencil into each of its consumers, and so repeat it. On a CPU, JAX
    0.10 fuses across an `optimization_barrier`, but never across a branch that is always taken.
    """
    if not get_tuning().use_branch_barriers:
        return jax.lax.optimization_barrier(compute())
    shapes: list[Any] = []

    def run_branch() -> Result:
        result = compute()
        shapes.append(jax.eval_shape(lambda: result))
        return result

    def unreachable_branch() -> Result:
        return jax.tree.map(jnp.zeros_like, shapes[0])

    # `switch` traces its branches in order, so `compute` is traced only once.
    return jax.lax.switch(jax.lax.optimization_barrier(0), [run_branch, unreachable_branch])


def materialize_on_cpu(compute: Callable[[], Result]) -> Result:
    """Apply `materialize` on a CPU, which cannot vectorise arithmetic fused with a gather."""
    return materialize(compute) if get_tuning().separate_gathers else compute()


def find_nearest_divisor(length: int, target: float) -> int:
    """Return the divisor of `length` that is nearest to `target` and at most 4 times as large."""
    return min(_list_divisors(length, 4 * target), key=lambda d: abs(math.log(d / target)))


def round_up_for_threading(length: float) -> int:
    """Round `length` up to an integer, skipping the odd values 3 to 15.

    XLA:CPU in JAX 0.12 runs single-threaded when the leading axis has such a length.
    """
    length = math.ceil(length)
    return length + (length in range(3, 16, 2))


def find_threaded_divisor(length: int, target: float) -> int:
    """Return a divisor near `target`, with a fourfold penalty on single-threaded lengths."""

    def compute_cost(size: int) -> float:
        penalty = 1 if size in (round_up_for_threading(size), length) else 4
        return max(size / target, target / size) * penalty

    return min(_list_divisors(length, 4 * target), key=compute_cost)


def _list_divisors(length: int, max_divisor: float) -> list[int]:
    small_divisors = [d for d in range(1, math.isqrt(length) + 1) if length % d == 0]
    return [
        d
        for d in (*small_divisors, *(length // d for d in reversed(small_divisors)))
        if d <= max(1, max_divisor)
    ]


def vmap_in_groups(function: Callable, target_size: int) -> Callable:
    """Make `vmap` process a batch in groups of about `target_size`. Not differentiable."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def map_groups(length: int, is_batched: list, *arguments: Any) -> tuple:
        batched, unbatched = eqx.partition(list(arguments), is_batched)

        def apply_to_element(element: list) -> Any:
            return function(*eqx.combine(element, unbatched))

        group_size = find_nearest_divisor(length, max(target_size, 1))
        results = jax.lax.map(
            apply_to_element, batched, batch_size=group_size if group_size > 1 else None
        )
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def define_loop_primitive(name: str, function: Callable, result_type: Callable) -> Primitive:
    """Wrap a `function` whose loops JAX cannot reverse in a primitive, for custom derivatives.

    The loops have data-dependent lengths, so `vmap` processes a batch sequentially.
    """
    primitive = Primitive(name)

    def map_sequentially(arrays: Any, axes: Any, **options: Any) -> tuple[Array, int]:
        batched = {
            i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
        }

        def apply_to_element(element: dict) -> Array:
            return primitive.bind(*(element.get(i, x) for i, x in enumerate(arrays)), **options)

        return jax.lax.map(apply_to_element, batched), 0

    primitive.def_impl(function)
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    batching.primitive_batchers[primitive] = map_sequentially
    return primitive


def wrap_to_bypass_jit_cache(function: Any) -> Any:
    """Wrap `function` in a new `functools.partial`, so that `jax.jit` retraces it.

    Otherwise `jax.jit` would reuse the closure values of an earlier call. Modules, which hold their
    own data, and functions that the caller has jitted are returned unchanged.
    """
    return function if isinstance(function, eqx.Module | jax.stages.Wrapped) else partial(function)
