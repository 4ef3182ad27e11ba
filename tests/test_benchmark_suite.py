"""The suite benchmark's scribbles, scores, validation split, cache and command line."""

import importlib
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import f1_score

from skexpert.datasets import make_sections

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    suite = importlib.import_module("suite")
protocols = suite.protocols
sparse_labels = suite.sparse_labels


def make_labels(image_count=7):
    """Return label images with three vertical bands, whose order varies."""
    bands = np.tile(np.repeat(np.arange(3, dtype=np.uint8), 16), (40, 1))
    return [np.roll(bands, 16 * index, axis=1) for index in range(image_count)]


def write_dataset(directory, images, labels, test_count, **metadata):
    """Write a data set in the suite's layout; the last ``test_count`` images are the test set."""
    directory.mkdir(parents=True, exist_ok=True)
    arrays = {f"image_{index:03}": image for index, image in enumerate(images)}
    arrays |= {f"label_{index:03}": label for index, label in enumerate(labels)}
    np.savez(directory / "data.npz", **arrays)
    indices = list(range(len(images)))
    splits = {"train": indices[:-test_count], "test": indices[-test_count:]}
    (directory / "meta.json").write_text(json.dumps({"kind": "semantic", **splits, **metadata}))


def fit_lookup(images, labels, seed):
    """Act as a peer for images whose intensity is their class index."""
    assert all(image.ndim == 2 for image in images)
    assert all((label >= 0).any() for label in labels)
    return lambda test_images: [np.eye(3)[image] for image in test_images]


def test_scribbles_are_sparse_correct_and_seeded():
    labels = make_labels()
    indices, scribbles = sparse_labels.simulate_scribbles(labels, 0, stroke_count=2, image_count=3)
    assert indices.tolist() == [0, 3, 6]
    is_labeled = np.array(scribbles) >= 0
    assert 0 < is_labeled.mean() < 0.2
    assert np.unique(scribbles).tolist() == [-1, 0, 1, 2]
    assert_array_equal(np.array(scribbles)[is_labeled], np.array(labels)[indices][is_labeled])
    assert_array_equal(sparse_labels.simulate_scribbles(labels, 0, 2, 3)[1], scribbles)
    assert not np.array_equal(sparse_labels.simulate_scribbles(labels, 1, 2, 3)[1], scribbles)


def test_corrections_start_with_largest_error_region():
    labels = make_labels(2)
    predictions = [label.copy() for label in labels]
    predictions[0][:3, :3] = 2
    predictions[1][10:30, 2:14] = 0
    scribbles = [np.full(label.shape, -1) for label in labels]
    corrected = sparse_labels.add_corrections(scribbles, labels, predictions, 0, stroke_count=1)
    assert np.all(np.array(scribbles) == -1)
    assert np.all(corrected[0] == -1)
    assert np.unique(corrected[1][10:30, 2:14]).tolist() == [-1, 2]


def test_mean_dice_matches_macro_f1_of_foreground_classes():
    rng = np.random.default_rng(0)
    labels = [rng.integers(4, size=shape) for shape in [(9, 7), (20, 30)]]
    predictions = [np.where(rng.random(label.shape) < 0.3, 1, label) for label in labels]
    pooled = [np.concatenate(arrays, axis=None) for arrays in (labels, predictions)]
    expected = f1_score(*pooled, labels=[1, 2, 3], average="macro")
    assert protocols.compute_mean_dice(labels, predictions) == pytest.approx(expected)


def test_boundary_class_separates_touching_objects():
    object_ids = np.tile(np.repeat(np.uint16([0, 7, 9, 0]), [2, 5, 6, 2]), (4, 1))
    expected_row = [0, 0, 2, 2, 1, 2, 2, 2, 2, 1, 1, 2, 2, 0, 0]
    assert_array_equal(protocols.encode_boundaries(object_ids), [expected_row] * 4)


