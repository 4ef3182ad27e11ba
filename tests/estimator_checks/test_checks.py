"""The checks pass correct estimators, and each detects the fault that it targets."""

import itertools

import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.utils import estimator_checks as upstream
from support.example_estimators import Blur, NearestMean

from skexpert import Image
from skexpert._core.lazy.operations import map_overlap
from skexpert._core.normalization import normalize_image
from skexpert.estimator_checks import (
    check_estimator,
    estimator_checks_generator,
    parametrize_with_checks,
)
from skexpert.estimator_checks._suite import _get_check_name


def get_check_names(estimator, generator=estimator_checks_generator):
    return [_get_check_name(check) for _, check in generator(estimator)]


def make_variant(base, **members):
    return type("Broken", (base,), members)()


def make_output_modifier(base, method, modify):
    """Return an estimator whose method gives ``modify(self, result, first argument)``."""

    def call_and_modify(self, X, y=None):
        arguments = (X, y) if method in ("fit", "score") else (X,)
        return modify(self, getattr(base, method)(self, *arguments), X)

    return make_variant(base, **{method: call_and_modify})


def make_value_modifier(modify):
    """Return a Blur whose values become ``modify(self, values, sample)``."""

    def modify_samples(self, results, X):
        return [r.replace(data=modify(self, r.data, x)) for r, x in zip(results, X, strict=True)]

    return make_output_modifier(Blur, "transform", modify_samples)


def make_metadata_modifier(**fields):
    return make_output_modifier(
        Blur, "transform", lambda _, out, X: [r.replace(**fields) for r in out]
    )


def make_attribute_setter(name, value):
    """Return a ``modify`` callback that sets an attribute to ``value(self)``."""
    return lambda self, result, X: (setattr(self, name, value(self)), result)[1]


def make_repairing_transformer(repair):
    """Return a Blur that silently repairs the samples given to transform."""
    return make_variant(Blur, transform=lambda self, X: Blur.transform(self, repair(X)))


def make_label_modifier(modify):
    return make_variant(NearestMean, fit=lambda self, X, y: NearestMean.fit(self, X, modify(y)))


def transform_without_halo(self, image):
    image = normalize_image(image)
    return image.replace(data=map_overlap(self._blur, image.data, image.n_channels, (0, 0)))


def overwrite_input(self, values, x):
    x[0] = 0
    return values


def overwrite_weights(self, X, y, sample_weight=None):
    for weights in sample_weight or ():
        weights /= weights.sum()
    return NearestMean.fit(self, X, y)


class LossyPickleBlur(Blur):
    def __getstate__(self):
        return super().__getstate__() | {"radius": 0}


class TabularSegmenter(ClassifierMixin, NearestMean):
    pass


call_counter = itertools.count()

