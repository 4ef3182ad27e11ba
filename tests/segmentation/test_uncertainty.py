"""The per-pixel uncertainty of class probabilities."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context

from skexpert import Image
from skexpert.segmentation import uncertainty


def compute_reference_uncertainty(probabilities, weights):
    expected = np.empty(probabilities.shape[:-1])
    for pixel in np.ndindex(expected.shape):
        scores = sorted(probabilities[pixel] * weights)
        expected[pixel] = 1 - (scores[-1] - scores[-2]) / sum(scores)
    return expected


@pytest.mark.parametrize("shape", [(7, 9), (3, 5, 4)])
@pytest.mark.parametrize("n_classes", [2, 3, 9])
def test_uncertainty_matches_reference(shape, n_classes):
    rng = np.random.default_rng(n_classes)
    probabilities = rng.dirichlet(np.full(n_classes, 0.3), shape)
    weights = rng.uniform(1, 20, n_classes)
    result = uncertainty(probabilities, weights)
    assert result.dtype == np.float32
    assert 0 <= result.min() <= result.max() <= 1
    assert_allclose(result, compute_reference_uncertainty(probabilities, weights), atol=1e-6)
    assert_allclose(
        uncertainty(probabilities), compute_reference_uncertainty(probabilities, 1), atol=1e-6
    )


def test_uncertainty_peaks_at_decision_boundary():
    foreground = np.linspace(0, 1, 101)[np.newaxis]
    result = uncertainty(foreground, [1, 4])[0]
    assert result.argmax() == 20
    assert result[20] == pytest.approx(1)
    assert result[0] == result[-1] == 0


def test_uncertainty_preserves_calibration_and_laziness():
    probabilities = np.random.default_rng(0).dirichlet([1, 1, 1], (4, 40, 50)).astype(">f4")
    with config_context(working_memory=0.05):
        result = uncertainty(Image(da.from_array(probabilities, 16), (5, 1, 1), "nm", -1))
    assert isinstance(result.data, da.Array)
    assert (result.spacing, result.unit, result.channel_axis) == ((5, 1, 1), "nm", None)
    assert_array_equal(result.compute(), uncertainty(probabilities), strict=True)


@pytest.mark.parametrize(
    ("probabilities", "weights", "message"),
    [
        (np.full((4, 4, 2), 128), None, "between 0 and 1"),
        (np.full((4, 4, 2), np.nan), None, "between 0 and 1"),
        (np.ones((4, 4, 1)), None, "two or more classes"),
        (np.full((4, 4, 2), 0.5), [1, 2, 3], "2 positive numbers"),
    ],
)
def test_uncertainty_rejects_invalid_input(probabilities, weights, message):
    with pytest.raises(ValueError, match=message):
        uncertainty(probabilities, weights)
