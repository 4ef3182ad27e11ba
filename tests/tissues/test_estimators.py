from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from skexpert import (
    AutoContextSegmenter,
    GMMPosteriorFeatures,
    Image,
    PixelClassifier,
    TissueForestSegmenter,
    metrics,
)
from skexpert.datasets import make_tumours
from skexpert.tissues import tissue_volumes
from skexpert.tissues._scans import resample_scan

X, Y = make_tumours(4, (25, 30, 25), random_state=0)
SMALL_FOREST = TissueForestSegmenter(6, max_samples=2000, max_features=24, random_state=0)


def make_small_forest(**params):
    return clone(SMALL_FOREST).set_params(**params)


def compute_dice(model, scan=X[3], labels=Y[3]):
    return metrics.dice_score([labels], model.predict([scan]))


def transform_scan(scan, function):
    return scan.replace(data=function(scan.data))


@pytest.fixture(scope="module")
def model():
    return make_small_forest().fit(X[:3], Y[:3])


@pytest.fixture(scope="module")
def features():
    return GMMPosteriorFeatures(random_state=0).fit(X[:3], Y[:3])


def test_gmm_features_append_posteriors_and_are_zero_outside(features):
    result, brain = np.asarray(features.transform(X[3:])[0]), X[3].any(axis=-1)
    assert not result[~brain].any()
    low, median, high = np.quantile(result[brain][:, :4], [0.25, 0.5, 0.75], axis=0)
    assert_allclose(median, 0.5, atol=1e-3)
    assert_allclose(high - low, 1.349 / 6, atol=1e-3)
    assert_allclose(result[brain][:, 4:].sum(axis=1), 1, atol=1e-5)
    assert metrics.dice_score([Y[3]], [result[..., 4:].argmax(axis=-1)]) > 0.8
    assert features.get_feature_names_out(list("abcd"))[3:5].tolist() == ["d", "posterior_0"]


def test_bias_correction_removes_field_and_keeps_tumor(features):
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in Y[3].shape), indexing="ij")
    field = np.exp(np.stack([0.5 * z, -0.6 * y**2, 0.4 * x * y, 0.3 * x + 0.5 * z**2], axis=-1))
    plain, biased = features.transform(
        [X[3], transform_scan(X[3], lambda a: a * field * [1, 9, 0.1, 3])]
    )
    brain = X[3].any(axis=-1)
    assert np.abs(plain - biased)[brain][:, :4].mean() < 0.005
    raw = clone(features).set_params(bias_correction=False).fit(X[:1], Y[:1])
    before, after = raw.transform([X[3], transform_scan(X[3], lambda a: a * field)])
    assert np.abs(before - after)[brain][:, :4].mean() > 0.05
    edema = [np.median(result[Y[3] == 2][:, 3]) for result in (plain, before)]
    assert edema[0] > 0.95 * edema[1]


def test_bias_correction_skips_standardized_scans(features):
    brain = X[3].any(axis=-1, keepdims=True)
    scan = transform_scan(X[3], lambda a: (a - a[brain[..., 0]].mean(axis=0) + 0.01) * brain)
    raw = clone(features).set_params(bias_correction=False).fit(X[:1], Y[:1])
    assert_array_equal(features.transform([scan])[0][..., :4], raw.transform([scan])[0][..., :4])


def test_forest_finds_tissues_and_volumes(model):
    assert compute_dice(model) > 0.85
    predicted, expected = tissue_volumes(model.predict(X[3:])), tissue_volumes(Y[3:], spacing=6)
    assert_allclose(predicted, expected, rtol=0.1, atol=3)


def test_forest_ignores_padding_and_channel_scales(model):
    expected = np.asarray(model.predict_proba(X[3:])[0])
    other = transform_scan(
        X[3], lambda a: np.pad(a * [1, 4, 0.25, 64], [(3, 0), (9, 2), (0, 1), (0, 0)])
    )
    assert_array_equal(model.predict_proba([other])[0][3:, 9:-2, :-1], expected)


def test_forest_tolerates_reorientation_and_hot_voxels(model):
    reoriented = transform_scan(X[3], lambda a: a[::-1].swapaxes(0, 2))
    assert compute_dice(model, reoriented, Y[3][::-1].T) > compute_dice(model) - 0.03
    hot = X[3].data.astype(np.float32)
    hot[12, 8:12, 12] = 1e30
    assert compute_dice(model, X[3].replace(data=hot)) > compute_dice(model) - 0.03


