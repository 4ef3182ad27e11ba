"""Learning one split: by information gain for trees, and from a pair of classes for jungles."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .._core.runtime.threads import raise_if_cancelled
from ._preconditioner import Preconditioner
from ._routing import compute_responses
from ._space import KernelSpace
from ._split_search import SplitSearch

_MIN_SAMPLE_LIMIT = 256  # samples per split, regardless of _MAX_MULTIPLY_ADDS
_MAX_SAMPLE_LIMIT = 8000  # samples per split
_MAX_MULTIPLY_ADDS = 2**27  # per evaluation of the objective
_MIN_SAMPLES_PER_CLASS = 20  # on average; fewer count as few
_SIGMOID_SLOPES = (2, 4, 8)  # the successive values of alpha
_MIN_RESPONSE_STD = 1e-6  # for targets of -1 and 1; below it, the classes are indistinguishable
_CONVERGENCE_ANGLE = 0.02  # radians; no steeper slope is tried once the kernel changes by less


@dataclass(frozen=True)
class TrainingSet:
    """Encoded samples with their class indices and positive weights.

    ``independent_counts`` is the effective number of independent samples at each level of a
    steerable basis. Patches from one image overlap, so for coarse filters it can be far below the
    sample count. ``is_pixelwise`` is true for such patches, and ``is_whitened`` for samples in the
    coordinates of a `Whitening`.
    """

    space: KernelSpace
    preconditioner: Preconditioner
    samples: NDArray
    labels: NDArray
    weights: NDArray
    n_classes: int
    independent_counts: NDArray | None = None
    is_pixelwise: bool = False
    is_whitened: bool = False

    @property
    def all_rows(self) -> NDArray:
        return np.arange(len(self.labels))

    @property
    def has_few_samples(self) -> bool:
        return len(self.labels) < _MIN_SAMPLES_PER_CLASS * self.n_classes

    @property
    def log_prior(self) -> NDArray:
        """The log of each class's total weight, relative to the largest."""
        histogram = self.compute_histogram(self.all_rows)
        return np.log(histogram / histogram.max() + 1e-9)

    def select_rows(self, rows: NDArray, weights: NDArray) -> TrainingSet:
        """Return a training set of ``rows`` alone, with ``weights``."""
        return replace(self, samples=self.samples[rows], labels=self.labels[rows], weights=weights)

    def compute_histogram(self, rows: NDArray) -> NDArray:
        """Return the total weight of each class among ``rows``."""
        return np.bincount(self.labels[rows], self.weights[rows], self.n_classes)

    def sample_bag(
        self, max_samples: int, fraction: float, rng: np.random.Generator
    ) -> tuple[TrainingSet, NDArray]:
        """Return the reweighted data and the rows for one member of an ensemble."""
        n_samples = len(self.labels)
        limit = min(max_samples, int(np.ceil(fraction * n_samples)))
        rows, weights = self.subsample_rows(np.arange(n_samples), limit, rng)
        bag_weights = np.zeros(n_samples)
        bag_weights[rows] = weights
        return replace(self, weights=bag_weights), rows

    def subsample_rows(
        self, rows: NDArray, limit: int, rng: np.random.Generator
    ) -> tuple[NDArray, NDArray]:
        """Sample about ``limit`` rows, with weights that preserve the class proportions."""
        if len(rows) <= limit:
            return rows, self.weights[rows]
        labels = self.labels[rows]
        histogram = self.compute_histogram(rows)
        quotas = np.ceil(limit * np.sqrt(histogram) / np.sqrt(histogram).sum()).astype(int)
        selections = []
        for label, quota in enumerate(quotas):
            members = rows[labels == label]
            selections.append(rng.choice(members, min(quota, len(members)), replace=False))
        rows = np.sort(np.concatenate(selections))
        labels = self.labels[rows]
        weights = self.weights[rows] * histogram[labels] / self.compute_histogram(rows)[labels]
        return rows, weights / weights.mean()

    def create_search(self, rows: NDArray, weights: NDArray, labels: NDArray) -> SplitSearch:
        """Return the split search on ``rows``, which have ``weights`` and target ``labels``."""
        return SplitSearch(
            self.space, self.preconditioner, self.samples, rows, labels, weights / weights.sum()
        )


