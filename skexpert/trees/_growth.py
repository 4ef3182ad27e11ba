"""Growing a tree or a jungle layer by layer."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.cluster import hierarchy

from .._core.runtime.threads import map_in_threads
from ._models import DecisionGraphModel
from ._split import Split, TrainingSet

_MAX_SPLIT_ATTEMPTS = 6  # per node, each with a lower smoothness
_SMOOTHNESS_RETRY_FACTOR = 2 / 3  # after a split that sends all samples to one child
_SMOOTHNESS_SEARCH_RATIO = 4  # between the values that "auto" compares on validation samples
_INITIAL_SEARCH_SMOOTHNESS = 20_000.0  # for "auto" with validation samples
_DEFAULT_SMOOTHNESS = 2.0  # for "auto" without validation samples
_PRIOR_PSEUDO_COUNT = 0.5  # samples; the weight of the parents' class distribution in a leaf
_MAX_PURE_LEAF_ERROR = 0.01  # mean sample weights; a leaf with no more of other classes is pure
_EARLY_STOPPING_LAYERS = 3  # layers without improvement
_EARLY_STOPPING_TOLERANCE = 1e-3  # the relative decrease of the loss that is an improvement
_MIN_VALIDATION_SAMPLES = 100  # with fewer, the validation loss is too noisy for early stopping
_SIBLING_DIVERGENCE = 1e9  # prevents siblings from merging

#: A split's index, and 0 for its left child or 1 for its right.
type _Edge = tuple[int, int]


@dataclass(frozen=True)
class GrowthConfig:
    """The settings for growing one graph.

    ``widths`` is a jungle's initial and maximum number of nodes in a layer, and None for a tree.
    With ``max_splits``, the largest nodes are split until there are that many, and a split that
    would send all samples to one child is moved to their median.
    """

    learn_split: Callable[[TrainingSet, NDArray, float, np.random.Generator], Split]
    smoothness: float | str
    max_depth: int | None
    min_samples_split: int
    validation_fraction: float | None
    widths: tuple[int, int] | None = None
    max_splits: int | None = None


def resolve_jungle_widths(
    n_classes: int, width: int | None = None, max_width: int | None = None
) -> tuple[int, int]:
    """Return a jungle's initial and maximum width, with defaults for those that are None."""
    width = width or 3 * n_classes
    max_width = max_width or 4 * width
    return min(width, max_width), max_width


@dataclass
class _Leaf:
    """A node that has not been split, with the training and validation samples that reach it."""

    rows: NDArray
    validation_rows: NDArray
    smoothness: float
    prior: NDArray  # the parents' class distribution, toward which the leaf's is shrunk
    histogram: NDArray  # the training weight of each class
    edges: list[_Edge] = field(default_factory=list)  # incoming
    is_unsplittable: bool = False

    @property
    def distribution(self) -> NDArray:
        pseudo_count = _PRIOR_PSEUDO_COUNT * self.histogram.sum() / len(self.rows)
        return (self.histogram + pseudo_count * self.prior) / (self.histogram.sum() + pseudo_count)

    @property
    def tuning_rows(self) -> NDArray:
        """The half of the validation samples on which the smoothness is chosen."""
        return self.validation_rows[self.validation_rows % 2 == 0]

    @property
    def stopping_rows(self) -> NDArray:
        """The other half, whose loss is not biased by that choice, for early stopping."""
        return self.validation_rows[self.validation_rows % 2 == 1]


