"""Alpha, palettes and color labels."""

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.foreign_files import (
    make_noise,
    save_palette_image,
    save_without_axes,
)
from support.read_assertions import assert_reads

from skexpert.io import read_image, read_labels, write_labels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_lazy_color_interpretation_matches_in_memory(tmp_path, small_chunks):
    path, rgba = tmp_path / "a.tif", make_noise(6, 20, 9, 1).repeat(4, axis=-1)
    rgba[..., 3] = 255

    def save_rgba():
        tifffile.imwrite(path, rgba, photometric="rgb", metadata={"axes": "ZYXS"})

    save_rgba()
    assert_reads(path, rgba[..., 0])
    assert_reads(path, rgba[..., 0], read_labels)
    # Only the last chunk shows that there is color, and that black is paint on a layer.
    rgba[0, 0, 0], rgba[5, 19, 7], rgba[5, 19, 8] = (0, 0, 0, 255), (255, 0, 0, 255), (9, 9, 9, 0)
    save_rgba()
    assert_reads(path, rgba[..., :3])
    labels = rgba[..., 0].astype(np.int32)
    labels[0, 0, 0], labels[5, 19, 7:] = 0x1000000, (0x1FF0000, 0)
    assert_reads(path, labels, read_labels)
    for name in ("b.tif", "b.zarr"):
        write_labels(tmp_path / name, read_labels(path, lazy=True))
        assert_array_equal(read_labels(tmp_path / name), labels)
    assert tifffile.imread(tmp_path / "b.tif")[5, 19, 7].tolist() == [255, 0, 0, 255]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_image_drops_alpha_and_collapses_gray(tmp_path, name):
    path, rgba = tmp_path / name, make_noise(8, 9, 4)
    PIL.Image.fromarray(rgba).save(path)
    assert_array_equal(read_image(path), rgba[..., :3])
    for channels in ([0, 3], [0, 0, 0], [0, 0, 0, 3]):
        PIL.Image.fromarray(np.ascontiguousarray(rgba[..., channels])).save(path)
        assert_array_equal(read_image(path), rgba[..., 0])
        assert_array_equal(read_labels(path), rgba[..., 0])
        assert_array_equal(read_image(path, n_channels=3), rgba[..., [0, 0, 0]])


def test_varying_fourth_channel_is_kept(tmp_path):
    data = make_noise(8, 9, 4, dtype=np.uint16)
    save_without_axes(tmp_path / "a.tif", data)
    assert_array_equal(read_image(tmp_path / "a.tif"), data)
    data[..., 3] = 65535
    save_without_axes(tmp_path / "a.tif", data)
    assert_array_equal(read_image(tmp_path / "a.tif"), data[..., :3])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_palette_gives_colors_or_requested_indices(tmp_path, name):
    indices, palette = make_noise(8, 9) % 3, np.uint8([[0, 0, 0], [255, 0, 0], [0, 9, 200]])
    plane = PIL.Image.fromarray(indices)
    plane.putpalette(palette.tobytes())
    plane.save(tmp_path / name, **({"transparency": 0} if name == "a.png" else {}))
    assert_array_equal(read_labels(tmp_path / name, palette="indices"), indices)
    assert_array_equal(read_image(tmp_path / name), palette[indices])


def test_read_labels_converts_to_integers(tmp_path):
    mask = make_noise(8, 9) > 100
    PIL.Image.fromarray(mask).save(tmp_path / "a.png")
    assert_array_equal(read_labels(tmp_path / "a.png"), mask.astype(np.uint8), strict=True)
    tifffile.imwrite(tmp_path / "a.tif", np.where(mask, -1.0, 70000.0))
    expected = np.where(mask, -1, 70000).astype(np.int32)
    assert_array_equal(read_labels(tmp_path / "a.tif"), expected, strict=True)
    for invalid, cause in ((0.5, "fractions"), (np.nan, "NaN")):
        tifffile.imwrite(tmp_path / "a.tif", mask * invalid)
        with pytest.raises(ValueError, match=rf"a\.tif.*{cause}"):
            read_labels(tmp_path / "a.tif")


def test_color_labels_are_equal_across_files(tmp_path):
    black, white, blue, red = [0, 0, 0, 255], [255] * 4, [0, 0, 255, 255], [255, 0, 0, 90]
    clear = [9, 200, 9, 0]
    for pixels, expected in [
        ([black, white], [0, 255]),
        ([black, white, blue], [0, 255, 0x10000FF]),
        ([clear, red, blue], [0, 0x1FF0000, 0x10000FF]),
        ([clear, black], [0, 0x1000000]),
    ]:
        PIL.Image.fromarray(np.uint8([pixels])).save(tmp_path / "a.png")
        assert read_labels(tmp_path / "a.png").tolist() == [expected]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(
    ("colors", "labels"),
    [
        ([[0, 0, 0], [255, 0, 0], [0, 9, 200]], np.int32([0, 0x1FF0000, 0x10009C8])),
        ([[0, 0, 0], [255, 255, 255], [7, 7, 7]], np.uint8([0, 255, 7])),
        ([[0, 0, 0], [192, 128, 128], [224, 224, 192]], np.uint8([0, 15, 255])),
    ],
    ids=["colors", "gray", "PASCAL VOC"],
)
def test_palette_labels_ignore_palette_order(tmp_path, name, colors, labels):
    classes = make_noise(8, 9) % 3
    for order in ([0, 1, 2], [2, 0, 1]):
        save_palette_image(tmp_path / name, np.argsort(order)[classes], np.array(colors)[order])
        assert_reads(tmp_path / name, labels[classes], read_labels)


def test_transparent_palette_entry_is_background(tmp_path):
    save_palette_image(
        tmp_path / "a.png", [[0, 1, 2]], [[0] * 3, [255] * 3, [0, 0, 255]], transparency=1
    )
    assert read_labels(tmp_path / "a.png").tolist() == [[0x1000000, 0, 0x10000FF]]


def test_uniform_palette_keeps_indices(tmp_path):
    save_palette_image(tmp_path / "a.png", [[0, 1, 2]], np.zeros((256, 3)))
    assert read_labels(tmp_path / "a.png").tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("count", "photometric"), [(2, "minisblack"), (3, "minisblack"), (4, "rgb")]
)
def test_float_samples_declared_as_alpha_are_kept(tmp_path, count, photometric):
    data = np.random.default_rng(0).dirichlet([1] * count, (8, 9)).astype(np.float32)
    extra_samples = ["unassalpha"] * (1 if photometric == "rgb" else count - 1)
    options = {"photometric": photometric, "planarconfig": "contig", "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", data, extrasamples=extra_samples, **options)
    assert_reads(tmp_path / "a.tif", data)
    assert_reads(tmp_path / "a.tif", data, n_channels=count)
