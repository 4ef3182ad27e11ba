"""Equivalents of scikit-learn's API checks for estimators that take images."""

import inspect
import pickle
from typing import Any

import joblib
import numpy as np
from numpy.testing import assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from ._fixture import EstimatorFixture, assert_outputs_equal, assert_rejects


def check_fit_conventions(name: str, estimator: Any) -> None:
    """``fit(X, y)`` returns self, modifies no parameter, and ends fitted attributes in ``_``."""
    fixture = EstimatorFixture(estimator)
    model = fixture.estimator
    assert list(inspect.signature(model.fit).parameters)[:2] == ["X", "y"], "fit must take X, y."
    params = {
        key: (value, joblib.hash(value)) for key, value in model.get_params(deep=False).items()
    }
    initial_attributes = set(vars(model))
    assert model.fit(fixture.X, fixture.y) is model, f"{name}.fit must return self."
    for key, value in model.get_params(deep=False).items():
        assert value is params[key][0], f"{name}.fit replaces the parameter {key}."
        assert joblib.hash(value) == params[key][1], f"{name}.fit changes the parameter {key}."
    new_attributes = vars(model).keys() - initial_attributes
    misnamed = [key for key in new_attributes if not (key.startswith("_") or key.endswith("_"))]
    assert not misnamed, f"{name}.fit sets {misnamed}, but fitted attributes must end in '_'."
    check_is_fitted(model)


def check_unfitted(name: str, estimator: Any) -> None:
    """An unfitted estimator, and a fitted one's clone, raise ``NotFittedError``."""
    fixture = EstimatorFixture(estimator)
    if not get_tags(estimator).requires_fit:
        fixture.compute_outputs(fixture.estimator)
        return
    for model in (fixture.estimator, clone(fixture.fit())):
        for method in fixture.methods:
            with assert_rejects(f"{method} before fit", errors=NotFittedError):
                getattr(model, method)(fixture.X)


def check_methods_keep_state(name: str, estimator: Any) -> None:
    """Predicting and transforming modify no attribute, and are repeatable."""
    fixture = EstimatorFixture(estimator)
    model = fixture.fit()
    initial_state = dict(vars(model))
    first_outputs = fixture.compute_outputs(model)
    final_state = vars(model)
    changed = [
        k for k in {*initial_state, *final_state} if initial_state.get(k) is not final_state.get(k)
    ]
    assert not changed, f"Applying a fitted {name} changes {changed}."
    assert_outputs_equal(fixture.compute_outputs(model), first_outputs, "earlier calls")


def check_fit_idempotent(name: str, estimator: Any) -> None:
    """With a fixed seed, ``fit`` gives the same model regardless of any previous fit."""
    fixture = EstimatorFixture(estimator)
    other_fixture = EstimatorFixture(estimator, classes=(5, 4), shapes=[(3, 21, 25)])
    model = other_fixture.fit().fit(fixture.X, fixture.y)
    assert_outputs_equal(
        fixture.compute_outputs(model),
        fixture.compute_outputs(fixture.fit()),
        "an earlier fit or on unseeded randomness",
    )


def check_pickle(name: str, estimator: Any) -> None:
    """A fitted estimator gives the same results after pickling, which joblib's workers require."""
    fixture = EstimatorFixture(estimator)
    model = fixture.fit()
    unpickled = pickle.loads(pickle.dumps(model))
    assert_outputs_equal(
        fixture.compute_outputs(unpickled), fixture.compute_outputs(model), "pickling"
    )


def check_pipeline(name: str, estimator: Any) -> None:
    """The estimator gives the same results and score as a Pipeline's step."""
    fixture = EstimatorFixture(estimator)
    model = fixture.fit()
    pipeline = make_pipeline(clone(fixture.estimator)).fit(fixture.X, fixture.y)
    assert_outputs_equal(
        fixture.compute_outputs(pipeline), fixture.compute_outputs(model), "being in a Pipeline"
    )
    if hasattr(model, "score"):
        scores = pipeline.score(fixture.X, fixture.y), model.score(fixture.X, fixture.y)
        assert np.isclose(*scores), f"{name} scores {scores[1]}, but {scores[0]} in a Pipeline."


def check_fit_transform(name: str, estimator: Any) -> None:
    """``fit_transform`` is ``fit`` and then ``transform``; without a target, ``y`` is optional."""
    fixture = EstimatorFixture(estimator)
    y = [fixture.y] if fixture.traits.supervised else []
    results = [np.asarray(r) for r in clone(fixture.estimator).fit_transform(fixture.X, *y)]
    expected = {"transform": fixture.compute_outputs(fixture.fit())["transform"]}
    assert_outputs_equal({"transform": results}, expected, "using fit_transform")


def check_read_only_input(name: str, estimator: Any) -> None:
    """Read-only input, such as joblib's memory maps, works, and writable input is not modified."""
    fixture = EstimatorFixture(estimator)
    # An estimator can use float32 input without a copy, and so could overwrite it.
    X = [x.astype(np.float32) for x in fixture.X]
    y = [labels.copy() for labels in fixture.y]
    expected = fixture.compute_outputs(fixture.fit(X, y), X)
    for array, original in zip(X + y, fixture.X + fixture.y, strict=True):
        assert_array_equal(array, original, err_msg=f"{name} overwrites its input.")
        array.flags.writeable = False
    assert_outputs_equal(
        fixture.compute_outputs(fixture.fit(X, y), X), expected, "whether the input is writable"
    )


def check_not_tabular(name: str, estimator: Any) -> None:
    """The estimator has no tag or method that makes scikit-learn treat images as a table."""
    assert not is_classifier(estimator), (
        f"{name} must not be a ClassifierMixin: scikit-learn's scorers and splitters would treat "
        "its label images as a table of labels."
    )
    assert not hasattr(estimator, "set_output"), (
        f"{name} must opt out of set_output with auto_wrap_output_keys=None."
    )
