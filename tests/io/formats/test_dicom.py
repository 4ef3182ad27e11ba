import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid
from support.read_assertions import assert_reads

from skexpert.io import (
    find_samples,
    list_series,
    read_image,
    read_samples,
    read_time_series,
    write_labels,
)

PIXELS = np.random.default_rng(0).integers(0, 999, (2, 4, 6, 7), np.uint16)
CORONAL = [1, 0, 0, 0, 0, -1]


def make_dataset(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def write_file(path, pixels, **attributes):
    defaults = {"SOPClassUID": uid.CTImageStorage, "SeriesInstanceUID": "1.2.3"}
    dataset = make_dataset(**defaults | attributes)
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    path.parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def write_slices(directory, volume, pattern="{}.dcm", **attributes):
    """Write slices whose names are not in the order of their positions."""
    for index, pixels in enumerate(volume):
        write_file(
            directory / pattern.format(index * 3 % 4),
            pixels,
            ImagePositionPatient=[5, 2.5 * index - 20, 30],
            ImageOrientationPatient=CORONAL,
            PixelSpacing=[0.5, 0.75],
            **attributes,
        )


@pytest.mark.parametrize("pattern", ["{}.dcm", "IM{}", "1.2.840.{}"])
def test_directory_reads_as_itk_converts_it(pattern, tmp_path):
    write_slices(tmp_path / "ct", PIXELS[0], pattern, RescaleSlope=1, RescaleIntercept=-1024)
    (tmp_path / "ct" / "notes.txt").touch()
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "ct"))
    SimpleITK.WriteImage(SimpleITK.ReadImage(files), tmp_path / "ct.nii")
    expected = read_image(tmp_path / "ct.nii")
    image = assert_reads(tmp_path / "ct", expected.data)
    assert_allclose(image.affine, expected.affine, atol=1e-5)
    assert (image.spacing, image.unit) == ((2.5, 0.5, 0.75), "mm")
    assert_array_equal(read_image(tmp_path / "ct", reorient=False), PIXELS[0].astype(int) - 1024)


def test_pattern_and_file_list_read_as_their_directory(tmp_path):
    write_slices(tmp_path / "ct", PIXELS[0], "a{}.dcm")
    expected = read_image(tmp_path / "ct")
    write_slices(tmp_path / "ct", PIXELS[1], "b{}.dcm", SeriesInstanceUID="1.4")
    pattern = tmp_path / "ct" / "a*.dcm"
    files = sorted(pattern.parent.glob(pattern.name))
    images = [read_image(pattern), read_image(files), *read_samples(pattern, stack=True).images]
    for image in images:
        assert_array_equal(image, expected)
        assert_allclose(image.affine, expected.affine)
    with pytest.raises(ValueError, match="2 separate images"):
        read_image(tmp_path / "ct" / "*.dcm")


def test_label_files_follow_positions_of_their_slices(tmp_path):
    write_slices(tmp_path / "ct", PIXELS[0])
    (tmp_path / "masks").mkdir()
    for index, pixels in enumerate(PIXELS[0]):
        write_labels(tmp_path / "masks" / f"mask{index * 3 % 4}.png", pixels)
    samples = read_samples(tmp_path / "ct", tmp_path / "masks", stack=True)
    assert_array_equal(samples.labels[0], samples.images[0])
    (tmp_path / "masks" / "mask0.png").rename(tmp_path / "masks" / "mask4.png")
    with pytest.raises(ValueError, match="named as its slice"):
        read_samples(tmp_path / "ct", tmp_path / "masks", stack=True)


def test_slices_have_their_own_rescale_slopes(tmp_path):
    write_slices(tmp_path, PIXELS[0], RescaleSlope=1, RescaleIntercept=0)
    last = pydicom.dcmread(tmp_path / "1.dcm")
    last.RescaleSlope = 0.5
    last.save_as(tmp_path / "1.dcm")
    expected = PIXELS[0] * np.float32([1, 1, 1, 0.5]).reshape(-1, 1, 1)
    assert_reads(tmp_path, expected, reorient=False)


