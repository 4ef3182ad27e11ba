"""The arguments of ``skexpert plaques``."""

from argparse import ArgumentParser
from typing import Any

from . import common, values


def add_parser(subparsers: Any) -> ArgumentParser:
    """Add the command and return its parser."""
    parser = common.add_command(
        subparsers,
        "plaques",
        "find and count plaques in volumes, knowing only their mean volume",
        "brain.tif --plaque-volume 6.5e-5 -o results",
        "young.tif old.tif --spacing 8,5,5 --atlas allen/ --exclude CB -o results",
    )
    parser.add_argument(
        "images", nargs="+", metavar="VOLUME", help="image files, or directories of them"
    )
    common.add_output_options(
        parser, "DIR", "the directory for plaques.csv, counts.csv and report.html"
    )
    parser.add_argument(
        "--save-labels", action="store_true", help="also write label volumes, in DIR/labels"
    )
    group = parser.add_argument_group("finding plaques")
    group.add_argument(
        "--plaque-volume",
        type=values.parse_positive,
        default=6.5e-5,
        metavar="MM3",
        help="the mean volume in cubic millimeters (default: 6.5e-5, a radius of 25 um)",
    )
    group.add_argument(
        "--channels",
        type=values.parse_channels,
        metavar="LIST",
        help="the indices or names of those that show plaques, such as 0,1 (default: all but an "
        "--atlas-channel)",
    )
    group.add_argument(
        "--threshold",
        type=values.parse_positive,
        metavar="CONTRAST",
        help="a fixed contrast for the outlines, where 0.5 is 50%% brighter than the "
        "background (default: tuned for each volume)",
    )
    group.add_argument(
        "--smoothness",
        type=values.parse_non_negative,
        metavar="WEIGHT",
        help="a larger weight gives smoother outlines",
    )
    group.add_argument(
        "--min-radius",
        type=values.parse_non_negative,
        metavar="UM",
        help="drop objects of a smaller radius, in micrometers (default: 10)",
    )
    group = parser.add_argument_group("counting by region")
    group.add_argument(
        "--atlas",
        nargs="+",
        metavar="ATLAS",
        help="a directory with template*, annotation* and structures*.csv, or those files",
    )
    group.add_argument(
        "--atlas-channel",
        type=values.parse_channel,
        metavar="CHANNEL",
        help="the index or name of the channel to register, such as autofluorescence (default: 0)",
    )
    group.add_argument(
        "--exclude",
        nargs="+",
        action="extend",
        default=[],
        metavar="REGION",
        help="regions to exclude with their descendants, by acronym, name or id",
    )
    group.add_argument(
        "--min-correlation",
        type=values.parse_positive,
        default=0.4,
        action=common.StoreAndMarkGiven,
        metavar="R",
        help="count no regions in a brain with a lower correlation with the atlas (default: 0.4)",
    )
    parser.set_defaults(min_correlation_given=False)
    group = common.add_reading_options(
        parser, values.parse_contiguous_range, include_layouts=False, unit_help="nm (default: um)"
    )
    group.add_argument(
        "--stack",
        action="store_true",
        help="each directory's 2-D files are the sections of a volume",
    )
    common.add_resource_options(parser)
    return parser
