"""The public functions that do substantial computation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
from flow import compute_plain_tvl1
from graph_cut import compute_reference_cut
from numpy.typing import NDArray
from scipy import ndimage
from skimage.filters import rank
from skimage.metrics import adapted_rand_error, variation_of_information
from skimage.morphology import disk
from skimage.segmentation import watershed
from sklearn import metrics as sklearn_metrics
from sklearn import model_selection as sklearn_selection

import skexpert
from skexpert import features, io, metrics, model_selection, sections, segmentation, transformations

from . import inputs
from .case import Case, CaseData, Method, Metric, make_function_method
from .instance_segmenter import get_mask_model_path
from .segmenters import F1, make_filter_classifier
from .transformers import compute_dis_flow, remap_image


def make_scoring_method(name: str, function: Callable[[NDArray, NDArray], Any]) -> Method:
    """Return a method that times ``function`` on the labels and the thresholded probabilities."""
    return Method(name, lambda data, timer: timer("", function, data.y_test, data.X_test > 0.5))


def make_probability_method(name: str, function: Callable[[NDArray], NDArray]) -> Method:
    """Return a method that times ``function`` on two-class probabilities."""

    def time_steps(data: CaseData, timer: Any) -> NDArray:
        return timer("", function, np.stack([1 - data.X_test, data.X_test], axis=-1))

    return Method(name, time_steps)


def make_graph_cut_method(name: str, cut: Callable[..., NDArray]) -> Method:
    """Return a method that times the graph-cut function ``cut``, without an image term."""
    return make_probability_method(
        name, partial(cut, image=None, smoothness=1, spacing=inputs.SPACING)
    )


def make_warp_method(name: str, warp: Callable[[NDArray, NDArray], NDArray]) -> Method:
    """Return a method that times ``warp`` with a sinusoidal flow field."""

    def time_steps(data: CaseData, timer: Any) -> NDArray:
        flow = 5 * np.sin(np.indices(data.X_test.shape, np.float32).transpose(1, 2, 0) / 40)
        return timer("", warp, data.X_test.astype(np.float32), flow.copy())

    return Method(name, time_steps)


def make_cross_validation_method(name: str, cross_val_predict: Callable[..., Any]) -> Method:
    """Return a method that times two-fold prediction with a PixelClassifier."""

    def time_steps(data: CaseData, timer: Any) -> Any:
        return timer(
            "", cross_val_predict, make_filter_classifier(), data.X_test, data.y_test, cv=2
        )

    return Method(name, time_steps)


def make_flow_case(method: str, peer: Method) -> Case:
    """Return the case of `optical_flow`'s ``method``, scored by the Dice of warped labels."""

    def compute_dice(y: NDArray, flow: NDArray) -> float:
        return metrics.dice_score(y[0], sections.warp(y[1], flow, order=0))

    flow_method = make_function_method(
        f'`optical_flow`, `"{method}"`', lambda X: sections.optical_flow(*X, method)
    )
    return Case(inputs.make_pair, flow_method, peer, Metric("Dice", compute_dice))


def label_by_watershed(maps: NDArray) -> list[NDArray]:
    """Label each section's cells by a watershed of its membrane probabilities."""
    return [watershed(section, ndimage.label(section <= 0.5)[0]) for section in maps]


def compute_line_means(section: NDArray) -> tuple[NDArray, NDArray]:
    """Return the highest mean along 16 segments of 19 pixels, and which one has it."""
    section = section.astype(np.float32)
    responses = []
    for angle in np.arange(16) * np.pi / 16:
        kernel = np.zeros((19, 19), np.float32)
        steps = np.rint(np.outer([np.sin(angle), np.cos(angle)], np.arange(-9, 10))).astype(int)
        np.add.at(kernel, tuple(steps + 9), 1 / 19)
        responses.append(cv2.filter2D(section, -1, kernel))
    return np.max(responses, axis=0), np.argmax(responses, axis=0)


