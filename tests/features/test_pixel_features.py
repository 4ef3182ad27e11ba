import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from sklearn import config_context
from sklearn.exceptions import NotFittedError

from skexpert import Image, PixelFeatures
from skexpert._core.feature_pipelines import transform_lazily
from skexpert._core.lazy.operations import get_array_tiles
from skexpert.features import FEATURE_NAMES, _filter_bank, _whole_section, _windows


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


@pytest.mark.parametrize("name", FEATURE_NAMES)
@pytest.mark.parametrize(
    ("shape", "spacing"), [((75, 150), None), ((40, 45), (1.3, 1)), ((14, 30, 31), (3, 1, 1))]
)
def test_lazy_region_matches_full_result(name, shape, spacing):
    image = Image(make_noise(*shape), spacing)
    bank = PixelFeatures(name, (0.7, 3), n_jobs=1).fit([image])
    expected = bank.transform([image])[0].data
    lazy = transform_lazily(bank.set_params(n_jobs=3), image).data
    rng = np.random.default_rng(1)
    regions = [tuple(slice(*np.sort(rng.choice(n + 1, 2, False))) for n in shape) for _ in range(4)]
    for region in [*regions, (slice(0, 1),) * len(shape), tuple(slice(n - 1, n) for n in shape)]:
        assert_array_equal(lazy[region], expected[region])


def test_tiled_features_match_untiled():
    image = Image(make_noise(5, 40, 300), (8, 1, 1))
    bank = PixelFeatures("all", (1, 2))
    expected = bank.fit_transform([image])[0]
    with config_context(working_memory=1):
        assert len(get_array_tiles(transform_lazily(bank, image).data)) > 1
        assert_array_equal(bank.transform([image])[0], expected)


@pytest.mark.parametrize("normalize", ["robust", None])
@pytest.mark.parametrize(
    "image",
    [
        np.zeros((20, 21)),
        np.full((2, 9, 9), -7),
        make_noise(1, 1),
        make_noise(1, 70),
        make_noise(70, 1),
        make_noise(1, 9, 8),
    ],
    ids=lambda image: str(image.shape),
)
def test_features_are_finite_for_constant_and_tiny_images(image, normalize):
    bank = PixelFeatures("all", (0.1, 4), normalize=normalize)
    result = bank.fit_transform([image])[0]
    names = bank.get_feature_names_out()
    assert result.shape == (*image.shape, len(set(names)))
    assert np.isfinite(result).all()


def test_channels_and_sections_are_filtered_separately():
    image = make_noise(3, 20, 22, 2)
    bank = PixelFeatures("all", 2, per_section=True, channel_axis=-1, normalize=(0, 255))
    result = bank.fit_transform([image])[0]
    single = PixelFeatures("all", 2, normalize=(0, 255))
    expected = single.fit_transform([image[1, ..., 0], image[1, ..., 1]])
    assert_array_equal(result[1], np.concatenate(expected, -1))
    names = single.get_feature_names_out()
    assert list(bank.get_feature_names_out(["a", "b"])) == [*("a_" + names), *("b_" + names)]
    assert bank.get_feature_names_out()[-1] == "channel1_" + names[-1]


def test_feature_names_match_output_channels():
    image = make_noise(20, 22)
    full_bank = PixelFeatures("all", (1, 2))
    result = full_bank.fit_transform([image])[0]
    columns = list(full_bank.get_feature_names_out())
    for name in FEATURE_NAMES:
        bank = PixelFeatures(name, 2).fit([image])
        column_indices = [columns.index(column) for column in bank.get_feature_names_out()]
        assert all(columns[k].startswith(name) for k in column_indices)
        assert_array_equal(bank.transform([image])[0], result[..., column_indices])


def test_output_preserves_calibration_and_source():
    image = Image(make_noise(3, 9, 10), (5, 1, 1), "nm")
    result = PixelFeatures().fit_transform([image])[0]
    assert (result.spacing, result.unit, result.channel_axis) == ((5, 1, 1), "nm", -1)
    assert result.normalized
    assert result.dtype == np.float32
    assert_array_equal(result.source, result[..., :1])
    brighter = PixelFeatures(spacing=(5, 1, 1)).fit_transform([image * 3.0 + 1000])[0]
    assert_allclose(brighter, result, atol=1e-6)


def test_opencv_thread_count_is_restored():
    before = cv2.getNumThreads()
    PixelFeatures("ray", n_jobs=1).fit_transform([make_noise(9, 9)])
    assert cv2.getNumThreads() == before


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"features": "gauss"}, r"names among intensity, gaussian.*\['gauss'\]"),
        ({"features": []}, "names among"),
        ({"scales": []}, "scales must be"),
        ({"scales": (1, 0)}, "above 0"),
        ({"scales": np.nan}, "above 0"),
        ({"scales": 1e6}, "at most 256"),
        ({"scales": [(1, 2)]}, "scales must be"),
        ({"spacing": (1, 1, 1)}, "describes a volume"),
    ],
)
def test_fit_rejects_invalid_parameters(params, message):
    with pytest.raises(ValueError, match=message):
        PixelFeatures(**params).fit([make_noise(5, 5)])


def test_feature_names_require_fit_and_one_name_per_channel():
    with pytest.raises(NotFittedError):
        PixelFeatures().get_feature_names_out()
    with pytest.raises(ValueError, match="number of channels"):
        PixelFeatures().fit([make_noise(5, 5)]).get_feature_names_out(["a", "b"])


def test_section_features_are_cached_across_tiles(monkeypatch):
    image = Image(make_noise(3, 100, 120, 2), channel_axis=-1)
    bank = PixelFeatures(("gaussian", "lipschitz", "ray"), 1, per_section=True)
    expected = bank.fit_transform([image])[0]
    calls, detect_edges = [], _whole_section._detect_edges
    monkeypatch.setattr(
        _whole_section, "_detect_edges", lambda g: calls.append(1) or detect_edges(g)
    )
    monkeypatch.setattr(_filter_bank, "_LARGE_SECTION_PIXELS", 1000)
    with config_context(working_memory=4):
        assert len(get_array_tiles(transform_lazily(bank, image).data)) > 10
        assert_array_equal(bank.transform([image])[0], expected)
    assert len(calls) == 3 * 2


@pytest.mark.parametrize("shape", [(140, 1100), (70, 5, 6), (2, 3, 600)])
def test_filters_match_scipy_across_block_boundaries(shape):
    image = make_noise(*shape).astype(np.float32)
    result = PixelFeatures(("gaussian", "maximum"), 2, normalize=None).fit_transform([image])[0]
    assert_allclose(result[..., 0], ndimage.gaussian_filter(image, 2), rtol=1e-5)
    assert_array_equal(result[..., 1], ndimage.maximum_filter(image, 5))


def test_window_filters_are_independent_of_tile_size(monkeypatch):
    image = make_noise(6, 9, 10)
    bank = PixelFeatures(("median", "bilateral"), 2)
    expected = bank.fit_transform([image])[0]
    monkeypatch.setattr(_windows, "_MAX_READS_PER_CALL", 1)
    assert_array_equal(bank.transform([image])[0], expected)


def test_spacing_is_ignored_if_fitted_without_spacing():
    volume = make_noise(6, 12, 12)
    bank = PixelFeatures("gaussian", 2).fit([volume])
    uncalibrated, calibrated = bank.transform([volume, Image(volume, (50, 4, 4), "nm")])
    assert_array_equal(calibrated, uncalibrated)
    assert calibrated.spacing == (50, 4, 4)
