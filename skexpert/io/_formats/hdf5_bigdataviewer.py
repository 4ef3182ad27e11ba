"""BigDataViewer's HDF5 layout: ``t{time}/s{setup}/{level}/cells``, described by an XML file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from .._raster import Raster
from .attributes import parse_unit

_DATASET_NAME = re.compile(r"t\d{5,}/(?P<setup>s\d{2,})/(?P<level>\d+)/cells")
#: The root, a time point, a setup, a resolution level or a dataset.
_NODE_NAME = re.compile(
    r"(?:(?P<time>t\d{5,})(?:/(?P<setup>s\d{2,})(?:/(?P<level>\d+)(/cells)?)?)?)?"
)


@dataclass(frozen=True)
class View:
    """The setups that are the channels of one tile or angle. The lists hold group names."""

    time_points: list[str]
    setups: list[str]
    levels: list[str]

    @property
    def name(self) -> str:
        """The name of the first setup's group."""
        return self.setups[0]

    def list_datasets(self, level: int) -> list[list[str]]:
        """Return, for each time point, the dataset of each channel."""
        return [
            [f"{time}/{setup}/{self.levels[level]}/cells" for setup in self.setups]
            for time in self.time_points
        ]


def find_views(file: Any, name: str) -> list[View]:
    """Return the views that the group or dataset ``name`` denotes; none for another layout."""
    match = _NODE_NAME.fullmatch(name)
    setups = _list_groups(file, r"s\d{2,}")
    if not (match and setups and f"{setups[0]}/resolutions" in file):
        return []
    time_points = [match["time"]] if match["time"] else _list_groups(file, r"t\d{5,}")
    if not time_points or time_points[0] not in file:
        return []
    setups = [match["setup"]] if match["setup"] else _list_groups(file[time_points[0]], r"s\d{2,}")
    root = _read_xml(Path(file.filename))
    setups_by_view: dict[object, list[str]] = {}
    for setup in setups:
        setups_by_view.setdefault(_get_view_key(root, setup), []).append(setup)
    views = []
    for channels in setups_by_view.values():
        level_count = len(file.get(f"{time_points[0]}/{channels[0]}", ())) or 1
        levels = [match["level"]] if match["level"] else list(map(str, range(level_count)))
        views.append(View(time_points, channels, levels))
    return views


def get_pixel_dtype(file: Any, dataset_name: str) -> np.dtype:
    """Return the dtype of a dataset's pixels. Unsigned 16-bit pixels are stored as signed."""
    stored_dtype = file[dataset_name].dtype.newbyteorder("=")
    setup = file.get(dataset_name.split("/")[1])
    declared_type = None if setup is None else setup.attrs.get("dataType")
    if isinstance(declared_type, bytes):
        declared_type = declared_type.decode()
    if stored_dtype.kind == "i" and str(declared_type).startswith("uint"):
        return np.dtype(f"u{stored_dtype.itemsize}")
    return np.dtype(np.uint16) if stored_dtype == np.int16 and not declared_type else stored_dtype


def read_metadata(raster: Raster, file: Any, dataset_names: Sequence[str]) -> None:
    """Set the voxel size, at the datasets' resolution level, and the channel names."""
    root = _read_xml(Path(file.filename))
    matches = [match for name in dataset_names if (match := _DATASET_NAME.fullmatch(name))]
    setups = [_find_setup(root, match["setup"]) for match in matches]
    if root is None or setups[0] is None:
        return
    raster.channel_names = [_get_channel_name(root, setup) for setup in setups if setup is not None]
    voxel_size = np.array(setups[0].findtext("voxelSize/size", "1 1 1").split(), float)
    unit = parse_unit(setups[0].findtext("voxelSize/unit"))
    if unit or (voxel_size != 1).any():
        factors = file[f"{matches[0]['setup']}/resolutions"][int(matches[0]["level"])]
        raster.axis_steps = (voxel_size * factors)[::-1].tolist()  # Both are in x, y, z order.
        raster.unit = unit


def get_xml_path(path: Path) -> Path:
    """Return the path of the XML file that describes the HDF5 file at ``path``."""
    return path.with_suffix(".xml")


def _list_groups(parent: Any, pattern: str) -> list[str]:
    names = [name for name in parent if re.fullmatch(pattern, name)]
    return sorted(names, key=lambda name: int(name[1:]))


def _read_xml(path: Path) -> ElementTree.Element | None:
    xml_path = get_xml_path(path)
    return ElementTree.parse(xml_path).getroot() if xml_path.is_file() else None


def _find_setup(root: ElementTree.Element | None, group_name: str) -> ElementTree.Element | None:
    return None if root is None else root.find(f".//ViewSetup[id='{int(group_name[1:])}']")


def _get_view_key(root: ElementTree.Element | None, group_name: str) -> object:
    """Return what the channels of a view share: their grid and all attributes but the channel."""
    if (setup := _find_setup(root, group_name)) is None:
        return group_name
    attributes = [(a.tag, a.text) for a in setup.iterfind("attributes/*") if a.tag != "channel"]
    return setup.findtext("size"), setup.findtext("voxelSize/size"), *attributes


def _get_channel_name(root: ElementTree.Element, setup: ElementTree.Element) -> str:
    """Return the name of a setup's channel, or the setup's own if that only repeats the id."""
    channel_id = setup.findtext("attributes/channel", "").strip()
    name = root.findtext(f".//Attributes/Channel[id='{channel_id}']/name", channel_id)
    return setup.findtext("name", "") if name == channel_id else name
