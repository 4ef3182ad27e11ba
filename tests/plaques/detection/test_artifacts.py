"""The compiled medians against NumPy and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from skexpert.plaques._detection._artifacts import compute_edge_median, compute_running_median


@pytest.mark.parametrize("shape", [(1, 1), (3, 20), (70, 9), (2, 15, 16)])
def test_running_median_ignores_nan_and_needs_five_values(shape):
    rng = np.random.default_rng(0)
    values = np.where(rng.random(shape) < 0.4, np.nan, rng.normal(size=shape)).astype(np.float32)

    def compute_reference(line):
        windows = [line[max(i - 6, 0) : i + 7] for i in range(len(line))]
        valid_windows = [np.sort(window[~np.isnan(window)]) for window in windows]
        return np.array([x[len(x) // 2] if len(x) >= 5 else 0 for x in valid_windows], np.float32)

    for axis in range(len(shape)):
        assert_array_equal(
            compute_running_median(values, axis),
            np.apply_along_axis(compute_reference, axis, values),
        )


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (23, 31)])
def test_edge_median_uses_line_with_smallest_range(shape):
    rng = np.random.default_rng(0)
    section = rng.normal(size=shape).astype(np.float32)
    pixels = np.indices(shape).reshape(2, -1)
    normals = rng.choice(np.linspace(-3, 3, 7, dtype=np.float32), section.size)
    expected = []
    for pixel, normal in zip(pixels.T, normals, strict=True):
        lines = []
        for angle in normal + np.array([-0.15, 0, 0.15]):
            steps = np.outer([2.5 * np.cos(angle), -4 * np.sin(angle)], np.linspace(-3, 3, 13))
            points = pixel[:, np.newaxis] + np.rint(32 * steps) / 32
            lines.append(np.sort(ndimage.map_coordinates(section, points, order=1, mode="nearest")))
        expected.append(min(lines, key=lambda line: line[7] - line[1])[6])
    assert_allclose(
        compute_edge_median(section, pixels, normals, np.array([2.5, 4])), expected, atol=1e-5
    )
