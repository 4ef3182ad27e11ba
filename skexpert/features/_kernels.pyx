"""Filters over arbitrary windows. Every pixel takes the same code path, so tiles agree exactly."""

import numpy as np

from libc.math cimport copysign, fabs, sqrt, sqrtf
from libc.string cimport memcpy

from skexpert._core.simd cimport LANES, cloned, pick, splat, vec

cdef enum:
    RUN_VECTORS = 8  # SIMD vectors per run
    RUN_LENGTH = RUN_VECTORS * LANES  # adjacent pixels that are filtered together
    MAX_STENCILS = 6
    PANEL_WIDTH = RUN_LENGTH // 2  # columns of a packed panel, so that a run is two panel rows

cpdef enum Reduction:
    SUM, VARIANCE, BILATERAL, NORM, EIGENVALUES


cdef inline void _compute_weighted_sum(
    const float* source, const Py_ssize_t* offsets, const float* weights, Py_ssize_t n, vec* out
) noexcept nogil:
    """Write the weighted sum of the values at ``n`` ``offsets``, for one run of pixels."""
    cdef Py_ssize_t k, v
    cdef vec total[RUN_VECTORS]
    cdef vec weight
    cdef const vec* values
    for v in range(RUN_VECTORS):
        total[v] = splat(0)
    for k in range(n):
        weight = splat(weights[k])
        values = <const vec*>(source + offsets[k])
        for v in range(RUN_VECTORS):
            total[v] = total[v] + weight * values[v]
    for v in range(RUN_VECTORS):
        out[v] = total[v]


cdef inline void _compute_variance(
    const float* source, const Py_ssize_t* offsets, const float* weights, Py_ssize_t n, vec* mean
) noexcept nogil:
    """Write the variance about ``mean`` into the run after it."""
    cdef Py_ssize_t k, v
    cdef vec total[RUN_VECTORS]
    cdef vec delta
    for v in range(RUN_VECTORS):
        total[v] = splat(0)
    for k in range(n):
        for v in range(RUN_VECTORS):
            delta = (<const vec*>(source + offsets[k]))[v] - mean[v]
            total[v] = total[v] + splat(weights[k]) * (delta * delta)
    for v in range(RUN_VECTORS):
        mean[RUN_VECTORS + v] = total[v]


