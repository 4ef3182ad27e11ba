"""The compiled loops against NumPy reference implementations and finite differences."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

from skexpert import transformations as t
from skexpert._core.learning.optimizers import AdamW
from skexpert.transformations import PatchGrid
from skexpert.trees import KernelSpace, PatchReader, _preconditioner, _pyramid
from skexpert.trees._joint_training import JointTrainer
from skexpert.trees._models import DecisionGraphModel, SoftGraphModel
from skexpert.trees._preconditioner import (
    build_refinement_preconditioner,
    build_split_preconditioner,
)
from skexpert.trees._routing import compute_responses
from skexpert.trees._split_search import SplitSearch
from skexpert.trees._windows import Window

DIHEDRAL_GROUP = t.Rotations(4) * t.Reflections()
# Transformations that each basis represents exactly.
CASES = [
    ((9,), None, 1, t.Shifts(1), "pixel"),
    ((5, 6), None, 2, t.Rotations(5) * t.Illumination([1, 2]), "pixel"),
    ((3, 4, 4), None, 1, t.Scales([1.5]) * t.Deformations(1, 0.5), "pixel"),
    ((13, 13), None, 1, None, "steerable"),
    ((13, 13), None, 1, t.Reflections(), "steerable"),
    ((14, 14), None, 2, DIHEDRAL_GROUP * t.Illumination([3]), "steerable"),
    ((5, 5, 5), None, 1, t.Rotations(4), "steerable"),
    ((5, 5, 5), None, 2, DIHEDRAL_GROUP, "steerable"),
    ((3, 13, 13), (2, 1, 1), 1, t.Rotations(4) * t.Reflections([0, 2]), "steerable"),
]


class KernelFixture:
    def __init__(self, shape, spacing, n_channels, transformations, basis):
        self.rng = np.random.default_rng(0)
        self.space = KernelSpace(
            PatchGrid.from_spacing(shape, spacing), n_channels, transformations, basis
        )
        patches = self.rng.normal(size=(37, *shape, n_channels)).astype(np.float32)
        self.samples = self.space.encode_patches(patches)
        self.copies = (transformations or t.Shifts(0)).apply(
            patches, channel_axis=-1, spacing=spacing
        )
        self.rows = np.arange(len(patches))

    def compute_reference_responses(self, coef):
        """Transform every patch, and correlate it with every kernel's image."""
        kernels = self.space.render_kernels(coef).reshape(len(coef), -1)
        return (self.copies.reshape(*self.copies.shape[:2], -1) @ kernels.T).max(axis=1)


@pytest.fixture(params=CASES, ids=lambda case: f"{case[4]}-{case[0]}")
def case(request):
    return KernelFixture(*request.param)


def assert_gradient_matches_finite_differences(function, point, gradient, rng):
    for direction in rng.normal(size=(3, *point.shape)):
        step = 1e-5 * direction * np.abs(point).mean()
        slope = (function(point + step) - function(point - step)) / 2
        assert abs(slope - np.vdot(gradient, step)) < 0.03 * np.linalg.norm(gradient * step)


def test_pooled_responses_match_reference(case):
    coef = case.rng.normal(size=(6, case.space.n_coefs))
    responses = compute_responses(
        case.space, case.space.expand_poses(coef), case.samples, case.rows
    )
    assert_allclose(responses, case.compute_reference_responses(coef), atol=1e-4)


@pytest.mark.parametrize("alpha", [0, 3])
def test_split_objective_matches_reference_and_finite_differences(case, alpha):
    labels = case.rows % (3 if alpha else 2)
    weights = case.rng.dirichlet(np.full(len(labels), 5))
    preconditioner = build_split_preconditioner(case.space, case.samples)
    search = SplitSearch(case.space, preconditioner, case.samples, case.rows, labels, weights)
    point = case.rng.normal(size=len(preconditioner.variance) + 1)
    point[:-1] /= np.sqrt(preconditioner.variance * len(point))

    def compute_reference(point):
        responses = case.compute_reference_responses(
            preconditioner.convert_to_coefficients(point[np.newaxis, :-1])
        )[:, 0]
        responses += point[-1] - weights @ responses
        penalty = 0.01 * preconditioner.roughness @ point[:-1] ** 2
        if not alpha:
            return weights @ (responses - (2 * labels - 1)) ** 2 + penalty
        membership = special.expit(alpha * responses)
        histograms = [np.bincount(labels, weights * s) for s in (membership, 1 - membership)]
        gain = stats.entropy(sum(histograms)) - sum(
            branch.sum() * stats.entropy(branch) for branch in histograms
        )
        return penalty - gain

    value, gradient = search.compute_objective(point, alpha, 0.01)
    assert value == pytest.approx(compute_reference(point), rel=1e-4, abs=1e-6)
    assert_gradient_matches_finite_differences(compute_reference, point, gradient, case.rng)


