from pathlib import Path

import numpy as np
import pytest

from skexpert.io import SampleFiles, find_samples, write_annotations
from skexpert.io._samples.pairing import labels_some_frames, pair_samples


def make_samples(names):
    return [SampleFiles(Path(name), (Path(name),)) for name in names.split()]


def list_names(path, **options):
    return [sample.path.name for sample in find_samples(path, **options)]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("a_img.tif b_img.tif", "a_masks.tif b_masks.tif"),
        ("a.tif a_cp.tif", "a_cp_masks.png a_cp_cp_masks.png"),
        ("a_img.tif b_img.tif", "a_img_cp_masks.png b_img_cp_masks.png"),
        ("01/t000.tif 01/t012.tif", "01_GT/SEG/man_seg000.tif 01_GT/SEG/man_seg012.tif"),
        ("01/t000.tif 02/t000.tif", "01_GT/TRA/man_track000.tif 02_GT/TRA/man_track000.tif"),
        ("01_RES/mask0001.tif 02_RES/mask0001.tif", "01_ST/man_seg0001.tif 02_ST/man_seg0001.tif"),
        ("A/01/t000.tif B/01/t000.tif", "A/01_ST/man_seg000.tif B/01_ST/man_seg000.tif"),
        ("t000.tif t001.tif", "results/mask000.tif results/mask001.tif"),
        ("p/t000.tif q/t000.tif", "p/mask000.tif q/mask000.tif"),
        ("a.tif b.ome.tif", "a.tif.geojson b.geojson.gz"),
        ("a_roi1.tif b.tif", "a_roi1_rois.zip RoiSet_b.zip"),
        ("p1/a.tif p2/b.tif", "p1/RoiSet.zip p2/RoiSet.zip"),
    ],
)
def test_program_names_are_paired(images, masks):
    assert pair_samples(make_samples(images), make_samples(masks)[::-1], "x") == make_samples(masks)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ("02_GT/SEG/man_seg000.tif 02_GT/SEG/man_seg001.tif", "no mask of its own"),
        ("01_GT/SEG/man_seg_000_012.tif", "one slice of a frame"),
    ],
)
def test_other_challenge_references_are_rejected(masks, message):
    with pytest.raises(ValueError, match=message):
        pair_samples(make_samples("01/t000.tif 01/t001.tif"), make_samples(masks), "mask")


def test_only_challenge_references_label_some_frames():
    assert labels_some_frames(make_samples("man_seg000.tif man_seg017.tif"))
    assert not labels_some_frames(make_samples("mask000.tif mask017.tif"))


def test_cellpose_sidecars_are_skipped(tmp_path):
    names = "a.tif a_cp_masks.png a_flows.tif a_cp_output.png b_img.tif b_masks.tif b_flows.tif"
    for name in (*names.split(), "blood_flows.tif"):
        (tmp_path / name).touch()
    np.save(tmp_path / "a_seg.npy", {"masks": None})
    np.save(tmp_path / "c_seg.npy", np.eye(2))
    images = ["a.tif", "b_img.tif", "blood_flows.tif", "c_seg.npy"]
    assert list_names(tmp_path) == list_names(list(tmp_path.iterdir())) == images
    masks = ["a_cp_masks.png", "b_masks.tif"]
    assert list_names(tmp_path, labels=True) == list_names(tmp_path / "*_masks.*") == masks
    assert list_names(tmp_path / "a_flows.tif") == ["a_flows.tif"]


def test_annotation_files_are_labels(tmp_path):
    for name in ("a.zip", "b.geojson", "c.json"):
        write_annotations(tmp_path / name, [[1]])
    (tmp_path / "settings.json").write_text('{"gain": 2}')
    expected = ["a.zip", "b.geojson", "c.json"]
    assert list_names(tmp_path) == list_names(tmp_path, stack=True) == expected
    (tmp_path / "a.tif").touch()
    assert list_names(tmp_path) == ["a.tif"]
    assert list_names(tmp_path, labels=True) == expected
