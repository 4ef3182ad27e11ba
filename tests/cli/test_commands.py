import json
import sys

import numpy as np
import PIL.Image
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from support.command_line import run_command

import skexpert
from skexpert import Image, metrics
from skexpert.datasets import make_sections
from skexpert.io import read_image, read_labels, write_image

SPACING = (50, 4, 4)
VOLUME, LABELS = make_sections(6, (40, 48), cell_size=18, random_state=0)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A stack and a directory of color images, with a model trained on each."""
    root = tmp_path_factory.mktemp("données du labo")
    write_image(root / "volume.tif", Image(VOLUME, SPACING, "nm"))
    write_image(root / "labels.tif", LABELS)
    for directory in ("images", "masks", "sections"):
        (root / directory).mkdir()
    for i, (section, labels) in enumerate(zip(VOLUME, LABELS, strict=True)):
        color = np.dstack([section, section // (1 + i % 3), section])  # two are gray
        PIL.Image.fromarray(color[: 40 - i]).save(root / f"images/cell{8 + i}.png")
        mask = labels[: 40 - i] * 255 if i else labels == 1
        PIL.Image.fromarray(mask).save(root / f"masks/cell{8 + i}_mask.PNG")
        PIL.Image.fromarray(section).save(root / f"sections/z{8 + i}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert (
            run_command("train volume.tif --labels labels.tif --sections 0-3 --stages 1 -o 3d.skx")
            == 0
        )
        assert (
            run_command("train images --labels masks --transformations none --stages 1 -o 2d.skx")
            == 0
        )
    return root


@pytest.fixture(autouse=True)
def working_directory(data_directory, tmp_path, monkeypatch):
    for path in data_directory.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fit_calls(monkeypatch):
    """Stop each training as it starts, and record what it was given."""
    calls = []

    def fit(self, X, y):
        calls.append((self, X, y))
        raise KeyboardInterrupt

    monkeypatch.setattr(skexpert.ConvolutionalSegmenter, "fit", fit)
    return calls


def test_stack_is_trained_predicted_and_scored(capsys):
    model = skexpert.load("3d.skx")
    held_out = [Image(VOLUME[4:], SPACING, "nm")]
    expected = model.predict(held_out)[0]
    assert run_command("predict 3d.skx volume.tif --sections 4- -o new/result.tif -j 1") == 0
    result = read_labels("new/result.tif")
    assert_array_equal(result, expected)
    assert (result.spacing, result.unit) == (SPACING, "nm")
    assert run_command("predict 3d.skx volume.tif --sections 4-5 -o p.tif --probabilities") == 0
    assert_array_equal(read_image("p.tif"), model.predict_proba(held_out)[0])

    for inputs in ("new/result.tif", "3d.skx volume.tif"):
        capsys.readouterr()
        assert (
            run_command(f"score {inputs} --labels labels.tif --sections 4-5 --membranes --json -q")
            == 0
        )
        out, err = capsys.readouterr()
        scores = json.loads(out)
        assert scores["classes"]["1"]["f1"] == metrics.f1_score(LABELS[4:], expected.data) > 0.55
        assert scores["v_rand"] == metrics.v_rand(LABELS[4:], expected.data)
        assert err == ""


def test_score_accepts_probabilities_with_partial_labels(capsys):
    assert run_command("predict 3d.skx volume.tif -o p.tif --probabilities") == 0
    write_image("some.tif", LABELS[4:])
    assert run_command("score p.tif --labels some.tif --sections 4- --membranes --json") == 0
    scores, p = json.loads(capsys.readouterr().out), read_image("p.tif")[4:, ..., 1]
    assert scores["classes"]["1"]["f1"] == metrics.f1_score(LABELS[4:], p > 0.5)
    best = metrics.best_threshold(metrics.v_rand, LABELS[4:], p)
    assert (scores["best_v_rand"], scores["best_v_rand_threshold"]) == best


def test_train_rejects_misaligned_section_files(fit_calls, capsys):
    for z in (1, 2):
        write_image(f"z{8 + z}_mask.png", LABELS[z])
    assert run_command("train sections --stack --labels 'z*_mask.png' --sections 0-1 -o m.skx") == 1
    assert "z9_mask.png would be paired with sections/z8.png" in capsys.readouterr().err
    assert (
        run_command("train sections --stack --labels 'z*_mask.png' --sections 1-2 -o m.skx") == 130
    )
    assert_array_equal(fit_calls[0][1][0], VOLUME[1:3])


def test_predict_writes_a_directory_of_rgb_images(capsys):
    assert run_command("predict 2d.skx images --sections 3- -o results") == 0
    names = [f"cell{i}.png" for i in (11, 12, 13)]
    images = [np.array(PIL.Image.open(f"images/{name}")) for name in names]
    results = [np.array(PIL.Image.open(f"results/{name}")) for name in names]
    for result, expected in zip(results, skexpert.load("2d.skx").predict(images), strict=True):
        assert_array_equal(result, expected)
        assert set(np.unique(result)) == {0, 255}
    truths = [LABELS[i, : 40 - i] for i in (3, 4, 5)]
    iou = metrics.iou_score(truths, results, pooled=False)
    for line in ("results", "results --sections 3-5", "2d.skx images --sections 3-5"):
        assert run_command(f"score {line} --labels masks") == 0
        assert capsys.readouterr().out.split()[-2:] == ["foreground_iou_per_image", f"{iou:.4g}"]


def test_predict_applies_2d_model_per_section():
    assert run_command("predict 2d.skx volume.tif -o result.tif") == 0
    expected = skexpert.load("2d.skx").predict(np.stack([VOLUME] * 3, axis=-1))
    assert_array_equal(read_labels("result.tif"), expected)
    assert read_labels("result.tif").spacing == SPACING


def test_predict_applies_3d_model_to_section_files():
    model = skexpert.load("3d.skx")
    assert run_command("predict 3d.skx sections/z8.png -o one.png") == 0
    assert_array_equal(read_labels("one.png"), model.predict([VOLUME[:1]])[0][0])
    assert run_command("predict 3d.skx sections --stack --spacing 50 4 4 --unit nm -o out") == 0
    result = read_labels("out/sections.tif")
    assert_array_equal(result, model.predict([Image(VOLUME, SPACING, "nm")])[0])
    assert result.spacing == SPACING


def test_predict_restores_scribble_colors(tmp_path):
    strokes = np.uint8([[0, 0, 255, 255], [255, 0, 0, 255]])[LABELS[1]]
    strokes[np.arange(40) % 4 > 0] = 0
    PIL.Image.fromarray(strokes).save("z9_scribbles.png")
    prior = "--class-prior '#0000ff=0.7,#ff0000=0.3'"
    assert (
        run_command(f"train sections --scribbles z9_scribbles.png {prior} --stages 1 -o m.skx") == 0
    )
    assert run_command("predict m.skx sections/z9.png -o out.png") == 0
    red, green, blue = np.moveaxis(np.array(PIL.Image.open("out.png")), -1, 0)
    assert not green.any()
    assert (red != blue).all()
    assert metrics.f1_score(LABELS[1], red) > 0.6


def test_train_reports_estimated_spacing(capsys):
    assert run_command("train sections --stack --labels labels.tif --stages 1 -o m.skx") == 0
    assert f"{skexpert.load('m.skx').anisotropy_:.3g} times a pixel" in capsys.readouterr().err


def test_train_passes_options_and_handles_interrupt(fit_calls, tmp_path, capsys):
    options = "--neighbors --seed 5 --normalize 0,255 --class-prior balanced --spacing 9,1,1 -q"
    assert (
        run_command(f"train volume.tif --scribbles labels.tif --unlabeled 7 {options} -o m.skx")
        == 130
    )
    assert capsys.readouterr().err == "skexpert: interrupted\n"
    assert not list(tmp_path.glob("*m.skx"))
    ((model, X, _),) = fit_calls
    expected = {"neighbors": "dis", "random_state": 5, "normalize": (0, 255), "unlabeled": 7}
    assert expected.items() <= model.get_params().items()
    assert (model.class_prior, X[0].spacing) == ("balanced", (9, 1, 1))


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("volume.tif --labels labels.tif --sections 0-1,4-", [np.s_[:2], np.s_[4:]]),
        ("volume.tif --labels labels.tif --sections 1-2 --2d", [1, 2]),
        ("volume.tif --labels some.tif --sections 2,4-5", [np.s_[2:3], np.s_[4:]]),
        ("volume.tif --labels one.png --sections 3", [np.s_[3:4]]),
        ("sections/z10.png sections/z9.png --stack --labels two.tif", [np.s_[1:3]]),
        ("three.tif --labels some.tif", [[2, 4, 5]]),
    ],
)
def test_train_receives_selected_sections(fit_calls, line, parts):
    write_image("some.tif", LABELS[[2, 4, 5]])
    write_image("one.png", LABELS[3])
    write_image("two.tif", LABELS[1:3])
    tifffile.imwrite("three.tif", VOLUME[[2, 4, 5]], photometric="rgb", planarconfig="separate")
    assert run_command(f"train {line} -o m.skx") == 130
    ((_, X, y),) = fit_calls
    for image, labels, part in zip(X, y, parts, strict=True):
        assert_array_equal(image, VOLUME[part], strict=True)
        assert_array_equal(labels, LABELS[part], strict=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train volume.tif --labels labels.tif -o 3d.skx", "add --overwrite"),
        ("train volume.tif --labels labels.tif -o labels.tif --overwrite", "is an input"),
        ("train volume.tif --labels labels.tif -o images --overwrite", "is a directory"),
        ("train volume.tif --labels labels.tif -o 3d.skx/m.skx", "not a writable directory"),
        ("train absent.tif --labels labels.tif -o m.skx", "absent.tif does not exist"),
        ("train volume.tif --labels labels.tif --sections 2-6 -o m.skx", "only 6 sections"),
        ("train volume.tif --labels volume.tif -o m.skx", "over the limit of 64 classes"),
        ("train volume.tif --scribbles labels.tif -o m.skx", "only one class, 1, in labels.tif"),
        ("train volume.tif --labels masks/cell9_mask.PNG -o m.skx", "has shape (39, 48)"),
        ("train sections --labels labels.tif -o m.skx", "add --stack"),
        ("train images --labels masks --neighbors -o m.skx", "--neighbors needs a stack"),
        ("train volume.tif --labels labels.tif --spacing 4,4 -o m.skx", "3 spatial axes"),
        ("predict 3d.skx volume.tif -o labels.tif", "add --overwrite"),
        ("predict 2d.skx images -o images --overwrite", "is an input"),
        ("predict 2d.skx images -o one.tif", "name a directory"),
        ("predict 3d.skx volume.tif -o out.png", "cannot hold a stack"),
        ("predict 3d.skx volume.tif -o out.jpg", "cannot be saved as .jpg"),
        ("predict 3d.skx volume.tif -o out.nrrd", "Name a file (.tif, "),
        ("predict 3d.skx volume.tif -o out.h5/labels", "a whole HDF5 file"),
        ("predict 3d.skx images/cell9.png -o out", "cell9.png has 3 channel(s)"),
        ("predict volume.tif volume.tif -o out", "volume.tif"),
        ("score 2d.skx volume.tif --labels labels.tif", "classes_ are [0, 255]"),
        ("score 2d.skx --labels labels.tif", "Name the images"),
        ("superslice sections/z8.png -o out.tif", "needs a stack"),
        ("superslice volume.tif -o labels.tif", "add --overwrite"),
    ],
)
def test_invalid_input_fails_early_in_one_line(fit_calls, tmp_path, capsys, line, message):
    before = sorted(tmp_path.iterdir())
    assert run_command(f"{line} -q") == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert error.startswith("skexpert: error: ")
    assert message in error
    assert not fit_calls
    assert sorted(tmp_path.iterdir()) == before


def test_overwrite_replaces_output():
    write_image("out.tif", np.eye(2))
    assert run_command("predict 3d.skx volume.tif --sections 0-1 -o out.tif --overwrite") == 0
    assert read_labels("out.tif").shape == (2, 40, 48)


def test_superslice_matches_transformer():
    (expected,) = skexpert.SuperSlicingTransformer(2).fit_transform([Image(VOLUME, SPACING, "nm")])
    assert run_command("superslice volume.tif -o fine.tif --subframes 2") == 0
    fine = read_image("fine.tif")
    assert (fine.dtype, fine.spacing, fine.unit) == (np.uint8, (25, 4, 4), "nm")
    assert_allclose(fine, expected.data.clip(0, 255), atol=0.5)
    assert run_command("superslice volume.tif -o exact.tif --subframes 2 --float") == 0
    assert_array_equal(read_image("exact.tif"), expected)


def test_demo_writes_figure_and_scores(monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("skexpert.cli._demo._SECTION_SHAPE", (32, 32))
    assert run_command("demo -q") == 0
    f1 = metrics.f1_score(read_labels("demo/labels.tif")[8:], read_labels("demo/result.tif").data)
    assert f1 > 0.5
    assert f"held-out synthetic sections: {f1:.3f}" in capsys.readouterr().out
    assert np.array(PIL.Image.open("demo/demo.png")).std() > 20
    assert run_command("demo -q") == 1


def test_demo_without_matplotlib_writes_plain_image(monkeypatch, capsys):
    monkeypatch.setattr("skexpert.cli._demo._SECTION_SHAPE", (32, 32))
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert run_command("demo") == 0
    assert "skexpert[plot]" in capsys.readouterr().err
    image, truth, result = np.hsplit(read_image("demo/demo.png").data, 3)
    assert_array_equal(image, read_image("demo/volume.tif")[8])
    assert_array_equal(truth == 0, read_labels("demo/labels.tif")[8])
    assert_array_equal(result == 0, read_labels("demo/result.tif")[0])
