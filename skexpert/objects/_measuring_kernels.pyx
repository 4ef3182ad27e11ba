"""Run-length encoding of a block of ids, and sums over the runs of each object.

Blocks have three axes. A box is a row (z, y, x, depth, height, width), and a run is a box of depth
and height 1. ``objects`` gives each box's row in the results.
"""

import numpy as np

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

ctypedef fused id_t:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

ctypedef fused value_t:
    uint8_t
    uint16_t
    float
    double

#: The steps per unit in which `count_outline_steps` counts.
cdef enum:
    SUBSTEPS = 6


def find_runs(const id_t[:, :, ::1] ids, const Py_ssize_t[::1] padding):
    """Return the runs of nonzero ``ids`` inside ``padding``, and the id of each.

    Coordinates exclude the padding, which must be at least 1 along the last axis.
    """
    cdef Py_ssize_t depth = ids.shape[0] - 2 * padding[0]
    cdef Py_ssize_t height = ids.shape[1] - 2 * padding[1]
    cdef Py_ssize_t width = ids.shape[2] - 2 * padding[2]
    cdef Py_ssize_t z, y, x, start, count = 0
    cdef const id_t* row
    with nogil:
        for z in range(depth):
            for y in range(height):
                row = &ids[z + padding[0], y + padding[1], padding[2]]
                count += row[0] != 0
                for x in range(1, width):
                    count += (row[x] != row[x - 1]) & (row[x] != 0)
    cdef int32_t[:, ::1] runs = np.ones((count, 6), np.int32)
    cdef id_t[::1] run_ids = np.empty(count, f"u{sizeof(id_t)}")
    count = 0
    with nogil:
        for z in range(depth):
            for y in range(height):
                row = &ids[z + padding[0], y + padding[1], padding[2]]
                x = 0
                while x < width:
                    start = x
                    while x < width and row[x] == row[start]:
                        x += 1
                    if row[start] != 0:
                        runs[count, 0] = z
                        runs[count, 1] = y
                        runs[count, 2] = start
                        runs[count, 5] = x - start
                        run_ids[count] = row[start]
                        count += 1
    return np.asarray(runs), np.asarray(run_ids)


def sum_moments(const int32_t[:, ::1] boxes, const Py_ssize_t[::1] objects, Py_ssize_t count):
    """Return each object's pixel count, bounding box start and stop, and moments about its start.

    The moments are the sums of z, y and x, and those of zz, zy, zx, yy, yx and xx.
    """
    cdef int64_t[::1] sizes = np.zeros(count, np.int64)
    cdef int64_t[:, ::1] starts = np.full((count, 3), np.iinfo(np.int64).max)
    cdef int64_t[:, ::1] stops = np.zeros((count, 3), np.int64)
    cdef double[:, ::1] first = np.zeros((count, 3))
    cdef double[:, ::1] second = np.zeros((count, 6))
    cdef double[3] center
    cdef double length
    cdef int64_t size
    cdef Py_ssize_t box, row, i, j, column
    with nogil:
        for box in range(boxes.shape[0]):
            row = objects[box]
            for i in range(3):
                starts[row, i] = min(starts[row, i], boxes[box, i])
                stops[row, i] = max(stops[row, i], boxes[box, i] + boxes[box, 3 + i])
        for box in range(boxes.shape[0]):
            row = objects[box]
            size = <int64_t>boxes[box, 3] * boxes[box, 4] * boxes[box, 5]
            sizes[row] += size
            for i in range(3):
                center[i] = boxes[box, i] - starts[row, i] + 0.5 * (boxes[box, 3 + i] - 1)
            column = 0
            for i in range(3):
                first[row, i] += size * center[i]
                length = boxes[box, 3 + i]
                if length > 1:
                    second[row, column] += size * (length * length - 1) / 12
                for j in range(i, 3):
                    second[row, column] += size * center[i] * center[j]
                    column += 1
    return tuple(map(np.asarray, (sizes, starts, stops, first, second)))


