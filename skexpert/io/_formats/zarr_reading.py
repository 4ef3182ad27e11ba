"""Finding the images of a Zarr hierarchy, on disk or by URL, and describing their arrays."""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..._core.runtime.optional_dependencies import import_optional
from .._raster import PLAUSIBLE_SPARSE_BYTES, Raster, check_claimed_size
from .._region_arrays import wrap_chunked_array
from .._urls import is_url
from . import zarr_ome
from .attributes import decode_affine, decode_attributes, find_only_image, parse_axis_names
from .base import Series, is_thumbnail_name

_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
#: The wait before the first of fsspec's three retries, which doubles each time.
_RETRY_WAIT_SECONDS = 0.5


def import_zarr() -> Any:
    """Return the module zarr, or raise an ImportError that names its extra."""
    return import_optional("zarr", "Zarr")


def is_store(path: Path) -> bool:
    """Return whether ``path`` is the directory of a Zarr array or group."""
    return any((path / name).is_file() for name in _METADATA_FILES)


def iter_store_files(directory: Path) -> Iterator[Path]:
    """Yield all the files of a store, in a deterministic order."""
    for root, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories.sort()
        yield from (Path(root, name) for name in sorted(names))


def list_series(path: Path) -> list[Series]:
    """List an array, an OME-Zarr image, the images of a plate or collection, or the only array."""
    node = _open_node(path)
    if isinstance(node, import_zarr().Array):
        return [Series(lambda level: _read_array_with_ancestors(path))]
    attributes = dict(node.attrs)
    ome = zarr_ome.get_ome_attributes(attributes)
    if ome.get("multiscales"):
        return [_describe_image(path, attributes, ome["multiscales"][0].get("name") or "")]
    if "plate" in ome or "well" in ome:
        return _list_fields(path, ome)
    if "bioformats2raw.layout" in ome and (series := _list_collection(path)):
        return series
    if len(ome.get("labels", ())) == 1:
        return list_series(path / ome["labels"][0])
    if is_url(path) and node.metadata.consolidated_metadata is None:
        raise ValueError("it is a group but not an OME-Zarr image: give the URL of its array")
    shapes = {
        name: member.shape
        for name, member in _list_members(node)
        if isinstance(member, import_zarr().Array) and member.dtype.kind in "biuf"
    }
    return list_series(path / find_only_image(shapes, path.name))


def _list_members(group: Any) -> list[tuple[str, Any]]:
    with _enable_rectilinear_chunks():
        return list(group.members(max_depth=None))


def _describe_image(path: Path, attributes: zarr_ome.Attributes, name: object) -> Series:
    """Describe the first multiscale image of the group at ``path``."""
    multiscale = zarr_ome.get_ome_attributes(attributes)["multiscales"][0]
    read_level = partial(_read_level, path, attributes, multiscale)
    return Series(read_level, str(name), len(multiscale["datasets"]), is_thumbnail_name(str(name)))


def _list_fields(path: Path, ome: zarr_ome.Attributes) -> list[Series]:
    """List the fields of a well, or of all wells of a plate, named by their paths."""
    if "plate" in ome:
        wells = {
            f"{well['path']}/": _read_ome_attributes(path / well["path"])
            for well in ome["plate"]["wells"]
        }
    else:
        wells = {"": ome}
    names = [
        prefix + image["path"] for prefix, well in wells.items() for image in well["well"]["images"]
    ]
    if not names:
        return []

    def read_level(name: str, level: int) -> Raster:
        return list_series(path / name)[0].read_level(level)

    # A plate has thousands of fields, so only the first is opened to count the levels.
    level_count = list_series(path / names[0])[0].level_count
    return [Series(partial(read_level, name), name, level_count) for name in names]


def _list_collection(path: Path) -> list[Series]:
    """List the images that bioformats2raw wrote: those that it names, or else numbered groups."""
    names = _read_ome_attributes(path / "OME", required=False).get("series")
    all_series: list[Series] = []
    for name in names or map(str, itertools.count()):
        if (group := _open_node(path / name, required=bool(names))) is None:
            break
        attributes = dict(group.attrs)
        multiscale = zarr_ome.get_ome_attributes(attributes)["multiscales"][0]
        all_series.append(_describe_image(path / name, attributes, multiscale.get("name") or ""))
    return all_series


def _read_ome_attributes(path: Path, required: bool = True) -> zarr_ome.Attributes:
    node = _open_node(path, required)
    return {} if node is None else zarr_ome.get_ome_attributes(node.attrs)


