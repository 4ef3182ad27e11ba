"""Finding one organ's pose by marginal space learning."""

import math
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils import Tags

from ..._core.base import COMMON_CONSTRAINTS, ImageEstimator, map_samples, rollback_on_error
from ..._core.exceptions import SampleError, SampleWarning
from ..._core.image import Image, check_channel_axis
from ..._core.normalization import Normalize, normalize_image
from ..._core.runtime.context import get_sample_name
from ..._core.runtime.threads import get_thread_count, limit_library_threads
from ..._core.seeds import make_generator
from ..._core.sklearn_compat import Interval, StrOptions
from ..._core.typing import RandomStateLike, Samples
from ..._core.validation import check_labels
from ._alignment import derive_poses
from ._inference import locate_object
from ._masks import TrainingMasks, read_masks
from ._pose import Pose, PoseBatch
from ._presence import CONFIDENT_MATCH
from ._scans import (
    Scan,
    compute_axis_directions,
    compute_world_matrix,
    format_lengths,
    get_spacing_mm,
)
from ._search import STAGES, SearchModel, make_search_grids
from ._training import train_detector

#: Constraints for the parameters that the detector and the segmenter share.
SEARCH_CONSTRAINTS: dict[str, Any] = {
    **COMMON_CONSTRAINTS,
    "n_candidates": [Interval(Integral, 1, None, closed="left")],
    "min_match": [Interval(Real, 0, None, closed="left"), StrOptions({"auto"})],
    "max_angle": [Interval(Real, 0, 180, closed="both"), None],
    "effort": [Interval(Real, 0, math.inf, closed="neither")],
    "unlabeled": [Integral, None],
}
#: A lower score gets a warning, in a saved model that has no `PresenceModel`.
_CONFIDENT_SCORE = 0.05
#: A training object that differs from the median size by more than this factor is an error.
_MAX_SIZE_RATIO = 5