@pytest.mark.parametrize("basis", ["pixel", "steerable"])
def test_roughness_equals_squared_kernel_differences(basis):
    case = KernelFixture((13, 13), None, 1, None, basis)
    preconditioner = build_split_preconditioner(case.space, case.samples)
    points = case.rng.normal(size=(5, case.space.n_coefs))
    kernels = case.space.render_kernels(preconditioner.convert_to_coefficients(points))
    squares = [np.diff(kernels, axis=1) ** 2, np.diff(kernels, axis=2) ** 2, (kernels / 13) ** 2]
    ratios = sum(s.sum(axis=(1, 2, 3)) for s in squares) / (points**2 @ preconditioner.roughness)
    assert_allclose(ratios, ratios[0], rtol=1e-3)


@pytest.mark.parametrize("limit", [0, 1024], ids=["separable", "joint"])
def test_preconditioner_reports_true_variance_and_roughness(limit, monkeypatch):
    monkeypatch.setattr(_preconditioner, "_MAX_JOINT_COEFS", limit)
    case = KernelFixture((13, 13), None, 3, DIHEDRAL_GROUP, "steerable")
    preconditioner = build_split_preconditioner(case.space, case.samples)
    kernels = case.space.render_kernels(
        preconditioner.convert_to_coefficients(np.eye(case.space.n_coefs))
    )
    responses = case.copies.reshape(37, 8, -1) @ kernels.reshape(len(kernels), -1).T
    assert_allclose(preconditioner.variance, responses.var(axis=0).mean(axis=0), rtol=1e-3)
    kernels = kernels * [case.samples[..., mask].std() for mask in case.space.constant_masks]
    parts = [np.diff(kernels, axis=1), np.diff(kernels, axis=2), kernels / 13]
    rows = np.hstack([part.reshape(len(kernels), -1) for part in parts])
    assert_allclose(rows @ rows.T, np.eye(len(rows)), atol=1e-3)


def test_lbfgs_matches_scipy_minimum():
    case = KernelFixture((4, 4), None, 1, None, "pixel")
    preconditioner, weights = (
        build_split_preconditioner(case.space, case.samples),
        np.full(37, 1 / 37),
    )
    search = SplitSearch(
        case.space, preconditioner, case.samples, case.rows, case.rows % 2, weights
    )
    expected = optimize.minimize(search.compute_objective, np.zeros(17), (0, 0.1), jac=True)
    point, value = search.minimize(np.zeros(17), 0, 0.1, 100, 1e-9)
    assert value == pytest.approx(expected.fun, rel=1e-5)
    assert_allclose(point, expected.x, atol=2e-3)


def test_joint_objective_matches_reference_and_finite_differences(case):
    rng, space, labels = case.rng, case.space, case.rows % 3
    preconditioner = build_refinement_preconditioner(space, case.samples)
    scale = (1 / np.sqrt(preconditioner.variance * space.n_coefs)).astype(np.float32)
    points = rng.normal(size=(5, space.n_coefs)).astype(np.float32)
    head = (rng.normal(size=6 * 7 + 8 * 3) / 3).astype(np.float32)
    ones = np.ones((1, case.samples[0].size), np.float32)
    trainer = JointTrainer(
        space,
        preconditioner,
        scale,
        case.samples,
        labels,
        np.array([5, 7, 3]),
        points,
        head,
        ones,
        0 * ones,
    )

    def compute_reference(points, head):
        w1, b1, w2, b2 = np.split(head, [35, 42, 63])
        hidden = (
            case.compute_reference_responses(preconditioner.convert_to_coefficients(points * scale))
            @ w1.reshape(7, 5).T
            + b1
        )
        scores = np.maximum(hidden, 0) @ w2.reshape(3, 7).T + b2
        return -special.log_softmax(scores, axis=1)[case.rows, labels].mean()

    value, point_gradient, head_gradient = trainer.compute_objective(case.rows, 0 * case.rows)
    assert value == pytest.approx(compute_reference(points, head), rel=1e-4)
    assert_gradient_matches_finite_differences(
        lambda p: compute_reference(p, head), points, point_gradient, rng
    )
    assert_gradient_matches_finite_differences(
        lambda h: compute_reference(points, h), head, head_gradient, rng
    )


