"""One step of the demons algorithm with symmetric forces, for some sections of a volume."""

from libc.math cimport NAN, fabsf, isnan

from ..._core.simd cimport cloned

cdef float MIN_DIFFERENCE = 1e-3  # below this intensity change, the force is 0


def warp_volume(
    const float[:, :, ::1] values, const float[:, :, :, ::1] displacements, float margin,
    Py_ssize_t start, Py_ssize_t stop, float[:, :, :] out,
):
    """Interpolate at each voxel plus its displacement; NaN if over ``margin`` outside."""
    cdef Py_ssize_t z, y, x, axis, low, first
    cdef Py_ssize_t voxel[3]
    cdef Py_ssize_t steps[3]
    cdef Py_ssize_t[3] strides = [values.shape[1] * values.shape[2], values.shape[2], 1]
    cdef float fractions[3]
    cdef float point, last, near, far
    cdef bint inside
    cdef const float* origin = &values[0, 0, 0]
    with nogil:
        for z in range(start, stop):
            for y in range(values.shape[1]):
                for x in range(values.shape[2]):
                    voxel[0], voxel[1], voxel[2] = z, y, x
                    first, inside = 0, True
                    for axis in range(3):
                        point, last = voxel[axis] + displacements[axis, z, y, x], values.shape[axis] - 1
                        inside &= (point >= -margin) & (point < last + margin)
                        point = min(point, last) if point > 0 else 0
                        low = <Py_ssize_t>point
                        first += low * strides[axis]
                        fractions[axis], steps[axis] = point - low, strides[axis] * (point < last)
                    near = _interpolate_bilinear(origin + first, steps, fractions)
                    far = _interpolate_bilinear(origin + first + steps[0], steps, fractions)
                    out[z, y, x] = near + fractions[0] * (far - near) if inside else NAN


cdef inline float _interpolate_bilinear(
    const float* corner, const Py_ssize_t* steps, const float* fractions
) noexcept nogil:
    cdef const float* below = corner + steps[1]
    cdef float upper = corner[0] + fractions[2] * (corner[steps[2]] - corner[0])
    cdef float lower = below[0] + fractions[2] * (below[steps[2]] - below[0])
    return upper + fractions[1] * (lower - upper)


cdef inline float _compute_gradient(const float* value, Py_ssize_t step) noexcept nogil:
    """Return the central difference, or beside a NaN the one-sided one."""
    cdef float forward = value[step] - value[0], backward = value[0] - value[-step], half = 0.5
    cdef float one_sided = backward if isnan(forward) else forward
    cdef float central = half * (forward + backward)
    return (0 if isnan(one_sided) else one_sided) if isnan(central) else central


cdef cloned _add_row_forces(
    const float* fixed, const float* gradients, const float* warped, Py_ssize_t row, Py_ssize_t area,
    Py_ssize_t size, float* displacements, Py_ssize_t width,
) noexcept nogil:
    cdef Py_ssize_t x, block, start
    cdef float forces[3][64]
    cdef float difference, dz, dy, dx, factor, two = 2, four = 4
    cdef int axis
    for block in range((width + 63) // 64):
        start = 64 * block
        for x in range(min(64, width - start)):
            difference = fixed[start + x] - warped[start + x]
            dz = gradients[start + x] + _compute_gradient(warped + start + x, area)
            dy = gradients[size + start + x] + _compute_gradient(warped + start + x, row)
            dx = gradients[2 * size + start + x] + _compute_gradient(warped + start + x, 1)
            # The last term keeps a step within half a voxel.
            factor = two * difference / (dz * dz + dy * dy + dx * dx + four * difference * difference)
            factor = factor if fabsf(difference) >= MIN_DIFFERENCE else 0
            forces[0][x], forces[1][x], forces[2][x] = factor * dz, factor * dy, factor * dx
        for axis in range(3):
            for x in range(min(64, width - start)):
                displacements[axis * size + start + x] += forces[axis][x]


def add_forces(
    const float[:, :, ::1] fixed, const float[:, :, :, ::1] gradients, const float[:, :, ::1] warped,
    Py_ssize_t start, Py_ssize_t stop, float[:, :, :, ::1] displacements,
):
    """Add the forces to the displacements. ``gradients`` are ``fixed``'s, and ``warped`` is NaN-padded."""
    cdef Py_ssize_t z, y, size = fixed.shape[0] * fixed.shape[1] * fixed.shape[2]
    with nogil:
        for z in range(start, stop):
            for y in range(fixed.shape[1]):
                _add_row_forces(
                    &fixed[z, y, 0], &gradients[0, z, y, 0], &warped[z + 1, y + 1, 1], warped.shape[2],
                    warped.shape[1] * warped.shape[2], size, &displacements[0, z, y, 0], fixed.shape[2],
                )
