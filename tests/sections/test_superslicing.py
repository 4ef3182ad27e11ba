import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.interpolate import CubicSpline
from sklearn import config_context
from sklearn.pipeline import make_pipeline

from skexpert import (
    ConvolutionalSegmenter,
    Image,
    NeighborSectionFeatures,
    PixelFeatures,
    SuperSlicingTransformer,
)
from skexpert._core.feature_pipelines import transform_lazily
from skexpert._core.lazy.operations import map_overlap
from skexpert.sections import _superslicing


@pytest.fixture
def make_frames(make_texture):
    """Return a function that makes synthetic frames of a drifting, slowly changing texture."""

    def make_drifting_frames(n_frames, size=48, speed=(0.6, -1.1)):
        scene = make_texture((n_frames, size, size), (8, 1.5, 1.5))
        moved = [
            ndimage.shift(s, np.multiply(speed, t), mode="grid-wrap") for t, s in enumerate(scene)
        ]
        return 100 + 20 * np.array(moved)

    return make_drifting_frames


def average_frames(frames, n):
    return frames.reshape(-1, n, *frames.shape[1:]).mean(axis=1)


def run_superslicing(stack, *args, **kwargs):
    return SuperSlicingTransformer(*args, **kwargs).fit_transform([stack])[0]


def compute_rms(difference):
    return np.sqrt(np.mean(np.square(difference)))


@pytest.mark.parametrize(
    ("n", "flow"), [(2, "dis"), (3, "dis"), (5, "dis"), (3, "sift"), (3, "tvl1")]
)
def test_superslicing_outperforms_cubic_interpolation_and_zero_flow(make_frames, n, flow):
    truth = make_frames(6 * n)
    sections = average_frames(truth, n)
    result = run_superslicing(sections, n, flow=flow).data
    cubic = CubicSpline(range(6), sections)((np.arange(6 * n) + 0.5) / n - 0.5)
    without_flow = run_superslicing(sections, n, flow=None).data
    errors = [compute_rms((x - truth)[n:-n]) for x in (result, cubic, without_flow)]
    assert errors[0] < 0.8 * min(errors[1:])
    assert_allclose(average_frames(result, n), sections, atol=0.05)


def test_refinement_corrects_inaccurate_flow(make_frames):
    truth = make_frames(18)

    def compute_error(n_refinements):
        options = {"flow": lambda a, b: np.zeros((*a.shape, 2)), "n_refinements": n_refinements}
        return compute_rms(run_superslicing(average_frames(truth, 3), **options) - truth)

    assert compute_error(4) < 0.7 * compute_error(0)


def test_smoothness_removes_noise(make_frames):
    truth = make_frames(18)
    noisy = average_frames(truth, 3) + np.random.default_rng(0).normal(0, 8, (6, 48, 48))
    assert compute_rms(run_superslicing(noisy, smoothness=100) - truth) < 0.9 * compute_rms(
        run_superslicing(noisy) - truth
    )


def test_output_preserves_units_and_updates_spacing_and_affine(make_frames):
    sections = average_frames(make_frames(12), 3)
    affine = np.array([[0, 0, 4, 7], [0, 4, 0, 8], [60, 0, 0, 9], [0, 0, 0, 1]])
    result = run_superslicing(Image(sections, (60, 4, 4), "nm", affine=affine))
    assert (result.shape, result.dtype) == ((12, 48, 48), np.float32)
    assert (result.spacing, result.unit, result.normalized) == ((20, 4, 4), "nm", False)
    assert_allclose(result.affine @ (4, 2, 3, 1), affine @ (1, 2, 3, 1))
    assert_allclose(result.affine @ (0, 0, 0, 1), (7, 8, -11, 1))
    for scale in (2.0**-60, 2.0**60):
        assert_allclose(run_superslicing(sections * scale).data / scale, result, atol=1e-3)


def test_channels_output_is_ordered_by_subframe(make_frames):
    gray = average_frames(make_frames(12), 3)
    color = np.stack([gray, 2 * gray + 50], axis=-1)
    subframes = run_superslicing(color, channel_axis=-1)
    assert_allclose(subframes[..., 0], run_superslicing(gray), atol=0.2)
    assert_allclose(subframes[..., 1], 2 * subframes[..., 0] + 50, atol=0.2)
    model = SuperSlicingTransformer(output="channels", channel_axis=-1)
    (channels,) = model.fit_transform([color])
    names = model.get_feature_names_out(["r", "g"]).tolist()
    assert channels.shape == (4, 48, 48, 6)
    assert_array_equal(channels[..., names.index("subframe2_r")], subframes[2::3, ..., 0])
    assert_array_equal(channels[..., names.index("subframe0_g")], subframes[0::3, ..., 1])


@pytest.mark.parametrize("shape", [(1, 9, 9), (2, 9, 9), (2, 1, 1), (3, 1, 40), (3, 12, 100)])
@pytest.mark.parametrize("n", [1, 2, 32])
def test_subframes_of_small_stacks_average_to_sections(shape, n):
    sections = np.random.default_rng(0).integers(0, 255, shape, dtype=np.uint8)
    assert_allclose(average_frames(run_superslicing(sections, n).data, n), sections, atol=0.1)


