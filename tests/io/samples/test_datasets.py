import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from skexpert.io import read_predictions, read_samples, write_image

RNG = np.random.default_rng(0)
VOLUME = RNG.integers(0, 255, (5, 8, 9), np.uint8)
LABELS = RNG.integers(0, 2, VOLUME.shape, np.uint8)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image("volume.tif", VOLUME)
    write_image("labels.tif", LABELS)
    for index, section in enumerate(VOLUME):
        write_image(f"image_{8 + index}.png", section)
        write_image(f"mask_{8 + index:03}.png", LABELS[index] * np.uint8(255 if index else 1))


def test_read_samples_pairs_files_and_unifies_masks():
    samples = read_samples("image_*", "mask_*")
    assert_array_equal(samples.images, VOLUME)
    assert_array_equal(samples.labels, LABELS * 255)
    assert samples.masks_recoded
    assert [str(files) for files in samples.label_files[1:3]] == ["mask_009.png", "mask_010.png"]


@pytest.mark.parametrize("labels", ["labels.tif", None])
@pytest.mark.parametrize(
    ("options", "indices"),
    [
        ({"sections": 2}, [np.s_[2:3]]),
        ({"sections": [range(2), slice(3, None)]}, [np.s_[:2], np.s_[3:]]),
        ({"sections": slice(2), "planar": True}, [0, 1]),
    ],
)
def test_read_samples_selects_sections(options, indices, labels):
    samples = read_samples("volume.tif", labels, spacing=(9, 2, 2), unit="nm", **options)
    assert len(samples.labels) == (len(indices) if labels else 0)
    for image, index in zip(samples.images, indices, strict=True):
        assert_array_equal(image, VOLUME[index], strict=True)
        assert image.spacing == (9, 2, 2)[-image.ndim :]
    for sample_labels, index in zip(samples.labels, indices, strict=False):
        assert_array_equal(sample_labels, LABELS[index], strict=True)


def test_read_samples_names_channels_by_their_files():
    write_image("a_t1.tif", VOLUME)
    write_image("a_t2.tif", VOLUME[::-1])
    (image,) = read_samples("a_*", channel_files=["t2", "t1"]).images
    assert image.channel_names == ("t2", "t1")
    assert_array_equal(image[..., 1], VOLUME)


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ("image_*", {}, "add stack=True"),
        ("volume.tif", {"sections": 5}, "^sections includes the index 5"),
        ("volume.tif", {"sections": slice(0, 4, 2)}, "^sections must be"),
        ("volume.tif", {"sections": -1}, "^sections must be"),
        ("volume.tif", {"unit": "nm"}, "^unit is the unit of spacing"),
        ("volume.tif", {"channel_names": ["a", "b"]}, "but channel_names has 2"),
        ("volume.tif", {"channel_files": "t1"}, "^channel_files must be a list"),
    ],
)
def test_read_samples_errors_name_parameters(images, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        read_samples(images, "labels.tif", **options)
    assert "--" not in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_read_predictions_matches_partial_results():
    write_image("result.tif", 1 - LABELS[3:])
    samples = read_predictions("result.tif", "labels.tif", sections=slice(3, None))
    assert_array_equal(samples.images, [1 - LABELS[3:]])
    assert_array_equal(samples.labels, [LABELS[3:]])
