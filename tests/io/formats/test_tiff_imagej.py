"""ImageJ's TIFF metadata."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from support.foreign_files import (
    make_noise,
)
from support.read_assertions import assert_reads

from skexpert import Image
from skexpert.io import read_image, read_labels, write_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_imagej_lookup_table_leaves_values_unchanged(tmp_path):
    colormap = np.arange(256, dtype=np.uint16) * np.uint16([[0], [256], [0]])
    tifffile.imwrite(tmp_path / "a.tif", make_noise(8, 9), imagej=True, colormap=colormap)
    assert_array_equal(read_image(tmp_path / "a.tif"), make_noise(8, 9))


def test_imagej_print_resolution_is_ignored(tmp_path):
    path, plane = tmp_path / "a.tif", make_noise(4, 5)
    tifffile.imwrite(path, plane, imagej=True, resolution=(300, 300), metadata={"unit": "inch"})
    with pytest.warns(UserWarning, match="300 pixels per inch"):
        assert read_image(path).spacing is None
    write_image(path, Image(plane, 0.01, "inch"))
    assert read_image(path).spacing == (0.01, 0.01)


def test_written_imagej_description_has_axes_and_calibration(tmp_path):
    write_image(tmp_path / "a.tif", Image(np.zeros((5, 6, 7, 2), "f4"), (50, 4, 2), "nm", -1))
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        expected = {"slices": 5, "channels": 2, "spacing": 50, "unit": "nm"}
        assert expected.items() <= file.imagej_metadata.items()
        assert file.pages[0].resolution == (0.5, 0.25)


def test_imagej_origin_round_trips(tmp_path):
    metadata = {"axes": "ZYX", "unit": "nm", "spacing": 50, "xorigin": -3, "zorigin": -20}
    tifffile.imwrite(
        tmp_path / "a.tif", make_noise(7, 6, 5), imagej=True, resolution=(2, 2), metadata=metadata
    )
    image = read_image(tmp_path / "a.tif")
    assert (image.affine @ [1, 0, 0, 1]).tolist() == [1.5, 0, 1050, 1]
    write_image(tmp_path / "b.tif", image)
    with tifffile.TiffFile(tmp_path / "b.tif") as file:
        assert [file.imagej_metadata[f"{axis}origin"] for axis in "xyz"] == [-3, 0, -20]


@pytest.mark.parametrize(
    ("description", "resolution", "resolution_unit", "expected"),
    [
        ("ImageJ=\nimages=1", 20000, "CENTIMETER", (0.5, "µm")),
        ("ImageJ=\nimages=1", 200, "CENTIMETER", (50, "µm")),
        ("ImageJ=1.53\nunit=um", 200, "CENTIMETER", (50, "um")),
        ("ImageJ=1.53\nunit=nm", 2500000, "CENTIMETER", (4, "nm")),
        ("ImageJ=1.53\nunit=cm", 2, "CENTIMETER", (0.5, "cm")),
        ("ImageJ=1.53\nunit=micron", 2, "INCH", (0.5, "micron")),
        ("ImageJ=1.53\nunit=micron", 50800, "INCH", (0.5, "micron")),
        ("ImageJ=1.53\nunit=mm", 4000, "INCH", (0.00025, "mm")),
        ("ImageJ=1.51j", 72, "INCH", (None, None)),
        (
            "SCIFIO=0.4\naxes=X,Y\nscales=1.0,1.0\nunits=null,null",
            10000,
            "CENTIMETER",
            (None, None),
        ),
        ("SCIFIO=0.4\naxes=X,Y\nscales=4.0,4.0\nunits=nm,nm", 2500, "CENTIMETER", (4, "nm")),
    ],
)
def test_resolution_unit_scales_pixel_size(
    tmp_path, description, resolution, resolution_unit, expected
):
    options = {"resolution": (resolution, resolution), "resolutionunit": resolution_unit}
    tifffile.imwrite(
        tmp_path / "a.tif", make_noise(8, 9), description=description, metadata=None, **options
    )
    image = read_image(tmp_path / "a.tif")
    assert (image.spacing and image.spacing[0], image.unit) == expected


def test_written_unit_is_escaped_once(tmp_path):
    write_image(tmp_path / "a.tif", Image(make_noise(8, 9), 0.5, "µm"))
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert r"unit=\u00B5m" in file.pages[0].description.splitlines()


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
def test_signed_offset_gives_int16(tmp_path, dtype):
    expected = np.int16([[-32768, -1000, -1], [0, 1, 32767]])
    stored = (expected.astype(int) + 32768 * (dtype is np.uint16)).astype(dtype)
    metadata = {"cf": 0, "c0": -32768.0, "c1": 1.0, "vunit": "Gray Value"}
    tifffile.imwrite(tmp_path / "a.tif", stored, imagej=True, metadata=metadata)
    assert_reads(tmp_path / "a.tif", expected)
    assert_reads(tmp_path / "a.tif", expected, read_labels)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"cf": 0, "c0": 5, "c1": -0.5}, [4.5, 0, -45]),
        ({"cf": 0, "c0": 5, "c1": -0.5, "zeroclip": True}, [4.5, 0, 0]),
        ({"cf": 1, "c0": 1, "c1": 2, "c2": 3}, [6, 321, 30201]),
        ({"cf": 5, "c0": 2, "c1": 2}, [2, 200, 20000]),
        ({"cf": 7, "c0": 0, "c1": 1, "c2": 10, "c3": 11}, [1, 5.5, 10]),
        ({"cf": 21}, [2.40654, 1.40654, 0.40654]),
    ],
)
def test_calibration_function_applies_to_intensities(tmp_path, metadata, expected):
    path = tmp_path / "a.tif"
    stored = np.uint8([[1, 10, 100]] * 2)
    tifffile.imwrite(path, stored, imagej=True, metadata={**metadata, "vunit": "OD"})
    image = assert_reads(path, read_image(path).data)
    assert_allclose(image[0], expected, rtol=1e-5)
    assert_array_equal(read_labels(path), stored)


def test_mask_with_inverting_lut_keeps_objects_at_255(tmp_path):
    mask = (make_noise(8, 9) > 90) * np.uint8(255)
    options = {"photometric": "miniswhite", "description": "ImageJ=1.54p\n", "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", mask, **options)
    assert_reads(tmp_path / "a.tif", mask, read_labels)
