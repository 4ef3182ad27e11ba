"""Kernels of the minimum cut on a pixel grid.

``excess[p]`` is the decrease in cost if pixel ``p`` joins the source side. With
``q = p + strides[axis]``, ``residual[axis, 0, p]`` is the cost of having ``p`` on the source side
and ``q`` off it, and ``residual[axis, 1, p]`` that of the reverse. Both are zero where ``q`` is not
a neighbor of ``p``, so flat indices need no boundary test. An edge is active if either is positive.

Pushing flow along an edge changes the cost of every cut by the same amount.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t, uint8_t

from ..._core.simd cimport cloned

import numpy as np

ctypedef fused capacity:
    int32_t
    int64_t

cdef enum:
    IN_BAND = 1
    VISITED = 2


def diffuse_excess(capacity[::1] excess, capacity[:, :, ::1] residual,
                   const Py_ssize_t[::1] strides, Py_ssize_t start, Py_ssize_t depth,
                   Py_ssize_t height, Py_ssize_t width, int n_sweeps):
    """Push flow to equalize the excess in the region whose first flat index is ``start``."""
    cdef Py_ssize_t z, y, p
    cdef Py_ssize_t n = excess.shape[0]
    cdef Py_ssize_t last = strides.shape[0] - 1
    cdef Py_ssize_t row_stride = strides[last - 1]
    cdef Py_ssize_t plane_stride = strides[0]
    cdef capacity* pixel
    cdef capacity* along_x = &residual[last, 0, 0]
    cdef capacity* along_y = &residual[last - 1, 0, 0]
    cdef capacity* along_z = &residual[0, 0, 0]
    with nogil:
        for _ in range(n_sweeps):
            for z in range(depth):
                for y in range(height):
                    p = start + z * plane_stride + y * row_stride
                    pixel = &excess[p]
                    _push_within_row(pixel, along_x + p, along_x + n + p, width)
                    if y + 1 < height:
                        _push_between_rows(pixel, pixel + row_stride, along_y + p,
                                           along_y + n + p, width)
                    if z + 1 < depth:
                        _push_between_rows(pixel, pixel + plane_stride, along_z + p,
                                           along_z + n + p, width)


cdef inline void _push_flow(capacity* first, capacity* second, capacity* forward,
                            capacity* backward) noexcept nogil:
    cdef capacity a = first[0], b = second[0]
    cdef capacity forward_capacity = forward[0], backward_capacity = backward[0]
    # Half the difference would equalize the pair; over-relaxation spreads the excess faster.
    cdef capacity flow = (a - b) - ((a - b) >> 3)
    flow = max(min(flow, forward_capacity), -backward_capacity)
    first[0] = a - flow
    second[0] = b + flow
    forward[0] = forward_capacity - flow
    backward[0] = backward_capacity + flow


cdef cloned _push_between_rows(capacity* first, capacity* second, capacity* forward,
                               capacity* backward, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t x
    for x in range(n):
        _push_flow(first + x, second + x, forward + x, backward + x)


cdef cloned _push_within_row(capacity* excess, capacity* forward, capacity* backward,
                             Py_ssize_t n) noexcept nogil:
    # Even edges, then odd ones. Whole vectors are read and written, with no flow on the others.
    cdef capacity flows[257]
    cdef capacity flow
    cdef Py_ssize_t start = 0, count
    cdef int x, parity
    flows[0] = 0
    while start < n - 1:
        count = min(n - 1 - start, 256)
        for parity in range(2):
            for x in range(count):
                flow = excess[start + x] - excess[start + x + 1]
                flow = max(min(flow - (flow >> 3), forward[start + x]), -backward[start + x])
                flow &= -((x ^ parity ^ 1) & 1)
                flows[x + 1] = flow
                forward[start + x] -= flow
                backward[start + x] += flow
            for x in range(count):
                excess[start + x] += flows[x] - flows[x + 1]
            excess[start + count] += flows[count]
        start += count


def mark_conflicts(const uint8_t[::1] is_source, const uint8_t[::1] band,
                   const capacity[:, :, ::1] residual, const Py_ssize_t[::1] strides,
                   Py_ssize_t start, uint8_t[::1] out):
    """Set ``out[p - start]`` if a forward edge of ``p`` is a conflict outside the band."""
    cdef Py_ssize_t axis, q, count
    with nogil:
        for axis in range(strides.shape[0]):
            q = start + strides[axis]
            count = min(out.shape[0], is_source.shape[0] - q)
            if count > 0:
                _mark_axis_conflicts(&is_source[start], &band[start], &residual[axis, 0, start],
                                     &residual[axis, 1, start], strides[axis], &out[0], count)


cdef cloned _mark_axis_conflicts(const uint8_t* is_source, const uint8_t* band,
                                 const capacity* forward, const capacity* backward,
                                 Py_ssize_t stride, uint8_t* out, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t p
    cdef uint8_t is_conflict
    for p in range(n):
        is_conflict = (is_source[p] & ~is_source[p + stride] & (forward[p] > 0)
                       | ~is_source[p] & is_source[p + stride] & (backward[p] > 0))
        out[p] |= is_conflict & ~(band[p] & band[p + stride])


def widen_band(uint8_t[::1] band, const capacity[:, :, ::1] residual,
               const Py_ssize_t[::1] strides, const Py_ssize_t[::1] seeds, Py_ssize_t radius,
               Py_ssize_t[::1] queue):
    """Add to the band every pixel within ``radius`` active edges of the distinct ``seeds``."""
    cdef Py_ssize_t i, head = 0, tail = seeds.shape[0], layer_end
    for i in range(tail):
        queue[i] = seeds[i]
        band[seeds[i]] |= VISITED
    while radius > 0 and head < tail:
        layer_end = tail
        for i in range(head, layer_end):
            tail = _enqueue_neighbors(&band[0], &residual[0, 0, 0], band.shape[0], &strides[0],
                                      strides.shape[0], &queue[0], i, tail, 0)
        head = layer_end
        radius -= 1
    for i in range(tail):
        band[queue[i]] = IN_BAND


def list_components(uint8_t[::1] band, const capacity[:, :, ::1] residual,
                    const Py_ssize_t[::1] strides, const Py_ssize_t[::1] seeds,
                    Py_ssize_t[::1] queue):
    """Write the band's components that hold a seed to ``queue``; return where each ends."""
    cdef Py_ssize_t i, head = 0, tail = 0, count = 0
    cdef Py_ssize_t[::1] ends = np.empty(seeds.shape[0], np.intp)
    for i in range(seeds.shape[0]):
        if band[seeds[i]] & VISITED:
            continue
        band[seeds[i]] |= VISITED
        queue[tail] = seeds[i]
        tail += 1
        while head < tail:
            tail = _enqueue_neighbors(&band[0], &residual[0, 0, 0], band.shape[0], &strides[0],
                                      strides.shape[0], &queue[0], head, tail, IN_BAND)
            head += 1
        ends[count] = tail
        count += 1
    for i in range(tail):
        band[queue[i]] = IN_BAND
    return np.asarray(ends[:count])


cdef inline Py_ssize_t _enqueue_neighbors(uint8_t* band, const capacity* residual, Py_ssize_t n,
                                          const Py_ssize_t* strides, Py_ssize_t ndim,
                                          Py_ssize_t* queue, Py_ssize_t head, Py_ssize_t tail,
                                          uint8_t required) except -1:
    """Queue the unvisited neighbors of ``queue[head]`` that have the ``required`` flags."""
    cdef Py_ssize_t axis, direction, q, edge, p = queue[head]
    if head & 0xFFFF == 0:
        PyErr_CheckSignals()
    for axis in range(ndim):
        for direction in range(2):
            q = p - strides[axis] if direction else p + strides[axis]
            if q < 0 or q >= n or band[q] & (VISITED | required) != required:
                continue
            edge = 2 * axis * n + min(p, q)
            if residual[edge] | residual[edge + n]:
                band[q] |= VISITED
                queue[tail] = q
                tail += 1
    return tail
