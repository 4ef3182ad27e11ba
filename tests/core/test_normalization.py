import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skexpert import Image
from skexpert._core.normalization import compute_robust_range, normalize_image


def make_tissue(*shape):
    return np.random.default_rng(0).normal(120, 25, shape).clip(1, 255).astype(np.uint8)


def normalize_array(data, normalize="robust", **options):
    return np.asarray(normalize_image(Image(data, **options), normalize).data)


class CountingArray:
    """An array that counts the pixels read from it."""

    def __init__(self, data):
        self._data, self.shape, self.dtype, self.n_read = data, data.shape, data.dtype, 0

    def __getitem__(self, region):
        self.n_read += self._data[region].size
        return self._data[region]


def test_range_is_three_deviations_around_the_mean():
    assert_allclose(np.ravel(compute_robust_range(Image(make_tissue(300, 300)))), [45, 195], atol=2)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.uint16) * 257,
        lambda x: (x.astype(np.int16) * 16 - 1000).astype(">i2"),
        lambda x: x / np.float32(255),
        lambda x: x * 1e-12,
        lambda x: x + 1e9,
    ],
)
def test_unit_of_intensity_does_not_matter(convert):
    assert_allclose(
        normalize_array(convert(make_tissue(40, 50))),
        normalize_array(make_tissue(40, 50)),
        atol=1e-6,
    )


def test_hot_pixels_barely_matter_and_are_not_clipped():
    clean = make_tissue(64, 64).astype(np.uint16)
    hot = clean.copy()
    hot[0, :3] = 65535, 60000, 30000
    assert_allclose(normalize_array(hot)[1:], normalize_array(clean)[1:], atol=0.01)
    assert normalize_array(hot)[0, 0] > 100


@pytest.mark.parametrize("value", [0, 255])
def test_wide_border_barely_matters(value):
    framed = np.pad(make_tissue(64, 64), 40, constant_values=value)
    assert_allclose(
        normalize_array(framed)[40:-40, 40:-40], normalize_array(make_tissue(64, 64)), atol=0.01
    )


@pytest.mark.parametrize("shape", [(31, 40), (601, 530), (7, 301, 250), (70, 65, 81)])
def test_flips_and_transpositions_give_exactly_the_same_range(shape):
    data = make_tissue(*shape)
    expected = compute_robust_range(Image(data))
    for transformed in (
        data.T,
        data.swapaxes(-1, -2),
        *(np.flip(data, a) for a in range(data.ndim)),
    ):
        assert_array_equal(compute_robust_range(Image(transformed)), expected)


@pytest.mark.parametrize("shape", [(10**5, 10**5), (3, 10**4, 10**4), (5000,) * 3, (1, 10**6)])
def test_reads_are_bounded(shape):
    data = CountingArray(np.broadcast_to(np.uint8(7), shape))
    normalize_image(Image(data))
    assert 100_000 < data.n_read <= 2**19  # A flat volume is probed twice.


def test_lazy_and_in_memory_agree():
    assert_array_equal(
        normalize_array(CountingArray(make_tissue(600, 700))),
        normalize_array(make_tissue(600, 700)),
    )


def test_nan_in_a_lazy_array_is_rejected_when_read():
    with pytest.raises(ValueError, match="NaN"):
        normalize_array(CountingArray(np.full((4, 4), np.nan)), None)


def test_channels_are_normalized_separately():
    gray = make_tissue(20, 20)
    result = normalize_array(np.stack([gray, gray * 100.0], axis=-1), channel_axis=-1)
    assert_allclose(result, np.repeat(normalize_array(gray), 2, axis=-1), atol=1e-6)


@pytest.mark.parametrize("value", [0, 7, -1e30])
def test_flat_image_is_mid_gray(value):
    assert_allclose(normalize_array(np.full((4, 4), value)), 0.5)


@pytest.mark.parametrize("n_bright", [1, 5000])
def test_mask_keeps_its_contrast(n_bright):
    result = normalize_array((np.arange(10_000) < n_bright).reshape(100, 100))
    assert np.isfinite(result).all()
    assert np.ptp(result) > 0.3


def test_range_and_none_override_robust():
    data = make_tissue(5, 6)
    assert_array_equal(normalize_array(data, None), data[..., None].astype(np.float32), strict=True)
    assert_allclose(normalize_array(data, (100, 300))[..., 0], (data - 100.0) / 200, atol=1e-7)


def test_only_the_first_step_normalizes():
    once = normalize_image(Image(make_tissue(5, 6)), (0, 255))
    assert once.normalized
    for again in (normalize_image(once), normalize_image(once, (5, 6))):
        assert_array_equal(again.data, once.data)
        assert again.source is once.source


@pytest.mark.parametrize("normalize", ["minmax", True, (1, 1), (0, np.inf), (0, 1, 2), ("a", "b")])
def test_invalid_setting_is_rejected(normalize):
    with pytest.raises(ValueError, match="normalize must be"):
        normalize_array(make_tissue(4, 4), normalize)
