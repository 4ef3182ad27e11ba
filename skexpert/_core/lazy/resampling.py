"""Resampling of images to the spacing that a model was fitted with, and of results back."""

import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..exceptions import SampleError, SampleWarning
from ..image import Image, Spacing
from ..runtime.context import get_sample_name
from ..typing import Array
from ..units import convert_length
from . import _interpolation
from .dask_arrays import is_lazy
from .file_arrays import ensure_channel_axis, get_channel_array
from .operations import cache_array, drop_channel_axis, get_bytes_per_pixel, get_halo
from .regions import Region, get_working_memory
from .tiling import LazyArray, materialize_array

#: Spacings within this ratio are treated as equal.
_SPACING_RATIO_TOLERANCE = 1.03
#: Sections thicker than this many times the finest spacing are not interpolated.
_THICK_SECTION_RATIO = 2.0
#: A spacing that differs from the model's by more than this ratio is rejected as an error.
_MAX_SPACING_RATIO = 20.0
#: So is one for which resampling would multiply the pixel count by more than this.
_MAX_PIXEL_COUNT_RATIO = 100


def _try_convert_spacing(image: Image, unit: str | None) -> NDArray | None:
    """Return ``image.spacing`` in ``unit``, or None if the units are not convertible."""
    try:
        return np.array(
            [convert_length(length, image.unit, unit) for length in image.spacing or ()]
        )
    except ValueError:
        return None


def compute_median_spacing(images: Sequence[Image]) -> tuple[Spacing | None, str | None]:
    """Return the per-axis median of the known spacings of ``images``, and its unit."""
    calibrated = [image for image in images if image.spacing]
    if not calibrated:
        return None, None
    unit = next((image.unit for image in calibrated if image.unit), None)
    converted = [_try_convert_spacing(image, unit) for image in calibrated]
    spacings = [spacing for spacing in converted if spacing is not None]
    return tuple(np.quantile(spacings, 0.5, axis=0, method="lower").tolist()), unit


def resample_to_spacing(
    image: Image, spacing: Spacing | None, unit: str | None, resample_thick_sections: bool = False
) -> Image:
    """Resample ``image`` to ``spacing`` over the same extent, if both spacings are known.

    The result has ``spacing``, and is lazy if it is large. An axis that holds thick sections under
    both spacings is resampled only with ``resample_thick_sections``.
    """
    if spacing is None:
        return image
    shape = _compute_resampled_shape(image, spacing, unit, resample_thick_sections)
    affine = _compute_resampled_affine(image, shape, unit)
    if shape == image.spatial_shape:
        return image.replace(spacing=spacing, unit=unit, affine=affine)

    def resample_array(array: Array) -> Array:
        result = resize_array(array, shape)
        is_small = math.prod(result.shape) * result.dtype.itemsize <= get_working_memory() / 4
        if is_small and not is_lazy(result):
            return materialize_array(result)
        return cache_array(result)

    data = resample_array(get_channel_array(image))
    source = image.source
    if source is not None:
        source = resample_array(ensure_channel_axis(source, len(shape)))
    data = data if image.channel_axis else drop_channel_axis(data)
    return image.replace(data=data, spacing=spacing, unit=unit, affine=affine, source=source)


