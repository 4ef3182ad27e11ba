"""One linear ranking function per attribute."""

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._core.base import rollback_on_error
from .._core.finite_values import check_finite
from .._core.runtime.progress import map_with_progress
from .._core.runtime.threads import get_thread_count, limit_library_threads
from .._core.sklearn_compat import Interval, StrOptions, check_feature_names_in
from . import _descriptions, _judgments, _rankings
from ._descriptions import Comparison
from ._labels import find_label_indices, format_values, resolve_attribute_names
from ._newton import minimize_ranking_objective, project_onto_principal_axes
from ._pairs import Pairs, RankedPairs, compute_pair_accuracy, count_concordant_pairs
from ._regularization import choose_loss_weight


class RelativeAttributeRanker(TransformerMixin, BaseEstimator):
    """Learn how much of each attribute a sample has, from comparisons (Parikh and Grauman, 2011).

    For each attribute it minimizes ``|w|^2 / 2 + C * (sum_ordered max(0, 1 - w.z)^2 +
    sum_similar (w.z)^2)``, where z is the difference of a pair's features. The pairs come from
    class labels and ``orderings``, or from ``pairs``. With neither, the labels' own order is the
    one attribute: that of ``classes``, of an ordered categorical ``y``, or their numeric order.
    Numbers stored as text rank as numbers. Other text has no known order, and raises ValueError.

    Parameters
    ----------
    orderings : array-like of shape (n_attributes, n_classes), DataFrame or dict, optional
        Each class's rank in each attribute: higher is more, equal is similar and NaN is unknown.
        A DataFrame, or a dict ``{attribute: {class: rank}}``, names both attributes and classes.
    classes : sequence, optional
        The class of each column of ``orderings`` or, without ``orderings``, the labels from lowest
        to highest. By default, the categories of an ordered categorical ``y``, or else its
        sorted labels.
    pairs : array-like of shape (n_pairs, 2), or a list or dict of one per attribute, optional
        Pairs (stronger, weaker) of sample identifiers. ``y`` then holds each sample's identifier,
        and ``fit`` and ``score`` use the pairs that have both their samples in it.
    similar_pairs : like ``pairs``, optional
        Pairs of samples that have about as much of the attribute.
    attribute_names : sequence of str, optional
        For attributes that have no names yet. By default "attribute0", "attribute1" and so on.
    C : float or "auto", default="auto"
        The weight of the pairs' loss; lower values regularize more. For each attribute, "auto"
        starts from ``0.25 * min(n_samples / n_pairs, 1) / X.var(axis=0).sum()``, so that the
        features' unit does not matter, and goes higher where the data have little noise.
    tol : float, default=1e-8
        The objective ends within this relative tolerance of its minimum.
    max_iter : int, default=200
        The maximum number of Newton steps for one attribute.
    n_jobs : int, optional
        The number of threads; each attribute is solved by one. None uses every core.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    coef_ : ndarray of shape (n_attributes, n_features)
        The weights w.
    intercept_ : ndarray of shape (n_attributes,)
        The offset that makes the training samples' mean strength 0.
    attribute_names_ : ndarray of shape (n_attributes,)
        The names of the columns that ``transform`` gives.
    classes_ : ndarray of shape (n_classes,)
        The classes with a rank or, with ``pairs``, the training samples' identifiers.
    orderings_ : ndarray of shape (n_attributes, n_classes) or None
        Their ranks; None with ``pairs``.
    labels_are_ranks_ : bool
        Whether labels rank by their values, so that ``score`` accepts labels unseen in ``fit``.
    class_strengths_ : ndarray of shape (n_classes, n_attributes)
        The mean strengths of their training samples; NaN for a class without any.
    gaps_ : ndarray of shape (n_attributes,)
        The minimum difference in strength that `describe` calls "more" or "less".
    n_pairs_ : ndarray of shape (n_attributes,)
        The numbers of ordered pairs among the training samples.
    C_ : ndarray of shape (n_attributes,)
        The values of ``C`` that were used.
    n_iter_ : int
        The largest number of Newton steps that an attribute took.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if ``X`` had any.

    Examples
    --------
    >>> from skexpert import RelativeAttributeRanker
    >>> X, y = [[0], [1], [5], [6], [10], [11]], ["forest"] * 2 + ["street"] * 2 + ["coast"] * 2
    >>> ranker = RelativeAttributeRanker({"open": {"forest": 1, "street": 2, "coast": 3}}).fit(X, y)
    >>> ranker.score(X, y)
    1.0
    >>> ranker.describe([[5]])
    ['more open than forest, less open than coast']
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "orderings": ["array-like", Mapping, None],
        "classes": ["array-like", None],
        "pairs": ["array-like", Mapping, None],
        "similar_pairs": ["array-like", Mapping, None],
        "attribute_names": ["array-like", None],
        "C": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
        "tol": [Interval(Real, 0, 1, closed="left")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        orderings: Any = None,
        *,
        classes: Sequence[Any] | None = None,
        pairs: Any = None,
        similar_pairs: Any = None,
        attribute_names: Sequence[str] | None = None,
        C: float | str = "auto",
        tol: float = 1e-8,
        max_iter: int = 200,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.orderings = orderings
        self.classes = classes
        self.pairs = pairs
        self.similar_pairs = similar_pairs
        self.attribute_names = attribute_names
        self.C = C
        self.tol = tol
        self.max_iter = max_iter
        self.n_jobs = n_jobs
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn the ranking functions.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            Class labels or, with ``pairs``, a distinct identifier for each sample.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        self._validate_params()
        n_threads = get_thread_count(self.n_jobs)
        categories = _rankings.get_ordered_categories(y)
        X, y = validate_data(self, X, y, dtype=np.float64, order="C", ensure_min_samples=2)
        check_finite(X, "X")
        self._read_judgments(y, categories)
        pair_sets = self._build_pair_sets(y, self.pairs)
        self.n_pairs_ = np.array([pairs.n_ordered for pairs in pair_sets])
        self._check_ordered_pairs(y)
        centered = X - X[0]  # A constant feature becomes exactly 0.
        centered -= centered.mean(axis=0)
        with limit_library_threads(1):
            self.coef_, self.C_ = self._solve_attributes(centered, pair_sets, n_threads)
            self.intercept_ = self.coef_ @ (centered[0] - X[0])
            strengths = centered @ self.coef_.T
        by_class = pd.DataFrame(strengths).groupby(find_label_indices(y, self.classes_)).mean()
        self.class_strengths_ = by_class.reindex(range(len(self.classes_))).to_numpy(copy=True)
        self.gaps_ = _descriptions.compute_min_differences(strengths)
        return self

    def transform(self, X: ArrayLike) -> NDArray:
        """Return each sample's strength in each attribute.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The features.

        Returns
        -------
        ndarray of shape (n_samples, n_attributes)
            The strengths.
        """
        return self._compute_strengths(X)

    def pair_accuracies(self, X: ArrayLike, y: ArrayLike, pairs: Any = None) -> NDArray:
        """Return, per attribute, the fraction of ordered pairs that the strengths rank correctly.

        A tie counts half. An attribute without an ordered pair among these samples gets NaN.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            Class labels or identifiers, as in ``fit``.
        pairs : like the parameter ``pairs``, optional
            Other pairs to evaluate; ``y`` then holds identifiers.

        Returns
        -------
        ndarray of shape (n_attributes,)
            The accuracies, from 0 to 1.
        """
        check_is_fitted(self)
        X, y = validate_data(self, X, y, reset=False)
        pair_sets = self._build_pair_sets(y, self.pairs if pairs is None else pairs)
        strengths = X @ self.coef_.T
        return np.array(list(map(compute_pair_accuracy, pair_sets, strengths.T, strict=True)))

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """Return the mean of `pair_accuracies`, over the attributes that have one.

        Samples of one class, as a fold of sorted data holds, have no pair among them. Each is then
        compared with the mean strength of each training class that ranks differently.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            Class labels or identifiers, as in ``fit``.

        Returns
        -------
        float
            The mean pair accuracy, from 0 to 1.
        """
        accuracies = self.pair_accuracies(X, y)
        if np.isnan(accuracies).all() and self.orderings_ is not None:
            accuracies = self._score_against_class_means(X, y)
        if np.isnan(accuracies).all():
            raise ValueError(
                "There is no ordered pair among these samples to score. To cross-validate with "
                "pairs, use GroupKFold or fewer folds."
            )
        return float(np.nanmean(accuracies))

    def compare(
        self, X: ArrayLike, references: ArrayLike | None = None, names: Sequence[Any] | None = None
    ) -> list[list[Comparison]]:
        """Compare each sample with a weaker and a stronger reference, in each attribute.

        These are the nearest references that differ from it by at least ``gaps_``. If only one
        exists, only that is given. If neither does, the relation is "as", with the nearest.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The features.
        references : array-like of shape (n_references, n_features), optional
            The features of reference samples. By default the references are the training classes
            or, with ``pairs``, the training samples.
        names : sequence of length n_references, optional
            The names of the references. By default "reference 0", "reference 1" and so on.

        Returns
        -------
        list of lists of tuples
            Per sample, ``(relation, attribute, reference)``, where the relation is "more", "less"
            or "as".
        """
        strengths = self._compute_strengths(X)
        if references is None:
            if names is not None:
                raise ValueError("names was given without references. Pass references too.")
            reference_strengths = self.class_strengths_
            names = self.classes_.tolist()
        else:
            reference_strengths = self._compute_strengths(references)
            names = (
                [f"reference {i}" for i in range(len(reference_strengths))]
                if names is None
                else list(names)
            )
            if len(names) != len(reference_strengths):
                raise ValueError(
                    f"There are {len(names)} names for {len(reference_strengths)} references."
                )
        return _descriptions.compare_to_references(
            strengths, self.attribute_names_, self.gaps_, reference_strengths, names
        )

    def describe(
        self, X: ArrayLike, references: ArrayLike | None = None, names: Sequence[Any] | None = None
    ) -> list[str]:
        """Return `compare` as text, such as "more open than forest, less open than coast".

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The features.
        references : array-like of shape (n_references, n_features), optional
            The features of reference samples, as for `compare`.
        names : sequence of length n_references, optional
            The names of the references.

        Returns
        -------
        list of str
            One per sample.
        """
        return [
            ", ".join(_descriptions.format_comparison(*comparison) for comparison in comparisons)
            for comparisons in self.compare(X, references, names)
        ]

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> NDArray:
        """Return the attributes' names.

        Parameters
        ----------
        input_features : sequence of str, optional
            Only checked against the names seen in ``fit``.

        Returns
        -------
        ndarray of str objects
            The names of the columns of ``transform``.
        """
        check_is_fitted(self)
        check_feature_names_in(self, input_features, generate_names=False)
        return self.attribute_names_.copy()

    def _compute_strengths(self, X: ArrayLike) -> NDArray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.coef_.T + self.intercept_

    def _score_against_class_means(self, X: ArrayLike, y: ArrayLike) -> NDArray:
        """Return, per attribute, the pair accuracy of samples against the training class means."""
        X, y = validate_data(self, X, y, reset=False)
        is_seen = ~np.isnan(self.class_strengths_[:, 0])
        strengths = np.vstack([X @ self.coef_.T + self.intercept_, self.class_strengths_[is_seen]])
        labels = np.concatenate([y, self.classes_[is_seen]], dtype=object)
        all_pair_sets = self._build_pair_sets(labels, None)
        class_pair_sets = self._build_pair_sets(labels[len(y) :], None)
        accuracies = []
        for all_pairs, class_pairs, values in zip(
            all_pair_sets, class_pair_sets, strengths.T, strict=True
        ):
            n_concordant = count_concordant_pairs(all_pairs, values) - count_concordant_pairs(
                class_pairs, values[len(y) :]
            )
            accuracies.append(
                n_concordant / (all_pairs.n_ordered - class_pairs.n_ordered or np.nan)
            )
        return np.array(accuracies)

    def _read_judgments(self, y: NDArray, categories: list[Any] | None) -> None:
        """Record the attributes, and the classes with their ranks."""
        self.orderings_: NDArray | None = None
        classes = self.classes
        if self.pairs is not None:
            if self.orderings is not None or classes is not None:
                raise ValueError(
                    "Give pairs, or orderings and classes, but not both: y holds either "
                    "identifiers or class labels."
                )
            keys = list(_judgments.read_pairs(self.pairs, "pairs"))
            data_names = keys if isinstance(self.pairs, Mapping) else None
            n_attributes = len(keys)
            self.classes_ = y.copy()
        elif self.similar_pairs is not None:
            raise ValueError("similar_pairs give no direction: pass ordered pairs too.")
        else:
            self.orderings_, self.classes_, data_names = _rankings.read_orderings(
                self.orderings, classes, y, categories
            )
            n_attributes = len(self.orderings_)
        self.labels_are_ranks_ = all(
            p is None for p in (self.pairs, self.orderings, classes, categories)
        )
        self.attribute_names_ = resolve_attribute_names(
            self.attribute_names, data_names, n_attributes
        )

    def _build_pair_sets(self, y: NDArray, pairs: Any) -> Sequence[Pairs]:
        """Return each attribute's pairs among the samples ``y``, from ``pairs`` or class ranks."""
        if pairs is not None or self.orderings_ is None:
            names = self.attribute_names_.tolist()
            ordered = _judgments.read_pairs(pairs, "pairs", names)
            similar = _judgments.read_pairs(self.similar_pairs, "similar_pairs", names)
            return _judgments.select_pairs(y, names, ordered, similar)
        if self.labels_are_ranks_:
            return [RankedPairs(_rankings.rank_labels(y))]
        return list(map(RankedPairs, _rankings.get_sample_ranks(self.orderings_, self.classes_, y)))

    def _check_ordered_pairs(self, y: NDArray) -> None:
        """Raise ValueError if no attribute has an ordered pair, and warn about each without one."""
        has_no_pairs = self.n_pairs_ == 0
        if has_no_pairs.all() and self.pairs is None:
            raise ValueError(
                f"There is no ordered pair: y has only one class or rank "
                f"({format_values(np.unique(y))}). If this is a fold of sorted labels, use "
                "StratifiedKFold."
            )
        if has_no_pairs.all():
            raise ValueError(
                f"No pair has both its identifiers in y ({format_values(y, 3)}). Pairs refer to "
                "the values of y, not to row indices."
            )
        for name in self.attribute_names_[has_no_pairs]:
            message = f"No two training samples are ordered in {name!r}: its strength is 0."
            warnings.warn(message, stacklevel=4)

    def _solve_attributes(
        self, centered: NDArray, pair_sets: Sequence[Pairs], n_threads: int
    ) -> tuple[NDArray, NDArray]:
        """Return each attribute's weights and C."""
        samples, axes = project_onto_principal_axes(centered)

        def solve(pairs: Pairs) -> tuple[float, NDArray, int, bool]:
            is_auto = isinstance(self.C, str)
            C = choose_loss_weight(samples, pairs, axes is not None) if is_auto else float(self.C)
            return C, *minimize_ranking_objective(samples, pairs, C, self.tol, self.max_iter)

        solutions = map_with_progress(solve, pair_sets, n_threads, "Ranking", self.verbose)
        loss_weights, weights, n_iter, converged = map(np.array, zip(*solutions, strict=True))
        self.n_iter_ = int(n_iter.max())
        if not converged.all():
            warnings.warn(
                f"{format_values(self.attribute_names_[~converged])} did not converge in "
                f"max_iter={self.max_iter} steps. Raise it, or lower C.",
                ConvergenceWarning,
                stacklevel=4,
            )
        return weights if axes is None else weights @ axes.T, loss_weights

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        if self.orderings is not None or self.classes is not None:
            # Only for a classifier does a number for cv give folds that hold every class.
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags
