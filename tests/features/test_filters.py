"""Each filter against another library or a reference implementation."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage.feature import multiscale_basic_features
from skimage.filters import gabor_kernel

from skexpert import PixelFeatures
from skexpert.features import line_filter_transform
from skexpert.features._sweeps import add_segment_means, count_steps_to_edge


def make_noise(*shape):
    return np.random.default_rng(0).random(shape, dtype=np.float32)


def compute_features(image, names, scales=1, **params):
    return PixelFeatures(names, scales, normalize=None, **params).fit_transform([image])[0].data


def compute_segment_offsets(angle, length=19):
    """Return the y and x offsets of a centered line segment at ``angle`` radians."""
    t = np.arange(length) - length // 2
    return [np.rint(np.round(t * f(angle), 9)).astype(int) for f in (np.sin, np.cos)]


def sample_along_segments(image, angle, length=19):
    """Return (length, height, width) values along each pixel's centered segment."""
    padded = np.pad(image, length, "symmetric")
    (h, w) = image.shape
    dy, dx = compute_segment_offsets(angle, length)
    return np.array(
        [padded[length + y :][:h, length + x :][:, :w] for y, x in zip(dy, dx, strict=True)]
    )


@pytest.mark.parametrize("shape", [(37, 150), (3, 2), (7, 12, 13)])
def test_basic_features_match_skimage(shape):
    image, margin = make_noise(*shape), 10
    expected = multiscale_basic_features(
        np.pad(image, margin, "symmetric"), sigma_min=0.5, sigma_max=2
    )
    result = compute_features(image, ["gaussian", "sobel", "hessian"], (0.5, 1, 2))
    assert_allclose(result, expected[(slice(margin, -margin),) * len(shape)], atol=1e-6)


def test_derivatives_of_quadric_use_spacing():
    spacing = np.array([3, 1, 1.5])
    points = np.moveaxis(np.indices((11, 19, 17)), 0, -1) * spacing - (15, 9, 12)
    matrix = np.array([[2, 1, -3], [1, -4, 0.5], [-3, 0.5, 1]]) / 100
    image = np.einsum("...i,ij,...j", points, matrix, points) / 2
    result = compute_features(
        image, ["sobel", "hessian", "gradient", "laplacian"], spacing=4 * spacing
    )
    gradient = matrix @ points[6, 10, 7]
    sobel = np.linalg.norm(gradient) * 2 / 3**0.5
    expected = [sobel, *np.linalg.eigvalsh(matrix)[::-1], *gradient, np.trace(matrix)]
    assert_allclose(result[6, 10, 7], expected, atol=1e-6)


@pytest.mark.parametrize("diagonal", [(1, 1, 1), (1, 1, -2), (2, -1, -1), (1, 0, -1), (0, 0, 0)])
def test_hessian_handles_repeated_eigenvalues(diagonal):
    image = np.tensordot(diagonal, (np.indices((7, 7, 7)) - 3) ** 2 / 2, 1)
    assert_allclose(compute_features(image, "hessian", 0.1)[3, 3, 3], diagonal, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "spacing", "scale", "radii"),
    [
        ((60, 70), None, 1, (1, 1)),
        ((60, 110), None, 5, (5, 5)),
        ((4, 3), None, 6, (6, 6)),
        ((20, 21), (1, 2), 4, (4, 2)),
        ((8, 11, 12), None, 2, (2, 2, 2)),
        ((2, 11, 12), (2, 1, 1), 4, (2, 4, 4)),
        ((3, 11, 12), (10, 1, 1), 2, (0, 2, 2)),
    ],
)
def test_window_statistics_match_numpy(shape, spacing, scale, radii):
    image = make_noise(*shape).round(1)  # with ties
    padded = np.pad(image, [(r, r) for r in radii], "symmetric")
    windows = sliding_window_view(padded, [2 * r + 1 for r in radii]).reshape(*shape, -1)
    expected = [f(windows, axis=-1) for f in (np.mean, np.min, np.max, np.median, np.var)]
    names = ["mean", "minimum", "maximum", "median", "variance"]
    result = compute_features(image, names, scale, spacing=spacing)
    assert_allclose(result, np.stack(expected, -1), atol=1e-6)


def test_gaussian_uses_spacing():
    image = make_noise(5, 20, 22)
    expected = ndimage.gaussian_filter(image, (0.8, 4, 2))
    result = compute_features(image, "gaussian", 4, spacing=(20, 4, 8))
    assert_allclose(result[..., 0], expected, atol=1e-6)


