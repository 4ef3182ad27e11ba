"""Pairing images with their label images by file name."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from operator import attrgetter

from .._formats import dicom, dicom_frames
from .._formats.registry import find_container, get_stem
from .._paths import make_natural_sort_key
from .conventions import (
    ChallengeFrame,
    is_challenge_slice,
    parse_challenge_path,
    remove_program_affixes,
)
from .discovery import SampleFiles
from .errors import CHANNEL_FILES, STACK, SampleSelectionError

type _KeyFunction = Callable[[SampleFiles], Hashable]
type _Tokens = tuple[str | int, ...]

#: Words that describe a file's content, and do not identify its sample.
_ROLE_WORDS = {
    *("image", "img", "im", "raw", "input", "volume", "vol", "data", "stack"),
    *("mask", "label", "lbl", "gt", "truth", "groundtruth", "annotation", "scribble"),
    *("seg", "segmentation", "pred", "prediction", "result", "roiset"),
}


def pair_samples(
    samples: Sequence[SampleFiles], candidates: Sequence[SampleFiles], candidate_kind: str
) -> list[SampleFiles]:
    """Return for each of ``samples`` the one among ``candidates`` that has the same name.

    Names are compared exactly; then without words such as "img" and "mask", separators and
    leading zeros; and last by their directory or container file. Cell Tracking Challenge files are
    paired by sequence and frame. A single sample and a single candidate always form a pair.
    ``candidate_kind`` is what an error calls a candidate.
    """
    for each in (*samples, *candidates):
        if is_challenge_slice(each.files[0]):
            raise ValueError(
                f"{each} labels one slice of a frame. Use references of whole frames, such as "
                "those in the directory 01_ST/SEG."
            )
    if len(samples) == len(candidates) == 1:
        return list(candidates)
    unpaired = list(samples)
    for get_sample_key, get_candidate_key in _list_key_functions(samples, candidates):
        candidates_by_key: dict[Hashable, list[SampleFiles]] = {}
        for candidate in candidates:
            candidates_by_key.setdefault(get_candidate_key(candidate), []).append(candidate)
        groups = [candidates_by_key.get(get_sample_key(sample), []) for sample in samples]
        unmatched = [
            sample for sample, group in zip(samples, groups, strict=True) if len(group) != 1
        ]
        if not unmatched and len({group[0] for group in groups}) == len(samples):
            return [group[0] for group in groups]
        unpaired = min(unpaired, unmatched or unpaired, key=len)

    message = (
        t"{unpaired[0]} has no {candidate_kind} of its own: files are paired by name, and "
        t"{len(unpaired)} of {len(samples)} have no unique match among {len(candidates)}, "
        t"such as {candidates[0]}."
    )
    if 1 in (len(samples), len(candidates)):
        message += t" If one is a stack and the others are its sections, add {STACK}."
    # nnU-Net appends _0000 to the name of the first channel's file.
    if len(samples) > len(candidates) or unpaired[0].stem.endswith("_0000"):
        message += t" If each file is one channel, name the channels with {CHANNEL_FILES}."
    raise SampleSelectionError(message)


def labels_some_frames(label_samples: Sequence[SampleFiles]) -> bool:
    """Return whether these are Cell Tracking Challenge references, which some frames may lack."""
    frames = [parse_challenge_path(sample.files[0]) for sample in label_samples]
    return all(frame and frame.is_reference for frame in frames)


def check_section_names(
    first: SampleFiles, second: SampleFiles, sections: list[slice] | None
) -> None:
    """Reject two stacks of files whose names show that their sections do not correspond."""
    first_files = first.files_by_channel[0]
    second_files = second.files_by_channel[0]
    if 1 in (len(first_files), len(second_files)):
        return
    known_tokens = {_tokenize_name(get_stem(file)) for file in first_files}
    if sections is not None and len(first_files) != len(second_files):
        first_files = tuple(file for selection in sections for file in first_files[selection])
    for first_file, second_file in zip(first_files, second_files, strict=False):
        tokens = _tokenize_name(get_stem(second_file))
        if tokens in known_tokens and tokens != _tokenize_name(get_stem(first_file)):
            raise ValueError(
                f"{second_file} would be paired with {first_file}, but is named like another "
                "section."
            )


def order_like_dicom_slices(label_files: SampleFiles, image_files: SampleFiles) -> SampleFiles:
    """Sort a stack of label files as the DICOM slices of the same names are sorted by position."""
    if len(label_files.files) == 1 or dicom.are_slices(label_files.files):
        return label_files
    files = list(image_files.files_by_channel[0])
    if files[0].is_dir() and dicom_frames.is_series_directory(files[0]):
        files = sorted(dicom_frames.list_files(files[0]), key=make_natural_sort_key)
    elif not dicom.are_slices(files):
        return label_files
    slices = dicom.sort_slices(files)
    if slices == files or len(slices) != len(files):
        return label_files
    indices = {_tokenize_name(get_stem(file)): index for index, file in enumerate(slices)}
    order = {file: indices.get(_tokenize_name(get_stem(file)), -1) for file in label_files.files}
    if -1 in order.values() or len(set(order.values())) < len(order):
        raise ValueError(
            f"The DICOM slices of {image_files} are not named in the order of their positions, so "
            f"each of the label files, such as {label_files.files[0]}, must be named as its slice."
        )
    return replace(label_files, files=tuple(sorted(order, key=order.__getitem__)))


def _list_key_functions(
    samples: Sequence[SampleFiles], candidates: Sequence[SampleFiles]
) -> list[tuple[_KeyFunction, _KeyFunction]]:
    """Return the key functions for samples and for candidates, in order of preference."""
    frames = {sample: _get_challenge_frame(sample) for sample in (*samples, *candidates)}

    def make_frame_key(*fields: str) -> _KeyFunction:
        return lambda sample: attrgetter(*fields)(frames[sample])

    if all(frame and frame.sequence for frame in frames.values()):
        keys = (
            make_frame_key("sequence", "number"),
            make_frame_key("data_set", "sequence", "number"),
        )
        return [(function, function) for function in keys]
    symmetric: list[_KeyFunction] = [
        lambda sample: sample.stem,
        _get_image_name,
        _tokenize_stem,
        *([make_frame_key("number")] if all(frames.values()) else []),
        lambda sample: (_tokenize_name(sample.directory.name), _tokenize_stem(sample)),
        lambda sample: _tokenize_name(f"{sample.directory.parent.name} {sample.stem}"),
        _get_container_key,
        lambda sample: sample.directory,
    ]
    # Predictions may be named after their images' directories.
    asymmetric = [(_tokenize_stem, _tokenize_directory), (_tokenize_directory, _tokenize_stem)]
    return [*((function, function) for function in symmetric), *asymmetric]


def _get_challenge_frame(sample: SampleFiles) -> ChallengeFrame | None:
    return parse_challenge_path(sample.files[0]) if len(sample.files) == 1 else None


def _get_image_name(sample: SampleFiles) -> str:
    return remove_program_affixes(sample.files[0], sample.stem)


def _tokenize_stem(sample: SampleFiles) -> Hashable:
    return _tokenize_name(_get_image_name(sample))


def _tokenize_directory(sample: SampleFiles) -> Hashable:
    """Return the tokens of the directory name, or a unique key for a name such as "masks"."""
    return _tokenize_name(sample.directory.name) or object()


def _get_container_key(sample: SampleFiles) -> Hashable:
    """Return the HDF5 file or Zarr store that contains the sample, or else a unique key."""
    container = find_container(sample.files[0])
    return container if container.is_dir() or container != sample.files[0] else object()


def _tokenize_name(name: str) -> _Tokens:
    """Split a name into case-folded words and integers, without `_ROLE_WORDS`."""
    words = re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFC", name).casefold())
    identifying = [word for word in words if word.removesuffix("s") not in _ROLE_WORDS]
    return tuple(int(word) if word.isdecimal() else word for word in identifying)
