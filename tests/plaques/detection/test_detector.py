import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage.measure import regionprops
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from skexpert import Image, PlaqueDetector, Prior, PriorFeedbackTuner, load
from skexpert.datasets import make_plaques
from skexpert.plaques import TooFewPlaquesWarning
from skexpert.plaques._detection import _search
from skexpert.plaques._detection._background import fit_gaussian_laplace_mixture
from skexpert.plaques._detection._matching import count_matches
from skexpert.priors import TuningError, mean_object_volume

SPACING = (8, 5, 5)
SIZE_UM = (160, 400, 400)
CENTERS = [(80, 100, 100), (88, 100, 300), (72, 300, 100), (80, 300, 300), (80, 200, 200)]


@pytest.fixture(scope="module")
def brain():
    return make_plaques((32, 144, 144), contrast=2.5, random_state=200)


def make_spheres(
    centers=CENTERS, spacing=SPACING, level=100, height=200, noise=5, radius=25, size=SIZE_UM
):
    """Return a volume of ``size`` micrometers with sharp-edged spheres at ``centers``."""
    z, y, x = np.ogrid[tuple(map(slice, (0, 0, 0), size, spacing, strict=True))]
    inside = [(z - a) ** 2 + (y - b) ** 2 + (x - c) ** 2 <= radius**2 for a, b, c in centers]
    values = level + height * np.any(inside, axis=0)
    return Image(np.random.default_rng(0).normal(values, noise), spacing, "um")


def measure_plaques(volume, **params):
    return PlaqueDetector(**params).fit([volume]).measure([volume])


def test_format_1_detector_finds_its_plaques(brain):
    volume, labels, _ = brain
    detector = load(Path(__file__).with_name("tuned-v1.skx"))
    assert detector.get_params() == PlaqueDetector().get_params()
    assert detector.score([volume], [labels]) > 0.92
    # The release that saved it measured 38 plaques of 6.26e-5 mm³.
    assert_allclose(detector.measure([volume])["volume"].sum(), 38 * 6.26e-5, rtol=0.15)


@pytest.mark.parametrize("factor", [0.8, 1, 1.2])
def test_detector_finds_plaques_from_prior(brain, factor):
    volume, labels, _ = brain
    detector = PlaqueDetector(factor * 6.5e-5).fit([volume])
    assert detector.score([volume], [labels]) > 0.88
    assert detector.bracket_[0] <= detector.threshold_ <= detector.bracket_[1]
    assert detector.threshold_ in detector.history_["param_threshold"]
    assert_allclose(detector.measure([volume])["volume"].mean(), factor * 6.5e-5, rtol=0.2)


@pytest.mark.parametrize("spacing", [SPACING, (7, 1.5, 1.5)])
def test_measurements_match_regionprops(spacing):
    gray = make_spheres([*CENTERS, (0, 390, 200)], spacing)
    volume = gray.replace(data=np.stack([gray, 0.5 * gray + 50], axis=-1), channel_axis=-1)
    detector = PlaqueDetector(threshold=0.6).fit([volume])
    table, (labels,) = detector.measure([volume], return_labels=True)
    regions = regionprops(labels.data, volume.data, spacing=spacing)
    assert list(table["label"]) == [region.label for region in regions] == [1, 2, 3, 4, 5, 6]
    assert_allclose(table[["z", "y", "x"]], [region.centroid for region in regions])
    assert_allclose(table["volume"], [region.area * 1e-9 for region in regions])
    assert_allclose(table["volume"], 4 / 3 * np.pi * table["radius"] ** 3 * 1e-9)
    means = [region.intensity_mean for region in regions]
    assert_allclose(table[["intensity_0", "intensity_1"]], means, rtol=1e-5)
    assert list(table["touches_border"]) == [True] + [False] * 5
    assert_allclose(table["contrast_0"], 2 * table["contrast_1"], rtol=0.02)


@pytest.mark.parametrize("background", ["percentile", "gaussian", "mixture"])
@pytest.mark.parametrize(("level", "noise"), [(100, 30), (100, 0), (0, 0), (0, 10)])
def test_detector_finds_spheres_on_uniform_background(background, level, noise):
    table = measure_plaques(make_spheres(level=level, noise=noise), background=background)
    assert len(table) == count_matches(table[["z", "y", "x"]], CENTERS, [5] * 5) == 5
    assert_allclose(table["radius"], 25, atol=2.5)


