"""NIfTI orientation and geometry, against nibabel and ITK."""

import itertools
import pickle

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from support.foreign_files import (
    SUFFIXES,
    make_noise,
    make_oblique_affine,
    save_nifti,
)

from skexpert import Image, PixelClassifier, PixelFeatures, load, save
from skexpert._core.geometry import select_sections
from skexpert._core.validation import check_images_and_labels
from skexpert.io import read_image, read_labels, write_image, write_labels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VOLUME = make_noise(7, 6, 5)


REORIENTATIONS = list(
    itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
)


def read_itk_geometry(path):
    image = sitk.ReadImage(str(path))
    return [*image.GetSize(), *image.GetOrigin(), *image.GetSpacing(), *image.GetDirection()]


@pytest.mark.parametrize(
    ("affine", "order"),
    [
        (make_oblique_affine([1, 1.2, 0.9]), (2, 1, 0)),
        (make_oblique_affine([4, 1, 1]), (0, 2, 1)),
        (np.array([[1.0, -1, 0, 0], [1, 1, 0, 0], [0, 0, 1.5, 0], [0, 0, 0, 1]]), None),
    ],
    ids=["tilted", "thick sagittal sections", "45 degrees"],
)
def test_nifti_orientation_is_standardized_and_restored(tmp_path, affine, order):
    path, out = tmp_path / "a.nii", tmp_path / "b.nii.gz"
    first = read_image(save_nifti(path, VOLUME, affine))
    if order:
        assert_array_equal(first, VOLUME.transpose(order))
        assert_allclose(first.affine, affine[:, [*order, 3]], atol=1e-5)
    for reorientation in REORIENTATIONS:
        image = read_image(save_nifti(path, VOLUME, affine, *reorientation))
        assert_array_equal(image, first)
        assert_allclose(image.affine, first.affine, atol=1e-4)
        assert (image.spacing, image.unit) == (first.spacing, "mm")
        write_image(out, image)
        source, result = nibabel.load(path), nibabel.load(out)
        assert_array_equal(result.dataobj, source.dataobj)
        assert_allclose(result.affine, source.affine, atol=1e-4)
        assert_allclose(result.get_qform(), source.affine, atol=2e-3)
        assert_allclose(read_itk_geometry(out), read_itk_geometry(path), atol=1e-3)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("volume", [VOLUME, VOLUME[:, :1]], ids=["volume", "coronal section"])
def test_affine_and_stored_order_survive_every_format(tmp_path, suffix, lazy, volume):
    path = save_nifti(
        tmp_path / "a.nii.gz", volume, make_oblique_affine([1, 1.2, 1]), (1, 2, 0), (-1, 1, -1)
    )
    write_image(tmp_path / f"b{suffix}", read_image(path, lazy=lazy))
    for reorient in (True, False):
        source, copy = (read_image(p, reorient=reorient) for p in (path, tmp_path / f"b{suffix}"))
        assert_array_equal(copy, source)
        assert_allclose(copy.affine, source.affine, atol=1e-4)
        assert_allclose(copy.spacing, source.spacing, rtol=1e-5)
    assert_array_equal(copy, np.squeeze(nibabel.load(path).dataobj).T)


def test_prediction_is_independent_of_file_orientation(tmp_path):
    volume, affine = make_noise(12, 11, 10), make_oblique_affine([1, 1, 2])
    # The label is a neighbor's value, which a flipped image would put on the other side.
    labels = (np.roll(volume, 1, axis=0) > 60).astype(np.uint8)
    image = read_image(save_nifti(tmp_path / "a.nii", volume, affine, (1, 0, 2), (-1, 1, 1)))
    labels_path = save_nifti(tmp_path / "y.nii", labels, affine, (2, 1, 0), (1, -1, -1))
    model = PixelClassifier(LogisticRegression(), features=PixelFeatures(), random_state=0)
    expected = model.fit([image], [labels.T]).predict([image])[0]
    assert len(np.unique(expected)) == 2
    assert_array_equal(
        model.fit([image], [read_labels(labels_path, reorient=False)]).predict([image])[0], expected
    )
    for reorientation in REORIENTATIONS[::13]:
        path = save_nifti(tmp_path / "b.nii", volume, affine, *reorientation)
        write_labels(tmp_path / "c.nii", model.predict([read_image(path)])[0])
        result = nibabel.load(tmp_path / "c.nii")
        assert_allclose(result.affine, nibabel.load(path).affine, atol=1e-4)
        assert_array_equal(nibabel.as_closest_canonical(result).dataobj, expected.T)


