"""The estimators that ``skexpert train --method`` can fit."""

from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import skexpert


class Method(NamedTuple):
    """An estimator's public name, what it is for, and the parameter that each option sets."""

    estimator: str
    purpose: str
    options: dict[str, str]
    #: Which of ``--memory`` and ``--scheduler`` apply to its training.
    resource_options: tuple[str, ...] = ()


_ORGAN_OPTIONS = {
    "--effort": "effort",
    "--normalize": "normalize",
    "--candidates": "n_candidates",
    "--max-angle": "max_angle",
}
#: The first is the default. Every estimator takes ``unlabeled``, ``random_state`` and ``verbose``.
METHODS = {
    "convolutional": Method(
        "ConvolutionalSegmenter",
        "any images",
        {
            "--transformations": "transformations",
            "--neighbors": "neighbors",
            "--features": "features",
            "--class-prior": "class_prior",
            "--stages": "n_stages",
            "--patch-size": "patch_size",
            "--effort": "effort",
            "--normalize": "normalize",
        },
        ("--memory", "--scheduler"),
    ),
    "instances": Method(
        "InstanceSegmenter",
        "objects with an id each",
        {
            "--transformations": "transformations",
            "--scale": "scale",
            "--effort": "effort",
            "--normalize": "normalize",
        },
        ("--memory", "--scheduler"),
    ),
    "tissue-forest": Method(
        "TissueForestSegmenter",
        "tumor tissues in skull-stripped MR scans",
        {
            "--class-prior": "class_prior",
            "--stages": "n_stages",
            "--normalize": "normalize",
            "--trees": "n_estimators",
            "--radius": "radius",
            "--voxel-size": "voxel_size",
            "--background": "background",
            "--no-bias-correction": "bias_correction",
            "--oriented": "oriented",
        },
        ("--memory",),
    ),
    "marginal-space": Method("MarginalSpaceDetector", "the pose of one organ", _ORGAN_OPTIONS),
    "shape-model": Method(
        "ShapeModelSegmenter",
        "the parts of one organ",
        {**_ORGAN_OPTIONS, "--vertices": "n_vertices", "--flexibility": "flexibility"},
    ),
}


def find_methods_with(option: str) -> list[str]:
    """Return the names of the methods that take an option."""
    return [name for name, method in METHODS.items() if option in method.options]


def list_given_options(args: Namespace) -> dict[str, Any]:
    """Return the value of each method's option that was given, and so is present in ``args``."""
    names = {
        option: option.removeprefix("--").replace("-", "_")
        for method in METHODS.values()
        for option in method.options
    }
    return {option: getattr(args, name) for option, name in names.items() if name in args}


def check_method_options(args: Namespace) -> None:
    """Reject the options that do not apply to ``--method``."""
    method = METHODS[args.method]
    for option in list_given_options(args):
        if option not in method.options:
            raise ValueError(
                f"{option} does not apply to --method {args.method}, only to "
                f"{' and '.join(find_methods_with(option))}."
            )
    for option, given in {"--scheduler": args.scheduler, "--memory": args.memory_given}.items():
        if given and option not in method.resource_options:
            raise ValueError(
                f"{option} does not apply to --method {args.method}, which holds its training "
                "images in memory."
            )


def build_model(args: Namespace, unlabeled: int | None) -> Any:
    """Return the unfitted estimator, for options that pass `check_method_options`."""
    method = METHODS[args.method]
    parameters = {
        method.options[option]: _convert_value(option, value)
        for option, value in list_given_options(args).items()
    }
    return getattr(skexpert, method.estimator)(
        **parameters, unlabeled=unlabeled, random_state=args.seed, verbose=int(not args.quiet)
    )


def _convert_value(option: str, value: Any) -> Any:
    """Return the estimator's parameter for the parsed ``value`` of ``option``."""
    from ._transformations import parse_transformations

    if option == "--transformations":
        return parse_transformations(value)
    if option == "--features":
        # The saved model refers to the directory, and may be used from anywhere.
        directory = Path(value).expanduser()
        return skexpert.PretrainedFeatures(
            str(directory.resolve()) if directory.is_dir() else value
        )
    return value
