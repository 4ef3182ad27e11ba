import sys

import mrcfile
import numpy as np
import PIL.Image
import pydicom
import pytest
import SimpleITK
from support.microscope_files import write_czi, write_lif, write_nd2

from skexpert.io import read_image

PLANE = np.random.default_rng(0).integers(0, 255, (60, 80), np.uint8)


def write_with_itk(path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(PLANE), path)


def write_dicom(path):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(PLANE, "MONOCHROME2", 8)
    dataset.save_as(path, enforce_file_format=True)


WRITERS = {
    "a.bmp": lambda path: PIL.Image.fromarray(PLANE).save(path),
    "a.czi": lambda path: write_czi(path, [(PLANE, {"C": 0})]),
    "a.lif": lambda path: write_lif(path, {"a": (PLANE, "YX", {}, [""])}),
    "a.nd2": lambda path: write_nd2(path, PLANE[np.newaxis, ..., np.newaxis], [], ["a"], None),
    "a.dcm": write_dicom,
    "a.nrrd": write_with_itk,
    "a.mha": write_with_itk,
    "a.mrc": lambda path: mrcfile.write(path, PLANE),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("fraction", [0, 0.02, 0.8])
@pytest.mark.parametrize("lazy", [False, True])
def test_truncated_file_is_rejected(name, fraction, lazy, tmp_path):
    WRITERS[name](tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name, lazy=lazy), PLANE)
    content = (tmp_path / name).read_bytes()
    (tmp_path / f"cut_{name}").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match=f"Cannot read .*cut_{name}: ."):
        np.asarray(read_image(tmp_path / f"cut_{name}", lazy=lazy))


@pytest.mark.parametrize(
    ("name", "library", "extra"),
    [
        ("a.czi", "czifile", "microscopy"),
        ("a.lif", "liffile", "microscopy"),
        ("a.nd2", "nd2", "microscopy"),
        ("a.dcm", "pydicom", "volumes"),
        ("a.nrrd", "nrrd", "volumes"),
        ("a.mha", "SimpleITK", "volumes"),
        ("a.mrc", "mrcfile", "volumes"),
    ],
)
def test_missing_library_names_its_extra(name, library, extra, tmp_path, monkeypatch):
    (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"skexpert\[{extra}\]"):
        read_image(tmp_path / name)
