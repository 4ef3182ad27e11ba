"""Parsers of option values."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from itertools import pairwise

_MAX_SERIES_COUNT = 10**6


def make_integer_parser(minimum: int, maximum: int = 2**32 - 1) -> Callable[[str], int]:
    """Return a parser of integers from ``minimum`` to ``maximum``, inclusive."""

    def parse_integer(text: str) -> int:
        if not (text.isdecimal() and minimum <= int(text) <= maximum):
            raise ArgumentTypeError(f"expected an integer from {minimum} to {maximum}")
        return int(text)

    return parse_integer


def parse_positive(text: str) -> float:
    """Parse a positive number."""
    if len(values := _parse_numbers(text)) != 1 or values[0] <= 0:
        raise ArgumentTypeError(f"expected a positive number, got {text!r}")
    return values[0]


def parse_non_negative(text: str) -> float:
    """Parse a non-negative number."""
    if len(values := _parse_numbers(text)) != 1 or values[0] < 0:
        raise ArgumentTypeError(f"expected a non-negative number, got {text!r}")
    return values[0]


def parse_optional_number(text: str) -> float | None:
    """Parse a number, or ``none``."""
    if text == "none":
        return None
    if len(_parse_numbers(text)) != 1:
        raise ArgumentTypeError(f"expected a number or none, got {text!r}")
    return float(text)


def parse_byte_count(text: str) -> int:
    """Parse an amount of memory, such as ``2G``, ``1.5GiB`` or ``800MB``, into bytes."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([MGT])(I?)B?", text.strip().upper())
    if not match:
        raise ArgumentTypeError(f"expected an amount with a unit, such as 2G or 800M; got {text!r}")
    amount, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    return int(float(amount) * base ** (2 + "MGT".index(prefix)))


def parse_channel(text: str) -> int | str:
    """Parse a channel's index or name."""
    if not (text := text.strip()):
        raise ArgumentTypeError("expected the index or name of a channel")
    return int(text) if text.isdecimal() else text


def parse_channels(text: str) -> list[int | str]:
    """Parse comma-separated channel indices or names, such as ``0,2`` or ``GFP``."""
    return [parse_channel(part) for part in text.split(",")]


def parse_names(text: str) -> list[str]:
    """Parse distinct, comma-separated names, such as ``t1,t2``."""
    names = [part.strip() for part in text.split(",") if part.strip()]
    if not names or len({name.casefold() for name in names}) < len(names):
        raise ArgumentTypeError(f"expected distinct, comma-separated names, got {text!r}")
    return names


def parse_lengths(text: str) -> list[float]:
    """Parse positive lengths, such as ``50,4,4``."""
    values = _parse_numbers(text)
    if not values or min(values) <= 0:
        raise ArgumentTypeError(f"expected positive lengths such as 50,4,4, got {text!r}")
    return values


def parse_ranges(text: str) -> list[slice]:
    """Parse inclusive ranges, such as ``0-9,15,20-``, into sorted slices; merge adjacent ones."""
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"(?P<first>\d+)(?P<dash>-(?P<last>\d*))?", part.strip())
        if not match or (match["last"] and int(match["last"]) < int(match["first"])):
            raise ArgumentTypeError(f"expected ranges such as 0-19, 20- or 0-4,9; got {text!r}")
        last = match["last"] if match["dash"] else match["first"]
        ranges.append(slice(int(match["first"]), int(last) + 1 if last else None))
    ranges.sort(key=lambda item: item.start)
    merged = ranges[:1]
    for previous, current in pairwise(ranges):
        if previous.stop is None or previous.stop > current.start:
            raise ArgumentTypeError(f"the ranges in {text!r} overlap")
        start = merged.pop().start if previous.stop == current.start else current.start
        merged.append(slice(start, current.stop))
    return merged


def parse_contiguous_range(text: str) -> list[slice]:
    """Parse ranges that merge into a single slice."""
    if len(ranges := parse_ranges(text)) > 1:
        raise ArgumentTypeError(f"expected one contiguous range, got {text!r}")
    return ranges


def parse_series(text: str) -> list[int | str]:
    """Parse indices and closed ranges of them, such as ``0-3,7``, or else one name."""
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text):
        return [text]
    ranges = parse_ranges(text)
    if ranges[-1].stop > _MAX_SERIES_COUNT:
        raise ArgumentTypeError(f"expected indices below {_MAX_SERIES_COUNT:,}, got {text!r}")
    return [index for span in ranges for index in range(span.start, span.stop)]


def parse_label(text: str) -> int:
    """Parse a label value, or a painted color as ``#rrggbb``."""
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        from ...io import parse_color_label

        return parse_color_label(text)
    try:
        return int(text)
    except ValueError:
        raise ArgumentTypeError(f"expected an integer or #rrggbb, got {text!r}") from None


def parse_optional_label(text: str) -> int | None:
    """Parse a label, or ``none``."""
    return None if text.lower() == "none" else parse_label(text)


def parse_class_value(text: str) -> tuple[str, int]:
    """Parse a class name with its label value, such as ``Tumor=2``."""
    name, _, value = text.rpartition("=")
    if not name:
        raise ArgumentTypeError(f"expected NAME=VALUE, such as Tumor=2; got {text!r}")
    return name, parse_label(value)


def parse_class_prior(text: str) -> str | dict[int, float]:
    """Parse ``auto``, ``labels``, ``balanced``, or fractions by label such as ``1=0.8,2=0.2``."""
    if text in ("auto", "labels", "balanced"):
        return text
    try:
        pairs = (part.strip().split("=") for part in text.split(","))
        return {parse_label(label): float(fraction) for label, fraction in pairs}
    except ValueError, ArgumentTypeError:
        raise ArgumentTypeError(
            f"expected auto, labels, balanced or fractions such as 1=0.8,2=0.2; got {text!r}"
        ) from None


def parse_normalization(text: str) -> str | tuple[float, ...] | None:
    """Parse ``auto``, ``robust``, ``none``, or a range such as ``0,255``."""
    if text in ("auto", "robust", "none"):
        return None if text == "none" else text
    if len(bounds := _parse_numbers(text)) != 2 or bounds[0] >= bounds[1]:
        raise ArgumentTypeError(
            f"expected auto, robust, none or a range such as 0,255; got {text!r}"
        )
    return tuple(bounds)


def _parse_numbers(text: str) -> list[float]:
    """Parse finite numbers separated by commas or "x"; return none if any is invalid."""
    try:
        values = [float(part) for part in re.split("[,x]", text)]
    except ValueError:
        return []
    return values if all(map(math.isfinite, values)) else []
