"""Output names that imply a format, and users' text in printed tables and messages."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support.command_line import run_command

from skexpert import Image, PixelClassifier, PixelFeatures, load, save
from skexpert.cli import main
from skexpert.io import write_image

MASK = np.zeros((4, 16, 16), np.uint8)
MASK[1:3, 4:12, 4:12] = 1
SCAN = Image(MASK + np.random.default_rng(0).normal(0, 0.01, MASK.shape), 2, "mm")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image("scan.tif", SCAN)
    write_image("mask.tif", MASK)
    model = PixelClassifier(LinearDiscriminantAnalysis(), PixelFeatures("gaussian", 0.5))
    save(model.fit([SCAN], [MASK]), "model.skx")


@pytest.mark.parametrize(
    ("command", "names", "alternative"),
    [
        ("predict model.skx scan.tif", "a.csv a.XLSX a.tif.gz a.obj a.czi a.3mf a.jpg", ".nii.gz"),
        ("train scan.tif --labels mask.tif", "a.onnx a.pkl a.pt a.zip a.h5 a.skx.gz a/", ".skx"),
        ("superslice scan.tif", "a.mp4 a.png a a.tif/", ".zarr"),
        ("plaques scan.tif", "a.csv a.html a.tif a.zarr", "a directory"),
        ("demo", "a.png a.skx", "a directory"),
    ],
)
def test_unsupported_extension_is_rejected_before_reading(command, names, alternative, capsys):
    Path("scan.tif").write_text("not an image")
    existing_paths = sorted(Path().iterdir())
    for name in names.split():
        assert run_command(f"{command} -o {name}") == 1
        (message,) = capsys.readouterr().err.splitlines()
        assert name.removesuffix("/") in message
        assert alternative in message
    assert sorted(Path().iterdir()) == existing_paths


@pytest.mark.parametrize("name", ["out.v2", "out.2027-01-09", "out_0.5um", "out.csv/", "old.raw"])
def test_predict_accepts_directory_names_with_dots(name):
    Path("old.raw").mkdir()
    assert run_command(f"predict model.skx scan.tif -o {name}") == 0
    assert Path(name, "scan.tif").is_file()


def test_train_accepts_model_name_without_extension():
    assert run_command("train scan.tif --labels mask.tif --stages 1 --effort 0.1 -o a.v2") == 0
    assert load("a.v2").classes_.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("=1+1", "'=1+1"), ("@A1", "'@A1"), ('"=1+1"', '"=1+1"'), ("a\t=1\x1b", r"a\t=1\x1b")],
)
def test_volume_table_escapes_file_names(name, expected, capsys):
    assert main(["predict", "model.skx", "scan.tif", "-q", "-o", f"{name}.tif"]) == 0
    header, row = csv.reader(io.StringIO(capsys.readouterr().out), delimiter="\t")
    assert header == ["file", "class 1 (ml)"]
    assert row[0] == f"{expected}.tif"
    assert float(row[1]) == pytest.approx(MASK.sum() * 2**3 / 1000)


def test_messages_escape_control_characters_and_keep_markup(capsys):
    name = "[red]a\x1b]0;title\x07"
    assert main(["predict", "model.skx", name, "-o", "out"]) == 1
    with pytest.raises(SystemExit):
        main(["demo", name])
    assert capsys.readouterr().err.count(r"[red]a\x1b]0;title\x07") == 2
