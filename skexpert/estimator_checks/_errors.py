"""Checks that invalid images and parameters raise an early error that names the cause."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone

from .._core.image import Image
from ._fixture import EstimatorFixture, assert_rejects


def _iter_input_methods(fixture: EstimatorFixture) -> Iterator[tuple[str, Callable[[Any], Any]]]:
    """Yield the name of each method that takes samples, and the method as a function of ``X``."""
    yield "fit", partial(clone(fixture.estimator).fit, y=fixture.y)
    model = fixture.fit()
    for method in fixture.methods:
        yield method, getattr(model, method)


def check_bare_image_error(name: str, estimator: Any) -> None:
    """A bare image instead of a sequence raises an error that says ``pass [image]``."""
    fixture = EstimatorFixture(estimator)
    advice = r"pass \[image\]"
    x = fixture.X[0]
    image = Image(x, channel_axis=fixture.channel_axis)
    for method, call in _iter_input_methods(fixture):
        with assert_rejects(f"a bare Image in {method}", advice):
            call(image)
        if method != "fit":
            with assert_rejects(f"a bare array in {method}", advice):
                call(x)
    # A bare volume is a sequence of 2-D images, for an estimator that takes those.
    if fixture.n_dims == 2 or not fixture.traits.supervised:
        with assert_rejects("a bare array in fit", advice):
            fixture.fit(x, fixture.y[0])


def check_non_finite_error(name: str, estimator: Any) -> None:
    """NaN and infinity raise an error that names the sample."""
    fixture = EstimatorFixture(estimator)
    for method, call in _iter_input_methods(fixture):
        for value, value_name in ((np.nan, "NaN"), (np.inf, "inf")):
            corrupted = fixture.X[1].astype(np.float32)
            corrupted.flat[-1] = value
            with assert_rejects(f"{value_name} in {method}", r"X\[1\]", value_name):
                call([fixture.X[0], corrupted])


def check_no_images_error(name: str, estimator: Any) -> None:
    """Empty, complex, textual and sparse input is rejected."""
    fixture = EstimatorFixture(estimator)
    inputs = {
        "no samples": [],
        "empty images": [x[:0] for x in fixture.X],
        "complex images": [x + 1j for x in fixture.X],
        "file names": ["first.tif", "second.tif"],
        "a sparse matrix": sparse.csr_array(np.eye(2)),
    }
    for method, call in _iter_input_methods(fixture):
        for description, X in inputs.items():
            with assert_rejects(
                f"{description} in {method}", r"\bX\b", errors=(ValueError, TypeError)
            ):
                call(X)


def check_layout_errors(name: str, estimator: Any) -> None:
    """A sample with other channels or spatial axes than the rest raises an error naming it."""
    fixture = EstimatorFixture(estimator)
    first, second = (Image(x, channel_axis=fixture.channel_axis) for x in fixture.X)
    first_channel = second.data[..., 0] if fixture.channels else second.data
    mismatched_images = {
        "other channels": Image(np.stack([first_channel, first_channel], axis=-1), channel_axis=-1),
        "other spatial axes": second.replace(
            data=second[0] if fixture.n_dims == 3 else second[None]
        ),
    }
    for method, call in _iter_input_methods(fixture):
        for description, mismatched in mismatched_images.items():
            with assert_rejects(f"a sample with {description} in {method}", r"[Xy]\[1\]"):
                call([first, mismatched])
            if method != "fit":
                with assert_rejects(
                    f"{description} than the training samples, in {method}", r"X\[0\]"
                ):
                    call([mismatched])


def check_parameter_errors(name: str, estimator: Any) -> None:
    """``fit`` rejects an invalid value of any parameter, with an error that names it."""
    fixture = EstimatorFixture(estimator)
    for parameter in estimator.get_params(deep=False):
        model = clone(fixture.estimator).set_params(**{parameter: _InvalidValue()})
        with assert_rejects(f"an invalid {parameter}", parameter, errors=(ValueError, TypeError)):
            model.fit(fixture.X, fixture.y)


class _InvalidValue:
    """A value that is valid for no parameter."""
