"""Rejection of training labels that do not mean one class per value."""

from ._check import (
    AmbiguousLabelsError,
    InstanceLabelsError,
    PartialAnnotationError,
    ZeroBackgroundScribblesError,
    check_training_labels,
    skip_label_checks,
)

__all__ = [
    "AmbiguousLabelsError",
    "InstanceLabelsError",
    "PartialAnnotationError",
    "ZeroBackgroundScribblesError",
    "check_training_labels",
    "skip_label_checks",
]
