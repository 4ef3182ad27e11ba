"""The commands match named channels by name."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support.command_line import run_command

from skexpert import Image, PixelClassifier, PixelFeatures, load, save
from skexpert.datasets import make_plaques
from skexpert.io import read_labels, write_image

RNG = np.random.default_rng(0)
MASK = RNG.integers(0, 2, (2, 4, 4), np.uint8).repeat(6, 1).repeat(6, 2)
CHANNELS = {
    "DAPI": (60 + 100 * MASK + RNG.normal(0, 3, MASK.shape)).astype(np.uint8),
    "GFP": RNG.integers(0, 255, MASK.shape, np.uint8),
    "RFP": RNG.integers(0, 255, MASK.shape, np.uint8),
}


def save_ome_tiff(path, names, stored_names=None):
    metadata = {"axes": "CZYX", "Channel": {"Name": stored_names or names}}
    planes = np.stack([CHANNELS[name] for name in names])
    tifffile.imwrite(path, planes, metadata=metadata, photometric="minisblack")


def assert_predicts_mask(arguments, output="out.tif"):
    assert run_command(f"predict {arguments} -o {output} --overwrite") == 0
    assert np.mean(np.asarray(read_labels(output)) == MASK) > 0.95


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Save a 2-D model of the channels DAPI and GFP."""
    monkeypatch.chdir(tmp_path)
    write_image("mask.tif", MASK)
    pixels = np.dstack([CHANNELS["DAPI"][0], CHANNELS["GFP"][0]])
    image = Image(pixels, channel_axis=-1, channel_names=["DAPI", "GFP"])
    model = PixelClassifier(LinearDiscriminantAnalysis(), PixelFeatures("gaussian", 0.5))
    save(model.fit([image], MASK[:1]), "model.skx")


@pytest.mark.parametrize("output", ["out.tif", "out.zarr"])
@pytest.mark.parametrize("names", [["GFP", "DAPI"], ["RFP", "GFP", "DAPI"]])
def test_predict_selects_channels_by_name(names, output):
    save_ome_tiff("a.ome.tif", names)
    assert_predicts_mask("model.skx a.ome.tif", output)
    assert_predicts_mask("model.skx a.ome.tif --uncertainty", output)


def test_channel_names_option_resolves_a_mismatch(capsys):
    save_ome_tiff("a.ome.tif", ["GFP", "DAPI"], ["488", "405"])
    assert run_command("predict model.skx a.ome.tif -o out.tif") == 1
    message = capsys.readouterr().err
    assert all(word in message for word in ("a.ome.tif", "488", "DAPI", "--channel-names"))
    assert_predicts_mask("model.skx a.ome.tif --channel-names GFP,DAPI")


@pytest.mark.parametrize("file_names", [("gfp", "dapi"), ("gfp", "hoechst")])
def test_channel_files_are_matched_to_a_python_model(file_names):
    for file_name, channel in zip(file_names, ("GFP", "DAPI"), strict=True):
        write_image(f"a_{file_name}.tif", CHANNELS[channel])
    assert_predicts_mask(f"model.skx a_* --channel-files {','.join(file_names)}")


def test_train_stores_the_names_of_channel_files():
    for name in ("DAPI", "GFP"):
        write_image(f"a_{name}.tif", CHANNELS[name])
    options = "--channel-files DAPI,GFP --labels mask.tif --2d --stages 1 --effort 0.2"
    assert run_command(f"train a_* {options} -o files.skx") == 0
    assert load("files.skx").channel_names_ == ("DAPI", "GFP")
    save_ome_tiff("b.ome.tif", ["GFP", "DAPI"])
    assert_predicts_mask("files.skx b.ome.tif")


@pytest.mark.parametrize("options", ["", "--channels THIOFLAVIN"])
def test_plaques_align_the_channels_of_all_volumes(options):
    shape = (12, 48, 48)
    volume = make_plaques(shape, n_channels=2, density=1500, empty_space=False, random_state=0)[0]
    names = ("thioflavin", "antibody")
    write_image("a.ome.tif", volume.replace(channel_names=names))
    write_image("b.ome.tif", volume.replace(data=volume[..., ::-1], channel_names=names[::-1]))
    assert run_command(f"plaques a.ome.tif b.ome.tif --threshold 0.5 {options} -o out") == 0
    table = pd.read_csv("out/plaques.csv", index_col="brain")
    assert table.loc["a", "intensity_0"].nunique() > 1
    assert ("intensity_1" in table) == (not options)
    assert_array_equal(table.loc["a"], table.loc["b"])
