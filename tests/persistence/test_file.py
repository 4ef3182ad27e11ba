"""The file itself: versions, migrations, and files that are corrupt or not models."""

import io
import json
import pickle
from zipfile import ZipFile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from skexpert import NeighborSectionFeatures, load, save
from skexpert.persistence import _migrations


@pytest.fixture
def path(tmp_path):
    model = NeighborSectionFeatures(flow=None)
    model.table_ = np.arange(50)
    save(model, tmp_path / "model.skx")
    return tmp_path / "model.skx"


def rewrite_archive(path, header=(), model=(), array=None):
    """Update the document with ``header`` and its model with ``model``, and replace the arrays."""
    with ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["model.json"]) | dict(header)
    document["model"] |= dict(model)
    members["model.json"] = json.dumps(document)
    with ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, array if array and name.endswith(".npy") else data)


def test_save_is_reproducible(path):
    before = path.read_bytes()
    save(load(path), str(path))
    assert path.read_bytes() == before


def test_load_rejects_newer_format(path):
    rewrite_archive(path, {"format_version": 99, "skexpert_version": "7.0"})
    with pytest.raises(ValueError, match=r"saved by skexpert '7\.0'.*upgrade.*format version 99"):
        load(path)


@pytest.mark.parametrize(
    ("model", "unknown_name"),
    [
        ({"name": "skexpert.FutureSegmenter"}, "FutureSegmenter"),
        ({"params": {"novelty": 1}}, "parameter 'novelty'"),
        ({"type": "hologram"}, "hologram"),
        ({"type": "metric", "value": "future_score"}, "future_score"),
    ],
)
def test_load_requests_upgrade_for_unknown_names(model, unknown_name, path):
    rewrite_archive(path, model=model)
    with pytest.raises(ValueError, match=f"upgrade skexpert.*{unknown_name}"):
        load(path)


@pytest.mark.parametrize(
    "name", ["collections.Counter", "skexpert.save", "skexpert._core.base.ImageEstimator"]
)
def test_load_rejects_non_public_classes(name, path):
    rewrite_archive(path, model={"name": name, "params": {}})
    with pytest.raises(ValueError, match="does not know the class"):
        load(path)


def test_load_rejects_pickled_array(path):
    buffer = io.BytesIO()
    np.save(buffer, np.array([{}]), allow_pickle=True)
    rewrite_archive(path, array=buffer.getvalue())
    with pytest.raises(ValueError, match=r"corrupt.*allow_pickle"):
        load(path)


def test_migrations_run_in_order_from_file_version(path, monkeypatch):
    def rename_class_and_param(record):
        record.name = record.name.replace("Old", "NeighborSectionFeatures")
        record.params["flow"] = record.params.pop("motion")

    def double_table(record):
        assert "flow" in record.params
        record.state["table_"] = 2 * record.state["table_"]

    rewrite_archive(
        path, {"format_version": 2}, {"name": "skexpert.Old", "params": {"motion": "tvl1"}}
    )
    monkeypatch.setattr(_migrations, "FORMAT_VERSION", 4)
    monkeypatch.setattr(
        _migrations, "MIGRATIONS", {1: pytest.fail, 2: rename_class_and_param, 3: double_table}
    )
    for _ in range(2):  # After saving, the file has the current format and is not migrated.
        model = load(path)
        assert model.get_params() == NeighborSectionFeatures(flow="tvl1").get_params()
        assert_array_equal(model.table_, 2 * np.arange(50))
        save(model, path)


def test_migrations_cover_every_earlier_format():
    assert sorted(_migrations.MIGRATIONS) == list(range(1, _migrations.FORMAT_VERSION))


def test_load_rejects_truncated_file(path):
    original_bytes = path.read_bytes()
    for length in range(0, len(original_bytes), 23):
        path.write_bytes(original_bytes[:length])
        with pytest.raises(ValueError, match=r"model\.skx is not a skexpert model file.*truncated"):
            load(path)


def test_load_detects_corrupt_bytes(path):
    original_bytes = path.read_bytes()
    messages = []
    for offset in range(0, len(original_bytes), 3):
        path.write_bytes(
            original_bytes[:offset]
            + bytes([original_bytes[offset] ^ 0x55])
            + original_bytes[offset + 1 :]
        )
        try:
            model = load(path)
        except ValueError as error:
            messages.append(str(error))
        else:
            assert model.flow is None
            assert_array_equal(model.table_, np.arange(50))
    assert messages
    assert all("corrupt" in message for message in messages)


def test_load_rejects_other_file_types(path):
    rewrite_archive(path, {"format": "something else"})
    archive = io.BytesIO()
    np.savez(archive, a=[1])
    for content in (path.read_bytes(), archive.getvalue(), pickle.dumps(NeighborSectionFeatures())):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a skexpert model file"):
            load(path)


def test_save_and_load_reject_missing_paths(tmp_path):
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent.skx")
    with pytest.raises(FileNotFoundError, match="absent"):
        save(NeighborSectionFeatures(), tmp_path / "absent" / "model.skx")


def test_save_rejects_swapped_arguments(path):
    with pytest.raises(TypeError, match=r"save\(model, path\)"):
        save(path, NeighborSectionFeatures())


@pytest.mark.parametrize("name", ["model.onnx", "model.PKL", "model.pt"])
def test_save_rejects_extension_of_another_format(tmp_path, name):
    with pytest.raises(ValueError, match=r"Name it model\.skx"):
        save(NeighborSectionFeatures(), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model", "model.SKX", "model.v2", "model_0.5um"])
def test_save_accepts_name_without_another_format(tmp_path, name):
    save(NeighborSectionFeatures(flow="tvl1"), tmp_path / name)
    assert load(tmp_path / name).flow == "tvl1"