cdef inline void _compute_bilateral_mean(
    const float* source, const Py_ssize_t* offsets, const float* weights, Py_ssize_t n,
    float range_sigma, vec* out,
) noexcept nogil:
    """Write the bilateral mean of the values at ``n`` ``offsets``, for one run of pixels."""
    cdef Py_ssize_t k, v, i
    cdef vec center, total, weight_sum, delta, u, w
    cdef vec one = splat(1)
    cdef vec limit = splat(-1.25)
    cdef vec scale = splat(-1 / (32 * range_sigma * range_sigma))
    for v in range(RUN_VECTORS):
        center = (<const vec*>(source + offsets[n // 2]))[v]
        total = weight_sum = splat(0)
        for k in range(n):
            delta = (<const vec*>(source + offsets[k]))[v] - center
            # exp(16 u) is the 16th power of exp(u), for which a short series is enough.
            u = delta * delta * scale
            w = one + u * (one + u * (splat(1 / 2.) + u * (splat(1 / 6.) + u * splat(1 / 26.))))
            w = pick(u, limit, w, splat(0))
            for i in range(4):
                w = w * w
            w = w * splat(weights[k])
            total = total + w * delta
            weight_sum = weight_sum + w
        out[v] = center + total / weight_sum


cdef inline void _compute_norm(float* runs, Py_ssize_t n) noexcept nogil:
    """Replace the first of ``n`` runs with their elementwise Euclidean norm."""
    cdef Py_ssize_t i, k
    for i in range(RUN_LENGTH):
        runs[i] *= runs[i]
    for k in range(1, n):
        for i in range(RUN_LENGTH):
            runs[i] += runs[k * RUN_LENGTH + i] * runs[k * RUN_LENGTH + i]
    for i in range(RUN_LENGTH):
        runs[i] = sqrtf(runs[i])


cdef inline void _compute_eigenvalues_2x2(float* runs) noexcept nogil:
    """Replace runs of (yy, xx, yx) entries with their eigenvalues, in descending order."""
    cdef Py_ssize_t i
    cdef float mean, gap, half = 0.5
    for i in range(RUN_LENGTH):
        mean = half * (runs[i] + runs[RUN_LENGTH + i])
        gap = half * (runs[i] - runs[RUN_LENGTH + i])
        gap = sqrtf(gap * gap + runs[2 * RUN_LENGTH + i] * runs[2 * RUN_LENGTH + i])
        runs[i] = mean + gap
        runs[RUN_LENGTH + i] = mean - gap


cdef inline void _compute_eigenvalues_3x3(float* runs) noexcept nogil:
    """Replace runs of (zz, yy, xx, zy, zx, yx) entries with their eigenvalues, largest first.

    With the trace removed, the eigenvalues are 2 p c for the roots c of 4 c^3 - 3 c = r.
    """
    cdef Py_ssize_t i, iteration
    cdef double mean, a, b, c, d, e, f, p, r, root, extreme, gap, upper, lower
    for i in range(RUN_LENGTH):
        a = runs[i]
        b = runs[RUN_LENGTH + i]
        c = runs[2 * RUN_LENGTH + i]
        d = runs[3 * RUN_LENGTH + i]
        e = runs[4 * RUN_LENGTH + i]
        f = runs[5 * RUN_LENGTH + i]
        mean = (a + b + c) * (1 / 3.)
        a = a - mean
        b = b - mean
        c = c - mean
        p = sqrt((a * a + b * b + c * c + 2 * (d * d + e * e + f * f)) * (1 / 6.))
        r = (a * b * c + 2 * d * e * f - a * f * f - b * e * e - c * d * d) / (
            2 * p * p * p + 1e-300
        )
        # The root furthest from zero is simple, so Newton's method converges in two steps.
        root = 0.8660254 + fabs(r) * (0.1598 - 0.0258254 * fabs(r))
        for iteration in range(2):
            root = (8 * root * root * root + fabs(r)) / (12 * root * root - 3)
        extreme = copysign(2 * p * root, r)
        gap = p * sqrt(3 * fabs(1 - root * root))
        upper = gap - 0.5 * extreme
        lower = -gap - 0.5 * extreme
        runs[i] = mean + max(extreme, upper)
        runs[RUN_LENGTH + i] = mean + (upper if extreme > 0 else lower)
        runs[2 * RUN_LENGTH + i] = mean + min(extreme, lower)


cdef cloned _filter_row(
    const float* source, const Py_ssize_t* offsets, const float* weights, const Py_ssize_t* ends,
    Py_ssize_t n_stencils, Reduction reduction, float range_sigma,
    float* out, Py_ssize_t width, Py_ssize_t n_outputs, Py_ssize_t output_stride,
) noexcept nogil:
    """Apply the stencils and ``reduction`` to a row of ``width`` pixels; see `apply_stencils`."""
    cdef vec runs[MAX_STENCILS * RUN_VECTORS]
    cdef Py_ssize_t x, k, v, start, first = 0
    while first < width:
        x = max(min(first, width - RUN_LENGTH), 0)
        first += RUN_LENGTH
        if reduction == BILATERAL:
            _compute_bilateral_mean(source + x, offsets, weights, ends[0], range_sigma, runs)
        else:
            start = 0
            for k in range(n_stencils):
                _compute_weighted_sum(
                    source + x, offsets + start, weights + start, ends[k] - start,
                    runs + k * RUN_VECTORS,
                )
                start = ends[k]
        if reduction == VARIANCE:
            _compute_variance(source + x, offsets, weights, ends[0], runs)
        elif reduction == NORM:
            _compute_norm(<float*>runs, n_stencils)
        elif reduction == EIGENVALUES and n_stencils == 3:
            _compute_eigenvalues_2x2(<float*>runs)
        elif reduction == EIGENVALUES:
            _compute_eigenvalues_3x3(<float*>runs)
        for k in range(n_outputs):
            if width < RUN_LENGTH:
                memcpy(out + k * output_stride, runs + k * RUN_VECTORS, width * sizeof(float))
            else:
                for v in range(RUN_VECTORS):
                    (<vec*>(out + k * output_stride + x))[v] = runs[k * RUN_VECTORS + v]


def apply_stencils(
    const float[:, :, ::1] padded, const Py_ssize_t[:, ::1] offsets, const float[::1] weights,
    const Py_ssize_t[::1] ends, Reduction reduction, float range_sigma, float[:, :, :, :] out,
):
    """Reduce the values at ``offsets`` from each pixel in the center of ``padded`` to ``out``.

    ``ends`` splits the offsets and weights into at most six stencils. The reductions give:

    - SUM: each stencil's weighted sum.
    - VARIANCE: one stencil's weighted mean and variance.
    - BILATERAL: one stencil's mean, each value also weighted by a Gaussian of standard deviation
      ``range_sigma`` in its difference from the center value.
    - NORM: the Euclidean norm of the sums.
    - EIGENVALUES: in descending order, those of the symmetric matrix that holds the sums on its
      diagonal and then in its upper triangle.

    ``out`` has shape (n_outputs, depth, height, width), and contiguous rows.
    """
    cdef Py_ssize_t height = padded.shape[1]
    cdef Py_ssize_t width = padded.shape[2]
    cdef Py_ssize_t z, y, k, axis
    cdef Py_ssize_t[::1] flat_offsets = np.zeros(offsets.shape[0], np.intp)
    cdef const float* source = &padded[0, 0, 0]
    cdef float[::1] extended
    for k in range(flat_offsets.shape[0]):
        for axis in range(3):
            flat_offsets[k] *= padded.shape[axis]
            flat_offsets[k] += offsets[k, axis] + (padded.shape[axis] - out.shape[axis + 1]) // 2
    if out.shape[3] < RUN_LENGTH:  # The kernel always reads a complete run.
        extended = np.append(padded, np.zeros(RUN_LENGTH, np.float32))
        source = &extended[0]
    with nogil:
        for z in range(out.shape[1]):
            for y in range(out.shape[2]):
                _filter_row(
                    source + (z * height + y) * width, &flat_offsets[0], &weights[0], &ends[0],
                    ends.shape[0], reduction, range_sigma, &out[0, z, y, 0], out.shape[3],
                    out.shape[0], out.strides[0] // <Py_ssize_t>sizeof(float),
                )


cdef inline Py_ssize_t _reflect_index(Py_ssize_t i, Py_ssize_t n) noexcept nogil:
    """Map index ``i`` into ``range(n)`` by symmetric padding."""
    while not 0 <= i < n:
        i = -1 - i if i < 0 else 2 * n - 1 - i
    return i


cdef inline void _copy_panel_row(float* out, const float* values, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t v
    if n == PANEL_WIDTH:
        for v in range(PANEL_WIDTH // LANES):
            (<vec*>out)[v] = (<const vec*>values)[v]
    else:
        memcpy(out, values, n * sizeof(float))


cdef cloned _correlate_panel(
    const char* source, Py_ssize_t stride, Py_ssize_t length, Py_ssize_t first,
    const Py_ssize_t* offsets, const float* weights, Py_ssize_t n, float* panel,
    char* out, Py_ssize_t out_stride, Py_ssize_t height, Py_ssize_t width,
) noexcept nogil:
    """Correlate one panel of columns from a packed copy, which stays in the L1 cache."""
    cdef vec run[RUN_VECTORS]
    cdef Py_ssize_t y, k
    for y in range(height + n - 1):
        k = _reflect_index(first + y, length)
        _copy_panel_row(panel + y * PANEL_WIDTH, <const float*>(source + k * stride), width)
    for y in range(0, height, 2):
        _compute_weighted_sum(panel + y * PANEL_WIDTH, offsets, weights, n, run)
        for k in range(min(2, height - y)):
            _copy_panel_row(
                <float*>(out + (y + k) * out_stride), <float*>run + k * PANEL_WIDTH, width
            )


def correlate_columns(
    const float[:, :, :] source, Py_ssize_t start, const float[::1] weights, float[:, :, :] out
):
    """Correlate along the middle axis, with symmetric padding, from index ``start``.

    The weights are centered, and the rows of both arrays contiguous.
    """
    cdef Py_ssize_t z, i, x, n = weights.shape[0]
    cdef Py_ssize_t[::1] offsets = np.arange(0, n * PANEL_WIDTH, PANEL_WIDTH, np.intp)
    cdef float[::1] buffer = np.zeros((out.shape[1] + n) * PANEL_WIDTH + 16, np.float32)
    cdef float* panel = <float*>((<size_t>&buffer[0] + 63) & ~<size_t>63)
    with nogil:
        for z in range(out.shape[0]):
            for i in range((out.shape[2] + PANEL_WIDTH - 1) // PANEL_WIDTH):
                x = i * PANEL_WIDTH
                _correlate_panel(
                    <const char*>&source[z, 0, x], source.strides[1], source.shape[1],
                    start - n // 2, &offsets[0], &weights[0], n, panel, <char*>&out[z, 0, x],
                    out.strides[1], out.shape[1], min(<Py_ssize_t>PANEL_WIDTH, out.shape[2] - x),
                )


def correlate_rows(
    const float[:, :, :] source, Py_ssize_t start, const float[::1] weights, float[:, :, :] out
):
    """Correlate along the last axis; otherwise like `correlate_columns`."""
    cdef Py_ssize_t n = weights.shape[0]
    cdef Py_ssize_t first = start - n // 2
    cdef Py_ssize_t z, y, x
    cdef Py_ssize_t length = out.shape[2] + n - 1
    cdef Py_ssize_t width = source.shape[2]
    cdef Py_ssize_t left = max(-first, 0)
    cdef Py_ssize_t right = min(width - first, length)
    cdef Py_ssize_t[::1] offsets = np.arange(n, dtype=np.intp)
    cdef Py_ssize_t[::1] columns = np.empty(length, np.intp)
    cdef float[::1] row = np.zeros(length + RUN_LENGTH, np.float32)
    with nogil:
        for x in range(length):
            columns[x] = _reflect_index(first + x, width)
        for z in range(out.shape[0]):
            for y in range(out.shape[1]):
                memcpy(&row[left], &source[z, y, first + left], (right - left) * sizeof(float))
                for x in range(left):
                    row[x] = source[z, y, columns[x]]
                for x in range(right, length):
                    row[x] = source[z, y, columns[x]]
                _filter_row(
                    &row[0], &offsets[0], &weights[0], &n, 1, SUM, 0, &out[z, y, 0], out.shape[2],
                    1, 0,
                )


cdef cloned _update_row_argmin(
    const float* scores, const float* values, const Py_ssize_t* offsets, Py_ssize_t n,
    float* min_scores, float* best_values, Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t k, x
    cdef float score, value, best, previous_value
    for k in range(n):
        for x in range(width):
            score = scores[offsets[k] + x]
            value = values[offsets[k] + x]
            best = min_scores[x]
            previous_value = best_values[x]
            min_scores[x] = min(score, best)
            best_values[x] = value if score < best else previous_value


def update_argmin_values(
    const float[:, ::1] scores, const float[:, ::1] values, const Py_ssize_t[::1] offsets,
    float[:, ::1] min_scores, float[:, ::1] best_values,
):
    """Update the running minimum of ``scores`` at flat ``offsets`` from each pixel.

    Where a score is below ``min_scores``, store it there, and its entry of ``values`` in
    ``best_values``.
    """
    cdef Py_ssize_t y
    with nogil:
        for y in range(best_values.shape[0]):
            _update_row_argmin(
                &scores[y, 0], &values[y, 0], &offsets[0], offsets.shape[0],
                &min_scores[y, 0], &best_values[y, 0], best_values.shape[1],
            )
