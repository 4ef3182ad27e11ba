"""NPY, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.foreign_files import (
    make_noise,
)
from support.read_assertions import assert_reads

from skexpert import Image
from skexpert.io import read_image, write_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_npy_matches_numpy(tmp_path):
    path, data = tmp_path / "a.npy", make_noise(5, 8, 9)
    np.save(path, np.asfortranarray(data))
    assert_reads(path, data)
    write_image(path, Image(data, (5, 1, 1), "nm"))
    for mode in (None, "r"):
        assert_array_equal(np.load(path, mmap_mode=mode), data)
    np.save(path, np.array([[{}, {}]] * 2))
    with pytest.raises(ValueError, match="holds object"):
        read_image(path)
