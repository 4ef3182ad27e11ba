"""The planes in which the network processes an image, and the symmetries within them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...transformations import PatchGrid, Transformation, TransformationElements

#: Adjacent sections further apart than this many pixels are no input, unless they are warped.
_MAX_NEIGHBOR_DISTANCE = 10


class SlicingScheme(NamedTuple):
    """How a volume is sliced into planes. A 2-D image is a volume of one section.

    Attributes
    ----------
    axes : tuple of int
        The planes' normal axes: one for a stack of sections, all three for an isotropic volume.
    neighbors : {None, "adjacent", "channels"}
        The source of a plane's two neighbors: the adjacent planes, or the last two thirds of its
        channels.
    """

    axes: tuple[int, ...]
    neighbors: str | None


class PlaneSymmetries(NamedTuple):
    """The action of a set of transformations within the planes.

    Attributes
    ----------
    group : ndarray of shape (n_exact, 2, 2)
        The symmetries of the pixel grid to which the network is exactly equivariant.
    members : ndarray of shape (n_members, 2, 2)
        All rotations and reflections, in physical coordinates, for data augmentation.
    aspect : ndarray of shape (2,)
        A pixel's physical height and width, over the smaller of the two.
    """

    group: NDArray
    members: NDArray
    aspect: NDArray


class NetworkGeometry(NamedTuple):
    """The planes that the network processes, and the symmetries within them."""

    slicing: SlicingScheme
    symmetries: PlaneSymmetries


def choose_slicing_scheme(spacing: Sequence[float], has_warped_neighbors: bool) -> SlicingScheme:
    """Return the slicing scheme for pixels of the given ``spacing``."""
    if has_warped_neighbors:
        return SlicingScheme((0,), "channels")
    if len(spacing) == 2:
        return SlicingScheme((0,), None)
    grid = PatchGrid.from_spacing((1, 1, 1), spacing)
    if grid.section_axis is None:
        return SlicingScheme((0, 1, 2), "adjacent")
    is_near = grid.aspect[grid.section_axis] <= _MAX_NEIGHBOR_DISTANCE
    return SlicingScheme((grid.section_axis,), "adjacent" if is_near else None)


def find_plane_symmetries(
    transformations: Transformation | None, spacing: Sequence[float], slicing: SlicingScheme
) -> PlaneSymmetries | None:
    """Return the in-plane symmetries; None unless all are physical rotations or reflections."""
    if slicing.neighbors == "channels":
        # A thickness that makes axis 0 the section axis, whatever the pixels' aspect ratio.
        spacing = (4 * max(spacing) ** 2 / min(spacing[1:]), *spacing[1:])
    ndim = len(spacing)
    grid = PatchGrid.from_spacing((5,) * ndim, spacing)
    elements = TransformationElements.from_transformations(transformations, grid)
    if elements.nonlinear_chains != [()] or any(warp.matrix is None for warp in elements.warps):
        return None
    pixel_matrices = np.tile(np.eye(3), (len(elements.warps), 1, 1))
    pixel_matrices[:, -ndim:, -ndim:] = [warp.matrix for warp in elements.warps]
    aspect = np.array((1, *grid.aspect)[-3:])
    physical_matrices = pixel_matrices * (aspect[:, np.newaxis] / aspect)
    if not np.allclose(physical_matrices @ physical_matrices.swapaxes(1, 2), np.eye(3)):
        return None
    # A 90-degree rotation of oblong pixels is no integer matrix, so it shares no weights.
    exact = _select_integer_matrices(pixel_matrices)
    if len(exact) and len(_generate_group(exact)) == len(exact):
        group = _generate_group(_select_integer_matrices(_restrict_to_planes(exact, slicing)))
    else:
        group = np.eye(2, dtype=int)[np.newaxis]
    members = _restrict_to_planes(physical_matrices, slicing)
    return PlaneSymmetries(group, members, np.delete(aspect, slicing.axes[0]))


def _restrict_to_planes(matrices: NDArray, slicing: SlicingScheme) -> NDArray:
    """Return the 2 x 2 blocks of the orthogonal 3 x 3 matrices that map planes to planes."""
    blocks = []
    for matrix in matrices:
        for axis in slicing.axes:
            normal = np.abs(matrix[axis])
            if np.isclose(normal.max(), 1):
                blocks.append(np.delete(np.delete(matrix, axis, 0), normal.argmax(), 1))
    return np.array(blocks or [np.eye(2)])


def _select_integer_matrices(matrices: NDArray) -> NDArray:
    """Return the distinct matrices that are signed permutations."""
    is_integer = np.isclose(matrices, matrices.round()).all(axis=(1, 2))
    is_bounded = (np.abs(matrices) < 1.5).all(axis=(1, 2))
    return np.unique(matrices[is_integer & is_bounded].round().astype(int), axis=0)


def _generate_group(generators: NDArray) -> NDArray:
    """Return the closure of some signed permutations under multiplication."""
    products = (generators[:, np.newaxis] @ generators).reshape(-1, *generators.shape[1:])
    closure = np.unique(np.concatenate([generators, products]), axis=0)
    return closure if len(closure) == len(generators) else _generate_group(closure)
