"""The search and EM, on regions sampled from known distributions."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

from skexpert.detection._constellation import _model as module
from skexpert.detection._constellation._model import Constellation, Matcher, run_em
from skexpert.detection._constellation._regions import Clutter, EncodedRegions, expand_quadratic

CLUTTER = Clutter(*[None] * 5, mean_count=20.0, density=0.02)


def make_regions(locations, appearances, n=None):
    clutter = norm.logpdf(appearances).sum(axis=-1).astype(np.float32)
    clutter[:, appearances.shape[1] if n is None else n :] = np.inf
    return EncodedRegions(locations, expand_quadratic(appearances.astype(np.float32)), clutter)


def convert_to_frame(location, origin):
    return np.append((location[:2] - origin[:2]) / np.exp(origin[2]), location[2] - origin[2])


def make_random_model(n_parts, rng, spread):
    layout = rng.normal(0, [2, 2, 0.2], (n_parts, 3))
    factors = rng.normal(0, spread / np.sqrt(n_parts), (n_parts, 3 * n_parts, 4 * n_parts))
    model = Constellation(
        rng.normal(size=(n_parts, 2)),
        rng.uniform(0.3, 1, (n_parts, 2)),
        rng.normal(size=n_parts),
        np.array(
            [[convert_to_frame(location, origin) for location in layout] for origin in layout]
        ),
        factors @ factors.swapaxes(1, 2),
        rng.dirichlet(np.ones(2**n_parts)),
    )
    return model, layout


def score_all_hypotheses(model, locations, appearances, gate):
    """Score every hypothesis from the densities' definitions."""
    n_parts, scores = len(model.shape_means), {}
    part_log_densities = norm.logpdf(
        appearances[:, None], model.appearance_means, np.sqrt(model.appearance_variances)
    )
    gains = (part_log_densities - norm.logpdf(appearances[:, None])).sum(
        axis=-1
    ) / 2 - model.log_normalizers
    for regions in itertools.product(range(-1, len(locations)), repeat=n_parts):
        seen = [p for p in range(n_parts) if regions[p] >= 0]
        if len({regions[p] for p in seen}) < len(seen):
            continue
        score = np.log(model.occlusion[sum(2**p for p in seen)])
        score += sum(gains[regions[p], p] for p in seen) - bool(seen) * np.log(CLUTTER.mean_count)
        if len(seen) > 1:
            landmark, *rest = seen
            shape = np.array(
                [
                    convert_to_frame(locations[regions[p]], locations[regions[landmark]])
                    for p in rest
                ]
            )
            deviations = shape - model.shape_means[landmark, rest]
            blocks = model.shape_covariances[landmark].reshape(n_parts, 3, n_parts, 3)
            pairs = zip(rest, deviations, strict=True)
            if max(d @ np.linalg.solve(blocks[p, :, p], d) for p, d in pairs) > gate:
                continue
            covariance = blocks[rest][:, :, rest].reshape(deviations.size, -1)
            score += multivariate_normal.logpdf(deviations.ravel(), cov=covariance)
            score -= np.log(CLUTTER.density / np.exp(shape[:, 2]) ** 2).sum()
        scores[regions] = score
    return scores


@pytest.mark.parametrize("gate", [module.MAX_SQUARED_MAHALANOBIS, np.inf])
@pytest.mark.parametrize(
    ("n_parts", "n_regions", "spread"),
    [(1, 4, 1), (2, 0, 1), (2, 9, 1), (3, 2, 0.3), (3, 7, 0.2), (3, 7, 2), (4, 5, 0.4), (5, 4, 1)],
)
def test_search_equals_brute_force(n_parts, n_regions, spread, gate, monkeypatch):
    monkeypatch.setattr(module, "MAX_SQUARED_MAHALANOBIS", gate)
    rng = np.random.default_rng([n_parts, n_regions])
    model, layout = make_random_model(n_parts, rng, spread)
    near = rng.permutation(n_regions + 2) % n_parts
    locations = layout[near] + rng.normal(0, 0.2, (len(near), 3))
    appearances = rng.normal(model.appearance_means[near])
    regions, matcher = (
        make_regions(locations[None], appearances[None], n_regions),
        Matcher(model, CLUTTER),
    )
    expected = score_all_hypotheses(model, locations[:n_regions], appearances[:n_regions], gate)
    ranked = sorted(expected, key=expected.get, reverse=True)

    for n_kept, margin in [(1000, np.inf), (1, np.inf), (7, np.inf), (1000, 3.0)]:
        (scores,), (found,) = matcher.find_hypotheses(regions, n_kept, margin)
        best = [h for h in ranked[:n_kept] if expected[h] > expected[ranked[0]] - margin]
        order = np.argsort(-scores)[: len(best)]
        assert_array_equal(found[order], best)
        assert_allclose(scores[order], [expected[h] for h in best], atol=1e-4, rtol=1e-6)
        assert margin < np.inf or np.isfinite(scores).sum() == len(best)
    total = logsumexp(list(expected.values()))
    assert matcher.find_hypotheses(regions).log_ratios[0] == pytest.approx(total, abs=0.01)


