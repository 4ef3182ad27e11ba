"""Haar features: differences between the means of two boxes."""

import numpy as np
from numpy.typing import NDArray

from . import _feature_kernels


def sample_haar_features(
    n_features: int, length: float, n_dims: int, n_channels: int, rng: np.random.Generator
) -> NDArray:
    """Sample random Haar features for an object that is ``length`` voxels wide.

    Each row holds a channel index and two boxes, which are adjacent or nested. A box is the offset
    of its first voxel and the offset one past its last, along three axes.
    """
    spreads = rng.choice([0.1, 0.25, 0.35], (n_features, 1))
    centers = rng.normal(0, spreads, (n_features, 3)).clip(-0.7, 0.7) * length
    box_shapes = np.maximum(np.rint(rng.uniform(0.1, 0.4, (n_features, 3)) * length), 1)
    starts = np.rint(centers + 0.5 - box_shapes / 2)
    shift_axes = np.eye(3)[rng.integers(3 - n_dims, 3, n_features)]
    shifts = shift_axes * rng.choice([-1, 1], (n_features, 1)) * box_shapes
    margins = np.ceil(box_shapes / 2)
    first_boxes = np.hstack([starts, starts + box_shapes])
    is_nested = rng.random((n_features, 1)) < 0.5
    offsets = np.where(is_nested, np.hstack([-margins, margins]), np.hstack([shifts, shifts]))
    boxes = np.stack([first_boxes, first_boxes + offsets], axis=1)
    if n_dims == 2:
        boxes[..., 0] = 0
        boxes[..., 3] = 1
    channels = np.arange(n_features) % n_channels
    return np.column_stack([channels, boxes.reshape(n_features, 12)]).astype(np.intc)


class HaarExtractor:
    """Computes Haar features of zero-padded (*spatial, n_channels) data, from integral volumes."""

    def __init__(self, features: NDArray, data: NDArray) -> None:
        self.channels = np.ascontiguousarray(features[:, 0])
        self.boxes = np.ascontiguousarray(features[:, 1:].reshape(-1, 2, 6))
        self.weights = np.array([1, -1]) / (self.boxes[..., 3:] - self.boxes[..., :3]).prod(axis=-1)
        self.margin = int(np.abs(self.boxes[..., 2::3]).max())
        volume = np.moveaxis(data if data.ndim == 4 else data[np.newaxis], -1, 0)
        n_channels, depth, height, self.width = volume.shape
        self.n_rows = depth * height
        self.integrals = np.zeros(
            (n_channels, depth + 1, height + 1, self.width + 2 * self.margin + 1)
        )
        interior = self.integrals[:, 1:, 1:, self.margin + 1 : self.margin + 1 + self.width]
        np.cumsum(volume, axis=3, dtype=float, out=interior)
        for axis in (1, 2):
            np.cumsum(interior, axis=axis, out=interior)
        self.integrals[:, 1:, 1:, self.margin + 1 + self.width :] = interior[..., -1:]

    def extract_at_voxels(self, voxels: NDArray) -> NDArray:
        """Return the features of ``voxels``, which are flat indices."""
        rows, columns = np.divmod(voxels, self.width)
        return self._extract(rows, columns, 1)

    def extract_rows(self, rows: NDArray, step: int = 1) -> NDArray:
        """Return the features of every ``step``-th voxel in ``rows``."""
        features = self._extract(rows, np.zeros_like(rows), self.width).T
        selected = features.reshape(len(features), len(rows), self.width)[..., ::step]
        return selected.reshape(len(features), -1).T

    def _extract(self, rows: NDArray, columns: NDArray, run_length: int) -> NDArray:
        starts = np.column_stack(
            [*np.divmod(rows, self.integrals.shape[2] - 1), columns + self.margin]
        ).astype(np.intc)
        return _feature_kernels.compute_haar_features(
            self.integrals, self.channels, self.boxes, self.weights, starts, run_length
        ).T