def _read_level(
    path: Path, attributes: zarr_ome.Attributes, multiscale: zarr_ome.Attributes, index: int
) -> Raster:
    """Describe one resolution level of the image in the group at ``path``."""
    level = multiscale["datasets"][index]
    raster = read_array(_get_level_path(path, level))
    zarr_ome.read_metadata(raster, zarr_ome.get_ome_attributes(attributes), multiscale, level)
    decode_affine(raster, attributes if index == 0 else {})
    return raster


def _get_level_path(group_path: Path, level: zarr_ome.Attributes) -> Path:
    return group_path / level["path"].lstrip("/")


def _read_array_with_ancestors(path: Path) -> Raster:
    """Describe an array, with the metadata of the nearest group that lists it as a level."""
    for group_path in _list_ancestors(path):
        group = _open_node(group_path, required=False)
        attributes = {} if group is None else dict(group.attrs)
        for multiscale in zarr_ome.get_ome_attributes(attributes).get("multiscales", ()):
            for index, level in enumerate(multiscale.get("datasets", ())):
                if _get_level_path(group_path, level) == path:
                    return _read_level(group_path, attributes, multiscale, index)
    return read_array(path)


def _list_ancestors(path: Path) -> list[Path]:
    """Return the directories above an array that may be groups of its hierarchy."""
    if not is_url(path):
        return list(filter(is_store, path.parents))
    if ".zarr" not in (part.suffix.lower() for part in (path, *path.parents)):
        return [path.parent]
    return [
        parent
        for parent in path.parents
        if any(part.suffix.lower() == ".zarr" for part in (parent, *parent.parents))
    ]


def read_array(path: Path) -> Raster:
    """Describe an array by its own metadata."""
    array = _open_array(path)
    byte_count = math.prod(array.shape) * array.dtype.itemsize
    if byte_count > PLAUSIBLE_SPARSE_BYTES and not is_url(path):
        store_size = sum(file.stat().st_size for file in iter_store_files(path))
        check_claimed_size(byte_count, store_size, is_sparse=True)
    axes = parse_axis_names(getattr(array.metadata, "dimension_names", None), array.ndim)
    raster = Raster.from_region_array(wrap_chunked_array(array), axes, is_chunked=True)
    decode_attributes(raster, array.attrs)
    return raster


def _open_array(path: Path) -> Any:
    """Open an array for reading, through a store that detects truncation if it uses Blosc."""
    array = _open_node(path)
    uses_blosc = any("blosc" in type(codec).__name__.lower() for codec in array.compressors[-1:])
    codecs = getattr(array.metadata, "codecs", ())
    if not uses_blosc or any(isinstance(c, import_zarr().codecs.ShardingCodec) for c in codecs):
        return array
    if is_url(path):
        array.store.uses_blosc = True
        return array
    from .zarr_stores import BloscStore

    with _enable_rectilinear_chunks():
        return import_zarr().open_array(BloscStore(path, read_only=True), mode="r")


def _open_node(path: Path, required: bool = True) -> Any:
    """Open an array or group for reading. If there is none, return None unless ``required``."""
    zarr = import_zarr()
    if is_url(path):
        with _enable_rectilinear_chunks(), suppress(zarr.errors.NodeNotFoundError):
            return zarr.open(_make_http_store(path), mode="r")
        problem = (
            f"the server has no Zarr metadata at {path} (HTTP status 404 or 403). Only Zarr "
            "stores are read by URL"
        )
    elif is_store(path):
        with _enable_rectilinear_chunks():
            return zarr.open(path, mode="r")
    else:
        problem = f"{path.name} has no Zarr metadata, so it is incomplete or is not a Zarr store"
    if required:
        raise ValueError(problem)
    return None


def _make_http_store(url: Path) -> Any:
    if "?" in str(url):
        raise ValueError("the URL of a Zarr store cannot have a query string")
    for library in ("fsspec", "aiohttp"):
        import_optional(library, "Reading a URL")
    from .zarr_stores import HttpStore

    options = {"retry_wait": _RETRY_WAIT_SECONDS, "client_kwargs": {"trust_env": True}}
    return HttpStore.from_url(str(url), options, read_only=True)


def _enable_rectilinear_chunks() -> Any:
    """Return a context in which zarr opens an array whose chunks vary in shape."""
    return import_zarr().config.set({"array.rectilinear_chunks": True})
