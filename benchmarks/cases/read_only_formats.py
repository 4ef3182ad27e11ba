"""Reading the formats of microscopes and scanners, beside each format's own library."""

import runpy
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk  # noqa: N813 (the conventional alias)
from numpy.typing import NDArray

from skexpert import io

from . import inputs
from .case import Case, CaseData, Method

#: No library writes CZI, LIF or ND2 files, so the tests have minimal writers.
_WRITERS = runpy.run_path(str(Path(__file__).parents[2] / "tests/support/microscope_files.py"))
_ND2_Z_LOOP_CODE = 4
#: In Hounsfield units.
_CT_INTERCEPT = -1024


def write_czi(path: Path, volume: NDArray) -> None:
    """Write a subblock per section."""
    _WRITERS["write_czi"](path, [(section, {"Z": z}) for z, section in enumerate(volume)])


def write_lif(path: Path, volume: NDArray) -> None:
    """Write one uncalibrated stack."""
    _WRITERS["write_lif"](path, {"stack": (volume, "ZYX", {}, [""])})


def write_nd2(path: Path, volume: NDArray) -> None:
    """Write a frame per section."""
    loops = [(_ND2_Z_LOOP_CODE, {"uiCount": len(volume), "dZStep": 1.0})]
    _WRITERS["write_nd2"](path, volume[..., np.newaxis], loops, ["DAPI"], 0.25)


def write_with_itk(path: Path, volume: NDArray) -> None:
    """Write the format of the suffix of ``path``."""
    sitk.WriteImage(sitk.GetImageFromArray(volume), path)


def write_mrc(path: Path, volume: NDArray) -> None:
    """Write an uncompressed map."""
    import_module("mrcfile").write(path, volume)


def write_dicom_series(directory: Path, volume: NDArray) -> None:
    """Write a CT slice per section, whose rescale intercept restores the values of ``volume``."""
    pydicom = import_module("pydicom")
    directory.mkdir()
    for index, section in enumerate(volume):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = pydicom.uid.CTImageStorage
        dataset.SeriesInstanceUID = "1.2.3"
        dataset.ImagePositionPatient = [0, 0, index]
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.PixelSpacing = [1, 1]
        dataset.RescaleSlope = 1
        dataset.RescaleIntercept = _CT_INTERCEPT
        dataset.set_pixel_data(section + np.uint16(-_CT_INTERCEPT), "MONOCHROME2", 13)
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)


def read_dicom_series(pydicom: Any, directory: str) -> NDArray:
    """Sort the slices by position, and rescale them."""
    slices = list(map(pydicom.dcmread, Path(directory).iterdir()))
    slices.sort(key=lambda each: each.ImagePositionPatient[2])
    return np.array(
        [each.pixel_array.view(np.int16) + int(each.RescaleIntercept) for each in slices]
    )


def make_reading_case(
    suffix: str,
    library: str,
    write: Callable[[Path, NDArray], None],
    read: Callable[[Any, str], NDArray],
) -> Case:
    """Return the case of reading a ``suffix`` file. ``read`` takes the module ``library``.

    Without a ``suffix``, the image is a directory.
    """
    format_name = f"`{suffix}`" if suffix else "a DICOM series"

    def make_method(name: str, read_file: Callable[[str], NDArray]) -> Method:
        def time_steps(data: CaseData, timer: Any) -> None:
            write(Path(f"a{suffix}"), data.X_test)
            assert timer("", read_file, f"a{suffix}").sum() == data.X_test.sum()

        return Method(name, time_steps, (library,))

    return Case(
        inputs.make_volume,
        make_method(f"`read_image`: {format_name}", lambda path: io.read_image(path).data),
        make_method(
            library if suffix else f"{library}, by slice",
            lambda path: read(import_module(library), path),
        ),
    )


CASES = [
    make_reading_case(".czi", "czifile", write_czi, lambda czifile, path: czifile.imread(path)),
    make_reading_case(".nd2", "nd2", write_nd2, lambda nd2, path: nd2.imread(path)),
    make_reading_case(".lif", "liffile", write_lif, lambda liffile, path: liffile.imread(path)),
    make_reading_case(".mrc", "mrcfile", write_mrc, lambda mrcfile, path: mrcfile.read(path)),
    make_reading_case(".nrrd", "nrrd", write_with_itk, lambda nrrd, path: nrrd.read(path)[0]),
    make_reading_case(
        ".dcm", "pydicom", write_with_itk, lambda pydicom, path: pydicom.dcmread(path).pixel_array
    ),
    make_reading_case("", "pydicom", write_dicom_series, read_dicom_series),
    make_reading_case(
        ".mha",
        "SimpleITK",
        write_with_itk,
        lambda _, path: sitk.GetArrayFromImage(sitk.ReadImage(path)),
    ),
]
