# Context features of voxels, evaluated on demand.

from libc.math cimport fabsf
from libc.stdint cimport int16_t, int32_t, uint32_t

cdef enum:
    OFFSET = 0
    CUBOID = 1
    RANGE = 2
    ASYMMETRY = 3
    MAX_STEPS = 16  # the points sampled along a segment

cdef struct Feature:
    int32_t kind
    int32_t center_channel  # read at the voxel, or -1 for nothing
    int32_t channel  # read at the offset, or along the segment to it
    float offset[3]
    float center_size[3]
    float size[3]

cdef struct Voxel:
    int32_t z, y, x, row

# A volume in one orientation: its axis i is the features' axis `axes[i]`, with `scales[i]`
# voxels per millimeter, negative if it is flipped. Outside it, all values are 0.
# The other hemisphere has `midplane_index_sum - index` along `midplane_axis`.
cdef struct View:
    const int16_t* values  # (n_channels, *shape)
    const uint32_t* sums  # (n_channels, *(shape + 1)), modulo 2**32
    Py_ssize_t shape[3]
    Py_ssize_t midplane_axis, midplane_index_sum
    int axes[3]
    float scales[3]


cdef inline View unpack_view(source) except *:
    cdef const int16_t[:, :, :, ::1] values
    cdef const uint32_t[:, :, :, ::1] sums
    cdef View view
    values, sums, axes, scales, view.midplane_axis, view.midplane_index_sum = source
    view.values, view.sums = &values[0, 0, 0, 0], &sums[0, 0, 0, 0]
    for i in range(3):
        view.shape[i], view.axes[i], view.scales[i] = values.shape[i + 1], axes[i], scales[i]
    return view


cdef inline Py_ssize_t _round_to_index(float x) noexcept nogil:
    return <Py_ssize_t>(x + <float>0.5) if x >= 0 else -<Py_ssize_t>(<float>0.5 - x)


cdef inline float _read_value(const View* view, const int16_t* plane, Py_ssize_t z,
                              Py_ssize_t y, Py_ssize_t x) noexcept nogil:
    if ((<size_t>z < <size_t>view.shape[0]) & (<size_t>y < <size_t>view.shape[1])
            & (<size_t>x < <size_t>view.shape[2])):
        return plane[(z * view.shape[1] + y) * view.shape[2] + x]
    return 0


cdef inline Py_ssize_t _clip_index(Py_ssize_t index, Py_ssize_t last) noexcept nogil:
    return min(max(index, 0), last)


cdef inline void _add_cuboid_means(const View* view, Py_ssize_t channel, const Py_ssize_t* shift,
                                   bint is_reflected, const float* size, float sign,
                                   const Voxel* voxels, Py_ssize_t n, float* out) noexcept nogil:
    # Add to `out` `sign` times the mean of a cuboid of `size` millimeters, `shift` voxels away.
    cdef Py_ssize_t depth = view.shape[0], height = view.shape[1], width = view.shape[2]
    cdef Py_ssize_t row_stride = width + 1
    cdef Py_ssize_t section_stride = row_stride * (height + 1)
    cdef Py_ssize_t i, radius, z, y, x, z0, z1, y0, y1, x0, x1, count = 1
    cdef Py_ssize_t low[3]
    cdef Py_ssize_t high[3]
    cdef Py_ssize_t signs[3]
    cdef const uint32_t* sums = view.sums + channel * section_stride * (depth + 1)
    cdef uint32_t total
    for i in range(3):
        radius = <Py_ssize_t>(size[view.axes[i]] * fabsf(view.scales[i]) * <float>0.5)
        signs[i] = 1
        low[i] = shift[i] - radius
        if is_reflected and i == view.midplane_axis:
            signs[i] = -1
            low[i] += view.midplane_index_sum
        high[i] = low[i] + 2 * radius + 1
        count *= 2 * radius + 1
    cdef float weight = sign / count
    for i in range(n):
        z, y, x = voxels[i].z * signs[0], voxels[i].y * signs[1], voxels[i].x * signs[2]
        z0 = _clip_index(z + low[0], depth) * section_stride
        z1 = _clip_index(z + high[0], depth) * section_stride
        y0 = _clip_index(y + low[1], height) * row_stride
        y1 = _clip_index(y + high[1], height) * row_stride
        x0, x1 = _clip_index(x + low[2], width), _clip_index(x + high[2], width)
        total = (sums[z1 + y1 + x1] - sums[z1 + y1 + x0] - sums[z1 + y0 + x1] + sums[z1 + y0 + x0]
                 - sums[z0 + y1 + x1] + sums[z0 + y1 + x0] + sums[z0 + y0 + x1]
                 - sums[z0 + y0 + x0])
        # Truncate to integers, so that no compiler's rounding can change a comparison.
        out[i] += <int32_t>(weight * <int32_t>total)


