"""Integral volumes, and inference with trees of context features."""

import numpy as np

from libc.stdint cimport int16_t, int32_t, uint32_t

from skexpert.tissues._context cimport (
    Feature, View, Voxel, evaluate_feature, partition_voxels, unpack_view)


def quantize_and_integrate(const float[:] column, const unsigned char[:, :, ::1] mask,
                           float center, float gain, float max_value, int16_t[:, :, ::1] values,
                           uint32_t[:, :, ::1] sums):
    """Write `column`, one number per voxel of `mask`, to `values`, and their integral to `sums`.

    The values are `(column - center) * gain`, clipped to +-`max_value` and truncated; other voxels
    are 0. `sums` is one longer on each axis, and must be 0 at index 0 of each.
    """
    cdef Py_ssize_t z, y, x, i = 0, width = mask.shape[2]
    cdef uint32_t[::1] section_sums = np.empty(width, np.uint32)
    cdef uint32_t row_sum
    cdef int16_t value
    with nogil:
        for z in range(mask.shape[0]):
            section_sums[:] = 0
            for y in range(mask.shape[1]):
                row_sum = 0
                for x in range(width):
                    value = 0
                    if mask[z, y, x]:
                        value = <int16_t>min(
                            max((column[i] - center) * gain, -max_value), max_value)
                        i += 1
                    values[z, y, x] = value
                    row_sum += value
                    section_sums[x] += row_sum
                for x in range(width):
                    sums[z + 1, y + 1, x + 1] = sums[z, y + 1, x + 1] + section_sums[x]


def compute_responses(view, const Feature[::1] features, const int32_t[:, ::1] voxels):
    """Return the (n_features, n_voxels) values at rows of (z, y, x, anything) in the view."""
    cdef View volume = unpack_view(view)
    cdef float[:, ::1] out = np.empty((features.shape[0], voxels.shape[0]), np.float32)
    for i in range(features.shape[0]):
        evaluate_feature(&features[i], &volume, <const Voxel*>&voxels[0, 0], voxels.shape[0],
                         &out[i, 0])
    return np.asarray(out)


def add_tree_votes(view, const Feature[::1] features, tree, const int32_t[:, ::1] voxels,
                   float[:, ::1] votes):
    """Add to `votes[row]` the class distribution of the leaf that each (z, y, x, row) reaches.

    The view and the tree are as for `TreeGrower`. There must be a voxel.
    """
    cdef View volume = unpack_view(view)
    cdef const int32_t[::1] node_features = tree[0], node_children = tree[2]
    cdef const float[::1] node_thresholds = tree[1]
    cdef const float[:, ::1] leaves = tree[3]
    cdef int32_t[:, ::1] order = np.array(voxels), scratch = np.empty_like(voxels)
    cdef float[::1] values = np.empty(voxels.shape[0], np.float32)
    # A stack of (node, start, count). Voxels descend in groups, node by node, so that each
    # feature's loop runs over adjacent voxels and without branch mispredictions.
    cdef Py_ssize_t[:, ::1] stack = np.empty((voxels.shape[0], 3), np.intp)
    cdef Py_ssize_t i, k, n_left, node = 0, start = 0, n = voxels.shape[0], stack_size = 0
    cdef Voxel* group
    with nogil:
        while True:
            group = <Voxel*>&order[start, 0]
            if node_features[node] >= 0:
                evaluate_feature(&features[node_features[node]], &volume, group, n, &values[0])
                n_left = partition_voxels(group, n, &values[0], node_thresholds[node],
                                          <Voxel*>&scratch[0, 0])
                node = node_children[node]
                if n_left == 0:
                    node += 1
                elif n_left < n:
                    stack[stack_size, 0] = node + 1
                    stack[stack_size, 1] = start + n_left
                    stack[stack_size, 2] = n - n_left
                    stack_size += 1
                    n = n_left
                continue
            for i in range(n):
                for k in range(leaves.shape[1]):
                    votes[group[i].row, k] += leaves[node_children[node], k]
            if stack_size == 0:
                break
            stack_size -= 1
            node = stack[stack_size, 0]
            start = stack[stack_size, 1]
            n = stack[stack_size, 2]


def select_undecided(const int32_t[:, ::1] voxels, const float[:, ::1] votes, float min_votes):
    """Return the voxels, rows of (z, y, x, row), for which no class has `min_votes`."""
    cdef int32_t[:, ::1] out = np.empty_like(voxels)
    cdef Py_ssize_t i, k, n = 0
    cdef float max_votes
    with nogil:
        for i in range(voxels.shape[0]):
            max_votes = 0
            for k in range(votes.shape[1]):
                max_votes = max(max_votes, votes[voxels[i, 3], k])
            (<Voxel*>&out[n, 0])[0] = (<const Voxel*>&voxels[i, 0])[0]
            n += max_votes < min_votes
    return np.asarray(out)[:n]
