"""Write tiny saved models and their expected outputs, which every later release must reproduce.

After adding an estimator to tests/instances, run ``python tests/saved_models.py [CLASS ...]``.
It writes the missing files to tests/saved, and never replaces one.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from saved_model_cases import CASES
from sklearn.base import clone
from sklearn.utils import get_tags
from support.discovery import get_test_instances

import skexpert
from skexpert._core.composition import iter_estimators
from skexpert._core.files import open_atomic_path
from skexpert.estimator_checks._fixture import EstimatorFixture
from skexpert.estimator_checks._traits import set_nested_param
from skexpert.persistence._migrations import FORMAT_VERSION
from skexpert.persistence._names import get_public_class_name

FIXTURE_DIRECTORY = Path(__file__).parent / "saved"
OUTPUT_METHODS = ("predict", "predict_proba", "decision_function", "transform", "apply")
#: The columns of ``measure``'s table that are recorded, as "measure.COLUMN".
MEASURE_COLUMNS = ("z", "y", "x", "volume", "match", "found")
# Another CPU rounds differently, which can move a few pixels across a threshold.
MIN_MATCHING_FRACTION = 0.98
MAX_CLASS_ERROR_FRACTION = 0.1
RELATIVE_TOLERANCE = 1e-3


def find_current_fixtures(estimator_class):
    """Return the paths of a class's model files in the current format."""
    return sorted(FIXTURE_DIRECTORY.glob(f"{estimator_class.__name__}-v{FORMAT_VERSION}-*.skx"))


def read_fixture(model_path):
    """Return the input array recorded beside ``model_path``, and the expected outputs by name."""
    with np.load(model_path.with_suffix(".npz")) as archive:
        expected_outputs = dict(archive)
    return expected_outputs.pop("X"), expected_outputs


def compute_outputs(model, X):
    """Return the result of each of ``OUTPUT_METHODS`` that ``model`` has, by method name."""
    methods = [name for name in OUTPUT_METHODS if hasattr(model, name)]
    return {name: np.asarray(getattr(model, name)(X)) for name in methods}


def compute_fixture_outputs(model, X):
    """Return the methods' results and, if ``model`` has ``measure``, its ``MEASURE_COLUMNS``."""
    results = compute_outputs(model, X)
    if hasattr(model, "measure"):
        table = model.measure(X)
        for column in table.columns.intersection(MEASURE_COLUMNS):
            results[f"measure.{column}"] = table[column].to_numpy()
    return results


def is_matching_output(actual, expected):
    """Return whether 98% of the values agree and, for labels, 90% of each class or all but one."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if expected.dtype.kind == "f":
        absolute_tolerance = RELATIVE_TOLERANCE * np.nanstd(expected)
        is_close = np.isclose(
            actual, expected, RELATIVE_TOLERANCE, absolute_tolerance, equal_nan=True
        )
        return is_close.mean() >= MIN_MATCHING_FRACTION
    is_equal = actual == expected
    for label in np.union1d(actual, expected):
        in_class = (actual == label) | (expected == label)
        error_count = np.sum(in_class & ~is_equal)
        if error_count > max(1, MAX_CLASS_ERROR_FRACTION * in_class.sum()):
            return False
    return is_equal.mean() >= MIN_MATCHING_FRACTION


def is_matched_by_constant(expected):
    """Return whether one value, or one float vector on the last axis, matches ``expected``."""
    if np.all(expected != expected):  # Empty, or all NaN.
        return True
    if expected.dtype.kind == "f":
        rows = expected.reshape(-1, expected.shape[-1] if expected.ndim > 1 else 1)
        constants = [np.nanmedian(rows, axis=0)]
    else:
        constants = np.unique(expected)
    return any(
        is_matching_output(np.full_like(expected, constant), expected) for constant in constants
    )


def find_uninformative_outputs(expected_outputs):
    """Return the names of the outputs that a constant would match."""
    return [name for name, values in expected_outputs.items() if is_matched_by_constant(values)]


def fit_small_model(estimator):
    """Return a fitted clone of ``estimator``, and a small input array for it."""
    if not hasattr(estimator, "fit"):
        return estimator, np.random.default_rng(0).random((1, 9, 9), np.float32)
    input_tags = get_tags(estimator).input_tags
    if not input_tags.two_d_array:
        fixture = EstimatorFixture(estimator)
        if fixture.traits.classifier:
            return fixture.fit(), fixture.X[1][np.newaxis]
        corner = (slice(3), slice(10), slice(12))[-fixture.n_dims :]
        return fixture.fit(), fixture.X[0][corner][np.newaxis]
    model = clone(estimator)
    set_nested_param(model, "random_state", 0)
    sample_shape = getattr(model, "patch_shape", None) or (7, 7)
    if not input_tags.three_d_array:
        sample_shape = (np.prod(sample_shape),)
    elif getattr(model, "channel_axis", None):
        sample_shape = (*sample_shape, 3)
    y = np.arange(60) % 3
    noise = np.random.default_rng(0).normal(size=(len(y), *sample_shape))
    X = (noise.T + y).T.astype(np.float32)
    return model.fit(X, y), X[:12]


def has_only_skexpert_estimators(estimator):
    """Return whether a model file of ``estimator`` is independent of other libraries' state."""
    return all(get_public_class_name(type(part)) for part in iter_estimators(estimator))


