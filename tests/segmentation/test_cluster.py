"""The estimators on a dask.distributed cluster."""

import dask.array as da
import h5py
import joblib
import pytest
import zarr
from distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV

from skexpert import (
    AutoContextSegmenter,
    GraphCutSegmenter,
    MembraneCleaner,
    PixelClassifier,
    PixelFeatures,
    SuperSlicingTransformer,
)
from skexpert._core.lazy import block_planning
from skexpert.datasets import make_sections
from skexpert.model_selection import split_stack

STACK, LABELS = make_sections(12, (64, 64), random_state=0)
STAGE = PixelClassifier(LinearDiscriminantAnalysis(), PixelFeatures("gaussian", 1), random_state=0)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def model():
    cascade = AutoContextSegmenter(STAGE, 2, neighbors="dis", cv=None, random_state=0)
    return GraphCutSegmenter(cascade, smoothness=0.2, block_shape=(4, 64, 64)).fit(
        [STACK], [LABELS]
    )


@pytest.mark.parametrize("storage", ["zarr", "h5py", "persisted"])
def test_prediction_on_workers_matches_local_prediction(
    client, model, storage, tmp_path, monkeypatch
):
    monkeypatch.setattr(block_planning, "_MAX_BLOCK_PIXELS", 1)
    monkeypatch.setattr(block_planning, "_MAX_COST_OVERHEAD", 10)
    with h5py.File(tmp_path / "stack.h5", "w") as file:
        file["stack"] = STACK
    with h5py.File(tmp_path / "stack.h5") as file:
        lazy_stack = {
            "zarr": lambda: zarr.create_array(tmp_path / "stack.zarr", data=STACK),
            "h5py": lambda: file["stack"],
            "persisted": lambda: (da.from_array(STACK, (2, 32, 64)) + 0).persist(),
        }[storage]()
        (result,) = model.predict([lazy_stack])
        assert result.npartitions > 1
        with get_task_stream() as tasks:
            assert_array_equal(result.compute(), model.predict([STACK])[0])
    assert len(tasks.data) >= result.npartitions


@pytest.mark.parametrize("transformer", [SuperSlicingTransformer(2), MembraneCleaner()], ids=repr)
def test_transformers_run_on_workers(client, transformer):
    (result,) = transformer.fit_transform([da.from_array(STACK / 255, 8)])
    assert_allclose(result.data.compute(), transformer.transform([STACK / 255])[0], atol=1e-6)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_grid_search_with_dask_backend_matches_serial_search(client, is_lazy, tmp_path):
    search = GridSearchCV(STAGE, {"features__scales": [1, 8]}, cv=2, n_jobs=1, error_score="raise")
    expected = search.fit(*split_stack(STACK, LABELS, 2)).cv_results_["mean_test_score"]
    arrays = [
        zarr.create_array(tmp_path / name, data=array) if is_lazy else array
        for name, array in (("X", STACK), ("y", LABELS))
    ]
    with joblib.parallel_config(backend="dask"):
        search.set_params(n_jobs=-1).fit(*split_stack(*arrays, 2))
    assert_allclose(search.cv_results_["mean_test_score"], expected)
