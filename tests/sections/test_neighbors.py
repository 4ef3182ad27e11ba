import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from sklearn import config_context
from sklearn.pipeline import make_pipeline

from skexpert import Image, NeighborSectionFeatures
from skexpert._core.base import ImageTransformer
from skexpert._core.feature_pipelines import transform_lazily
from skexpert._core.lazy.operations import get_array_tiles, map_overlap
from skexpert._core.normalization import normalize_image
from skexpert.sections import _flow, optical_flow, warp


class RecordingMeanFilter(ImageTransformer):
    """Computes each channel's 3x3 mean, and records the shape of each block that it filters."""

    block_shapes = []  # noqa: RUF012

    def _transform_image(self, image):
        def filter_block(block):
            self.block_shapes.append(block.shape)
            return ndimage.correlate(block, np.full((1, 3, 3, 1), 1 / 9))

        image = normalize_image(image)
        return image.replace(
            data=map_overlap(filter_block, image.data, image.n_channels, (0, 1, 1))
        )

    def get_feature_names_out(self, input_features=None):
        return np.array(["blur"], object)


@pytest.fixture
def stack(make_texture):
    scene = make_texture((5, 100, 120), (2, 2, 2))
    return np.stack([np.roll(s, (3 * z, -4 * z), (0, 1)) for z, s in enumerate(scene)])


def test_channel_order_is_current_previous_next(stack):
    (result,) = NeighborSectionFeatures(RecordingMeanFilter()).fit_transform([stack])
    blurred = RecordingMeanFilter().fit_transform([stack])[0][..., 0]
    assert_array_equal(result[..., 0], blurred)
    inner = np.s_[12:-12, 12:-12]
    for channel, other in ((1, 1), (2, 3)):
        expected = warp(blurred[other], optical_flow(stack[2], stack[other]))
        assert_allclose(result[2, ..., channel][inner], expected[inner], atol=0.02)
        assert abs(expected - blurred[2]).mean() < 0.5 * abs(blurred[other] - blurred[2]).mean()


@pytest.mark.parametrize("flow", [None, "dis"])
def test_end_sections_repeat_their_features(flow):
    stacks = [np.ones((n, 6, 7)) * (np.arange(n) + 10 * n)[:, None, None] for n in (1, 2, 3)]
    results = NeighborSectionFeatures(flow=flow, normalize=None).fit_transform(stacks)
    assert results[0][:, 3, 3].tolist() == [[10, 10, 10]]
    assert results[1][:, 3, 3].tolist() == [[20, 20, 21], [21, 20, 21]]
    assert results[2][:, 3, 3].tolist() == [[30, 30, 31], [31, 30, 32], [32, 31, 32]]


def test_unmatched_pixels_repeat_their_features(stack):
    def make_downward_flow(fixed, moving):
        return np.full((*fixed.shape, 2), (25, 0))

    (result,) = NeighborSectionFeatures(flow=make_downward_flow, normalize=None).fit_transform(
        [stack]
    )
    assert_array_equal(result[0, :-25, :, 2], stack[1, 25:])
    assert_array_equal(result[0, -25:, :, 2], stack[0, -25:])

    stack[1] = 0
    stack[3, :, :60] = 0
    (result,) = NeighborSectionFeatures(normalize=None).fit_transform([stack])
    assert_array_equal(result[2, ..., 1], stack[2])
    assert_array_equal(result[2, :, :55, 2], stack[2, :, :55])
    assert (result[2, :90, 70:, 2] != stack[2, :90, 70:]).all()


@pytest.mark.parametrize("cell_size", [1024, 64])
def test_neighbor_features_are_independent_of_tiles_and_threads(stack, cell_size, monkeypatch):
    monkeypatch.setattr(_flow, "_MAX_CELL_SIZE", cell_size)
    monkeypatch.setattr(_flow, "_CELL_HALO", 16)
    model = NeighborSectionFeatures(
        [RecordingMeanFilter(), make_pipeline(RecordingMeanFilter(), RecordingMeanFilter())],
        n_jobs=1,
    ).fit([stack])
    (expected,) = model.transform([stack])
    assert expected.shape == (*stack.shape, 6)
    with config_context(working_memory=8):
        lazy = transform_lazily(model.set_params(n_jobs=3), Image(stack)).data
        assert len(get_array_tiles(lazy)) > 2
        assert_array_equal(lazy, expected)
    rng = np.random.default_rng(0)
    for _ in range(20):
        region = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in stack.shape)
        assert_array_equal(lazy[region], expected[region])


def test_sequential_reads_compute_flows_and_features_once(stack):
    pairs = []

    def record_flow_call(fixed, moving):
        pairs.append(fixed.shape)
        return np.ones((*fixed.shape, 2))

    model = NeighborSectionFeatures(RecordingMeanFilter(), record_flow_call).fit([stack])
    lazy = transform_lazily(model, Image(stack)).data
    RecordingMeanFilter.block_shapes.clear()
    for z in range(5):
        lazy[z : z + 1, :, :]
    assert sum(shape[0] for shape in RecordingMeanFilter.block_shapes) == 5
    lazy[:, 10:20, 10:20]
    assert len(pairs) == 8
    assert RecordingMeanFilter.block_shapes[-1] == (5, 13, 13, 1)


def test_neighbor_features_preserve_calibration_and_name_channels(stack):
    image = Image(np.stack([stack, -stack], -1), (50, 4, 4), "nm", -1)
    model = NeighborSectionFeatures(flow=None)
    (result,) = model.fit_transform([image])
    assert (result.spacing, result.unit, result.channel_axis) == ((50, 4, 4), "nm", -1)
    assert result.normalized
    assert_array_equal(result.source, result[..., :2])
    names = ["a", "b", "previous_a", "previous_b", "next_a", "next_b"]
    assert model.get_feature_names_out(["a", "b"]).tolist() == names
    model = NeighborSectionFeatures(RecordingMeanFilter()).fit([stack])
    assert model.get_feature_names_out().tolist() == ["blur", "previous_blur", "next_blur"]


def test_neighbor_features_reject_2d_samples(stack):
    with pytest.raises(ValueError, match=r"needs 3-D samples"):
        NeighborSectionFeatures().fit(stack)


@pytest.mark.parametrize(("working_memory", "expected"), [(1, 2), (1024, 16)])
def test_concurrent_flows_are_limited_by_working_memory(working_memory, expected, monkeypatch):
    counts = set()

    def record_thread_count(function, items, n_threads):
        counts.add(n_threads)
        return list(map(function, items))

    monkeypatch.setattr("skexpert.sections._neighbors.map_in_threads", record_thread_count)
    with config_context(working_memory=working_memory):
        NeighborSectionFeatures(n_jobs=16).fit_transform([np.zeros((2, 48, 48))])
    assert counts == {expected}
