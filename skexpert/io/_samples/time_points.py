"""The time points of samples, and pairing them with those of their labels."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from .._annotations.paths import get_annotation_suffix
from .discovery import SampleFiles
from .errors import SECTIONS, TIME, SampleSelectionError
from .sections import select_indices

if TYPE_CHECKING:
    from .reader import SampleReader


@dataclass(frozen=True)
class TimeLayout:
    """What the header of a sample's first file states about time.

    Attributes
    ----------
    count : int
        The number of time points: 1 without a time axis.
    is_planar : bool
        Whether each time point is 2-D.
    interval : float or None
    unit : str or None
    may_be_channels : bool
        Whether the format uses the same axis for channels, as NIfTI does.
    """

    count: int = 1
    is_planar: bool = True
    interval: float | None = None
    unit: str | None = None
    may_be_channels: bool = False


class SamplePair(NamedTuple):
    """An image or prediction, its labels, and the sections that remain to be selected of both."""

    files: SampleFiles
    label_files: SampleFiles
    sections: list[slice] | None


def select_time_points(
    files: SampleFiles, layout: TimeLayout, time: list[slice] | None, sections: list[slice] | None
) -> tuple[list[SampleFiles], list[slice] | None]:
    """Return a sample for each selected time point, and the sections to select of each.

    Without ``time``, ``sections`` selects the frames of a 2-D time series.
    """
    description = f"{files} has only {layout.count} time point(s)"
    if layout.count > 1 and layout.is_planar and time is None:
        times = select_indices(sections, layout.count, SECTIONS, description)
        sections = None
    else:
        times = select_indices(time, layout.count, TIME, description)
    if layout.count == 1:
        return [files], sections
    return [replace(files, time=index) for index in times], sections


def pair_time_points(
    reader: SampleReader, pair: SamplePair, n_channels: int | None, layout: TimeLayout | None = None
) -> list[SamplePair]:
    """Split a pair into its selected time points. The labels have all of them, or only those.

    ``n_channels`` is as for `SampleReader.read_time_layout`, for the first of the pair, unless its
    ``layout`` is given.
    """
    files, label_files, sections = pair
    is_annotation = get_annotation_suffix(label_files.files[0]) is not None
    if layout is None:
        labels_have_time = not is_annotation and reader.read_time_layout(label_files, 0).count > 1
        layout = reader.read_time_layout(files, n_channels, labels_have_time and n_channels != 0)
    time_points, remaining_sections = select_time_points(files, layout, reader.time, sections)
    if layout.count == 1:
        return [pair]
    if is_annotation:
        label_points = [replace(label_files, time=index) for index in range(layout.count)]
    else:
        label_points = _list_label_time_points(reader, label_files, layout.is_planar)
    if len(label_points) == layout.count:
        label_points = [label_points[point.time or 0] for point in time_points]
    elif len(label_points) == 1 and layout.may_be_channels and reader.time is None:
        return [pair]
    elif len(label_points) != len(time_points):
        raise SampleSelectionError(
            t"{files} has {layout.count} time points, of which {len(time_points)} are selected, "
            t"but {label_files} has {len(label_points)}. Select those that it has with {TIME}."
        )
    return [
        SamplePair(point, label_point, remaining_sections)
        for point, label_point in zip(time_points, label_points, strict=True)
    ]


def _list_label_time_points(
    reader: SampleReader, files: SampleFiles, is_planar: bool
) -> list[SampleFiles]:
    """Return the time points of labels, given whether those of their image are 2-D.

    They are separate files, or lie along an axis that the file need not declare as time.
    """
    file_samples = [SampleFiles(file, (file,), series=files.series) for file in files.files]
    if len(file_samples) > 1 and not files.channel_names:
        file_layout = reader.read_time_layout(file_samples[0], 0)
        if file_layout.count == 1 and file_layout.is_planar == is_planar:
            return file_samples
    layout = reader.read_time_layout(files, 0, expects_time=True)
    if layout.count == 1 or layout.is_planar != is_planar:
        return [files]
    return [replace(files, time=index) for index in range(layout.count)]
