"""Choosing a graph's penalty, structure and regularization on held-out samples."""

import math
import operator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray
from scipy import special

from .._core.runtime.progress import report_progress
from ..transformations import get_ordered_factors
from ._graph_training import DEFAULT_NOISE_LEVEL, GraphModel, GraphTrainer
from ._models import DecisionGraphModel, SoftGraphModel
from ._space import KernelSpace
from ._split import TrainingSet
from ._whitening import (
    Reduction,
    Whitening,
    compute_leave_one_out_losses,
    compute_tangent_moments,
    list_reductions,
    reduce_copies,
)

#: In each tuple of candidates, the first is the default.
_SHRINKAGES = (1.0, 0.1, 0.01)
_TANGENT_SHRINKAGES = (0.02, 1.0)  # the tangent moments already regularize
_SLOPES = (8.0, 2.0, 32.0)
_NOISE_FACTORS = (1 / 3, 2)  # of the default noise level
_SCORE_GAINS = 2 ** np.arange(-3, 2.1, 0.5)  # from which the calibration is chosen
_MAX_LEAVE_ONE_OUT_SAMPLES = 2000
#: A linear model is only a proxy, so the first penalty within this ratio of its best loss is taken.
_MAX_LINEAR_LOSS_RATIO = 1.1
_MIN_SELECTION_SAMPLES = 24  # with fewer, the defaults are used
_TARGET_HELD_OUT_SAMPLES = 300  # further folds are used until there are this many
_MIN_IMPROVEMENT = 0.5  # standard errors, by which a candidate must beat the preferred one
_FEW_SAMPLES_MIN_IMPROVEMENT = 2.0  # the same, for greedy growth from few samples per class
#: With larger whitened samples, validation refines for fewer epochs and at one noise level.
_MAX_FULL_SEARCH_VALUES = 512
_SHORT_EPOCH_FACTOR = 0.4
_MAX_RETRY_LOSS_RATIO = (
    1.3  # of greedy growth to the class graph, for other noise levels to be tried
)


def _is_improvement(
    losses: NDArray, best_losses: NDArray, margin: float = _MIN_IMPROVEMENT
) -> bool:
    """Return whether ``losses`` are lower than ``best_losses`` by ``margin`` standard errors."""
    gains = best_losses - losses
    return bool(gains.mean() > margin * gains.std() / math.sqrt(len(gains)))


def _select_index(losses: list[NDArray]) -> int:
    """Return the index of the lowest of ``losses`` if it improves on the first, or else 0."""
    index = int(np.argmin([values.mean() for values in losses]))
    return index if _is_improvement(losses[index], losses[0]) else 0


def split_transformations(space: KernelSpace) -> tuple[KernelSpace, KernelSpace] | None:
    """Return the space of the factors that are always pooled, and that of the local warps.

    Return None if there are no local warps.
    """
    factors = get_ordered_factors(space.transformations)
    local_factors = [factor for factor in factors if factor._is_local()]
    pooled_factors = [factor for factor in factors if not factor._is_local()]
    if space.steerable or not local_factors:
        return None
    pooled_space, local_space = (
        KernelSpace(space.grid, space.n_channels, reduce(operator.mul, group, None), "pixel")
        for group in (pooled_factors, local_factors)
    )
    return (pooled_space, local_space) if local_space.n_poses > 1 else None


