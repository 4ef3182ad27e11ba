"""The voxel grid of the detection, and the coarser grid of cells for its background."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..._core.finite_values import check_finite
from ..._core.image import Image
from ..._core.lazy.dask_arrays import get_chunk_shape, is_lazy, read_region
from ..._core.lazy.regions import (
    Region,
    align_to_grid,
    convert_to_local,
    expand_region,
    get_region_shape,
    split_region,
)
from ..._core.lazy.tiling import LazyArray, SingleChannelView
from ..._core.runtime.context import get_sample_name
from ..._core.runtime.threads import raise_if_cancelled
from .._filters import average_bins, interpolate_bins
from .._units import get_spacing_um

_VOXELS_PER_RADIUS = 5
# The values that are read at once, unless a chunk has more.
_VALUES_PER_READ = 2**23


class DetectionGrid:
    """A volume that is binned until the plaque ``radius`` spans fewer than ten voxels.

    Its sections are divided into cells of ``strides`` voxels, about ``cell_size`` micrometers wide.
    """

    def __init__(self, image: Image, radius: float, cell_size: float) -> None:
        self.image, self._name = image, get_sample_name()
        image_spacing = np.array(get_spacing_um(image))
        bins = (radius / _VOXELS_PER_RADIUS / image_spacing + 1e-6).clip(1, image.spatial_shape)
        self.bins = bins.astype(int)
        self.spacing = image_spacing * self.bins
        self.shape = tuple((-(-np.array(image.spatial_shape) // self.bins)).tolist())
        strides = np.rint(cell_size / self.spacing[1:]).clip(1, self.shape[1:]).astype(int)
        self.strides = (1, *strides.tolist())

    def count_voxels(self, length: float) -> tuple[int, ...]:
        """Return the number of voxels that span ``length`` micrometers, per axis."""
        return tuple(math.ceil(length / step - 1e-6) for step in self.spacing)

    def compute_border_distances(self, voxels: NDArray) -> NDArray:
        """Return the distance of (..., 3) voxels to the border per axis, in micrometers."""
        return np.minimum(voxels + 0.5, np.subtract(self.shape, voxels) - 0.5) * self.spacing

    def convert_to_image(self, region: Region) -> Region:
        """Return the region of the unbinned image that ``region`` covers."""
        return convert_cells_to_voxels(region, self.bins.tolist(), self.image.spatial_shape)

    def convert_to_cells(self, region: Region) -> Region:
        """Return the region of cells that ``region`` intersects."""
        return convert_voxels_to_cells(region, self.strides)

    def expand_to_cells(self, region: Region, halo: Sequence[int]) -> Region:
        """Expand ``region`` by ``halo``, and further to whole cells."""
        return align_to_grid(
            expand_region(region, tuple(halo), self.shape)[0], self.strides, self.shape
        )

    def sample_cells(self, block: NDArray) -> NDArray:
        """Return the center voxel of each cell of ``block``."""
        for axis in (1, 2):
            n, stride = block.shape[axis], self.strides[axis]
            block = block.take(np.minimum(np.arange(0, n, stride) + stride // 2, n - 1), axis)
        return block

    def interpolate_cells(self, cells: NDArray, shape: Sequence[int]) -> NDArray:
        """Interpolate a section's cells to its voxels."""
        return interpolate_bins(
            interpolate_bins(cells, self.strides[2], 1, shape[1]), self.strides[1], 0, shape[0]
        )

    def read(self, region: Region, convert: Callable[[NDArray], NDArray] | None = None) -> NDArray:
        """Read ``region`` with channels last, and apply ``convert`` to each part if it is given."""
        if not (convert or is_lazy(self.image.data) or self.bins.max() > 1):
            return self._read_binned(region)
        out = None
        for part in split_region(region, self._choose_read_shape(get_region_shape(region))):
            raise_if_cancelled()
            values = self._read_binned(part)
            values = convert(values) if convert else values
            if out is None:
                out = np.empty((*get_region_shape(region), *values.shape[3:]), values.dtype)
            out[convert_to_local(part, region)] = values
        assert out is not None
        return out

    def _read_binned(self, region: Region) -> NDArray:
        block = read_region(self.image.data, self.convert_to_image(region))
        if is_lazy(self.image.data):
            check_finite(block, self._name)
        for axis, size in enumerate(self.bins.tolist()):
            if size > 1:
                block = average_bins(block, size, axis)
        return block if self.image.channel_axis else block[..., np.newaxis]

    def _choose_read_shape(self, shape: Sequence[int]) -> list[int]:
        """Return a read shape of whole chunks, so that no chunk is decoded repeatedly."""
        chunks = (get_chunk_shape(self.image.data) or (1, 1, 1))[:3]
        read_shape = (-(-np.array(chunks) // self.bins)).tolist()
        limit = _VALUES_PER_READ / (self.bins.prod() * self.image.n_channels)
        for axis in (2, 1, 0):
            while read_shape[axis] < self.shape[axis] and (
                read_shape[axis] >= shape[axis] or 2 * np.minimum(read_shape, shape).prod() <= limit
            ):
                read_shape[axis] *= 2
        return read_shape


def make_lazy_volume(
    image: Image, compute_region: Callable[[Region], NDArray], dtype: DTypeLike
) -> SingleChannelView:
    """Return a lazy volume of the shape of ``image``, whose regions ``compute_region`` computes."""
    shape, halo = (*image.spatial_shape, 1), (0, 0, 0)
    return SingleChannelView(
        LazyArray(lambda region: compute_region(region)[..., np.newaxis], shape, halo, dtype=dtype)
    )


def convert_cells_to_voxels(
    region: Region, cell_shape: Sequence[int], shape: Sequence[int]
) -> Region:
    """Convert a region of cells of ``cell_shape`` voxels to voxels, clipped to ``shape``."""
    parts = zip(region, cell_shape, shape, strict=True)
    return tuple(slice(s.start * size, min(s.stop * size, n)) for s, size, n in parts)


def convert_voxels_to_cells(region: Region, cell_shape: Sequence[int]) -> Region:
    """Return the region of cells of ``cell_shape`` voxels that intersects ``region``."""
    return tuple(
        slice(s.start // n, -(-s.stop // n)) for s, n in zip(region, cell_shape, strict=True)
    )


def upsample_cells(cells: NDArray, region: Region, cell_shape: Sequence[int]) -> NDArray:
    """Return the voxels of ``region`` by repeating the ``cells`` that intersect it."""
    for axis in (2, 1, 0):
        if (size := cell_shape[axis]) > 1:
            index = np.arange(region[axis].start, region[axis].stop) // size
            cells = cells.take(index - index[0], axis)
    return cells