def grow_graph(
    data: TrainingSet,
    rows: NDArray,
    config: GrowthConfig,
    rng: np.random.Generator,
    n_threads: int = 1,
    advance: Callable[[], None] = lambda: None,
) -> DecisionGraphModel:
    """Grow a tree or jungle on ``rows``, and return it at the depth of least validation loss.

    Without validation samples, the last depth is returned. ``advance`` is called once per layer.
    """
    rows, validation_rows = _split_validation_rows(data, rows, config.validation_fraction, rng)
    has_validation = len(validation_rows) > 0
    histogram = data.compute_histogram(rows)
    smoothness = config.smoothness
    if isinstance(smoothness, str):
        smoothness = _INITIAL_SEARCH_SMOOTHNESS if has_validation else _DEFAULT_SMOOTHNESS
    leaves = [_Leaf(rows, validation_rows, smoothness, histogram / histogram.sum(), histogram)]
    splits: list[tuple[Split, list[_Edge]]] = []  # each with its incoming edges

    def get_scored_rows(leaf: _Leaf) -> NDArray:
        return leaf.stopping_rows if has_validation else leaf.rows

    best_model = _build_model(data, splits, leaves)
    best_loss = _compute_loss(data, leaves, get_scored_rows)
    root_error = _compute_error(data, leaves)
    width, max_width = config.widths or (np.inf, np.inf)
    depth = 0
    stalled_layers = 0
    while depth != config.max_depth and stalled_layers < _EARLY_STOPPING_LAYERS:
        max_count = None if config.max_splits is None else config.max_splits - len(splits)
        results = _split_leaves(data, config, leaves, max_count, rng, n_threads)
        if not results:
            break
        parent_ids = {id(parent) for parent, _, _ in results}
        leaves = [leaf for leaf in leaves if id(leaf) not in parent_ids]
        first_new_index = len(leaves)
        for parent, split, children in results:
            for branch, child in enumerate(children):
                child.edges.append((len(splits), branch))
            splits.append((split, parent.edges))
            leaves += children
        depth += 1
        advance()

        loss = _compute_loss(data, leaves, get_scored_rows)
        has_improved = loss < best_loss - _EARLY_STOPPING_TOLERANCE * abs(loss)
        # Overconfident leaves can have a higher loss than the root, and still predict better.
        beats_root = depth == 1 and has_validation and _compute_error(data, leaves) < root_error
        if has_improved or beats_root or not has_validation:
            best_model = _build_model(data, splits, leaves)
        if has_improved or (config.widths is None and not has_validation):
            best_loss = loss
            stalled_layers = 0
        elif width < max_width and len(leaves) > width:
            width = min(2 * width, max_width)
        else:
            stalled_layers += 1
        if len(leaves) > width:
            leaves = _merge_leaves(leaves, first_new_index, int(width))
    return best_model


