import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from skexpert import Image, PixelClassifier, PixelFeatures
from skexpert.datasets import make_sections
from skexpert.io import read_image, read_labels
from skexpert.segmentation import predict_image, uncertainty, write_prediction

VOLUME, MEMBRANES = make_sections(3, (32, 36), random_state=0)
LABELS = MEMBRANES.astype(np.int64) * 300


def make_classifier():
    features = PixelFeatures("gaussian", 1, per_section=True)
    return PixelClassifier(LinearDiscriminantAnalysis(), features, random_state=0)


@pytest.fixture(scope="module")
def planar_model():
    return make_classifier().fit(VOLUME, LABELS)


@pytest.fixture(params=["numpy", "dask"])
def stack(request):
    is_lazy = request.param == "dask"
    data = pytest.importorskip("dask.array").from_array(VOLUME) if is_lazy else VOLUME
    return Image(data, (50, 4, 4), "nm")


@pytest.mark.parametrize("probabilities", [False, True])
def test_predict_image_matches_estimator_per_section(planar_model, stack, probabilities):
    expected_probabilities = planar_model.predict_proba(VOLUME)
    expected = expected_probabilities if probabilities else planar_model.predict(VOLUME)
    weights = planar_model.decision_weights_
    result, result_map = predict_image(
        planar_model, stack, probabilities=probabilities, return_uncertainty=True
    )
    assert type(result.data) is type(result_map.data) is type(stack.data)
    assert result.spacing == result_map.spacing == stack.spacing
    assert result.dtype == (np.float32 if probabilities else np.uint16)
    assert_array_equal(np.asarray(result), expected)
    assert_array_equal(result_map, [uncertainty(item, weights) for item in expected_probabilities])
    assert_array_equal(predict_image(planar_model, stack, probabilities=probabilities), expected)


def test_predict_image_applies_3d_model_to_one_section():
    model = make_classifier().fit([VOLUME], [LABELS])
    result = predict_image(model, VOLUME[1])
    assert_array_equal(result, model.predict([VOLUME[1:2]])[0][0])
    assert np.unique(result).tolist() == [0, 300]


def test_predict_image_rejects_unfitted_model():
    with pytest.raises(ValueError, match="not a fitted segmenter"):
        predict_image(make_classifier(), VOLUME)


def test_predict_image_rejects_oversized_blocks(planar_model):
    section = pytest.importorskip("dask.array").from_array(VOLUME[0])
    with pytest.raises(MemoryError, match="max_block_bytes"):
        predict_image(planar_model, section, max_block_bytes=100)


def test_write_prediction_writes_both_files(planar_model, stack, tmp_path):
    labels_path = tmp_path / "new" / "labels.tif"
    write_prediction(labels_path, planar_model, stack, uncertainty_path=tmp_path / "map.tif")
    labels, expected_map = predict_image(planar_model, VOLUME, return_uncertainty=True)
    assert_array_equal(read_labels(labels_path), labels)
    assert_array_equal(read_image(tmp_path / "map.tif"), expected_map)
    assert list(labels_path.parent.iterdir()) == [labels_path]
    with pytest.raises(ValueError, match="must differ"):
        write_prediction(labels_path, planar_model, stack, uncertainty_path=labels_path)
