"""Object ids to a table of measurements."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .._core.exceptions import SampleError
from .._core.geometry import align_to_grid_of
from .._core.image import Image
from .._core.object_ids import reject_binary_mask
from .._core.typing import Array
from .._core.units import convert_length, convert_spacing, get_unit_symbol
from ._blocks import BlockGrid, BlockReader
from ._class_labels import has_class_labels
from ._columns import Columns, build_columns
from ._extra_properties import ExtraProperties
from ._inputs import SPACING_TOLERANCE, check_array, convert_to_image, get_spacing
from ._sums import add_sums, sum_block

#: The memory of a block's runs and sums, in bytes per pixel, if objects are a few pixels wide.
_SUM_BYTES_PER_PIXEL = 8
#: The copies of a block in memory: as it is read, and padded or converted.
_BLOCK_COPY_COUNT = 2

#: An image with at most this many ids is tested for being a map of classes.
_MAX_CHECKED_ID_COUNT = 3


def measure_objects(
    labels: Array | ArrayLike,
    image: Array | ArrayLike | None = None,
    *,
    spacing: Sequence[float] | float | None = None,
    unit: str | None = None,
    extra_properties: Sequence[str | Callable[..., Any]] = (),
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Measure the position, size, shape and intensities of each object in one image or volume.

    Dask, Zarr and h5py arrays are read block by block, on the active Dask cluster if there is one.

    Parameters
    ----------
    labels : array-like or Image of shape (*spatial)
        One positive id per object, and 0 for the background. Ids may be sparse and have any size.
    image : array-like or Image of shape (*spatial) or (*spatial, n_channels), optional
        The intensities. An Image also supplies its channel names and its spacing.
    spacing : float or sequence of float, optional
        The distance between pixels along each spatial axis, if neither argument has one.
    unit : str, optional
        The unit of length of the table, such as ``"um"``. An Image's spacing is converted to it,
        and ``spacing`` is assumed to be in it. By default, that of the Image.
    extra_properties : sequence of str or callable, default=()
        More properties of `skimage.measure.regionprops`, such as ``"solidity"`` or
        ``"intensity_median"``, or functions as it takes them. scikit-image computes these, which
        is slower, and needs each object's bounding box to fit in memory.
    n_jobs : int, optional
        The number of threads. None uses every core.

    Returns
    -------
    pandas.DataFrame
        A row per object in increasing order of id, with scikit-image's column names: ``label``,
        ``centroid-<axis>``, ``bbox-<index>``, ``touches_border``, ``num_pixels``, ``area`` (the
        volume in 3-D), ``equivalent_diameter_area``, ``extent``, ``axis_major_length`` and
        ``axis_minor_length``; in 2-D ``eccentricity``, ``orientation``, ``perimeter`` and
        ``perimeter_crofton``, and in 3-D ``surface_area``. An ``image`` adds ``intensity_mean``,
        ``intensity_std``, ``intensity_min`` and ``intensity_max``, each followed by
        ``-<channel>`` if it has channels.

        The bounding box is in pixel indices. Other lengths are in ``attrs["unit"]``, which is
        ``"pixel"`` without a spacing, and None for a spacing of unknown unit.

    Examples
    --------
    >>> from skexpert.objects import measure_objects
    >>> table = measure_objects([[1, 1, 0, 7]], [[10, 20, 0, 5]], spacing=0.5, unit="mm")
    >>> table[["label", "area", "intensity_mean"]]
       label  area  intensity_mean
    0      1  0.50            15.0
    1      7  0.25             5.0
    >>> table.attrs["unit"]
    'mm'
    """
    columns, label_image = compute_object_columns(
        labels, image, spacing, unit, extra_properties, n_jobs
    )
    reject_binary_mask(label_image.data, columns["label"], "labels")
    has_few_ids = 0 < len(columns["label"]) <= _MAX_CHECKED_ID_COUNT
    if has_few_ids and has_class_labels(label_image.data, ids_need_background=False):
        raise SampleError(
            "labels looks like a map of classes, but each object needs its own id. Number them "
            "with skexpert.objects.label_objects. If its values are ids, convert it to uint32.",
            "labels",
        )
    table = pd.DataFrame(columns)
    table.attrs["unit"] = label_image.unit if label_image.spacing else "pixel"
    table.attrs["spacing"] = get_spacing(label_image)
    return table


