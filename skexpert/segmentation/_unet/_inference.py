"""Tiled inference: the network's probabilities for any region of an image."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.lazy.operations import cache_array, derive_lazy_array, map_overlap
from ..._core.lazy.regions import Region, expand_region, get_region_shape
from ..._core.lazy.tiling import LazyArray
from ..._core.runtime.threads import raise_if_cancelled
from ..._core.typing import Array
from . import _pixels
from ._batch_layout import PaddingMode
from ._compiled_executor import CompiledExecutor, compile_ensemble
from ._execution_plan import compute_receptive_radius, compute_spec_levels
from ._layers import Layer, get_layer_specs, is_valid_unet, trim_head
from ._plane_windows import PaddedAxis, WindowExecutor, WindowRequest
from ._slicing import SlicingScheme


class Network(NamedTuple):
    """An ensemble of trained networks of one architecture, whose scores are averaged.

    ``input_scaling`` holds each channel's gain, then its offset. With ``replicates_edges``, each
    layer pads an image with its edge instead of zeros. With ``smooths_scores``, each plane's scores
    pass through `_smooth_scores`.
    """

    members: Sequence[Sequence[Layer]]
    slicing: SlicingScheme
    input_scaling: NDArray
    n_classes: int
    replicates_edges: bool = False
    smooths_scores: bool = False

    def has_consistent_shapes(self, input_shape: Sequence[int]) -> bool:
        """Return whether its arrays match one another and an input of (*spatial, channels)."""
        axes, neighbors = self.slicing
        n_channels, remainder = divmod(input_shape[-1], 3 if neighbors == "channels" else 1)
        valid_axes = [(0,), (1,), (2,), (0, 1, 2)] if len(input_shape) == 4 else [(0,)]
        n_inputs = n_channels * (3 if neighbors else 1)
        return (
            tuple(axes) in valid_axes
            and neighbors in (None, "adjacent", "channels")
            and not remainder
            and np.asarray(self.input_scaling).shape == (2, n_channels)
            and all(is_valid_unet(layers, n_inputs, self.n_classes) for layers in self.members)
            and len(set(map(get_layer_specs, self.members))) == 1
        )


#: Creates the executor of a request, given the number of threads.
type ExecutorFactory = Callable[[WindowRequest, int], WindowExecutor]


def predict_probabilities(
    network: Network,
    array: Array,
    offsets: NDArray,
    get_thread_count: Callable[[], int],
    device: str = "cpu",
) -> LazyArray:
    """Return the lazy softmax of ``offsets`` plus the mean scores of all slicing axes."""
    n_classes = network.n_classes
    offsets = np.asarray(offsets, np.float32)
    if not (network.has_consistent_shapes(array.shape) and offsets.shape == (n_classes,)):
        raise ValueError("The fitted model is corrupt: its arrays have inconsistent shapes.")
    make_executor = _choose_executor(network, device)
    axis_scores = [
        _predict_axis_scores(network, make_executor, array, axis, get_thread_count)
        for axis in network.slicing.axes
    ]
    if network.smooths_scores:
        axis_scores = list(map(_smooth_scores, axis_scores, network.slicing.axes, strict=True))
    total = axis_scores[0] if len(axis_scores) == 1 else _sum_axis_scores(axis_scores)
    slope = 1 / (len(axis_scores) * len(network.members))

    def compute_region(region: Region) -> NDArray:
        block = np.ascontiguousarray(total[region])
        rows = block.reshape(-1, n_classes, copy=False)
        _pixels.apply_softmax(rows, slope, offsets, get_thread_count())
        return block

    return derive_lazy_array(compute_region, [total], n_classes)


def _sum_axis_scores(axis_scores: Sequence[LazyArray]) -> LazyArray:
    """Return the lazy sum of the scores, minus that of class 0, which leaves the softmax as it is.

    The axes' caches thus hold one class less. That allows larger blocks, with less halo to compute.
    """
    n_classes = axis_scores[0].shape[-1]
    halo = (0,) * (axis_scores[0].ndim - 1)
    differences = [
        cache_array(map_overlap(lambda x: x[..., 1:] - x[..., :1], scores, n_classes - 1, halo))
        for scores in axis_scores
    ]

    def compute_region(region: Region) -> NDArray:
        total = np.zeros((*get_region_shape(region), n_classes), np.float32)
        total[..., 1:] = reduce(np.add, (array[region] for array in differences))
        return total

    return derive_lazy_array(compute_region, differences, n_classes, bytes_per_pixel=12 * n_classes)


def _choose_executor(network: Network, device: str) -> ExecutorFactory:
    """Return the compiled kernels for "cpu", and torch for any other ``device``."""
    members = [trim_head(layers, network.n_classes) for layers in network.members]
    if device == "cpu":
        padding_mode: PaddingMode = "edge" if network.replicates_edges else "constant"
        return partial(CompiledExecutor, compile_ensemble(members), padding_mode)
    from ._torch_executor import TorchExecutor

    return partial(TorchExecutor, members, network.replicates_edges, device)


def _smooth_scores(scores: LazyArray, normal_axis: int) -> LazyArray:
    """Filter each plane by (1, 2, 1) / 4 along both axes, with its edge replicated.

    Scribbles say too little about outlines to teach the head to tell its 2 x 2 pixels apart. This
    turns constant blocks into their bilinear interpolation.
    """
    ndim = scores.ndim - 1
    halo = tuple(int(ndim == 2 or axis != normal_axis) for axis in range(ndim))

    def smooth_block(block: NDArray) -> NDArray:
        for axis in np.flatnonzero(halo):
            rows = block.swapaxes(0, axis)
            smoothed = np.empty_like(rows)
            pair_sums = rows[:-1] + rows[1:]
            smoothed[:-1] = pair_sums
            smoothed[-1] = 2 * rows[-1]
            smoothed[1:] += pair_sums
            smoothed[0] += 2 * rows[0]
            smoothed *= 0.25
            block = smoothed.swapaxes(0, axis)
        return block

    return map_overlap(smooth_block, scores, scores.shape[-1], halo)


def _predict_axis_scores(
    network: Network,
    make_executor: ExecutorFactory,
    array: Array,
    axis: int,
    get_thread_count: Callable[[], int],
) -> LazyArray:
    """Return the lazy class scores of the planes normal to ``axis``, summed over the members."""
    specs = get_layer_specs(network.members[0])
    neighbors = network.slicing.neighbors
    levels = compute_spec_levels(specs)
    spatial_shape = array.shape[:-1]
    added_axis_count = 3 - len(spatial_shape)
    volume_halo = [compute_receptive_radius(specs)] * 3
    volume_halo[axis] = int(neighbors == "adjacent")
    halo = tuple(volume_halo[added_axis_count:])

    def select_in_plane[T](values: Sequence[T]) -> tuple[T, ...]:
        return tuple(value for i, value in enumerate(values, added_axis_count) if i != axis)

    def view_as_planes(block: NDArray) -> NDArray:
        return np.moveaxis(block[(np.newaxis,) * added_axis_count], axis, 0)

    axes = tuple(PaddedAxis(length, 2 ** max(levels)) for length in select_in_plane(spatial_shape))

    def compute_region(region: Region) -> NDArray:
        outer, inner = expand_region(region, halo, spatial_shape)
        scores = np.empty((*get_region_shape(region), network.n_classes), np.float32)
        targets = view_as_planes(scores)
        bounds = tuple((part.start, part.stop) for part in select_in_plane(region))
        n_threads = get_thread_count()
        executor = make_executor(WindowRequest(axes, bounds, len(targets)), n_threads)
        batch_size, padded_indices, input_offsets, score_offsets = executor.layout
        block = np.ascontiguousarray(array[outer], np.float32)
        planes = view_as_planes(block)
        # Indices beyond the halo fill up whole tiles, and affect no score of the region.
        rows, columns = (
            (padded_axis.convert_to_pixels(indices).clip(part.start, part.stop - 1) - part.start)
            * (stride // block.itemsize)
            for padded_axis, indices, part, stride in zip(
                axes, padded_indices, select_in_plane(outer), planes.strides[1:3], strict=True
            )
        )
        first_plane = 0 if added_axis_count else inner[axis].start
        for start in range(0, len(targets), batch_size):
            # A last, partial batch is filled by repeating a plane.
            indices = first_plane + np.arange(start, start + batch_size).clip(0, len(targets) - 1)
            _pixels.encode_planes(
                block.ravel(),
                _locate_planes(planes, indices, neighbors),
                rows,
                columns,
                network.input_scaling,
                executor.inputs,
                input_offsets,
                n_threads,
            )
            for i, head in enumerate(executor.compute_heads()):
                batch_targets = targets[start : start + batch_size]
                _pixels.unfold_scores(head, score_offsets, batch_targets, i > 0, n_threads)
                raise_if_cancelled()
        return scores

    floats_per_pixel = sum(spec.n_in / 4**level for spec, level in zip(specs, levels, strict=False))
    bytes_per_pixel = int(4 * floats_per_pixel) + 12 * network.n_classes
    return derive_lazy_array(compute_region, [array], network.n_classes, halo, bytes_per_pixel)


def _locate_planes(planes: NDArray, indices: NDArray, neighbors: str | None) -> NDArray:
    """Return the offsets, in floats, of the planes ``indices`` and of any ``neighbors``."""
    stride = planes.strides[0] // planes.itemsize
    indices = indices[:, np.newaxis]
    if neighbors == "channels":
        return indices * stride + np.arange(3) * planes.shape[-1] // 3
    if neighbors == "adjacent":
        indices = (indices + np.array([0, -1, 1])).clip(0, len(planes) - 1)
    return indices * stride
