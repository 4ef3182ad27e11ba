"""The normalization's ONNX translation, against the original in ``_core/intensity``."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx import helper
from scipy import ndimage
from support.exported_models import open_session, run_session
from support.synthetic_intensities import make_nuclei

from skexpert import Image
from skexpert._core.intensity import robust, tiles
from skexpert._core.intensity.reference import fit_reference
from skexpert._core.lazy.tiling import materialize_array
from skexpert.export._graph import Graph, Tensor
from skexpert.export._normalization import probing
from skexpert.export._normalization.images import normalize_images
from skexpert.export._onnx import OPSET_VERSION
from skexpert.segmentation._outliers import _OUTLIER_THRESHOLD, normalize_and_compress_outliers


def make_comparison(ndim, reference):
    """Return a function that asserts that both implementations normalize an array alike."""
    normalize = "robust" if reference is None else "auto"
    graph = Graph()
    images = Tensor(graph, "image", np.dtype(np.float32))
    result = normalize_images(images, ndim, normalize, reference, _OUTLIER_THRESHOLD)
    output = Tensor(graph, "output", result.dtype).build_value_info()
    proto = graph.build_proto("test", images.build_value_info(), output, result)
    opsets = [helper.make_opsetid("", OPSET_VERSION)]
    model = helper.make_model_gen_version(proto, opset_imports=opsets)
    session = open_session(model.SerializeToString())

    def assert_same_result(array):
        image = Image(array.astype(np.float32), channel_axis=-1)
        expected = normalize_and_compress_outliers(image, normalize, reference).data
        assert_allclose(run_session(session, [array])[0], materialize_array(expected), atol=1e-4)

    return assert_same_result


def make_image(seed, object_count=12, size=128, exposure=1):
    return make_nuclei(seed, object_count, size, exposure)[0][..., np.newaxis].astype(np.float32)


def make_volume(seed, shape):
    rng = np.random.default_rng(seed)
    mask = ndimage.uniform_filter(rng.standard_normal(shape, np.float32), 7) > 0.03
    return (100 + 200 * mask + rng.integers(0, 30, shape))[..., np.newaxis]


def add_hot_pixels(image):
    image[::37, ::41] = 1e6
    return image


IMAGE_FACTORIES = {
    "typical": lambda: make_image(5),
    "dim": lambda: make_image(5, exposure=0.05),
    "other bit depth": lambda: make_image(5) // 256,
    "offset": lambda: make_image(5) - 3000,
    "empty": lambda: make_image(5, 0),
    "sparse": lambda: make_image(5, 1),
    "confluent": lambda: make_image(5, 150),
    "saturated": lambda: make_image(5).clip(0, 400),
    "binary": lambda: make_image(5) > 400,
    "hot pixels": lambda: add_hot_pixels(make_image(5)),
    "padded": lambda: np.pad(make_image(5), [(21, 4), (0, 50), (0, 0)]),
    "large": lambda: np.pad(np.tile(make_image(5), (5, 4, 1)), [(90, 3), (1, 8), (0, 0)]),
    "long": lambda: np.tile(make_image(5), (1, 6, 1))[:13],
    "small": lambda: make_image(5)[:7, :18],
    "one pixel": lambda: make_image(5)[:1, :1],
    "zero": lambda: np.zeros((40, 40, 1)),
    "constant": lambda: np.full((40, 40, 1), 60_000),
}


@pytest.fixture(scope="module", params=["auto", "robust"])
def assert_same_image(request):
    arrays = [make_image(seed, exposure=1 + seed / 4) for seed in range(3)]
    return make_comparison(2, fit_reference(arrays, (0,)) if request.param == "auto" else None)


@pytest.mark.parametrize("case", IMAGE_FACTORIES)
def test_normalization_matches_on_images(assert_same_image, case):
    assert_same_image(IMAGE_FACTORIES[case]())


def test_normalization_matches_on_several_channels():
    def make_channels(seed):
        return np.concatenate(
            [make_image(seed + i, 3 + 5 * i, exposure=i + 1) for i in range(3)], 2
        )

    assert_same_result = make_comparison(2, fit_reference([make_channels(0)], (0,)))
    for gains in [(0.3, 0.3, 0.3), (1, 4, 0.2), (2, 0, 2), (0, 0.5, 0), (0, 0, 0)]:
        assert_same_result(make_channels(9) * gains)


@pytest.mark.parametrize("plane_axes", [None, (1,), (0, 1, 2)])
def test_normalization_matches_on_volumes(monkeypatch, plane_axes):
    for module in (robust, tiles, probing):
        monkeypatch.setattr(module, "LARGE_VOXEL_COUNT", 300_000)
    reference = plane_axes and fit_reference([make_volume(0, (20, 30, 40))], plane_axes)
    assert_same_result = make_comparison(3, reference)
    assert_same_result(make_volume(1, (5, 19, 270)) / 2)
    assert_same_result(make_volume(2, (70, 81, 90)))
    mostly_padding = np.pad(make_volume(3, (20, 21, 22)), [(30, 30)] * 3 + [(0, 0)])
    assert_same_result(mostly_padding)
