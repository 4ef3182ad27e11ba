"""Expanding files, directories and glob patterns to ordered lists of image files."""

import glob
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from ._formats import dicom, png, tiff
from ._formats.base import FileFormat
from ._formats.registry import (
    FORMAT_NAMES,
    detect_format,
    find_container,
    find_member_files,
    get_stem,
    is_image,
)
from ._urls import convert_to_path, is_url

type PathLike = str | os.PathLike[str]
#: A name split into alternating text and numbers.
type NameTokens = list[str | int]

#: The text that microscopes put before a channel's number in a file name.
_CHANNEL_PREFIX = re.compile(r"(?<![^\W\d_])(c|ch|chan|channel|w)[ _=-]?$")


def find_images(path: PathLike) -> list[Path]:
    """List the image files that a file name, a directory or a glob pattern denotes.

    Hidden files, subdirectories and other kinds of file are skipped. A Zarr store counts as a
    file, and so does an HDF5 dataset, named like ``file.h5/raw``.

    Parameters
    ----------
    path : str or Path
        A file, a directory or a glob pattern, or the HTTP URL of a Zarr store.

    Returns
    -------
    list of Path
        In natural order: ``slice_2`` comes before ``slice_10``.
    """
    path = convert_to_path(path)
    if is_url(path):
        return [path]
    if find_container(path).is_file() or (path.is_dir() and is_image(path)):
        detect_format(path)  # This rejects an unsupported extension.
        return [path]
    if path.is_dir():
        if path.suffix.lower() == ".zarr":
            return [path]  # Reading it reports the missing metadata.
        candidates = list(path.iterdir())
    elif re.search(r"[*?[]", str(path)):
        if datasets := _expand_dataset_pattern(path):
            return datasets
        candidates = expand_pattern(path)
    else:
        raise FileNotFoundError(f"{path} does not exist.")
    files = [file for file in candidates if not file.name.startswith(".") and is_image(file)]
    if not files:
        raise FileNotFoundError(f"There are no {FORMAT_NAMES} files in {path}.")
    return sorted(files, key=make_natural_sort_key)


def _expand_dataset_pattern(pattern: Path) -> list[Path]:
    """List the datasets that a pattern like ``*.h5/raw`` matches; none for any other pattern."""
    match = re.fullmatch(r"(.*?\.(?:h5|hdf5?))[/\\](.+)", str(pattern), re.IGNORECASE)
    if not match:
        return []
    files = [file for file in expand_pattern(Path(match[1])) if file.is_file()]
    return [file / match[2] for file in sorted(files, key=make_natural_sort_key)]


def expand_pattern(pattern: Path) -> list[Path]:
    """List the paths that a glob pattern matches."""
    # An existing directory is meant literally, even with brackets in its name.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    # Unlike Path.glob, glob.glob skips hidden directories.
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / match for match in matches]


def group_member_files(files: Iterable[Path]) -> dict[Path, set[Path]]:
    """Map each image to its member files. A multi-file TIFF is listed once, by its first file."""
    images: dict[Path, set[Path]] = {}
    listed_files: set[Path] = set()
    for file in files:
        resolved_file = file.resolve()
        if resolved_file not in listed_files:
            images[file] = find_member_files(file)
            if resolved_file in images[file]:
                listed_files |= images[file]
    return images


def make_natural_sort_key(path: Path) -> tuple[NameTokens, str]:
    """Return a key that sorts numbers by value and ignores case."""
    tokens = re.split(r"(\d+)", str(path.parent / get_stem(path)).casefold())
    return [int(token) if i % 2 else token for i, token in enumerate(tokens)], str(path)


