from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from skexpert import GraphCutSegmenter, MembraneCleaner, PixelClassifier

_PIXEL_CLASSIFIER = PixelClassifier(LinearDiscriminantAnalysis(), max_samples=300, calibrate=False)

INSTANCES = [
    GraphCutSegmenter(_PIXEL_CLASSIFIER, smoothness=0.5),
    GraphCutSegmenter(_PIXEL_CLASSIFIER, smoothness=0.3, flux=0.1, continuation=0.2, line_length=5),
    MembraneCleaner(line_length=5, min_area=5),
]
