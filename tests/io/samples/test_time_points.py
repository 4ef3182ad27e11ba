"""Time points and series as samples, paired with labels for all or some of them."""

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.foreign_files import make_noise

from skexpert import Image
from skexpert.io import read_predictions, read_samples, write_annotations, write_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VOLUMES = make_noise(4, 3, 8, 9)
MOVIES = {"TYX": VOLUMES[:, 0], "TZYX": VOLUMES}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_movie(name, data):
    metadata = {
        "axes": "TZYX" if data.ndim == 4 else "TYX",
        "unit": "um",
        "spacing": 2,
        "finterval": 9,
    }
    tifffile.imwrite(name, data, imagej=True, resolution=(2, 2), metadata=metadata)


def save_series(name, arrays):
    with tifffile.TiffWriter(name) as writer:
        for data in arrays:
            writer.write(data)


def assert_time_points(samples, data, times):
    assert [files.time for files in samples.image_files] == times
    assert_array_equal(np.stack(samples.images), data[times])
    assert_array_equal(np.stack(samples.labels), data[times] // 64)


@pytest.mark.filterwarnings("ignore:.*stored as RGB:DeprecationWarning")
@pytest.mark.parametrize("axes", MOVIES)
@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}, None])
def test_labels_need_not_name_time_axis(axes, options):
    data = MOVIES[axes]
    save_movie("a.tif", data)
    name = "b.npy" if options is None else "b.tif"
    for time, times in [(None, [0, 1, 2, 3]), ([0, slice(2, None)], [0, 2, 3]), (1, [1])]:
        for labels in (data // 64, data[times].squeeze() // 64):
            np.save(name, labels) if options is None else tifffile.imwrite(name, labels, **options)
            samples = read_samples("a.tif", name, time=time)
            assert_time_points(samples, data, times)
    assert samples.images[0].spacing[-2:] == (0.5, 0.5)
    with pytest.raises(ValueError, match=r"4 time points.* but b.* has 1. Select .* with time"):
        read_samples("a.tif", name)


@pytest.mark.parametrize("axes", MOVIES)
def test_label_files_are_selected_time_points(axes):
    data = MOVIES[axes]
    save_movie("a.tif", data)
    for time in (1, 3):
        write_image(f"mask_t{time}.tif", data[time] // 64)
    assert_time_points(read_samples("a.tif", "mask_*", time=[1, 3]), data, [1, 3])


def test_time_points_without_scribbles_are_omitted():
    scribbles = VOLUMES // 64
    scribbles[[0, 2]] = 0
    save_movie("a.tif", VOLUMES)
    save_movie("b.tif", scribbles)
    assert_time_points(read_samples("a.tif", "b.tif", scribbles=True, unlabeled=0), VOLUMES, [1, 3])


def test_sections_select_frames_or_sections_of_each_time_point():
    for axes, data in MOVIES.items():
        save_movie(f"{axes}.tif", data)
        save_movie(f"{axes}_mask.tif", data // 64)
    assert_time_points(read_samples("TYX.tif", "TYX_mask.tif", sections=2), MOVIES["TYX"], [2])
    samples = read_samples("TZYX.tif", "TZYX_mask.tif", sections=slice(1, 3), time=3)
    assert_time_points(samples, VOLUMES[:, 1:], [3])
    assert_array_equal(read_samples("TYX.tif", sections=3).images, MOVIES["TYX"][3:])
    with pytest.raises(ValueError, match="time includes the index 4"):
        read_samples("TZYX.tif", time=4)


def test_consecutive_frames_form_stacks_without_spacing():
    data = MOVIES["TYX"]
    save_movie("a.tif", data)
    save_movie("b.tif", data // 64)
    samples = read_samples("a.tif", "b.tif", time=[0, slice(2, 4)], time_as_sections=True)
    assert [(len(image), image.spacing) for image in samples.images] == [(1, None), (2, None)]
    assert_array_equal(samples.images[1], data[2:])
    assert_array_equal(samples.labels[1], data[2:] // 64)
    assert read_samples("a.tif", "b.tif", spacing=(3, 1, 1)).images[0].spacing == (3, 1, 1)


@pytest.mark.parametrize(
    ("header", "options", "sample_count"),
    [
        (("msec", 40), {}, 4),
        (("msec", 40), {"n_channels": 4}, 1),
        (("msec", 40), {"axes": "CZYX"}, 1),
        (("msec", 40), {"labels": "volume.nii"}, 1),
        (("sec", 1), {}, 1),
        (("sec", 1), {"n_channels": 1}, 4),
        (("sec", 1), {"labels": "a.nii"}, 4),
        (("unknown", 1), {}, 1),
        (("unknown", 1), {"axes": "TZYX"}, 4),
        (("unknown", 1), {"time": slice(0, 2)}, 2),
    ],
)
def test_nifti_fourth_axis_is_time_or_channels(header, options, sample_count):
    file = nibabel.Nifti1Image(VOLUMES.T, np.eye(4))
    file.header.set_xyzt_units("mm", header[0])
    file.header["pixdim"][4] = header[1]
    nibabel.save(file, "a.nii")
    nibabel.save(nibabel.Nifti1Image(VOLUMES[0].T, np.eye(4)), "volume.nii")
    images = read_samples("a.nii", **options).images
    assert len(images) == sample_count
    assert_array_equal(
        images[-1], np.moveaxis(VOLUMES, 0, -1) if sample_count == 1 else VOLUMES[sample_count - 1]
    )


def test_series_pair_by_index_or_by_name():
    data = MOVIES["TYX"]
    save_series("a.ome.tif", data)
    save_series("b.ome.tif", data // 64)
    for index in (1, 3):
        write_image(f"a_series{index}_mask.tif", data[index] // 64)
    for labels, options, indices in [
        ("b.ome.tif", {}, [0, 1, 2, 3]),
        ("b.ome.tif", {"series": [3, 1]}, [3, 1]),
        ("*mask.tif", {"series": [1, 3]}, [1, 3]),
        ("*mask.tif", {"scribbles": True}, [1, 3]),
        ("a_series3_mask.tif", {"series": 3}, [3]),
    ]:
        samples = read_samples("a.ome.tif", labels, **options)
        assert [files.series for files in samples.image_files] == indices
        assert_array_equal(samples.images, data[indices])
        assert_array_equal(samples.labels, data[indices] // 64)
    with pytest.raises(ValueError, match=r"a\.ome\.tif \(series 0\) has no label image"):
        read_samples("a.ome.tif", "*mask.tif")


def test_level_applies_to_labels_that_have_it(monkeypatch):
    monkeypatch.setattr("skexpert.io._formats.zarr_pyramid._MAX_LEVEL_PIXELS", 10)
    monkeypatch.setattr("skexpert.io._formats.zarr_pyramid._MAX_LEVEL_LENGTH", 2)
    labels = np.kron(make_noise(4, 5) // 64, np.ones((2, 2), np.uint8))
    write_image("a.zarr", Image(labels * 9, 1, "nm"))
    write_image("full.zarr", labels)
    write_image("half.zarr", labels[::2, ::2])
    for name in ("full.zarr", "half.zarr"):
        samples = read_samples("a.zarr", name, level=1)
        assert samples.images[0].spacing == (2, 2)
        assert_array_equal(samples.labels[0], labels[::2, ::2])


@pytest.mark.parametrize("axes", MOVIES)
@pytest.mark.parametrize("times", [[2], [1, 2]])
def test_predictions_or_labels_hold_only_selected_time_points(axes, times):
    data = MOVIES[axes]
    save_movie("all.tif", data)
    if len(times) == 1:
        write_image("some.tif", data[times[0]])
    else:
        save_movie("some.tif", data[times])
    for names in [("all.tif", "some.tif"), ("some.tif", "all.tif")]:
        samples = read_predictions(*names, time=times)
        assert_array_equal(samples.images, data[times])
        assert_array_equal(samples.labels, data[times])


@pytest.mark.parametrize("name", ["a.zip", "a.geojson"])
def test_annotated_time_points_are_samples(name):
    ids = np.zeros((2, 8, 9), np.uint8)
    ids[0, 1:4, 2:5] = 1
    ids[1, 4:7, 1:3] = 2
    save_movie("a.tif", MOVIES["TYX"])
    write_annotations(name, {1: ids[0], 3: ids[1]})
    samples = read_samples("a.tif", name)
    assert [files.time for files in samples.image_files] == [1, 3]
    assert_array_equal(samples.labels, ids > 0)
    assert_array_equal(read_samples("a.tif", name, instances=True).labels, ids)
    assert_array_equal(read_predictions("a.tif", name).labels, ids > 0)