@pytest.mark.parametrize("shape", [(50, 60, 50), (17, 45, 40)])
def test_forest_measures_same_volumes_at_other_voxel_sizes(model, shape):
    scans, labels = make_tumours(4, shape, random_state=0)
    predicted = tissue_volumes(model.predict(scans[3:]), classes=[1, 2, 3])
    expected = tissue_volumes(labels[3:], spacing=scans[3].spacing, classes=[1, 2, 3])
    assert_allclose(predicted.sum(axis=1), expected.sum(axis=1), rtol=0.2)
    assert compute_dice(model, scans[3], labels[3]) > 0.75


def test_resample_scan_leaves_no_dark_rim():
    brain = make_tumours(1, (40, 48, 40))[0][0].any(axis=-1)
    for background in (0, -7):
        scan = Image(np.where(brain, 100, background), 3.75, "mm")
        assert_allclose(
            np.unique(resample_scan(scan, (6, 6, 6), background).round(2)), [background, 100]
        )


def test_forest_converts_lengths_to_millimeters(model):
    fine, labels = make_tumours(4, (30, 40, 30), random_state=0)
    in_cm = [x.replace(spacing=np.divide(x.spacing, 10), unit="cm") for x in (*X[:3], fine[3])]
    expected = model.predict_proba(fine[3:])
    assert_array_equal(make_small_forest().fit(in_cm[:3], Y[:3]).predict_proba(in_cm[3:]), expected)
    assert_array_equal(model.predict_proba([fine[3].replace(unit=None)]), expected)
    mixed = make_small_forest(voxel_size=7).fit([fine[0], *in_cm[1:3]], [labels[0], *Y[1:3]])
    assert mixed.spacing_ == (7, 7, 7)
    assert compute_dice(mixed) > 0.65


def test_forest_separates_equal_intensities_by_context():
    """Of two spots of one brightness, only the one beside a marker, on any side, is class 1."""

    def make_sample(seed):
        rng = np.random.default_rng(seed)
        image, labels = rng.normal(10, 0.3, (48, 48)), np.zeros((48, 48), int)
        for row in range(6, 48, 18):
            for column in range(6, 48, 18):
                spot = np.s_[row : row + 3, column : column + 3]
                image[spot] += 5
                if rng.random() < 0.5:
                    y, x = np.add((row, column), rng.permutation([0, rng.choice([-3, 3])]))
                    image[y : y + 3, x : x + 3] -= 5
                    labels[spot] = 1
        return image, labels

    images, labels = zip(*map(make_sample, range(8)), strict=True)
    wide, narrow = (
        make_small_forest(radius=radius, spacing=(2, 2), n_stages=1).fit(images[:6], labels[:6])
        for radius in (12, 0.1)
    )
    assert metrics.dice_score(labels[6:], wide.predict(images[6:])) > 0.9
    assert metrics.dice_score(labels[6:], narrow.predict(images[6:])) < 0.8


def test_oriented_forest_separates_left_from_right():
    rng = np.random.default_rng(0)
    images = [np.pad(rng.normal(10, 1, (20, 20)), 2) for _ in range(3)]
    labels = [np.pad(np.tile(np.repeat([1, 2], 10), (20, 1)), 2)] * 3
    scores = [
        make_small_forest(oriented=oriented)
        .fit(images[:2], labels[:2])
        .score(images[2:], labels[2:])
        for oriented in (True, False)
    ]
    assert scores[0] > 0.95
    assert scores[1] < 0.85


def test_estimators_accept_class_outside_brain():
    labels = [np.where(x.any(axis=-1), y, 9) for x, y in zip(X, Y, strict=True)]
    result = np.asarray(make_small_forest().fit(X[:3], labels[:3]).predict(X[3:])[0])
    assert_array_equal(result == 9, labels[3] == 9)
    assert metrics.dice_score([labels[3]], [result]) > 0.85
    posteriors = GMMPosteriorFeatures().fit(X[:3], labels[:3]).transform(X[3:])[0]
    assert posteriors.n_channels == 9
    assert not posteriors[..., -1].any()
    masks = [x.any(axis=-1) for x in X]
    assert_array_equal(make_small_forest().fit(X[:2], masks[:2]).predict(X[3:])[0], masks[3])


