"""Local maxima of the entropy of a disk's intensity histogram, as a function of its radius.

Counts and entropies are summed as integers, so every processor finds the same peaks.
"""

import numpy as np

from libc.stdint cimport uint16_t
from libc.stdlib cimport abs
from libc.string cimport memcpy

from skexpert._core.simd cimport cloned

cdef enum:
    N_BINS = 16
    #: A pixel's total weight, divided linearly between the two bins nearest to its value.
    PIXEL_WEIGHT = 8
    MAX_DISKS = 8
    #: The fixed-point scale of entropy terms.
    ENTROPY_SCALE = 1024
    #: The number of adjacent pixels whose histograms are accumulated together.
    RUN_LENGTH = 32


cdef struct Disks:
    Py_ssize_t n
    const Py_ssize_t* offsets  # from the center to each pixel's bins, nearest first
    const Py_ssize_t* areas
    const int* n_log_n  # times ENTROPY_SCALE


cdef cloned _add_four_neighbors(
    const uint16_t* center, const Py_ssize_t* offsets, uint16_t* sums
) noexcept nogil:
    """Add the bins at four ``offsets`` to the histograms of `RUN_LENGTH` adjacent pixels."""
    cdef const uint16_t* a = center + offsets[0]
    cdef const uint16_t* b = center + offsets[1]
    cdef const uint16_t* c = center + offsets[2]
    cdef const uint16_t* d = center + offsets[3]
    cdef Py_ssize_t j
    for j in range(RUN_LENGTH * N_BINS):
        sums[j] += a[j] + b[j] + c[j] + d[j]


cdef inline void _compute_histograms(
    const uint16_t* center, const Disks* disks, uint16_t* counts
) noexcept nogil:
    """Write the disk histograms of `RUN_LENGTH` adjacent pixels, indexed by (disk, pixel, bin)."""
    cdef Py_ssize_t disk, i = 1
    cdef const uint16_t* inner = center
    for disk in range(disks.n):
        memcpy(counts, inner, RUN_LENGTH * N_BINS * sizeof(uint16_t))
        while i < disks.areas[disk]:
            _add_four_neighbors(center, disks.offsets + i, counts)
            i += 4
        inner = counts
        counts += RUN_LENGTH * N_BINS


cdef void _find_row_peaks(
    const uint16_t* center, Py_ssize_t width, const Disks* disks, float* saliency, float* disk_index
) noexcept nogil:
    """Write the maximum saliency and its fractional disk index for ``width`` adjacent pixels."""
    cdef uint16_t[MAX_DISKS][RUN_LENGTH][N_BINS] counts
    cdef double[MAX_DISKS] entropy
    cdef const uint16_t* current
    cdef const uint16_t* previous
    cdef Py_ssize_t x, disk, b
    cdef int total, inner, outer, change
    cdef double rise, fall, value
    for x in range(width):
        if x % RUN_LENGTH == 0:
            _compute_histograms(center + x * N_BINS, disks, &counts[0][0][0])
        for disk in range(disks.n):
            total = disks.n_log_n[disks.areas[disk] * PIXEL_WEIGHT]
            current = counts[disk][x % RUN_LENGTH]
            for b in range(N_BINS):
                total -= disks.n_log_n[current[b]]
            entropy[disk] = <double>total / (disks.areas[disk] * PIXEL_WEIGHT * ENTROPY_SCALE)
        saliency[x] = disk_index[x] = 0
        for disk in range(1, disks.n - 1):
            rise = entropy[disk] - entropy[disk - 1]
            fall = entropy[disk] - entropy[disk + 1]
            if rise > 0 and fall >= 0:
                inner = <int>disks.areas[disk - 1]
                outer = <int>disks.areas[disk]
                change = 0
                current = counts[disk][x % RUN_LENGTH]
                previous = counts[disk - 1][x % RUN_LENGTH]
                for b in range(N_BINS):
                    change += abs(current[b] * inner - previous[b] * outer)
                value = entropy[disk] * change / (PIXEL_WEIGHT * inner * (outer - inner))
                if value > saliency[x]:
                    saliency[x] = <float>value
                    disk_index[x] = <float>(disk + (rise - fall) / (rise + fall) / 2)


def find_entropy_peaks(
    const float[:, ::1] image, const Py_ssize_t[:, ::1] pixel_offsets, const Py_ssize_t[::1] areas,
    float[:, ::1] saliency, float[:, ::1] disk_index,
):
    """Write each pixel's maximum saliency and its fractional disk index; zeros without a peak.

    ``image`` has values from 0 to 1, and is padded by the largest disk's radius. There are at most
    8 disks and 1,000 ``pixel_offsets`` (y, x), of which the first is (0, 0). Disk ``i`` consists of
    the first ``areas[i]`` offsets, where ``areas[i] % 4 == 1``.
    """
    cdef Py_ssize_t y, x, level, halo = (image.shape[0] - saliency.shape[0]) // 2
    cdef Py_ssize_t row_stride = image.shape[1] + RUN_LENGTH  # The last run may overshoot.
    cdef uint16_t[:, :, ::1] bins = np.zeros((image.shape[0], row_stride, N_BINS), np.uint16)
    cdef Py_ssize_t[::1] offsets = np.dot(pixel_offsets, [row_stride * N_BINS, N_BINS])
    counts = np.arange(pixel_offsets.shape[0] * PIXEL_WEIGHT + 1)
    cdef int[::1] n_log_n = np.rint(ENTROPY_SCALE * counts * np.log(counts.clip(1))).astype(np.intc)
    cdef Disks disks = Disks(areas.shape[0], &offsets[0], &areas[0], &n_log_n[0])
    with nogil:
        for y in range(image.shape[0]):
            for x in range(image.shape[1]):
                level = <Py_ssize_t>(
                    <double>min(max(image[y, x], 0), 1) * (N_BINS - 1) * PIXEL_WEIGHT + .5
                )
                bins[y, x, level // PIXEL_WEIGHT] = PIXEL_WEIGHT - level % PIXEL_WEIGHT
                if level % PIXEL_WEIGHT:
                    bins[y, x, level // PIXEL_WEIGHT + 1] = level % PIXEL_WEIGHT
        for y in range(saliency.shape[0]):
            _find_row_peaks(
                &bins[y + halo, halo, 0], disk_index.shape[1], &disks, &saliency[y, 0],
                &disk_index[y, 0],
            )


def suppress_weaker_duplicates(
    const Py_ssize_t[::1] stronger, const Py_ssize_t[::1] weaker, unsigned char[::1] keep_mask
):
    """Clear ``keep_mask[weaker[i]]`` wherever ``keep_mask[stronger[i]]`` is set.

    ``stronger`` must be in ascending order.
    """
    cdef Py_ssize_t i
    for i in range(stronger.shape[0]):
        if keep_mask[stronger[i]]:
            keep_mask[weaker[i]] = 0
