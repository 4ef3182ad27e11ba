"""Training the stages of the search, each on the survivors of the one before."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..._core.runtime.threads import map_in_threads
from ._haar import HaarExtractor, sample_haar_features
from ._perceptron import Layers, MLPConfig, compute_logistic_gradient, train_mlp
from ._pose import PoseBatch, compute_mean_rotation, make_cartesian_grid
from ._search import STAGES, SearchGrids, SearchModel, compute_pose_features
from ._search_grids import build_orientation_grid, build_size_grid

_CONFIGS = {
    "position": MLPConfig(400_000, (48, 24), mixup_strength=0.3),
    "orientation": MLPConfig(500_000, (48, 32), mixup_strength=0.3),
    "size": MLPConfig(400_000, (48, 32), mixup_strength=0.3),
}
_N_HAAR = 160
#: The number of rotated and scaled copies of the images that train the position stage.
_N_COPIES = 240
#: Hard example mining keeps this many hypotheses per image, after this fraction of the training.
_N_MINED = 200
_MINING_START = 0.4
#: The tolerance of a position, as a fraction of the object's size.
_POSITION_TOLERANCE = 0.07


def initialize_search(
    true_poses: PoseBatch,
    step: float,
    max_angle: float | None,
    n_channels: int,
    rng: np.random.Generator,
) -> SearchModel:
    """Return an untrained search that covers the training poses."""
    rotations, angle_step = build_orientation_grid(true_poses.rotations, max_angle)
    sizes, size_step = build_size_grid(true_poses.sizes)
    size = np.exp(np.log(true_poses.sizes).mean(axis=0))
    tolerances = np.array([_POSITION_TOLERANCE, max(0.2, 0.7 * angle_step), max(0.12, size_step)])
    haar = sample_haar_features(_N_HAAR, size.mean() / step, len(size), n_channels + 1, rng)
    return SearchModel(
        step, compute_mean_rotation(true_poses.rotations), size, rotations, sizes, tolerances, haar
    )


class SearchTrainer:
    """Trains the networks of a `SearchModel`. Each reports a total progress of 1 to ``advance``."""

    def __init__(
        self,
        search: SearchModel,
        grids: Sequence[SearchGrids],
        true_poses: PoseBatch,
        effort: float,
        advance: Callable[[float], None],
        n_threads: int,
    ) -> None:
        self.search = search
        self.grids = grids
        self.true_poses = true_poses
        self.effort = effort
        self.n_threads = n_threads
        self.configs = {
            stage: config.scale_effort(effort, advance) for stage, config in _CONFIGS.items()
        }

    def train_stages(self, rng: np.random.Generator) -> dict[str, Layers]:
        """Return a network for each stage."""
        networks = {}
        networks["position"], survivors = self._train_position_stage(rng)
        for stage in STAGES[1:]:
            networks[stage], survivors = self._train_extension_stage(stage, survivors, rng)
        return networks

    def _train_position_stage(self, rng: np.random.Generator) -> tuple[Layers, list[PoseBatch]]:
        """Train the first stage. Return its network, and its best hypotheses when half trained."""
        config = self.configs["position"]
        n_images = len(self.grids)
        n_copies = n_images * int(np.ceil(_N_COPIES * min(self.effort, 4) / n_images))
        n_rows = -(-min(config.n_samples // 4, 400_000) // n_copies)
        jobs = enumerate(rng.spawn(n_copies))
        augmented_rows = _concatenate_rows(
            map_in_threads(
                lambda j: self._sample_augmented_rows(j[0] % n_images, n_rows, j[1]),
                jobs,
                self.n_threads,
            )
        )
        survivors: list[PoseBatch] = []
        mined_examples: list[NDArray] = []

        def mine_examples(i: int, network: Layers) -> tuple[PoseBatch, tuple[NDArray, NDArray]]:
            grid = self.grids[i].sharp
            poses = self.search.search_positions(self.grids[i], network, _N_MINED, 1).poses
            voxels = np.rint((poses.centers - grid.origin) / grid.spacing).astype(int)
            target = (self.true_poses.centers[i] - grid.origin) / grid.spacing
            return poses, self._compute_voxel_rows(grid.data, voxels, target)

        def sample_chunk(network: Layers | None, progress: float) -> tuple[NDArray, NDArray]:
            if network and progress >= _MINING_START and not mined_examples:
                mining_results = map_in_threads(
                    lambda i: mine_examples(i, network), range(n_images), self.n_threads
                )
                survivors.extend(poses for poses, _ in mining_results)
                mined_examples.extend(_concatenate_rows([rows for _, rows in mining_results]))
            rows = rng.integers(len(augmented_rows[0]), size=config.chunk_size)
            features = augmented_rows[0][rows]
            targets = augmented_rows[1][rows]
            if mined_examples:
                rows = rng.integers(len(mined_examples[0]), size=config.chunk_size // 8)
                features[: len(rows)] = mined_examples[0][rows]
                targets[: len(rows)] = mined_examples[1][rows]
            return features, targets

        return train_mlp(sample_chunk, config, 1, compute_logistic_gradient, rng), survivors

    def _sample_augmented_rows(
        self, i: int, n_rows: int, rng: np.random.Generator
    ) -> tuple[NDArray, NDArray]:
        """Rotate and scale image ``i`` about its object, and sample voxels, 60% of them near it."""
        search = self.search
        grid = self.grids[i].sharp
        true_poses = self.true_poses.take([i])
        n_dims = len(search.size)
        length = search.size.mean() / search.step
        rotation = search.rotations[rng.integers(len(search.rotations), size=1)]
        augmented_pose = true_poses._replace(rotations=rotation).add_jitter(
            np.array([0, 0.05, 0.08]), rng
        )
        matrix = true_poses.axes[0] @ np.linalg.inv(augmented_pose.axes[0])
        # The copy keeps the image's bounds about the object, up to 1.5 object lengths from it.
        low, high = (grid.bounds - true_poses.centers[0]) / search.step
        max_offset = np.ceil(1.5 * length)
        first = np.rint(low + 0.5).clip(-max_offset, 0)
        last = np.rint(high - 0.5).clip(0, max_offset)
        shape = (last - first + 1).astype(int)
        target = rng.uniform(-0.5, 0.5, n_dims) - first
        rows = make_cartesian_grid(*map(np.arange, shape[:-1]), [0]) - target
        row_pattern = np.arange(shape[-1])[:, np.newaxis] * np.eye(n_dims)[-1]
        matrix *= search.step
        values = grid.sample_patterns(true_poses.centers + rows @ matrix.T, matrix, row_pattern)
        data = values.transpose(0, 2, 1).reshape(*shape, -1)
        data = data * (rng.lognormal(0, 0.2) + rng.normal(0, 0.15) * (data.clip(0, 1) - 0.5))
        standard_deviations = rng.choice([0.04, 0.08, 0.16, 0.4], (n_rows, 1)) * length
        near_target = np.rint(
            target + rng.normal(size=(n_rows, n_dims)) * standard_deviations
        ).clip(0, shape - 1)
        uniform = rng.integers(shape, size=(n_rows, n_dims))
        voxels = np.where(rng.random((n_rows, 1)) < 0.6, near_target, uniform).astype(int)
        return self._compute_voxel_rows(data, voxels, target)

    def _compute_voxel_rows(
        self, data: NDArray, voxels: NDArray, target: NDArray
    ) -> tuple[NDArray, NDArray]:
        """Return the Haar features of ``voxels``, and soft targets by their distance from
        ``target``.
        """
        features = HaarExtractor(self.search.haar, data).extract_at_voxels(
            np.ravel_multi_index(tuple(voxels.T), data.shape[:-1])
        )
        shifts = (
            (voxels - target) * self.search.step / (_POSITION_TOLERANCE * self.search.size.mean())
        )
        return np.ascontiguousarray(features), _compute_soft_targets(np.square(shifts).sum(axis=1))

    def _train_extension_stage(
        self, stage: str, survivors: list[PoseBatch], rng: np.random.Generator
    ) -> tuple[Layers, list[PoseBatch]]:
        """Train a later stage. Return its network, and its best hypotheses when half trained."""
        search = self.search
        config = self.configs[stage]
        n_images = len(self.grids)
        mined_examples: list[PoseBatch] = []
        tolerances = search.tolerances * (1, 1, np.inf if stage == "orientation" else 1)

        def mine_examples(i: int, network: Layers) -> PoseBatch:
            subset = survivors[i].take(slice(0, None, 20))
            return search.search_extensions(
                self.grids[i], subset, stage, network, _N_MINED, 1
            ).poses

        def sample_rows(i: int, n_rows: int) -> tuple[NDArray, NDArray]:
            true_poses = self.true_poses.take(np.full(n_rows, i))
            standard_deviations = rng.choice([0.3, 0.6, 1.2], (n_rows, 3)) * search.tolerances
            near_target = true_poses.add_jitter(standard_deviations, rng)
            survivor_poses = survivors[i].take(rng.integers(len(survivors[i].centers), size=n_rows))
            options = rng.integers(search.count_options(stage), size=n_rows)
            groups = [
                near_target,
                near_target,
                *(search.apply_options(p, stage, options) for p in (near_target, survivor_poses)),
            ]
            if mined_examples:
                hard_examples = mined_examples[i].take(
                    rng.integers(len(mined_examples[i].centers), size=n_rows)
                )
                groups.append(hard_examples.add_jitter(search.tolerances / 3, rng))
            poses = PoseBatch.concatenate(groups).take(
                rng.integers(len(groups), size=n_rows) * n_rows + np.arange(n_rows)
            )
            targets = _compute_soft_targets(poses.compute_squared_distances(true_poses, tolerances))
            if stage == "orientation":
                poses = poses._replace(sizes=search.size * rng.lognormal(0, 0.08, (n_rows, 1)))
            return compute_pose_features(self.grids[i], poses, rng), targets

        def sample_chunk(network: Layers | None, progress: float) -> tuple[NDArray, NDArray]:
            if network and progress >= _MINING_START and not mined_examples:
                mined_examples.extend(
                    map_in_threads(
                        lambda i: mine_examples(i, network), range(n_images), self.n_threads
                    )
                )
            return config.sample_chunk(sample_rows, n_images)

        return train_mlp(sample_chunk, config, 1, compute_logistic_gradient, rng), mined_examples


def _concatenate_rows(parts: Sequence[tuple[NDArray, NDArray]]) -> list[NDArray]:
    """Concatenate the features and the targets of several (features, targets) pairs."""
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _compute_soft_targets(squared_distances: NDArray) -> NDArray:
    """Return the target scores: a Gaussian of the distance from the true pose, with a peak of 1."""
    return np.exp(-np.minimum(squared_distances, 60) / 2)[:, np.newaxis].astype(np.float32)
