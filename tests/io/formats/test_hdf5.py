"""HDF5, with the conventions of Fiji, ilastik and BigDataViewer."""

import json
import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.foreign_files import (
    make_noise,
    save_virtual_dataset,
)
from support.read_assertions import assert_reads

from skexpert import Image
from skexpert.io import read_image, read_time_series, write_image
from skexpert.io._exceptions import ImageReadError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_external_link_reads_linked_dataset(tmp_path):
    data = make_noise(3, 8, 9)
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["data"] = data
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw"] = h5py.ExternalLink("other.h5", "data")
    assert_reads(tmp_path / "a.h5", data)
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["data"] = data[::-1]
    assert_reads(tmp_path / "a.h5/raw", data)
    (tmp_path / "other.h5").unlink()
    with pytest.raises(ValueError, match=r"missing from the linked file, other\.h5"):
        read_image(tmp_path / "a.h5/raw")


def test_scalar_voxel_size_applies_to_every_axis(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=make_noise(3, 8, 9)).attrs.update(voxel_size=0.5, unit="um")
    assert read_image(tmp_path / "a.h5").spacing == (0.5, 0.5, 0.5)


def test_virtual_dataset_requires_all_sources(tmp_path):
    data = make_noise(3, 8, 9)
    save_virtual_dataset(tmp_path, data)
    assert_reads(tmp_path / "whole.h5", data)
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(ValueError, match=r"is missing: .*part1\.h5"):
        read_image(tmp_path / "whole.h5")


def test_hdf5_attributes_give_axes_and_spacing(tmp_path):
    path, data = tmp_path / "a.h5", make_noise(5, 8, 9)
    with h5py.File(path, "w") as file:
        file["fiji/raw"], file["ilastik"], file["cremi"] = data, data.T[..., None], data
        file["fiji/raw"].attrs["element_size_um"] = np.float32([2, 0.1, 0.3])
        file["ilastik"].attrs["axistags"] = json.dumps({"axes": [{"key": a} for a in "xyzc"]})
        file["cremi"].attrs["resolution"] = [40, 4, 4]
    for name, spacing, unit in [
        ("fiji", (2, 0.1, 0.3), "µm"),
        ("ilastik", None, None),
        ("cremi", (40, 4, 4), None),
    ]:
        image = assert_reads(path / name, data)
        assert (image.spacing, image.unit) == (spacing, unit)
    assert read_image(path / "cremi", axes="XYZ").spacing == (4, 4, 40)
    assert_array_equal(read_image(tmp_path / "*.h5/cremi"), data)
    with pytest.raises(ValueError, match=r"3 arrays .* as in a\.h5/cremi"):
        read_image(path)
    with pytest.raises(ValueError, match="no dataset 'raw', only cremi, fiji/raw"):
        read_image(path / "raw")
    with pytest.raises(ValueError, match="not a part"):
        write_image(path / "more.h5", data)
    write_image(path, Image(data, (50, 4, 4), "nm"))
    with h5py.File(path) as file:
        assert file["data"].attrs["element_size_um"].tolist() == [0.05, 0.004, 0.004]
        assert [dimension.label for dimension in file["data"].dims] == list("zyx")


def test_ilastik_axistags_give_spacing(tmp_path):
    data = make_noise(5, 8, 9)
    axes = [
        {"key": key, "resolution": step} for key, step in zip("xyzc", (4, 5, 0.05, 0), strict=True)
    ]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("exported_data", data=data.T[..., np.newaxis])
        dataset.attrs["axistags"] = json.dumps({"axes": axes})
        dataset.attrs["axis_units"] = json.dumps({"x": "nm", "y": "nm", "z": "μm", "c": ""})
    image = assert_reads(tmp_path / "a.h5", data)
    assert (image.spacing, image.unit) == ((50, 5, 4), "nm")


