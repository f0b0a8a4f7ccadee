"""Mass assignment of galaxies to the nodes of a grid."""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmf._backend.arrays import (
    AnyArray,
    ArrayLike,
    fill_nan_if_invalid,
    is_concretely_false,
    is_traced,
)
from jaxmf._backend.derivatives import forbid_derivative
from jaxmf._backend.loops import materialize_on_cpu, take_rows
from jaxmf._backend.tuning import get_tuning
from jaxmf.fields.catalog import Catalog, CatalogLike, as_catalog
from jaxmf.fields.grid import Grid

_ORDERS = {"ngp": 1, "cic": 2, "tsc": 3, "pcs": 4}
_NO_NGP_GRADIENT = (
    "scheme='ngp' has no gradient in the positions or the grid, because it is a step function of "
    "them; use 'cic', 'tsc' or 'pcs'"
)


def get_scheme_order(scheme: str) -> int:
    """Return the number of nodes per axis over which `scheme` spreads a galaxy."""
    if scheme.lower() not in _ORDERS:
        raise ValueError(f"scheme must be one of {', '.join(_ORDERS)}, not {scheme!r}")
    return _ORDERS[scheme.lower()]


def paint(
    positions: CatalogLike, grid: Grid, *, weights: ArrayLike | None = None, scheme: str = "cic"
) -> Float[Array, "x y z"]:
    """Assign galaxies to a grid, and return the summed weight at each node.

    The window of the mass assignment scheme is not compensated.

    Parameters
    ----------
    positions
        A `Catalog`, or an array of shape ``(galaxies, 3)`` in Mpc/h. They wrap on a periodic grid.
        On any other, a galaxy that would lose weight over the edge is an error.
    grid
        The grid to paint on.
    weights
        One weight per galaxy, which multiplies a `Catalog`'s own. The default is 1.
    scheme
        ``"ngp"``, ``"cic"`` (the default), ``"tsc"`` or ``"pcs"``: B-splines of order 1 to 4.
        Differentiating NGP in the positions is an error, and CIC's gradient is discontinuous.

    Raises
    ------
    ValueError
        If a position or weight is not finite, or a galaxy is outside the grid. Under `jit` the
        field is NaN instead.
    """
    catalog, order = as_catalog(positions, weights, grid.period), get_scheme_order(scheme)
    padded_catalog = catalog
    if not is_traced(catalog):
        grid.require_memory(fields=1)
        padded_catalog = catalog.padded()
    counts, is_valid = _paint(
        padded_catalog, grid, order, get_tuning().paint_updates_per_step, sort=order > 1
    )
    if is_concretely_false(is_valid):
        require_paintable(catalog, grid, scheme)
    return counts


def paint_sorted(catalog: Catalog, grid: Grid, scheme: str) -> Float[Array, "x y z"]:
    """Apply `paint` in traced code, to the result of `sort_for_locality`."""
    counts, _ = _paint(
        catalog, grid, get_scheme_order(scheme), get_tuning().paint_updates_per_step, sort=False
    )
    return counts


def require_paintable(catalog: Catalog, grid: Grid, scheme: str, objects: str = "galaxies") -> None:
    """Raise a `ValueError` that names the first row that is not finite or is off the grid."""
    catalog, grid = jax.lax.stop_gradient((catalog, grid))
    catalog.require_finite(objects)
    if (is_outside := is_off_grid(catalog, grid, scheme)).any():
        row = int(is_outside.argmax())
        raise ValueError(
            f"{is_outside.sum()} {objects} lie outside the grid, which is not periodic; the first "
            f"is row {row}, at {np.round(catalog.positions[row].tolist(), 3).tolist()} Mpc/h"
        )


def is_off_grid(catalog: Catalog, grid: Grid, scheme: str) -> Bool[Array, " galaxies"]:
    """Return whether each row has a nonzero weight and a position that cannot be painted."""
    return ~_is_paintable(catalog.positions, grid, get_scheme_order(scheme)) & (
        catalog.weights != 0
    )


def sort_for_locality(catalog: Catalog, grid: Grid) -> Catalog:
    """Sort the rows approximately by x, at sizes where that makes painting much faster."""
    row_bits = (catalog.capacity - 1).bit_length()
    if grid.size < get_tuning().sorted_painting_min_nodes or not 16 <= row_bits <= 28:
        return catalog
    slab_count = 2 ** (32 - row_bits)
    x_fraction = (catalog.positions[:, 0] - grid.origin[0]) / grid.box_size[0] % 1
    key = (
        jnp.clip(jnp.nan_to_num(x_fraction) * slab_count, 0, slab_count - 1).astype(jnp.uint32)
        << row_bits
    )
    # Packed integers sort several times faster than key-value pairs, and two halves sort in
    # parallel.
    key = (key | jnp.arange(catalog.capacity, dtype=jnp.uint32)).reshape(2 - len(key) % 2, -1)
    row_indices = (jax.lax.sort(key).ravel() % 2**row_bits).astype(jnp.int32)
    return jax.tree.map(lambda values: take_rows(jnp.asarray(values), row_indices), catalog)


def _compute_lattice_coordinates(positions: AnyArray, grid: Grid, order: int) -> Array:
    """Convert `positions` to cells, so that the integer part is the stencil's first node."""
    positions = jnp.asarray(positions, float)
    return (positions - grid.origin[None]) / grid.cell_size[None] + (1 - order / 2)


