"""A set of images with their labels, and conversions of its layout."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ..._core.image import Image
from ..._core.typing import Array
from ...metrics import count_labels
from .._assembly import make_time_stack
from .._color_labels import PaletteMode
from .._read import convert_gray_to_rgb
from .discovery import SampleFiles
from .sections import convert_to_stack, is_stack, split_sections
from .time_points import TimeLayout


@dataclass(eq=False)
class SampleSet:
    """Images with their labels and files, as `read_samples` returns them.

    Parameters
    ----------
    images : list of Image
        An estimator's ``X``.
    labels : list of array
        An estimator's ``y``; empty if no label images were given.
    image_files : list of SampleFiles
        The files that each image was read from, with its ``series`` and ``time``.
    label_files : list of SampleFiles
        The files that each label image was read from.
    masks_recoded : bool, default=False
        Whether some masks were stored as 0/1 and the others as 0/255, and all are now 0/255.
    palette : {"colors", "indices"} or ndarray, default="colors"
        How palette images were read. Pass it to `read_samples` to label other files alike.
    classes : dict of str to int, optional
        The label value of each class name, if some labels are ImageJ or QuPath annotations.
    """

    images: list[Image] = field(default_factory=list)
    labels: list[Array] = field(default_factory=list)
    image_files: list[SampleFiles] = field(default_factory=list)
    label_files: list[SampleFiles] = field(default_factory=list)
    masks_recoded: bool = False
    palette: PaletteMode = "colors"
    classes: dict[str, int] | None = None

    def _append(
        self, image: Image, labels: Array, image_files: SampleFiles, label_files: SampleFiles
    ) -> None:
        self.images.append(image)
        self.labels.append(labels)
        self.image_files.append(image_files)
        self.label_files.append(label_files)


def recode_masks(samples: SampleSet, unlabeled: int | None) -> None:
    """Recode all masks as 0/255, in place, if some are 0/1 and the others are 0/255."""
    if len(samples.labels) == 1 or unlabeled in (0, 1, 255):
        return
    foreground_values = set()
    for labels in samples.labels:
        values = count_labels(labels).keys() - {0}
        if values not in (set(), {1}, {255}):
            return
        foreground_values |= values
    if foreground_values == {1, 255}:
        samples.labels = [np.not_equal(labels, 0) * np.uint8(255) for labels in samples.labels]
        samples.masks_recoded = True


def split_stacks(samples: SampleSet) -> SampleSet:
    """Return a set in which each section of a stack is a separate 2-D sample."""
    planes = replace(samples, images=[], labels=[], image_files=[], label_files=[])
    for index, image in enumerate(samples.images):
        sections = split_sections(image)
        planes.images += sections
        planes.image_files += [samples.image_files[index]] * len(sections)
        if samples.labels:
            labels = samples.labels[index]
            planes.labels += [labels[z] for z in range(len(image))] if is_stack(image) else [labels]
            planes.label_files += [samples.label_files[index]] * len(sections)
    return planes


def harmonize_layouts(samples: SampleSet) -> None:
    """Make the samples, in place, all 2-D or all 3-D, and all grayscale or all RGB."""
    if any(image.n_channels == 3 and not image.channel_names for image in samples.images):
        samples.images = [convert_gray_to_rgb(image) for image in samples.images]
    if any(map(is_stack, samples.images)):
        samples.images = [convert_to_stack(image) for image in samples.images]
        samples.labels = [
            labels if labels.ndim == 3 else labels[np.newaxis] for labels in samples.labels
        ]


def stack_time_points(
    samples: SampleSet, get_layout: Callable[[SampleFiles], TimeLayout]
) -> SampleSet:
    """Return a set in which each run of consecutive 2-D time points is one stack."""
    runs: list[list[int]] = []
    for index, files in enumerate(samples.image_files):
        previous_files = replace(files, time=files.time - 1) if files.time else None
        continues_run = index > 0 and samples.image_files[index - 1] == previous_files
        if continues_run and not is_stack(samples.images[index]):
            runs[-1].append(index)
        else:
            runs.append([index])
    stacks = replace(samples, images=[], labels=[], image_files=[], label_files=[])
    for run in runs:
        image = samples.images[run[0]]
        files = samples.image_files[run[0]]
        is_frame = files.time is not None and not is_stack(image)
        if is_frame:
            layout = get_layout(replace(files, time=None))
            data = np.stack([samples.images[index].data for index in run])
            image = make_time_stack(image, data, layout.interval, layout.unit)
        stacks.images.append(image)
        stacks.image_files.append(files)
        if samples.labels:
            labels = [samples.labels[index] for index in run]
            stacks.labels.append(np.stack(labels) if is_frame else labels[0])
            stacks.label_files.append(samples.label_files[run[0]])
    return stacks


def is_unlabeled_time_point(
    files: SampleFiles, labels: Image, scribbles: bool, unlabeled: int | None
) -> bool:
    """Return whether ``labels`` are a time point of a series in which no pixel is labeled."""
    if files.time is None or unlabeled is None:
        return False
    values = set(count_labels(labels.data))
    return values == {unlabeled} or (scribbles and unlabeled == -1 and values == {0})
