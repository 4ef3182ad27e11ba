"""``skexpert train`` rejects ambiguous labels, and its remedies work."""

import json

import numpy as np
import pytest
from scipy import ndimage
from support.command_line import run_command
from support.foreign_files import save_palette_image

from skexpert import load
from skexpert.io import write_image


def make_nuclei():
    """Return four sections of synthetic nuclei, and their masks."""
    rng = np.random.default_rng(0)
    centers = np.zeros((4, 96, 96), bool)
    for section in centers:
        grid = np.mgrid[12:96:24, 12:96:24] + rng.integers(-4, 5, (2, 4, 4))
        section[*grid] = True
    masks = np.array([ndimage.distance_transform_edt(~section) < 7 for section in centers])
    return rng.poisson(200 + 400 * masks).astype(np.uint16), masks.astype(np.uint8)


VOLUME, MASKS = make_nuclei()
SCRIBBLES = (MASKS + 1) * np.isin(np.arange(96), [35, 36, 37]).astype(np.uint8)
PARTIAL_MASKS = MASKS * np.uint8([1, 1, 0, 0])[:, np.newaxis, np.newaxis]
OBJECT_IDS = np.array([ndimage.label(mask)[0] for mask in MASKS])


@pytest.mark.parametrize(
    ("labels", "remedy", "options", "expected_classes"),
    [
        (SCRIBBLES, "--scribbles", "--scribbles labels.tif", [1, 2]),
        (PARTIAL_MASKS, "--sections", "--labels labels.tif --sections 0-1", [0, 1]),
        (OBJECT_IDS, "--unlabeled none", "--labels labels.tif --unlabeled none", list(range(17))),
    ],
    ids=["scribbles", "partial", "ids"],
)
def test_train_names_a_working_remedy(
    labels, remedy, options, expected_classes, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_image("volume.tif", VOLUME)
    write_image("labels.tif", labels)
    command = "train volume.tif --2d --effort 0.02 -q -o model.skx"
    assert run_command(f"{command} --labels labels.tif") == 1
    message = capsys.readouterr().err
    assert remedy in message
    assert "unlabeled=" not in message
    assert run_command(f"{command} {options}") == 0
    assert load("model.skx").classes_.tolist() == expected_classes


@pytest.mark.parametrize(
    ("option", "expected_classes"),
    [("", ["0", "1"]), ("--palette colors", ["#0009c8", "#ff0000"])],
)
def test_score_matches_reordered_palette_to_model(
    option, expected_classes, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    colors = np.array([[0, 9, 200], [255, 0, 0]])
    for index in range(2):
        write_image(f"image{index}.tif", VOLUME[index])
    save_palette_image("mask0.png", MASKS[0], colors)
    save_palette_image("mask1.png", 1 - MASKS[1], colors[::-1])
    training = "image0.tif --labels mask0.png --stages 1 --transformations none --effort 0.2 -q"
    assert run_command(f"train {training} {option} -o model.skx") == 0
    assert run_command("score model.skx image1.tif --labels mask1.png --json") == 0
    scores = json.loads(capsys.readouterr().out)["classes"]
    assert list(scores) == expected_classes
    assert min(row["f1"] for row in scores.values()) > 0.9
