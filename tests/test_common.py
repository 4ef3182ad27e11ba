"""Every public estimator gets the checks that apply to it."""

import inspect
import re

import pytest
from sklearn.base import is_classifier
from sklearn.utils import get_tags
from support.discovery import get_public_classes, get_test_instances

from skexpert.estimator_checks import parametrize_with_checks
from skexpert.estimator_checks._traits import get_traits


def get_class_name(cls):
    return cls.__name__


@parametrize_with_checks(get_test_instances())
def test_estimator_passes_common_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("cls", get_public_classes(), ids=get_class_name)
def test_public_estimator_has_test_instance(cls):
    assert cls in map(type, get_test_instances()), (
        f"Add a small {cls.__name__} to tests/instances/."
    )


@pytest.mark.parametrize("cls", get_public_classes(), ids=get_class_name)
def test_docstring_describes_every_parameter(cls):
    described = re.findall(r"^(\w+(?:, \w+)*)(?: :|$)", inspect.getdoc(cls), re.MULTILINE)
    assert set(inspect.signature(cls).parameters) <= set(", ".join(described).split(", "))


def test_sample_classifiers_receive_tabular_checks():
    for estimator in get_test_instances():
        if is_classifier(estimator) and not get_traits(estimator).classifier:
            tags = get_tags(estimator)
            assert tags.input_tags.two_d_array
            assert not (tags._skip_test)
            assert not (tags.no_validation)
            assert not (tags.non_deterministic)
