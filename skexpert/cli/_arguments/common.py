"""The options that several commands have."""

import os
from argparse import SUPPRESS, Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import values

IMAGES_HELP = "image files, directories of them, glob patterns, or URLs of Zarr stores"


def add_command(subparsers: Any, name: str, summary: str, *examples: str) -> ArgumentParser:
    """Add a command with its example arguments, and return its parser."""
    return subparsers.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="\n".join(["examples:", *(f"  skexpert {name} {line}" for line in examples)]),
        formatter_class=RawDescriptionHelpFormatter,
    )


def add_output_options(
    parser: ArgumentParser, metavar: str, help_text: str, default: Path | None = None
) -> None:
    """Add ``-o``, which is required unless it has a ``default``, and ``--overwrite``."""
    parser.add_argument(
        "-o",
        "--output",
        action=_StoreOutputPath,
        required=default is None,
        default=default,
        metavar=metavar,
        help=help_text,
    )
    parser.set_defaults(output_is_directory=False)
    parser.add_argument("--overwrite", action="store_true", help="replace existing outputs")


def add_unlabeled_option(group: Any, default_help: str) -> None:
    """Add ``--unlabeled``, which is absent from the parsed arguments unless it is given."""
    group.add_argument(
        "--unlabeled",
        type=values.parse_optional_label,
        default=SUPPRESS,
        metavar="VALUE",
        help="the value of pixels without a label, or none if every value, including 0, is a class "
        f"(default: {default_help})",
    )


def add_label_reading_options(group: Any) -> None:
    """Add ``--palette`` and ``--ignore-affine``."""
    group.add_argument(
        "--palette",
        choices=("auto", "colors", "indices"),
        default="auto",
        help="label palette images by their colors or by their stored indices (default: by index "
        "if they all share one palette)",
    )
    group.add_argument(
        "--ignore-affine",
        action="store_true",
        help="match labels with images pixel by pixel as stored, regardless of their affines",
    )


def add_annotation_options(group: Any) -> None:
    """Add ``--classes`` and ``--nuclei``."""
    group.add_argument(
        "--classes",
        type=values.parse_class_value,
        nargs="+",
        action=_StoreMapping,
        metavar="NAME=VALUE",
        help="the label value of each class in annotation files, such as Stroma=1 Tumor=2 "
        "(default: the model's, or else in alphabetical order)",
    )
    add_nuclei_option(group)


def add_nuclei_option(group: Any) -> None:
    """Add ``--nuclei``."""
    group.add_argument(
        "--nuclei", action="store_true", help="take the nuclei of QuPath's cells, not the cells"
    )


def add_object_options(parser: ArgumentParser, objects_help: str) -> Any:
    """Add the options that turn a class into objects, and return their group."""
    group = parser.add_argument_group("objects")
    group.add_argument(
        "--objects",
        nargs="?",
        const=True,
        default=False,
        type=values.parse_label,
        metavar="CLASS",
        help=f"{objects_help} (by default the higher of two)",
    )
    group.add_argument(
        "--min-size",
        type=values.parse_non_negative,
        default=0,
        metavar="SIZE",
        help="remove smaller objects: an area or volume in the first image's unit, such as square "
        "micrometers, or in pixels if it is uncalibrated",
    )
    group.add_argument(
        "--split", action="store_true", help="split touching round objects of a mask at their necks"
    )
    return group


def add_trust_option(group: Any) -> None:
    """Add ``--trust``."""
    group.add_argument(
        "--trust",
        type=values.parse_names,
        action="extend",
        metavar="NAMES",
        help="other libraries' classes that the model may use, such as sklearn.tree._tree.Tree; "
        "the error for a model that needs some lists them",
    )


def add_seed_option(group: Any) -> None:
    """Add ``--seed``."""
    group.add_argument(
        "--seed",
        type=values.make_integer_parser(0),
        default=0,
        metavar="N",
        help="the random seed (default: 0)",
    )


