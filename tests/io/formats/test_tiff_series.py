"""Separate images, thumbnails, stage positions and pyramid levels in TIFF files."""

import pytest
import tifffile
from support.foreign_files import make_noise
from support.read_assertions import assert_reads

from skexpert.io import list_series, read_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_each_ome_series_has_its_calibration(tmp_path):
    path = tmp_path / "a.ome.tif"
    arrays = [make_noise(8, 9), make_noise(4, 4), make_noise(10, 12)]
    with tifffile.TiffWriter(path) as writer:
        for data, name, size in zip(arrays, ["A1", "macro image", "B2"], [1, 2, 3], strict=True):
            writer.write(
                data, metadata={"Name": name, "PhysicalSizeX": size, "PhysicalSizeY": size}
            )
    assert [(item.index, item.name) for item in list_series(path)] == [(0, "A1"), (2, "B2")]
    assert assert_reads(path, arrays[2], series="B2").spacing == (3, 3)
    assert assert_reads(path, arrays[1], series=1).spacing == (2, 2)
    with pytest.raises(ValueError, match=r"2 separate images .* select one with series"):
        read_image(path)
    with pytest.raises(ValueError, match="'C3', which matches 0"):
        read_image(path, series="C3")


def test_slide_is_read_at_any_level_without_thumbnail(tmp_path):
    path = tmp_path / "a.ome.tif"
    slide = make_noise(65, 99, 3)
    with tifffile.TiffWriter(path) as writer:
        metadata = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5}
        writer.write(slide, tile=(16, 16), subifds=1, metadata=metadata)
        writer.write(slide[::2, ::2], tile=(16, 16), subfiletype=1)
        writer.write(slide[::8, ::8], metadata={"Name": "thumbnail"})
    assert assert_reads(path, slide).spacing == (0.5, 0.25)
    assert assert_reads(path, slide[::2, ::2], level=1).spacing == (1, 0.5)
    with pytest.raises(ValueError, match="only 2 resolution level"):
        read_image(path, level=2)


def test_stage_positions_are_series(tmp_path):
    data = make_noise(2, 5, 8, 9)
    tifffile.imwrite(tmp_path / "a.tif", data, metadata={"axes": "TRYX"})
    assert [item.axes for item in list_series(tmp_path / "a.tif")] == ["TYX"] * 5
    assert_reads(tmp_path / "a.tif", data[1, 3], series=3, time=1)
