"""Data augmentation: random patches, with rotation, elastic deformation and intensity jitter."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _warping
from ._shading import apply_shading
from ._slicing import PlaneSymmetries, SlicingScheme
from ._training_config import TrainingConfig
from ._training_data import TrainingData

#: The number of control points along each axis of the deformation mesh.
_MESH_SIZE = 4
#: The largest fraction of patches that are warped. Interpolation blurs, so the rest are not.
_MAX_WARPED_FRACTION = 0.8
#: The standard deviation of the control points' displacement, in patch sizes, at full strength.
_DEFORMATION_STD = 0.04
#: The standard deviation of the logarithm of the gain, at full ``intensity_jitter``.
_LOG_GAIN_STD = 0.12
#: The standard deviation of the intensity offset, at full ``intensity_jitter``.
_OFFSET_STD = 0.2
#: The largest rotation in radians, if the transformations rotate only by 180 degrees or not at all.
_DEFAULT_MAX_ANGLE = 0.15
#: The probability that a neighbor is replaced by the section itself, to imitate a lost section.
_NEIGHBOR_DROPOUT_RATE = 0.1
#: The probability that a patch gets a dark margin.
_MARGIN_RATE = 0.06
#: The darkest margin, in standard deviations of the input.
_MIN_MARGIN_LEVEL = -20


class Patches(NamedTuple):
    """Augmented square patches.

    Attributes
    ----------
    inputs : ndarray of shape (n_patches, size, size, n_inputs)
    source_indices : ndarray of shape (n_patches, size, size)
        Each pixel's flat index into the `TrainingData`, or -1.
    own_channel_count : int
        The number of leading inputs that are not of neighboring planes.
    affinity_scale : float
        The largest weight of a pair term of the loss.
    """

    inputs: NDArray
    source_indices: NDArray
    own_channel_count: int
    affinity_scale: float

    def select_range(self, start: int, stop: int) -> Patches:
        """Return the patches from ``start`` to ``stop``."""
        return self._replace(
            inputs=self.inputs[start:stop], source_indices=self.source_indices[start:stop]
        )


class AugmentedPatchSampler:
    """Samples augmented square patches around labeled pixels, from all the slicing axes.

    Parameters
    ----------
    data : TrainingData
    slicing : SlicingScheme
    symmetries : PlaneSymmetries
        The rotations and reflections to sample. Intermediate angles are sampled too.
    input_scaling : ndarray of shape (2, n_channels)
        The gain and the offset that standardize each channel.
    config : TrainingConfig
    rng : Generator
    n_threads : int
    """

    def __init__(
        self,
        data: TrainingData,
        slicing: SlicingScheme,
        symmetries: PlaneSymmetries,
        input_scaling: NDArray,
        config: TrainingConfig,
        rng: np.random.Generator,
        n_threads: int,
    ) -> None:
        self.data = data
        self.slicing = slicing
        self.symmetries = symmetries
        self.input_scaling = input_scaling
        self.config = config
        self.rng = rng
        self.n_threads = n_threads
        self.noise = np.empty(0, np.float32)
        self.block_shapes = np.array([(1, *shape)[-3:] for shape in data.shapes])
        self.block_starts = np.cumsum([0, *map(math.prod, data.shapes)])
        self.max_angle = _compute_max_angle(symmetries.members)

    def __call__(self, anchors: NDArray, strength: float, pair_strength: float = 1) -> Patches:
        """Return a patch around each of ``anchors``, which are flat indices into the data.

        ``strength``, from 0 to 1, scales the augmentation, and ``pair_strength`` the affinities.
        """
        count = len(anchors)
        planes, centers = self._sample_planes(anchors)
        size = self.config.patch_size
        n_inputs = self.input_scaling.shape[1] * (3 if self.slicing.neighbors else 1)
        patches = np.empty((count, size, size, n_inputs), np.float32)
        indices = np.empty(patches.shape[:-1], np.intc)
        if len(self.noise) < patches.size:  # Reused, since the patches differ from call to call.
            self.noise = self.rng.standard_normal(patches.size, np.float32)
        # A third of the patches keep their intensities, which may be what separates the classes.
        intensity_strengths = self.rng.uniform(-1, 2, count).clip(0).astype(np.float32)
        jitter = self.config.intensity_jitter * max(strength, self.config.min_jitter_strength)
        meshes = self._sample_meshes(centers, strength)
        scalings = self._sample_scalings(jitter * intensity_strengths)
        noise_levels = self.config.noise_std * strength * intensity_strengths
        _warping.warp_patches(
            self.data.values,
            planes,
            meshes,
            scalings,
            self.noise,
            noise_levels,
            patches,
            indices,
            self.n_threads,
        )
        if self.config.shading_factor:
            apply_shading(
                patches, self.config.shading_factor * self.config.intensity_jitter, self.rng
            )
        if self.config.black_levels is not None:
            self._add_dark_margins(patches, indices, self.config.black_levels)
        affinity_scale = pair_strength * self._estimate_mean_label_weight(indices)
        return Patches(patches, indices, self.input_scaling.shape[1], affinity_scale)

    def _estimate_mean_label_weight(self, indices: NDArray) -> float:
        """Return the labels' weight per pixel, to which the pair terms are proportional."""
        sampled = indices[:, ::3, ::3]
        is_labeled = (self.data.labels[sampled] >= 0) & (sampled >= 0)
        return float(self.data.get_weights(sampled[is_labeled]).sum() / sampled.size)

    def _add_dark_margins(self, patches: NDArray, indices: NDArray, black_levels: NDArray) -> None:
        """Cover one edge of some patches with dark noise, as where a specimen or aperture ends."""
        rng = self.rng
        size = self.config.patch_size
        gains, offsets = self.input_scaling
        black = (gains * black_levels + offsets).clip(_MIN_MARGIN_LEVEL, -1)
        black = np.tile(black, patches.shape[-1] // len(black))
        level_range = np.maximum(black, -2) - black
        for index in np.flatnonzero(rng.random(len(patches)) < _MARGIN_RATE):
            end, axis, extent, brightness, noise_level = rng.random(5).tolist()
            width = 1 + int(extent * (size // 3 + 1))
            band = slice(width) if end < 0.5 else slice(-width, None)
            region = (index, band) if axis < 0.5 else (index, slice(None), band)
            margin = patches[region]
            noise = self.noise[: margin.size].reshape(margin.shape)
            margin[:] = black + brightness**2 * level_range + 0.2 * noise_level * noise
            indices[region] = -1

    def _sample_planes(self, anchors: NDArray) -> tuple[NDArray, NDArray]:
        """Return rows of the ``Plane`` struct of `_warping`, and each patch's center."""
        rng = self.rng
        n_channels = self.data.values.shape[1]
        count = len(anchors)
        blocks = self.block_starts.searchsorted(anchors, "right") - 1
        shapes = self.block_shapes[blocks]
        strides = np.column_stack([shapes[:, 1] * shapes[:, 2], shapes[:, 2], np.ones(count, int)])
        points = (anchors - self.block_starts[blocks])[:, np.newaxis] // strides % shapes
        normal_axes = rng.choice(self.slicing.axes, count)
        axis_orders = np.array([[0, 1, 2], [1, 0, 2], [2, 0, 1]])[normal_axes]
        shapes, strides, points = (
            np.take_along_axis(array, axis_orders, 1) for array in (shapes, strides, points)
        )
        if self.slicing.neighbors == "channels":
            neighbor_offsets = np.tile([n_channels // 3, 2 * n_channels // 3], (count, 1))
        else:
            neighbor_indices = (points[:, :1] + [-1, 1]).clip(0, shapes[:, :1] - 1)
            neighbor_offsets = (neighbor_indices - points[:, :1]) * n_channels * strides[:, :1]
        neighbor_offsets *= rng.random((count, 2)) > _NEIGHBOR_DROPOUT_RATE
        starts = self.block_starts[blocks] + points[:, 0] * strides[:, 0]
        planes = np.column_stack([starts, shapes[:, 1:], strides[:, 1:], neighbor_offsets])
        size = self.config.patch_size
        centers = points[:, 1:] + 0.35 * size * rng.uniform(-1, 1, (count, 2))
        # If a small plane were always centered, the network would learn positions from its padding.
        margins = np.minimum(0.375 * size, shapes[:, 1:] / 5)
        centers = centers.clip(margins, shapes[:, 1:] - margins).round() - 0.5
        return planes.astype(np.intp), centers

    def _sample_meshes(self, centers: NDArray, strength: float) -> NDArray:
        """Return the source coordinates of each patch's control points, in pixels."""
        rng = self.rng
        count = len(centers)
        size = self.config.patch_size
        deformation = self.config.augmentation_strength * strength
        angles = rng.uniform(-self.max_angle, self.max_angle, count)
        rotations = np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]])
        log_scales = rng.uniform(-1, 1, (count, 1, 1)) + rng.uniform(-0.5, 0.5, (count, 1, 2))
        scales = np.exp(self.config.log_scale_range * deformation * log_scales)
        members = rng.choice(self.symmetries.members, count)
        physical_matrices = members @ rotations.transpose(2, 0, 1) * scales
        aspect = self.symmetries.aspect
        matrices = physical_matrices * (aspect / aspect[:, np.newaxis])
        coordinates = np.linspace(-1, 1, _MESH_SIZE) * (size - 1) / 2
        identity_mesh = np.stack(np.meshgrid(coordinates, coordinates, indexing="ij"), axis=-1)
        meshes = identity_mesh @ matrices.swapaxes(1, 2)[:, np.newaxis]
        meshes += _DEFORMATION_STD * deformation * size * rng.standard_normal(meshes.shape)
        meshes[rng.random(count) > _MAX_WARPED_FRACTION * (1 + strength) / 2] = identity_mesh
        return (meshes + centers[:, np.newaxis, np.newaxis]).astype(np.float32)

    def _sample_scalings(self, strengths: NDArray) -> NDArray:
        """Return ``input_scaling`` with random gain and offset changes, once per patch."""
        count = len(strengths)
        per_channel = self.rng.standard_normal((count, 2, self.input_scaling.shape[1]))
        common = self.rng.standard_normal((count, 2, 1))
        jitter = (per_channel + common) / 2**0.5
        jitter *= strengths[:, np.newaxis, np.newaxis]
        log_gains = _LOG_GAIN_STD * self.config.gain_jitter_factor * jitter[:, :1]
        scalings = self.input_scaling * np.exp(log_gains)
        scalings[:, 1] += _OFFSET_STD * jitter[:, 1]
        return scalings.astype(np.float32)


def _compute_max_angle(members: NDArray) -> float:
    """Return half the smallest angle between the rotations among ``members``, in radians."""
    rotations = members[np.linalg.det(members) > 0]
    angles = np.unique(np.arctan2(rotations[:, 0, 1], rotations[:, 0, 0]).round(6))
    gap = np.diff(angles).min(initial=np.pi)
    # Two reflections make a 180-degree rotation, which must not mix rows with columns.
    return _DEFAULT_MAX_ANGLE if np.isclose(gap, np.pi) else gap / 2
