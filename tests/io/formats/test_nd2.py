import numpy as np
import pytest
from support.microscope_files import write_nd2
from support.read_assertions import assert_reads

from skexpert.io import list_series, read_time_series

PIXELS = np.random.default_rng(0).integers(1, 999, (3, 2, 4, 8, 12, 2), np.uint16)
LOOPS = [
    (1, {"uiCount": 3, "dStart": 0.0, "dPeriod": 500.0, "dDuration": 0.0}),
    (2, {"Points": [{"dPosName": "left"}, {"dPosName": ""}]}),
    (4, {"uiCount": 4, "dZStep": 1.5}),
]


@pytest.mark.parametrize(("frame_count", "time_count"), [(24, 3), (19, 2)])
def test_nd2_positions_have_complete_time_points(frame_count, time_count, tmp_path):
    path = tmp_path / "a.nd2"
    write_nd2(path, PIXELS.reshape(-1, 8, 12, 2)[:frame_count], LOOPS, ["DAPI", "FITC"], 0.25)
    assert [series.name for series in list_series(path)] == ["left", "P1"]
    image = assert_reads(path, PIXELS[1, 1], series=1, time=1)
    assert (image.spacing, image.unit) == ((1.5, 0.25, 0.25), "µm")
    assert image.channel_names == ("DAPI", "FITC")
    frames = read_time_series(path, series="left")
    assert (len(frames), frames.interval, frames.unit) == (time_count, 0.5, "s")


def test_nd2_color_snapshot_is_uncalibrated_rgb(tmp_path):
    rgb = np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8)
    write_nd2(tmp_path / "a.nd2", rgb[np.newaxis, ..., ::-1], [], ["Brightfield"], None)
    assert assert_reads(tmp_path / "a.nd2", rgb).spacing is None