def test_variance_is_accurate_with_large_offset():
    image = 100 * make_noise(20, 20).round(1)
    assert_allclose(
        compute_features(image + 60000, "variance", 2),
        compute_features(image, "variance", 2),
        rtol=1e-3,
    )


@pytest.mark.parametrize(("shape", "spacing"), [((14, 15), (1, 1)), ((3, 6, 7), (4, 1, 1))])
def test_bilateral_matches_definition(shape, spacing):
    image = 2 * make_noise(*shape)
    result = compute_features(image, "bilateral", spacing=spacing)
    padded = np.pad(image, 10, "symmetric")
    squares = (((np.indices((21,) * len(shape)).T - 10) * spacing) ** 2).sum(-1).T
    for k, (radius, levels) in enumerate(itertools.product((5, 10), (50, 100))):
        ball = squares <= radius**2
        values = sliding_window_view(padded, squares.shape)[..., ball]
        differences = (values - image[..., None]) * 255 / levels
        weights = np.exp(-(squares[ball] / (radius / 2) ** 2 + differences**2) / 2)
        assert_allclose(result[..., k], (weights * values).sum(-1) / weights.sum(-1), atol=1e-3)


def test_gabor_matches_zero_mean_skimage_kernel():
    image = make_noise(30, 31)
    result = compute_features(image, "gabor", 2)
    for k, theta in enumerate(np.deg2rad([0, 45, 90, 135])):
        kernel = gabor_kernel(1 / (2 * np.pi), theta, sigma_x=2, sigma_y=2, n_stds=5)
        crop = len(kernel) // 2 - 6
        kernel = kernel[crop:-crop, crop:-crop] / np.abs(kernel[crop:-crop, crop:-crop]).sum()
        kernel -= kernel.sum() * np.abs(kernel)
        assert_allclose(result[..., k], np.abs(ndimage.convolve(image, kernel)), atol=1e-6)


def test_line_features_match_numpy():
    image = make_noise(25, 70)
    result = compute_features(image, ["membrane", "line"])
    means = np.array([sample_along_segments(image, k * np.pi / 10).mean(0) for k in range(10)])
    expected = [f(means, axis=0) for f in (np.mean, np.max, np.min, np.sum, np.std, np.median)]
    assert_allclose(result[..., :6], np.stack(expected, -1), atol=1e-5)
    assert_array_equal(result[..., 6:8], np.stack(line_filter_transform(image), -1))
    response, angle = line_filter_transform(-image)
    assert_array_equal(result[..., 8:], np.stack([-response, angle], -1))


@pytest.mark.parametrize(("length", "n_angles"), [(1, 1), (7, 6), (19, 16)])
def test_line_filter_transform_matches_numpy(length, n_angles):
    image = make_noise(25, 70)
    angles = np.arange(n_angles) * np.pi / n_angles
    means = np.array([sample_along_segments(image, angle, length).mean(0) for angle in angles])
    response, angle = line_filter_transform(image, length, n_angles)
    assert_allclose(response, means.max(0), atol=1e-6)
    angle_indices = np.rint(angle / np.pi * n_angles).astype(int)
    assert_allclose(np.take_along_axis(means, angle_indices[None], 0)[0], response, atol=1e-6)


def test_line_angle_uses_spacing():
    assert line_filter_transform(np.eye(31))[1][15, 15] == pytest.approx(np.pi / 4)
    angle = line_filter_transform(np.eye(31), n_angles=90, spacing=(2, 1))[1][15, 15]
    assert angle == pytest.approx(np.arctan(2), abs=0.1)


def test_line_filter_transform_rejects_invalid_input():
    with pytest.raises(ValueError, match="one 2-D image"):
        line_filter_transform(np.ones((2, 3, 4)))
    with pytest.raises(ValueError, match="NaN"):
        line_filter_transform(np.full((3, 4), np.nan))
    with pytest.raises(ValueError, match="n_angles"):
        line_filter_transform(np.ones((3, 4)), n_angles=0)


def test_kuwahara_matches_brute_force():
    image = make_noise(40, 41) + 0.1
    result = compute_features(image, "kuwahara")
    for y, x in itertools.product(range(18, 22), range(18, 23)):
        lines = [compute_segment_offsets(k * np.pi / 10) for k in range(10)]
        values = np.array(
            [image[y + a + dy, x + b + dx] for dy, dx in lines for a, b in zip(dy, dx, strict=True)]
        )
        means, variances = values.mean(1), values.var(1)
        expected = [means[np.argmin(variances / means**power)] for power in range(3)]
        assert_allclose(result[y, x], expected, atol=1e-6)