def compute_object_columns(
    labels: Array | ArrayLike,
    image: Array | ArrayLike | None,
    spacing: Sequence[float] | float | None,
    unit: str | None,
    extra_properties: Sequence[str | Callable[..., Any]],
    n_jobs: int | None,
) -> tuple[Columns, Image]:
    """Return the columns of `measure_objects`, and ``labels`` with their spacing and unit.

    Each value is taken for one object, even that of a binary mask.
    """
    label_image, intensity_image = _check_images(labels, image, spacing, unit)
    lengths = get_spacing(label_image)
    suffixes = _list_channel_suffixes(intensity_image)
    if isinstance(extra_properties, str) or callable(extra_properties):
        extra_properties = [extra_properties]
    extras = ExtraProperties(extra_properties, lengths, suffixes) if len(extra_properties) else None

    label_reader = BlockReader(label_image.data, len(lengths))
    image_reader = None
    value_bytes = label_image.dtype.itemsize
    if intensity_image is not None:
        image_reader = BlockReader(intensity_image.data, len(lengths))
        value_bytes += intensity_image.dtype.itemsize * intensity_image.n_channels
    # The blocks follow the chunks of whichever array is lazy.
    is_only_image_lazy = image_reader and image_reader.is_lazy and not label_reader.is_lazy
    grid = BlockGrid(
        image_reader if image_reader and is_only_image_lazy else label_reader,
        _SUM_BYTES_PER_PIXEL + _BLOCK_COPY_COUNT * value_bytes,
        n_jobs,
        allow_cluster=label_reader.is_lazy and (image_reader or label_reader).is_lazy,
    )
    sums = add_sums(grid.map_blocks(partial(sum_block, label_reader, image_reader), grid.regions))

    columns = build_columns(sums, label_image.shape, lengths, suffixes)
    if extras:
        extra_columns = extras.compute_columns(sums, label_reader, image_reader, grid)
        columns |= {name: values for name, values in extra_columns.items() if name not in columns}
    return columns, label_image


def _check_images(
    labels: Any, image: Any, spacing: Sequence[float] | float | None, unit: str | None
) -> tuple[Image, Image | None]:
    """Return both arguments as Images on one grid. The first has the table's spacing and unit."""
    if unit is not None and get_unit_symbol(unit) is None:
        raise ValueError(f"unit must be a unit of length, such as 'um' or 'mm', got {unit!r}.")
    label_image = convert_to_image(check_array(labels, "labels"), "labels", None)
    if label_image.channel_axis is not None:
        raise ValueError(
            f"labels has {label_image.n_channels} channel(s), but must hold one id per pixel. "
            "Convert probabilities with label_objects."
        )
    intensity_image = None
    if image is not None:
        data = check_array(image, "image")
        has_channels = not isinstance(data, Image) and len(data.shape) > label_image.ndim
        intensity_image = convert_to_image(data, "image", None, -1 if has_channels else None)
        label_image = _merge_calibrations(label_image, intensity_image)
        if isinstance(labels, Image) and isinstance(image, Image):
            intensity_image = align_to_grid_of(labels, intensity_image, ("labels", "image"))
        if intensity_image.spatial_shape != label_image.shape:
            raise ValueError(
                f"image has shape {intensity_image.shape}, but labels has {label_image.shape}: "
                "they must match, except for a last axis of channels."
            )
    if unit is not None and label_image.spacing:
        label_image = label_image.replace(spacing=convert_spacing(label_image, unit, "labels"))
    label_image = convert_to_image(label_image, "labels", spacing)
    if unit is not None and not label_image.spacing:
        raise ValueError(f"unit={unit!r} needs the pixel size, but it is unknown: set spacing.")
    return label_image.replace(unit=unit or label_image.unit), intensity_image


def _merge_calibrations(labels: Image, image: Image) -> Image:
    """Return ``labels`` with the spacing of ``image`` if it has none; raise if the two differ."""
    if not image.spacing or len(image.spacing) != labels.ndim:
        return labels
    if not labels.spacing:
        return labels.replace(spacing=image.spacing, unit=image.unit)
    unit = labels.unit or image.unit
    lengths = [convert_length(length, image.unit or unit, unit) for length in image.spacing]
    # With two affines, the axes may be in another order, and `align_to_grid_of` compares them.
    has_affines = labels.affine is not None and image.affine is not None
    if not (has_affines or np.allclose(labels.spacing, lengths, SPACING_TOLERANCE, 0)):
        raise ValueError(
            f"labels has spacing={labels.spacing} and unit={labels.unit!r}, but image has "
            f"spacing={image.spacing} and unit={image.unit!r}. Correct one with Image.replace."
        )
    return labels.replace(unit=unit)


def _list_channel_suffixes(image: Image | None) -> list[str]:
    """Return the suffix of each channel's column names."""
    if image is None:
        return []
    if image.channel_axis is None and image.channel_names is None:
        return [""]
    return [f"-{name}" for name in image.channel_names or range(image.n_channels)]
