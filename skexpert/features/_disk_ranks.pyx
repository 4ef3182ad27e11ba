"""Exact order statistics in a sliding disk, without a histogram.

A tile's pixels are ranked once, and their coordinates are stored in rank order, in groups of 64.
Each column stores the group of its last result (the pivot) and the number of disk pixels that rank
below it. Moving down a row updates that count by comparisons along the disk's boundary, vectorized
across columns. The next result is then in a nearby group, whose members are tested for inclusion in
the disk by their coordinates. The idea is from Weiss, "Fast isotropic median filtering" (2025).
"""

import numpy as np

from libc.limits cimport INT_MAX
from libc.stdint cimport int16_t, uint8_t, uint16_t, uint64_t
from libc.string cimport memcpy, memset

from skexpert._core.simd cimport cloned

cdef enum:
    GROUP_SIZE = 64  # ranks per group
    RUN_LENGTH = 32  # columns whose counts stay in registers together
    MAX_16_BIT_OFFSET = 181  # up to this distance per axis, a squared distance fits 16 bits
    DIGIT_BITS = 12  # the maximum digit width of the radix sort

cdef uint64_t BYTE_ONES = 0x0101010101010101ULL
# NTH_BIT[byte][n] is the position of the n-th lowest set bit of byte, counting from 0.
cdef uint8_t NTH_BIT[256][8]
for _byte in range(256):
    for _n, _bit in enumerate([b for b in range(8) if _byte >> b & 1]):
        NTH_BIT[_byte][_n] = _bit


cdef struct Tile:
    int* ranks  # at the first output pixel; INT_MAX where there is no pixel
    Py_ssize_t stride, height, width
    int16_t* rows  # by `_get_storage_index` of the rank, relative to the first output pixel
    int16_t* columns
    uint64_t* pixels  # by rank: key, row and column in 32, 16 and 16 bits
    const int* half_heights  # of the disk's columns, from -radius_x to radius_x; then -1
    int radius_x, squared_radius
    bint fits_16_bits  # whether squared distances fit in 16 bits


cdef struct Membership:
    uint64_t bits  # one per rank of a group
    uint64_t counts  # per byte of bits, the cumulative population count


cdef inline Py_ssize_t _get_storage_index(Py_ssize_t rank) noexcept nogil:
    """Return the storage index of ``rank``.

    Each group is transposed as 8 x 8, so that its byte flags pack into bits one word at a time.
    """
    return rank & ~63 | (rank & 7) << 3 | rank >> 3 & 7


cdef inline Membership _find_members(const Tile* tile, int first, int y, int x) noexcept nogil:
    """Return which ranks of a group are in the disk around (y, x). Assumes little-endian words."""
    cdef const int16_t* rows = tile.rows + first
    cdef const int16_t* columns = tile.columns + first
    cdef uint8_t flags[GROUP_SIZE]
    cdef uint64_t word
    cdef Membership members = Membership(0, 0)
    cdef int16_t dy, dx
    cdef uint16_t limit = min(tile.squared_radius, 65535)
    cdef Py_ssize_t i
    if tile.fits_16_bits:
        for i in range(GROUP_SIZE):
            dy = rows[i] - y
            dx = columns[i] - x
            flags[i] = <uint16_t>(dy * dy + dx * dx) <= limit
    else:
        for i in range(GROUP_SIZE):
            dy = rows[i] - y
            dx = columns[i] - x
            flags[i] = dy * dy + dx * dx <= tile.squared_radius
    for i in range(8):
        memcpy(&word, flags + 8 * i, 8)
        members.bits |= word << i
        members.counts += word
    members.counts *= BYTE_ONES
    return members


cdef inline int _select_rank(
    const Tile* tile, int y, int x, int k, int* pivot, int* n_below
) noexcept nogil:
    """Return the ``k``-th lowest rank in the disk around (y, x), and update ``pivot``."""
    cdef int first = pivot[0]
    cdef int count = n_below[0]
    cdef int shift
    cdef uint64_t skipped_bytes
    cdef Membership members
    if count > k:
        while True:
            first -= GROUP_SIZE
            members = _find_members(tile, first, y, x)
            count -= <int>(members.counts >> 56)
            if count <= k:
                break
    else:
        while True:
            members = _find_members(tile, first, y, x)
            if count + <int>(members.counts >> 56) > k:
                break
            count += <int>(members.counts >> 56)
            first += GROUP_SIZE
    pivot[0] = first
    n_below[0] = count
    k -= count
    skipped_bytes = (<uint64_t>(k + 128) * BYTE_ONES - members.counts) >> 7 & BYTE_ONES
    shift = 8 * <int>(skipped_bytes * BYTE_ONES >> 56)
    k -= <int>(members.counts << 8 >> shift & 255)
    return first + shift + NTH_BIT[members.bits >> shift & 255][k]


