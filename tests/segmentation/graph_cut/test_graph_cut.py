import itertools
import re
import subprocess
from pathlib import Path

import maxflow
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from sklearn import config_context

from skexpert import Image
from skexpert._core.lazy.tiling import LazyArray
from skexpert.features import line_filter_transform
from skexpert.segmentation import graph_cut
from skexpert.segmentation._graph_cut import _maxflow, _min_cut

MIN_PROBABILITY = np.finfo(np.float32).eps


def iter_neighbor_pairs(shape):
    for p in np.ndindex(shape):
        for axis in range(len(shape)):
            if p[axis] + 1 < shape[axis]:
                yield p, (*p[:axis], p[axis] + 1, *p[axis + 1 :]), axis


def compute_energies(
    labelings, proba, image=None, *, smoothness, flux=0, continuation=0, spacing=None,
    foreground=1, class_weights=1, line_length=11,
):  # fmt: skip
    """Return the energy of each labeling (last axis), pixel by pixel from the formulas."""
    shape = proba.shape[:-1]
    distance = np.ones(len(shape)) if spacing is None else np.divide(spacing, min(spacing))
    costs = -np.log(np.maximum(proba, MIN_PROBABILITY) * class_weights)
    total = sum(costs[p][labelings[p]] for p in np.ndindex(shape))
    pairs = list(iter_neighbor_pairs(shape))
    squares = np.zeros(len(pairs))
    if image is not None:
        squares = np.array([np.mean((image[p] - image[q]) ** 2) for p, q, _ in pairs])
        squares /= np.average(squares, weights=[1 / distance[axis] for _, _, axis in pairs])
    for (p, q, axis), square in zip(pairs, squares, strict=True):
        total += smoothness * np.exp(-square / 2) / distance[axis] * (labelings[p] != labelings[q])
    if not (flux or continuation):
        return total

    gray = image.reshape(*shape, -1).mean(axis=-1)
    mean = np.average(gray, weights=proba[..., foreground])
    variance = np.average((gray - mean) ** 2, weights=proba[..., foreground])
    bright = (gray - mean) / gray.std() * np.sign(mean - gray.mean())
    inside = labelings == foreground
    blurred = np.pad(ndimage.gaussian_filter(bright, 1 / distance), 1, mode="edge")
    gradient = [g[(slice(1, -1),) * len(shape)] for g in np.gradient(blurred, *distance)]
    for p in np.ndindex(shape):
        outflow = 0
        for axis, step in itertools.product(range(len(shape)), (-1, 1)):
            q = (*p[:axis], np.clip(p[axis] + step, 0, shape[axis] - 1), *p[axis + 1 :])
            outflow += step * gradient[axis][q]
        total += flux * np.where(inside[p], max(0, outflow), max(0, -outflow))
    if continuation:
        sections = bright.astype(np.float32).reshape(-1, *shape[-2:])
        lines = [line_filter_transform(s, line_length, spacing=distance[-2:]) for s in sections]
        angle = np.reshape([angle for _, angle in lines], shape)
        along = np.stack([0 * angle, np.sin(angle), np.cos(angle)][-len(shape) :], axis=-1)
        similarity = np.exp(-((gray - mean) ** 2) / (2 * variance))
        for first, second, axis in pairs:
            for p, q in ((first, second), (second, first)):
                cost = abs(along[p][axis]) * similarity[p] / distance[axis]
                total += continuation * cost * (inside[p] & ~inside[q])
    return total


def enumerate_masks(shape):
    n = np.prod(shape)
    return (np.arange(2**n) >> np.arange(n)[:, None] & 1).reshape(*shape, -1)


def make_random_probabilities(rng, shape, n_classes=2, blur=0.0, gain=1.5):
    logits = ndimage.gaussian_filter(
        rng.normal(size=(*shape, n_classes)), [blur] * len(shape) + [0]
    )
    proba = np.exp(gain * logits / logits.std())
    return proba / proba.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("shape", [(3, 4), (1, 9), (9, 1), (2, 2, 3), (3, 4, 1)])