def add_resource_options(parser: ArgumentParser, default_memory: str = "2G") -> None:
    """Add ``--memory`` and ``--scheduler``."""
    group = parser.add_argument_group("large volumes")
    group.add_argument(
        "--memory",
        type=values.parse_byte_count,
        default=default_memory,
        action=StoreAndMarkGiven,
        metavar="SIZE",
        help=f"the memory limit of the command, or of each worker (default: {default_memory})",
    )
    # Work that cannot be split into blocks is held only to a limit that was given explicitly.
    parser.set_defaults(memory_given=False)
    group.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="compute on the dask.distributed cluster at this address, such as tcp://host:8786",
    )


def add_reading_options(
    parser: ArgumentParser,
    parse_sections: Callable[[str], list[slice]],
    include_layouts: bool = True,
    unit_help: str = "nm",
) -> Any:
    """Add the options for reading images, and return their group.

    With ``include_layouts``, they include ``--stack`` and ``--2d``.
    """
    group = parser.add_argument_group("reading images")
    group.add_argument(
        "--sections",
        type=parse_sections,
        metavar="RANGE",
        help="use only these sections, or these of several 2-D files, such as 0-19: counted from "
        "0, both ends included",
    )
    group.add_argument(
        "--time",
        type=parse_sections,
        metavar="RANGE",
        help="use only these time points, counted as --sections are (default: all)",
    )
    group.add_argument(
        "--series",
        type=values.parse_series,
        nargs="+",
        action=_StoreFlattened,
        metavar="SERIES",
        help="use only these series, scenes or stage positions: indices such as 0-3,7, or names "
        "(default: all but thumbnails)",
    )
    group.add_argument(
        "--level",
        type=values.make_integer_parser(0),
        default=0,
        metavar="N",
        help="the level of a resolution pyramid (default: 0, full resolution)",
    )
    if include_layouts:
        group.add_argument(
            "--stack", action="store_true", help="2-D files are the sections of one stack"
        )
        group.add_argument(
            "--2d",
            dest="planar",
            action="store_true",
            help="a stack's sections are separate images",
        )
    channel_options = group.add_mutually_exclusive_group()
    channel_options.add_argument(
        "--channel-files",
        type=values.parse_names,
        nargs="+",
        action=_StoreFlattened,
        metavar="NAMES",
        help="each channel is a separate file, with one of these in its name, such as t1,t2",
    )
    channel_options.add_argument(
        "--channel-names",
        type=values.parse_names,
        nargs="+",
        action=_StoreFlattened,
        metavar="NAMES",
        help="the names of each file's channels in stored order, such as DAPI,GFP; named channels "
        "are matched by name (default: the file's)",
    )
    group.add_argument(
        "--spacing",
        type=values.parse_lengths,
        nargs="+",
        action=_StoreFlattened,
        metavar="LENGTHS",
        help="the pixel spacing, sections first, such as 50,4,4 (default: the file's)",
    )
    group.add_argument("--unit", help=f"the unit of --spacing, such as {unit_help}")
    group.add_argument(
        "--axes", help="the axes, such as ZYX, TYX or YXC, if the files' are missing or wrong"
    )
    return group


class StoreAndMarkGiven(Action):
    """Store the value, and set ``<dest>_given`` to distinguish it from the default."""

    def __call__(self, parser: Any, args: Namespace, value: Any, option: Any = None) -> None:
        setattr(args, self.dest, value)
        setattr(args, f"{self.dest}_given", True)


class _StoreOutputPath(Action):
    """Store a Path, and whether the text ended in a separator, which a Path does not keep."""

    def __call__(self, parser: Any, args: Namespace, value: Any, option: Any = None) -> None:
        args.output = Path(value).expanduser()
        args.output_is_directory = value.endswith(("/", os.sep))


class _StoreMapping(Action):
    """Store the parsed (key, value) pairs as a dict, and reject a repeated key."""

    def __call__(self, parser: Any, args: Namespace, value: Any, option: Any = None) -> None:
        if len(dict(value)) < len(value):
            parser.error(f"argument {option}: expected distinct names")
        setattr(args, self.dest, dict(value))


class _StoreFlattened(Action):
    """Concatenate the parsed lists, so that ``50 4 4`` means the same as ``50,4,4``."""

    def __call__(self, parser: Any, args: Namespace, value: Any, option: Any = None) -> None:
        setattr(args, self.dest, [item for items in value for item in items])
