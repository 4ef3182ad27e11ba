"""The labeled regions of the training images, read once and held in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.labels import Labels, count_class_pixels
from ..._core.lazy.points import compute_point_bounding_box
from ..._core.lazy.regions import Region, align_to_grid, expand_region, get_region_shape
from ..._core.lazy.tiling import materialize_array
from ..._core.runtime.progress import track_progress
from ..._core.typing import Array
from .._labels import find_labeled_region, get_labels_at, sample_labeled_pixels
from .._network_base import TrainingSet
from ._slicing import SlicingScheme

#: A sample's index, and a region of that sample.
type SampleRegion = tuple[int, Region]

#: The memory budget, in float32 values.
_MAX_VALUES = 2**26
#: The number of labeled pixels that are sampled to choose grid cells.
_SAMPLED_PIXEL_COUNT = 2**15
#: The in-plane margins around the labels, in pixels, in order of preference.
_MARGINS = (48, 32, 24, 16)
#: The lengths of a grid cell: in sections, in pixels within a section, and in isotropic voxels.
_CELL_SECTION_COUNT = 4
_CELL_PLANE_LENGTH = 256
_CELL_CUBE_LENGTH = 64
#: Labels on less than this fraction of their bounding boxes are sparse.
_MAX_SPARSE_FRACTION = 0.01
#: Bounding boxes of sparse labels with more pixels than this are read as grid cells.
_MAX_SPARSE_BOX_PIXELS = 2**22


class TrainingData(NamedTuple):
    """Blocks of pixels, flattened and concatenated.

    Attributes
    ----------
    values : ndarray of shape (n_pixels, n_channels)
    labels : ndarray of shape (n_pixels,)
        Class indices, or -1.
    shapes : list of tuple
        The blocks' spatial shapes.
    weights : ndarray of shape (n_pixels,) or None
        The weights of the labeled pixels, unless all are equal.
    """

    values: NDArray
    labels: NDArray
    shapes: list[tuple[int, ...]]
    weights: NDArray | None = None

    def split_blocks(self, rows: NDArray) -> list[NDArray]:
        """Return views of an array of one row per pixel, in the shapes of the blocks."""
        starts = np.cumsum([math.prod(shape) for shape in self.shapes[:-1]], dtype=int)
        return [
            part.reshape(*shape, *part.shape[1:])
            for part, shape in zip(np.split(rows, starts), self.shapes, strict=True)
        ]

    def sample_block_indices(
        self, n_pixels: float, n_classes: int, rng: np.random.Generator
    ) -> list[int]:
        """Return the indices of random blocks that hold about ``n_pixels``, and every class."""
        labels = self.split_blocks(self.labels)
        selected = []
        missing_classes = set(range(n_classes))
        for i in rng.permutation(len(labels)).tolist():
            new_classes = {k for k in missing_classes if (labels[i] == k).any()}
            if new_classes or n_pixels > 0:
                selected.append(i)
                n_pixels -= labels[i].size
                missing_classes -= new_classes
        return selected

    def balance_classes(self, exponent: float) -> TrainingData:
        """Return the data with each weight times its class's pixel count to ``-exponent``."""
        counts = np.bincount(self.labels[self.labels >= 0])
        factors = (np.maximum(counts, 1) / counts.max()) ** -exponent
        weights = factors.astype(np.float32)[self.labels]
        return self._replace(weights=weights if self.weights is None else weights * self.weights)

    def get_block_indices(self, pixels: NDArray) -> NDArray:
        """Return the block of each of the flat indices ``pixels``."""
        return np.cumsum(list(map(math.prod, self.shapes))).searchsorted(pixels, "right")

    def compute_block_weights(self) -> NDArray:
        """Return the mean weight of each block's labels.

        Sampling patches in proportion to them spends no time on blocks of little weight.
        """
        if self.weights is None:
            return np.ones(len(self.shapes), np.float32)
        pairs = zip(self.split_blocks(self.weights), self.split_blocks(self.labels), strict=True)
        return np.array([weights[labels >= 0].mean() for weights, labels in pairs], np.float32)

    def normalize_block_weights(self) -> TrainingData:
        """Return the data with each block's weights divided by their mean."""
        if self.weights is None:
            return self
        means = np.repeat(self.compute_block_weights(), list(map(math.prod, self.shapes)))
        return self._replace(weights=np.where(self.labels >= 0, self.weights, 0) / means)

    def get_weights(self, pixels: NDArray) -> NDArray:
        """Return the weights of the pixels with the flat indices ``pixels``."""
        return np.ones(len(pixels)) if self.weights is None else self.weights[pixels]


