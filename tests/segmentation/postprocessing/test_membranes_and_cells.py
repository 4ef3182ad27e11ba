import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.draw import circle_perimeter, disk
from skimage.segmentation import find_boundaries

from skexpert import Image, MembraneCleaner
from skexpert.metrics import instance_accuracy_score
from skexpert.segmentation import label_cells
from skexpert.segmentation._postprocessing import _agglomeration, _cells


def clean_membranes(membranes, **options):
    return MembraneCleaner(**options).fit_transform([membranes])[0].data


def make_two_cells():
    membranes = np.full((60, 80), 0.05, np.float32)
    membranes[:, 38:41] = 0.9
    return membranes


def test_cleaner_closes_gap_without_thickening():
    membranes = make_two_cells()
    membranes[28:31] = 0.05
    assert label_cells(membranes).max() == 1
    assert_array_equal(clean_membranes(membranes) > 0.5, make_two_cells() > 0.5)


def test_cleaner_removes_specks_and_blobs_but_keeps_rings_and_rods():
    expected = np.zeros((90, 90), bool)
    expected[circle_perimeter(20, 20, 10)] = True
    expected[disk((20, 60), 12)] = True
    expected[disk((20, 60), 3)] = False  # solid and round, but it encloses a cell
    expected[45:48, 10:50] = True
    expected[80:, 80:] = True  # may be part of anything beyond the border
    membranes = expected.copy()
    membranes[disk((70, 20), 8)] = True
    membranes[60:62, 60:70] = True
    membranes[46, 30] = False
    assert_array_equal(clean_membranes(membranes, n_iter=0), expected)
    assert clean_membranes(membranes, n_iter=0, max_solidity=1)[70, 20] == 1
    assert clean_membranes(membranes, n_iter=0, min_area=5)[60, 60] == 1
    assert clean_membranes(membranes, n_iter=0, min_cell_area=0)[46, 30] == 0


def test_cleaner_processes_probabilities_by_section():
    stack = ndimage.gaussian_filter(np.random.default_rng(0).random((3, 40, 40)), (0, 1, 1))
    proba = Image(np.stack([stack, 1 - stack], -1), (50, 4, 4), "nm", -1)
    before = proba.data.copy()
    result = MembraneCleaner(2, membrane_channel=0, n_jobs=2).fit_transform([proba])[0]
    assert (result.spacing, result.unit, result.channel_axis) == ((50, 4, 4), "nm", None)
    assert_array_equal(result.data, [clean_membranes(section, n_iter=2) for section in stack])
    assert_array_equal(proba.data, before)


@pytest.mark.parametrize("function", [clean_membranes, label_cells])
@pytest.mark.parametrize("value", [255, -1, np.nan])
def test_postprocessing_rejects_values_outside_unit_interval(function, value):
    with pytest.raises(ValueError, match=r"from 0 to 1|NaN"):
        function(make_two_cells() * value)


def test_label_cells_splits_at_ridge_and_drops_small_regions():
    membranes = make_two_cells()
    membranes[:, 41:50] = np.linspace(0.85, 0.6, 9)
    membranes[:, 38:41] = 0.6, 0.95, 0.9
    membranes[5, 45] = 0
    cells = label_cells(membranes)
    assert (cells[:, :39] == 1).all()
    assert (cells[:, 40:] == 2).all()
    assert label_cells(membranes, min_size=1).max() == 3
    with_membranes = label_cells(membranes, keep_membranes=True)
    assert not with_membranes[:, 38:50].any()
    assert_array_equal(with_membranes[with_membranes > 0], cells[with_membranes > 0])


def test_label_cells_grows_across_blocks(monkeypatch):
    monkeypatch.setattr(_cells, "_BLOCK_LENGTH", 8)
    monkeypatch.setattr(_cells, "_HALO_WIDTH", 2)
    membranes = np.ones((30, 50))
    membranes[:4, :4] = 0
    assert (label_cells(membranes) == 1).all()


