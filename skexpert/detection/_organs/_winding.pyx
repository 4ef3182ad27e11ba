"""Scanline voxelization of a closed mesh, by winding numbers."""

import numpy as np

from libc.math cimport ceil, floor


def count_crossings(const double[:, :, ::1] triangles, shape):
    """Return int8 of ``shape`` whose running sum along a row is the mesh's winding number.

    ``triangles`` is (n, 3 corners, 3 indices). No row may pass exactly through an edge.
    """
    cdef signed char[:, :, ::1] out = np.zeros(shape, np.int8)
    cdef Py_ssize_t t, z, y, k
    cdef double x
    cdef double weights[3]
    cdef const double* a
    cdef const double* b
    cdef const double* p
    with nogil:
        for t in range(triangles.shape[0]):
            p = &triangles[t, 0, 0]
            for z in range(<Py_ssize_t>max(ceil(min(p[0], p[3], p[6])), 0),
                           <Py_ssize_t>min(floor(max(p[0], p[3], p[6])) + 1, out.shape[0])):
                for y in range(<Py_ssize_t>max(ceil(min(p[1], p[4], p[7])), 0),
                               <Py_ssize_t>min(floor(max(p[1], p[4], p[7])) + 1, out.shape[1])):
                    for k in range(3):
                        a = p + 3 * ((k + 1) % 3)
                        b = p + 3 * ((k + 2) % 3)
                        weights[k] = (a[0] - z) * (b[1] - y) - (a[1] - y) * (b[0] - z)
                    if not (weights[0] * weights[1] > 0 and weights[1] * weights[2] > 0):
                        continue
                    x = weights[0] * p[2] + weights[1] * p[5] + weights[2] * p[8]
                    x = max(ceil(x / (weights[0] + weights[1] + weights[2])), 0)
                    if x < out.shape[2]:
                        out[z, y, <Py_ssize_t>x] += -1 if weights[0] > 0 else 1
    return np.asarray(out)
