"""The format-independent description of one annotation.

Coordinates are (x, y) in pixels from the image's top left corner: the pixel in row ``r`` and column
``c`` has its center at ``(c + 0.5, r + 0.5)``.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

#: Vertices, of shape (n, 2).
type Vertices = NDArray[np.float64]
#: Closed rings. A point is inside if an odd number of them encloses it.
type Area = list[Vertices]

#: The names that `Shape.format_object_name` returns, with any suffix that ImageJ appends.
_OBJECT_NAME = re.compile(r"object ([1-9]\d*)( z\d+)?( t\d+)?(-\d+)*")


class AnnotationWarning(UserWarning):
    """Some annotations of a file cannot be used as they are."""


@dataclass(kw_only=True, eq=False)
class Shape:
    """One annotation in one plane: the union of its areas, lines and points.

    Attributes
    ----------
    areas : list of Area
    lines : list of Vertices
        Polylines that are one pixel wide. A point is a polyline of one vertex.
    nucleus : list of Area
        Of a QuPath cell, which may have none. None for any other object.
    name : str
    class_name : str, optional
        The classification, group or counter, if the file states one.
    section, time : int, optional
        From 0. None means all.
    stack_index : int, optional
        Instead of these two: ImageJ's flat index of (time, section, channel), from 0.
    is_container : bool
        Whether it marks a region for other objects, rather than being an object.
    measurements : mapping of str to float
    """

    areas: list[Area] = field(default_factory=list)
    lines: list[Vertices] = field(default_factory=list)
    nucleus: list[Area] | None = None
    name: str = ""
    class_name: str | None = None
    section: int | None = None
    time: int | None = None
    stack_index: int | None = None
    is_container: bool = False
    measurements: Mapping[str, float] = field(default_factory=dict)

    @property
    def plane(self) -> tuple[int | None, ...]:
        """A key that is equal for the shapes of one plane."""
        return self.time, self.section, self.stack_index

    @property
    def object_id(self) -> int | None:
        """The id in a name from `format_object_name`, or None."""
        match = _OBJECT_NAME.fullmatch(self.name)
        return int(match[1]) if match else None

    def format_object_name(self, object_id: int) -> str:
        """Return a name that holds ``object_id`` and is unique among the planes."""
        section = "" if self.section is None else f" z{self.section + 1}"
        time = "" if self.time is None else f" t{self.time + 1}"
        return f"object {object_id}{section}{time}"

    def compute_bounds(self) -> NDArray[np.float64]:
        """Return the smallest and the largest (x, y), as an array of shape (2, 2)."""
        rings = [ring for area in self.areas for ring in area]
        vertices = np.concatenate([*rings, *self.lines])
        return np.array([vertices.min(axis=0), vertices.max(axis=0)])

    def compute_enclosed_area(self) -> float:
        """Return the area in pixels within the largest ring of each part, including its holes."""
        return sum(max(map(_compute_ring_area, area)) for area in self.areas)


def _compute_ring_area(ring: Vertices) -> float:
    x, y = (ring - ring[0]).T
    return abs(float(x[:-1] @ y[1:] - y[:-1] @ x[1:])) / 2