FAULTS = [
    ("check_not_tabular", TabularSegmenter()),
    ("check_fit_conventions", make_output_modifier(Blur, "fit", lambda *_: None)),
    (
        "check_fit_conventions",
        make_output_modifier(Blur, "fit", make_attribute_setter("radius", lambda _: 2)),
    ),
    (
        "check_fit_conventions",
        make_output_modifier(Blur, "fit", make_attribute_setter("learned", lambda _: 2)),
    ),
    ("check_unfitted", make_variant(Blur, transform=lambda self, X: Blur().fit(X).transform(X))),
    (
        "check_methods_keep_state",
        make_output_modifier(Blur, "transform", make_attribute_setter("last_", lambda _: [])),
    ),
    (
        "check_fit_idempotent",
        make_output_modifier(
            NearestMean,
            "fit",
            make_attribute_setter("means_", lambda s: s.means_ + next(call_counter) / 50),
        ),
    ),
    ("check_pickle", LossyPickleBlur()),
    ("check_pipeline", make_output_modifier(NearestMean, "score", lambda *_: next(call_counter))),
    (
        "check_fit_transform",
        make_variant(Blur, fit_transform=lambda _, X: Blur(2).fit_transform(X)),
    ),
    ("check_read_only_input", make_value_modifier(overwrite_input)),
    ("check_output_shapes", make_value_modifier(lambda _, values, x: values[1:])),
    ("check_output_shapes", make_value_modifier(lambda _, v, x: v if x.any() else v + np.nan)),
    (
        "check_output_containers",
        make_output_modifier(NearestMean, "predict", lambda _, out, X: list(out)),
    ),
    (
        "check_output_containers",
        make_output_modifier(Blur, "transform", lambda _, o, X: [r.data for r in o]),
    ),
    ("check_calibration_kept", make_metadata_modifier(spacing=None)),
    ("check_calibration_kept", make_metadata_modifier(affine=np.eye(3))),
    ("check_spacing_parameter", make_repairing_transformer(lambda X: [np.asarray(x) for x in X])),
    ("check_feature_images", make_metadata_modifier(source=None)),
    ("check_feature_images", make_metadata_modifier(normalized=False)),
    ("check_feature_images", make_variant(Blur, get_feature_names_out=lambda _: ["a", "b"])),
    (
        "check_batch_independence",
        make_output_modifier(Blur, "transform", lambda _, out, X: [r / np.max(X[-1]) for r in out]),
    ),
    ("check_tile_independence", make_variant(Blur, _transform_image=transform_without_halo)),
    (
        "check_thread_independence",
        make_value_modifier(lambda self, values, x: values + self.n_jobs),
    ),
    (
        "check_dtype_independence",
        make_value_modifier(lambda _, values, x: values + (x * 2)[..., None]),
    ),
    (
        "check_dtype_independence",
        make_value_modifier(lambda _, values, x: values * x.dtype.isnative),
    ),
    (
        "check_layout_independence",
        make_repairing_transformer(lambda X: [x.ravel("K").reshape(x.shape) for x in X]),
    ),
    ("check_container_independence", make_value_modifier(lambda _, v, x: v * isinstance(x, Image))),
    ("check_intensity_scale_independence", make_value_modifier(lambda _, v, x: v * int(x.max()))),
    ("check_lazy_independence", make_value_modifier(lambda _, v, x: v * isinstance(x, np.ndarray))),
    ("check_stays_lazy", make_variant(NearestMean, _streams=True)),
    (
        "check_bare_image_error",
        make_repairing_transformer(lambda X: [X] if hasattr(X, "shape") else X),
    ),
    ("check_non_finite_error", make_repairing_transformer(lambda X: [np.nan_to_num(x) for x in X])),
    ("check_no_images_error", make_repairing_transformer(lambda X: [np.eye(3)] if X == [] else X)),
    ("check_layout_errors", make_repairing_transformer(lambda X: X[:1])),
    ("check_parameter_errors", make_variant(Blur, _parameter_constraints={})),
    (
        "check_segmenter_classes",
        make_output_modifier(NearestMean, "predict", lambda _, out, X: [r // 2 for r in out]),
    ),
    (
        "check_segmenter_classes",
        make_output_modifier(NearestMean, "_compute_probabilities", lambda _, p, X: 2 * p),
    ),
    (
        "check_segmenter_classes",
        make_output_modifier(
            NearestMean, "predict_proba", lambda _, out, X: [p[..., ::-1] for p in out]
        ),
    ),
    (
        "check_segmenter_classes",
        make_output_modifier(
            NearestMean, "predict_proba", lambda _, out, X: [p.astype(float) for p in out]
        ),
    ),
    ("check_mask_labels", make_label_modifier(lambda y: [labels.astype(int) for labels in y])),
    ("check_unlabeled", make_label_modifier(lambda y: [np.maximum(labels, 1) for labels in y])),
    (
        "check_unlabeled",
        make_output_modifier(
            NearestMean, "fit", make_attribute_setter("unlabeled_", lambda _: None)
        ),
    ),
    ("check_score", make_output_modifier(NearestMean, "score", lambda *_: np.nan)),
    (
        "check_label_errors",
        make_label_modifier(lambda y: y and [np.nan_to_num(labels) for labels in y]),
    ),
    ("check_sample_weight", make_variant(NearestMean, fit=overwrite_weights)),
]


@pytest.mark.parametrize(
    "estimator", [Blur(), Blur(channel_axis=-1, spacing=(3, 1, 1)), NearestMean(unlabeled=0)]
)
def test_correct_estimator_passes(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize(("name", "estimator"), FAULTS, ids=[name for name, _ in FAULTS])
def test_check_detects_its_fault(name, estimator):
    check = next(c for _, c in estimator_checks_generator(estimator) if _get_check_name(c) == name)
    with pytest.raises(AssertionError):
        check(estimator)


def test_every_image_check_has_a_fault_case():
    image_checks = {*get_check_names(Blur()), *get_check_names(NearestMean())} - set(
        get_check_names(BaseEstimator())
    )
    assert image_checks <= {name for name, _ in FAULTS}


def test_tabular_estimator_gets_all_sklearn_checks():
    estimator = LogisticRegression()
    assert get_check_names(estimator) == get_check_names(
        estimator, upstream.estimator_checks_generator
    )


def test_meta_estimator_inherits_component_limits():
    class Wrapper(Blur):
        def __init__(self, parts=None):
            self.parts = parts

    checks = estimator_checks_generator(Wrapper([make_variant(Blur, _spatial_dims=(3,))]))
    assert {
        c.keywords["n_dims"] for _, c in checks if _get_check_name(c) == "check_output_shapes"
    } == {3}


def test_report_lists_only_unexpected_failures():
    with pytest.raises(AssertionError, match=r"fails 1 check.*\n- check_pickle: .*pickling"):
        check_estimator(LossyPickleBlur())
    check_estimator(LossyPickleBlur(), expected_failed_checks={"check_pickle": "On purpose."})


def test_pytest_cases_have_stable_ids_and_xfail_marks():
    mark = parametrize_with_checks(
        [Blur(normalize=lambda: None)], expected_failed_checks=lambda _: {"check_pickle": "Why."}
    )
    (case,) = (case for case in mark.args[1] if case.marks)
    assert case.id.endswith("-check_pickle")
    assert "0x" not in case.id
    assert case.marks[0].name == "xfail"


def test_check_estimator_rejects_a_class():
    with pytest.raises(TypeError, match="Pass an instance"):
        check_estimator(Blur)
