"""The building blocks of the organ methods, against reference implementations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.special import log_softmax

from skexpert.detection import Mesh, convert_to_rotation_matrices
from skexpert.detection._organs import _perceptron
from skexpert.detection._organs._haar import HaarExtractor, sample_haar_features
from skexpert.detection._organs._meshes import extract_isosurface, voxelize_mesh
from skexpert.detection._organs._pose import compute_angles_between, convert_to_rotation_vectors
from skexpert.detection._organs._rasterization import LabelCrop
from skexpert.detection._organs._scans import Grid
from skexpert.detection._organs._search_grids import build_orientation_grid, build_size_grid
from skexpert.detection._organs._shape_model import compute_principal_modes

SHAPES = [(9, 11), (5, 8, 7), (1, 6, 9), (4, 1, 1)]


def make_random_grid(shape, rng):
    origin, spacing = rng.normal(size=len(shape)), rng.uniform(0.5, 2, len(shape))
    bounds = origin + np.array([np.full(len(shape), -0.5), np.subtract(shape, 0.5)]) * spacing
    return Grid(rng.random((*shape, 3), np.float32), origin, spacing, bounds)


def interpolate_with_scipy(grid, points):
    indices = ((points - grid.origin) / grid.spacing).T
    channels = np.moveaxis(grid.data, -1, 0)
    return np.array(
        [ndimage.map_coordinates(c, indices, order=1, mode="nearest") for c in channels]
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_steerable_features_match_scipy(shape):
    rng, n = np.random.default_rng(0), len(shape)
    grid = make_random_grid(shape, rng)
    centers, axes = rng.uniform(*grid.bounds, (6, n)), rng.normal(0, 3, (6, n, n))
    pattern, extra = rng.uniform(-0.6, 0.6, (21, n)), rng.random((6, 2))
    samples = grid.sample_patterns(centers, axes, pattern)
    rows = grid.compute_steerable_features(centers, axes, pattern, extra)
    for center, matrix, sample, row, tail in zip(centers, axes, samples, rows, extra, strict=True):
        points = center + pattern @ matrix.T
        values = interpolate_with_scipy(grid, points)
        assert_allclose(sample, values, atol=1e-5)
        depths = np.minimum(points - grid.bounds[0], grid.bounds[1] - points) / grid.spacing
        inside = (depths + 0.5).clip(0, 1).min(axis=1)
        mean = values @ inside / max(inside.sum(), 1)
        faded = (values - mean[:, None]) * inside
        deviation = np.sqrt((faded**2).sum(axis=1) / max(inside.sum(), 1)) + 0.02
        rays = np.stack([-matrix.T, matrix.T], axis=1).reshape(-1, n)
        clearances = ((grid.bounds[:, None] - center) / rays).max(axis=0).min(axis=1).clip(-1, 1)
        expected = [
            (faded / deviation[:, None]).ravel(),
            np.column_stack([mean, np.log(deviation)]).ravel(),
            np.ones(6 - 2 * n),
            clearances,
            tail,
        ]
        assert_allclose(row, np.concatenate(expected), atol=2e-4)


def test_sampling_clamps_coordinates():
    grid = make_random_grid((5, 8, 7), np.random.default_rng(0))
    values = grid.sample_points(np.array([[np.nan] * 3, [1e30] * 3, [-1e30] * 3]))
    assert_allclose(values.T, grid.data[[0, -1, 0], [0, -1, 0], [0, -1, 0]], atol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
def test_haar_features_are_differences_of_box_means(shape):
    rng = np.random.default_rng(1)
    data = rng.random((*shape, 2), np.float32)
    features = sample_haar_features(12, 8, len(shape), 2, rng)
    extractor = HaarExtractor(features, data)
    volume = data.reshape((1, *data.shape)[-4:])
    padded = np.pad(volume, [(20, 20)] * 3 + [(0, 0)])
    expected = np.empty((*volume.shape[:3], len(features)))
    for voxel in np.ndindex(volume.shape[:3]):
        for k, (channel, *corners) in enumerate(features):
            boxes = np.reshape(corners, (2, 2, 3)) + voxel + 20
            first, second = (
                padded[(*map(slice, *box, strict=True), channel)].mean() for box in boxes
            )
            expected[voxel][k] = first - second
    expected = expected.reshape(-1, len(features))
    assert_allclose(extractor.extract_rows(np.arange(extractor.n_rows)), expected, atol=1e-5)
    assert_allclose(
        extractor.extract_at_voxels(np.arange(len(expected))[::-3]), expected[::-3], atol=1e-5
    )


@pytest.mark.parametrize("shape", [(25, 31), (12, 15, 13)])
@pytest.mark.parametrize("seed", range(3))
def test_isosurface_encloses_voxels_above_level(shape, seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).random(shape), 1.5)
    level = np.quantile(field, 0.6) + 1e-5  # The shape has holes, islands and cut ends.
    mesh = extract_isosurface(field, level)
    assert_array_equal(voxelize_mesh(mesh, shape), field > level)
    part = tuple(slice(3, 9) for _ in shape)
    moved = Mesh(mesh.vertices - 3, mesh.faces)
    assert_array_equal(voxelize_mesh(moved, field[part].shape), field[part] > level)


@pytest.mark.parametrize(("n_dims", "volume"), [(2, np.pi * 10**2), (3, 4 / 3 * np.pi * 10**3)])
def test_ball_mesh_has_true_volume_and_normals(n_dims, volume):
    radii = np.linalg.norm(np.indices((25,) * n_dims) - 12.2, axis=0)
    mesh = extract_isosurface(30 - radii, 20)
    assert mesh.volume == pytest.approx(volume, rel=0.01)
    assert_allclose(mesh.normals, (mesh.vertices - 12.2) / 10, atol=0.08)


def test_close_gaps_fills_only_thin_gaps():
    codes = np.array([[1, 0, 2, 0, 0, 1, 0, 1, 0, 0, 0, 2, 3, 1, 0]], np.uint8)
    LabelCrop(codes, (), codes.shape, np.array([1.0, 2.0])).close_gaps(1, 2, 4.5)
    assert codes.tolist() == [[1, 1, 2, 1, 1, 1, 0, 1, 0, 0, 0, 2, 3, 1, 0]]


def compute_laplace_loss(outputs, targets):
    locations, log_scales = np.hsplit(outputs, 2)
    return np.abs(locations - targets) / np.exp(log_scales) + log_scales


@pytest.mark.parametrize(
    ("gradient", "loss", "n_outputs", "n_targets"),
    [
        (_perceptron.compute_logistic_gradient, lambda o, t: np.logaddexp(0, o) - t * o, 1, 1),
        (_perceptron.compute_softmax_gradient, lambda o, t: -t * log_softmax(o, axis=1), 3, 3),
        (_perceptron.compute_laplace_gradient, compute_laplace_loss, 4, 2),
    ],
)
def test_gradients_match_finite_differences(gradient, loss, n_outputs, n_targets):
    rng = np.random.default_rng(0)
    shapes = [(4, 5), (5, 3), (3, n_outputs)]
    layers = [(rng.normal(0, 0.5, shape), rng.normal(0, 0.5, shape[1])) for shape in shapes]
    features = rng.normal(size=(7, 4))
    targets = rng.dirichlet(np.ones(3), 7)[:, :n_targets]
    layer_gradients = [(np.empty_like(w), np.empty_like(b)) for w, b in layers]
    _perceptron.backpropagate_loss(layers, features, targets, gradient, layer_gradients)
    for layer, slopes in zip(layers, layer_gradients, strict=True):
        for values, slope in zip(layer, slopes, strict=True):
            for index in np.ndindex(values.shape):
                totals = []
                for step in (1e-6, -1e-6):
                    values[index] += step
                    totals.append(
                        loss(_perceptron.compute_outputs(layers, features), targets).sum()
                    )
                    values[index] -= step
                assert slope[index] == pytest.approx((totals[0] - totals[1]) / 2e-6, abs=1e-5)


def test_mlp_learns_from_unscaled_features():
    rng, fractions = np.random.default_rng(0), []

    def sample_chunk(*_):
        points = rng.normal(size=(1000, 2)).astype(np.float32)
        return points * np.float32([1000, 1]) + 50, np.float32(points.prod(1, keepdims=True) > 0)

    config = _perceptron.MLPConfig(40_000, (16, 16), advance=fractions.append)
    network = _perceptron.train_mlp(
        sample_chunk, config, 1, _perceptron.compute_logistic_gradient, rng
    )
    features, targets = sample_chunk()
    assert np.mean((_perceptron.compute_outputs(network, features) > 0) == targets) > 0.95
    assert sum(fractions) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("n_angles", [1, 3])
@pytest.mark.parametrize(("spread", "max_angle"), [(0.2, None), (3, None), (0.2, np.pi)])
def test_orientations_cover_the_range(n_angles, spread, max_angle):
    rng = np.random.default_rng(0)
    rotation_180 = convert_to_rotation_matrices(
        np.eye(n_angles)[:1] * np.pi
    )  # where angles wrap around
    training_values = (
        convert_to_rotation_matrices(rng.normal(0, spread, (40, n_angles))) @ rotation_180
    )
    assert_allclose(
        convert_to_rotation_matrices(convert_to_rotation_vectors(training_values)),
        training_values,
        atol=1e-9,
    )
    grid, step = build_orientation_grid(training_values, max_angle)
    required = (
        convert_to_rotation_matrices(rng.normal(0, 3, (200, n_angles)))
        if max_angle
        else training_values
    )
    assert compute_angles_between(required[:, None], grid).min(axis=1).max() < step
    assert len(grid) <= (1000 if spread > 1 or max_angle else 8**n_angles)


def test_size_grid_covers_training_sizes():
    training_values = np.random.default_rng(0).lognormal([3, 4, 5], 0.4, (30, 3))
    grid, step = build_size_grid(training_values)
    assert np.abs(np.log(training_values[:, None] / grid)).max(axis=2).min(axis=1).max() <= step / 2


def test_modes_match_scikit_learn():
    from sklearn.decomposition import PCA

    shapes = np.random.default_rng(0).normal(size=(15, 6, 2)) * np.geomspace(1, 30, 6)[:, None]
    mean, modes = compute_principal_modes(shapes, 0.9)
    pca = PCA(0.9).fit(shapes.reshape(15, -1))
    assert_allclose(mean.ravel(), pca.mean_)
    expected = pca.components_ * np.sqrt(pca.explained_variance_)[:, None]
    assert_allclose(np.abs(modes.reshape(len(modes), -1)), np.abs(expected), atol=1e-9)
    assert compute_principal_modes(shapes[:1], 1)[1].shape == (0, 6, 2)
