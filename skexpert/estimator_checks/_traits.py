"""The capabilities that an image estimator declares through optional attributes and parameters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import get_tags

from .._core.composition import iter_estimators


@dataclass(frozen=True)
class EstimatorTraits:
    """The inputs and outputs of an estimator. A meta-estimator has the limits of its components."""

    supervised: bool
    segmenter: bool
    #: Whether its labels and predictions are object ids, not classes.
    predicts_instances: bool
    transformer: bool
    #: Whether it takes one label per sample.
    classifier: bool
    spatial_dims: tuple[int, ...]
    #: The channel counts to try, the default first; None means no channel axis.
    channels: tuple[int | None, ...]
    takes_probabilities: bool
    output_kind: str
    one_object: bool
    multi_class: bool
    decides_per_pixel: bool
    tile_tolerance: float
    block_tolerance: float
    #: Whether lazy samples stay lazy; None if it declares no support for them.
    streams: bool | None
    spacing: Any
    unlabeled: Any


def get_traits(estimator: Any) -> EstimatorTraits:
    """Collect the traits of ``estimator`` and of the estimators among its parameters."""
    components = list(iter_estimators(estimator, include_fitted=False))

    def get_declared(name: str, default: Any) -> list[Any]:
        return [getattr(component, name, default) for component in components]

    spacing: Any = next(
        (value for value in get_declared("spacing", None) if value is not None), None
    )
    spatial_dims = {2, 3}.intersection(*get_declared("_spatial_dims", (2, 3)))
    if np.ndim(spacing):
        spatial_dims &= {np.size(spacing)}
    supervised = get_tags(estimator).target_tags.required
    takes_probabilities = getattr(estimator, "_input_kind", "intensities") == "probabilities"
    output_kind = getattr(estimator, "_output_kind", "features")
    channels: tuple[int | None, ...] = (None,)
    predicts_instances = any(get_declared("_predicts_instances", False))
    classifier = supervised and output_kind == "table"
    if -1 in get_declared("channel_axis", None):
        channels = (3,)
    elif not takes_probabilities and (supervised or hasattr(estimator, "channel_axis")):
        channels = (None, 3)
    return EstimatorTraits(
        supervised=supervised,
        segmenter=supervised
        and hasattr(estimator, "predict")
        and output_kind not in ("table", "poses")
        and not predicts_instances,
        predicts_instances=predicts_instances,
        transformer=hasattr(estimator, "transform"),
        classifier=classifier,
        spatial_dims=tuple(sorted(spatial_dims)),
        channels=channels,
        takes_probabilities=takes_probabilities,
        output_kind=output_kind,
        one_object=any(get_declared("_one_object", False)),
        multi_class=all(get_declared("_multi_class", True)),
        decides_per_pixel=getattr(estimator, "_decides_per_pixel", True),
        tile_tolerance=max(get_declared("_tile_tolerance", 1e-5)),
        block_tolerance=max(
            get_declared("_tile_tolerance", 1e-5) + get_declared("_block_tolerance", 0)
        ),
        streams=all(get_declared("_streams", True)) if hasattr(estimator, "_streams") else None,
        spacing=spacing,
        unlabeled=next(
            (component.unlabeled for component in components if hasattr(component, "unlabeled")), -1
        ),
    )


def set_nested_param(estimator: Any, name: str, value: Any) -> bool:
    """Set the parameter ``name`` in every nested estimator; return whether any has it."""
    owners = [
        component
        for component in iter_estimators(estimator, include_fitted=False)
        if name in component.get_params(deep=False)
    ]
    for component in owners:
        component.set_params(**{name: value})
    return bool(owners)
