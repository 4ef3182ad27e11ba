"""``skexpert predict``: labels or probabilities, a detector's poses, or a shape model's meshes."""

import sys
from argparse import Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._core.composition import (
    get_first_step,
    get_last_step,
    is_skexpert_estimator,
    iter_estimators,
    unwrap_estimator,
)
from .._core.image import Image
from .._core.object_ids import ID_DTYPE
from .._core.processes import defer_large_image, iter_in_processes
from .._core.runtime.torch_devices import find_torch_device
from .._core.units import get_unit_symbol
from ..io import (
    JPEG_FORMAT,
    PLANAR_FORMATS,
    ImageSelection,
    SampleFiles,
    TimeSeriesWriter,
    check_format_support,
    compute_streaming_threshold,
    escape_formulas,
    fingerprint,
    format_label,
    get_format_by_suffix,
    get_stem,
    get_suffix,
    has_color_codes,
    is_stack,
    open_header_cache,
    open_time_series_writer,
    read_labels,
)
from ..segmentation import (
    WORK_BYTES_PER_PIXEL,
    ObjectPredictor,
    check_segmenter,
    get_result_layout,
    predicts_instances,
    write_prediction,
)
from ._inputs import (
    get_object_options,
    has_object_options,
    load_model,
    make_resampling_logger,
    select_images,
    uses_neighboring_frames,
)
from ._messages import (
    attach_file_names,
    escape_control_characters,
    format_count,
    log_info,
    track_images,
)
from ._outputs import (
    check_outputs,
    compute_resume_key,
    ensure_parent_directory,
    get_index_columns,
    is_file_output,
    list_image_extensions,
    make_result_names,
    order_index_columns,
)
from ._resources import compute_max_block_bytes, get_worker_memory

#: The bytes per pixel that ``--uncertainty`` adds to a result in memory.
_UNCERTAINTY_BYTES_PER_PIXEL = 8


def run_command(args: Namespace) -> None:
    """Apply a model to each image in turn, and write the results."""
    model = load_model(args.model, args)
    predicts_poses = getattr(unwrap_estimator(model), "_output_kind", None) == "poses"
    if not predicts_poses:
        check_segmenter(model, str(args.model))
    if args.min_match is not None:
        if not hasattr(get_last_step(model), "min_match"):
            raise ValueError("--min-match needs a model of --method marginal-space or shape-model.")
        get_last_step(model).min_match = args.min_match
    if args.device is not None:
        _set_device(model, args)
    if args.uncertainty and (predicts_poses or args.meshes):
        raise ValueError("--uncertainty applies to labels or probabilities, not poses or meshes.")
    if has_object_options(args) and (predicts_poses or args.meshes or args.probabilities):
        raise ValueError(
            "--objects, --min-size and --split apply to labels, not probabilities, poses or meshes."
        )
    if not (predicts_poses or args.meshes):
        _write_images(model, args)
        return
    from ._predict_organs import write_mesh_files, write_poses

    (write_poses if predicts_poses else write_mesh_files)(unwrap_estimator(model), args)


def _set_device(model: Any, args: Namespace) -> None:
    """Set ``device`` to ``--device``, in place, in all estimators of ``model`` that have one."""
    estimators = [
        estimator
        for estimator in iter_estimators(model)
        if is_skexpert_estimator(estimator) and "device" in vars(estimator)
    ]
    if args.device != "cpu":
        if not estimators:
            raise ValueError(f"--device {args.device} needs a network, but {args.model} has none.")
        # With --scheduler, only the cluster's workers need the GPU.
        if find_torch_device(args.device) is None and not args.scheduler:
            raise ValueError(f"--device {args.device}: torch finds no such GPU.")
    for estimator in estimators:
        estimator.device = args.device


