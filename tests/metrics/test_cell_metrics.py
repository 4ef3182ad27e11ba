from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage.segmentation import watershed
from sklearn.metrics import v_measure_score

from skexpert.datasets import make_sections
from skexpert.metrics import best_threshold, split_merge_error, v_info, v_rand, warping_error
from skexpert.metrics._cells import thin_borders

METRICS = [v_rand, v_info, warping_error, split_merge_error]


def make_random_field(seed, shape=(13, 16)):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.random(shape), seed % 3 / 2)
    return (field.ravel().argsort().argsort() / field.size).reshape(shape)


def thin_borders_reference(borders):
    cells = ndimage.label(~borders)[0]

    def get_neighbors(y, x):
        steps = [(y - 1, x), (y, x - 1), (y, x + 1), (y + 1, x)]
        return [(v, u) for v, u in steps if 0 <= v < cells.shape[0] and 0 <= u < cells.shape[1]]

    queue = deque(
        p
        for p in np.ndindex(cells.shape)
        if borders[p] and any(cells[q] for q in get_neighbors(*p))
    )
    visited = set(queue)
    while queue:
        p = queue.popleft()
        touching = {cells[q] for q in get_neighbors(*p)} - {0}
        if len(touching) == 1:
            cells[p] = touching.pop()
            new = [q for q in get_neighbors(*p) if borders[q] and q not in visited]
            queue.extend(new)
            visited.update(new)
    return cells


def compute_reference_scores(truth, cells):
    a, b = ndimage.label(~truth)[0][~truth], cells[~truth]
    b = np.where(b == 0, -np.arange(1, len(b) + 1), b)
    joint = np.unique(np.stack([a, b]), axis=1, return_counts=True)[1]
    squares = sum((np.unique(v, return_counts=True)[1] ** 2).sum() for v in (a, b))
    return 2 * (joint**2).sum() / squares, v_measure_score(a, b)


def compute_reference_warping(truth, probabilities, threshold):
    """Flip a pixel whenever that keeps the numbers of cells and membranes in the whole image."""

    def count_components(cells):
        return ndimage.label(cells)[1], ndimage.label(~cells, np.ones((3, 3)))[1]

    def flip_pixel(p):
        result = cells.copy()
        result[p] ^= True
        return result

    cells, target = np.pad(~truth, 1), np.pad(probabilities <= threshold, 1)
    margin = np.pad(np.abs(probabilities - threshold), 1)
    mismatches = sorted(
        map(tuple, np.argwhere(cells != target)), key=lambda p: (-margin[p], p[::-1])
    )
    before = count_components(cells)
    while True:
        for p in mismatches:
            if count_components(flip_pixel(p)) == before:
                cells = flip_pixel(p)
        remaining = [p for p in mismatches if cells[p] != target[p]]
        if remaining == mismatches:
            break
        mismatches = remaining
    changes = [
        (count_components(flip_pixel(p))[0] - before[0]) * (1 if cells[p] else -1)
        for p in mismatches
    ]
    return len(mismatches) / truth.size, sum(change > 0 for change in changes) / truth.size


@pytest.mark.parametrize("seed", range(9))
def test_rand_and_info_match_reference(seed):
    truth, borders = (
        make_random_field(seed) > 0.55,
        make_random_field(seed + 100) > 0.1 * seed + 0.1,
    )
    thinned = thin_borders_reference(borders)
    assert_array_equal(thin_borders(ndimage.label(~borders)[0], borders), thinned)
    for thin, cells in ((True, thinned), (False, ndimage.label(~borders)[0])):
        actual = [metric(truth, borders, thin=thin) for metric in (v_rand, v_info)]
        assert_allclose(actual, compute_reference_scores(truth, cells), atol=1e-12)


def test_thinning_agrees_with_skimage_watershed():
    truth = make_sections(1, (96, 96), random_state=0)[1][0] == 1
    borders = ndimage.binary_dilation(np.roll(truth, 2, axis=0))
    cells = watershed(borders, ndimage.label(~borders)[0], connectivity=1, watershed_line=True)
    actual = v_rand(truth, borders), v_info(truth, borders)
    assert_allclose(actual, compute_reference_scores(truth, cells), atol=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_warping_matches_reference(seed, monkeypatch):
    monkeypatch.setattr("skexpert.metrics._warping._BATCH_PIXEL_COUNT", 17)
    truth, p = make_random_field(seed) > 0.6, make_random_field(seed + 100)
    actual = [metric(truth, p, threshold=0.6) for metric in (warping_error, split_merge_error)]
    assert_allclose(actual, compute_reference_warping(truth, p, 0.6))
    actual = [metric(truth, p > 0.6) for metric in (warping_error, split_merge_error)]
    assert_allclose(actual, compute_reference_warping(truth, 1.0 * (p > 0.6), 0.5))


def test_best_threshold_excludes_all_membrane_prediction():
    truth, p = make_random_field(1) > 0.6, 0.01 + 0.98 * make_random_field(2)
    assert split_merge_error(truth, p, threshold=0) == 0
    for metric in (warping_error, split_merge_error):
        expected = min((metric(truth, p, threshold=k / 10), k / 10) for k in range(1, 10))
        assert best_threshold(metric, truth, p) == expected


def test_warping_ignores_shifts_and_counts_splits():
    truth = np.zeros((10, 20), np.uint8)
    truth[:, 8] = 1
    predicted = np.roll(truth, 1, axis=1) | np.roll(truth, 2, axis=1)
    assert warping_error(truth, predicted) == 0
    predicted[5, 3] = 1
    assert (warping_error(truth, predicted), split_merge_error(truth, predicted)) == (1 / 200, 0)
    gap = truth.copy()
    gap[4:6, 8] = 0
    assert split_merge_error(truth, gap) == 2 / 200
    assert split_merge_error(gap, truth) == 1 / 200


@pytest.mark.parametrize("metric", METRICS)
def test_cell_metrics_ignore_container_encoding_and_threads(metric):
    truth = np.stack([make_random_field(s) > 0.6 for s in range(4)])
    predicted = np.stack([make_random_field(s) > 0.6 for s in range(4, 8)])
    expected = np.mean([metric(t, p) for t, p in zip(truth, predicted, strict=True)])
    assert_allclose(metric(truth, predicted, n_jobs=2), expected)
    assert_allclose(metric([truth[:3], truth[3]], [predicted[:3], predicted[3]]), expected)
    assert_allclose(metric(255 * ~truth, 255 * ~predicted, pos_label=0, n_jobs=1), expected)
    assert_allclose(metric(np.asfortranarray(truth), np.asfortranarray(predicted)), expected)
    assert metric(truth, truth) == pytest.approx(1 if metric in (v_rand, v_info) else 0)


@pytest.mark.parametrize("metric", METRICS)
def test_cell_metrics_treat_unlabeled_pixels_as_outside(metric):
    truth, predicted = (make_random_field(1) > 0.6).astype(int), make_random_field(2) > 0.6
    expected = metric(truth[:, :9], predicted[:, :9])
    truth[:, 9:] = -1
    assert_allclose(metric([truth, np.full_like(truth, -1)], [predicted] * 2), expected)


@pytest.mark.parametrize("metric", METRICS)
def test_cell_metrics_require_pos_label_for_several_classes(metric):
    truth, predicted = (
        (3 * make_random_field(1)).astype(int),
        (3 * make_random_field(2)).astype(int),
    )
    assert metric(truth, predicted, pos_label=1) == metric(truth == 1, predicted == 1)
    with pytest.raises(ValueError, match="set pos_label"):
        metric(truth, predicted)
