"""Checks of estimators whose labels and predictions are object ids."""

from typing import Any

import numpy as np
from numpy.testing import assert_array_equal

from .._core.object_ids import ID_DTYPE
from ._fixture import EstimatorFixture, assert_outputs_equal, assert_rejects
from ._traits import set_nested_param

#: The least accuracy on the fixture's training objects, which are bright and do not touch.
_MIN_ACCURACY = 0.5


def check_object_ids(name: str, estimator: Any) -> None:
    """Predictions are consecutive uint32 ids that match the training objects."""
    fixture = EstimatorFixture(estimator)
    model = fixture.fit()
    for ids in model.predict(fixture.X):
        assert ids.dtype == ID_DTYPE, f"{name}.predict must give {ID_DTYPE}, not {ids.dtype}."
        message = f"{name}.predict must number the objects from 1 without gaps."
        assert_array_equal(np.unique(ids[ids > 0]), np.arange(1, ids.max() + 1), message)
    score = model.score(fixture.X, fixture.y)
    assert score >= _MIN_ACCURACY, f"{name} scores only {score} on separate, bright objects."


def check_id_independence(name: str, estimator: Any) -> None:
    """The values of the ids and of ``unlabeled`` do not matter, and negative ids are rejected."""
    fixture = EstimatorFixture(estimator)
    outputs = []
    for unlabeled, id_factor in ((-1, 1), (2**20, 1000)):
        if not set_nested_param(fixture.estimator, "unlabeled", unlabeled):
            return
        y = [id_factor * ids for ids in fixture.y]
        y[0][..., : y[0].shape[-1] // 3] = unlabeled
        outputs.append(fixture.compute_outputs(fixture.fit(y=y)))
    assert_outputs_equal(outputs[1], outputs[0], "the values of the ids and of unlabeled")
    with assert_rejects("negative ids", r"y\[1\]"):
        fixture.fit(y=[fixture.y[0], -2 * fixture.y[1]])