@pytest.mark.parametrize("kind", ["white", "smooth", "photons", "constant", "brain"])
@pytest.mark.parametrize("seed", range(2))
def test_table_is_empty_without_plaques(kind, seed, brain):
    rng, shape = np.random.default_rng(seed), (24, 128, 128)
    clean = {"density": 0, "vessels": 0, "empty_space": False}
    data = {
        "white": lambda: rng.normal(100 * seed, 20, shape),
        "smooth": lambda: ndimage.gaussian_filter(rng.normal(10, 30, shape), 1 + 2 * seed),
        "photons": lambda: rng.poisson(0.02 + 3 * seed, shape),
        "constant": lambda: np.full(shape, 7 * seed),
        "brain": lambda: make_plaques(shape, **clean, random_state=seed)[0].data,
    }[kind]()
    detector = PlaqueDetector(spacing=SPACING).fit([data])
    table, (labels,) = detector.measure([data], return_labels=True)
    assert table.empty
    assert "radius" in table
    assert not labels.any()
    assert np.isnan(detector.threshold_)
    assert detector.history_ is None
    with pytest.raises(ValueError, match="fitted with too few"):
        detector.predict([brain[0]])


@pytest.mark.parametrize("spacing", [(12, 8, 8), (10, 10, 10), (20, 4, 4), (4, 4, 4)])
@pytest.mark.parametrize("radius", [25, 33, 45])
def test_flat_topped_plaques_stay_whole(spacing, radius):
    centers = [(72, 96, 96), (80, 300, 100), (75, 203, 299)]
    volume = make_spheres(centers, spacing, radius=radius)
    table = measure_plaques(volume, threshold=0.9)
    assert len(table) == count_matches(table[["z", "y", "x"]], centers, [6] * 3) == 3
    assert_allclose(table["radius"], radius, rtol=0.12)


def test_touching_plaques_are_split_even_if_saturated():
    volume = make_spheres([(80, 200, 180), (80, 200, 228)], height=2000)
    volume = volume.replace(data=ndimage.gaussian_filter(volume.data, 0.6).clip(max=1000))
    split_table, merged_table = (
        measure_plaques(volume, threshold=4, split=split) for split in (True, False)
    )
    assert_allclose(sorted(split_table["x"]), [180, 228], atol=4)
    assert_allclose(merged_table["volume"], [split_table["volume"].sum()])


def test_detector_ignores_specks_vessels_and_empty_space():
    data = (
        make_spheres(CENTERS[:1]).data
        + make_spheres([(80, 100, 220)], level=0, height=900, radius=6).data
    )
    data[9:11, 38:41] += 300
    data[:, 52:55] += 150
    data[:, 55:] = make_spheres([(80, 350, 200)], level=10, noise=2)[:, 55:]
    detector = PlaqueDetector(threshold=0.5, spacing=SPACING).fit([data])
    assert_allclose(detector.measure([data])[["z", "y", "x"]], CENTERS[:1], atol=3)
    (tissue,) = detector.find_tissue([data])
    assert tissue[:, :52].all()
    assert not tissue[:, 66:].any()


def test_shading_is_not_classified_as_empty_space():
    volume = make_spheres()
    volume = volume.replace(data=volume * np.geomspace(1, 8, 80))
    assert PlaqueDetector(threshold=1).fit([volume]).find_tissue([volume])[0].all()


@pytest.mark.parametrize("transposed", [False, True])
def test_faint_plaques_are_found_among_stripes_and_at_the_edge(transposed):
    volume, labels, _ = make_plaques((32, 160, 160), contrast=0.8, stripes=0.4, random_state=201)
    if transposed:
        volume, labels = volume.replace(data=volume.swapaxes(1, 2)), labels.swapaxes(1, 2)
    assert PlaqueDetector().fit([volume]).score([volume], [labels]) > 0.88


def test_control_brain_gives_nearly_empty_table(brain):
    control = make_plaques((32, 160, 160), density=0, vessels=200, random_state=202)[0]
    assert len(PlaqueDetector().fit([brain[0]]).measure([control])) <= 2
    debris = make_spheres(
        [(128, 400, 400)], level=0, height=900, noise=0, radius=14, size=(256, 800, 800)
    )
    control = control.replace(data=control + debris)
    with pytest.warns(TooFewPlaquesWarning, match="without plaques.*stays below"):
        detector = PlaqueDetector().fit([control])
    table = detector.measure([control])
    assert np.isnan(detector.threshold_)
    assert len(table) <= 4
    debris_rows = table[np.hypot(table["y"] - 400, table["x"] - 400) < 5]
    assert_allclose(debris_rows["radius"], [14], atol=2)


