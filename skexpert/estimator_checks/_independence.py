"""Checks that a sample's result depends on that sample alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context

from .._core.image import Image
from ._fixture import EstimatorFixture, assert_outputs_equal
from ._traits import set_nested_param

#: A ``working_memory`` that splits the samples of `check_tile_independence` into several tiles.
_WORKING_MEMORY_MIB = 0.05


def check_batch_independence(name: str, estimator: Any) -> None:
    """A result depends neither on the other samples in the batch nor on their order."""
    fixture = EstimatorFixture(estimator)
    model = fixture.fit()
    first, second = fixture.X
    unbatched = fixture.compute_outputs(model, [second])
    darker_sample = (first / 3).astype(first.dtype)
    for batch, index in (([first, second], 1), ([second, darker_sample], 0)):
        batched = {
            method: [r[index]] for method, r in fixture.compute_outputs(model, batch).items()
        }
        assert_outputs_equal(batched, unbatched, "the other samples in its batch")


def check_tile_independence(name: str, estimator: Any) -> None:
    """Results do not depend on scikit-learn's ``working_memory``, which sets the tile size."""
    fixture = EstimatorFixture(estimator, shapes=[(5, 17, 131)])
    model = fixture.fit()
    expected = fixture.compute_outputs(model)
    with config_context(working_memory=_WORKING_MEMORY_MIB):
        actual = fixture.compute_outputs(model)
        refitted = fixture.fit()
    tolerance = fixture.traits.tile_tolerance
    assert_outputs_equal(actual, expected, "the tile size", tolerance)
    assert_outputs_equal(
        fixture.compute_outputs(refitted), expected, "the tile size in fit", tolerance
    )


def check_thread_independence(name: str, estimator: Any) -> None:
    """Results do not depend on ``n_jobs``, in ``fit`` or afterwards."""
    fixture = EstimatorFixture(estimator)
    if not set_nested_param(fixture.estimator, "n_jobs", 1):
        return
    expected = fixture.compute_outputs(fixture.fit())
    set_nested_param(fixture.estimator, "n_jobs", 3)
    assert_outputs_equal(fixture.compute_outputs(fixture.fit()), expected, "the number of threads")


def _check_conversions(
    fixture: EstimatorFixture, conversions: dict[str, Callable[[NDArray], Any]], fit_conversion: str
) -> None:
    """Assert equal results under each conversion, and after fitting with ``fit_conversion``."""
    model = fixture.fit()
    expected = fixture.compute_outputs(model)
    for cause, convert in conversions.items():
        assert_outputs_equal(
            fixture.compute_outputs(model, [convert(x) for x in fixture.X]), expected, cause
        )
    convert = conversions[fit_conversion]
    model = fixture.fit([convert(x) for x in fixture.X], [convert(labels) for labels in fixture.y])
    assert_outputs_equal(fixture.compute_outputs(model), expected, f"{fit_conversion} in fit")


def check_dtype_independence(name: str, estimator: Any) -> None:
    """The same values give the same result in any dtype and byte order."""
    fixture = EstimatorFixture(estimator)
    dtypes = ["<f4", "<f8", ">f4", ">f8"]
    if not fixture.traits.takes_probabilities:
        dtypes += ["<u2", ">u2", "<i4", "<i8", "<f2"]

    def make_converter(dtype: str) -> Callable[[NDArray], NDArray]:
        return lambda x: x.astype(dtype)

    _check_conversions(
        fixture, {f"the dtype {dtype}": make_converter(dtype) for dtype in dtypes}, "the dtype >f8"
    )


def check_layout_independence(name: str, estimator: Any) -> None:
    """Results do not depend on the memory layout of the samples."""
    conversions: dict[str, Callable[[NDArray], Any]] = {
        "Fortran order": np.asfortranarray,
        "negative strides": lambda x: np.flip(np.flip(x).copy()),
        "non-contiguous strides": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    }
    fixture = EstimatorFixture(estimator)
    fixture.X = [x.astype(np.float32) for x in fixture.X]  # Converting would hide the layout.
    _check_conversions(fixture, conversions, "Fortran order")


def check_container_independence(name: str, estimator: Any) -> None:
    """A list, a tuple, one array and a list of uncalibrated Images give the same results."""
    fixture = EstimatorFixture(estimator, shapes=[(3, 20, 22)] * 2)
    model = fixture.fit()
    expected = fixture.compute_outputs(model)
    images = [Image(x, channel_axis=fixture.channel_axis) for x in fixture.X]
    labels = fixture.y if fixture.traits.classifier else [Image(labels) for labels in fixture.y]
    for cause, X, y in (
        ("being passed as one array", np.stack(fixture.X), np.stack(fixture.y)),
        ("being passed as Images", tuple(images), tuple(labels)),
    ):
        assert_outputs_equal(fixture.compute_outputs(model, X), expected, cause)
        assert_outputs_equal(
            fixture.compute_outputs(fixture.fit(X, y)), expected, f"the samples {cause} in fit"
        )


def check_intensity_scale_independence(name: str, estimator: Any) -> None:
    """With "auto" or "robust" normalization, 8-bit and 16-bit images give the same result."""
    fixture = EstimatorFixture(estimator)
    model = fixture.fit()
    X_uint16 = [x.astype(np.uint16) * 256 for x in fixture.X]
    assert_outputs_equal(
        fixture.compute_outputs(model, X_uint16),
        fixture.compute_outputs(model),
        "the unit of intensity",
    )
