"""Warping a section along an optical flow."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._core.finite_values import check_finite
from .._core.lazy.regions import Region
from .._core.runtime.threads import get_thread_count
from ._bilinear import sample_bilinear


def warp(
    moving: ArrayLike, flow: ArrayLike, *, order: int = 1, n_jobs: int | None = None
) -> NDArray:
    """Resample a section along a flow, aligning it with the flow's fixed section.

    Parameters
    ----------
    moving : array of shape (h, w) or (h, w, n_channels)
        The section, its features or its labels.
    flow : array of shape (h, w, 2)
        Displacements ``(dy, dx)``, as `optical_flow` returns them.
    order : {0, 1}, default=1
        1 interpolates bilinearly and gives float32. 0 takes the nearest pixel and keeps the
        dtype, which suits labels.
    n_jobs : int, optional
        The number of threads. None uses every core.

    Returns
    -------
    ndarray of moving's shape
        ``moving[y + dy, x + dx]`` at each ``(y, x)``. The image is edge-padded.
    """
    moving = np.asarray(moving)
    if moving.ndim not in (2, 3) or not moving.size:
        raise ValueError(f"moving has shape {moving.shape}, but must be (h, w) or (h, w, c).")
    if order not in (0, 1):
        raise ValueError(f"order must be 0 or 1, got {order!r}.")
    height, width = moving.shape[:2]
    flow = check_flow(flow, (height, width), "flow")
    if order == 0:
        y, x = np.floor(_compute_target_coordinates(flow) + 0.5).astype(np.intp)
        return moving[y.clip(0, height - 1), x.clip(0, width - 1)]
    source = np.ascontiguousarray(moving, np.float32).reshape(height, width, -1)
    out = np.empty_like(source)
    sample_bilinear(source, flow, 0, 0, out, get_thread_count(n_jobs))
    return out.reshape(moving.shape)


def check_flow(flow: ArrayLike, shape: tuple[int, ...], name: str) -> NDArray:
    """Validate a user's ``flow`` and return it as float32, clipped to twice the largest length."""
    flow = np.asarray(flow)
    if flow.shape != (*shape, 2) or flow.dtype.kind not in "iuf":
        raise ValueError(
            f"{name} must be numbers of shape {(*shape, 2)}, one (dy, dx) per pixel; "
            f"got {flow.dtype} of shape {flow.shape}."
        )
    limit = 2 * max(shape)
    if not (flow.min() >= -limit and flow.max() <= limit):
        check_finite(flow, name)
        flow = flow.astype(float).clip(-limit, limit)
    return np.ascontiguousarray(flow, np.float32)


def _compute_target_coordinates(flow: NDArray, top: int = 0, left: int = 0) -> NDArray:
    """Return the target coordinates, (2, h, w), of a ``flow`` whose origin is (top, left)."""
    points = np.moveaxis(flow, -1, 0).astype(np.float64, order="C")
    points[0] += np.arange(top, top + flow.shape[0])[:, np.newaxis]
    points[1] += np.arange(left, left + flow.shape[1])
    return points


def compute_in_bounds_mask(flow: NDArray) -> NDArray:
    """Return the mask of pixels whose ``flow`` ends inside the section."""
    height, width = flow.shape[:2]
    y, x = _compute_target_coordinates(flow)
    return (y >= -0.5) & (y <= height - 0.5) & (x >= -0.5) & (x <= width - 0.5)


def compute_sampled_region(flow: NDArray, region: Region, shape: tuple[int, ...]) -> Region:
    """Return a region that contains ``region`` and all pixels sampled along its ``flow``."""
    spans = []
    for axis, (span, length) in enumerate(zip(region, shape, strict=True)):
        displacements = flow[..., axis]
        min_offset = min(int(np.floor(displacements.min())), 0)
        max_offset = max(int(np.ceil(displacements.max())), 0)
        spans.append(slice(max(span.start + min_offset, 0), min(span.stop + max_offset, length)))
    return tuple(spans)
