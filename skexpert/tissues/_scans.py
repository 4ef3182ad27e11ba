"""A scan as the list of its brain's voxels, with intensities comparable between patients."""

import math
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.exceptions import SampleError
from .._core.image import Image, Spacing
from .._core.lazy.file_arrays import ensure_channel_axis, get_channel_array
from .._core.lazy.regions import Region, divide_rounding_up
from .._core.lazy.resampling import resample_to_spacing, resize_array
from .._core.lazy.tiling import materialize_array
from .._core.memory import check_available_memory
from .._core.normalization import Normalize
from .._core.runtime.context import get_sample_name
from .._core.runtime.threads import limit_library_threads
from ..features import pad_to_3d
from ._bias import fit_log_bias_field

#: Constraints for the parameters that `read_scan` takes.
SCAN_CONSTRAINTS: dict[str, Any] = {"background": [Real, None], "bias_correction": ["boolean"]}

MEMORY_ADVICE = "Tissue forests load whole scans: crop them, or train with a larger voxel size."

#: The most voxels from which the bias field is estimated.
_MAX_BIAS_VOXELS = 2**18
#: The most voxels from which the intensity range is estimated.
_MAX_RANGE_VOXELS = 2**16
#: The number of cells along each axis of the brain, for the bias field.
_CELLS_PER_AXIS = 16
#: Cells with no more than this fraction of their voxels in the brain are ignored.
_MIN_CELL_BRAIN_FRACTION = 0.95
#: A scan has no background if the brain fills more than this fraction of it.
_MAX_BRAIN_FRACTION = 0.99
#: Six standard deviations of a normal distribution, in interquartile ranges.
_SPAN_PER_IQR = 6 / 1.349


@dataclass
class Scan:
    """The voxels inside the brain. A 2-D image is a volume of one section.

    Attributes
    ----------
    shape : tuple of int
        The image's spatial shape.
    bounding_box : Region
        The brain's bounding box in the volume.
    mask : bool ndarray
        The brain, in its bounding box.
    intensities : float32 ndarray of shape (n_voxels, n_channels)
        The normalized intensities in the brain, in raster order.
    has_channel : bool ndarray of shape (n_channels,)
        Whether a channel holds any value other than the background.
    """

    shape: tuple[int, ...]
    bounding_box: Region
    mask: NDArray
    intensities: NDArray
    has_channel: NDArray

    @property
    def brain_fraction(self) -> float:
        """The fraction of the image that the brain fills."""
        return len(self.intensities) / math.prod(self.shape)

    def gather_values(self, image: NDArray) -> NDArray:
        """Return the values that an image without channels has inside the brain."""
        return image.reshape(pad_to_3d(self.shape, 1))[self.bounding_box][self.mask]

    def scatter_rows(self, rows: NDArray, fill_row: NDArray) -> NDArray:
        """Return an image with ``rows`` as the brain's voxels, and ``fill_row`` elsewhere."""
        required_bytes = math.prod(self.shape) * len(fill_row) * rows.itemsize
        check_available_memory(required_bytes, get_sample_name(), MEMORY_ADVICE)
        image = np.empty((*pad_to_3d(self.shape, 1), len(fill_row)), rows.dtype)
        voxels = _view_rows_as_items(image)
        voxels[...] = _view_rows_as_items(fill_row.astype(rows.dtype))
        voxels[self.bounding_box][self.mask] = _view_rows_as_items(rows)
        return image.reshape(*self.shape, -1)


def _view_rows_as_items(array: NDArray) -> NDArray:
    """View each row as one item, which NumPy copies many times faster than a short axis."""
    return np.ascontiguousarray(array).view(f"V{array.itemsize * array.shape[-1]}")[..., 0]


