"""Haar and steerable features, read from a volume of shape (depth, height, width, channels)."""

import numpy as np

from libc.math cimport fabsf, logf, sqrtf

from ..._core.simd cimport cloned

# Added to a pattern's standard deviation, so that noise in constant regions is not amplified.
cdef float STD_EPSILON = 0.02


cdef struct Volume:
    const float* data
    int shape[3]
    int n_channels


cdef Volume _make_volume(const float[:, :, :, ::1] volume):
    return Volume(
        &volume[0, 0, 0, 0], [volume.shape[0], volume.shape[1], volume.shape[2]], volume.shape[3]
    )


cdef inline void _interpolate_pattern(
    const Volume* volume, const float* frame, const float* pattern, Py_ssize_t n,
    float* positions, float* fractions, int* cells, float* out,
) noexcept nogil:
    """Map a (3, n) pattern by a (3, 4) matrix; write its coordinates and (channels, n) values."""
    cdef Py_ssize_t axis, i, c
    cdef int cell, last_cell, stride = volume.n_channels
    cdef Py_ssize_t steps[3]
    cdef float scale_z, scale_y, scale_x, shift, position, last, fz, fy, fx, v00, v01, v10, v11
    cdef const float* p
    for i in range(n):
        cells[i] = 0
    for axis in range(2, -1, -1):
        scale_z = frame[4 * axis]
        scale_y = frame[4 * axis + 1]
        scale_x = frame[4 * axis + 2]
        shift = frame[4 * axis + 3]
        last = volume.shape[axis] - 1
        last_cell = max(volume.shape[axis] - 2, 0)
        for i in range(n):
            position = (
                scale_z * pattern[i] + scale_y * pattern[n + i] + scale_x * pattern[2 * n + i]
                + shift
            )
            positions[axis * n + i] = position
            position = position if position > 0 else 0  # This form also clamps NaN.
            position = position if position < last else last
            cell = min(<int>position, last_cell)
            fractions[axis * n + i] = position - cell
            cells[i] += cell * stride
        steps[axis] = stride if volume.shape[axis] > 1 else 0
        stride *= volume.shape[axis]
    for c in range(volume.n_channels):
        for i in range(n):
            p = volume.data + cells[i] + c
            fz, fy, fx = fractions[i], fractions[n + i], fractions[2 * n + i]
            v00 = _lerp_values(p, steps[2], fx)
            v01 = _lerp_values(p + steps[1], steps[2], fx)
            v10 = _lerp_values(p + steps[0], steps[2], fx)
            v11 = _lerp_values(p + steps[0] + steps[1], steps[2], fx)
            v00 += fy * (v01 - v00)
            v10 += fy * (v11 - v10)
            out[c * n + i] = v00 + fz * (v10 - v00)


cdef inline float _lerp_values(const float* p, Py_ssize_t step, float fraction) noexcept nogil:
    return p[0] + fraction * (p[step] - p[0])


cdef cloned _sample_pattern(
    const Volume* volume, const float* frame, const float* pattern, Py_ssize_t n,
    float* scratch, int* cells, float* out,
) noexcept nogil:
    _interpolate_pattern(volume, frame, pattern, n, scratch, scratch + 3 * n, cells, out)


