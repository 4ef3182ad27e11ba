"""Lazy, multithreaded evaluation of a list of filters on an image."""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from .._core.lazy.operations import get_bytes_per_pixel, get_halo
from .._core.lazy.regions import (
    Halo,
    Region,
    add_halos,
    convert_to_global,
    expand_region,
    get_region_shape,
    split_shape_evenly,
)
from .._core.lazy.tiling import LazyArray
from .._core.runtime.opencv import limit_opencv_threads
from .._core.runtime.threads import map_in_threads
from .._core.typing import Array
from ._filter_types import FilterBlock, LocalFilter, SectionFilter, pad_to_3d

#: The maximum bytes of a filter's temporary arrays, per input pixel.
_SCRATCH_BYTES_PER_PIXEL = 24
#: The maximum block shape by number of filtered axes. The 2-D block fits in the CPU cache.
_MAX_BLOCK_SHAPES = {2: (1, 128, 1024), 3: (64, 512, 512)}
#: Tiles may split a section of more pixels than this, even if there is a `SectionFilter`.
_LARGE_SECTION_PIXELS = 2**19
#: The number of values that one call of `cv2.transpose` copies.
_VALUES_PER_TRANSPOSE = 2**18


#: A filter's ``compute_features``, with its input and output.
type _FilterTask = tuple[Callable[..., None], FilterBlock | NDArray, NDArray]


def apply_filters(
    filters: Sequence[LocalFilter | SectionFilter], source: Array, get_n_threads: Callable[[], int]
) -> LazyArray:
    """Return each filter's features for each channel of ``source``, as a lazy array.

    ``source`` has shape ``(*spatial, n_channels)``. Within a channel, the features of each
    `SectionFilter` follow those of all `LocalFilter` objects.
    """
    bank = _FilterBank(filters, source, get_n_threads)
    bytes_per_pixel = get_bytes_per_pixel(source) + 8 * bank.n_features + _SCRATCH_BYTES_PER_PIXEL
    halo = add_halos(bank.halo[-bank.ndim :], get_halo(source))
    shape = source.shape[:-1]
    input_halo = (bank.local_halo[0], None, None) if bank.section_filters else bank.local_halo
    section_bytes = 4 * bank.n_section_features * math.prod(source.shape[-3:])
    return LazyArray(
        bank.read,
        (*shape, bank.n_features),
        halo,
        bytes_per_pixel,
        inputs=[(source, lambda region: expand_region(region, input_halo[-bank.ndim :], shape)[0])],
        chunk_shape=(1, *shape[-2:])[-bank.ndim :] if bank.section_filters else None,
        reserved_bytes=bank.cache_depth * section_bytes if bank.caches_sections else 0,
    )