def read_scan(
    image: Image, background: float | None, normalize: Normalize, bias_correction: bool
) -> Scan:
    """Find the brain, and normalize its intensities unless ``image.normalized`` is true."""
    shape = pad_to_3d(image.spatial_shape, 1)
    data = _load_channels(image).reshape(*shape, -1)
    mask, has_channel = _find_brain(image, data, background)
    mask = mask.reshape(shape)
    bounding_box = tuple(_find_extent(mask, axis) for axis in range(3))
    required_bytes = mask[bounding_box].size * (9 + 16 * image.n_channels)
    check_available_memory(required_bytes, get_sample_name(), MEMORY_ADVICE)
    data = np.array(data[bounding_box], np.float32, order="C")
    mask = np.ascontiguousarray(mask[bounding_box])
    flat_indices = np.flatnonzero(mask)
    intensities = data.reshape(-1, data.shape[-1]).take(flat_indices, axis=0)
    scan = Scan(image.spatial_shape, bounding_box, mask, intensities, has_channel)
    if image.normalized or normalize is None or not len(intensities):
        return scan
    if not isinstance(normalize, str):
        low, high = map(float, normalize)
        intensities[:] = (intensities - low) / (high - low)
        return scan
    step = divide_rounding_up(len(intensities), _MAX_RANGE_VOXELS)
    # Where a channel equals the background within the brain, it was not acquired.
    is_acquired = intensities[::step] != (np.nan if background is None else background)
    if bias_correction:
        _correct_bias(intensities, data, mask, flat_indices)
    for column, is_valid in zip(intensities.T, is_acquired.T, strict=True):
        values = column[::step][is_valid] if is_valid.any() else column[:1]
        center, span = compute_center_and_span(values)
        column[:] = (column - center) / span + 0.5
    return scan


def resample_scan(image: Image, spacing: Spacing, background: float | None) -> Image:
    """Resample a scan to ``spacing`` in millimeters, mixing no background into the brain.

    A dark rim would distort the bias field, and widen the range of the brain's intensities.
    """
    result = resample_to_spacing(image, spacing, "mm", resample_thick_sections=True)
    if background is None or image.normalized or result.spatial_shape == image.spatial_shape:
        return result
    mask, _ = _find_brain(image, _load_channels(image), background)
    required_bytes = 4 * mask.size + 16 * math.prod(result.shape)
    check_available_memory(required_bytes, get_sample_name(), MEMORY_ADVICE)
    brain_fractions = materialize_array(
        resize_array(mask[..., np.newaxis].astype(np.float32), result.spatial_shape)
    )
    values = materialize_array(get_channel_array(result)) - background
    values = values / np.maximum(brain_fractions, 0.5)
    values = np.where(brain_fractions >= 0.5, values + background, background)
    return result.replace(data=values.reshape(result.shape))


def check_coverage(scan: Scan, coverage: dict[str, Any], background: float | None) -> None:
    """Reject a scan that lacks a channel, or the skull-stripping, that all training scans had."""
    name = get_sample_name()
    missing_channels = np.flatnonzero(coverage["channels"] & ~scan.has_channel)
    if len(missing_channels) and len(scan.intensities):
        raise SampleError(
            f"{name}'s channel {missing_channels[0]} is {background} everywhere, but the model was "
            "fitted with it in every scan. For patients without it, train a model on the other "
            "channels.",
            name,
        )
    if coverage["stripped"] and scan.brain_fraction > _MAX_BRAIN_FRACTION:
        raise SampleError(
            f"{name} has no background, but the model was fitted with scans that are {background} "
            "outside the brain. Strip the skull in the same way, and do not crop into the brain.",
            name,
        )


def _load_channels(image: Image) -> NDArray:
    """Return an image's channels in memory, after checking that they and their masks fit."""
    array = get_channel_array(image)
    bytes_per_value = 2 + (0 if isinstance(array, np.ndarray) else array.dtype.itemsize)
    required_bytes = bytes_per_value * math.prod(array.shape)
    check_available_memory(required_bytes, get_sample_name(), MEMORY_ADVICE)
    return materialize_array(array)


