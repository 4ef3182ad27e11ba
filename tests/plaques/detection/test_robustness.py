"""The default detector on sparse plaques, in dim tissue and under a wrong prior."""

import re
from functools import cache

import numpy as np
import pytest

from skexpert import PlaqueDetector
from skexpert.datasets import make_plaques

PLAQUE_VOLUME = 6.5e-5
CAMERA_OFFSET = 30


@cache
def make_brain(shape=(32, 160, 160), **options):
    return make_plaques(shape, **options)


def apply_illumination(volume, gains):
    """Scale the signal above the camera offset by ``gains``, and restore the read noise."""
    noise = np.random.default_rng(0).normal(size=volume.shape) * 4 * np.sqrt(1 - gains**2)
    return volume.replace(data=CAMERA_OFFSET + (volume - float(CAMERA_OFFSET)) * gains + noise)


@pytest.mark.parametrize(("density", "seed"), [(40, 0), (25, 1)])
def test_detector_counts_sparse_plaques(density, seed):
    volume, labels, truth = make_brain((48, 256, 256), density=density, random_state=seed)
    detector = PlaqueDetector().fit([volume])
    assert len(detector.measure([volume])) == pytest.approx(len(truth), abs=1)
    assert detector.score([volume], [labels]) > 0.9


def test_detector_rejects_texture_at_low_fixed_threshold():
    volume, _, truth = make_brain((48, 256, 256), density=40, random_state=0)
    table = PlaqueDetector(threshold=0.05).fit([volume]).measure([volume])
    assert len(table) == pytest.approx(len(truth), abs=2)


@pytest.mark.parametrize(("empty_space", "gain"), [(False, 0.25), (False, 0.12), (True, 0.25)])
def test_detector_searches_dim_tissue(empty_space, gain):
    volume, labels, _ = make_brain(empty_space=empty_space, random_state=210)
    shaded = apply_illumination(volume, np.where(np.arange(160) < 80, gain, 1.0))
    detector = PlaqueDetector().fit([shaded])
    (tissue,) = detector.find_tissue([shaded])
    assert tissue[:, 50:110, 30:130].all()
    assert tissue[:, :5, :5].mean() == (not empty_space)
    assert detector.score([shaded], [labels]) > 0.85


def test_detector_finds_plaques_under_strong_attenuation():
    volume, labels, _ = make_brain(attenuation=0.92, random_state=211)
    assert PlaqueDetector().fit([volume]).score([volume], [labels]) > 0.9


@pytest.mark.parametrize(("density", "factor"), [(10, 10), (10, 40), (3, 40)])
def test_detector_rejects_far_too_small_prior(density, factor):
    options = {"spacing": (16, 10, 10), "plaque_volume": factor * PLAQUE_VOLUME}
    volume, _, _ = make_brain((40, 160, 160), density=density, random_state=212, **options)
    with pytest.raises(ValueError, match=r"X\[0\] has hardly any plaques.*larger.*plaque_volume"):
        PlaqueDetector(PLAQUE_VOLUME).fit([volume])


def test_detector_rejects_prior_far_below_few_plaques():
    options = {"spacing": (24, 20, 20), "plaque_volume": 200 * PLAQUE_VOLUME}
    volume, _, truth = make_brain((40, 128, 128), density=2.5, random_state=213, **options)
    assert len(truth) > 0
    with pytest.raises(ValueError, match=r"larger object.*set plaque_volume to"):
        PlaqueDetector(PLAQUE_VOLUME).fit([volume])


@pytest.mark.parametrize(
    ("density", "seed", "factor"),
    [(30, 500, 4), (30, 500, 40), (15, 851, 4), (15, 851, 10), (40, 903, 6)],
)
def test_large_prior_error_gives_usable_size_for_few_plaques(density, seed, factor):
    volume, _, truth = make_brain((40, 200, 200), density=density, random_state=seed)
    with pytest.raises(ValueError, match="set plaque_volume to") as caught:
        PlaqueDetector(factor * PLAQUE_VOLUME).fit([volume])
    core_volume = float(re.search(r"mean volume of (\S+)", str(caught.value))[1])
    assert 0.8 < truth["volume"].mean() / core_volume < 3


def test_detector_keeps_faint_plaques_of_small_sample():
    volume, labels, _ = make_brain((40, 200, 200), density=40, random_state=903)
    assert PlaqueDetector().fit([volume]).score([volume], [labels]) > 0.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("seed", "factor"), [(500, 1), (842, 1), (500, 10)])
def test_control_brain_gives_no_objects(seed, factor):
    volume, _, _ = make_brain((40, 200, 200), density=0, random_state=seed)
    detector = PlaqueDetector(factor * PLAQUE_VOLUME).fit([volume])
    assert detector.measure([volume]).empty
    assert np.isnan(detector.threshold_)


def test_empty_space_is_found_with_partial_cells():
    # This prior gives cells of 9 voxels, so the last cell of each row has 2.
    volume, _, _ = make_brain((40, 200, 200), density=30, random_state=500)
    (tissue,) = PlaqueDetector(6 * PLAQUE_VOLUME, threshold=1).fit([volume]).find_tissue([volume])
    assert tissue[:, 70:130, 70:130].all()
    assert not tissue[:, :5, :5].any()


def test_detector_rejects_far_too_large_prior():
    volume, _, _ = make_brain((48, 256, 256), density=60, random_state=0)
    with pytest.raises(ValueError, match="set plaque_volume to"):
        PlaqueDetector(40 * PLAQUE_VOLUME).fit([volume])
