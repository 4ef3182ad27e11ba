"""Saving estimators: skexpert's, third-party ones, and each nested in the other."""

import json
import pickle
import warnings
from functools import partial
from zipfile import ZipFile

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_array_equal
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.example_estimators import NearestMean

import skexpert
from skexpert import NeighborSectionFeatures, load, metrics, save
from skexpert._core.lazy.tiling import LazyArray
from skexpert.persistence import UntrustedTypesError

Y = list(np.random.default_rng(0).integers(2, size=(4, 2, 8, 9)))
X = [labels + np.random.default_rng(1).normal(0, 0.3, labels.shape) for labels in Y]
TRUSTED_TYPES = [NearestMean]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.skx"


def read_archive(path):
    """Return a file's document, and the text of everything that skops wrote."""
    with ZipFile(path) as archive:
        members = [archive.read(name) for name in archive.namelist() if name.endswith(".skops")]
        return json.loads(archive.read("model.json")), b"".join(members)


def test_fitted_estimator_is_stored_by_public_name(path):
    model = NeighborSectionFeatures(flow=None).fit(X)
    save(model, path)
    document, skops_bytes = read_archive(path)
    assert document["model"]["name"] == "skexpert.NeighborSectionFeatures"
    assert (document["libraries"], skops_bytes) == ({}, b"")
    assert_array_equal(load(path).transform(X), model.transform(X))


def test_unfitted_estimator_stays_unfitted(path):
    save(NeighborSectionFeatures(flow="tvl1"), path)
    loaded = load(path)
    assert loaded.get_params() == NeighborSectionFeatures(flow="tvl1").get_params()
    with pytest.raises(NotFittedError):
        loaded.transform(X)


def test_pipeline_of_skexpert_estimators_needs_no_skops(path):
    model = make_pipeline("passthrough", NeighborSectionFeatures(flow=None)).fit(X)
    save(model, path)
    assert read_archive(path)[1] == b""
    assert_array_equal(load(path).transform(X), model.transform(X))


@pytest.mark.parametrize(
    "search",
    [
        partial(GridSearchCV, cv=2),
        partial(GridSearchCV, cv=KFold(2), scoring=metrics.iou_scorer),
        partial(
            RandomizedSearchCV,
            cv=2,
            n_iter=2,
            scoring={"f1": metrics.f1_scorer, "iou": metrics.Scorer(metrics.iou_score)},
            refit="iou",
        ),
    ],
)
def test_fitted_search_stores_skexpert_estimators_without_skops(search, path):
    pipeline = make_pipeline(NeighborSectionFeatures(flow=None), NearestMean())
    steps = [NeighborSectionFeatures(flow=None), "passthrough"]
    model = search(pipeline, {"neighborsectionfeatures": steps}, error_score="raise").fit(X, Y)
    save(model, path)
    document, skops_bytes = read_archive(path)
    assert b"skexpert" not in skops_bytes
    assert document["libraries"] == {"sklearn": sklearn.__version__}
    loaded = load(path, trusted=TRUSTED_TYPES)
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert loaded.score(X, Y) == model.score(X, Y)
    assert repr(loaded.cv_results_["params"]) == repr(model.cv_results_["params"])
    assert loaded.fit(X, Y).best_index_ == model.best_index_


def test_search_distribution_is_restored(path):
    save(RandomizedSearchCV(NeighborSectionFeatures(), {"n_jobs": stats.randint(1, 3)}), path)
    assert load(path).param_distributions["n_jobs"].support() == (1, 2)


def test_frozen_estimator_is_restored(path):
    model = FrozenEstimator(NeighborSectionFeatures(flow=None).fit(X))
    save(model, path)
    assert_array_equal(load(path).transform(X), model.transform(X))


def test_nested_third_party_estimator_is_restored(path):
    inner = LogisticRegression().fit([[0], [1]], ["a", "b"])
    save(NeighborSectionFeatures(inner), path)
    assert read_archive(path)[0]["libraries"] == {"sklearn": sklearn.__version__}
    with warnings.catch_warnings(action="error"):
        assert_array_equal(load(path).features.coef_, inner.coef_)


def test_changed_library_version_gives_one_warning(path, monkeypatch):
    forest = RandomForestClassifier(3).fit([[0], [1]], [0, 1])
    with monkeypatch.context() as patch:
        patch.setattr(sklearn, "__version__", "0.9")
        patch.setattr(sklearn.base, "__version__", "0.9")
        save(forest, path)
    with pytest.warns(UserWarning, match=rf"sklearn 0\.9 \(now {sklearn.__version__}") as caught:
        load(path, trusted=["sklearn.tree._tree.Tree"])
    assert len(caught) == 1


def test_load_lists_untrusted_types_without_building_them(path, monkeypatch):
    save([NearestMean(), FunctionTransformer(np.fliplr)], path)
    setstate_calls = []
    monkeypatch.setattr(NearestMean, "__setstate__", lambda *args: setstate_calls.append(args))
    with pytest.raises(
        ValueError, match=r"trusted=\['numpy.fliplr', 'support.example_estimators.NearestMean'\]"
    ):
        load(path)
    with pytest.raises(UntrustedTypesError, match="not trusted") as raised:
        load(path, trusted=TRUSTED_TYPES)
    expected_names = ["numpy.fliplr", "support.example_estimators.NearestMean"]
    assert raised.value.names == expected_names
    assert pickle.loads(pickle.dumps(raised.value)).names == expected_names
    assert not setstate_calls
    assert load(path, trusted=[*TRUSTED_TYPES, "numpy.fliplr"])[1].func is np.fliplr
    assert setstate_calls


@pytest.mark.parametrize("trusted", [True, "support.example_estimators.NearestMean"])
def test_load_rejects_trusted_that_is_not_a_list(trusted, path):
    with pytest.raises(TypeError, match="trusted must be a list"):
        load(path, trusted=trusted)


def script_function():
    pass


script_function.__module__ = "__main__"


def make_local_objects():
    def function():
        pass

    class Local:
        pass

    return function, Local, Local()


@pytest.mark.parametrize(
    "flow",
    [
        lambda a, b: a,
        *make_local_objects(),
        script_function,
        partial(lambda a: a, 1),
        [np.fliplr, lambda a: a],
        FunctionTransformer(lambda a: a),
        skexpert.save,
        LazyArray(print, (2, 2, 1), (0, 0)),
        (i for i in ()),
    ],
    ids=lambda flow: type(flow).__name__,
)
def test_save_rejects_unrestorable_object(flow, path):
    path.write_bytes(b"the earlier model")
    with pytest.raises(TypeError, match=r"Cannot save NeighborSectionFeatures\.flow"):
        save(NeighborSectionFeatures(flow=flow), path)
    assert path.read_bytes() == b"the earlier model"
    assert list(path.parent.iterdir()) == [path]


def test_save_error_gives_path_through_wrappers(path):
    search = GridSearchCV(make_pipeline(NeighborSectionFeatures(flow=lambda a, b: a)), {})
    with pytest.raises(TypeError, match=r"GridSearchCV\.estimator\.steps\[0\]\[1\]\.flow"):
        save(search, path)