def test_soft_graph_matches_path_enumeration_and_finite_differences():
    case = KernelFixture((4, 4), None, 1, t.Rotations(4), "pixel")
    rng, space, labels = case.rng, case.space, case.rows % 3
    preconditioner = build_refinement_preconditioner(space, case.samples)
    scale = (1 / np.sqrt(16 * preconditioner.variance)).astype(np.float32)
    points = rng.normal(size=(4, 16)).astype(np.float32)
    children = np.array([[1, 2], [~0, 3], [3, ~1], [~2, ~0]])  # split 3 has two parents
    coef = preconditioner.convert_to_coefficients(points * scale)
    model = SoftGraphModel(coef, rng.normal(size=4) - 1, children, rng.normal(size=(3, 3)))

    def compute_log_probabilities(points, head):
        coef = preconditioner.convert_to_coefficients(points * scale)
        gates = special.expit(case.compute_reference_responses(coef) + head[:4])

        def compute_scores(node):
            if node < 0:
                return head[4:].reshape(3, 3)[:, ~node]
            left, right = map(compute_scores, children[node])
            return left + gates[:, [node]] * (right - left)

        return special.log_softmax(compute_scores(0), axis=1)

    def compute_loss(points, head):
        return -compute_log_probabilities(points, head)[case.rows, labels].mean()

    head = model.head
    assert_allclose(
        model.compute_probabilities(space, model.prepare_kernels(space), case.samples),
        np.exp(compute_log_probabilities(points, head)),
        atol=1e-5,
    )
    ones = np.ones((1, 16), np.float32)
    arrays = (case.samples, labels, model.sizes, points, head, ones, 0 * ones, children)
    trainer = JointTrainer(space, preconditioner, scale, *arrays)
    _, point_gradient, head_gradient = trainer.compute_objective(case.rows, 0 * case.rows)
    assert_gradient_matches_finite_differences(
        lambda p: compute_loss(p, head), points, point_gradient, rng
    )
    assert_gradient_matches_finite_differences(
        lambda h: compute_loss(points, h), head, head_gradient, rng
    )


def test_joint_training_steps_match_numpy_adamw():
    case = KernelFixture((4, 4), None, 1, t.Rotations(4), "pixel")
    preconditioner = build_refinement_preconditioner(case.space, case.samples)
    scale = (1 / np.sqrt(16 * preconditioner.variance)).astype(np.float32)
    ones = np.ones((1, 16), np.float32)
    no_augmentation = np.zeros_like(case.rows)

    def make_trainer(points, head):
        return JointTrainer(
            case.space,
            preconditioner,
            scale,
            case.samples,
            case.rows % 3,
            np.array([5, 3]),
            points,
            head,
            ones,
            0 * ones,
        )

    points = case.rng.normal(size=(5, 16)).astype(np.float32)
    head = case.rng.normal(size=6 * 3).astype(np.float32)
    expected = [points.copy(), head.copy()]
    optimizers = [AdamW(array, weight_decay=0, epsilon=1e-12) for array in expected]
    learning_rates = np.linspace(0.05, 0.01, 6)
    for learning_rate in learning_rates:
        _, *gradients = make_trainer(*expected).compute_objective(case.rows, no_augmentation)
        for optimizer, gradient, decay in zip(optimizers, gradients, (0.2, 0.4), strict=True):
            optimizer.parameters /= 1 + learning_rate * decay
            optimizer.apply_gradient(gradient, learning_rate)

    batches = np.tile(case.rows, (6, 1))
    make_trainer(points, head).run_steps(batches, 0 * batches, learning_rates, 0.2, 0.4, 2)
    assert_allclose(points, expected[0], atol=1e-3)
    assert_allclose(head, expected[1], atol=1e-3)


