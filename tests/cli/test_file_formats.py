"""The commands on every format, on MR cases with a file per channel, and on large files."""

import json
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import RandomForestClassifier
from support.command_line import run_command
from support.foreign_files import (
    SUFFIXES,
    make_oblique_affine,
    save_multifile_ome_tiff,
    save_nifti,
    save_without_metadata,
)

import skexpert
from skexpert import Image
from skexpert.datasets import make_plaques, make_sections
from skexpert.io import read_image, read_labels, write_image

VOLUME, LABELS = make_sections(5, (32, 36), cell_size=16, random_state=0)
LABELS = np.where(LABELS, 7, 2).astype(np.uint8)
AFFINE = make_oblique_affine([1, 1, 6])
WORKING_MEMORY = "skexpert.io._samples.reader.get_working_memory"
FAST_TRAINING = "--stages 1 --transformations none --effort 0.2 -q"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A stack, and two synthetic MR cases in different orientations, with a model for each."""
    root = tmp_path_factory.mktemp("données IRM")
    write_image(root / "volume.tif", Image(VOLUME, (6, 1, 1), "mm"))
    write_image(root / "labels.tif", LABELS)
    for case, reorientation in {"p1": (), "p2": ((2, 0, 1), (-1, 1, -1))}.items():
        (directory := root / "cases" / case).mkdir(parents=True)
        save_nifti(directory / "t1.nii.gz", VOLUME.T, AFFINE, *reorientation)
        save_nifti(directory / "t1c.nii.gz", VOLUME.T[::-1] // 2, AFFINE, *reorientation)
        save_nifti(directory / "seg.nii.gz", LABELS.T, AFFINE, flips=(1, -1, 1))
    (root / "cases/notes.csv").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert run_command(f"train volume.tif --labels labels.tif {FAST_TRAINING} -o one.skx") == 0
        cases = "cases --channel-files t1c,t1 --labels cases/*/seg.nii.gz"
        assert run_command(f"train {cases} {FAST_TRAINING} -o two.skx") == 0
    return root


@pytest.fixture(autouse=True)
def working_directory(data_directory, tmp_path, monkeypatch):
    for path in data_directory.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def expected(data_directory):
    return (
        skexpert.load(data_directory / "one.skx")
        .predict([read_image(data_directory / "volume.tif")])[0]
        .data
    )


@pytest.fixture
def get_training_data(monkeypatch):
    """Return a function that gives the samples that a command would train on."""
    calls = []

    def fit(self, X, y):
        calls.append((X, y))
        raise KeyboardInterrupt

    def train(line):
        assert run_command(f"train {line} -o m.skx") == 130
        return calls[-1]

    monkeypatch.setattr(skexpert.ConvolutionalSegmenter, "fit", fit)
    return train


def compute_pixel_error(line, capsys):
    capsys.readouterr()
    assert run_command(f"score {line} --json") == 0
    return json.loads(capsys.readouterr().out)["pixel_error"]


@pytest.mark.parametrize("suffix", SUFFIXES[2:])
def test_commands_accept_each_format(suffix, expected, get_training_data, capsys):
    write_image(f"a{suffix}", Image(VOLUME, (6, 1, 1), "mm"))
    save_without_metadata(Path(f"y{suffix}"), LABELS.astype(float))
    (image,), (labels,) = get_training_data(f"a{suffix} --labels y{suffix}")
    assert_array_equal(image, VOLUME)
    assert_array_equal(labels, LABELS)
    for extra, status in (("", 0), ("", 1), ("--overwrite", 0)):
        assert run_command(f"predict one.skx a{suffix} -o out {extra}") == status
    result = read_labels(f"out/a{suffix}")
    assert_array_equal(result, expected)
    assert (result.spacing, result.unit) == ((6, 1, 1), "mm")
    assert compute_pixel_error(f"out --labels y{suffix}", capsys) == np.mean(expected != LABELS)
    assert run_command(f"predict one.skx a{suffix} --probabilities -o p{suffix}") == 0
    assert compute_pixel_error(f"p{suffix} --labels y{suffix}", capsys) < 0.3
    assert run_command(f"superslice a{suffix} --sections 1-3 --subframes 2 -o fine{suffix}") == 0
    fine = read_image(f"fine{suffix}")
    assert (fine.shape, fine.spacing) == ((6, 32, 36), (3, 1, 1))
    assert_allclose(fine.affine @ [0, 0, 0, 1], [0, 0, 4.5, 1])


@pytest.mark.parametrize("data", [VOLUME * np.uint16(257), VOLUME / 255], ids=["16 bits", "0-1"])
def test_predict_ignores_bit_depth(expected, data):
    assert (
        run_command(
            f"predict one.skx {save_without_metadata(Path('a.nii'), data)} --spacing 6,1,1 -o b.npy"
        )
        == 0
    )
    assert_array_equal(np.load("b.npy"), expected)


@pytest.mark.parametrize("command", ["predict {} -o out.tif", "score {} --labels labels.tif"])
@pytest.mark.parametrize(
    ("spacing", "status", "message"),
    [
        ((6000, 1000, 1000), 0, None),
        (None, 0, "The spacing of a.tif is unknown, and taken for the model's, 6 x 1 x 1 mm."),
        ((6000, 500, 500), 0, "a.tif is resampled from its spacing, 6000 x 500 x 500 um, to"),
        ((6, 1, 1), 1, "a.tif's spacing is 6 x 1 x 1 um, and the model's 6 x 1 x 1 mm"),
    ],
)
def test_commands_report_a_different_spacing(command, spacing, status, message, capsys):
    write_image("a.tif", Image(VOLUME, spacing, "um"))
    assert run_command(command.format("one.skx a.tif")) == status
    messages = capsys.readouterr().err
    assert message in messages if message else "spacing" not in messages


def test_train_lists_files_with_other_spacings(get_training_data, capsys):
    for name, spacing in {"a": 4, "b": None, "c": 4, "d": 8}.items():
        write_image(f"image_{name}.tif", Image(VOLUME[0], spacing, "nm"))
        write_image(f"mask_{name}.png", LABELS[0])
    get_training_data("image_* --labels mask_*")
    messages = capsys.readouterr().err
    assert (
        "spacing 4 x 4 nm.\nUncalibrated, and taken to have that spacing: image_b.tif." in messages
    )
    assert "Resampled to it: image_d.tif." in messages


def test_plaques_ignore_orientation_and_format():
    brain = make_plaques(
        (16, 64, 64), n_channels=2, density=900, empty_space=False, random_state=0
    )[0]
    write_image("one.zarr", brain)
    affine = np.diag([*np.divide(brain.spacing[::-1], 1000), 1])
    for c, reorientation in enumerate([((1, 2, 0), (-1, 1, -1)), ()]):
        save_nifti(f"two_c{c}.nii.gz", brain[..., c].T, affine, *reorientation)
    assert run_command("plaques one.zarr --threshold 0.5 --save-labels -o a") == 0
    assert (
        run_command("plaques two_* --channel-files c0,c1 --threshold 0.5 --save-labels -o b") == 0
    )
    labels, reoriented = (
        np.asarray(read_labels("a/labels/one.zarr")),
        nibabel.load("b/labels/two.nii.gz"),
    )
    assert labels.max() > 3
    assert_array_equal(nibabel.as_closest_canonical(reoriented).dataobj, labels.T)
    assert_allclose(reoriented.affine, nibabel.load("two_c0.nii.gz").affine, atol=1e-6)


def test_predict_orders_channel_files_by_model(capsys):
    image = Image(np.stack([VOLUME[..., ::-1] // 2, VOLUME], axis=-1), (6, 1, 1), "mm", -1)
    (expected,) = skexpert.load("two.skx").predict([image])
    # The model knows its channels' names, and their order.
    for options in ("", "--channel-files t1 t1c"):
        assert run_command(f"predict two.skx cases/*/ {options} -o out --overwrite") == 0
        for case in ("p1", "p2"):
            result, source = map(nibabel.load, (f"out/{case}.nii.gz", f"cases/{case}/t1.nii.gz"))
            assert_allclose(result.affine, source.affine, atol=1e-4)
            assert_array_equal(nibabel.as_closest_canonical(result).dataobj, expected.T)
    for inputs in ("out", "two.skx cases"):
        error = compute_pixel_error(f"{inputs} --labels cases/*/seg.nii.gz", capsys)
        assert error == np.mean(expected != LABELS) < 0.2
    write_image("both.nii", image)
    assert run_command("predict two.skx both.nii -o out") == 0
    assert_array_equal(read_labels("out/both.nii"), expected)


def test_predict_names_results_by_directory_if_stems_repeat(expected, capsys):
    assert run_command("predict one.skx cases/*/t1.nii.gz -o out") == 0
    for case in ("p1", "p2"):
        assert_array_equal(read_labels(f"out/{case}.nii.gz"), expected)
    assert compute_pixel_error("out --labels cases/*/seg.nii.gz", capsys) == np.mean(
        expected != LABELS
    )


def test_labels_without_affine_match_stored_order(get_training_data):
    stored = np.asarray(
        nibabel.load(save_nifti("y.nii", LABELS.T, AFFINE, flips=(-1, -1, 1))).dataobj
    )
    save_nifti("a.nii", VOLUME.T, AFFINE, flips=(-1, -1, 1))
    tifffile.imwrite("y.tif", stored.T)
    write_image("section.png", stored.T[3])
    nibabel.save(nibabel.Nifti1Image(stored, np.eye(4)), "eye.nii")
    for labels in ("y.tif", "eye.nii --ignore-affine"):
        assert_array_equal(get_training_data(f"a.nii --labels {labels}")[1][0], LABELS)
    assert_array_equal(
        get_training_data("a.nii --labels section.png --sections 3")[1][0], LABELS[3:4]
    )
    # As ITK-SNAP saves what is drawn on a TIFF.
    nibabel.save(nibabel.Nifti1Image(LABELS.T, np.diag([-1, -1, 1, 1])), "snap.nii")
    assert_array_equal(get_training_data("volume.tif --labels snap.nii")[1][0], LABELS)


def test_labels_without_axes_use_image_axes(get_training_data):
    np.save("a.npy", np.stack([VOLUME.T] * 2))
    np.save("y.npy", LABELS.T)
    for labels in ("y.npy", "labels.tif"):
        (image,), (y,) = get_training_data(f"a.npy --labels {labels} --axes CXYZ")
        assert_array_equal(image[..., 0], VOLUME)
        assert_array_equal(y, LABELS)


def test_multifile_image_is_one_protected_input(expected, capsys):
    Path("spread").mkdir()
    save_multifile_ome_tiff(Path("spread"), VOLUME[np.newaxis])
    assert run_command("predict one.skx spread -o out.tif") == 0
    assert_array_equal(read_labels("out.tif"), expected)
    assert (
        run_command("predict one.skx spread/z0_c0.ome.tif -o spread/z1_c0.ome.tif --overwrite") == 1
    )
    assert "is an input" in capsys.readouterr().err


def test_hdf5_datasets_are_paired_by_file(get_training_data):
    for i in (1, 2):
        with h5py.File(f"case{i}.h5", "w") as file:
            file["em"], file["cells"] = VOLUME[i:], LABELS[i:]
    X, y = get_training_data("*.h5/em --labels case2.h5/cells case1.h5/cells")
    assert [len(sample) for sample in X] == [len(labels) for labels in y] == [4, 3]


def test_train_keeps_large_files_lazy(get_training_data, monkeypatch, capsys):
    monkeypatch.setattr(WORKING_MEMORY, lambda: 4 * VOLUME.nbytes)
    assert isinstance(get_training_data("volume.tif --labels labels.tif")[0][0].data, np.ndarray)
    X, _ = get_training_data("cases/*/t1.nii.gz --labels cases/*/seg.nii.gz")
    assert all(hasattr(image.data, "dask") for image in X)
    monkeypatch.setattr(WORKING_MEMORY, lambda: 4 * VOLUME.nbytes - 4)
    (image,), (labels,) = get_training_data("volume.tif --scribbles labels.tif --sections 1-")
    assert hasattr(image.data, "dask")
    assert hasattr(labels, "dask")
    assert_array_equal(labels, LABELS[1:])
    assert f"7 ({np.mean(LABELS[1:] == 7):.1%})" in capsys.readouterr().err


def test_score_streams_large_files(expected, monkeypatch, capsys):
    write_image("result.npy", expected)
    write_image("some.tif", np.where(VOLUME % 3, LABELS, 0).astype(np.uint8))
    lines = [f"score {a} --scribbles some.tif" for a in ("result.npy", "one.skx volume.tif")]
    assert run_command(lines[0]) == 0
    in_memory = capsys.readouterr().out
    assert f"{np.mean((expected != LABELS)[VOLUME % 3 > 0]):.4g}" in in_memory
    monkeypatch.setattr(WORKING_MEMORY, lambda: 0)
    monkeypatch.setattr("skexpert.io._source._DASK_CHUNK_ELEMENT_COUNT", 1000)
    for line in lines:
        assert run_command(line) == 0
        assert capsys.readouterr().out == in_memory


def test_untrusted_model_requires_trust_option(capsys):
    model = skexpert.PixelClassifier(RandomForestClassifier(2)).fit([VOLUME], [LABELS])
    skexpert.save(model, "forest.skx")
    assert run_command("predict forest.skx volume.tif -o out.tif") == 1
    advice = capsys.readouterr().err.strip().rpartition("add ")[2]
    assert advice == "--trust sklearn.tree._tree.Tree"
    assert run_command(f"predict {advice} forest.skx volume.tif -o out.tif") == 0
    assert_array_equal(read_labels("out.tif"), model.predict([VOLUME])[0])
    assert run_command(f"score forest.skx volume.tif --labels labels.tif {advice}") == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train cases/p1/t1.nii.gz --labels shifted.nii -o m.skx", "shifted.nii does not lie on"),
        ("score shifted.nii --labels cases/p1/seg.nii.gz", "add --ignore-affine"),
        ("score part.nii --labels cases/p1/seg.nii.gz --sections 0-1", "does not lie on"),
        ("train cases/*/*.gz --labels cases/*/seg.nii.gz -o m.skx", "with --channel-files"),
        ("predict two.skx cases --channel-files t1,t2 -o out", "no file for the channel t2"),
        ("predict two.skx cases --channel-files pd -o out", "is named for pd"),
        ("predict one.skx a.zarr -o a.zarr --overwrite", "is an input"),
        ("predict one.skx a.zarr/0 -o a.zarr --overwrite", "is an input"),
        ("predict one.skx a.zarr -o a.zarr/labels/b.zarr", "lies in an input"),
        ("predict one.skx volume.tif -o a.zarr/labels/b", "a whole Zarr, not a part"),
        ("predict one.skx a.h5/data -o a.h5 --overwrite", "is an input"),
        ("predict one.skx volume.tif -o notes.zarr --overwrite", "Zarr"),
        ("superslice volume.tif -o fine.jpg", "Cannot write a stack"),
    ],
)
def test_invalid_files_fail_without_output(tmp_path, capsys, line, message):
    save_nifti("shifted.nii", LABELS.T, AFFINE + np.eye(4, k=3))
    nibabel.save(nibabel.load("cases/p1/seg.nii.gz").slicer[:, :, 2:4], "part.nii")
    write_image("a.zarr", VOLUME)
    write_image("a.h5", VOLUME)
    Path("notes.zarr/keep").mkdir(parents=True)
    before = sorted(tmp_path.rglob("*"))
    assert run_command(f"{line} -q") == 1
    assert message in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before
