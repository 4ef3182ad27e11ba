from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from skexpert import (
    AutoContextSegmenter,
    ConvolutionalDecisionTreeClassifier,
    ConvolutionalSegmenter,
    EquivariantUNet,
    PixelClassifier,
    PixelFeatures,
    TIConvolutionalJungle,
)
from skexpert.transformations import Rotations

_FAST_PARAMS = {"patch_size": 5, "max_samples": 300, "calibrate": False}

INSTANCES = [
    PixelClassifier(
        ConvolutionalDecisionTreeClassifier(basis="pixel", max_depth=2), **_FAST_PARAMS
    ),
    PixelClassifier(LinearDiscriminantAnalysis(), PixelFeatures(["gaussian"], scales=[1, 2])),
    AutoContextSegmenter(
        PixelClassifier(TIConvolutionalJungle(Rotations(4), max_depth=2), **_FAST_PARAMS), 2
    ),
    ConvolutionalSegmenter(n_stages=1, patch_size=13, effort=0.2),
    ConvolutionalSegmenter(patch_size=13, effort=0.03),
    EquivariantUNet(n_levels=2, width=8, effort=0.03),
]