@pytest.mark.parametrize("seed", range(8))
def test_graph_cut_matches_exhaustive_search_with_all_terms(shape, seed):
    rng = np.random.default_rng(seed)
    proba = make_random_probabilities(rng, shape, gain=0.8)
    image = rng.uniform(0, 255, (*shape, 3) if seed % 2 else shape)
    options = {
        "smoothness": rng.uniform(0.1, 1),
        "flux": rng.uniform(0.5, 3),
        "continuation": rng.uniform(0.3, 2),
        "spacing": rng.uniform(1, 3, len(shape)),
        "foreground": seed // 2 % 2,
        "class_weights": rng.uniform(1, 2, 2),
        "line_length": 3,
    }
    labels = graph_cut(proba, image, **options)
    actual = compute_energies(labels[..., None], proba, image, **options)[0]
    assert actual == pytest.approx(
        compute_energies(enumerate_masks(shape), proba, image, **options).min(), 1e-5
    )


@pytest.mark.parametrize("smoothness", [0.3, 1, 63, 65, 1e8])
@pytest.mark.parametrize("seed", range(4))
def test_potts_cut_matches_exhaustive_search_with_certain_pixels(smoothness, seed):
    p = np.random.default_rng(seed).choice([0, 0.2, 0.45, 0.5, 0.7, 1], (3, 4))
    proba = np.stack([1 - p, p], axis=-1)
    labels = graph_cut(p, smoothness=smoothness)
    minimum = compute_energies(enumerate_masks(p.shape), proba, smoothness=smoothness).min()
    assert compute_energies(labels[..., None], proba, smoothness=smoothness)[0] == pytest.approx(
        minimum
    )


@pytest.mark.parametrize("shape", [(3, 4), (2, 2, 3)])
@pytest.mark.parametrize("seed", range(8))
def test_alpha_expansion_reaches_local_minimum(shape, seed, monkeypatch):
    monkeypatch.setattr(
        "skexpert.segmentation._graph_cut._energy._TILE_PIXEL_COUNT", [2, 100][seed % 2]
    )
    rng = np.random.default_rng(seed)
    proba, image = make_random_probabilities(rng, shape, 4), rng.random(shape)
    options = {"smoothness": rng.uniform(0.4, 1.5), "class_weights": rng.uniform(1, 2, 4)}
    labels = graph_cut(proba, image, **options)[..., None]
    actual = compute_energies(labels, proba, image, **options)[0]
    for alpha in range(4):
        moves = np.where(enumerate_masks(shape), alpha, labels)
        assert compute_energies(moves, proba, image, **options).min() >= actual - 1e-4


def compute_reference_cut(excess, residual):
    graph = maxflow.GraphInt()
    nodes = graph.add_grid_nodes(excess.shape)
    graph.add_grid_tedges(nodes, np.maximum(-excess, 0), np.maximum(excess, 0))
    for axis, (forward, backward) in enumerate(residual):
        first = np.delete(nodes, -1, axis).ravel()
        second = np.delete(nodes, 0, axis).ravel()
        graph.add_edges(first, second, backward.ravel()[first], forward.ravel()[first])
    graph.maxflow()
    return graph.get_grid_segments(nodes)


@pytest.mark.parametrize("shape", [(150, 70), (9, 1100), (35, 36, 9)])
@pytest.mark.parametrize(("strength", "sweeps"), [(2, 16), (6, 16), (30, 16), (4, 0)])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_grid_graph_matches_plain_maxflow_including_ties(
    shape, strength, sweeps, dtype, monkeypatch
):
    monkeypatch.setattr(_min_cut, "_SWEEPS_PER_PASS", sweeps)
    monkeypatch.setattr(_min_cut, "_CHUNK_PIXEL_COUNT", 3000)
    monkeypatch.setattr(_min_cut, "_MIN_BATCH_NODES", 500)
    monkeypatch.setattr(_maxflow, "_MAX_NODES_WARM_START", 1000)
    rng = np.random.default_rng(strength)
    graph = _min_cut.GridGraph(shape, dtype, n_threads=2)
    field = ndimage.gaussian_filter(rng.normal(size=shape), 2)
    graph.excess[:] = np.rint(4 * field / field.std() + rng.normal(0, 3, shape))
    graph.residual[:] = rng.integers(0, strength, graph.residual.shape)
    for axis in range(len(shape)):
        graph.residual[axis].swapaxes(0, axis + 1)[-1] = 0
    expected = compute_reference_cut(graph.excess, graph.residual)
    assert_array_equal(graph.compute_min_cut(2**30), expected)


