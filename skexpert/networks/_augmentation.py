"""Random data augmentation. All views of a training sample get the same random parameters."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..transformations import PatchGrid

_STRETCH_STD = 0.04  # of the linear map's entries, at strength 1
_SHIFT_STD = 0.012  # as a fraction of the view's length, at strength 1
_ELASTIC_STD = 0.015  # of a control point, as a fraction of the sample's length, at strength 1
_LOG_GAMMA_STD = 0.4  # at strength 1
_CONTROL_POINTS_PER_AXIS = 5


def interpolate_points(x: Tensor, points: Tensor) -> Tensor:
    """Interpolate ``(n, n_channels, *spatial)`` linearly at ``(n, n_points, ndim)`` points.

    Points follow ``grid_sample``'s convention: the last axis comes first, and -1 and 1 are the
    image's borders. Beyond those, the edge pixels are replicated.
    """
    if x.ndim == 3:
        x, points = x[:, :, None], nn.functional.pad(points, (0, 1))
    ndim = points.shape[-1]
    points = points.reshape(len(x), *[1] * (ndim - 1), points.shape[1], ndim)
    values = nn.functional.grid_sample(x, points, padding_mode="border", align_corners=False)
    return values.flatten(2)


def _build_warp_axis_mask(grid: PatchGrid) -> Tensor:
    """Return 0 for the section axis of ``grid``, and 1 for each other axis."""
    return torch.tensor([float(axis in grid.warp_axes) for axis in range(grid.ndim)])


@dataclass(frozen=True)
class Augmentation:
    """The strengths of the affine, elastic and gamma augmentations; 0 disables one."""

    affine: float = 0
    elastic: float = 0
    gamma: float = 0

    def sample_affine_maps(
        self, n: int, grid: PatchGrid, view_shape: tuple[int, ...], max_angle: float
    ) -> Tensor:
        """Sample ``n`` affine maps of homogeneous row vectors: (n, ndim + 1, ndim).

        Each combines a stretch, a shift and a rotation of at most ``max_angle`` radians.
        """
        ndim = grid.ndim
        axis_mask = _build_warp_axis_mask(grid)
        if not self.affine:
            return torch.eye(ndim + 1, ndim).expand(n, -1, -1)
        aspect = torch.tensor(grid.aspect)
        plane_mask = torch.outer(axis_mask, axis_mask)
        angles = torch.empty(n, ndim, ndim).uniform_(-max_angle, max_angle).triu(1) * plane_mask
        stretch = (
            torch.eye(ndim) + self.affine * _STRETCH_STD * torch.randn(n, ndim, ndim) * plane_mask
        )
        linear = stretch @ torch.linalg.matrix_exp(angles - angles.mT) * aspect[:, None] / aspect
        shift = (
            self.affine
            * _SHIFT_STD
            * axis_mask
            * torch.tensor(view_shape)
            * torch.randn(n, 1, ndim)
        )
        return torch.cat([linear, shift], dim=1)

    def apply_elastic_deformation(self, points: Tensor, grid: PatchGrid) -> Tensor:
        """Displace ``points``, in `interpolate_points`' convention, by a smooth random field."""
        if not self.elastic:
            return points
        displacements = torch.randn(
            len(points), grid.ndim, *[_CONTROL_POINTS_PER_AXIS] * grid.ndim
        ).to(points)
        scales = 2 * _ELASTIC_STD * self.elastic * _build_warp_axis_mask(grid).flip(0).to(points)
        return points + scales * interpolate_points(displacements, points).mT

    def apply_random_gamma(self, x: Tensor) -> Tensor:
        """Apply a random gamma per sample, preserving each channel's minimum and maximum."""
        if not self.gamma:
            return x
        values = x.flatten(2)
        low, high = values.detach().aminmax(dim=2, keepdim=True)
        span = (high - low).clamp(min=torch.finfo(x.dtype).tiny)
        exponents = (self.gamma * _LOG_GAMMA_STD * torch.randn(len(x), 1, 1)).exp().to(x)
        # The power's slope is infinite at 0.
        normalized = (values - low) / span
        corrected = torch.where(normalized > 0, normalized.clamp(min=1e-12) ** exponents, 0)
        return (low + span * corrected).reshape(x.shape)
