from copy import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from sklearn.model_selection import GridSearchCV
from support.devices import record_torch_devices

import skexpert
from skexpert import ConvolutionalSegmenter, Image, InstanceSegmenter
from skexpert.datasets import make_nuclei
from skexpert.io import read_image, read_labels
from skexpert.metrics import instance_accuracy_score
from skexpert.segmentation import predict_image, uncertainty, write_prediction
from skexpert.segmentation._postprocessing import _agglomeration

SAMPLES = [make_nuclei((96, 96), radius=6, density=0.45, random_state=i)[:2] for i in range(4)]
X, Y = map(list, zip(*SAMPLES, strict=True))
TEST_IMAGE, TEST_IDS, _ = make_nuclei((150, 170), radius=6, density=0.45, random_state=9)


def make_segmenter(effort=0.3, **params):
    return InstanceSegmenter(effort=effort, n_jobs=1, random_state=0, **params)


def make_tissue(shape, spacing, cell_count, seed):
    """Return Voronoi cells with dark, noisy membranes, and their ids, none of which is 0."""
    rng = np.random.default_rng(seed)
    points = np.moveaxis(np.indices(shape), 0, -1) * spacing
    centers = rng.random((cell_count, len(shape))) * np.multiply(shape, spacing)
    distances = np.linalg.norm(points[..., np.newaxis, :] - centers, axis=-1)
    nearest, second = np.moveaxis(np.sort(distances)[..., :2], -1, 0)
    return rng.normal(second - nearest > 2, 0.2), distances.argmin(axis=-1) + 1


@pytest.fixture(scope="module")
def model():
    return make_segmenter().fit([Image(image, 2, "um") for image in X], Y)


def test_segmenter_separates_touching_nuclei(model):
    assert instance_accuracy_score(TEST_IDS, ndimage.label(TEST_IDS)[0]) < 0.5
    assert model.score([TEST_IMAGE], [TEST_IDS]) > 0.8


def test_segmenter_finds_no_object_in_background(model):
    noise = np.random.default_rng(0).normal(20, 6, (80, 80))
    assert not model.predict([noise])[0].any()
    assert model.predict([TEST_IMAGE[:1, :1]])[0].shape == (1, 1)


def test_segmenter_predicts_same_objects_on_torch_device(model, monkeypatch):
    devices = record_torch_devices(monkeypatch)
    expected_ids = model.predict([TEST_IMAGE])
    expected_probabilities = model.predict_proba([TEST_IMAGE])
    assert not devices
    torch_model = copy(model).set_params(device="cpu:0")
    assert instance_accuracy_score(expected_ids[0], torch_model.predict([TEST_IMAGE])[0]) == 1
    assert_allclose(torch_model.predict_proba([TEST_IMAGE]), expected_probabilities, atol=1e-4)
    assert devices == {"cpu:0"}
    assert model.network_.device == "cpu"


def test_fit_rejects_missing_gpu():
    with pytest.raises(ValueError, match="device='cuda:99', but torch finds no such GPU"):
        make_segmenter(device="cuda:99").fit(X[:1], Y[:1])


def test_segmenter_resamples_other_pixel_size(model):
    def enlarge(array):
        return array.repeat(3, 0).repeat(2, 1)

    (ids,) = model.predict([Image(enlarge(TEST_IMAGE), (2 / 3, 1), "um")])
    assert instance_accuracy_score(enlarge(TEST_IDS), ids.data) > 0.8


def test_probabilities_are_background_interior_and_boundary(model):
    (probabilities,) = model.predict_proba([TEST_IMAGE])
    assert_allclose(probabilities.sum(axis=-1), 1, atol=1e-5)
    is_interior = ndimage.morphological_gradient(TEST_IDS, 5) == 0
    expected = np.where(TEST_IDS > 0, 2 - is_interior, 0)
    for channel in range(3):
        assert probabilities[expected == channel].mean(axis=0).argmax() == channel


