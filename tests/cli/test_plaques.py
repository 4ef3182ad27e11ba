import shlex
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose
from scipy import ndimage
from support.synthetic_atlas import STRUCTURES, make_synthetic_atlas

from skexpert import AtlasRegistration, Image, PlaqueDetector, Prior, PriorFeedbackTuner
from skexpert.cli import main
from skexpert.datasets import make_plaques
from skexpert.io import read_labels, write_image
from skexpert.priors import mean_object_volume

VOLUME = make_plaques((24, 96, 96), n_channels=2, density=700, empty_space=False, random_state=0)[0]
MARKUP = "<img src=x onerror=alert(1)> $x^$ & more"


def run_plaques(line):
    return main(["plaques", "-q", *shlex.split(line)])


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.image_urls = "", []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.image_urls += [value for name, value in attributes if name == "src"]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image("brain.tif", VOLUME)


def test_cluster_gives_same_tables():
    options = {"host": "127.0.0.1", "dashboard_address": None, "processes": False}
    with (
        LocalCluster(n_workers=2, protocol="tcp", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
        get_task_stream(client) as tasks,
    ):
        assert (
            run_plaques(f"brain.tif --save-labels -o out --scheduler {cluster.scheduler_address}")
            == 0
        )
    assert tasks.data
    expected, (labels,) = PlaqueDetector().fit([VOLUME]).measure([VOLUME], return_labels=True)
    actual = pd.read_csv("out/plaques.csv")
    assert_allclose(actual[["z_um", "volume_mm3"]], expected[["z", "volume"]], rtol=1e-6)
    assert np.array_equal(read_labels("out/labels/brain.tif"), labels)


def test_tables_hold_results_and_failures(capsys):
    noise = np.random.default_rng(0).poisson(100, (8, 40, 40)).astype(np.uint16)
    write_image("=1+1.tif", Image(noise, 5, "um"))
    write_image("uncalibrated.tif", noise)
    assert run_plaques("brain.tif =1+1.tif uncalibrated.tif --save-labels -o out") == 1
    assert "1 of 3 volumes failed" in capsys.readouterr().err

    expected = PlaqueDetector().fit([VOLUME]).measure([VOLUME])
    plaques = pd.read_csv("out/plaques.csv")
    assert set(plaques["brain"]) == {"brain"}
    assert_allclose(plaques[["z_um", "volume_mm3"]], expected[["z", "volume"]], rtol=1e-6)
    assert read_labels("out/labels/brain.tif").max() == len(expected) > 10
    counts = pd.read_csv("out/counts.csv", dtype={"channel": str}).set_index(["brain", "channel"])
    actual = [len(expected), plaques["positive_0"].sum(), plaques["positive_1"].sum()]
    assert counts.loc["brain", "count"].tolist() == actual
    assert counts.loc[("'=1+1", "all"), "count"] == 0
    failed = counts.loc["uncalibrated", "all"]
    assert np.isnan(failed["count"])
    assert "--spacing" in failed["problem"]
    page = ReportParser("out/report.html")
    assert "uncalibrated (failed)" in page.text
    assert "Comparison" in page.text
    assert len(page.image_urls) == 4
    assert all(a.startswith("data:image/") for a in page.image_urls)


def test_regions_are_counted_and_escaped(monkeypatch):
    template, annotation = make_synthetic_atlas()
    Path("atlas").mkdir()
    write_image("atlas/template.tif", template)
    write_image("atlas/annotation.tif", annotation)
    structures = STRUCTURES.replace({"Front": MARKUP, "FRl": "@SUM(A1)"})
    structures.to_csv("atlas/structures.csv", index=False)
    tissue = ndimage.zoom(template, (2, 3, 3), order=1).astype(np.uint16) * 4 + 10
    centers = np.zeros(tissue.shape)
    centers[::12, ::18, ::18] = ndimage.minimum_filter(tissue, (9, 13, 13))[::12, ::18, ::18] > 200
    spheres = ndimage.distance_transform_edt(centers == 0, (12, 8, 8)) <= 25
    signal = np.random.default_rng(0).poisson(tissue * (1 + 2 * spheres)).astype(np.uint16)
    write_image("whole.tif", Image(np.stack([tissue, signal], -1), (12, 8, 8), "um", -1))
    defaults = {**AtlasRegistration.__init__.__kwdefaults__, "grid_size": 40}
    monkeypatch.setattr(AtlasRegistration.__init__, "__kwdefaults__", defaults)

    assert (
        run_plaques("whole.tif --atlas atlas --atlas-channel 0 --exclude CB --threshold 0.8 -o out")
        == 0
    )
    plaques, counts = pd.read_csv("out/plaques.csv"), pd.read_csv("out/counts.csv")
    assert "intensity_1" in plaques
    assert "intensity_0" not in plaques
    assert len(plaques) == pytest.approx(centers.sum(), abs=2)
    voxels = np.rint(plaques[["z_um", "y_um", "x_um"]].to_numpy() / 24 - 0.3).astype(int)
    assert np.mean(annotation[*voxels.T] == plaques["region_id"]) > 0.85
    assert plaques["excluded"].tolist() == (plaques["region_id"] == 512).tolist()
    by_name = counts.set_index("region")["count"]
    assert by_name["Whole volume"] == len(plaques)
    assert "Cerebellum" not in by_name
    assert by_name["root"] == by_name[MARKUP] == plaques["region_id"].isin([21, 614454277]).sum()
    assert "'@SUM(A1)" in {*counts["acronym"]} & {*plaques["acronym"]}
    page = ReportParser("out/report.html")
    assert MARKUP in page.text
    assert all(a.startswith("data:image/") for a in page.image_urls)

    assert run_plaques("brain.tif --atlas atlas -o crop") == 1
    assert pd.read_csv("crop/counts.csv")["region_id"].isna().all()
    assert "The atlas does not fit" in ReportParser("crop/report.html").text


def test_failed_tuning_reports_curve_without_count(capsys, monkeypatch):
    prior = Prior("threshold", (0.4, 1.0), mean_object_volume, 1e-6)
    tuner, fit = (
        PriorFeedbackTuner(PlaqueDetector(threshold=1), prior, n_scan=2),
        PlaqueDetector.fit,
    )
    monkeypatch.setattr(
        PlaqueDetector, "fit", lambda d, X, y=None: fit(d, X) if d.threshold else tuner.fit(X)
    )
    assert run_plaques("brain.tif -o out") == 1
    assert "Cannot tune threshold" in capsys.readouterr().err
    assert pd.read_csv("out/counts.csv")["count"].isna().all()
    assert len(ReportParser("out/report.html").image_urls) == 1


def test_coordinates_refer_to_whole_stack():
    assert run_plaques("brain.tif --sections 10- --channels 1 --threshold 0.6 -o out") == 0
    assert pd.read_csv("out/plaques.csv")["z_um"].between(80, 23 * 8).all()
    assert pd.read_csv("out/counts.csv")["threshold"].tolist() == [0.6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--channels 2", "no channel 2"),
        ("--plaque-volume 65000", "Check its unit"),
        ("--exclude CB", "need --atlas"),
        ("--atlas .", "must hold one template"),
        ("--atlas brain.tif", "a directory, or three files"),
        ("-o old", "add --overwrite"),
    ],
)
def test_invalid_options_write_nothing(options, message, capsys):
    Path("old").mkdir()
    Path("old/counts.csv").write_text("kept")
    assert run_plaques(f"brain.tif -o out {options}") == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
    assert Path("old/counts.csv").read_text() == "kept"


def test_lazy_volume_gives_same_files(monkeypatch):
    options = "--channels 1 --sections 2- --save-labels"
    assert run_plaques(f"brain.tif {options} -o loaded") == 0
    monkeypatch.setattr("skexpert.io._samples.reader.get_working_memory", lambda: 4)
    assert run_plaques(f"brain.tif {options} --memory 450M -o lazy") == 0
    for name in ("plaques.csv", "counts.csv"):
        assert Path("lazy", name).read_text() == Path("loaded", name).read_text()
    assert np.array_equal(*(read_labels(f"{out}/labels/brain.tif") for out in ("lazy", "loaded")))
