"""Matching an image's channels to an estimator's by name."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from .exceptions import ChannelNameError
from .finite_values import check_finite
from .image import Image
from .lazy.dask_arrays import convert_to_dask, is_lazy
from .lazy.file_arrays import ensure_channel_axis
from .lazy.operations import map_overlap
from .typing import Array


def match_channels(image: Image, expected_names: Sequence[str] | None, sample_name: str) -> Image:
    """Return ``image`` with the channels called ``expected_names``, in that order.

    Names are compared without regard to case, and other channels are dropped. The image is
    returned unchanged if either side has no names, or if both have a single channel.
    ``sample_name`` identifies the image in the `ChannelNameError` for a missing channel.
    """
    names = image.channel_names
    if names is None or expected_names is None or len(names) == len(expected_names) == 1:
        return image
    index_by_name = {name.casefold(): index for index, name in enumerate(names)}
    index_by_name |= {name: index for index, name in enumerate(names)}
    keys = [name if name in index_by_name else name.casefold() for name in expected_names]
    if not all(key in index_by_name for key in keys):
        cause = (
            f"{sample_name} has the channels {list(names)}, but {list(expected_names)} are "
            "expected."
        )
        remedy = (
            "Rename the channels, or match them by position with image.replace(channel_names=None)."
        )
        raise ChannelNameError(f"{cause} {remedy}", sample_name, cause)
    indices = [index_by_name[key] for key in keys]
    if indices == list(range(len(names))):
        return image
    data = _select_channels(image, indices, sample_name)
    return image.replace(data=data, channel_names=tuple(expected_names))


def _select_channels(image: Image, indices: list[int], sample_name: str) -> Array:
    """Return ``image.data[..., indices]``; for a lazy image, as a Dask array that is not read yet.

    The selection is a node of the lazy graph, so its cost does not depend on the source's chunks.
    """
    if not is_lazy(image.data):
        return np.asarray(image.data)[..., indices]
    ndim = len(image.spatial_shape)
    source = ensure_channel_axis(image.data, ndim, require_finite=False)
    select = partial(_select_finite_channels, indices, sample_name)
    return convert_to_dask(
        map_overlap(select, source, len(indices), (0,) * ndim, dtype=source.dtype)
    )


def _select_finite_channels(indices: list[int], sample_name: str, block: NDArray) -> NDArray:
    """Return the channels ``indices`` of ``block``. Only those must be finite."""
    selected = block.take(indices, axis=-1)
    check_finite(selected, sample_name)
    return selected
