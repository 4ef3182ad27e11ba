"""The graph cut's energy on one block of an image, and its minimization."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..._core.lazy.regions import Region, split_shape
from ..._core.lazy.tiling import materialize_array
from ..._core.runtime.threads import map_in_threads
from .._base import compute_weighted_argmax
from ._image_terms import (
    ForegroundStatistics,
    compute_continuation_costs,
    compute_gradient_flux,
    compute_similarity,
    get_neighbor_regions,
)
from ._min_cut import GridGraph, estimate_grid_bytes

#: Smaller probabilities are clipped to this, so that every cost is finite.
MIN_PROBABILITY = np.finfo(np.float32).eps

#: Each term is rounded to a multiple of one over this.
_QUANTIZATION_SCALE = 2**20
#: The number of pixels whose terms are computed together, so that they stay in the CPU cache.
_TILE_PIXEL_COUNT = 2**16


@dataclass
class Energy:
    """An energy's weights and the statistics of the whole image, which all blocks share."""

    class_weights: NDArray
    distances: NDArray
    smoothness: float
    flux: float
    continuation: float
    foreground: int
    line_length: int
    n_threads: int
    sigma: float = 1.0
    statistics: ForegroundStatistics = ForegroundStatistics(0.0, 1.0, 1.0)  # noqa: RUF009 (frozen)

    @property
    def _max_edge_sum(self) -> float:
        return 2 * len(self.distances) * (self.smoothness + self.continuation)

    @property
    def _dtype(self) -> type:
        # Two pixels' excesses differ by at most four edge sums and two unary costs.
        return np.int32 if self._max_edge_sum <= 256 else np.int64

    def estimate_bytes(self, shape: tuple[int, ...]) -> int:
        """Return the bytes for a block of ``shape``, without its inputs and PyMaxflow's graph."""
        extra_bytes_per_pixel = 4 * bool(self.flux) + 8 * bool(self.continuation)
        if len(self.class_weights) > 2:
            extra_bytes_per_pixel += np.dtype(self._dtype).itemsize * (len(shape) + 1) + 2
        return estimate_grid_bytes(shape, self._dtype) + extra_bytes_per_pixel * math.prod(shape)

    def minimize(self, probabilities: NDArray, image: NDArray | None, max_bytes: int) -> NDArray:
        """Return a block's class indices. ``image`` is float32, with a channel axis."""
        if not (self.smoothness or self.flux or self.continuation):
            return self._compute_argmax_labels(probabilities)
        if probabilities.shape[-1] == 2:
            graph = self._build_binary_graph(probabilities, image)
            return graph.compute_min_cut(max_bytes).view(np.uint8)
        return self._run_alpha_expansion(probabilities, image, max_bytes)

    def _compute_argmax_labels(self, probabilities: NDArray) -> NDArray:
        """Return the class indices that minimize the unary term alone."""
        n_classes = probabilities.shape[-1]
        classes = np.arange(n_classes, dtype=np.min_scalar_type(n_classes - 1))
        labels = np.empty(probabilities.shape[:-1], classes.dtype)

        def fill_tile(region: Region) -> None:
            labels[region] = compute_weighted_argmax(
                _read_probabilities(probabilities, region), self.class_weights, classes
            )

        self._map_tiles(fill_tile, labels.shape)
        return labels

    def _build_binary_graph(self, probabilities: NDArray, image: NDArray | None) -> GridGraph:
        """Build the graph whose source side is class 1."""
        shape = probabilities.shape[:-1]
        graph = GridGraph(shape, self._dtype, self.n_threads)
        if self.flux and image is not None:
            lazy_flux = compute_gradient_flux(image, self.statistics, self.distances)
            flux = materialize_array(lazy_flux)[..., 0]
        if self.continuation and image is not None:
            continuation_costs = materialize_array(
                compute_continuation_costs(
                    image, self.statistics, self.distances, self.line_length, self.n_threads
                )
            )

        def fill_tile(region: Region) -> None:
            block = _read_probabilities(probabilities, region)
            gain = self._compute_unary_cost(block[..., 0], 0) - self._compute_unary_cost(
                block[..., 1], 1
            )
            if self.flux:
                gain += flux[region] * np.float32(-self.flux if self.foreground else self.flux)
            # A gain above the sum of a pixel's edge capacities already determines its class.
            bound = 1.001 * self._max_edge_sum + 1
            graph.excess[region] = _quantize_costs(gain.clip(-bound, bound, out=gain))
            for axis, (forward, backward) in enumerate(graph.residual):
                pixels, neighbors = get_neighbor_regions(region, axis, shape)
                forward_cost = backward_cost = self._compute_edge_weights(
                    image, pixels, neighbors, axis
                )
                if self.continuation and axis >= len(shape) - 2:
                    axis_costs = continuation_costs[..., axis - len(shape)]
                    forward_end, backward_end = (
                        (pixels, neighbors) if self.foreground else (neighbors, pixels)
                    )
                    forward_cost = forward_cost + axis_costs[forward_end] * np.float32(
                        self.continuation
                    )
                    backward_cost = backward_cost + axis_costs[backward_end] * np.float32(
                        self.continuation
                    )
                    forward[pixels] = _quantize_costs(forward_cost)
                    backward[pixels] = _quantize_costs(backward_cost)
                else:
                    forward[pixels] = _quantize_costs(forward_cost)
                    backward[pixels] = forward[pixels]

        self._map_tiles(fill_tile, shape)
        return graph

    def _run_alpha_expansion(
        self, probabilities: NDArray, image: NDArray | None, max_bytes: int
    ) -> NDArray:
        """Apply alpha-expansion moves, cycling through the classes until none lowers the energy."""
        labels = self._compute_argmax_labels(probabilities)
        shape = labels.shape
        n_classes = probabilities.shape[-1]
        edges: NDArray = np.zeros((len(shape), *shape), self._dtype)

        def fill_edges(region: Region) -> None:
            for axis, weights in enumerate(edges):
                pixels, neighbors = get_neighbor_regions(region, axis, shape)
                weights[pixels] = _quantize_costs(
                    self._compute_edge_weights(image, pixels, neighbors, axis)
                )

        self._map_tiles(fill_edges, shape)
        converged_count = 0
        for alpha in itertools.cycle(range(n_classes)):
            graph = self._build_expansion_graph(probabilities, labels, edges, alpha)
            is_changed = graph.compute_min_cut(max_bytes)
            del graph  # Release its memory before the next one is built.
            labels[is_changed] = alpha
            # The cut is the smallest optimal one, so it is empty unless the energy falls.
            converged_count = 1 if is_changed.any() else converged_count + 1
            if converged_count == n_classes:
                break
        return labels

    def _build_expansion_graph(
        self, probabilities: NDArray, labels: NDArray, edges: NDArray, alpha: int
    ) -> GridGraph:
        """Build the graph whose source side changes to class ``alpha``."""
        graph = GridGraph(labels.shape, self._dtype, self.n_threads)

        def fill_tile(region: Region) -> None:
            block = probabilities[region]
            current_labels = labels[region]
            current = np.take_along_axis(block, current_labels[..., np.newaxis], axis=-1)[..., 0]
            graph.excess[region] = _quantize_costs(
                self._compute_unary_cost(current, current_labels)
            )
            graph.excess[region] -= _quantize_costs(
                self._compute_unary_cost(block[..., alpha], alpha)
            ).astype(self._dtype)
            for axis, (forward, backward) in enumerate(graph.residual):
                pixels, neighbors = get_neighbor_regions(region, axis, labels.shape)
                first, second = labels[pixels], labels[neighbors]
                weight = edges[axis][pixels]
                # If the two differ, the first gains the weight by changing, and loses it
                # again unless the second also becomes alpha.
                can_change = first != alpha
                graph.excess[pixels] += weight * (can_change & (first != second))
                forward[pixels] = weight * (can_change & (second != alpha))
                backward[pixels] = weight * (can_change & (first == second))
                # If the first is alpha already, the second gains it.
                start = max(region[axis].start - 1, 0)
                previous_region = (
                    *region[:axis],
                    slice(start, region[axis].stop - 1),
                    *region[axis + 1 :],
                )
                pixels, neighbors = get_neighbor_regions(previous_region, axis, labels.shape)
                borders_alpha = (labels[pixels] == alpha) & (labels[neighbors] != alpha)
                graph.excess[neighbors] += edges[axis][pixels] * borders_alpha

        self._map_tiles(fill_tile, labels.shape)
        return graph

    def _compute_unary_cost(self, probability: NDArray, classes: int | NDArray) -> NDArray:
        """Return ``-log(probability * class weight)``, with the largest weight scaled to 1."""
        offsets = np.log(self.class_weights.max() / self.class_weights).astype(np.float32)
        clipped = np.maximum(probability.astype(np.float32, copy=False), MIN_PROBABILITY)
        return offsets[classes] - np.log(clipped, out=clipped)

    def _compute_edge_weights(
        self, image: NDArray | None, pixels: Region, neighbors: Region, axis: int
    ) -> NDArray | np.float32:
        """Return the smoothness cost between two regions that are neighbors along ``axis``."""
        weight = np.float32(self.smoothness / self.distances[axis])
        if image is None or not weight:
            return weight
        return weight * compute_similarity(image[pixels], image[neighbors], self.sigma)

    def _map_tiles(self, function: Callable[[Region], None], shape: tuple[int, ...]) -> None:
        tile_shape = [
            max(_TILE_PIXEL_COUNT // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))
        ]
        map_in_threads(function, split_shape(shape, tile_shape), self.n_threads)


def _quantize_costs(values: NDArray | np.float32) -> NDArray:
    """Round costs to integer capacities, in a floating-point dtype."""
    return np.rint(values * np.float32(_QUANTIZATION_SCALE))


def _read_probabilities(probabilities: NDArray, region: Region) -> NDArray:
    """Return the probabilities in ``region`` as float32; raise ValueError if they are invalid."""
    block = np.asarray(probabilities[region], np.float32)
    total = sum(block[..., k] for k in range(1, block.shape[-1])) + block[..., 0]
    if np.isnan(minimum := block.min()):
        raise ValueError("probabilities contains NaN.")
    if minimum < -1e-6 or not 0.99 < total.min() <= total.max() < 1.01:
        raise ValueError(
            "probabilities must be non-negative and sum to 1 over the last axis, one entry per "
            f"class; got values from {minimum:.3g} and sums from {total.min():.3g} to "
            f"{total.max():.3g}. For a foreground map p, pass np.stack([1 - p, p], axis=-1)."
        )
    return block
