"""A statistical shape model, its boundary detectors, and its fit to an image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from ..._core.runtime.threads import map_in_threads
from ._meshes import Mesh, normalize_rows
from ._perceptron import (
    Layers,
    MLPConfig,
    compute_class_probabilities,
    compute_softmax_gradient,
    train_mlp,
)
from ._pose import PoseBatch
from ._scans import Grid
from ._surfaces import OFFSETS, compute_outward_normals, find_boundary_offsets, make_smoother

_CONFIG = MLPConfig(800_000, (128, 64))
#: The standard deviations of a detected pose, in the units of `PoseBatch.add_jitter`.
_POSE_ERRORS = np.array([0.03, 0.1, 0.06])
#: A boundary with this standard deviation, as a fraction of the object's length, has weight 0.5.
_BOUNDARY_STD = 0.02
#: The effective number of independent measurements among all vertices.
_EFFECTIVE_SAMPLE_SIZE = 300
#: The stiffness of the mesh for ``flexibility=1``.
_STIFFNESS = 0.4
#: The iterations that stay within the model, and the following ones that may deviate from it.
_N_CONSTRAINED_ITERATIONS = 4
_N_FREE_ITERATIONS = 6


def _make_boundary_pattern(n_dims: int) -> NDArray:
    """Return points along the first axis, the normal: densest on it, and sparser further off."""
    lateral_axes = np.vstack([np.eye(n_dims)[1:], -np.eye(n_dims)[1:]])
    lines = [(np.zeros((1, n_dims)), OFFSETS)]
    lines += [
        (0.04 * lateral_axes, OFFSETS[::3]),
        (0.1 * lateral_axes, OFFSETS[::4]),
        (0.2 * lateral_axes, OFFSETS[::12]),
    ]
    normal = np.eye(n_dims)[0]
    return np.array([s + t * normal for starts, steps in lines for s in starts for t in steps])


_PATTERNS = {n_dims: _make_boundary_pattern(n_dims) for n_dims in (2, 3)}


def compute_principal_modes(shapes: NDArray, variance: float) -> tuple[NDArray, NDArray]:
    """Return the mean of ``shapes``, and the PCA modes that explain the fraction ``variance``.

    Each mode is scaled to one standard deviation.
    """
    mean = shapes.mean(axis=0)
    _, singular_values, modes = linalg.svd(
        (shapes - mean).reshape(len(shapes), -1), full_matrices=False
    )
    preceding_variance = np.cumsum(singular_values**2) - singular_values**2
    is_kept = (preceding_variance < variance * np.square(singular_values).sum()) & (
        singular_values > 1e-9
    )
    modes = modes[is_kept] * singular_values[is_kept, np.newaxis] / np.sqrt(max(len(shapes) - 1, 1))
    return mean, modes.reshape(-1, *mean.shape)


@dataclass
class ShapeModel:
    """The fitted state of a segmenter, in the frame where the object's box spans -0.5 to 0.5."""

    #: The vertices of all surfaces, one surface after the other, and their modes.
    mean: NDArray
    modes: NDArray
    #: Each surface's faces, indexed from its own first vertex.
    faces: list[NDArray]
    #: The object's mean length, in millimeters.
    length: float
    #: Each surface's boundary detector.
    networks: list[Layers]

    def split_surfaces(self, vertices: NDArray) -> list[Mesh]:
        """Split the concatenated ``vertices`` of all surfaces into one mesh per surface."""
        ends = np.cumsum([faces.max() + 1 for faces in self.faces])[:-1]
        return list(map(Mesh, np.split(vertices, ends), self.faces, strict=True))

    def compute_boundary_features(
        self,
        grid: Grid,
        pose: PoseBatch,
        points: NDArray,
        normals: NDArray,
        mean_vertices: NDArray,
        rng: np.random.Generator | None = None,
    ) -> NDArray:
        """Return steerable features along ``normals``, followed by ``mean_vertices`` and the
        normals.
        """
        local_normals = normals @ pose.rotations[0]
        if local_normals.shape[1] == 2:
            frames = [local_normals, local_normals[:, ::-1] * [1, -1]]
        else:
            up = np.eye(3)[(np.abs(local_normals[:, 0]) > 0.9).astype(int)]
            tangents = normalize_rows(np.cross(local_normals, up))
            frames = [local_normals, tangents, np.cross(tangents, local_normals)]
        axes = self.length * pose.rotations[0] @ np.stack(frames, axis=-1)
        if rng:
            axes[..., 1:] *= rng.lognormal(0, 0.15, (len(axes), 1, len(frames) - 1))
        return grid.compute_steerable_features(
            points, axes, _PATTERNS[len(frames)], np.hstack([mean_vertices, local_normals]), rng
        )

    def train_boundary_detector(
        self,
        surface: int,
        grids: Sequence[Grid],
        true_poses: PoseBatch,
        shapes: NDArray,
        distances: Sequence[Grid],
        effort: float,
        advance: Callable[[float], None],
        rng: np.random.Generator,
    ) -> Layers:
        """Train a network that predicts the offset to ``surface`` from points near it."""
        config = _CONFIG.scale_effort(effort, advance)
        mean_mesh = self.split_surfaces(self.mean.astype(float))[surface]
        mean_normals = mean_mesh.normals
        true_normals = [
            compute_outward_normals(Mesh(shape, mean_mesh.faces), rotation)
            for shape, rotation in zip(shapes, true_poses.rotations, strict=True)
        ]

        def sample_rows(i: int, n: int) -> tuple[NDArray, NDArray]:
            pose = true_poses.take([i]).add_jitter(_POSE_ERRORS, rng)
            vertex_indices = rng.integers(len(mean_mesh.vertices), size=n)
            mean_vertices = mean_mesh.vertices[vertex_indices]
            fractions = 1.3 * rng.random((n, 1)) ** 2
            points = shapes[i, vertex_indices] + fractions * (
                pose.get_pose(0).to_image(mean_vertices) - shapes[i, vertex_indices]
            )
            points += rng.normal(0, 0.015 * self.length, points.shape)
            estimated_normals = (
                normalize_rows(mean_normals[vertex_indices] / pose.sizes) @ pose.rotations[0].T
            )
            blend_weights = rng.random((n, 1))
            normals = (
                blend_weights * estimated_normals
                + (1 - blend_weights) * true_normals[i][vertex_indices]
            )
            normals = normalize_rows(normals + rng.normal(0, 0.1, normals.shape))
            offset_indices, _ = find_boundary_offsets(distances[i], points, normals, self.length)
            targets = (1 - np.abs(offset_indices[:, np.newaxis] - np.arange(len(OFFSETS)))).clip(0)
            mean_vertices = mean_vertices + rng.normal(0, 0.02, mean_vertices.shape)
            return self.compute_boundary_features(
                grids[i], pose, points, normals, mean_vertices, rng
            ), targets

        return train_mlp(
            lambda *_: config.sample_chunk(sample_rows, len(grids)),
            config,
            len(OFFSETS),
            compute_softmax_gradient,
            rng,
        )

    def fit_vertices(
        self, grid: Grid, pose: PoseBatch, flexibility: float, n_threads: int
    ) -> NDArray:
        """Return the vertices on an image's boundaries, starting from the mean at a pose."""
        n_dims = self.mean.shape[1]
        mean_meshes = self.split_surfaces(self.mean.astype(float))
        start = pose.get_pose(0).to_image(self.mean)
        # Small affine maps are added to the modes, so that the fit also corrects the pose.
        affine = [
            np.outer(column, axis) * deviation
            for column, deviation in [(np.ones(len(start)), 0.05), *((c, 0.1) for c in self.mean.T)]
            for axis in np.eye(n_dims)
        ]
        modes = np.concatenate([self.modes, affine]) @ pose.axes[0].T
        vertices = start

        def detect_boundary(k: int) -> NDArray:
            mesh = self.split_surfaces(vertices)[k]
            normals = compute_outward_normals(mesh, pose.rotations[0])
            features = self.compute_boundary_features(
                grid, pose, mesh.vertices, normals, mean_meshes[k].vertices
            )
            probabilities = compute_class_probabilities(self.networks[k], features)
            displacements = probabilities @ OFFSETS
            weights = 1 / (
                1 + (probabilities @ OFFSETS**2 - displacements**2).clip(0) / _BOUNDARY_STD**2
            )
            return np.column_stack([normals, displacements * self.length, weights])

        smoothers = [
            make_smoother(mesh.faces, len(mesh.vertices), _STIFFNESS / flexibility)
            for mesh in mean_meshes
            if flexibility
        ]
        for i in range(_N_CONSTRAINED_ITERATIONS + _N_FREE_ITERATIONS):
            detections = np.concatenate(
                map_in_threads(detect_boundary, range(len(mean_meshes)), n_threads)
            )
            normals = detections[:, :-2]
            displacements = detections[:, -2]
            weights = detections[:, -1]
            # Each vertex is constrained only along its normal.
            design = np.einsum("kvd,vd->kv", modes, normals) / self.length
            residuals = (
                np.einsum("vd,vd->v", vertices - start, normals) + displacements
            ) / self.length
            weighted = design * weights * (_EFFECTIVE_SAMPLE_SIZE / _BOUNDARY_STD**2 / len(start))
            coefficients = linalg.solve(
                weighted @ design.T + np.eye(len(modes)), weighted @ residuals
            )
            shape = start + np.tensordot(coefficients, modes, 1)
            if smoothers and i >= _N_CONSTRAINED_ITERATIONS:
                deviations = self.split_surfaces(
                    vertices + normals * (weights * displacements)[:, None] - shape
                )
                shape += np.concatenate(
                    [
                        smooth(mesh.vertices)
                        for smooth, mesh in zip(smoothers, deviations, strict=True)
                    ]
                )
            vertices = shape
        return vertices
