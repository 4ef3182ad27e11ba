"""Grouping image files into samples."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._annotations.paths import get_annotation_suffix
from .._formats.dicom_frames import is_series_directory
from .._formats.registry import find_container, get_stem
from .._paths import (
    check_numbering,
    group_member_files,
    make_natural_sort_key,
    select_section_files,
)
from .._urls import convert_to_path
from .channel_files import group_channel_files
from .conventions import remove_sidecars
from .listing import find_sample_files, merge_dicom_slices


@dataclass(frozen=True)
class SampleFiles:
    """The files that store one image or stack, as `find_samples` returns them.

    Parameters
    ----------
    path : Path
        What messages call the sample: its file, its directory, or its files' path without the
        channel name. ``str()`` returns it, followed by any series and time point.
    files : tuple of Path
        One file, the sections of a stack, or those of each channel in turn.
    channel_names : tuple of str, default=()
        The name of each channel, if the channels are separate files.
    series : int, optional
        The index of the sample's series, if its file has several. `read_samples` sets it.
    time : int, optional
        The index of the sample's time point, if its file has several. `read_samples` sets it.
    """

    path: Path
    files: tuple[Path, ...]
    channel_names: tuple[str, ...] = ()
    series: int | None = None
    time: int | None = None

    @property
    def files_by_channel(self) -> list[tuple[Path, ...]]:
        """The files of each channel, or a single group if each file holds every channel."""
        section_count = len(self.files) // max(len(self.channel_names), 1)
        starts = range(0, len(self.files), section_count)
        return [self.files[start : start + section_count] for start in starts]

    @property
    def stem(self) -> str:
        """The sample's name, without a file extension, and with any series and time point."""
        series = "" if self.series is None else f"_series{self.series}"
        time = "" if self.time is None else f"_t{self.time}"
        return self._get_file_stem() + series + time

    def _get_file_stem(self) -> str:
        if self.channel_names:
            return self.path.absolute().name
        if len(self.files) > 1:
            return self.directory.name
        if suffix := get_annotation_suffix(self.files[0]):
            # A file may keep its image's extension, as in slide.tif.geojson.
            return get_stem(Path(self.files[0].name[: -len(suffix)]))
        container = find_container(self.files[0])
        return "_".join([get_stem(container), *self.files[0].relative_to(container).parts])

    @property
    def directory(self) -> Path:
        """The directory that contains the first file."""
        return find_container(self.files[0]).absolute().parent

    def __str__(self) -> str:
        indices = {"series": self.series, "time point": self.time}
        parts = [f"{name} {index}" for name, index in indices.items() if index is not None]
        return f"{self.path} ({', '.join(parts)})" if parts else str(self.path)


type SamplePath = str | os.PathLike[str] | SampleFiles
#: Files, directories or glob patterns, or samples that have been found already.
type SamplePaths = SamplePath | Iterable[SamplePath]


def find_samples(
    paths: SamplePaths,
    *,
    stack: bool = False,
    channel_files: Sequence[str] | None = None,
    exclude: Iterable[SampleFiles] = (),
    labels: bool = False,
) -> list[SampleFiles]:
    """Group image files into samples, without reading their pixels.

    In a directory or pattern, the files that Cellpose saves next to an image are skipped. ImageJ
    ROI sets and QuPath GeoJSON files are listed where there are no images.

    Parameters
    ----------
    paths : str, Path, SampleFiles or sequence of them
        Files, directories or glob patterns. By default each image file is one sample. A
        `SampleFiles` is returned unchanged.
    stack : bool, default=False
        If True, the files of each directory or pattern are the sections of one stack, and so are
        all the individually named files together.
    channel_files : sequence of str, optional
        The channel names, if each channel is a separate file with one of them in its name or its
        directory's name. Directories are then searched recursively.
    exclude : sequence of SampleFiles, default=()
        Samples whose files are omitted from directories and patterns, such as label images that
        are stored next to their images.
    labels : bool, default=False
        If True, a directory that holds images and their labels gives only Cellpose's masks, or
        else only the annotation files.

    Returns
    -------
    list of SampleFiles
        In natural order: ``cell_2`` comes before ``cell_10``.

    See Also
    --------
    read_samples : Find the samples, pair them with label images, and read them.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from skexpert.io import find_samples, write_image
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     for name in ("a_dapi", "a_gfp", "b_dapi", "b_gfp"):
    ...         write_image(f"{directory}/{name}.tif", np.eye(4))
    ...     samples = find_samples(directory, channel_files=["gfp", "dapi"])
    >>> [(sample.stem, sample.files[0].name) for sample in samples]
    [('a', 'a_gfp.tif'), ('b', 'b_gfp.tif')]
    """
    items = [paths] if isinstance(paths, str | os.PathLike | SampleFiles) else list(paths)
    if not items:
        raise ValueError("Expected at least one file, directory or glob pattern, got none.")
    samples = [item for item in items if isinstance(item, SampleFiles)]
    search_paths = [convert_to_path(item) for item in items if not isinstance(item, SampleFiles)]
    if not search_paths:
        return samples
    if not channel_files:
        return samples + _group_files(search_paths, stack, set(list_files(exclude)), labels)
    channel_samples = find_channel_samples(search_paths, channel_files, stack, exclude)
    if not channel_samples:
        raise ValueError(
            f"No image file in {search_paths[0]} is named for {' or '.join(channel_files)}."
        )
    return samples + channel_samples


def find_channel_samples(
    paths: Iterable[str | Path],
    channel_names: Sequence[str],
    stack: bool,
    exclude: Iterable[SampleFiles] = (),
) -> list[SampleFiles]:
    """Return the samples that have a file for each of ``channel_names``; possibly none."""
    distinct_names = {name.casefold() for name in channel_names if name}
    if isinstance(channel_names, str) or len(distinct_names) != len(channel_names):
        raise ValueError(f"channel_files must be a list of distinct names, got {channel_names!r}.")
    search_paths = [Path(path).expanduser() for path in paths]
    groups = group_channel_files(search_paths, channel_names, stack, set(list_files(exclude)))
    return [SampleFiles(path, tuple(files), tuple(channel_names)) for path, files in groups.items()]


def list_files(samples: Iterable[SampleFiles]) -> list[Path]:
    """Return the files of all ``samples``."""
    return [file for sample in samples for file in sample.files]


def _group_files(
    paths: list[Path], stack: bool, excluded: set[Path], labels: bool
) -> list[SampleFiles]:
    """Return the samples among files that hold all their channels."""
    stacks: list[SampleFiles] = []
    single_files: list[Path] = []
    for path in paths:
        files = find_sample_files(path, excluded, labels)
        merged_files = merge_dicom_slices(files) if stack else files
        if stack and (get_annotation_suffix(files[0]) or is_series_directory(merged_files[0])):
            # An annotation file or a DICOM directory covers all sections of a stack.
            stacks += [SampleFiles(file, (file,)) for file in merged_files]
        elif stack and len(files) > 1:
            stacks.append(SampleFiles(path, tuple(select_section_files(files))))
        else:
            single_files += files
    single_files = sorted(set(single_files), key=make_natural_sort_key)
    if not labels:  # The shell may have expanded a pattern.
        single_files = remove_sidecars(single_files) or single_files
    if not stack:
        return [SampleFiles(file, (file,)) for file in group_member_files(single_files)]
    if single_files := merge_dicom_slices(single_files):
        check_numbering(single_files)
        path = single_files[0].parent if len(single_files) > 1 else single_files[0]
        stacks.append(SampleFiles(path, tuple(single_files)))
    return stacks
