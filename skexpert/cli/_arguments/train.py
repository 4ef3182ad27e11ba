"""The arguments of ``skexpert train``."""

from argparse import SUPPRESS, ArgumentParser
from pathlib import Path
from typing import Any

from .._methods import METHODS, find_methods_with
from . import common, values


def add_parser(subparsers: Any) -> ArgumentParser:
    """Add the command and return its parser."""
    parser = common.add_command(
        subparsers,
        "train",
        "learn a segmenter from labeled images",
        "volume.tif --labels labels.tif --sections 0-19 -o membranes.skx",
        "images/ --labels masks/ --transformations reflections -o horses.skx",
        "volume.tif --scribbles strokes.tif --spacing 50,4,4 --neighbors dis -o model.skx",
        "images/ --labels ids/ --instances -o nuclei.skx",
        "more/ --labels more_masks/ --init horses.skx -o horses2.skx",
        "cases/ --channel-files t1,t2 --labels cases/*/seg.nii --method tissue-forest -o mr.skx",
    )
    parser.add_argument("images", nargs="+", metavar="IMAGES", help=common.IMAGES_HELP)
    label_options = parser.add_mutually_exclusive_group(required=True)
    label_options.add_argument(
        "--labels",
        nargs="+",
        metavar="MASKS",
        help="label images, ImageJ ROI sets or QuPath GeoJSON, paired with IMAGES by name",
    )
    label_options.add_argument(
        "--scribbles",
        nargs="+",
        metavar="MASKS",
        help="sparse label images, in which 0 is unlabeled, or annotation files",
    )
    common.add_output_options(parser, "MODEL", "the model file to write")
    group = common.add_reading_options(parser, values.parse_ranges)
    common.add_label_reading_options(group)
    common.add_annotation_options(group)
    group = parser.add_argument_group("learning")
    model_options = group.add_mutually_exclusive_group()
    model_options.add_argument(
        "--method",
        choices=METHODS,
        default=next(iter(METHODS)),
        metavar="METHOD",
        help="; ".join(f"{name} for {method.purpose}" for name, method in METHODS.items())
        + " (default: %(default)s)",
    )
    model_options.add_argument(
        "--instances",
        action="store_true",
        help="the labels have one id per object, and so will the results: --method instances",
    )
    model_options.add_argument(
        "--init",
        type=Path,
        metavar="MODEL",
        help="continue training this saved model, whose classes the labels must include",
    )
    common.add_trust_option(group)
    common.add_unlabeled_option(group, "-1, or 0 with label images as --scribbles")
    common.add_seed_option(group)
    _add_method_options(parser.add_argument_group("learning, with the methods in brackets"))
    common.add_resource_options(parser)
    return parser


def _add_method_options(group: Any) -> None:
    """Add the options that set estimator parameters. Each is absent unless it is given."""

    def add_option(option: str, help_text: str, **settings: Any) -> None:
        methods = ", ".join(find_methods_with(option))
        group.add_argument(option, default=SUPPRESS, help=f"{help_text} [{methods}]", **settings)

    add_option(
        "--transformations",
        metavar="SET",
        help_text="the transformations to which results are invariant: auto (the default), "
        "none, reflections, or a product such as 'Rotations(8) * Reflections()'",
    )
    add_option(
        "--neighbors",
        nargs="?",
        const="dis",
        choices=["dis", "sift", "tvl1"],
        help_text="also use the neighboring sections, aligned by this optical flow "
        "(by default dis)",
    )
    add_option(
        "--features",
        nargs="?",
        const="dinov2",
        metavar="MODEL",
        help_text="also use the features of a pretrained network: dinov2 (the default), a name in "
        "timm, or a local directory; needs the extra 'pretrained'",
    )
    add_option(
        "--scale",
        type=values.parse_positive,
        metavar="FACTOR",
        help_text="the magnification at which the network sees the images (default: chosen from "
        "the objects' size)",
    )
    add_option(
        "--class-prior",
        type=values.parse_class_prior,
        metavar="PRIOR",
        help_text="the classes' fractions of an image, which scribbles cannot show: auto (the "
        "default), labels (as labeled), balanced, or such as 1=0.8,2=0.2",
    )
    add_option(
        "--stages",
        type=values.make_integer_parser(1, 100),
        metavar="N",
        help_text="the number of stages, each refining the last; for convolutional, a cascade of "
        "forests then replaces the network",
    )
    add_option(
        "--patch-size",
        type=values.make_integer_parser(5, 10_000),
        metavar="PIXELS",
        help_text="the width of the receptive field: an odd number",
    )
    add_option(
        "--effort",
        type=values.parse_positive,
        metavar="FACTOR",
        help_text="scales the length of training (default: 1)",
    )
    add_option(
        "--normalize",
        type=values.parse_normalization,
        metavar="HOW",
        help_text="auto, robust (per image), none, or a fixed range such as 0,255 (default: "
        "that of the method)",
    )
    add_option(
        "--trees",
        type=values.make_integer_parser(1, 10_000),
        metavar="N",
        help_text="the trees of each stage (default: 40)",
    )
    add_option(
        "--radius",
        type=values.parse_positive,
        metavar="MM",
        help_text="the radius of each stage's receptive field (default: 40)",
    )
    add_option(
        "--voxel-size",
        type=values.parse_positive,
        metavar="MM",
        help_text="average finer voxels to this size, to save time and memory",
    )
    add_option(
        "--background",
        type=values.parse_optional_number,
        metavar="VALUE",
        help_text="the intensity outside the brain (default: 0), or none",
    )
    add_option(
        "--no-bias-correction",
        action="store_false",
        help_text="do not correct the scanner's bias field",
    )
    add_option(
        "--oriented",
        action="store_true",
        help_text="directions matter, as for left and right organs",
    )
    add_option(
        "--candidates",
        type=values.make_integer_parser(1, 100_000),
        metavar="N",
        help_text="the hypotheses that each stage of the search keeps (default: 100)",
    )
    add_option(
        "--max-angle",
        type=values.parse_non_negative,
        metavar="DEGREES",
        help_text="the organ's maximum rotation, up to 180 (default: about that in training)",
    )
    add_option(
        "--vertices",
        type=values.make_integer_parser(50, 20_000),
        metavar="N",
        help_text="the approximate number of vertices per surface (default: 1200)",
    )
    add_option(
        "--flexibility",
        type=values.parse_non_negative,
        metavar="FACTOR",
        help_text="how freely surfaces may leave the shape model (default: 1); 0 keeps them in it",
    )
