"""Training a detector: the search, the refinement and the verification."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..._core.runtime.progress import report_progress
from ..._core.runtime.threads import map_in_threads
from ._histograms import compute_intensity_quantiles
from ._masks import TrainingMasks
from ._perceptron import Layers
from ._pose import PoseBatch
from ._presence import PresenceModel, sample_appearance, train_orthant_classifier
from ._refinement import compute_refinement_weight, train_patch_classifier, train_pose_regressor
from ._scans import Grid, Scan
from ._search import STAGES, SearchModel, make_search_grids
from ._search_training import SearchTrainer, initialize_search

#: The number of steps of the position grid in the object's mean length.
_STEPS_PER_LENGTH = 20

type _TrainingJob = Callable[[np.random.Generator], dict[str, Layers]]


def train_detector(
    scans: list[Scan],
    true_poses: PoseBatch,
    masks: TrainingMasks | None,
    *,
    max_angle: float | None,
    effort: float,
    n_threads: int,
    rng: np.random.Generator,
    verbose: int,
) -> SearchModel:
    """Train all networks on ``scans``, and fit the presence model. ``max_angle`` is in radians."""
    step = float(np.exp(np.log(true_poses.sizes).mean(axis=0)).mean()) / _STEPS_PER_LENGTH
    search = initialize_search(true_poses, step, max_angle, scans[0].image.n_channels, rng)
    poses = [true_poses.take([i]) for i in range(len(scans))]
    grids = map_in_threads(lambda scan: make_search_grids(scan, step), scans, n_threads)
    sharp_grids = [grid.sharp for grid in grids]
    patch_grids = map_in_threads(
        lambda i: scans[i].make_feature_grid(step / 2, poses[i]), range(len(scans)), n_threads
    )
    n_networks = len(STAGES) + 2 + (masks is not None)
    with report_progress("Learning poses", n_networks, verbose) as advance:

        def make_job(name: str, train: Callable[..., Layers]) -> _TrainingJob:
            return lambda rng: {name: train(search.tolerances, effort, advance, rng)}

        jobs: list[_TrainingJob] = [
            SearchTrainer(search, grids, true_poses, effort, advance, n_threads).train_stages,
            make_job("correction", partial(train_pose_regressor, sharp_grids, true_poses)),
        ]
        if masks is not None:
            class_grids = _make_class_grids(masks, step / 2)
            train = partial(train_patch_classifier, patch_grids, true_poses, class_grids)
            jobs.append(make_job("patches", train))
        jobs.append(
            make_job("orthants", partial(train_orthant_classifier, patch_grids, true_poses))
        )
        generators = rng.spawn(len(jobs))
        for networks in map_in_threads(
            lambda i: jobs[i](generators[i]), range(len(jobs)), n_threads
        ):
            search.networks |= networks
    search.refinement_weight = compute_refinement_weight(effort)
    samples = [
        sample_appearance(pose, sharp_grid, patch_grid, search.networks)
        for pose, sharp_grid, patch_grid in zip(poses, sharp_grids, patch_grids, strict=True)
    ]
    quantiles = list(map(compute_intensity_quantiles, patch_grids, poses, strict=True))
    search.presence = PresenceModel.fit(samples, quantiles)._asdict()
    return search


def _make_class_grids(masks: TrainingMasks, step: float) -> list[Grid]:
    """Return each mask as one-hot channels, with a spacing of at most ``step`` millimeters."""
    codes = np.arange(len(masks.classes))
    subsampled = [mask.subsample(step) for mask in masks.object_masks]
    return [mask.make_grid(mask.codes[..., np.newaxis] == codes) for mask in subsampled]
