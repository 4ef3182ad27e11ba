"""Distinguishing real channel names from those that programs generate."""

import re
from collections.abc import Sequence

#: A channel's index, alone or after a generic word. Longer numbers, such as 488, are wavelengths.
_INDEX_NAME = re.compile(
    r"(c|ch|chan|channel|band|image|series|setup|w|default|none|unknown|unnamed|untitled)?"
    r"[\s_:#.=-]*(0*\d{1,2}([:/]\d+)?)?",
    re.IGNORECASE,
)
#: Bio-Formats and ImageJ label planes by their position (``c:1/3 z:2/9 - title``) or source file.
_PLANE_LABEL = re.compile(r"[czt]:\d+.*|.*\.(tiff?|png|jpe?g|czi|lif|nd2|lsm)", re.IGNORECASE)


def filter_channel_names(names: Sequence[object] | None, n_channels: int) -> tuple[str, ...] | None:
    """Return ``names`` if they identify each of ``n_channels`` channels, and otherwise None."""
    if names is None or not all(isinstance(name, str) for name in names):
        return None
    stripped_names = tuple(str(name).strip() for name in names)
    if not len(stripped_names) == len(set(stripped_names)) == n_channels:
        return None
    if any(_INDEX_NAME.fullmatch(name) or _PLANE_LABEL.fullmatch(name) for name in stripped_names):
        return None
    return stripped_names
