"""``skexpert predict`` with an organ model: a table of poses, or meshes."""

from argparse import Namespace
from typing import Any

import pandas as pd

from ..io import ImageSelection, SampleFiles, is_stack, split_sections, write_table
from ._inputs import select_images
from ._messages import attach_file_names, format_count, log_info, track_images
from ._outputs import (
    check_outputs,
    ensure_parent_directory,
    get_index_columns,
    is_file_output,
    make_result_stems,
    order_index_columns,
)


def write_poses(model: Any, args: Namespace) -> None:
    """Write a table with one row per image, or per section for a 2-D detector."""
    is_table = args.output.suffix.lower() in (".csv", ".tsv") and not args.output_is_directory
    if args.probabilities or args.meshes or not is_table:
        raise ValueError(
            f"{args.model} finds poses, which are written as a table: give -o NAME.csv or .tsv, "
            "without --probabilities or --meshes. For labels, train with --method shape-model."
        )
    selection, inputs = select_images(model, args)
    check_outputs([args.output], inputs, args.overwrite)
    tables = []
    for files in track_images(list(selection.iter_time_points()), args):
        tables.append(_measure_poses(model, selection, files, args))
    table = order_index_columns(pd.concat(tables))
    write_table(ensure_parent_directory(args.output), table)
    pose_count = format_count(int(table["found"].sum()), "pose")
    log_info(args, f"Wrote {args.output}, with {pose_count} in millimeters.")


def _measure_poses(
    model: Any, selection: ImageSelection, files: SampleFiles, args: Namespace
) -> pd.DataFrame:
    """Return one sample's rows of the table of poses."""
    (image,) = selection.read_ranges(files)
    is_sectionwise = is_stack(image) and model.n_spatial_dims_ == 2
    with attach_file_names([files]):
        table = model.measure(split_sections(image) if is_sectionwise else [image])
    section_indices = table.pop("sample")
    if is_sectionwise:
        first_section = args.sections[0].start if args.sections else 0
        table.insert(0, "section", (section_indices + first_section).astype("Int64"))
    table.insert(0, "file", str(files.path))
    return table.assign(**get_index_columns(files))


def write_mesh_files(model: Any, args: Namespace) -> None:
    """Write one OBJ file per image."""
    if args.probabilities or not hasattr(model, "predict_meshes"):
        raise ValueError("--meshes needs a model of --method shape-model, and no --probabilities.")
    from ..detection import write_meshes  # Other models should not pay for this import.

    is_file = is_file_output(args, [".obj"], "meshes")
    selection, inputs = select_images(model, args)
    samples = list(selection.iter_time_points())
    if is_file and len(samples) > 1:
        raise ValueError("With --meshes, -o names a directory, or for one image a .obj file.")
    stems = make_result_stems(samples)
    outputs = [args.output] if is_file else [args.output / f"{stem}.obj" for stem in stems]
    check_outputs(outputs, inputs, args.overwrite)
    for files, output in track_images(list(zip(samples, outputs, strict=True)), args):
        (image,) = selection.read_ranges(files)
        with attach_file_names([files]):
            (meshes,) = model.predict_meshes([image])
        write_meshes(ensure_parent_directory(output), meshes, image)
    log_info(args, f"Wrote {format_count(len(outputs), 'file')} of meshes: {args.output}.")
