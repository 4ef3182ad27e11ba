import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal
from scipy import ndimage
from skimage.measure import label as label_regions
from sklearn import config_context
from support.chunked_arrays import ReadCountingArray

from skexpert import Image
from skexpert.datasets import make_nuclei
from skexpert.metrics import instance_accuracy_score
from skexpert.objects import _stitching, label_blocks, label_objects, measure_objects
from skexpert.objects._splitting import compute_distance_transform

MASK = np.array([[1, 1, 0, 1, 0, 0], [0, 0, 0, 1, 0, 1]])
IDS = np.array([[1, 1, 0, 2, 0, 0], [0, 0, 0, 2, 0, 3]])
PROBABILITIES = np.stack([0.8 - 0.6 * MASK, 0.2 + 0.6 * MASK], axis=-1)


def make_random_mask(shape, sigma, level=0.02):
    return ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), sigma) > level


def make_ball(shape, center, radius, spacing=1):
    offsets = np.moveaxis(np.indices(shape), 0, -1) * spacing - center
    return np.linalg.norm(offsets, axis=-1) <= radius


@pytest.mark.parametrize(
    ("shape", "connectivity"),
    [((90, 70), 1), ((90, 70), 2), ((20, 25, 30), 1), ((20, 25, 30), 2), ((20, 25, 30), 3)],
)
def test_components_equal_scipy_for_any_blocks(shape, connectivity):
    mask = make_random_mask(shape, 0.5, 0.1 if len(shape) == 2 else 0.55)
    expected, _ = ndimage.label(mask, ndimage.generate_binary_structure(len(shape), connectivity))
    labels = label_objects(mask, connectivity=connectivity)
    assert labels.dtype == np.uint32
    assert_array_equal(labels, expected)
    with config_context(working_memory=0.03):
        assert_array_equal(label_objects(mask, connectivity=connectivity, n_jobs=2), expected)
        lazy_labels = label_objects(da.from_array(mask, 16), connectivity=connectivity)
    assert isinstance(lazy_labels, da.Array)
    assert_array_equal(lazy_labels, expected)


@pytest.mark.parametrize(
    ("segmentation", "options"),
    [
        (MASK.astype(bool), {}),
        (MASK.tolist(), {}),
        ((255 * MASK).astype(">u2"), {}),
        (255.0 * MASK, {}),
        (MASK.astype(np.float32), {}),
        (MASK + 1, {}),
        (MASK == 0, {"pos_label": 0}),
        (np.where(MASK, 1, [[0], [2]]), {"pos_label": 1}),
        (np.where(MASK, 1.0, [[0], [2]]), {"pos_label": 1}),
        (PROBABILITIES, {}),
        (PROBABILITIES[..., 1], {}),
        (PROBABILITIES[..., 1] / 2, {"threshold": 0.3}),
        (PROBABILITIES[..., ::-1], {"pos_label": 1, "classes": [1, 2]}),
        (np.where(MASK[..., None], [0.3, 0.3, 0.4], [0.5, 0.2, 0.3]), {"pos_label": 2}),
    ],
)
def test_encodings_give_same_objects(segmentation, options):
    assert_array_equal(label_objects(segmentation, **options), IDS)
    assert_array_equal(label_objects(da.from_array(np.array(segmentation), 2), **options), IDS)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (4, 5), (1, 3, 4)])
def test_constant_masks_give_no_or_one_object(shape, split):
    assert not label_objects(np.zeros(shape, int), split=split).any()
    assert not label_objects(np.ones(shape, int), classes=[1, 2], split=split).any()
    assert not label_objects(np.ones(shape), classes=[1, 2], split=split).any()
    assert (label_objects(np.ones(shape, bool), split=split) == 1).all()


def test_min_size_is_in_physical_units():
    labels = label_objects(Image(MASK, (0.1, 0.7), "um"), min_size=0.14)
    assert (labels.spacing, labels.unit) == ((0.1, 0.7), "um")
    assert_array_equal(labels, IDS % 3)
    assert not label_objects(MASK, spacing=(0.1, 0.7), min_size=0.15).any()


