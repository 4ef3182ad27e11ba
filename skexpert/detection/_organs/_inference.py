"""Locating the object in one scan: search, refinement and verification."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._core.exceptions import SampleError
from ._histograms import compute_intensity_quantiles, match_histograms
from ._pose import Pose, PoseBatch
from ._presence import CONFIDENT_MATCH, PresenceModel, sample_appearance
from ._refinement import apply_pose_regressor, move_to_centroid
from ._scans import Grid, Scan
from ._search import SearchGrids, SearchModel, make_search_grids

#: The number of further searches at the training scale, each away from the earlier results.
_N_RETRIES = 2
#: The object sizes of the multiscale search, relative to the training set's. The position stage
#: has Haar features of one size, so it can drop a small or large object before sizes are tried.
_SCALE_FACTORS = (3 / 4, 4 / 3)
#: The lowest match with which a pose of the extended search replaces the first. It is above the
#: default ``min_match``, since the best of many background poses matches better than one does,
#: and histogram matching can create edges in smooth noise.
_MIN_EXTENDED_MATCH = 0.7

#: A function of a feature grid and its step in millimeters.
type _GridTransform = Callable[[Grid, float], Grid]


class _Detection(NamedTuple):
    """The result of one search, in the coordinates of its scan."""

    #: The search, at the scale at which it ran, and its unsmoothed grid.
    search: SearchModel
    grid: Grid
    #: The mean of the best cluster of hypotheses, and the best hypothesis's score.
    initial_pose: PoseBatch
    score: float
    refined_pose: PoseBatch
    match: float


def locate_object(
    search: SearchModel, scan: Scan, n_candidates: int, refine: bool, n_threads: int
) -> Pose:
    """Return the best pose in the coordinates of ``scan``, with its score and match.

    A match under `CONFIDENT_MATCH` starts the extended search: at other positions and scales, and
    with histogram matching. Its best pose counts if it has at least `_MIN_EXTENDED_MATCH`.
    """
    # The orthant network always verifies the refined pose, so that refine cannot change `found`.
    has_verifier = "orthants" in search.networks

    def run_search(
        search: SearchModel, grids: SearchGrids, excluded: Sequence[NDArray]
    ) -> _Detection:
        candidates = search.run_stages(grids, n_candidates, n_threads, excluded)[-1]
        initial_pose = search.average_best_cluster(candidates)
        pose, match = _refine_and_verify(
            search, scan, grids.sharp, initial_pose, refine or has_verifier
        )
        score = float(candidates.scores[0])
        return _Detection(search, grids.sharp, initial_pose, score, pose, match)

    grids = make_search_grids(scan, search.step)
    first = run_search(search, grids, [])

    def iter_detections() -> Iterator[_Detection]:
        detection = first
        yield detection
        excluded = []
        for _ in range(_N_RETRIES):
            excluded.append(detection.initial_pose.centers[0])
            detection = run_search(search, grids, excluded)
            yield detection
        for scaled_search in map(search.rescale, _SCALE_FACTORS):
            try:
                scaled_grids = make_search_grids(scan, scaled_search.step)
            except SampleError:  # The finer grid exceeds the size limit.
                continue
            yield run_search(scaled_search, scaled_grids, [])

    best = first
    if has_verifier and first.match < CONFIDENT_MATCH:
        detections = map(partial(_retry_with_histogram_matching, scan), iter_detections())
        alternative = max(detections, key=lambda detection: detection.match)
        if alternative.match >= _MIN_EXTENDED_MATCH:
            best = alternative
    pose = best.refined_pose if refine else best.initial_pose
    return Pose(*pose.take(0), best.score, best.match)


def _retry_with_histogram_matching(scan: Scan, detection: _Detection) -> _Detection:
    """Refine and verify again, with the training objects' histogram; return the better result.

    An object that is dim beside bright surroundings, such as blood beside fat, needs this.
    """
    search = detection.search
    target = (search.presence or {}).get("intensity_quantiles")
    if target is None:
        return detection
    patch_grid = scan.make_feature_grid(search.step / 2, detection.refined_pose)
    source = compute_intensity_quantiles(patch_grid, detection.refined_pose)
    pose, match = _refine_and_verify(
        search,
        scan,
        detection.grid,
        detection.refined_pose,
        refine=True,
        transform=lambda grid, step: match_histograms(grid, source, target, step),
    )
    if match > detection.match:
        return detection._replace(refined_pose=pose, match=match)
    return detection


def _refine_and_verify(
    search: SearchModel,
    scan: Scan,
    search_grid: Grid,
    initial_pose: PoseBatch,
    refine: bool,
    transform: _GridTransform = lambda grid, _: grid,
) -> tuple[PoseBatch, float]:
    """Return the refined pose (``initial_pose`` unless ``refine``) and its match.

    ``transform`` is applied to each feature grid before it is sampled.
    """
    networks = search.networks
    search_grid = transform(search_grid, search.step)
    pose = initial_pose
    if refine:
        pose = apply_pose_regressor(search_grid, pose, networks["correction"])
    patch_grid = None
    if "patches" in networks or "orthants" in networks:
        patch_step = search.step / 2
        patch_grid = transform(scan.make_feature_grid(patch_step, pose), patch_step)
    if refine:
        if patch_grid is not None and "patches" in networks:
            pose = move_to_centroid(patch_grid, pose, networks["patches"])
        weights = np.array([1 - search.refinement_weight, search.refinement_weight])
        pose = PoseBatch.concatenate([initial_pose, pose]).mean(weights)
    match = math.nan
    if search.presence:
        sample = sample_appearance(pose, search_grid, patch_grid, networks)
        match = PresenceModel(**search.presence).compute_match(sample)
    return pose, match
