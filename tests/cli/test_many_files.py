"""Directories of many small files: worker processes, and the work that is done per file."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support.workers import use_workers

from skexpert import Image, PixelClassifier, PixelFeatures, io, save
from skexpert._core import processes
from skexpert.cli import main

FILE_COUNT = 7


@pytest.fixture(autouse=True)
def ids(tmp_path, monkeypatch):
    """Write images of a square each. File 3 is the first that is calibrated, and in nm."""
    monkeypatch.chdir(tmp_path)
    Path("ids").mkdir()
    ids = np.zeros((FILE_COUNT, 24, 24), np.uint8)
    calibrations = [(None, None)] * 3 + [(500, "nm")] + [(0.5, "um")] * 3
    for index, calibration in enumerate(calibrations):
        ids[index, 2 : 6 + index, 2 : 6 + index] = 9
        io.write_image(f"ids/{index}.tif", Image(ids[index], *calibration))
    return ids


@pytest.fixture
def batches(monkeypatch):
    """The results that come from `iter_in_processes`' workers, or from repeating their items."""
    use_workers(monkeypatch, 1)
    results = []
    iter_in_workers = processes._iter_in_workers

    def record_results(*args):
        for result in iter_in_workers(*args):
            results.append(result)
            yield result

    monkeypatch.setattr(processes, "_iter_in_workers", record_results)
    return results


@pytest.mark.filterwarnings("ignore:The files' lengths have different units")
def test_measure_in_workers_uses_first_unit(batches):
    assert main(["measure", "ids", "--ids", "-o", "objects.csv"]) == 0
    table = pd.read_csv("objects.csv")
    assert len(batches) == FILE_COUNT - 2
    assert list(table["unit"]) == ["pixel"] * 3 + ["nm"] * 4
    assert_array_equal(table["area"], np.arange(4, 11) ** 2 * np.repeat([1, 500**2], [3, 4]))


def test_predict_in_workers_writes_every_result(ids, batches):
    rng = np.random.default_rng(0)
    features = PixelFeatures("gaussian", 0.3, normalize=(0, 9))
    model = PixelClassifier(LinearDiscriminantAnalysis(), features)
    save(model.fit(rng.normal(ids, 0.5), ids), "model.skx")
    assert main(["predict", "model.skx", "ids", "-o", "results", "--memory", "100G"]) == 0
    assert len(batches) == FILE_COUNT - 2
    assert_array_equal([io.read_labels(path) for path in io.find_images("results")], ids)


def test_reading_samples_parses_each_tiff_once(monkeypatch):
    opened_paths = []
    open_file = tifffile.TiffFile.__init__

    def record_path(self, path, **options):
        opened_paths.append(path)
        open_file(self, path, **options)

    monkeypatch.setattr(tifffile.TiffFile, "__init__", record_path)
    assert len(io.read_samples("ids").images) == FILE_COUNT
    assert len(opened_paths) == FILE_COUNT


def test_cached_header_follows_rewritten_file():
    with io.open_header_cache():
        assert io.read_image("ids/0.tif").shape == (24, 24)
        io.write_image("ids/0.tif", np.eye(5))
        assert io.read_image("ids/0.tif").shape == (5, 5)
