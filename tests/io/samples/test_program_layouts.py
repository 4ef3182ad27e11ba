import numpy as np
import pytest
import SimpleITK

from skexpert.cli._outputs import make_result_names
from skexpert.io import find_samples, read_samples, write_annotations, write_image, write_labels

IDS = np.random.default_rng(0).integers(0, 4, (3, 6, 7), np.uint8)


def test_challenge_frames_without_reference_are_omitted(tmp_path):
    (tmp_path / "01").mkdir()
    (tmp_path / "01_GT" / "SEG").mkdir(parents=True)
    for time, ids in enumerate(IDS):
        write_image(tmp_path / "01" / f"t{time:03}.tif", ids * 10)
        if time != 1:
            write_labels(tmp_path / "01_GT" / "SEG" / f"man_seg{time:03}.tif", ids)
    samples = read_samples(tmp_path / "01", tmp_path / "01_GT" / "SEG")
    np.testing.assert_array_equal(samples.images, IDS[::2] * 10)
    np.testing.assert_array_equal(samples.labels, IDS[::2])


@pytest.mark.parametrize(
    ("ending", "write"), [("_cp_masks.png", write_labels), ("_rois.zip", write_annotations)]
)
def test_one_directory_holds_images_and_labels(ending, write, tmp_path):
    for name, ids in zip("abc", IDS, strict=True):
        write_image(tmp_path / f"{name}.tif", ids * 10)
        write(tmp_path / f"{name}{ending}", ids)
    samples = read_samples(tmp_path, tmp_path, instances=True)
    np.testing.assert_array_equal(samples.images, IDS * 10)
    np.testing.assert_array_equal(samples.labels, IDS)


def test_result_of_oriented_volume_is_nifti(tmp_path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(IDS), tmp_path / "a.nrrd")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(IDS[0]), tmp_path / "b.mha")
    assert make_result_names(find_samples(tmp_path)) == ["a.nii.gz", "b.tif"]
