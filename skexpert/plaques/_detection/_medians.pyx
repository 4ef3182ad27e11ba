"""Medians of 13 values along lines through a section, many lines at a time."""

import numpy as np

from libc.math cimport INFINITY, isnan, rintf

from ..._core.simd cimport LANES, cloned, pick, vec

cdef enum:
    RADIUS = 6
    WINDOW_SIZE = 2 * RADIUS + 1
    BATCH = 8 * LANES
    FRACTION_BITS = 5
    SUBPIXEL_COUNT = 1 << FRACTION_BITS

#: The number of values on each side of a window's center.
WINDOW_RADIUS = RADIUS


cdef inline void _sort_columns(float* values) noexcept nogil:
    """Sort each column of WINDOW_SIZE rows of BATCH values, by a branch-free network."""
    cdef Py_ssize_t i, j, v
    cdef vec column[WINDOW_SIZE]
    cdef vec a, b
    for v in range(BATCH // LANES):
        for i in range(WINDOW_SIZE):
            column[i] = (<vec*>(values + i * BATCH))[v]
        for i in range(WINDOW_SIZE):
            for j in range(RADIUS):
                a, b = column[2 * j + (i & 1)], column[2 * j + (i & 1) + 1]
                column[2 * j + (i & 1)] = pick(a, b, b, a)
                column[2 * j + (i & 1) + 1] = pick(a, b, a, b)
        for i in range(WINDOW_SIZE):
            (<vec*>(values + i * BATCH))[v] = column[i]


cdef cloned _compute_running_batch(
    const float* source, Py_ssize_t step, int min_count, float* out, Py_ssize_t n
) noexcept nogil:
    cdef float values[WINDOW_SIZE * BATCH]
    cdef int valid_counts[BATCH]
    cdef Py_ssize_t i, k
    cdef float value
    for i in range(BATCH):
        valid_counts[i] = 0
    for k in range(WINDOW_SIZE):
        for i in range(n):
            value = source[k * step + i]
            valid_counts[i] += not isnan(value)
            values[k * BATCH + i] = INFINITY if isnan(value) else value
        for i in range(n, BATCH):
            values[k * BATCH + i] = 0
    _sort_columns(values)
    for i in range(n):
        out[i] = values[valid_counts[i] // 2 * BATCH + i] if valid_counts[i] >= min_count else 0


def compute_running_medians(const float[::1] values, Py_ssize_t step, int min_count, float[::1] out):
    """Write the upper median of ``values[i::step][:13]`` to ``out[i]``, ignoring NaN.

    The result is 0 where fewer than ``min_count`` values remain.
    """
    cdef Py_ssize_t batch, start, n = values.shape[0] - (WINDOW_SIZE - 1) * step
    with nogil:
        for batch in range((n + BATCH - 1) // BATCH):
            start = batch * BATCH
            _compute_running_batch(&values[start], step, min_count, &out[start], min(<Py_ssize_t>BATCH, n - start))


cdef cloned _compute_line_batch(
    const float* section, int height, int width, const int* ys, const int* xs, const float* dys,
    const float* dxs, Py_ssize_t n, float* medians, float* ranges,
) noexcept nogil:
    cdef float values[WINDOW_SIZE * BATCH]
    cdef int corners[BATCH]
    cdef int rights[BATCH]
    cdef int downs[BATCH]
    cdef float fys[BATCH]
    cdef float fxs[BATCH]
    cdef Py_ssize_t i
    cdef int k, y, x
    cdef float upper, lower, distance, subpixel = 1.0 / SUBPIXEL_COUNT
    cdef const float* p
    for k in range(WINDOW_SIZE):
        distance = (k - RADIUS) * SUBPIXEL_COUNT
        for i in range(n):
            # Fixed-point positions make the result independent of the region's offset.
            y = min(max(ys[i] * SUBPIXEL_COUNT + <int>rintf(dys[i] * distance), 0), (height - 1) * SUBPIXEL_COUNT)
            x = min(max(xs[i] * SUBPIXEL_COUNT + <int>rintf(dxs[i] * distance), 0), (width - 1) * SUBPIXEL_COUNT)
            corners[i] = (y >> FRACTION_BITS) * width + (x >> FRACTION_BITS)
            y, x = y & (SUBPIXEL_COUNT - 1), x & (SUBPIXEL_COUNT - 1)
            downs[i], rights[i] = width if y else 0, x > 0
            fys[i], fxs[i] = y * subpixel, x * subpixel
        for i in range(n):
            p = section + corners[i]
            upper = p[0] + fxs[i] * (p[rights[i]] - p[0])
            p += downs[i]
            lower = p[0] + fxs[i] * (p[rights[i]] - p[0])
            values[k * BATCH + i] = upper + fys[i] * (lower - upper)
        for i in range(n, BATCH):
            values[k * BATCH + i] = 0
    _sort_columns(values)
    for i in range(n):
        medians[i] = values[RADIUS * BATCH + i]
        ranges[i] = values[(RADIUS + 1) * BATCH + i] - values[BATCH + i]


def compute_line_medians(const float[:, ::1] section, const int[:, ::1] pixels, const float[:, :, ::1] steps):
    """Return the median and percentile range on lines through (2, n) pixels, as (2, n_lines, n).

    ``steps`` of shape (2, n_lines, n) lead from one interpolated value to the next. The section's
    border is repeated. The range runs from the 10th percentile to the 60th.
    """
    cdef Py_ssize_t batch, line, start, n = pixels.shape[1]
    cdef float[:, :, ::1] out = np.empty((2, steps.shape[1], n), np.float32)
    with nogil:
        for batch in range((n + BATCH - 1) // BATCH):
            start = batch * BATCH
            for line in range(steps.shape[1]):
                _compute_line_batch(
                    &section[0, 0], section.shape[0], section.shape[1], &pixels[0, start],
                    &pixels[1, start], &steps[0, line, start], &steps[1, line, start],
                    min(<Py_ssize_t>BATCH, n - start), &out[0, line, start], &out[1, line, start],
                )
    return np.asarray(out)
