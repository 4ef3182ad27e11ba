"""Building meshes with vertex correspondence from masks."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.linalg import splu

from ..._core.runtime.threads import raise_if_cancelled
from ._masks import ObjectMask
from ._meshes import Mesh, build_laplacian, extract_isosurface
from ._pose import PoseBatch, make_cartesian_grid
from ._scans import Grid

#: The offsets along a normal at which a boundary is searched, as fractions of the object's length.
OFFSETS = 0.2 * np.sinh(np.linspace(-2.2, 2.2, 25)) / np.sinh(2.2)
#: The smoothing of the displacements at each level of the registration, in squared edges.
_STIFFNESSES = (400, 100, 30, 10, 3, 1)


def compute_part_relations(
    object_masks: Sequence[ObjectMask], n_parts: int
) -> tuple[NDArray, NDArray]:
    """Return two (n_parts, n_parts) masks: which parts enclose which, and which are adjacent.

    A part is enclosed by itself, and by a part with a larger boundary that over half of its own
    boundary touches. Contact with the image border counts as contact with the background.
    """
    contacts = np.zeros((n_parts + 1,) * 2)
    for codes, _, spacing in object_masks:
        for axis, area in enumerate(spacing.prod() / spacing):
            layers = np.moveaxis(codes, axis, 0)
            is_boundary = layers[1:] != layers[:-1]
            np.add.at(contacts, (layers[1:][is_boundary], layers[:-1][is_boundary]), area)
    contacts = (contacts + contacts.T)[1:]
    boundaries = contacts.sum(axis=1)
    fractions = contacts[:, 1:] / boundaries
    encloses_directly = (fractions > 0.5) & (boundaries[:, np.newaxis] > boundaries)
    encloses = np.linalg.matrix_power(encloses_directly | np.eye(n_parts, dtype=bool), n_parts)
    return encloses, (np.maximum(fractions, fractions.T) > 0.1) & ~(encloses | encloses.T)


def compute_signed_distances(object_mask: ObjectMask, encloses: NDArray) -> list[Grid]:
    """Return, for each surface, the distance to the nearest voxel across it; negative inside."""
    grids = []
    for members in encloses:
        inside = np.append(False, members)[object_mask.codes]
        distances = ndimage.distance_transform_edt(~inside, object_mask.spacing)
        distances -= ndimage.distance_transform_edt(inside, object_mask.spacing)
        grids.append(object_mask.make_grid(distances[..., np.newaxis]))
    return grids


def build_template_mesh(distances: Sequence[Grid], poses: PoseBatch, n_vertices: int) -> Mesh:
    """Return one surface's mean shape in the objects' frame, with about ``n_vertices`` vertices."""
    n_dims = poses.centers.shape[1]
    corners = []
    for i, grid in enumerate(distances):
        points = grid.origin + np.argwhere(grid.data[..., 0] < 0) * grid.spacing
        local = (points - poses.centers[i]) @ poses.rotations[i] / poses.sizes[i]
        margin = grid.spacing @ np.abs(poses.rotations[i]) / poses.sizes[i]
        corners += [local.min(axis=0) - margin, local.max(axis=0) + margin]
    low = np.min(corners, axis=0)
    high = np.max(corners, axis=0)
    step = (high - low).max() / (40 if n_dims == 3 else 160)
    axes = [np.arange(a, b + step, step) for a, b in zip(low, high, strict=True)]
    points = make_cartesian_grid(*axes)
    fractions = np.zeros([len(axis) for axis in axes])
    for i, grid in enumerate(distances):
        raise_if_cancelled()
        values = grid.sample_patterns(poses.centers[[i]], poses.take([i]).axes, points)
        fractions += (values < 0).reshape(fractions.shape) / len(distances)
    # The level keeps the mean volume, where the mean shape itself would lose thin parts.
    smoothed = ndimage.gaussian_filter(fractions, 1, mode="constant")
    level = 0.999 * np.sort(smoothed, axis=None)[-max(round(fractions.sum()), 1)]
    mesh = extract_isosurface(smoothed, level)
    target_count = n_vertices if n_dims == 3 else 3 * n_vertices**0.5
    ratio = (len(mesh.vertices) / target_count) ** (1 / (n_dims - 1))
    peak = np.array(np.unravel_index(smoothed.argmax(), smoothed.shape))
    first = peak % ratio  # The coarser grid holds the peak, so its mesh is not empty.
    shape = np.ceil((smoothed.shape - first) / ratio).astype(int)
    coarse = ndimage.affine_transform(smoothed, [ratio] * n_dims, first, tuple(shape), order=1)
    mesh = extract_isosurface(coarse, level)
    return mesh._replace(vertices=low + (first + mesh.vertices * ratio) * step)


def find_boundary_offsets(
    distances: Grid, points: NDArray, normals: NDArray, length: float
) -> tuple[NDArray, NDArray]:
    """Return where each ray exits the surface, as a fractional index of `OFFSETS`, and whether it
    does.

    Of several exits, the nearest is returned. Without one, the index is that of the end toward the
    surface.
    """
    axes = np.zeros((*points.shape, points.shape[1]))
    axes[..., 0] = normals * length
    pattern = np.outer(OFFSETS, np.eye(points.shape[1])[0])
    values = distances.sample_patterns(points, axes, pattern)[:, 0]
    is_exit = (values[:, :-1] < 0) & (values[:, 1:] >= 0)
    k = (is_exit * (1 - np.abs(OFFSETS[1:] + OFFSETS[:-1], dtype=np.float32))).argmax(axis=1)
    rows = np.arange(len(points))
    has_exit = is_exit[rows, k]
    value_before = values[rows, k]
    value_after = values[rows, k + 1]
    ends = (values[:, len(OFFSETS) // 2] < 0) * (len(OFFSETS) - 1)
    return np.where(
        has_exit, k + value_before / np.where(has_exit, value_before - value_after, 1), ends
    ), has_exit


def register_template(
    mesh: Mesh, distances: Sequence[Grid], poses: PoseBatch, length: float
) -> NDArray:
    """Return the vertices of ``mesh`` elastically registered to each mask, in millimeters."""
    n_vertices = len(mesh.vertices)
    starts = np.array([poses.get_pose(i).to_image(mesh.vertices) for i in range(len(distances))])
    shapes = starts.copy()

    def compute_targets(i: int) -> NDArray:
        normals = compute_outward_normals(Mesh(shapes[i], mesh.faces), poses.rotations[i])
        offset_indices, has_exit = find_boundary_offsets(distances[i], shapes[i], normals, length)
        displacements = length * np.interp(offset_indices, np.arange(len(OFFSETS)), OFFSETS)
        return shapes[i] + normals * (displacements * np.where(has_exit, 1, 0.15))[:, np.newaxis]

    for stiffness in _STIFFNESSES:
        smooth_displacements = make_smoother(mesh.faces, n_vertices, stiffness)
        for _ in range(3):
            for i, start in enumerate(starts):
                raise_if_cancelled()
                shapes[i] = start + smooth_displacements(compute_targets(i) - start)
    return shapes


def compute_outward_normals(mesh: Mesh, rotation: NDArray) -> NDArray:
    """Return the outward normals of a mesh transformed by ``rotation``, which may reflect."""
    return mesh.normals * np.sign(np.linalg.det(rotation))


def make_smoother(
    faces: NDArray, n_vertices: int, stiffness: float
) -> Callable[[NDArray], NDArray]:
    """Return a function that smooths per-vertex displacements, by Laplacian regularization."""
    return splu(
        sparse.eye_array(n_vertices, format="csc") + stiffness * build_laplacian(faces, n_vertices)
    ).solve
