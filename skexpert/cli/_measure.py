"""``skexpert measure``."""

import os
from argparse import Namespace
from pathlib import Path

from .._core.extensions import get_format_extension
from ..io import LabelFiles, SampleFiles, get_annotation_suffix, write_table
from ._arguments.measure import OUTLINE_EXTENSIONS
from ._inputs import get_read_options
from ._messages import format_count, log_info
from ._outputs import TABLE_EXTENSIONS, check_outputs, ensure_parent_directory, make_result_stems

#: The ``--outline-format`` that each extension of a single file implies.
_OUTLINE_FORMATS = {".zip": "imagej", ".geojson": "qupath", ".geojson.gz": "qupath"}


def run_command(args: Namespace) -> None:
    """Measure the objects of all label files, and write one table and any outlines."""
    if args.output.suffix.lower() not in TABLE_EXTENSIONS or args.output_is_directory:
        raise ValueError(
            f"Cannot write {args.output}: -o names one table, which ends in .csv or .tsv. For "
            "ImageJ or QuPath files, add --outlines."
        )
    read_options = get_read_options(args)
    verbose = read_options.pop("verbose")
    label_files = LabelFiles(
        args.labels,
        args.images,
        stack=args.stack,
        planar=args.planar,
        channel_files=args.channel_files,
        channel_names=args.channel_names,
        palette=args.palette,
        nuclei=args.nuclei,
        **read_options,
    )
    outline_paths = _name_outlines(label_files.samples, args)
    check_outputs([args.output], label_files.files, args.overwrite)
    if outline_paths:
        check_outputs(outline_paths, label_files.files, args.overwrite, "--outlines")
    table = label_files.measure_objects(
        objects=args.objects,
        min_size=args.min_size,
        split=args.split,
        ids=args.ids,
        extra_properties=args.extra_properties,
        outlines=outline_paths or None,
        verbose=verbose,
    )
    write_table(ensure_parent_directory(args.output), table)

    object_count = format_count(len(table), "object")
    sample_count = format_count(len(label_files.samples), "image")
    units = " and ".join(table["unit"].unique())
    unit_note = f" The unit of length is {units}." if units else ""
    log_info(args, f"Wrote {args.output}, with {object_count} in {sample_count}.{unit_note}")
    if outline_paths:
        log_info(args, f"The outlines are in {args.outlines}.")


def _name_outlines(samples: list[SampleFiles], args: Namespace) -> list[Path]:
    """Return the file that ``--outlines`` names, or a path in that directory for each sample."""
    if args.outlines is None:
        if args.outline_format:
            raise ValueError("--outline-format is the format of --outlines: give both.")
        return []
    path = Path(args.outlines).expanduser()
    if args.outlines.endswith(("/", os.sep)) or path.is_dir() or not get_format_extension(path):
        extension = OUTLINE_EXTENSIONS[args.outline_format or next(iter(OUTLINE_EXTENSIONS))]
        return [path / f"{stem}{extension}" for stem in make_result_stems(samples)]
    file_format = _OUTLINE_FORMATS.get(get_annotation_suffix(path) or "")
    if file_format is None or args.outline_format not in (None, file_format):
        raise ValueError(
            f"Cannot write --outlines {path}: name a .zip file for imagej, a .geojson file for "
            "qupath, or a directory."
        )
    if len(samples) > 1:
        raise ValueError(
            f"There are {len(samples)} images, but {path} is one file: name a directory, and add "
            f"--outline-format {file_format}."
        )
    return [path]
