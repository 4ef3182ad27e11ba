import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from skexpert import Image

DATA = np.arange(24).reshape(2, 4, 3)


def test_channel_axis_determines_spatial_shape():
    volume, color = Image(DATA), Image(DATA, channel_axis=-1)
    assert (volume.spatial_shape, volume.n_channels) == ((2, 4, 3), 1)
    assert (color.spatial_shape, color.n_channels) == ((2, 4), 3)


def test_image_behaves_as_array_without_copying():
    image = Image(DATA, 2)
    assert np.asarray(image) is DATA
    assert not np.shares_memory(np.array(image), DATA)
    for operation in (
        lambda a: 1 - a * a,
        lambda a: a > 5,
        lambda a: a[1, ::2],
        lambda a: a.astype("f4"),
        lambda a: np.sqrt(a).sum(axis=0),
        lambda a: np.stack(list(a)),
    ):
        assert type(operation(image)) is np.ndarray
        assert_array_equal(operation(image), operation(DATA), strict=True)


def test_spacing_is_one_float_per_axis():
    assert Image(DATA).spacing is None
    assert Image(DATA, 2).spacing == (2.0, 2.0, 2.0)
    assert Image(DATA, np.array([4, 1]), channel_axis=-1).spacing == (4.0, 1.0)


def test_replace_shares_other_fields_and_validates():
    image = Image(DATA, (4, 1, 1), "nm")
    other = image.replace(unit="um")
    assert (other.data is DATA, other.spacing, image.unit) == (True, (4, 1, 1), "nm")
    with pytest.raises(ValueError, match="spacing"):
        image.replace(data=DATA[0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda i: pickle.loads(pickle.dumps(i))])
def test_image_copies_preserve_calibration(duplicate):
    image = Image(DATA, (4, 1, 1), "nm", affine=np.eye(4))
    assert repr(duplicate(image)) == repr(image)
    assert_array_equal(duplicate(image).affine, np.eye(4))


def test_image_does_not_read_lazy_data():
    class Unreadable:
        shape, dtype = (5, 6), np.dtype("u1")

    assert repr(Image(Unreadable())).startswith("Image(shape=(5, 6), dtype=uint8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": np.zeros(4)}, "2 or 3 spatial axes"),
        ({"data": np.zeros((2, 2, 2, 2))}, "2 or 3 spatial axes"),
        ({"data": Image(DATA)}, "already an Image"),
        ({"channel_axis": 0}, "Channels come last"),
        ({"affine": np.eye(3)}, "affine must have shape"),
        *(({"spacing": s}, "3 positive lengths") for s in [(1, 1), 0, (1, np.nan, 1), "nm"]),
    ],
)
def test_image_rejects_invalid_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Image(**{"data": DATA} | arguments)
