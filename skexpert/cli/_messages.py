"""Terminal output. Results go to standard output, and everything else to standard error."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


def print_stderr(message: str) -> None:
    """Print ``message`` as one line on standard error, without control characters."""
    line = " ".join(part.strip() for part in message.splitlines())
    print(escape_control_characters(line), file=sys.stderr)


def escape_control_characters(text: str) -> str:
    """Replace the characters that a terminal would interpret by their escape sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def log_info(args: Namespace, message: str) -> None:
    """Print ``message`` on standard error, unless ``--quiet`` was given."""
    if not args.quiet:
        print_stderr(message)


def format_count(count: int, noun: str) -> str:
    """Return a number with its noun in the singular or plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def attach_file_names(images: Sequence[object], labels: Sequence[object] = ()) -> Iterator[None]:
    """Make messages call ``X[i]`` and ``y[i]`` by the items of ``images`` and ``labels``."""
    from .._core.runtime.context import use_sample_names

    # catch_warnings resets the registry of shown warnings, so that each file gets its own.
    with warnings.catch_warnings(), use_sample_names([*map(str, images)], [*map(str, labels)]):
        yield


def track_images[T](items: Sequence[T], args: Namespace, title: str = "Images") -> Iterable[T]:
    """Iterate over ``items``, with a progress bar if there are several and ``--quiet`` is unset."""
    from .._core.runtime.progress import track_progress

    return track_progress(items, title, len(items) > 1 and not args.quiet)
