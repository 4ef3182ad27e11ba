"""Tuning of the threshold at which plaques have the expected mean volume."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from ..._core.runtime.threads import get_thread_count
from ...priors import Prior, PriorFeedbackTuner, TuningError
from .._units import MM3_PER_UM3, compute_sphere_radius, compute_sphere_volume
from ._candidates import MIN_COUNTED_RADIUS, MIN_PEAK_FRACTION, Candidate
from ._config import OutlineConfig
from ._patch_batch import compute_outline_levels
from ._plaques import Plaques
from ._scale_check import describe_object_size
from ._search import BlockSearch, outline_candidates
from ._significance import MIN_OBJECT_COUNT, filter_by_significance, is_sparse

#: The number of candidates that the threshold of a large volume is tuned on.
_MAX_CANDIDATE_COUNT = 2000
#: In plaque radii. A plaque whose peak is nearer to the border is probably truncated.
_BORDER_MARGIN = 1.2
#: The lowest threshold, in standard deviations of the contrast.
_NOISE_FLOOR = 2
#: The coefficient of variation of plaque volumes.
_VOLUME_VARIATION = 0.65
#: A prior is too small if the volume at half maximum exceeds its upper limit by this factor.
_MAX_VOLUME_RATIO = 1.1
#: It also is if that volume exceeds it at all, and its threshold drops this fraction of plaques.
_MAX_DROPPED_FRACTION = 0.1
#: With fewer plaques, their mean volume is too uncertain to justify dropping any of them.
_SMALL_SAMPLE_SIZE = 30
_LEVEL_COUNT = 32
_SCAN_COUNT = 4


class TuningSample:
    """The candidates that a threshold is tuned on.

    With ``subsample``, their number is limited. That is invalid if touching plaques are merged,
    because an omitted candidate could connect two others.
    """

    def __init__(
        self, searches: Sequence[BlockSearch], subsample: bool, n_jobs: int | None, verbose: int
    ) -> None:
        self._n_threads = get_thread_count(n_jobs)
        #: Per volume: its search, its sampled candidates, and the search size that they represent.
        self._parts: list[tuple[BlockSearch, list[Candidate], float]] = []
        radii = []
        tissue_volume = 0.0
        for search in searches:
            candidates, volume = search.sample_candidates(_MAX_CANDIDATE_COUNT, n_jobs, verbose)
            tissue_volume += volume
            search_size = search.compute_search_size(volume)
            is_accepted = filter_by_significance(
                np.array([candidate.is_confident for candidate in candidates], bool),
                np.array([candidate.is_conclusive for candidate in candidates], bool),
                np.array([candidate.z_score for candidate in candidates]),
                np.array([candidate.peak_contrast for candidate in candidates]),
                np.array([candidate.is_ambiguous for candidate in candidates], bool),
                search_size,
            )
            indices = np.flatnonzero(is_accepted)
            radii += [candidates[i].radius for i in indices if candidates[i].is_confident]
            if subsample and len(indices) > _MAX_CANDIDATE_COUNT:
                search_size *= _MAX_CANDIDATE_COUNT / len(indices)
                steps = np.arange(_MAX_CANDIDATE_COUNT)
                indices = indices[steps * len(indices) // _MAX_CANDIDATE_COUNT]
            self._parts.append((search, [candidates[i] for i in indices], search_size))
        self.confident_count = len(radii)
        #: Confident objects per cubic millimeter of tissue.
        self.density = len(radii) / tissue_volume if radii else 0.0
        self.is_sparse = is_sparse(np.array(radii), tissue_volume)
        criteria = (_BORDER_MARGIN, MIN_COUNTED_RADIUS), (0.0, MIN_COUNTED_RADIUS), (0.0, 0.0)
        for self._margin, self._min_radius in criteria:
            self.counted = self._select_counted()
            if len(self.counted) >= MIN_OBJECT_COUNT:
                break

    def _select_counted(self) -> list[tuple[Candidate, float]]:
        """Return the candidates that count in the mean, each with its voxel volume in mm^3."""
        return [
            (candidate, search.grid.spacing.prod() * MM3_PER_UM3)
            for search, candidates, _ in self._parts
            for candidate in candidates
            if self._is_counted(search, np.array(candidate.peak), candidate.radius)
        ]

    def _is_counted(self, search: BlockSearch, peaks: NDArray, radii: NDArray | float) -> NDArray:
        """Return which objects count in the mean, by criteria that the threshold does not affect.

        Excluding all objects that touch the border would bias the mean toward small ones.
        """
        radius = search.contrast_map.config.radius
        border_distances = search.grid.compute_border_distances(peaks)
        is_interior = (border_distances >= self._margin * radius).all(axis=-1)
        return is_interior & (radii >= self._min_radius * radius)

    def compute_mean_volume(self, outline_config: OutlineConfig) -> float:
        """Return the plaques' mean volume, or NaN if there are none."""
        volumes: list[float] = []
        for search, candidates, search_size in self._parts:
            outlines = outline_candidates(
                search.contrast_map, candidates, outline_config, self._n_threads
            )
            plaques = Plaques(search.grid, [outlines], outline_config, search_size)
            peaks, radii = plaques.records["peak"], plaques.records["radius"]
            volumes.extend(plaques.volumes[self._is_counted(search, peaks, radii)])
        return float(np.mean(volumes)) if volumes else math.nan

    @property
    def is_small(self) -> bool:
        """Whether so few candidates count that a wrong prior can be within their tolerance."""
        return len(self.counted) < _SMALL_SAMPLE_SIZE

    @property
    def rtol(self) -> float:
        """The relative tolerance of the prior: one standard error of the mean volume."""
        return min(max(0.02, _VOLUME_VARIATION / math.sqrt(len(self.counted))), 0.3)

    @property
    def core_volume(self) -> float:
        """The candidates' mean volume at half maximum, which is independent of the threshold."""
        return float(
            np.mean([compute_sphere_volume(candidate.radius) for candidate, _ in self.counted])
        )

    def drops_many_candidates(self, threshold: float) -> bool:
        """Return whether too many of the candidates' peaks are below ``threshold``."""
        dropped_count = sum(candidate.peak_contrast <= threshold for candidate, _ in self.counted)
        return dropped_count > max(_MAX_DROPPED_FRACTION * len(self.counted), 2)

    def count_dropped(self, threshold: float) -> int:
        """Return the number of confident candidates whose peak does not exceed ``threshold``."""
        return sum(
            candidate.is_confident and candidate.peak_contrast <= threshold
            for _, candidates, _ in self._parts
            for candidate in candidates
        )

    def compute_bracket(self, min_radius: float) -> tuple[float, float]:
        """Return the thresholds between which the mean volume decreases, without the graph cut.

        Below them, faint specks are added and lower the mean. Above them, only the brightest
        plaques remain, and it rises again.
        """
        contrasts = [np.sort(c.contrast[c.basin]) for c, _ in self.counted]
        voxel_volumes = np.array([volume for _, volume in self.counted])
        peaks = np.array([values[-1] for values in contrasts], float)
        sizes = voxel_volumes * [len(values) for values in contrasts]
        max_level = np.quantile(peaks, 0.5, weights=sizes, method="inverted_cdf")
        noise = np.median([candidate.noise for candidate, _ in self.counted])
        min_level = max(_NOISE_FLOOR * noise, MIN_PEAK_FRACTION * np.quantile(peaks, 0.1))
        levels = np.geomspace(min(min_level, max_level / 2), max_level, _LEVEL_COUNT)
        volumes = np.array(
            [len(x) - x.searchsorted(compute_outline_levels(x[-1], levels)) for x in contrasts]
        )
        volumes = volumes * voxel_volumes[:, np.newaxis]
        is_kept = (volumes > 0) & (compute_sphere_radius(volumes) >= min_radius)
        means = (volumes * is_kept).sum(axis=0) / is_kept.sum(axis=0).clip(1)
        end = int(np.argmax(np.maximum.accumulate(means) - means)) or len(levels) - 1
        return float(levels[np.argmax(means[:end])]), float(levels[end])


