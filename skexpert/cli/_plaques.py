"""``skexpert plaques``."""

import math
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd

from .._core.channels import match_channels
from .._core.image import Image
from .._core.units import MICROMETER
from ..io import (
    SampleFiles,
    SampleReader,
    find_samples,
    is_stack,
    list_files,
    open_time_series_writer,
    select_ranges,
    select_time_points,
    write_labels,
    write_table,
)
from ..plaques import (
    Atlas,
    BrainAnalysis,
    PlaqueDetector,
    TooFewPlaquesWarning,
    analyze_brain,
    find_region_ids,
    read_atlas,
    tabulate_brains,
)
from ..plot import write_plaque_report
from ..priors import TuningError
from ._errors import format_error
from ._inputs import make_reader
from ._messages import attach_file_names, format_count, log_info, print_stderr, track_images
from ._outputs import (
    check_directory_output,
    check_outputs,
    ensure_parent_directory,
    get_index_columns,
    make_result_names,
    order_index_columns,
)


def run_command(args: Namespace) -> None:
    """Analyze the volumes one at a time, and write the tables and the report."""
    check_directory_output(args, "two tables and a report")
    if args.spacing:
        args.unit = args.unit or MICROMETER
    reader = make_reader(args)
    samples = reader.expand_series(
        find_samples(args.images, stack=args.stack, channel_files=args.channel_files)
    )
    atlas = _read_atlas_option(args)
    plaques_path = args.output / "plaques.csv"
    counts_path = args.output / "counts.csv"
    report_path = args.output / "report.html"
    label_paths = {
        files: args.output / "labels" / name
        for files, name in zip(samples, make_result_names(samples), strict=True)
        if args.save_labels
    }
    outputs = [plaques_path, counts_path, report_path, *label_paths.values()]
    check_outputs(outputs, [*list_files(samples), *(atlas.files if atlas else ())], args.overwrite)

    batch = _BrainBatch(reader, samples, atlas, label_paths, args)
    write_plaque_report(report_path, batch, settings=_describe_options(atlas, args))
    plaques, counts = map(batch.add_index_columns, tabulate_brains(batch.results))
    write_table(plaques_path, plaques)
    write_table(counts_path, counts)
    log_info(args, f"Wrote plaques.csv, counts.csv and report.html in {args.output}.")
    if batch.failures:
        summary = f"{len(batch.failures)} of {len(batch.results)} volumes failed."
        raise ValueError(
            f"{summary if len(batch.results) > 1 else batch.failures[0]} See {report_path}."
        )


class _IncompleteSeriesError(Exception):
    """Discards the labels of a time series that lacks a time point."""


