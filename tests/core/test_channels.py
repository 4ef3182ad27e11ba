"""Channels are matched by name where both the training and the new images have names."""

import pickle

import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from skexpert import Image, PixelFeatures
from skexpert._core.exceptions import ChannelNameError
from skexpert.io import RegionArray

PIXELS = np.random.default_rng(0).normal(size=(12, 14, 3)).astype(np.float32)
NAMES = ("DAPI", "GFP", "RFP")


def make_image(indices, names=NAMES, convert=np.asarray):
    selected_names = names and [names[index] for index in indices]
    return Image(convert(PIXELS[..., indices]), channel_axis=-1, channel_names=selected_names)


@pytest.fixture
def model():
    return PixelFeatures("gaussian", 1, normalize="robust").fit([make_image([0, 1])])


@pytest.mark.parametrize("convert", [np.asarray, da.from_array, zarr.array])
@pytest.mark.parametrize("indices", [[1, 0], [2, 1, 0]])
@pytest.mark.parametrize("names", [NAMES, ("dapi", "gfp", "rfp")])
def test_transform_selects_channels_by_name(model, indices, names, convert):
    images = [make_image(indices, names, convert), make_image([0, 1], names=None)]
    actual, expected = model.transform(images)
    assert_array_equal(actual, expected)


def test_channel_selection_is_lazy_and_ignores_tiny_chunks():
    volume = np.random.default_rng(0).normal(size=(4, 48, 64, 3)).astype(np.float32)
    volume[..., 2] = np.nan  # The model does not use this channel.
    regions = []

    def read_region(region):
        regions.append(region)
        return volume[region]

    expected_image = Image(volume[..., [1, 0]], channel_axis=-1, channel_names=("GFP", "DAPI"))
    model = PixelFeatures("gaussian", 1).fit([expected_image])
    data = RegionArray(read_region, volume.shape, volume.dtype)
    (features,) = model.transform([Image(data, channel_axis=-1, channel_names=NAMES)])
    assert isinstance(features.data, da.Array)
    assert_array_equal(features, model.transform([expected_image])[0])
    assert len(regions) < 20


def test_lazy_channel_selection_rejects_nan(model):
    image = make_image([1, 0], convert=lambda pixels: da.from_array(pixels * np.nan))
    with pytest.raises(ValueError, match=r"X\[0\] contains NaN"):
        np.asarray(model.transform([image])[0])


def test_channel_name_error_has_sample_index_and_cause(model):
    with pytest.raises(ChannelNameError, match="channel_names=None") as raised:
        model.transform([make_image([0, 1]), make_image([0, 2])])
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.sample_index == 1
    assert error.cause == "X[1] has the channels ['DAPI', 'RFP'], but ['DAPI', 'GFP'] are expected."


def test_transform_matches_unnamed_channels_by_position(model):
    swapped, original = model.transform([make_image([1, 0], names=None), make_image([0, 1])])
    assert_array_equal(swapped[..., ::-1], original)


def test_transform_rejects_missing_channel(model):
    with pytest.raises(ValueError, match=r"X\[0\] has the channels \['DAPI', 'RFP'\].*'GFP'"):
        model.transform([make_image([0, 2])])


def test_fit_rejects_conflicting_channel_names():
    with pytest.raises(ValueError, match=r"X\[1\] has the channels"):
        PixelFeatures("gaussian", 1).fit([make_image([0, 1]), make_image([1, 2])])


@pytest.mark.parametrize("names", [["a", "b"], ["a", "a", "b"], [1, 2, 3], "abc"])
def test_image_rejects_invalid_channel_names(names):
    with pytest.raises(ValueError, match="channel_names must be 3 distinct strings"):
        Image(PIXELS, channel_axis=-1, channel_names=names)


def test_replace_drops_names_when_channel_count_changes():
    image = make_image([0, 1])
    assert image.replace(spacing=2).channel_names == ("DAPI", "GFP")
    assert image.replace(data=PIXELS).channel_names is None