def test_directory_has_series_without_localizer_or_copies(tmp_path):
    write_slices(tmp_path, PIXELS[0], "a{}.dcm", SeriesDescription="T2", SeriesNumber=3)
    write_slices(tmp_path, PIXELS[1], "b{}.dcm", SeriesDescription="T1", SeriesInstanceUID="1.4")
    write_file(tmp_path / "c.dcm", PIXELS[0, 0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    shutil.copy(tmp_path / "b0.dcm", tmp_path / "copy.dcm")
    assert [series.name for series in list_series(tmp_path)] == ["T1", "T2"]
    assert_reads(tmp_path, PIXELS[1], series="T1", reorient=False)


def test_repeated_positions_are_time_points(tmp_path):
    write_slices(tmp_path, PIXELS[1], "a{}.dcm", TriggerTime=40)
    write_slices(tmp_path, PIXELS[0], "b{}.dcm", TriggerTime=0)
    frames = read_time_series(tmp_path, reorient=False)
    assert_array_equal(list(frames), PIXELS)
    assert (frames.interval, frames.unit) == (40, "ms")
    (tmp_path / "a2.dcm").unlink()
    with pytest.raises(ValueError, match=r"1 at that of b2\.dcm: the series is incomplete"):
        read_image(tmp_path)


def test_missing_slice_is_rejected(tmp_path):
    write_slices(tmp_path, PIXELS[0])
    (tmp_path / "2.dcm").unlink()
    with pytest.raises(ValueError, match=r"3\.dcm and 1\.dcm are 5 mm apart"):
        read_image(tmp_path)


def test_enhanced_file_reads_as_its_slices(tmp_path):
    write_slices(tmp_path / "slices", PIXELS[0])
    shared = make_dataset(
        PixelMeasuresSequence=[make_dataset(PixelSpacing=[0.5, 0.75])],
        PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=CORONAL)],
    )
    order = [2, 0, 3, 1]
    positions = [make_dataset(ImagePositionPatient=[5, 2.5 * index - 20, 30]) for index in order]
    write_file(
        tmp_path / "a.dcm",
        PIXELS[0, order],
        SOPClassUID=uid.EnhancedCTImageStorage,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[
            make_dataset(PlanePositionSequence=[position]) for position in positions
        ],
    )
    expected = read_image(tmp_path / "slices")
    assert_allclose(assert_reads(tmp_path / "a.dcm", expected.data).affine, expected.affine)


def test_cine_file_is_time_series(tmp_path):
    sop_class = uid.XRayAngiographicImageStorage
    write_file(tmp_path / "a.dcm", PIXELS[0], SOPClassUID=sop_class, FrameTime=33)
    frames = read_time_series(tmp_path / "a.dcm")
    assert_array_equal(list(frames), PIXELS[0])
    assert (frames.interval, frames.unit) == (33, "ms")


def test_samples_are_series_directories_or_unrelated_files(tmp_path):
    for index in range(2):
        write_slices(tmp_path / f"patient{index}", PIXELS[index])
        path = tmp_path / "xray" / f"{index}.dcm"
        write_file(path, PIXELS[index, 0], SeriesInstanceUID=f"1.{index}", PixelSpacing=[0.1, 0.2])
    assert [sample.stem for sample in find_samples(tmp_path)] == ["patient0", "patient1"]
    assert [sample.stem for sample in find_samples(tmp_path / "xray")] == ["0", "1"]
    assert assert_reads(tmp_path / "xray" / "1.dcm", PIXELS[1, 0]).spacing == (0.1, 0.2)
    for paths in (tmp_path / "patient0" / "*.dcm", list((tmp_path / "patient0").iterdir())):
        assert find_samples(paths, stack=True)[0].files == (tmp_path / "patient0",)


def test_file_that_gdcm_decodes_wrongly_is_rejected(tmp_path):
    dataset = make_dataset(SOPClassUID=uid.SecondaryCaptureImageStorage)
    dataset.set_pixel_data(np.moveaxis(PIXELS[0, :3], 0, -1), "RGB", 16)
    dataset.compress(uid.RLELossless)
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    with pytest.raises(ValueError, match="run-length encoded 16-bit color"):
        read_image(tmp_path / "a.dcm")


@pytest.mark.parametrize(
    ("syntax", "sop_class"),
    [
        (uid.ImplicitVRLittleEndian, uid.CTImageStorage),
        (uid.ExplicitVRLittleEndian, uid.MRImageStorage),
    ],
)
@pytest.mark.parametrize(("dtype", "bit_count"), [("u1", 8), ("u2", 12), ("i2", 12), ("i2", 16)])
@pytest.mark.parametrize("rescale", [(1, 0), (1, -1024), (0.37, 2.5), (3, 7)])
def test_uncompressed_pixels_match_gdcm(tmp_path, syntax, sop_class, dtype, bit_count, rescale):
    """The unused high bits are random, as an overlay's would be."""
    stored = np.frombuffer(np.random.default_rng(0).bytes(96), dtype).reshape(6, -1)
    dataset = make_dataset(
        SOPClassUID=sop_class, RescaleSlope=rescale[0], RescaleIntercept=rescale[1]
    )
    dataset.set_pixel_data(stored, "MONOCHROME2", 8 * stored.itemsize)
    dataset.update({"BitsStored": bit_count, "HighBit": bit_count - 1})
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    expected = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / "a.dcm"))[0]
    expected = expected.astype(np.float32) if expected.dtype.kind == "f" else expected
    assert_array_equal(read_image(tmp_path / "a.dcm").data, expected, strict=True)


def test_compressed_frames_read_as_uncompressed_ones(tmp_path):
    write_file(tmp_path / "a.dcm", PIXELS[0], SOPClassUID=uid.XRayAngiographicImageStorage)
    dataset = pydicom.dcmread(tmp_path / "a.dcm")
    dataset.compress(uid.RLELossless)
    dataset.save_as(tmp_path / "b.dcm")
    for name in ("a.dcm", "b.dcm"):
        assert_reads(tmp_path / name, PIXELS[0])


def test_truncated_pixels_are_rejected(tmp_path):
    write_file(tmp_path / "a.dcm", PIXELS[0, 0])
    (tmp_path / "a.dcm").write_bytes((tmp_path / "a.dcm").read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"pixels of a\.dcm are truncated"):
        read_image(tmp_path / "a.dcm")
