import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

from skexpert.sections import _sift_flow
from skexpert.sections._sift_flow import compute_sift_flow
from skexpert.sections._sift_flow_kernels import compute_matching_costs


def make_texture(*shape, seed=0):
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return (0.5 + smooth / (6 * smooth.std() or 1)).astype(np.float32)


def test_matching_costs_match_numpy():
    rng = np.random.default_rng(0)
    fixed, moving = rng.integers(0, 256, (2, 6, 7, 128), dtype=np.uint8)
    base_flow = rng.integers(-2, 3, (6, 7, 2), dtype=np.intc)
    costs = np.zeros((6, 7, 2, 3, 8), np.uint16)
    compute_matching_costs(fixed[2:], 2, moving, base_flow[2:], 11000, 3, costs[2:])
    for y, x, i, j in itertools.product(range(2, 6), range(7), range(3), range(3)):
        dy, dx = base_flow[y, x] + (i - 1, j - 1)
        inside = 0 <= y + dy < 6 and 0 <= x + dx < 7
        distance = abs(fixed[y, x].astype(int) - moving[y + dy, x + dx]).sum() if inside else 11000
        expected = min(distance, 11000) + 3 * (abs(dy) + abs(dx))
        assert costs[y, x, 0, j, i] == costs[y, x, 1, i, j] == expected


def run_reference_belief_propagation(costs, base_flow, n_iterations, penalty):
    """Min-sum belief propagation with every message stored; costs are (h, w, dy, dx)."""
    height, width, n, _ = costs.shape
    values = base_flow[..., None] + np.arange(n) - n // 2
    messages = np.zeros((height, width, 2, 2, 2, n))  # axis, direction, layer, label
    for axis in (1, 0) * n_iterations:
        total = messages.sum((2, 3))
        coupling = [(costs + total[:, :, 1, None]).min(3), (costs + total[:, :, 0, :, None]).min(2)]
        unary = np.stack(coupling, 2) + messages[:, :, 1 - axis].sum(2)
        for backward in (0, 1):
            for p in list(np.ndindex(height, width))[:: -1 if backward else 1]:
                q = tuple(np.add(p, np.eye(2, dtype=int)[axis] * (-1 if backward else 1)))
                if 0 <= q[axis] < costs.shape[axis]:
                    pairs = penalty(values[p][:, :, None] - values[q][:, None])
                    belief = unary[p] + messages[p][axis, backward]
                    messages[q][axis, backward] = (belief[..., None] + pairs).min(1)
    total = messages.sum((2, 3))
    beliefs = costs + total[:, :, 0, :, None] + total[:, :, 1, None]
    best = beliefs.reshape(height, width, -1).argmin(-1)
    return base_flow + np.stack(np.divmod(best, n), -1) - n // 2


@pytest.mark.parametrize(("shape", "n"), [((9, 11), 5), ((1, 6), 3), ((5, 1), 5), ((4, 3), 23)])
@pytest.mark.parametrize("n_threads", [1, 3])
def test_belief_propagation_matches_numpy(shape, n, n_threads):
    rng = np.random.default_rng(0)
    table = rng.integers(0, 6000, (*shape, n, n))
    base_flow = rng.integers(-2, 3, (*shape, 2), dtype=np.intc)
    base_flow[0, 0] = 40  # beyond the penalty's truncation
    costs = np.zeros((*shape, 2, n, n + -n % 8), np.uint16)
    costs[:, :, 0, :, :n] = table.swapaxes(2, 3)
    costs[:, :, 1, :, :n] = table
    expected = run_reference_belief_propagation(
        table,
        base_flow,
        2,
        lambda d: np.minimum(_sift_flow._ALPHA * abs(d), _sift_flow._MAX_PENALTY),
    )
    _sift_flow._run_belief_propagation(costs, base_flow, 2, n_threads)
    assert_array_equal(base_flow, expected)


@pytest.mark.parametrize(("dy", "dx"), [(0, 0), (25, -3), (-18, 25)])
def test_sift_flow_recovers_shift_despite_contrast_change(dy, dx):
    scene = make_texture(200, 210)
    fixed = scene[30:170, 30:181]
    moving = scene[30 - dy :, 30 - dx :][:140, :151]
    flow = compute_sift_flow(fixed, 0.7 * moving + 0.1)
    assert flow.dtype == np.float32
    assert (flow[35:-35, 35:-35] == (dy, dx)).all()


def test_sift_flow_recovers_deformation_with_any_thread_count():
    moving = make_texture(120, 130)
    y, x = np.indices(moving.shape)
    truth = np.array([5 * np.sin(x / 25), 4 * np.cos(y / 30)])
    fixed = ndimage.map_coordinates(moving, np.add(truth, (y, x)), mode="reflect")
    flow = compute_sift_flow(fixed, moving)
    assert np.abs(np.moveaxis(flow, -1, 0) - truth)[:, 12:-12, 12:-12].mean() < 0.5
    assert_array_equal(compute_sift_flow(fixed, moving, 3), flow)


@pytest.mark.parametrize("defect_index", [0, 1])
def test_sift_flow_is_unaffected_outside_defect(defect_index):
    scene = make_texture(170, 170)
    pair = [scene[10:, 10:].copy(), scene[4:164, 2:162].copy()]
    pair[defect_index][60:100, 60:100] = 0.5
    errors = np.abs(compute_sift_flow(*pair) - (6, 8)).max(-1)[:-20, :-20]
    errors[40:115, 40:115] = 0
    assert (errors > 1).mean() < 0.01


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (300, 2), (12, 100), (23, 23)])
def test_sift_flow_handles_tiny_narrow_and_constant_sections(shape):
    image = make_texture(*shape)
    blank = np.full(shape, 0.5, np.float32)
    for pair in [(image, image), (blank, blank), (image, blank)]:
        assert_array_equal(compute_sift_flow(*pair, 2), np.zeros((*shape, 2)))
    assert np.abs(compute_sift_flow(blank, image)).max() < max(shape)


def test_sift_flow_rejects_different_shapes():
    with pytest.raises(ValueError, match="one shape"):
        compute_sift_flow(make_texture(8, 9), make_texture(9, 8))
