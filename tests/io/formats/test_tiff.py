"""Plain TIFF, against tifffile and Pillow."""

import logging

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from support.foreign_files import (
    make_noise,
)
from support.read_assertions import assert_reads

from skexpert import Image
from skexpert.io import read_image, read_labels, write_image
from skexpert.io._exceptions import ImageReadError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STACK_OPTIONS = {
    "plain": {"photometric": "minisblack"},
    "bare": {"photometric": "minisblack", "metadata": None},
    "imagej": {"imagej": True, "metadata": {"axes": "ZYX"}},
    "one-header": {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}},
    "video": {"imagej": True, "metadata": {"axes": "TYX"}},
    "ome": {"ome": True, "photometric": "minisblack", "metadata": {"axes": "ZYX"}},
    "big-endian": {"photometric": "minisblack", "byteorder": ">", "bigtiff": True},
    "lzw": {"photometric": "minisblack", "compression": "lzw", "metadata": None},
    "tiled": {"photometric": "minisblack", "compression": "zlib", "tile": (16, 16)},
}


SHAPES = [(8, 3), (3, 8, 9), (4, 8, 3)]


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("ZYX", {"compression": "lzw", "rowsperstrip": 7, "byteorder": ">", "predictor": True}),
        ("ZYX", {"compression": "zlib", "tile": (16, 16), "bigtiff": True}),
        ("ZYX", {"compression": "zlib", "tile": (2, 16, 16), "volumetric": True}),
        ("ZYX", {"imagej": True, "truncate": True, "byteorder": ">"}),
        ("ZCYX", {"compression": "zstd", "ome": True}),
        ("ZYXS", {"compression": "packbits", "photometric": "rgb", "rowsperstrip": 8}),
        ("ZSYX", {"compression": "zlib", "photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_lazy_tiff_matches_stored_array(tmp_path, small_chunks, axes, options):
    data = make_noise(*({"Z": 5, "Y": 20, "X": 35}.get(a, 3) for a in axes), dtype=np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", data, metadata={"axes": axes}, **options)
    channel = axes.replace("S", "C").find("C")
    assert_reads(tmp_path / "a.tif", data if channel < 0 else np.moveaxis(data, channel, -1))


def test_lazy_tiff_decodes_only_intersected_strips(tmp_path, small_chunks):
    data, path = make_noise(4, 60, 50), tmp_path / "a.tif"
    tifffile.imwrite(path, data, photometric="minisblack", compression="zlib", rowsperstrip=10)
    with tifffile.TiffFile(path) as file, path.open("r+b") as raw:
        raw.seek(file.pages[2].dataoffsets[5])
        raw.write(b"broken")
    image = read_image(path, lazy=True)
    assert_array_equal(image[:, :40], data[:, :40])
    with pytest.raises(ValueError, match=r"Cannot read .*a\.tif"):
        np.asarray(image)


def test_read_labels_rejects_jpeg_compressed_tiff(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", (make_noise(16, 16) > 99) * np.uint8(255), compression="jpeg"
    )
    with pytest.raises(ValueError, match="JPEG compression has blurred"):
        read_labels(tmp_path / "a.tif")


@pytest.mark.parametrize("layout", STACK_OPTIONS)
@pytest.mark.parametrize("shape", [(3, 8, 9), (4, 8, 9), (5, 8, 3)])
def test_short_tiff_stack_is_not_read_as_color(tmp_path, layout, shape):
    data = make_noise(*shape, dtype=np.uint16)
    tifffile.imwrite(tmp_path / "a.TIF", data, **STACK_OPTIONS[layout])
    for read in (read_image, read_labels):
        image = read(tmp_path / "a.TIF")
        assert (image.channel_axis, image.spacing, image.dtype) == (None, None, np.uint16)
        assert_array_equal(image, data)


@pytest.mark.parametrize("layout", STACK_OPTIONS)
def test_truncated_tiff_is_rejected_or_complete(tmp_path, layout):
    data, path = make_noise(5, 20, 18), tmp_path / "cut.tif"
    tifffile.imwrite(path, data, **STACK_OPTIONS[layout])
    content = path.read_bytes()
    for length in range(0, len(content), 37):
        path.write_bytes(content[:length])
        try:
            image = read_image(path)
        except ValueError as error:
            assert "cut.tif" in str(error)  # noqa: PT017
        else:
            assert_array_equal(image, data, err_msg=f"cut at {length}")


def test_truncated_imagej_stack_is_rejected_without_logging(tmp_path, caplog):
    caplog.set_level("CRITICAL", "tifffile")
    tifffile.imwrite(tmp_path / "a.tif", make_noise(5, 20, 18), **STACK_OPTIONS["one-header"])
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:-400])
    with pytest.raises(ValueError, match="truncated"):
        read_image(tmp_path / "a.tif")


def test_appended_pages_stack_without_thumbnails(tmp_path):
    data = make_noise(3, 8, 9)
    for section in data:
        tifffile.imwrite(tmp_path / "a.tif", section, append=True)
    pages = [PIL.Image.fromarray(section) for section in data]
    pages[0].save(tmp_path / "b.tif", save_all=True, append_images=pages[1:])
    tifffile.imwrite(tmp_path / "a.tif", make_noise(2, 2), append=True, subfiletype=1)
    for name in ("a.tif", "b.tif"):
        assert_array_equal(read_image(tmp_path / name), data)
    tifffile.imwrite(tmp_path / "a.tif", make_noise(5, 5), append=True)
    with pytest.raises(ValueError, match="4 separate images"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("options", "metadata", "spacing", "unit"),
    [
        ({"imagej": True}, {"unit": "nm", "spacing": 50}, (50, 4, 0.5), "nm"),
        ({"imagej": True}, {"unit": "\\u00B5m", "spacing": -2}, (2, 4, 0.5), "µm"),
        ({"imagej": True}, {"unit": "nm", "zunit": "micron", "spacing": 2}, (2000, 4, 0.5), "nm"),
        ({"imagej": True}, {"spacing": 3}, (3, 4, 0.5), None),
        (
            {"ome": True},
            {
                "PhysicalSizeX": 2,
                "PhysicalSizeY": 3,
                "PhysicalSizeZ": 50,
                "PhysicalSizeZUnit": "nm",
            },
            (0.05, 3, 2),
            "µm",
        ),
    ],
)
def test_tiff_metadata_gives_spacing_and_unit(tmp_path, options, metadata, spacing, unit):
    path, metadata = tmp_path / "a.tif", {"axes": "ZYX", **metadata}
    tifffile.imwrite(path, make_noise(5, 8, 9), resolution=(2, 0.25), metadata=metadata, **options)
    assert (read_image(path).spacing, read_image(path).unit) == (spacing, unit)
    assert read_image(path, spacing=(9, 1, 1), unit="mm").spacing == (9, 1, 1)


def test_missing_section_step_gives_unknown_spacing(tmp_path):
    path, data = tmp_path / "a.tif", make_noise(5, 8, 9)
    metadata = {"axes": "ZYX", "PhysicalSizeX": 2, "PhysicalSizeY": 2}
    tifffile.imwrite(path, data, ome=True, metadata=metadata)
    with pytest.warns(UserWarning, match="no distance between sections"):
        assert read_image(path).spacing is None
    metadata = {"axes": "ZYX", "unit": "um"}
    tifffile.imwrite(path, data, imagej=True, resolution=(2, 2), metadata=metadata)
    with pytest.warns(UserWarning, match="no distance between sections"):
        assert read_image(path).spacing is None


def test_print_resolution_is_ignored(tmp_path):
    PIL.Image.fromarray(make_noise(8, 9)).save(tmp_path / "a.tif", dpi=(300, 300))
    assert read_image(tmp_path / "a.tif").spacing is None
    tifffile.imwrite(tmp_path / "a.tif", make_noise(8, 9), resolution=(2e4, 2e4), resolutionunit=3)
    assert read_image(tmp_path / "a.tif").spacing == (0.5, 0.5)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">u2", "i2", "i4", "i8", "f2", "f4", "f8"])
