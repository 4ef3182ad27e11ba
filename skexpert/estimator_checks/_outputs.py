"""Checks of what image estimators return."""

from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from numpy.typing import NDArray

from .._core.image import Image
from ._fixture import EstimatorFixture, assert_outputs_equal, assert_rejects


def check_output_shapes(name: str, estimator: Any, n_dims: int, channels: int | None) -> None:
    """Results have the right shape and are finite, also for a new size and a constant image."""
    fixture = EstimatorFixture(estimator, n_dims=n_dims, channels=channels)
    model = fixture.fit()
    # A last axis of 3 must not be treated as channels.
    X = [*fixture.X, fixture.X[0][(slice(None),) * (n_dims - 1) + (slice(3),)], 0 * fixture.X[0]]
    for method, results in fixture.compute_outputs(model, X).items():
        assert len(results) == len(X), f"{name}.{method} must give one result per sample."
        for index, (x, result) in enumerate(zip(X, results, strict=True)):
            message = f"{name}.{method} gives shape {result.shape} for shape {x.shape}."
            spatial_shape = x.shape[:n_dims]
            if fixture.traits.output_kind == "poses":
                assert result.shape == (n_dims + 1,) * 2, message
                if (
                    index >= len(fixture.X) and np.isnan(result[:-1]).all()
                ):  # No object was detected.
                    continue
            elif method == "predict":
                assert result.shape == spatial_shape, message
            elif method == "predict_proba":
                assert result.shape[:-1] == spatial_shape, message
                if not fixture.traits.predicts_instances:
                    assert result.shape[-1] == len(model.classes_), message
            elif fixture.traits.output_kind == "table":
                assert result.shape == (len(model.get_feature_names_out()),), message
            elif fixture.traits.output_kind != "resampled":
                assert result.shape[:n_dims] == spatial_shape, message
            assert np.isfinite(result).all(), f"{name}.{method} is not finite for sample {index}."


def check_output_containers(name: str, estimator: Any) -> None:
    """Predictions have the container type of ``X``; ``transform`` returns a list of Images."""
    fixture = EstimatorFixture(estimator, shapes=[(3, 20, 22)] * 2)
    model = fixture.fit()
    for method in fixture.methods:
        for X in (fixture.X, np.stack(fixture.X)):
            results = getattr(model, method)(X)
            container_type, element_type = (
                (list, Image) if method == "transform" else (type(X), np.ndarray)
            )
            message = (
                f"Given a {type(X).__name__}, {name}.{method} must return a "
                f"{container_type.__name__} with one {element_type.__name__} per sample."
            )
            assert isinstance(results, container_type), message
            assert all(isinstance(result, element_type) for result in results), message


def check_calibration_kept(name: str, estimator: Any) -> None:
    """An Image's spacing, unit and affine are preserved in the result."""
    fixture = EstimatorFixture(estimator)
    X = fixture.make_calibrated_images()
    model = fixture.fit(X)
    for method in fixture.methods:
        for x, result in zip(X, getattr(model, method)(X), strict=True):
            message = f"{name}.{method} loses an Image's calibration."
            assert isinstance(result, Image), message
            assert result.unit == x.unit, message
            assert result.spacing is not None, message
            assert result.affine is not None, message
            assert len(result.spatial_shape) == fixture.n_dims, f"{message} Set channel_axis."
            extent = np.multiply(result.spatial_shape, result.spacing)
            assert_allclose(extent, np.multiply(x.spatial_shape, x.spacing or 1), err_msg=message)
            assert_allclose(
                _compute_world_center(result), _compute_world_center(x), err_msg=message
            )
            assert_allclose(np.diag(result.affine)[:-1], result.spacing, err_msg=message)


def _compute_world_center(image: Image) -> NDArray:
    """Return the homogeneous world coordinates of the center of ``image``."""
    return np.asarray(image.affine) @ np.append(np.subtract(image.spatial_shape, 1) / 2, 1)


