import dask.array as da
import numpy as np
import pytest

from skexpert.datasets import make_nuclei
from skexpert.objects import _class_labels, has_class_labels

IDS = make_nuclei((96, 96), radius=5, random_state=0)[1].astype(np.int32)
#: Long objects that leave and enter each block several times.
MEANDERS = np.kron(np.array([[1, 1, 1, 1], [1, 0, 0, 1], [0, 2, 2, 0]]), np.ones((20, 24), int))
SPECKLED_IDS = np.pad([[1]], ((0, 19), (0, 19))) + np.pad([[1] * 6 + [2] * 6] * 8, ((6, 6), (4, 4)))


@pytest.mark.parametrize("block_length", [2048, 24])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (IDS, False),
        (IDS * 0, False),
        (IDS == 1, False),
        (MEANDERS, False),
        (SPECKLED_IDS, False),
        (IDS > 0, True),
        (IDS % 4, True),
        ((IDS == 1) + 1, True),
        ((IDS > 0).astype(np.uint32), False),
    ],
)
def test_has_class_labels_distinguishes_ids(labels, expected, block_length, monkeypatch):
    monkeypatch.setitem(_class_labels._BLOCK_SHAPES, 2, (block_length, block_length))
    assert has_class_labels(labels) == expected
    assert has_class_labels(da.from_array(labels)) == expected