def test_tiff_round_trips_every_dtype(tmp_path, name, dtype):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        for channels in [(), (2,), (3,), (4,)]:
            data = (rng.integers(0, 3, shape + channels) * 60).astype(dtype)
            spacing = (0.05, 0.0041, 1 / 3)[-len(shape) :]
            image = Image(np.asfortranarray(data), spacing, "µm", -1 if channels else None)
            write_image(tmp_path / name, image)
            result = read_image(tmp_path / name, n_channels=None if channels else 1)
            assert_array_equal(result, data)
            assert (result.channel_axis, result.unit) == (image.channel_axis, "µm")
            assert_allclose(result.spacing, spacing, rtol=1e-8)


@pytest.mark.parametrize("dtype", ["u1", "i4"])
@pytest.mark.parametrize("spacing", [None, (10, 1, 1), (1, 1, 1), (5e-11, 4e-12, 4e-12)])
def test_tiff_keeps_spacing_without_unit(tmp_path, dtype, spacing):
    write_image(tmp_path / "a.tif", Image(np.zeros((2, 5, 6), dtype), spacing))
    result = read_image(tmp_path / "a.tif")
    assert (result.spacing, result.unit) == (spacing, None)


@pytest.mark.parametrize("options", [{"compression": "zlib", "metadata": None}, {"ome": True}])
def test_truncated_tiff_is_rejected_without_logging(tmp_path, caplog, options):
    caplog.set_level(logging.CRITICAL, "tifffile")
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, make_noise(6, 8, 9), **options)
    with tifffile.TiffFile(path) as file:
        page_offset = file.pages[4].offset
    content = path.read_bytes()
    for length in (page_offset, page_offset + 30, len(content) - 20):
        path.write_bytes(content[:length])
        with pytest.raises(ImageReadError, match="truncated") as error:
            read_image(path)
        assert error.value.path == path


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_white_is_zero_matches_pillow(tmp_path, dtype):
    path = tmp_path / "a.tif"
    tifffile.imwrite(
        path, (make_noise(8, 9) % 3).astype(dtype), photometric="miniswhite", metadata=None
    )
    expected = np.array(PIL.Image.open(path))
    assert_reads(path, expected)
    assert_reads(path, np.where(expected, expected, 0).astype(np.uint8), read_labels)