def test_child_process_gives_same_cut(monkeypatch):
    proba = make_random_probabilities(np.random.default_rng(0), (40, 40), blur=2)
    expected = graph_cut(proba, smoothness=3)
    monkeypatch.setattr(_min_cut, "_SWEEPS_PER_PASS", 0)
    monkeypatch.setattr(_maxflow, "MAX_NODES_IN_PROCESS", 1000)
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(a) or popen(*a, **k))
    assert_array_equal(graph_cut(proba, smoothness=3), expected)
    assert started


def test_interrupt_kills_child_process(monkeypatch):
    def iter_edges():
        yield np.array([0]), np.array([1]), np.array([1]), np.array([1])
        raise KeyboardInterrupt

    monkeypatch.setattr(_maxflow, "MAX_NODES_IN_PROCESS", 0)
    children, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: children.append(popen(*a, **k)) or children[-1]
    )
    with pytest.raises(KeyboardInterrupt):
        _maxflow.find_source_side(np.array([1, -1]), 1, iter_edges())
    assert children[0].wait(10) != 0


@pytest.fixture(scope="module")
def scene():
    rng = np.random.default_rng(0)
    proba = make_random_probabilities(rng, (6, 40, 50), blur=1).astype(np.float32)
    image = (200 - 100 * proba[..., 1] + rng.normal(0, 10, proba.shape[:-1])).astype(np.uint8)
    return proba, image, {"smoothness": 1, "flux": 0.3, "continuation": 0.5, "spacing": (5, 1, 1)}


def test_graph_cut_ignores_threads_tiles_dtype_and_layout(scene):
    proba, image, options = scene
    expected = graph_cut(proba, image, n_jobs=1, **options)
    assert expected.dtype == np.uint8
    assert (expected != proba.argmax(axis=-1)).any()
    other = np.asfortranarray(proba.astype(">f8")), np.asfortranarray(image.astype(">i4"))
    other[0].flags.writeable = other[1].flags.writeable = False
    with config_context(working_memory=0.3):
        assert_array_equal(graph_cut(*other, n_jobs=3, **options), expected)


@pytest.mark.parametrize("scale", [2.0**-100, -1, 2.0**100])
def test_graph_cut_ignores_image_scale_and_polarity(scene, scale):
    proba, image, options = scene
    expected = graph_cut(proba, image, **options)
    assert_array_equal(graph_cut(proba, scale * image.astype(float), **options), expected)


def test_constant_image_gives_potts_model(scene):
    proba, image, _ = scene
    flat = graph_cut(proba, np.full(image.shape, 7), smoothness=1, flux=1)
    assert_array_equal(flat, graph_cut(proba, smoothness=1))


def test_blockwise_cut_reads_small_regions_and_matches_whole_cut(scene):
    proba, image, options = scene
    sizes = []

    def read_region(region):
        sizes.append(proba[region].size)
        return proba[region]

    lazy = LazyArray(read_region, proba.shape, (0, 0, 0), bytes_per_pixel=2**16)
    blocks = graph_cut(lazy, image, block_shape=(6, 10, 10), overlap=8, **options)
    assert max(sizes) < proba.size / 2
    whole = graph_cut(proba, image, **options)
    assert np.mean(blocks != whole) < 1e-3
    assert np.mean(graph_cut(proba, image, block_shape=10, overlap=0, **options) != whole) > 1e-3


@pytest.mark.parametrize("term", ["flux", "continuation"])
@pytest.mark.parametrize("transpose", [False, True])
def test_line_terms_close_gap_in_dark_line(term, transpose):
    image, p = np.ones((21, 41)), np.full((21, 41), 0.001)
    image[10], p[10], p[10, 19:22] = 0, 0.99, 0.3
    if transpose:
        image, p = image.T, p.T
    assert_array_equal(graph_cut(p, image, smoothness=0.1), p > 0.5)
    assert_array_equal(graph_cut(p, image, smoothness=0.1, **{term: 2}), image == 0)


