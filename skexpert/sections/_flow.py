"""Dense correspondence between two sections: one interface to all optical flow methods."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft
from skimage.registration import optical_flow_tvl1

from .._core.finite_values import check_finite
from .._core.image import Image
from .._core.lazy.regions import Region, split_shape_with_halos
from .._core.normalization import normalize_image
from .._core.runtime.opencv import limit_opencv_threads
from .._core.runtime.threads import get_thread_count, map_in_threads, raise_if_cancelled
from .._core.sklearn_compat import StrOptions
from ._sift_flow import compute_sift_flow
from ._warp import check_flow, compute_in_bounds_mask, warp

#: The values of a ``flow`` or ``method`` parameter.
type FlowMethod = str | Callable[[NDArray, NDArray], ArrayLike] | None

#: Larger sections are matched in cells of at most this size per axis, in pixels.
_MAX_CELL_SIZE = 1024
#: The halo around each cell, in pixels.
_CELL_HALO = 128
#: Inputs are padded to this size in pixels: OpenCV's DIS crashes on images too small for it.
_MIN_IMAGE_SIZE = 48
#: A constant patch of this width in pixels is a defect, if the other section has texture there.
_MIN_DEFECT_SIZE = 31
#: Sections whose correlation after alignment is below this are treated as unrelated.
_MIN_CORRELATION = 0.3
#: A global shift of at most this many pixels is left to the flow method.
_MAX_IGNORED_SHIFT = 4


class Correspondence(NamedTuple):
    """The correspondence from a fixed section to a moving one."""

    flow: NDArray
    #: Where the flow ends inside the moving section, and not on a defect.
    has_target: NDArray
    #: Where, in addition, the fixed section has no defect and the sections are related.
    is_linked: NDArray


def _compute_dis_flow(fixed: NDArray, moving: NDArray, n_threads: int) -> NDArray:
    """Return the (dy, dx) flow of OpenCV's dense inverse search, on smoothed 8-bit copies."""
    first, second = (
        cv2.convertScaleAbs(cv2.GaussianBlur(plane, (0, 0), 1), alpha=255)
        for plane in (fixed, moving)
    )
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flow = estimator.calc(first, second, None)
    return cv2.merge(cv2.split(flow)[::-1])


def _compute_tvl1_flow(fixed: NDArray, moving: NDArray, n_threads: int) -> NDArray:
    """Return the (dy, dx) flow of scikit-image's TV-L1."""
    return np.stack(optical_flow_tvl1(fixed, moving), axis=-1)


_METHODS: dict[str, Callable[[NDArray, NDArray, int], NDArray]] = {
    "dis": _compute_dis_flow,
    "sift": compute_sift_flow,
    "tvl1": _compute_tvl1_flow,
}

#: The constraint on an estimator's ``flow`` parameter.
FLOW_CONSTRAINT = [StrOptions(set(_METHODS)), callable, None]


