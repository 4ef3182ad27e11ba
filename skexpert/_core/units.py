"""Units of length and time, their spellings in image files, and conversion between them."""

from .exceptions import SampleError
from .image import Image, Spacing
from .runtime.context import get_sample_name

MICROMETER = "\N{MICRO SIGN}m"
_ANGSTROM = "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}"

#: The keys are OME's unit symbols.
_METERS_PER_UNIT = {
    "pm": 1e-12,
    _ANGSTROM: 1e-10,
    "nm": 1e-9,
    MICROMETER: 1e-6,
    "mm": 1e-3,
    "cm": 1e-2,
    "in": 0.0254,
    "m": 1.0,
}
#: The last alias of each symbol is its OME-Zarr name.
_SYMBOL_BY_ALIAS = {
    "um": MICROMETER,
    "\N{GREEK SMALL LETTER MU}m": MICROMETER,
    "micron": MICROMETER,
    "micrometer": MICROMETER,
    "picometer": "pm",
    "nanometer": "nm",
    "millimeter": "mm",
    "centimeter": "cm",
    "meter": "m",
    "inch": "in",
    "angstrom": _ANGSTROM,
}
_NAME_BY_SYMBOL = {symbol: alias for alias, symbol in _SYMBOL_BY_ALIAS.items()}

MICROSECOND = "\N{MICRO SIGN}s"
#: The keys are OME's unit symbols.
_SECONDS_PER_UNIT = {
    "ns": 1e-9,
    MICROSECOND: 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "min": 60.0,
    "h": 3600.0,
    "d": 86400.0,
}
#: The last alias of each symbol is its OME-Zarr name.
_TIME_SYMBOL_BY_ALIAS = {
    "nsec": "ns",
    "nanosecond": "ns",
    "us": MICROSECOND,
    "\N{GREEK SMALL LETTER MU}s": MICROSECOND,
    "usec": MICROSECOND,
    "microsecond": MICROSECOND,
    "msec": "ms",
    "millisecond": "ms",
    "sec": "s",
    "second": "s",
    "min": "min",
    "minute": "min",
    "hr": "h",
    "hour": "h",
    "day": "d",
}
_TIME_NAME_BY_SYMBOL = {symbol: alias for alias, symbol in _TIME_SYMBOL_BY_ALIAS.items()}


def get_time_symbol(unit: str | None) -> str | None:
    """Return OME's symbol for ``unit``, or None if it is not a known unit of time."""
    if unit is None or unit in _SECONDS_PER_UNIT:
        return unit
    alias = unit.lower()
    return _TIME_SYMBOL_BY_ALIAS.get(alias) or _TIME_SYMBOL_BY_ALIAS.get(alias.removesuffix("s"))


def get_time_name(unit: str) -> str:
    """Return OME-Zarr's name for ``unit``, or ``unit`` if it is not a known unit of time."""
    return _TIME_NAME_BY_SYMBOL.get(get_time_symbol(unit) or "", unit)


def convert_to_seconds(duration: float | None, unit: str | None) -> float | None:
    """Return ``duration`` in seconds, or None if it or its ``unit`` is unknown."""
    symbol = get_time_symbol(unit)
    return None if duration is None or symbol is None else duration * _SECONDS_PER_UNIT[symbol]


def get_unit_symbol(unit: str | None) -> str | None:
    """Return OME's symbol for ``unit``, or None if it is not a known unit of length."""
    if unit is None or unit in _METERS_PER_UNIT:
        return unit
    return _SYMBOL_BY_ALIAS.get(unit.lower().removesuffix("s").replace("metre", "meter"))


def get_unit_name(unit: str) -> str:
    """Return OME-Zarr's name for ``unit``, or ``unit`` if it is not a known unit of length."""
    return _NAME_BY_SYMBOL.get(get_unit_symbol(unit) or "", unit)


def convert_length(length: float, unit: str | None, target_unit: str | None) -> float:
    """Convert ``length`` from ``unit`` to ``target_unit``, rounding to 12 significant digits."""
    if unit == target_unit:
        return length
    symbol = get_unit_symbol(unit)
    target_symbol = get_unit_symbol(target_unit)
    if symbol is None or target_symbol is None:
        raise ValueError(f"the units {unit!r} and {target_unit!r} cannot be compared")
    return float(f"{length * _METERS_PER_UNIT[symbol] / _METERS_PER_UNIT[target_symbol]:.12g}")


def convert_spacing(image: Image, unit: str, name: str) -> Spacing:
    """Return ``image.spacing`` in ``unit``, which is assumed if ``image.unit`` is None.

    Errors call the image ``name``.
    """
    symbol = get_unit_symbol(unit)
    lengths = image.spacing or ()
    try:
        return tuple(convert_length(length, image.unit or symbol, symbol) for length in lengths)
    except ValueError:
        raise SampleError(
            f"{name} has its spacing in {image.unit!r}, which is not a length unit. Set the "
            f"spacing with image.replace(spacing=..., unit={unit!r}).",
            name,
        ) from None


def convert_to_millimeters(image: Image, name: str | None = None) -> Image:
    """Return ``image`` with its spacing, if known, converted to millimeters."""
    if image.spacing is None:
        return image
    return image.replace(spacing=convert_spacing(image, "mm", name or get_sample_name()), unit="mm")
