"""`write_image` and `write_labels` across formats."""

import dask.array as da
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from support.foreign_files import (
    SUFFIXES,
    make_noise,
    save_without_metadata,
)
from support.read_assertions import assert_reads

from skexpert import Image
from skexpert.io import read_image, read_labels, write_image, write_labels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("shape", "channels"), [((9, 11), ()), ((9, 11), (3,)), ((3, 9, 4), (2,))])
@pytest.mark.parametrize("lazy", [False, True])
def test_write_image_round_trips_values_and_spacing(
    tmp_path, small_chunks, suffix, shape, channels, lazy
):
    data, path = make_noise(*shape, *channels, dtype=np.float32), tmp_path / f"a{suffix}"
    spacing = (50, 4.1, 1 / 3)[-len(shape) :]
    stored = da.from_array(data, chunks=((2, shape[0] - 2), 4, 3, 1)[: data.ndim]) if lazy else data
    write_image(path, Image(stored, spacing, "µm", -1 if channels else None))
    image = assert_reads(path, data)
    assert (image.unit, image.channel_axis) == ("µm", -1 if channels else None)
    assert_allclose(image.spacing, spacing, rtol=1e-5)
    write_image(path, Image(stored, channel_axis=image.channel_axis))
    assert read_image(path).spacing is None
    assert [entry.name for entry in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_labels_preserves_values_in_every_format(tmp_path, small_chunks, suffix):
    mask, path = make_noise(5, 12, 13) > 60, tmp_path / f"a{suffix}"
    for stored, dtype in [
        (mask, np.uint8),
        (mask * np.uint8(255), np.uint8),
        (np.where(mask, 2.0, 7.0), np.uint8),
        (np.where(mask, -1.0, 70_000.0), np.int32),
    ]:
        if not (stored.dtype == bool and "ome" in suffix):
            assert_reads(save_without_metadata(path, stored), stored.astype(dtype), read_labels)
        write_labels(path, da.from_array(stored, chunks=(2, 12, 7)))
        assert_array_equal(read_labels(path), stored.astype(dtype), strict=True)
    with pytest.raises(ValueError, match="fractions"):
        write_labels(path, da.from_array(mask / 2))
    with pytest.raises(ValueError, match=r"a\..*fractions"):
        read_labels(save_without_metadata(path, mask / 2), lazy=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_labels_preserves_large_object_ids(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    for max_value in (2**16, 2**32 - 1, 2**53 + 1):
        labels = np.array([[0, 1, max_value], [max_value - 1, 2, 3]], np.uint64)
        if max_value > 2**32 and "tif" in suffix:
            with pytest.raises(ValueError, match="more than 32 bits"):
                write_labels(path, labels)
        else:
            write_labels(path, labels)
            assert np.asarray(read_labels(path)).tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([0, 255], ["a.png", "a.tif"]),
        ([2, 7, 300], ["a.png", "a.tif"]),
        ([-1, 70000], ["a.tif"]),
        ([0, 0x1010101], ["a.tif"]),
        ([0, 255, 0x10000FF], ["a.png", "a.tif"]),
        ([0, 0x1000000, 0x1FF0000], ["a.png", "a.tif"]),
    ],
)
def test_write_labels_round_trips_colors(tmp_path, values, names):
    labels = np.resize(values, (5, 6))
    for name in names:
        write_labels(tmp_path / name, labels)
        assert_array_equal(read_labels(tmp_path / name), labels)


def test_write_labels_decodes_colors(tmp_path):
    write_labels(tmp_path / "a.png", np.array([[0, 0x1FF8000]]))
    assert np.array(PIL.Image.open(tmp_path / "a.png")).tolist() == [[[0, 0, 0], [255, 128, 0]]]


def test_failed_write_keeps_previous_file(tmp_path, monkeypatch):
    def fill_the_disk(path, *args, **kwargs):
        path.write_bytes(b"II*")
        raise OSError("No space left on device")

    write_image(tmp_path / "a.tif", np.eye(3))
    monkeypatch.setattr(tifffile, "imwrite", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        write_image(tmp_path / "a.tif", np.zeros((3, 3)))
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]
    assert_array_equal(read_image(tmp_path / "a.tif"), np.eye(3))
