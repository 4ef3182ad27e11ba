import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline

from skexpert import GistFeatures, RelativeAttributeRanker
from skexpert._core.runtime.threads import get_thread_count

IMAGE = ndimage.gaussian_filter(np.random.default_rng(0).random((90, 150)), 1)


def make_grating(shape, cycles, degrees):
    rows, cols = (np.indices(shape).T / shape).T
    angle = np.radians(degrees)
    return np.cos(2 * np.pi * cycles * (cols * np.cos(angle) + rows * np.sin(angle)))


def compute_reference_gist(square, n_scales, n_orientations, grid):
    """Compute the gist descriptor at full resolution, with untruncated filters."""
    size, margin = len(square), len(square) // 8
    padded = np.pad(square, margin, "symmetric")
    fy, fx = np.meshgrid(*[np.fft.fftfreq(len(padded))] * 2, indexing="ij")
    radius = np.hypot(fy, fx)

    def apply_filter(image, gain):
        return np.fft.ifft2(np.fft.fft2(image) * gain)

    blur = np.exp(-np.log(2) * (radius * size / 6) ** 2)
    detail = padded - apply_filter(padded, blur).real
    detail /= 0.04 + np.sqrt(apply_filter(detail**2, blur).real)
    centers = (np.arange(size) + 0.5) * grid / size
    pooling_windows = [
        np.interp(centers, i + np.array([-0.5, 0.5, 1.5]), [0, 1, 0]) for i in range(grid)
    ]
    features = []
    for scale, k in np.ndindex(n_scales, n_orientations):
        angle_offset = np.angle((fx + 1j * fy) * np.exp(-1j * np.pi * k / n_orientations))
        exponent = 3.5 * (radius / (0.3 / 1.85**scale) - 1) ** 2
        exponent += 6 * np.pi * (angle_offset * n_orientations / 8) ** 2
        energy = (
            np.abs(apply_filter(detail, np.exp(-exponent)))[margin:-margin, margin:-margin] ** 2
        )
        features += [
            np.average(energy, weights=np.outer(a, b))
            for a in pooling_windows
            for b in pooling_windows
        ]
    return np.array(features) ** 0.25


@pytest.mark.parametrize("shape", [(128, 5, 8, 4), (45, 3, 5, 3), (64, 2, 2, 1), (16, 3, 12, 16)])
def test_gist_matches_full_resolution_reference(shape):
    params = dict(zip(("size", "n_scales", "n_orientations", "grid"), shape, strict=True))
    square = np.random.default_rng(0).random(shape[:1] * 2)
    actual = GistFeatures(**params, normalize=None).fit_transform([square])[0]
    assert actual.dtype == np.float32
    assert_allclose(actual, compute_reference_gist(square, *shape[1:]), rtol=0.03, atol=1e-3)


@pytest.mark.parametrize("shape", [(128, 128), (100, 700)])
def test_gist_feature_names_identify_grating(shape):
    image = make_grating(shape, 128 * 0.3 / 1.85**2, 45)
    image[: shape[0] * 3 // 4] = image[:, shape[1] // 4 :] = 0
    table = GistFeatures().set_output(transform="pandas").fit_transform([image])
    assert table.iloc[0].idxmax() == "intensity_scale2_angle45_row3_col0"


def test_gist_is_robust_to_gain_offset_and_outliers():
    with_outlier = IMAGE.copy()
    with_outlier[5, 5] = 1e3
    original, rescaled, outlier_features = GistFeatures().fit_transform(
        [IMAGE, 4000 * IMAGE + 900, with_outlier]
    )
    assert_allclose(rescaled, original, atol=1e-4)
    assert np.median(np.abs(outlier_features / original - 1)) < 0.02


def test_gist_mirror_gives_flip_invariance():
    pair = [IMAGE, IMAGE[:, ::-1]]
    assert_allclose(*GistFeatures(mirror=True).fit_transform(pair), atol=1e-5)
    assert not np.allclose(*GistFeatures().fit_transform(pair), atol=1e-2)


def test_gist_concatenates_channels():
    planes = [IMAGE, IMAGE[::-1]]
    multichannel = GistFeatures(channel_axis=-1).fit_transform([np.dstack(planes)])
    assert_array_equal(multichannel[0], GistFeatures().fit_transform(planes).ravel())


def test_gist_rejects_wavelengths_above_size():
    with pytest.raises(ValueError, match="at most 4 scales"):
        GistFeatures(size=32).fit([IMAGE])


def test_gist_pipeline_ranks_images_of_mixed_sizes():
    rng = np.random.default_rng(0)
    y = np.arange(18) % 3
    images = [
        make_grating((40 + i, 50), 5, 0) * level + rng.normal(size=(40 + i, 50))
        for i, level in enumerate(y / 2)
    ]
    model = make_pipeline(GistFeatures(size=32, n_scales=3), RelativeAttributeRanker())
    assert cross_val_score(model, images, y, cv=StratifiedKFold(2)).mean() > 0.95


def test_gist_uses_all_cores_by_default(monkeypatch):
    counts = []

    def record_thread_count(function, items, n_threads):
        counts.append(n_threads)
        return list(map(function, items))

    monkeypatch.setattr("skexpert.features._gist.map_in_threads", record_thread_count)
    GistFeatures().fit_transform([IMAGE])
    assert counts == [get_thread_count(None)]
