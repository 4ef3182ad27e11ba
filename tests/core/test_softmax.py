import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from sklearn.metrics import log_loss

from skexpert._core.learning.softmax import compute_calibration_loss, compute_softmax


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_softmax_matches_scipy(axis, dtype):
    scores = np.random.default_rng(0).normal(1000, 3, (4, 11, 5)).astype(dtype)
    expected = special.softmax(scores, axis=axis)
    assert_allclose(compute_softmax(scores, axis), expected, rtol=1e-6, strict=True)
    assert compute_softmax(scores, axis, out=scores) is scores
    assert_allclose(scores, expected, rtol=1e-6)


def test_softmax_clips_scores_to_min_log_ratio():
    probabilities = compute_softmax(np.array([[5.0, 4, -500, -np.inf]]), 1, min_log_ratio=-20)
    assert_allclose(probabilities[0], special.softmax([5, 4, -15, -15]))


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_is_independent_of_batch(axis):
    scores = np.random.default_rng(0).normal(size=(30, 30)).astype(np.float32)
    samples = np.split(scores, 30, axis=1 - axis)
    separate = np.concatenate([compute_softmax(sample, axis) for sample in samples], 1 - axis)
    assert_array_equal(separate, compute_softmax(scores, axis))


def test_calibration_loss_matches_log_loss_and_finite_differences():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(3, 20))
    labels = np.arange(20) % 3
    weights = rng.random(20)
    parameters = np.array([1.7, 0.3, -0.2, 0.5])

    def compute_reference_loss(parameters):
        probabilities = special.softmax(parameters[0] * scores.T + parameters[1:], axis=1)
        return log_loss(labels, probabilities, sample_weight=weights, normalize=False)

    loss, slope_gradient, offset_gradient = compute_calibration_loss(
        scores, np.eye(3)[:, labels], parameters[0], parameters[1:], weights
    )
    assert loss == pytest.approx(compute_reference_loss(parameters))
    expected_gradient = optimize.approx_fprime(parameters, compute_reference_loss)
    assert_allclose([slope_gradient, *offset_gradient], expected_gradient, atol=1e-5)
