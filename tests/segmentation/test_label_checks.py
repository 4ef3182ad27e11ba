"""Labels whose values are not classes are rejected, and labels that resemble them are not."""

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support.synthetic_masks import make_blob_dataset, make_scribbles

from skexpert import AutoContextSegmenter, ConvolutionalSegmenter, PixelClassifier
from skexpert._core import label_scan
from skexpert._core.label_checks import (
    InstanceLabelsError,
    PartialAnnotationError,
    ZeroBackgroundScribblesError,
)
from skexpert._core.runtime.context import use_sample_names
from skexpert.segmentation import is_scribbled


def fit_classes(X, y, **parameters):
    model = PixelClassifier(LinearDiscriminantAnalysis(), **parameters)
    return model.fit(list(X), list(y)).classes_.tolist()


def add_noise(signal, std=0.1):
    return signal + std * np.random.default_rng(0).normal(size=signal.shape)


def make_disk_ids(count, seed=0):
    """Return a 96 x 96 image of separate disks, numbered from 1."""
    ids = np.zeros((96, 96), int)
    rows, columns = np.indices(ids.shape)
    for index, cell in enumerate(np.random.default_rng(seed).permutation(16)[:count], 1):
        ids[np.hypot(rows - cell // 4 * 24 - 12, columns - cell % 4 * 24 - 12) < 8] = index
    return ids


@pytest.mark.parametrize(("image_count", "object_count"), [(1, 2), (1, 12), (4, 5)])
def test_instance_ids_are_rejected_unless_declared_classes(image_count, object_count):
    y = np.array([make_disk_ids(object_count, seed) for seed in range(image_count)])
    X = add_noise(y > 0)
    with pytest.raises(InstanceLabelsError, match="labels > 0"):
        fit_classes(X, y)
    assert fit_classes(X, y > 0) == [False, True]
    assert len(fit_classes(X, y, unlabeled=None)) == object_count + 1


def test_three_textured_objects_ordered_by_intensity_are_rejected():
    ids = make_disk_ids(3)
    ramp = 1 + 0.06 * (np.arange(96) % 24 - 12)
    image = add_noise(np.array([0, 0.75, 1, 1.25])[ids] * ramp)
    with pytest.raises(InstanceLabelsError):
        fit_classes([image], [ids])


@pytest.mark.parametrize("class_count", [8, 16])
def test_shuffled_intensity_classes_in_one_image_are_accepted(class_count):
    y = make_disk_ids(class_count)
    levels = np.append(0, 5 + np.random.default_rng(0).permutation(class_count))
    assert fit_classes([add_noise(levels[y])], [y]) == list(range(class_count + 1))


@pytest.mark.parametrize("image_count", [1, 4])
def test_organs_with_one_component_each_are_accepted(image_count):
    y = np.array([make_disk_ids(4, seed) for seed in range(image_count)])
    assert fit_classes(add_noise(np.array([0, 3, 1, 4, 2])[y]), y) == [0, 1, 2, 3, 4]


def test_identical_organs_at_fixed_positions_are_accepted():
    y = np.array([np.roll(make_disk_ids(2), shift, 0) for shift in range(3)])
    assert fit_classes(add_noise(y > 0), y) == [0, 1, 2]


@pytest.mark.parametrize(
    "model",
    [ConvolutionalSegmenter(), AutoContextSegmenter(PixelClassifier(LinearDiscriminantAnalysis()))],
)
@pytest.mark.parametrize("class_count", [1, 2])
def test_scribbles_on_zeros_are_rejected(model, class_count):
    X, masks = make_blob_dataset(2, (96, 96), size=5, noise=0.3)
    y = make_scribbles(masks[0]), make_scribbles(masks[1])
    with pytest.raises(ZeroBackgroundScribblesError, match="unlabeled=0") as caught:
        model.fit(X, [labels == 2 if class_count == 1 else labels for labels in y])
    assert caught.value.class_count == class_count


def test_subsampled_lazy_scribbles_on_zeros_are_rejected(monkeypatch):
    monkeypatch.setattr(label_scan, "_MAX_LOADED", 100)
    monkeypatch.setattr(label_scan, "_MAX_KEPT", 2000)
    X, masks = make_blob_dataset(1, (128, 128), size=5, noise=0.3)
    with pytest.raises(ZeroBackgroundScribblesError):
        fit_classes(X, [da.from_array(make_scribbles(masks[0]), 64)])


@pytest.mark.parametrize("noise", [0.1, 1])
def test_thin_structures_are_accepted(noise):
    masks = make_blob_dataset(2, (128, 128), size=8)[1] > 0
    y = masks & ~ndimage.binary_erosion(masks, np.ones((1, 3, 3)), border_value=1)
    assert fit_classes(add_noise(y, noise), y) == [False, True]


@pytest.mark.parametrize("noise", [0.2, 2])
def test_sparse_blurred_filaments_are_accepted(noise):
    rows, columns = np.indices((200, 200))
    distances = np.abs([rows - 100 - 30 * np.sin(columns / period) for period in (40, 55)])
    signal = np.exp(-(distances**2) / 2)
    assert fit_classes(add_noise(signal, noise), signal > 0.5) == [False, True]


def test_strokes_that_cover_much_of_small_objects_are_rejected():
    rows, columns = np.indices((4, 144, 144))[1:] % 48 - 24
    masks = np.hypot(rows / 6, columns / 20) < 1
    strokes = masks & (np.abs(rows) <= 1) & (columns < -3)
    X = add_noise(masks, 0.3)
    assert fit_classes(X, masks) == [False, True]
    with pytest.raises(ZeroBackgroundScribblesError):
        fit_classes(X, strokes)


def test_objects_that_no_single_channel_shows_are_accepted():
    masks = make_blob_dataset(1, (32, 32))[1]
    spectrum = np.random.default_rng(1).normal(0, 0.3, 200)
    assert fit_classes(add_noise(masks[..., np.newaxis] * spectrum, 1), masks) == [0, 1]


def make_scan(seed, center, contrast):
    """Return a synthetic 24 x 40 x 40 scan of a body with a small sphere, and the sphere's mask."""
    rng = np.random.default_rng(seed)
    points = np.moveaxis(np.indices((24, 40, 40)), 0, -1)
    body = np.linalg.norm((points - [12, 20, 20]) / [14, 18, 15], axis=-1) < 1
    mask = np.linalg.norm(points - center, axis=-1) < 4
    image = body + contrast * mask + 0.2 * rng.normal(size=mask.shape)
    return rng.uniform(100, 200) * image, mask


@pytest.mark.parametrize("spread", [1, 6], ids=["organ", "lesion"])
def test_scans_without_marks_are_rejected_only_if_they_show_the_object(spread):
    centers = np.array([12, 20, 20]) + np.random.default_rng(0).uniform(-spread, spread, (4, 3))
    X, masks = zip(*map(make_scan, range(4), centers, [0.6] * 4, strict=True), strict=True)
    y = [*masks[:3], np.zeros_like(masks[3])]
    control, _ = make_scan(3, centers[3], contrast=0)
    assert fit_classes([*X[:3], control], y) == [False, True]
    names = [f"scan{i}.nii" for i in range(4)]
    with (
        use_sample_names(names, [f"mask_{name}" for name in names]),
        pytest.raises(PartialAnnotationError, match=r"mask_scan3\.nii is 0") as caught,
    ):
        fit_classes(X, y)
    assert caught.value.sample_indices == [3]


@pytest.mark.parametrize("is_volume", [False, True])
def test_empty_masks_are_rejected_only_if_the_image_shows_objects(is_volume):
    masks = np.array([make_disk_ids(6, 0 if is_volume else seed) > 0 for seed in range(6)])
    y = masks * (np.arange(6) < 3)[:, np.newaxis, np.newaxis]
    index = np.newaxis if is_volume else slice(None)
    assert fit_classes(add_noise(y)[index], y[index]) == [False, True]
    with pytest.raises(PartialAnnotationError) as caught:
        fit_classes(add_noise(masks)[index], y[index])
    assert caught.value.sample_indices == ([0] if is_volume else [3, 4, 5])


@pytest.mark.parametrize("width", [1, 3])
def test_masks_with_an_unlabeled_outline_are_not_scribbles(width):
    labels = (make_disk_ids(3) > 0).astype(int)
    labels[ndimage.binary_dilation(labels, np.ones((3, 3)), width) & (labels == 0)] = -1
    labels[70:] = -1
    assert not is_scribbled([labels], -1)
