"""Comparing a file's pixels, read in memory and lazily, with an expected array."""

import pickle

import dask.array as da
import numpy as np
from numpy.testing import assert_array_equal

from skexpert.io import read_image


def assert_reads(path, expected, read=read_image, **options):
    """Compare the in-memory image, and regions of a pickled lazy one; return the former."""
    image = read(path, lazy=False, **options)
    assert_array_equal(image.data, expected, strict=True)
    lazy_image = read(path, lazy=True, **options)
    assert isinstance(lazy_image.data, da.Array)
    assert (lazy_image.spacing, lazy_image.channel_axis) == (image.spacing, image.channel_axis)
    assert lazy_image.channel_names == image.channel_names
    data = pickle.loads(pickle.dumps(lazy_image.data))
    for region in (np.s_[:], np.s_[1:, 2::3], np.s_[-1, :0:-2]):
        assert_array_equal(data[region].compute(scheduler="sync"), expected[region], strict=True)
    return image