def read_library_versions(model_path):
    """Return the versions of the third-party libraries that a model file depends on."""
    with ZipFile(model_path) as archive:
        return json.loads(archive.read("model.json"))["libraries"]


def collect_cases(estimator_name):
    """Return a class's functions that give a model and its input, by case name.

    The entries of tests/instances are numbered. Those that contain a third-party estimator are
    omitted, unless the class has no others.
    """
    estimators = [item for item in get_test_instances() if type(item).__name__ == estimator_name]
    estimators = list(filter(has_only_skexpert_estimators, estimators)) or estimators
    cases = {str(index): partial(fit_small_model, item) for index, item in enumerate(estimators)}
    return cases | CASES.get(estimator_name, {})


def write_fixture(model, X, model_path):
    """Write ``model``, and ``X`` with its outputs beside it, unless a constant matches one."""
    expected_outputs = compute_fixture_outputs(model, X)
    if uninformative := find_uninformative_outputs(expected_outputs):
        print(f"Skipped {model_path.name}: a constant matches {', '.join(uninformative)}")
        return
    with open_atomic_path(model_path.with_suffix(".npz")) as temporary_path:
        np.savez_compressed(temporary_path, X=X, **expected_outputs)
        skexpert.save(model, model_path)
    versions = read_library_versions(model_path)
    print(f"Wrote {model_path.name}" + (f", which depends on {versions}" if versions else ""))


def main():
    """Write the missing fixtures of the classes named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*", help="class names; by default, all")
    parser.add_argument("--output-directory", type=Path, default=FIXTURE_DIRECTORY)
    arguments = parser.parse_args()
    known_names = sorted({type(estimator).__name__ for estimator in get_test_instances()})
    if unknown_names := set(arguments.classes) - set(known_names):
        parser.error(f"tests/instances has no {', '.join(sorted(unknown_names))}")
    arguments.output_directory.mkdir(exist_ok=True)
    incomplete_names = []
    for estimator_name in arguments.classes or known_names:
        paths = []
        for case_name, fit_case in collect_cases(estimator_name).items():
            file_name = f"{estimator_name}-v{FORMAT_VERSION}-{case_name}.skx"
            paths.append(arguments.output_directory / file_name)
            if not paths[-1].exists():
                write_fixture(*fit_case(), paths[-1])
        if not any(path.exists() for path in paths):
            incomplete_names.append(estimator_name)
    if incomplete_names:
        raise SystemExit(
            f"No informative fixture for {', '.join(incomplete_names)}. "
            "Add a case whose outputs vary to tests/saved_model_cases.py."
        )


if __name__ == "__main__":
    main()
