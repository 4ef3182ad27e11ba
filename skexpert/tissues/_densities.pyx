"""Class posteriors under Gaussian mixtures."""

import numpy as np

from libc.stdint cimport int32_t

from skexpert._core.simd cimport cloned

cdef enum:
    BATCH_SIZE = 64  # Always computed whole, so that rounding is independent of the index.

cdef union Bits:
    float number
    int32_t pattern


cdef inline float _approximate_exp(float x) noexcept nogil:
    """Return e**x for x <= 0, to six digits, in a form that compilers vectorize."""
    cdef Bits power
    x = max(x, <float>-80)
    cdef int32_t n = <int32_t>(x * <float>1.44269504 - <float>0.5)
    x -= n * <float>0.693147181
    power.pattern = (n + 127) << 23
    cdef float series = <float>(1.0 / 24) + x * (<float>(1.0 / 120) + x * <float>(1.0 / 720))
    series = <float>1 + x * (<float>0.5 + x * (<float>(1.0 / 6) + x * series))
    return power.number * (<float>1 + x * series)


cdef cloned _compute_batch(const float* x, Py_ssize_t n_channels, const float* means,
                           const float* factors, const float* log_scales,
                           const int32_t* class_indices, Py_ssize_t n_components,
                           Py_ssize_t n_classes, float* log_densities, float* out) noexcept nogil:
    """Write the (n_classes, BATCH_SIZE) posteriors of the (n_channels, BATCH_SIZE) pixels `x`."""
    cdef float whitened[BATCH_SIZE]
    cdef float distance[BATCH_SIZE]
    cdef float max_log[BATCH_SIZE]
    cdef float total[BATCH_SIZE]
    cdef float mean, factor
    cdef Py_ssize_t i, g, row, column
    for i in range(BATCH_SIZE):
        max_log[i] = -3e38
        total[i] = 0
    for g in range(n_components):
        for i in range(BATCH_SIZE):
            distance[i] = 0
        for column in range(n_channels):
            for i in range(BATCH_SIZE):
                whitened[i] = 0
            for row in range(column + 1):
                mean = means[g * n_channels + row]
                factor = factors[(g * n_channels + row) * n_channels + column]
                for i in range(BATCH_SIZE):
                    whitened[i] += (x[row * BATCH_SIZE + i] - mean) * factor
            for i in range(BATCH_SIZE):
                distance[i] += whitened[i] * whitened[i]
        for i in range(BATCH_SIZE):
            # Beyond float32's range, all components are equally far.
            distance[i] = distance[i] if distance[i] < <float>1e30 else <float>1e30
            log_densities[g * BATCH_SIZE + i] = log_scales[g] - <float>0.5 * distance[i]
            max_log[i] = max(max_log[i], log_densities[g * BATCH_SIZE + i])
    for i in range(n_classes * BATCH_SIZE):
        out[i] = 0
    for g in range(n_components):
        for i in range(BATCH_SIZE):
            distance[i] = _approximate_exp(log_densities[g * BATCH_SIZE + i] - max_log[i])
            total[i] += distance[i]
        row = class_indices[g]
        for i in range(BATCH_SIZE):
            out[row * BATCH_SIZE + i] += distance[i]
    for row in range(n_classes):
        for i in range(BATCH_SIZE):
            out[row * BATCH_SIZE + i] /= total[i]


def write_posteriors(const float[:, ::1] pixels, const Py_ssize_t[::1] rows,
                     const float[:, ::1] means, const float[:, :, ::1] factors,
                     const float[::1] log_scales, const int32_t[::1] class_indices,
                     float[:, :] out):
    """Write the posteriors of `pixels[rows]` to `out[rows]`, one column per class.

    Component `g` belongs to the class `class_indices[g]`, and its log-density times its weight is
    `log_scales[g] - |(pixel - means[g]) @ factors[g]|**2 / 2`. The factors are upper triangular.
    """
    cdef float[:, ::1] x = np.zeros((pixels.shape[1], BATCH_SIZE), np.float32)
    cdef float[:, ::1] log_densities = np.empty((means.shape[0], BATCH_SIZE), np.float32)
    cdef float[:, ::1] result = np.empty((out.shape[1], BATCH_SIZE), np.float32)
    cdef Py_ssize_t i, c, n, start = 0
    with nogil:
        while start < rows.shape[0]:
            n = min(rows.shape[0] - start, BATCH_SIZE)
            for i in range(n):
                for c in range(pixels.shape[1]):
                    x[c, i] = pixels[rows[start + i], c]
            _compute_batch(&x[0, 0], pixels.shape[1], &means[0, 0], &factors[0, 0, 0],
                           &log_scales[0], &class_indices[0], means.shape[0], out.shape[1],
                           &log_densities[0, 0], &result[0, 0])
            for i in range(n):
                for c in range(out.shape[1]):
                    out[rows[start + i], c] = result[c, i]
            start += BATCH_SIZE
