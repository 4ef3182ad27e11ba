"""Training and applying the organ methods on NIfTI files."""

import nibabel
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.command_line import run_command
from support.foreign_files import make_oblique_affine, save_nifti

import skexpert
from skexpert.datasets import make_organs
from skexpert.detection import Mesh
from skexpert.io import read_image, read_labels, write_image

IMAGES, LABELS, _ = make_organs(2, (10, 24, 26), spacing=(12, 5, 5), max_angle=10, random_state=0)
AFFINE = make_oblique_affine([5, 5, 12])
TRAIN = "train cases/*/image.nii.gz --labels cases/*/seg.nii.gz --effort 0.001 --candidates 3 -q"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("organs")
    for case, image, labels in zip(["a", "b"], IMAGES, LABELS, strict=True):
        (root / "cases" / case).mkdir(parents=True)
        save_nifti(root / "cases" / case / "image.nii.gz", image.data.T, AFFINE)
        save_nifti(root / "cases" / case / "seg.nii.gz", labels.T, AFFINE)
    save_nifti(root / "=reoriented.nii.gz", IMAGES[0].data.T, AFFINE, (2, 0, 1), (-1, 1, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert run_command(f"{TRAIN} --method marginal-space --max-angle 15 -o poses.skx") == 0
        assert run_command(f"{TRAIN} --method shape-model --vertices 80 -o shapes.skx") == 0
        yield root


def test_pose_table_ignores_stored_orientation(data_directory):
    assert (
        run_command("predict poses.skx cases/a/image.nii.gz =reoriented.nii.gz -o poses.csv -q")
        == 0
    )
    table = pd.read_csv("poses.csv")
    assert set(table.file) == {"cases/a/image.nii.gz", "'=reoriented.nii.gz"}
    model, image = skexpert.load("poses.skx"), read_image("cases/a/image.nii.gz")
    assert (model.max_angle, model.n_candidates) == (15, 3)
    (pose,) = model.predict([image])
    world = image.affine @ [*(pose.center / image.spacing), 1]
    assert_allclose(table[["world_x", "world_y", "world_z"]], [world[:3]] * 2, atol=0.01)
    assert_allclose(table[["size_0", "size_1", "size_2"]], [pose.size] * 2, atol=0.01)


def test_scan_without_organ_warns_unless_min_match_is_zero(data_directory, capsys):
    images, _, poses = make_organs(8, (40, 40), random_state=0)
    model = skexpert.MarginalSpaceDetector(effort=0.03, n_candidates=10, random_state=0)
    skexpert.save(model.fit(images, poses), "eight.skx")
    write_image("blank.tif", images[0].replace(data=0 * images[0].data))
    for options, found in {"": False, "--min-match 0 --overwrite": True}.items():
        assert run_command(f"predict eight.skx blank.tif -o blank.csv {options}") == 0
        assert "warning: blank.tif " in capsys.readouterr().err
        (row,) = pd.read_csv("blank.csv").itertuples()
        assert row.found == found == np.isfinite(row.x)


def test_meshes_overlay_labels(data_directory):
    assert run_command("predict shapes.skx =reoriented.nii.gz -o labels.nii.gz -q") == 0
    (expected,) = skexpert.load("shapes.skx").predict([read_image("=reoriented.nii.gz")])
    assert_array_equal(read_labels("labels.nii.gz"), expected)
    assert run_command("predict shapes.skx cases/*/image.nii.gz --meshes -o meshes -q") == 0
    assert sorted(path.name for path in (data_directory / "meshes").iterdir()) == ["a.obj", "b.obj"]
    lines = [line.split() for line in (data_directory / "meshes/a.obj").read_text().splitlines()]
    assert [line[1] for line in lines if line[0] == "o"] == ["label_1", "label_2", "label_3"]
    vertices = np.array([line[1:] for line in lines if line[0] == "v"], float)
    last = lines[lines.index(["o", "label_3"]) :]
    faces = np.array([line[1:] for line in last if line[0] == "f"], int) - 1
    written = nibabel.load("labels.nii.gz")
    voxels = nibabel.affines.apply_affine(written.affine, np.argwhere(written.get_fdata() == 3))
    assert_allclose(vertices[np.unique(faces)].mean(axis=0), voxels.mean(axis=0), atol=6)
    assert Mesh(vertices, faces).volume == pytest.approx(len(voxels) * 300, rel=0.3)


def test_planar_model_gives_rows_per_section_and_outlines(data_directory):
    images, labels, _ = make_organs(2, (24, 26), spacing=5, random_state=0)
    write_image("stack.tif", np.stack(images))
    write_image("masks.tif", np.stack(labels))
    write_image("plane.tif", images[0].data)
    train = "train stack.tif --labels masks.tif --2d --effort 0.001 -q --method"
    assert run_command(f"{train} marginal-space -o planar.skx") == 0
    assert run_command("predict planar.skx stack.tif --sections 1 -o last.csv -q") == 0
    assert run_command("predict planar.skx stack.tif -o sections.csv -q") == 0
    table = pd.read_csv("sections.csv")
    assert table.section.tolist() == [0, 1]
    pd.testing.assert_frame_equal(pd.read_csv("last.csv"), table[1:].reset_index(drop=True))
    assert run_command(f"{train} shape-model -o outlines.skx") == 0
    assert run_command("predict outlines.skx plane.tif --meshes -o plane.obj -q") == 0
    lines = (data_directory / "plane.obj").read_text().splitlines()
    (meshes,) = skexpert.load("outlines.skx").predict_meshes([images[0].data])
    assert_allclose(np.float64(lines[1].split()[1:]), [*meshes[1].vertices[0, ::-1], 0], atol=1e-3)
    assert {line[0] for line in lines} == {"o", "v", "l"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict poses.skx cases/a/image.nii.gz -o out.nii", "give -o NAME.csv"),
        ("predict shapes.skx cases/*/image.nii.gz --meshes -o out.obj", "names a directory"),
        ("predict shapes.skx cases/a/image.nii.gz --meshes --probabilities -o out", "--meshes"),
        ("predict poses.skx cases/a/image.nii.gz --spacing 1 --unit um -o out.csv", "a/image.nii"),
        ("score poses.skx cases/a/image.nii.gz --labels cases/a/seg.nii.gz", "not a fitted segm"),
    ],
)
def test_invalid_options_write_nothing(data_directory, capsys, line, message):
    assert run_command(line) == 1
    assert message in capsys.readouterr().err
    assert not list(data_directory.glob("out.*"))
    assert not (data_directory / "out").exists()