class MarginalSpaceDetector(ImageEstimator):
    """Find the position, orientation and size of the one object in each image or volume.

    Marginal space learning (Zheng et al., 2008) searches the nine parameters of a volume, or the
    five of an image, in three stages. Haar features score every position. Steerable features then
    score the best positions in every orientation, and the best of those in every size. The best
    hypotheses are averaged, and the average is refined. If it does not resemble the training
    objects, the image is reported to hold none.

    Lengths are in millimeters, and the voxel size may differ between samples.

    Parameters
    ----------
    n_candidates : int, default=100
        How many hypotheses each stage keeps. It can be changed after ``fit``.
    min_match : float or "auto", default="auto"
        A pose whose ``match`` is lower holds no object, and is not ``found``; 0 always
        gives the best estimate. "auto" is the threshold chosen in ``fit``. It can be changed after
        ``fit``.
    max_angle : float, optional
        The maximum rotation from the object's mean orientation, in degrees; 180 allows every
        orientation. By default, slightly more than in the training images.
    refine : bool, default=True
        Whether to refine the average. It can be changed after ``fit``.
    effort : float, default=1.0
        A factor on the number of training hypotheses, and so on the time of ``fit``.
    unlabeled : int or None, default=-1
        The value of voxels without a label. They take the nearest label, which near the object
        must be within four voxels. A sample without any label is left out.
    spacing : sequence of float, optional
        The voxel size of plain arrays, in millimeters. Without any, lengths are in voxels.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels. Only needed when ``y`` holds poses.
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
    search_ : dict
        What was learned: among others the ``step`` between positions in millimeters, the
        ``rotations`` and ``sizes`` that are tried, and the ``networks``.
    directions_ : ndarray or None
        The directions of the first training image's axes, from its affine. Other images that have
        an affine are read with their axes permuted and flipped to match.
    calibrated_ : bool
        Whether the training images had a spacing.

    Notes
    -----
    US patent 7,916,919 (Siemens) is on locating heart chambers by this method. It was filed on 18
    September 2007, so its twenty years run to September 2027, and may have been extended. Its
    claims, its fee status and related patents have not been checked. This is no legal advice.

    Examples
    --------
    >>> import numpy as np
    >>> from skexpert import MarginalSpaceDetector
    >>> from skexpert.datasets import make_organs
    >>> images, labels, poses = make_organs(13, (48, 48), random_state=0)  # synthetic
    >>> detector = MarginalSpaceDetector(effort=0.05, random_state=0).fit(images[1:], poses[1:])
    >>> (found,) = detector.predict(images[:1])
    >>> bool(np.linalg.norm(found.center - poses[0].center) < 5)
    True
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {**SEARCH_CONSTRAINTS, "refine": ["boolean"]}
    _one_object = True
    _streams = False
    _output_kind = "poses"

    def __init__(
        self,
        *,
        n_candidates: int = 100,
        min_match: float | str = "auto",
        max_angle: float | None = None,
        refine: bool = True,
        effort: float = 1.0,
        unlabeled: int | None = -1,
        spacing: Sequence[float] | float | None = None,
        channel_axis: int | None = None,
        normalize: Normalize = "robust",
        n_jobs: int | None = None,
        random_state: RandomStateLike = None,
        verbose: int = 0,
    ) -> None:
        self.n_candidates = n_candidates
        self.min_match = min_match
        self.max_angle = max_angle
        self.refine = refine
        self.effort = effort
        self.unlabeled = unlabeled
        self.spacing = spacing
        self.channel_axis = channel_axis
        self.normalize = normalize
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: Samples, y: Samples | Sequence[Pose]) -> Self:
        """Learn from images whose object is labeled, or whose poses are known.

        Parameters
        ----------
        X : sequence of arrays or Images
            One image or volume per sample, channels last.
        y : sequence of label images, or of Pose
            The background of a label image is 0 or, without that class, the one in its corners.
            All other labels are parts of the object. Its center is then its centroid, its axes
            are those under which the masks agree best, and its size along each is that of an
            ellipsoid with the same second moments.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        with limit_library_threads(1, "blas"):
            if _is_pose_sequence(y):
                scans = self._make_training_scans(self._check_fit_images(X))
                self._fit_poses(scans, _check_poses(y, scans), None)
            else:
                check_channel_axis(self.channel_axis)
                images, labels = self._check_fit_images_and_labels(X, y)
                scans = self._make_training_scans(images)
                self._fit_masks(scans, read_masks(labels, scans, self.unlabeled))
        return self

    def predict(self, X: Samples) -> list[Pose]:
        """Return the object's pose in each sample, with a score.

        Parameters
        ----------
        X : sequence of arrays or Images
            The images or volumes.

        Returns
        -------
        list of Pose
            For an image without the object, ``found`` is False and there is a warning.
        """

        def predict(scan: Scan) -> Pose:
            pose = self._locate_object(scan, self.n_candidates, get_thread_count(self.n_jobs))
            stored_pose = scan.convert_pose_to_stored(pose)
            return (
                stored_pose
                if self._check_presence(pose, self.min_match)
                else stored_pose._make_not_found()
            )

        return self._map_scans(X, predict)

    def predict_candidates(self, X: Samples, stage: str = "size") -> list[list[Pose]]:
        """Return the hypotheses that a stage keeps.

        Parameters
        ----------
        X : sequence of arrays or Images
            The images or volumes.
        stage : {"position", "orientation", "size"}, default="size"
            What a stage has not searched yet has its mean value.

        Returns
        -------
        list of list of Pose
            Per sample, up to ``n_candidates``, with that stage's scores, best first.
        """
        if stage not in STAGES:
            raise ValueError(f"stage must be one of {STAGES}, got {stage!r}.")

        def find_candidates(scan: Scan) -> list[Pose]:
            search = SearchModel(**self.search_)
            n_threads = get_thread_count(self.n_jobs)
            stages = search.run_stages(
                make_search_grids(scan, search.step), self.n_candidates, n_threads
            )
            poses, scores = stages[STAGES.index(stage)]
            return [
                scan.convert_pose_to_stored(Pose(*poses.take(i), s))
                for i, s in enumerate(scores.tolist())
            ]

        return self._map_scans(X, find_candidates)

    def measure(self, X: Samples) -> pd.DataFrame:
        """Return the poses as a table.

        Parameters
        ----------
        X : sequence of arrays or Images
            The images or volumes.

        Returns
        -------
        DataFrame
            A row per sample: ``sample``, ``score``, the center ``z``, ``y``, ``x`` (the array's
            axes, in millimeters), and for the object's axis ``k`` its ``size_k`` and its direction
            ``axis_k_z``, ``axis_k_y``, ``axis_k_x``. A volume with an affine adds its center in
            the world, also in millimeters: ``world_x``, ``world_y``, ``world_z``. Last come
            the pose's ``match`` and whether an object was ``found``; if not, its pose is NaN.
        """
        images = self._check_images(X)
        rows = [_make_table_row(*pair) for pair in zip(self.predict(images), images, strict=True)]
        return pd.DataFrame(rows).rename_axis("sample").reset_index()

    def score(self, X: Samples, y: Samples | Sequence[Pose]) -> float:
        """Return minus the mean distance of the centers from the true ones, in millimeters.

        Where no object is found, the best estimate counts.

        Parameters
        ----------
        X : sequence of arrays or Images
            The images or volumes.
        y : sequence of label images, or of Pose
            The true objects, as in ``fit``.

        Returns
        -------
        float
            The negated mean distance; 0 is best.
        """
        images = self._check_images(X)
        scans = [self._make_scan(image, get_sample_name(i)) for i, image in enumerate(images)]
        if _is_pose_sequence(y):
            rows = list(range(len(scans)))
            centers = list(_check_poses(y, scans).centers)
        else:
            labels = check_labels(y, [image.spatial_shape for image in images])
            masks = read_masks(labels, scans, self.unlabeled)
            rows = masks.rows
            centers = [mask.compute_moments()[0] for mask in masks.object_masks]
        n_threads = get_thread_count(self.n_jobs)
        predicted_poses = self._map_scans(
            [images[i] for i in rows],
            lambda scan: self._locate_object(scan, self.n_candidates, n_threads),
        )
        errors = [
            pose.center - center for pose, center in zip(predicted_poses, centers, strict=True)
        ]
        return -float(np.linalg.norm(errors, axis=1).mean())

    def _map_scans[T](self, X: Samples, function: Callable[[Scan], T]) -> list[T]:
        with limit_library_threads(1, "blas"):
            return map_samples(
                lambda image: function(self._make_scan(image, get_sample_name())),
                self._check_images(X),
                "Predicting",
                self.verbose,
            )

    def _make_training_scans(self, images: list[Image]) -> list[Scan]:
        """Record how the training images are calibrated, and return their scans."""
        self._record_layout(images)
        self.calibrated_ = any(image.spacing for image in images)
        self.directions_ = next(
            (d for d in map(compute_axis_directions, images) if d is not None), None
        )
        self._check_calibration(images, np.zeros(1))
        return [self._make_scan(image, get_sample_name(i)) for i, image in enumerate(images)]

    def _make_scan(self, image: Image, name: str) -> Scan:
        return Scan(normalize_image(image, self.normalize), self.directions_, name)

    def _check_images(self, X: Samples) -> list[Image]:
        images = super()._check_images(X)
        self._check_params()
        self._check_calibration(images, self.search_["size"])
        return images

    def _check_calibration(self, images: list[Image], size: NDArray) -> None:
        """Raise SampleError if an image's spacing or extent rules out an object of ``size``."""
        for i, image in enumerate(images):
            name = get_sample_name(i)
            if self.calibrated_ and image.spacing is None:
                raise SampleError(
                    f"{name} has no spacing, but the object's size is learned in millimeters. "
                    "Give its voxel size.",
                    name,
                )
            if image.spacing and not self.calibrated_:
                raise SampleError(
                    f"{name} has a spacing, but the training images had none, so the object's "
                    "size is known only in voxels. Train with a spacing, or pass the plain array.",
                    name,
                )
            extent = get_spacing_mm(image, name) * image.spatial_shape
            if extent.max() < size.min() / 3:
                raise SampleError(
                    f"{name} spans {format_lengths(extent)} mm, but the object measures about "
                    f"{format_lengths(size)} mm. Check the image's spacing and unit.",
                    name,
                )

    def _fit_masks(self, scans: list[Scan], masks: TrainingMasks) -> PoseBatch:
        """Fit on masks, and return their poses."""
        true_poses = derive_poses(
            masks.object_masks, len(masks.parts), get_thread_count(self.n_jobs)
        )
        self._fit_poses([scans[i] for i in masks.rows], true_poses, masks)
        return true_poses

    def _fit_poses(
        self, scans: list[Scan], true_poses: PoseBatch, masks: TrainingMasks | None
    ) -> None:
        """Fit ``search_`` on one pose per scan and, if there are any, on the masks."""
        _check_sizes(true_poses.sizes, scans)
        search = train_detector(
            scans,
            true_poses,
            masks,
            max_angle=None if self.max_angle is None else math.radians(self.max_angle),
            effort=self.effort,
            n_threads=get_thread_count(self.n_jobs),
            rng=make_generator(self.random_state),
            verbose=self.verbose,
        )
        self.search_ = vars(search)

    def _locate_object(self, scan: Scan, n_candidates: int, n_threads: int) -> Pose:
        """Return the best pose, in the scan's coordinates."""
        return locate_object(
            SearchModel(**self.search_), scan, n_candidates, self.refine, n_threads
        )

    def _check_presence(self, pose: Pose, min_match: float | str) -> bool:
        """Return whether ``pose`` holds the object. Warn if it does not, or may not."""
        presence = self.search_.get("presence")
        if isinstance(min_match, str):
            min_match = float(presence["min_match"]) if presence else 0
        match_description = f"its best pose has a match of {pose.match:.2f}"
        if pose.match < min_match:
            message = (
                f"{get_sample_name()} shows no object like the training ones: "
                f"{match_description}, under min_match ({min_match:.2g})."
            )
            warnings.warn(SampleWarning(message), stacklevel=2)
            return False
        is_uncertain = pose.match < CONFIDENT_MATCH
        if not presence:
            match_description = f"its best pose scores only {pose.score:.2g}"
            is_uncertain = pose.score < _CONFIDENT_SCORE
        if is_uncertain:
            message = f"{get_sample_name()} may not show the object: {match_description}."
            warnings.warn(SampleWarning(message), stacklevel=2)
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def _is_pose_sequence(y: Any) -> bool:
    """Return whether ``y`` holds poses rather than label images."""
    if isinstance(y, Pose):
        raise ValueError("y is a single Pose. For one image, pass [image] and [pose].")
    return isinstance(y, list | tuple) and any(isinstance(item, Pose) for item in y)


