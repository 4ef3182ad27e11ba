"""Properties that scikit-image computes from complete objects, in a second pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from skimage.measure import regionprops_table

from .._core.lazy.regions import get_region_shape
from .._core.memory import check_available_memory
from ._blocks import BlockGrid, BlockReader
from ._columns import Columns
from ._sums import ObjectSums

#: The memory of renumbering a region's objects, in bytes per pixel.
_BYTES_PER_PIXEL = 24


class ExtraProperties:
    """The ``extra_properties`` of `measure_objects`, which the constructor validates."""

    def __init__(
        self,
        properties: Sequence[str | Callable[..., Any]],
        spacing: Sequence[float],
        channel_suffixes: Sequence[str],
    ) -> None:
        self._names = [item for item in properties if not callable(item)]
        self._functions = [item for item in properties if callable(item)]
        self._spacing = spacing
        labels = np.zeros((1,) * len(spacing), np.int32)
        channel_count = len(channel_suffixes)
        gray = np.zeros(labels.shape) if channel_count else None
        try:
            gray_columns = self._call_regionprops(labels, gray)
        except (AttributeError, NotImplementedError) as error:
            raise ValueError(f"extra_properties={properties!r} is invalid: {error}") from error
        if names := [name for name, column in gray_columns.items() if column.dtype == object]:
            raise ValueError(f"extra_properties must be numbers, but {names} are not.")
        image = np.zeros((*labels.shape, channel_count)) if channel_count else None
        self._empty_columns = self._call_regionprops(labels, image)
        #: The final name of each column. Those that a channel axis adds end in a channel index.
        self._column_names = {name: name for name in self._empty_columns}
        for name in self._empty_columns.keys() - gray_columns.keys():
            stem, channel = name.rsplit("-", 1)
            self._column_names[name] = stem + channel_suffixes[int(channel)]

    def compute_columns(
        self, sums: ObjectSums, labels: BlockReader, image: BlockReader | None, grid: BlockGrid
    ) -> Columns:
        """Return the columns for ``sums``, reading the objects that start in a block together."""
        ndim = len(labels.shape)
        starts = sums.moments.starts[:, -ndim:]
        stops = sums.moments.stops[:, -ndim:]
        block_positions = pd.DataFrame(starts // grid.block_shape)
        groups = list(block_positions.groupby(list(range(ndim))).indices.values())
        tasks = [(sums.ids[rows], starts[rows].min(0), stops[rows].max(0)) for rows in groups]

        def measure_group(task: tuple[NDArray, NDArray, NDArray]) -> Columns:
            ids, start, stop = task
            region = tuple(map(slice, start.tolist(), stop.tolist(), strict=True))
            shape = get_region_shape(region)
            check_available_memory(
                _BYTES_PER_PIXEL * math.prod(shape),
                f"Reading complete objects, in a region of shape {shape},",
                "Without extra_properties, objects of any size are measured block by block.",
            )
            block = labels.read(region)[..., 0].astype(ids.dtype, copy=False)
            indices = ids.searchsorted(block).clip(max=len(ids) - 1)
            renumbered = np.where(ids[indices] == block, indices + 1, 0)
            columns = self._call_regionprops(renumbered, image and image.read(region))
            for name in columns:
                if name.startswith(("centroid_weighted-", "weighted_centroid-")):
                    axis = int(name.split("-")[1])
                    columns[name] = columns[name] + start[axis] * self._spacing[axis]
            return columns

        parts = grid.map_blocks(measure_group, tasks) or [self._empty_columns]
        order = np.concatenate(groups).argsort() if groups else slice(None)
        return {
            final_name: np.concatenate([part[name] for part in parts])[order]
            for name, final_name in self._column_names.items()
        }

    def _call_regionprops(self, labels: NDArray, image: NDArray | None) -> Columns:
        with np.errstate(invalid="ignore"):  # The weighted properties of a black object are NaN.
            return regionprops_table(
                labels, image, self._names, extra_properties=self._functions, spacing=self._spacing
            )
