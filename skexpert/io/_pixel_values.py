"""Interpreting a file's stored values as intensities or as labels.

Pixels have the axes (sections, Y, X, channels), and are in memory or a `RegionArray`. A decision
that depends on all values, such as whether all colors are gray, takes one pass over the array.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._core.typing import Array
from .._core.validation import check_label_values, find_label_values
from ._color_labels import PaletteMode, encode_colors, encode_palette, match_palette
from ._raster import Raster
from ._region_arrays import RegionArray, cast_array, iter_pixel_blocks, map_pixels, select_channels

#: Scaled labels are rounded to integers that are at most this far away.
_MAX_ROUNDING_ERROR = 0.1
#: In order of preference.
_LABEL_DTYPES = (np.uint8, np.uint16, np.int16, np.int32, np.uint32, np.int64, np.uint64)


def interpret_intensities(raster: Raster, data: Array, n_channels: int | None) -> Array:
    """Decode values and palette, drop alpha, and make gray one channel (three if expected)."""
    data = _decode_stored_values(raster, data)
    if raster.calibrate_intensities:
        data = map_pixels(raster.calibrate_intensities, data)
    if raster.palette is not None:
        data = map_pixels(partial(_look_up_colors, raster.palette[:, :3]), data)
    if raster.has_alpha:
        if _is_alpha_data(raster, data, n_channels):
            return data
        data = select_channels(data, slice(-1))
    if (raster.is_color or raster.palette is not None) and _is_gray(data):
        data = select_channels(data, slice(1))
    return expand_to_rgb(data) if n_channels == 3 and not raster.is_anatomical else data


def _decode_stored_values(raster: Raster, data: Array) -> Array:
    if raster.decode_values:
        data = map_pixels(raster.decode_values, data)
    if raster.convert_to_rgb and raster.is_color:
        data = map_pixels(raster.convert_to_rgb, data)
    return data


def _is_alpha_data(raster: Raster, data: Array, n_channels: int | None) -> bool:
    """Return whether the channel declared as alpha holds measurements rather than opacity.

    tifffile declares the fourth channel of any array as alpha, and ilastik also the second of two.
    """
    stored_count = data.shape[-1]
    if n_channels == stored_count:
        return True
    if n_channels == 3 and stored_count == 4:
        return False
    alpha = select_channels(data, slice(-1, None))
    if data.dtype.kind == "f":
        return not all((block == 1).all() for block in iter_pixel_blocks(alpha))
    if not raster.axes_inferred or n_channels == 3 or _is_constant(alpha):
        return False
    return not _is_gray(select_channels(data, slice(3)))


def expand_to_rgb(data: Any) -> Any:
    """Repeat a single channel three times; return other arrays unchanged."""
    return select_channels(data, [0, 0, 0]) if data.shape[-1] == 1 else data


def _look_up_colors(table: NDArray, block: NDArray) -> NDArray:
    return table.take(block[..., 0], axis=0)


def _is_constant(data: Array) -> bool:
    extremes = {value for block in iter_pixel_blocks(data) for value in (block.min(), block.max())}
    return len(extremes) == 1


def _is_gray(data: Array) -> bool:
    other_channels = range(1, data.shape[-1])
    return not other_channels or all(
        np.array_equal(block[..., 0], block[..., channel])
        for block in iter_pixel_blocks(data)
        for channel in other_channels
    )


def interpret_labels(raster: Raster, data: Array, palette: PaletteMode = "colors") -> Array:
    """Return one channel of integers. ``palette`` specifies the labels of a palette image."""
    data = _decode_stored_values(raster, data)
    reference_palette = None if isinstance(palette, str) else palette
    if raster.palette is not None and (reference_palette is not None or palette == "colors"):
        indices = select_channels(data, slice(1))
        data = _convert_palette_indices(raster.palette, reference_palette, indices)
    if not (raster.is_color or _is_gray(data)):
        raise ValueError(f"it has {data.shape[-1]} channels, and labels have one")
    if data.shape[-1] > 1:
        data = _convert_colors(data, raster.is_color and raster.has_alpha)
    if raster.is_lossy and not _is_binary(data):
        raise ValueError("JPEG compression has blurred its values, so save the labels as PNG")
    if raster.quantization_step:
        tolerance = min(raster.quantization_step, _MAX_ROUNDING_ERROR)
        data = map_pixels(partial(_round_near_integers, tolerance), data)
    return data if data.dtype.kind in "iu" else downcast_integers(data, "it")


def _convert_palette_indices(palette: NDArray, reference: NDArray | None, data: Array) -> Array:
    """Replace each palette index by its color's label, or by its index in ``reference``."""
    block_indices = [find_label_values(block) for block in iter_pixel_blocks(data)]
    used_indices = np.unique(np.concatenate(block_indices)).astype(np.intp)
    if reference is None:
        labels = encode_palette(palette, used_indices)
    else:
        labels = match_palette(palette, reference, used_indices)
    dtype = np.uint8 if labels[used_indices].max() <= 255 else np.int32
    return map_pixels(partial(_look_up_colors, labels.astype(dtype)[:, np.newaxis]), data)


def _convert_colors(data: Array, has_alpha: bool) -> Array:
    """Replace each gray, RGB or RGBA pixel by its label."""
    is_layer = has_alpha and not all(block[..., -1].all() for block in iter_pixel_blocks(data))
    encode = partial(_encode_block, has_alpha, is_layer)
    if isinstance(data, RegionArray):
        dtype = np.result_type(*{encode(block).dtype for block in iter_pixel_blocks(data)})
        encode = partial(encode, dtype=dtype)
    return map_pixels(encode, data)


def _encode_block(
    has_alpha: bool, is_layer: bool, block: NDArray, dtype: DTypeLike | None = None
) -> NDArray:
    colors = block[..., :-1] if has_alpha else block
    labels = encode_colors(colors, block[..., -1] if is_layer else None)
    return np.asarray(labels, dtype)[..., np.newaxis]


def _is_binary(data: Array) -> bool:
    values = {value for block in iter_pixel_blocks(data) for value in find_label_values(block)[:3]}
    return len(values) <= 2


def _round_near_integers(tolerance: float, block: NDArray) -> NDArray:
    rounded = np.rint(block)
    return np.where(np.abs(block - rounded) <= tolerance, rounded, block)


def downcast_integers(data: Any, name: str = "labels") -> Any:
    """Cast integer values to the smallest dtype that holds them, rejecting fractions and NaN."""
    if data.dtype.kind == "b" or data.dtype == np.uint8:
        return cast_array(data, np.uint8)
    extremes = []
    for block in iter_pixel_blocks(data):
        check_label_values(block, name)
        extremes += [int(block.min()), int(block.max())]
    minimum = min(extremes)
    maximum = max(extremes)
    for dtype in _LABEL_DTYPES:
        if np.iinfo(dtype).min <= minimum and maximum <= np.iinfo(dtype).max:
            return cast_array(data, dtype)
    raise ValueError(f"the values from {minimum} to {maximum} do not fit in 64-bit integers")
