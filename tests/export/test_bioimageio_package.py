"""The package, as bioimageio.core tests and runs it."""

import zipfile

import bioimageio.core
import numpy as np
import pytest
from bioimageio.core.digest_spec import create_sample_for_model
from bioimageio.spec import load_model_description
from numpy.testing import assert_allclose, assert_array_equal
from support.exported_models import make_random_unet
from support.synthetic_intensities import make_nuclei

from skexpert import Image, export_model


@pytest.fixture(scope="module")
def model():
    image = Image(
        np.zeros((8, 8, 2)), (0.5, 0.25), channel_axis=-1, unit="um", channel_names=("DAPI", "GFP")
    )
    return make_random_unet(image, (0, 1), smooths_scores_=True)


def assert_package_passes(path):
    summary = bioimageio.core.test_model(path)
    assert summary.status == "passed", [error.msg for error in summary.errors]


def test_default_package_passes_and_invents_no_metadata(tmp_path):
    image = make_nuclei(0, 10)[0][..., np.newaxis]
    path = tmp_path / "model.zip"
    export_model(make_random_unet(image, "auto"), path)
    assert_package_passes(path)
    description = load_model_description(path)
    assert (description.authors, description.cite, description.license) == ([], [], None)
    assert description.get_output_test_arrays()[0].std(axis=(2, 3)).min() > 0.01
    assert "rdf.yaml" in zipfile.ZipFile(path).namelist()


@pytest.mark.parametrize("neighbors", [None, "adjacent"])
def test_package_of_stack_passes(tmp_path, neighbors):
    path = tmp_path / "model.zip"
    export_model(make_random_unet(np.zeros((4, 8, 8, 1)), None, ((0,), neighbors)), path)
    assert_package_passes(path)


def test_package_holds_given_metadata_and_sample(tmp_path, model):
    path = tmp_path / "model.zip"
    array = np.random.default_rng(0).random((100, 20, 2), np.float32)
    sample = Image(array, channel_axis=-1, channel_names=("GFP", "DAPI"))
    options = {"name": "Nuclei", "authors": "A. Author", "license": "MIT", "doi": "10.1000/182"}
    export_model(model, path, sample=sample, **options)
    description = load_model_description(path)
    assert (description.name, description.license) == ("Nuclei", "MIT")
    assert [author.name for author in description.authors] == ["A. Author"]
    assert [entry.doi for entry in description.cite] == ["10.1000/182"]
    _, channel, y, x = description.inputs[0].axes
    assert channel.channel_names == ["DAPI", "GFP"]
    assert (y.scale, x.scale, x.unit) == (0.5, 0.25, "micrometer")
    (test_input,) = description.get_input_test_arrays()
    assert_array_equal(test_input[0, 0, :, :20], array[2:98, :, 1])


def test_package_halo_makes_tiles_seamless(tmp_path, model):
    path = tmp_path / "model.zip"
    export_model(model, path)
    description = load_model_description(path)
    array = np.random.default_rng(0).random((1, 2, 160, 144), np.float32)
    sample = create_sample_for_model(description, inputs={"image": array})
    with bioimageio.core.create_prediction_pipeline(description) as pipeline:
        result = pipeline.predict_with_blocking(sample, ns=12)
        actual = np.moveaxis(result.members["probabilities"].data.values[0], 0, -1)
    expected = model.predict_proba([np.moveaxis(array[0], 0, -1)])[0]
    halo = description.outputs[0].axes[-1].halo
    interior = (slice(halo, -halo),) * 2
    assert_allclose(actual[interior], expected[interior], atol=1e-4)


def test_package_forbids_tiles_with_robust_normalization(tmp_path):
    path = tmp_path / "model.zip"
    export_model(make_random_unet(np.zeros((8, 8, 1)), "robust"), path)
    assert not any(axis.concatenable for axis in load_model_description(path).inputs[0].axes[2:])


@pytest.mark.parametrize(
    ("option", "value"), [("name", "a/b/c"), ("authors", ["a/b"]), ("license", "?"), ("doi", "?")]
)
def test_invalid_option_keeps_existing_file(tmp_path, model, option, value):
    path = tmp_path / "model.zip"
    path.write_text("previous")
    with pytest.raises(ValueError, match=f"^{option} must be"):
        export_model(model, path, **{option: value})
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"