def compute_entropies(section: NDArray) -> list[NDArray]:
    """Return the local entropy in disks of 4, 8 and 16 pixels radius."""
    return [rank.entropy(section // 16, disk(radius)) for radius in (4, 8, 16)]


def compute_cell_scores(expected: NDArray, predicted: NDArray) -> list[Any]:
    """Return each section's adapted Rand error and variation of information."""
    cells = (
        (ndimage.label(a == 0)[0], ndimage.label(b == 0)[0])
        for a, b in zip(expected, predicted, strict=True)
    )
    return [
        (adapted_rand_error(*pair), variation_of_information(*pair, ignore_labels=[0]))
        for pair in cells
    ]


def compute_best_f1(data: CaseData) -> float:
    """Return the highest F1 on the precision-recall curve."""
    curve = sklearn_metrics.precision_recall_curve(data.y_test.ravel(), data.X_test.ravel())
    return np.max(2 * curve[0] * curve[1] / (curve[0] + curve[1] + 1e-12))


def apply_transformations(X: NDArray) -> list[NDArray]:
    """Apply each kind of transformation set to every fifth patch."""
    sets = [
        transformations.Rotations(4) * transformations.Reflections(),
        transformations.Shifts(1),
        transformations.Scales([1.2]),
        transformations.Deformations(1, 2),
    ]
    return [
        s.apply(X[::5])
        for s in (*sets, transformations.Illumination([4]), transformations.Custom([np.sqrt]))
    ]


def apply_scipy_transformations(X: NDArray) -> list[NDArray]:
    """Compute the equivalent of `apply_transformations` with SciPy."""
    X = X[::5].astype(float)
    options = {"order": 1, "mode": "nearest"}
    rotated = [np.rot90(X, k, (1, 2)) for k in range(4)]
    coordinates = np.indices(X.shape[1:]) + 2 * np.sin(np.indices(X.shape[1:]) / 10)
    sets = [
        [*rotated, *(x[..., ::-1] for x in rotated)],
        [ndimage.shift(X, (0, i - 1, j - 1), order=0, mode="nearest") for i, j in np.ndindex(3, 3)],
        [X, ndimage.affine_transform(X, np.diag([1, 1 / 1.2, 1 / 1.2]), (0, 2.5, 2.5), **options)],
        [X, [ndimage.map_coordinates(x, coordinates, **options) for x in X]],
        [X / ndimage.gaussian_filter(X, (0, 4, 4))],
        [X, np.sqrt(X)],
    ]
    return [np.stack(copies, axis=1) for copies in sets]


def run_lazy_prediction(data: CaseData, timer: Any) -> None:
    """Time the shared model on the sections of a volume, in memory and from Zarr to Zarr."""
    model = skexpert.load(get_mask_model_path())
    io.write_image("a.zarr", data.X_test)
    timer("in memory", segmentation.predict_image, model, data.X_test)
    timer("Zarr", segmentation.write_prediction, "b.zarr", model, io.read_image("a.zarr"))


_TVL1 = make_function_method("scikit-image's TV-L1", lambda X: compute_plain_tvl1(*X))

CASES = [
    Case(
        inputs.make_volume,
        Method(
            "`predict_image`, `write_prediction` from Zarr", run_lazy_prediction, ("dask.array",)
        ),
    ),
    Case(
        inputs.make_maps,
        make_graph_cut_method("`graph_cut`", segmentation.graph_cut),
        make_graph_cut_method("PyMaxflow", compute_reference_cut),
        F1,
    ),
    Case(
        inputs.make_maps,
        make_function_method("`label_cells`", segmentation.label_cells),
        make_function_method("`watershed`: no links", label_by_watershed),
    ),
    Case(
        inputs.make_maps,
        make_probability_method("`uncertainty`", segmentation.uncertainty),
        make_probability_method(
            "NumPy's `sort`", lambda p: 1 - np.diff(np.sort(p)[..., -2:])[..., 0]
        ),
    ),
    Case(
        inputs.make_brain,
        make_function_method(
            "`local_percentile`, radius 15, every 8th section",
            lambda X: features.local_percentile(X[::8], 15, 60),
        ),
        make_function_method(
            "`rank.percentile`", lambda X: [rank.percentile(x, disk(15), p0=0.6) for x in X[::8]]
        ),
    ),
    Case(
        inputs.make_section,
        make_function_method("`line_filter_transform`", features.line_filter_transform),
        make_function_method("OpenCV's `filter2D`", compute_line_means),
    ),
    Case(
        inputs.make_section,
        make_function_method("`salient_regions`", features.salient_regions),
        make_function_method("`rank.entropy`, at 3 radii only", compute_entropies),
    ),
    make_flow_case(
        "dis", make_function_method("OpenCV's DIS flow", lambda X: compute_dis_flow(*X))
    ),
    make_flow_case("sift", _TVL1),
    make_flow_case("tvl1", _TVL1),
    Case(
        inputs.make_section,
        make_warp_method("`warp`", sections.warp),
        make_warp_method("OpenCV's `remap`", remap_image),
    ),
    Case(
        inputs.make_patches,
        make_function_method(
            "`Rotations`, `Reflections`, `Composition`, `Shifts`, `Scales`, `Deformations`, "
            "`Illumination`, `Custom`: `apply` to a fifth",
            apply_transformations,
        ),
        make_function_method("`scipy.ndimage`", apply_scipy_transformations),
    ),
    Case(
        inputs.make_maps,
        make_scoring_method(
            "`f1_score`, `iou_score` and `pixel_error`",
            lambda *y: (metrics.f1_score(*y), metrics.iou_score(*y), metrics.pixel_error(*y)),
        ),
        make_scoring_method(
            "`confusion_matrix`",
            lambda a, b: sklearn_metrics.confusion_matrix(a.ravel(), b.ravel()),
        ),
    ),
    Case(
        inputs.make_maps,
        make_scoring_method(
            "`v_rand` and `v_info`", lambda *y: (metrics.v_rand(*y), metrics.v_info(*y))
        ),
        make_scoring_method("scikit-image's metrics: no thinning", compute_cell_scores),
    ),
    Case(
        inputs.make_maps,
        make_scoring_method(
            "`warping_error` and `split_merge_error`",
            lambda *y: (metrics.warping_error(*y), metrics.split_merge_error(*y)),
        ),
    ),
    Case(
        inputs.make_maps,
        make_scoring_method(
            "`compute_scores`, `membranes=True`", partial(metrics.compute_scores, membranes=True)
        ),
    ),
    Case(
        inputs.make_maps,
        Method(
            "`best_threshold` of `f1_score`",
            lambda data, timer: timer(
                "", metrics.best_threshold, metrics.f1_score, data.y_test, data.X_test
            )[0],
        ),
        Method("`precision_recall_curve`", lambda data, timer: timer("", compute_best_f1, data)),
        Metric("F1", lambda _, score: score),
    ),
    Case(
        inputs.make_sections,
        make_cross_validation_method(
            "`cross_val_predict` of `PixelClassifier`", model_selection.cross_val_predict
        ),
        make_cross_validation_method("scikit-learn's", sklearn_selection.cross_val_predict),
        F1,
    ),
]
