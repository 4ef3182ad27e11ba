"""JPEG, against Pillow."""

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from numpy.testing import assert_allclose
from support.read_assertions import assert_reads

from skexpert.io import read_image, read_labels, write_image, write_labels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_jpeg_matches_pillow_and_rejects_labels(tmp_path):
    path, ramp = tmp_path / "a.JPG", np.add.outer(range(16), range(24)).astype(np.uint8) * 5
    PIL.Image.fromarray(ramp).convert("RGB").save(path)
    assert_reads(path, np.array(PIL.Image.open(path))[..., 0])
    with pytest.raises(ValueError, match="save the labels as PNG"):
        read_labels(path)
    with pytest.raises(ValueError, match="would blur"):
        write_labels(path, ramp)
    color = np.dstack([ramp, ramp // 2, 255 - ramp])
    write_image(path, color, channel_axis=-1)
    assert_allclose(np.array(PIL.Image.open(path), int), color, atol=3)
    PIL.Image.fromarray(color).convert("CMYK").save(path, quality=100)
    assert_allclose(read_image(path).astype(int), color, atol=3)
