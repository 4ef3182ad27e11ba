"""Parameters and options that several estimators or commands share are consistent."""

import argparse
import inspect
from collections import defaultdict

import numpy as np
import pytest
from saved_models import compute_outputs, fit_small_model
from sklearn.base import clone
from support.discovery import get_public_classes, get_test_instances

from skexpert import Image, PixelFeatures, PriorFeedbackTuner
from skexpert._core.runtime.context import use_sample_names
from skexpert.cli._parser import build_parser

#: These parameters are keyword-only, with these defaults.
SHARED_DEFAULTS = {
    "channel_axis": None,
    "class_prior": "auto",
    "class_weight": None,
    "effort": 1,
    "normalize": "robust",
    "patch_shape": None,
    "spacing": None,
    "unlabeled": -1,
    "n_jobs": None,
    "random_state": None,
    "verbose": 0,
}
#: Other libraries' names for those.
SYNONYMS = {"seed", "rng", "n_threads", "threads", "progress", "ignore_index", "multichannel"}
INVALID_VALUES = {
    "channel_axis": 0,
    "effort": 0,
    "n_jobs": 0,
    "normalize": (1, 0),
    "spacing": -1,
    "unlabeled": 0.5,
    "verbose": -1,
}
ESTIMATORS = list(
    {type(e): e for e in reversed(get_test_instances()) if hasattr(e, "fit")}.values()
)


def get_name(value):
    return getattr(value, "__name__", type(value).__name__)


@pytest.mark.parametrize(
    "cls", [c for c in get_public_classes() if hasattr(c, "fit")], ids=get_name
)
def test_shared_parameters_have_consistent_names_order_and_defaults(cls):
    parameters = inspect.signature(cls).parameters
    assert not SYNONYMS & set(parameters)
    for name in SHARED_DEFAULTS.keys() & parameters:
        assert parameters[name].kind == inspect.Parameter.KEYWORD_ONLY
        is_learned = name == "normalize" and getattr(cls, "_learns_normalization", False)
        assert parameters[name].default == ("auto" if is_learned else SHARED_DEFAULTS[name])
    trailing_names = ["n_jobs"] * (cls is not PriorFeedbackTuner)
    trailing_names += ["random_state"] * ("random_state" in parameters) + ["verbose"]
    assert list(parameters)[-len(trailing_names) :] == trailing_names


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=get_name)
def test_invalid_shared_parameters_are_rejected_by_name(estimator):
    for name in INVALID_VALUES.keys() & estimator.get_params(deep=False):
        with pytest.raises(ValueError, match=name):
            fit_small_model(clone(estimator).set_params(**{name: INVALID_VALUES[name]}))


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=get_name)
def test_progress_goes_to_stderr_only_if_verbose(estimator, capsys):
    model, X = fit_small_model(clone(estimator).set_params(verbose=1))
    compute_outputs(model, X)
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert not printed.out
    compute_outputs(model.set_params(verbose=0), X)
    assert capsys.readouterr() == ("", "")


def test_errors_and_warnings_name_sample_or_file():
    dask = pytest.importorskip("dask.array")
    image = Image(np.random.default_rng(0).random((8, 8)), 1, "um")
    features = PixelFeatures("sobel", 1).fit([image])
    with pytest.raises(ValueError, match=r"X\[1\]'s spacing is 1 x 1 m,"):
        features.transform([image, image.replace(unit="m")])
    with pytest.raises(ValueError, match=r"X\[2\] contains NaN"):
        features.transform([image, image, dask.full((8, 8), np.nan)])
    for name in ("a.tif", "b.tif"):
        with pytest.warns(UserWarning, match=f"^{name}'s spacing"), use_sample_names([name]):
            features.transform([image.replace(spacing=2, unit=None)])


def test_command_options_are_consistent():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    meanings = defaultdict(set)
    for parser in commands.choices.values():
        options = {name: action for action in parser._actions for name in action.option_strings}
        assert {"--threads", "--quiet"} <= set(options)
        assert ("--output" in options) == ("--overwrite" in options)
        assert ("--memory" in options) == ("--scheduler" in options)
        assert ("--spacing" in options) == ("--unit" in options) == ("--axes" in options)
        for name, action in options.items():
            assert action.help
            assert "_" not in name
            # For score, scribbles are one kind of labels.
            meanings[name].add((action.dest.replace("scribbles", "labels"), action.nargs))
    assert not {name: variants for name, variants in meanings.items() if len(variants) > 1}
