"""Writing meshes as Wavefront OBJ files."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._core.files import open_atomic_path
from ..._core.image import Image
from ._meshes import Mesh
from ._scans import compute_world_matrix


def write_meshes(
    path: str | os.PathLike[str], meshes: Mapping[Any, Mesh], image: Image | None = None
) -> None:
    """Write one sample's meshes as a Wavefront OBJ file, with an object per label.

    Parameters
    ----------
    path : path-like
        The file to write.
    meshes : dict
        One item of `ShapeModelSegmenter.predict_meshes`'s result. Outlines become lines at z = 0.
    image : Image, optional
        The volume that they were fitted to. If it has an affine, the file's coordinates are those
        of the world, in millimeters. Otherwise its x, y and z are the array's axes, last to first.
    """
    matrix = None if image is None else compute_world_matrix(image)
    with (
        open_atomic_path(path) as temporary_path,
        temporary_path.open("w", encoding="ascii") as file,
    ):
        first_index = 1
        for label, (vertices, faces) in meshes.items():
            n_dims = vertices.shape[1]
            linear = np.eye(3, n_dims)[:, ::-1]
            shift = np.zeros(3)
            if matrix is not None:
                linear = matrix[:, :3]
                shift = matrix[:, 3]
            is_reflected = np.linalg.det(linear[:n_dims]) < 0
            file.write(f"o label_{int(label)}\n")
            np.savetxt(file, vertices @ linear.T + shift, "v %.4f %.4f %.4f")
            corners = first_index + (faces[:, ::-1] if is_reflected else faces)
            np.savetxt(file, corners, "f %d %d %d" if n_dims == 3 else "l %d %d")
            first_index += len(vertices)