def _write_images(model: Any, args: Namespace) -> None:
    """Write each image's labels or probabilities and its uncertainty, and print class volumes."""
    is_file = is_file_output(args, list_image_extensions([JPEG_FORMAT]), "an image of exact values")
    # The file may be replaced during a long run, whose blocks still come from the loaded model.
    args.model_fingerprint = fingerprint(args.model)
    object_predictor = None
    value_count, dtype = get_result_layout(model, args.probabilities)
    if has_object_options(args):
        object_predictor = ObjectPredictor(
            model,
            **get_object_options(args),
            max_block_bytes=compute_max_block_bytes(args),
            verbose=int(not args.quiet),
        )
        dtype = ID_DTYPE
    bytes_per_pixel = max(WORK_BYTES_PER_PIXEL, value_count * dtype.itemsize)
    bytes_per_pixel += _UNCERTAINTY_BYTES_PER_PIXEL if args.uncertainty else 0
    # A Zarr store is always written block by block, so that an interrupted run can resume.
    lazy_threshold = compute_streaming_threshold(bytes_per_pixel)
    lazy = get_suffix(args.output) == ".zarr" or lazy_threshold
    selection, inputs = select_images(model, args, lazy, lazy_threshold)
    outputs = _name_outputs(selection, model, is_file, args)
    map_paths = {path: _name_uncertainty_map(path, is_file) for path in outputs if args.uncertainty}
    check_outputs([*outputs, *map_paths.values()], inputs, args.overwrite)
    if dtype.itemsize > 4:
        for output in outputs:
            check_format_support(output, Image(np.zeros((1, 1), dtype)))
    first_sample = selection.samples[0]
    is_plain_file = (
        first_sample.series is None and selection.get_time_layout(first_sample).count == 1
    )
    is_plain_image = is_plain_file and not is_stack(selection.first_image)
    may_be_sections = len(outputs) > 1 and is_plain_image and not args.planar
    if may_be_sections and getattr(get_first_step(model), "n_spatial_dims_", None) == 3:
        log_info(args, "The model was trained on stacks: if these files are one, add --stack.")

    predictor = _Predictor(model, object_predictor, selection, args)
    tasks = [
        _Task(files, output, map_paths.get(output))
        for files, output in zip(selection.samples, outputs, strict=True)
    ]
    # Each worker process would create its own context on the GPU.
    worker_bytes = get_worker_memory(args) if args.device in (None, "cpu") else 0
    results = iter_in_processes(predictor.write_results, tasks, predictor.get_state, worker_bytes)
    volume_rows = []
    with closing(results):
        for _ in track_images(tasks, args):
            volume_rows += next(results)
    if volume_rows:
        _print_volumes(volume_rows)
    _log_outputs(outputs, list(map_paths.values()), model, args)
    if object_predictor and (size_unit := object_predictor.labeler.size_unit):
        log_info(args, f"Objects under {args.min_size:g} {size_unit} were removed.")


type _VolumeRow = dict[str, str | float]


class _Task(NamedTuple):
    """A sample, and the paths of its result and of any uncertainty map."""

    files: SampleFiles
    output: Path
    map_path: Path | None


class _Predictor:
    """Writes the results of one sample at a time."""

    def __init__(
        self,
        model: Any,
        object_predictor: ObjectPredictor | None,
        selection: ImageSelection,
        args: Namespace,
    ) -> None:
        self._volume_rows: list[_VolumeRow] = []
        self._model = model
        self._object_predictor = object_predictor
        self._selection = selection
        self._args = args
        self._seen_spacings: set[object] = set()
        self._has_stacked_frames = False
        self._log_resampling = make_resampling_logger(model, args, self._seen_spacings)

    def get_state(self) -> object:
        """Return what earlier samples have determined, for `iter_in_processes`."""
        labeler_state = self._object_predictor and self._object_predictor.labeler.get_state()
        return labeler_state, frozenset(self._seen_spacings), self._has_stacked_frames

    @open_header_cache()
    def write_results(self, task: _Task) -> list[_VolumeRow]:
        """Write all selected time points of a sample; return the class volumes of each."""
        files, output, map_path = task
        self._volume_rows = []
        selection = self._selection
        time_points = selection.list_time_points(files)
        resume = compute_resume_key(self._args, files)
        if len(time_points) == 1:
            (image,) = selection.read_ranges(time_points[0])
            result = self._write_prediction(image, time_points[0], output, map_path, resume)
            self._record_volumes(image, result, output, time_points[0], output)
        elif selection.get_time_layout(files).is_planar and uses_neighboring_frames(
            self._model, self._args
        ):
            if not self._has_stacked_frames:
                log_info(self._args, f"The frames of {files} are segmented as one stack. See --2d.")
            self._has_stacked_frames = True
            self._write_prediction(
                selection.read_time_stack(files), files, output, map_path, resume
            )
        else:
            self._write_time_series(files, output, map_path, resume)
        return self._volume_rows

    def _write_time_series(
        self, files: SampleFiles, output: Path, map_path: Path | None, resume: str
    ) -> None:
        """Segment each time point on its own, skipping those that an interrupted run finished."""
        args = self._args
        layout = self._selection.get_time_layout(files)
        with ExitStack() as stack:

            def open_writer(path: Path, is_labels: bool) -> TimeSeriesWriter:
                ensure_parent_directory(path)
                return stack.enter_context(
                    open_time_series_writer(path, layout.interval, layout.unit, is_labels, resume)
                )

            writer = open_writer(output, not args.probabilities)
            map_writer = open_writer(map_path, False) if map_path else None
            for point in track_images(self._selection.list_time_points(files), args, "Time points"):
                (image,) = self._selection.read_ranges(point)
                part = writer.add_time_point(image)
                map_part = map_writer.add_time_point(image) if map_writer else None
                result = None
                if not (part.exists() and (map_part is None or map_part.exists())):
                    result = self._write_prediction(image, point, part, map_part, resume)
                self._record_volumes(image, result, part, point, output)

    def _write_prediction(
        self, image: Image, files: SampleFiles, path: Path, map_path: Path | None, resume: str
    ) -> Image | None:
        args = self._args
        defer_large_image(image)
        self._log_resampling(image, files)
        with attach_file_names([files]):
            if self._object_predictor:
                self._object_predictor.write_objects(path, image, map_path, resume)
                return None
            return write_prediction(
                path,
                self._model,
                image,
                probabilities=args.probabilities,
                uncertainty_path=map_path,
                planar=args.planar,
                max_block_bytes=compute_max_block_bytes(args),
                resume=resume,
                verbose=int(not args.quiet),
            )

    def _record_volumes(
        self, image: Image, labels: Image | None, path: Path, files: SampleFiles, output: Path
    ) -> None:
        """Add a row for the ``labels`` of a time point, which are at ``path`` if they are None."""
        if self._args.probabilities or _writes_ids(self._model, self._args):
            return
        if volumes := _measure_volumes(self._model, image, labels, path):
            name = escape_control_characters(str(output))
            self._volume_rows.append({"file": name, **get_index_columns(files), **volumes})


