"""The fraction of each grid cell that a mask's vetoes leave unobscured.

A cross-section of a cell projects to a rectangle on one face of a cube around the observer. The
mask is sampled once on each face, and a summed-area table then counts the samples in any
rectangle. The rectangles of one plane of cells tile the face, so each hole is counted exactly once.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmf._backend.memory import require_memory
from jaxmf.survey.masks import AbstractMask
from jaxmf.survey.masks.base import evaluate_vectors_on_host

_TARGET_SAMPLE_COUNT = 2**25  # over all faces, subject to the limits on the next line
_SAMPLES_PER_SIDE_RANGE = 4, 16  # along one side of the smallest projected cell
_SAMPLE_CHUNK_SIZE = 2**20
_SECTION_OFFSETS = -1 / 3, 0, 1 / 3  # in depth, in cells
_MAX_FACE_COORDINATE = 1.2  # from the centre of a face, whose edge is at 1


class _Plane(NamedTuple):
    """The nodes of one grid plane that project onto one face."""

    values: Float[np.ndarray, "rows columns"]  # a view of the grid, cropped to those nodes
    is_selected: Bool[np.ndarray, "rows columns"]
    edges: list[list[np.ndarray]]  # of the rows and the columns on the face, for each section


class _Face(NamedTuple):
    """One face of the cube, and the grid planes that project onto it."""

    axis: int
    sign: int
    planes: list[_Plane]
    bounds: Float[np.ndarray, "2 2"]
    min_cell_size: Float[np.ndarray, "2"]


def apply_vetoes(
    completeness: Float[np.ndarray, "x y z"],
    coordinates: Sequence[Float[np.ndarray, " _"]],
    cell_size: Float[np.ndarray, "3"],
    mask: AbstractMask,
) -> None:
    """Multiply `completeness` in place by the unvetoed fraction of each node's cell.

    The fraction refers to the part of the cell inside the footprint. `coordinates` holds the
    positions of the nodes along each axis.
    """
    faces = list(_project_onto_faces(completeness, coordinates, cell_size))
    cell_count = sum(np.prod(np.ptp(face.bounds, axis=0) / face.min_cell_size) for face in faces)
    samples_per_side = np.clip(
        np.sqrt(_TARGET_SAMPLE_COUNT / max(cell_count, 1)), *_SAMPLES_PER_SIDE_RANGE
    )
    rng = np.random.default_rng(0)
    for face in faces:
        spacing = face.min_cell_size / samples_per_side
        sums = _build_summed_area_table(face, spacing, mask, rng)
        for plane in face.planes:
            counts = np.zeros((*plane.values.shape, 2), np.int32)
            for edges in plane.edges:
                rows, columns = (
                    np.rint((edges[k] - face.bounds[0, k]) / spacing[k]).astype(int) for k in (0, 1)
                )
                corners = sums.reshape(-1, 2).take(rows[:, None] * sums.shape[1] + columns, axis=0)
                counts += np.diff(np.diff(corners, axis=0), axis=1)
            unvetoed_fraction = counts[..., 1] / np.maximum(counts[..., 0], 1)
            np.multiply(plane.values, unvetoed_fraction, out=plane.values, where=plane.is_selected)


def _project_onto_faces(
    completeness: np.ndarray, coordinates: Sequence[np.ndarray], cell_size: np.ndarray
) -> Iterator[_Face]:
    """Assign each node to the face of its largest coordinate in cells, and yield the faces."""
    for axis, sign in itertools.product(range(3), (1, -1)):
        face_axes, planes, projected_sizes = [other for other in range(3) if other != axis], [], []
        grid_planes = np.moveaxis(completeness, axis, 0)
        for values, coordinate in zip(grid_planes, coordinates[axis], strict=True):
            depth = sign * coordinate / cell_size[axis]
            # The cell that contains the observer has no cross-section to project.
            if depth < 0.5:
                continue
            is_row_on_face, is_column_on_face = (
                (np.less if other < axis else np.less_equal)(
                    np.abs(coordinates[other] / cell_size[other]), depth
                )
                for other in face_axes
            )
            is_selected = np.outer(is_row_on_face, is_column_on_face) & (values > 0)
            if not is_selected.any():
                continue
            selected_indices = (np.flatnonzero(is_selected.any(axis=k)) for k in (1, 0))
            crop = tuple(slice(indices[0], indices[-1] + 1) for indices in selected_indices)
            cell_edges = [
                coordinates[k][0] + (np.arange(span.start, span.stop + 1) - 0.5) * cell_size[k]
                for k, span in zip(face_axes, crop, strict=True)
            ]
            distances = ((depth + offset) * cell_size[axis] for offset in _SECTION_OFFSETS)
            # Without a limit, cells adjacent to the observer would project far beyond the face.
            limits = _MAX_FACE_COORDINATE * cell_size[face_axes] / cell_size[axis]
            edges = [
                [np.clip(cell_edges[k] / distance, -limits[k], limits[k]) for k in (0, 1)]
                for distance in distances
            ]
            projected_sizes.append(cell_size[face_axes] / (depth * cell_size[axis]))
            planes.append(_Plane(values[crop], is_selected[crop], edges))
        if planes:
            sections = [edges for plane in planes for edges in plane.edges]
            extents = np.array([[side[[0, -1]] for side in edges] for edges in sections]).T
            bounds = np.stack([extents[0].min(axis=1), extents[1].max(axis=1)])
            yield _Face(axis, sign, planes, bounds, np.min(projected_sizes, axis=0))


def _build_summed_area_table(
    face: _Face, spacing: np.ndarray, mask: AbstractMask, rng: np.random.Generator
) -> Int[np.ndarray, "rows columns 2"]:
    """Return cumulative counts of the samples in the footprint, before and after the vetoes."""
    row_count, column_count = np.rint(np.ptp(face.bounds, axis=0) / spacing).astype(int).tolist()
    require_memory(8 * row_count * column_count, "the map of the vetoes", "use larger cells")
    sums = np.zeros((row_count + 1, column_count + 1, 2), np.int32)
    rows_per_chunk = -(-_SAMPLE_CHUNK_SIZE // column_count)
    for start in range(0, row_count, rows_per_chunk):
        chunk = sums[1 + start : 1 + start + rows_per_chunk, 1:]
        # Jitter prevents a regular pattern of holes from falling between the samples.
        jitter = rng.random((2, len(chunk), column_count), np.float32)
        indices = start + np.arange(len(chunk))[:, None], np.arange(column_count)
        components = [face.bounds[0, k] + spacing[k] * (indices[k] + jitter[k]) for k in (0, 1)]
        components.insert(face.axis, np.full_like(components[0], face.sign))
        vectors = np.stack(components, axis=-1, dtype=np.float32)
        is_inside = evaluate_vectors_on_host(mask.without_vetoes.lookup, vectors) > 0
        chunk[..., 0] = is_inside
        chunk[..., 1][is_inside] = evaluate_vectors_on_host(mask.lookup, vectors[is_inside]) > 0
    return np.cumsum(np.cumsum(sums, axis=0, out=sums), axis=1, out=sums)
