import numpy as np
import pytest
from scipy import ndimage


@pytest.fixture(scope="session")
def make_texture():
    """Return a function that makes smooth synthetic noise of unit standard deviation."""

    def make_smooth_noise(shape, sigma=2, seed=0):
        noise = np.random.default_rng(seed).normal(size=shape)
        smooth = ndimage.gaussian_filter(noise, sigma, mode="wrap")
        return (smooth / smooth.std()).astype(np.float32)

    return make_smooth_noise
