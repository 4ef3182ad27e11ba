import numpy as np
import pytest
from numpy.testing import assert_array_equal
from torch import nn

import skexpert


def test_custom_backbone_is_saved_as_arrays_and_class_names(tmp_path):
    module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    module[0].requires_grad_(False)
    X, y = np.random.default_rng(0).random((8, 5, 5)), np.arange(8) % 2
    model = skexpert.TIPoolingNet(backbone=module, max_epochs=2, random_state=0).fit(X, y)
    skexpert.save(model, tmp_path / "net.skx")
    with pytest.raises(ValueError, match="Conv2d"):
        skexpert.load(tmp_path / "net.skx")
    loaded = skexpert.load(tmp_path / "net.skx", trusted=[type(m) for m in module.modules()])
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert_array_equal(loaded.fit(X, y).predict_proba(X), model.predict_proba(X))
