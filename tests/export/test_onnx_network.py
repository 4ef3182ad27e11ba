"""The exported graph under ONNX Runtime, against the compiled network."""

import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.exported_models import make_random_unet, open_session, run_session
from support.synthetic_intensities import make_nuclei

from skexpert import ConvolutionalSegmenter, Image, export_model


def assert_same_probabilities(model, path, shapes):
    """Compare on batches of two random images of each of ``shapes``."""
    export_model(model, path)
    session = open_session(path)
    rng = np.random.default_rng(0)
    for shape in shapes:
        images = rng.random((2, *shape, model.n_channels_in_), np.float32)
        expected = np.array(model.predict_proba([Image(x, channel_axis=-1) for x in images]))
        assert np.abs(expected[0] - expected[1]).max() > 0.001
        assert_allclose(run_session(session, images), expected, atol=1e-4)


@pytest.mark.parametrize("replicates_edges", [False, True])
@pytest.mark.parametrize(("member_count", "smooths_scores"), [(1, False), (3, True)])
def test_graph_matches_network_at_any_size(
    tmp_path, replicates_edges, member_count, smooths_scores
):
    model = make_random_unet(
        np.zeros((8, 8, 2)),
        member_count=member_count,
        replicates_edges_=replicates_edges,
        smooths_scores_=smooths_scores,
    )
    shapes = [(1, 1), (2, 3), (5, 64), (33, 18), (47, 44)]
    assert_same_probabilities(model, tmp_path / "model.onnx", shapes)


@pytest.mark.parametrize(
    "slicing", [((0,), None), ((0,), "adjacent"), ((2,), "adjacent"), ((0, 1, 2), "adjacent")]
)
def test_graph_matches_network_on_volumes(tmp_path, slicing):
    model = make_random_unet(
        np.zeros((8, 8, 8, 2)), (-1, 2), slicing, smooths_scores_=bool(slicing[1])
    )
    assert_same_probabilities(model, tmp_path / "model.onnx", [(1, 9, 6), (7, 10, 19)])


def test_graph_applies_intensity_classes(tmp_path):
    rng = np.random.default_rng(0)
    parameters = np.float32([rng.random((3, 2)), rng.uniform(0.1, 0.3, (3, 2))])
    model = make_random_unet(np.zeros((8, 8, 2)), intensity_classes_=parameters)
    assert_same_probabilities(model, tmp_path / "model.onnx", [(20, 21)])


def test_graph_clips_large_inputs(tmp_path):
    model = make_random_unet(np.zeros((8, 8, 1)), (0.48, 0.5))
    assert_same_probabilities(model, tmp_path / "model.onnx", [(20, 21)])


def test_default_segmenter_predicts_from_outputs_and_metadata(tmp_path):
    images, masks = zip(*(make_nuclei(seed, 10, size=96) for seed in range(2)), strict=True)
    model = ConvolutionalSegmenter(effort=0.1, n_jobs=1, random_state=0)
    model.fit(
        [Image(image, (0.5, 0.5), unit="nm") for image in images], [5 * mask for mask in masks]
    )
    path = tmp_path / "model.onnx"
    export_model(model, path)
    onnx.checker.check_model(path, full_check=True)
    session = open_session(path)
    properties = session.get_modelmeta().custom_metadata_map
    metadata = {key: json.loads(value) for key, value in properties.items()}
    assert (metadata["spacing"], metadata["unit"]) == ([0.5, 0.5], "nm")
    assert metadata["normalize"] == "auto"

    image, mask = make_nuclei(7, 4, size=101, exposure=0.5)
    (probabilities,) = run_session(session, [image[..., np.newaxis]])
    assert_allclose(probabilities, model.predict_proba([image])[0], atol=1e-4)
    labels = np.take(metadata["classes"], (probabilities * metadata["decision_weights"]).argmax(-1))
    assert_array_equal(labels, model.predict([image])[0])
    assert np.mean(labels[mask > 0] == 5) > 0.5
