import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.cluster import DBSCAN
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier

from skexpert import Image, priors

STATISTICS = [
    priors.mean_object_volume,
    priors.median_object_volume,
    priors.object_count,
    priors.object_density,
    priors.foreground_fraction,
]


class IdentityPredictor(BaseEstimator):
    def predict(self, X):
        return X


def compute_statistics(estimator, X):
    return [statistic(estimator, X) for statistic in STATISTICS]


def make_label_image():
    labels = np.zeros((4, 5, 10), np.uint8)
    labels[0, 0, :2], labels[0, 0, 2:5], labels[3, 2:4, :5] = 1, 2, 1
    return labels


def test_touching_labels_and_separate_regions_are_objects():
    assert compute_statistics(IdentityPredictor(), [make_label_image()]) == pytest.approx(
        [5, 3, 3, 3 / 200, 15 / 200]
    )
    assert compute_statistics(IdentityPredictor(), [make_label_image(), 0 * make_label_image()])[
        2:
    ] == [3, 3 / 400, 15 / 400]


def test_first_class_is_background():
    segmenter = IdentityPredictor()
    segmenter.classes_ = np.array([7, 8, 9])
    assert compute_statistics(segmenter, [make_label_image() + 7]) == compute_statistics(
        IdentityPredictor(), [make_label_image()]
    )


@pytest.mark.parametrize(
    ("unit", "voxel_volume"), [("um", 2e-8), ("mm", 20), (None, 20), ("pixel", 20)]
)
def test_volumes_use_cubic_millimeters_for_known_unit(unit, voxel_volume):
    expected = [5 * voxel_volume, 3 * voxel_volume, 3, 3 / 200 / voxel_volume, 15 / 200]
    assert compute_statistics(
        IdentityPredictor(), [Image(make_label_image(), (5, 2, 2), unit)]
    ) == pytest.approx(expected)


def test_sizes_are_undefined_without_objects():
    assert compute_statistics(IdentityPredictor(), [0 * make_label_image()]) == pytest.approx(
        [np.nan] * 2 + [0] * 3, nan_ok=True
    )


def test_statistics_count_rows_of_tables():
    X = np.array([[0, 0, 0, 5, 5, 9, 20, 20.0]]).T
    assert compute_statistics(DBSCAN(min_samples=2).fit(X), X) == [7 / 3, 2, 3, 3 / 8, 7 / 8]
    assert priors.object_count(KNeighborsClassifier(1).fit(X, list("aaabbbcc")), X) == 5
    forest = IsolationForest(n_estimators=5, contamination=0.3, random_state=0).fit(X)
    assert priors.foreground_fraction(forest, X) == np.mean(forest.predict(X) == -1) > 0
    with pytest.raises(TypeError, match="Ridge gives no labels"):
        priors.object_count(Ridge().fit(X, X), X)
