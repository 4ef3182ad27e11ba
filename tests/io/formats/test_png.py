"""PNG, against Pillow and libpng."""

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from numpy.testing import assert_array_equal
from support.foreign_files import (
    make_noise,
)

from skexpert import Image
from skexpert.io import read_image, write_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("shape", [(8, 9), (8, 9, 3)])
def test_png_keeps_16_bit_depth(tmp_path, shape):
    data = make_noise(*shape, dtype=np.uint16) * 301
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(data))
    assert_array_equal(read_image(tmp_path / "a.png"), data, strict=True)


def test_written_png_matches_pillow(tmp_path):
    data = np.arange(60).reshape(4, 5, 3)
    write_image(tmp_path / "a.png", data, channel_axis=-1)
    assert_array_equal(PIL.Image.open(tmp_path / "a.png"), data)
    with pytest.warns(UserWarning, match="loses its spacing"):
        write_image(tmp_path / "a.png", Image(1000 * data[..., 0], 2))
    assert_array_equal(PIL.Image.open(tmp_path / "a.png"), 1000 * data[..., 0])
    for invalid in (data, data[0] / 2, -data[0], Image(data[..., :2], channel_axis=-1)):
        with pytest.raises(ValueError, match=r"PNG cannot hold .* Use \.tif"):
            write_image(tmp_path / "a.png", invalid)
