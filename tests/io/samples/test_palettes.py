"""Palette label images are read by index if they share a palette, and otherwise by color."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.foreign_files import save_palette_image

from skexpert.io import read_predictions, read_samples, write_image, write_labels

CLASSES = np.uint8([[0, 0, 0, 1], [0, 0, 2, 2]])
COLORS = np.uint8([[0, 0, 0], [255, 0, 0], [0, 9, 200]])
COLOR_LABELS = np.int32([0, 0x1FF0000, 0x10009C8])[CLASSES]


def read_masks(directory, orders, colors=COLORS, suffix=".png", **options):
    """Save one mask per palette order, all identical in a viewer, and return their labels."""
    for index, order in enumerate(orders):
        write_image(directory / f"image{index}.tif", CLASSES)
        path = directory / f"mask{index}{suffix}"
        save_palette_image(path, np.argsort(order)[CLASSES], np.array(colors)[order])
    return read_samples(directory / "image*", directory / "mask*", **options).labels


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    "colors",
    [COLORS, [[128, 64, 128], [244, 35, 232], [0, 0, 0]], [[0, 0, 0], [255, 0, 0], [255, 0, 0]]],
    ids=["black background", "colored background", "duplicate colors"],
)
def test_shared_palette_gives_indices(tmp_path, suffix, colors):
    assert_array_equal(read_masks(tmp_path, [[0, 1, 2]] * 2, colors, suffix), [CLASSES] * 2)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orders", [[[0, 1, 2], [0, 2, 1]], [[1, 0, 2]]])
def test_reordered_palette_gives_colors(tmp_path, orders, suffix):
    assert_array_equal(read_masks(tmp_path, orders, suffix=suffix), [COLOR_LABELS] * len(orders))


def test_shared_gray_palette_gives_levels(tmp_path):
    labels = read_masks(tmp_path, [[0, 2, 1]], [[0] * 3, [100] * 3, [255] * 3])
    assert_array_equal(labels, [np.array([0, 100, 255])[CLASSES]])


@pytest.mark.parametrize(
    ("palette", "expected"),
    [("colors", COLOR_LABELS), ("indices", 2 * CLASSES % 3), (COLORS.tolist(), CLASSES)],
)
def test_palette_parameter_selects_labels(tmp_path, palette, expected):
    assert_array_equal(read_masks(tmp_path, [[0, 2, 1]], palette=palette), [expected])


@pytest.mark.parametrize(
    ("palette", "message"),
    [("index", "palette must be"), (COLORS[:2], r"mask0.*\[0, 9, 200, 255\] is not in")],
)
def test_read_samples_rejects_invalid_palette(tmp_path, palette, message):
    with pytest.raises(ValueError, match=message):
        read_masks(tmp_path, [[0, 1, 2]], palette=palette)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("prediction", [CLASSES, COLOR_LABELS], ids=["indices", "colors"])
def test_written_predictions_match_palette_labels(tmp_path, prediction, suffix):
    save_palette_image(tmp_path / "mask0.png", CLASSES, COLORS)
    write_labels(tmp_path / f"prediction0{suffix}", prediction)
    samples = read_predictions(tmp_path / f"prediction0{suffix}", tmp_path / "mask0.png")
    assert_array_equal(samples.images[0], prediction)
    assert_array_equal(samples.labels[0], prediction)
