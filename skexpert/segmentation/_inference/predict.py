"""Inference on one image: section by section if necessary, and with its uncertainty."""

import math
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._core.base import convert_to_input_backend
from ..._core.composition import get_first_step
from ..._core.image import Image
from ..._core.lazy.dask_arrays import convert_to_dask, is_lazy
from ..._core.lazy.file_arrays import get_channel_array, map_elementwise
from ..._core.lazy.operations import BlockwiseArray, drop_channel_axis
from ..._core.lazy.regions import Region, get_working_memory
from ..._core.lazy.tiling import LazyArray
from ..._core.object_ids import make_ids_unique
from ..._core.runtime.progress import track_progress
from ..._core.typing import Array
from ...io import compute_streaming_threshold, convert_to_stack, is_stack, split_sections
from .._nested import find_parameter
from .._uncertainty import extract_prediction, predict_with_uncertainty
from .._uncertainty import uncertainty as compute_uncertainty
from .memory import check_block_memory
from .models import (
    check_segmenter,
    enable_progress,
    get_compact_classes,
    get_result_layout,
    predicts_instances,
)

#: The bytes per pixel that inference in memory takes, apart from its tiles and its result.
WORK_BYTES_PER_PIXEL = 16
#: A lazy section with more pixels is split into blocks.
_MAX_SECTION_PIXELS = 2**22
#: An image with more pixels gets a progress bar for its tiles.
_MIN_PROGRESS_PIXELS = 2**18


@overload
def predict_image(
    model: Any,
    image: Image | Array | ArrayLike,
    *,
    probabilities: bool = False,
    return_uncertainty: Literal[False] = False,
    planar: bool = False,
    max_block_bytes: float | None = None,
    verbose: int = 0,
) -> Image: ...
@overload
def predict_image(
    model: Any,
    image: Image | Array | ArrayLike,
    *,
    probabilities: bool = False,
    return_uncertainty: Literal[True],
    planar: bool = False,
    max_block_bytes: float | None = None,
    verbose: int = 0,
) -> tuple[Image, Image]: ...
def predict_image(
    model: Any,
    image: Image | Array | ArrayLike,
    *,
    probabilities: bool = False,
    return_uncertainty: bool = False,
    planar: bool = False,
    max_block_bytes: float | None = None,
    verbose: int = 0,
) -> Image | tuple[Image, Image]:
    """Segment one image or stack, whichever of the two the model was fitted on.

    A 2-D model segments a stack section by section, and a 3-D model takes a 2-D image as a stack
    of one section. A Dask, Zarr or h5py array gives Dask arrays. The objects of an
    `InstanceSegmenter` get ids that are unique across the sections, and its uncertainty takes a
    second pass.

    Parameters
    ----------
    model : fitted segmenter
        It may be the last step of a Pipeline, or inside a search.
    image : Image or array-like
        One sample. A plain array has a channel axis if the training samples had one.
    probabilities : bool, default=False
        Whether to return class probabilities instead of labels.
    return_uncertainty : bool, default=False
        Whether to return the `uncertainty` too, from the same pass of the model. Compute two lazy
        results together, with ``dask.compute``, or write them with `write_prediction`.
    planar : bool, default=False
        If True, a 3-D model also segments each section of a stack independently.
    max_block_bytes : float, optional
        If the smallest block of a lazy result needs more memory, raise MemoryError at once.
    verbose : int, default=0
        Whether to show progress bars.

    Returns
    -------
    result : Image
        Labels in the smallest integer dtype that holds ``classes_``, uint32 object ids, or float32
        probabilities with one channel per class. It has the calibration of ``image``.
    uncertainty : Image
        Only with ``return_uncertainty``: float32 values from 0 (confident) to 1 (a tie).

    Examples
    --------
    >>> from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    >>> from skexpert import PixelClassifier, PixelFeatures
    >>> from skexpert.datasets import make_sections
    >>> from skexpert.segmentation import predict_image
    >>> volume, membranes = make_sections(4, (32, 32), random_state=0)
    >>> model = PixelClassifier(LinearDiscriminantAnalysis(), PixelFeatures("gaussian", 1))
    >>> model = model.fit([volume[0]], [membranes[0]])
    >>> labels, uncertainty = predict_image(model, volume, return_uncertainty=True)
    >>> labels.shape, uncertainty.dtype
    ((4, 32, 32), dtype('float32'))
    """
    image = check_sample(model, image)
    if return_uncertainty and predicts_instances(model):
        options = (planar, max_block_bytes, verbose)
        maps = run_inference(model, image, True, False, *options)
        result = maps if probabilities else run_inference(model, image, False, False, *options)
        return result, compute_uncertainty(maps)
    values = run_inference(
        model, image, probabilities, return_uncertainty, planar, max_block_bytes, verbose
    )
    if not return_uncertainty:
        return values
    uncertainty = values.result(values.data[..., -1])
    if probabilities:
        return values.result(values.data[..., :-1], -1), uncertainty
    classes = get_compact_classes(model)
    decode = partial(extract_prediction, classes)
    indices = values.data[..., :1]
    labels = indices.map_blocks(decode, meta=classes) if is_lazy(indices) else decode(indices)
    return values.result(labels[..., 0]), uncertainty


