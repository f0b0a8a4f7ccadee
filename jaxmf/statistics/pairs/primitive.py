"""Pair counts as a JAX primitive, which makes them differentiable in the weights.

The loops have data-dependent trip counts, so JAX cannot differentiate them in reverse mode. The
counts are bilinear in the weights of the two sides, and each transpose is a sum over the same
pairs.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray
from jaxmf._backend.loops import define_loop_primitive
from jaxmf.statistics.pairs.cells import CellList
from jaxmf.statistics.pairs.sums import PairBins, PairSumInputs, sum_by_cell, sum_by_row


def count_auto_pairs(
    bins: PairBins, positions: AnyArray, weights: AnyArray
) -> Float[Array, "s mu"]:
    """Sum the products of weights over the ordered pairs of distinct rows of one catalogue."""
    return _bind_pair_sum(
        "auto", weights, weights, PairSumInputs(bins, positions, positions, None, True)
    )


def count_cross_pairs(
    bins: PairBins,
    near: tuple[AnyArray, AnyArray],
    far: tuple[AnyArray, AnyArray],
    far_cells: CellList | None = None,
) -> Float[Array, "s mu"]:
    """Sum the products of weights between two (positions, weights), with s from near to far."""
    return _bind_pair_sum(
        "cross", near[1], far[1], PairSumInputs(bins, near[0], far[0], far_cells, False)
    )


def _bind_pair_sum(kind: str, operand: Any, far_weights: Any, inputs: PairSumInputs) -> Array:
    """Bind the primitive. `operand` is the near weights, or for "by_row" a factor per cell."""
    leaves, structure = jax.tree.flatten(inputs)
    arrays = (
        jnp.asarray(operand, float),
        jnp.asarray(far_weights, float),
        *map(jnp.asarray, leaves),
    )
    return _pair_sum_p.bind(*arrays, kind=kind, structure=structure)


def _compute_pair_sum(
    operand: Array, far_weights: Array, *leaves: Array, kind: str, structure: Any
) -> Array:
    inputs = jax.tree.unflatten(structure, leaves)
    if kind == "by_row":
        return sum_by_row(inputs, operand, far_weights)
    return sum_by_cell(inputs, None if kind == "auto" else operand, far_weights)


def _infer_result_type(
    operand: Any, far_weights: Any, *leaves: Any, kind: str, structure: Any
) -> Any:
    inputs = jax.tree.unflatten(structure, leaves)
    shape = inputs.near.shape[:1] if kind == "by_row" else inputs.bins.shape
    return jax.core.ShapedArray(shape, operand.dtype)


def _pair_sum_jvp(primals: Any, tangents: Any, *, kind: str, structure: Any) -> tuple[Array, Any]:
    operand, far_weights, *leaves = primals
    operand_tangent, far_tangent, *leaf_tangents = tangents
    if not all(isinstance(tangent, ad.Zero) for tangent in leaf_tangents):
        raise ValueError(
            "xi has no gradient in positions, s_edges or box_size, because pair counts are step "
            "functions of them; differentiate only the weights, which for an HOD means fixing "
            "alpha_c and alpha_s, or use the power spectrum"
        )
    inputs = jax.tree.unflatten(structure, leaves)
    result, terms = _pair_sum_p.bind(*primals, kind=kind, structure=structure), []
    if not isinstance(operand_tangent, ad.Zero):
        tangent_kind = "cross" if kind == "auto" else kind
        terms.append(_bind_pair_sum(tangent_kind, operand_tangent, far_weights, inputs))
    if kind == "auto":  # both sides have the same tangent
        terms += [term[:, ::-1] for term in terms]
    elif not isinstance(far_tangent, ad.Zero):
        terms.append(_bind_pair_sum(kind, operand, far_tangent, inputs.drop_cell_list()))
    return result, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)


def _pair_sum_transpose(
    cotangent: Any, operand: Any, far_weights: Any, *leaves: Any, kind: str, structure: Any
) -> list:
    inputs, cotangent = jax.tree.unflatten(structure, leaves), ad.instantiate_zeros(cotangent)
    constants = [None] * len(leaves)
    if ad.is_undefined_primal(operand):
        transposed_kind = "cross" if kind == "by_row" else "by_row"
        return [_bind_pair_sum(transposed_kind, cotangent, far_weights, inputs), None, *constants]
    factors, near_weights = (operand, cotangent) if kind == "by_row" else (cotangent, operand)
    far_cotangent = _bind_pair_sum("by_row", factors[:, ::-1], near_weights, inputs.swap_sides())
    return [None, far_cotangent, *constants]


_pair_sum_p = define_loop_primitive("pair_sum", _compute_pair_sum, _infer_result_type)
ad.primitive_jvps[_pair_sum_p] = _pair_sum_jvp
ad.primitive_transposes[_pair_sum_p] = _pair_sum_transpose