@pytest.mark.parametrize("radius", [5, 20, 90])
def test_split_separates_disks_of_any_size_at_their_neck(radius):
    shape = (3 * radius, 5 * radius)
    centers = [(1.5 * radius, 1.5 * radius), (1.5 * radius, 3.2 * radius)]
    left, right = (make_ball(shape, center, radius) for center in centers)
    labels = label_objects(left | right, split=True)
    assert_array_equal(labels > 0, left | right)
    neck_offsets = np.arange(shape[1]) - (centers[0][1] + centers[1][1]) / 2
    assert np.unique(labels[:, neck_offsets < -1]).tolist() == [0, 1]
    assert np.unique(labels[:, neck_offsets > 1]).tolist() == [0, 2]


@pytest.mark.parametrize("spacing", [(1, 1.7), (2.3, 1.2, 1)])
def test_distance_transform_equals_scipy(spacing):
    mask = make_random_mask((20, 45, 70)[-len(spacing) :], 3, -0.03)
    crop = np.s_[2:17, 5:40, 3:66][-len(spacing) :]
    expected = ndimage.distance_transform_edt(mask, spacing)[crop]
    assert expected.max() > 6
    distances = compute_distance_transform(mask.view(np.uint8), crop, np.array(spacing), 6)
    np.testing.assert_allclose(distances, expected.clip(max=6), rtol=1e-6)


def test_split_uses_spacing():
    spacing = np.array([4, 1, 1])
    mask = sum(make_ball((16, 30, 30), (z, 15, 15), 12, spacing) for z in (18, 38)) > 0
    labels = label_objects(mask, split=True, spacing=spacing)
    assert_array_equal(np.unique(labels[:7]), [0, 1])
    assert_array_equal(np.unique(labels[8:]), [0, 2])


@pytest.mark.parametrize("spacing", [(1, 1), (2, 1), (1, 1, 1), (4, 1, 1)])
def test_split_keeps_ellipsoids_whole(spacing):
    rng = np.random.default_rng(0)
    grid = np.stack(np.meshgrid(*(np.arange(-26, 26, step) for step in spacing), indexing="ij"), -1)
    for _ in range(40 if len(spacing) == 2 else 8):
        rotation, _ = np.linalg.qr(rng.normal(size=(len(spacing),) * 2))
        radii = np.full(len(spacing), rng.uniform(1.5 * max(spacing), 10))
        radii[0] *= rng.uniform(1, 2.5)
        offsets = (grid + rng.random(len(spacing))) @ rotation / radii
        mask = np.linalg.norm(offsets, axis=-1) <= 1
        assert label_objects(mask, split=True, spacing=spacing, connectivity=2).max() == 1


def test_split_ignores_pinholes():
    rows, columns = np.ogrid[-15:16, -30:31]
    mask = (rows / 12) ** 2 + (columns / 26) ** 2 <= 1
    mask[15, 30] = False
    assert_array_equal(label_objects(mask, split=True), mask)


def test_split_parts_under_min_size_rejoin():
    mask = make_ball((40, 60), (20, 20), 14) | make_ball((40, 60), (20, 39), 6)
    assert label_objects(mask, split=True).max() == 2
    assert_array_equal(label_objects(mask, split=True, min_size=200), mask)


@pytest.mark.parametrize(("shape", "density"), [((200, 200), 0.45), ((40, 50, 50), 0.3)])
def test_split_recovers_touching_nuclei(shape, density):
    _, truth, _ = make_nuclei(shape, radius=7, density=density, random_state=1)
    assert instance_accuracy_score([truth], [label_objects(truth > 0)]) < 0.6
    assert instance_accuracy_score([truth], [label_objects(truth > 0, split=True)]) > 0.9


@pytest.mark.parametrize(("shape", "memory"), [((150, 170), 0.3), ((20, 40, 36), 1.5)])
def test_split_gives_same_ids_for_any_blocks(shape, memory):
    # The ball is thicker than the first halo.
    radius = 0.4 * shape[-1]
    mask = make_random_mask(shape, 1.5) | make_ball(shape, np.divide(shape, 3), radius)
    options = {"split": True, "min_size": 6, "spacing": (1.7, 1.1, 1)[-len(shape) :]}
    expected = label_objects(mask, **options)
    assert expected.max() > label_objects(mask, **options | {"split": False}).max()
    with config_context(working_memory=memory):
        assert_array_equal(label_objects(da.from_array(mask, 16), **options), expected)


