"""Segmenting one organ with a statistical shape model."""

import itertools
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ..._core.base import map_samples, rollback_on_error
from ..._core.exceptions import SampleError
from ..._core.image import Image
from ..._core.lazy.operations import drop_channel_axis
from ..._core.lazy.regions import make_full_region
from ..._core.normalization import Normalize
from ..._core.runtime.context import get_sample_name
from ..._core.runtime.progress import report_progress
from ..._core.runtime.threads import get_thread_count, limit_library_threads, map_in_threads
from ..._core.sklearn_compat import Interval
from ..._core.typing import Array, RandomStateLike, Samples
from ...segmentation import Segmenter
from ._detector import SEARCH_CONSTRAINTS, MarginalSpaceDetector
from ._masks import TrainingMasks, read_masks
from ._meshes import Mesh
from ._pose import PoseBatch
from ._rasterization import LabelCrop, rasterize_meshes
from ._scans import Scan, get_spacing_mm
from ._shape_model import ShapeModel, compute_principal_modes
from ._surfaces import (
    build_template_mesh,
    compute_part_relations,
    compute_signed_distances,
    register_template,
)

#: The finest sampling step for boundaries, as a fraction of the object's length.
_SAMPLING_STEP = 1 / 80
#: The widest gap that is closed between adjacent parts, as a fraction of the object's length.
_MAX_GAP = 1 / 25


