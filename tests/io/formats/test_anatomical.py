"""NRRD and MetaImage files, against the NIfTI files that ITK writes of the same images."""

import nrrd
import numpy as np
import pytest
import SimpleITK
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation
from support.read_assertions import assert_reads

from skexpert.io import choose_result_suffix, fingerprint, read_image, read_time_series

PIXELS = np.random.default_rng(0).integers(-99, 999, (2, 4, 6, 7), np.int16)
all_suffixes = pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])


def make_volume(pixels):
    volume = SimpleITK.GetImageFromArray(pixels, isVector=pixels.ndim == 4)
    volume.SetSpacing((0.5, 0.6, 0.7))
    volume.SetOrigin((10, -20, 30))
    volume.SetDirection(Rotation.from_euler("zx", (100, 80), degrees=True).as_matrix().ravel())
    return volume


@all_suffixes
@pytest.mark.parametrize(("compress", "channel_count"), [(False, 1), (True, 1), (False, 2)])
def test_volume_reads_as_its_nifti(suffix, compress, channel_count, tmp_path):
    path = tmp_path / f"a{suffix}"
    volume = make_volume(np.moveaxis(PIXELS[:channel_count], 0, -1).squeeze())
    SimpleITK.WriteImage(volume, path, compress)
    SimpleITK.WriteImage(volume, tmp_path / "a.nii")
    expected = read_image(tmp_path / "a.nii")
    image = assert_reads(path, expected.data)
    assert_allclose(image.affine, expected.affine, atol=1e-5)
    assert (image.spacing, image.unit) == (expected.spacing, "mm")
    assert choose_result_suffix(path) == ".nii.gz"


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_plane_keeps_its_orientation(suffix, tmp_path):
    plane = SimpleITK.GetImageFromArray(PIXELS[0, 0])
    plane.SetSpacing((0.5, 0.25))
    SimpleITK.WriteImage(plane, tmp_path / f"a{suffix}")
    assert assert_reads(tmp_path / f"a{suffix}", PIXELS[0, 0]).spacing == (0.25, 0.5)
    assert choose_result_suffix(tmp_path / f"a{suffix}") == ".tif"


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_fourth_axis_is_time(suffix, tmp_path):
    volumes = [make_volume(pixels) for pixels in PIXELS]
    SimpleITK.WriteImage(SimpleITK.JoinSeries(volumes, 0, 2.5), tmp_path / f"a{suffix}")
    SimpleITK.WriteImage(volumes[1], tmp_path / "a.nii")
    expected = read_image(tmp_path / "a.nii")
    image = assert_reads(tmp_path / f"a{suffix}", expected.data, time=1)
    assert_allclose(image.affine, expected.affine, atol=1e-5)
    assert read_time_series(tmp_path / f"a{suffix}").interval == 2.5


def test_nrrd_without_space_has_spacing_and_units(tmp_path):
    header = {"spacings": [0.2, 0.3, 1, 5], "units": ["microns"] * 3 + ["s"]}
    header["kinds"] = ["space"] * 3 + ["time"]
    nrrd.write(str(tmp_path / "a.nrrd"), PIXELS, header, index_order="C")
    image = assert_reads(tmp_path / "a.nrrd", PIXELS[1], time=1)
    assert (image.spacing, image.unit, image.affine) == ((1, 0.3, 0.2), "µm", None)
    frames = read_time_series(tmp_path / "a.nrrd")
    assert (frames.interval, frames.unit) == (5, "s")


def test_nrrd_in_ras_space_is_not_flipped(tmp_path):
    header = {"space": "right-anterior-superior", "space directions": np.eye(3)}
    nrrd.write(str(tmp_path / "a.nrrd"), PIXELS[0], header, index_order="C")
    assert assert_reads(tmp_path / "a.nrrd", PIXELS[0]).spacing == (1, 1, 1)


@pytest.mark.parametrize("suffix", [".nhdr", ".mhd"])
def test_fingerprint_covers_detached_pixels(suffix, tmp_path):
    SimpleITK.WriteImage(make_volume(PIXELS[0]), tmp_path / f"a{suffix}")
    key = fingerprint(tmp_path / f"a{suffix}")
    (tmp_path / "a.raw").write_bytes(bytes(7))
    assert fingerprint(tmp_path / f"a{suffix}") != key
