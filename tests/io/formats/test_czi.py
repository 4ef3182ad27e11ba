import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.microscope_files import write_czi
from support.read_assertions import assert_reads

from skexpert.io import list_series, read_image, read_time_series
from skexpert.io._formats import czi

METADATA = """
<Scaling><Items>
  <Distance Id="X"><Value>2e-7</Value></Distance><Distance Id="Y"><Value>3e-7</Value></Distance>
  <Distance Id="Z"><Value>1e-6</Value></Distance>
</Items></Scaling>
<Information><Image><Dimensions>
  <Channels><Channel Id="0" Name="DAPI"/><Channel Id="1" Name="EGFP"/></Channels>
  <S><Scenes><Scene Index="0" Name="A1"/><Scene Index="1" Name="B2"/></Scenes></S>
</Dimensions></Image></Information>
<Interval><TimeSpan><Value>30</Value></TimeSpan></Interval>
"""
PIXELS = np.random.default_rng(0).integers(1, 999, (2, 3, 4, 2, 8, 12), np.uint16)


def list_tiles(pixels, axes):
    indices = np.ndindex(pixels.shape[: len(axes)])
    return [(pixels[index], dict(zip(axes, index, strict=True))) for index in indices]


def test_czi_scenes_have_time_channels_and_calibration(tmp_path):
    path = tmp_path / "a.czi"
    write_czi(path, list_tiles(PIXELS, "STZC"), METADATA)
    assert [series.name for series in list_series(path)] == ["A1", "B2"]
    image = assert_reads(path, np.moveaxis(PIXELS[1, 2], 1, -1), series="B2", time=2)
    assert (image.spacing, image.unit) == ((1, 0.3, 0.2), "µm")
    assert image.channel_names == ("DAPI", "EGFP")
    frames = read_time_series(path, series=0)
    assert (len(frames), frames.interval, frames.unit) == (3, 30, "s")


def test_czi_views_are_series_and_missing_planes_are_zero(tmp_path):
    expected = PIXELS[0, :2, :, 0].copy()
    tiles = list_tiles(expected, "VZ")
    del tiles[5]
    write_czi(tmp_path / "a.czi", tiles)
    expected[1, 1] = 0
    assert assert_reads(tmp_path / "a.czi", expected[1], series="V1").spacing is None


def test_czi_color_is_rgb(tmp_path):
    rgb = np.random.default_rng(0).integers(0, 255, (6, 7, 3), np.uint8)
    write_czi(tmp_path / "a.czi", [(rgb[..., ::-1], {"C": 0})])
    assert_reads(tmp_path / "a.czi", rgb)


@pytest.mark.parametrize("level", [0, 1])
def test_czi_mosaic_is_assembled_in_any_region(level, tmp_path):
    mosaic = np.zeros((16, 36), np.uint16)
    tiles = []
    for index, (top, left) in enumerate([(0, 0), (8, 0), (8, 24)]):
        mosaic[top : top + 8, left : left + 12] = tile = PIXELS[0, 0, index, 0]
        starts = {"Y": top - 40, "X": left + 100, "C": 0}
        tiles += [(tile, starts | {"M": index}), (tile[::2, ::2], starts, 2)]
    write_czi(tmp_path / "a.czi", tiles, METADATA)
    expected = mosaic[:: 2**level, :: 2**level]
    image = assert_reads(tmp_path / "a.czi", expected, level=level)
    assert image.spacing == pytest.approx(np.multiply((0.3, 0.2), 2**level))
    data = czi.list_series(tmp_path / "a.czi")[0].read_level(level).open_pixels()
    for region in (np.s_[3:7, 5:15], np.s_[:3, 13:17]):
        assert_array_equal(data[0, *region, 0], expected[region])


def test_czi_that_was_replaced_is_read_again(tmp_path):
    for plane in (PIXELS[0, 0, 0, 0], PIXELS[0, 0, 0, 1, :5]):
        write_czi(tmp_path / "a.czi", [(plane, {"C": 0})])
        assert_array_equal(read_image(tmp_path / "a.czi"), plane)