def read_training_data(
    arrays: Sequence[Array],
    training_set: TrainingSet,
    slicing: SlicingScheme,
    rng: np.random.Generator,
    verbose: int,
) -> TrainingData:
    """Read the regions of ``arrays`` around the labeled pixels, within the memory budget."""
    _, labels, weights, fill_value, balance = training_set
    classes = balance.classes
    is_stack = len(labels[0].shape) == 3 and len(slicing.axes) == 1
    section_axis = slicing.axes[0] if is_stack else None
    n_channels = arrays[0].shape[-1]
    max_pixels = _MAX_VALUES // (n_channels + 1)
    regions = _choose_regions(labels, classes, fill_value, section_axis, max_pixels, rng)
    n_pixels = _count_pixels(regions)
    data = TrainingData(
        np.empty((n_pixels, n_channels), np.float32),
        np.full(n_pixels, -1, np.int16),
        [get_region_shape(region) for _, region in regions],
    )
    blocks = list(
        zip(regions, data.split_blocks(data.values), data.split_blocks(data.labels), strict=True)
    )
    for (i, region), values, indices in track_progress(blocks, "Reading labeled regions", verbose):
        values[:] = materialize_array(arrays[i], region=region)
        block_labels = labels[i][region]
        for k, value in enumerate(classes):
            indices[block_labels == value] = k
    data.values.clip(-1e30, 1e30, out=data.values)  # Interpolating infinities would give NaN.
    if weights is None:
        return data
    flat_weights = np.concatenate([weights[i][region].ravel() for i, region in regions])
    is_labeled = data.labels >= 0
    # Only pixels that were labeled by inference, such as an exterior, have no weight.
    flat_weights[is_labeled & (flat_weights == 0)] = flat_weights[is_labeled].max()
    return data._replace(weights=flat_weights) if np.ptp(flat_weights[is_labeled]) else data


def _choose_regions(
    labels: Sequence[Labels],
    classes: NDArray,
    fill_value: int,
    section_axis: int | None,
    max_pixels: int,
    rng: np.random.Generator,
) -> list[SampleRegion]:
    """Return regions around all labels if they fit in ``max_pixels``, or else a random subset."""
    axes = range(len(labels[0].shape))

    def add_margin(regions: list[SampleRegion], margin: int) -> list[SampleRegion]:
        halo = tuple(1 if axis == section_axis else margin for axis in axes)
        return [(i, expand_region(region, halo, labels[i].shape)[0]) for i, region in regions]

    extents = [(i, *find_labeled_region(label, fill_value)) for i, label in enumerate(labels)]
    bounding_boxes = add_margin([(i, region) for i, region, count in extents if count], _MARGINS[0])
    box_pixels = _count_pixels(bounding_boxes)
    is_subsampled = any(getattr(label, "is_subsampled", False) for label in labels)
    labeled_count = sum(count for *_, count in extents)
    is_sparse = labeled_count < _MAX_SPARSE_FRACTION * box_pixels and not is_subsampled
    if box_pixels <= (min(max_pixels, _MAX_SPARSE_BOX_PIXELS) if is_sparse else max_pixels):
        return bounding_boxes
    if section_axis is None and len(axes) == 3:
        cell_shape = [_CELL_CUBE_LENGTH] * 3
    else:
        cell_shape = [
            _CELL_SECTION_COUNT if a == section_axis else _CELL_PLANE_LENGTH for a in axes
        ]
    cells, required_count = _sample_cells(labels, classes, cell_shape, rng)
    if not is_sparse:
        cells = [(i, align_to_grid(region, cell_shape, labels[i].shape)) for i, region in cells]
    # A narrower margin costs less accuracy than dropping some of few labels.
    for margin in _MARGINS if is_sparse else _MARGINS[:1]:
        regions = add_margin(cells, margin)
        if box_pixels <= min(_count_pixels(regions), max_pixels):
            return bounding_boxes
        if _count_pixels(regions) <= max_pixels:
            break
    cumulative_pixels = np.cumsum([_count_pixels([region]) for region in regions])
    count = max(int(cumulative_pixels.searchsorted(max_pixels, "right")), required_count)
    return sorted(regions[:count], key=lambda item: (item[0], *(part.start for part in item[1])))


def _count_pixels(regions: Sequence[SampleRegion]) -> int:
    return sum(math.prod(get_region_shape(region)) for _, region in regions)


def _sample_cells(
    labels: Sequence[Labels], classes: NDArray, cell_shape: Sequence[int], rng: np.random.Generator
) -> tuple[list[SampleRegion], int]:
    """Sample labeled pixels, and return their bounding box in each grid cell, in random order.

    Also return the number of leading cells that together contain every class.
    """
    counts = count_class_pixels(labels, classes)
    pixels = sample_labeled_pixels(labels, classes, counts, _SAMPLED_PIXEL_COUNT, rng)
    values = np.concatenate(list(map(get_labels_at, labels, pixels, strict=True)))
    sample_indices = np.repeat(np.arange(len(labels)), list(map(len, pixels)))
    points = np.hstack([np.unravel_index(p, y.shape) for p, y in zip(pixels, labels, strict=True)])
    order = rng.permutation(len(values))
    first_of_class = order[np.unique(values[order], return_index=True)[1]]
    keys = list(map(tuple, np.column_stack([sample_indices, points.T // cell_shape]).tolist()))
    members: dict[tuple[int, ...], list[int]] = {}
    for j in [*first_of_class, *order]:
        members.setdefault(keys[j], []).append(j)
    cells = [(key[0], compute_point_bounding_box(points[:, js])) for key, js in members.items()]
    return cells, len({keys[j] for j in first_of_class})