def test_superslicing_recovers_constant_stacks_and_ramps():
    assert_array_equal(run_superslicing(np.full((3, 8, 8), 7)), 7)
    ramp = np.arange(30.0)[:, None, None] * np.ones((8, 8))
    assert_allclose(run_superslicing(average_frames(ramp, 3))[9:-9], ramp[9:-9], atol=0.2)


def test_output_is_finite_with_outlier(make_frames):
    sections = average_frames(make_frames(12), 3)
    sections[1, 5, 5] = 1e30
    assert np.isfinite(run_superslicing(sections)).all()


def test_blank_section_stays_blank_and_does_not_affect_others(make_frames):
    truth = make_frames(21)
    sections = average_frames(truth, 3)
    sections[3] = 0
    result = run_superslicing(sections)
    assert abs(result[9:12]).max() < 2
    assert compute_rms(np.delete(result - truth, np.s_[9:12], 0)) < compute_rms(
        truth - average_frames(truth, 3).repeat(3, 0)
    )


def test_misalignment_is_not_treated_as_motion(make_frames):
    truth = make_frames(18, 96, (0, 0))
    truth[9:] = np.roll(truth[9:], 25, axis=2)
    error = run_superslicing(average_frames(truth, 3)) - truth
    assert compute_rms(error[6:12, :, 30:-30]) < 1


def test_blocks_match_global_solve(make_frames, monkeypatch):
    sections = average_frames(make_frames(54, 96), 3)
    single_block = run_superslicing(sections).data
    monkeypatch.setattr(_superslicing, "_BLOCK_DEPTH_RANGE", (6, 6))
    monkeypatch.setattr(_superslicing, "_MAX_BLOCK_SIZE", 48)
    monkeypatch.setattr(_superslicing, "_IN_PLANE_HALO", 24)
    assert 0 < compute_rms(run_superslicing(sections) - single_block) < 0.02 * sections.std()


def test_peak_memory_is_independent_of_depth():
    def measure_peak_bytes(depth):
        sections = np.random.default_rng(0).random((depth, 64, 64), np.float32)
        model = SuperSlicingTransformer(flow=None, n_refinements=0).fit([sections])
        tracemalloc.start()
        (result,) = model.transform([sections])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - result.nbytes

    assert measure_peak_bytes(288) < 1.1 * measure_peak_bytes(72)


@pytest.mark.parametrize("output", ["stack", "channels"])
def test_lazy_reads_match_and_solve_each_block_once(make_frames, monkeypatch, output):
    monkeypatch.setattr(_superslicing, "_BLOCK_DEPTH_RANGE", (2, 2))
    image = Image(average_frames(make_frames(21, 24), 3)[..., None], channel_axis=-1)
    model = SuperSlicingTransformer(output=output, n_jobs=1).fit([image])
    (expected,) = model.transform([image])
    solves, recover = [], _superslicing.recover_subframes
    monkeypatch.setattr(
        _superslicing, "recover_subframes", lambda *a: solves.append(1) or recover(*a)
    )
    with config_context(working_memory=0.001):
        lazy = transform_lazily(model.set_params(n_jobs=3), image).data
        assert_array_equal(map_overlap(np.copy, lazy, lazy.shape[-1], (1, 4, 4)), expected)
    assert len(solves) == 4


def test_nested_features_match_pipeline(make_frames):
    sections = average_frames(make_frames(12, 32), 3)
    steps = SuperSlicingTransformer(output="channels"), PixelFeatures("gaussian", (1,))
    (piped,) = make_pipeline(*steps, NeighborSectionFeatures()).fit_transform([sections])
    (nested,) = NeighborSectionFeatures(make_pipeline(*steps)).fit_transform([sections])
    assert_array_equal(nested, piped)
    with pytest.raises(ValueError, match="features must keep the image's shape"):
        NeighborSectionFeatures(SuperSlicingTransformer()).fit_transform([sections])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_pipeline_with_stack_output_names_channels_output(make_frames, is_calibrated):
    sections = make_frames(4, 32)
    labels = sections > sections.mean()
    if is_calibrated:
        sections, labels = (Image(data, (50, 4, 4), "nm") for data in (sections, labels))
    model = make_pipeline(SuperSlicingTransformer(flow=None), ConvolutionalSegmenter())
    with pytest.raises(ValueError, match=r'\(12, 32, 32\).*output="channels"'):
        model.fit([sections], [labels])


@pytest.mark.parametrize("options", [{"n_subframes": 33}, {"output": "frames"}, {"flow": "lk"}])
def test_superslicing_rejects_invalid_parameters(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        run_superslicing(np.zeros((2, 8, 8)), **options)


def test_misalignment_does_not_amplify_noise(make_frames):
    rng = np.random.default_rng(0)
    sections = make_frames(6, 64, (0, 0)) + rng.normal(0, 10, (6, 64, 64))
    sections = np.array([np.roll(s, (4 * z, 11 * z), (0, 1)) for z, s in enumerate(sections)])
    relative_noise = np.diff(run_superslicing(sections)).std(axis=(1, 2)) / np.diff(sections).std()
    assert relative_noise.max() < 1.4
