import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from skexpert import Image
from skexpert.sections import _flow, optical_flow, warp

METHODS = sorted(_flow._METHODS)


def compute_endpoint_error(flow, expected):
    return np.linalg.norm(flow - expected, axis=-1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shift", [(2, -1), (-7, 24), (25, 0)])
def test_flow_recovers_global_shift_despite_intensity_change(make_texture, method, shift):
    scene = make_texture((150, 160))
    fixed = scene[30:110, 30:120]
    moving = 40 * np.roll(scene, shift, (0, 1))[30:110, 30:120] + 100
    flow = optical_flow(fixed, moving, method)
    assert flow.dtype == np.float32
    assert np.percentile(compute_endpoint_error(flow, shift), 80) < 0.5


@pytest.mark.parametrize("method", METHODS)
def test_flow_recovers_smooth_deformation(make_texture, method):
    moving = make_texture((96, 96))
    truth = 1.5 * make_texture((96, 96, 2), (16, 16, 0), seed=1)
    fixed = ndimage.map_coordinates(moving, np.indices((96, 96)) + truth.transpose(2, 0, 1))
    assert np.median(compute_endpoint_error(optical_flow(fixed, moving, method), truth)) < 0.5


def test_flow_tracks_object_on_constant_background():
    fixed = np.zeros((96, 96))
    fixed[30:50, 30:50] = 1
    flow = optical_flow(fixed, np.roll(fixed, (3, 9), (0, 1)))
    assert compute_endpoint_error(flow[30:50, 30:50], (3, 9)).mean() < 0.5


@pytest.mark.parametrize("method", METHODS)
def test_flow_is_zero_for_constant_sections(make_texture, method):
    section = make_texture((96, 96))
    blank = np.full((96, 96), 7)
    for pair in ((section, blank), (blank, section), (blank, blank)):
        assert not optical_flow(*pair, method).any()


def test_flow_is_zero_for_unrelated_sections(make_texture):
    assert not optical_flow(make_texture((96, 96)), np.random.default_rng(1).random((96, 96))).any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("defect_index", [0, 1])
def test_flow_of_defect_equals_global_shift(make_texture, method, defect_index):
    scene = make_texture((96, 128))
    pair = [scene.copy(), np.roll(scene, (6, -9), (0, 1))]
    pair[defect_index][:, :50] = -5
    assert np.percentile(compute_endpoint_error(optical_flow(*pair, method), (6, -9)), 90) < 1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 60), (12, 100), (100, 12), (2, 3), (31, 33)])
def test_flow_handles_narrow_sections(method, shape):
    fixed = np.random.default_rng(0).random(shape)
    flow = optical_flow(fixed, fixed, method)
    assert flow.shape == (*shape, 2)
    assert_allclose(flow, 0, atol=0.1)


def test_flow_handles_width_above_opencv_remap_limit(make_texture):
    fixed = make_texture((6, 33_000))
    flow = optical_flow(fixed, np.roll(fixed, 10, axis=1))
    assert np.percentile(compute_endpoint_error(flow, (0, 10)), 99) < 0.5
    assert_allclose(warp(np.roll(fixed, 10, axis=1), np.rint(flow))[:, :-10], fixed[:, :-10])


@pytest.mark.parametrize("method", METHODS)
def test_flow_is_independent_of_threads_dtype_and_layout(make_texture, method):
    fixed, moving = (make_texture((2, 70, 90), (1, 2, 2)) * 25 + 128).astype(np.uint8)
    moving = np.roll(moving, 2, axis=0)
    expected = optical_flow(fixed, moving, method, n_jobs=1)
    assert expected.any()
    other = np.asfortranarray(fixed, ">f8"), moving.astype(np.int32)
    assert_array_equal(optical_flow(*other, method, n_jobs=3), expected)


def test_flow_handles_color_sections(make_texture):
    fixed = make_texture((64, 64, 3), (2, 2, 0))
    moving = np.roll(fixed, 2, axis=0)
    flow = optical_flow(fixed, moving, channel_axis=-1)
    assert np.median(compute_endpoint_error(flow, (2, 0))) < 0.2
    assert_array_equal(optical_flow(*(Image(x, channel_axis=-1) for x in (fixed, moving))), flow)


def test_flow_callable_gets_grayscale_and_opencv_thread_limit(make_texture):
    before = cv2.getNumThreads()

    def estimate_flow(fixed, moving):
        assert fixed.shape == moving.shape == (20, 30)
        assert fixed.dtype == np.float32
        assert abs(fixed.mean() - 0.5) < 0.1
        return np.full((20, 30, 2), cv2.getNumThreads())

    section = 1000 * make_texture((20, 30))
    assert_array_equal(optical_flow(section, section, estimate_flow, n_jobs=5), 5)
    assert cv2.getNumThreads() == before
    assert not optical_flow(section, section[::-1], None).any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method": "farneback"}, "method must be one of"),
        ({"method": lambda a, b: np.zeros((2, 8, 9))}, r"shape \(8, 9, 2\)"),
        ({"method": lambda a, b: np.full((8, 9, 2), np.nan)}, "result contains NaN"),
        ({"moving": np.zeros((9, 8))}, "moving has"),
        ({"moving": np.zeros((8, 9, 3))}, "channel_axis=-1"),
        ({"fixed": np.full((8, 9), np.nan)}, "fixed contains NaN"),
    ],
)
def test_optical_flow_rejects_invalid_input(overrides, message):
    with pytest.raises(ValueError, match=message):
        optical_flow(**{"fixed": np.zeros((8, 9)), "moving": np.zeros((8, 9)), **overrides})


@pytest.mark.parametrize("n_channels", [1, 3, 130])
@pytest.mark.parametrize("order", [0, 1])
def test_warp_matches_scipy(n_channels, order):
    rng = np.random.default_rng(0)
    moving = rng.integers(0, 200, (9, 13, n_channels), dtype=np.uint8)
    flow = rng.normal(0, 4, (9, 13, 2)).astype(np.float32)
    flow[0, 0] = 1e30
    points = np.indices((9, 13)) + flow.transpose(2, 0, 1).clip(max=99)
    expected = [
        ndimage.map_coordinates(channel, points, float, order, mode="nearest")
        for channel in moving.transpose(2, 0, 1)
    ]
    result = warp(moving, flow, order=order)
    assert result.dtype == (np.float32 if order else np.uint8)
    assert_allclose(result, np.stack(expected, axis=-1), atol=1e-3)
