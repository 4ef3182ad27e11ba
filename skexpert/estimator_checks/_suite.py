"""Selection and execution of the checks that apply to an estimator."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from unittest import SkipTest

from sklearn import config_context
from sklearn.utils import estimator_checks as upstream
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from . import _conventions, _errors, _independence, _instances, _labels, _laziness, _outputs
from ._traits import get_traits

type Check = Callable[[Any], None]

_DATA_FREE_CHECKS = (
    upstream.check_estimator_cloneable,
    upstream.check_estimator_tags_renamed,
    upstream.check_valid_tag_types,
    upstream.check_estimator_repr,
    upstream.check_no_attributes_set_in_init,
    upstream.check_do_not_raise_errors_in_init_or_set_params,
    upstream.check_mixin_order,
    upstream.check_parameters_default_constructible,
    upstream.check_get_params_invariance,
    upstream.check_set_params,
)
_COMMON_IMAGE_CHECKS = (
    _conventions.check_fit_conventions,
    _conventions.check_unfitted,
    _conventions.check_methods_keep_state,
    _conventions.check_fit_idempotent,
    _conventions.check_pickle,
    _conventions.check_pipeline,
    _conventions.check_read_only_input,
    _independence.check_batch_independence,
    _independence.check_tile_independence,
    _independence.check_thread_independence,
    _independence.check_dtype_independence,
    _independence.check_layout_independence,
    _independence.check_container_independence,
    _errors.check_bare_image_error,
    _errors.check_non_finite_error,
    _errors.check_no_images_error,
    _errors.check_layout_errors,
    _errors.check_parameter_errors,
)


def _iter_image_checks(estimator: Any) -> Iterator[Callable[..., None]]:
    """Yield the checks on image data that apply to the traits and parameters of ``estimator``."""
    traits = get_traits(estimator)
    params = estimator.get_params(deep=False)
    yield from _COMMON_IMAGE_CHECKS
    if traits.output_kind != "table":
        yield _conventions.check_not_tabular
    if traits.output_kind not in ("table", "poses"):
        yield from (_outputs.check_output_containers, _outputs.check_calibration_kept)
    for n_dims, channels in itertools.product(traits.spatial_dims, traits.channels):
        check = _labels.check_classifier if traits.classifier else _outputs.check_output_shapes
        yield partial(check, n_dims=n_dims, channels=channels)
    if traits.streams is not None:
        yield _laziness.check_lazy_independence
    if traits.streams and traits.output_kind != "table":
        yield _laziness.check_stays_lazy
    if "spacing" in params:
        yield _outputs.check_spacing_parameter
    returns_features = traits.transformer and traits.output_kind == "features"
    if params.get("normalize") in ("auto", "robust") and (
        returns_features or traits.segmenter or traits.predicts_instances or traits.classifier
    ):
        yield _independence.check_intensity_scale_independence
    if traits.transformer:
        yield _conventions.check_fit_transform
    if returns_features:
        yield _outputs.check_feature_images
    if traits.classifier:
        yield _labels.check_classifier_label_errors
    elif traits.supervised:
        yield _labels.check_label_errors
    if traits.predicts_instances:
        yield from (_instances.check_object_ids, _instances.check_id_independence)
    if traits.segmenter:
        yield _outputs.check_segmenter_classes
        yield from (_labels.check_mask_labels, _labels.check_unlabeled, _labels.check_score)
        if has_fit_parameter(estimator, "sample_weight"):
            yield _labels.check_sample_weight


def estimator_checks_generator(estimator: Any) -> Iterator[tuple[Any, Check]]:
    """Yield ``(estimator, check)`` for each check that applies to an estimator.

    An estimator that takes tables gets all of scikit-learn's checks. One whose tag
    ``input_tags.two_d_array`` is false takes images, and gets those of scikit-learn's checks that
    use no data, an image equivalent of the others, and the data rules. An object without ``fit``,
    such as a transformation, gets those that use no data.

    Parameters
    ----------
    estimator : estimator instance
        It is fitted about 40 times on small images, so choose parameters that make it fast.

    Yields
    ------
    estimator : estimator instance
        The instance to check.
    check : callable
        ``check(estimator)`` raises if the check fails.

    Notes
    -----
    An image estimator can declare these, as class attributes or properties:

    ``_spatial_dims``, default ``(2, 3)``
        The numbers of spatial axes that it takes.
    ``_input_kind``, default ``"intensities"``
        Or ``"probabilities"``, for maps from 0 to 1 without channels.
    ``_output_kind``, default ``"features"``
        What ``transform`` returns: per-pixel features, any ``"image"`` on the input's grid, one
        ``"resampled"`` onto another grid of the same extent, or a ``"table"``, one row per sample.
        A supervised estimator that returns a table is a classifier, with one label per sample.
        Or ``"poses"``, if ``predict`` gives a `~skexpert.detection.Pose` per sample.
    ``_one_object``, default False
        True if its labels must outline one object per sample.
    ``_predicts_instances``, default False
        True if its labels and predictions hold one id per object, and 0 for the background.
    ``_multi_class``, default True
        False if it rejects more than two classes.
    ``_decides_per_pixel``, default True
        False if ``predict`` is more than an argmax of weighted probabilities.
    ``_tile_tolerance``, default 1e-5
        The tolerated dependence of results on ``working_memory``, relative to their largest value.
    ``_streams``, by default absent
        If present, Dask, Zarr and h5py samples must give the results that they give in memory. If
        true, those must be Dask arrays, and little may be read until they are computed.
    ``_block_tolerance``, default 0
        A larger ``_tile_tolerance`` for such samples.
    """
    if isinstance(estimator, type):
        raise TypeError(f"Pass an instance, {estimator.__name__}(...), rather than the class.")
    checks: Iterable[Callable[..., None]] = _DATA_FREE_CHECKS
    if hasattr(estimator, "fit"):
        if get_tags(estimator).input_tags.two_d_array:
            yield from upstream.estimator_checks_generator(estimator)
            return
        checks = (*_DATA_FREE_CHECKS, *_iter_image_checks(estimator))
    for check in checks:
        yield estimator, partial(check, type(estimator).__name__)


def check_estimator(
    estimator: Any, *, expected_failed_checks: Mapping[str, str] | None = None
) -> None:
    """Run every check that applies to an estimator, and report all that fail.

    Parameters
    ----------
    estimator : estimator instance
        See `estimator_checks_generator` for which checks it gets.
    expected_failed_checks : dict, optional
        The checks to skip, as ``{check's name: reason}``.

    Raises
    ------
    AssertionError
        If any check fails. It lists the failures, and its cause holds their tracebacks.
    """
    failures: list[tuple[str, Exception]] = []
    for instance, check in estimator_checks_generator(estimator):
        if _get_check_name(check) in (expected_failed_checks or {}):
            continue
        try:
            check(instance)
        except SkipTest:
            continue
        except Exception as error:
            failures.append((_format_check(check), error))
    if failures:
        lines = [f"{label}: {' '.join(str(error).split())[:300]}" for label, error in failures]
        raise AssertionError(
            "\n- ".join([f"{type(estimator).__name__} fails {len(lines)} check(s):", *lines])
        ) from ExceptionGroup("The failures", [error for _, error in failures])


def parametrize_with_checks(
    estimators: Iterable[Any],
    *,
    expected_failed_checks: Callable[[Any], Mapping[str, str]] | None = None,
) -> Any:
    """Return a pytest decorator that parametrizes a test over ``estimator`` and ``check``.

    Parameters
    ----------
    estimators : list of estimator instances
        See `estimator_checks_generator` for which checks each gets.
    expected_failed_checks : callable, optional
        Maps an estimator to ``{check's name: reason}``; those checks are marked ``xfail``.

    Returns
    -------
    pytest.MarkDecorator
        The ``pytest.mark.parametrize`` decorator.

    Examples
    --------
    >>> @parametrize_with_checks([MySegmenter()])  # doctest: +SKIP
    ... def test_conventions(estimator, check):
    ...     check(estimator)
    """
    import pytest

    cases = []
    for estimator in estimators:
        failure_reasons = expected_failed_checks(estimator) if expected_failed_checks else {}
        with config_context(print_changed_only=True):
            estimator_id = "".join(repr(estimator).split())
        # A function's address would give each pytest-xdist worker other test names.
        estimator_id = re.sub("at0x[0-9a-fA-F]+", "", estimator_id)
        for instance, check in estimator_checks_generator(estimator):
            reason = failure_reasons.get(_get_check_name(check))
            marks = [pytest.mark.xfail(reason=reason)] if reason else []
            cases.append(
                pytest.param(
                    instance, check, id=f"{estimator_id}-{_format_check(check)}", marks=marks
                )
            )
    return pytest.mark.parametrize(("estimator", "check"), cases)


def _get_check_name(check: Any) -> str:
    """Return the name of the function inside any nesting of ``partial``."""
    return _get_check_name(check.func) if isinstance(check, partial) else check.__name__


def _format_check(check: Any) -> str:
    """Return the name of ``check`` with its keyword arguments, as in test ids."""
    options = ",".join(f"{key}={value}" for key, value in getattr(check, "keywords", {}).items())
    return f"{_get_check_name(check)}({options})" if options else _get_check_name(check)
