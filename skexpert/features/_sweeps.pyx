"""Filters that sweep across a whole section.

A family of parallel digital lines is given by ``shifts``: pixel (y, x) lies on line
``x + shifts[y]``, and the shifts are not negative.
"""

import numpy as np

from libc.math cimport hypotf


cdef inline void _apply_lower_bound(
    float* row, const float* other, Py_ssize_t n, float slope
) noexcept nogil:
    """Set ``row = max(row, other - slope)`` for ``n`` values."""
    cdef Py_ssize_t x
    for x in range(n):
        row[x] = max(row[x], other[x] - slope)


def compute_lipschitz_cover(float[:, ::1] cover, float slope_y, float slope_x):
    """Replace an image with its smallest upper bound of limited slope between 8-neighbors.

    ``slope_y`` and ``slope_x`` are the maximum intensity differences per pixel along each axis.
    """
    cdef Py_ssize_t height = cover.shape[0]
    cdef Py_ssize_t width = cover.shape[1]
    cdef Py_ssize_t sweep, step, i, j, x, y
    cdef float diagonal = hypotf(slope_y, slope_x), level
    cdef float* row
    with nogil:
        for sweep in range(2):
            step = -1 if sweep else 1
            for i in range(height):
                y = height - 1 - i if sweep else i
                row = &cover[y, 0]
                if i:
                    _apply_lower_bound(row, row - step * width, width, slope_y)
                    _apply_lower_bound(row + 1, row - step * width, width - 1, diagonal)
                    _apply_lower_bound(row, row - step * width + 1, width - 1, diagonal)
                x = width - 1 if sweep else 0
                level = row[x]
                for j in range(width - 1):
                    x += step
                    level = max(row[x], level - slope_x)
                    row[x] = level


def add_segment_means(
    const float[:, ::1] values, const unsigned char[:, ::1] edges, const Py_ssize_t[::1] shifts,
    float[:, ::1] total,
):
    """Add the mean of each pixel's line segment to ``total``. Each edge pixel starts a segment."""
    cdef Py_ssize_t height = values.shape[0]
    cdef Py_ssize_t width = values.shape[1]
    cdef Py_ssize_t max_shift = np.max(shifts)
    cdef Py_ssize_t y, x
    cdef float[:, ::1] means = np.empty((height, width), np.float32)
    cdef float[:, ::1] state = np.zeros((3, max_shift + width), np.float32)
    cdef float* sums
    cdef float* counts
    cdef float* segment_means
    cdef float continues, mean, segment_mean
    with nogil:
        for y in range(height):
            sums = &state[0, shifts[y]]
            counts = &state[1, shifts[y]]
            for x in range(width):
                continues = edges[y, x] == 0
                sums[x] = sums[x] * continues + values[y, x]
                counts[x] = counts[x] * continues + <float>1
                means[y, x] = sums[x] / counts[x]
        # In reverse order, a segment's first running mean is its overall mean.
        state[1, :] = 0
        for y in range(height - 1, -1, -1):
            counts = &state[1, shifts[y]]
            segment_means = &state[2, shifts[y]]
            for x in range(width):
                mean = means[y, x]
                segment_mean = segment_means[x]
                mean = segment_mean if counts[x] else mean
                segment_means[x] = mean
                counts[x] = edges[y, x] == 0
                total[y, x] += mean


def count_steps_to_edge(
    const unsigned char[:, :] edges, Py_ssize_t dy, Py_ssize_t dx, int[:, ::1] out
):
    """Count each pixel's steps of (dy, dx), each -1, 0 or 1, to an edge pixel or the border."""
    cdef Py_ssize_t height = edges.shape[0]
    cdef Py_ssize_t width = edges.shape[1]
    cdef Py_ssize_t i, j, y, x
    with nogil:
        for i in range(height):
            y = height - 1 - i if dy > 0 else i
            for j in range(width):
                x = width - 1 - j if dx > 0 else j
                if (dy and not i) or (dx and not j):
                    out[y, x] = 0
                else:
                    out[y, x] = (out[y + dy, x + dx] + 1) * (edges[y, x] == 0)