def test_graph_probabilities_match_reference_routing(case):
    coef = case.rng.normal(size=(4, case.space.n_coefs)).astype(np.float32)
    responses = case.compute_reference_responses(coef)
    intercept = -np.quantile(responses, 0.51, axis=0).astype(np.float32)
    children = np.array([[1, 2], [~0, 3], [3, ~1], [~2, ~0]])  # split 3 has two parents
    leaves = case.rng.dirichlet([1, 1], size=3)
    jungle = DecisionGraphModel(coef, intercept, children, np.array([0]), leaves)
    stump = DecisionGraphModel(coef[:0], intercept[:0], children[:0], np.array([~0]), leaves[2:])
    expected = []
    for row in responses + intercept:
        node = 0
        while node >= 0:
            node = children[node, int(row[node] > 0)]
        expected.append((2 * leaves[~node] + leaves[2]) / 3)
    model = DecisionGraphModel.concatenate([jungle, stump, jungle])
    assert_allclose(
        model.compute_probabilities(case.space, model.prepare_kernels(case.space), case.samples),
        expected,
    )


def test_window_responses_match_zero_padded_kernels():
    case = KernelFixture(*CASES[1])
    window = Window(case.space, np.array([1, 2]), np.array([3, 4]))
    kernels = np.zeros((3, 5, 6, 2))
    kernels[:, 1:4, 2:] = case.rng.normal(size=(3, 3, 4, 2))
    responses = window.compute_responses(
        kernels[:, 1:4, 2:].reshape(3, -1), window.crop_samples(case.samples)
    )
    assert_allclose(responses, case.compute_reference_responses(kernels.reshape(3, -1)), atol=1e-4)


@pytest.mark.parametrize(
    ("size", "shape", "spacing"),
    [
        ((7, 300), (29, 29), None),
        ((4, 9, 6), (13, 13, 13), None),
        ((3, 8, 19), (5, 13, 13), (1.5, 1, 1)),
        ((8, 19, 3), (13, 13, 3), (1, 1, 2)),
    ],
)
def test_pyramid_matches_patchwise_encoding(size, shape, spacing, monkeypatch):
    def blur_with_nan_guards(*args, blur=_pyramid.blur_volume):
        """Surround the level with NaNs, which exposes any out-of-bounds read."""
        level = blur(*args)
        return np.pad(level.ravel(), 64, constant_values=np.nan)[64:-64].reshape(level.shape)

    monkeypatch.setattr(_pyramid, "blur_volume", blur_with_nan_guards)
    space = KernelSpace(PatchGrid.from_spacing(shape, spacing), 2, DIHEDRAL_GROUP, "steerable")
    image = np.random.default_rng(0).normal(size=(*size, 2)).astype(np.float32)
    padded = np.pad(image, [(n // 2, n // 2) for n in shape] + [(0, 0)], "symmetric")
    expected = space.encode_patches(sliding_window_view(padded, (*shape, 2)).reshape(-1, *shape, 2))
    region, pixels = tuple(slice(0, n) for n in size), np.arange(len(expected))
    samples = PatchReader(space, 2).encode_patches(image, region, pixels)
    assert_allclose(samples, expected, atol=1e-5)
    assert_array_equal(
        PatchReader(space, 1).encode_patches(image, region, pixels[3::7]), samples[3::7]
    )


@pytest.mark.parametrize("transformations", [t.Rotations(12), t.Scales([1.1]), t.Shifts(1)])
def test_steerable_basis_approximates_warps_of_smooth_image(transformations):
    rows, columns = np.mgrid[-14:15, -14:15]
    image = (3 + np.sin(rows / 9 + columns / 14) + np.cos(columns / 8))[np.newaxis, ..., np.newaxis]
    space = KernelSpace(PatchGrid.from_spacing((29, 29)), 1, transformations, "steerable")
    coef = np.eye(space.n_coefs)
    responses = compute_responses(
        space, space.expand_poses(coef), space.encode_patches(image), np.arange(1)
    )[0]
    copies = transformations.apply(image, channel_axis=-1)[0]
    assert_allclose(
        responses, space.encode_patches(copies)[:, 0, space.coef_positions].max(axis=0), atol=0.05
    )
