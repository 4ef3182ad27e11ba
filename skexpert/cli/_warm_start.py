"""``skexpert train --init``: continuing a saved model with labels that mean what its own did."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ..io import (
    SampleFiles,
    extend_class_values,
    format_label,
    is_annotation_sample,
    read_annotation_classes,
)
from ..segmentation import check_segmenter, get_expected_channel_count
from ._inputs import get_model_palette, load_model, uses_neighboring_frames
from ._messages import log_info
from ._methods import METHODS, list_given_options

#: The options that change training, but not the network or its input.
_TRAINING_OPTIONS = ("--effort", "--class-prior")


def load_initial_model(args: Namespace, unlabeled: int | None) -> Any:
    """Load the model of ``--init``, with the parameters that continue its training."""
    options = list_given_options(args)
    if fixed_option := next(
        (option for option in options if option not in _TRAINING_OPTIONS), None
    ):
        raise ValueError(
            f"{fixed_option} does not apply with --init, which keeps the network of {args.init}. "
            "Omit one of them."
        )
    model = load_model(args.init, args)
    check_segmenter(model, str(args.init))
    network = getattr(model, "segmenter_", model)
    if not (hasattr(model, "warm_start") and hasattr(network, "warm_start")):
        raise ValueError(
            f"--init continues only the network of --method convolutional, but {args.init} holds "
            f"{type(network).__name__}. Train without --init."
        )
    parameter_names = METHODS["convolutional"].options
    return model.set_params(
        **{parameter_names[option]: value for option, value in options.items()},
        warm_start=True,
        unlabeled=unlabeled,
        random_state=args.seed,
        verbose=int(not args.quiet),
    )


def get_initial_read_options(
    model: Any, label_files: Sequence[SampleFiles], unlabeled: int | None, args: Namespace
) -> dict[str, Any]:
    """Return the arguments with which `read_samples` gives the model's layout and classes."""
    return {
        "planar": args.planar or model.n_spatial_dims_ == 2,
        "time_as_sections": uses_neighboring_frames(model, args),
        "n_channels": get_expected_channel_count(model),
        "palette": get_model_palette(model) if args.palette == "auto" else args.palette,
        "classes": _resolve_class_names(model, label_files, unlabeled, args),
    }


def _resolve_class_names(
    model: Any, label_files: Sequence[SampleFiles], unlabeled: int | None, args: Namespace
) -> dict[str, int] | None:
    """Return the value of each class name: the model's, ``--classes``, or else an unused one."""
    fitted_classes = getattr(model, "label_classes_", None) or {}
    for name, value in (args.classes or {}).items():
        if fitted_classes.get(name, value) != value:
            raise ValueError(
                f"--classes has {name}={value}, but in {args.init} it is {fitted_classes[name]}."
            )
    classes = fitted_classes | (args.classes or {})
    paths = [files.files[0] for files in label_files if is_annotation_sample(files)]
    if not paths:
        return classes or None
    unlabeled = -1 if unlabeled is None else unlabeled
    new_classes = read_annotation_classes(paths, scribbles=bool(args.scribbles))
    fitted_values = model.classes_.tolist()
    if not classes:
        names = [name for name, value in new_classes.items() if value != 0]
        if not (len(names) == 1 and len(fitted_values) == 2 and fitted_values[0] == 0):
            raise ValueError(
                f"The classes of {args.init}, {_format_classes(fitted_values)}, have no names. "
                f"Give the values of {', '.join(new_classes)} with --classes."
            )
        classes = {names[0]: fitted_values[1]}
    if 0 in fitted_values:
        classes = {name: 0 for name, value in new_classes.items() if value == 0} | classes
    return extend_class_values(classes, new_classes, [*fitted_values, unlabeled])


def check_classes_kept(model: Any, classes: NDArray, args: Namespace) -> None:
    """Reject labels that lack a class of the model, which would lose it; report new classes."""
    fitted_values = model.classes_.tolist()
    if missing_values := sorted(set(fitted_values) - set(classes.tolist())):
        raise ValueError(
            f"{args.init} has the classes {_format_classes(fitted_values)}, but the labels have "
            f"{_format_classes(classes.tolist())}, and so lack {_format_classes(missing_values)}. "
            "Use the model's values or colors, and label each class in some image."
        )
    new_values = sorted(set(classes.tolist()) - set(fitted_values))
    addition = f", with the new classes {_format_classes(new_values)}" if new_values else ""
    log_info(args, f"Continuing from {args.init}{addition}.")


def _format_classes(values: Sequence[int]) -> str:
    return ", ".join(map(format_label, values))
