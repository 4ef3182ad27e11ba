"""Matching of detections to ground-truth objects."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.spatial import KDTree
from skimage.measure import label

from .._units import MM3_PER_UM3, compute_sphere_radius


def compute_equivalent_spheres(
    labels: NDArray, spacing: Sequence[float]
) -> tuple[NDArray, NDArray]:
    """Return the centers and equivalent radii of the connected regions of equal, nonzero label."""
    regions = label(labels.astype(np.int64) if labels.dtype.kind == "f" else labels)
    coordinates = np.nonzero(regions)
    region_indices = regions[coordinates] - 1
    sizes = np.bincount(region_indices)
    centers = (
        np.column_stack([np.bincount(region_indices, axis) / sizes for axis in coordinates])
        * spacing
    )
    return centers, compute_sphere_radius(sizes * np.prod(spacing) * MM3_PER_UM3)


def count_matches(detections: NDArray, centers: NDArray, radii: NDArray) -> int:
    """Return the most one-to-one matches of ``detections`` points to spheres that contain them."""
    if not (len(detections) and len(centers)):
        return 0
    contained_points = KDTree(detections).query_ball_point(centers, radii)
    ends = np.cumsum([0, *map(len, contained_points)], dtype=np.int32)
    columns = np.concatenate([np.array(points, np.int32) for points in contained_points])
    graph = sparse.csr_array(
        (np.ones(ends[-1]), columns, ends), shape=(len(centers), len(detections))
    )
    return int(np.count_nonzero(sparse.csgraph.maximum_bipartite_matching(graph) >= 0))
