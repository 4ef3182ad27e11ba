"""Reading and writing time series, against the formats' own libraries."""

import tracemalloc

import dask.array as da
import h5py
import nibabel
import numpy as np
import pytest
import sklearn
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from support.foreign_files import make_noise

from skexpert import Image
from skexpert.io import (
    TimeSeries,
    read_image,
    read_labels,
    read_time_series,
    write_image,
    write_labels,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SUFFIXES = [".tif", ".ome.tif", ".nii.gz", ".h5", ".zarr", ".npy"]
MOVIE = make_noise(4, 3, 8, 9, 2)


def make_series(data=MOVIE[..., 0], **options):
    return TimeSeries([Image(item, (2, 0.5, 0.25), "um", **options) for item in data], 30, "s")


def save_cine(path, data, affine, interval=40, unit="msec"):
    """Save ``data`` with the axes (x, y, z, t)."""
    file = nibabel.Nifti1Image(data, affine)
    file.header.set_xyzt_units("mm", unit)
    file.header["pixdim"][4] = interval
    nibabel.save(file, path)


@pytest.mark.parametrize("lazy", [False, True])
def test_imagej_hyperstack_gives_calibrated_time_points(tmp_path, lazy):
    metadata = {"axes": "TZCYX", "unit": "um", "spacing": 2, "finterval": 3, "tunit": "hr"}
    stored = np.moveaxis(MOVIE, -1, 2)
    tifffile.imwrite(tmp_path / "a.tif", stored, imagej=True, resolution=(4, 2), metadata=metadata)
    series = read_time_series(tmp_path / "a.tif", lazy=lazy)
    assert (len(series), series.interval, series.unit) == (4, 3, "hr")
    assert_array_equal(np.stack(list(series)), MOVIE)
    image = read_image(tmp_path / "a.tif", time=2, lazy=lazy)
    assert_array_equal(image, MOVIE[2])
    assert image.spacing == series[-1].spacing == (2, 0.5, 0.25)
    with pytest.raises(ValueError, match=r"4 time points .* select one with time"):
        read_image(tmp_path / "a.tif")
    with pytest.raises(ValueError, match="only 4 time point"):
        read_image(tmp_path / "a.tif", time=4)
    with pytest.raises(ValueError, match="non-negative integer"):
        read_image(tmp_path / "a.tif", time=-1)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("lazy", [False, True])
def test_planar_series_is_stack_without_length_and_keeps_calibration(tmp_path, suffix, lazy):
    frames = MOVIE[:, 0, ..., 0]
    metadata = {"axes": "TYX", "unit": "um", "spacing": 0.4, "finterval": 30}
    tifffile.imwrite(tmp_path / "a.tif", frames, imagej=True, resolution=(4, 2), metadata=metadata)
    stack = read_image(tmp_path / "a.tif", lazy=lazy)
    assert (stack.shape, stack.spacing) == (frames.shape, None)
    write_labels(tmp_path / f"b{suffix}", stack.result(stack.data > 60))
    series = read_time_series(tmp_path / f"b{suffix}", labels=True)
    assert_array_equal(np.stack(list(series)), frames > 60)
    assert (series.interval, series.unit, series[1].spacing) == (30, "s", (0.5, 0.25))


def test_spacing_describes_frames_or_declares_sections(tmp_path):
    write_image(
        tmp_path / "a.tif", TimeSeries([Image(item) for item in MOVIE[:, 0, ..., 0]], 5, "s")
    )
    time_axis = read_image(tmp_path / "a.tif", spacing=(2, 3), unit="nm").time_axis
    assert (time_axis.pixel_size, time_axis.pixel_unit, time_axis.interval) == ((2, 3), "nm", 5)
    stack = read_image(tmp_path / "a.tif", spacing=(1, 2, 3))
    assert (stack.spacing, stack.time_axis) == ((1, 2, 3), None)
    assert read_image(tmp_path / "a.tif", axes="ZYX").time_axis is None


def test_written_series_matches_reference_readers(tmp_path):
    series = make_series(MOVIE, channel_axis=-1, channel_names=("DAPI", "GFP"))
    for suffix in SUFFIXES:
        write_image(tmp_path / f"a{suffix}", series)
        actual = read_time_series(tmp_path / f"a{suffix}")
        assert_array_equal(np.stack(list(actual)), MOVIE)
        assert (actual.interval, actual[3].spacing) == (30, (2, 0.5, 0.25))
        assert actual[3].channel_names == (None if "nii" in suffix else ("DAPI", "GFP"))
    assert len(list(tmp_path.iterdir())) == len(SUFFIXES)
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert (file.series[0].axes, file.imagej_metadata["finterval"]) == ("TZCYX", 30)
        assert_array_equal(file.asarray(), np.moveaxis(MOVIE, -1, 2))
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as file:
        assert file.series[0].axes == "TZCYX"
        assert 'TimeIncrement="30.0"' in file.ome_metadata
    file = nibabel.load(tmp_path / "a.nii.gz")
    assert_array_equal(file.dataobj, MOVIE.transpose(3, 2, 1, 0, 4))
    assert file.header.get_zooms()[:4] == (0.25, 0.5, 2, 30)
    assert file.header.get_xyzt_units() == ("micron", "sec")
    with h5py.File(tmp_path / "a.h5") as file:
        assert [dimension.label for dimension in file["data"].dims] == list("tzyxc")
        assert_array_equal(file["data"], MOVIE)
    group = zarr.open_group(tmp_path / "a.zarr", mode="r")
    (multiscale,) = group.attrs["multiscales"]
    assert multiscale["axes"][0] == {"name": "t", "type": "time", "unit": "second"}
    (transformation,) = multiscale["datasets"][0]["coordinateTransformations"]
    assert transformation["scale"] == [30, 1, 2, 0.5, 0.25]
    assert_array_equal(group["0"], np.moveaxis(MOVIE, -1, 1))


@pytest.mark.parametrize("section_count", [1, 3])
def test_cine_nifti_result_overlays_input(tmp_path, section_count):
    data = make_noise(9, 8, section_count, 4)
    affine = np.array([[0, -1.5, 0, 10], [-1.25, 0, 0, 20], [0, 0, 8, 30], [0, 0, 0, 1]])
    save_cine(tmp_path / "a.nii", data, affine)
    assert read_image(tmp_path / "a.nii").n_channels == 4
    series = read_time_series(tmp_path / "a.nii")
    write_labels(tmp_path / "b.nii", series.map(lambda image: image.result(image > 60)))
    names = ["b.nii"]
    if section_count == 1:
        stack = read_image(tmp_path / "a.nii", axes="TZYX")
        write_labels(tmp_path / "c.nii", stack.result(stack > 60))
        names.append("c.nii")
    for name in names:
        file = nibabel.load(tmp_path / name)
        assert_array_equal(file.dataobj, data > 60)
        assert_allclose(file.affine, affine)
        assert (file.header["pixdim"][4], file.header.get_xyzt_units()) == (40, ("mm", "msec"))


def test_ome_time_stamps_give_interval(tmp_path):
    metadata = {"axes": "TYX", "Plane": {"DeltaT": [1, 501, 1002, 1501], "DeltaTUnit": ["ms"] * 4}}
    tifffile.imwrite(tmp_path / "a.ome.tif", MOVIE[:, 0, ..., 0], metadata=metadata)
    series = read_time_series(tmp_path / "a.ome.tif")
    assert (series.interval, series.unit) == (0.5, "s")


def test_black_frame_of_color_series_stays_color(tmp_path):
    frames = make_noise(3, 8, 9, 3)
    frames[0] = 0
    tifffile.imwrite(tmp_path / "a.tif", frames, imagej=True, metadata={"axes": "TYXS"})
    series = read_time_series(tmp_path / "a.tif")
    series[1].data[:] = 0
    assert_array_equal(np.stack(list(series)), frames)


def test_label_dtype_and_colors_depend_on_all_time_points(tmp_path):
    labels = np.zeros((3, 2, 8, 9), np.int64)
    for value, dtype in [(300, np.uint16), (0x1FF0000, np.uint8)]:
        labels[2, 1, :4] = value
        write_labels(tmp_path / "a.tif", make_series(labels))
        assert tifffile.imread(tmp_path / "a.tif").dtype == dtype
        assert_array_equal(read_labels(tmp_path / "a.tif", time=2), labels[2])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_computed_time_points_are_written_as_loaded_ones(tmp_path, suffix):
    series = make_series(MOVIE, channel_axis=-1, channel_names=("dapi", "gfp"))
    write_image(tmp_path / f"a{suffix}", series)
    write_image(tmp_path / f"b{suffix}", series.map(lambda image: image))
    loaded, computed = (read_time_series(tmp_path / f"{name}{suffix}") for name in "ab")
    assert_array_equal(np.stack(list(loaded)), MOVIE, strict=True)
    assert_array_equal(np.stack(list(computed)), MOVIE, strict=True)
    assert (loaded[0].spacing, loaded[0].channel_names) == (
        computed[0].spacing,
        computed[0].channel_names,
    )


def test_lazy_time_points_are_written(tmp_path):
    write_image(tmp_path / "a.h5", make_series(da.from_array(MOVIE, 5), channel_axis=-1))
    with h5py.File(tmp_path / "a.h5") as file:
        assert_array_equal(file["data"], MOVIE)


def test_interrupted_write_resumes_at_missing_time_point(tmp_path):
    computed = []

    def invert(image):
        computed.append(image)
        if len(computed) == 4:
            raise KeyboardInterrupt
        return image.result(255 - image)

    with pytest.raises(KeyboardInterrupt):
        write_image(tmp_path / "a.tif", make_series().map(invert), resume="key")
    assert not (tmp_path / "a.tif").exists()
    write_image(tmp_path / "a.tif", make_series().map(invert), resume="key")
    assert len(computed) == 6  # The first time point supplies the calibration again.
    assert_array_equal(tifffile.imread(tmp_path / "a.tif"), 255 - MOVIE[..., 0])


def test_series_is_converted_in_bounded_memory(tmp_path):
    data = np.broadcast_to(make_noise(4, 256, 256), (48, 4, 256, 256))
    tifffile.imwrite(tmp_path / "a.tif", data, imagej=True, metadata={"axes": "TZYX"})
    tracemalloc.start()
    try:
        with sklearn.config_context(working_memory=16):
            series = read_time_series(tmp_path / "a.tif")
            write_labels(tmp_path / "b.tif", series.map(lambda image: image.result(image > 60)))
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 2
    finally:
        tracemalloc.stop()
    assert_array_equal(tifffile.imread(tmp_path / "b.tif"), data > 60)


def test_unwritable_series_is_rejected(tmp_path):
    images = [Image(np.eye(4)), Image(np.eye(5))]
    with pytest.raises(ValueError, match=r"time point 1 has \(5, 5\)"):
        write_image(tmp_path / "a.tif", TimeSeries(images))
    with pytest.raises(ValueError, match="PNG cannot hold a time series"):
        write_labels(tmp_path / "a.png", TimeSeries(images))
    with pytest.raises(ValueError, match="is empty"):
        write_image(tmp_path / "a.tif", TimeSeries([]))
    assert not list(tmp_path.iterdir())
