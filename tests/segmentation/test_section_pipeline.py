import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline

from skexpert import (
    GraphCutSegmenter,
    Image,
    NeighborSectionFeatures,
    PixelClassifier,
    PixelFeatures,
    SuperSlicingTransformer,
)
from skexpert.datasets import make_sections

FEATURES = PixelFeatures(["gaussian", "hessian"], scales=[1, 2], per_section=True)
STEPS = {
    "superslicing": [SuperSlicingTransformer(output="channels"), FEATURES],
    "neighbors": [FEATURES, NeighborSectionFeatures()],
}


def make_segmenter(features=None):
    inner = PixelClassifier(LinearDiscriminantAnalysis(), features, random_state=0)
    return GraphCutSegmenter(inner, smoothness=0.5, flux=0.1, continuation=0.3)


@pytest.mark.parametrize("name", STEPS)
def test_section_pipeline_matches_tiled_features(name):
    volume, labels = make_sections(6, (48, 48), cell_size=20, random_state=0)
    train, test = ([Image(stack, (50, 4, 4))] for stack in np.split(volume, 2))
    pipeline = make_pipeline(*STEPS[name], make_segmenter()).fit(train, [labels[:3]])
    with config_context(working_memory=0.5):
        tiled = make_segmenter(make_pipeline(*STEPS[name])).fit(train, [labels[:3]])
        proba = tiled.predict_proba(test)[0]
        result = tiled.predict(test)[0]
    expected = pipeline.predict(test)[0]
    assert expected.spacing == result.spacing == (50, 4, 4)
    assert_allclose(proba.data, pipeline.predict_proba(test)[0].data, atol=1e-4)
    assert_array_equal(result.data, expected.data)
    assert (result.data != tiled.estimator_.predict(test)[0].data).any()
    assert pipeline.score(test, [labels[3:]]) > 0.75
