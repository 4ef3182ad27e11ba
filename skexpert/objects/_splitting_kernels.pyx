"""The sequential loops of splitting: steepest ascent, saddles, and merging of basins.

Images are flattened and have one pixel of padding, whose label is -1. The background has distance
0. A row of ``steps`` holds the offset of a neighbor, and those of two pixels that must be
foreground for the step to be allowed.
"""

import numpy as np

from libc.stdint cimport int32_t, int64_t


cdef inline bint is_step_allowed(const float* distance, const Py_ssize_t* step) noexcept nogil:
    return distance[step[1]] > 0 and distance[step[2]] > 0


cdef inline Py_ssize_t find_ascent(
    const float* distance, const Py_ssize_t* steps, const float* inverse_lengths, Py_ssize_t count
) noexcept nogil:
    """Return the offset of the steepest ascent, else of a later equal neighbor, else 0."""
    cdef Py_ssize_t k, best_offset = 0
    cdef float slope, best_slope = 0
    cdef const Py_ssize_t* step
    for k in range(count):
        step = steps + 3 * k
        slope = (distance[step[0]] - distance[0]) * inverse_lengths[k]
        if slope > best_slope or (slope == 0 and best_offset == 0 and step[0] > 0):
            if is_step_allowed(distance, step):
                best_slope = slope
                best_offset = step[0]
    return best_offset


def label_basins(const float[::1] distances, int32_t[::1] labels,
                 const Py_ssize_t[:, ::1] steps, const float[::1] inverse_lengths):
    """Label the foreground by where its ascent ends: at a peak, or before the padding.

    Returns the highest distance of each label, starting with 0 for the background.
    """
    cdef Py_ssize_t start, pixel, offset, length, k
    cdef int32_t label, label_count = 0
    cdef Py_ssize_t[::1] path = np.empty(len(labels), np.intp)
    cdef float[::1] peaks = np.zeros(len(labels) + 1, np.float32)
    with nogil:
        for start in range(labels.shape[0]):
            if distances[start] == 0 or labels[start] != 0:
                continue
            pixel = start
            length = 0
            while labels[pixel] == 0:
                path[length] = pixel
                length += 1
                offset = find_ascent(
                    &distances[pixel], &steps[0, 0], &inverse_lengths[0], steps.shape[0]
                )
                if offset == 0 or labels[pixel + offset] < 0:
                    label_count += 1
                    labels[pixel] = label_count
                    peaks[label_count] = distances[pixel]
                else:
                    pixel += offset
            label = labels[pixel]
            for k in range(length):
                labels[path[k]] = label
    return np.array(peaks[: label_count + 1])


def find_saddles(const float[::1] distances, const int32_t[::1] labels,
                 const Py_ssize_t[:, ::1] steps):
    """Return the (2, n) labels of adjacent pixels in different basins, and their lower distance.

    Consecutive entries for the same two labels are reduced to their maximum.
    """
    cdef Py_ssize_t k, neighbor, pixel = 0, count = 0, capacity = 1024
    cdef int32_t label, other
    cdef float height
    cdef int32_t[:, ::1] pairs = np.empty((0, 2), np.int32)
    cdef float[::1] heights = np.empty(0, np.float32)
    while pixel < labels.shape[0]:
        capacity *= 2
        pairs = np.resize(pairs, (capacity, 2))
        heights = np.resize(heights, capacity)
        with nogil:
            while pixel < labels.shape[0] and count + steps.shape[0] <= capacity:
                label = labels[pixel]
                for k in range(steps.shape[0] if label > 0 else 0):
                    neighbor = pixel + steps[k, 0]
                    other = labels[neighbor]
                    if other == label or other <= 0:
                        continue
                    if not is_step_allowed(&distances[pixel], &steps[k, 0]):
                        continue
                    height = min(distances[pixel], distances[neighbor])
                    if count and pairs[count - 1, 0] == label and pairs[count - 1, 1] == other:
                        heights[count - 1] = max(heights[count - 1], height)
                    else:
                        pairs[count, 0] = label
                        pairs[count, 1] = other
                        heights[count] = height
                        count += 1
                pixel += 1
    return np.asarray(pairs)[:count].T, np.asarray(heights)[:count]


cdef inline Py_ssize_t find_root(Py_ssize_t* parents, Py_ssize_t node) noexcept nogil:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


def merge_across_saddles(const Py_ssize_t[:, ::1] pairs, const float[::1] saddles,
                         float[::1] peaks, int64_t[::1] sizes, float max_neck_ratio,
                         float min_neck_depth, float min_radius_ratio, int64_t min_size):
    """Merge ``pairs`` of basins, in order, and return the lowest index in each basin's group.

    A first pass merges across the saddles that are not necks, and a second one merges the groups
    with under ``min_size`` pixels. ``peaks`` and ``sizes`` are overwritten.
    """
    cdef Py_ssize_t[::1] parents = np.arange(len(peaks), dtype=np.intp)
    cdef Py_ssize_t pass_index, edge, first, second, node
    cdef float low, high
    cdef bint is_separate
    with nogil:
        for pass_index in range(2):
            for edge in range(saddles.shape[0]):
                first = find_root(&parents[0], pairs[0, edge])
                second = find_root(&parents[0], pairs[1, edge])
                if first == second:
                    continue
                low = min(peaks[first], peaks[second])
                high = max(peaks[first], peaks[second])
                if pass_index == 0:
                    is_separate = (
                        saddles[edge] <= max_neck_ratio * low
                        and saddles[edge] <= low - min_neck_depth
                        and low >= min_radius_ratio * high
                    )
                else:
                    is_separate = min(sizes[first], sizes[second]) >= min_size
                if is_separate:
                    continue
                if second < first:
                    first, second = second, first
                parents[second] = first
                peaks[first] = high
                sizes[first] += sizes[second]
        for node in range(parents.shape[0]):
            parents[node] = parents[parents[node]]
    return np.asarray(parents)