def test_ratio_is_invariant_to_translation_scale_and_order():
    rng = np.random.default_rng(0)
    model, layout = make_random_model(6, rng, 0.3)
    locations = np.concatenate([layout, rng.normal(0, [9, 9, 0.5], (90, 3))])
    appearances = np.concatenate([model.appearance_means, rng.normal(size=(90, 2))])
    moved, order = locations * [3.7, 3.7, 1] + [40, -11, np.log(3.7)], rng.permutation(96)
    regions = make_regions(
        np.array([locations, moved[order]]), np.array([appearances, appearances[order]])
    )
    first, second = Matcher(model, CLUTTER).find_hypotheses(regions).log_ratios
    assert first > 0
    assert second == pytest.approx(first)


def test_ratio_averages_one_over_clutter():
    """That holds for a likelihood ratio, and so tests the Poisson and Jacobian terms."""
    rng = np.random.default_rng(0)
    n_images, n_regions, image_size, span = 3000, 32, 60.0, 2.5
    # Radii from 1 to exp(span) with density 1 / radius ** 2 in log radius.
    sizes = -np.log(rng.uniform(np.exp(-2 * span), 1, (n_images, n_regions, 1))) / 2
    locations = np.concatenate(
        [rng.uniform(0, image_size, (n_images, n_regions, 2)), sizes], axis=-1
    )
    clutter = CLUTTER._replace(mean_count=n_regions, density=2 * n_regions / image_size**2)
    means = np.array([[[0, 0, 0], [0.5, 0, 0.4]], [[0, 0, 0]] * 2], float)
    covariances = np.array([np.diag([1, 1, 0.01] * 2)] * 2)
    occlusion = np.array([0.05, 0.05, 0.05, 0.85])
    model = Constellation(
        np.zeros((2, 1)), np.ones((2, 1)), np.zeros(2), means, covariances, occlusion
    )
    regions = make_regions(locations, np.zeros((n_images, n_regions, 1)))
    ratios = np.exp(Matcher(model, clutter).find_hypotheses(regions, 128, np.inf).log_ratios)
    assert ratios.mean() == pytest.approx(1, abs=0.15)


def test_search_of_identical_regions_ends():
    model, _ = make_random_model(10, np.random.default_rng(0), 3)
    model = model._replace(log_normalizers=np.full(10, -30.0))
    found = Matcher(model, CLUTTER).find_hypotheses(
        make_regions(np.zeros((1, 40, 3)), np.zeros((1, 40, 2)))
    )
    assert (found.regions[0, found.scores[0].argmax()] >= 0).all()


def test_em_recovers_shape_appearance_and_occlusion():
    rng = np.random.default_rng(0)
    n, visibility = 300, np.array([0.9, 0.6, 0.95])
    layout = np.array([[0, 0, 0], [4, 1, 0.3], [-1, 5, -0.3]])
    appearance = 5 * np.eye(3, 4)
    locations, appearances = (
        rng.normal(0, [30, 30, 0.5], (2 * n, 15, 3)),
        rng.normal(size=(2 * n, 15, 4)),
    )
    for i in range(n):
        scale, seen = np.exp(rng.normal(0, 0.3)), np.flatnonzero(rng.uniform(size=3) < visibility)
        pose = rng.normal(layout, 0.1) * [scale, scale, 1] + [*rng.normal(0, 9, 2), np.log(scale)]
        locations[i, seen], appearances[i, seen] = pose[seen], rng.normal(appearance, 0.7)[seen]
    regions, noisy_layout = (
        make_regions(locations, appearances),
        rng.normal(layout, [0.4, 0.4, 0.1]),
    )
    start = Constellation(
        0.5 * appearance,
        np.ones((3, 4)),
        np.zeros(3),
        np.array(
            [
                [convert_to_frame(location, origin) for location in noisy_layout]
                for origin in noisy_layout
            ]
        ),
        np.array([np.eye(9)] * 3),
        np.full(8, 1 / 8),
    )
    clutter = CLUTTER._replace(mean_count=15, density=0.003)
    model, n_iter = run_em(start, regions[:n], regions[n:], clutter, 50, 1e-3)
    assert 2 < n_iter < 50
    assert_allclose(model.appearance_means, appearance, atol=0.25)
    assert_allclose(model.appearance_variances, 0.49, atol=0.2)
    expected = [[convert_to_frame(location, origin) for location in layout] for origin in layout]
    assert_allclose(model.shape_means, expected, atol=0.15)
    assert_allclose(
        model.occlusion @ module.enumerate_visibility_patterns(3), visibility, atol=0.06
    )

    seen = layout * [2, 2, 1] + [10, 20, np.log(2)]
    for hidden in range(3):
        visible = np.arange(3) != hidden
        assert_allclose(
            model.impute_occluded_parts(seen * visible[:, None], visible), seen, atol=0.3
        )
