"""``skexpert train``."""

import time
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from .._core.extensions import EXPORT_EXTENSIONS, MODEL_EXTENSION, check_model_extension
from .._core.image import Spacing
from .._core.lazy.resampling import compute_median_spacing, format_spacing, is_resampled
from .._core.validation import find_classes
from ..io import SampleSet, find_samples, format_label, is_stack, list_files, read_samples
from ..metrics import count_labels
from ..persistence import save
from ..segmentation import check_class_count, predicts_instances, reset_runtime_params
from ._inputs import (
    check_annotation_options,
    find_model_inputs,
    get_read_options,
    get_unlabeled,
    log_classes,
    log_mask_recoding,
)
from ._messages import attach_file_names, format_count, log_info
from ._methods import build_model, check_method_options
from ._outputs import check_outputs, ensure_parent_directory
from ._warm_start import check_classes_kept, get_initial_read_options, load_initial_model

#: The number of files that a note lists by name.
_MAX_LISTED_FILES = 3


def run_command(args: Namespace) -> None:
    """Fit the estimator of ``--method`` or continue that of ``--init``, and save it."""
    if args.instances:
        args.method = "instances"
    check_method_options(args)
    label_files = find_samples(args.labels or args.scribbles, stack=args.stack, labels=True)
    check_annotation_options(args, label_files)
    unlabeled = get_unlabeled(args, label_files, -1)
    if args.init:
        model = load_initial_model(args, unlabeled)
        image_files = find_model_inputs(args.images, model, args, label_files)
    else:
        model = build_model(args, unlabeled)
        image_files = find_samples(
            args.images, stack=args.stack, channel_files=args.channel_files, exclude=label_files
        )
    _check_model_output(list_files(image_files + label_files), args)

    options = {
        "planar": args.planar,
        "time_as_sections": "neighbors" in args,
        "channel_names": args.channel_names,
        "palette": args.palette,
        "scribbles": bool(args.scribbles),
        "classes": args.classes,
        "instances": predicts_instances(model),
        "nuclei": args.nuclei,
        "unlabeled": unlabeled,
    }
    if args.classes and options["instances"]:
        raise ValueError("--classes does not apply to --instances, whose objects have no class.")
    if args.init:
        options |= get_initial_read_options(model, label_files, unlabeled, args)
    samples = read_samples(image_files, label_files, **options, **get_read_options(args))
    if "neighbors" in args and not is_stack(samples.images[0]):
        raise ValueError(
            "--neighbors needs a stack: omit --2d, or add --stack if the files are sections."
        )
    log_mask_recoding(samples, args)
    log_classes(samples, args)
    with attach_file_names(samples.image_files, samples.label_files):
        _log_images(samples, model, args)
        if predicts_instances(model):
            _log_objects(samples, unlabeled, args)
        else:
            _check_classes(samples, unlabeled, model, args)
        start_time = time.perf_counter()
        model.fit(samples.images, samples.labels)
    _log_unknown_spacing(samples, model, args)
    if channel_names := image_files[0].channel_names:
        model.channel_files_ = list(channel_names)
    if args.palette != "auto" or not isinstance(samples.palette, str):
        model.label_palette_ = samples.palette
    if classes := samples.classes or options["classes"]:
        model.label_classes_ = classes
    if args.init:
        model.set_params(warm_start=False)
    save(reset_runtime_params(model), ensure_parent_directory(args.output))
    log_info(args, f"Trained in {time.perf_counter() - start_time:.0f} s. Wrote {args.output}.")


def _check_model_output(input_files: list[Path], args: Namespace) -> None:
    """Reject an ``-o`` that is not a new model file."""
    initial_files = [args.init.expanduser()] if args.init else []
    check_outputs([args.output], input_files + initial_files, args.overwrite)
    if args.output.suffix.lower() in EXPORT_EXTENSIONS:
        model_path = args.output.with_suffix(MODEL_EXTENSION)
        raise ValueError(
            f"Cannot write {args.output} directly: train with -o {model_path}, and then run "
            f"'skexpert export {model_path} -o {args.output}'."
        )
    check_model_extension(args.output)
    if args.output_is_directory:
        raise ValueError(f"A model is one file: name it, as in -o {args.output / 'model.skx'}.")


