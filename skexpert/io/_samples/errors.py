"""Errors whose messages refer to the parameters of `read_samples`."""

from collections.abc import Callable
from dataclasses import dataclass
from string.templatelib import Template


@dataclass(frozen=True)
class Parameter:
    """A reference to a parameter in a message. A ``switch`` is one that must be set to True."""

    name: str
    switch: bool = False

    def __str__(self) -> str:
        return f"{self.name}=True" if self.switch else self.name


CHANNEL_FILES = Parameter("channel_files")
CHANNEL_NAMES = Parameter("channel_names")
IDS = Parameter("ids", switch=True)
IGNORE_AFFINE = Parameter("ignore_affine", switch=True)
IMAGES = Parameter("images")
LEVEL = Parameter("level")
MIN_SIZE = Parameter("min_size")
OBJECTS = Parameter("objects")
OUTLINES = Parameter("outlines")
PLANAR = Parameter("planar", switch=True)
SECTIONS = Parameter("sections")
SERIES = Parameter("series")
SPACING = Parameter("spacing")
SPLIT = Parameter("split", switch=True)
STACK = Parameter("stack", switch=True)
TIME = Parameter("time")
UNIT = Parameter("unit")


class SampleSelectionError(ValueError):
    """The files do not match the parameters that select, group or calibrate them.

    Attributes
    ----------
    template : Template
        The message, in which each `Parameter` is an interpolation.
    """

    def __init__(self, template: Template) -> None:
        super().__init__(template)
        self.template = template

    def format_message(self, format_parameter: Callable[[Parameter], str]) -> str:
        """Return the message, with each `Parameter` spelled by ``format_parameter``."""
        parts = []
        for part in self.template:
            if isinstance(part, str):
                parts.append(part)
            elif isinstance(part.value, Parameter):
                parts.append(format_parameter(part.value))
            else:
                parts.append(format(part.value, part.format_spec))
        return "".join(parts)

    def __str__(self) -> str:
        return self.format_message(str)
