"""Periodic shifts of a box that give each cap of a survey its own part of the volume."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf.cosmology import Cosmology
from jaxmf.survey.cuboid import Cuboid
from jaxmf.survey.cut_sky import CutSkyTransform
from jaxmf.survey.region import Region

_CELLS_PER_SIDE, _RANDOMS_COUNT = 24, 2**15


def find_cap_offsets(
    regions: Sequence[Region], transforms: tuple[CutSkyTransform, ...]
) -> Float[np.ndarray, "caps 3"]:
    """Return the shift of each cap along the cuboid's axes, in units of the box's side.

    Each shift minimises the overlap with the earlier caps, in the smallest box that fits them all.
    Caps that shared structure would be correlated, and their mean noisier than a survey's.
    """
    offsets = np.zeros((len(regions), 3))
    if len(regions) == 1:
        return offsets
    box_size, axes, observer_positions = map(
        np.asarray, _place_in_smallest_box(transforms, regions[0].cosmology)
    )
    frequencies = np.fft.fftfreq(_CELLS_PER_SIDE)
    # Smoothing moves the minimum to the centre of the unoccupied volume.
    window = np.exp(-2 * (np.pi * 1.5 * frequencies) ** 2)
    window = window[:, None, None] * window[None, :, None] * window[None, None, :]
    occupancy = np.zeros((_CELLS_PER_SIDE,) * 3)
    for cap, (region, transform) in enumerate(zip(regions, transforms, strict=True)):
        randoms = np.asarray(region.draw_randoms(_RANDOMS_COUNT).positions)
        positions = randoms @ np.asarray(transform.placement.rotation).T + observer_positions[cap]
        box_coordinates = positions @ axes / box_size % 1
        counts = np.histogramdd(box_coordinates, _CELLS_PER_SIDE, [(0, 1)] * 3)[0] * region.volume
        overlaps = np.fft.ifftn(np.fft.fftn(occupancy) * np.fft.fftn(counts).conj() * window).real
        # Rounding makes the choice among equal minima the same on every machine.
        rounded = np.round(overlaps / max(overlaps.max(), 1), 3)
        shift = np.array(np.unravel_index(rounded.argmin(), rounded.shape))
        occupancy += np.roll(counts, shift, (0, 1, 2))
        offsets[cap] = axes @ shift / _CELLS_PER_SIDE
    return offsets


@jax.jit
def _place_in_smallest_box(
    transforms: tuple[CutSkyTransform, ...], cosmology: Cosmology
) -> tuple[Array, Array, Array]:
    """Return the side of the smallest box, its cuboid's axes, and each observer's position."""

    def place_observers(cuboid: Cuboid) -> list[Array]:
        results = [cap.compute_observer_position(cosmology, cuboid) for cap in transforms]
        return [jnp.stack(values) for values in zip(*results, strict=True)]

    lattice = transforms[0].lattice
    box_size = place_observers(Cuboid(1.0, lattice))[1].max()
    cuboid = Cuboid(box_size, lattice)
    return box_size, cuboid.axes, place_observers(cuboid)[0]