@dataclass(frozen=True)
class Split:
    """Routes a sample right if its pooled response to ``coef`` plus ``intercept`` is positive."""

    coef: NDArray
    intercept: float

    def compute_responses(self, data: TrainingSet, rows: NDArray) -> NDArray:
        """Return the pooled response of each of ``rows``, without the intercept."""
        kernel = data.space.expand_poses(self.coef[np.newaxis])
        return compute_responses(data.space, kernel, data.samples, rows)[:, 0]

    def route_samples(self, data: TrainingSet, rows: NDArray) -> NDArray:
        """Return True for each of ``rows`` that goes to the right child."""
        return self.compute_responses(data, rows) + np.float32(self.intercept) > 0


def learn_class_pair_split(
    data: TrainingSet,
    rows: NDArray,
    smoothness: float,
    rng: np.random.Generator,
    follows_paper: bool = False,
) -> Split:
    """Separate two classes, sampled in proportion to their weights, by least squares.

    Each other class is then assigned to the branch that received most of its weight, and the kernel
    is refitted to all classes. ``follows_paper`` omits that, the subsampling, and the balancing of
    the two classes.
    """
    pair = _sample_class_pair(data, rows, rng)
    histogram = data.compute_histogram(rows)
    search, point = _fit_class_pair(data, rows, pair, smoothness, rng, follows_paper)
    split = Split(*search.get_split(point))
    if follows_paper or np.count_nonzero(histogram) == 2:
        return split
    right_rows = rows[split.route_samples(data, rows)]
    is_right_class = data.compute_histogram(right_rows) > histogram / 2
    is_right_class[pair] = False, True
    search, penalty = _create_least_squares_search(data, rows, is_right_class, smoothness, rng)
    point, _ = search.minimize(point, 0, penalty, max_iter=30, tol=1e-3)
    return Split(*search.get_split(point))


def learn_information_gain_split(
    data: TrainingSet,
    rows: NDArray,
    smoothness: float,
    rng: np.random.Generator,
    follows_paper: bool = False,
) -> Split:
    """Maximize the information gain of a sigmoid split, whose slope increases in steps.

    The kernel is initialized by least squares on a random pair of classes. ``follows_paper`` omits
    the subsampling, and the balancing of those classes.
    """
    pair = _sample_class_pair(data, rows, rng)
    selected_rows, weights = rows, data.weights[rows]
    if not follows_paper:
        selected_rows, weights = _subsample_within_budget(data, rows, rng)
    search = data.create_search(selected_rows, weights, data.labels[selected_rows])
    penalty = smoothness / weights.sum()
    # A maximum is not symmetric: it matters which class has the larger response.
    is_symmetric = data.space.n_transformations == 1
    initial_points = [
        _fit_class_pair(data, rows, order, smoothness, rng, follows_paper)[1]
        for order in ([pair] if is_symmetric else [pair, pair[::-1]])
    ]
    point = min(initial_points, key=lambda start: search.compute_objective(start, 4, 0)[0])
    std = np.sqrt(data.preconditioner.variance)
    for alpha in _SIGMOID_SLOPES:
        raise_if_cancelled()
        previous_kernel = point[:-1] * std
        point, _ = search.minimize(point, alpha, penalty, max_iter=12, tol=1e-3)
        kernel = point[:-1] * std
        if previous_kernel @ kernel >= np.cos(_CONVERGENCE_ANGLE) * np.linalg.norm(
            previous_kernel
        ) * np.linalg.norm(kernel):
            break
    return Split(*search.get_split(point))