def check_sample(model: Any, image: Image | Array | ArrayLike) -> Image:
    """Check that ``model`` is a fitted segmenter, and return ``image`` as an `Image`."""
    check_segmenter(model, "model")
    if isinstance(image, Image):
        return image
    return Image(image, channel_axis=getattr(get_first_step(model), "channel_axis_", None))


def run_inference(
    model: Any,
    image: Image,
    probabilities: bool,
    include_uncertainty: bool,
    planar: bool,
    max_block_bytes: float | None,
    verbose: int,
) -> Image:
    """Return labels or probabilities, or else the values of `predict_with_uncertainty`."""
    value_count, dtype = get_result_layout(model, probabilities)
    if include_uncertainty:
        value_count += 1
        dtype = np.dtype(np.float32)
    has_channels = probabilities or include_uncertainty
    model_ndim = getattr(get_first_step(model), "n_spatial_dims_", len(image.spatial_shape))
    is_sectionwise = is_stack(image) and (model_ndim == 2 or planar)
    is_large = math.prod(image.spatial_shape) > _MIN_PROGRESS_PIXELS
    show_tiles = bool(verbose) and is_large and not (is_sectionwise or is_lazy(image.data))

    def predict_sample(part: Image) -> Array:
        needs_section_axis = model_ndim > len(part.spatial_shape)
        sample = add_section_axis(part, model) if needs_section_axis else part
        if include_uncertainty:
            values = predict_with_uncertainty(model, sample, probabilities)
            result = convert_to_input_backend(values, sample, int(show_tiles))
        else:
            (result,) = model.predict_proba([sample]) if probabilities else model.predict([sample])
        data = result.data if isinstance(result, Image) else result
        if data.dtype != dtype:
            data = map_elementwise(data, len(sample.spatial_shape), np.asarray, dtype)
        return data[0] if needs_section_axis else data

    if not is_sectionwise:
        with enable_progress(model) if show_tiles else nullcontext():
            data = predict_sample(image)
    elif is_lazy(image.data) and _has_small_sections(image):
        array = _map_sections_lazily(predict_sample, image, value_count, dtype)
        data = convert_to_dask(array if has_channels else drop_channel_axis(array))
    else:
        sections = track_progress(split_sections(image), "Sections", verbose and len(image) > 1)
        with closing(sections):
            results: list[Any] = [predict_sample(section) for section in sections]
        check_block_memory(results[0], max_block_bytes)
        data = np.stack(results)
    check_block_memory(data, max_block_bytes)
    if is_sectionwise and predicts_instances(model) and not probabilities:
        data = make_ids_unique(data)
    return image.result(data, -1 if has_channels else None)


def add_section_axis(image: Image, model: Any) -> Image:
    """Return a 2-D image as a stack of one section, calibrated unless ``model`` has a spacing."""
    stack = convert_to_stack(image)
    if image.spacing is None or find_parameter(model, "spacing")[1] is not None:
        return stack
    return stack.replace(spacing=(max(image.spacing), *image.spacing), unit=image.unit)


def _has_small_sections(stack: Image) -> bool:
    """Return whether one section of ``stack`` can be segmented in memory."""
    max_pixel_count = min(_MAX_SECTION_PIXELS, compute_streaming_threshold(WORK_BYTES_PER_PIXEL))
    return math.prod(stack.spatial_shape[1:]) <= max_pixel_count


def _map_sections_lazily(
    predict_section: Callable[[Image], Any], stack: Image, value_count: int, dtype: np.dtype
) -> LazyArray:
    """Return an array that normalizes and segments each section only when it is read."""
    array = get_channel_array(stack)
    plane_shape = stack.spatial_shape[1:]
    # The closure is sent to workers, so it holds the calibration and not the whole stack.
    time_axis = stack.time_axis
    make_section = partial(
        Image,
        spacing=time_axis.pixel_size if time_axis else stack.spacing and stack.spacing[1:],
        unit=time_axis.pixel_unit if time_axis else stack.unit,
        channel_axis=stack.channel_axis,
        channel_names=stack.channel_names,
    )
    has_channels = stack.channel_axis is not None

    def compute_section(region: Region) -> NDArray:
        (pixels,) = array[region]
        result = predict_section(make_section(pixels if has_channels else pixels[..., 0]))
        return result.reshape(1, *plane_shape, value_count)

    bytes_per_pixel = WORK_BYTES_PER_PIXEL + int(get_working_memory() / 4 / math.prod(plane_shape))
    shape = (*stack.spatial_shape, value_count)
    inputs = [(array, lambda region: region)]
    return BlockwiseArray(compute_section, shape, (1, *plane_shape), bytes_per_pixel, dtype, inputs)
