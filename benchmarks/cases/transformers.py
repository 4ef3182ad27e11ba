"""Estimators that transform images into images or feature rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
import SimpleITK as sitk  # noqa: N813 (the conventional alias)
from numpy.typing import NDArray
from scipy.special import softmax
from skimage import morphology
from skimage.feature import multiscale_basic_features
from sklearn.mixture import GaussianMixture
from superslicing import compute_psnr, interpolate_cubic

import skexpert
from skexpert import metrics

from . import inputs
from .case import Case, CaseData, Method, Metric, make_estimator_method, make_function_method

PSNR = Metric(
    "PSNR", lambda expected, result: compute_psnr(np.asarray(result), expected, slice(3, -3))
)
CUBIC = make_function_method("SciPy's cubic spline", partial(interpolate_cubic, n=3))


def make_transformer_method(name: str, make: Callable[[], Any]) -> Method:
    """Return a method that times an unsupervised transformer's ``fit_transform`` on one sample."""
    return make_function_method(name, lambda sample: make().fit_transform([sample])[0])


def compute_dis_flow(fixed: NDArray, moving: NDArray) -> NDArray:
    """Return OpenCV's most accurate DIS flow, rows first."""
    flow = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(fixed, moving, None)
    return flow[..., ::-1]


def remap_image(moving: NDArray, flow: NDArray) -> NDArray:
    """Warp ``moving`` by ``flow`` with OpenCV's bilinear interpolation."""
    y, x = np.indices(moving.shape, np.float32, sparse=True)
    coordinates = x + flow[..., 1], y + flow[..., 0]
    return cv2.remap(moving, *coordinates, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def align_neighbors(stack: NDArray) -> NDArray:
    """Return each section with the one before and the one after, warped onto it."""
    aligned = np.repeat(stack[..., np.newaxis] / np.float32(255), 3, axis=-1)
    for z, section in enumerate(stack):
        for channel, neighbor_index in enumerate(
            [abs(z - 1), len(stack) - 1 - abs(len(stack) - z - 2)], 1
        ):
            aligned[z, ..., channel] = (
                remap_image(stack[neighbor_index], compute_dis_flow(section, stack[neighbor_index]))
                / 255
            )
    return aligned


def compute_neighbor_correlation(_: Any, result: Any) -> float:
    """Return the mean correlation between sections and their warped neighbors."""
    channels = np.asarray(result).transpose(0, 3, 1, 2).reshape(len(result), 3, -1)
    return np.mean([np.corrcoef(section)[0, 1:] for section in channels])


def compute_gabor_energies(images: NDArray) -> NDArray:
    """Return the mean responses to 5 x 8 Gabor filters in 4 x 4 cells, on an image pyramid."""
    kernels = [
        [cv2.getGaborKernel((13, 13), 2, angle, 4, 1, phase) for phase in (0, np.pi / 2)]
        for angle in np.arange(8) * np.pi / 8
    ]
    rows = np.empty((len(images), 5, 8, 4, 4), np.float32)
    for image, row in zip(images, rows, strict=True):
        level = cv2.resize(image, (128, 128)) / np.float32(255)
        for scale in row:
            for cells, pair in zip(scale, kernels, strict=True):
                energy = cv2.magnitude(*(cv2.filter2D(level, -1, kernel) for kernel in pair))
                cells[:] = cv2.resize(energy, (4, 4), interpolation=cv2.INTER_AREA)
            level = cv2.pyrDown(level)
    return rows.reshape(len(images), -1)


class GaussianMixtures:
    """Two Gaussians a class, on up to 20,000 of its voxels, standardized inside each brain."""

    def fit(self, X: Any, y: Any) -> GaussianMixtures:
        brains = [self._standardize_brain(scan) for scan in X]
        rows = np.concatenate([values for _, values in brains])
        labels = np.concatenate(
            [scan_labels[brain] for scan_labels, (brain, _) in zip(y, brains, strict=True)]
        )
        rng = np.random.default_rng(0)
        self.class_priors_ = np.bincount(labels) / len(labels)
        self.mixtures_ = [
            GaussianMixture(2, random_state=0).fit(
                rows[rng.permutation(np.flatnonzero(labels == label))[:20_000]]
            )
            for label in range(len(self.class_priors_))
        ]
        return self

    def transform(self, X: Any) -> list[NDArray]:
        results = []
        for brain, values in map(self._standardize_brain, X):
            log_likelihoods = np.column_stack(
                [mixture.score_samples(values) for mixture in self.mixtures_]
            )
            rows = np.hstack(
                [values, softmax(log_likelihoods + np.log(self.class_priors_), axis=1)]
            )
            results.append(np.zeros((*brain.shape, rows.shape[1]), np.float32))
            results[-1][brain] = rows
        return results

    @staticmethod
    def _standardize_brain(scan: Any) -> tuple[NDArray, NDArray]:
        brain = np.asarray(scan).any(axis=-1)
        values = np.asarray(scan)[brain].astype(np.float32)
        return brain, (values - values.mean(axis=0)) / values.std(axis=0)


def clean_by_morphology(maps: NDArray) -> NDArray:
    """Remove specks, close gaps and fill holes, section by section."""
    masks = (morphology.remove_small_objects(section > 0.5, max_size=49) for section in maps)
    masks = (morphology.closing(mask, morphology.disk(2)) for mask in masks)
    return np.array([morphology.remove_small_holes(mask, max_size=9) for mask in masks], np.float32)


def run_atlas_registration(data: CaseData, timer: Any) -> Any:
    """Time AtlasRegistration, and return the brain's region labels."""
    atlas = skexpert.AtlasRegistration(data.X, data.y)
    return timer("", atlas.fit_transform, [data.X_test])[0]


def register_with_itk(data: CaseData) -> NDArray:
    """Register affinely by mutual information, then by demons at three scales; return labels."""
    brain, template, regions = map(
        sitk.GetImageFromArray, map(np.asarray, (data.X_test, *data[:2]))
    )
    brain.SetSpacing([2.0] * 3)
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(0.2, seed=1)
    method.SetOptimizerAsRegularStepGradientDescent(1, 0.01, 100)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([4, 2])
    method.SetSmoothingSigmasPerLevel([4, 2])
    start = sitk.CenteredTransformInitializer(brain, template, sitk.AffineTransform(3))
    method.SetInitialTransform(start)
    affine = method.Execute(brain, template)
    moving = sitk.HistogramMatching(sitk.Resample(template, brain, affine), brain)
    demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
    field = None
    demons.SetStandardDeviations(2.0)
    for shrink, n_iterations in (4, 40), (2, 40), (1, 15):
        pair = [sitk.BinShrink(image, [shrink] * 3) for image in (brain, moving)]
        demons.SetNumberOfIterations(n_iterations)
        field = demons.Execute(*pair, *([] if field is None else [sitk.Resample(field, pair[0])]))
    transform = sitk.CompositeTransform([affine, sitk.DisplacementFieldTransform(field)])
    return sitk.GetArrayFromImage(
        sitk.Resample(regions, brain, transform, sitk.sitkNearestNeighbor)
    )


_BANK = make_function_method(
    "`multiscale_basic_features`", partial(multiscale_basic_features, sigma_min=1)
)

CASES = [
    Case(
        inputs.make_section,
        make_transformer_method("`PixelFeatures`, 2-D", skexpert.PixelFeatures),
        _BANK,
    ),
    Case(
        inputs.make_cube,
        make_transformer_method("`PixelFeatures`, 3-D", skexpert.PixelFeatures),
        _BANK,
    ),
    Case(
        inputs.make_sections,
        make_transformer_method("`NeighborSectionFeatures`", skexpert.NeighborSectionFeatures),
        make_function_method("OpenCV's DIS flow and `remap`", align_neighbors),
        Metric("Correlation", compute_neighbor_correlation),
    ),
    Case(
        inputs.make_thick_sections,
        make_transformer_method("`SuperSlicingTransformer`", skexpert.SuperSlicingTransformer),
        CUBIC,
        PSNR,
    ),
    Case(
        inputs.make_tumors,
        make_estimator_method(
            "`GMMPosteriorFeatures`",
            lambda: skexpert.GMMPosteriorFeatures(random_state=0),
            "transform",
        ),
        make_estimator_method("`GaussianMixture` per class", GaussianMixtures, "transform"),
        Metric(
            "F1", lambda y, maps: metrics.f1_score(y, [m[..., -4:].argmax(axis=-1) for m in maps])
        ),
    ),
    Case(
        inputs.make_maps,
        make_transformer_method("`MembraneCleaner`", skexpert.MembraneCleaner),
        make_function_method("scikit-image's morphology", clean_by_morphology),
        Metric("V_rand", lambda y, maps: metrics.v_rand(y, np.asarray(maps), threshold=0.5)),
    ),
    Case(
        inputs.make_atlas,
        Method("`AtlasRegistration`", run_atlas_registration),
        Method(
            "SimpleITK: affine, then demons", lambda data, timer: timer("", register_with_itk, data)
        ),
        Metric(
            "Same region",
            lambda expected, predicted: np.mean((np.asarray(predicted) == expected)[expected > 0]),
        ),
    ),
    Case(
        inputs.make_scenes,
        make_function_method("`GistFeatures`", lambda X: skexpert.GistFeatures().fit_transform(X)),
        make_function_method("OpenCV's Gabor filters", compute_gabor_energies),
    ),
]
