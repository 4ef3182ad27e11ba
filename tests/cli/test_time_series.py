"""Every command on time series, and on files with several series."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support.command_line import run_command

from skexpert import Image, PixelClassifier, PixelFeatures, SuperSlicingTransformer, load, save
from skexpert.datasets import make_plaques, make_sections
from skexpert.io import TimeSeries, read_time_series, write_annotations, write_image

FRAMES, MASKS = make_sections(6, (32, 40), random_state=0)
MASKS = MASKS.astype(np.uint8)
VOLUMES = FRAMES.reshape(2, 3, 32, 40)


def save_movie(name, data, pixel_size=0.5):
    metadata = {
        "axes": "TZYX" if data.ndim == 4 else "TYX",
        "unit": "um",
        "spacing": 2,
        "finterval": 30,
    }
    tifffile.imwrite(name, data, imagej=True, resolution=(1 / pixel_size,) * 2, metadata=metadata)


def read_movie(name):
    with tifffile.TiffFile(name) as file:
        layout = (file.series[0].axes, file.pages[0].resolution, file.imagej_metadata["finterval"])
        return file.asarray(), layout


def fit_model(image, labels):
    model = PixelClassifier(
        LinearDiscriminantAnalysis(), PixelFeatures("gaussian", 1), random_state=0
    )
    save(model.fit([image], [labels]), "model.skx")
    return model


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_movie("movie.tif", FRAMES)
    save_movie("masks.tif", MASKS)
    save_movie("volumes.tif", VOLUMES)


def test_predict_resamples_each_frame_and_score_reads_result(capsys):
    model = fit_model(Image(FRAMES[0], 1, "um"), MASKS[0])
    expected = np.stack(model.predict([Image(frame, 0.5, "um") for frame in FRAMES]))
    assert run_command("predict model.skx movie.tif --time 1-4 --uncertainty -o a.tif") == 0
    labels, layout = read_movie("a.tif")
    assert_array_equal(labels, expected[1:5])
    assert layout == read_movie("a-uncertainty.tif")[1] == ("TYX", (2, 2), 30)
    assert run_command("predict model.skx movie.tif --sections 1-4 --probabilities -o p.h5") == 0
    for inputs in ("a.tif", "p.h5", "model.skx movie.tif"):
        capsys.readouterr()
        assert run_command(f"score {inputs} --labels masks.tif --time 1-4 --json") == 0
        error = json.loads(capsys.readouterr().out)["pixel_error"]
        assert_allclose(error, np.mean(expected[1:5] != MASKS[1:5]), atol=0.05 * ("p." in inputs))
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("lazy", [False, True])
def test_predict_segments_stack_of_each_time_point(lazy, monkeypatch):
    if lazy:
        monkeypatch.setattr("skexpert.io._samples.reader.get_working_memory", lambda: 1000)
    stacks = [Image(volume, (2, 0.5, 0.5), "um") for volume in VOLUMES]
    model = fit_model(stacks[0], MASKS[:3])
    assert run_command("predict model.skx volumes.tif --probabilities --uncertainty -o a.zarr") == 0
    result = read_time_series("a.zarr")
    assert_allclose(np.stack(list(result)), np.stack(model.predict_proba(stacks)), atol=1e-5)
    assert (result.interval, result[1].spacing) == (30, (2, 0.5, 0.5))


@pytest.mark.parametrize("spacing", [None, (2, 0.5, 0.5)])
def test_only_uncalibrated_stack_model_spans_frames(spacing):
    model = fit_model(Image(FRAMES, spacing, spacing and "um"), MASKS)
    along_time = model.predict([FRAMES])[0]
    by_frame = np.concatenate(model.predict(list(FRAMES[:, np.newaxis])))
    assert (along_time != by_frame).any()
    assert run_command("predict model.skx movie.tif -o a.tif") == 0
    labels, layout = read_movie("a.tif")
    assert_array_equal(labels, by_frame if spacing else along_time)
    assert layout == ("TYX", (2, 2), 30)


def test_predict_prints_volumes_of_cine_scan(capsys):
    file = nibabel.Nifti1Image(VOLUMES.T, np.diag([-2.0, 2, 10, 1]))
    file.header.set_xyzt_units("mm", "msec")
    file.header["pixdim"][4] = 40
    nibabel.save(file, "cine.nii")
    fit_model(Image(VOLUMES[0], (10, 2, 2), "mm"), MASKS[:3])
    assert run_command("predict model.skx cine.nii -o a.nii") == 0
    result = nibabel.load("a.nii")
    assert result.header.get_zooms() == (2, 2, 10, 40)
    assert np.mean(result.get_fdata().T.reshape(MASKS.shape) == MASKS) > 0.75
    header, *rows = (line.split("\t") for line in capsys.readouterr().out.splitlines())
    assert header == ["file", "time", "class 1 (ml)"]
    assert_allclose([float(row[2]) for row in rows], result.get_fdata().sum((0, 1, 2)) * 0.04)


def test_each_series_gets_result(capsys):
    model = fit_model(FRAMES[0], MASKS[0])
    for name, data in {"scan.ome.tif": FRAMES, "truth.ome.tif": MASKS}.items():
        with tifffile.TiffWriter(name) as writer:
            writer.write(data[:2], metadata={"axes": "TYX"})
            writer.write(data[2], metadata={"Name": "B2"})
    expected = np.stack(model.predict(list(FRAMES[:3])))
    assert run_command("predict model.skx scan.ome.tif -o out") == 0
    assert_array_equal(tifffile.imread("out/scan_series0.tif"), expected[:2])
    assert run_command("predict model.skx scan.ome.tif --series B2 -o a.tif") == 0
    assert_array_equal(tifffile.imread("a.tif"), expected[2])
    Path("truth.ome.tif").rename("scan_mask.ome.tif")
    assert run_command("score out --labels scan_mask.ome.tif --json") == 0
    error = json.loads(capsys.readouterr().out)["pixel_error"]
    assert_allclose(error, np.mean(expected != MASKS[:3]))
    assert run_command("predict model.skx scan.ome.tif -o b.tif") == 1
    assert "select one with --series" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "shapes", "spacing"),
    [
        ("--labels masks.tif --time 0,4", [(32, 40)] * 2, (0.5, 0.5)),
        ("--labels masks.tif --time 1-4 --neighbors dis", [(4, 32, 40)], None),
        ("--labels rois.zip", [(32, 40)], (0.5, 0.5)),
    ],
)
def test_train_takes_frames_as_images_or_stack(options, shapes, spacing, monkeypatch):
    fitted_images = []
    monkeypatch.setattr(
        "skexpert.ConvolutionalSegmenter.fit", lambda self, X, y: fitted_images.extend(X)
    )
    write_annotations("rois.zip", {2: MASKS[2]})
    assert run_command(f"train movie.tif {options} -o a.skx") == 0
    assert [image.shape for image in fitted_images] == shapes
    assert fitted_images[0].spacing == spacing
    assert hasattr(load("a.skx"), "label_classes_") == ("zip" in options)


def test_superslice_divides_interval_or_section_step():
    transformer = SuperSlicingTransformer(2)
    assert run_command("superslice movie.tif --time 0-2 --subframes 2 --float -o a.tif") == 0
    frames, layout = read_movie("a.tif")
    assert_allclose(frames, transformer.fit_transform([FRAMES[:3]])[0])
    assert layout == ("TYX", (2, 2), 15)
    assert run_command("superslice volumes.tif --subframes 2 --float -o b.tif") == 0
    volumes, layout = read_movie("b.tif")
    assert_allclose(volumes[1], transformer.fit_transform([VOLUMES[1]])[0])
    assert (layout, read_time_series("b.tif")[0].spacing[0]) == (("TZYX", (2, 2), 30), 1)


def test_plaques_are_counted_at_each_time_point(capsys):
    options = {"density": 900, "empty_space": False}
    brains = [make_plaques((16, 48, 48), random_state=seed, **options)[0] for seed in (0, 1)]
    write_image("brain.tif", TimeSeries(brains, 7, "day"))
    assert run_command("plaques brain.tif --threshold 0.5 --save-labels -o out") == 0
    labels = read_time_series("out/labels/brain.tif", labels=True)
    counts = pd.read_csv("out/plaques.csv").groupby("time").size()
    assert counts.to_dict() == {time: len(np.unique(labels[time])) - 1 for time in (0, 1)}
    assert (labels.interval, labels.unit) == (7, "day")
    assert run_command("plaques movie.tif -o other") == 1
    assert "give --axes ZYX" in capsys.readouterr().err