def test_blocks_keep_one_id_per_object(model, monkeypatch):
    dask_array = pytest.importorskip("dask.array")
    (whole,) = model.predict([TEST_IMAGE])
    monkeypatch.setattr(_agglomeration, "_IMAGE_BLOCK", ((50, 60), (24, 24)))
    (blockwise,) = model.predict([TEST_IMAGE])
    assert instance_accuracy_score(whole, blockwise, iou_threshold=0.9) > 0.97
    (lazy,) = model.predict([dask_array.from_array(TEST_IMAGE, 64)])
    assert isinstance(lazy, dask_array.Array)
    assert_array_equal(lazy, blockwise, strict=True)


def test_segmenter_round_trips_through_save(model, tmp_path):
    skexpert.save(model, tmp_path / "model.skx")
    (ids,) = skexpert.load(tmp_path / "model.skx").predict([TEST_IMAGE])
    assert ids.max() > 50
    assert_array_equal(ids, model.predict([TEST_IMAGE])[0])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_predict_image_gives_sections_distinct_ids(model, is_lazy, tmp_path):
    stack = np.stack(X[:2])
    first, second = model.predict(stack)
    expected = [first, np.where(second > 0, second + first.max(), 0)]
    expected_map = [uncertainty(item) for item in model.predict_proba(stack)]
    if is_lazy:
        stack = pytest.importorskip("dask.array").from_array(stack)
    ids, uncertainty_map = predict_image(model, stack, return_uncertainty=True)
    assert ids.dtype == np.uint32
    assert_array_equal(ids, expected)
    assert_array_equal(uncertainty_map, expected_map)
    write_prediction(tmp_path / "ids.tif", model, stack, uncertainty_path=tmp_path / "map.tif")
    assert_array_equal(read_labels(tmp_path / "ids.tif"), expected)
    assert_array_equal(read_image(tmp_path / "map.tif"), expected_map)


def test_segmenter_learns_from_partly_annotated_large_objects():
    image, ids, _ = make_nuclei((300, 400), radius=22, density=0.4, random_state=0)
    partial = ids.astype(int)
    partial[:, 260:] = -1
    model = make_segmenter().fit([image], [partial])
    assert 0.4 < model.scale_ < 0.7
    assert model.score([image[:, 260:]], [ids[:, 260:]]) > 0.7


@pytest.mark.parametrize(
    ("shape", "spacing"), [((24, 40, 40), (1, 1, 1)), ((48, 10, 48), (1, 4, 1))]
)
def test_segmenter_agglomerates_tissue_in_volume(shape, spacing):
    image, ids = make_tissue(shape, spacing, 10, seed=0)
    model = make_segmenter(0.5, spacing=spacing).fit([image], [ids])
    image, ids = make_tissue(shape, spacing, 10, seed=1)
    (predicted,) = model.predict([image])
    assert predicted.all()
    assert instance_accuracy_score([ids], [predicted]) > 0.8


def test_grid_search_prefers_scale_that_resolves_nuclei():
    search = GridSearchCV(
        make_segmenter(0.1),
        {"scale": [0.2, 1]},
        cv=[([0, 1], [2])],
        refit=False,
        error_score="raise",
    )
    assert search.fit(X, Y).best_params_ == {"scale": 1}


@pytest.mark.parametrize(
    ("ids", "unlabeled", "pattern"),
    [
        (0 * Y[0], -1, "no objects"),
        (ndimage.label(Y[0])[0], 0, "Label some background"),
        (np.where(Y[0] == 3, -1, Y[0].astype(int)), None, r"y\[0\] holds the value -1"),
    ],
)
def test_fit_rejects_unusable_labels(ids, unlabeled, pattern):
    with pytest.raises(ValueError, match=pattern):
        make_segmenter(unlabeled=unlabeled).fit(X[:1], [ids])


def test_class_segmenter_refers_ids_to_instance_segmenter():
    with pytest.raises(ValueError, match="InstanceSegmenter"):
        ConvolutionalSegmenter().fit(X, Y)
