"""Channel names in every format that stores them."""

from xml.etree import ElementTree

import pytest
import tifffile
import zarr
from support.foreign_files import make_noise
from support.read_assertions import assert_reads

from skexpert import Image
from skexpert.io import read_image, read_labels, write_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = ("DAPI", "β-actin & <GFP>", "488")


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".h5", ".zarr", ".npy"])
@pytest.mark.parametrize("shape", [(8, 9, 3), (2, 8, 9, 3), (2, 8, 9)])
def test_channel_names_round_trip(tmp_path, suffix, shape):
    data = make_noise(*shape)
    channel_axis = -1 if shape[-1] == 3 else None
    names = NAMES if channel_axis else NAMES[:1]
    write_image(
        tmp_path / f"a{suffix}", Image(data, channel_axis=channel_axis, channel_names=names)
    )
    assert assert_reads(tmp_path / f"a{suffix}", data).channel_names == names


def test_written_channel_names_are_standard_metadata(tmp_path):
    image = Image(make_noise(2, 8, 9, 3), channel_axis=-1, channel_names=NAMES)
    for name in ("a.tif", "a.ome.tif", "a.zarr"):
        write_image(tmp_path / name, image)
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert tuple(file.imagej_metadata["Labels"]) == NAMES * 2
    root = ElementTree.fromstring(tifffile.tiffcomment(tmp_path / "a.ome.tif"))
    assert tuple(channel.get("Name") for channel in root.iterfind(".//{*}Channel")) == NAMES
    channels = zarr.open_group(tmp_path / "a.zarr").attrs["omero"]["channels"]
    assert tuple(channel["label"] for channel in channels) == NAMES
    assert channels[1]["window"]["end"] == image[..., 1].max()


@pytest.mark.parametrize(
    "names",
    [
        ["Channel:0:0", "Channel:0:1"],
        ["C1", "C2"],
        ["0", "1"],
        ["DAPI", "channel 2"],
        ["GFP", "GFP"],
        ["c:1/2 - cell", "c:2/2 - cell"],
        ["a_dapi.tif", "a_gfp.tif"],
    ],
)
def test_generic_channel_names_give_none(tmp_path, names):
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    tifffile.imwrite(tmp_path / "a.ome.tif", make_noise(2, 8, 9), metadata=metadata)
    assert read_image(tmp_path / "a.ome.tif").channel_names is None


def test_section_files_are_matched_by_channel_name(tmp_path):
    data = make_noise(2, 8, 9, 3)
    write_image(tmp_path / "z0.tif", Image(data[0], channel_axis=-1, channel_names=NAMES))
    write_image(
        tmp_path / "z1.tif", Image(data[1, ..., ::-1], channel_axis=-1, channel_names=NAMES[::-1])
    )
    assert assert_reads(tmp_path, data).channel_names == NAMES


def test_channel_files_contribute_their_names(tmp_path):
    for index, name in enumerate(NAMES):
        write_image(tmp_path / f"{index}.ome.tif", Image(make_noise(8, 9), channel_names=[name]))
    assert read_image(tmp_path, channels=True).channel_names == NAMES
    assert read_labels(tmp_path / "0.ome.tif").channel_names is None
