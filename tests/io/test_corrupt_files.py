"""Truncated files and implausible headers."""

import gzip
import struct
import zlib

import h5py
import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from support.foreign_files import (
    make_noise,
)

from skexpert import Image
from skexpert.io import read_image, write_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".h5", ".npy", ".jpg"])
@pytest.mark.parametrize("lazy", [False, True])
def test_truncated_file_is_rejected_or_complete(tmp_path, suffix, lazy):
    path = tmp_path / f"cut{suffix}"
    write_image(
        path, make_noise(20, 18) if suffix == ".jpg" else Image(make_noise(5, 20, 18), 2, "mm")
    )
    content, expected = path.read_bytes(), read_image(path)
    for length in [*range(0, len(content), len(content) // 15), len(content) - 5]:
        path.write_bytes(content[:length])
        try:
            image = read_image(path, lazy=lazy)
        except ValueError as error:
            assert f"cut{suffix}" in str(error)  # noqa: PT017
        else:
            assert_array_equal(image, expected, err_msg=f"cut at {length}")
            assert image.spacing == expected.spacing


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("max_value", [2, 256])
def test_corrupt_zarr_is_rejected(tmp_path, version, max_value):
    path = tmp_path / "cut.zarr"
    data = np.random.default_rng(0).integers(0, max_value, (5, 40, 40), np.uint8)
    write_image(path, data, ome_zarr_version=version)
    chunk = path / ("0/0/0/0" if version == "0.4" else "0/c/0/0/0")
    content = chunk.read_bytes()
    for length in (0, 20, len(content) // 2, len(content) - 1):
        chunk.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"Cannot read .*cut\.zarr"):
            np.asarray(read_image(path))
    (path / (".zgroup" if version == "0.4" else "zarr.json")).unlink()
    with pytest.raises(ValueError, match="incomplete or is not a Zarr store"):
        read_image(path)


def test_implausible_header_size_is_rejected(tmp_path):
    shape = (30_000,) * 3
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_offset(352)
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(100))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    with (tmp_path / "a.npy").open("wb") as file:
        npy_header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, npy_header)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", shape, "u1", chunks=True)
    zarr.create_array(tmp_path / "a.zarr", shape=shape, dtype="u1")
    write_image(tmp_path / "a.jpg", make_noise(8, 8))
    jpeg = (tmp_path / "a.jpg").read_bytes()
    offset = jpeg.index(b"\xff\xc0") + 5
    (tmp_path / "a.jpg").write_bytes(
        jpeg[:offset] + struct.pack(">HH", 60_000, 60_000) + jpeg[offset + 4 :]
    )
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"header claims|jpg: Image size .* exceeds limit"):
            read_image(path)


@pytest.mark.parametrize("shape", [(40, 40), (40, 40, 3)])
def test_truncated_png_is_rejected(tmp_path, shape):
    content = imagecodecs.png_encode(make_noise(*shape))
    for length in (0, 20, len(content) // 2):
        (tmp_path / "cut.png").write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"Cannot read .*cut\.png"):
            read_image(tmp_path / "cut.png")


def test_implausible_png_or_tiff_size_is_rejected(tmp_path):
    png = bytearray(imagecodecs.png_encode(make_noise(4, 4)))
    png[16:24] = struct.pack(">II", 10**6, 10**6)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    tifffile.imwrite(tmp_path / "a.tif", make_noise(4, 4), metadata=None, compression="zlib")
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+b") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(10**6)
    for name in ("a.png", "a.tif"):
        with pytest.raises(ValueError, match="header claims"):
            read_image(tmp_path / name)
