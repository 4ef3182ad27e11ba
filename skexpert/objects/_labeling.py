"""Masks and probabilities to object ids."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from .._core.image import Image
from .._core.lazy.regions import Region
from .._core.runtime.opencv import label_connected_components
from .._core.sklearn_compat import Interval, validate_params
from .._core.typing import Array
from ._blocks import BlockGrid, BlockReader
from ._foreground import has_class_axis, make_foreground_selector
from ._inputs import check_array, convert_to_image, get_spacing
from ._splitting import SPLITTING_BYTES_PER_PIXEL, BasinLabeler, merge_basins
from ._stitching import STITCHING_BYTES_PER_PIXEL, StitchedLabels

#: The relative rounding error by which an object may fall short of ``min_size``.
_SIZE_TOLERANCE = 1e-9


@validate_params(
    {
        "pos_label": [Real, "boolean", None],
        "threshold": [Interval(Real, 0, 1, closed="both"), None],
        "min_size": [Interval(Real, 0, None, closed="left")],
        "split": ["boolean"],
        "connectivity": [Interval(Integral, 1, 3, closed="both")],
    },
    prefer_skip_nested_validation=True,
)
def label_objects(
    segmentation: Array | ArrayLike,
    *,
    pos_label: float | None = None,
    classes: ArrayLike | None = None,
    threshold: float | None = None,
    min_size: float = 0,
    split: bool = False,
    connectivity: int = 1,
    spacing: Sequence[float] | float | None = None,
    channel_axis: int | None = None,
    n_jobs: int | None = None,
) -> Any:
    """Give each object of one class its own id, in one image or volume.

    A Dask, Zarr or h5py array is read block by block, on the active Dask cluster if there is one,
    and gets the same ids as in memory.

    Parameters
    ----------
    segmentation : array-like or Image of shape (*spatial) or (*spatial, n_classes)
        A mask, one result of ``predict`` or ``predict_proba``, or one class's probabilities.
    pos_label : int, optional
        The objects' class. By default, the higher of two.
    classes : array-like of shape (n_classes,), optional
        The segmenter's ``classes_``. By default, the values that occur, or for probabilities the
        channel indices.
    threshold : float, optional
        The probability that an object's pixels exceed. By default, they are those at which the
        class is the most probable one.
    min_size : float, default=0
        Smaller objects are removed. It is an area or volume in the unit of the spacing, such as
        µm², or a pixel count if the spacing is unknown.
    split : bool, default=False
        Whether to split touching objects where their common outline narrows, by a watershed of the
        distance to the background. It suits round objects of any size, not branched ones.
    connectivity : {1, 2, 3}, default=1
        Along how many axes two adjacent pixels of an object may differ, as in scikit-image: with 1
        they share a face, and with the number of axes a corner.
    spacing : float or sequence of float, optional
        The distance between the pixels of a plain array, along each spatial axis.
    channel_axis : {None, -1}, default=None
        -1 if a plain array has classes along its last axis. A result of ``predict_proba`` is
        recognized without it, since it sums to 1 along that axis.
    n_jobs : int, optional
        The number of threads. None uses every core.

    Returns
    -------
    ndarray, Dask array or Image of shape (*spatial)
        Ids as uint32, from 1 without gaps in the raster order of the first pixels, and 0 for
        the background. An Image gives an Image, and a lazy array a Dask array.

    Examples
    --------
    >>> from skexpert.objects import label_objects
    >>> label_objects([[1, 1, 0, 1, 0, 1, 1]], min_size=2)
    array([[1, 1, 0, 0, 0, 2, 2]], dtype=uint32)
    """
    data = check_array(segmentation, "segmentation")
    if not isinstance(data, Image) and channel_axis is None and has_class_axis(data):
        channel_axis = -1
    image = convert_to_image(data, "segmentation", spacing, channel_axis)
    ndim = len(image.spatial_shape)
    if connectivity > ndim:
        raise ValueError(f"connectivity={connectivity} exceeds the {ndim} spatial axes.")
    select_foreground = make_foreground_selector(image, pos_label, classes, threshold)
    reader = BlockReader(image.data, ndim)
    min_pixel_count = compute_min_pixel_count(min_size, image)

    def read_mask(region: Region) -> NDArray:
        return select_foreground(reader.read(region))

    def label_components(region: Region) -> tuple[NDArray, None]:
        return _label_components(read_mask(region), connectivity), None

    bytes_per_pixel = STITCHING_BYTES_PER_PIXEL + image.dtype.itemsize * image.n_channels
    if split:
        grid = BlockGrid(reader, bytes_per_pixel + SPLITTING_BYTES_PER_PIXEL, n_jobs)
        labeler = BasinLabeler(read_mask, reader.shape, get_spacing(image), connectivity)
        basins = StitchedLabels(labeler.label_region, grid)
        groups = merge_basins(basins, get_spacing(image), min_pixel_count)
        labels = basins.assemble_labels(min_pixel_count, groups)
    else:
        components = StitchedLabels(label_components, BlockGrid(reader, bytes_per_pixel, n_jobs))
        labels = components.assemble_labels(min_pixel_count)
    return image.result(labels) if isinstance(segmentation, Image) else labels


def compute_min_pixel_count(min_size: float, image: Image) -> int:
    """Convert an area or volume, in the unit of ``image``, to the fewest pixels that reach it."""
    return math.ceil(min_size / math.prod(get_spacing(image)) * (1 - _SIZE_TOLERANCE))


def _label_components(mask: NDArray, connectivity: int) -> NDArray:
    """Label the connected components of ``mask`` from 1, in any order."""
    if mask.ndim == 2:
        return label_connected_components(mask, 4 * connectivity).view(np.uint32)
    structure = ndimage.generate_binary_structure(mask.ndim, connectivity)
    return ndimage.label(mask, structure, np.uint32)[0]
