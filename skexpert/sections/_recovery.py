"""Recovery of one block's sub-frames, by alternating updates of flow, weights and sub-frames.

Flow and weights vary slowly, so they are stored per square bin of `_BIN_SIZE` pixels per axis.
Intensities are in standard deviations of the stack, and a link joins one sub-frame to the next.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from .._core.runtime.threads import map_in_threads, raise_if_cancelled
from ._energy import QuadraticEnergy
from ._flow import FlowMethod, match_sections
from ._warp import warp

#: The size of a bin along each axis, in pixels.
_BIN_SIZE = 4
#: The Gaussian sigma of the Lucas-Kanade window, in bins.
_FLOW_WINDOW_SIGMA = 0.6
#: The Gaussian sigma of the statistics that determine the weights, in bins.
_WEIGHT_WINDOW_SIGMA = 1.0
#: The Gaussian sigma of both windows along the stack, in sections.
_TEMPORAL_SIGMA = 0.35
#: The Gaussian sigma of the smoothed flow that serves as a prior, in bins.
_FLOW_PRIOR_SIGMA = 2.0
#: The weight of that prior, per unit of squared residual.
_FLOW_PRIOR_WEIGHT = 0.05
#: Added to a link's squared mismatch, which bounds its weight.
_MISMATCH_FLOOR = 1e-4
#: The speed at which the spatial weight is halved, in pixels per sub-frame.
_HALF_WEIGHT_SPEED = 1.5
#: An abrupt global shift of more pixels than this is treated as misalignment.
_MIN_MISALIGNMENT = 8
#: A solve stops when its error is this fraction of the mismatch.
_TOLERANCE = 0.02
#: The maximum number of conjugate gradient steps per solve; doubled for the last solve.
_MAX_ITER = 10


@dataclass(frozen=True)
class RecoveryConfig:
    """The values of `SuperSlicingTransformer`'s parameters of the same names."""

    n_subframes: int
    flow: FlowMethod
    n_refinements: int
    smoothness: float
    spatial_weight: float


def recover_subframes(sections: NDArray, config: RecoveryConfig, n_threads: int) -> NDArray:
    """Return the sub-frames, (c, depth * n_subframes, h, w), of sections (depth, h, w, c)."""
    if config.n_subframes == 1 or len(sections) == 1:
        return np.repeat(np.moveaxis(sections, -1, 0), config.n_subframes, axis=1)
    recovery = SubframeRecovery(sections, config, n_threads)
    for _ in range(config.n_refinements):
        recovery.solve(_MAX_ITER)
        recovery.refine_flow()
    recovery.solve(2 * _MAX_ITER)
    return recovery.subframes


