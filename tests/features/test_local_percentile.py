import numpy as np
import pytest
from numpy.testing import assert_array_equal
from skimage.filters import rank
from skimage.morphology import disk

from skexpert import Image
from skexpert.features import local_percentile


def compute_reference_percentiles(image, radius, q, mask=None):
    """Compute percentiles ``q`` by sorting each pixel's disk."""
    rows, columns = np.indices(image.shape)
    mask = np.ones(image.shape, bool) if mask is None else mask
    out = np.stack([image] * len(q))
    for y, x in np.ndindex(image.shape):
        values = np.sort(image[mask & ((rows - y) ** 2 + (columns - x) ** 2 <= radius**2)])
        if n := len(values):
            out[:, y, x] = [values[min(int(n * level / 100), n - 1)] for level in q]
    return out


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", ">u2", "i8", "f2", "f4", ">f8"])
@pytest.mark.parametrize("seed", range(3))
def test_local_percentile_matches_reference(dtype, seed):
    rng = np.random.default_rng([seed, *dtype.encode()])
    shape = rng.permutation([rng.integers(1, 14), rng.integers(1, 150)])
    image = rng.normal(0, rng.choice([1, 1000]), shape)
    image = (image if "f" in dtype else image.astype(int)).astype(dtype)
    image.flags.writeable = False
    radius = rng.choice([0, 1, 1.5, 4.3, 12, 30, 200])
    q = [0, 100, *rng.uniform(0, 100, rng.integers(9))]
    mask = None if seed == 0 else rng.random(shape) < [0.02, 0.7][seed - 1]
    result = local_percentile(image, radius, q, mask=mask, n_jobs=seed + 1)
    assert result.dtype == image.dtype.newbyteorder("=")
    assert_array_equal(result, compute_reference_percentiles(image, radius, q, mask))


@pytest.mark.parametrize("radius", [3, 15, 30])
def test_local_percentile_matches_skimage_across_tiles(radius):
    rng = np.random.default_rng(0)
    image = rng.poisson(np.add.outer(np.arange(210), 300 * (np.arange(220) > 90))).astype("u2")
    for q, result in zip((60, 90), local_percentile(image, radius, (60, 90)), strict=True):
        assert_array_equal(result, rank.percentile(image, disk(radius), p0=q / 100))


@pytest.mark.parametrize("shape", [(3, 420), (420, 3)])
@pytest.mark.parametrize("radius", [85, 86, 300])
def test_local_percentile_handles_distances_above_16_bits(shape, radius):
    image = np.random.default_rng(0).random(shape)
    assert_array_equal(
        local_percentile(image, radius, [35]), compute_reference_percentiles(image, radius, [35])
    )


def test_local_percentile_filters_sections_and_channels_separately():
    data = np.random.default_rng(0).random((2, 7, 9, 3))
    result = local_percentile(Image(data, (3, 1, 1), "nm", -1), 2, 50)
    assert (result.spacing, result.unit, result.shape) == ((3, 1, 1), "nm", data.shape)
    assert_array_equal(
        result[1, ..., 2], compute_reference_percentiles(data[1, ..., 2], 2, [50])[0]
    )
    assert_array_equal(local_percentile(data[..., 0], 2, 50), result[..., 0])


def test_local_percentile_rejects_unmasked_nan():
    image = np.array([[1, np.nan, 3, np.inf]])
    with pytest.raises(ValueError, match="NaN"):
        local_percentile(image, 1, 50)
    result = local_percentile(image, 1, 100, mask=~np.isnan(image))
    assert_array_equal(result, [[1, 3, np.inf, np.inf]])
    assert_array_equal(local_percentile(image, 1, 50, mask=False), image)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"radius": -1}, "radius"),
        ({"radius": 1e9}, "radius"),
        ({"q": 101}, "q must"),
        ({"q": []}, "q must"),
        ({"q": np.nan}, "q must"),
        ({"image": np.ones(4)}, "two axes"),
        ({"image": np.ones((4, 4), complex)}, "real numbers"),
        ({"mask": np.ones((3, 3))}, "mask has shape"),
    ],
)
def test_local_percentile_rejects_invalid_input(overrides, message):
    with pytest.raises(ValueError, match=message):
        local_percentile(**{"image": np.ones((4, 4)), "radius": 1, "q": 50, **overrides})
