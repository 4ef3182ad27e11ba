"""The two per-pixel steps of dense SIFT."""

from libc.math cimport sqrtf

from skexpert._core.simd cimport cloned

cdef enum:
    N_BINS = 8
    N_CELLS = 16

ctypedef fused descriptor_t:
    float
    unsigned char

cdef float[N_BINS] COSINES = [1, 0.70710678, 0, -0.70710678, -1, -0.70710678, 0, 0.70710678]
cdef float[N_BINS] SINES = [0, 0.70710678, 1, 0.70710678, 0, -0.70710678, -1, -0.70710678]


cdef cloned _compute_row_votes(
    const float* dy, const float* dx, float* out, Py_ssize_t width
) noexcept nogil:
    """Write the orientation votes of ``width`` adjacent pixels."""
    cdef Py_ssize_t x, k
    cdef float epsilon = 1e-30
    cdef float zero = 0
    cdef float norm, sine, cosine, c, c4
    for x in range(width):
        norm = sqrtf(dy[x] * dy[x] + dx[x] * dx[x])
        sine = dy[x] / (norm + epsilon)
        cosine = dx[x] / (norm + epsilon)
        for k in range(N_BINS):
            c = cosine * COSINES[k] + sine * SINES[k]
            c = c if c > <float>1e-3 else zero  # avoids denormal numbers
            c4 = (c * c) * (c * c)
            out[x * N_BINS + k] = norm * c * c4 * c4


def compute_orientation_votes(const float[:, ::1] dy, const float[:, ::1] dx, float[:, :, ::1] out):
    """Write ``norm * max(cos(angle), 0) ** 9`` for the gradient's angle to each of 8 directions."""
    cdef Py_ssize_t y
    with nogil:
        for y in range(out.shape[0]):
            _compute_row_votes(&dy[y, 0], &dx[y, 0], &out[y, 0, 0], out.shape[1])


cdef cloned _gather_row_descriptors(
    const float* cells, const Py_ssize_t* offsets, float norm_floor, descriptor_t* out,
    Py_ssize_t width,
) noexcept nogil:
    """Write the normalized descriptors of ``width`` adjacent pixels."""
    cdef Py_ssize_t x, cell, k
    cdef float values[N_CELLS * N_BINS]
    cdef float squares[2 * N_BINS]
    cdef float scale
    for x in range(width):
        for cell in range(N_CELLS):
            for k in range(N_BINS):
                values[cell * N_BINS + k] = cells[(offsets[cell] + x) * N_BINS + k]
        for k in range(2 * N_BINS):
            squares[k] = 0
        for cell in range(N_CELLS // 2):
            for k in range(2 * N_BINS):
                squares[k] += values[2 * cell * N_BINS + k] * values[2 * cell * N_BINS + k]
        scale = 0
        for k in range(N_BINS):
            scale += squares[k] + squares[N_BINS + k]
        scale = <float>1 / (sqrtf(scale) + norm_floor)
        for k in range(N_CELLS * N_BINS):
            if descriptor_t is float:
                out[k] = values[k] * scale
            else:
                out[k] = <int>min(values[k] * scale * <float>512 + <float>0.5, <float>255)
        out += N_CELLS * N_BINS


def gather_descriptors(
    const float[:, :, ::1] cells, const Py_ssize_t[::1] offsets, float norm_floor,
    descriptor_t[:, :, ::1] out,
):
    """Concatenate the histograms at 16 flat ``offsets``, divided by their norm + ``norm_floor``.

    A uint8 ``out`` receives 512 times the value, rounded and clipped.
    """
    cdef Py_ssize_t y
    with nogil:
        for y in range(out.shape[0]):
            _gather_row_descriptors(
                &cells[y, 0, 0], &offsets[0], norm_floor, &out[y, 0, 0], out.shape[1]
            )
