"""The arguments of ``skexpert predict``."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from . import common, values


def add_parser(subparsers: Any) -> ArgumentParser:
    """Add the command and return its parser."""
    parser = common.add_command(
        subparsers,
        "predict",
        "segment images with a trained model",
        "membranes.skx volume.tif --sections 20-29 -o result.tif",
        "horses.skx images/ -o results/",
        "strokes.skx images/ --objects --split --min-size 20 -o ids/",
        "detector.skx scans/ -o poses.csv",
    )
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file from 'skexpert train'")
    parser.add_argument("images", nargs="+", metavar="IMAGES", help=common.IMAGES_HELP)
    common.add_output_options(
        parser, "OUT", "an image file or Zarr, or a directory for results named like their images"
    )
    parser.add_argument(
        "--probabilities",
        action="store_true",
        help="write, instead of labels, a float image with one channel per class",
    )
    parser.add_argument(
        "--uncertainty",
        action="store_true",
        help="also write each pixel's uncertainty, from 0 to 1: next to a file, as "
        "NAME-uncertainty, or in a directory's subdirectory 'uncertainty'",
    )
    parser.add_argument(
        "--meshes",
        action="store_true",
        help="write, instead of labels, a shape model's surfaces as an OBJ file",
    )
    parser.add_argument(
        "--min-match",
        type=values.parse_non_negative,
        metavar="MATCH",
        help="for organ models: a scan with a lower match has no organ (default: the model's); "
        "0 always gives the best pose",
    )
    parser.add_argument(
        "--device",
        help="where the model's network runs: cpu, or a torch device such as cuda, cuda:1 or mps, "
        "which needs the extra 'torch' (default: the model's)",
    )
    common.add_trust_option(parser)
    common.add_object_options(
        parser, "write, instead of labels, an id for each separate region of this class"
    )
    common.add_reading_options(parser, values.parse_contiguous_range)
    common.add_resource_options(parser)
    return parser
