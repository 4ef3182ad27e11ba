"""The decode cache avoids decoding wide chunks repeatedly."""

import pickle
import shutil
import tempfile
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from skexpert._core.lazy.dask_arrays import read_region
from skexpert._core.lazy.regions import make_full_region, split_region
from skexpert._core.runtime.threads import map_in_threads
from skexpert.io import _decode_cache, read_image
from skexpert.io._formats import tiff_pages

VOLUME = np.random.default_rng(0).integers(9, size=(5, 270, 300, 2), dtype=np.uint16)
REGIONS = split_region(make_full_region(VOLUME.shape[:3]), (3, 50, 64))


@pytest.fixture
def image_and_decode_counts(tmp_path, monkeypatch):
    """Return a lazy image of compressed sections, and how often each of its pages is decoded."""
    options = {"compression": "zlib", "rowsperstrip": 270, "metadata": {"axes": "ZCYX"}}
    tifffile.imwrite(tmp_path / "a.tif", VOLUME.transpose(0, 3, 1, 2), **options)
    counts, read_page = Counter(), tiff_pages._read_page

    def count_page_read(page, region, out):
        counts[page.offset] += 1
        read_page(page, region, out)

    monkeypatch.setattr(tiff_pages, "_read_page", count_page_read)
    monkeypatch.setattr(_decode_cache, "_BLOCK_SIZE", 2 * VOLUME[0].size)
    return read_image(tmp_path / "a.tif", lazy=True).data, counts


def assert_regions_match(data, n_threads=1):
    map_in_threads(
        lambda region: assert_array_equal(read_region(data, region), VOLUME[region]),
        REGIONS,
        n_threads,
    )


@pytest.mark.parametrize("n_threads", [1, 3])
def test_decode_cache_limits_repeated_decoding(image_and_decode_counts, n_threads):
    data, counts = image_and_decode_counts
    assert_regions_match(data, n_threads)
    assert len(counts) == 10
    assert max(counts.values()) <= 2 + 2 * n_threads
    assert_regions_match(pickle.loads(pickle.dumps(data)))


def test_decode_cache_is_unused_for_single_pass(image_and_decode_counts, monkeypatch):
    monkeypatch.delattr(tempfile, "TemporaryFile")
    assert_array_equal(read_region(image_and_decode_counts[0], REGIONS[7]), VOLUME[REGIONS[7]])
    assert_array_equal(image_and_decode_counts[0].compute(), VOLUME)


def test_decode_cache_respects_free_disk_space(image_and_decode_counts, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=VOLUME.nbytes))
    assert_regions_match(image_and_decode_counts[0])
    assert sorted(n > 20 for n in image_and_decode_counts[1].values()) == [False] * 4 + [True] * 6


def test_decode_cache_tolerates_missing_temporary_directory(
    image_and_decode_counts, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert_regions_match(image_and_decode_counts[0])
