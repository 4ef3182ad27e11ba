"""Verification of detected poses, on synthetic scans with and without the organ."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from skexpert import Image, MarginalSpaceDetector
from skexpert._core.exceptions import SampleError
from skexpert._core.runtime.context import use_sample_names
from skexpert.datasets import make_organs
from skexpert.detection import PoseBatch
from skexpert.detection._organs._histograms import compute_intensity_quantiles, match_histograms
from skexpert.detection._organs._scans import Grid
from skexpert.detection._organs._search import SearchModel

pytestmark = pytest.mark.filterwarnings("ignore:.* (shows no|may not show the) object")

N_TEST_IMAGES = 15
#: In these images, the random clutter forms a second organ: a bright chamber in a dark wall, with
#: a side chamber to its left. Their crops are not valid negatives, and do pass verification.
LOOKALIKE_INDICES = (5, 6, 13)


def crop_beside_organ(image, labels):
    columns = np.flatnonzero(labels.any(axis=0))
    crops = image[:, : columns[0]], image[:, columns[-1] + 1 :]
    return Image(max(crops, key=np.size), image.spacing, image.unit)


@pytest.fixture(scope="module")
def dataset():
    return make_organs(N_TEST_IMAGES + 12, (56, 112), max_angle=30, random_state=7)


def fit_detector(dataset, target, n_images):
    images, labels, poses = (values[-n_images:] for values in dataset)
    y = {"parts": labels, "binary": [label > 0 for label in labels], "poses": poses}[target]
    return MarginalSpaceDetector(effort=0.2, random_state=0).fit(images, y)


@pytest.fixture(scope="module")
def detector(dataset):
    return fit_detector(dataset, "parts", 12)


@pytest.fixture(
    scope="module",
    params=[("parts", 12), ("parts", 4), ("binary", 12), ("poses", 12)],
    ids="{0[0]}-{0[1]}".format,
)
def any_detector(request, dataset, detector):
    return detector if request.param == ("parts", 12) else fit_detector(dataset, *request.param)


def test_detector_finds_only_present_organs(any_detector, dataset):
    images, labels, _ = (values[:N_TEST_IMAGES] for values in dataset)
    crops = [
        crop_beside_organ(images[index], labels[index])
        for index in range(N_TEST_IMAGES)
        if index not in LOOKALIKE_INDICES
    ]
    assert any_detector.measure(images)["found"].all()
    assert any_detector.measure(crops)["found"].sum() <= 1


def test_detector_rejects_noise_and_constant_images(any_detector, dataset):
    noise = np.random.default_rng(0).random(dataset[0][0].shape)
    arrays = [ndimage.gaussian_filter(noise, sigma) for sigma in (0, 1, 3)]
    arrays += [np.zeros_like(noise), np.ones_like(noise)]
    table = any_detector.measure([Image(array, 3, "mm") for array in arrays])
    assert not table["found"].any()
    assert np.isfinite(table["match"]).all()


@pytest.mark.parametrize(
    ("scale", "gamma", "indices"),
    [(1.55, 1, [0, 1, 2]), (0.62, 1, [3]), (1, 3, [0, 3, 5])],
    ids=["large", "small", "dim"],
)
def test_extended_search_finds_atypical_organs(detector, dataset, scale, gamma, indices):
    """The first search alone gives each of these organs a match under 0.7."""
    images, _, poses = dataset
    for index in indices:
        image = Image(np.asarray(images[index]).clip(0) ** gamma, 3 * scale, "mm")
        (pose,) = detector.predict([image])
        assert pose.match > 0.75
        assert np.linalg.norm(pose.center / scale - poses[index].center) < 6
        assert pose.size.mean() == pytest.approx(scale * poses[index].size.mean(), rel=0.15)


def test_histogram_matching_inverts_gamma_per_channel():
    ramp = np.tile(np.linspace(0, 1, 64, dtype=np.float32), (64, 1))
    bounds = np.array([[-0.5, -0.5], [63.5, 63.5]])
    pose = PoseBatch(np.full((1, 2), 32.0), np.eye(2)[np.newaxis], np.full((1, 2), 40.0))
    expected, distorted = (
        Grid(np.dstack(channels), np.zeros(2), np.ones(2), bounds).append_gradient_magnitude(1)
        for channels in ([ramp, ramp.T], [ramp**2, 3 * ramp.T + 1])
    )
    source = compute_intensity_quantiles(distorted, pose)
    target = compute_intensity_quantiles(expected, pose)
    matched = match_histograms(distorted, source, target, 1)
    assert_allclose(matched.data[20:44, 20:44], expected.data[20:44, 20:44], atol=0.01)


def test_invalid_sample_error_has_index_and_name(detector, dataset):
    images = [dataset[0][0], np.asarray(dataset[0][1])]
    with (
        use_sample_names(["first.tif", "second.tif"]),
        pytest.raises(SampleError, match=r"second\.tif has no spacing") as caught,
    ):
        detector.predict(images)
    assert caught.value.sample_index == 1


def test_match_does_not_depend_on_refine(detector, dataset):
    images = dataset[0][:3]
    refined = detector.measure(images)
    unrefined = copy.copy(detector).set_params(refine=False).measure(images)
    assert_allclose(unrefined["match"], refined["match"])
    assert (unrefined["x"] != refined["x"]).all()


def test_search_is_repeated_after_failed_verification(detector, dataset, monkeypatch):
    images, _, poses = dataset
    run_stages = SearchModel.run_stages

    def miss_organ_first(self, grids, n_kept, n_threads, excluded):
        return run_stages(self, grids, n_kept, n_threads, excluded or [poses[0].center])

    monkeypatch.setattr(SearchModel, "run_stages", miss_organ_first)
    (pose,) = detector.predict(images[:1])
    assert np.linalg.norm(pose.center - poses[0].center) < 5
