"""Every estimator can be saved, and files of earlier releases still give their results."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from saved_models import (
    FIXTURE_DIRECTORY,
    compute_fixture_outputs,
    compute_outputs,
    find_current_fixtures,
    find_uninformative_outputs,
    fit_small_model,
    is_matched_by_constant,
    is_matching_output,
    read_fixture,
)
from support.discovery import get_public_classes, get_test_instances

import skexpert

# The node arrays of scikit-learn's trees. The fixtures come from this repository.
TRUSTED_NAMES = ["sklearn.tree._tree.Tree"]
FIXTURE_PATHS = sorted(FIXTURE_DIRECTORY.glob("*.skx"))
#: The largest model, with a boundary network for each of three organ parts, has 333 kB.
MAX_FILE_BYTES = 400_000
#: Released fixtures with an output that a constant matches. They still test loading, so they
#: stay. Never add to this set.
UNINFORMATIVE_FIXTURES = {
    *(f"PlaqueDetector-v{version}-{index}" for version in (1, 2, 3) for index in (0, 1, 2)),
    "ConstellationClassifier-v2-0",
    "ConstellationClassifier-v3-0",
    "GistFeatures-v2-0",
    "GistFeatures-v3-0",
    "ShapeModelSegmenter-v2-0",
    "ShapeModelSegmenter-v3-0",
}


@pytest.mark.parametrize("estimator_class", get_public_classes(), ids=lambda cls: cls.__name__)
def test_estimator_has_current_fixture(estimator_class):
    command = f"python tests/saved_models.py {estimator_class.__name__}"
    assert find_current_fixtures(estimator_class), f"Run: {command}"


@pytest.mark.filterwarnings("ignore:.*holds objects saved with", "ignore:X\\[3\\]")
@pytest.mark.parametrize("path", FIXTURE_PATHS, ids=lambda path: path.stem)
def test_saved_model_gives_recorded_output(path):
    X, expected_outputs = read_fixture(path)
    actual_outputs = compute_fixture_outputs(skexpert.load(path, trusted=TRUSTED_NAMES), X)
    assert expected_outputs
    for name, expected in expected_outputs.items():
        actual = actual_outputs[name]
        assert actual.shape == expected.shape, name
        assert actual.dtype == expected.dtype, name
        message = f"{name} has changed: see doc/saving.md on migrations."
        assert is_matching_output(actual, expected), message


def test_fixtures_reject_constant_output():
    uninformative = {
        path.stem for path in FIXTURE_PATHS if find_uninformative_outputs(read_fixture(path)[1])
    }
    assert uninformative == UNINFORMATIVE_FIXTURES


def test_fixtures_are_small():
    paths = FIXTURE_DIRECTORY.iterdir()
    assert not [path.name for path in paths if path.stat().st_size > MAX_FILE_BYTES]


def test_comparison_detects_missing_rare_class():
    expected = np.repeat([0, 1], [990, 10])
    assert not is_matching_output(np.zeros_like(expected), expected)
    assert not is_matching_output(expected, np.zeros_like(expected))
    assert is_matching_output(np.repeat([0, 1], [991, 9]), expected)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (np.zeros((1, 10, 10), int), True),
        (np.repeat([0, 1], [99, 1]), True),
        (np.tile([0.2, 0.8], (50, 1)), True),
        (np.repeat([0, 1], [990, 10]), False),
        (np.linspace(0, 1, 100).reshape(50, 2), False),
    ],
)
def test_constant_check_classifies_output(output, expected):
    assert is_matched_by_constant(output) == expected


@pytest.mark.parametrize("estimator", get_test_instances(), ids=lambda item: type(item).__name__)
def test_round_trip_is_exact(estimator, tmp_path):
    model, X = fit_small_model(estimator)
    skexpert.save(model, tmp_path / "model.skx")
    loaded = skexpert.load(tmp_path / "model.skx", trusted=TRUSTED_NAMES)
    assert type(loaded) is type(model)
    assert repr(loaded) == repr(model)
    actual_outputs = compute_outputs(loaded, X)
    for name, expected in compute_outputs(model, X).items():
        assert_array_equal(actual_outputs[name], expected, strict=True)
