import numpy as np
import torch
from numpy.testing import assert_allclose

from skexpert._core.learning.optimizers import AdamW


def test_adamw_matches_torch():
    rng = np.random.default_rng(0)
    parameters = rng.normal(size=7)
    expected = torch.tensor(parameters)
    optimizer = AdamW(parameters, weight_decay=0.3, epsilon=1e-12)
    reference = torch.optim.AdamW([expected], betas=(0.9, 0.99), weight_decay=0.3, eps=1e-12)
    for learning_rate in np.linspace(0.1, 0.01, 20):
        gradient = rng.normal(size=7)
        optimizer.apply_gradient(gradient, learning_rate)
        expected.grad = torch.tensor(gradient)
        reference.param_groups[0]["lr"] = learning_rate
        reference.step()
    assert_allclose(parameters, expected, atol=1e-9)
