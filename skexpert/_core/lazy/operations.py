"""Operations that build lazy arrays from others. Arrays have shape ``(*spatial, n_channels)``."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..typing import Array
from .regions import (
    Halo,
    Region,
    add_halos,
    align_to_grid,
    convert_to_global,
    convert_to_local,
    expand_region,
    get_region_shape,
    split_into_tiles,
    split_region,
)
from .tiling import Dependency, LazyArray, RegionMap, SingleChannelView, WindowCachedArray


class BlockwiseArray(LazyArray):
    """An array whose values depend on the block boundaries, and which therefore has a fixed grid.

    ``compute_block`` computes one cell of the grid of ``block_shape``, and ``inputs`` declare what
    complete cells read. The other parameters are those of `LazyArray`.
    """

    chunk_shape: tuple[int, ...]

    def __init__(
        self,
        compute_block: Callable[[Region], NDArray],
        shape: Sequence[int],
        block_shape: Sequence[int],
        bytes_per_pixel: int,
        dtype: DTypeLike,
        inputs: Sequence[Dependency],
    ) -> None:
        spatial_shape = tuple(shape[:-1])
        chunk_shape = tuple(map(min, block_shape, spatial_shape, strict=True))

        def align_region_map(region_map: RegionMap) -> RegionMap:
            return lambda region: region_map(align_to_grid(region, chunk_shape, spatial_shape))

        super().__init__(
            compute_block,
            shape,
            halo=(0,) * len(spatial_shape),
            bytes_per_pixel=bytes_per_pixel,
            dtype=dtype,
            inputs=[(array, align_region_map(region_map)) for array, region_map in inputs],
            chunk_shape=chunk_shape,
        )

    def _read(self, region: Region) -> NDArray:
        result = np.empty((*get_region_shape(region), self.shape[-1]), self.dtype)
        for tile in self.get_tiles(region):
            block = align_to_grid(tile, self.chunk_shape, self.shape[:-1])
            crop = convert_to_local(tile, block)
            result[convert_to_local(tile, region)] = self._compute(block)[crop]
        return result

    def get_tile_shape(self, region: Region) -> tuple[int, ...]:
        return self.chunk_shape

    def get_tiles(self, region: Region) -> list[Region]:
        return split_region(region, self.chunk_shape)


def cache_array[A: Array](array: A) -> A | WindowCachedArray:
    """Wrap a lazy ``array`` in a `WindowCachedArray`, so that halos do not recompute it."""
    if isinstance(array, LazyArray) and not isinstance(array, WindowCachedArray):
        return WindowCachedArray(array)
    return array


def drop_channel_axis(array: Array) -> Array:
    """Return a view of a ``(*spatial, 1)`` array without its channel axis."""
    return SingleChannelView(array) if isinstance(array, LazyArray) else array[..., 0]


def get_halo(array: Array) -> Halo:
    """Return the radius around a region that computing it reads: 0 unless ``array`` is lazy."""
    return array.halo if isinstance(array, LazyArray) else (0,) * (len(array.shape) - 1)


def get_bytes_per_pixel(array: Array) -> int:
    """Return the peak memory per pixel of reading ``array``."""
    if isinstance(array, LazyArray):
        return array.bytes_per_pixel
    return array.dtype.itemsize * array.shape[-1]


def get_array_tiles(array: Array) -> list[Region]:
    """Return tiles that cover ``array`` and whose reads fit in ``working_memory``."""
    return split_into_tiles(array.shape[:-1], get_halo(array), get_bytes_per_pixel(array))


def derive_lazy_array(
    compute: Callable[[Region], NDArray],
    arrays: Sequence[Array],
    n_channels: int,
    halo: Halo | None = None,
    bytes_per_pixel: int = 0,
    dtype: DTypeLike = np.float32,
) -> LazyArray:
    """Return a lazy array on the grid of ``arrays``, which ``compute`` reads within ``halo``.

    ``halo`` and ``bytes_per_pixel`` describe ``compute`` alone; those of ``arrays`` are added.
    """
    spatial_shape = arrays[0].shape[:-1]
    node_halo = halo or (0,) * len(spatial_shape)
    input_halo = tuple(
        None if None in radii else max(radii) for radii in zip(*map(get_halo, arrays), strict=True)
    )

    def get_input_region(region: Region) -> Region:
        return expand_region(region, node_halo, spatial_shape)[0]

    return LazyArray(
        compute,
        (*spatial_shape, n_channels),
        add_halos(node_halo, input_halo),
        max(map(get_bytes_per_pixel, arrays)) + bytes_per_pixel,
        dtype,
        inputs=[(array, get_input_region) for array in arrays],
    )


def map_overlap(
    function: Callable[[NDArray], NDArray],
    array: Array,
    n_channels: int,
    halo: Halo,
    bytes_per_pixel: int | None = None,
    dtype: DTypeLike = np.float32,
) -> LazyArray:
    """Apply a filter lazily to overlapping tiles.

    ``function`` maps a block ``(*spatial, n_input_channels)`` to ``(*spatial, n_channels)``, and
    treats the block's borders as the image's. It receives each region expanded by ``halo``, which
    is then cropped from its result.
    """

    def compute_region(region: Region) -> NDArray:
        expanded, crop = expand_region(region, halo, array.shape[:-1])
        return function(np.asarray(array[expanded]))[crop]

    bytes_per_pixel = bytes_per_pixel or 2 * np.dtype(dtype).itemsize * n_channels
    return derive_lazy_array(compute_region, [array], n_channels, halo, bytes_per_pixel, dtype)


def read_with_halo(
    array: Array, region: Region, halo: Sequence[int]
) -> tuple[NDArray, list[tuple[int, int]]]:
    """Read ``region`` expanded by ``halo`` and clipped to the image.

    Also return, per spatial axis, the ``(before, after)`` pad widths that were clipped.
    """
    expanded, crop = expand_region(region, tuple(halo), array.shape[:-1])
    block = np.asarray(array[expanded])
    pad_widths = [
        (radius - span.start, radius - (length - span.stop))
        for radius, span, length in zip(halo, crop, block.shape, strict=False)
    ]
    return block, pad_widths


def read_symmetric_padded(array: Array, region: Region, halo: Sequence[int]) -> NDArray:
    """Read ``region`` expanded by ``halo``, with symmetric padding outside the image."""
    block, pad_widths = read_with_halo(array, region, halo)
    return np.pad(block, [*pad_widths, (0, 0)], mode="symmetric")


def crop_array(array: Array, region: Region) -> LazyArray:
    """Return a lazy view of ``region`` of ``array``."""
    return LazyArray(
        lambda local_region: array[convert_to_global(local_region, region)],
        (*get_region_shape(region), array.shape[-1]),
        get_halo(array),
        get_bytes_per_pixel(array),
        array.dtype,
        inputs=[(array, lambda local_region: convert_to_global(local_region, region))],
    )


def concatenate_channels(arrays: Sequence[Array]) -> Array:
    """Concatenate float32 ``arrays`` lazily along the channel axis."""
    if len(arrays) == 1:
        return arrays[0]

    def compute_region(region: Region) -> NDArray:
        return np.concatenate([array[region] for array in arrays], axis=-1, dtype=np.float32)

    n_channels = sum(array.shape[-1] for array in arrays)
    return derive_lazy_array(compute_region, arrays, n_channels, bytes_per_pixel=8 * n_channels)