class SubframeRecovery:
    """The current sub-frames, flow and energy of two or more sections."""

    def __init__(self, sections: NDArray, config: RecoveryConfig, n_threads: int) -> None:
        self.config = config
        self.n_threads = n_threads
        n_subframes = config.n_subframes
        self.channels = np.ascontiguousarray(np.moveaxis(sections, -1, 0))
        self.flow, self.misalignments, self.linked_fraction = _initialize_flow(
            sections, config, n_threads
        )
        self.subframes = _initialize_subframes(self.channels, n_subframes, n_threads)
        self.energy = QuadraticEnergy(sections.shape[:3], n_subframes, n_threads)
        # With a sigma below one link, each link's weight would reinforce itself.
        self.temporal_sigma = max(_TEMPORAL_SIGMA * n_subframes, 1)
        self._update_energy_flow()

    def solve(self, max_iter: int) -> None:
        """Update the weights from the current sub-frames, then run up to ``max_iter`` CG steps."""
        yy, _, xx, _, _, rr = self._compute_moments().swapaxes(0, 1)
        texture, mismatch = (
            _smooth_fields(field, _WEIGHT_WINDOW_SIGMA, self.temporal_sigma)
            for field in (yy + xx, rr)
        )
        link_energy = self.config.smoothness * _MISMATCH_FLOOR
        temporal = link_energy / (mismatch + _MISMATCH_FLOOR)
        # Texture that does not persist along the flow cannot be recovered, so it is smoothed.
        transient_fraction = mismatch / (texture + mismatch + 1e-9)
        # Spatial smoothing inhibits motion deblurring, so it decreases with speed. But a fast flow
        # without persistent texture is probably misalignment, where deblurring would amplify noise.
        speed = np.linalg.norm(_smooth_fields(self.flow, _FLOW_PRIOR_SIGMA), axis=1)
        speed *= np.square(1 - transient_fraction)
        spatial = temporal * transient_fraction * np.sqrt(transient_fraction)
        spatial /= 1 + np.square(speed / _HALF_WEIGHT_SPEED)
        spatial = _average_per_section(
            self.config.spatial_weight * spatial, self.config.n_subframes
        )
        _upsample_to_pixels(
            temporal * self.linked_fraction, self.energy.temporal_weights, self.n_threads
        )
        _upsample_to_pixels(spatial, self.energy.spatial_weights, self.n_threads)
        self.energy.update_preconditioner()
        for sections, x in zip(self.channels, self.subframes, strict=True):
            self.energy.minimize(sections, x, _TOLERANCE**2 * link_energy, max_iter)

    def refine_flow(self) -> None:
        """Take one Lucas-Kanade step on the current sub-frames."""
        if self.config.flow is None:
            return
        moments = self._compute_moments()
        yy, xy, xx, yr, xr, _ = moments.swapaxes(0, 1)
        dy, dx = self.flow.swapaxes(0, 1)
        # Subtracting the current flow makes the window average constraints on the total flow, not
        # on its increment.
        yr -= yy * dy + xy * dx
        xr -= xy * dy + xx * dx
        moments = _smooth_fields(moments, _FLOW_WINDOW_SIGMA, self.temporal_sigma)
        yy, xy, xx, yr, xr, rr = moments.swapaxes(0, 1)
        # The last two terms keep the 2x2 system nonsingular.
        prior_weight = _FLOW_PRIOR_WEIGHT * rr + 1e-4 * (yy + xx) + 1e-6
        dy, dx = _smooth_fields(self.flow, _FLOW_PRIOR_SIGMA).swapaxes(0, 1)
        yy = yy + prior_weight
        xx = xx + prior_weight
        rhs_y = prior_weight * dy - yr
        rhs_x = prior_weight * dx - xr
        determinant = (yy * xx - xy * xy)[:, np.newaxis]
        self.flow = (
            np.stack([xx * rhs_y - xy * rhs_x, yy * rhs_x - xy * rhs_y], axis=1) / determinant
        )
        self._update_energy_flow()

    def _update_energy_flow(self) -> None:
        """Upsample the binned flow and misalignments into the energy's ``half_flow``."""
        _upsample_to_pixels(
            (self.flow + self.misalignments) / 2, self.energy.half_flow, self.n_threads
        )
        self.energy.update_sampling_plan()

    def _compute_moments(self) -> NDArray:
        """Return the moments of `_links.add_moments` averaged over channels; 0 where unlinked."""
        moments = np.zeros((len(self.flow), 6, *self.flow.shape[2:]), np.float32)
        for x in self.subframes:
            raise_if_cancelled()
            self.energy.add_moments(x, _BIN_SIZE, moments)
        moments *= self.linked_fraction[:, np.newaxis] / len(self.subframes)
        return moments


def _initialize_flow(
    sections: NDArray, config: RecoveryConfig, n_threads: int
) -> tuple[NDArray, NDArray, NDArray]:
    """Distribute the flow between sections over the links between sub-frames.

    Returns, per link and bin, the flow, the misalignment to add to it, and the linked fraction.
    """

    def match_pair(section_index: int) -> NDArray:
        flow, _, linked = match_sections(
            sections[section_index], sections[section_index + 1], config.flow
        )
        fields = _downsample_to_bins(np.dstack([flow, linked]))
        # The flow starts in the first section, but a link is centered between its ends.
        return np.moveaxis(warp(fields, fields[..., :2] / (-2 * _BIN_SIZE), n_jobs=1), -1, 0)

    n_subframes = config.n_subframes
    pairs = range(len(sections) - 1)
    fields = np.stack(map_in_threads(match_pair, pairs, 1 if callable(config.flow) else n_threads))
    flows = fields[:, :2]
    pair_misalignments = _detect_misalignments(fields[:, :2])
    flows -= pair_misalignments
    n_links = len(sections) * n_subframes - 1
    pair_position = np.clip((np.arange(n_links) + 1) / n_subframes - 1, 0, len(flows) - 1)
    next_weight = (pair_position % 1).astype(np.float32).reshape(-1, 1, 1, 1)
    previous_flow = flows[pair_position.astype(int)]
    next_flow = flows[np.ceil(pair_position).astype(int)]
    flow = ((1 - next_weight) * previous_flow + next_weight * next_flow) / n_subframes
    misalignments = np.zeros((n_links, 2, 1, 1), np.float32)
    linked = np.ones((n_links, *flow.shape[2:]), np.float32)
    misalignments[n_subframes - 1 :: n_subframes] = pair_misalignments
    linked[n_subframes - 1 :: n_subframes] = fields[:, 2]
    return flow, misalignments, linked