@pytest.mark.parametrize("cache_fraction", [0, 0.25])
def test_lazy_input_is_read_again_only_beyond_cache(cache_fraction, monkeypatch):
    monkeypatch.setattr(_stitching, "_CACHE_MEMORY_FRACTION", cache_fraction)
    mask = make_random_mask((128, 128), 3)
    source = ReadCountingArray(mask, (32, 32))
    with config_context(working_memory=0.25):
        labels = label_objects(source)
    assert set(source.reads.values()) <= {1, 2, 4}
    source.reads.clear()
    assert_array_equal(labels[5:, ::3], ndimage.label(mask)[0][5:, ::3])
    assert bool(source.reads) == (cache_fraction == 0)


def test_cluster_gives_same_ids_and_table(tmp_path):
    image, truth, _ = make_nuclei((96, 96), density=0.4, random_state=0)
    expected = label_objects(truth > 0, split=True)
    arrays = [
        zarr.create_array(tmp_path / name, data=data, chunks=(32, 32))
        for name, data in (("mask", truth > 0), ("image", image))
    ]
    options = {"processes": False, "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    options.update(host="127.0.0.1", n_workers=2, threads_per_worker=2)
    with LocalCluster(**options) as cluster, Client(cluster), config_context(working_memory=0.25):
        labels = label_objects(arrays[0], split=True)
        assert sum(worker.state.executed_count for worker in cluster.workers.values()) >= 2
        table = measure_objects(labels, arrays[1], extra_properties=["euler_number"])
        assert_array_equal(labels.compute(), expected)
    expected_table = measure_objects(expected, image, extra_properties=["euler_number"])
    pd.testing.assert_frame_equal(table, expected_table, check_exact=True)


def test_label_blocks_keeps_touching_objects_apart():
    _, truth, _ = make_nuclei((100, 120), density=0.5, random_state=0)
    expected = label_regions(truth, connectivity=2)

    def label_with_large_ids(block):
        return label_regions(block[..., 0], connectivity=2) * 10**10

    for data in (truth, da.from_array(truth, 50)):
        assert_array_equal(label_blocks(label_with_large_ids, data, (20, 20), (32, 32)), expected)


def test_label_blocks_tolerates_disagreement_between_blocks():
    rows, columns = np.indices((20, 20))

    def label_halves(block):
        is_first_block = block[0, 0, 1] == 0
        return 1 + (block[..., 0] >= (10 if is_first_block else 12))

    labels = label_blocks(label_halves, np.stack([rows, columns], -1), (0, 2), (20, 10))
    assert (labels[:10] == 1).all()
    assert (labels[12:] == 2).all()


@pytest.mark.parametrize(
    ("segmentation", "options", "message"),
    [
        (IDS, {}, "set pos_label"),
        (np.ones((3, 3), int), {}, "background or the objects"),
        (np.full((2, 2, 3), 1 / 3), {}, "set pos_label"),
        (PROBABILITIES, {"pos_label": 2}, "channel index"),
        (PROBABILITIES, {"classes": [0, 1, 2]}, "2 channels"),
        (MASK, {"classes": [1, 2]}, "holds the value 0"),
        (MASK * 7.5, {}, "range from 0 to 1"),
        (MASK * 255, {"threshold": 0.5}, "range from 0 to 1"),
        (np.where(MASK, np.nan, 0), {}, "NaN"),
        ([MASK], {}, "list of 1 sample"),
        (MASK, {"connectivity": 3}, "connectivity"),
        (MASK, {"min_size": -1}, "min_size"),
    ],
)
def test_invalid_input_is_rejected(segmentation, options, message):
    with pytest.raises(ValueError, match=message):
        label_objects(segmentation, **options)


def test_third_class_in_late_block_is_rejected():
    labels = np.tile(MASK, (32, 16))
    labels[-1, -1] = 2
    with config_context(working_memory=0.03), pytest.raises(ValueError, match="value 2"):
        label_objects(da.from_array(labels, 16))


@pytest.mark.parametrize(
    ("image", "pos_label", "message"),
    [
        (np.eye(4) * 0.8, 0, "probability of the higher class"),
        (-np.eye(4, dtype=int), None, "is 0"),
    ],
)
def test_background_is_never_labeled_by_accident(image, pos_label, message):
    with pytest.raises(ValueError, match=message):
        label_objects(image, pos_label=pos_label)
