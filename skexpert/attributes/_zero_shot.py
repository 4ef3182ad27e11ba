"""Zero-shot classification, with each class as a Gaussian over attribute strengths."""

import itertools
import warnings
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from .._core.base import rollback_on_error
from .._core.runtime.progress import track_progress
from .._core.runtime.threads import get_thread_count, limit_library_threads, set_default_n_jobs
from .._core.sklearn_compat import Interval, StrOptions, safe_indexing
from ._class_holdout import HoldoutData, fit_score_weights
from ._gaussians import compute_log_likelihoods, estimate_unseen_class_gaussian, fit_gaussians
from ._kernel_ridge import ClassKernelRidge, compute_kernel_scores, select_kernel_samples
from ._labels import find_label_indices
from ._ranker import RelativeAttributeRanker
from ._rankings import get_ordered_categories
from ._statements import Statement, check_consistency, read_statements

_N_FOLDS = 5
#: With unseen_prior="auto", the prior of a new class as a multiple of that of a known one.
_UNSEEN_PRIOR_FACTOR = 3


class RelativeZeroShotClassifier(ClassifierMixin, BaseEstimator):
    """Recognize classes without training samples, from how they compare with known classes.

    Each class is a Gaussian over a ranker's attribute strengths (Parikh and Grauman, 2011). A known
    class's Gaussian is fitted to cross-validated strengths of its samples. A new class's lies where
    the statements put it, as far as that agrees with how the attributes vary together. A known
    class's score also includes a kernel ridge regression on the features, so a sample that
    resembles no known class goes to a new one. ``fit`` weights the two terms by holding out known
    classes in turn. Without statements this is an ordinary classifier, of the Gaussians alone.

    Parameters
    ----------
    ranker : RelativeAttributeRanker or FrozenEstimator, optional
        Defines the attributes; a copy is fitted. Freeze one that has learned from other data, such
        as explicit pairs. By default the labels' own order is the one attribute or, without
        statements, each class is an attribute.
    statements : sequence of tuples, or DataFrame of four columns, optional
        Each is ``(new class, relation, attribute, known class)``, such as ``("street", "more",
        "open", "forest")``. The relation is "more", "less" or "as" (about as much as), and the
        attribute is a name or an index.
    unseen_prior : float or "auto", default="auto"
        The prior probability of all new classes together, between 0 and 1. Higher values raise
        their recall and lower that of the known classes. "auto" makes a new class up to three
        times as likely as a known one, as far as the total stays within 0.5, and never less likely.
    n_jobs : int, optional
        The number of threads, for a ranker that leaves its own None. None uses every core.
    verbose : int, default=0
        Whether to show progress bars.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The known and the new classes, sorted.
    unseen_classes_ : ndarray
        The new classes, sorted.
    ranker_ : RelativeAttributeRanker or FrozenEstimator
        The fitted ranker.
    means_ : ndarray of shape (n_classes, n_attributes)
        The Gaussians' means.
    covariances_ : ndarray of shape (n_classes, n_attributes, n_attributes)
        Their covariances.
    likelihood_weight_ : float
        The factor on the Gaussians' log densities in each class's score.
    class_offsets_ : ndarray of shape (n_classes,)
        The constant term of each class's score, which includes ``unseen_prior``.
    n_features_in_ : int
        The number of features seen in ``fit``.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names, if ``X`` had any.

    Examples
    --------
    >>> from skexpert import RelativeAttributeRanker, RelativeZeroShotClassifier
    >>> X, y = [[0], [1], [2], [10], [11], [12]], ["forest"] * 3 + ["coast"] * 3
    >>> model = RelativeZeroShotClassifier(
    ...     RelativeAttributeRanker({"open": {"forest": 1, "coast": 2}}),
    ...     [("street", "more", "open", "forest"), ("street", "less", "open", "coast")],
    ... )
    >>> model.fit(X, y).predict([[1], [6], [11]]).tolist()
    ['forest', 'street', 'coast']
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "ranker": [RelativeAttributeRanker, FrozenEstimator, None],
        "statements": ["array-like", None],
        "unseen_prior": [StrOptions({"auto"}), Interval(Real, 0, 1, closed="neither")],
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        ranker: RelativeAttributeRanker | FrozenEstimator | None = None,
        statements: ArrayLike | None = None,
        *,
        unseen_prior: float | str = "auto",
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.ranker = ranker
        self.statements = statements
        self.unseen_prior = unseen_prior
        self.n_jobs = n_jobs
        self.verbose = verbose

    @rollback_on_error
    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learn the attributes and the known classes, and estimate the new ones.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,)
            The labels of the known classes.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        self._validate_params()
        get_thread_count(self.n_jobs)
        categories = get_ordered_categories(y)
        X, y = validate_data(self, X, y)
        check_classification_targets(y)
        seen_classes, codes = np.unique(y, return_inverse=True)
        if len(seen_classes) < 2:
            raise ValueError(f"There is only one class, {seen_classes[0]}, in y: two are needed.")
        X = self._restore_feature_names(X)
        ranker = self._make_ranker(seen_classes)
        labels = y if categories is None else pd.Categorical(y, categories, ordered=True)
        with set_default_n_jobs(self.n_jobs):
            self.ranker_ = clone(ranker).fit(X, labels)
            statements_by_class = read_statements(
                self.statements, seen_classes, self.ranker_.attribute_names_
            )
            ranks = self._get_ranks(seen_classes)
            for label, statements in statements_by_class.items():
                check_consistency(statements, ranks, self._get_ranks([label])[:, 0])
            strengths = self._cross_validate_strengths(ranker, X, labels, codes)
        means, covariances, pooled = fit_gaussians(strengths, codes)
        unseen_gaussians = {
            label: estimate_unseen_class_gaussian(statements, ranks, means, pooled)
            for label, statements in statements_by_class.items()
        }
        _warn_identical_classes(unseen_gaussians)
        classes = (
            np.concatenate([seen_classes, list(unseen_gaussians)])
            if unseen_gaussians
            else seen_classes
        )
        order = np.argsort(classes)
        self.classes_ = classes[order]
        self.unseen_classes_ = np.sort(classes[len(seen_classes) :])
        self.means_ = np.array([*means, *(mean for mean, _ in unseen_gaussians.values())])[order]
        self.covariances_ = np.array(
            [*covariances, *(covariance for _, covariance in unseen_gaussians.values())]
        )[order]
        with set_default_n_jobs(self.n_jobs):
            data = HoldoutData(np.asarray(X, float), codes, strengths, ranks)
            self._fit_scores(data, statements_by_class, order < len(seen_classes))
        return self

    def predict_log_proba(self, X: ArrayLike) -> NDArray:
        """Return the logarithm of `predict_proba`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The features.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The log probabilities, in the order of ``classes_``.
        """
        check_is_fitted(self)
        X = validate_data(self, X, reset=False)
        strengths = np.asarray(self.ranker_.transform(self._restore_feature_names(X)))
        with limit_library_threads(1):
            log_likelihoods = compute_log_likelihoods(strengths, self.means_, self.covariances_)
            scores = self.likelihood_weight_ * log_likelihoods + self.class_offsets_
            if self.kernel_ridge_ is not None:
                scores += compute_kernel_scores(X, **self.kernel_ridge_)
        return log_softmax(scores, axis=1)

    def predict_proba(self, X: ArrayLike) -> NDArray:
        """Return each class's probability, if the known classes are equally common.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The features.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of ``classes_``.
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> NDArray:
        """Return each sample's most likely class, known or new.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The features.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predicted labels.
        """
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]

    def _fit_scores(
        self, data: HoldoutData, statements_by_class: dict[Any, list[Statement]], is_seen: NDArray
    ) -> None:
        """Fit the kernel ridge regression, and the weights of the terms of each class's score."""
        self.likelihood_weight_ = 1.0
        self.class_offsets_ = np.zeros(len(is_seen))
        self.kernel_ridge_: dict[str, Any] | None = None
        if not statements_by_class:
            return
        rows = select_kernel_samples(data.codes)
        attributes = {s.attribute for group in statements_by_class.values() for s in group}
        with limit_library_threads(1):
            regression = ClassKernelRidge(data.X[rows], data.codes[rows])
        class_count_ratio = (~is_seen).sum() / is_seen.sum()
        weights = fit_score_weights(
            self.ranker_, data, rows, regression, attributes, class_count_ratio, self.verbose
        )
        if isinstance(self.unseen_prior, str):
            prior_odds = max(class_count_ratio, min(_UNSEEN_PRIOR_FACTOR * class_count_ratio, 1))
        else:
            prior_odds = self.unseen_prior / (1 - self.unseen_prior)
        self.likelihood_weight_ = weights.likelihood
        self.class_offsets_[~is_seen] = weights.unseen_offset + np.log(
            prior_odds / class_count_ratio
        )
        if weights.kernel:
            coefficients = np.zeros((len(rows), len(is_seen)))
            coefficients[:, is_seen] = weights.kernel * regression.coefficients
            self.kernel_ridge_ = {
                "samples": regression.samples,
                "bandwidth": regression.bandwidth,
                "coefficients": coefficients,
            }

    def _restore_feature_names(self, X: NDArray) -> Any:
        """Return validated samples with their feature names, which the ranker checks."""
        names = getattr(self, "feature_names_in_", None)
        return X if names is None else pd.DataFrame(X, columns=names)

    def _make_ranker(self, classes: NDArray) -> Any:
        """Return the validated ``ranker`` parameter, or the default ranker for ``classes``."""
        if self.ranker is None:
            if self.statements is not None and len(self.statements):
                return RelativeAttributeRanker()
            return RelativeAttributeRanker(np.eye(len(classes)), classes=classes)
        if isinstance(self.ranker, FrozenEstimator):
            if not isinstance(self.ranker.estimator, RelativeAttributeRanker):
                raise TypeError(
                    f"ranker must hold a RelativeAttributeRanker, not {self.ranker.estimator!r}."
                )
        elif self.ranker.pairs is not None:
            raise ValueError(
                "A ranker with pairs needs identifiers as y, but here y holds classes. Fit it "
                "first, and pass sklearn.frozen.FrozenEstimator(ranker)."
            )
        return self.ranker

    def _get_ranks(self, labels: Any) -> NDArray:
        """Return the ranks that the ranker knows, as (n_attributes, n_labels); else NaN."""
        orderings = self.ranker_.orderings_
        if orderings is None:
            return np.full((len(self.ranker_.coef_), len(labels)), np.nan)
        columns = find_label_indices(labels, self.ranker_.classes_)
        return np.where(columns < 0, np.nan, orderings[:, columns])

    def _cross_validate_strengths(
        self, ranker: Any, X: ArrayLike, labels: Any, codes: NDArray
    ) -> NDArray:
        """Return strengths from rankers that did not see the sample, unless its class has no other.

        A ranker's own training samples lie too close to their ranks, and too close together.
        """
        strengths = np.array(self.ranker_.transform(X))
        folds = pd.Series(codes).groupby(codes).cumcount().to_numpy() % _N_FOLDS
        folds[np.bincount(codes)[codes] == 1] = -1
        for fold in track_progress(range(folds.max() + 1), "Cross-validating", self.verbose):
            is_held_out = folds == fold
            model = clone(ranker).fit(safe_indexing(X, ~is_held_out), labels[~is_held_out])
            strengths[is_held_out] = model.transform(safe_indexing(X, is_held_out))
        return strengths


def _warn_identical_classes(gaussians: dict[Any, tuple[NDArray, NDArray]]) -> None:
    """Warn about each pair of unseen classes with the same mean and covariance."""
    for (first, a), (second, b) in itertools.combinations(gaussians.items(), 2):
        if all(map(np.array_equal, a, b, strict=True)):
            warnings.warn(
                f"The statements do not distinguish {first!r} from {second!r}: one is never "
                "predicted.",
                stacklevel=4,
            )
