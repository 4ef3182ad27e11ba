"""The sequential loops of border thinning and of warping.

Images are flattened and have one pixel of padding, which is never visited.
"""

from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memchr

cdef enum:
    FREE = -1
    QUEUED = -2
    MAX_VISITS = 4000000  # pixels per call


def grow_cells(int32_t[::1] cells, Py_ssize_t width, int32_t[::1] queue,
               Py_ssize_t head, Py_ssize_t tail):
    """Grow the positive cells breadth first over pixels of -1; watershed lines become 0.

    ``queue[head:tail]`` holds the pixels to visit, which are -2, and has capacity for all of -1.
    Visits at most ``MAX_VISITS`` pixels, and returns the new head and tail.
    """
    cdef Py_ssize_t[4] offsets = [-width, -1, 1, width]
    cdef Py_ssize_t pixel, k, head_limit = head + MAX_VISITS
    cdef int32_t cell, neighbor
    with nogil:
        while head < tail and head < head_limit:
            pixel = queue[head]
            head += 1
            cell = 0
            for k in range(4):
                neighbor = cells[pixel + offsets[k]]
                if neighbor > 0:
                    if cell > 0 and neighbor != cell:
                        cell = 0
                        break
                    cell = neighbor
            cells[pixel] = cell
            if cell == 0:
                continue
            for k in range(4):
                if cells[pixel + offsets[k]] == FREE:
                    cells[pixel + offsets[k]] = QUEUED
                    queue[tail] = <int32_t>(pixel + offsets[k])
                    tail += 1
    return head, tail


def flip_simple_points(uint8_t[::1] image, Py_ssize_t width, const Py_ssize_t[::1] order,
                       int32_t[::1] ranks, uint8_t[::1] is_pending, const uint8_t[::1] is_simple,
                       Py_ssize_t start, Py_ssize_t stop):
    """Flip those of the pixels ``order[start:stop]`` that are pending and are simple points.

    ``ranks`` gives a mismatched pixel's index in ``order``, and -1 for the others. A flip makes
    its mismatched neighbors pending again. ``is_simple`` is indexed by the 8 neighbors as bits,
    clockwise from the top.
    """
    cdef Py_ssize_t[8] offsets = [
        -width, 1 - width, 1, width + 1, width, width - 1, -1, -1 - width]
    cdef Py_ssize_t rank = start, pixel, k
    cdef uint8_t* next_pending
    cdef int neighborhood
    with nogil:
        while rank < stop:
            next_pending = <uint8_t*>memchr(&is_pending[rank], 1, stop - rank)
            if next_pending == NULL:
                break
            rank = next_pending - &is_pending[0]
            is_pending[rank] = 0
            pixel = order[rank]
            rank += 1
            neighborhood = 0
            for k in range(8):
                neighborhood |= image[pixel + offsets[k]] << k
            if is_simple[neighborhood]:
                image[pixel] ^= 1
                ranks[pixel] = -1
                for k in range(8):
                    if ranks[pixel + offsets[k]] >= 0:
                        is_pending[ranks[pixel + offsets[k]]] = 1
