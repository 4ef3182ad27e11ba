"""The watershed of a density, and ray casting from its peaks."""

import numpy as np

from libc.math cimport NAN, floor


cdef inline int _find_root(int* parents, int i) noexcept nogil:
    while parents[i] != i:
        parents[i] = parents[parents[i]]
        i = parents[i]
    return i


def flood_basins(
    const float[:, :, ::1] density, const float[:, :, ::1] unsharpened, const Py_ssize_t[::1] order,
    Py_ssize_t start, Py_ssize_t stop, float merge_ratio, float tolerance, float rim_ratio,
    int[:, :, ::1] basins, int[::1] parents, Py_ssize_t[::1] peaks, float[::1] maxima, int n_peaks,
):
    """Assign each voxel the basin of its highest neighbor, and return the new peak count.

    ``order`` holds flat indices by descending density; this call processes ``start`` to ``stop``.
    Peaks are numbered from 1. A peak becomes the child of a higher one if their saddle exceeds
    ``merge_ratio`` times its height minus ``tolerance``. It also does if, in ``unsharpened``, the saddle
    exceeds ``merge_ratio`` times the smaller and ``rim_ratio`` times the larger of the basins'
    ``maxima``, because sharpening creates a ring of peaks on a plateau.
    """
    cdef Py_ssize_t height = density.shape[1], width = density.shape[2], area = height * width
    cdef Py_ssize_t size = area * density.shape[0], i, k, voxel, plane_index, x
    cdef const float* values = &density[0, 0, 0]
    cdef const float* levels = &unsharpened[0, 0, 0]
    cdef int* labels = &basins[0, 0, 0]
    cdef int* parent_pointers = &parents[0]
    cdef Py_ssize_t neighbors[6]
    cdef int n, label, other_root, low
    cdef float highest
    with nogil:
        for i in range(start, stop):
            voxel = order[i]
            plane_index = voxel % area
            x = plane_index % width
            neighbors[0] = voxel - area if voxel >= area else voxel
            neighbors[1] = voxel + area if voxel + area < size else voxel
            neighbors[2] = voxel - width if plane_index >= width else voxel
            neighbors[3] = voxel + width if plane_index + width < area else voxel
            neighbors[4] = voxel - (x > 0)
            neighbors[5] = voxel + (x + 1 < width)
            label, highest = 0, 0
            for k in range(6):
                if labels[neighbors[k]] and (not label or values[neighbors[k]] > highest):
                    label, highest = labels[neighbors[k]], values[neighbors[k]]
            if not label:
                n_peaks += 1
                label = parent_pointers[n_peaks] = n_peaks
                peaks[label] = voxel
            n = _find_root(parent_pointers, label)
            maxima[n] = max(maxima[n], levels[voxel])
            for k in range(6):
                if labels[neighbors[k]] and labels[neighbors[k]] != label:
                    n, other_root = _find_root(parent_pointers, label), _find_root(parent_pointers, labels[neighbors[k]])
                    low = max(n, other_root)
                    if n != other_root and (
                        values[voxel] > merge_ratio * values[peaks[low]] - tolerance
                        or levels[voxel] > merge_ratio * min(maxima[n], maxima[other_root])
                        and levels[voxel] > rim_ratio * max(maxima[n], maxima[other_root])
                    ):
                        parent_pointers[low] = min(n, other_root)
                        maxima[parent_pointers[low]] = max(maxima[n], maxima[other_root])
            labels[voxel] = label
    return n_peaks


def compress_paths(int[::1] parents):
    """Replace each peak's parent by the root of its tree."""
    cdef Py_ssize_t i
    for i in range(parents.shape[0]):
        parents[i] = parents[parents[i]]