def test_label_cells_applies_volume_modes():
    stack = np.stack([np.roll(make_two_cells(), shift, axis=1) for shift in (0, 6, 12, 12)])
    stack[3, 29:32, :50] = 0.9  # the left cell branches
    corners = np.s_[:, [0, -1], [0, -1]]
    assert label_cells(stack, mode="sections")[corners].tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]
    linked = label_cells(stack, mode="linked")
    assert linked.max() == 3
    assert (linked[:3, :, 0] == 1).all()
    assert (linked[:, :, -1] == 2).all()
    assert {linked[3, 0, 0], linked[3, -1, 0]} == {1, 3}
    assert label_cells(stack, mode="linked", min_overlap=0.99).max() == 8


def test_label_cells_follows_branch_and_ignores_gap_in_stack():
    stack = np.stack([np.roll(make_two_cells(), shift, axis=1) for shift in (0, 6, 12, 12)])
    stack[3, 29:32, :50] = 0.9
    stack[1, 10:14] = 0.05
    cells = label_cells(stack)
    assert (cells[:, :, :35] == 1).all()
    assert (cells[:, :, 55:] == 2).all()
    assert label_cells(stack, min_overlap=0.99).max() >= 7
    transposed = label_cells(Image(stack.transpose(1, 2, 0), (1, 1, 10)))
    assert_array_equal(transposed.data.transpose(2, 0, 1), cells)


@pytest.mark.parametrize("is_mask", [False, True])
@pytest.mark.parametrize("block_length", [160, 24])
def test_label_cells_ignores_gaps_in_volume(is_mask, block_length, monkeypatch):
    monkeypatch.setattr(_agglomeration, "_VOLUME_BLOCK", ((block_length,) * 3, (10,) * 3))
    rng = np.random.default_rng(0)
    points = np.moveaxis(np.indices((48, 48, 48)), 0, -1)
    expected = KDTree(rng.uniform(0, 48, (12, 3))).query(points)[1] + 1
    membranes = find_boundaries(expected)
    gaps = ndimage.binary_dilation(rng.random(membranes.shape) < 0.002, iterations=2)
    membranes &= ~gaps
    assert ndimage.label(~membranes)[1] < 4
    if not is_mask:
        membranes = ndimage.gaussian_filter(membranes.astype(float), 0.6)
    cells = label_cells(membranes)
    assert cells.all()
    assert instance_accuracy_score([expected], [cells], iou_threshold=0.75) == 1


def test_label_cells_keeps_branched_cell_whole_in_volume():
    is_cell = np.zeros((24, 40, 40), bool)
    is_cell[2:22, 2:14, 2:14] = is_cell[2:22, 26:38, 2:38] = is_cell[9:15, 2:38, 5:11] = True
    membranes = ndimage.binary_dilation(is_cell) & ~is_cell
    cells = label_cells(Image(membranes, 1), keep_membranes=True).data
    assert_array_equal(cells == cells[10, 8, 8], is_cell)
    assert not cells[membranes].any()


def test_label_cells_leaves_section_without_cells_zero():
    cells = label_cells(np.stack([make_two_cells(), np.ones((60, 80)), make_two_cells()]))
    assert [np.unique(section).tolist() for section in cells] == [[1, 2], [0], [3, 4]]


@pytest.mark.parametrize("mode", ["sections", "linked", "volume"])
def test_label_cells_ids_do_not_overflow(mode):
    membranes = np.indices((3, 220, 220)).sum(axis=0) % 2 == 0
    cells = label_cells(membranes, min_size=1, mode=mode, keep_membranes=True)
    assert_array_equal(cells[~membranes], 1 + np.arange(72_600))


def test_label_cells_accepts_predict_proba_result():
    proba = np.stack([1 - make_two_cells(), make_two_cells()], axis=-1)
    with pytest.raises(ValueError, match="set channel_axis=-1"):
        label_cells(proba)
    cells = label_cells(Image(proba, (4, 4), "nm", -1))
    assert (cells.spacing, cells.unit) == ((4, 4), "nm")
    assert_array_equal(cells.data, label_cells(proba, channel_axis=-1))
    assert_array_equal(cells.data, label_cells(make_two_cells()))
