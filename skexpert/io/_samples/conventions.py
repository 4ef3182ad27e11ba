"""The file names that Cellpose, the Cell Tracking Challenge and annotation programs use."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._annotations.paths import get_annotation_suffix
from .._formats.registry import get_stem

_CELLPOSE_IMAGE_ENDINGS = ("", "_img")
_CELLPOSE_MASK = re.compile(r"(.+?)(_cp)?_masks")
#: Flow fields, probabilities and figures that Cellpose saves next to an image.
_CELLPOSE_SIDECAR = re.compile(r"(.+?)(_cp)?_(flows|dP|cellprob|outlines|cp_output)")
#: The words that are added to an image's name to name its annotation file.
_ANNOTATION_WORDS = re.compile(
    r"^(roi_?set|rois)[\W_]+|[\W_]+(roi_?set|rois?|outlines|objects|detections|cells)$",
    re.IGNORECASE,
)
_CHALLENGE_FRAME = re.compile(r"(t|mask|man_seg|man_track)(\d{3,4})")
_CHALLENGE_SLICE = re.compile(r"man_seg_(\d{3,4})_(\d{3,4})")
_CHALLENGE_SEQUENCE = re.compile(r"(\d\d)(_GT|_ST|_RES|_ERR_SEG)?")
_CHALLENGE_SUBDIRECTORIES = ("SEG", "TRA")


class ChallengeFrame(NamedTuple):
    """The identity of a Cell Tracking Challenge file, such as ``HeLa/01_GT/SEG/man_seg007.tif``."""

    data_set: str
    sequence: str | None
    number: int
    is_reference: bool


def parse_challenge_path(path: Path) -> ChallengeFrame | None:
    """Return the frame that ``path`` holds, or None if it is not named as the challenge's are."""
    if not (frame := _CHALLENGE_FRAME.fullmatch(get_stem(path))):
        return None
    directory = path.absolute().parent
    if directory.name in _CHALLENGE_SUBDIRECTORIES:
        directory = directory.parent
    sequence = _CHALLENGE_SEQUENCE.fullmatch(directory.name)
    return ChallengeFrame(
        data_set=directory.parent.name,
        sequence=sequence[1] if sequence else None,
        number=int(frame[2]),
        is_reference=frame[1].startswith("man_"),
    )


def is_challenge_slice(path: Path) -> bool:
    """Return whether ``path`` is named as the reference of one slice of a 3-D frame."""
    return bool(_CHALLENGE_SLICE.fullmatch(get_stem(path)))


def remove_program_affixes(path: Path, stem: str) -> str:
    """Return ``stem``, the name of ``path``, without what a program added to its image's name."""
    if get_annotation_suffix(path):
        return _ANNOTATION_WORDS.sub("", stem)
    match = _CELLPOSE_MASK.fullmatch(stem)
    return match[1] if match else stem


def list_cellpose_masks(files: Sequence[Path]) -> list[Path]:
    """Return the files that are named as Cellpose's mask of another of ``files``."""
    return _list_companions(files, _CELLPOSE_MASK, _CELLPOSE_IMAGE_ENDINGS)


def remove_sidecars(files: Sequence[Path]) -> list[Path]:
    """Return ``files`` without those that Cellpose saved for another of them."""
    source_endings = (*_CELLPOSE_IMAGE_ENDINGS, "_masks", "_cp_masks")
    sidecars = _list_companions(files, _CELLPOSE_SIDECAR, source_endings)
    excluded = {*sidecars, *list_cellpose_masks(files)}
    return [file for file in files if not (file in excluded or _is_cellpose_session(file))]


def _list_companions(
    files: Sequence[Path], pattern: re.Pattern[str], endings: Sequence[str]
) -> list[Path]:
    """Return the files whose match of ``pattern``, with one of ``endings``, names another file."""
    stems = {(file.parent, get_stem(file)) for file in files}
    return [
        file
        for file in files
        if (match := pattern.fullmatch(get_stem(file)))
        and any((file.parent, match[1] + ending) in stems for ending in endings)
    ]


def _is_cellpose_session(path: Path) -> bool:
    """Return whether ``path`` is a ``_seg.npy`` file with a pickle, of which nothing is read."""
    if not path.name.endswith("_seg.npy"):
        return False
    with suppress(OSError, ValueError), path.open("rb") as file:
        np.lib.format.read_magic(file)
        return np.lib.format.read_array_header_1_0(file)[2].hasobject
    return False
