"""OME-Zarr 0.6, plates, collections, rectilinear chunks, and written pyramids."""

import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from skimage.measure import block_reduce
from support.foreign_files import make_noise
from support.read_assertions import assert_reads

from skexpert import Image
from skexpert.io import list_series, read_image, read_time_series, write_image, write_labels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_version_06_uses_intrinsic_coordinate_system(tmp_path):
    data = make_noise(3, 8, 10)
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    datasets = []
    for level in (0, 1):
        group.create_array(f"s{level}", data=data[:, :: level + 1, :: level + 1])
        members = [
            {"type": "scale", "scale": [5, level + 1, 2 * level + 2]},
            {"type": "translation", "translation": [0, 7, 9]},
        ]
        ends = {"input": {"path": f"s{level}"}, "output": {"name": "physical"}}
        sequence = {"type": "sequence", "transformations": members, **ends}
        datasets.append({"path": f"s{level}", "coordinateTransformations": [sequence]})
    systems = [
        {
            "name": name,
            "axes": [
                {"name": "t", "type": "time", "unit": "minute"},
                *({"name": axis, "type": "space", "unit": unit} for axis in "yx"),
            ],
        }
        for name, unit in [("atlas", "millimeter"), ("physical", "nanometer")]
    ]
    ends = {"input": {"name": "physical"}, "output": {"name": "atlas"}}
    multiscale = {
        "coordinateSystems": systems,
        "datasets": datasets,
        "coordinateTransformations": [{"type": "scale", "scale": [1, 99, 99], **ends}],
    }
    group.attrs["ome"] = {"version": "0.6", "multiscales": [multiscale]}
    image = assert_reads(tmp_path / "a.zarr", data[2, ::2, ::2], time=2, level=1)
    assert (image.spacing, image.unit, image.affine[:2, -1].tolist()) == ((2, 4), "nm", [9, 7])
    series = read_time_series(tmp_path / "a.zarr")
    assert (series.interval, series.unit, series[0].spacing) == (5, "min", (1, 2))


def test_plate_fields_and_collection_images_are_series(tmp_path):
    data = make_noise(3, 8, 9)
    plate = zarr.open_group(tmp_path / "plate.zarr", mode="w", zarr_format=2)
    plate.attrs["plate"] = {"wells": [{"path": "A/1"}, {"path": "B/2"}]}
    plate.create_group("A/1").attrs["well"] = {"images": [{"path": "0"}, {"path": "1"}]}
    plate.create_group("B/2").attrs["well"] = {"images": [{"path": "0"}]}
    collection = zarr.open_group(tmp_path / "all.zarr", mode="w", zarr_format=2)
    collection.attrs["bioformats2raw.layout"] = 3
    for index, field in enumerate(["A/1/0", "A/1/1", "B/2/0"]):
        write_image(tmp_path / "a.zarr", data[index])
        (tmp_path / "a.zarr").copy(tmp_path / "plate.zarr" / field)
        (tmp_path / "a.zarr").rename(tmp_path / "all.zarr" / str(index))
    assert [item.name for item in list_series(tmp_path / "plate.zarr")] == [
        "A/1/0",
        "A/1/1",
        "B/2/0",
    ]
    assert_array_equal(read_image(tmp_path / "plate.zarr", series="B/2/0"), data[2])
    assert_array_equal(read_image(tmp_path / "all.zarr", series=1), data[1])


def test_rectilinear_chunks_are_read_without_configuration(tmp_path):
    data = make_noise(6, 32, 40)
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array(tmp_path / "a.zarr", data=data, chunks=[[2, 4], [32], [10, 30]])
    assert_reads(tmp_path / "a.zarr", data)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("lazy", [False, True])
def test_large_output_has_pyramid(tmp_path, monkeypatch, version, lazy):
    monkeypatch.setattr("skexpert.io._formats.zarr_pyramid._MAX_LEVEL_PIXELS", 500)
    monkeypatch.setattr("skexpert.io._formats.zarr_pyramid._MAX_LEVEL_LENGTH", 4)
    data = make_noise(6, 24, 27)
    image = Image(da.from_array(data, (3, 8, 9)) if lazy else data, (2, 1, 1), "nm")
    write_labels(tmp_path / "labels.zarr", image, ome_zarr_version=version)
    write_image(tmp_path / "image.zarr", image, ome_zarr_version=version)
    labels = zarr.open_group(tmp_path / "labels.zarr", mode="r")
    ome = labels.attrs.get("ome", labels.attrs)
    assert "image-label" in ome
    scales = [
        item["coordinateTransformations"][0]["scale"] for item in ome["multiscales"][0]["datasets"]
    ]
    assert scales == [[2, 1, 1], [2, 2, 2], [4, 4, 4]]
    assert_array_equal(labels["2"], data[::2, ::4, ::4])
    assert "image-label" not in str(
        zarr.open_group(tmp_path / "image.zarr", mode="r").attrs.asdict()
    )
    level = read_image(tmp_path / "image.zarr", level=1)
    assert_allclose(
        level, block_reduce(data.astype(float), (1, 2, 2), np.nanmean, np.nan), atol=0.5
    )
    assert level.affine[:3, 3].tolist() == [0.5, 0.5, 0]
