"""Volumes in milliliters."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .._core.exceptions import SampleError
from .._core.image import Image
from .._core.labels import count_label_values
from .._core.lazy.file_arrays import iter_array_blocks
from .._core.runtime.context import get_sample_name
from .._core.typing import Samples
from .._core.units import convert_to_millimeters
from .._core.validation import check_images, check_label_values

_CUBIC_MM_PER_ML = 1000


def tissue_volumes(
    labels: Samples,
    *,
    spacing: Sequence[float] | float | None = None,
    classes: ArrayLike | None = None,
) -> pd.DataFrame:
    """Measure the volume of each class in milliliters.

    Parameters
    ----------
    labels : sequence of 3-D arrays or Images
        One label volume per patient, such as ``predict`` gives.
    spacing : sequence of float, optional
        The distance between the voxels of plain arrays. Without a unit, lengths are millimeters.
    classes : array-like, optional
        The label values to measure. By default, all that occur.

    Returns
    -------
    DataFrame
        One row per patient, and one column per class.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert.tissues import tissue_volumes
    >>> labels = np.zeros((20, 20, 20), int)
    >>> labels[:10, :10, :10] = 3
    >>> tissue_volumes([labels], spacing=(5, 1, 1)).to_dict("records")
    [{0: 35.0, 3: 5.0}]
    """
    images = check_images(labels, spacing=spacing)
    names = [get_sample_name(index, "labels") for index in range(len(images))]
    voxel_volumes = list(map(_compute_voxel_volume, images, names, strict=True))
    counts = list(map(_count_voxels, images, names, strict=True))
    values = sorted(set().union(*counts)) if classes is None else np.ravel(classes).tolist()
    rows = [
        [voxel_counts[value] * voxel_volume / _CUBIC_MM_PER_ML for value in values]
        for voxel_counts, voxel_volume in zip(counts, voxel_volumes, strict=True)
    ]
    return pd.DataFrame(rows, columns=values).rename_axis(index="sample", columns="class")


def _compute_voxel_volume(image: Image, name: str) -> float:
    """Return a voxel's volume in cubic millimeters."""
    if image.ndim != 3 or image.channel_axis:
        raise SampleError(
            f"{name} has shape {image.shape}, which is not a 3-D label volume. "
            "For one volume, pass [labels].",
            name,
        )
    if (spacing := convert_to_millimeters(image, name).spacing) is None:
        raise SampleError(f"{name} has no spacing: set spacing=(z, y, x) in millimeters.", name)
    volume = math.prod(spacing)
    if image.affine is None:
        return volume
    # A tilted gantry shears the voxels, which are then smaller than the product of their edges.
    edges = image.affine[:3, :3]
    unsheared_volume = np.linalg.norm(edges, axis=0).prod()
    return volume * abs(np.linalg.det(edges)) / unsheared_volume if unsheared_volume else volume


def _count_voxels(image: Image, name: str) -> Counter[int]:
    """Count the voxels of each label value, reading one block at a time."""
    counts: Counter[int] = Counter()
    for _, block in iter_array_blocks(image.data, name):
        check_label_values(block, name)
        values, block_counts = count_label_values([block])
        counts.update(dict(zip(values.tolist(), block_counts.tolist(), strict=True)))
    return counts
