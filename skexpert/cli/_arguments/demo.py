"""The arguments of ``skexpert demo``."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from . import common


def add_parser(subparsers: Any) -> ArgumentParser:
    """Add the command and return its parser."""
    parser = common.add_command(
        subparsers, "demo", "train, apply and plot a segmenter on synthetic sections", "-o demo"
    )
    common.add_output_options(
        parser, "DIR", "the directory for the figure, data and model (default: demo)", Path("demo")
    )
    common.add_seed_option(parser)
    return parser