def save_bigdataviewer(path, data, attribute):
    """Save uint16 (setup, z, y, x) at two resolutions, with setups that differ in ``attribute``."""
    setups = ""
    with h5py.File(path, "w") as file:
        for index, volume in enumerate(data):
            file[f"s{index:02}/resolutions"] = [[1.0, 1, 1], [2, 2, 1]]
            file[f"t00000/s{index:02}/0/cells"] = volume.view(np.int16)
            file[f"t00000/s{index:02}/1/cells"] = volume[:, ::2, ::2].view(np.int16)
            setups += (
                f"<ViewSetup><id>{index}</id><name>{['DAPI', 'GFP'][index]}</name>"
                "<voxelSize><unit>um</unit><size>0.25 0.5 2</size></voxelSize>"
                f"<attributes><{attribute}>{index}</{attribute}></attributes></ViewSetup>"
            )
    path.with_suffix(".xml").write_text(f"<SpimData><ViewSetups>{setups}</ViewSetups></SpimData>")


def test_bigdataviewer_gives_unsigned_calibrated_channels(tmp_path):
    path = tmp_path / "a.h5"
    data = make_noise(2, 5, 8, 10, dtype=np.uint16) * 500
    save_bigdataviewer(path, data, "channel")
    image = assert_reads(path, np.moveaxis(data, 0, -1))
    assert (image.spacing, image.unit, image.channel_names) == (
        (2, 0.5, 0.25),
        "um",
        ("DAPI", "GFP"),
    )
    assert assert_reads(path / "t00000/s01/1/cells", data[1, :, ::2, ::2]).spacing == (2, 1, 0.5)
    save_bigdataviewer(path, data, "tile")
    with pytest.raises(ValueError, match=r"2 separate images \(0 's00', 1 's01'\)"):
        read_image(path)
    assert assert_reads(path, data[1, :, ::2, ::2], series="s01", level=1).spacing == (2, 1, 0.5)


def test_bigdataviewer_time_points_are_one_series(tmp_path):
    data = make_noise(2, 5, 8, 10, dtype=np.uint16)
    save_bigdataviewer(tmp_path / "a.h5", data, "channel")
    with h5py.File(tmp_path / "a.h5", "a") as file:
        for index, volume in enumerate(data):
            file[f"t00001/s{index:02}/0/cells"] = (volume + 1).view(np.int16)
    expected = np.moveaxis(data, 0, -1) + 1
    assert assert_reads(tmp_path / "a.h5", expected, time=1).spacing == (2, 0.5, 0.25)
    assert_reads(tmp_path / "a.h5/t00001", expected)


def test_step_along_time_is_interval(tmp_path):
    data = make_noise(5, 8, 9)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = data
        file["data"].attrs.update(axes="tyx", spacing=[20, 2, 3], units=["ms", "nm", "nm"])
    series = read_time_series(tmp_path / "a.h5")
    assert (series.interval, series.unit) == (20, "ms")
    assert (series[0].spacing, series[0].unit) == ((2, 3), "nm")


def test_plugin_filters_are_registered(tmp_path):
    data = make_noise(3, 32, 32) // 32
    filters = {"blosc": hdf5plugin.Blosc(), "zstd": hdf5plugin.Zstd(), "lz4": hdf5plugin.LZ4()}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, compression in filters.items():
            file.create_dataset(name, data=data, compression=compression)
    # This process has registered the filters already.
    code = (
        "import sys, skexpert.io as io; print([int(io.read_image(p).sum()) for p in sys.argv[1:]])"
    )
    command = [sys.executable, "-c", code, *(tmp_path / "a.h5" / name for name in filters)]
    assert json.loads(subprocess.check_output(command)) == [data.sum()] * 3


def test_unknown_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", (8, 9), "u1", compression=40_000, allow_unknown_filter=True)
    with pytest.raises(ImageReadError, match="HDF5 filter 40000"):
        read_image(tmp_path / "a.h5")
