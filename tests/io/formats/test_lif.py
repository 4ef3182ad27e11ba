import numpy as np
import pytest
from support.microscope_files import write_lif
from support.read_assertions import assert_reads

from skexpert.io import list_series, read_image, read_time_series

PIXELS = np.random.default_rng(0).integers(1, 999, (3, 4, 2, 8, 12), np.uint16)
STEPS = {"X": (2e-7, "m"), "Y": (3e-7, "m"), "Z": (-1e-6, "m"), "T": (2.5, "s")}


@pytest.fixture
def path(tmp_path):
    images = {
        "movie": (PIXELS, "TZCYX", STEPS, ["Leica/DAPI", "Cy3"]),
        "scan": (PIXELS[0, :2, 0].copy(), "MYX", {}, [""]),
        "side": (PIXELS[1, 0, 0], "ZX", STEPS, [""]),
        "line": (PIXELS[1, 0, 1], "TX", STEPS, [""]),
    }
    write_lif(tmp_path / "a.lif", images)
    return tmp_path / "a.lif"


def test_lif_image_has_time_channels_and_calibration(path):
    image = assert_reads(path, np.moveaxis(PIXELS[2], 1, -1), series="movie", time=2)
    assert (image.spacing, image.unit) == ((1, 0.3, 0.2), "µm")
    assert image.channel_names == ("DAPI", "Cy3")
    frames = read_time_series(path, series=0)
    assert (len(frames), frames.interval, frames.unit) == (3, 2.5, "s")


def test_lif_tiles_and_xz_scans_are_series(path):
    assert [series.name for series in list_series(path)] == ["movie", "scan M0", "scan M1", "side"]
    assert assert_reads(path, PIXELS[0, 1, 0], series="scan M1").spacing is None
    assert assert_reads(path, PIXELS[1, 0, 0], series="side").spacing == (1, 0.2)
    with pytest.raises(ValueError, match="'line' is a FLIM histogram or a line scan"):
        read_image(path, series="line")