def test_misaligned_labels_and_channels_are_rejected(tmp_path):
    affine, model = make_oblique_affine([1, 1, 2]), PixelClassifier(LogisticRegression())
    path = save_nifti(tmp_path / "a.nii", VOLUME, affine, flips=(-1, -1, 1))
    image = read_image(path)
    for other in (affine + np.eye(4, k=3), affine * [1, 1, 1.1, 1], affine * [-1, 1, 1, 1]):
        misaligned = save_nifti(tmp_path / "b.nii", VOLUME % 2, other)
        with pytest.raises(ValueError, match=r"y\[0\] does not lie on the grid of X\[0\]"):
            model.fit([image], [read_labels(misaligned)])
        with pytest.raises(ValueError, match=r"b\.nii does not lie on the grid of .*a\.nii"):
            read_image([path, misaligned], channels=True)
    same = save_nifti(tmp_path / "b.nii", VOLUME, affine, (2, 0, 1))
    assert_array_equal(read_image([path, same], channels=True), np.stack([VOLUME.T] * 2, -1))
    with pytest.raises(ValueError, match="has no affine, so it cannot be reoriented"):
        model.fit([image], [Image(VOLUME.T % 2)])
    with pytest.warns(UserWarning, match=r"y\[0\] has the spacing"):
        model.fit(
            [Image(VOLUME, (50, 4, 4), "nm")], [Image(VOLUME % 2, (0.05, 0.008, 0.008), "um")]
        )


def test_nifti_header_variants_match_reference_readers(tmp_path):
    path = tmp_path / "a.nii.gz"
    nibabel.save(nibabel.Nifti1Image(VOLUME, np.eye(4)), path)
    assert read_image(path).spacing is None
    assert read_image(path, n_channels=3).n_channels == 1  # One scan is not three.
    nibabel.save(nibabel.Nifti2Image(make_noise(7, 6, 5, 3), np.diag([2, 2, 2.5, 1])), path)
    image = read_image(path)
    assert (image.shape, image.spacing, image.unit) == ((5, 6, 7, 3), (2.5, 2, 2), "mm")
    recalibrated = read_image(path, spacing=(9000, 1000, 1000), unit="um")
    write_image(path, recalibrated)
    assert nibabel.load(path).shape == (7, 6, 5, 3)
    assert_allclose(read_itk_geometry(path)[8:11], (1, 1, 9))

    # nibabel stretches labels over the stored type's range, as slope and intercept.
    labels = VOLUME % 8
    nibabel.save(nibabel.Nifti1Image(labels.astype(float), np.eye(4), dtype=np.int16), path)
    for lazy in (False, True):
        assert_allclose(read_image(path, lazy=lazy), nibabel.load(path).get_fdata().T, rtol=1e-6)
        assert_array_equal(read_labels(path, lazy=lazy), labels.T, strict=True)

    colors = sitk.GetImageFromArray(make_noise(5, 6, 7, 3), isVector=True)
    sitk.WriteImage(colors, str(path))
    assert_array_equal(read_image(path, reorient=False), make_noise(5, 6, 7, 3))
    rgb = make_noise(7, 6, 5, 3).view([(name, "u1") for name in "RGB"])[..., 0]
    nibabel.save(nibabel.Nifti1Image(rgb, np.eye(4)), path)
    assert_array_equal(read_image(path, lazy=True), make_noise(7, 6, 5, 3).transpose(2, 1, 0, 3))


def test_nifti_without_affine_has_identity_geometry_in_itk(tmp_path):
    write_labels(tmp_path / "a.nii", Image(VOLUME, (50, 4, 2), "nm"))
    image = sitk.ReadImage(str(tmp_path / "a.nii"))
    assert_array_equal(sitk.GetArrayFromImage(image), VOLUME)
    assert_allclose(image.GetSpacing(), (2e-6, 4e-6, 50e-6), rtol=1e-6)
    assert (image.GetOrigin(), image.GetDirection()) == ((0, 0, 0), tuple(np.eye(3).ravel()))


VOXEL_SIZE = np.diag([1.5, 1.5, 10, 1])
OBLIQUE = make_oblique_affine([1.5, 1.5, 10])
#: The sform, its code, the qform and its code. The qform also sets pixdim.
CONFLICTING_FORMS = {
    "unit sform": (np.diag([-1, -1, 1, 1]), 2, VOXEL_SIZE, 0),
    "unit scanner sform": (np.eye(4), 1, OBLIQUE, 1),
    "placeholder sform": (np.eye(4), 2, OBLIQUE, 1),
    "template sform": (OBLIQUE * [1.1, 1.2, 0.9, 1], 4, VOXEL_SIZE, 1),
    "shifted sform": (OBLIQUE + 9 * np.eye(4, k=3), 2, OBLIQUE, 1),
    "flipped sform": (OBLIQUE * [-1, 1, 1, 1], 2, OBLIQUE, 1),
    "qform only": (np.eye(4), 0, OBLIQUE, 1),
}


def save_with_forms(path, sform, sform_code, qform, qform_code):
    file = nibabel.Nifti1Image(VOLUME, None)
    file.set_qform(qform, qform_code)
    file.set_sform(sform, sform_code)
    nibabel.save(file, path)
    return path


@pytest.mark.parametrize("case", CONFLICTING_FORMS)
@pytest.mark.parametrize("reorient", [True, False])
def test_result_overlays_input_in_nibabel_and_itk(tmp_path, case, reorient):
    path = save_with_forms(tmp_path / "a.nii", *CONFLICTING_FORMS[case])
    image = pickle.loads(pickle.dumps(read_image(path, reorient=reorient)))
    assert (image.spacing, image.unit) == ((10, 1.5, 1.5), "mm")
    write_labels(tmp_path / "b.nii", image.result(image.data))
    result = nibabel.load(tmp_path / "b.nii")
    assert_array_equal(result.dataobj, VOLUME)
    assert_allclose(result.affine, nibabel.load(path).affine, atol=1e-5)
    assert_allclose(read_itk_geometry(tmp_path / "b.nii"), read_itk_geometry(path), atol=1e-5)


