"""The learners applied to the patch around every pixel, without storing the patches."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .._core.lazy.operations import read_symmetric_padded
from .._core.lazy.regions import Region, get_region_shape
from .._core.learning.patches import make_batch_slices
from .._core.runtime.threads import map_in_threads
from .._core.typing import Array
from ..transformations import PatchGrid, TransformationElements
from ._base import ConvolutionalLearner, Predictor
from ._models import MLPHeadModel, SoftGraphModel
from ._pyramid import Pyramid
from ._space import KernelSpace
from ._steerable import MIN_PATCH_LENGTH, compute_section_offset

#: The default length of a patch in pixels, by basis and number of warp axes.
_DEFAULT_PATCH_LENGTHS = {
    ("steerable", 2): 125,
    ("steerable", 3): 61,
    ("pixel", 2): 15,
    ("pixel", 3): 7,
}
_MULTIPLY_ADDS_PER_CALL = 2**34  # of compiled code, which Ctrl-C cannot interrupt


def build_pixelwise_space(
    learner: ConvolutionalLearner,
    patch_size: int | None,
    n_channels: int,
    spacing: tuple[float, ...],
) -> KernelSpace:
    """Return the kernel space in which ``learner`` classifies pixels by their patches.

    The patch shape is the learner's ``patch_shape``, or else follows from ``patch_size`` (in
    pixels; None for the default) and ``spacing``.
    """
    learner._check_params()
    grid = PatchGrid.from_spacing([MIN_PATCH_LENGTH] * len(spacing), spacing)
    shape = learner._check_patch_shape()
    if shape is not None:
        if patch_size is not None:
            raise ValueError("Set patch_size or the estimator's patch_shape, not both.")
        shape = shape[:-1] if learner.channel_axis else shape
        if len(shape) == 2 and grid.ndim == 3:
            # Treat the volume as sections, by giving the first axis a much larger spacing.
            shape = (1, *shape)
            spacing = (math.prod(spacing) + 2 * max(spacing), *spacing[1:])
            grid = PatchGrid.from_spacing(shape, spacing)
        if len(shape) != grid.ndim:
            raise ValueError(f"patch_shape={learner.patch_shape!r} is not {grid.ndim}-D, as X is.")
        patch_size = min(shape[axis] for axis in grid.warp_axes)
    basis = learner.basis
    is_linear = TransformationElements.from_transformations(learner.transformations, grid).is_linear
    if basis == "auto":
        basis = (
            "steerable"
            if is_linear and (patch_size or MIN_PATCH_LENGTH) >= MIN_PATCH_LENGTH
            else "pixel"
        )
    if shape is None:
        # Nonlinear transforms are applied patch by patch, so the patches must be small.
        default_length = _DEFAULT_PATCH_LENGTHS[
            basis if is_linear else "pixel", len(grid.warp_axes)
        ]
        shape = _compute_patch_shape(patch_size or default_length, grid, basis)
    if not all(n % 2 for n in shape):
        raise ValueError(f"A patch needs a center pixel, so its lengths must be odd; got {shape}.")
    return learner._make_space(shape, n_channels, spacing, basis)


def _compute_patch_shape(length: int, grid: PatchGrid, basis: str) -> tuple[int, ...]:
    """Return ``length`` along each warp axis, and a matching section count along the other."""
    shape = [length] * grid.ndim
    if (axis := grid.section_axis) is not None:
        if basis == "steerable":
            coarsest_level = max((length + 3) // 4, 2).bit_length() - 2
            radius = compute_section_offset(coarsest_level, grid.aspect[axis])
        else:
            radius = round(length // 2 / grid.aspect[axis])
        shape[axis] = 2 * min(radius, length // 2) + 1
    return tuple(shape)


class PatchReader:
    """Encodes and scores the patches of a (*spatial, n_channels) array, with symmetric padding."""

    def __init__(self, space: KernelSpace, n_threads: int) -> None:
        self.space = space
        self.n_threads = n_threads
        # Nonlinear transforms act on each patch separately, which rules out a shared pyramid.
        self.basis = space.steerable if space.elements.is_linear else None
        self.halo = self.basis.halo if self.basis else tuple(n // 2 for n in space.grid.shape)
        copy_count = 3 + (len(self.basis.dilations) if self.basis else 0)
        self.bytes_per_pixel = 4 * copy_count * space.n_channels

    def _load_tile(self, array: Array, region: Region, n_threads: int) -> Pyramid | NDArray:
        """Return the pyramid of ``region``, or a sliding-window view of its patches."""
        if array.shape[-1] != self.space.n_channels:
            raise ValueError(
                f"The learner is given {array.shape[-1]} channel(s), but was fitted with "
                f"{self.space.n_channels}. Fit again after changing the features."
            )
        if self.basis:
            return self.basis.build_pyramid(array, region, self.space.coef_positions, n_threads)
        block = read_symmetric_padded(array, region, self.halo)
        shape = (*self.space.grid.shape, self.space.n_channels)
        return sliding_window_view(block, shape)

    def _encode_pixels(self, tile: Pyramid | NDArray, pixels: NDArray) -> NDArray:
        """Encode the patches at the sorted flat indices ``pixels`` into ``tile``."""
        if isinstance(tile, Pyramid):
            return tile.encode_pixels(pixels)
        return self.space.encode_patches(
            tile[np.unravel_index(pixels, tile.shape[: tile.ndim // 2])]
        )

    def encode_patches(self, array: Array, region: Region, pixels: NDArray) -> NDArray:
        """Encode the patches at the sorted flat indices ``pixels`` into ``region``."""
        tile = self._load_tile(array, region, self.n_threads)
        if self.basis:
            return self._encode_pixels(tile, pixels)
        batches = make_batch_slices(len(pixels), self.space.values_per_patch)
        return np.concatenate([self._encode_pixels(tile, pixels[batch]) for batch in batches])

    def compute_scores(self, predictor: Predictor, array: Array, region: Region) -> NDArray:
        """Return (n_classes, n_pixels) log-probabilities, up to a constant per pixel."""
        space, model, kernels = predictor
        shape = get_region_shape(region)
        n_pixels = math.prod(shape)
        has_head = isinstance(model, MLPHeadModel | SoftGraphModel)
        tile = self._load_tile(array, region, self.n_threads if has_head else 1)
        if isinstance(tile, Pyramid) and isinstance(model, MLPHeadModel | SoftGraphModel):
            children = model.children if isinstance(model, SoftGraphModel) else None
            out = np.empty((model.sizes[-1], n_pixels), np.float32)
            n_rows = n_pixels // shape[-1]
            rows_per_call = max(_MULTIPLY_ADDS_PER_CALL // (kernels.size * shape[-1]), 8)
            for start in range(0, n_rows, rows_per_call):
                stop = min(start + rows_per_call, n_rows)
                tile.compute_scores(
                    space, kernels, model.sizes, children, model.head, start, stop, out
                )
            return out

        def score_batch(batch: slice) -> NDArray:
            return predictor.compute_scores(
                self._encode_pixels(tile, np.arange(batch.start, batch.stop))
            )

        batches = make_batch_slices(
            n_pixels, space.n_coefs if self.basis else space.values_per_patch
        )
        return np.concatenate(map_in_threads(score_batch, batches, self.n_threads), axis=1)