def test_sift_matches_numpy():
    image = make_noise(12, 13)
    dy, dx = np.gradient(np.pad(image, 12, "symmetric"))
    directions = np.arctan2(dy, dx)[..., None] - np.arange(8) * np.pi / 4
    votes = np.hypot(dy, dx)[..., None] * np.cos(directions).clip(0) ** 9
    for axis in (0, 1):
        votes = ndimage.correlate1d(votes, np.array([1, 2, 3, 4, 3, 2, 1]) / 16, axis)
    corners = itertools.product((6, 10, 14, 18), repeat=2)
    expected = np.concatenate([votes[y : y + 12, x : x + 13] for y, x in corners], -1)
    expected /= np.linalg.norm(expected, axis=-1, keepdims=True) + 0.01
    assert_allclose(compute_features(image, "sift"), expected, atol=1e-6)


@pytest.mark.parametrize("spacing", [(1, 1), (1, 2.5)])
def test_lipschitz_matches_brute_force(spacing):
    image = make_noise(13, 17) ** 8
    points = np.argwhere(np.ones(image.shape))
    offsets = np.abs(points[:, None] - points)
    diagonal = offsets.min(-1)
    chamfer = diagonal * np.hypot(*spacing) + (offsets - diagonal[..., None]) @ spacing
    result = compute_features(image, "lipschitz", spacing=spacing)
    for k, slope in enumerate((5, 10, 15, 20, 25)):
        cover = (image.ravel() - slope / 255 * chamfer).max(1).reshape(image.shape)
        assert_allclose(result[..., k], image - cover + 1, atol=1e-5)


@pytest.mark.parametrize("slope", [-1, -0.3, 0, 0.6])
def test_segment_means_match_reference(slope):
    values = make_noise(14, 11)
    edges = (make_noise(11, 14).T < 0.2).astype(np.uint8, order="C")
    shifts = np.rint(slope * np.arange(14)).astype(np.intp)
    shifts -= shifts.min()
    lines = np.arange(11) + shifts[:, None]
    expected = np.empty_like(values)
    for line in np.unique(lines):
        on_line = values[lines == line]
        labels = np.cumsum(edges[lines == line])
        expected[lines == line] = [on_line[labels == label].mean() for label in labels]
    total = np.ones_like(values)
    add_segment_means(values, edges, shifts, total)
    assert_allclose(total, expected + 1, atol=1e-6)


@pytest.mark.parametrize("step", sorted(set(itertools.product((-1, 0, 1), repeat=2)) - {(0, 0)}))
def test_steps_to_edge_match_reference(step):
    edges = (make_noise(9, 12) < 0.15).astype(np.uint8)
    counts = np.empty(edges.shape, np.intc)
    count_steps_to_edge(edges, *step, counts)
    for start in np.ndindex(edges.shape):
        (y, x), n = start, 0
        while not edges[y, x] and 0 <= y + step[0] < 9 and 0 <= x + step[1] < 12:
            y, x, n = y + step[0], x + step[1], n + 1
        assert counts[start] == n


def test_ray_features_measure_disk():
    radii = np.hypot(*(np.indices((81, 81)) - 40))
    result = compute_features(1 / (1 + np.exp(radii - 25)), "ray")
    assert_allclose(result[40, 40, :8], 25, atol=1.5)
    assert (result[40, 40, 8:16] > 0.1).all()
    assert_allclose(result[40, 40, 16:24], -1, atol=0.01)
    assert result[40, 50, 24] == pytest.approx((15 - 35) / 50, abs=0.02)
    assert result[radii < 24][:, :8].max() < 52  # No ray crosses the boundary undetected.


def test_radon_detects_dark_line_and_smooths_gaps():
    image = np.ones((60, 90), np.float32)
    image[28:33] = 0.5 * (np.arange(90) // 6 % 2) * 0.3
    result = compute_features(image, "radon")[..., 0]
    assert result[30].min() > 10 * np.abs(result[:10]).max()
    ridge = compute_features(image, "hessian", 2)[30, :, 0]
    assert result[30].std() / result[30].mean() < ridge.std() / ridge.mean()