def learn_class_group_split(
    data: TrainingSet,
    left_classes: list[int],
    right_classes: list[int],
    penalty: float,
    rng: np.random.Generator,
) -> Split:
    """Separate two groups of classes by least squares, with ``penalty`` per sample.

    The kernel is scaled so that these samples' responses have unit standard deviation.
    """
    class_branches = np.full(data.n_classes, -1)
    class_branches[left_classes] = 0
    class_branches[right_classes] = 1
    rows = np.flatnonzero(class_branches[data.labels] >= 0)
    search, _ = _create_least_squares_search(data, rows, class_branches == 1, 0, rng)
    coef, intercept = search.get_split(_minimize_squared_error(data, search, penalty, rng))
    std = float(Split(coef, intercept).compute_responses(data, rows).std())
    return Split(coef / std, intercept / std) if std > _MIN_RESPONSE_STD else Split(0 * coef, 0)


def _sample_class_pair(data: TrainingSet, rows: NDArray, rng: np.random.Generator) -> NDArray:
    """Sample two class indices in proportion to their weights in ``rows``, in random order."""
    histogram = data.compute_histogram(rows)
    pair = rng.choice(data.n_classes, 2, replace=False, p=histogram / histogram.sum())
    return rng.permutation(pair)


def _subsample_within_budget(
    data: TrainingSet, rows: NDArray, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Return as many of ``rows`` as `_MAX_MULTIPLY_ADDS` allows, and their weights."""
    multiply_adds_per_sample = data.samples[0].size * data.space.n_poses
    limit = max(_MAX_MULTIPLY_ADDS // multiply_adds_per_sample, _MIN_SAMPLE_LIMIT)
    return data.subsample_rows(rows, min(limit, _MAX_SAMPLE_LIMIT), rng)


def _create_least_squares_search(
    data: TrainingSet,
    rows: NDArray,
    is_right_class: NDArray,
    smoothness: float,
    rng: np.random.Generator,
) -> tuple[SplitSearch, float]:
    """Return the search whose targets are ``is_right_class``, and its roughness penalty."""
    raise_if_cancelled()
    rows, weights = _subsample_within_budget(data, rows, rng)
    branches = is_right_class[data.labels[rows]].astype(np.intp)
    # Balance the two branches, so that the larger cannot shift every response past zero.
    search = data.create_search(rows, weights / np.bincount(branches, weights)[branches], branches)
    return search, smoothness / weights.sum()


def _fit_class_pair(
    data: TrainingSet,
    rows: NDArray,
    pair: NDArray,
    smoothness: float,
    rng: np.random.Generator,
    follows_paper: bool = False,
) -> tuple[SplitSearch, NDArray]:
    """Separate class ``pair[0]`` (left) from ``pair[1]``; return the search and its optimum."""
    rows = rows[np.isin(data.labels[rows], pair)]
    is_right_class = np.arange(data.n_classes) == pair[1]
    if follows_paper:
        branches = is_right_class[data.labels[rows]].astype(np.intp)
        search = data.create_search(rows, data.weights[rows], branches)
        penalty = smoothness / data.weights[rows].sum()
    else:
        search, penalty = _create_least_squares_search(data, rows, is_right_class, smoothness, rng)
    return search, _minimize_squared_error(data, search, penalty, rng)


def _minimize_squared_error(
    data: TrainingSet, search: SplitSearch, penalty: float, rng: np.random.Generator
) -> NDArray:
    """Return the point that minimizes the least-squares objective of ``search``."""
    # The objective is not differentiable at zero, so start a short descent step from there.
    curvature = data.preconditioner.variance + penalty * data.preconditioner.roughness
    curvature = np.concatenate([curvature, [1]], dtype=np.float64)
    noise = rng.standard_normal(len(curvature)) / np.sqrt(len(curvature) * curvature)
    _, gradient = search.compute_objective(np.zeros(len(curvature)), 0, penalty)
    start = -gradient / curvature
    start *= 0.3 / (np.sqrt(start**2 @ curvature) or 1)
    return search.minimize(start + 0.1 * noise, 0, penalty, max_iter=30, tol=1e-3)[0]
