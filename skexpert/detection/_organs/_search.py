"""Marginal space search: position, then orientation, then size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import expit

from ..._core.runtime.threads import map_in_threads
from ._haar import HaarExtractor
from ._perceptron import Layers, compute_outputs
from ._pose import (
    PoseBatch,
    apply_random_deformation,
    make_ball_grid,
    make_cartesian_grid,
    make_cube_grid,
)
from ._scans import Grid, Scan

STAGES = ("position", "orientation", "size")
#: The number of hypotheses scored at once. It is fixed, since BLAS rounding depends on it.
_BATCH_SIZE = 2048
#: In a grid with more positions, every second one along each axis is scored, and then the neighbors
#: of the best `_N_SEEDS`. The score decays over about three positions, so no peak is missed.
_MAX_FULL_SEARCH = 2**16
_N_SEEDS = 200
#: Only this many of the best hypotheses are clustered.
_MAX_CLUSTERED = 100
#: The squared distance within which hypotheses are in one cluster, in tolerances.
_CLUSTER_SQUARED_DISTANCE = 12
#: The radius around a rejected position that a repeated search skips, in object lengths.
_EXCLUSION_RADIUS = 0.5
_PATTERNS = {2: make_ball_grid(2, 10, 0.6, 0.75), 3: make_ball_grid(3, 6, 0.5, 0.7)}


class SearchGrids(NamedTuple):
    """An image's channels and gradient magnitude on the position grid, unsmoothed and smoothed."""

    sharp: Grid
    smooth: Grid


class RankedPoses(NamedTuple):
    """Hypotheses and their scores from 0 to 1, best first."""

    poses: PoseBatch
    scores: NDArray


def make_search_grids(scan: Scan, step: float) -> SearchGrids:
    """Resample an image for the search."""
    grid = scan.make_feature_grid(step)
    smooth = ndimage.gaussian_filter(grid.data, 1, axes=range(len(scan.shape)), truncate=2)
    return SearchGrids(grid, grid._replace(data=smooth))


