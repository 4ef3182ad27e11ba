"""Samples and kernels as vectors of coefficients, and how transformations act on them."""

import copy
import itertools
import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..transformations import PatchGrid, Transformation, TransformationElements, Warp
from ._steerable import SteerableBasis

#: The pixel basis stores a square matrix per axis.
MAX_AXIS_LENGTH = 4096
#: The steerable basis stores square matrices of all channels' coefficients.
MAX_STEERABLE_COEFS = 10_000


class KernelSpace:
    """A basis for patches and kernels, with a set of transformations.

    Each transformation has three factors. Its *view* is the nonlinear factor, and is applied to
    the sample. Its *pose* is a warp, whose adjoint is applied to the kernel. Its *reflection* only
    changes the signs of coefficients. Coefficients with equal signs form a contiguous *part*, and
    one partial sum per part gives the responses under all reflections.

    Attributes
    ----------
    sample_order : ndarray of shape (n_coefs,)
        A sample holds coefficient ``sample_order[i]`` at position ``i``. Kernels are in the
        basis's order, with channels varying fastest.
    coef_positions : ndarray of shape (n_coefs,)
        The inverse permutation of ``sample_order``.
    part_starts : ndarray of shape (n_reflections + 1,)
        The position in a sample at which each part starts.
    signs : ndarray of shape (n_reflections, n_coefs)
        The sign of each position under each reflection.
    pose_operator : sparse array of shape (n_poses * n_coefs, n_coefs)
        Maps a kernel to its copy in each pose, in sample order.
    constant_masks : ndarray of shape (n_channels, n_coefs)
        The encodings of the patches that are 1 in one channel and 0 in the others.
    """

    def __init__(
        self, grid: PatchGrid, n_channels: int, transformations: Transformation | None, basis: str
    ) -> None:
        self.grid = grid
        self.n_channels = n_channels
        self.transformations = transformations
        self.elements = TransformationElements.from_transformations(transformations, grid)
        self.steerable = SteerableBasis(grid) if basis == "steerable" else None
        poses = self.elements.warps
        self.n_views = len(self.elements.nonlinear_chains)
        if self.steerable:
            if self.steerable.size * n_channels > MAX_STEERABLE_COEFS:
                raise ValueError(
                    f"There are {n_channels} channels, but steerable kernels of this size allow "
                    f"{MAX_STEERABLE_COEFS // self.steerable.size}. Use fewer channels, "
                    "for example by PCA."
                )
            reflections, poses = _factor_out_reflections(poses, grid.ndim)
            parts = (self.steerable.is_odd @ reflections.T % 2) @ 2 ** np.arange(len(reflections))
            matrices = [
                sparse.csr_array(self.steerable.compute_warp_matrix(p).round(12)) for p in poses
            ]
            constant_mask = self.steerable.constant_mask
            n_reflections = 2 ** len(reflections)
        else:
            if max(*grid.shape, n_channels) > MAX_AXIS_LENGTH:
                raise ValueError(
                    f"A sample may be {MAX_AXIS_LENGTH} long on each axis, got {grid.shape} "
                    f"with {n_channels} channel(s). If rows are flattened images, set patch_shape."
                )
            parts = np.zeros(math.prod(grid.shape), int)
            n_reflections = 1
            matrices = [pose.build_operator(grid.shape) for pose in poses]
            constant_mask = np.ones(len(parts))
        parts = np.repeat(parts, n_channels)
        self.n_coefs = len(parts)
        self.n_poses = len(poses)
        self.sample_order = np.argsort(parts, kind="stable")
        self.coef_positions = np.argsort(self.sample_order)
        self.part_starts = np.searchsorted(parts[self.sample_order], np.arange(n_reflections + 1))
        is_negated = (
            np.bitwise_count(np.arange(n_reflections)[:, np.newaxis] & parts[self.sample_order]) % 2
        )
        self.signs = np.where(is_negated, -1, 1).astype(np.float32)
        channel_identity = sparse.eye_array(n_channels)
        operator = sparse.vstack(
            [
                sparse.kron(matrix.T, channel_identity, format="csr")[self.sample_order]
                for matrix in matrices
            ],
            format="csr",
        )
        self.pose_operator = sparse.csr_array(
            (
                operator.data.astype(np.float32),
                operator.indices.astype(np.int32),
                operator.indptr.astype(np.int32),
            ),
            shape=operator.shape,
        )
        self.constant_masks = (
            np.kron(constant_mask, np.eye(n_channels, dtype=bool))[:, self.sample_order] > 0
        )

    @classmethod
    def from_views(cls, n_views: int, n_coefs: int) -> KernelSpace:
        """Return the space of samples that hold their ``n_views`` transformed copies as vectors."""
        space = copy.copy(_build_vector_space(n_coefs))
        space.n_views = n_views
        return space

    @property
    def n_transformations(self) -> int:
        """The number of transformations over which a response is pooled."""
        return self.n_views * self.n_poses * len(self.signs)

    @property
    def values_per_patch(self) -> int:
        """The number of pixel values in all views of one patch."""
        return math.prod(self.grid.shape) * self.n_channels * self.n_views

    def encode_patches(self, patches: NDArray) -> NDArray:
        """Convert (n, *spatial, n_channels) patches to float32 (n, n_views, n_coefs) samples."""
        views = self.elements.apply_nonlinear_chains(
            np.ascontiguousarray(patches, dtype=np.float32)
        )
        if self.steerable:
            # In double precision, so that rounding does not depend on the batch.
            pixels = views.reshape(len(views) * self.n_views, -1, self.n_channels)
            coefs = np.tensordot(pixels, self.steerable.filter_matrix, (1, 1)).transpose(0, 2, 1)
            views = coefs.reshape(len(views), self.n_views, -1)[..., self.sample_order]
        return np.ascontiguousarray(views.reshape(len(views), self.n_views, -1), dtype=np.float32)

    def transform_samples(self, samples: NDArray) -> NDArray:
        """Return each sample's transformed copies as consecutive rows, in the basis's order."""
        rows = (samples[:, :, np.newaxis] * self.signs).reshape(-1, self.n_coefs)
        copies = np.empty((len(rows), self.n_poses, self.n_coefs), np.float32)
        for pose in range(self.n_poses):
            start = pose * self.n_coefs
            copies[:, pose] = rows @ self.pose_operator[start : start + self.n_coefs]
        return copies.reshape(-1, self.n_coefs)

    def expand_poses(self, coefs: NDArray) -> NDArray:
        """Convert (n, n_coefs) kernels to their float32 (n, n_poses, n_coefs) copies."""
        kernels = (self.pose_operator @ coefs.astype(np.float32).T).T
        return np.ascontiguousarray(kernels).reshape(len(coefs), self.n_poses, self.n_coefs)

    def render_kernels(self, coefs: NDArray) -> NDArray:
        """Convert (n, n_coefs) kernels to (n, *spatial, n_channels) images."""
        pixels = coefs.reshape(len(coefs), self.n_coefs // self.n_channels, self.n_channels)
        if self.steerable:
            pixels = self.steerable.filter_matrix.T @ pixels
        return pixels.reshape(len(coefs), *self.grid.shape, self.n_channels).astype(np.float32)


@lru_cache(maxsize=32)
def _build_vector_space(n_coefs: int) -> KernelSpace:
    return KernelSpace(PatchGrid.from_spacing([n_coefs]), 1, None, "pixel")


def _factor_out_reflections(warps: list[Warp], ndim: int) -> tuple[NDArray, list[Warp]]:
    """Find the group of axis reflections that maps the set ``warps`` onto itself.

    Return its generators, as rows with 1 for each flipped axis, and one warp per coset.
    """
    matrices = [warp.matrix for warp in warps if warp.matrix is not None]
    if len(matrices) < len(warps):
        return np.zeros((0, ndim), int), warps

    def make_key(matrix: NDArray, signs: NDArray) -> tuple[float, ...]:
        return tuple((signs[:, np.newaxis] * matrix).round(6).flat)

    group = [np.ones(ndim)]
    generators = []
    matrix_keys = {make_key(matrix, group[0]) for matrix in matrices}
    for signs in map(np.array, itertools.product((1, -1), repeat=ndim)):
        is_new = not any((signs == known).all() for known in group)
        if is_new and all(make_key(matrix, signs) in matrix_keys for matrix in matrices):
            generators.append(signs < 0)
            group += [known * signs for known in group]
    cosets: dict[tuple[float, ...], Warp] = {}
    for matrix, warp in zip(matrices, warps, strict=True):
        cosets.setdefault(min(make_key(matrix, signs) for signs in group), warp)
    return np.array(generators, int).reshape(-1, ndim), list(cosets.values())
