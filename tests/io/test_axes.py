"""Axis order and orientation tags."""

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.foreign_files import (
    make_noise,
    save_without_axes,
    save_without_metadata,
)
from support.read_assertions import assert_reads

from skexpert import Image
from skexpert.io import read_image, read_labels, write_image, write_labels
from skexpert.io._exceptions import ImageReadError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("suffix", [".npy", ".h5", ".zarr"])
def test_unnamed_axes_are_inferred_or_rejected(tmp_path, suffix):
    path, rgb, stacks = tmp_path / f"a{suffix}", make_noise(8, 9, 3), make_noise(2, 5, 8, 9)
    for n_channels in (None, 1):
        with pytest.raises(ValueError, match="'YXC' if the last holds channels"):
            read_image(save_without_metadata(path, rgb), n_channels=n_channels)
    assert read_image(path, axes="YXC").channel_axis == -1
    assert read_image(path, n_channels=3).channel_axis == -1
    assert read_image(path, axes="ZYX").channel_axis is None
    assert_reads(
        save_without_metadata(path, make_noise(8, 9, 4)), make_noise(8, 9, 4)[..., :3], axes="YXS"
    )
    assert_reads(save_without_metadata(path, rgb[..., [0, 0, 0]]), rgb[..., 0], axes="YXS")
    red = np.uint8([[[0, 0, 0], [255, 0, 0]]] * 2)
    assert_reads(
        save_without_metadata(path, red), np.int32([[0, 0x1FF0000]] * 2), read_labels, axes="YXS"
    )
    with pytest.raises(ValueError, match="Give its axes"):
        read_image(save_without_metadata(path, stacks))
    assert_reads(path, np.moveaxis(stacks, 0, -1), axes="czyx")
    assert_reads(path, np.moveaxis(stacks, 0, -1), n_channels=2)
    assert_reads(save_without_metadata(path, make_noise(1, 5, 8, 9, 2)), make_noise(5, 8, 9, 2))
    for invalid in (np.arange(5), np.ones((4, 4), complex)):
        with pytest.raises(ValueError, match=r"Cannot read .*a\."):
            read_image(save_without_metadata(path, invalid))


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("YXS", {"photometric": "rgb"}),
        ("SYX", {"photometric": "rgb", "planarconfig": "separate"}),
        ("ZYXS", {"photometric": "rgb", "imagej": True}),
        ("CYX", {"ome": True}),
        ("ZCYX", {"imagej": True}),
        ("CZYX", {"ome": True}),
    ],
)
def test_channel_axis_is_moved_last(tmp_path, axes, options):
    data = make_noise(*({"Z": 5, "Y": 8, "X": 9}.get(letter, 3) for letter in axes))
    tifffile.imwrite(tmp_path / "a.tif", data, metadata={"axes": axes}, **options)
    image = read_image(tmp_path / "a.tif")
    assert image.channel_axis == -1
    assert_array_equal(image, np.moveaxis(data, axes.replace("S", "C").index("C"), -1))


@pytest.mark.parametrize(
    ("n", "options"), [(3, {"photometric": "rgb"}), (4, {"photometric": "rgb"})]
)
def test_inferred_color_planes_follow_expected_channels(tmp_path, n, options):
    data, path = make_noise(n, 8, 9), tmp_path / "a.tif"
    save_without_axes(path, data, planarconfig="separate", **options)
    assert_array_equal(read_labels(path), data)
    assert_array_equal(read_image(path, axes="ZYX"), data)
    assert_array_equal(read_image(path, n_channels=n), np.moveaxis(data, 0, -1))
    with pytest.warns(UserWarning, match="read as sections"):
        assert_array_equal(read_image(path, n_channels=1), data)
    with pytest.warns(UserWarning, match="read as channels"):
        assert_array_equal(read_image(path), np.moveaxis(data, 0, -1))


def test_axes_parameter_names_missing_axes(tmp_path):
    data, path = make_noise(6, 8, 9, 2), tmp_path / "a.tif"
    tifffile.imwrite(path, data)
    with pytest.raises(ValueError, match="give its axes"):
        read_image(path)
    with pytest.raises(ValueError, match="must name each axis"):
        read_image(path, axes="ZYX")
    image = read_image(path, axes="zyxc")
    assert image.channel_axis == -1
    assert_array_equal(image, data)
    tifffile.imwrite(path, data[..., 0], imagej=True)
    assert_array_equal(read_labels(path), data[..., 0])


@pytest.mark.parametrize("mode", ["grayscale", "composite"])
def test_labels_are_sections_in_tifffile_default_modes(tmp_path, mode):
    data, path = make_noise(6, 8, 9), tmp_path / "a.tif"
    tifffile.imwrite(path, data, imagej=True, metadata={"mode": mode})
    assert_array_equal(read_labels(path), data)
    write_image(path, Image(data, channel_axis=-1))
    with pytest.raises(ValueError, match="9 channels"):
        read_labels(path)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_tag_matches_pillow(tmp_path, suffix, orientation):
    path = tmp_path / f"a{suffix}"
    exif = PIL.Image.Exif()
    exif[274] = orientation
    PIL.Image.fromarray(make_noise(8, 11, 3)).save(path, exif=exif)
    with path.open("rb") as file:
        expected = np.array(PIL.ImageOps.exif_transpose(PIL.Image.open(file)))
    assert expected.shape[:2] == ((11, 8) if orientation > 4 else (8, 11))
    image = assert_reads(path, expected)
    assert read_image(path, reorient=False).shape == (8, 11, 3)
    write_labels(tmp_path / "result.png", image.result(image[..., 0]))
    displayed = PIL.ImageOps.exif_transpose(PIL.Image.open(tmp_path / "result.png"))
    assert_array_equal(displayed, expected[..., 0])


def test_orientation_tag_rotates_stack_and_pixel_size(tmp_path):
    path = tmp_path / "a.tif"
    data = make_noise(5, 8, 11)
    options = {"metadata": {"axes": "ZYX", "unit": "nm", "spacing": 9}, "resolution": (2, 4)}
    tifffile.imwrite(path, data, imagej=True, extratags=[(274, "H", 1, 6, False)], **options)
    labels = assert_reads(path, np.rot90(data, -1, (1, 2)), read_labels)
    assert labels.spacing == (9, 0.5, 0.25)


def test_pages_with_different_orientations_are_rejected(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for orientation in (1, 3):
            writer.write(make_noise(8, 9), metadata=None, extratags=[(274, "H", 1, orientation)])
    with pytest.raises(ImageReadError, match="differ in orientation"):
        read_image(tmp_path / "a.tif")
