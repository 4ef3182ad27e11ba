"""OME-Zarr, against its specification."""

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from support.foreign_files import (
    make_noise,
)
from support.read_assertions import assert_reads

from skexpert.io import read_image, write_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr_metadata_follows_specification(tmp_path, version):
    path, data = tmp_path / "a.ome.zarr", make_noise(1, 2, 6, 8, 10)
    axes = [{"name": "t", "type": "time"}, {"name": "stain", "type": "channel"}]
    units = {"z": "micrometer", "y": "nanometer", "x": "nanometer"}
    axes += [{"name": name, "type": "space", "unit": unit} for name, unit in units.items()]

    def make_level(name, step):
        scale = {"type": "scale", "scale": [9, 1, 0.025, step, step]}
        shift = {"type": "translation", "translation": [0, 0, 0.5, 6, 0]}
        return {"path": name, "coordinateTransformations": [scale, shift]}

    scales = {"axes": axes, "datasets": [make_level("s0", 2), make_level("s1", 4)]}
    scales["coordinateTransformations"] = [{"type": "scale", "scale": [1, 1, 2, 2, 2]}]
    metadata = {"ome": {"version": version, "multiscales": [scales]}}
    if version == "0.4":
        metadata = {"multiscales": [{"version": version, **scales}]}
    group = zarr.create_group(path, attributes=metadata, zarr_format=2 if version == "0.4" else 3)
    group.create_array("s0", data=data, chunks=(1, 1, 3, 8, 5))
    group.create_array("s1", data=data[..., ::2, ::2])
    image = assert_reads(path, np.moveaxis(data[0], 0, -1))
    assert (image.spacing, image.unit) == ((50, 4, 4), "nm")
    assert (image.affine @ [1, 2, 3, 1]).tolist() == [12, 20, 1050, 1]
    assert read_image(path).data.chunksize == (3, 8, 5, 1)
    assert read_image(path / "s1").spacing == (50, 8, 8)

    write_image(tmp_path / "b.zarr", image, ome_zarr_version=version)
    group = zarr.open_group(tmp_path / "b.zarr")
    assert_array_equal(group["0"], data[0])
    if version == "0.5":
        assert group["0"].metadata.dimension_names == tuple("czyx")
    else:
        assert (tmp_path / "b.zarr/0/1/0/0/0").is_file()
    ome = group.attrs["ome"] if version == "0.5" else group.attrs
    (written,) = ome["multiscales"]
    assert (ome if version == "0.5" else written)["version"] == version
    assert written["axes"] == [
        {"name": "c", "type": "channel"},
        *({"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"),
    ]
    assert written["datasets"][0]["coordinateTransformations"] == [
        {"type": "scale", "scale": [1, 50, 4, 4]},
        {"type": "translation", "translation": [0, 1000, 12, 0]},
    ]


@pytest.mark.parametrize("level_path", ["0", "a/b/s0", "./a/s0/"])
@pytest.mark.parametrize("custom_axis", [{"name": "lambda", "type": "spectrum"}, {"name": "angle"}])
@pytest.mark.parametrize("spatial_names", ["yx", "zyx", "ij"])
def test_ome_zarr_custom_axis_holds_channels(tmp_path, level_path, custom_axis, spatial_names):
    ndim = len(spatial_names)
    data = make_noise(6, *(5, 8, 9)[-ndim:])
    spacing = (2, 0.5, 0.25)[-ndim:]
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in spatial_names]
    scale = {"type": "scale", "scale": [10, *spacing]}
    datasets = [{"path": level_path, "coordinateTransformations": [scale]}]
    metadata = {"multiscales": [{"axes": [custom_axis, *axes], "datasets": datasets}]}
    group = zarr.create_group(tmp_path / "a.zarr", attributes=metadata, zarr_format=2)
    group.create_array(level_path.strip("./"), data=data)
    image = read_image(tmp_path / "a.zarr")
    assert_array_equal(image, np.moveaxis(data, 0, -1))
    assert image.spacing == spacing
