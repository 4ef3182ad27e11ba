"""Features that depend on a whole section: Lipschitz covers, Radon-like and Ray features."""

import cv2
import numpy as np
from numpy.typing import NDArray

from .._core.runtime.threads import raise_if_cancelled
from ._filter_types import FilterBlock, RelativeSpacing, SectionFilter
from ._gaussian import make_gaussian_filter
from ._sweeps import add_segment_means, compute_lipschitz_cover, count_steps_to_edge

#: The maximum slopes of the Lipschitz covers, in 8-bit gray levels per pixel.
_SLOPES = (5, 10, 15, 20, 25)
#: The Gaussian sigma of the Ray features' edge detector, in pixels.
_EDGE_SCALE = 2
#: The Gaussian sigmas of the Radon-like feature's ridge detector, in pixels.
_RIDGE_SCALES = (2, 4)
#: The number of scan line directions of the Radon-like feature.
_N_SCAN_ANGLES = 36
#: The (dy, dx) step of each ray, 45 degrees apart.
_RAY_STEPS = ((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))


def make_lipschitz_filter(relative_spacing: RelativeSpacing) -> SectionFilter:
    """Return a filter for ``1 - (cover - section)``, with one Lipschitz cover per slope."""

    def compute_features(section: NDArray, out: NDArray) -> None:
        for slope, feature in zip(_SLOPES, out, strict=True):
            raise_if_cancelled()
            cover = section.copy()
            compute_lipschitz_cover(
                cover, slope / 255 * relative_spacing[0], slope / 255 * relative_spacing[1]
            )
            feature[...] = section - cover + 1

    return SectionFilter([f"lipschitz_{slope}" for slope in _SLOPES], compute_features)


def make_radon_filter(relative_spacing: RelativeSpacing) -> SectionFilter:
    """Return a filter for the ridge strength, averaged between edges along scan lines."""

    def compute_features(section: NDArray, out: NDArray) -> None:
        # The largest response of second-derivative filters at all angles is an eigenvalue.
        ridges = np.maximum.reduce(
            [
                scale**2 * _compute_derivatives(section, "hessian", scale, relative_spacing)[0]
                for scale in _RIDGE_SCALES
            ]
        )
        edges = _detect_edges(_compute_derivatives(ridges, "gradient", 1, relative_spacing))
        out[0] = _average_segment_means(ridges, edges, relative_spacing)

    return SectionFilter(["radon"], compute_features)


def make_ray_filter(relative_spacing: RelativeSpacing) -> SectionFilter:
    """Return a filter for the distance to, and gradient at, the first edge along eight rays."""

    def compute_features(section: NDArray, out: NDArray) -> None:
        gradient = _compute_derivatives(section, "gradient", _EDGE_SCALE, relative_spacing)
        edges = _detect_edges(gradient)
        step_counts = np.empty(edges.shape, np.intc)
        flat_indices = np.arange(edges.size).reshape(edges.shape)
        distances, norms, alignments, differences = np.split(out, [8, 16, 24])
        for k, (dy, dx) in enumerate(_RAY_STEPS):
            raise_if_cancelled()
            count_steps_to_edge(edges, dy, dx, step_counts)
            edge_indices = flat_indices + step_counts * np.intp(dy * edges.shape[1] + dx)
            gradient_y, gradient_x = gradient.reshape(2, -1).take(edge_indices, axis=1)
            step_y = dy * relative_spacing[0]
            step_x = dx * relative_spacing[1]
            step_length = (step_y**2 + step_x**2) ** 0.5
            distances[k] = step_counts * step_length
            norms[k] = np.sqrt(gradient_y**2 + gradient_x**2)
            alignments[k] = (gradient_y * step_y + gradient_x * step_x) / (
                step_length * norms[k] + 1e-6
            )
        forward = distances[:4]
        backward = distances[4:]
        differences[...] = (forward - backward) / np.maximum(forward + backward, 1)

    ray_counts = {"distance": 8, "norm": 8, "orientation": 8, "difference": 4}
    names = [f"ray_{kind}_{45 * k}deg" for kind, count in ray_counts.items() for k in range(count)]
    return SectionFilter(names, compute_features)


def _compute_derivatives(
    section: NDArray, name: str, scale: float, relative_spacing: RelativeSpacing
) -> NDArray:
    """Return the two components of the "gradient" or "hessian" feature of ``section``."""
    raise_if_cancelled()
    out = np.empty((2, 1, *section.shape), np.float32)
    make_gaussian_filter([name], scale, relative_spacing).compute_features(
        FilterBlock.from_section(section), out
    )
    return out[:, 0]


def _detect_edges(gradient: NDArray) -> NDArray:
    """Return Canny's edges, with thresholds at one half and one times the gradient's mean norm."""
    mean_norm = float(np.sqrt(gradient[0] ** 2 + gradient[1] ** 2).mean(dtype=np.float64))
    dy, dx = np.rint(gradient * (256 / max(mean_norm, 1e-4))).clip(-32000, 32000).astype(np.int16)
    edges = cv2.Canny(dx, dy, 128, 256, L2gradient=True)
    # Fill a corner of each diagonal step, so that diagonal rays cannot cross an edge undetected.
    corners = np.zeros_like(edges)
    corners[:-1, :-1] = edges[:-1, 1:] & edges[1:, :-1] & ~edges[1:, 1:]
    corners[:-1, 1:] |= edges[:-1, :-1] & edges[1:, 1:] & ~edges[1:, :-1]
    return edges | corners


def _average_segment_means(
    values: NDArray, edges: NDArray, relative_spacing: RelativeSpacing
) -> NDArray:
    """Return the mean of ``values`` on each pixel's scan line segment, averaged over directions.

    Segments end at ``edges``.
    """
    angles = (np.arange(_N_SCAN_ANGLES) + 0.5) * np.pi / _N_SCAN_ANGLES
    slopes = relative_spacing[0] / relative_spacing[1] / np.tan(angles)  # columns per row
    steep = np.abs(slopes) <= 1
    total = _sum_segment_means(values, edges, slopes[steep])
    total += _sum_segment_means(values.T, edges.T, 1 / slopes[~steep]).T
    return total / _N_SCAN_ANGLES


def _sum_segment_means(values: NDArray, edges: NDArray, slopes: NDArray) -> NDArray:
    """Sum the segment means of the scan lines with ``slopes``, in columns per row from -1 to 1."""
    values = np.ascontiguousarray(values)
    edges = np.ascontiguousarray(edges)
    total = np.zeros_like(values)
    for slope in slopes:
        raise_if_cancelled()
        shifts = -np.rint(slope * np.arange(len(values))).astype(np.intp)
        add_segment_means(values, edges, shifts - shifts.min(), total)
    return total
