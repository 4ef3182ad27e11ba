"""Closed surfaces of triangles, and closed outlines of segments."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from skimage import measure

from ._winding import count_crossings

#: A shift, in voxels, that keeps edges between integer coordinates off the rows of voxels.
_EDGE_OFFSET = 1e-6 * np.sqrt([2, 3, 5])


class Mesh(NamedTuple):
    """A closed surface in a volume, or a closed outline in an image.

    Parameters
    ----------
    vertices : ndarray of shape (n_vertices, n_dims)
        Array indices times the spacing, in millimeters and in the order of the array's axes.
    faces : ndarray of shape (n_faces, n_dims)
        The vertices of each triangle or segment, counterclockwise as seen from outside.
    """

    vertices: NDArray
    faces: NDArray

    @property
    def volume(self) -> float:
        """The enclosed volume in cubic millimeters, or the area in square ones."""
        corners = self.vertices[self.faces]
        return float(np.linalg.det(corners).sum()) / (6 if corners.shape[1] == 3 else 2)

    @property
    def normals(self) -> NDArray:
        """The outward unit vector at each vertex."""
        first, *others = (self.vertices[corner] for corner in self.faces.T)
        edges = [other - first for other in others]
        areas = np.cross(*edges) if len(edges) == 2 else edges[0][:, ::-1] * [1, -1]
        corners = self.faces.ravel()
        n_vertices = len(self.vertices)
        sums = [
            np.bincount(corners, np.repeat(column, len(areas.T)), n_vertices) for column in areas.T
        ]
        return normalize_rows(np.column_stack(sums))


def normalize_rows(vectors: NDArray) -> NDArray:
    """Return rows scaled to length 1; zeros stay zeros."""
    return vectors / np.sqrt(np.einsum("ij,ij->i", vectors, vectors) + 1e-300)[:, np.newaxis]


def extract_isosurface(values: NDArray, level: float) -> Mesh:
    """Return the mesh, in array indices, that encloses the ``values`` above ``level`` (> 0)."""
    padded = np.pad(values, 1)
    if values.ndim == 3:
        vertices, faces, *_ = measure.marching_cubes(padded, level)
    else:
        loops = [contour[:-1] for contour in measure.find_contours(padded, level)]
        vertices = np.concatenate(loops)
        ends = np.cumsum([len(loop) for loop in loops])[:-1]
        rings = np.split(np.arange(len(vertices)), ends)
        faces = np.concatenate([np.column_stack([ring, np.roll(ring, -1)]) for ring in rings])
    mesh = Mesh(vertices.astype(float) - 1, faces.astype(np.int32))
    return mesh if mesh.volume > 0 else mesh._replace(faces=mesh.faces[:, ::-1].copy())


def build_laplacian(faces: NDArray, n_vertices: int) -> sparse.csc_array:
    """Return the mesh's graph Laplacian, divided by the mean vertex degree."""
    edges = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    adjacency = sparse.csc_array((np.ones(faces.size), edges), shape=(n_vertices,) * 2)
    degrees = adjacency.sum(axis=0)
    return (sparse.diags_array(degrees) - adjacency).tocsc() / degrees.mean()


def voxelize_mesh(mesh: Mesh, shape: tuple[int, ...]) -> NDArray:
    """Return a mask of ``shape``: the voxels whose centers lie inside ``mesh`` (in indices)."""
    corners = mesh.vertices[mesh.faces]
    if len(shape) == 2:  # Each segment is extruded into two triangles.
        triangles = np.empty((len(corners), 2, 3, 3))
        triangles[..., 0] = [[-1, -1, 1], [-1, 1, 1]]
        triangles[..., 1:] = corners[:, [[0, 1, 1], [0, 1, 0]]]
        corners = triangles.reshape(-1, 3, 3)
    winding_steps = count_crossings(np.ascontiguousarray(corners + _EDGE_OFFSET), (1, *shape)[-3:])
    return (np.cumsum(winding_steps, axis=-1, dtype=np.int8) > 0).reshape(shape)
