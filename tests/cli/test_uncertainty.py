"""``skexpert predict --uncertainty`` against the estimators and the public function."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline

from skexpert import GraphCutSegmenter, Image, PixelClassifier, PixelFeatures, save
from skexpert._core.lazy import block_planning, dask_arrays
from skexpert.cli import main
from skexpert.datasets import make_sections
from skexpert.io import read_image, read_labels, write_image
from skexpert.io._samples import reader
from skexpert.metrics import final_segmenter
from skexpert.segmentation import uncertainty
from skexpert.segmentation._inference import predict

SECTIONS, TRUTH = make_sections(4, (40, 48), random_state=0)
TRUTH = TRUTH.astype(np.uint16) * 700 + (SECTIONS > 200)
STACK = Image(SECTIONS, (50, 4, 4), "nm")
BANK = PixelFeatures(["gaussian", "sobel"], 1, per_section=True)


def make_classifier(features=BANK):
    return PixelClassifier(LinearDiscriminantAnalysis(), features, random_state=0)


def compute_expected(model, samples, method="predict"):
    weights = final_segmenter(model).decision_weights_
    maps = [uncertainty(p, weights) for p in model.predict_proba(samples)]
    return np.squeeze(getattr(model, method)(samples)), np.squeeze(maps)


def run_with_uncertainty(line):
    return main(["predict", *line.split(), "--uncertainty", "-q"])


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image("volume.tif", STACK)
    save(model := make_classifier().fit([STACK], [TRUTH]), "model.skx")
    return model


@pytest.fixture(params=["in memory", "lazy"])
def mode(request, monkeypatch):
    if request.param == "lazy":
        monkeypatch.setattr(reader, "get_working_memory", lambda: 1000)
        monkeypatch.setattr(block_planning, "_MAX_BLOCK_PIXELS", SECTIONS[0].size)
        monkeypatch.setattr(block_planning, "_MAX_COST_OVERHEAD", 0.5)


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".nii.gz", ".h5", ".zarr", ".npy"])
def test_uncertainty_is_written_in_each_format(suffix, mode, model):
    assert run_with_uncertainty(f"model.skx volume.tif -o out/cells{suffix}") == 0
    assert sorted(path.name for path in Path("out").iterdir()) == [
        f"cells-uncertainty{suffix}",
        f"cells{suffix}",
    ]
    labels, expected_map = compute_expected(model, [STACK])
    written = read_image(f"out/cells-uncertainty{suffix}", n_channels=1)
    assert_array_equal(np.asarray(written), expected_map, strict=True)
    assert_array_equal(np.asarray(read_labels(f"out/cells{suffix}")), labels, strict=True)
    assert suffix == ".npy" or written.spacing[0] / written.spacing[2] == pytest.approx(12.5)


def test_uncertainty_accompanies_probabilities(mode, model):
    assert run_with_uncertainty("model.skx volume.tif --probabilities -o p.tif") == 0
    probabilities, expected_map = compute_expected(model, [STACK], "predict_proba")
    assert_array_equal(read_image("p.tif"), probabilities)
    assert_array_equal(read_image("p-uncertainty.tif"), expected_map)


@pytest.mark.parametrize("output", ["r.tif", "r.zarr"])
@pytest.mark.parametrize("max_pixels", [2**22, 100])
def test_uncertainty_of_2d_model_on_stack(output, max_pixels, monkeypatch):
    monkeypatch.setattr(predict, "_MAX_SECTION_PIXELS", max_pixels)
    save(model := make_classifier().fit(SECTIONS, TRUTH), "planar.skx")
    assert run_with_uncertainty(f"planar.skx volume.tif -o {output}") == 0
    labels, expected_map = compute_expected(model, SECTIONS)
    assert_array_equal(read_labels(output), labels)
    assert_array_equal(read_image(output.replace("r.", "r-uncertainty.")), expected_map)


def test_result_directory_can_be_scored(model):
    for directory, stack in (("images", SECTIONS), ("masks", TRUTH)):
        Path(directory).mkdir()
        for i in range(2):
            write_image(f"{directory}/{i}.png", stack[i])
    assert run_with_uncertainty("model.skx images -o results") == 0
    labels, expected_map = compute_expected(model, [SECTIONS[1:2]])
    assert_array_equal(read_labels("results/1.png"), labels)
    assert_array_equal(read_image("results/uncertainty/1.tif"), expected_map)
    assert main(["score", "results", "--labels", "masks", "-q"]) == 0


@pytest.mark.parametrize("cut", [False, True])
def test_classifier_evaluates_each_pixel_once(cut, mode, monkeypatch):
    last = GraphCutSegmenter(make_classifier(None), smoothness=3) if cut else make_classifier(None)
    save(model := make_pipeline(BANK, last).fit([STACK], [TRUTH]), "pipeline.skx")
    labels, expected_map = compute_expected(model, [STACK])
    rows, original = [], LinearDiscriminantAnalysis.decision_function
    monkeypatch.setattr(
        LinearDiscriminantAnalysis,
        "decision_function",
        lambda self, X: rows.append(len(X)) or original(self, X),
    )
    assert run_with_uncertainty("pipeline.skx volume.tif -o r.tif") == 0
    assert sum(rows) == SECTIONS.size
    assert_array_equal(read_labels("r.tif"), labels)
    assert_array_equal(read_image("r-uncertainty.tif"), expected_map)


@pytest.mark.parametrize("mode", ["lazy"], indirect=True)
def test_interrupted_run_resumes(mode, model, monkeypatch):
    computed_blocks, original = [], dask_arrays._DaskAdapter.__getitem__

    def compute(self, index):
        computed_blocks.append(index)
        if len(computed_blocks) == 3:
            raise KeyboardInterrupt
        return original(self, index)

    monkeypatch.setattr(dask_arrays._DaskAdapter, "__getitem__", compute)
    assert run_with_uncertainty("model.skx volume.tif -o out/r.zarr") == 130
    assert not list(Path("out").glob("r*"))
    assert run_with_uncertainty("model.skx volume.tif -o out/r.zarr --memory 1G") == 0
    assert len(computed_blocks) == len(SECTIONS) + 1
    assert sorted(path.name for path in Path("out").iterdir()) == ["r-uncertainty.zarr", "r.zarr"]
    labels, expected_map = compute_expected(model, [STACK])
    assert_array_equal(read_labels("out/r.zarr"), labels)
    assert_array_equal(read_image("out/r-uncertainty.zarr"), expected_map)


def test_uncertainty_map_needs_overwrite(capsys):
    Path("volume.tif").rename("r-uncertainty.tif")
    assert run_with_uncertainty("model.skx r-uncertainty.tif -o r.tif --overwrite") == 1
    assert "r-uncertainty.tif is an input" in capsys.readouterr().err
    write_image("volume.tif", STACK)
    assert run_with_uncertainty("model.skx volume.tif -o r.tif") == 1
    assert "r-uncertainty.tif exists already" in capsys.readouterr().err
    assert run_with_uncertainty("model.skx volume.tif -o r.obj --meshes") == 1
    assert "not poses or meshes" in capsys.readouterr().err
    assert_array_equal(read_image("r-uncertainty.tif"), SECTIONS)
    assert not Path("r.tif").exists()