cdef inline int _count_below(const Tile* tile, Py_ssize_t x, int pivot) noexcept nogil:
    """Count the ranks below ``pivot`` in the disk around column ``x`` of the first row."""
    cdef int dx, dy, count = 0
    for dx in range(-tile.radius_x, tile.radius_x + 1):
        for dy in range(-tile.half_heights[dx], tile.half_heights[dx] + 1):
            count += tile.ranks[dy * tile.stride + x + dx] < pivot
    return count


cdef inline int _compute_column_delta(const Tile* tile, Py_ssize_t x, int pivot) noexcept nogil:
    """Return how `_count_below` changes from ``x - 1`` to ``x``."""
    cdef int half_width = 0
    cdef int change = 0
    cdef int dy, is_upper
    cdef const int* row
    for dy in range(tile.half_heights[0], -1, -1):
        while half_width < tile.radius_x and tile.half_heights[half_width + 1] >= dy:
            half_width += 1
        for is_upper in range(1 + (dy > 0)):
            row = tile.ranks + (1 - 2 * is_upper) * dy * tile.stride + x
            change += (row[half_width] < pivot) - (row[-half_width - 1] < pivot)
    return change


cdef inline void _update_row_counts(
    const Tile* tile, Py_ssize_t y, const int* pivots, int* n_below
) noexcept nogil:
    """Update every column's count from row ``y - 1`` to row ``y``."""
    cdef int change[RUN_LENGTH]
    cdef const int* entering
    cdef const int* leaving
    cdef Py_ssize_t run, dx, i, x
    for run in range((tile.width + RUN_LENGTH - 1) // RUN_LENGTH):
        x = run * RUN_LENGTH
        for i in range(RUN_LENGTH):
            change[i] = n_below[x + i]
        # As a counted loop, GCC would unroll-and-jam this and vectorize neither loop.
        dx = -tile.radius_x
        while tile.half_heights[dx] >= 0:
            entering = tile.ranks + (y + tile.half_heights[dx]) * tile.stride + x + dx
            leaving = tile.ranks + (y - tile.half_heights[dx] - 1) * tile.stride + x + dx
            for i in range(RUN_LENGTH):
                change[i] += (entering[i] < pivots[x + i]) - (leaving[i] < pivots[x + i])
            dx += 1
        for i in range(RUN_LENGTH):
            n_below[x + i] = change[i]


cdef cloned _count_pixels(const Tile* tile, int* pivots, int* counts, int* out) noexcept nogil:
    """Write the number of valid pixels in the disk around each pixel of ``tile``."""
    cdef Py_ssize_t y, x
    counts[0] = _count_below(tile, 0, INT_MAX)
    for x in range(tile.width):
        pivots[x] = INT_MAX
        if x:
            counts[x] = counts[x - 1] + _compute_column_delta(tile, x, INT_MAX)
    for y in range(tile.height):
        if y:
            _update_row_counts(tile, y, pivots, counts)
        for x in range(tile.width):
            out[y * tile.width + x] = counts[x]


cdef cloned _compute_tile_percentile(
    const Tile* tile, const int* sizes, double q, int* pivots, int* n_below, int* out,
    Py_ssize_t out_stride,
) noexcept nogil:
    """Write the key at percentile ``q`` of each pixel's disk, or -1 if the disk is empty."""
    cdef int previous_size = 0
    cdef int k = 0
    cdef int y, x, size, rank
    pivots[0] = n_below[0] = 0
    for y in range(tile.height):
        if y:
            _update_row_counts(tile, y, pivots, n_below)
        for x in range(tile.width):
            if x and not y:
                pivots[x] = pivots[x - 1]
                n_below[x] = n_below[x - 1] + _compute_column_delta(tile, x, pivots[x])
            size = sizes[y * tile.width + x]
            if size != previous_size:
                previous_size = size
                k = min(<int>(size * q / 100), size - 1)
            if size:
                rank = _select_rank(tile, y, x, k, &pivots[x], &n_below[x])
                out[y * out_stride + x] = tile.pixels[rank] >> 32
            else:
                out[y * out_stride + x] = -1


cdef Py_ssize_t _rank_pixels(
    Tile* tile, const int[:, ::1] keys, Py_ssize_t top, Py_ssize_t left, uint64_t* pixels,
    uint64_t* scratch,
) noexcept nogil:
    """Radix-sort the valid pixels of ``tile`` and its halo by key, and return their number.

    Fills the tile's ``ranks``, ``rows``, ``columns`` and ``pixels``.
    """
    cdef Py_ssize_t radius_y = tile.half_heights[0]
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t y, x, i, origin_y, origin_x
    cdef int low = INT_MAX
    cdef int high = 0
    cdef int bits = 1
    cdef int key, n_passes, digit, shift, total
    cdef int starts[1 << DIGIT_BITS]
    cdef uint64_t offset, mask
    origin_y = top - radius_y
    origin_x = left - tile.radius_x
    for y in range(max(origin_y, 0), min(top + tile.height + radius_y, keys.shape[0])):
        for x in range(max(origin_x, 0), min(left + tile.width + tile.radius_x, keys.shape[1])):
            key = keys[y, x]
            if key >= 0:
                pixels[count] = (
                    <uint64_t>key << 32 | <uint64_t>((y - origin_y) << 16 | x - origin_x)
                )
                count += 1
                low = min(low, key)
                high = max(high, key)
    while count and (high - low) >> bits:
        bits += 1
    n_passes = (bits + DIGIT_BITS - 1) // DIGIT_BITS
    bits = (bits + n_passes - 1) // n_passes
    offset = <uint64_t>low << 32
    mask = (1 << bits) - 1
    for digit in range(n_passes):
        shift = 32 + digit * bits
        total = 0
        memset(starts, 0, sizeof(int) << bits)
        for i in range(count):
            starts[(pixels[i] - offset) >> shift & mask] += 1
        for i in range(1 << bits):
            starts[i], total = total, total + starts[i]
        for i in range(count):
            key = (pixels[i] - offset) >> shift & mask
            scratch[starts[key]] = pixels[i]
            starts[key] += 1
        pixels, scratch = scratch, pixels
    tile.pixels = pixels
    for i in range(count):
        y = <int>(pixels[i] >> 16 & 65535) - radius_y
        x = <int>(pixels[i] & 65535) - tile.radius_x
        tile.rows[_get_storage_index(i)] = y
        tile.columns[_get_storage_index(i)] = x
        tile.ranks[y * tile.stride + x] = i
    return count


def compute_disk_percentiles(
    const int[:, ::1] keys, Py_ssize_t top, Py_ssize_t left, Py_ssize_t tile_size,
    const int[::1] half_heights, int squared_radius, const double[::1] q, int[:, :, ::1] out,
):
    """Write percentiles ``q`` of the nonnegative ``keys`` in each disk, or -1 if there are none.

    ``out`` starts at (top, left) in ``keys``, and is computed in tiles of at most ``tile_size``
    pixels per axis.
    """
    cdef Py_ssize_t radius_x = half_heights.shape[0] // 2
    cdef Py_ssize_t radius_y = half_heights[radius_x]
    cdef Py_ssize_t stride = tile_size + 2 * radius_x + RUN_LENGTH
    cdef Py_ssize_t size = (tile_size + 2 * radius_y) * stride
    cdef Py_ssize_t n_tiles_y = (out.shape[1] + tile_size - 1) // tile_size
    cdef Py_ssize_t n_tiles_x = (out.shape[2] + tile_size - 1) // tile_size
    cdef Py_ssize_t index, i, pixel_count, y, x
    cdef int[::1] ranks = np.empty(size, np.intc)
    cdef uint64_t[:, ::1] pixels = np.empty((2, size), np.uint64)
    # Stale coordinates after the last rank are harmless: every search ends before them.
    cdef int16_t[:, ::1] coordinates = np.zeros((2, size + GROUP_SIZE), np.int16)
    cdef int[:, ::1] state = np.zeros((2, tile_size + RUN_LENGTH), np.intc)
    cdef int[::1] sizes = np.empty(tile_size * tile_size, np.intc)
    cdef int[::1] heights = np.append(half_heights, np.intc(-1))
    cdef int area = 2 * np.sum(half_heights) + half_heights.shape[0]
    cdef Tile tile = Tile(
        &ranks[radius_y * stride + radius_x], stride, 0, 0, &coordinates[0, 0], &coordinates[1, 0],
        NULL, &heights[radius_x], radius_x, squared_radius,
        tile_size + max(radius_x, radius_y) <= MAX_16_BIT_OFFSET,
    )
    with nogil:
        for index in range(n_tiles_y * n_tiles_x):
            y = index // n_tiles_x * out.shape[1] // n_tiles_y
            x = index % n_tiles_x * out.shape[2] // n_tiles_x
            tile.height = (index // n_tiles_x + 1) * out.shape[1] // n_tiles_y - y
            tile.width = (index % n_tiles_x + 1) * out.shape[2] // n_tiles_x - x
            for i in range(size):
                ranks[i] = INT_MAX
            pixel_count = _rank_pixels(&tile, keys, top + y, left + x, &pixels[0, 0], &pixels[1, 0])
            if pixel_count == (tile.height + 2 * radius_y) * (tile.width + 2 * radius_x):
                for i in range(sizes.shape[0]):
                    sizes[i] = area
            else:
                _count_pixels(&tile, &state[0, 0], &state[1, 0], &sizes[0])
            for i in range(q.shape[0]):
                _compute_tile_percentile(
                    &tile, &sizes[0], q[i], &state[0, 0], &state[1, 0], &out[i, y, x], out.shape[2]
                )