class _BrainBatch:
    """An iterable that analyzes each volume in turn. One that fails does not stop the others.

    Attributes
    ----------
    results : list of BrainAnalysis
        Those so far, without their volumes.
    failures : list of str
        The file and the error message of each volume that has failed.
    """

    def __init__(
        self,
        reader: SampleReader,
        samples: list[SampleFiles],
        atlas: Atlas | None,
        label_paths: dict[SampleFiles, Path],
        args: Namespace,
    ) -> None:
        self.results: list[BrainAnalysis] = []
        self.failures: list[str] = []
        self._atlas = atlas
        self._label_paths = label_paths
        self._args = args
        self._reader = reader
        self._channel_order: tuple[str, ...] | None = None
        self._has_output = False
        self._layouts = {files: reader.read_time_layout(files) for files in samples}
        self._time_points = {files: self._list_time_points(files) for files in samples}
        volumes = [point for points in self._time_points.values() for point in points]
        has_unique_stems = len({files.stem for files in volumes}) == len(volumes)
        self._names = {files: files.stem if has_unique_stems else str(files) for files in volumes}

    def _list_time_points(self, files: SampleFiles) -> list[SampleFiles]:
        """Return the selected volumes of a sample. A 2-D series is rejected once, when read."""
        layout = self._layouts[files]
        if layout.count > 1 and layout.is_planar:
            return [files]
        return select_time_points(files, layout, self._reader.time, None)[0]

    def __iter__(self) -> Iterator[BrainAnalysis]:
        for files in track_images(list(self._time_points), self._args, "Volumes"):
            time_points = self._time_points[files]
            path = self._label_paths.get(files)
            if path and len(time_points) > 1:
                yield from self._process_time_series(files, path)
            else:
                for point in time_points:
                    yield self._process_volume(point, lambda labels: path)  # noqa: B023
        if not self._has_output:
            raise ValueError(self.failures[0])

    def add_index_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add the columns ``series`` and ``time`` to a table of brains, if any brain has them."""
        indices = pd.DataFrame(map(get_index_columns, self._names), index=self._names.values())
        return order_index_columns(table.join(indices, on="brain"))

    def _process_time_series(self, files: SampleFiles, path: Path) -> Iterator[BrainAnalysis]:
        """Analyze each time point, and write the labels to ``path`` if all have some."""
        layout = self._layouts[files]
        failure_count = len(self.failures)
        ensure_parent_directory(path)
        with (
            suppress(_IncompleteSeriesError),
            open_time_series_writer(path, layout.interval, layout.unit, is_labels=True) as writer,
        ):
            for point in self._time_points[files]:
                yield self._process_volume(point, writer.add_time_point)
            if len(self.failures) > failure_count:
                log_info(self._args, f"{path} is not written, since a time point failed.")
                raise _IncompleteSeriesError

    def _process_volume(
        self, files: SampleFiles, get_label_path: Callable[[Image], Path | None]
    ) -> BrainAnalysis:
        """Analyze one volume, write its labels, and record and report the outcome."""
        name = self._names[files]
        args = self._args
        analysis = BrainAnalysis(name)
        try:
            analysis = self._analyze_volume(self._read_volume(files), name)
            if analysis.labels is not None and (path := get_label_path(analysis.labels)):
                verbose = int(not args.quiet)
                write_labels(ensure_parent_directory(path), analysis.labels, verbose=verbose)
        except (ValueError, OSError) as error:
            analysis.error = error
        analysis.metadata["File"] = str(files)
        if analysis.error is not None:
            analysis.error_message = format_error(analysis.error)
            if analysis.alignment and analysis.alignment.correlation < args.min_correlation:
                analysis.error_message += " --min-correlation sets that limit."
            self.failures.append(f"{files}: {analysis.error_message}")
            if len(self._names) > 1:
                print_stderr(f"skexpert: warning: {self.failures[-1]}")
        if analysis.plaques is not None:
            log_info(args, f"{name}: {format_count(len(analysis.plaques), 'plaque')}")
            if math.isnan(analysis.threshold):
                log_info(
                    args,
                    f"{name}: too few objects stand out to tune a threshold, as in a brain without "
                    "plaques or with a --plaque-volume that is far too small.",
                )
        self._has_output |= analysis.plaques is not None or isinstance(analysis.error, TuningError)
        self.results.append(analysis.drop_volumes())
        return analysis

    def _read_volume(self, files: SampleFiles) -> Image:
        """Read the selected sections, with named channels in the order of the first such volume."""
        image = self._reader.read_image(files, lazy=True if self._args.scheduler else None)
        if image.time_axis:
            raise ValueError(
                "It is a time series of 2-D images, but plaques are found in volumes: if its "
                "frames are sections, give --axes ZYX."
            )
        if not is_stack(image):
            raise ValueError(
                "It is a single image, but plaques are found in volumes: if the files are its "
                "sections, add --stack; if its axes are misread, give --axes ZYX."
            )
        if image.spacing is None:
            raise ValueError("It has no voxel size: give --spacing Z,Y,X in micrometers.")
        (image,) = select_ranges(image, self._args.sections, files)
        self._channel_order = self._channel_order or image.channel_names
        names = sorted(name.casefold() for name in image.channel_names or ())
        if names != sorted(name.casefold() for name in self._channel_order or ()):
            return image  # Volumes may have different stains.
        return match_channels(image, self._channel_order, "the volume")

    def _analyze_volume(self, image: Image, name: str) -> BrainAnalysis:
        """Call `analyze_brain` with the options."""
        args = self._args
        parameters = {
            parameter: getattr(args, parameter)
            for parameter in ("threshold", "smoothness", "min_radius")
            if getattr(args, parameter) is not None
        }
        with attach_file_names(["the volume"]):
            warnings.simplefilter("ignore", TooFewPlaquesWarning)  # A note and the report say so.
            return analyze_brain(
                image,
                PlaqueDetector(args.plaque_volume, **parameters),
                name=name,
                channels=args.channels,
                atlas=self._atlas,
                atlas_channel=args.atlas_channel,
                exclude=args.exclude,
                min_correlation=args.min_correlation,
                first_section=args.sections[0].start if args.sections else 0,
                errors="record",
                verbose=int(not args.quiet),
            )


def _read_atlas_option(args: Namespace) -> Atlas | None:
    """Read ``--atlas``, if it is given, and check the options that depend on it."""
    if not args.atlas:
        if args.exclude or args.atlas_channel is not None or args.min_correlation_given:
            raise ValueError("--exclude, --atlas-channel and --min-correlation need --atlas.")
        return None
    atlas = read_atlas(args.atlas)
    find_region_ids(atlas.structures, args.exclude)  # Rejects an unknown region before any work.
    return atlas


def _describe_options(atlas: Atlas | None, args: Namespace) -> dict[str, str]:
    """Return the options that were given, by their titles in the report."""
    settings = {
        "Channels": args.channels and ", ".join(map(str, args.channels)),
        "Smoothness": args.smoothness,
        "Minimum radius (µm)": args.min_radius,
        "Atlas": atlas and ", ".join(file.name for file in atlas.files),
        "Excluded regions": ", ".join(args.exclude) or None,
    }
    return {title: str(value) for title, value in settings.items() if value is not None}