def test_zero_smoothness_gives_weighted_argmax():
    proba = make_random_probabilities(np.random.default_rng(0), (5, 6), 300).astype(np.float32)
    weights = np.linspace(1, 9, 300, dtype=np.float32)
    labels = graph_cut(proba, smoothness=0, class_weights=weights)
    assert_array_equal(labels, (proba * weights).argmax(axis=-1))
    assert labels.max() > 255


def test_graph_cut_uses_and_keeps_calibration(scene):
    proba, _, _ = scene
    result = graph_cut(Image(proba[..., 1], (50, 10, 10), "nm"), smoothness=1)
    assert (result.spacing, result.unit) == ((50, 10, 10), "nm")
    assert_array_equal(result.data, graph_cut(proba, smoothness=1, spacing=(5, 1, 1)))
    assert (result.data != graph_cut(proba, smoothness=1)).any()


def test_graph_cut_rejects_grid_over_memory_limit():
    proba = np.broadcast_to(np.float32(0.5), (10_000, 10_000, 10_000, 2))
    with pytest.raises(MemoryError, match=r"needs about \d+M.*block_shape") as raised:
        graph_cut(proba, smoothness=1)
    assert raised.value.required_bytes == 43 * 10**12


def test_max_memory_limits_general_solver(scene, monkeypatch):
    monkeypatch.setattr(_min_cut, "_SWEEPS_PER_PASS", 0)
    with pytest.raises(MemoryError, match="pixels that depend on one another"):
        graph_cut(scene[0], smoothness=1, max_memory=1)
    assert graph_cut(scene[0], smoothness=1, max_memory=1, block_shape=10, overlap=2).any()


UNIFORM_PROBABILITIES = np.full((4, 5, 2), 0.5)


@pytest.mark.parametrize(
    ("proba", "image", "options", "message"),
    [
        (UNIFORM_PROBABILITIES * np.nan, None, {}, "probabilities contains NaN"),
        (UNIFORM_PROBABILITIES * np.inf, None, {}, "sum to 1"),
        (np.full((4, 5, 6), 0.5), None, {}, r"np.stack\(\[1 - p, p\]"),
        (np.full((4, 5), 255), None, {}, "non-negative"),
        (np.ones((4, 5, 1)), None, {}, "two or more classes"),
        (np.ones((0, 5, 2)), None, {}, "is empty"),
        (UNIFORM_PROBABILITIES, np.ones((5, 4)), {}, r"image has shape \(5, 4\)"),
        (UNIFORM_PROBABILITIES, np.full((4, 5), np.nan), {}, "image contains NaN"),
        (UNIFORM_PROBABILITIES, None, {"flux": 1}, "need an image"),
        (np.full((4, 5, 4), 0.25), np.ones((4, 5)), {"continuation": 1}, "need two classes"),
        (UNIFORM_PROBABILITIES, None, {"smoothness": -1}, "smoothness"),
        (UNIFORM_PROBABILITIES, None, {"smoothness": np.nan}, "smoothness"),
        (
            UNIFORM_PROBABILITIES,
            None,
            {"class_weights": [1, 0]},
            "class_weights must be 2 positive",
        ),
        (UNIFORM_PROBABILITIES, None, {"block_shape": (2, 2, 2)}, "block_shape must be 2 positive"),
        (UNIFORM_PROBABILITIES, Image(np.ones((4, 5)), (1, 2)), {"spacing": (2, 1)}, "contradict"),
    ],
)
def test_graph_cut_rejects_invalid_input(proba, image, options, message):
    with pytest.raises(ValueError, match=message):
        graph_cut(proba, image, **{"smoothness": 1, **options})


def test_pymaxflow_is_imported_by_one_module():
    sources = Path(_maxflow.__file__).parents[2].rglob("*.py")
    importers = [
        s.name for s in sources if re.search(r"(import|from) maxflow", s.read_text("utf-8"))
    ]
    assert importers == ["_maxflow.py"]
