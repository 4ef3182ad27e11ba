"""A forest whose trees evaluate context features on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import gen_batches

from .._core.runtime.threads import map_in_threads, raise_if_cancelled
from . import _voting
from ._features import QuantizedVolume
from ._growth import TreeGrower
from ._training_data import TrainingData

#: A list of "trees", each a result of `TreeGrower.get_tree`, and the "features" that they use.
type Forest = dict[str, Any]

_MAX_FOLDS = 5
#: The number of random orientations of each patient in each tree (data augmentation).
_VIEWS_PER_SCAN = 2
#: The feature evaluations between two checks for cancellation.
_EVALUATIONS_PER_CALL = 2**21
_BATCH_VOXEL_COUNT = 2**15
#: The numbers of trees after which voxels with a confident vote skip the remaining trees.
_EARLY_EXIT_TREE_COUNTS = (3, 8, 16)
#: A vote is confident if one class has this fraction of it.
_EARLY_EXIT_CONFIDENCE = 0.97


@dataclass(frozen=True)
class GrowthConfig:
    """The parameters of `TissueForestSegmenter` that control how trees are grown."""

    n_estimators: int
    max_depth: int
    min_samples_leaf: int
    max_features: int
    max_samples: int
    oriented: bool


def count_folds(data: TrainingData, n_trees: int) -> int:
    """Return the number of folds ``n``: patient ``i`` and tree ``i`` are in fold ``i % n``.

    A tree is not trained on the patients of its fold, unless there is only one fold.
    """
    return min(_MAX_FOLDS, len(data.scans), n_trees)


def grow_forest(
    volumes: Sequence[QuantizedVolume],
    data: TrainingData,
    features: NDArray,
    config: GrowthConfig,
    rng: np.random.Generator,
    n_threads: int,
    advance_progress: Callable[[], None],
) -> Forest:
    """Grow trees on ``data``, whose scans' channels are in ``volumes``."""
    y = data.y
    n_classes = len(data.tissue_indices)
    selections = zip(volumes, data.sampled_indices, strict=True)
    voxels = np.concatenate([volume.get_voxels(indices) for volume, indices in selections])
    voxels[:, 3] = np.arange(len(y))
    n_folds = count_folds(data, config.n_estimators)
    folds = data.scan_indices % n_folds
    for class_index in range(n_classes):
        if np.ptp(folds[y == class_index]) == 0:  # Every tree must be trained on every class.
            folds[y == class_index] = -1

    def grow_tree(task: tuple[int, np.random.Generator]) -> tuple[NDArray, ...]:
        tree_index, rng = task
        view_rng = None if config.oriented else rng
        views = [volume.make_view(view_rng) for volume in volumes for _ in range(_VIEWS_PER_SCAN)]
        view_offsets = rng.integers(_VIEWS_PER_SCAN, size=len(y))
        view_indices = (data.scan_indices * _VIEWS_PER_SCAN + view_offsets).astype(np.int32)
        rows = rng.permutation(np.flatnonzero(folds != tree_index % n_folds))[: config.max_samples]
        rows = rows[np.lexsort((rows, view_indices[rows]))]
        grower = TreeGrower(
            views,
            features,
            voxels[rows],
            y,
            view_indices,
            n_classes,
            config.max_depth,
            config.min_samples_leaf,
            config.max_features,
            int(rng.integers(2**63)),
        )
        while not grower.grow(_EVALUATIONS_PER_CALL):
            raise_if_cancelled()
        advance_progress()
        return grower.get_tree()

    trees = map_in_threads(grow_tree, enumerate(rng.spawn(config.n_estimators)), n_threads)
    node_features = [tree[0] for tree in trees]
    used_indices = np.unique(np.concatenate([indices[indices >= 0] for indices in node_features]))
    for indices in node_features:
        indices[indices >= 0] = used_indices.searchsorted(indices[indices >= 0])
    return {"features": features[used_indices], "trees": trees}


def select_held_out_trees(forest: Forest, scan_index: int, n_folds: int) -> Forest:
    """Return the trees that were not trained on the training scan ``scan_index``."""
    return {**forest, "trees": forest["trees"][scan_index % n_folds :: n_folds]}


def compute_votes(forest: Forest, volume: QuantizedVolume, n_threads: int) -> NDArray:
    """Return the trees' mean class distribution, with shape (n_voxels, n_classes)."""
    view = volume.make_view()
    trees = forest["trees"]
    n_voxels = len(volume.flat_indices)
    n_classes = trees[0][3].shape[1]
    votes = np.zeros((n_voxels, n_classes), np.float32)

    def compute_batch(batch: slice) -> None:
        voxels = volume.get_voxels(batch)
        sums = votes[batch]
        for tree_count, tree in enumerate(trees, 1):
            _voting.add_tree_votes(view, forest["features"], tree, voxels, sums)
            if tree_count in _EARLY_EXIT_TREE_COUNTS:
                voxels = _voting.select_undecided(voxels, sums, _EARLY_EXIT_CONFIDENCE * tree_count)
                if not len(voxels):
                    break
            raise_if_cancelled()
        sums /= sum(sums.T[1:], sums.T[0])[:, np.newaxis]

    batches = gen_batches(n_voxels, _BATCH_VOXEL_COUNT) if n_voxels else []
    map_in_threads(compute_batch, batches, n_threads)
    return votes
