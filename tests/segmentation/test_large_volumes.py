"""Dask, Zarr and h5py arrays stay lazy, and give the same results as NumPy arrays."""

import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from support.chunked_arrays import ReadCountingArray, make_repeating_array

from skexpert import (
    AutoContextSegmenter,
    ConvolutionalSegmenter,
    GraphCutSegmenter,
    Image,
    MembraneCleaner,
    NeighborSectionFeatures,
    PixelClassifier,
    PixelFeatures,
    SuperSlicingTransformer,
)
from skexpert._core import label_scan
from skexpert._core.labels import SparseLabels
from skexpert._core.lazy.dask_arrays import unwrap_dask
from skexpert.datasets import make_sections
from skexpert.metrics import best_f1_scorer, macro_f1_scorer
from skexpert.model_selection import split_stack
from skexpert.segmentation import _labels, graph_cut, is_scribbled, label_cells
from skexpert.segmentation._graph_cut import _image_terms
from skexpert.segmentation._scribbles import _iter_pairs, _iter_sparse_pairs

STACK, LABELS = make_sections(8, (64, 72), random_state=0)


def make_linear_classifier(features=None, **options):
    return PixelClassifier(LinearDiscriminantAnalysis(), features, random_state=0, **options)


def make_filter_bank():
    return PixelFeatures(["gaussian", "sobel"], (1, 2), per_section=True)


