"""Small correct estimators, for testing code that accepts any estimator."""

from typing import ClassVar

import numpy as np
from scipy import ndimage, special

from skexpert._core.base import ImageTransformer
from skexpert._core.lazy.operations import map_overlap
from skexpert._core.lazy.tiling import materialize_array
from skexpert._core.normalization import normalize_image
from skexpert._core.validation import find_classes
from skexpert.segmentation import Segmenter


class Blur(ImageTransformer):
    """The mean of each pixel's neighborhood."""

    _parameter_constraints: ClassVar = {"radius": [int]}

    def __init__(self, radius=1, *, channel_axis=None, spacing=None, normalize="robust", n_jobs=1):
        self.radius = radius
        self.channel_axis = channel_axis
        self.spacing = spacing
        self.normalize = normalize
        self.n_jobs = n_jobs

    def _transform_image(self, image):
        image = normalize_image(image, self.normalize)
        halo = (self.radius,) * len(image.spatial_shape)
        return image.replace(data=map_overlap(self._blur, image.data, image.n_channels, halo))

    def _blur(self, block):
        return ndimage.uniform_filter(block, 2 * self.radius + 1, axes=range(block.ndim - 1))


class NearestMean(Segmenter):
    """Each pixel takes the class whose mean color is nearest."""

    _streams = False
    _parameter_constraints: ClassVar = {"unlabeled": [int]}

    def __init__(self, *, unlabeled=-1, normalize="robust"):
        self.unlabeled = unlabeled
        self.normalize = normalize

    def fit(self, X, y):
        images, labels = self._check_fit_images_and_labels(X, y)
        self.classes_ = find_classes(labels, self.unlabeled)
        self.decision_weights_ = np.ones(len(self.classes_))
        self.unlabeled_ = self.unlabeled
        pixels = np.concatenate([self._read_pixels(i).reshape(-1, i.n_channels) for i in images])
        truth = np.concatenate([label.ravel() for label in labels])
        self.means_ = np.array([pixels[truth == value].mean(axis=0) for value in self.classes_])
        return self

    def _read_pixels(self, image):
        return materialize_array(normalize_image(image, self.normalize).data)

    def _compute_probabilities(self, image):
        distances = np.square(self._read_pixels(image)[..., np.newaxis, :] - self.means_).sum(
            axis=-1
        )
        return special.softmax(-50 * distances, axis=-1)
