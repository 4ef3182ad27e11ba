"""Synthetic images with an object somewhere in clutter."""

from collections.abc import Sequence
from numbers import Integral

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from sklearn.utils import check_random_state, check_scalar

from .._core.typing import RandomStateLike

_MARK_COUNT = 6
#: A mark's radius, as a fraction of its object's width.
_MARK_RADIUS = 0.13
#: The range of an object's width, as a fraction of the image's shorter side.
_WIDTH_RANGE = (0.6, 0.9)


def make_objects(
    n_images: int = 60,
    shape: Sequence[int] = (96, 128),
    *,
    n_classes: int = 1,
    return_boxes: bool = False,
    random_state: RandomStateLike = None,
) -> tuple[NDArray, ...]:
    """Generate synthetic images that show an object at a random position and size, or only clutter.

    An object is six dark or bright marks in a loose arrangement, of which one in ten is missing.
    Every class, and the clutter, is made of the same six marks, so only the arrangement differs.

    Parameters
    ----------
    n_images : int, default=60
        The number of images.
    shape : (int, int), default=(96, 128)
        Their height and width, at least 32. An object is 0.6 to 0.9 times the shorter one wide.
    n_classes : int, default=1
        The number of object classes. A class is the same in every call.
    return_boxes : bool, default=False
        Whether to return the objects' bounding boxes too.
    random_state : int, RandomState or None, default=None
        An integer makes the images reproducible.

    Returns
    -------
    X : uint8 ndarray of shape (n_images, *shape)
        The images.
    y : ndarray of shape (n_images,)
        0 for clutter alone and 1 to ``n_classes`` for an object, alternating.
    boxes : ndarray of shape (n_images, 4)
        Only with ``return_boxes``. Each object's top, left, bottom and right; NaN without one.

    Examples
    --------
    >>> from skexpert.datasets import make_objects
    >>> X, y = make_objects(5, n_classes=2, random_state=0)
    >>> X.shape, y.tolist()
    ((5, 96, 128), [0, 1, 2, 0, 1])
    """
    check_scalar(n_images, "n_images", Integral, min_val=1)
    check_scalar(n_classes, "n_classes", Integral, min_val=1)
    if np.shape(shape) != (2,) or not all(isinstance(n, Integral) and n >= 32 for n in shape):
        raise ValueError(f"shape must be a height and width of at least 32, got {shape!r}.")
    rng = check_random_state(random_state)
    y = np.arange(n_images) % (n_classes + 1)
    X, boxes = np.empty((n_images, *shape), np.uint8), np.full((n_images, 4), np.nan)
    for i, label in enumerate(y):
        X[i], bounding_box = _render_scene(
            np.array(shape), _make_layout(int(label)) if label else None, rng
        )
        if label:
            boxes[i] = bounding_box
    return (X, y, boxes) if return_boxes else (X, y)


def _make_layout(label: int) -> NDArray:
    """Return the centers of the marks of class ``label`` in the unit square, on a 3 x 3 grid."""
    cells = np.random.RandomState(label).permutation(9)[:_MARK_COUNT]
    return 0.18 + 0.32 * np.column_stack(np.divmod(cells, 3))


def _render_scene(
    shape: NDArray, layout: NDArray | None, rng: np.random.RandomState
) -> tuple[NDArray, NDArray]:
    """Return an image of clutter, with an object if ``layout`` is given, and its bounding box."""
    shading = ndimage.gaussian_filter(rng.normal(size=shape), shape.min() / 16)
    canvas = (128 + 12 * shading / shading.std()).clip(0, 255).astype(np.uint8)
    width = shape.min() * rng.uniform(*_WIDTH_RANGE)
    corner = rng.uniform(0, shape - 1 - width)
    for center in rng.uniform(0, shape, (round(10 * shape.prod() / shape.min() ** 2), 2)):
        if layout is None or not (np.abs(center - corner - width / 2) < 0.6 * width).all():
            radius = _MARK_RADIUS * shape.min() * rng.uniform(*_WIDTH_RANGE)
            _render_mark(canvas, rng.randint(_MARK_COUNT), center, radius)
    for kind, center in enumerate([] if layout is None else layout):
        if rng.uniform() > 0.1:
            center = corner + width * rng.normal(center, 0.015)
            _render_mark(canvas, kind, center, _MARK_RADIUS * width * rng.uniform(0.9, 1.1))
    pixels = rng.normal(ndimage.gaussian_filter(canvas.astype(float), 0.6), 3)
    return pixels.clip(0, 255), np.concatenate([corner, corner + width])


def _render_mark(canvas: NDArray, kind: int, center: NDArray, radius: float) -> None:
    """Render a dark or bright triangle, four-pointed star or disk on ``canvas``, in place."""
    vertex_radii = ([1.0] * 3, [1.1, 0.45] * 4, [0.8] * 24)[kind // 2]
    angles = np.arange(len(vertex_radii)) * 2 * np.pi / len(vertex_radii)
    points = center[::-1] + radius * np.multiply(vertex_radii, [np.sin(angles), -np.cos(angles)]).T
    cv2.fillPoly(
        canvas, [np.rint(16 * points).astype(np.int32)], (40, 215)[kind % 2], cv2.LINE_AA, 4
    )