def _compute_resampled_shape(
    image: Image, spacing: Spacing, unit: str | None, resample_thick_sections: bool
) -> tuple[int, ...]:
    """Return the spatial shape of ``image`` at ``spacing``; reject an implausible spacing ratio."""
    if image.spacing is None:
        return image.spatial_shape
    image_spacing = _try_convert_spacing(image, unit)
    target_spacing = np.array(spacing)
    comparison = (
        f"{get_sample_name()}'s spacing is {format_spacing(image.spacing, image.unit)}, "
        f"and the model's {format_spacing(spacing, unit)}"
    )
    if image_spacing is None:
        tolerance = _SPACING_RATIO_TOLERANCE - 1
        if not np.allclose(image.spacing, target_spacing, rtol=tolerance, atol=0):
            message = f"{comparison}. They cannot be compared, so it is not resampled."
            warnings.warn(SampleWarning(message), stacklevel=2)
        return image.spatial_shape

    zoom = image_spacing / target_spacing
    is_unchanged = np.maximum(zoom, 1 / zoom) <= _SPACING_RATIO_TOLERANCE
    is_unchanged |= np.equal(image.spatial_shape, 1)
    if not resample_thick_sections:
        is_unchanged |= _find_thick_axes(image_spacing) & _find_thick_axes(target_spacing)
    zoom[is_unchanged] = 1

    ratios = np.append(zoom, image_spacing.min() / target_spacing.min())
    if max(ratios.max(), 1 / ratios.min()) > _MAX_SPACING_RATIO:
        problem = f"over {_MAX_SPACING_RATIO:.0f} times apart"
    elif zoom.prod() > _MAX_PIXEL_COUNT_RATIO:
        problem = f"resampling would make {zoom.prod():.0f} times as many pixels"
    else:
        return tuple(max(round(length), 1) for length in (zoom * image.spatial_shape).tolist())
    raise SampleError(
        f"{comparison}: {problem}. Correct the image's spacing and unit, or set them to the "
        "model's to skip resampling."
    )


def _find_thick_axes(spacing: NDArray) -> NDArray:
    """Return a mask of the axes whose spacing exceeds `_THICK_SECTION_RATIO` times the finest."""
    return spacing > _THICK_SECTION_RATIO * spacing.min()


def is_resampled(image: Image, spacing: Spacing, unit: str | None) -> bool:
    """Return whether `resample_to_spacing` changes the shape of ``image``."""
    if _try_convert_spacing(image, unit) is None:
        return False
    shape = _compute_resampled_shape(image, spacing, unit, resample_thick_sections=False)
    return shape != image.spatial_shape


def _compute_resampled_affine(
    image: Image, shape: tuple[int, ...], unit: str | None
) -> NDArray | None:
    """Return the affine, in ``unit``, of ``image`` resized to ``shape`` over the same extent."""
    if image.affine is None:
        return None
    scales = np.ones(len(image.affine))
    scales[: len(shape)] = np.divide(image.spatial_shape, shape)
    output_to_input = np.diag(scales)
    output_to_input[:-1, -1] = (scales[:-1] - 1) / 2
    affine = image.affine @ output_to_input
    if image.spacing and (converted := _try_convert_spacing(image, unit)) is not None:
        affine[:-1] *= converted[0] / image.spacing[0]
    return affine


def format_spacing(spacing: Spacing, unit: str | None) -> str:
    """Format a spacing for a message, such as ``"50 x 4 x 4 nm"``."""
    lengths = " x ".join(f"{length:g}" for length in spacing)
    return f"{lengths} {unit or 'without a unit'}"


def _compute_taps(span: slice, input_length: int, output_length: int) -> tuple[NDArray, NDArray]:
    """Return the input indices, nearest first, and the weights for the output pixels in ``span``.

    Both have shape (n_taps, n_pixels). Downsampling averages over the output pixel's area, and
    upsampling interpolates linearly.
    """
    radius = (max(input_length / output_length, 1) + 1) / 2
    output_indices = np.arange(span.start, span.stop)
    centers = ((2 * output_indices + 1) * input_length - output_length) / (2 * output_length)
    first_taps = np.floor(centers - radius).astype(np.intp) + 1
    taps = first_taps + np.arange(math.ceil(2 * radius))[:, np.newaxis]
    nearest_first = np.abs(taps - centers).argsort(axis=0, kind="stable")
    taps = np.take_along_axis(taps, nearest_first, axis=0)
    weights = (radius - np.abs(taps - centers)).clip(0, 1)
    return taps.clip(0, input_length - 1), weights / sum(weights)