@dataclass
class SearchModel:
    """The fitted state of a detector. Its fields are stored as ``search_``."""

    #: The spacing of the positions, in millimeters.
    step: float
    #: The mean orientation and size, which are used until their stage has run.
    rotation: NDArray
    size: NDArray
    #: The orientations and sizes to try.
    rotations: NDArray
    sizes: NDArray
    #: The distance within which two poses are equivalent, in the units of `PoseBatch.add_jitter`.
    tolerances: NDArray
    haar: NDArray
    #: The weight of the refined pose relative to the cluster mean, from 0 to 1.
    refinement_weight: float = 0.0
    #: A perceptron for each of `STAGES`, and those of refinement and verification.
    networks: dict[str, Layers] = field(default_factory=dict)
    #: The fields of a `PresenceModel`. Some older models have none.
    presence: dict[str, Any] | None = None

    def rescale(self, factor: float) -> SearchModel:
        """Return the same search for objects that are ``factor`` times as large."""
        return replace(
            self, step=self.step * factor, size=self.size * factor, sizes=self.sizes * factor
        )

    def run_stages(
        self, grids: SearchGrids, n_kept: int, n_threads: int, excluded: Sequence[NDArray] = ()
    ) -> list[RankedPoses]:
        """Return each stage's ``n_kept`` best hypotheses, away from the ``excluded`` centers."""
        results = [
            self.search_positions(grids, self.networks["position"], n_kept, n_threads, excluded)
        ]
        for stage in STAGES[1:]:
            survivors = results[-1].poses
            network = self.networks[stage]
            results.append(
                self.search_extensions(grids, survivors, stage, network, n_kept, n_threads)
            )
        return results

    def search_positions(
        self,
        grids: SearchGrids,
        network: Layers,
        n_kept: int,
        n_threads: int,
        excluded: Sequence[NDArray] = (),
    ) -> RankedPoses:
        """Score positions by their Haar features; a large grid is searched coarse to fine."""
        grid = grids.sharp
        shape = grid.data.shape[:-1]
        extractor = HaarExtractor(self.haar, grid.data)

        def compute_logits(
            extract: Callable[[NDArray], NDArray], items: NDArray, n: int
        ) -> NDArray:
            batches = [items[start : start + n] for start in range(0, len(items), n)]
            logits = map_in_threads(
                lambda b: compute_outputs(network, extract(b))[:, 0], batches, n_threads
            )
            return np.concatenate(logits)

        step = 2 if math.prod(shape) > _MAX_FULL_SEARCH else 1
        voxels = make_cartesian_grid(*(np.arange(0, n, step) for n in shape)).astype(int)
        width = math.ceil(extractor.width / step)
        rows = np.ravel_multi_index(tuple(voxels[::width, :-1].T), shape[:-1])
        logits = compute_logits(
            partial(extractor.extract_rows, step=step), rows, max(_BATCH_SIZE // width, 1)
        )
        for center in excluded:
            distances = np.linalg.norm(grid.origin + voxels * grid.spacing - center, axis=1)
            logits[distances < _EXCLUSION_RADIUS * self.size.mean()] = -np.inf
        if step > 1:
            neighbors = voxels[_select_best(logits, max(n_kept, _N_SEEDS))[0], np.newaxis]
            neighbors = neighbors + make_cube_grid(len(shape), 3, 1).astype(int)
            indices = np.unique(np.ravel_multi_index(tuple(neighbors.T), shape, mode="clip"))
            voxels = np.column_stack(np.unravel_index(indices, shape))
            logits = compute_logits(extractor.extract_at_voxels, indices, _BATCH_SIZE)
        best, scores = _select_best(logits, n_kept)
        voxels = voxels[best]
        rotations, sizes = (np.array([value] * len(best)) for value in (self.rotation, self.size))
        return RankedPoses(PoseBatch(grid.origin + voxels * grid.spacing, rotations, sizes), scores)

    def search_extensions(
        self,
        grids: SearchGrids,
        survivors: PoseBatch,
        stage: str,
        network: Layers,
        n_kept: int,
        n_threads: int,
    ) -> RankedPoses:
        """Score each survivor with each orientation, or with each size."""
        n_options = self.count_options(stage)
        total = len(survivors.centers) * n_options

        def make_hypotheses(indices: NDArray) -> PoseBatch:
            rows, options = np.divmod(indices, n_options)
            return self.apply_options(survivors.take(rows), stage, options)

        def compute_batch_logits(start: int) -> NDArray:
            poses = make_hypotheses(np.arange(start, min(start + _BATCH_SIZE, total)))
            return compute_outputs(network, compute_pose_features(grids, poses))[:, 0]

        logits = map_in_threads(compute_batch_logits, range(0, total, _BATCH_SIZE), n_threads)
        best, scores = _select_best(np.concatenate(logits), n_kept)
        return RankedPoses(make_hypotheses(best), scores)

    def count_options(self, stage: str) -> int:
        """Return the number of orientations or sizes that ``stage`` tries for each survivor."""
        return len(self.rotations if stage == "orientation" else self.sizes)

    def apply_options(self, poses: PoseBatch, stage: str, options: NDArray) -> PoseBatch:
        """Return ``poses`` with the orientations or sizes at the indices ``options``."""
        if stage == "orientation":
            return poses._replace(rotations=self.rotations[options])
        return poses._replace(sizes=self.sizes[options])

    def average_best_cluster(self, ranked: RankedPoses) -> PoseBatch:
        """Return the weighted mean of the cluster with the highest sum of squared scores."""
        poses = ranked.poses.take(slice(_MAX_CLUSTERED))
        weights = ranked.scores[:_MAX_CLUSTERED]
        first, second = np.indices((len(weights),) * 2).reshape(2, -1)
        distances = poses.take(first).compute_squared_distances(poses.take(second), self.tolerances)
        clusters = (distances < _CLUSTER_SQUARED_DISTANCE).reshape(len(weights), -1) * weights
        return poses.mean(clusters[np.square(clusters).sum(axis=1).argmax()])


def compute_pose_features(
    grids: SearchGrids, poses: PoseBatch, rng: np.random.Generator | None = None
) -> NDArray:
    """Return the steerable features of whole boxes; with ``rng``, with data augmentation."""
    pattern = _PATTERNS[poses.centers.shape[1]]
    pattern = apply_random_deformation(pattern, 0.015, rng) if rng else pattern
    return grids.smooth.compute_steerable_features(poses.centers, poses.axes, pattern, rng=rng)


def _select_best(logits: NDArray, n: int) -> tuple[NDArray, NDArray]:
    """Return the indices and scores of the ``n`` highest logits. Ties go to the lower index."""
    min_logit = np.partition(logits, -n)[-n] if n < len(logits) else -np.inf
    rows = np.flatnonzero(logits >= min_logit)
    rows = rows[np.argsort(-logits[rows], kind="stable")[:n]]
    return rows, expit(logits[rows].astype(float).clip(-300))
