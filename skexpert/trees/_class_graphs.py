"""Graphs whose structure follows from the classes, so that each split sees all of their samples.

Greedy growth stops as soon as the training samples are separated, and gives a deep node only the
few that reach it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.cluster import hierarchy
from scipy.spatial import distance

from .._core.runtime.threads import map_in_threads
from ._models import DecisionGraphModel
from ._split import Split, TrainingSet, learn_class_group_split
from ._whitening import compute_class_means

_LEAF_ERROR = 0.02  # the probability that a leaf gives to the other classes together


class ClassNode(NamedTuple):
    """A split between two groups of class indices, and its child nodes; ``~c`` is class ``c``."""

    left_classes: list[int]
    right_classes: list[int]
    children: tuple[int, int]


def list_elimination_nodes(data: TrainingSet) -> list[ClassNode]:
    """Return the decision DAG of Platt et al. (1999), which has one node per pair of classes.

    A node compares the first and last of the remaining classes, and eliminates the loser. Nodes
    with the same remaining classes are merged.
    """
    classes = np.unique(data.labels).tolist()
    count = len(classes)
    intervals = [
        (i, i + length) for length in range(count - 1, 0, -1) for i in range(count - length)
    ]
    nodes = {interval: index for index, interval in enumerate(intervals)}
    nodes |= {(i, i): ~label for i, label in enumerate(classes)}
    return [
        ClassNode([classes[i]], [classes[j]], (nodes[i, j - 1], nodes[i + 1, j]))
        for i, j in intervals
    ]


def list_hierarchy_nodes(data: TrainingSet) -> list[ClassNode]:
    """Return the tree of Ward's clustering of the class means, parents first."""
    classes = np.unique(data.labels).tolist()
    means = compute_class_means(data.samples.mean(axis=1), data.labels, data.n_classes)[classes]
    groups = [[label] for label in classes]
    group_nodes = [~label for label in classes]
    nodes = []
    linkage = hierarchy.linkage(distance.pdist(means), "ward")
    for left, right in linkage[:, :2].astype(int):
        children = group_nodes[left], group_nodes[right]
        nodes.append(ClassNode(groups[left], groups[right], children))
        groups.append(groups[left] + groups[right])
        group_nodes.append(len(linkage) - len(nodes))
    return nodes[::-1]


def list_chain_nodes(data: TrainingSet) -> list[ClassNode]:
    """Return a tree with one layer per class, whose split compares that class with all others."""
    classes = np.unique(data.labels).tolist()
    if len(classes) < 2:
        return []
    left_children = [*range(1, len(classes)), ~classes[0]]
    return [
        ClassNode([other for other in classes if other != label], [label], (left_child, ~label))
        for label, left_child in zip(classes, left_children, strict=True)
    ]


def compute_layer_widths(nodes: list[ClassNode]) -> NDArray:
    """Return the number of splits in each layer of a graph."""
    depths = np.zeros(len(nodes), int)
    for index, node in enumerate(nodes):
        depths[[child for child in node.children if child >= 0]] = depths[index] + 1
    return np.bincount(depths)


def fit_class_graph(
    data: TrainingSet,
    nodes: list[ClassNode],
    penalty: float,
    rng: np.random.Generator,
    n_threads: int,
) -> DecisionGraphModel:
    """Learn the split of each of ``nodes``, with ``penalty`` per sample on its roughness."""

    def learn_split(job: tuple[ClassNode, np.random.Generator]) -> Split:
        node, node_rng = job
        return learn_class_group_split(
            data, node.left_classes, node.right_classes, penalty, node_rng
        )

    splits = map_in_threads(learn_split, zip(nodes, rng.spawn(len(nodes)), strict=True), n_threads)
    is_own_class = np.eye(data.n_classes, dtype=bool)
    return DecisionGraphModel(
        np.array([split.coef for split in splits], np.float32).reshape(-1, data.space.n_coefs),
        np.array([split.intercept for split in splits], np.float32),
        np.array([node.children for node in nodes], np.intp),
        np.zeros(1, np.intp),
        np.where(is_own_class, 1 - _LEAF_ERROR, _LEAF_ERROR / (data.n_classes - 1)),
    )
