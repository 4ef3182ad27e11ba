import itertools

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.stats import entropy

from skexpert import Image
from skexpert.datasets import make_objects
from skexpert.features import salient_regions
from skexpert.features._salient import compute_saliency_map


def compute_reference_saliency(image, y, x):
    """Return the saliency and radius at (y, x) by Kadir and Brady's formula; s ** 2 is the area."""
    levels = np.floor(
        np.pad(image, 5, "symmetric")[y : y + 11, x : x + 11].clip(0, 1) * 120.0 + 0.5
    )
    weights = (1 - np.abs(levels[..., None] / 8 - np.arange(16))).clip(0)
    distances = np.hypot(*np.mgrid[-5:6, -5:6])
    radii = 4 * 2 ** ((np.arange(5) - 0.5) / 6)
    areas = [(distances <= r).sum() for r in radii]
    histograms = [weights[distances <= r].mean(axis=0) for r in radii]
    entropies = [entropy(histogram) for histogram in histograms]
    peaks = [
        (
            entropies[s]
            * areas[s]
            / (areas[s] - areas[s - 1])
            * np.abs(histograms[s] - histograms[s - 1]).sum(),
            radii[s],
        )
        for s in (1, 2, 3)
        if entropies[s - 1] < entropies[s] >= entropies[s + 1]
    ]
    return max(peaks, default=(0, None))


def test_saliency_matches_reference():
    image = ndimage.gaussian_filter(np.random.default_rng(0).normal(0.5, 1.5, (5, 37)), 1.2)
    image = image.astype(np.float32)
    assert image.min() < 0
    assert image.max() > 1
    saliency, radii = compute_saliency_map(image, 1)
    assert 0.1 < np.mean(saliency > 0) < 0.9
    for y, x in np.ndindex(image.shape):
        expected, radius = compute_reference_saliency(image, y, x)
        assert saliency[y, x] == pytest.approx(expected, rel=1e-4)
        assert radius is None or abs(np.log2(radii[y, x] / radius)) <= 1.001 / 12


@pytest.mark.parametrize("radius", [6, 9, 13, 20, 28])
def test_salient_region_has_twice_the_spot_area(radius):
    y, x = np.ogrid[:150, :190]
    (region,) = salient_regions(np.hypot(y - 70, x - 101) < radius, 1, normalize=None)
    assert_allclose(region[:2], [70, 101], atol=0.25 * radius)
    assert region[2] == pytest.approx(np.sqrt(2) * radius, rel=0.12)


@pytest.mark.parametrize("scale", [1, 1.2, 2.5])
def test_regions_are_equivariant_to_translation_and_scale(scale):
    def compute_repeatability(image, other):
        transformed = cv2.resize(np.pad(other, ((7, 0), (13, 0)), "edge"), None, fx=scale, fy=scale)
        before = salient_regions(image, 15, min_radius=6)
        after = salient_regions(transformed, None)
        expected = (before[:, None, :3] + [7.5, 13.5, 0]) * scale - [0.5, 0.5, 0]
        close = (np.abs(after[:, :3] - expected) < 0.25 * expected[..., 2:]).all(axis=-1)
        return close.any(axis=1).mean()

    # A single image's repeatability varies from 0.6 to 1.
    images = make_objects(7, (160, 200), random_state=1)[0]
    assert np.mean([compute_repeatability(image, image) for image in images]) > 0.7
    assert np.mean([compute_repeatability(*pair) for pair in itertools.pairwise(images)]) < 0.2


def test_regions_are_sorted_distinct_and_within_limits():
    image = make_objects(1, random_state=0)[0][0]
    regions = salient_regions(image, None, min_radius=3, max_radius=9)
    assert len(regions) > 50
    assert (np.diff(regions[:, 3]) <= 0).all()
    assert 3 <= regions[:, 2].min() < 3.5
    assert 8 < regions[:, 2].max() <= 9
    assert ((regions[:, :2] > 0) & (regions[:, :2] < image.shape)).all()
    a, b = (regions[i] for i in np.triu_indices(len(regions), 1))
    near = np.hypot(*(a - b)[:, :2].T) < 0.5 * a[:, 2]
    assert not (near & (np.abs(np.log(a[:, 2] / b[:, 2])) < 0.25)).any()
    assert_array_equal(salient_regions(image, 7, min_radius=3, max_radius=9), regions[:7])


def test_regions_are_independent_of_threads_units_and_channels():
    image = make_objects(1, (40, 600), random_state=0)[0][0]
    expected = salient_regions(image, None, n_jobs=1)
    assert_array_equal(salient_regions(image, None, n_jobs=3), expected)
    assert_array_equal(salient_regions(np.asfortranarray(image * 256.0, ">f4"), None), expected)
    two_channels = np.dstack([image, image])
    assert_array_equal(salient_regions(two_channels, None, channel_axis=-1), expected)
    assert_array_equal(salient_regions(Image(two_channels, channel_axis=-1), None), expected)


@pytest.mark.parametrize("image", [np.full((40, 40), 3), np.eye(5), np.ones((1, 300))])
def test_regions_are_empty_for_constant_and_tiny_images(image):
    assert salient_regions(image).shape == (0, 4)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.ones((20, 20, 3)), {}, "channel_axis=-1"),
        (np.ones(20), {}, "image must be 2-D"),
        (np.full((20, 20), np.nan), {}, "NaN"),
        (np.eye(20), {"n_regions": 0}, "n_regions"),
        (np.eye(20), {"min_radius": 1}, "min_radius"),
        (np.eye(20), {"max_radius": 3}, "max_radius"),
        (np.eye(20), {"normalize": "local"}, "normalize"),
    ],
)
def test_salient_regions_rejects_invalid_input(image, options, message):
    with pytest.raises(ValueError, match=message):
        salient_regions(image, **options)
