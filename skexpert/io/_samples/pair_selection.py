"""Pairing the selected files and series of a data set with their labels."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from .._annotations.paths import get_annotation_suffix
from .discovery import SampleFiles, list_files
from .errors import SECTIONS, SampleSelectionError
from .pairing import labels_some_frames, pair_samples
from .reader import SampleReader
from .sections import select_files
from .time_points import SamplePair


def select_pairs(
    reader: SampleReader,
    samples: list[SampleFiles],
    label_samples: list[SampleFiles],
    label_kind: str,
    scribbles: bool = False,
    n_channels: int | None = None,
) -> list[SamplePair]:
    """Pair the selected ``samples`` with label images, omitting unpaired ones if ``scribbles``.

    ``n_channels`` is as for `SampleReader.read_time_layout`.
    """
    selected = samples
    ranges = reader.sections
    has_time = reader.read_time_layout(samples[0], n_channels).count > 1
    if ranges is not None and len(samples) > 1 and not has_time:
        if get_annotation_suffix(label_samples[0].files[0]):
            first_image = reader.read_image(samples[0])
        else:
            first_image = reader.read_labels(label_samples[0], use_axes=False)
        selected, ranges = select_files(samples, first_image, ranges)
    may_be_unpaired = scribbles or labels_some_frames(label_samples)
    if not may_be_unpaired or len(label_samples) >= len(samples):
        try:
            matching_labels = _pair_series(selected, label_samples, label_kind)
        except SampleSelectionError:
            if not (has_time and len(samples) == 1 < len(label_samples)):
                raise
            matching_labels = [_join_time_points(label_samples)]
        return [SamplePair(*pair, ranges) for pair in zip(selected, matching_labels, strict=True)]
    labeled_samples = _pair_series(label_samples, samples, "image")
    labels_by_sample = dict(zip(labeled_samples, label_samples, strict=True))
    pairs = [
        SamplePair(files, labels_by_sample[files], ranges)
        for files in selected
        if files in labels_by_sample
    ]
    if not pairs:
        raise SampleSelectionError(t"None of the images that {SECTIONS} selects has scribbles.")
    return pairs


def _join_time_points(label_samples: list[SampleFiles]) -> SampleFiles:
    """Return one sample whose files are the labels of a single image's time points."""
    if any(get_annotation_suffix(file) for file in list_files(label_samples)):
        raise ValueError(
            f"A time series has one annotation file, but {label_samples[0]} is one of "
            f"{len(label_samples)}."
        )
    return SampleFiles(label_samples[0].directory, tuple(list_files(label_samples)))


def _pair_series(
    samples: Sequence[SampleFiles], candidates: Sequence[SampleFiles], kind: str
) -> list[SampleFiles]:
    """Return the candidate of each sample: the same series of the paired file, or else by name."""
    if any(sample.series is not None for sample in (*samples, *candidates)):
        with suppress(SampleSelectionError):
            return _pair_by_files(samples, candidates, kind)
    return pair_samples(samples, candidates, kind)


def _pair_by_files(
    samples: Sequence[SampleFiles], candidates: Sequence[SampleFiles], kind: str
) -> list[SampleFiles]:
    """Pair the files, and then their series by index, or else the only one of each."""
    samples_by_file = _group_by_file(samples)
    candidates_by_file = _group_by_file(candidates)
    paired_files = pair_samples(list(samples_by_file), list(candidates_by_file), kind)
    matches = {}
    for group, file in zip(samples_by_file.values(), paired_files, strict=True):
        candidate_by_series = {
            candidate.series: candidate for candidate in candidates_by_file[file]
        }
        for sample in group:
            if sample.series in candidate_by_series:
                matches[sample] = candidate_by_series[sample.series]
            elif len(group) == len(candidate_by_series) == 1:
                matches[sample] = candidates_by_file[file][0]
            else:
                raise SampleSelectionError(t"{sample} has no {kind}.")
    return [matches[sample] for sample in samples]


def _group_by_file(samples: Sequence[SampleFiles]) -> dict[SampleFiles, list[SampleFiles]]:
    groups: dict[SampleFiles, list[SampleFiles]] = {}
    for sample in samples:
        groups.setdefault(replace(sample, series=None), []).append(sample)
    return groups
