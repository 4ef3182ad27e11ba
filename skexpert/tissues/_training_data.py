"""The labeled voxels on which the mixtures and the forests are trained."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.image import Image
from .._core.labels import Labels, count_class_pixels
from .._core.runtime.context import open_sample_scope
from .._core.runtime.progress import track_progress
from .._core.validation import find_classes
from ..segmentation import check_class_count, check_class_prior, is_scribbled, sample_labeled_pixels
from ._scans import Scan, compute_center_and_span

#: A scan is skull-stripped if the brain fills less than this fraction of it.
_MAX_STRIPPED_FRACTION = 0.9


@dataclass
class TrainingData:
    """Voxels sampled from the training patients' brains.

    Attributes
    ----------
    classes : ndarray
        All label values.
    tissue_indices : ndarray of shape (n_tissues,)
        The indices of the classes that occur inside a brain.
    prior : ndarray of shape (n_tissues,)
        The fraction of a brain that each of them fills.
    background_index : int
        The index of the class of the voxels outside the brain.
    is_scribbled : bool
    scans : list of Scan
        The scans with labels inside the brain.
    brain_labels : list of ndarray
        For each scan, the label value of each voxel of its brain.
    sampled_indices : list of ndarray
        For each scan, the indices of the sampled voxels in its ``intensities``.
    intensities, y, scan_indices : ndarray
        Per sampled voxel: its intensities, and the indices of its tissue and of its scan.
    """

    classes: NDArray
    tissue_indices: NDArray
    prior: NDArray
    background_index: int
    is_scribbled: bool
    scans: list[Scan]
    brain_labels: list[NDArray]
    sampled_indices: list[NDArray]
    intensities: NDArray
    y: NDArray
    scan_indices: NDArray

    @property
    def weights(self) -> NDArray:
        """The fraction of a brain that each sampled voxel represents."""
        return (self.prior / np.bincount(self.y))[self.y]

    @property
    def coverage(self) -> dict[str, Any]:
        """The channels that all scans have, and whether all are skull-stripped."""
        return {
            "channels": np.all([scan.has_channel for scan in self.scans], axis=0),
            "stripped": all(scan.brain_fraction < _MAX_STRIPPED_FRACTION for scan in self.scans),
        }

    def encode_brain_labels(self) -> list[NDArray]:
        """Return, for each scan, each brain voxel's tissue index, or -1 if it is unlabeled."""
        results = [np.full(len(values), -1, np.int8) for values in self.brain_labels]
        for result, values in zip(results, self.brain_labels, strict=True):
            for tissue_index, label in enumerate(self.classes[self.tissue_indices]):
                result[values == label] = tissue_index
        return results

    def compute_channel_ranges(self) -> NDArray:
        """Return each channel's center and span in a brain, with shape (2, n_channels)."""
        weights = self.weights
        return np.array([compute_center_and_span(x, weights) for x in self.intensities.T]).T


def sample_training_data(
    images: Sequence[Image],
    labels: Sequence[Labels],
    read_scan: Callable[[Image], Scan],
    max_voxels: int,
    rng: np.random.Generator,
    *,
    unlabeled: int | None,
    class_prior: Any,
    verbose: int,
) -> TrainingData:
    """Read the labeled scans, and sample at most about ``max_voxels`` voxels of their brains."""
    classes = find_classes(labels, unlabeled)
    check_class_count(len(classes))
    scans = []
    brain_labels = []
    counts = np.zeros(len(classes), int)
    for index in track_progress(range(len(images)), "Normalizing", verbose):
        with open_sample_scope(index):
            scan = read_scan(images[index])
        values = scan.gather_values(np.asarray(labels[index]))
        if len(values) and (scan_counts := count_class_pixels([values], classes)).any():
            scans.append(scan)
            brain_labels.append(values)
            counts += scan_counts
    if not scans:
        raise ValueError(
            "No labeled voxel lies inside a brain: all are equal to background in every channel. "
            "Set background=None if the scans are not skull-stripped."
        )
    uses_label_counts = isinstance(class_prior, str) and class_prior == "labels"
    has_scribbles = not uses_label_counts and is_scribbled(labels, unlabeled)
    prior = check_class_prior(class_prior, classes, np.maximum(counts, 1), has_scribbles)
    outside_counts = count_class_pixels(labels, classes) - counts
    tissue_indices = np.flatnonzero(counts)
    tissue_labels = classes[tissue_indices]
    sampled_indices = sample_labeled_pixels(
        brain_labels, tissue_labels, counts[tissue_indices], max_voxels, rng
    )
    sampled_labels = [y[rows] for y, rows in zip(brain_labels, sampled_indices, strict=True)]
    intensities = [x.intensities[rows] for x, rows in zip(scans, sampled_indices, strict=True)]
    return TrainingData(
        classes=classes,
        tissue_indices=tissue_indices,
        prior=prior[tissue_indices] / prior[tissue_indices].sum(),
        background_index=int(np.argmax(outside_counts if outside_counts.any() else prior)),
        is_scribbled=has_scribbles,
        scans=scans,
        brain_labels=brain_labels,
        sampled_indices=sampled_indices,
        intensities=np.concatenate(intensities),
        y=tissue_labels.searchsorted(np.concatenate(sampled_labels)).astype(np.int32),
        scan_indices=np.repeat(np.arange(len(scans)), [len(rows) for rows in sampled_indices]),
    )