cdef inline void _compute_ranges(const View* view, const int16_t* plane, const Py_ssize_t* shift,
                                 const Voxel* voxels, Py_ssize_t n, float* out) noexcept nogil:
    # Write the maximum minus the minimum of `plane` along the segment from each voxel to `shift`.
    cdef Py_ssize_t i, step, axis, n_steps = 0
    cdef Py_ssize_t path[MAX_STEPS][3]
    cdef float value, minimum, maximum
    for axis in range(3):
        n_steps = _clip_index(max(n_steps, shift[axis], -shift[axis]), MAX_STEPS)
    for step in range(n_steps):
        for axis in range(3):
            path[step][axis] = _round_to_index(<float>(shift[axis] * (step + 1)) / n_steps)
    for i in range(n):
        minimum = maximum = _read_value(view, plane, voxels[i].z, voxels[i].y, voxels[i].x)
        for step in range(n_steps):
            value = _read_value(view, plane, voxels[i].z + path[step][0],
                                voxels[i].y + path[step][1], voxels[i].x + path[step][2])
            minimum, maximum = min(minimum, value), max(maximum, value)
        out[i] = maximum - minimum


cdef inline void evaluate_feature(const Feature* feature, const View* view, const Voxel* voxels,
                                  Py_ssize_t n, float* out) noexcept nogil:
    # Write the feature's response at each of the `n` voxels to `out`.
    cdef Py_ssize_t i, voxel_count = view.shape[0] * view.shape[1] * view.shape[2]
    cdef const int16_t* plane = view.values + feature.channel * voxel_count
    cdef Py_ssize_t shift[3]
    for i in range(3):
        shift[i] = _round_to_index(feature.offset[view.axes[i]] * view.scales[i])
    if feature.kind == RANGE:
        _compute_ranges(view, plane, shift, voxels, n, out)
        return
    if feature.kind == OFFSET:
        for i in range(n):
            out[i] = -_read_value(view, plane, voxels[i].z + shift[0], voxels[i].y + shift[1],
                                  voxels[i].x + shift[2])
    else:
        for i in range(n):
            out[i] = 0
        _add_cuboid_means(view, feature.channel, shift, feature.kind == ASYMMETRY, feature.size,
                          -1, voxels, n, out)
    if feature.center_channel < 0:
        return
    if feature.kind == OFFSET:
        plane = view.values + feature.center_channel * voxel_count
        for i in range(n):
            out[i] += plane[
                (voxels[i].z * view.shape[1] + voxels[i].y) * view.shape[2] + voxels[i].x]
    else:
        shift[0] = shift[1] = shift[2] = 0
        _add_cuboid_means(view, feature.center_channel, shift, False, feature.center_size,
                          1, voxels, n, out)


cdef inline Py_ssize_t partition_voxels(Voxel* voxels, Py_ssize_t n, const float* values,
                                        float threshold, Voxel* scratch) noexcept nogil:
    # Move the voxels at or below the threshold to the front, in order; return their number.
    cdef Py_ssize_t i, above, n_left = 0, n_right = 0
    cdef Voxel voxel
    for i in range(n):
        voxel, above = voxels[i], values[i] > threshold
        voxels[n_left] = scratch[n_right] = voxel
        n_left += 1 - above
        n_right += above
    for i in range(n_right):
        voxels[n_left + i] = scratch[i]
    return n_left
