"""A watershed by steepest descent, in linear time. An image is a volume of one section."""

from libc.math cimport INFINITY
from libc.stdint cimport uint8_t, uint32_t

cdef enum:
    # Directions 2 * axis and 2 * axis + 1 point to the previous and the next pixel on that axis.
    LOCAL_MINIMUM = 6
    BACKGROUND = 7


def compute_directions(const float[:, :, ::1] heights, bint is_planar,
                       uint8_t[:, :, ::1] directions):
    """Set the direction of each pixel's lowest face neighbor; with ``is_planar``, in its section.

    Equal heights are ordered by their flat index, so no path has a cycle. Infinity is background.
    """
    cdef Py_ssize_t depth = heights.shape[0], height = heights.shape[1], width = heights.shape[2]
    cdef Py_ssize_t z, y, x
    cdef float lowest
    cdef uint8_t direction
    with nogil:
        for z in range(depth):
            for y in range(height):
                for x in range(width):
                    lowest = heights[z, y, x]
                    if lowest == INFINITY:
                        directions[z, y, x] = BACKGROUND
                        continue
                    direction = LOCAL_MINIMUM
                    if x > 0 and heights[z, y, x - 1] <= lowest:
                        lowest, direction = heights[z, y, x - 1], 4
                    if y > 0 and heights[z, y - 1, x] <= lowest:
                        lowest, direction = heights[z, y - 1, x], 2
                    if not is_planar and z > 0 and heights[z - 1, y, x] <= lowest:
                        lowest, direction = heights[z - 1, y, x], 0
                    if x + 1 < width and heights[z, y, x + 1] < lowest:
                        lowest, direction = heights[z, y, x + 1], 5
                    if y + 1 < height and heights[z, y + 1, x] < lowest:
                        lowest, direction = heights[z, y + 1, x], 3
                    if not is_planar and z + 1 < depth and heights[z + 1, y, x] < lowest:
                        direction = 1
                    directions[z, y, x] = direction


def label_basins(const uint8_t[:, :, ::1] directions, uint32_t[:, :, ::1] labels):
    """Number the basins from 1 in ``labels``, which must be 0, and return their count."""
    cdef Py_ssize_t width = directions.shape[2], area = directions.shape[1] * width
    cdef Py_ssize_t[6] offsets = [-area, area, -width, width, -1, 1]
    cdef const uint8_t* flat_directions = &directions[0, 0, 0]
    cdef uint32_t* flat_labels = &labels[0, 0, 0]
    cdef Py_ssize_t start, end, pixel
    cdef uint32_t count = 0
    with nogil:
        for start in range(directions.shape[0] * area):
            if flat_labels[start] or flat_directions[start] == BACKGROUND:
                continue
            end = start
            while not flat_labels[end] and flat_directions[end] < LOCAL_MINIMUM:
                end += offsets[flat_directions[end]]
            if not flat_labels[end]:
                count += 1
                flat_labels[end] = count
            pixel = start
            while pixel != end:
                flat_labels[pixel] = flat_labels[end]
                pixel += offsets[flat_directions[pixel]]
    return count


def sum_by_label(const uint32_t[:, :, ::1] labels, const float[:, :, :, :] values,
                 double[:, ::1] moments, double[:, ::1] value_sums):
    """Add each pixel with a nonzero label to that row of ``moments`` and of ``value_sums``.

    The moments are the sums of 1, z, y, x, zz, zy, zx, yy, yx and xx.
    """
    cdef Py_ssize_t z, y, x, start, channel, width = labels.shape[2]
    cdef uint32_t label
    cdef double length, center
    cdef double* row
    with nogil:
        for z in range(labels.shape[0]):
            for y in range(labels.shape[1]):
                x = 0
                while x < width:
                    start = x
                    label = labels[z, y, x]
                    while x < width and labels[z, y, x] == label:
                        if label:
                            for channel in range(values.shape[3]):
                                value_sums[label, channel] += values[z, y, x, channel]
                        x += 1
                    if not label:
                        continue
                    length = x - start
                    center = (start + x - 1) / 2.0
                    row = &moments[label, 0]
                    row[0] += length
                    row[1] += length * z
                    row[2] += length * y
                    row[3] += length * center
                    row[4] += length * z * z
                    row[5] += length * z * y
                    row[6] += length * z * center
                    row[7] += length * y * y
                    row[8] += length * y * center
                    row[9] += length * (center * center + (length * length - 1) / 12)