def _check_poses(y: Any, scans: list[Scan]) -> PoseBatch:
    """Validate poses, and return them in their scans' coordinates."""
    if len(y) != len(scans):
        raise ValueError(f"X holds {len(scans)} sample(s), but y holds {len(y)}.")
    poses = []
    for i, (pose, scan) in enumerate(zip(y, scans, strict=True)):
        name = get_sample_name(i, "y")
        if not (isinstance(pose, Pose) and pose.found) or len(pose.size) != len(scan.shape):
            raise SampleError(
                f"{name} must be a Pose with {len(scan.shape)} axes, like {scan.name}.", name
            )
        poses.append(scan.convert_pose_from_stored(pose))
        if (poses[i].center.clip(*scan.bounds) != poses[i].center).any():
            extent = format_lengths(scan.stored_spacing * scan.image.spatial_shape)
            raise SampleError(
                f"{name} has its center at {pose.center.tolist()}, outside {scan.name}, which "
                f"spans {extent} mm. Give indices times the spacing, in the order of the array's "
                "axes.",
                name,
            )
        if np.linalg.det(poses[i].rotation @ poses[0].rotation) < 0:
            raise SampleError(
                f"{name}'s axes are a reflection of {get_sample_name(0, 'y')}'s, given their "
                "rotations and their images' affines. No rotation aligns them: flip one of its "
                "axes.",
                name,
            )
    return PoseBatch.from_poses(poses)


