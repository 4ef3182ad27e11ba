"""The passes of a clipped Euclidean distance transform, and the filling of small holes.

The cost of a pass grows with the distances. For objects of ordinary size it is several times
faster than SciPy's transform, whose cost is constant and which needs more memory.
"""

import numpy as np

from libc.stdint cimport uint8_t

cdef enum:
    BACKGROUND = 0
    FOREGROUND = 1
    MAX_HOLE_CAPACITY = 64
    # The columns that stop their search for the nearest row together.
    COLUMN_GROUP_LENGTH = 32


def scan_rows(const uint8_t[:, ::1] mask, float spacing, float max_distance):
    """Return the squared distance to the nearest 0 in each row, clipped at ``max_distance``."""
    cdef float[:, ::1] squares = np.empty((mask.shape[0], mask.shape[1]), np.float32)
    cdef Py_ssize_t y, x, width = mask.shape[1]
    cdef float step_count, distance, unknown = max_distance / spacing + 1
    with nogil:
        for y in range(mask.shape[0]):
            step_count = unknown
            for x in range(width):
                step_count = step_count + 1 if mask[y, x] else 0
                squares[y, x] = step_count
            step_count = unknown
            for x in range(width - 1, -1, -1):
                step_count = step_count + 1 if mask[y, x] else 0
                distance = min(spacing * min(step_count, squares[y, x]), max_distance)
                squares[y, x] = distance * distance
    return np.asarray(squares)


cdef inline void lower_row(
    float* best, const float* row, float increment, Py_ssize_t length
) noexcept nogil:
    cdef Py_ssize_t x
    cdef float candidate
    for x in range(length):
        candidate = row[x] + increment
        best[x] = candidate if candidate < best[x] else best[x]


cdef inline bint has_larger(const float* values, float limit, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t x
    cdef int count = 0
    for x in range(length):
        count += values[x] > limit
    return count > 0


def extend_across_rows(const float[:, ::1] squares, float spacing, Py_ssize_t start,
                       Py_ssize_t stop):
    """Return rows ``start:stop`` of the squared distances, now also along the first axis."""
    cdef float[:, ::1] result = np.array(squares[start:stop])
    cdef Py_ssize_t height = squares.shape[0], width = squares.shape[1]
    cdef Py_ssize_t y, x, group, offset, length
    cdef float increment
    cdef float* best
    with nogil:
        for y in range(start, stop):
            for group in range((width - 1) // COLUMN_GROUP_LENGTH + 1):
                x = group * COLUMN_GROUP_LENGTH
                length = min(<Py_ssize_t>COLUMN_GROUP_LENGTH, width - x)
                best = &result[y - start, x]
                for offset in range(1, height):
                    increment = (offset * spacing) * (offset * spacing)
                    if not has_larger(best, increment, length):
                        break
                    if y >= offset:
                        lower_row(best, &squares[y - offset, x], increment, length)
                    if y + offset < height:
                        lower_row(best, &squares[y + offset, x], increment, length)
    return np.asarray(result)


def fill_small_holes(uint8_t[::1] mask, const Py_ssize_t[::1] offsets, Py_ssize_t max_size):
    """Set to 1 the components of 0 that only 1 surrounds and that have up to ``max_size`` pixels.

    ``mask`` is flattened, with one pixel of padding of another value. ``offsets`` are those of a
    pixel's neighbors.
    """
    if max_size >= MAX_HOLE_CAPACITY:
        raise ValueError(f"max_size must be below {MAX_HOLE_CAPACITY}, got {max_size}.")
    cdef Py_ssize_t[MAX_HOLE_CAPACITY] hole
    cdef Py_ssize_t start, head, size, k, neighbor
    cdef bint is_small
    with nogil:
        for start in range(1, mask.shape[0]):
            if mask[start] != BACKGROUND or mask[start - 1] != FOREGROUND:
                continue
            hole[0] = start
            mask[start] = FOREGROUND
            head = 0
            size = 1
            is_small = True
            while is_small and head < size:
                for k in range(offsets.shape[0]):
                    neighbor = hole[head] + offsets[k]
                    if mask[neighbor] == FOREGROUND:
                        continue
                    if mask[neighbor] != BACKGROUND or size == max_size:
                        is_small = False
                        break
                    mask[neighbor] = FOREGROUND
                    hole[size] = neighbor
                    size += 1
                head += 1
            if not is_small:
                for k in range(size):
                    mask[hole[k]] = BACKGROUND