def sum_intensities(const value_t[:, :, :] values, const int32_t[:, ::1] runs,
                    const Py_ssize_t[::1] objects, Py_ssize_t count):
    """Return each object's minimum and maximum, and its sums of (value - minimum) ** 1 and 2."""
    cdef double[:, ::1] result = np.tile([INFINITY, -INFINITY, 0, 0], (count, 1))
    cdef Py_ssize_t run, row, z, y, x
    cdef double low, high, value, total, squares
    with nogil:
        for run in range(runs.shape[0]):
            row = objects[run]
            z = runs[run, 0]
            y = runs[run, 1]
            low = result[row, 0]
            high = result[row, 1]
            for x in range(runs[run, 2], runs[run, 2] + runs[run, 5]):
                value = values[z, y, x]
                low = value if value < low else low
                high = value if value > high else high
            result[row, 0] = low
            result[row, 1] = high
        for run in range(runs.shape[0]):
            row = objects[run]
            z = runs[run, 0]
            y = runs[run, 1]
            low = result[row, 0]
            total = 0
            squares = 0
            for x in range(runs[run, 2], runs[run, 2] + runs[run, 5]):
                value = values[z, y, x] - low
                total += value
                squares += value * value
            result[row, 2] += total
            result[row, 3] += squares
    return np.asarray(result)


def count_exits(const id_t[:, :, ::1] ids, const Py_ssize_t[::1] padding,
                const int32_t[:, ::1] runs, const Py_ssize_t[::1] objects, Py_ssize_t count,
                const Py_ssize_t[::1] offsets):
    """Count, per object and flat offset, the pixels whose neighbor at the offset has another id."""
    cdef int64_t[:, ::1] result = np.zeros((count, len(offsets)), np.int64)
    cdef Py_ssize_t run, k, x
    cdef int32_t exit_count
    cdef const id_t* pixel
    with nogil:
        for run in range(runs.shape[0]):
            pixel = &ids[
                runs[run, 0] + padding[0], runs[run, 1] + padding[1], runs[run, 2] + padding[2]
            ]
            for k in range(offsets.shape[0]):
                exit_count = 0
                for x in range(runs[run, 5]):
                    exit_count += pixel[offsets[k] + x] != pixel[0]
                result[objects[run], k] += exit_count
    return np.asarray(result)


cdef inline bint is_outline(const id_t* pixel, Py_ssize_t width, id_t value) noexcept nogil:
    """Return whether ``pixel`` has the id ``value``, and one of its four neighbors does not."""
    return pixel[0] == value and (
        ((pixel - 1)[0] != value) | (pixel[1] != value)
        | ((pixel - width)[0] != value) | (pixel[width] != value)
    )


def count_outline_steps(const id_t[:, :, ::1] ids, const Py_ssize_t[::1] padding,
                        const int32_t[:, ::1] runs, const Py_ssize_t[::1] objects,
                        Py_ssize_t count):
    """Count the sixths of vertical, horizontal and diagonal steps along each 2-D object's outline.

    It is the estimator of Benkrid and Crookes, which weights an outline pixel by the arrangement of
    its neighbors on the outline. It needs two pixels of padding.
    """
    cdef int64_t[:, ::1] result = np.zeros((count, 3), np.int64)
    cdef Py_ssize_t run, row, x, width = ids.shape[2]
    cdef int vertical, horizontal, straight, diagonal, weight
    cdef const id_t* pixel
    cdef id_t value
    with nogil:
        for run in range(runs.shape[0]):
            row = objects[run]
            for x in range(runs[run, 2], runs[run, 2] + runs[run, 5]):
                pixel = &ids[0, runs[run, 1] + padding[1], x + padding[2]]
                value = pixel[0]
                if not is_outline(pixel, width, value):
                    continue
                vertical = (
                    is_outline(pixel - width, width, value)
                    + is_outline(pixel + width, width, value)
                )
                horizontal = (
                    is_outline(pixel - 1, width, value) + is_outline(pixel + 1, width, value)
                )
                diagonal = (
                    is_outline(pixel - width - 1, width, value)
                    + is_outline(pixel - width + 1, width, value)
                    + is_outline(pixel + width - 1, width, value)
                    + is_outline(pixel + width + 1, width, value)
                )
                straight = vertical + horizontal
                weight = 0
                if 2 <= straight <= 3 and diagonal <= 2:
                    weight = SUBSTEPS // straight
                elif straight == 1 and 1 <= diagonal <= 2:
                    weight = SUBSTEPS // 2
                    result[row, 2] += weight
                elif straight <= 1 and diagonal == straight + 2:
                    result[row, 2] += SUBSTEPS
                result[row, 0] += weight * vertical
                result[row, 1] += weight * horizontal
    return np.asarray(result)