def _check_sizes(sizes: NDArray, scans: list[Scan]) -> None:
    """Raise SampleError if an object's size differs from the median by over `_MAX_SIZE_RATIO`."""
    lengths = sizes.mean(axis=1)
    median_length = np.median(lengths)
    outlier = int(np.abs(np.log(lengths / median_length)).argmax())
    if not median_length / _MAX_SIZE_RATIO <= lengths[outlier] <= median_length * _MAX_SIZE_RATIO:
        raise SampleError(
            f"The object in {scans[outlier].name} is {lengths[outlier]:.3g} mm across, but the "
            f"median is {median_length:.3g} mm. Check its spacing, unit and labels.",
            scans[outlier].name,
        )


def _make_table_row(pose: Pose, image: Image) -> dict[str, float]:
    """Return the columns of `MarginalSpaceDetector.measure` for one pose in ``image``."""
    names = "zyx"[-len(pose.size) :]
    row = {"score": pose.score, **dict(zip(names, pose.center, strict=True))}
    row |= {f"size_{k}": length for k, length in enumerate(pose.size)}
    for k, axis in enumerate(pose.rotation.T):
        row |= {f"axis_{k}_{name}": value for name, value in zip(names, axis, strict=True)}
    if (matrix := compute_world_matrix(image)) is not None:
        world = matrix @ np.append(pose.center, 1)
        row |= {f"world_{name}": value for name, value in zip("xyz", world, strict=True)}
    return row | {"match": pose.match, "found": pose.found}
