"""The parser of the whole command line."""

from argparse import SUPPRESS, Action, ArgumentParser
from typing import Any, NoReturn

from ._arguments import demo, export, measure, plaques, predict, score, superslice, train, values
from ._messages import escape_control_characters


class _Parser(ArgumentParser):
    """A parser that reports an error in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        message = escape_control_characters(message)
        self.exit(2, f"{self.prog}: error: {message} (see '{self.prog} --help')\n")


class _PrintVersion(Action):
    """Print the version, which is looked up only on request."""

    def __call__(self, parser: ArgumentParser, *args: Any, **kwargs: Any) -> None:
        from importlib.metadata import version

        print("skexpert", version("skexpert"))
        parser.exit()


def build_parser() -> ArgumentParser:
    """Return the parser of the whole command line."""
    parser = _Parser(
        prog="skexpert",
        description="Learn to segment images and serial sections from few labels, on a CPU.",
        epilog="Try 'skexpert demo', and 'skexpert COMMAND --help' for a command's options.",
    )
    parser.add_argument(
        "--version",
        action=_PrintVersion,
        nargs=0,
        default=SUPPRESS,
        help="show the version and exit",
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for command in (train, predict, measure, score, export, superslice, plaques, demo):
        group = command.add_parser(subparsers).add_argument_group("running")
        group.add_argument(
            "-j",
            "--threads",
            type=values.make_integer_parser(1, 1024),
            metavar="N",
            help="the number of threads (default: all cores)",
        )
        group.add_argument("-q", "--quiet", action="store_true", help="no progress bars or notes")
    return parser
