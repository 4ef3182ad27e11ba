"""The arguments of ``skexpert measure``."""

from argparse import ArgumentParser
from typing import Any

from . import common, values

#: The extension of each ``--outline-format``. The first is the default.
OUTLINE_EXTENSIONS = {"imagej": ".zip", "qupath": ".geojson"}


def add_parser(subparsers: Any) -> ArgumentParser:
    """Add the command and return its parser."""
    parser = common.add_command(
        subparsers,
        "measure",
        "tabulate the position, size, shape and intensities of each object",
        "results/ --images images/ -o objects.csv",
        "masks/ --objects --split --min-size 20 -o objects.csv",
        "ids.tif --images cells.tif --outlines cells.geojson -o objects.csv",
    )
    parser.add_argument(
        "labels",
        nargs="+",
        metavar="LABELS",
        help="images with one id per object; with --images, also ImageJ ROI sets or QuPath GeoJSON",
    )
    parser.add_argument(
        "--images",
        nargs="+",
        metavar="IMAGES",
        help="the images whose intensities and pixel size to use, paired with LABELS by name",
    )
    common.add_output_options(parser, "TABLE", "the .csv or .tsv file to write")
    parser.add_argument(
        "--extra-properties",
        type=values.parse_names,
        action="extend",
        default=[],
        metavar="NAMES",
        help="more of scikit-image's region properties, such as solidity,intensity_median",
    )
    parser.add_argument(
        "--outlines",
        metavar="PATH",
        help="also write the outlines, with their measurements: to NAME.zip for ImageJ, to "
        "NAME.geojson for QuPath, or to a directory with a file for each image",
    )
    parser.add_argument(
        "--outline-format",
        choices=OUTLINE_EXTENSIONS,
        help="the format of the files in a directory of --outlines (default: imagej)",
    )
    group = common.add_object_options(
        parser, "LABELS are masks or class maps: measure the separate regions of this class"
    )
    group.add_argument(
        "--ids", action="store_true", help="each value is one object, even in separate regions"
    )
    group = common.add_reading_options(
        parser, values.parse_ranges, unit_help="um; also that of the table (default: the file's)"
    )
    common.add_label_reading_options(group)
    common.add_nuclei_option(group)
    common.add_resource_options(parser)
    return parser
