"""The estimator that finds and measures plaques."""

import math
import warnings
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..._core.base import ImageEstimator, convert_to_input_backend, map_samples, rollback_on_error
from ..._core.exceptions import SampleError
from ..._core.image import Image
from ..._core.runtime.context import get_sample_name
from ..._core.runtime.threads import get_thread_count
from ..._core.sklearn_compat import Interval, StrOptions
from ..._core.typing import Samples
from ..._core.validation import check_labels, convert_to_input_container
from ...priors import TuningError, enable_memoization, get_or_compute
from .._exceptions import TooFewPlaquesWarning
from .._units import compute_sphere_radius, get_spacing_um
from ._config import CandidateConfig, OutlineConfig
from ._contrast import ContrastMap
from ._grid import make_lazy_volume
from ._matching import compute_equivalent_spheres, count_matches
from ._plaques import Plaques
from ._scale_check import check_larger_scales, check_smaller_scales
from ._search import BlockSearch
from ._significance import is_sparse
from ._tuning import TuningSample, tune_threshold

_POSITIVE = Interval(Real, 0, None, closed="neither")
_NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
# The default radius of the background's disk, in plaque radii.
_BACKGROUND_RADIUS = 6


class PlaqueDetector(ImageEstimator):
    """Detect bright plaques in volumes without labels, given only their mean volume.

    Each voxel's contrast is ``intensity / background - 1``, in a weighted sum of the channels;
    stripes and the brain's bright edge count as background. Its peaks are candidates if they are
    significant against the local noise and are neither specks nor vessels. A graph cut segments
    them, from the probability ``logistic(contrast / threshold - 1)``. ``fit`` tunes that threshold
    with `PriorFeedbackTuner` until the mean volume is as expected.

    Volumes are searched in blocks that fit scikit-learn's ``working_memory``; Dask, Zarr and h5py
    arrays on the active Dask cluster, if there is one. All lengths are in micrometers.

    Parameters
    ----------
    plaque_volume : float, default=6.5e-5
        The mean volume of a plaque in cubic millimeters; the default is a sphere of radius 25. It
        also sets the scale of all smoothing, so it matters with a fixed ``threshold`` too.
    threshold : float, optional
        The contrast at a plaque's outline: at 0.5, it is 50% brighter than its background. A
        faint plaque that reaches it is outlined at 60% of its peak if that is lower. By default
        ``fit`` tunes one value for all its samples.
    smoothness : float, default=0.02
        The cost of a plaque's surface, in log odds times the expected radius. A higher value
        smooths the outlines and removes faint, small plaques.
    background : {"percentile", "gaussian", "mixture"}, default="percentile"
        A percentile of the disk around each voxel in its section; or, for evenly lit volumes, one
        level: the median, or the Gaussian's mean in a mixture with a Laplace distribution.
    background_radius : float, optional
        The disk's radius; by default six plaque radii.
    percentiles : (float, float), default=(60, 90)
        The background's percentile, and the one that a candidate's peak must exceed.
    significance : float, default=4
        The minimum height of a peak above its surroundings, in standard deviations of the local
        noise. It is confident at twice that. The others count only if noise is an unlikely
        explanation, given the number and contrast of the confident ones.
    min_radius : float, default=10
        Objects are dropped if their radius is smaller, at the threshold or at half maximum.
    split : bool, default=True
        Whether touching plaques with a peak each count apart.
    empty_level : "auto", float or None, default="auto"
        The intensity, averaged over the channels, below which there is no tissue. "auto" finds it
        in each sample, if a distinct part is 2.5 times darker than the rest and lacks the texture
        and blobs of tissue. None searches the whole volume.
    spacing : float or sequence of float, optional
        The voxel size, sections first. Needed unless the samples are Images with a spacing,
        which is converted from their unit; without a unit it is taken as micrometers.
    channel_axis : {None, -1}, default=None
        -1 if plain arrays have channels.
    n_jobs : int, optional
        The number of threads. None uses every core.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    threshold_ : float
        The threshold in use. NaN if ``fit`` saw too few plaques to tune it, as in a control
        animal: each object is then outlined at half maximum.
    bracket_ : (float, float) or None
        The thresholds between which it was searched; None if it was not.
    history_ : dict of ndarray, or None
        Each threshold tried, ``param_threshold``, and its mean volume, ``statistic_threshold``.

    Examples
    --------
    >>> from skexpert import PlaqueDetector
    >>> from skexpert.datasets import make_plaques
    >>> volume, _, truth = make_plaques((32, 128, 128), random_state=0)
    >>> table = PlaqueDetector(6.5e-5).fit([volume]).measure([volume])
    >>> abs(len(table) - len(truth)) <= 3
    True
    """

    _spatial_dims = (3,)
    # The plaques' labels depend on the whole volume.
    _streams = False
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "plaque_volume": [_POSITIVE],
        "threshold": [_POSITIVE, None],
        "smoothness": [Interval(Real, 0, 100, closed="both")],
        "background": [StrOptions({"percentile", "gaussian", "mixture"})],
        "background_radius": [_POSITIVE, None],
        "percentiles": ["array-like"],
        "significance": [_NOT_NEGATIVE],
        "min_radius": [_NOT_NEGATIVE],
        "split": ["boolean"],
        "empty_level": [StrOptions({"auto"}), Interval(Real, None, None, closed="neither"), None],
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        plaque_volume: float = 6.5e-5,
        *,
        threshold: float | None = None,
        smoothness: float = 0.02,
        background: str = "percentile",
        background_radius: float | None = None,
        percentiles: tuple[float, float] = (60, 90),
        significance: float = 4.0,
        min_radius: float = 10.0,
        split: bool = True,
        empty_level: str | float | None = "auto",
        spacing: float | Sequence[float] | None = None,
        channel_axis: int | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.plaque_volume = plaque_volume
        self.threshold = threshold
        self.smoothness = smoothness
        self.background = background
        self.background_radius = background_radius
        self.percentiles = percentiles
        self.significance = significance
        self.min_radius = min_radius
        self.split = split
        self.empty_level = empty_level
        self.spacing = spacing
        self.channel_axis = channel_axis
        self.n_jobs = n_jobs
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: Samples, y: None = None) -> Self:
        """Tune the threshold, unless it is given.

        The mean leaves out plaques centered within 1.2 radii of the border, which may truncate
        them, and objects under half the expected radius, unless fewer than five others remain. Of
        a large volume, 2,000 candidates are sampled from eight or more blocks.

        Parameters
        ----------
        X : sequence of arrays or Images
            One volume per sample.
        y : None
            Ignored.

        Returns
        -------
        PlaqueDetector
            The fitted estimator.

        Raises
        ------
        skexpert.priors.TuningError
            If no threshold gives the plaques the expected mean volume, or one does only by dropping
            them. That is only a warning if they are fewer than five, or fill under 0.1% of the
            tissue.
        ValueError
            If few plaques have the expected size, and a volume has plaques of another size.
        """
        images = self._check_fit_images(X)
        self._check_scales(images)
        threshold = math.nan if self.threshold is None else float(self.threshold)
        bracket = None
        history = None
        sample = self._make_tuning_sample(images) if self.threshold is None else None
        failure = None
        if sample and sample.confident_count:
            bracket = sample.compute_bracket(self.min_radius)
            outline_config = self._make_outline_config(threshold)
            try:
                threshold, history = tune_threshold(
                    sample, bracket, self.plaque_volume, outline_config, self.verbose
                )
            except TuningError as error:
                if not sample.is_sparse:
                    raise
                failure = error
                history = error.history
        if sample and (sample.is_sparse or sample.is_small):
            self._map_volumes(lambda image: self._check_plaque_size(image, sample), images)
        if sample and failure:
            message = (
                f"Only {sample.confident_count} object(s) are significant, as in a brain without "
                f"plaques. Each is outlined at half maximum, without a threshold. {failure}"
            )
            warnings.warn(TooFewPlaquesWarning(message, sample.confident_count), stacklevel=3)
        self.threshold_, self.bracket_, self.history_ = threshold, bracket, history
        return self

    def predict(self, X: Samples) -> Any:
        """Label the plaques.

        Parameters
        ----------
        X : sequence of arrays or Images
            One volume per sample.

        Returns
        -------
        list or ndarray, as ``X`` is
            Per sample, an int32 label image: 0 outside plaques, which count from 1. A lazy sample
            is searched at once, and gives a Dask array that is rasterized from the outlines.
        """
        return convert_to_input_container(
            X,
            self._map_volumes(
                lambda x: _make_label_image(x, self._find_plaques(x)), self._check_volumes(X)
            ),
        )

    def fit_predict(self, X: Samples, y: None = None) -> Any:
        """Run `fit` and `predict`, computing the background and the candidates once.

        Parameters
        ----------
        X : sequence of arrays or Images
            One volume per sample.
        y : None
            Ignored.

        Returns
        -------
        list or ndarray, as ``X`` is
            The label images, as from `predict`.
        """
        with enable_memoization():
            return self.fit(X).predict(X)

    def measure(self, X: Samples, *, return_labels: bool = False) -> Any:
        """Measure the plaques.

        Parameters
        ----------
        X : sequence of arrays or Images
            One volume per sample.
        return_labels : bool, default=False
            Whether to return `predict`'s result too, from the same pass.

        Returns
        -------
        table : DataFrame
            A row per plaque: its ``sample`` and ``label``; its center ``z``, ``y``, ``x`` in
            micrometers from the first voxel's; its ``volume`` in cubic millimeters, and the
            ``radius`` of such a sphere; per channel its mean ``intensity_0``, ... and
            ``contrast_0``, ... against the surrounding tissue; and whether it
            ``touches_border``.
        labels : list or ndarray
            Only with ``return_labels``.
        """

        def measure_sample(image: Image) -> tuple[pd.DataFrame, Any]:
            plaques = self._find_plaques(image)
            return plaques.build_table(), _make_label_image(
                image, plaques
            ) if return_labels else None

        tables, labels = zip(
            *self._map_volumes(measure_sample, self._check_volumes(X)), strict=True
        )
        for i, table in enumerate(tables):
            table.insert(0, "sample", i)
        table = pd.concat(tables, ignore_index=True)
        return (table, convert_to_input_container(X, labels)) if return_labels else table

    def find_tissue(self, X: Samples) -> Any:
        """Return the mask of the tissue that is searched for plaques.

        Parameters
        ----------
        X : sequence of arrays or Images
            One volume per sample.

        Returns
        -------
        list or ndarray, as ``X`` is
            Per sample, a mask that is False in empty space; a Dask array for a lazy sample.
        """

        def find_sample_tissue(image: Image) -> Any:
            tissue = self._get_search(image).find_tissue(self.n_jobs, self.verbose)
            return convert_to_input_backend(make_lazy_volume(image, tissue, bool), image)

        return convert_to_input_container(
            X, self._map_volumes(find_sample_tissue, self._check_volumes(X))
        )

    def score(self, X: Samples, y: Samples) -> float:
        """Return the detection F1 over all samples; 1 if there are no plaques and none is found.

        A detection is correct if its center is within a true plaque's radius of that plaque's
        center. Each plaque matches one detection at most.

        Parameters
        ----------
        X : sequence of arrays or Images
            One volume per sample.
        y : sequence of label images
            0 outside plaques. Each connected region of one other value is a plaque.

        Returns
        -------
        float
            The F1 score, from 0 to 1.
        """
        images = self._check_volumes(X)
        truths = check_labels(y, [image.spatial_shape for image in images])
        matches = total = 0
        tables = self._map_volumes(lambda image: self._find_plaques(image).build_table(), images)
        for image, truth, table in zip(images, truths, tables, strict=True):
            detections = table[["z", "y", "x"]].to_numpy()
            centers, radii = compute_equivalent_spheres(truth, get_spacing_um(image))
            matches += count_matches(detections, centers, radii)
            total += len(detections) + len(centers)
        return 2 * matches / total if total else 1.0

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "threshold_")

    def _map_volumes(self, function: Callable[[Image], Any], images: list[Image]) -> list[Any]:
        return map_samples(function, images, "Volumes", self.verbose and len(images) > 1)

    def _check_volumes(self, X: Samples) -> list[Image]:
        images = self._check_images(X)
        self._check_scales(images)
        return images

    def _check_scales(self, images: list[Image]) -> None:
        """Raise ValueError for sizes at which nothing could be found, as from a wrong unit."""
        config = self._make_candidate_config()
        size_description = (
            f"plaque_volume={self.plaque_volume:g} mm^3 is a radius of {config.radius:.3g} um"
        )
        if self.min_radius >= config.radius:
            raise ValueError(
                f"{size_description}, which min_radius={self.min_radius} would drop: lower it."
            )
        if config.background_radius < 2 * config.radius:
            raise ValueError(f"{size_description}: background_radius must be at least twice that.")
        for i, image in enumerate(images):
            name = get_sample_name(i)
            spacing = get_spacing_um(image, name)
            extent = np.multiply(spacing, image.spatial_shape)
            if math.prod(spacing) ** (1 / 3) > 2 * config.radius:
                problem = f"smaller than a voxel of {name}, {spacing} um"
            elif extent.max() < 2 * config.radius:
                problem = f"too large for {name}, which is {extent.max():.3g} um long"
            else:
                continue
            raise SampleError(
                f"{size_description}, {problem}. Check its unit and that of the spacing.", name
            )

    def _check_plaque_size(self, image: Image, sample: TuningSample) -> None:
        """Raise SampleError if a search at another radius contradicts ``plaque_volume``."""
        contrast_map = self._get_search(image).contrast_map
        if sample.is_sparse:
            check_larger_scales(contrast_map, sample.density, self.n_jobs)
        check_smaller_scales(contrast_map, sample.density, self.n_jobs)

    def _make_candidate_config(self) -> CandidateConfig:
        levels = np.asarray(self.percentiles)
        is_numeric_pair = levels.shape == (2,) and levels.dtype.kind in "iuf"
        if not (is_numeric_pair and 0 < levels[0] <= levels[1] < 100):
            raise ValueError(
                "percentiles must be two increasing values inside (0, 100), "
                f"got {self.percentiles!r}."
            )
        radius = compute_sphere_radius(self.plaque_volume)
        return CandidateConfig(
            radius,
            self.background,
            self.background_radius or _BACKGROUND_RADIUS * radius,
            (float(levels[0]), float(levels[1])),
            self.significance,
            self.min_radius,
            self.empty_level,
        )

    def _make_outline_config(self, threshold: float) -> OutlineConfig:
        surface_cost = self.smoothness * compute_sphere_radius(self.plaque_volume)
        return OutlineConfig(threshold, surface_cost, self.min_radius, self.split)

    def _get_search(self, image: Image) -> BlockSearch:
        config, n_threads = self._make_candidate_config(), get_thread_count(self.n_jobs)
        key = config, get_spacing_um(image), image.channel_axis
        return get_or_compute(
            image.data, "search", key, lambda: BlockSearch(ContrastMap(image, config, n_threads))
        )

    def _make_tuning_sample(self, images: list[Image]) -> TuningSample:
        searches = self._map_volumes(self._get_search, images)
        return TuningSample(searches, self.split, self.n_jobs, self.verbose)

    def _find_plaques(self, image: Image, cache_candidates: bool = False) -> Plaques:
        """Find the plaques of ``image``; ``cache_candidates`` serves other thresholds."""
        search = self._get_search(image)
        outline_config = self._make_outline_config(self.threshold_)

        def compute_plaques() -> Plaques:
            plaques = search.find_plaques(
                outline_config, self.n_jobs, self.verbose, cache_candidates
            )
            radii = plaques.records["radius"][plaques.records["is_confident"]]
            # The margin accepts a volume whose tuning sample was sparse by chance.
            if math.isnan(self.threshold_) and not is_sparse(radii, search.get_tissue_volume(), 2):
                raise ValueError(
                    f"{get_sample_name()} contains plaques, but the detector was fitted with too "
                    "few to tune the threshold. Fit on this volume, or set threshold."
                )
            return plaques

        return get_or_compute(image.data, "plaques", (search, outline_config), compute_plaques)

    def _object_volumes(self, X: Samples) -> list[tuple[NDArray, float]]:
        """Return, for `skexpert.priors`, the plaques' and the tissue's volumes."""
        with enable_memoization():
            return [
                (
                    self._find_plaques(image, cache_candidates=True).volumes,
                    self._get_search(image).get_tissue_volume(),
                )
                for image in self._check_volumes(X)
            ]

    def _tuning_bounds(self, parameter: str, X: Samples) -> tuple[float, float, str] | None:
        """Return the range that a `Prior` without bounds searches."""
        if parameter != "threshold":
            return None
        sample = self._make_tuning_sample(self._check_volumes(X))
        if not sample.confident_count:
            raise ValueError("X has no significant peak, so the threshold cannot be tuned.")
        return (*sample.compute_bracket(self.min_radius), "log")


def _make_label_image(image: Image, plaques: Plaques) -> Any:
    """Return the label image of ``plaques``, lazy if ``image`` is."""
    return convert_to_input_backend(
        make_lazy_volume(image, plaques.rasterize_labels, np.int32), image
    )