def test_noise_gives_no_plaques_at_fixed_threshold():
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(10, 30, (24, 160, 160)), 1.5)
    assert measure_plaques(noise, threshold=0.1, spacing=SPACING).empty


def test_detector_finds_axially_blurred_cells():
    volume = make_spheres(height=600, radius=18)
    volume = volume.replace(data=ndimage.gaussian_filter(volume.data, (4.5, 0, 0)))
    table = measure_plaques(volume, threshold=0.8)
    assert len(table) == count_matches(table[["z", "y", "x"]], CENTERS, [8] * 5) == 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_detector_is_invariant_to_intensity_scale(unit):
    volume = make_spheres()
    table = measure_plaques(volume.replace(data=volume * unit), threshold=0.6)
    assert_allclose(table["volume"], measure_plaques(volume, threshold=0.6)["volume"], rtol=0.02)


def test_units_are_converted_and_never_guessed():
    volume = make_spheres()
    in_mm = volume.replace(spacing=np.divide(SPACING, 1000), unit="mm")
    assert measure_plaques(in_mm).equals(measure_plaques(volume))
    for sample, params, message in [
        (volume.data, {}, "no spacing"),
        (volume.replace(unit="pixel"), {}, "not a length unit"),
        (in_mm.replace(unit=None), {}, "too large"),
        (volume, {"plaque_volume": 65000}, "too large"),
        (volume, {"plaque_volume": 1e-7}, "min_radius"),
        (volume, {"background_radius": 15}, "background_radius"),
    ]:
        with pytest.raises(ValueError, match=message):
            PlaqueDetector(**params).fit([sample])


@pytest.mark.parametrize(("factor", "direction"), [(10, "below"), (4, "below"), (0.1, "above")])
def test_unattainable_prior_raises(brain, factor, direction):
    with pytest.raises(TuningError, match=f"stays {direction}"):
        PlaqueDetector(factor * 6.5e-5).fit([brain[0]])


@pytest.mark.parametrize(("contrast", "factor"), [(0.75, 0.25), (1.5, 0.35), (3, 0.35)])
def test_small_prior_error_reports_plaque_size(contrast, factor):
    volume, _, truth = make_plaques((40, 176, 176), contrast=contrast, random_state=300)
    with pytest.raises(TuningError, match="too small") as caught:
        PlaqueDetector(factor * 6.5e-5).fit([volume])
    core_volume = float(re.search(r"mean volume of (\S+)", str(caught.value))[1])
    assert 1 < truth["volume"].mean() / core_volume < 2.5
    assert len(caught.value.curve[0]) == len(caught.value.history["param_threshold"])
    table = measure_plaques(volume, plaque_volume=1.5 * core_volume)
    assert len(table) == pytest.approx(len(truth), rel=0.05)


def test_larger_plaques_are_not_classified_as_control():
    volume = make_plaques((40, 176, 176), contrast=0.75, random_state=300)[0]
    with pytest.raises(ValueError, match=r"X\[0\] has hardly any plaques.*larger object"):
        PlaqueDetector(0.15 * 6.5e-5).fit([volume])


def test_pipeline_tuner_searches_once(brain, monkeypatch):
    calls, find_candidates = [], _search.find_candidates
    monkeypatch.setattr(
        _search, "find_candidates", lambda *a: calls.append(1) or find_candidates(*a)
    )
    pipeline = make_pipeline(FunctionTransformer(), PlaqueDetector())
    prior = Prior("plaquedetector__threshold", None, mean_object_volume, 6e-5, rtol=0.04)
    tuner = PriorFeedbackTuner(pipeline, [prior]).fit([brain[0]])
    assert len(calls) == 1
    assert_allclose(tuner.measure([brain[0]])["volume"].mean(), 6e-5, rtol=0.04)


def test_grid_search_selects_threshold(brain):
    search = GridSearchCV(PlaqueDetector(), {"threshold": [5, 0.6]}, cv=2, error_score="raise")
    search.fit([brain[0]] * 2, [brain[1]] * 2)
    assert search.best_params_ == {"threshold": 0.6}


def test_fit_predict_equals_fit_then_predict(brain):
    detector = PlaqueDetector()
    assert_array_equal(detector.fit_predict([brain[0]])[0], detector.predict([brain[0]])[0])


def test_mixture_fit_recovers_gaussian():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(100, 5, 16000), rng.laplace(140, 20, 4000)])
    assert_allclose(fit_gaussian_laplace_mixture(values), (100, 5), atol=0.2)
