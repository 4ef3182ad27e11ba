import numpy as np
import PIL.Image
import pytest
from support.read_assertions import assert_reads

RGB = np.random.default_rng(0).integers(0, 255, (6, 7, 3), np.uint8)


@pytest.mark.parametrize(("mode", "read_mode"), [("L", "L"), ("RGB", "RGB"), ("P", "RGB")])
def test_bmp_reads_as_displayed(mode, read_mode, tmp_path):
    image = PIL.Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "a.bmp")
    assert assert_reads(tmp_path / "a.bmp", np.array(image.convert(read_mode))).spacing is None