def check_spacing_parameter(name: str, estimator: Any) -> None:
    """The parameter ``spacing`` calibrates plain arrays, and must not contradict an Image."""
    fixture = EstimatorFixture(estimator)
    images = fixture.make_calibrated_images()
    expected = fixture.compute_outputs(fixture.fit(images), images)
    fixture.estimator.set_params(spacing=images[0].spacing)
    model = fixture.fit()
    assert_outputs_equal(
        fixture.compute_outputs(model), expected, "whether spacing is a parameter or the Image's"
    )
    contradicting_images = [
        image.replace(spacing=np.multiply(image.spacing or 1, 2)) for image in images
    ]
    with assert_rejects("a spacing that contradicts the Image's in fit", "spacing"):
        fixture.fit(contradicting_images)
    with assert_rejects("a spacing that contradicts the Image's after fit", "spacing"):
        fixture.compute_outputs(model, contradicting_images)


def check_feature_images(name: str, estimator: Any) -> None:
    """Per-pixel features are float32 channels with the metadata that later steps need."""
    fixture = EstimatorFixture(estimator)
    model = fixture.fit()
    for x, result in zip(fixture.X, model.transform(fixture.X), strict=True):
        assert result.channel_axis == -1, f"{name}'s features must have channel_axis=-1."
        assert result.dtype == np.float32, f"{name}'s features must be float32."
        assert result.normalized, f"{name} must mark its features as normalized."
        source_shape = (*x.shape[: fixture.n_dims], fixture.channels or 1)
        assert np.shape(result.source) == source_shape, f"{name} must keep the source intensities."
        if hasattr(model, "get_feature_names_out"):
            names = list(model.get_feature_names_out())
            assert len(set(names)) == len(names) == result.n_channels, (
                f"{name}.get_feature_names_out must give each channel a distinct name."
            )


def check_segmenter_classes(name: str, estimator: Any) -> None:
    """Labels are values of ``y``, and probabilities follow ``classes_``."""
    classes = np.array([200, 3, 70], np.uint8)  # From dark to bright, and deliberately unsorted.
    fixture = EstimatorFixture(estimator, classes=classes[:2])
    if fixture.traits.multi_class:
        fixture = EstimatorFixture(estimator, classes=classes)
    model = fixture.fit()
    y_true = np.concatenate([labels.ravel() for labels in fixture.y])
    assert_array_equal(model.classes_, np.unique(y_true), f"{name}.classes_ must be y's values.")
    outputs = fixture.compute_outputs(model)
    predicted = np.concatenate([labels.ravel() for labels in outputs["predict"]])
    message = f"{name}.predict must give values of y, in y's dtype."
    assert predicted.dtype == y_true.dtype, message
    assert np.isin(predicted, y_true).all(), message
    chance_accuracy = 1 / len(model.classes_)
    assert np.mean(predicted == y_true) > chance_accuracy + 0.1, (
        f"{name} fails to separate bright from dark classes."
    )
    if "predict_proba" not in outputs:
        return
    proba = np.concatenate([p.reshape(-1, p.shape[-1]) for p in outputs["predict_proba"]])
    assert proba.dtype == np.float32, f"{name}.predict_proba must give float32."
    assert proba.min() >= 0, f"{name}.predict_proba gives negative values."
    assert_allclose(proba.sum(axis=1), 1, atol=1e-5, err_msg="Probabilities must sum to 1.")
    for column, value in zip(proba.T, model.classes_, strict=True):
        assert column[y_true == value].mean() > column[y_true != value].mean(), (
            f"{name}.predict_proba's channels must be in the order of classes_."
        )
    if fixture.traits.decides_per_pixel:
        weighted = proba * getattr(model, "decision_weights_", 1)
        predicted_scores = weighted[
            np.arange(len(y_true)), np.searchsorted(model.classes_, predicted)
        ]
        message = f"{name}.predict must be the argmax of predict_proba * decision_weights_."
        assert_allclose(predicted_scores, weighted.max(axis=1), rtol=1e-5, err_msg=message)