def select_section_files(files: Sequence[Path]) -> list[Path]:
    """Return the sections among a directory's images: the files of the most frequent format."""
    files_by_format: dict[FileFormat, list[Path]] = {}
    for file in files:
        file_format = detect_format(file)
        # A stack may mix TIFF and PNG files.
        file_format = tiff.FORMAT if file_format is png.FORMAT else file_format
        files_by_format.setdefault(file_format, []).append(file)
    section_format = max(
        files_by_format, key=lambda each: (len(files_by_format[each]), each is tiff.FORMAT)
    )
    sections = files_by_format.pop(section_format)
    if skipped_files := [file for group in files_by_format.values() for file in group]:
        ending = f", and so are {len(skipped_files) - 1} more." if skipped_files[1:] else "."
        warnings.warn(
            f"{skipped_files[0]} is left out of the stack, because its format differs from that "
            f"of {sections[0].name}{ending}",
            stacklevel=2,
        )
    check_numbering(sections)
    return sections


def check_numbering(files: Sequence[Path]) -> None:
    """Reject files, in natural order, whose names show that they are not one stack's sections."""
    if dicom.are_slices(files):
        return  # Their headers order them.
    if len(files) == 1 or find_member_files(files[0]).issuperset(file.resolve() for file in files):
        return
    tokens = {file: make_natural_sort_key(file)[0] for file in files}
    for previous, current in pairwise(files):
        if tokens[previous] == tokens[current]:
            raise _make_duplicate_error(previous, current)
    all_series = sorted(_group_into_series(tokens), key=len, reverse=True)
    counter_indices = [_find_counter([tokens[file] for file in series]) for series in all_series]
    file_by_number: dict[str | int, Path] = {}
    for series, index in zip(all_series, counter_indices, strict=True):
        if index is None:
            continue
        for file in series:
            if (first_file := file_by_number.setdefault(tokens[file][index], file)) != file:
                raise ValueError(
                    f"{first_file} and {file} are the same section of two series by their names. "
                    "Choose one series with a pattern or, if they are channels, pass "
                    "channels=True, or --channel-files on the command line."
                )
    main_series = all_series[0]
    if (index := counter_indices[0]) is None:
        return
    prefix = tokens[main_series[0]][:index]
    outliers = [
        file for file in files if tokens[file][:index] != prefix or len(tokens[file]) == index
    ]
    if not outliers:
        _check_number_steps({file: int(tokens[file][index]) for file in files})
    elif len(all_series[1]) == 1 and 2 * len(main_series) > len(files):
        raise ValueError(
            f"{outliers[0]} is not named as the sections are, such as {main_series[0].name}: "
            "move it, or choose the sections with a pattern."
        )


def _group_into_series(tokens: dict[Path, NameTokens]) -> list[list[Path]]:
    """Group files by the text of their names, and by their channel number if that repeats."""
    channel_numbers = {
        file: tuple(number for text, number in pairwise(name) if _CHANNEL_PREFIX.search(str(text)))
        for file, name in tokens.items()
    }
    has_repeated_channels = 2 * len(set(channel_numbers.values())) <= len(tokens)
    series: dict[object, list[Path]] = {}
    for file, name in tokens.items():
        key = (*name[::2], channel_numbers[file] if has_repeated_channels else ())
        series.setdefault(key, []).append(file)
    return list(series.values())


def _find_counter(names: list[NameTokens]) -> int | None:
    """Return the index of the only token that varies among ``names``, or None."""
    columns = zip(*names, strict=True)
    varying_indices = [index for index, column in enumerate(columns) if len(set(column)) > 1]
    return varying_indices[0] if len(varying_indices) == 1 else None


def _check_number_steps(numbers: dict[Path, int]) -> None:
    """Reject a repeat or a gap in the section numbers of consecutive files."""
    steps = {
        (first, second): numbers[second] - numbers[first] for first, second in pairwise(numbers)
    }
    smallest_step = min(filter(None, steps.values()))
    for (first, second), step in steps.items():
        if step == 0:
            raise _make_duplicate_error(first, second)
        # A step that is only slightly larger comes from rounding a position in the name.
        if step >= 2 * smallest_step:
            raise ValueError(f"A section is missing between {first} and {second.name}.")


def _make_duplicate_error(first: Path, second: Path) -> ValueError:
    return ValueError(f"{first} and {second.name} are the same section by their names: remove one.")