def test_boolean_array_from_tifffile_keeps_values(tmp_path):
    mask = make_noise(8, 9) > 90
    tifffile.imwrite(tmp_path / "a.tif", mask)
    assert_reads(tmp_path / "a.tif", mask.astype(np.uint8), read_labels)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("CMYK", None), ("YCbCr", None), ("YCbCr", "jpeg"), ("LAB", None)],
)
def test_color_models_convert_to_rgb(tmp_path, mode, compression):
    path = tmp_path / "a.tif"
    rgb = np.uint8(make_noise(2, 2, 3) + 60).repeat(16, 0).repeat(16, 1)
    stored = PIL.Image.fromarray(rgb).convert(mode)
    stored.save(path, compression=compression)
    image = assert_reads(path, read_image(path).data)
    # CIELAB's conversion depends on the white point.
    assert_allclose(
        image[8::16, 8::16].astype(int), rgb[8::16, 8::16], atol=8 if mode == "LAB" else 3
    )


ZEISS_HEADER = "0\r\nDP_IMAGE_STORE\r\nStore resolution = 2048 * 1536\r\n"


@pytest.mark.parametrize(
    ("tag", "text", "spacing"),
    [
        (34682, "[Scan]\r\nPixelWidth=4e-009\r\nPixelHeight=5e-009\r\n", (5, 4)),
        (
            34118,
            ZEISS_HEADER + "AP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 1.5 µm\r\n",
            (1500, 1500),
        ),
        (34118, ZEISS_HEADER + "AP_PIXEL_SIZE\r\nPixel Size = 8 nm\r\n", (4, 4)),
        (50431, "\x00PixelSizeX=2.5e-8\r\nPixelSizeY=3e-8\r\n", (30, 25)),
    ],
    ids=["FEI", "Zeiss", "Zeiss nominal", "TESCAN"],
)
def test_sem_tags_give_pixel_size(tmp_path, tag, text, spacing):
    value = text.encode("latin-1")
    tifffile.imwrite(
        tmp_path / "a.tif", make_noise(8, 9), extratags=[(tag, "B", len(value), value)]
    )
    image = read_image(tmp_path / "a.tif")
    assert (image.spacing, image.unit) == (spacing, "nm")
