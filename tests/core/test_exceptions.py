import pickle

import numpy as np
import pytest
from support.chunked_arrays import ReadCountingArray
from support.example_estimators import Blur, NearestMean

from skexpert import Image, PixelFeatures
from skexpert._core.base import map_samples
from skexpert._core.exceptions import InsufficientMemoryError, SampleError, SampleWarning
from skexpert._core.runtime.context import get_sample_name, open_sample_scope, use_sample_names
from skexpert._core.runtime.threads import map_in_threads
from skexpert._core.validation import check_images

IMAGE = np.random.default_rng(0).random((8, 8))
LABELS = (IMAGE > 0.5).astype(int)


@pytest.mark.parametrize(
    ("image", "labels", "file_name"),
    [
        (IMAGE + np.nan, LABELS, "c.tif"),
        (IMAGE + 1j, LABELS, "c.tif"),
        (IMAGE[None], LABELS[None], "c.tif"),
        (IMAGE, LABELS[1:], "c.png"),
        (IMAGE, LABELS / 2, "c.png"),
        (Image(IMAGE, affine=np.eye(3)), Image(LABELS, affine=np.diag([2, 2, 1])), "c.png"),
    ],
)
def test_validation_error_identifies_sample(image, labels, file_name):
    with (
        use_sample_names(["a.tif", "b.tif", "c.tif"], ["a.png", "b.png", "c.png"]),
        pytest.raises(SampleError, match=f"^{file_name} ") as error_info,
    ):
        NearestMean().fit([IMAGE, IMAGE, image], [LABELS, LABELS, labels])
    assert error_info.value.sample_index == 2


def test_sample_loop_sets_index_on_any_exception():
    with pytest.raises(TypeError) as error_info:
        map_samples(len, ["a", 3], "Lengths")
    assert pickle.loads(pickle.dumps(error_info.value)).sample_index == 1


def test_outermost_scope_identifies_sample_also_in_threads():
    with pytest.raises(SampleError, match=r"X\[5\]") as error_info, open_sample_scope(5):
        map_in_threads(check_images, [[IMAGE + np.nan]] * 2, 2)
    assert error_info.value.sample_index == 5


def test_deferred_read_error_identifies_sample():
    X = [IMAGE, ReadCountingArray(IMAGE + np.nan, (4, 4))]
    result = Blur(normalize=None).fit(X).transform(X)[1]
    with pytest.raises(SampleError, match=r"X\[1\] contains NaN") as error_info:
        result.data.compute()
    assert error_info.value.sample_index == 1


def test_resampling_warning_identifies_sample():
    image = Image(IMAGE, 1, "um")
    features = PixelFeatures("sobel", 1).fit([image])
    with pytest.warns(SampleWarning, match="not resampled") as records:
        features.transform([image, Image(IMAGE, 2)])
    assert [record.message.sample_index for record in records] == [1]


def test_last_sample_name_covers_remaining_indices():
    with use_sample_names(["stack.tif"]):
        assert get_sample_name(4) == get_sample_name() == "stack.tif"
        assert get_sample_name(4, "y") == "y[4]"
    assert get_sample_name() == "The image"


@pytest.mark.parametrize(
    "error",
    [
        SampleError("message", pickle.loads(pickle.dumps(get_sample_name(3)))),
        SampleWarning("message", get_sample_name(3)),
        InsufficientMemoryError("message", 2, 1),
    ],
    ids=lambda error: type(error).__name__,
)
def test_pickling_preserves_attributes(error):
    unpickled = pickle.loads(pickle.dumps(error))
    assert (type(unpickled), str(unpickled)) == (type(error), "message")
    assert vars(unpickled) in ({"sample_index": 3}, {"required_bytes": 2, "limit_bytes": 1})
