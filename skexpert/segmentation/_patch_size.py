"""The largest default patch size that fits in memory."""

from collections.abc import Sequence

import numpy as np

from ..transformations import PatchGrid, Transformation, TransformationElements

#: The patch sizes of the steerable basis, by decreasing number of levels.
_STEERABLE_PATCH_SIZES = (125, 61, 29)
#: The largest patch on which steerable filters are stored as dense images, in voxels.
_MAX_DENSE_PATCH_VOXELS = 2**17


def limit_default_patch_size(
    transformations: Transformation | None, spacing: Sequence[float]
) -> int | None:
    """Return a steerable patch size that fits in memory, or None if the default does.

    A warp that is not orthogonal on the pixel grid, such as a scaling or a rotation of oblong
    pixels, is applied to a dense image of every filter.
    """
    if len(spacing) == 2:
        return None
    grid = PatchGrid.from_spacing((5, 5, 5), spacing)
    elements = TransformationElements.from_transformations(transformations, grid)
    is_orthogonal = all(
        warp.matrix is not None and np.allclose(warp.matrix @ warp.matrix.T, np.eye(3))
        for warp in elements.warps
    )
    if is_orthogonal or elements.nonlinear_chains != [()]:
        return None
    for size in _STEERABLE_PATCH_SIZES:
        depth = size
        if grid.section_axis is not None:
            depth = min(2 * round(size / 4 / grid.aspect[grid.section_axis]) + 1, size)
        if depth * size**2 <= _MAX_DENSE_PATCH_VOXELS:
            break
    return size
