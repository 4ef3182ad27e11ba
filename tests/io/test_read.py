"""`read_image` across formats: laziness, channel files and optional libraries."""

import sys

import dask.array as da
import numpy as np
import pytest
import tifffile
import zarr
from support.foreign_files import SUFFIXES, make_noise, save_without_metadata
from support.read_assertions import assert_reads

from skexpert import Image
from skexpert.io import read_image, read_labels, write_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shape", [(3, 8, 9), (4, 8, 9), (8, 9)])
def test_read_image_without_metadata_has_no_channels_or_spacing(tmp_path, suffix, shape):
    data = make_noise(*shape, dtype=np.uint16)
    if "ome" in suffix and data.ndim == 3:  # tifffile calls its sections channels
        assert_reads(save_without_metadata(tmp_path / f"a{suffix}", data), data, read_labels)
        with pytest.warns(UserWarning, match="read as sections"):
            assert_reads(tmp_path / f"a{suffix}", data, n_channels=1)
        return
    path = save_without_metadata(tmp_path / f"coupe sériée{suffix}", data.astype(">u2"))
    path = path.rename(path.with_name(path.name.upper()))
    for read in (read_image, read_labels):
        image = assert_reads(path, data, read)
        assert (image.channel_axis, image.spacing, image.unit, image.affine) == (None,) * 4


@pytest.mark.parametrize("name", ["a.tif", "a.npy", "a.zarr"])
def test_lazy_read_reaches_offsets_beyond_32_bits(tmp_path, name):
    shape, path = (70, 8192, 8192), tmp_path / name  # The files are sparse.
    if name == "a.tif":
        array = tifffile.memmap(path, shape=shape, dtype="u1", bigtiff=True)
    elif name == "a.npy":
        array = np.lib.format.open_memmap(path, "w+", "u1", shape)
    else:
        array = zarr.create_array(path, shape=shape, dtype="u1", chunks=(10, 1024, 1024))
    array[69, 8191, 8190] = 7
    del array
    labels = read_labels(path, lazy=True)
    assert labels.shape == shape
    assert labels[69, 8191, -3:].compute().tolist() == [0, 7, 0]


def test_read_image_is_lazy_above_size_threshold(tmp_path, monkeypatch):
    path = save_without_metadata(tmp_path / "a.tif", make_noise(5, 20, 20))
    assert isinstance(read_image(path).data, np.ndarray)
    assert isinstance(read_image(path, lazy=2000).data, np.ndarray)
    assert isinstance(read_image(path, lazy=1999).data, da.Array)
    monkeypatch.setattr("skexpert.io._source._get_total_memory", lambda: 1000)
    assert isinstance(read_image(path).data, da.Array)
    with pytest.raises(MemoryError, match="can be read lazily"):
        read_image(path, lazy=False)


def test_read_image_concatenates_channel_files(tmp_path):
    data = make_noise(4, 8, 9, 3, dtype=np.uint16)
    (tmp_path / "c").mkdir()
    write_image(tmp_path / "a.tif", Image(data[..., 0].astype(np.uint8), (9, 1, 1), "nm"))
    write_image(tmp_path / "b.zarr", data[..., 1])
    for z in range(4):
        write_image(tmp_path / f"c/{z}.png", data[z, ..., 2])
    paths = [tmp_path / name for name in ("a.tif", "b.zarr", "c")]
    assert assert_reads(paths, data, channels=True).spacing == (9, 1, 1)
    with pytest.raises(ValueError, match="channels=True"):
        read_image(paths[:2])
    with pytest.raises(ValueError, match="channels of an image have one shape"):
        read_image([paths[0], tmp_path / "c/0.png"], channels=True)


@pytest.mark.parametrize(
    ("suffix", "library"), [(".h5", "h5py"), (".nii", "nibabel"), (".zarr", "zarr")]
)
def test_missing_library_error_names_extra(tmp_path, monkeypatch, suffix, library):
    path = save_without_metadata(tmp_path / f"a{suffix}", make_noise(8, 9))
    monkeypatch.setitem(sys.modules, library, None)
    for action in (lambda: read_image(path), lambda: write_image(path, make_noise(8, 9))):
        with pytest.raises(ImportError, match=rf"needs {library}.*skexpert\[volumes\]"):
            action()
