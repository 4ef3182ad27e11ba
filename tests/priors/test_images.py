import pytest
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skexpert import PlaqueDetector, Prior, PriorFeedbackTuner
from skexpert.datasets import make_plaques
from skexpert.priors import median_object_volume


def test_pipeline_detector_supplies_bounds_and_methods():
    X = [make_plaques((24, 96, 96), density=700, empty_space=False, random_state=0)[0]]
    pipeline = make_pipeline(FunctionTransformer(), PlaqueDetector(threshold=1))
    prior = Prior("plaquedetector__threshold", None, median_object_volume, 5e-5, rtol=0.1)
    tuner = PriorFeedbackTuner(pipeline, prior)
    (labels,) = tuner.fit_predict(X)
    assert tuner.measure(X)["volume"].median() == pytest.approx(5e-5, rel=0.1)
    assert_array_equal(labels, PlaqueDetector(threshold=tuner.threshold_).fit(X).predict(X)[0])
