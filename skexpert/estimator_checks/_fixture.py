"""An estimator under test, with small synthetic data that match its traits."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.testing import assert_allclose
from numpy.typing import NDArray
from scipy import ndimage
from sklearn.base import clone

from .._core.image import Image
from ._traits import get_traits, set_nested_param

#: By method name, one array per sample.
type Outputs = dict[str, list[NDArray]]

#: By the number of spatial axes, the default spatial shapes of the samples.
_DEFAULT_SHAPES: dict[int, Sequence[tuple[int, ...]]] = {
    2: [(24, 28), (27, 21)],
    3: [(4, 20, 22), (3, 23, 19)],
}


class EstimatorFixture:
    """A seeded clone of an estimator, and samples ``X`` and labels ``y`` of two sizes.

    Parameters
    ----------
    estimator : image estimator
        The estimator to clone.
    n_dims : int, optional
        The number of spatial axes; by default the lowest that the estimator takes.
    channels : int, optional
        The length of the channel axis; by default there is none, unless the estimator needs one.
    classes : sequence, default=(1, 2)
        The label values, from the darkest class to the brightest. For an estimator that predicts
        object ids, each bright blob has its own id instead.
    shapes : sequence of tuples, optional
        The samples' spatial shapes; of three lengths, 2-D samples take the last two.
    """

    def __init__(
        self,
        estimator: Any,
        *,
        n_dims: int | None = None,
        channels: int | None = None,
        classes: Any = (1, 2),
        shapes: Sequence[tuple[int, ...]] | None = None,
    ) -> None:
        self.traits = get_traits(estimator)
        self.n_dims = n_dims or self.traits.spatial_dims[0]
        self.channels = channels or self.traits.channels[0]
        self.channel_axis = None if self.channels is None else -1
        self.estimator = clone(estimator)
        set_nested_param(self.estimator, "random_state", 0)
        if self.channels and hasattr(estimator, "channel_axis"):
            self.estimator.set_params(channel_axis=-1)
        self.methods = [
            name for name in ("predict", "predict_proba", "transform") if hasattr(estimator, name)
        ]
        rng = np.random.default_rng(0)
        shapes = [shape[-self.n_dims :] for shape in shapes or _DEFAULT_SHAPES[self.n_dims]]
        make_class_map = _make_ellipsoid_classes if self.traits.one_object else _make_blob_classes
        class_maps = [make_class_map(shape, len(classes), rng) for shape in shapes]
        self.y = [np.asarray(classes)[class_map] for class_map in class_maps]
        if self.traits.predicts_instances:
            self.y = [ndimage.label(class_map)[0] for class_map in class_maps]
        self.X = [
            self._render_image(class_map / (len(classes) - 1), rng) for class_map in class_maps
        ]
        if self.traits.classifier:
            self.y = [np.asarray(label) for label in classes]
            self.X = [*self.X, *[np.flip(self.X[0], 0)] * len(classes)][: len(classes)]
            self.methods.append("decision_function")

    def _render_image(self, brightness: NDArray, rng: np.random.Generator) -> NDArray:
        """Return a noisy image of ``brightness``, which ranges from 0 to 1."""
        if self.channels:
            brightness = brightness[..., np.newaxis] * np.linspace(1, 0.7, self.channels)
        pixels = rng.normal(60 + 130 * brightness, 10).clip(0, 255)
        if self.traits.takes_probabilities:
            return (pixels / 255).astype(np.float32)
        return pixels.astype(np.uint8)

    def fit(self, X: Any = None, y: Any = None, **fit_params: Any) -> Any:
        """Return a fitted clone; the data default to the fixture's."""
        X = self.X if X is None else X
        y = self.y if y is None else y
        y = np.ravel(y) if self.traits.classifier else y
        return clone(self.estimator).fit(X, y, **fit_params)

    def compute_outputs(self, fitted: Any, X: Any = None) -> Outputs:
        """Call each of ``predict``, ``predict_proba`` and ``transform`` that exists."""
        X = self.X if X is None else X
        return {name: [np.asarray(r) for r in getattr(fitted, name)(X)] for name in self.methods}

    def make_calibrated_images(self) -> list[Image]:
        """Return the samples as Images with a spacing, a unit and an affine."""
        spacing = self.traits.spacing
        spacing = (4.0, 1.0, 1.0)[-self.n_dims :] if spacing is None else spacing
        affine = np.diag([*np.broadcast_to(spacing, self.n_dims), 1.0])
        affine[:-1, -1] = 7
        unit = "mm" if self.traits.one_object else "um"
        return [Image(x, spacing, unit, self.channel_axis, affine) for x in self.X]


def _make_blob_classes(shape: tuple[int, ...], n_classes: int, rng: np.random.Generator) -> NDArray:
    """Return class indices that form blobs, with equal class proportions."""
    field = ndimage.gaussian_filter(rng.normal(size=shape), 2.5, mode="wrap")
    return np.digitize(field, np.quantile(field, np.arange(1, n_classes) / n_classes))


def _make_ellipsoid_classes(
    shape: tuple[int, ...], n_classes: int, rng: np.random.Generator
) -> NDArray:
    """Return class indices that increase toward the center of one ellipsoid."""
    axes = np.ogrid[tuple(slice(-1 + 1 / n, 1 - 1 / n, 1j * n) for n in shape)]
    squared_radius = sum(
        ((axis - rng.uniform(-0.1, 0.1)) / rng.uniform(0.75, 0.9)) ** 2 for axis in axes
    )
    return np.ceil((1 - squared_radius) * (n_classes - 1)).clip(0).astype(int)


def assert_outputs_equal(
    actual: Outputs, expected: Outputs, cause: str, tolerance: float = 1e-5
) -> None:
    """Assert that outputs are equal; a failure says that they depend on ``cause``.

    ``tolerance`` is relative to the largest value or, for labels, the fraction of differing pixels.
    """
    for method, results in expected.items():
        for index, (actual_result, expected_result) in enumerate(
            zip(actual[method], results, strict=True)
        ):
            message = f"{method}'s result for sample {index} depends on {cause}."
            assert actual_result.shape == expected_result.shape, message
            if method == "predict" or expected_result.dtype.kind != "f":
                assert np.mean(actual_result != expected_result) <= tolerance, message
            else:
                scale = np.abs(expected_result).max(initial=1e-3)
                assert_allclose(
                    actual_result, expected_result, rtol=0, atol=tolerance * scale, err_msg=message
                )


@contextmanager
def assert_rejects(description: str, *patterns: str, errors: Any = ValueError) -> Iterator[None]:
    """Assert that the block raises one of ``errors`` whose message matches all ``patterns``."""
    try:
        yield
    except errors as error:
        message = str(error)
    else:
        raise AssertionError(f"No error is raised for {description}.")
    for pattern in patterns:
        match = re.search(pattern, message)
        assert match, f"The error for {description} must match {pattern!r}, but is: {message}"