def _resize_separably(
    array: Array,
    shape: Sequence[int],
    dtype: DTypeLike,
    combine_taps: Callable[[NDArray, int, NDArray, NDArray], NDArray],
) -> Array:
    """Resize ``array`` lazily, axis by axis, with ``combine_taps(block, axis, taps, weights)``."""
    input_shape = array.shape[:-1]
    if tuple(shape) == input_shape:
        return array
    axes = [axis for axis, length in enumerate(input_shape) if length != shape[axis]]
    axes.sort(key=lambda axis: shape[axis] / input_shape[axis])  # Shrink before enlarging.

    def get_input_region(region: Region) -> Region:
        spans = list(region)
        for axis in axes:
            start, stop = region[axis].start, region[axis].stop
            first_taps, _ = _compute_taps(slice(start, start + 1), input_shape[axis], shape[axis])
            last_taps, _ = _compute_taps(slice(stop - 1, stop), input_shape[axis], shape[axis])
            spans[axis] = slice(int(first_taps.min()), int(last_taps.max()) + 1)
        return tuple(spans)

    def compute_region(region: Region) -> NDArray:
        input_region = get_input_region(region)
        block = np.asarray(array[input_region], dtype)
        for axis in axes:
            taps, weights = _compute_taps(region[axis], input_shape[axis], shape[axis])
            block = combine_taps(block, axis, taps - input_region[axis].start, weights)
        return block

    halo = tuple(
        None
        if radius is None
        else math.ceil((radius + (length != input_length)) * length / input_length)
        for radius, input_length, length in zip(get_halo(array), input_shape, shape, strict=True)
    )
    buffer_bytes = 3 * np.dtype(dtype).itemsize * array.shape[-1]
    input_pixels_per_pixel = math.prod(input_shape) / math.prod(shape)
    input_bytes = math.ceil(input_pixels_per_pixel * (get_bytes_per_pixel(array) + buffer_bytes))
    return LazyArray(
        compute_region,
        (*shape, array.shape[-1]),
        halo,
        input_bytes + buffer_bytes,
        dtype,
        inputs=[(array, get_input_region)],
    )


def resize_array(array: Array, shape: Sequence[int]) -> Array:
    """Interpolate a ``(*spatial, n_channels)`` array lazily to ``shape``, over the same extent."""

    def interpolate_taps(block: NDArray, axis: int, taps: NDArray, weights: NDArray) -> NDArray:
        outer_shape = block.shape[:axis]
        inner_shape = block.shape[axis + 1 :]
        result = np.empty((*outer_shape, taps.shape[1], *inner_shape), block.dtype)
        outer_count = math.prod(outer_shape)
        inner_count = math.prod(inner_shape)
        _interpolation.interpolate_taps(
            np.ascontiguousarray(block).reshape(outer_count, block.shape[axis], inner_count),
            np.ascontiguousarray(taps),
            np.ascontiguousarray(weights, block.dtype),
            result.reshape(outer_count, taps.shape[1], inner_count),
        )
        return result

    if tuple(shape) == array.shape[:-1]:
        return array
    dtype = np.result_type(array.dtype, np.float32)
    return _resize_separably(cache_array(array), shape, dtype, interpolate_taps)


def resize_labels(labels: Array, shape: Sequence[int], unlabeled: int | None = None) -> Array:
    """Resize a label image by nearest neighbor; lazily, if it is not in memory.

    Where the nearest value is ``unlabeled``, any other label within the output pixel is used, which
    preserves thin scribbles.
    """
    if tuple(shape) == tuple(labels.shape):
        return labels

    def select_tap(block: NDArray, axis: int, taps: NDArray, weights: NDArray) -> NDArray:
        result = block.take(taps[0], axis)
        if unlabeled is not None:
            for tap in taps[1:-1]:  # The last tap lies mostly outside the output pixel.
                result = np.where(result == unlabeled, block.take(tap, axis), result)
        return result

    array = ensure_channel_axis(labels, len(shape), "A label image")
    result = drop_channel_axis(_resize_separably(array, shape, array.dtype, select_tap))
    return result if is_lazy(result) else materialize_array(result)
