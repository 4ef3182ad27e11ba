import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skimage.measure import regionprops

from skexpert.datasets import make_plaques

PLAIN = dict.fromkeys(["noise", "unevenness", "attenuation", "stripes", "vessels", "density"], 0)


def test_labels_and_table_agree():
    volume, labels, table = make_plaques((40, 128, 128), density=1500, random_state=0)
    regions = regionprops(labels, spacing=volume.spacing)
    assert [region.label for region in regions] == list(table["label"])
    errors = np.array([region.centroid for region in regions]) - table[["z", "y", "x"]]
    assert np.median(np.abs(errors)) < 1
    assert_allclose(np.median([r.area * 1e-9 for r in regions] / table["volume"]), 1, atol=0.03)
    assert_allclose(table["volume"].mean(), 6.5e-5, rtol=0.15)
    assert volume[labels > 0].mean() > 1.5 * volume[labels == 0].mean()
    assert volume.max() == 4095


def test_seed_reproduces_multichannel_volume():
    first, repeated, other = (
        make_plaques((4, 20, 30), n_channels=2, random_state=seed)[0] for seed in (0, 0, 1)
    )
    assert (first.shape, first.channel_axis, first.dtype) == ((4, 20, 30, 2), -1, np.uint16)
    assert_array_equal(first, repeated)
    assert (first != other).any()


def test_each_nuisance_changes_volume():
    def make_volume(**params):
        params = {**PLAIN, "empty_space": False, **params}
        return make_plaques((12, 96, 96), **params, random_state=0)[0] - 30.0

    def compute_roughness(volume, axis):
        return np.diff(volume, axis=axis).std()

    plain = make_volume()
    assert_allclose(make_volume(attenuation=0.5)[-1], plain[-1] / 2, atol=1)
    assert_allclose((make_volume(noise=1) - plain).std(), 400 / np.sqrt(50), rtol=0.05)
    assert compute_roughness(make_volume(stripes=0.3), 1) > 3 * compute_roughness(
        make_volume(stripes=0.3), 2
    )
    assert make_volume(unevenness=0.5).std() > 2 * plain.std()
    assert make_volume(vessels=300).max() > 1.4 * plain.max()
    assert make_volume(empty_space=True)[:, 0, 0].max() < 5


def test_background_changes_only_near_plaques():
    background = np.random.default_rng(0).poisson(100, (10, 80, 80)).astype(np.uint8)
    background[:, :30] = 0
    volume, labels, table = make_plaques(background=background, spacing=6, random_state=0)
    assert len(table) > 1
    assert table["y"].min() > 27 * 6
    assert volume.dtype == np.uint8
    assert np.mean(volume == background) > 0.8
    assert volume[labels > 0].mean() > 130


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"shape": (9, 9)}, "shape"),
        ({"density": 1e5}, "would fill"),
        ({"background": np.ones((4, 4, 4))}, "no spacing"),
    ],
)
def test_make_plaques_rejects_invalid_parameters(params, message):
    with pytest.raises(ValueError, match=message):
        make_plaques(**params)


def test_lazy_volume_differs_only_in_noise():
    options = {"shape": (6, 64, 64), "n_channels": 2, "density": 1500, "random_state": 0}
    volume, labels, table = make_plaques(noise=0, **options)
    lazy = make_plaques(noise=0, lazy=True, **options)
    assert_array_equal(lazy[0].data.compute(), volume.data)
    assert_array_equal(lazy[1].compute(), labels)
    assert lazy[2].equals(table)
    assert len(table)
    noisy = make_plaques(lazy=True, **options)[0].data
    assert_array_equal(noisy[3].compute(), noisy.compute()[3])
    residuals = (noisy.compute() - volume.astype(float)).reshape(6, -1)
    assert np.abs(np.corrcoef(residuals) - np.eye(6)).max() < 0.1
