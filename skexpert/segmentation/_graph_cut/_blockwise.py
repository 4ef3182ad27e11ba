"""The graph cut in overlapping blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..._core.lazy.operations import BlockwiseArray, cache_array
from ..._core.lazy.regions import (
    Region,
    compute_even_cell_shape,
    divide_rounding_up,
    expand_region,
    get_region_shape,
    get_working_memory,
)
from ..._core.lazy.tiling import LazyArray, materialize_array
from ..._core.typing import Array
from ._energy import Energy
from ._image_terms import estimate_sigma, measure_foreground

#: The fraction of ``working_memory`` that a cut of the whole image may use.
_WHOLE_IMAGE_MEMORY_FRACTION = 0.9
#: The fraction that a cut of one block may use. The rest is for the blocks' inputs.
_BLOCK_MEMORY_FRACTION = 0.5
#: Blocks are not split further once no length exceeds this multiple of the halo.
_MIN_LENGTH_TO_HALO_RATIO = 2


@dataclass
class BlockwiseCut:
    """Minimizes an energy block by block, each with ``halo`` pixels of context."""

    energy: Energy
    probabilities: Array
    image: Array | None
    sigma: float | None
    halo: tuple[int, ...]
    max_bytes: int
    get_thread_count: Callable[[], int]

    def build_lazy_labels(
        self, block_shape: tuple[int, ...], peak_bytes: int, cache_probabilities: bool
    ) -> LazyArray:
        """Return the class indices, with a channel axis.

        ``peak_bytes`` is the memory of one block's cut. With ``cache_probabilities``, those in the
        overlaps are computed once.
        """
        shape = self.probabilities.shape[:-1]
        n_classes = self.probabilities.shape[-1]
        if block_shape != shape:
            self.energy = self._fit_energy(self.probabilities, self.image)
            if cache_probabilities:
                self.probabilities = cache_array(self.probabilities)
        inputs = [
            (array, lambda region: expand_region(region, self.halo, shape)[0])
            for array in (self.probabilities, self.image)
            if array is not None
        ]
        bytes_per_pixel = divide_rounding_up(peak_bytes, math.prod(block_shape))
        dtype = np.min_scalar_type(n_classes - 1)
        labels = BlockwiseArray(
            self._cut_block, (*shape, 1), block_shape, bytes_per_pixel, dtype, inputs
        )
        return cache_array(labels)

    def _fit_energy(self, probabilities: Array, image: Array | None) -> Energy:
        """Return a copy of the energy with the statistics of the whole image."""
        energy = replace(self.energy, n_threads=self.get_thread_count())
        if image is None:
            return energy
        if energy.smoothness:
            energy.sigma = self.sigma or estimate_sigma(image, energy.distances, energy.n_threads)
        if energy.flux or energy.continuation:
            energy.statistics = measure_foreground(image, probabilities, energy.foreground)
        return energy

    def _cut_block(self, region: Region) -> NDArray:
        """Return the class indices in ``region``, from a cut that includes its halo."""
        shape = self.probabilities.shape[:-1]
        padded_region, crop = expand_region(region, self.halo, shape)
        probabilities = materialize_array(self.probabilities, region=padded_region)
        image = None
        if self.image is not None:
            image = np.asarray(materialize_array(self.image, region=padded_region), np.float32)
        if get_region_shape(region) == shape:
            energy = self._fit_energy(probabilities, image)
        else:
            energy = replace(self.energy, n_threads=self.get_thread_count())
        return energy.minimize(probabilities, image, self.max_bytes)[crop][..., np.newaxis]


def compute_max_padded_shape(
    shape: tuple[int, ...], block_shape: Sequence[int], halo: tuple[int, ...]
) -> tuple[int, ...]:
    """Return the shape of the largest block, including its halo."""
    return tuple(
        max(
            min(start + block_length + margin, length) - max(start - margin, 0)
            for start in range(0, length, block_length)
        )
        for length, block_length, margin in zip(shape, block_shape, halo, strict=True)
    )


def choose_block_shape(
    shape: tuple[int, ...], halo: tuple[int, ...], bytes_per_pixel: int, limit_bytes: int
) -> tuple[int, ...]:
    """Return ``shape`` if its cut fits in ``working_memory``, and otherwise a smaller shape."""
    block_shape = list(shape)
    budget = min(_WHOLE_IMAGE_MEMORY_FRACTION * get_working_memory(), limit_bytes)
    while math.prod(compute_max_padded_shape(shape, block_shape, halo)) * bytes_per_pixel > budget:
        budget = min(_BLOCK_MEMORY_FRACTION * get_working_memory(), limit_bytes)
        ratio, axis = max(
            (block_shape[axis] / max(halo[axis], 1), axis) for axis in range(len(shape))
        )
        if ratio <= _MIN_LENGTH_TO_HALO_RATIO:
            break
        (block_shape[axis],) = compute_even_cell_shape([shape[axis]], [block_shape[axis] * 4 // 5])
    return tuple(block_shape)
