"""The exact median in a sliding rectangular window."""

import numpy as np

cdef enum:
    GROUP_BITS = 5
    GROUP_SIZE = 1 << GROUP_BITS


cdef struct Window:
    # The set of ranks in the window: a flag for each, and a count for each group of them.
    unsigned char* flags
    int* counts
    Py_ssize_t group  # the group that held the last median
    Py_ssize_t n_below  # the number of members in the groups before it


cdef inline void _update_face(
    Window* window, const int* ranks, Py_ssize_t depth, Py_ssize_t depth_stride,
    Py_ssize_t length, Py_ssize_t stride, int sign,
) noexcept nogil:
    """Add (``sign=1``) or remove (``sign=-1``) the ranks of one face of the window."""
    cdef Py_ssize_t n_below = 0
    cdef Py_ssize_t pivot = window.group << GROUP_BITS
    cdef Py_ssize_t z, i, rank
    cdef unsigned char* flags = window.flags
    cdef int* counts = window.counts
    for z in range(depth):
        for i in range(length):
            rank = ranks[z * depth_stride + i * stride]
            flags[rank] = sign > 0
            counts[rank >> GROUP_BITS] += sign
            n_below += rank < pivot
    window.n_below += sign * n_below


cdef inline Py_ssize_t _select_rank(Window* window, Py_ssize_t k) noexcept nogil:
    """Return the ``k``-th lowest rank in ``window``, counting from 0."""
    cdef Py_ssize_t i, cumulative_count, rank
    while window.n_below > k:
        window.group -= 1
        window.n_below -= window.counts[window.group]
    while window.n_below + window.counts[window.group] <= k:
        window.n_below += window.counts[window.group]
        window.group += 1
    cumulative_count = window.n_below
    rank = window.group << GROUP_BITS
    for i in range(GROUP_SIZE):
        cumulative_count += window.flags[(window.group << GROUP_BITS) + i]
        rank += cumulative_count <= k
    return rank


def compute_window_median(
    const float[:, :, ::1] padded, const Py_ssize_t[::1] order, float[:, :, :] out
):
    """Write the median of each window that fits in ``padded``, whose flat argsort is ``order``.

    The window's shape is ``padded.shape - out.shape + 1``, and must be odd along each axis.
    """
    cdef Py_ssize_t n = order.shape[0]
    cdef Py_ssize_t row_stride = padded.shape[2]
    cdef Py_ssize_t section_stride = padded.shape[1] * row_stride
    cdef Py_ssize_t depth = padded.shape[0] - out.shape[0] + 1
    cdef Py_ssize_t height = padded.shape[1] - out.shape[1] + 1
    cdef Py_ssize_t width = row_stride - out.shape[2] + 1
    cdef Py_ssize_t i, z, y, x, step, leaving, entering, rank
    cdef int[::1] ranks = np.empty(n, np.intc)
    cdef int[::1] counts = np.zeros(n // GROUP_SIZE + 1, np.intc)
    cdef unsigned char[::1] flags = np.zeros(n + GROUP_SIZE, np.uint8)
    cdef const float* values = &padded[0, 0, 0]
    cdef const int* corner
    cdef Window window = Window(&flags[0], &counts[0], 0, 0)
    with nogil:
        for i in range(n):
            ranks[order[i]] = <int>i
        for z in range(out.shape[0]):
            corner = &ranks[z * section_stride]
            y = 0
            step = 1
            for i in range(height):
                _update_face(&window, corner + i * row_stride, depth, section_stride, width, 1, 1)
            # Serpentine scan: down one column and up the next, so each step moves one pixel.
            for x in range(out.shape[2]):
                if x:
                    _update_face(&window, corner, depth, section_stride, height, row_stride, -1)
                    _update_face(
                        &window, corner + width, depth, section_stride, height, row_stride, 1
                    )
                    corner += 1
                leaving = 0 if step > 0 else height - 1
                entering = leaving + step * height
                for i in range(out.shape[1]):
                    if i:
                        _update_face(
                            &window, corner + leaving * row_stride, depth, section_stride, width, 1,
                            -1,
                        )
                        _update_face(
                            &window, corner + entering * row_stride, depth, section_stride, width,
                            1, 1,
                        )
                        corner += step * row_stride
                        y += step
                    rank = _select_rank(&window, depth * height * width // 2)
                    out[z, y, x] = values[order[rank]]
                step = -step
            for i in range(height):
                _update_face(&window, corner + i * row_stride, depth, section_stride, width, 1, -1)
