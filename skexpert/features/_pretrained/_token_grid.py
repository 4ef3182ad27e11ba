"""A backbone's tokens as a lazy array, computed in fixed overlapping windows of each section."""

import hashlib
import math
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.lazy.operations import BlockwiseArray, get_bytes_per_pixel
from ..._core.lazy.regions import (
    Region,
    compute_even_cell_shape,
    divide_rounding_up,
    expand_region,
    get_region_shape,
)
from ..._core.runtime.threads import raise_if_cancelled
from ..._core.typing import Array
from ._token_cache import TOKEN_CACHE, get_cache_capacity
from ._weights import load_backbone

#: The maximum side length of a window without its halo, in tokens: DINOv2's 518 pixels.
_MAX_WINDOW_TOKENS = 37
#: The context around a window whose tokens are discarded, in tokens.
_WINDOW_HALO_TOKENS = 2
#: The peak memory of a backbone's activations, relative to the size of its output.
_ACTIVATION_MEMORY_FACTOR = 32
_RGB_CHANNEL_COUNT = 3


class TokenSpec(NamedTuple):
    """What determines the tokens of an image. Unlike a backbone, it is cheap to pickle."""

    model: str | os.PathLike
    checksum: str
    #: The width of one token's cell, in the image's pixels.
    stride: int


def split_channels(pixels: NDArray) -> list[NDArray]:
    """Split the last axis into backbone inputs: one RGB image, or a gray image per channel."""
    n_channels = pixels.shape[-1]
    return np.split(pixels, count_channel_groups(n_channels), axis=-1)


def count_channel_groups(n_channels: int) -> int:
    """Return the number of backbone inputs that an image with ``n_channels`` gives."""
    return 1 if n_channels == _RGB_CHANNEL_COUNT else n_channels


def build_token_grid(
    array: Array, spec: TokenSpec, n_features: int, get_thread_count: Callable[[], int]
) -> BlockwiseArray:
    """Return the lazy tokens of a normalized ``array``: one per cell of ``spec.stride`` pixels.

    The windows depend only on the shape of ``array``, since a token depends on its entire window.
    """
    shape = array.shape[:-1]
    section_axis_count = len(shape) - 2
    strides = (1,) * section_axis_count + (spec.stride,) * 2
    halo = (0,) * section_axis_count + (_WINDOW_HALO_TOKENS,) * 2
    grid_shape = tuple(map(divide_rounding_up, shape, strides, strict=True))
    max_block_shape = (1,) * section_axis_count + (_MAX_WINDOW_TOKENS,) * 2

    def get_input_region(block: Region) -> Region:
        window, _ = expand_region(block, halo, grid_shape)
        return tuple(
            slice(span.start * stride, min(span.stop * stride, length))
            for span, stride, length in zip(window, strides, shape, strict=True)
        )

    def compute_block(block: Region) -> NDArray:
        window, crop = expand_region(block, halo, grid_shape)
        pixels = np.asarray(array[get_input_region(block)])
        section = pixels.reshape(pixels.shape[section_axis_count:])
        tokens = [
            _compute_cached_tokens(group, spec, get_thread_count())
            for group in split_channels(section)
        ]
        return np.concatenate(tokens, axis=-1).reshape(*get_region_shape(window), -1)[crop]

    input_bytes = math.prod(strides) * get_bytes_per_pixel(array)
    grid = BlockwiseArray(
        compute_block,
        (*grid_shape, n_features),
        compute_even_cell_shape(grid_shape, max_block_shape),
        input_bytes + _ACTIVATION_MEMORY_FACTOR * np.float32().itemsize * n_features,
        np.float32,
        [(array, get_input_region)],
    )
    grid.reserved_bytes = get_cache_capacity()
    return grid


def _compute_cached_tokens(pixels: NDArray, spec: TokenSpec, n_threads: int) -> NDArray:
    """Return the tokens of one window, after padding it symmetrically to complete cells."""
    raise_if_cancelled()
    pad_widths = [(0, -length % spec.stride) for length in pixels.shape[:2]]
    padded = np.ascontiguousarray(np.pad(pixels, [*pad_widths, (0, 0)], mode="symmetric"))
    grid_shape = tuple(length // spec.stride for length in padded.shape[:2])
    key = (spec.checksum, spec.stride, padded.shape, hashlib.sha256(padded).digest())

    def compute_tokens() -> NDArray:
        backbone = load_backbone(spec.model, spec.checksum)
        return backbone.compute_tokens(padded, grid_shape, n_threads)

    return TOKEN_CACHE.get_or_compute(key, compute_tokens)
