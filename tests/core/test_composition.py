from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from support.example_estimators import Blur, NearestMean

from skexpert._core.composition import iter_estimators


def test_iter_estimators_includes_fitted_attributes_but_not_forest_members():
    blur = Blur()
    segmenter = NearestMean()
    segmenter.forests_ = [RandomForestClassifier(2).fit([[0], [1]], [0, 1])]
    pipeline = make_pipeline(blur, "passthrough", segmenter)
    assert list(iter_estimators(pipeline, include_fitted=False)) == [pipeline, blur, segmenter]
    assert list(iter_estimators(pipeline)) == [pipeline, blur, segmenter, *segmenter.forests_]
