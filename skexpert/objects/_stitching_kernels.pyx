"""The passes of stitching over the pixels of a block."""

import numpy as np

from libc.stdint cimport int64_t, uint32_t


def count_fragments(const uint32_t[::1] labels, Py_ssize_t label_count):
    """Return the size and first index of each label up to ``label_count``; 0 for an absent one."""
    size_array = np.zeros(label_count + 1, np.int64)
    first_array = np.zeros(label_count + 1, np.int64)
    cdef int64_t[::1] sizes = size_array
    cdef int64_t[::1] first_indices = first_array
    cdef Py_ssize_t start, stop = 0
    cdef uint32_t label
    with nogil:
        while stop < labels.shape[0]:
            start = stop
            label = labels[start]
            while stop < labels.shape[0] and labels[stop] == label:
                stop += 1
            if sizes[label] == 0:
                first_indices[label] = start
            sizes[label] += stop - start
    return size_array, first_array


def renumber_labels(uint32_t[:, :, :] labels, const uint32_t[::1] lookup):
    """Replace each of ``labels`` by its element of ``lookup``, in place."""
    cdef Py_ssize_t z, y, x
    with nogil:
        for z in range(labels.shape[0]):
            for y in range(labels.shape[1]):
                for x in range(labels.shape[2]):
                    labels[z, y, x] = lookup[labels[z, y, x]]