def _is_paintable(positions: AnyArray, grid: Grid, order: int) -> Bool[Array, " galaxies"]:
    coordinates = _compute_lattice_coordinates(positions, grid, order)
    is_valid = jnp.isfinite(coordinates)
    if not grid.periodic:
        # The tolerance keeps a point on the edge inside, however the division rounds.
        end = np.array(grid.shape)[None] - order + 1
        is_valid &= (coordinates >= -1e-6) & (coordinates <= end * (1 + 1e-6))
    return is_valid[:, 0] & is_valid[:, 1] & is_valid[:, 2]


def _compute_spline_weights(fraction: Array, order: int) -> list[Array]:
    """Evaluate the uniform B-spline at the nodes of its support, by the Cox-de Boor recursion."""
    node_weights = [jnp.ones_like(fraction)]
    for degree in range(1, order):
        zero = jnp.zeros_like(fraction)
        pairs = enumerate(itertools.pairwise([zero, *node_weights, zero]))
        node_weights = [
            ((fraction + degree - node) * lower + (node + 1 - fraction) * upper) / degree
            for node, (lower, upper) in pairs
        ]
    return node_weights


def _compute_axis_weights(
    coordinates: Array, side: int, order: int, periodic: bool
) -> tuple[Array, Array]:
    """Return the indices and weights of each galaxy's nodes along one axis."""
    first_node = jnp.floor(coordinates)
    first_node = first_node if periodic else jnp.clip(first_node, 0, side - order)
    nodes = first_node.astype(jnp.int32)[None] + jnp.arange(order, dtype=jnp.int32)[:, None]
    node_weights = _compute_spline_weights(coordinates - first_node, order)
    if get_tuning().separate_gathers:
        return nodes % side, jnp.stack(node_weights)
    # XLA fuses selects into a GPU's scatter, but not a stack.
    node_offset = jax.lax.broadcasted_iota(jnp.int32, nodes.shape, 0)
    return nodes % side, jax.lax.select_n(
        node_offset, *(jnp.broadcast_to(weight, node_offset.shape) for weight in node_weights)
    )


def _move_item_axis(values: Array) -> Array:
    return jnp.moveaxis(values, -1, get_tuning().item_axis)


@jax.custom_jvp
def _compute_outer_product(
    x: Array, y: Array, z: Array
) -> Float[Array, "order order order galaxies"]:
    return x[:, None, None] * y[None, :, None] * z[None, None]


@_compute_outer_product.defjvp
def _compute_outer_product_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Differentiate row by row, because the transpose of a broadcast is a slow reduction."""

    def multiply_by_row(x: Array, y: Array, z: Array) -> Array:
        planes = [a * b for a, b in itertools.product(jnp.unstack(x), jnp.unstack(y))]
        return jnp.stack([ab * c for ab, c in itertools.product(planes, jnp.unstack(z))])

    products = _compute_outer_product(*primals)
    return products, jax.jvp(multiply_by_row, primals, tangents)[1].reshape(products.shape)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _paint(
    catalog: Catalog, grid: Grid, order: int, updates_per_step: int, sort: bool
) -> tuple[Array, Array]:
    if order == 1:
        positions, grid = forbid_derivative((catalog.positions, grid), message=_NO_NGP_GRADIENT)
        catalog = Catalog(positions, catalog.weights)
    catalog = sort_for_locality(catalog, grid) if sort else catalog
    is_paintable = _is_paintable(catalog.positions, grid, order)
    is_valid = jnp.all(jnp.isfinite(catalog.weights) & (is_paintable | (catalog.weights == 0)))
    weights = fill_nan_if_invalid(is_valid, jnp.asarray(catalog.weights, float))

    # Round the updates per galaxy up to a power of two, so standard capacities need no padding.
    step_count = math.ceil((catalog.capacity << (order**3 - 1).bit_length()) / updates_per_step)
    chunk_size = math.ceil(catalog.capacity / step_count)

    def split_into_chunks(rows: Array) -> Array:
        widths = [(0, -len(rows) % chunk_size)] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, widths).reshape(-1, chunk_size, *rows.shape[1:])

    @jax.checkpoint
    def add_chunk(counts: Array, rows: tuple[Array, Array, Array]) -> tuple[Array, None]:
        positions, weights, is_paintable = rows
        safe_positions = jnp.where(is_paintable[:, None], positions, 0)
        coordinates = materialize_on_cpu(
            lambda: list(_compute_lattice_coordinates(safe_positions, grid, order).T)
        )
        (x, x_weights), (y, y_weights), (z, z_weights) = materialize_on_cpu(
            lambda: [
                _compute_axis_weights(axis_coordinates, side, order, grid.periodic)
                for axis_coordinates, side in zip(coordinates, grid.shape, strict=True)
            ]
        )
        _, ny, nz = grid.shape
        # Padding gets an out-of-bounds index, so that it does not contend for one node on a GPU.
        x = jnp.where(is_paintable[None], x, grid.shape[0])
        x, y, z = map(_move_item_axis, (x[:, None, None], y[None, :, None], z[None, None]))
        index = materialize_on_cpu(lambda: (x * ny + y) * nz + z)
        values = materialize_on_cpu(
            lambda: _compute_outer_product(x_weights * weights[None], y_weights, z_weights)
        )
        index, values = index.ravel(), _move_item_axis(values).ravel()
        # Without the barrier, XLA copies the values into an equivalent layout.
        if get_tuning().separate_gathers:
            index, values = jax.lax.optimization_barrier((index, values))
        return counts.at[index].add(values, mode="drop", wrap_negative_indices=False), None

    initial_counts = jnp.full(grid.size, jnp.where(is_valid, 0, jnp.nan), weights.dtype)
    counts, _ = jax.lax.scan(
        add_chunk,
        initial_counts,
        jax.tree.map(split_into_chunks, (catalog.positions, weights, is_paintable)),
    )
    return counts.reshape(grid.shape), is_valid
