"""Fitting a segmenter to scribbles, from scratch or from a previous model's weights."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from .._core.label_scan import load_labels
from .._core.runtime.progress import report_progress
from .._core.typing import Array
from .._core.validation import find_label_values
from ..segmentation import ConvolutionalSegmenter, EquivariantUNet
from ._scene import Scene

#: The value of the pixels that are not painted.
UNLABELED = 0


class TrainingOptions(NamedTuple):
    """The parameters of `ConvolutionalSegmenter` that the panel sets."""

    transformations: Any
    effort: float
    features: Any


def can_warm_start(model: Any, scene: Scene, options: TrainingOptions) -> bool:
    """Return whether ``model``'s network suits scribbles on ``scene``, with ``options``.

    A higher effort does not continue it, because the effort also sets the network's size.
    """
    if not isinstance(getattr(model, "segmenter_", None), EquivariantUNet):
        return False
    image = scene.get_image(0)
    return (
        model.unlabeled == UNLABELED
        and model.effort >= options.effort
        and model.n_spatial_dims_ == len(image.spatial_shape)
        and model.n_channels_in_ == image.n_channels
        and model.channel_names_ == image.channel_names
        and repr(model.transformations) == repr(options.transformations)
        and repr(model.features) == repr(options.features)
    )


def fit_segmenter(
    scene: Scene,
    scribbles: Sequence[Array],
    options: TrainingOptions,
    initial_model: ConvolutionalSegmenter | None = None,
) -> ConvolutionalSegmenter:
    """Return a new model of the samples that have scribbles; ``initial_model`` is not changed.

    The scribbles are copied first, so painting can continue.
    """
    with report_progress("Reading the scribbles", None, 0):
        labels = load_labels(scribbles, UNLABELED)
    sample_classes = [set(find_label_values(sample).tolist()) - {UNLABELED} for sample in labels]
    if len(classes := set().union(*sample_classes)) < 2:
        cause = f"Only label {min(classes)} is painted" if classes else "Nothing is painted yet"
        raise ValueError(f"{cause}. Paint at least two labels: the background needs its own.")
    indices = [index for index, values in enumerate(sample_classes) if values]
    X = [scene.get_image(index) for index in indices]
    y = [labels[index] for index in indices]
    if initial_model is None:
        model = ConvolutionalSegmenter(**options._asdict(), unlabeled=UNLABELED, random_state=0)
        return model.fit(X, y)
    model = deepcopy(initial_model).set_params(effort=options.effort, warm_start=True)
    # Whoever loads the saved model and calls ``fit`` expects it to start from scratch.
    return model.fit(X, y).set_params(warm_start=False)
