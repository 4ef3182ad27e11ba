from pathlib import Path

import pytest

from skexpert.io import SampleFiles, find_samples, order_channel_names
from skexpert.io._samples.pairing import pair_samples


def make_samples(names):
    return [SampleFiles(Path(name), (Path(name),)) for name in names.split()]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("a.tif b.tif", "a.png b.ome.tif"),
        ("img_1.png img_10.png", "mask001.png mask010.png"),
        ("Caf\u00e9.png b.png", "cafe\u0301_labels.png b_labels.png"),
        ("p1/image.tif p2/image.tif", "p1/mask.tif p2/mask.tif"),
        ("p1/images/0.tif p2/images/0.tif", "p1/masks/0.tif p2/masks/0.tif"),
    ],
)
def test_pair_samples_matches_names(images, masks):
    assert pair_samples(
        make_samples(images), make_samples("other.png " + masks)[::-1], "mask"
    ) == make_samples(masks)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("1.png 2.png", "0.png 1.png"),
        ("a.png b.png", "a.png b.png b.tif"),
        ("a.png a.tif", "a.png"),
    ],
)
def test_pair_samples_never_uses_position(images, masks):
    with pytest.raises(ValueError, match="paired by name"):
        pair_samples(make_samples(images), make_samples(masks), "mask")


@pytest.mark.parametrize(
    ("images", "channels", "labels", "stack"),
    [
        ("B_{i}/B_{i}_{c}.nii", "t1 t1_gd", "B_{i}/B_{i}_seg.nii", False),
        ("imagesTr/case_000{i}_{c}.nii", "0000 0001", "labelsTr/case_000{i}.nii", False),
        ("{c}/scan {i}.nii", "DAPI gfp", "masks/scan {i}.nii", False),
        ("brain{i}/{c}/z{z}_{c}.png", "c0 c1", "brain{i}/seg.nii", True),
    ],
)
def test_find_samples_groups_channel_files(tmp_path, images, channels, labels, stack):
    def create_file(pattern, **fields):
        path = tmp_path / "data" / pattern.format(**fields)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return path

    channels, sections = channels.split(), (9, 10) if stack else (0,)
    files = [
        [create_file(images, i=i, c=c, z=z) for c in channels for z in sections] for i in (1, 2)
    ]
    masks = find_samples([create_file(labels, i=i) for i in (1, 2)])
    samples = find_samples(tmp_path / "data", stack=stack, channel_files=channels, exclude=masks)
    assert [list(sample.files) for sample in samples] == files
    assert pair_samples(samples, masks[::-1], "label image") == masks


def test_pair_samples_matches_directories():
    labels = make_samples("p1/tumor.nii p2/tumor.nii p3/tumor.nii")
    for images in (make_samples("p3/t1.nii p1/t1.nii"), make_samples("out/p3.nii out/p1.nii")):
        assert pair_samples(images, labels, "label image") == [labels[2], labels[0]]
    for images in (make_samples("p1/t1.nii p1/t2.nii"), make_samples("out/p4.nii")):
        with pytest.raises(ValueError, match="paired by name"):
            pair_samples(images, labels, "label image")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("T2 t1", ["t1", "T2"]),
        ("t2 pre", ["pre", "t2"]),
        ("a b", ["a", "b"]),
        ("flair t2 t1", ["t1", "t2"]),
        ("t1", None),
        ("t1 a b", None),
    ],
)
def test_order_channel_names_prefers_names_to_positions(names, expected):
    assert order_channel_names(names.split(), ["t1", "t2"]) == expected
