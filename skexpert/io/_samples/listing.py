"""Choosing the images, or the labels, among the files that a path denotes."""

import re
from collections.abc import Sequence
from pathlib import Path

from .._annotations.paths import get_annotation_suffix, is_annotation_file
from .._formats import dicom_frames
from .._formats.registry import is_image
from .._paths import expand_pattern, find_images, make_natural_sort_key
from .conventions import list_cellpose_masks, remove_sidecars


def find_sample_files(path: Path, excluded: set[Path], labels: bool) -> list[Path]:
    """List the files of a file name, directory or pattern, without ``excluded`` and sidecars.

    Annotation files are listed if there are no images. With ``labels``, Cellpose's masks and then
    annotation files take precedence over other images.
    """
    if path.is_file() and get_annotation_suffix(path):
        return [path]
    try:
        files = find_images(path)
    except FileNotFoundError:
        if annotation_files := _find_annotation_files(path):
            return annotation_files
        raise
    if labels and (label_files := list_cellpose_masks(files) or _find_annotation_files(path)):
        return label_files
    images = remove_sidecars(files) or files
    return [file for file in images if file not in excluded] or images


def _find_annotation_files(path: Path) -> list[Path]:
    """List the ImageJ and QuPath files of a directory or glob pattern, in natural order."""
    if path.is_dir():
        candidates = [] if is_image(path) else list(path.iterdir())
    else:
        candidates = expand_pattern(path) if re.search(r"[*?[]", str(path)) else []
    files = [file for file in candidates if file.name[0] != "." and is_annotation_file(file)]
    return sorted(files, key=make_natural_sort_key)


def merge_dicom_slices(files: Sequence[Path]) -> list[Path]:
    """Replace all the DICOM slices of a directory by that directory, whose headers order them."""
    if len(files) < 2 or not dicom_frames.is_series_directory(directory := files[0].parent):
        return list(files)
    return [directory] if set(files) == set(dicom_frames.list_files(directory)) else list(files)
