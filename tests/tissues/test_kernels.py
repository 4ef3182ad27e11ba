"""The compiled loops against plain NumPy, SciPy and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from skexpert.tissues import _forest, _voting
from skexpert.tissues._features import (
    ASYMMETRY,
    CUBOID,
    FEATURE_DTYPE,
    MAX_VALUE,
    OFFSET,
    RANGE,
    QuantizedVolume,
    find_midplane,
    sample_features,
)
from skexpert.tissues._growth import TreeGrower
from skexpert.tissues._mixtures import compute_posteriors, fit_adapted_mixtures


def make_random_volume(shape, spacing, rng):
    """Return a QuantizedVolume of three channels, and the same numbers as (3, z, y, x)."""
    mask = rng.random((1, *shape)[-3:]) < 0.8
    dense = rng.integers(-MAX_VALUE, MAX_VALUE, (3, *mask.shape)) * mask
    volume = QuantizedVolume(mask, 3, spacing)
    volume.write_channels(0, dense[:, mask].T.astype(np.float32), np.zeros(3), np.ones(3), 2)
    return volume, dense


def round_to_index(x):
    return (np.sign(x) * np.floor(np.abs(x) + 0.5)).astype(int)


def compute_reference_response(feature, dense, point, axes, scales, plane):
    def compute_mean(channel, center, size=(0, 0, 0)):
        radii = (np.take(size, axes) * np.abs(scales) / 2).astype(int)
        region = (
            slice(max(c - r, 0), max(c + r + 1, 0)) for c, r in zip(center, radii, strict=True)
        )
        return dense[channel][tuple(region)].sum() / np.prod(2 * radii + 1)

    shift = round_to_index(feature["offset"][axes] * scales)
    if feature["kind"] == RANGE:
        n_steps = min(np.abs(shift).max(), 16)
        path = [round_to_index(shift * step / max(n_steps, 1)) for step in range(n_steps + 1)]
        return np.ptp([compute_mean(feature["channel"], point + step) for step in path])
    position = point.copy()
    if feature["kind"] == ASYMMETRY:
        position[plane[0]] = plane[1] - position[plane[0]]
    center_channel = feature["center_channel"]
    value = (
        compute_mean(center_channel, point, feature["center_size"]) if center_channel >= 0 else 0
    )
    return value - compute_mean(feature["channel"], position + shift, feature["size"])


@pytest.mark.parametrize("is_reoriented", [False, True])
@pytest.mark.parametrize(
    ("shape", "spacing"), [((7, 12, 9), (3.0, 1.0, 1.5)), ((40, 31), (0.125, 0.25))]
)
def test_features_match_reference(shape, spacing, is_reoriented):
    rng = np.random.default_rng(0)
    volume, dense = make_random_volume(shape, spacing, rng)
    features = sample_features(120, 3, 9, spacing, rng)
    assert set(features["kind"]) == {OFFSET, CUBOID, RANGE, ASYMMETRY}
    voxels = volume.get_voxels(np.linspace(0, len(volume.flat_indices) - 1, 6).astype(int))
    view = volume.make_view(rng if is_reoriented else None)
    expected = [
        [
            compute_reference_response(f, dense, p[:3], view[2], np.array(view[3]), view[4:])
            for p in voxels
        ]
        for f in features
    ]
    actual = _voting.compute_responses(view, features, voxels)
    exact = np.isin(features["kind"], [OFFSET, RANGE])
    assert_array_equal(actual[exact], np.array(expected)[exact])
    assert_allclose(actual, expected, atol=2)  # Each mean is truncated to an integer.


def test_largest_cuboid_is_exact_despite_integral_overflow():
    mask = np.ones((130, 100, 100), bool)
    volume = QuantizedVolume(mask, 1, (1, 1, 1))
    volume.write_channels(0, np.full((mask.size, 1), 1e9, np.float32), np.zeros(1), np.ones(1), 1)
    assert MAX_VALUE * mask.size > 2**32
    features = sample_features(5000, 1, 1e4, (1, 1, 1), np.random.default_rng(0))
    feature = np.array([(CUBOID, -1, 0, 0, 0, features["size"].max())], FEATURE_DTYPE)
    voxel = np.array([[88, 55, 55, 0]], np.int32)
    assert_allclose(
        _voting.compute_responses(volume.make_view(), feature, voxel), -MAX_VALUE, atol=1
    )


@pytest.mark.parametrize("axis", range(3))
def test_find_midplane_returns_plane_of_symmetry(axis):
    half = np.random.default_rng(0).random((5, 8, 9)) < 0.5
    mask = np.concatenate([np.zeros_like(half[:3]), half, half[::-1]])
    assert find_midplane(np.moveaxis(mask, 0, axis)) == (axis, 3 + 12)


def grow_tree(volume, features, y, budget=10**9, max_depth=6, min_leaf=3):
    voxels, zeros = volume.get_voxels(slice(None)), np.zeros(len(y), np.int32)
    grower = TreeGrower(
        [volume.make_view()],
        features,
        voxels,
        y.astype(np.int32),
        zeros,
        3,
        max_depth,
        min_leaf,
        60,
        1,
    )
    while not grower.grow(budget):
        pass
    return grower.get_tree()


def traverse_tree(tree, responses):
    """Return the row of the leaf that each voxel reaches, and its depth."""
    feature, threshold, child, _ = tree
    results = []
    for values in responses.T:
        node = depth = 0
        while feature[node] >= 0:
            node, depth = child[node] + (values[feature[node]] > threshold[node]), depth + 1
        results.append((child[node], depth))
    return np.array(results).T


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(1)
    volume, dense = make_random_volume((9, 11, 12), (2, 1, 1), rng)
    y = np.digitize(
        dense[0][volume.mask] + rng.normal(0, 800, len(volume.flat_indices)), [-900, 2000]
    )
    features = sample_features(40, 3, 4, (2, 1, 1), rng)
    return (
        volume,
        features,
        y,
        _voting.compute_responses(volume.make_view(), features, volume.get_voxels(slice(None))),
    )


def test_leaves_hold_class_distribution_of_their_voxels(problem):
    volume, features, y, responses = problem
    tree = grow_tree(volume, features, y)
    leaves, depths = traverse_tree(tree, responses)
    counts = np.zeros_like(tree[3])
    np.add.at(counts, (leaves, y), 1)
    assert_allclose(tree[3], counts / counts.sum(axis=1, keepdims=True), rtol=1e-6)
    assert depths.max() == 6
    assert counts.sum(axis=1).min() >= 3
    for whole, incremental in zip(tree, grow_tree(volume, features, y, budget=1), strict=True):
        assert_array_equal(whole, incremental)


def test_split_gain_is_near_exhaustive_optimum(problem):
    volume, features, y, responses = problem

    def compute_entropy(above):
        children = [np.bincount(y[mask], minlength=3) for mask in (above, ~above)]
        return sum(counts.sum() * stats.entropy(counts) for counts in children if counts.any())

    feature, threshold, *_ = grow_tree(volume, features, y, max_depth=1)
    best = min(
        compute_entropy(row > t) for row in responses for t in np.quantile(row, np.r_[1:10] / 10)
    )
    before = compute_entropy(np.ones(len(y), bool))
    assert before - compute_entropy(responses[feature[0]] > threshold[0]) > 0.9 * (before - best)


@pytest.mark.parametrize("n_threads", [1, 3])
def test_votes_match_reference_traversal_with_early_exit(problem, n_threads, monkeypatch):
    volume, features, y, responses = problem
    trees = [grow_tree(volume, features, y, max_depth=depth) for depth in range(2, 12)]
    means = np.cumsum([tree[3][traverse_tree(tree, responses)[0]] for tree in trees], axis=0)
    means /= means.sum(axis=-1, keepdims=True)
    expected = means[-1].copy()
    for early in (means[7], means[2]):
        expected[early.max(axis=1) >= 0.97] = early[early.max(axis=1) >= 0.97]
    assert (expected != means[-1]).any()
    monkeypatch.setattr(_forest, "_BATCH_VOXEL_COUNT", 100)
    actual = _forest.compute_votes({"features": features, "trees": trees}, volume, n_threads)
    assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("n_channels", [1, 5])
def test_posteriors_match_scipy(n_channels):
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(5, n_channels, n_channels))
    covariances = roots @ roots.transpose(0, 2, 1) + np.eye(n_channels)
    mixtures = {
        "mean": rng.normal(0, 2, (5, n_channels)),
        "factor": np.linalg.inv(np.linalg.cholesky(covariances)).transpose(0, 2, 1),
        "weight": rng.dirichlet(np.ones(5)),
        "class": np.array([0, 0, 1, 2, 2]),
    }
    pixels = rng.normal(0, 4, (131, n_channels)).astype(np.float32)
    parts = zip(mixtures["mean"], covariances, mixtures["weight"], strict=True)
    logs = [stats.multivariate_normal(m, c).logpdf(pixels) + np.log(w) for m, c, w in parts]
    expected = special.softmax(logs, axis=0).T @ np.eye(3)[mixtures["class"]]
    assert_allclose(compute_posteriors(mixtures, pixels, 2), expected, atol=1e-5)
    extreme = np.full((2, n_channels), [[3e38], [-1e9]], np.float32)
    assert_allclose(compute_posteriors(mixtures, extreme, 1).sum(axis=1), 1, rtol=1e-6)


def test_adapted_mixtures_ignore_hot_voxel():
    rng = np.random.default_rng(0)
    y = np.arange(20_000) % 2
    rows = rng.normal(np.c_[y, -y], 0.5).astype(np.float32)
    rows[0] = 1e30
    bounds = np.full(2, -4.0), np.full(2, 4.0)
    mixtures = fit_adapted_mixtures(rows, np.eye(3)[y], np.ones(2), bounds)
    assert_allclose(mixtures["mean"][:2], [[0, 0], [1, -1]], atol=0.02)
    assert_allclose(mixtures["factor"][:2], [2 * np.eye(2)] * 2, atol=0.05)
    assert_allclose(mixtures["weight"], [0.5, 0.5, 0], atol=1e-4)
