"""Peers that find an organ by template matching, and label it by registration."""

from typing import Any

import numpy as np
import SimpleITK as sitk  # noqa: N813 (the conventional alias)
from numpy.typing import NDArray
from scipy import ndimage
from skimage.feature import match_template

#: Half the edge of the crop around an organ, in millimeters.
_CROP_RADIUS = 45
#: Half the edge of the atlas, in millimeters: it holds the largest organ.
_ATLAS_RADIUS = 60
#: The number of training scans that are registered to build the atlas.
_MAX_ATLAS_SCANS = 20
#: The atlas is compared with a scan up to this number of voxels outside the organ.
_MASK_MARGIN = 2
_REGISTRATION_ITERATIONS = 100


def compute_centroid(labels: NDArray) -> NDArray:
    """Return the centroid of the foreground, in voxels."""
    return np.array(ndimage.center_of_mass(labels > 0))


def crop_cube(volume: Any, center: NDArray, radius: int, mode: Any = "symmetric") -> NDArray:
    """Return the cube within ``radius`` voxels of ``center``, padding the volume by ``mode``."""
    region = tuple(slice(start, start + 2 * radius + 1) for start in center.round().astype(int))
    return np.pad(np.asarray(volume), radius, mode)[region]


class TemplateMatcher:
    """Finds where a scan correlates best with the mean crop around the training organs."""

    def fit(self, X: list[Any], y: list[NDArray]) -> TemplateMatcher:
        radius = round(_CROP_RADIUS / X[0].spacing[0])
        crops = [
            crop_cube(scan, compute_centroid(labels), radius)
            for scan, labels in zip(X, y, strict=True)
        ]
        self.template_ = np.mean(crops, axis=0)
        return self

    def predict(self, X: list[Any]) -> list[NDArray]:
        maps = (match_template(np.asarray(x), self.template_, True, "symmetric") for x in X)
        return [np.array(ndimage.maximum_position(scores)) for scores in maps]


def convert_to_itk(volume: Any, center: NDArray) -> sitk.Image:
    """Return a float32 image whose coordinates count voxels from ``center``."""
    image = sitk.GetImageFromArray(np.asarray(volume, np.float32))
    image.SetOrigin((-center[::-1]).astype(float).tolist())
    return image


class AffineAtlas:
    """Atlas-based segmentation: an affine registration that starts at the template's match.

    The atlas is the mean of the training scans and one-hot labels, each registered to their mean.
    """

    def fit(self, X: list[Any], y: list[NDArray]) -> AffineAtlas:
        self.matcher_ = TemplateMatcher().fit(X, y)
        radius = round(_ATLAS_RADIUS / X[0].spacing[0])
        center = np.full(3, radius)
        classes = np.unique(y)
        crops = []
        for scan, labels in zip(X[:_MAX_ATLAS_SCANS], y[:_MAX_ATLAS_SCANS], strict=True):
            centroid = compute_centroid(labels)
            label_crop = crop_cube(labels, centroid, radius, "constant")
            channels = [crop_cube(scan, centroid, radius), *(label_crop == c for c in classes)]
            crops.append([convert_to_itk(channel, center) for channel in channels])
        self._average_crops(crops)
        transforms = [self._register(channels[0]) for channels in crops]
        self._average_crops(
            [
                [sitk.Resample(c, transform, useNearestNeighborExtrapolator=True) for c in channels]
                for channels, transform in zip(crops, transforms, strict=True)
            ]
        )
        return self

    def predict(self, X: list[Any]) -> list[NDArray]:
        results = []
        for scan, center in zip(X, self.matcher_.predict(X), strict=True):
            image = convert_to_itk(scan, center)
            inverse = self._register(image).GetInverse()
            maps = [sitk.Resample(prior, image, inverse) for prior in self.priors_]
            results.append(np.argmax(list(map(sitk.GetArrayViewFromImage, maps)), axis=0))
        return results

    def _average_crops(self, crops: list[list[sitk.Image]]) -> None:
        means = [sitk.NaryAdd(images) * (1 / len(crops)) for images in zip(*crops, strict=True)]
        self.atlas_, *self.priors_ = means
        self.mask_ = sitk.BinaryDilate(self.priors_[0] < 0.5, [_MASK_MARGIN] * 3)

    def _register(self, image: sitk.Image) -> sitk.Transform:
        """Return the affine map from the atlas to ``image`` with the highest correlation."""
        method = sitk.ImageRegistrationMethod()
        method.SetMetricAsCorrelation()
        method.SetMetricFixedMask(self.mask_)
        method.SetOptimizerAsRegularStepGradientDescent(
            0.2, 0.002, _REGISTRATION_ITERATIONS, gradientMagnitudeTolerance=1e-8
        )
        method.SetOptimizerScalesFromPhysicalShift()
        method.SetInitialTransform(sitk.AffineTransform(3))
        return method.Execute(self.atlas_, image)
