"""The migration from format 4: new parameters and attributes, set to keep the earlier results."""

from typing import Any

import numpy as np

_GREEDY_GROWTH = {"growth": "greedy", "penalty": "smoothness", "refine": 0, "routing": "hard"}
#: The parameters whose defaults would make ``fit`` do something else than it did in format 4.
_PARAMS_BY_CLASS: dict[str, dict[str, Any]] = {
    "ConvolutionalDecisionTreeClassifier": _GREEDY_GROWTH,
    "TIConvolutionalJungle": _GREEDY_GROWTH,
    "TissueForestSegmenter": {"postprocess": False},
}


def migrate_estimator(class_name: str, params: dict[str, Any], state: dict[str, Any]) -> None:
    """Edit a ``class_name``'s parameters and fitted attributes into format 5, in place."""
    params.update(_PARAMS_BY_CLASS.get(class_name, {}))
    if "classes_" not in state:
        return
    match class_name:
        case "ConvolutionalSegmenter":
            state.update(features_=[], feature_head_=None)
        case "EquivariantUNet":
            state.update(
                networks_=[state.pop("layers_")],
                has_exterior_=None,
                replicates_edges_=False,
                smooths_scores_=False,
                normalize_=params["normalize"],
            )
        case "RelativeZeroShotClassifier":
            class_offsets = np.zeros(len(state["classes_"]))
            state.update(likelihood_weight_=1.0, class_offsets_=class_offsets, kernel_ridge_=None)
        case "TissueForestSegmenter":
            state["postprocessor_"] = None
