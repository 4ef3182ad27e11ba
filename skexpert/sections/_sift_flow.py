"""SIFT flow (Liu, Yuen and Torralba, 2011), coarse to fine.

Integer displacements w minimize, with L1 norms and each component of w smoothed separately,

    sum_p min(|s1(p) - s2(p + w_p)|, t) + gamma |w_p| + sum_(p,q) min(alpha |w_p - w_q|, d)
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from .._core.runtime.opencv import limit_opencv_threads
from .._core.runtime.threads import map_in_threads, raise_if_cancelled
from ..features import SIFT_SIZE, FilterBlock, compute_dense_sift
from ._sift_flow_kernels import (
    LABEL_PADDING,
    add_best_labels,
    compute_matching_costs,
    pass_messages,
)

#: The Gaussian sigma applied to each pyramid level, in its pixels.
_BLUR_SIGMA = 1.0
#: The distance between SIFT cells, in pixels.
_CELL_SIZE = 3
#: t, the maximum matching cost. Costs are in the units of uint8 descriptors.
_TRUNCATION = 4500
#: gamma, the cost per pixel of displacement.
_GAMMA = 4.0
#: alpha, the cost per pixel of difference between neighbors' displacements.
_ALPHA = 250
#: d, the maximum of that smoothness cost.
_MAX_PENALTY = 10200
#: The search radius at the coarsest level, in its pixels.
_COARSEST_RADIUS = 11
#: The number of belief propagation iterations at the coarsest level.
_COARSEST_ITERATIONS = 5
#: The search radius at each finer level, in its pixels.
_FINER_RADIUS = 2
#: The number of belief propagation iterations at each finer level.
_FINER_ITERATIONS = 3
#: The maximum size of the coarsest level along each axis, in pixels.
_MAX_COARSEST_SIZE = 128
#: The number of rows per thread task.
_ROWS_PER_TASK = 64


def compute_sift_flow(fixed: NDArray, moving: NDArray, n_threads: int = 1) -> NDArray:
    """Return integer (dy, dx) such that ``moving[y + dy, x + dx]`` matches ``fixed[y, x]``.

    The sections are 2-D, of one shape, and about 0-1. The result is float32 of shape (h, w, 2).
    """
    if fixed.ndim != 2 or fixed.shape != moving.shape or not fixed.size:
        raise ValueError(
            f"fixed and moving must be non-empty 2-D images of one shape; got {fixed.shape} and "
            f"{moving.shape}."
        )
    with limit_opencv_threads(n_threads):
        levels = list(zip(_build_pyramid(fixed), _build_pyramid(moving), strict=True))
        flow = None
        for level, (first, second) in reversed(list(enumerate(levels))):
            if flow is None:
                radius = _COARSEST_RADIUS
                n_iterations = _COARSEST_ITERATIONS
                flow = np.zeros((*first.shape, 2), np.intc)
            else:
                radius = _FINER_RADIUS
                n_iterations = _FINER_ITERATIONS
                flow = _upsample_flow(flow, first.shape)
            costs = _compute_costs(first, second, flow, radius, _GAMMA * 2**level, n_threads)
            _run_belief_propagation(costs, flow, n_iterations, n_threads)
    return np.asarray(flow, np.float32)


def _build_pyramid(section: NDArray) -> list[NDArray]:
    """Return a Gaussian pyramid of ``section``, finest level first.

    Unless the section is tiny there are at least three levels, so that the search covers 44 pixels.
    """
    levels: list[NDArray] = [np.ascontiguousarray(section, np.float32)]
    while max(levels[-1].shape) > (2 * _COARSEST_RADIUS if len(levels) < 3 else _MAX_COARSEST_SIZE):
        levels.append(cv2.pyrDown(levels[-1]))
    return [cv2.GaussianBlur(level, (0, 0), _BLUR_SIGMA) for level in levels]


def _upsample_flow(flow: NDArray, shape: tuple[int, ...]) -> NDArray:
    """Convert an integer ``flow`` to the next finer level, which has ``shape``."""
    return np.rint(2 * cv2.pyrUp(flow.astype(np.float32), dstsize=shape[::-1])).astype(np.intc)


def _compute_descriptors(section: NDArray, rows: slice) -> NDArray:
    """Return the uint8 SIFT descriptors of ``rows`` of ``section``."""
    region = slice(0, 1), rows, slice(0, section.shape[1])
    return compute_dense_sift(FilterBlock(section[np.newaxis], region), _CELL_SIZE, dtype=np.uint8)


def _compute_costs(
    fixed: NDArray, moving: NDArray, base_flow: NDArray, radius: int, gamma: float, n_threads: int
) -> NDArray:
    """Return the cost of each displacement within ``radius`` of each pixel's ``base_flow``."""
    n_labels = 2 * radius + 1
    height = len(fixed)
    strips = [
        slice(top, min(top + _ROWS_PER_TASK, height)) for top in range(0, height, _ROWS_PER_TASK)
    ]
    moving_descriptors = np.empty((*moving.shape, SIFT_SIZE), np.uint8)
    costs = np.zeros((*fixed.shape, 2, n_labels, n_labels + -n_labels % LABEL_PADDING), np.uint16)

    def match_rows(rows: slice) -> None:
        descriptors = _compute_descriptors(fixed, rows)
        compute_matching_costs(
            descriptors,
            rows.start,
            moving_descriptors,
            base_flow[rows],
            _TRUNCATION,
            gamma,
            costs[rows],
        )

    map_in_threads(
        lambda rows: np.copyto(moving_descriptors[rows], _compute_descriptors(moving, rows)),
        strips,
        n_threads,
    )
    map_in_threads(match_rows, strips, n_threads)
    return costs


def _run_belief_propagation(
    costs: NDArray, flow: NDArray, n_iterations: int, n_threads: int
) -> None:
    """Update ``flow``, on which ``costs`` are centered, in place by min-sum belief propagation."""
    max_difference = int(np.ptp(flow)) + costs.shape[-1]
    differences = np.abs(np.arange(-max_difference, max_difference + 1, dtype=np.float32))
    penalty = np.minimum(_ALPHA * differences, _MAX_PENALTY)
    messages = np.zeros((*flow.shape[:2], 2, 2, costs.shape[-1]), np.float32)
    for axis in (1, 0) * n_iterations:
        raise_if_cancelled()
        pass_messages(costs, flow, penalty, axis, messages, n_threads)
    add_best_labels(costs, messages, flow, n_threads)