def _writes_ids(model: Any, args: Namespace) -> bool:
    """Return whether the results hold object ids."""
    return not args.probabilities and (predicts_instances(model) or has_object_options(args))


def _name_outputs(
    selection: ImageSelection, model: Any, is_file: bool, args: Namespace
) -> list[Path]:
    """Return the one file that ``-o`` names, or a path in that directory for each image."""
    # The number of objects is unknown, so ids go to a PNG only on request.
    fits_png = has_ids = _writes_ids(model, args)
    if not (has_ids or args.probabilities):
        classes = get_last_step(model).classes_
        fits_png = (classes.min() >= 0 and classes.max() < 2**16) or has_color_codes(classes)
    if not is_file:
        allow_png = fits_png and not (has_ids or args.stack or args.spacing)
        return [args.output / name for name in make_result_names(selection.samples, allow_png)]
    if len(selection.samples) > 1:
        alternative = "add --stack if they are the sections of a stack"
        if selection.samples[0].series is not None:
            alternative = "select one with --series"
        raise ValueError(
            f"There are {len(selection.samples)} images, but {args.output} is one file: name a "
            f"directory, or {alternative}."
        )
    if get_suffix(args.output) == ".png" and (is_stack(selection.first_image) or not fits_png):
        content = "probabilities" if args.probabilities else "these labels"
        content = "a stack" if is_stack(selection.first_image) else content
        raise ValueError(f"Cannot write {args.output}: a PNG cannot hold {content}. Use .tif.")
    return [args.output]


def _name_uncertainty_map(output: Path, is_file: bool) -> Path:
    """Return the path of a result's map. A subdirectory keeps maps apart from scored results."""
    stem = get_stem(output)
    is_planar = get_format_by_suffix(output) in PLANAR_FORMATS
    extension = ".tif" if is_planar else output.name.removeprefix(stem)
    if is_file:
        return output.with_name(f"{stem}-uncertainty{extension}")
    return output.parent / "uncertainty" / f"{stem}{extension}"


def _measure_volumes(
    model: Any, image: Image, labels: Image | None, path: Path
) -> dict[str, float]:
    """Return the milliliters of each class but 0, for a volume in mm or cm.

    If ``labels`` is None, they are read from ``path``.
    """
    segmenter = get_last_step(model)
    unit = get_unit_symbol(image.unit or getattr(segmenter, "unit_", None))
    if not (is_stack(image) and image.spacing and unit in ("mm", "cm")):
        return {}
    if labels is None:
        labels = image.result(read_labels(path, lazy=True).data)
    from ..tissues import tissue_volumes  # This imports pandas.

    classes = segmenter.classes_[segmenter.classes_ != 0]
    volumes = tissue_volumes([labels.replace(unit=unit)], classes=classes).iloc[0]
    return {f"class {format_label(label)} (ml)": volume for label, volume in volumes.items()}


def _print_volumes(rows: list[_VolumeRow]) -> None:
    """Print the class volumes as a tab-separated table."""
    import pandas as pd

    table = escape_formulas(order_index_columns(pd.DataFrame(rows)))
    table.to_csv(sys.stdout, sep="\t", index=False, float_format="%.6g", lineterminator="\n")


def _log_outputs(outputs: list[Path], map_paths: list[Path], model: Any, args: Namespace) -> None:
    """Say which files were written, and which classes they hold."""
    is_single = len(outputs) == 1
    written = outputs[0] if is_single else f"{format_count(len(outputs), 'file')} in {args.output}"
    if _writes_ids(model, args):
        content = "one id per object, for 'skexpert measure'"
    elif predicts_instances(model):
        content = "a channel each for the background, the objects' interiors and their boundaries"
    else:
        class_names = ", ".join(map(format_label, get_last_step(model).classes_))
        prefix = "a channel for each of " if args.probabilities else ""
        content = f"{prefix}the classes {class_names}"
    log_info(args, f"Wrote {written}, with {content}.")
    if map_paths:
        location = map_paths[0] if is_single else map_paths[0].parent
        log_info(args, f"The uncertainty is in {location}.")
