"""The fitted models, as dataclasses of plain arrays.

Saved models store each class's ``KIND`` and field names. These classes and
`WindowEnsembleModel` have the same methods:

- ``has_consistent_shapes`` validates the arrays against a kernel space.
- ``prepare_kernels`` precomputes the ``kernels`` that ``compute_probabilities`` takes.
- ``get_patch_coef`` returns the kernels' coefficients over the whole patch.
- ``undo_centering`` adapts the model to samples whose responses are larger by ``offsets``.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from .._core.learning.softmax import compute_softmax
from ._joint_training import compute_head_scores
from ._routing import compute_leaf_average, compute_responses
from ._space import KernelSpace


@dataclass(frozen=True)
class _FullPatchKernels:
    coef: NDArray  # (n_kernels, n_coefs)

    def prepare_kernels(self, space: KernelSpace) -> NDArray:
        return space.expand_poses(self.coef)

    def get_patch_coef(self, space: KernelSpace) -> NDArray:
        return self.coef


@dataclass(frozen=True)
class DecisionGraphModel(_FullPatchKernels):
    """Trees or jungles whose leaf distributions are averaged.

    A node is the index of a split, or ``~i`` for leaf ``i``. Each graph's splits are consecutive,
    parents before children.
    """

    KIND: ClassVar[str] = "graphs"

    intercept: NDArray  # (n_splits,)
    children: NDArray  # (n_splits, 2) nodes
    roots: NDArray  # (n_graphs,) nodes
    leaves: NDArray  # (n_leaves, n_classes)

    @classmethod
    def concatenate(cls, graphs: list[DecisionGraphModel]) -> DecisionGraphModel:
        """Return one model that contains all of ``graphs``."""
        split_offsets = np.cumsum([0] + [len(graph.coef) for graph in graphs])
        leaf_offsets = np.cumsum([0] + [len(graph.leaves) for graph in graphs])

        def renumber_nodes(nodes_by_graph: list[NDArray]) -> NDArray:
            parts = []
            for index, nodes in enumerate(nodes_by_graph):
                leaves: NDArray = nodes - int(leaf_offsets[index])
                splits: NDArray = nodes + int(split_offsets[index])
                parts.append(np.where(nodes < 0, leaves, splits))
            return np.concatenate(parts)

        return cls(
            np.concatenate([graph.coef for graph in graphs]),
            np.concatenate([graph.intercept for graph in graphs]),
            renumber_nodes([graph.children for graph in graphs]),
            renumber_nodes([graph.roots for graph in graphs]),
            np.concatenate([graph.leaves for graph in graphs]),
        )

    def has_consistent_shapes(self, space: KernelSpace, n_classes: int) -> bool:
        return _is_consistent_graph(self, self.roots, space, n_classes)

    def undo_centering(self, offsets: NDArray) -> DecisionGraphModel:
        return replace(self, intercept=(self.intercept - offsets).astype(np.float32))

    def compute_probabilities(
        self, space: KernelSpace, kernels: NDArray, samples: NDArray
    ) -> NDArray:
        return compute_leaf_average(
            space, kernels, self.intercept, self.children, self.roots, self.leaves, samples
        )


@dataclass(frozen=True)
class SoftGraphModel(_FullPatchKernels):
    """One tree or jungle, whose splits send a sample right with the sigmoid of their response.

    The class scores are the leaves' scores, weighted by the probability of reaching them. Nodes
    are numbered as in `DecisionGraphModel`, and the root is split 0.
    """

    KIND: ClassVar[str] = "soft_graph"

    intercept: NDArray  # (n_splits,)
    children: NDArray  # (n_splits, 2) nodes
    leaves: NDArray  # (n_leaves, n_classes) scores

    @property
    def sizes(self) -> NDArray:
        """The sizes of the compiled head's layers."""
        n_splits = len(self.coef)
        n_leaves, n_classes = self.leaves.shape
        return np.array([n_splits, 2 * n_splits + n_leaves, n_classes], np.intp)

    @property
    def head(self) -> NDArray:
        """A new array of the compiled head's parameters."""
        return np.concatenate([self.intercept, self.leaves.T.ravel()], dtype=np.float32)

    def has_consistent_shapes(self, space: KernelSpace, n_classes: int) -> bool:
        return len(self.coef) > 0 and _is_consistent_graph(self, np.zeros(1, int), space, n_classes)

    def undo_centering(self, offsets: NDArray) -> SoftGraphModel:
        return replace(self, intercept=(self.intercept - offsets).astype(np.float32))

    def compute_probabilities(
        self, space: KernelSpace, kernels: NDArray, samples: NDArray
    ) -> NDArray:
        responses = compute_responses(space, kernels, samples, np.arange(len(samples)))
        scores = compute_head_scores(self.sizes, self.head, responses, self.children)
        return compute_softmax(scores.astype(np.float64), axis=1)


def _is_consistent_graph(
    graph: DecisionGraphModel | SoftGraphModel, roots: NDArray, space: KernelSpace, n_classes: int
) -> bool:
    """Return whether the arrays of ``graph`` have matching shapes, and valid, acyclic edges."""
    n_splits = len(graph.coef)
    nodes = np.append(graph.children, roots)
    return bool(
        graph.intercept.shape == (n_splits,)
        and graph.children.shape == (n_splits, 2)
        and graph.leaves.shape[1:] == (n_classes,)
        and graph.coef.shape == (n_splits, space.n_coefs)
        and len(roots)
        and ((nodes < n_splits) & (~nodes < len(graph.leaves))).all()
        and ((graph.children < 0) | (graph.children > np.arange(n_splits)[:, np.newaxis])).all()
    )


@dataclass(frozen=True)
class MLPHeadModel(_FullPatchKernels):
    """Kernels whose pooled responses feed a multilayer perceptron with ReLU activations."""

    KIND: ClassVar[str] = "network"

    sizes: NDArray  # the units in each layer, from n_kernels to n_classes
    head: NDArray  # per layer, the (n_out, n_in) weights and then the biases

    def has_consistent_shapes(self, space: KernelSpace, n_classes: int) -> bool:
        return bool(
            len(self.sizes) > 1
            and self.coef.shape[1:] == (space.n_coefs,)
            and (self.sizes > 0).all()
            and (self.sizes[0], self.sizes[-1]) == (len(self.coef), n_classes)
            and self.head.shape == ((self.sizes[:-1] + 1) @ self.sizes[1:],)
        )

    def undo_centering(self, offsets: NDArray) -> MLPHeadModel:
        n_in, n_out = self.sizes[:2]
        head = self.head.copy()
        n_weights = n_in * n_out
        first_weights = head[:n_weights].reshape(n_out, n_in)
        head[n_weights : n_weights + n_out] -= first_weights @ offsets
        return replace(self, head=head)

    def compute_probabilities(
        self, space: KernelSpace, kernels: NDArray, samples: NDArray
    ) -> NDArray:
        responses = compute_responses(space, kernels, samples, np.arange(len(samples)))
        scores = compute_head_scores(self.sizes, self.head, responses)
        return compute_softmax(scores.astype(np.float64), axis=1)