def _split_validation_rows(
    data: TrainingSet, rows: NDArray, fraction: float | None, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Return training rows and a stratified ``fraction`` for validation, or none if too few."""
    is_validation = np.zeros(len(rows), bool)
    for label in range(data.n_classes):
        members = np.flatnonzero(data.labels[rows] == label)
        count = int((fraction or 0) * len(members))
        is_validation[rng.choice(members, count, replace=False)] = True
    if is_validation.sum() < _MIN_VALIDATION_SAMPLES:
        is_validation[:] = False
    return rows[~is_validation], rows[is_validation]


def _split_leaves(
    data: TrainingSet,
    config: GrowthConfig,
    leaves: list[_Leaf],
    max_count: int | None,
    rng: np.random.Generator,
    n_threads: int,
) -> list[tuple[_Leaf, Split, list[_Leaf]]]:
    """Split up to ``max_count`` impure leaves; return each success's parent, split and children."""
    jobs = [
        (leaf, np.random.default_rng(rng.integers(2**63)))
        for leaf in sorted(leaves, key=lambda leaf: -len(leaf.rows))
        if not leaf.is_unsplittable
        and len(leaf.rows) >= config.min_samples_split
        and leaf.histogram.sum() - leaf.histogram.max() > _MAX_PURE_LEAF_ERROR
    ][:max_count]
    results = map_in_threads(lambda job: _split_leaf(data, config, *job), jobs, n_threads)
    return [(leaf, *result) for (leaf, _), result in zip(jobs, results, strict=True) if result]


def _split_leaf(
    data: TrainingSet, config: GrowthConfig, leaf: _Leaf, rng: np.random.Generator
) -> tuple[Split, list[_Leaf]] | None:
    """Return a split of ``leaf`` and its two children, or None if no attempt divides its samples.

    With ``smoothness="auto"``, the smoothness is lowered while the validation loss decreases.
    """
    is_tuning = config.smoothness == "auto" and len(leaf.tuning_rows) > 0
    best_result = None
    best_loss = np.inf
    smoothness = leaf.smoothness
    for _ in range(_MAX_SPLIT_ATTEMPTS):
        split = config.learn_split(data, leaf.rows, smoothness, rng)
        if config.max_splits and np.ptp(split.route_samples(data, leaf.rows).astype(int)) == 0:
            split = Split(split.coef, -float(np.median(split.compute_responses(data, leaf.rows))))
        branches = split.route_samples(data, np.concatenate([leaf.rows, leaf.validation_rows]))
        training_branches, validation_branches = np.split(branches, [len(leaf.rows)])
        if training_branches.any() and not training_branches.all():
            child_smoothness = smoothness * (_SMOOTHNESS_SEARCH_RATIO if is_tuning else 1)
            children = []
            for branch in (0, 1):
                rows = leaf.rows[training_branches == branch]
                validation_rows = leaf.validation_rows[validation_branches == branch]
                histogram = data.compute_histogram(rows)
                children.append(
                    _Leaf(rows, validation_rows, child_smoothness, leaf.distribution, histogram)
                )
            if not is_tuning:
                return split, children
            loss = _compute_loss(data, children, lambda child: child.tuning_rows)
            if loss >= best_loss:
                break
            best_result = (split, children)
            best_loss = loss
        smoothness *= 1 / _SMOOTHNESS_SEARCH_RATIO if is_tuning else _SMOOTHNESS_RETRY_FACTOR
    leaf.is_unsplittable = best_result is None
    return best_result


def _compute_loss(
    data: TrainingSet, leaves: list[_Leaf], get_rows: Callable[[_Leaf], NDArray]
) -> float:
    """Return the weighted cross-entropy of the samples ``get_rows(leaf)``, summed over leaves."""
    return -sum(
        data.compute_histogram(get_rows(leaf)) @ np.log(leaf.distribution + 1e-6) for leaf in leaves
    )


def _compute_error(data: TrainingSet, leaves: list[_Leaf]) -> float:
    """Return the weight of the early-stopping samples that ``leaves`` misclassify."""
    histograms = np.array([data.compute_histogram(leaf.stopping_rows) for leaf in leaves])
    predictions = [leaf.histogram.argmax() for leaf in leaves]
    return histograms.sum() - histograms[np.arange(len(leaves)), predictions].sum()


def _merge_leaves(leaves: list[_Leaf], first_new_index: int, width: int) -> list[_Leaf]:
    """Cluster leaves into ``width`` by their symmetric Kullback-Leibler divergence.

    The leaves from ``first_new_index`` on are pairs of siblings, which are never merged.
    """
    distributions = np.array([leaf.distribution for leaf in leaves])
    log_distributions = np.log(distributions + 1e-6)
    cross_terms = distributions @ log_distributions.T
    self_terms = np.diag(cross_terms)
    divergence = np.add.outer(self_terms, self_terms) - cross_terms - cross_terms.T
    divergence = np.maximum(divergence, 0) / 2
    left_siblings = np.arange(first_new_index, len(leaves), 2)
    divergence[left_siblings, left_siblings + 1] = _SIBLING_DIVERGENCE
    linkage = hierarchy.linkage(divergence[np.triu_indices(len(leaves), 1)], "complete")
    # Apply the linkage's merges, nearest first, until the width is reached.
    groups = dict(enumerate([leaf] for leaf in leaves))
    for i, (first, second, distance, _) in enumerate(linkage[: len(leaves) - width]):
        if distance < _SIBLING_DIVERGENCE:
            groups[len(leaves) + i] = groups.pop(int(first)) + groups.pop(int(second))
    return [group[0] if len(group) == 1 else _combine_leaves(group) for group in groups.values()]


def _combine_leaves(leaves: list[_Leaf]) -> _Leaf:
    """Return one leaf with the samples and incoming edges of all ``leaves``."""
    return _Leaf(
        np.sort(np.concatenate([leaf.rows for leaf in leaves])),
        np.concatenate([leaf.validation_rows for leaf in leaves]),
        min(leaf.smoothness for leaf in leaves),
        np.average([leaf.prior for leaf in leaves], 0, [len(leaf.rows) for leaf in leaves]),
        np.sum([leaf.histogram for leaf in leaves], axis=0),
        [edge for leaf in leaves for edge in leaf.edges],
    )


def _build_model(
    data: TrainingSet, splits: list[tuple[Split, list[_Edge]]], leaves: list[_Leaf]
) -> DecisionGraphModel:
    """Convert the current ``splits`` and ``leaves`` to a model of plain arrays."""
    children = np.zeros((len(splits), 2), np.intp)
    for split_index, (_, edges) in enumerate(splits):
        for edge in edges:
            children[edge] = split_index
    for leaf_index, leaf in enumerate(leaves):
        for edge in leaf.edges:
            children[edge] = ~leaf_index
    return DecisionGraphModel(
        np.array([split.coef for split, _ in splits], np.float32).reshape(-1, data.space.n_coefs),
        np.array([split.intercept for split, _ in splits], np.float32),
        children,
        np.array([0 if splits else ~0], np.intp),
        np.array([leaf.distribution for leaf in leaves]),
    )
