"""Writing and reading images and models, and making synthetic data."""

from collections.abc import Callable
from typing import Any

import h5py
import imagecodecs
import nibabel
import numpy as np
import tifffile
import zarr
from numpy.typing import NDArray

import skexpert
from skexpert import datasets, io

from . import inputs
from .case import Case, CaseData, Method, make_function_method
from .inputs import scale_shape


def make_storage_method(
    name: str,
    path: str,
    write: Callable[..., Any],
    read: Callable[..., Any],
    make_content: Any = None,
) -> Method:
    """Return a method that writes and reads the test samples, or ``make_content(data)``."""

    def time_steps(data: CaseData, timer: Any) -> None:
        timer("write", write, path, make_content(data) if make_content else data.X_test)
        timer("read", read, path)

    return Method(name, time_steps)


def make_format_case(suffix: str, library: str, write: Any, read: Any) -> Case:
    """Return the case of the file format ``suffix``, with ``library``'s functions as its peer."""

    def read_array(path: str) -> NDArray:
        return io.read_image(path, lazy=False).data

    skexpert_method = make_storage_method(
        f"`write_image`, `read_image`: `{suffix}`", f"a{suffix}", io.write_image, read_array
    )
    return Case(
        inputs.make_volume, skexpert_method, make_storage_method(library, f"a{suffix}", write, read)
    )


def write_hdf5(path: str, volume: NDArray) -> None:
    """Write ``volume`` with h5py, at gzip level 1."""
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=volume, compression="gzip", compression_opts=1)


def read_hdf5(path: str) -> NDArray:
    """Read the volume that `write_hdf5` wrote."""
    with h5py.File(path) as file:
        return file["data"][...]


def write_skops(path: str, model: Any) -> None:
    """Write ``model`` with skops."""
    import skops.io

    skops.io.dump(model, path)


def read_skops(path: str) -> Any:
    """Read the model that `write_skops` wrote."""
    import skops.io

    return skops.io.load(path, skops.io.get_untrusted_types(file=path))


def write_time_series(path: str, volume: NDArray) -> None:
    """Write each section of ``volume`` as a time point."""
    io.write_image(path, io.TimeSeries(list(map(skexpert.Image, volume)), 1, "s"))


def read_tiff_pages(path: str) -> list[NDArray]:
    """Read one page at a time."""
    with tifffile.TiffFile(path) as file:
        return [page.asarray() for page in file.pages]


def make_planar_case(suffix: str) -> Case:
    """Return the case of a format that holds one 2-D image, with imagecodecs as its peer."""
    case = make_format_case(
        suffix, f"imagecodecs ({suffix[1:]})", imagecodecs.imwrite, imagecodecs.imread
    )
    return case._replace(make_data=inputs.make_section)


def make_bitmap_steps(reader: Callable[[str], Any]) -> Callable[[CaseData, Any], None]:
    """Return the steps that time ``reader`` on a BMP file, a format that is only read."""

    def time_steps(data: CaseData, timer: Any) -> None:
        imagecodecs.imwrite("a.bmp", data.X_test)
        timer("", reader, "a.bmp")

    return time_steps


def fit_tissue_forest(data: CaseData) -> Any:
    """Return a small fitted TissueForestSegmenter to save."""
    return skexpert.TissueForestSegmenter(2, n_stages=1, random_state=0).fit(data.X, data.y)


def make_generator_case(name: str, make: Callable[..., Any]) -> Case:
    """Return the case that times the data generator ``make(scale, random_state=seed)``."""
    return Case(
        inputs.make_parameters,
        make_function_method(
            name, lambda parameters: make(parameters[0], random_state=parameters[1])
        ),
    )


CASES = [
    make_format_case(".tif", "tifffile", tifffile.imwrite, tifffile.imread),
    make_format_case(
        ".zarr",
        "zarr",
        lambda path, volume: zarr.create_array(path, data=volume, overwrite=True),
        lambda path: zarr.open_array(path)[...],
    ),
    make_format_case(
        ".nii.gz",
        "nibabel",
        lambda path, volume: nibabel.save(nibabel.Nifti1Image(volume.T, np.eye(4)), path),
        lambda path: np.asarray(nibabel.load(path).dataobj),
    ),
    make_format_case(".h5", "h5py", write_hdf5, read_hdf5),
    make_format_case(".npy", "NumPy", np.save, np.load),
    Case(
        inputs.make_maps,
        make_storage_method(
            "`write_labels`, `read_labels`: `.ome.tif`",
            "a.ome.tif",
            io.write_labels,
            io.read_labels,
            lambda data: data.y_test,
        ),
        make_storage_method(
            "tifffile", "a.ome.tif", tifffile.imwrite, tifffile.imread, lambda data: data.y_test
        ),
    ),
    make_planar_case(".png"),
    make_planar_case(".jpg"),
    Case(
        inputs.make_section,
        Method("`read_image`: `.bmp`", make_bitmap_steps(io.read_image)),
        Method("imagecodecs (bmp)", make_bitmap_steps(imagecodecs.imread)),
    ),
    Case(
        inputs.make_volume,
        make_storage_method(
            "`write_image` of a `TimeSeries`, `read_time_series`",
            "a.tif",
            write_time_series,
            lambda path: list(io.read_time_series(path)),
        ),
        make_storage_method("tifffile, by page", "a.tif", tifffile.imwrite, read_tiff_pages),
    ),
    Case(
        inputs.make_tumors,
        make_storage_method(
            "`save`, `load`: a tissue forest",
            "a.skx",
            lambda path, model: skexpert.save(model, path),
            skexpert.load,
            fit_tissue_forest,
        ),
        make_storage_method(
            "skops: not compressed", "a.skops", write_skops, read_skops, fit_tissue_forest
        )._replace(imports=("skops.io",)),
    ),
    make_generator_case(
        "`make_sections`, 2 x 128 x 128",
        lambda scale, **seed: datasets.make_sections(2, scale_shape((128, 128), scale), **seed),
    ),
    make_generator_case(
        "`make_plaques`, 32 x 64 x 64",
        lambda scale, **seed: datasets.make_plaques(scale_shape((32, 64, 64), scale), **seed),
    ),
    make_generator_case(
        "`make_organs`, 64³",
        lambda scale, **seed: datasets.make_organs(
            1, scale_shape((64,) * 3, scale), size=50, **seed
        ),
    ),
    make_generator_case(
        "`make_tumours`, 20 x 24 x 20",
        lambda scale, **seed: datasets.make_tumours(1, scale_shape((20, 24, 20), scale), **seed),
    ),
    make_generator_case(
        "`make_nuclei`, 256 x 256",
        lambda scale, **seed: datasets.make_nuclei(scale_shape((256, 256), scale), **seed),
    ),
    make_generator_case(
        "`make_objects`, 40 images",
        lambda scale, **seed: datasets.make_objects(round(40 * scale), **seed),
    ),
]
