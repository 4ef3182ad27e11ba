"""The arguments of ``skexpert score``."""

from argparse import Action, ArgumentParser, Namespace
from typing import Any

from . import common, values


def add_parser(subparsers: Any) -> ArgumentParser:
    """Add the command and return its parser."""
    parser = common.add_command(
        subparsers,
        "score",
        "compare a model's results, or saved ones, with the truth",
        "membranes.skx volume.tif --labels labels.tif --sections 20-29 --membranes",
        "results/ --labels masks/",
        "nuclei.skx images/ --labels ids/ --instances",
    )
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="MODEL and IMAGES; or what 'skexpert predict' wrote",
    )
    parser.add_argument(
        "--labels",
        "--scribbles",
        nargs="+",
        required=True,
        metavar="MASKS",
        action=_StoreLabelPaths,
        help="the true labels, paired by name; with --scribbles, 0 is unlabeled",
    )
    common.add_unlabeled_option(parser, "the model's, or else -1")
    score_options = parser.add_mutually_exclusive_group()
    score_options.add_argument(
        "--instances",
        action="store_true",
        help="score objects, given one id per object (the default for a model of --instances)",
    )
    score_options.add_argument(
        "--membranes",
        nargs="?",
        const=True,
        default=False,
        type=values.parse_label,
        metavar="LABEL",
        help="also score the cells between membranes of this label (by default the higher of two): "
        "V_rand, V_info and warping error",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    common.add_trust_option(parser)
    common.add_object_options(parser, "score the separate regions of this predicted class")
    group = common.add_reading_options(parser, values.parse_ranges)
    common.add_label_reading_options(group)
    common.add_annotation_options(group)
    common.add_resource_options(parser)
    return parser


class _StoreLabelPaths(Action):
    """Store the paths as ``labels``, and as ``scribbles`` whether that option named them."""

    def __call__(self, parser: Any, args: Namespace, value: Any, option: Any = None) -> None:
        args.labels = value
        args.scribbles = option == "--scribbles"