class _OutlineEstimator(BaseEstimator):
    """The detector's segmentation step, as an estimator whose data is a `TuningSample`."""

    def __init__(self, outline_config: OutlineConfig, threshold: float = 1.0) -> None:
        self.outline_config = outline_config
        self.threshold = threshold

    def fit(self, X: TuningSample, y: Any = None) -> Self:
        outline_config = replace(self.outline_config, threshold=self.threshold)
        self.mean_volume_ = X.compute_mean_volume(outline_config)
        return self


def mean_plaque_volume(estimator: _OutlineEstimator, X: TuningSample) -> float:
    """Return the statistic that the prior constrains. Messages show this function's name."""
    return estimator.mean_volume_


def tune_threshold(
    sample: TuningSample,
    bracket: tuple[float, float],
    target: float,
    outline_config: OutlineConfig,
    verbose: int,
) -> tuple[float, dict[str, NDArray]]:
    """Return the threshold in ``bracket`` that gives the mean volume ``target``, and the history.

    Raise TuningError if there is none, or if it meets ``target`` only by dropping plaques.
    """
    options: dict[str, Any] = {"scale": "log", "rtol": sample.rtol, "crossing": "first"}
    prior = Prior("threshold", bracket, mean_plaque_volume, target, **options)
    tuner = PriorFeedbackTuner(
        _OutlineEstimator(outline_config), [prior], n_scan=_SCAN_COUNT, verbose=verbose
    )
    sizes = describe_object_size(sample.core_volume)
    try:
        tuner.fit(sample)
    except TuningError as error:
        error.args = (f"plaque_volume={target:g} does not match the plaques. {sizes} {error}",)
        raise
    # Outlines are never far inside half maximum, so only dropping plaques lowers the mean more.
    drops_plaques = sample.drops_many_candidates(tuner.best_params_["threshold"])
    if sample.core_volume > (
        target if drops_plaques else _MAX_VOLUME_RATIO * (target + prior.tolerance)
    ):
        failure = TuningError(
            f"plaque_volume={target:g} is too small, and would drop the faint plaques. {sizes}"
        )
        failure.prior = tuner.priors_[0]
        failure.curve = tuner.curves_["threshold"]
        failure.history = tuner.history_
        raise failure
    threshold = tuner.best_params_["threshold"]
    if sample.is_small:
        # Of the thresholds within two standard errors, prefer the one that drops the fewest.
        thresholds, means = tuner.curves_["threshold"]
        is_plausible = (np.abs(means - target) <= 2 * prior.tolerance) & (thresholds <= threshold)
        threshold = float(min(thresholds[is_plausible][::-1], key=sample.count_dropped))
    return threshold, tuner.history_