@pytest.mark.parametrize("case", ["unit sform", "template sform", "flipped sform"])
def test_copies_from_nibabel_and_itk_align_with_conflicting_header(tmp_path, case):
    paths = [tmp_path / name for name in ("a.nii", "nibabel.nii", "itk.nii")]
    save_with_forms(paths[0], *CONFLICTING_FORMS[case])
    nibabel.save(nibabel.Nifti1Image(VOLUME, nibabel.load(paths[0]).affine), paths[1])
    copy = sitk.GetImageFromArray(VOLUME.T)
    copy.CopyInformation(sitk.ReadImage(str(paths[0])))
    sitk.WriteImage(copy, str(paths[2]))
    expected = np.stack([read_image(paths[0]).data] * 3, axis=-1)
    assert_array_equal(read_image(paths, channels=True), expected)


@pytest.mark.parametrize("case", ["unit sform", "template sform", "flipped sform"])
@pytest.mark.parametrize("reorient", [True, False])
@pytest.mark.parametrize("lazy", [False, True])
def test_fit_aligns_mask_that_repeats_conflicting_sform(tmp_path, case, reorient, lazy):
    path = save_with_forms(tmp_path / "a.nii", *CONFLICTING_FORMS[case])
    mask = np.uint8(VOLUME > 127)
    nibabel.save(nibabel.Nifti1Image(mask, nibabel.load(path).affine), tmp_path / "mask.nii")
    image = read_image(path, reorient=reorient, lazy=lazy)
    labels = read_labels(tmp_path / "mask.nii", reorient=reorient, lazy=lazy)
    _, (aligned_labels,) = check_images_and_labels([image], [labels])
    assert_array_equal(aligned_labels, np.asarray(image) > 127)


def test_fit_rejects_mask_that_repeats_no_conflicting_form(tmp_path):
    path = save_with_forms(tmp_path / "a.nii", *CONFLICTING_FORMS["shifted sform"])
    mask = nibabel.Nifti1Image(np.uint8(VOLUME > 127), OBLIQUE - 9 * np.eye(4, k=3))
    nibabel.save(mask, tmp_path / "mask.nii")
    with pytest.raises(ValueError, match="does not lie on the grid"):
        PixelClassifier(LogisticRegression()).fit(
            [read_image(path)], [read_labels(tmp_path / "mask.nii")]
        )


def test_scaled_sform_overrides_default_pixdim(tmp_path):
    path = save_with_forms(tmp_path / "a.nii", OBLIQUE, 2, np.eye(4), 0)
    assert read_image(path).spacing == (10, 1.5, 1.5)


def test_spacing_parameter_replaces_header_geometry(tmp_path):
    path = save_with_forms(tmp_path / "a.nii", *CONFLICTING_FORMS["unit sform"])
    write_image(tmp_path / "b.nii", read_image(path, spacing=(4, 3, 2), unit="mm"))
    assert_allclose(nibabel.affines.voxel_sizes(nibabel.load(tmp_path / "b.nii").affine), (2, 3, 4))


def test_model_with_nifti_parameter_can_be_saved(tmp_path):
    template = read_image(save_nifti(tmp_path / "a.nii", VOLUME, OBLIQUE, flips=(-1, 1, 1)))
    save(PixelClassifier(LogisticRegression(), features=template), tmp_path / "model.skx")
    assert load(tmp_path / "model.skx").features.file_orientation == "SAL"


@pytest.mark.parametrize("case", ["unit sform", "shifted sform"])
def test_cropped_result_overlays_input_in_nibabel_and_itk(tmp_path, case):
    path = save_with_forms(tmp_path / "a.nii", *CONFLICTING_FORMS[case])
    write_image(tmp_path / "b.nii", select_sections(read_image(path), slice(2, 4)))
    expected = nibabel.load(path).slicer[..., 2:4]
    assert_allclose(nibabel.load(tmp_path / "b.nii").affine, expected.affine, atol=1e-4)
    expected_origin = sitk.ReadImage(str(path))[:, :, 2:4].GetOrigin()
    assert_allclose(sitk.ReadImage(str(tmp_path / "b.nii")).GetOrigin(), expected_origin, atol=1e-4)


def test_result_of_2d_nifti_is_2d_in_itk(tmp_path):
    nibabel.save(nibabel.Nifti1Image(VOLUME[..., 0], np.diag([-2, 3, 4, 1])), tmp_path / "a.nii")
    write_image(tmp_path / "b.nii", read_image(tmp_path / "a.nii"))
    assert_allclose(read_itk_geometry(tmp_path / "b.nii"), read_itk_geometry(tmp_path / "a.nii"))
    assert_array_equal(nibabel.load(tmp_path / "b.nii").dataobj, VOLUME[..., 0], strict=True)
