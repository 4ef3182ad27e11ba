import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import config_context, get_config

from skexpert import ConvolutionalSegmenter, Image
from skexpert._core.base import map_samples_concurrently
from skexpert._core.runtime.context import get_sample_index
from skexpert._core.runtime.threads import get_thread_count, set_default_n_jobs
from skexpert.datasets import make_sections


def make_images(count, side):
    return [Image(np.zeros((side, side), np.uint8)) for _ in range(count)]


def test_samples_share_threads_and_memory():
    barrier = threading.Barrier(2, timeout=30)

    def describe_sample(image):
        barrier.wait()
        return get_sample_index(), get_thread_count(6), get_config()["working_memory"]

    with set_default_n_jobs(6), config_context(working_memory=100):
        results = map_samples_concurrently(describe_sample, make_images(2, 256), "")
    assert results == [(0, 3, 50), (1, 3, 50)]


@pytest.mark.parametrize("side", [16, 1100])
def test_tiny_and_large_samples_run_in_calling_thread(side):
    with set_default_n_jobs(2):
        threads = map_samples_concurrently(
            lambda _: threading.get_ident(), make_images(2, side), ""
        )
    assert threads == [threading.get_ident()] * 2


def test_error_names_its_sample():
    def reject_last_sample(image):
        if get_sample_index() == 2:
            raise ValueError("rejected")

    with set_default_n_jobs(2), pytest.raises(ValueError, match="rejected") as info:
        map_samples_concurrently(reject_last_sample, make_images(3, 256), "")
    assert info.value.sample_index == 2


def test_concurrent_predictions_equal_single_ones():
    X, y = make_sections(5, (200, 200), random_state=0)
    model = ConvolutionalSegmenter(effort=0.02, n_jobs=3, random_state=0).fit(X[:1], y[:1])
    expected = np.concatenate([model.predict_proba(X[i : i + 1]) for i in range(len(X))])
    assert_array_equal(model.predict_proba(X), expected)
    assert expected[..., 1][y == 1].mean() > expected[..., 1][y == 0].mean() + 0.1