cdef inline float _dot_product(const float* a, const float* b, Py_ssize_t n) noexcept nogil:
    """Sum in eight lanes, which the compiler can vectorize without reordering."""
    cdef float lanes[8]
    cdef float total = 0
    cdef Py_ssize_t i, lane
    for lane in range(8):
        lanes[lane] = 0
    for i in range(n // 8):
        for lane in range(8):
            lanes[lane] += a[8 * i + lane] * b[8 * i + lane]
    for i in range(n - n % 8, n):
        total += a[i] * b[i]
    for lane in range(8):
        total += lanes[lane]
    return total


cdef cloned _write_steerable_row(
    const Volume* volume, const float* bounds, const float* frame, const float* pattern,
    Py_ssize_t n, float* scratch, int* cells, float* out,
) noexcept nogil:
    cdef Py_ssize_t axis, i, c
    cdef float* inside = scratch + 3 * n
    cdef float* values
    cdef float* summary = out + volume.n_channels * n
    cdef float center, half_width, depth, count, mean, deviation, scale
    _interpolate_pattern(volume, frame, pattern, n, scratch, inside, cells, out)
    for i in range(n):
        inside[i] = 1
    for axis in range(3):
        center = (bounds[axis] + bounds[3 + axis]) / 2
        half_width = (bounds[3 + axis] - bounds[axis]) / 2 + <float>0.5
        for i in range(n):
            depth = half_width - fabsf(scratch[axis * n + i] - center)
            depth = depth if depth > 0 else 0
            inside[i] = depth if depth < inside[i] else inside[i]
    for i in range(n):
        scratch[i] = 1
    count = max(_dot_product(inside, scratch, n), 1)
    for c in range(volume.n_channels):
        values = out + c * n
        mean = _dot_product(values, inside, n) / count
        for i in range(n):
            values[i] = (values[i] - mean) * inside[i]
        deviation = sqrtf(_dot_product(values, values, n) / count) + STD_EPSILON
        scale = 1 / deviation
        for i in range(n):
            values[i] *= scale
        summary[2 * c] = mean
        summary[2 * c + 1] = logf(deviation)
    _write_bound_distances(bounds, frame, summary + 2 * volume.n_channels)


cdef inline void _write_bound_distances(
    const float* bounds, const float* frame, float* out
) noexcept nogil:
    """Write the distance to the bounds along each of the pattern's six half_width-axes, from -1 to 1."""
    cdef Py_ssize_t k, axis
    cdef float direction, distance
    for k in range(6):
        distance = 1
        for axis in range(3):
            direction = frame[4 * axis + k // 2] * (1 if k % 2 else -1)
            if direction != 0:
                distance = min(
                    distance,
                    (bounds[axis + 3 * (direction > 0)] - frame[4 * axis + 3]) / direction,
                )
        out[k] = max(distance, -1)


def sample_patterns(
    const float[:, :, :, ::1] volume, const float[:, :, ::1] frames, const float[:, ::1] pattern
):
    """Return the (n_frames, n_channels, n_points) trilinear values of a (3, n_points) pattern.

    Each (3, 4) frame maps the pattern to indices. The volume is padded by replication, and must
    hold fewer than 2**31 values.
    """
    cdef Volume view = _make_volume(volume)
    cdef Py_ssize_t i, n = pattern.shape[1]
    cdef float[::1] scratch = np.empty(6 * n, np.float32)
    cdef int[::1] cells = np.empty(n, np.intc)
    cdef float[:, :, ::1] out = np.empty((frames.shape[0], view.n_channels, n), np.float32)
    with nogil:
        for i in range(frames.shape[0]):
            _sample_pattern(
                &view, &frames[i, 0, 0], &pattern[0, 0], n, &scratch[0], &cells[0], &out[i, 0, 0]
            )
    return np.asarray(out)


def compute_steerable_features(
    const float[:, :, :, ::1] volume, const float[:, ::1] bounds, const float[:, :, ::1] frames,
    const float[:, ::1] pattern, Py_ssize_t n_extra,
):
    """Return a row of features per frame, with ``n_extra`` unwritten columns at the end.

    A row holds the values of `sample_patterns`, standardized per channel and faded to 0 outside
    the (2, 3) ``bounds``; each channel's mean and log standard deviation; and six distances to
    the bounds.
    """
    cdef Volume view = _make_volume(volume)
    cdef Py_ssize_t i, n = pattern.shape[1]
    cdef float[::1] scratch = np.empty(6 * n, np.float32)
    cdef int[::1] cells = np.empty(n, np.intc)
    cdef float[:, ::1] out = np.empty(
        (frames.shape[0], view.n_channels * (n + 2) + 6 + n_extra), np.float32
    )
    with nogil:
        for i in range(frames.shape[0]):
            _write_steerable_row(
                &view, &bounds[0, 0], &frames[i, 0, 0], &pattern[0, 0], n, &scratch[0],
                &cells[0], &out[i, 0],
            )
    return np.asarray(out)


cdef cloned _add_box(
    const double* integral, const int* shape, const int* box, double weight, const int* start,
    Py_ssize_t run_length, float* out,
) noexcept nogil:
    """Add a box's weighted sum at ``run_length`` positions along a row."""
    cdef Py_ssize_t x, width = box[5] - box[2]
    cdef Py_ssize_t z0 = min(max(start[0] + box[0], 0), shape[0] - 1)
    cdef Py_ssize_t z1 = min(max(start[0] + box[3], 0), shape[0] - 1)
    cdef Py_ssize_t y0 = min(max(start[1] + box[1], 0), shape[1] - 1)
    cdef Py_ssize_t y1 = min(max(start[1] + box[4], 0), shape[1] - 1)
    cdef const double* first = integral + start[2] + box[2]
    cdef const double* a = first + (z0 * shape[1] + y0) * shape[2]
    cdef const double* b = first + (z0 * shape[1] + y1) * shape[2]
    cdef const double* c = first + (z1 * shape[1] + y0) * shape[2]
    cdef const double* d = first + (z1 * shape[1] + y1) * shape[2]
    for x in range(run_length):
        out[x] += <float>(weight * (
            (a[x + width] - b[x + width] - c[x + width] + d[x + width])
            - (a[x] - b[x] - c[x] + d[x])
        ))


def compute_haar_features(
    const double[:, :, :, ::1] integrals, const int[::1] channels, const int[:, :, ::1] boxes,
    const double[:, ::1] weights, const int[:, ::1] starts, Py_ssize_t run_length,
):
    """Return (n_features, n_starts * run_length) weighted sums of boxes, from integral volumes.

    ``integrals`` has its channels first. A box is the offsets of its first voxel and of the one
    past its last. Boxes are clipped in depth and height, but must stay inside the width.
    """
    cdef Py_ssize_t feature, i, k
    cdef int[3] shape = [integrals.shape[1], integrals.shape[2], integrals.shape[3]]
    cdef float[:, ::1] out = np.zeros((boxes.shape[0], starts.shape[0] * run_length), np.float32)
    with nogil:
        for feature in range(boxes.shape[0]):
            for i in range(starts.shape[0]):
                for k in range(boxes.shape[1]):
                    _add_box(
                        &integrals[channels[feature], 0, 0, 0], shape, &boxes[feature, k, 0],
                        weights[feature, k], &starts[i, 0], run_length, &out[feature, i * run_length],
                    )
    return np.asarray(out)