class ShapeModelSegmenter(Segmenter):
    """Segment the parts of the one object in each image or volume, by fitting meshes to it.

    ``fit`` registers one mesh per label to all masks, so that their vertices correspond, and
    keeps the principal components of these shapes (Zheng et al., 2008). ``predict`` positions the
    mean shape at the pose that a `MarginalSpaceDetector` finds. Learned boundary detectors then
    move each vertex along its normal, alternating with a projection onto the shape model.

    Lengths are in millimeters, and the voxel size may differ between samples. The probabilities
    of ``predict_proba`` depend only on the distance from each surface; they are not calibrated.

    Parameters
    ----------
    n_vertices : int, default=1200
        About how many vertices each surface has. An outline in 2-D has three times the root.
    variance : float, default=0.98
        The fraction of the training shapes' variance that the model keeps.
    flexibility : float, default=1.0
        How far the surfaces may deviate from the model in the last iterations; 0 forbids it. It
        can be changed after ``fit``.
    n_candidates : int, default=100
        How many hypotheses each stage of the detector keeps. It can be changed after ``fit``.
    min_match : float or "auto", default="auto"
        A pose whose ``match`` is lower holds no object, and its image is all background; 0 always
        gives the best estimate. "auto" is the threshold chosen in ``fit``. It can be changed after
        ``fit``.
    max_angle : float, optional
        The maximum rotation from the object's mean orientation, in degrees; 180 allows every
        orientation. By default, slightly more than in the training images.
    effort : float, default=1.0
        A factor on the number of training hypotheses, and so on the time of ``fit``.
    unlabeled : int or None, default=-1
        The value of voxels without a label. They take the nearest label, which near the object
        must be within four voxels. A sample without any label is left out.
    spacing : sequence of float, optional
        The voxel size of plain arrays, in millimeters. Without any, lengths are in voxels.
    normalize : "robust", (low, high) or None, default="robust"
        How intensities are mapped to about 0 to 1. For CT, give a fixed range.
    n_jobs : int, optional
        The number of threads. None uses every core.
    random_state : int, RandomState or None, default=None
        An integer makes ``fit`` reproducible.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    classes_, decision_weights_, unlabeled_
        As for every `Segmenter`. The weights are all 1.
    background_ : scalar
        The class that has no surface.
    encloses_ : bool ndarray of shape (n_classes - 1, n_classes - 1)
        Which of the other classes each one's surface holds, as a wall's holds its cavity.
    adjoins_ : bool ndarray of the same shape
        Which of them are adjacent. ``predict`` closes thin gaps between those.
    detector_ : MarginalSpaceDetector
        It finds the poses.
    model_ : dict
        Among others the ``mean`` vertices of all surfaces, in the frame where the pose's box spans
        -0.5 to 0.5, their ``modes`` at one standard deviation, and each surface's ``faces``.

    Notes
    -----
    US patent 7,916,919 (Siemens) is on locating heart chambers, and outlining them with steerable
    features, by this method. It was filed on 18 September 2007, so its twenty years run to
    September 2027, and may have been extended. Its claims, its fee status and related patents have
    not been checked. This is no legal advice.

    Examples
    --------
    >>> from skexpert import ShapeModelSegmenter
    >>> from skexpert.datasets import make_organs
    >>> images, labels, _ = make_organs(13, (48, 48), random_state=0)  # synthetic
    >>> model = ShapeModelSegmenter(effort=0.05, random_state=0).fit(images[1:], labels[1:])
    >>> model.score(images[:1], labels[:1]) > 0.8
    True
    >>> list(model.predict_meshes(images[:1])[0])
    [1, 2, 3]
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SEARCH_CONSTRAINTS,
        "n_vertices": [Interval(Integral, 50, 20_000, closed="both")],
        "variance": [Interval(Real, 0, 1, closed="both")],
        "flexibility": [Interval(Real, 0, math.inf, closed="left")],
    }
    _one_object = True
    _streams = False

    def __init__(
        self,
        *,
        n_vertices: int = 1200,
        variance: float = 0.98,
        flexibility: float = 1.0,
        n_candidates: int = 100,
        min_match: float | str = "auto",
        max_angle: float | None = None,
        effort: float = 1.0,
        unlabeled: int | None = -1,
        spacing: Sequence[float] | float | None = None,
        normalize: Normalize = "robust",
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
    ) -> None:
        self.n_vertices = n_vertices
        self.variance = variance
        self.flexibility = flexibility
        self.n_candidates = n_candidates
        self.min_match = min_match
        self.max_angle = max_angle
        self.effort = effort
        self.unlabeled = unlabeled
        self.spacing = spacing
        self.normalize = normalize
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: Samples, y: Samples) -> Self:
        """Learn from images whose object is outlined.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample, channels last.
        y : sequence of label images
            Their background is 0 or, without that class, the one in their corners. Each must hold
            all other labels.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        images, labels = self._check_fit_images_and_labels(X, y)
        seeds = check_random_state(self.random_state).randint(2**31 - 1, size=2).tolist()
        shared_parameters = self.get_params().keys() & MarginalSpaceDetector().get_params().keys()
        detector = MarginalSpaceDetector(
            **{name: getattr(self, name) for name in shared_parameters}
        )
        detector.random_state = seeds[0]
        scans = detector._make_training_scans(images)
        masks = read_masks(labels, scans, self.unlabeled)
        _check_parts(masks)
        self.classes_ = masks.classes
        self.background_ = masks.classes[masks.background]
        self.decision_weights_ = np.ones(len(masks.classes))
        self.unlabeled_ = self.unlabeled
        self.encloses_, self.adjoins_ = compute_part_relations(masks.object_masks, len(masks.parts))
        with limit_library_threads(1, "blas"):
            true_poses = detector._fit_masks(scans, masks)
            scans = [scans[i] for i in masks.rows]
            self.model_ = vars(
                self._fit_shape_model(scans, masks, true_poses, np.random.default_rng(seeds[1]))
            )
        self.detector_ = detector
        return self

    def predict_meshes(self, X: Samples) -> list[dict[Any, Mesh]]:
        """Return the fitted surfaces.

        Parameters
        ----------
        X : sequence of arrays or Images
            The images or volumes.

        Returns
        -------
        list of dict
            Per sample, a `Mesh` for each label but the background. It holds that label and those
            that the label `encloses_`. Vertices correspond between samples. The dict is
            empty for a sample without the object.
        """
        parts = self._get_classes_by_code()[1:].tolist()
        sample_meshes = map_samples(
            self._fit_meshes, self._check_images(X), "Predicting", self.verbose
        )
        return [dict(zip(parts, meshes, strict=False)) for meshes in sample_meshes]

    def _check_images(self, X: Samples) -> list[Image]:
        images = super()._check_images(X)
        self._check_params()
        self.detector_._check_calibration(images, self.detector_.search_["size"])
        return images

    def _fit_shape_model(
        self,
        scans: list[Scan],
        masks: TrainingMasks,
        true_poses: PoseBatch,
        rng: np.random.Generator,
    ) -> ShapeModel:
        n_threads = get_thread_count(self.n_jobs)
        length = float(true_poses.sizes.mean())
        rows = range(len(scans))
        surfaces = range(len(masks.parts))
        with report_progress("Learning shapes", 2 * len(surfaces), self.verbose) as advance:
            feature_grids = map_in_threads(
                lambda i: scans[i].make_feature_grid(length * _SAMPLING_STEP, true_poses.take([i])),
                rows,
                n_threads,
            )
            object_masks = [
                object_mask.subsample(length * _SAMPLING_STEP) for object_mask in masks.object_masks
            ]
            grids = map_in_threads(
                lambda mask: compute_signed_distances(mask, self.encloses_), object_masks, n_threads
            )
            distances = list(zip(*grids, strict=True))

            def register_surface(k: int) -> tuple[NDArray, NDArray]:
                mesh = build_template_mesh(distances[k], true_poses, self.n_vertices)
                shapes = register_template(mesh, distances[k], true_poses, length)
                advance()
                return mesh.faces, shapes

            faces, shapes = zip(*map_in_threads(register_surface, surfaces, n_threads), strict=True)
            centered = np.concatenate(shapes, axis=1) - true_poses.centers[:, np.newaxis]
            aligned = centered @ true_poses.rotations / true_poses.sizes[:, np.newaxis]
            mean, modes = (
                a.astype(np.float32) for a in compute_principal_modes(aligned, self.variance)
            )
            model = ShapeModel(mean, modes, list(faces), length, [])
            seeds = rng.spawn(len(faces))
            model.networks = map_in_threads(
                lambda k: model.train_boundary_detector(
                    k,
                    feature_grids,
                    true_poses,
                    shapes[k],
                    distances[k],
                    self.effort,
                    advance,
                    seeds[k],
                ),
                surfaces,
                n_threads,
            )
        return model

    def _get_classes_by_code(self) -> NDArray:
        """Return the classes in the order of the codes: the background first."""
        check_is_fitted(self)
        return self.classes_[np.argsort(self.classes_ != self.background_, kind="stable")]

    def _fit_meshes(self, image: Image) -> list[Mesh]:
        """Return one fitted mesh per part, or an empty list if ``image`` holds no object."""
        model = ShapeModel(**self.model_)
        n_threads = get_thread_count(self.n_jobs)
        scan = self.detector_._make_scan(image, get_sample_name())
        with limit_library_threads(1, "blas"):
            detected_pose = self.detector_._locate_object(scan, self.n_candidates, n_threads)
            if not self.detector_._check_presence(detected_pose, self.min_match):
                return []
            pose = PoseBatch.from_poses([detected_pose])
            grid = scan.make_feature_grid(model.length * _SAMPLING_STEP, pose)
            vertices = model.fit_vertices(grid, pose, self.flexibility, n_threads)
        # A reflection reverses the winding order of the faces.
        step = int(np.sign(np.linalg.det(scan.orientation)))
        meshes = model.split_surfaces(scan.convert_points_to_stored(vertices))
        return [Mesh(mesh.vertices, mesh.faces[:, ::step].copy()) for mesh in meshes]

    def _predict_label_crop(self, image: Image, margin: float) -> LabelCrop:
        """Return the rasterized meshes, with ``margin`` millimeters around them."""
        meshes = self._fit_meshes(image)
        shape = image.spatial_shape
        spacing = get_spacing_mm(image)
        if not meshes:
            crop_shape = (1,) * len(shape)
            return LabelCrop(
                np.zeros(crop_shape, np.uint8), make_full_region(crop_shape), shape, spacing
            )
        # A surface overwrites those that enclose it, and smaller neighbors.
        order = np.lexsort(([mesh.volume for mesh in meshes], self.encloses_.sum(axis=0)))
        crop = rasterize_meshes(meshes, order, shape, spacing, margin)
        for k, other in itertools.combinations(order, 2):
            if self.adjoins_[k, other]:
                crop.close_gaps(k + 1, other + 1, _MAX_GAP * self.model_["length"])
        return crop

    def _predict_labels(self, image: Image) -> Array:
        crop = self._predict_label_crop(image, 0)
        classes = self._get_classes_by_code()
        return drop_channel_axis(crop.embed_values(classes[crop.codes, np.newaxis], classes[:1]))

    def _compute_probabilities(self, image: Image) -> Array:
        width = self.model_["length"] * _SAMPLING_STEP
        crop = self._predict_label_crop(image, 10 * width)
        order = np.argsort(self._get_classes_by_code())
        return crop.embed_values(
            crop.compute_probabilities(len(order), width)[..., order], order == 0
        )


def _check_parts(masks: TrainingMasks) -> None:
    """Raise SampleError unless every training mask holds every part."""
    for i, object_mask in zip(masks.rows, masks.object_masks, strict=True):
        counts = np.bincount(object_mask.codes.ravel(), minlength=len(masks.classes))
        if missing := masks.parts[counts[1:] == 0].tolist():
            name = get_sample_name(i, "y")
            raise SampleError(
                f"{name} lacks the label(s) {missing}, but a shape model needs every part in every "
                "training image. Leave that sample out, or merge the label with another.",
                name,
            )
