import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from skexpert.sections._energy import QuadraticEnergy


def make_random_energy(shape, n_subframes, roughness, n_threads=1):
    """Return a random energy and sections. A high ``roughness`` forces the scalar path."""
    rng = np.random.default_rng(0)
    energy = QuadraticEnergy(shape, n_subframes, n_threads)
    energy.half_flow[...] = rng.uniform(-2, 2, (*energy.half_flow.shape[:2], 1, 1))
    energy.half_flow += rng.normal(0, roughness, energy.half_flow.shape)
    energy.temporal_weights[...] = 10 ** rng.uniform(-4, -2, energy.temporal_weights.shape)
    energy.spatial_weights[...] = 10 ** rng.uniform(-4, -3, energy.spatial_weights.shape)
    energy.update_sampling_plan()
    energy.update_preconditioner()
    return energy, rng.normal(size=shape).astype(np.float32)


def sample_bilinear(frame, offsets):
    points = np.indices(frame.shape) + offsets
    return ndimage.map_coordinates(frame, points, order=1, mode="nearest")


def compute_residuals(x, energy, sections):
    """Return the residuals whose squares sum to the energy."""
    parts = [x.reshape(len(sections), -1, *x.shape[1:]).mean(axis=1) - sections]
    for t, half_flow in enumerate(energy.half_flow):
        change = sample_bilinear(x[t + 1], half_flow) - sample_bilinear(x[t], -half_flow)
        parts.append(np.sqrt(energy.temporal_weights[t]) * change)
    parts.append(np.sqrt(energy.spatial_weights[:, :-1]) * np.diff(x, axis=1))
    parts.append(np.sqrt(energy.spatial_weights[:, :, :-1]) * np.diff(x, axis=2))
    return np.concatenate([part.ravel() for part in parts])


@pytest.mark.parametrize(
    ("shape", "n_subframes", "roughness"),
    [((2, 8, 27), 2, 0.3), ((3, 4, 9), 3, 5), ((4, 1, 5), 5, 1), ((3, 5, 1), 2, 1)],
)
def test_minimize_matches_dense_solve(shape, n_subframes, roughness):
    energy, sections = make_random_energy(shape, n_subframes, roughness)
    x = np.zeros(energy.spatial_weights.shape, np.float32)
    design = [
        compute_residuals(unit.reshape(x.shape), energy, 0 * sections) for unit in np.eye(x.size)
    ]
    design = np.array(design)
    expected = np.linalg.solve(design @ design.T, -design @ compute_residuals(x, energy, sections))
    assert energy.minimize(sections, x, 1e-15, 300) < 300
    assert_allclose(x.ravel(), expected, atol=1e-3)


@pytest.mark.parametrize("roughness", [0, 0.3, 3])
def test_gradient_matches_finite_differences(roughness):
    energy, sections = make_random_energy((4, 20, 45), 3, roughness)
    energy.temporal_weights *= 100
    x, direction = np.random.default_rng(1).normal(size=(2, 12, 20, 45)).astype(np.float32)
    energy._compute_gradient(x, sections)
    forward, backward = (
        compute_residuals(x + s * direction.astype(float), energy, sections) for s in (1, -1)
    )
    expected = (forward @ forward - backward @ backward) / 4
    assert np.sum(energy._work * direction, dtype=float) == pytest.approx(expected, abs=2e-3)


def test_minimize_is_independent_of_thread_count():
    results = []
    for n_threads in (1, 3):
        energy, sections = make_random_energy((5, 20, 45), 3, 0.3, n_threads)
        results.append(np.repeat(sections, 3, axis=0))
        energy.minimize(sections, results[-1], 0, 10)
    assert_array_equal(*results)


def test_moments_match_numpy():
    energy, _ = make_random_energy((2, 14, 35), 2, 0.3)
    x = np.random.default_rng(1).normal(size=(4, 14, 35)).astype(np.float32)
    moments = np.zeros((3, 6, 4, 9), np.float32)
    energy.add_moments(x, 4, moments)
    for t, half_flow in enumerate(energy.half_flow):
        start = sample_bilinear(x[t], -half_flow)
        end = sample_bilinear(x[t + 1], half_flow)
        middle, r = (start + end) / 2, end - start
        gy, gx = (ndimage.correlate1d(middle, [-0.5, 0, 0.5], a, mode="nearest") for a in (0, 1))
        products = np.array([gy * gy, gy * gx, gx * gx, gy * r, gx * r, r * r])
        for i, j in itertools.product(range(4), range(9)):
            expected = products[:, 4 * i : 4 * i + 4, 4 * j : 4 * j + 4].mean(axis=(1, 2))
            assert_allclose(moments[t, :, i, j], expected, atol=1e-5)
