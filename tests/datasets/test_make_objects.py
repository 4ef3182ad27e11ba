import numpy as np
import pytest
from numpy.testing import assert_array_equal

from skexpert.datasets import make_objects


def test_bounding_boxes_vary_in_position_and_size():
    X, y, boxes = make_objects(30, (60, 90), n_classes=2, return_boxes=True, random_state=0)
    assert X.shape == (30, 60, 90)
    assert X.dtype == np.uint8
    assert_array_equal(X, make_objects(30, (60, 90), n_classes=2, random_state=0)[0])
    assert np.isnan(boxes[y == 0]).all()
    boxes = boxes[y > 0]
    widths = boxes[:, 3] - boxes[:, 1]
    assert boxes.min() >= 0
    assert (boxes[:, 2:] < (60, 90)).all()
    assert 36 <= widths.min() < 40
    assert 48 < widths.max() <= 54
    assert np.ptp(boxes[:, 1]) > 25


@pytest.mark.parametrize("options", [{"n_images": 0}, {"shape": (8, 90)}, {"n_classes": 0}])
def test_make_objects_rejects_invalid_parameters(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_objects(**options)