def _detect_misalignments(flows: NDArray) -> NDArray:
    """Return the abrupt global shifts in ``flows``: misalignment, which causes no motion blur."""
    shifts = np.median(flows, axis=(2, 3), keepdims=True)
    padded = np.pad(shifts, [(1, 1), (0, 0), (0, 0), (0, 0)], "reflect")
    abrupt_shifts = shifts - np.median([padded[:-2], shifts, padded[2:]], axis=0)
    abrupt_length = np.linalg.norm(abrupt_shifts, axis=1, keepdims=True)
    drift_length = np.linalg.norm(shifts - abrupt_shifts, axis=1, keepdims=True)
    return np.where(abrupt_length > np.maximum(drift_length, _MIN_MISALIGNMENT), abrupt_shifts, 0)


def _initialize_subframes(channels: NDArray, n_subframes: int, n_threads: int) -> NDArray:
    """Return initial sub-frames: the parabola whose means equal a section and its two neighbors."""
    depth = channels.shape[1]
    subframes = np.empty((len(channels), depth, n_subframes, *channels.shape[2:]), np.float32)
    times = (np.arange(n_subframes) + 0.5) / n_subframes - 0.5
    quadratic_terms = times**2 - np.mean(times**2)

    def initialize_section(section_index: int) -> None:
        section = channels[:, section_index]
        previous_difference = channels[:, max(section_index - 1, 0)] - section
        next_difference = channels[:, min(section_index + 1, depth - 1)] - section
        for i, (time, quadratic_term) in enumerate(
            zip(times.tolist(), quadratic_terms.tolist(), strict=True)
        ):
            subframes[:, section_index, i] = (
                section
                + (quadratic_term - time) / 2 * previous_difference
                + (quadratic_term + time) / 2 * next_difference
            )

    map_in_threads(initialize_section, range(depth), n_threads)
    return subframes.reshape(len(channels), depth * n_subframes, *channels.shape[2:])


def _average_per_section(weights: NDArray, n_subframes: int) -> NDArray:
    """Convert weights per link to weights per sub-frame.

    They are constant within a section, so that no single sub-frame absorbs the section's noise.
    """
    means = np.concatenate([weights[:1], (weights[:-1] + weights[1:]) / 2, weights[-1:]])
    return means.reshape(-1, n_subframes, *means.shape[1:]).mean(axis=1).repeat(n_subframes, axis=0)


def _smooth_fields(fields: NDArray, spatial_sigma: float, temporal_sigma: float = 0) -> NDArray:
    """Smooth ``fields`` (n_links, ..., h, w) with Gaussian sigmas in bins and in links."""
    raise_if_cancelled()
    rows = fields.reshape(len(fields), -1)
    size = (1, 2 * round(3 * temporal_sigma) + 1)
    out = cv2.GaussianBlur(rows, size, temporal_sigma, borderType=cv2.BORDER_REFLECT)
    for plane in out.reshape(-1, *fields.shape[-2:]):
        cv2.GaussianBlur(plane, (0, 0), spatial_sigma, plane, borderType=cv2.BORDER_REFLECT)
    return out.reshape(fields.shape)


def _downsample_to_bins(plane: NDArray) -> NDArray:
    """Average a plane of shape (h, w, k) within each bin."""
    plane = np.pad(
        plane, [(0, -plane.shape[0] % _BIN_SIZE), (0, -plane.shape[1] % _BIN_SIZE), (0, 0)], "edge"
    )
    return cv2.resize(plane, None, fx=1 / _BIN_SIZE, fy=1 / _BIN_SIZE, interpolation=cv2.INTER_AREA)


def _upsample_to_pixels(fields: NDArray, out: NDArray, n_threads: int) -> None:
    """Interpolate ``fields`` bilinearly from bins to the pixels of ``out``."""
    height, width = out.shape[-2:]
    binned_planes = fields.reshape(-1, *fields.shape[-2:])
    pixel_planes = out.reshape(-1, height, width)

    def upsample_planes(thread_index: int) -> None:
        for i in range(thread_index, len(binned_planes), n_threads):
            upsampled = cv2.resize(binned_planes[i], None, fx=_BIN_SIZE, fy=_BIN_SIZE)
            pixel_planes[i] = upsampled[:height, :width]

    map_in_threads(upsample_planes, range(n_threads), n_threads)