def _log_images(samples: SampleSet, model: Any, args: Namespace) -> None:
    """Describe the images, so that a misread file shows before training."""
    image = samples.images[0]
    is_uniform = len({item.spatial_shape for item in samples.images}) == 1
    shape = " x ".join(map(str, image.spatial_shape)) if is_uniform else "different sizes"
    sample_count = format_count(len(samples.images), "stack" if is_stack(image) else "image")
    channels = format_count(image.n_channels, "channel")
    if image.channel_names:
        channels += f" ({', '.join(image.channel_names)})"
    median_spacing, unit = compute_median_spacing(samples.images)
    spacing = format_spacing(median_spacing, unit) if median_spacing else "unknown"
    log_info(args, f"Training on {sample_count} of {shape}, {channels}, spacing {spacing}.")
    if median_spacing and model._resamples_input and not args.init:
        _log_other_spacings(samples, median_spacing, unit, args)


def _log_objects(samples: SampleSet, unlabeled: int | None, args: Namespace) -> None:
    """Report the number of ids, and the fraction of the pixels that is annotated."""
    counts = [count_labels(labels) for labels in samples.labels]
    id_count = sum(len(sample_counts.keys() - {0, unlabeled}) for sample_counts in counts)
    total_counts: Counter[Any] = sum(counts, Counter())
    fraction = 1 - total_counts[unlabeled] / total_counts.total()
    log_info(args, f"{format_count(id_count, 'object id')}; {fraction:.1%} of pixels are labeled.")


def _check_classes(samples: SampleSet, unlabeled: int | None, model: Any, args: Namespace) -> None:
    """Validate and report the classes of the labels."""
    counts = [count_labels(labels) for labels in samples.labels]
    classes = find_classes([np.array(list(sample_counts)) for sample_counts in counts], unlabeled)
    try:
        check_class_count(len(classes))
    except ValueError as error:
        raise ValueError(f"{error} For that, add --instances.") from None
    if args.init:
        check_classes_kept(model, classes, args)
    total_counts: Counter[int] = sum(counts, Counter())
    labeled_count = sum(total_counts[label] for label in classes.tolist())
    fractions = ", ".join(
        f"{format_label(label)} ({total_counts[label] / labeled_count:.1%})"
        for label in classes.tolist()
    )
    log_info(args, f"{format_count(labeled_count, 'labeled pixel')} in the classes {fractions}.")


def _log_other_spacings(
    samples: SampleSet, median_spacing: Spacing, unit: str | None, args: Namespace
) -> None:
    """List the files whose spacing is unknown or differs from ``median_spacing``."""
    uncalibrated = []
    resampled = []
    for image, files in zip(samples.images, samples.image_files, strict=True):
        if image.spacing is None:
            uncalibrated.append(str(files))
        with attach_file_names([files]):
            if is_resampled(image, median_spacing, unit):
                resampled.append(str(files))
    _log_file_list("Uncalibrated, and taken to have that spacing", uncalibrated, args)
    _log_file_list("Resampled to it", resampled, args)


def _log_file_list(heading: str, names: list[str], args: Namespace) -> None:
    """Print ``heading`` with the first distinct ``names``, if there are any."""
    names = list(dict.fromkeys(names))
    if names:
        omitted_count = len(names) - _MAX_LISTED_FILES
        remainder = f" and {omitted_count} more" if omitted_count > 0 else ""
        log_info(args, f"{heading}: {', '.join(names[:_MAX_LISTED_FILES])}{remainder}.")


def _log_unknown_spacing(samples: SampleSet, model: Any, args: Namespace) -> None:
    """Say what the fitted model assumed, if no stack states its spacing."""
    stacks = [image for image in samples.images if is_stack(image) and not image.time_axis]
    if all(len(stack) == 1 for stack in stacks) or any(stack.spacing for stack in stacks):
        return
    if hasattr(model, "anisotropy_"):
        log_info(
            args,
            f"The distance between sections, estimated from the images, is {model.anisotropy_:.3g} "
            "times a pixel's width. If you know the spacing, give it with --spacing.",
        )
    else:
        log_info(args, "The spacing is unknown, so lengths are in voxels. Give it with --spacing.")
