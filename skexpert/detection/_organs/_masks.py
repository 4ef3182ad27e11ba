"""Extracting the object from each training mask."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..._core.exceptions import SampleError
from ..._core.runtime.context import get_sample_name
from ..._core.validation import find_classes
from ._scans import Grid, Scan

#: The maximum distance over which a label is propagated to unlabeled voxels, in voxels.
_MAX_GAP = 4
_MAX_PARTS = 32


class ObjectMask(NamedTuple):
    """The object's bounding box, padded by one background voxel, in a `Scan`'s axes."""

    #: 0 for the background, then the other classes in order.
    codes: NDArray
    origin: NDArray
    spacing: NDArray

    def compute_moments(self) -> tuple[NDArray, NDArray]:
        """Return the object's centroid and covariance."""
        indices = np.nonzero(self.codes)
        covariance = np.cov(indices, bias=True) + np.eye(len(indices)) / 12
        center = self.origin + np.mean(indices, axis=1) * self.spacing
        return center, covariance * np.outer(self.spacing, self.spacing)

    def subsample(self, step: float) -> ObjectMask:
        """Return the mask subsampled to a spacing of at most ``step`` millimeters."""
        strides = np.maximum(step // self.spacing, 1).astype(int)
        codes = self.codes[tuple(slice(None, None, stride) for stride in strides)]
        codes = np.pad(codes, [(0, int(stride > 1)) for stride in strides])
        return ObjectMask(codes, self.origin, self.spacing * strides)

    def make_grid(self, values: NDArray) -> Grid:
        """Return ``values`` of shape (*codes.shape, n_channels) at the coordinates of ``codes``."""
        return Grid(values.astype(np.float32), self.origin, self.spacing, np.empty(0))


class TrainingMasks(NamedTuple):
    """The training masks that hold labels."""

    classes: NDArray
    #: The index of the background in ``classes``.
    background: int
    #: The samples' indices in ``y``.
    rows: list[int]
    object_masks: list[ObjectMask]

    @property
    def parts(self) -> NDArray:
        """The classes besides the background."""
        return np.delete(self.classes, self.background)


def read_masks(
    labels: Sequence[NDArray], scans: Sequence[Scan], unlabeled: int | None
) -> TrainingMasks:
    """Find the classes and crop the objects. Samples without any label are skipped."""
    classes = find_classes(labels, unlabeled)
    if len(classes) > _MAX_PARTS + 1:
        raise ValueError(
            f"y holds {len(classes)} different values, but an object can have at most "
            f"{_MAX_PARTS} parts. Is it an image rather than labels?"
        )
    corners = np.concatenate([y[np.ix_(*[[0, -1]] * y.ndim)].ravel() for y in labels])
    votes = np.where(classes == 0, np.inf, (corners == classes[:, np.newaxis]).sum(axis=1))
    masks = TrainingMasks(classes, int(votes.argmax()), [], [])
    for i, (label, scan) in enumerate(zip(labels, scans, strict=True)):
        is_labeled = np.ones((), bool) if unlabeled is None else label != unlabeled
        if is_labeled.any():
            masks.rows.append(i)
            masks.object_masks.append(
                _extract_object(scan.reorient_array(label), scan, masks, get_sample_name(i, "y"))
            )
    return masks


def _extract_object(label: NDArray, scan: Scan, masks: TrainingMasks, name: str) -> ObjectMask:
    """Crop the object from ``label``, and give unlabeled voxels near it the nearest label."""
    is_object = np.isin(label, masks.parts, kind="sort")
    if not is_object.any():
        raise SampleError(
            f"{name} holds only the background, {masks.classes[masks.background]}, but every "
            "training image must show the object.",
            name,
        )
    region = _find_bounding_box(is_object, _MAX_GAP + 1)
    label = label[region]
    is_unlabeled = ~np.isin(label, masks.classes, kind="sort")
    if is_unlabeled.any():
        distances, nearest = ndimage.distance_transform_edt(is_unlabeled, return_indices=True)
        label = label[tuple(nearest)]
        if distances[np.isin(label, masks.parts)].max() > _MAX_GAP:
            raise SampleError(
                f"{name} leaves unlabeled over {_MAX_GAP} voxels next to the object, so its extent "
                "is unknown. Label the whole object: scribbles are not enough.",
                name,
            )
    codes = np.zeros(label.shape, np.uint8)
    for code, value in enumerate(masks.parts, 1):
        codes[label == value] = code
    tight_region = _find_bounding_box(codes > 0, 0)
    first = np.array([a.start + b.start - 1 for a, b in zip(region, tight_region, strict=True)])
    return ObjectMask(np.pad(codes[tight_region], 1), first * scan.spacing, scan.spacing)


def _find_bounding_box(mask: NDArray, margin: int) -> tuple[slice, ...]:
    """Return the bounding box of ``mask``, expanded by ``margin`` voxels."""
    (region,) = ndimage.find_objects(mask.view(np.uint8))
    return tuple(
        slice(max(interval.start - margin, 0), interval.stop + margin) for interval in region
    )