def test_forest_learns_class_of_one_patient_despite_single_voxel_class():
    labels = [Y[0].copy(), *(np.where(y == 1, -1, y.astype(int)) for y in Y[1:3])]
    labels[0][12, 15, 3] = 7
    result = make_small_forest().fit(X[:3], labels).predict(X[3:])
    assert metrics.dice_score(Y[3:], result, pos_label=1) > 0.7


def test_forest_learns_from_one_patient_or_scribbles():
    assert compute_dice(make_small_forest().fit(X[:1], Y[:1])) > 0.75
    strokes = [np.where(np.indices(y.shape)[1] % 3 == 0, y + 1, 0) for y in Y[:3]]
    assert compute_dice(make_small_forest(unlabeled=0).fit(X[:3], strokes), labels=Y[3] + 1) > 0.75


def test_forest_accepts_other_background_value(model):
    scans = [transform_scan(x, lambda a: np.where(a > 0, a, -1024)) for x in X]
    other = make_small_forest(background=-1024).fit(scans[:3], Y[:3])
    assert_array_equal(other.predict_proba(scans[3:]), model.predict_proba(X[3:]))


@pytest.mark.parametrize(
    "estimator",
    [
        PixelClassifier(LogisticRegression(), GMMPosteriorFeatures(), max_samples=4000),
        make_pipeline(GMMPosteriorFeatures(), make_small_forest(n_components=None, n_stages=1)),
        make_pipeline(
            GMMPosteriorFeatures(),
            AutoContextSegmenter(make_small_forest(n_components=None, n_stages=1), 2, cv=None),
        ),
    ],
    ids=["pixels", "pipeline", "auto-context"],
)
def test_estimators_compose_with_other_estimators(estimator):
    seeds = {name: 0 for name in estimator.get_params() if name.endswith("random_state")}
    assert compute_dice(clone(estimator).set_params(**seeds).fit(X[:3], Y[:3])) > 0.75


def test_estimators_reject_missing_channel_or_background(model, features):
    for method in (model.predict, features.transform):
        with pytest.raises(ValueError, match=r"X\[0\]'s channel 1 is 0 everywhere"):
            method([transform_scan(X[3], lambda a: a * [1, 0, 1, 1])])
        with pytest.raises(ValueError, match=r"no background.*Strip the skull"):
            method([transform_scan(X[3], lambda a: a + 1)])
    with pytest.raises(ValueError, match="'pixel', which is not a length unit"):
        model.predict([X[3].replace(unit="pixel")])
    assert not np.any(model.predict([transform_scan(X[3], np.zeros_like)]))


def test_forest_fit_rejects_unusable_input(monkeypatch):
    outside = np.where(X[0].any(axis=-1), -1, np.indices(Y[0].shape)[0] % 2)
    with pytest.raises(ValueError, match="No labeled voxel lies inside a brain"):
        make_small_forest().fit(X[:1], [outside])
    with pytest.raises(ValueError, match="voxel_size needs the scans' own spacing"):
        make_small_forest(voxel_size=2).fit([X[0].data], Y[:1])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**6))
    with pytest.raises(MemoryError, match="larger voxel size"):
        make_small_forest().fit(X, Y)


def test_tissue_volumes_uses_spacing_unit_and_shear():
    labels = np.zeros((4, 10, 10), np.uint8)
    labels[:2] = 5
    sheared = np.array([[4, 0, 0, 0], [3, 2, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    samples = [
        Image(labels, (5, 2, 1), "mm"),
        Image(labels, (0.5, 0.2, 0.1), "cm"),
        Image(labels, (5, 2, 1), "mm", affine=sheared),
    ]
    table = tissue_volumes(samples, classes=[5, 6])
    assert table.columns.tolist() == [5, 6]
    assert_allclose(table, [[2, 0], [2, 0], [1.6, 0]])
    with pytest.raises(ValueError, match=r"labels\[0\] has no spacing"):
        tissue_volumes([labels])
    with pytest.raises(ValueError, match=r"not a 3-D label volume.*pass \[labels\]"):
        tissue_volumes(labels, spacing=1)
    with pytest.raises(ValueError, match="fractions"):
        tissue_volumes([labels / 2], spacing=1)


def test_make_tumours_is_reproducible_and_has_every_tissue():
    scans, labels = make_tumours(4, (25, 30, 25), random_state=0)
    assert_array_equal(scans, X)
    assert all(np.unique(y).tolist() == [0, 1, 2, 3] for y in labels)
    with pytest.raises(ValueError, match="shape must be three"):
        make_tumours(shape=(20, 20))