cdef inline float _interpolate(const float[:, :, ::1] values, const double* point) noexcept nogil:
    cdef Py_ssize_t low[3]
    cdef Py_ssize_t high[3]
    cdef float fractions[3]
    cdef float total = 0
    cdef double inside
    cdef Py_ssize_t axis, corner, z, y
    for axis in range(3):
        inside = min(max(point[axis], 0), values.shape[axis] - 1)
        low[axis] = <Py_ssize_t>inside
        high[axis] = min(low[axis] + 1, values.shape[axis] - 1)
        fractions[axis] = inside - low[axis]
    for corner in range(4):
        z, y = high[0] if corner & 2 else low[0], high[1] if corner & 1 else low[1]
        total += (
            (fractions[0] if corner & 2 else 1 - fractions[0]) * (fractions[1] if corner & 1 else 1 - fractions[1])
            * ((1 - fractions[2]) * values[z, y, low[2]] + fractions[2] * values[z, y, high[2]])
        )
    return total


def measure_ray_widths(
    const float[:, :, ::1] values, const Py_ssize_t[:, ::1] peaks, const float[::1] levels,
    const float[:, ::1] steps, int max_steps, const int[:, :, ::1] basins, const int[::1] roots,
):
    """Count the steps along rays from each peak down to its level, or to another peak's basin.

    The result has shape (n_peaks, n_rays), and is NaN where a ray leaves the volume first.
    """
    out = np.zeros((peaks.shape[0], steps.shape[0]), np.float32)
    cdef float[:, ::1] widths = out
    cdef Py_ssize_t i, ray, axis
    cdef Py_ssize_t voxel[3]
    cdef double point[3]
    cdef float peak_value, previous, value
    cdef int step, root, basin
    cdef bint outside
    with nogil:
        for i in range(peaks.shape[0]):
            peak_value = values[peaks[i, 0], peaks[i, 1], peaks[i, 2]]
            root = roots[basins[peaks[i, 0], peaks[i, 1], peaks[i, 2]]]
            if not peak_value > levels[i]:
                continue
            for ray in range(steps.shape[0]):
                previous, widths[i, ray] = peak_value, max_steps
                for step in range(1, max_steps + 1):
                    outside = False
                    for axis in range(3):
                        point[axis] = <double>peaks[i, axis] + <double>steps[ray, axis] * step
                        voxel[axis] = <Py_ssize_t>floor(point[axis] + 0.5)
                        outside |= not 0 <= voxel[axis] < values.shape[axis]
                    if outside:
                        widths[i, ray] = NAN
                        break
                    value = _interpolate(values, point)
                    if value < levels[i]:
                        widths[i, ray] = step - (levels[i] - value) / (previous - value)
                        break
                    basin = basins[voxel[0], voxel[1], voxel[2]]
                    if basin and roots[basin] != root:
                        widths[i, ray] = step - 0.5
                        break
                    previous = value
    return out


def sample_ray_minima(
    const float[:, :, ::1] values, const Py_ssize_t[:, ::1] peaks, const float[:, ::1] lengths,
    const float[:, ::1] rays, int n_steps,
):
    """Return the minimum and the last value on rays from each peak, as (2, n_peaks, n_rays).

    A peak's ``lengths`` scale the rays along each axis. A ray that leaves the volume gives NaN.
    """
    out = np.empty((2, peaks.shape[0], rays.shape[0]), np.float32)
    cdef float[:, :, ::1] results = out
    cdef Py_ssize_t i, ray, axis
    cdef double point[3]
    cdef float minimum, value
    cdef int step
    cdef bint outside
    with nogil:
        for i in range(peaks.shape[0]):
            for ray in range(rays.shape[0]):
                minimum = values[peaks[i, 0], peaks[i, 1], peaks[i, 2]]
                for step in range(1, n_steps + 1):
                    outside = False
                    for axis in range(3):
                        point[axis] = lengths[i, axis] * rays[ray, axis] * step / n_steps
                        point[axis] += <double>peaks[i, axis]
                        outside |= not -0.5 <= point[axis] <= values.shape[axis] - 0.5
                    if outside:
                        minimum = value = NAN
                        break
                    value = _interpolate(values, point)
                    minimum = min(minimum, value)
                results[0, i, ray], results[1, i, ray] = minimum, value
    return out
