"""Estimators that find objects."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from plaques import compute_f1, count_detections, detect_blobs
from skimage.feature import hog
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC

import skexpert
from skexpert.plaques._detection._matching import compute_equivalent_spheres

from . import inputs
from .case import Case, CaseData, Method, Metric, make_estimator_method
from .learners import ACCURACY
from .organ_peers import TemplateMatcher, compute_centroid
from .segmenters import F1, ORGAN_ATLAS

EFFORT = 0.1


def detect_organs(data: CaseData, timer: Any) -> list[NDArray]:
    """Time a MarginalSpaceDetector, and return the predicted centers in voxels."""
    method = make_estimator_method(
        "", lambda: skexpert.MarginalSpaceDetector(effort=EFFORT, random_state=0)
    )
    return [pose.center / data.X_test[0].spacing for pose in method.run(data, timer)]


def make_plaque_case(name: str, threshold: float | None) -> Case:
    """Return the case of a PlaqueDetector with ``threshold``; None tunes it."""

    def time_steps(data: CaseData, timer: Any) -> NDArray:
        detector = skexpert.PlaqueDetector(threshold=threshold)
        (labels,) = timer("", detector.fit_predict, [data.X_test])
        return compute_equivalent_spheres(np.asarray(labels), data.X_test.spacing)[0]

    return Case(inputs.make_brain, Method(name, time_steps), BLOBS, PLAQUE_F1)


def detect_strongest_blobs(data: CaseData, timer: Any) -> NDArray:
    """Time `blob_log`, and return as many of the strongest blobs as there are true plaques."""
    predicted, responses = timer("", detect_blobs, data.X_test)
    return predicted[np.argsort(-responses)[: len(data.y_test)]]


def compute_hog_features(X: NDArray) -> list[NDArray]:
    """Return each image's histogram of oriented gradients."""
    return [hog(x, cells_per_block=(2, 2)) for x in X]


CENTER_ERROR = Metric(
    "Voxels off",
    lambda y, predicted: np.linalg.norm(
        np.subtract(list(map(compute_centroid, y)), predicted), axis=1
    ).mean(),
)
PLAQUE_F1 = Metric(
    "F1",
    lambda expected, predicted: compute_f1(count_detections(predicted, np.empty((0, 3)), expected)),
)
TEMPLATE = make_estimator_method("`match_template`: no angles or sizes", TemplateMatcher)
HOG = make_estimator_method(
    "HOG and `LinearSVC`",
    lambda: make_pipeline(FunctionTransformer(compute_hog_features), LinearSVC(C=0.1)),
)
BLOBS = Method("`blob_log`, told the count: no outlines", detect_strongest_blobs)

CASES = [
    make_plaque_case("`PlaqueDetector`, tuned", None),
    make_plaque_case("`PlaqueDetector`, `threshold=0.5`", 0.5),
    Case(
        inputs.make_organs,
        Method(f"`MarginalSpaceDetector`, `effort={EFFORT}`", detect_organs),
        TEMPLATE,
        CENTER_ERROR,
    ),
    Case(
        inputs.make_organs,
        make_estimator_method(
            f"`ShapeModelSegmenter`, `effort={EFFORT}`",
            lambda: skexpert.ShapeModelSegmenter(effort=EFFORT, random_state=0),
        ),
        ORGAN_ATLAS,
        F1,
    ),
    Case(
        inputs.make_scenes,
        make_estimator_method(
            "`ConstellationClassifier`", lambda: skexpert.ConstellationClassifier(random_state=0)
        ),
        HOG,
        ACCURACY,
    ),
]
