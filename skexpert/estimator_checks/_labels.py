"""Checks of how supervised image estimators read their labels."""

from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from numpy.typing import NDArray

from ._fixture import EstimatorFixture, assert_outputs_equal, assert_rejects
from ._traits import get_traits, set_nested_param


def _make_row_scribbles(y: list[NDArray], unlabeled: int) -> list[NDArray]:
    """Set all labels to ``unlabeled``, except in every third row."""
    row_masks = [np.arange(labels.shape[-2])[:, np.newaxis] % 3 == 0 for labels in y]
    return [
        np.where(row_mask, labels, unlabeled) for row_mask, labels in zip(row_masks, y, strict=True)
    ]


def check_mask_labels(name: str, estimator: Any) -> None:
    """Boolean masks are two classes, and predictions are boolean too."""
    fixture = EstimatorFixture(estimator, classes=(False, True))
    set_nested_param(fixture.estimator, "unlabeled", -1)
    model = fixture.fit()
    assert_array_equal(model.classes_, [False, True])
    assert model.predict(fixture.X)[0].dtype == bool, f"{name} must predict masks from masks."


def check_unlabeled(name: str, estimator: Any) -> None:
    """Unlabeled pixels are ignored by ``fit`` and ``score``, whichever value marks them."""
    fixture = EstimatorFixture(estimator)
    outputs = []
    for unlabeled in (-1, 0):
        if not set_nested_param(fixture.estimator, "unlabeled", unlabeled) and unlabeled != -1:
            return
        y = _make_row_scribbles(fixture.y, unlabeled)
        y[0][:] = unlabeled
        model = fixture.fit(y=y)
        message = f"{name} treats unlabeled={unlabeled} as a class."
        assert_array_equal(model.classes_, [1, 2], err_msg=message)
        outputs.append(fixture.compute_outputs(model))
        assert_outputs_equal(outputs[-1], outputs[0], "the value that marks unlabeled pixels")
        refitted = fixture.fit([np.flip(fixture.X[0] // 2), fixture.X[1]], y)
        assert_outputs_equal(
            fixture.compute_outputs(refitted), outputs[-1], "a training image without labels"
        )
        if hasattr(model, "score"):
            predictions = outputs[-1]["predict"]
            scores = (
                model.score(fixture.X, _make_row_scribbles(predictions, unlabeled)),
                model.score(fixture.X, predictions),
            )
            assert np.isclose(*scores), f"{name}.score counts unlabeled pixels."


def check_score(name: str, estimator: Any) -> None:
    """``score`` is higher for true labels than for swapped ones, and rejects unrelated labels."""
    fixture = EstimatorFixture(estimator)
    model = fixture.fit()
    true_score = model.score(fixture.X, fixture.y)
    swapped_score = model.score(fixture.X, [3 - y for y in fixture.y])
    assert true_score > swapped_score, (
        f"{name} scores {true_score} on the true labels, but {swapped_score} on swapped ones."
    )
    with assert_rejects("scoring against labels unrelated to classes_"):
        model.score(fixture.X, [y + 100 for y in fixture.y])


def check_label_errors(name: str, estimator: Any) -> None:
    """Invalid training labels raise an error that names the sample and the cause."""
    fixture = EstimatorFixture(estimator)
    first, second = fixture.y
    with assert_rejects("y=None", "requires y to be passed|y should be|y is None"):
        fixture.estimator.fit(fixture.X, None)
    with assert_rejects("fewer label images than images", r"\by\b"):
        fixture.fit(y=[first])
    with assert_rejects("labels of another shape", r"y\[1\]", "shape"):
        fixture.fit(y=[first, second[..., 1:]])
    with assert_rejects("NaN in the labels", r"y\[1\]", "NaN"):
        fixture.fit(y=[first, np.where(second == 1, np.nan, second)])
    with assert_rejects("fractional labels", r"y\[1\]"):
        fixture.fit(y=[first, second / 3])
    with assert_rejects("one class", "one class|1 class"):
        fixture.fit(y=[np.ones_like(labels) for labels in fixture.y])
    if fixture.traits.unlabeled is not None:
        with assert_rejects("no labels", "no label|unlabel"):
            fixture.fit(y=[np.full_like(labels, fixture.traits.unlabeled) for labels in fixture.y])
    if not fixture.traits.multi_class:
        with assert_rejects("three classes", "class"):
            EstimatorFixture(estimator, classes=(1, 2, 3)).fit()


def check_classifier(name: str, estimator: Any, n_dims: int, channels: int | None) -> None:
    """A per-sample classifier predicts values of ``y``, consistently with its finite scores."""
    for classes in (["b", "a"], [7, 3, 5])[: 1 + get_traits(estimator).multi_class]:
        fixture = EstimatorFixture(estimator, n_dims=n_dims, channels=channels, classes=classes)
        model = fixture.fit()
        X = [*fixture.X, fixture.X[0][:3], 0 * fixture.X[0]]
        assert_array_equal(model.classes_, sorted(classes), f"{name}.classes_ must be y's values.")
        scores = model.decision_function(X)
        shape = (len(X), len(classes)) if len(classes) > 2 else (len(X),)
        assert scores.shape == shape, f"{name}.decision_function gives shape {scores.shape}."
        assert np.isfinite(scores).all(), f"{name}.decision_function is not finite."
        class_indices = scores.argmax(axis=1) if len(classes) > 2 else (scores > 0).astype(int)
        assert_array_equal(
            model.predict(X), model.classes_[class_indices], "predict must follow the scores."
        )
        if "predict_proba" in fixture.methods:
            proba = model.predict_proba(X)
            assert_allclose(proba.sum(axis=1), 1, atol=1e-5, err_msg="Probabilities must sum to 1.")
            assert_allclose(proba[np.arange(len(X)), class_indices], proba.max(axis=1), rtol=1e-6)


def check_classifier_label_errors(name: str, estimator: Any) -> None:
    """A ``y`` that is not one class per sample, or has a single class, is rejected."""
    fixture = EstimatorFixture(estimator)
    for description, y, pattern in (
        ("y=None", None, "requires y to be passed|y should be|y is None"),
        ("more labels than images", [1, 2, 1], r"\by\b"),
        ("label images", fixture.X, r"\by\b"),
        ("NaN in the labels", [1, np.nan], "NaN"),
        ("fractional labels", [0.5, 1.5], "continuous"),
        ("one class", [1, 1], "one class|1 class"),
    ):
        with assert_rejects(description, pattern):
            fixture.estimator.fit(fixture.X, y)


def check_sample_weight(name: str, estimator: Any) -> None:
    """Unit weights change nothing and are not overwritten; invalid weights are rejected."""
    fixture = EstimatorFixture(estimator)
    weights = [np.ones(labels.shape) for labels in fixture.y]
    weighted = fixture.fit(sample_weight=weights)
    assert all((w == 1).all() for w in weights), f"{name} overwrites sample_weight."
    assert_outputs_equal(
        fixture.compute_outputs(weighted), fixture.compute_outputs(fixture.fit()), "weights of one"
    )
    with assert_rejects("weights of another shape", "sample_weight"):
        fixture.fit(sample_weight=[w[..., 1:] for w in weights])
    with assert_rejects("weights that are all zero", "weight"):
        fixture.fit(sample_weight=[0 * w for w in weights])
