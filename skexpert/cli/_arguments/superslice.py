"""The arguments of ``skexpert superslice``."""

from argparse import ArgumentParser
from typing import Any

from . import common, values


def add_parser(subparsers: Any) -> ArgumentParser:
    """Add the command and return its parser."""
    parser = common.add_command(
        subparsers,
        "superslice",
        "recover thinner sections from a stack of thick ones",
        "volume.tif -o fine.tif --subframes 5",
    )
    parser.add_argument(
        "images", nargs="+", metavar="STACK", help="a volume, or its sections as files"
    )
    common.add_output_options(
        parser, "OUT", "the image file or Zarr to write; a directory for several series"
    )
    parser.add_argument(
        "--subframes",
        type=values.make_integer_parser(1, 1000),
        default=3,
        metavar="L",
        help="how many sections to make of each (default: 3)",
    )
    parser.add_argument(
        "--float", action="store_true", help="write float32 instead of rounding to the input's type"
    )
    common.add_reading_options(parser, values.parse_contiguous_range, include_layouts=False)
    parser.set_defaults(stack=True, planar=False)
    common.add_resource_options(parser, default_memory="4G")
    return parser