@dataclass(frozen=True)
class Embedding:
    """The reduced copies of all samples in the pooled ``space``, and the terms of the penalty."""

    space: KernelSpace
    reduction: Reduction
    copies: NDArray
    shrinkage: float
    tangent_moments: NDArray | float

    @classmethod
    def select(
        cls, data: TrainingSet, space: KernelSpace, local_space: KernelSpace | None = None
    ) -> Embedding:
        """Choose the reduction and shrinkage by a linear model's leave-one-out loss."""
        rows = slice(None, None, -(-len(data.samples) // _MAX_LEAVE_ONE_OUT_SAMPLES))
        shrinkages = _TANGENT_SHRINKAGES if local_space else _SHRINKAGES
        candidates = []
        losses = []
        for reduction in list_reductions(data):
            copies = reduce_copies(space, data.samples, reduction)
            moments: NDArray | float = 0.0
            if local_space:
                moments = compute_tangent_moments(local_space, data.samples, reduction)
            candidates += [cls(space, reduction, copies, value, moments) for value in shrinkages]
            # A linear model says little about kernels that are pooled over warps.
            if space.n_transformations > space.n_views or len(copies) < _MIN_SELECTION_SAMPLES:
                return candidates[0]
            losses += compute_leave_one_out_losses(
                copies[rows].mean(axis=1), data.labels[rows], shrinkages, moments
            )
        return candidates[np.argmax(np.array(losses) <= _MAX_LINEAR_LOSS_RATIO * min(losses))]

    def whiten_rows(self, data: TrainingSet, rows: NDArray) -> tuple[Whitening, TrainingSet]:
        """Return the whitening that is fitted to ``rows``, and their training set."""
        copies = self.copies[rows]
        whitening = Whitening.from_copies(
            copies, data.labels[rows], self.shrinkage, self.tangent_moments
        )
        return whitening, whitening.build_training_set(data, copies, rows)


@dataclass(frozen=True)
class _Result:
    """A candidate, its calibration, and the Brier score of each held-out sample."""

    growth: str
    setting: float | None
    score_gain: float
    score_offsets: NDArray | float
    losses: NDArray
    error_count: int


def _select_result(results: list[_Result]) -> _Result:
    return results[_select_index([result.losses for result in results])]


def _compute_score_offsets(
    trainer: GraphTrainer, data: TrainingSet, growth: str, model: GraphModel
) -> NDArray | float:
    """Return the log class priors for an unrefined class graph, whose splits ignore them."""
    if growth != "classes" or not isinstance(model, SoftGraphModel):
        return 0.0
    if trainer.refines_class_graph(model):
        return 0.0
    return data.log_prior


class _CrossValidation:
    """Scores graphs on the folds of one embedding."""

    def __init__(
        self,
        trainer: GraphTrainer,
        data: TrainingSet,
        embedding: Embedding,
        folds: list[NDArray],
        rng: np.random.Generator,
    ) -> None:
        self.data = data
        self.embedding = embedding
        self.rng = rng
        self.held_out_rows = np.concatenate(folds)
        self.training_sets = []
        self.held_out_samples = []
        for fold in folds:
            rows = np.delete(np.arange(len(data.labels)), fold)
            whitening, training_set = embedding.whiten_rows(data, rows)
            self.training_sets.append(training_set)
            self.held_out_samples.append(whitening.whiten_copies(embedding.copies[fold]))
        self.is_expensive = self.held_out_samples[0][0].size > _MAX_FULL_SEARCH_VALUES
        epoch_factor = _SHORT_EPOCH_FACTOR if self.is_expensive else 1
        self.trainer = replace(trainer, verbose=0, epoch_factor=epoch_factor)

    @cached_property
    def class_graphs(self) -> list[DecisionGraphModel] | None:
        if not all(map(self.trainer.list_class_nodes, self.training_sets)):
            return None
        return [self.trainer.build_class_graph(data, self.rng) for data in self.training_sets]

    @cached_property
    def greedy_graphs(self) -> list[DecisionGraphModel]:
        return [self.trainer.grow_greedy_graph(data, self.rng) for data in self.training_sets]

    def score_grown_graphs(self) -> NDArray:
        """Return the losses of unrefined graphs, which are cheap and rank the embeddings."""
        class_graphs = None if self.trainer.growth == "greedy" else self.class_graphs
        return self._score_models("greedy", None, class_graphs or self.greedy_graphs).losses

    def score_class_graph(self) -> _Result | None:
        """Return the result of the class graph with its best slope, if the parameters allow one."""
        graphs = self.class_graphs
        if graphs is None:
            return None
        has_slope = self.trainer.routing != "hard" and not self.trainer.refines_class_graph(
            graphs[0]
        )
        results = []
        for slope in _SLOPES if has_slope else _SLOPES[:1]:
            models = [
                self.trainer.finish_class_graph(data, graph, slope, self.rng)
                for data, graph in zip(self.training_sets, graphs, strict=True)
            ]
            results.append(self._score_models("classes", slope, models))
        return _select_result(results)

    def score_greedy_graph(self, noise_level: float) -> _Result:
        """Return the result of greedy growth, followed by refinement at ``noise_level``."""
        models = [
            self.trainer.finish_graph(data, graph, noise_level, self.rng)
            for data, graph in zip(self.training_sets, self.greedy_graphs, strict=True)
        ]
        return self._score_models("greedy", noise_level, models)

    def _score_models(self, growth: str, setting: float | None, models: list) -> _Result:
        """Calibrate the folds' ``models`` on their held-out samples, and score them."""
        probabilities = [
            model.compute_probabilities(data.space, model.prepare_kernels(data.space), samples)
            for model, data, samples in zip(
                models, self.training_sets, self.held_out_samples, strict=True
            )
        ]
        scores = np.log(np.concatenate(probabilities) + 1e-30)
        offsets = _compute_score_offsets(self.trainer, self.data, growth, models[0])
        labels = self.data.labels[self.held_out_rows]
        weights = self.data.weights[self.held_out_rows]
        one_hot = np.eye(self.data.n_classes)[labels]
        # Label smoothing keeps the gain finite when every sample is classified correctly.
        targets = (one_hot * len(labels) + 1 / self.data.n_classes) / (len(labels) + 1)
        cross_entropies = [
            -weights @ (targets * special.log_softmax(gain * scores + offsets, axis=1)).sum(axis=1)
            for gain in _SCORE_GAINS
        ]
        gain = float(_SCORE_GAINS[np.argmin(cross_entropies)])
        calibrated = special.softmax(gain * scores + offsets, axis=1)
        losses = weights * ((calibrated - one_hot) ** 2).sum(axis=1)
        error_count = np.count_nonzero(calibrated.argmax(axis=1) != labels)
        return _Result(growth, setting, gain, offsets, losses, error_count)

    def select_result(self) -> _Result:
        """Try the class graph, greedy growth and other noise levels, as far as they promise."""
        growth = self.trainer.growth
        class_result = None if growth == "greedy" else self.score_class_graph()
        if class_result and (growth == "classes" or not class_result.error_count):
            return class_result
        best = self.score_greedy_graph(DEFAULT_NOISE_LEVEL)
        max_loss = _MAX_RETRY_LOSS_RATIO * class_result.losses.mean() if class_result else np.inf
        can_retry = self.trainer.refine != 0 and not self.is_expensive
        if can_retry and best.error_count and best.losses.mean() < max_loss:
            for factor in _NOISE_FACTORS:
                result = self.score_greedy_graph(factor * DEFAULT_NOISE_LEVEL)
                if _is_improvement(result.losses, best.losses):
                    best = result
                    break
        margin = _FEW_SAMPLES_MIN_IMPROVEMENT if self.data.has_few_samples else 0
        if class_result and not _is_improvement(best.losses, class_result.losses, margin):
            return class_result
        return best


def _sample_folds(
    labels: NDArray, fraction: float | None, rng: np.random.Generator
) -> list[NDArray]:
    """Return disjoint, stratified sets of ``fraction`` of the rows; none if there are too few."""
    if fraction is None or len(labels) < _MIN_SELECTION_SAMPLES:
        return []
    rows = rng.permutation(len(labels))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    # A class with one sample could not be predicted without it.
    rows = rows[np.bincount(labels)[labels[rows]] > 1]
    fold_count = max(round(1 / fraction), 2)
    folds = [rows[start::fold_count] for start in range(min(fold_count, len(rows)))]
    if len(rows) < _MIN_SELECTION_SAMPLES:
        return []
    return folds[: math.ceil(_TARGET_HELD_OUT_SAMPLES / len(folds[0]))]


def fit_whitened_graph(
    trainer: GraphTrainer, data: TrainingSet, penalty: str, rng: np.random.Generator
) -> tuple[GraphModel, KernelSpace]:
    """Choose what is "auto" by validation, and refit; return the graph and its pooled space."""
    folds = _sample_folds(data.labels, trainer.config.validation_fraction, rng)
    spaces = None if penalty == "covariance" else split_transformations(data.space)
    embeddings = []
    if not spaces or penalty == "auto":
        embeddings.append(Embedding.select(data, data.space))
    if spaces and (penalty == "tangent" or folds):
        embeddings.append(Embedding.select(data, *spaces))
    embedding = embeddings[0]
    result = None
    if folds:
        with report_progress(
            "Validating settings", len(embeddings) + 1, trainer.verbose
        ) as advance:
            validations = []
            for candidate in embeddings:
                validations.append(_CrossValidation(trainer, data, candidate, folds, rng))
                advance()
            validation = validations[0]
            if len(validations) > 1:
                losses = [candidate.score_grown_graphs() for candidate in validations]
                validation = validations[_select_index(losses)]
            embedding = validation.embedding
            result = validation.select_result()
            advance()
        del validation, validations
    whitening, training_set = embedding.whiten_rows(data, np.arange(len(data.labels)))
    growth = result.growth if result and trainer.growth == "auto" else trainer.growth
    if growth == "auto":
        growth = "classes" if data.has_few_samples else "greedy"
    if (
        trainer.growth == "auto"
        and growth == "classes"
        and not trainer.list_class_nodes(training_set)
    ):
        growth = "greedy"
        result = None
    model = trainer.fit_graph(training_set, growth, result.setting if result else None, rng)
    if isinstance(model, SoftGraphModel):
        offsets = _compute_score_offsets(trainer, data, growth, model)
        gain = result.score_gain if result else 1
        model = replace(model, leaves=(gain * model.leaves + offsets).astype(np.float32))
    coef, response_offsets = whitening.restore_kernels(model.coef, embedding.reduction)
    return replace(model.undo_centering(-response_offsets), coef=coef), embedding.space
