"""Selecting label files, with or without their images, and reading them one at a time."""

from collections.abc import Iterator
from typing import NamedTuple

from ..._core.image import Image
from .._headers import HeaderReader
from .._samples.annotations import AnnotationReader, is_annotation_sample
from .._samples.datasets import read_pair
from .._samples.discovery import SampleFiles, list_files
from .._samples.errors import IMAGES, SampleSelectionError
from .._samples.pair_selection import select_pairs
from .._samples.pairing import pair_samples
from .._samples.reader import SampleReader, compute_lazy_threshold
from .._samples.sections import select_files, select_ranges
from .._samples.time_points import SamplePair, pair_time_points, select_time_points


class LabelPart(NamedTuple):
    """A range of sections of one time point. ``first_section`` is None if it is the whole."""

    pair: SamplePair
    labels: Image
    image: Image | None
    first_section: int | None


class StandaloneLabelReader(SampleReader):
    """Reads labels that have no image, so that ``axes`` describes the labels themselves."""

    def _make_header_reader(
        self, files: SampleFiles, is_labels: bool, level: int, expects_time: bool
    ) -> HeaderReader:
        return super()._make_header_reader(files, False, level, expects_time)


def select_labels(reader: SampleReader, label_files: list[SampleFiles]) -> list[list[SamplePair]]:
    """Return the selected time points of each file and series, each paired with itself."""
    if annotated := next(filter(is_annotation_sample, label_files), None):
        raise SampleSelectionError(
            t"{annotated} holds outlines, which need the grid of their image: give {IMAGES}."
        )
    samples = reader.expand_series(label_files)
    sections = reader.sections
    if sections is not None and reader.read_time_layout(samples[0], 0).count == 1:
        samples, sections = select_files(samples, reader.read_labels(samples[0]), sections)
    groups = []
    for files in samples:
        layout = reader.read_time_layout(files, 0)
        time_points, ranges = select_time_points(files, layout, reader.time, sections)
        groups.append([SamplePair(point, point, ranges) for point in time_points])
    return groups


def select_labeled_images(
    reader: SampleReader, image_files: list[SampleFiles], label_files: list[SampleFiles]
) -> list[list[SamplePair]]:
    """Return the selected time points of each image that has labels. All labels need an image."""
    images = reader.expand_series(image_files)
    labels = reader.expand_series(label_files, are_labels=True)
    pairs = select_pairs(reader, images, labels, "label image", scribbles=True)
    paired_files = set(list_files(pair.label_files for pair in pairs))
    is_all_selected = reader.series is None and len(pairs) == len(images)
    if is_all_selected and not paired_files.issuperset(list_files(labels)):
        pair_samples(labels, images, "image")  # Raises the error that names the file.
    return [pair_time_points(reader, pair, None) for pair in pairs]


def iter_label_parts(
    reader: SampleReader,
    annotations: AnnotationReader | None,
    time_points: list[SamplePair],
    retains_labels: bool,
) -> Iterator[LabelPart]:
    """Read the ``time_points`` of one sample, which have images unless ``annotations`` is None.

    With ``retains_labels``, the labels of all time points together must fit in memory, or be lazy.
    """
    lazy = max(compute_lazy_threshold() // (len(time_points) if retains_labels else 1), 2)
    for pair in time_points:
        first_sections = [span.start for span in pair.sections] if pair.sections else [None]
        parts: list[tuple[Image | None, Image]]
        if annotations is None:
            labels = reader.read_labels(pair.files, lazy, level=reader.level)
            labels = reader.calibrate_image(labels, pair.files)
            parts = [(None, part) for part in select_ranges(labels, pair.sections, pair.files)]
        else:
            image, labels = read_pair(reader, annotations, pair, None, lazy)
            parts = [
                (part, part.result(ids.data) if part.spacing or part.time_axis else ids)
                for part, ids in reader.select_matching_sections(
                    image, labels, pair.sections, pair[:2]
                )
            ]
        for (image_part, label_part), first_section in zip(parts, first_sections, strict=True):
            yield LabelPart(pair, label_part, image_part, first_section)