def test_validation_folds_partition_training_images():
    items = list(range(7))
    dataset = protocols.Dataset(items, items, ["test"], ["test"], manual_scribbles=items)
    folds = [dataset.split_for_validation(fold) for fold in range(3)]
    assert [fold.test_images for fold in folds] == [[0, 1, 2], [3, 4], [5, 6]]
    for fold in folds:
        assert sorted(fold.train_images + fold.test_images) == items
        assert fold.train_images == fold.train_labels == fold.manual_scribbles
        assert fold.test_images == fold.test_labels


def test_scribble_protocol_scores_first_and_corrected_fits():
    labels = make_labels()
    labeled_counts = []

    def fit(images, scribbles, seed):
        labeled_counts.append(np.count_nonzero(np.array(scribbles) >= 0))
        max_class = 2 if len(labeled_counts) == 4 else 1
        return lambda test_images: [image.clip(0, max_class) for image in test_images]

    dataset = protocols.Dataset(labels[:5], labels[:5], labels[5:], labels[5:])
    scores = protocols.run_scribble_protocol(fit, dataset, 0)
    assert scores["dice"] == pytest.approx(1 / 3)
    assert scores["corrected_dice"] == 1
    assert np.all(np.diff(labeled_counts) > 0)


def test_manual_protocol_runs_peer_on_labeled_sections(tmp_path):
    volumes = [np.stack(make_labels(3))] * 2
    write_dataset(tmp_path, volumes, volumes, 1, spacing=[10, 1, 1])
    stored = np.full(volumes[0].shape, 255, np.uint8)
    stored[1, 5] = volumes[0][1, 5]
    np.savez(tmp_path / "extra.npz", scribble_000=stored)
    dataset = protocols.load_dataset(tmp_path)
    assert dataset.spacing == [10, 1, 1]
    assert_array_equal(dataset.manual_scribbles[0] == -1, stored == 255)
    fit = partial(protocols.fit_peer, fit_lookup)
    assert protocols.run_manual_protocol(fit, dataset, 0)["dice"] == 1


def test_cache_recomputes_peer_only_for_new_inputs(tmp_path, monkeypatch):
    seeds = []

    def fit(images, labels, seed):
        seeds.append(seed)
        return fit_lookup(images, labels, seed)

    monkeypatch.setitem(suite.PEERS, "forest", suite.Peer(fit, ()))
    options = ["--data", str(tmp_path), "--cache-directory", str(tmp_path / "cache")]
    options += ["--methods", "forest", "--protocols", "dense"]
    write_dataset(tmp_path / "suite" / "bands", make_labels(), make_labels(), 1)
    for extra_options in [[], [], ["--seeds", "0", "1"], ["--validation"], ["--validation"]]:
        suite.main(options + extra_options)
    assert seeds == [0, 1, 0]
    write_dataset(tmp_path / "suite" / "bands", make_labels(5), make_labels(5), 1)
    suite.main(options)
    assert seeds == [0, 1, 0, 0]


def test_command_scores_segmenter_beside_forest(tmp_path, capsys):
    images, masks = make_sections(3, (48, 48), cell_size=16, noise=0.3, random_state=0)
    write_dataset(tmp_path / "suite" / "sections", images, masks, 1)
    options = ["--data", str(tmp_path), "--cache-directory", str(tmp_path / "cache")]
    options += ["--protocols", "dense", "--methods", "skexpert", "forest"]
    suite.main([*options, "--params", "effort=0.1", "normalize=robust"])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "`sections`" in line)
    constant_dice = protocols.compute_mean_dice(masks[2:], np.ones_like(masks[2:]))
    assert min(map(float, row.split(" | ")[1:3])) > constant_dice + 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--datasets", "missing"], "holds the data sets ['bands']"),
        (["--params", "efort=2"], "expected NAME=VALUE"),
        (["--protocols", "manual"], "none of the protocols"),
    ],
)
def test_command_rejects_invalid_selection(options, message, tmp_path, capsys):
    write_dataset(tmp_path / "suite" / "bands", make_labels(), make_labels(), 1)
    with pytest.raises(SystemExit):
        suite.main(["--data", str(tmp_path), *options])
    assert message in capsys.readouterr().err
