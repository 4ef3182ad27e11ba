"""Pooled responses, and the routing of samples through trees and jungles."""

import numpy as np

from skexpert._core.simd cimport cloned
from skexpert.trees._pooling cimport (
    BLOCK_SIZE, SpaceView, get_pooling_scratch_size, get_space_view, max_pool_forward, pack_block,
)


cdef cloned _write_responses(const SpaceView* space_view, const float* kernels,
                             Py_ssize_t n_kernels, const float* samples, const Py_ssize_t* rows,
                             Py_ssize_t n, float* workspace, float* out) noexcept nogil:
    """Write the (n, n_kernels) pooled responses of the samples `rows` to `out`."""
    cdef Py_ssize_t lane, k
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t width = space_view.n_views * space_view.n_coefs
    cdef float* responses = workspace + width * BLOCK_SIZE
    while start < n:
        pack_block(samples, rows + start, n - start, width, workspace)
        max_pool_forward(space_view, kernels, n_kernels, workspace,
                         responses + n_kernels * BLOCK_SIZE, responses, NULL)
        for lane in range(min(<Py_ssize_t>BLOCK_SIZE, n - start)):
            for k in range(n_kernels):
                out[(start + lane) * n_kernels + k] = responses[k * BLOCK_SIZE + lane]
        start += BLOCK_SIZE


cdef _allocate_workspace(const SpaceView* space_view, Py_ssize_t n_kernels):
    """Return the scratch array that `_write_responses` needs."""
    cdef Py_ssize_t block_rows = space_view.n_views * space_view.n_coefs + n_kernels
    return np.empty(block_rows * BLOCK_SIZE + get_pooling_scratch_size(space_view), np.float32)


def compute_responses(space, const float[:, :, ::1] kernels, const float[:, :, ::1] samples,
                      const Py_ssize_t[::1] rows):
    """Return the (len(rows), n_kernels) responses, max-pooled over the transformations."""
    cdef SpaceView space_view = get_space_view(space)
    cdef float[::1] workspace = _allocate_workspace(&space_view, kernels.shape[0])
    cdef float[:, ::1] out = np.empty((rows.shape[0], kernels.shape[0]), np.float32)
    if rows.shape[0] and kernels.shape[0]:
        with nogil:
            _write_responses(&space_view, &kernels[0, 0, 0], kernels.shape[0], &samples[0, 0, 0],
                             &rows[0], rows.shape[0], &workspace[0], &out[0, 0])
    return np.asarray(out)


def compute_leaf_average(space, const float[:, :, ::1] kernels, const float[::1] intercepts,
                         const Py_ssize_t[:, ::1] children, const Py_ssize_t[::1] roots,
                         const double[:, ::1] leaves, const float[:, :, ::1] samples):
    """Return the mean over the graphs of the leaf that each sample reaches.

    A node is a split's index, or `~leaf`. Each graph's splits follow its root, parents first.
    """
    cdef SpaceView space_view = get_space_view(space)
    cdef Py_ssize_t n = samples.shape[0], graph, node, child, last_node, count, i, c
    cdef float[::1] workspace = _allocate_workspace(&space_view, 1)
    cdef float[::1] responses = np.empty(n, np.float32)
    cdef double[:, ::1] out = np.zeros((n, leaves.shape[1]))
    # The samples queued at each split, as linked lists.
    cdef Py_ssize_t[::1] list_heads = np.full(kernels.shape[0], -1, np.intp)
    cdef Py_ssize_t[::1] next_samples = np.empty(n, np.intp)
    cdef Py_ssize_t[::1] rows = np.empty(n, np.intp)
    with nogil:
        for graph in range(roots.shape[0]):
            node = last_node = roots[graph]
            count = n
            for i in range(n):
                rows[i] = i
            while True:
                if count and node >= 0:
                    _write_responses(&space_view, &kernels[node, 0, 0], 1, &samples[0, 0, 0],
                                     &rows[0], count, &workspace[0], &responses[0])
                for i in range(count):
                    child = node
                    if node >= 0:
                        child = children[node, <int>(responses[i] + intercepts[node] > 0)]
                    if child < 0:
                        for c in range(leaves.shape[1]):
                            out[rows[i], c] += leaves[~child, c]
                    else:
                        next_samples[rows[i]] = list_heads[child]
                        list_heads[child] = rows[i]
                        last_node = max(last_node, child)
                if node == last_node:
                    break
                node += 1
                count = 0
                i = list_heads[node]
                list_heads[node] = -1
                while i >= 0:
                    rows[count] = i
                    count += 1
                    i = next_samples[i]
    return np.asarray(out) / roots.shape[0]
