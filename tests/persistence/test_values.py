"""Each kind of value that a parameter or fitted attribute can have is restored unchanged."""

from functools import partial
from pathlib import Path
from zipfile import ZipFile

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.utils import Bunch

from skexpert import Image, load, metrics, save


@pytest.fixture
def round_trip(tmp_path):
    def save_and_load(value):
        save([value], tmp_path / "model.skx")
        with ZipFile(tmp_path / "model.skx") as archive:
            assert not [name for name in archive.namelist() if name.endswith(".skops")]
        return load(tmp_path / "model.skx")[0]

    return save_and_load


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 2**70, 0.1, 1.0, -0.0, float("nan"), -float("inf"), "µm [bold]\udc80"),
        *((1, [2, (3,)]), {4}, frozenset(), range(1, 9, 2), slice(None, 3), Path("a/b")),
        *({0: 1.5, 255: 2, (1, 2): None, None: "x"}, {"type": "array"}, {np.uint8(3): 1}),
        *(np.float32(0.1), np.float64(0.1), np.int8(-3), np.True_, np.str_("a"), Bunch(a=1)),
    ],
    ids=ascii,
)
def test_plain_value_is_restored(value, round_trip):
    restored = round_trip(value)
    assert type(restored) is type(value)
    assert repr(restored) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=np.float32).reshape(2, 3, 4),
        np.arange(12, dtype=">u2").reshape(3, 4).T,
        np.arange(12)[::-2],
        np.empty((0, 3), bool),
        np.array(1.5),
        np.array(["cell", "membrane"]),
        np.array([["cell", None], [3, 0.5]], dtype=object),
        np.ones(2, [("left", "i4"), ("threshold", "f4")]),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_array_is_restored(array, round_trip):
    restored = round_trip(array)
    assert_array_equal(restored, array, strict=True)
    assert restored.flags.writeable


def test_object_array_of_equally_long_tuples_keeps_its_shape(round_trip):
    restored = round_trip(np.fromiter([(1, 2), (3, 4)], object))
    assert restored.shape == (2,)
    assert restored.tolist() == [(1, 2), (3, 4)]


def test_masked_array_is_restored(round_trip):
    assert round_trip(np.ma.array([1, 2, 3], mask=[0, 1, 0])).tolist() == [1, None, 3]


def test_shared_array_is_stored_once(round_trip):
    array = np.arange(5)
    first, second, third = round_trip([array, array, array.copy()])
    assert first is second
    assert first is not third


def test_temporary_arrays_are_not_confused(round_trip):
    scalars = list(np.arange(100.0))
    assert round_trip(scalars) == scalars


@pytest.mark.parametrize("seed", [0, np.random.PCG64(0), np.random.Philox(0)])
def test_random_state_resumes_sequence(seed, round_trip):
    random_state = np.random.RandomState(seed)
    random_state.normal()  # Caches the second value of a Box-Muller pair.
    assert_array_equal(round_trip(random_state).normal(size=3), random_state.normal(size=3))


def test_memory_is_restored_as_path_without_creating_directory(round_trip, tmp_path):
    memory = joblib.Memory(tmp_path / "cache")
    (tmp_path / "cache").rename(tmp_path / "elsewhere")
    assert round_trip(memory) == str(tmp_path / "cache")
    assert not (tmp_path / "cache").exists()
    assert round_trip(joblib.Memory()) is None


def test_image_is_restored(round_trip):
    image = Image(np.ones((2, 3, 4)), (2, 1), "nm", -1, np.diag([2, 1, 1]), normalized=True)
    restored = round_trip(image)
    assert repr(restored) == repr(image)
    assert restored.normalized
    assert_array_equal(restored.affine, image.affine)
    assert_array_equal(restored.data, image.data)


def test_metrics_and_scorers_are_restored(round_trip):
    assert round_trip(metrics.iou_scorer) is metrics.iou_scorer
    scorer = metrics.Scorer(metrics.f1_score, thresholds=(0.2, 0.5), pos_label=3)
    assert vars(round_trip(scorer)) == vars(scorer)
    bound = round_trip(partial(metrics.f1_score, pos_label=3))
    assert (bound.func, bound.keywords) == (metrics.f1_score, {"pos_label": 3})


def test_save_rejects_reference_cycle(round_trip):
    items = []
    items.append(items)
    with pytest.raises(TypeError, match="contains itself"):
        round_trip(items)