class _FilterBank:
    """Computes the features of regions. Internally, a 2-D image is a stack of one section."""

    def __init__(
        self,
        filters: Sequence[LocalFilter | SectionFilter],
        source: Array,
        get_n_threads: Callable[[], int],
    ) -> None:
        self.source = source
        self.get_n_threads = get_n_threads
        self.ndim = len(source.shape) - 1
        self.shape = pad_to_3d(source.shape[:-1], 1)
        self.local_filters = [filter_ for filter_ in filters if isinstance(filter_, LocalFilter)]
        self.section_filters = [
            filter_ for filter_ in filters if isinstance(filter_, SectionFilter)
        ]
        counts = [len(filter_.names) for filter_ in self.local_filters + self.section_filters]
        self.feature_offsets = np.cumsum([0, *counts]).tolist()
        self.n_features = source.shape[-1] * self.feature_offsets[-1]
        self.n_section_features = (
            self.feature_offsets[-1] - self.feature_offsets[len(self.local_filters)]
        )
        halos = [pad_to_3d(filter_.halo) for filter_ in self.local_filters]
        self.local_halo = tuple(map(max, zip((0, 0, 0), *halos, strict=True)))
        # Either each tile covers complete sections, or the section features are cached for the
        # adjacent tiles. For large sections, choose the option that needs less memory.
        self.cache_depth = min(max(self.local_halo[0], 1), self.shape[0])
        is_large = math.prod(self.shape[1:]) > _LARGE_SECTION_PIXELS
        self.caches_sections = (
            is_large and self.cache_depth * self.n_section_features <= 2 * self.feature_offsets[-1]
        )
        self.section_cache: dict[int, NDArray] = {}
        self.halo: Halo = (
            (self.local_halo[0], None, None)
            if self.section_filters and not self.caches_sections
            else self.local_halo
        )

    def read(self, region: Region) -> NDArray:
        """Return the features in ``region``, of shape ``(*region_shape, n_features)``."""
        shape = get_region_shape(region)
        region = (slice(0, 1), *region)[-3:]
        out = np.empty((*get_region_shape(region), self.n_features), np.float32)
        expanded, crop = expand_region(region, self.local_halo, self.shape)
        n_axes = max((len(filter_.halo) for filter_ in self.local_filters), default=2)
        blocks = split_shape_evenly(get_region_shape(region), _MAX_BLOCK_SHAPES[n_axes])
        n_threads = self.get_n_threads()
        n_block_threads = 1 if len(blocks) < n_threads else n_threads
        n_filter_threads = n_threads // n_block_threads

        def compute_block(block_region: Region) -> None:
            planes = self._compute_local_features(
                channels, convert_to_global(block_region, crop), n_filter_threads
            )
            if self.section_filters:
                section_span, rows, columns = convert_to_global(block_region, region)
                for i, z in enumerate(range(section_span.start, section_span.stop)):
                    planes[:, -self.n_section_features :, i] = sections[z][..., rows, columns]
            _interleave_planes(
                planes.reshape(-1, *get_region_shape(block_region)),
                out[block_region],
                n_filter_threads,
            )

        with limit_opencv_threads(1):
            sections = self._compute_section_features(region[0]) if self.section_filters else {}
            channels = self._read_channels(expanded)
            map_in_threads(compute_block, blocks, n_block_threads)
        return out.reshape(*shape, self.n_features)

    def _read_channels(self, region: Region) -> NDArray:
        """Return the source in ``region``, of shape (n_channels, depth, height, width)."""
        block = np.asarray(self.source[region[-self.ndim :]]).reshape(*get_region_shape(region), -1)
        return np.ascontiguousarray(np.moveaxis(block, -1, 0))

    def _compute_local_features(self, channels: NDArray, region: Region, n_threads: int) -> NDArray:
        """Return an array of shape ``(n_channels, n_features, *region_shape)``.

        Only the local filters' features are initialized.
        """
        planes = np.empty(
            (len(channels), self.feature_offsets[-1], *get_region_shape(region)), np.float32
        )
        tasks: list[_FilterTask] = [
            (
                filter_.compute_features,
                FilterBlock(data, convert_to_global(block_region, region)),
                features[start : start + len(filter_.names), *block_region],
            )
            for filter_, start in zip(self.local_filters, self.feature_offsets, strict=False)
            for block_region in split_shape_evenly(
                get_region_shape(region), _MAX_BLOCK_SHAPES[len(filter_.halo)]
            )
            for data, features in zip(channels, planes, strict=True)
        ]
        _run_filter_tasks(tasks, n_threads)
        return planes

    def _compute_section_features(self, section_span: slice) -> dict[int, NDArray]:
        """Return the section features for each section index in ``section_span``.

        Each array has shape (n_channels, n_section_features, height, width).
        """
        section_indices = range(section_span.start, section_span.stop)
        sections = {
            z: features for z, features in self.section_cache.items() if z in section_indices
        }
        self.section_cache = {}
        tasks: list[_FilterTask] = []
        ends = np.cumsum([len(filter_.names) for filter_ in self.section_filters])
        for z in sorted(set(section_indices) - set(sections)):
            channels = self._read_channels(
                (slice(z, z + 1), *(slice(0, n) for n in self.shape[1:]))
            )
            sections[z] = np.empty(
                (len(channels), self.n_section_features, *self.shape[1:]), np.float32
            )
            for data, features in zip(channels, sections[z], strict=True):
                outputs = np.split(features, ends[:-1])
                tasks += [
                    (filter_.compute_features, data[0], output)
                    for filter_, output in zip(self.section_filters, outputs, strict=True)
                ]
        _run_filter_tasks(tasks, self.get_n_threads())
        if self.caches_sections:
            self.section_cache = sections
        return sections


def _run_filter_tasks(tasks: list[_FilterTask], n_threads: int) -> None:
    """Run ``tasks`` in reverse order, so that the most expensive filters start first."""
    map_in_threads(lambda task: task[0](*task[1:]), tasks[::-1], n_threads)


def _interleave_planes(planes: NDArray, out: NDArray, n_threads: int) -> None:
    """Copy ``planes`` (n, depth, height, width) to ``out`` (depth, height, width, n)."""
    n_rows = max(_VALUES_PER_TRANSPOSE // out[0, 0].size, 1) if out[0].flags.c_contiguous else 1

    def copy_rows(rows: Region) -> None:
        target = out[rows].reshape(-1, len(planes))
        cv2.transpose(planes[:, *rows].reshape(len(planes), -1), dst=target)

    map_in_threads(copy_rows, split_shape_evenly(out.shape[:2], (1, n_rows)), n_threads)
