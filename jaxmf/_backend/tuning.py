"""Tuning constants that differ between CPUs and accelerators."""

from typing import NamedTuple

import jax


class Tuning(NamedTuple):
    """Constants that affect speed, and change results only by rounding."""

    tile_voxels: int  # voxels of a field per loop step
    histogram_copies: int  # maximum number of replicas, which reduce contention for a bin
    # Concurrent scatters into separate tables. XLA runs them in parallel if more than 8 are ready.
    scatter_count: int
    # Whether gathers run separately from the preceding arithmetic, at the cost of a memory pass.
    separate_gathers: bool
    use_branch_barriers: (
        bool  # whether `materialize` uses a branch, which syncs a GPU with the host
    )
    # Whether histograms skip terms of weight 0. It saves a GPU an atomic, and costs a CPU a branch.
    skip_zero_terms: bool
    # Axis of galaxies or tiles in a scatter: last for SIMD, first for coalesced memory access.
    item_axis: int
    # Method of `jnp.searchsorted`. The unrolled one is a single kernel, but compiles slowly.
    search_method: str
    paint_updates_per_step: int  # grid updates per scatter
    direct_smoothing_min_nodes: float  # node count from which direct convolution beats the FFT
    # Node count from which the cache hits repay the cost of sorting galaxies.
    sorted_painting_min_nodes: float
    pairs_per_step: int  # galaxy pairs binned per loop step
    halos_per_step: int  # halos whose occupations are summed per loop step
    queue_rows_per_step: int  # Poisson arrivals read per loop step
    mask_group_size: (
        int  # directions per group of a polygon search, which runs until all are resolved
    )
    chains: int  # HMC chains per device, enough to make a network's layers large matrix products
    batch_bytes: int  # working memory beyond which `vmap` over mocks gains no speed


_CPU = Tuning(
    tile_voxels=2**18,
    histogram_copies=4,
    scatter_count=16,
    separate_gathers=True,
    use_branch_barriers=True,
    skip_zero_terms=False,
    item_axis=-1,
    search_method="scan",
    paint_updates_per_step=2**18,
    direct_smoothing_min_nodes=2**23,
    sorted_painting_min_nodes=2**22,
    pairs_per_step=2**20,
    halos_per_step=2**16,
    queue_rows_per_step=2**13,
    mask_group_size=2**11,
    chains=64,
    batch_bytes=1,  # disables batching
)
_ACCELERATOR = Tuning(
    tile_voxels=2**27,
    histogram_copies=512,
    scatter_count=1,
    separate_gathers=False,
    use_branch_barriers=False,
    skip_zero_terms=True,
    item_axis=0,
    search_method="scan_unrolled",
    paint_updates_per_step=2**27,
    direct_smoothing_min_nodes=float("inf"),
    sorted_painting_min_nodes=float("inf"),
    pairs_per_step=2**25,
    halos_per_step=2**24,
    queue_rows_per_step=2**20,
    mask_group_size=2**20,
    chains=1024,
    batch_bytes=2**32,
)


# A context manager that takes a `Tuning`. It is part of JAX's cache keys, so kernels are retraced.
override_tuning = jax.make_user_context(None)


def get_tuning() -> Tuning:
    """Return the override, or the constants for the default backend.

    A CPU is fastest with work that fits in its cache, and an accelerator with few, large launches.
    """
    return override_tuning.value or (_CPU if jax.default_backend() == "cpu" else _ACCELERATOR)