def optical_flow(
    fixed: ArrayLike,
    moving: ArrayLike,
    method: FlowMethod = "dis",
    *,
    channel_axis: int | None = None,
    n_jobs: int | None = None,
) -> NDArray:
    """Find, for each pixel of one section, the corresponding point of another.

    The named methods ignore each section's brightness and contrast, and follow a global shift of up
    to half the section's size. Constant patches move with that shift, and the flow is zero between
    sections whose correlation after alignment is below 0.3.

    Parameters
    ----------
    fixed, moving : arrays of shape (h, w) or (h, w, n_channels)
        The two sections. Channels are normalized and averaged.
    method : {"dis", "sift", "tvl1"}, callable or None, default="dis"
        Dense inverse search, SIFT flow, TV-L1, or None for no displacement. A callable takes the
        two sections as gray float32 of about 0-1 and returns the flow.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels.
    n_jobs : int, optional
        The number of threads. None uses every core. The result does not depend on it.

    Returns
    -------
    ndarray of shape (h, w, 2)
        The float32 ``(dy, dx)`` such that ``moving[y + dy, x + dx]`` corresponds to
        ``fixed[y, x]``.

    See Also
    --------
    warp : Apply a flow.
    """
    if not (method is None or callable(method) or (isinstance(method, str) and method in _METHODS)):
        raise ValueError(
            f"method must be one of {sorted(_METHODS)}, a callable or None; got {method!r}."
        )
    first, second = (
        _check_section(section, name, channel_axis)
        for section, name in ((fixed, "fixed"), (moving, "moving"))
    )
    if first.shape != second.shape:
        raise ValueError(f"fixed has shape {np.shape(fixed)}, but moving has {np.shape(moving)}.")
    flow = np.empty((*first.shape[:2], 2), np.float32)
    grid = split_into_flow_cells(first.shape[:2], method)
    n_threads = get_thread_count(n_jobs)
    threads_per_cell = max(n_threads // len(grid), 1)

    def compute_cell(cell_regions: tuple[Region, Region, Region]) -> None:
        cell, window, crop = cell_regions
        correspondence = match_sections(first[window], second[window], method, threads_per_cell)
        flow[cell] = correspondence.flow[crop]

    with limit_opencv_threads(threads_per_cell):
        map_in_threads(compute_cell, grid, n_threads)
    return flow


def _check_section(section: ArrayLike | Image, name: str, channel_axis: int | None) -> NDArray:
    """Validate one section, called ``name`` in errors, and return it with shape (h, w, c)."""
    if isinstance(section, Image):
        channel_axis = section.channel_axis
    values = np.asarray(section)
    if values.ndim != 2 + (channel_axis is not None) or not values.size:
        raise ValueError(
            f"{name} has shape {values.shape}, but must be one section: (h, w), or (h, w, c) "
            "with channel_axis=-1."
        )
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {values.dtype}; it must hold real numbers.")
    check_finite(values, name)
    return np.atleast_3d(Image(values, channel_axis=channel_axis).data)


def split_into_flow_cells(
    shape: tuple[int, ...], method: FlowMethod, max_size: int | None = None, halo: int | None = None
) -> list[tuple[Region, Region, Region]]:
    """Return the cell, input window and crop of each part of a section that is matched separately.

    ``max_size`` and ``halo`` are in pixels. A callable ``method`` gets a single cell.
    """
    max_cell_shape = shape if callable(method) else (max_size or _MAX_CELL_SIZE,) * 2
    return split_shape_with_halos(shape, max_cell_shape, (halo or _CELL_HALO,) * 2)


def match_sections(
    fixed: NDArray, moving: NDArray, method: FlowMethod, n_threads: int = 1
) -> Correspondence:
    """Find the correspondence between two sections, or windows of them, of shape (h, w, c)."""
    shape = fixed.shape[:2]
    flow = np.zeros((*shape, 2), np.float32)
    all_true = np.ones(shape, bool)
    if method is None:
        return Correspondence(flow, all_true, all_true)
    first = _convert_to_grayscale(fixed)
    second = _convert_to_grayscale(moving)
    if callable(method):
        flow = check_flow(method(first, second), shape, "The flow callable's result").copy()
        in_bounds = compute_in_bounds_mask(flow)
        return Correspondence(flow, in_bounds, in_bounds)
    is_constant = np.ptp(first) == 0, np.ptp(second) == 0
    if any(is_constant):
        return Correspondence(flow, all_true & is_constant[0], all_true & all(is_constant))
    global_shift = _estimate_global_shift(first, second)
    # The estimated shift can be spurious, so it competes with a zero shift.
    shifts = [(0, 0)]
    if max(map(abs, global_shift)) > _MAX_IGNORED_SHIFT:
        shifts.append(global_shift)
    results = [
        _match_with_shift(first, second, shift, _METHODS[method], n_threads) for shift in shifts
    ]
    correlation, best = max(results, key=lambda result: result[0])
    return best if correlation >= _MIN_CORRELATION else Correspondence(flow, all_true, ~all_true)


def _convert_to_grayscale(section: NDArray) -> NDArray:
    """Return the mean of the robustly normalized channels of ``section``."""
    channels = np.asarray(normalize_image(Image(section, channel_axis=-1)).data)
    return channels[..., 0] if channels.shape[-1] == 1 else channels.mean(axis=-1)


def _estimate_global_shift(fixed: NDArray, moving: NDArray) -> tuple[int, int]:
    """Return the (dy, dx), up to half the shape, that maximizes band-pass cross-correlation."""
    downsampling = max(min(fixed.shape) // 128, 1)
    height, width = (length // downsampling for length in fixed.shape)
    fft_shape = [fft.next_fast_len(length + length // 2, real=True) for length in (height, width)]
    spectra = []
    for plane in (fixed, moving):
        downsampled = cv2.resize(plane.clip(0, 1), (width, height), interpolation=cv2.INTER_AREA)
        texture = cv2.GaussianBlur(downsampled, (0, 0), 1)
        texture -= cv2.GaussianBlur(downsampled, (0, 0), 4)
        spectra.append(fft.rfft2(texture, fft_shape))
    dy, dx = (np.arange(-(length // 2), length // 2 + 1) for length in (height, width))
    products = fft.irfft2(spectra[0].conj() * spectra[1], fft_shape)[np.ix_(dy, dx)]
    significance = products / np.sqrt(np.outer(height - abs(dy), width - abs(dx)))
    row, col = np.unravel_index(significance.argmax(), significance.shape)
    return int(dy[row]) * downsampling, int(dx[col]) * downsampling


def _match_with_shift(
    fixed: NDArray, moving: NDArray, shift: tuple[int, int], estimate_flow: Callable, n_threads: int
) -> tuple[float, Correspondence]:
    """Estimate the flow around ``shift``; return the correlation after warping, and the result."""
    raise_if_cancelled()
    height, width = fixed.shape
    fixed_overlap, moving_overlap = (
        (slice(max(-dy, 0), height - max(dy, 0)), slice(max(-dx, 0), width - max(dx, 0)))
        for dy, dx in (shift, (-shift[0], -shift[1]))
    )
    first = fixed[fixed_overlap]
    second = moving[moving_overlap]
    is_constant = [_find_constant_pixels(plane) for plane in (first, second)]
    defects = [
        _keep_wide_patches(is_constant[0] & ~is_constant[1]),
        _keep_wide_patches(is_constant[1] & ~is_constant[0]),
    ]
    # Filling a defect from the other section gives it zero residual flow.
    pair = (
        np.where(defects[0], second, first).clip(0, 1),
        np.where(defects[1], first, second).clip(0, 1),
    )
    padding = [(0, max(_MIN_IMAGE_SIZE - length, 0)) for length in first.shape]
    flow = estimate_flow(*(np.pad(plane, padding, "edge") for plane in pair), n_threads)
    flow = flow[: first.shape[0], : first.shape[1]]
    aligned = warp(pair[1], flow, n_jobs=n_threads)
    correlation = _compute_correlation(pair[0], aligned, ~(defects[0] | defects[1]))
    # Penalize small overlaps, whose correlation is more often high by chance.
    correlation = 1 - (1 - correlation) * (fixed.size / first.size) ** 0.5

    has_target = np.ones(fixed.shape, bool)
    if defects[1].any():
        has_target[fixed_overlap] = warp(defects[1], flow, n_jobs=n_threads) == 0
    if shift != (0, 0):
        pad_width = [
            (span.start, length - span.stop)
            for span, length in zip(fixed_overlap, (height, width), strict=True)
        ]
        flow = np.pad(flow, [*pad_width, (0, 0)], "edge") + np.array(shift, np.float32)
    has_target &= compute_in_bounds_mask(flow)
    is_linked = has_target.copy()
    is_linked[fixed_overlap] &= ~defects[0]
    return correlation, Correspondence(flow, has_target, is_linked)


def _find_constant_pixels(plane: NDArray) -> NDArray:
    """Return the mask of pixels in any constant 5x5 square."""
    square = np.ones((5, 5), np.uint8)
    centers = cv2.erode(plane, square) == cv2.dilate(plane, square)
    return cv2.dilate(centers.view(np.uint8), square).view(bool)


def _keep_wide_patches(mask: NDArray) -> NDArray:
    """Return the morphological opening of ``mask`` by a square of `_MIN_DEFECT_SIZE` pixels."""
    if not mask.any():
        return mask
    square = np.ones((_MIN_DEFECT_SIZE, _MIN_DEFECT_SIZE), np.uint8)
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, square).view(bool)


def _compute_correlation(first: NDArray, second: NDArray, mask: NDArray) -> float:
    """Return the Pearson correlation within ``mask``, after smoothing to suppress noise."""
    if not mask.any():
        return 1.0
    a, b = (
        cv2.GaussianBlur(plane, (0, 0), 1)[mask].astype(np.float64) for plane in (first, second)
    )
    a -= a.mean()
    b -= b.mean()
    scale = np.sqrt((a * a).sum() * (b * b).sum())
    return float((a * b).sum() / scale) if scale else 0.0
