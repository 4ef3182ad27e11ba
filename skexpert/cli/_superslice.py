"""``skexpert superslice``."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from .._core.image import Image
from .._core.lazy.dask_arrays import is_lazy
from .._core.lazy.file_arrays import map_elementwise
from ..io import (
    PLANAR_FORMATS,
    ImageSelection,
    MappedSequence,
    SampleFiles,
    SampleReader,
    TimeSeries,
    compute_streaming_threshold,
    find_samples,
    get_suffix,
    is_stack,
    select_ranges,
    select_time_points,
    write_image,
)
from ..sections import SuperSlicingTransformer
from ..segmentation import check_block_memory
from ._inputs import make_reader
from ._messages import attach_file_names, format_count, log_info
from ._outputs import (
    check_outputs,
    compute_resume_key,
    ensure_parent_directory,
    is_file_output,
    list_image_extensions,
    make_result_names,
)
from ._resources import compute_max_block_bytes

_BYTES_PER_SUBFRAME_PIXEL = 8


def run_command(args: Namespace) -> None:
    """Recover the subframes of each series of one input, and write them as a finer stack."""
    extensions = list_image_extensions(PLANAR_FORMATS)
    files, *other_stacks = find_samples(args.images, stack=True, channel_files=args.channel_files)
    if other_stacks:
        raise ValueError(f"{files} and {other_stacks[0]} are separate stacks: give one at a time.")
    reader = make_reader(args)
    samples = reader.expand_series([files])
    if len(samples) > 1:
        if is_file_output(args, extensions, "a stack"):
            raise ValueError(
                f"{files} has {len(samples)} series, but {args.output} is one file: name a "
                "directory, or select one with --series."
            )
        outputs = [args.output / name for name in make_result_names(samples)]
    elif get_suffix(args.output) in extensions and is_file_output(args, extensions, "a stack"):
        outputs = [args.output]
    else:
        raise ValueError(
            f"Cannot write a stack to {args.output}: name a file ({', '.join(extensions)})."
        )
    check_outputs(outputs, files.files, args.overwrite)
    lazy_threshold = compute_streaming_threshold(_BYTES_PER_SUBFRAME_PIXEL * args.subframes)
    for sample, output in zip(samples, outputs, strict=True):
        # A Zarr store is always written block by block, so that an interrupted run can resume.
        lazy = get_suffix(output) == ".zarr" or lazy_threshold
        _write_subframes(reader, sample, output, lazy, lazy_threshold, args)


def _write_subframes(
    reader: SampleReader,
    files: SampleFiles,
    output: Path,
    lazy: bool | int,
    time_point_lazy: bool | int,
    args: Namespace,
) -> None:
    """Subdivide a stack's sections, those at each time point, or the frames of a 2-D series."""
    layout = reader.read_time_layout(files, 1)
    time_points, sections = select_time_points(files, layout, reader.time, reader.sections)

    def recover_sections(point: SampleFiles) -> Image:
        image = reader.read_image(point, 1, lazy if len(time_points) == 1 else time_point_lazy)
        if not is_stack(image):
            raise ValueError(f"{point} is a single image, but SuperSlicing needs a stack.")
        return _recover_subframes(select_ranges(image, sections, point)[0], point, args)

    result: Image | TimeSeries
    if len(time_points) == 1:
        result = recover_sections(time_points[0])
        summary = f"{format_count(len(result), 'section')}."
        if not result.spacing:
            summary += " Its spacing is unknown; --spacing gives the input's."
    elif layout.is_planar:
        stack = ImageSelection(reader, [files], 1, lazy, time_point_lazy).read_time_stack(files)
        result = _recover_subframes(stack, files, args)
        summary = f"{format_count(len(result), 'frame')}."
    else:
        result = TimeSeries(
            MappedSequence(recover_sections, time_points), layout.interval, layout.unit
        )
        summary = f"{format_count(len(result), 'time point')}."
    resume = compute_resume_key(args, files)
    write_image(ensure_parent_directory(output), result, resume=resume, verbose=int(not args.quiet))
    log_info(args, f"Wrote {output}, with {summary}")


def _recover_subframes(stack: Image, files: SampleFiles, args: Namespace) -> Image:
    """Return the subframes of ``stack``, lazily if it is lazy."""
    verbose = int(not (args.quiet or is_lazy(stack.data)))
    with attach_file_names([files]):
        (result,) = SuperSlicingTransformer(args.subframes, verbose=verbose).fit_transform([stack])
    time_axis = stack.time_axis and stack.time_axis.subdivide(args.subframes)
    result = result.replace(channel_names=stack.channel_names, time_axis=time_axis)
    if stack.dtype.kind in "iu" and stack.dtype.itemsize <= 2 and not args.float:
        result = _round_to_dtype(result, stack.dtype)
    check_block_memory(result.data, compute_max_block_bytes(args))
    return result


def _round_to_dtype(stack: Image, dtype: np.dtype) -> Image:
    """Round and clip a stack to an integer ``dtype``, lazily if the stack is lazy."""
    limits = np.iinfo(dtype)
    rounded = map_elementwise(
        stack.data, 3, lambda values: np.rint(values).clip(limits.min, limits.max), dtype
    )
    return stack.replace(data=rounded)
