"""The entry point of the label checks, and their exceptions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from ..image import Image
from ..labels import Labels, count_label_values
from ..runtime.context import get_sample_name
from ..runtime.opencv import limit_opencv_threads
from ..typing import Array
from ._instances import are_instance_ids
from ._partial import find_unannotated_samples
from ._samples import LabeledSample, fit_channel_projection
from ._scans import find_unannotated_scans
from ._strokes import are_strokes_on_zeros

_are_checks_skipped = ContextVar("are_label_checks_skipped", default=False)


class AmbiguousLabelsError(ValueError):
    """Training labels whose values are probably not classes.

    Attributes
    ----------
    cause : str
        What was found. It names no parameter.
    remedy : str
        What to change, in terms of the estimator's parameters.
    """

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


class InstanceLabelsError(AmbiguousLabelsError):
    """Labels with one id per object."""


class ZeroBackgroundScribblesError(AmbiguousLabelsError):
    """Strokes of ``class_count`` classes, on zeros that mean "not annotated"."""

    class_count: int


class PartialAnnotationError(AmbiguousLabelsError):
    """Labels that are 0 throughout images, sections or regions that contain objects.

    ``sample_indices`` lists the samples in which these were found.
    """

    sample_indices: list[int]


@contextmanager
def skip_label_checks() -> Iterator[None]:
    """Disable `check_training_labels`, for nested fits on parts of labels that have passed it."""
    token = _are_checks_skipped.set(True)
    try:
        yield
    finally:
        _are_checks_skipped.reset(token)


def check_training_labels(
    images: Sequence[Image],
    labels: Sequence[Labels],
    unlabeled: int | None,
    label_sources: Sequence[Array] | None = None,
) -> None:
    """Raise an `AmbiguousLabelsError` for instance ids, or for zeros that mean "not annotated".

    The result is deterministic, and only a bounded part of each image is read.

    Parameters
    ----------
    images : sequence of Image
    labels : sequence of ndarray or SparseLabels
        The result of `load_labels`.
    unlabeled : int or None
        None declares that every value is a class, which disables the checks.
    label_sources : sequence of arrays, optional
        The arguments of `load_labels`. Required if it subsampled them.
    """
    if unlabeled is None or _are_checks_skipped.get():
        return
    values, counts = count_label_values(labels)
    nonzero_values = values[(values != 0) & (values != unlabeled)]
    if not len(nonzero_values):
        return
    samples = [
        LabeledSample(*arrays, unlabeled)
        for arrays in zip(images, labels, label_sources or labels, strict=True)
    ]
    projection = fit_channel_projection(samples)
    for sample in samples:
        sample.channel_projection = projection
    if are_instance_ids(samples, len(nonzero_values)):
        raise InstanceLabelsError(
            f"The labels look like one id per object: each of their {len(nonzero_values):,} "
            "nonzero values marks a single object, and the objects look alike.",
            "To learn to separate the objects, use InstanceSegmenter. To segment them all as one "
            "class, train on labels > 0. If each value is a class, and every pixel is labeled, set "
            "unlabeled=None.",
        )
    # Labels that use the unlabeled value do not also use 0 for that purpose.
    if unlabeled == 0 or unlabeled in values.tolist() or 0 not in values:
        return
    if any(sample.has_unlabeled_pixels() for sample in samples):
        return
    zero_fraction = counts[values == 0][0] / np.sum(counts)
    with limit_opencv_threads(1):
        if are_strokes_on_zeros(samples):
            raise _make_scribbles_error(len(nonzero_values), zero_fraction)
        if indices := find_unannotated_samples(samples) or find_unannotated_scans(samples):
            raise _make_partial_annotation_error(indices, unlabeled)


def _make_scribbles_error(class_count: int, zero_fraction: float) -> AmbiguousLabelsError:
    remedy = "If 0 means not annotated, set unlabeled=0"
    if class_count == 1:
        remedy += " and add strokes of another value on the background"
    error = ZeroBackgroundScribblesError(
        f"The labels look like scribbles: {zero_fraction:.1%} of the pixels are 0, including "
        "many that look like the marked ones, and 0 would be learned as a class.",
        f"{remedy}. If 0 is a class, set unlabeled=None.",
    )
    error.class_count = class_count
    return error


def _make_partial_annotation_error(indices: list[int], unlabeled: int) -> AmbiguousLabelsError:
    names = ", ".join(get_sample_name(index, "y") for index in indices)
    error = PartialAnnotationError(
        f"The labels look incomplete: {names} {'is' if len(indices) == 1 else 'are'} 0 throughout "
        "images, sections or regions that show objects like the labeled ones, and these would be "
        "learned as class 0.",
        f"Leave out what is not annotated, or set its labels to unlabeled={unlabeled} in a dtype "
        "that holds that value. If 0 is a class there too, set unlabeled=None.",
    )
    error.sample_indices = indices
    return error
