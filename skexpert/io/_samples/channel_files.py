"""Grouping the files of images that store each channel in a separate file."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from .._formats.registry import find_container, get_stem, is_image
from .._paths import check_numbering, expand_pattern, make_natural_sort_key

_SEPARATORS = " _-."


def group_channel_files(
    paths: Sequence[Path], channel_names: Sequence[str], stack: bool, excluded: Collection[Path]
) -> dict[Path, list[Path]]:
    """Map each sample's path, without the channel name, to its files in channel-major order.

    Directories are searched recursively. With ``stack``, a directory's files are sections.
    """
    candidates = {file for path in paths for file in _iter_image_files(path)}
    planes: dict[Path, dict[str, Path]] = {}
    for file in sorted(candidates, key=make_natural_sort_key):
        if file in excluded or not (match := _identify_channel(file, channel_names)):
            continue
        sample_path, channel = match
        existing_file = planes.setdefault(sample_path, {}).setdefault(channel, file)
        if existing_file != file:
            raise ValueError(f"{existing_file} and {file} are both the channel {channel}.")

    samples: dict[Path, list[dict[str, Path]]] = {}
    for sample_path, file_by_channel in planes.items():
        if missing := [channel for channel in channel_names if channel not in file_by_channel]:
            file = next(iter(file_by_channel.values()))
            raise ValueError(f"The sample of {file} has no file for the channel {missing[0]}.")
        key = sample_path.parent if stack else sample_path
        samples.setdefault(key, []).append(file_by_channel)
    for sections in samples.values():
        check_numbering([section[channel_names[0]] for section in sections])
    return {
        sample_path: [section[channel] for channel in channel_names for section in sections]
        for sample_path, sections in samples.items()
    }


def order_channel_names(names: Sequence[str], expected_names: Sequence[str]) -> list[str] | None:
    """Return the item of ``names`` that stands for each of ``expected_names``.

    Equal names are matched regardless of case, and the remaining ones by position. The result is
    None if the numbers of remaining names differ.
    """
    unmatched = {name.casefold(): name for name in names}
    matched_names = [unmatched.pop(expected.casefold(), None) for expected in expected_names]
    if matched_names.count(None) not in (0, len(unmatched)):
        return None
    remaining = iter(unmatched.values())
    return [name or next(remaining) for name in matched_names]


def _iter_image_files(path: Path) -> Iterator[Path]:
    """Yield the image files in or below a file, directory or glob pattern."""
    exists = find_container(path).exists()
    if not exists and not re.search(r"[*?[]", str(path)):
        raise FileNotFoundError(f"{path} does not exist.")
    for root in [path] if exists else expand_pattern(path):
        yield from _walk_directory(root, set())


def _walk_directory(path: Path, ancestors: set[Path]) -> Iterator[Path]:
    """Yield the images below ``path``. ``ancestors`` guards against symbolic link cycles."""
    if is_image(path) or find_container(path) != path:
        yield path
    elif path.is_dir() and (resolved := path.resolve()) not in ancestors:
        for entry in path.glob("[!.]*"):
            yield from _walk_directory(entry, ancestors | {resolved})


def _identify_channel(file: Path, channel_names: Sequence[str]) -> tuple[Path, str] | None:
    """Return a file's path without its channel name, and that name; or None if it has none.

    The name is a word of the file's name, of its directory's name, or of both.
    """
    stem = get_stem(file)
    directory = file.parent
    channel = None
    if stem_match := _remove_channel_name(stem, channel_names):
        stem, channel = stem_match
        channel_names = [channel]
    # In case_0001/scan_0001, the directory's number identifies the case, not the channel.
    is_numbered = channel is not None and channel.isdigit()
    if not is_numbered and (directory_match := _remove_channel_name(directory.name, channel_names)):
        directory_name, channel = directory_match
        directory = directory.parent / directory_name
    return None if channel is None else (directory / stem, channel)


def _remove_channel_name(name: str, channel_names: Sequence[str]) -> tuple[str, str] | None:
    """Return ``name`` without its last, and then longest, channel name, and that channel name."""
    occurrences = []
    for channel in channel_names:
        boundary = r"(?<!\d)" if channel[0].isdigit() else r"(?<![^\W\d_])"
        pattern = rf"{boundary}{re.escape(channel)}(?![^\W_])"
        for match in re.finditer(pattern, name, re.IGNORECASE):
            occurrences.append((match.end(), len(match[0]), channel))
    if not occurrences:
        return None
    end, length, channel = max(occurrences)
    remainder = name[: end - length].rstrip(_SEPARATORS) + name[end:]
    return remainder.strip(_SEPARATORS), channel