def _find_brain(image: Image, data: NDArray, background: float | None) -> tuple[NDArray, NDArray]:
    """Return the brain mask, and whether each channel differs from ``background`` anywhere."""
    all_channels = np.ones(image.n_channels, bool)
    if background is None:
        return np.ones(image.spatial_shape, bool), all_channels
    if image.normalized and image.source is not None:
        # `GMMPosteriorFeatures` writes 0 outside the brain, whatever the background was.
        source = materialize_array(ensure_channel_axis(image.source, len(image.spatial_shape)))
        return np.asarray(source.any(axis=-1)), all_channels
    masks = [channel != background for channel in np.moveaxis(data, -1, 0)]
    return reduce(np.logical_or, masks), np.array([mask.any() for mask in masks])


def _find_extent(mask: NDArray, axis: int) -> slice:
    """Return the range of a 3-D ``mask`` along ``axis``; the first index if it is empty."""
    indices = np.flatnonzero(mask.any(axis=tuple({0, 1, 2} - {axis})))
    return slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, 1)


def compute_center_and_span(values: NDArray, weights: NDArray | None = None) -> tuple[float, float]:
    """Return the median, and six standard deviations as estimated from the quartiles."""
    low, center, high = np.quantile(
        values, [0.25, 0.5, 0.75], weights=weights, method="inverted_cdf"
    ).tolist()
    span = _SPAN_PER_IQR * (high - low) or 6 * float(values.std(dtype=float))
    return center, span or abs(center) or 1.0


def _correct_bias(
    intensities: NDArray, data: NDArray, mask: NDArray, flat_indices: NDArray
) -> None:
    """Divide the magnitude channels of ``intensities`` by their bias fields, in place.

    ``intensities`` holds the voxels of ``data`` in ``mask``, whose indices are ``flat_indices``.
    """
    ndim = max(sum(length > 1 for length in mask.shape), 2)
    max_cell_length = round(_MAX_BIAS_VOXELS ** (1 / ndim)) // _CELLS_PER_AXIS
    grids = [_make_cell_indices(length, max_cell_length) for length in mask.shape]
    for axis, grid in enumerate(grids):
        data = data.take(grid.ravel(), axis)
        mask = mask.take(grid.ravel(), axis)
    split_lengths = [length for grid in grids for length in grid.shape]
    cell_counts = split_lengths[::2]
    cell_masks = mask.reshape(split_lengths).transpose(0, 2, 4, 1, 3, 5)
    cell_masks = cell_masks.reshape(math.prod(cell_counts), -1)
    is_interior = cell_masks.mean(axis=1) > _MIN_CELL_BRAIN_FRACTION
    if not is_interior.any():
        return
    cells = data.reshape(*split_lengths, -1).transpose(0, 2, 4, 6, 1, 3, 5)
    cells = cells[is_interior.reshape(cell_counts)].reshape(is_interior.sum(), data.shape[-1], -1)
    cells.sort()
    medians = cells[..., cells.shape[-1] // 2]
    # Standardized scans and CT have negative values, and no multiplicative bias field.
    is_magnitude = ((medians > 0).mean(axis=0) > 0.5) & ((medians < 0).mean(axis=0) < 0.01)
    is_positive = (medians[:, is_magnitude] > 0).all(axis=1)
    if not (is_magnitude.any() and is_positive.any()):
        return
    medians = medians[is_positive][:, is_magnitude]
    centers = np.stack(np.meshgrid(*(grid.mean(axis=1) for grid in grids), indexing="ij"), axis=-1)
    centers = centers.reshape(-1, 3)[is_interior][is_positive]
    shape = [int(grid.max()) + 1 for grid in grids]
    with limit_library_threads(1, "blas"):
        log_field = fit_log_bias_field(medians / np.median(medians, axis=0), centers, shape)
    if log_field is not None:
        factors = np.exp(log_field.reshape(-1, log_field.shape[-1]).take(flat_indices, axis=0))
        for channel, factor in zip(np.flatnonzero(is_magnitude), factors.T, strict=True):
            intensities[:, channel] /= factor


def _make_cell_indices(length: int, max_cell_length: int) -> NDArray:
    """Return evenly spaced indices along an axis of ``length``, with one row per cell."""
    n_cells = min(_CELLS_PER_AXIS, length)
    count = n_cells * min(max_cell_length, length // n_cells)
    return np.linspace(0, length - 1, count).round().astype(np.intp).reshape(n_cells, -1)