MODELS = {
    "convolutional": ConvolutionalSegmenter(patch_size=13, effort=0.1, random_state=0),
    "neighbors": AutoContextSegmenter(
        make_linear_classifier(make_filter_bank()), 2, neighbors="dis", random_state=0
    ),
    "pipeline": make_pipeline(
        NeighborSectionFeatures(make_filter_bank()), make_linear_classifier()
    ),
    "superslicing": make_pipeline(
        SuperSlicingTransformer(2, output="channels"), make_filter_bank(), make_linear_classifier()
    ),
    "graph_cut": make_pipeline(
        make_filter_bank(), GraphCutSegmenter(make_linear_classifier(), smoothness=0.3, flux=0.1)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_lazy_fit_and_predict_match_in_memory_results(name):
    model = clone(MODELS[name]).fit([STACK], [LABELS])
    lazy = [zarr.array(array, chunks=(3, 20, 30)) for array in (STACK, LABELS)]
    lazy_model = clone(MODELS[name]).fit(lazy[:1], lazy[1:])
    with config_context(working_memory=1.5):
        (labels,) = lazy_model.predict(lazy[:1])
        (probabilities,) = lazy_model.predict_proba(lazy[:1])
    assert isinstance(getattr(labels, "data", labels), da.Array)  # Pipelines return Images.
    assert_array_equal(labels.compute(), model.predict([STACK])[0], strict=True)
    assert_allclose(probabilities.compute(), model.predict_proba([STACK])[0], atol=1e-5)


def test_predict_returns_one_dask_array_for_stacked_samples(tmp_path):
    model = make_linear_classifier(make_filter_bank()).fit(STACK, LABELS)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["X"] = STACK.astype(">f4")
        file["y"] = LABELS
        result = clone(model).fit(file["X"], file["y"]).predict(file["X"])
        assert isinstance(result, da.Array)
        assert_array_equal(result.compute(), model.predict(STACK), strict=True)
        assert model.score(file["X"], file["y"]) == model.score(STACK, LABELS)


def test_membrane_cleaner_preserves_laziness_and_spacing():
    model = make_linear_classifier(make_filter_bank()).fit([STACK], [LABELS])
    cleaner = MembraneCleaner(min_area=5)
    lazy = Image(da.from_array(STACK, (2, 32, 32)), (50, 4, 4), "nm")
    (result,) = cleaner.fit_transform(model.predict_proba([lazy]))
    (expected,) = cleaner.fit_transform(model.predict_proba([lazy.replace(data=STACK)]))
    assert isinstance(result.data, da.Array)
    assert result.spacing == (50, 4, 4)
    assert_allclose(result, expected, atol=1e-5)


def test_frozen_steps_stay_lazy():
    frozen = FrozenEstimator(
        make_linear_classifier(FrozenEstimator(make_filter_bank().fit([STACK]))).fit(
            [STACK], [LABELS]
        )
    )
    chunked_array = make_repeating_array(STACK, (256, 2048, 2048), (64, 64, 64))
    (result,) = GraphCutSegmenter(frozen).fit([STACK], [LABELS]).predict([chunked_array])
    assert isinstance(result, da.Array)
    assert len(chunked_array.reads) < 1024


def test_split_stack_reads_nothing():
    chunked_array = ReadCountingArray(STACK, (1, 64, 72))
    parts = split_stack(Image(chunked_array, (50, 4, 4)), n_splits=2)
    assert not chunked_array.reads
    assert_array_equal(parts[1], STACK[4:])


def make_stack_scribbles():
    labels = np.zeros(STACK.shape, np.uint8)
    labels[2:6:3, 30:32, 20:52] = LABELS[2:6:3, 30:32, 20:52] + 1
    return labels


@pytest.mark.parametrize("name", ["convolutional", "neighbors"])
def test_sparse_and_dense_labels_fit_identical_models(name, monkeypatch):
    model = clone(MODELS[name])
    model.set_params(**{key: 0 for key in model.get_params() if key.endswith("unlabeled")})
    expected = model.fit([STACK], [make_stack_scribbles()]).predict_proba([STACK])
    monkeypatch.setattr(label_scan, "_MAX_LOADED", 100)
    for labels in (make_stack_scribbles(), ReadCountingArray(make_stack_scribbles(), (3, 7, 9))):
        assert_array_equal(model.fit([STACK], [labels]).predict_proba([STACK]), expected)


@pytest.mark.parametrize("seed", range(8))
def test_sparse_label_statistics_match_dense_statistics(seed):
    rng = np.random.default_rng(seed)
    dense = rng.integers(1, 3, rng.integers(1, 9, 2 + seed % 2)).astype(np.uint8)
    dense[rng.random(dense.shape) < rng.random()] = 0
    (sparse,) = label_scan._load_sparse_labels([dense], 0)
    assert_array_equal(sparse, dense, strict=True)
    assert list(_iter_sparse_pairs(sparse)) == list(_iter_pairs(dense, 0))
    assert _labels.find_labeled_region(sparse, 0) == _labels.find_labeled_region(dense, 0)
    folds = [_labels.split_labels([y], np.uint8([1, 2]), 0, 2) for y in (sparse, dense)]
    assert_array_equal(*folds)


def test_label_subsampling_is_unbiased_and_keeps_rare_class(monkeypatch):
    monkeypatch.setattr(label_scan, "_MAX_LOADED", 100)
    monkeypatch.setattr(label_scan, "_MAX_KEPT", 40_000)
    dense = np.zeros((100, 100, 100), np.int16)
    dense[75:] = 1
    dense[50, 50, :2] = 9
    (subsampled,) = label_scan.load_labels([ReadCountingArray(dense, (10, 50, 50))], -1)
    assert isinstance(subsampled, SparseLabels)
    assert 20_000 < len(subsampled.values) <= 40_000
    assert_array_equal(subsampled.values, dense.flat[subsampled.indices])
    assert np.mean(subsampled.values == 1) == pytest.approx(0.25, abs=0.02)
    assert np.sum(subsampled.values == 9) == 2
    assert not is_scribbled([subsampled], -1)


def test_fit_with_64_bit_indices_reads_bounded_chunk_count():
    shape = (1024, 64 * 64, 72 * 64)
    labeled_chunks = [(0, 0, 0), (100, 17, 40), (127, 63, 63)]
    chunked_array = make_repeating_array(STACK, shape, STACK.shape)
    points = np.concatenate(
        [np.argwhere(make_stack_scribbles()) + np.multiply(c, STACK.shape) for c in labeled_chunks]
    )
    values = np.tile(make_stack_scribbles()[make_stack_scribbles() > 0], len(labeled_chunks))
    labels = SparseLabels(shape, np.ravel_multi_index(points.T, shape), values, 0)
    assert labels.indices[-1] > 2**32
    model = clone(MODELS["convolutional"]).set_params(unlabeled=0, spacing=(50, 4, 4), effort=1)
    model.fit([chunked_array], [labels])
    distant_reads = [
        c
        for c in chunked_array.reads
        if np.abs(np.subtract(labeled_chunks, c)).max(axis=1).min() > 1
    ]
    assert len(distant_reads) <= 8 * 64
    corner = model.predict([chunked_array])[0][-8:, -64:, -72:].compute()
    assert np.mean(corner == LABELS + 1) > 0.8


@pytest.mark.parametrize(
    "scorer", [macro_f1_scorer, best_f1_scorer], ids=["labels", "probabilities"]
)
def test_scorer_reads_only_around_sparse_labels(scorer, monkeypatch):
    monkeypatch.setattr(label_scan, "_MAX_LOADED", 100)
    model = make_linear_classifier(make_filter_bank(), unlabeled=0, normalize=(0, 255)).fit(
        [STACK], [make_stack_scribbles()]
    )
    image = ReadCountingArray(STACK, (1, 8, 72))
    labels = [zarr.array(make_stack_scribbles()), zarr.array(0 * LABELS)]
    assert scorer(model, [image, STACK], labels) == scorer(model, [STACK], [make_stack_scribbles()])
    assert {(z in range(2, 6), y in range(2, 6)) for z, y, _ in image.reads} == {(True, True)}


def test_invalid_values_in_lazy_arrays_raise():
    with pytest.raises(ValueError, match=r"y\[0\] holds fractions"):
        make_linear_classifier().fit([STACK], [da.from_array(LABELS / 2)])
    image_with_nan = da.from_array(np.where(LABELS, np.nan, STACK))
    with pytest.raises(ValueError, match="NaN"):
        make_linear_classifier(normalize=None).fit([STACK], [LABELS]).predict([image_with_nan])[
            0
        ].compute()


@pytest.mark.parametrize("is_subsampled", [False, True])
def test_blockwise_lazy_graph_cut_matches_in_memory_result(is_subsampled, monkeypatch):
    monkeypatch.setattr(_image_terms, "_MAX_UNSAMPLED_PIXELS", 100 if is_subsampled else 2**24)
    monkeypatch.setitem(_image_terms._SAMPLE_REGION_SHAPES, 2, (32, 32))
    (image,), (mask,) = make_sections(1, (256, 256), random_state=0)
    probabilities = make_linear_classifier().fit([image], [mask]).predict_proba([image])[0]
    parameters = {"smoothness": 1, "flux": 0.1, "overlap": 16}
    with config_context(working_memory=1):
        lazy = graph_cut(da.from_array(probabilities, 64), zarr.array(image), **parameters)
    assert unwrap_dask(lazy).array.array.chunk_shape < (256, 256)
    assert np.mean(lazy.compute() != graph_cut(probabilities, image, **parameters)) < 1e-3


def test_fit_cache_is_invalidated_by_changed_file(tmp_path):
    X = [zarr.array(STACK)]
    y = [zarr.create_array(tmp_path / "y.zarr", data=LABELS)]
    model = GraphCutSegmenter(make_linear_classifier(), memory=tmp_path / "cache")
    assert model.fit(X, y).classes_.tolist() == [0, 1]
    y[0][...] = 2 * LABELS
    assert model.fit(X, y).classes_.tolist() == [0, 2]


def test_cell_ids_do_not_overflow_16_bits():
    membranes = np.ones((2, 400, 400), np.float32)
    membranes[:, ::2, ::2] = 0
    cells = label_cells(membranes, min_size=1, mode="sections", keep_membranes=True)
    assert_array_equal(np.unique(cells), np.arange(80_001))
