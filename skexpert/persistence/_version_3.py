"""The migration from format 3: renamed attributes, channel names and learned normalization."""

from collections.abc import Callable
from typing import Any

from numpy.lib.recfunctions import rename_fields

type State = dict[str, Any]

#: The estimators with an ``intensity_reference_``. None keeps the results of "robust".
_NORMALIZING_CLASSES = (
    "AutoContextSegmenter",
    "ConvolutionalSegmenter",
    "EquivariantUNet",
    "NeighborSectionFeatures",
    "PixelFeatures",
)


def migrate_state(class_name: str, state: State) -> None:
    """Edit the fitted attributes of a ``class_name`` from format 3 into format 4, in place."""
    if "n_spatial_dims_" in state:
        state["channel_names_"] = None
        if class_name in _NORMALIZING_CLASSES:
            state["intensity_reference_"] = None
    is_fitted = any(name.endswith("_") for name in state)
    if is_fitted and class_name in _MIGRATION_BY_CLASS:
        _MIGRATION_BY_CLASS[class_name](state)


def _rename_keys(mapping: State, **new_names: str) -> None:
    for old_name, new_name in new_names.items():
        mapping[new_name] = mapping.pop(old_name)


def _add_feature_references(state: State) -> None:
    state["feature_references_"] = [None] * max(len(state["features_"]), 1)


def _migrate_unet(state: State) -> None:
    _rename_keys(state, tone_="input_scaling_", views_="slicing_scheme_")
    state["intensity_classes_"] = None


def _migrate_tissue_forest(state: State) -> None:
    _rename_keys(state, tissues_="tissue_indices_", outside_="background_index_")
    _rename_keys(state["channels_"], centres="centers")
    field_names = {"own_channel": "center_channel", "own_sides": "center_size", "sides": "size"}
    for forest in state["forests_"]:
        forest["features"] = rename_fields(forest["features"], field_names)


def _migrate_ranker(state: State) -> None:
    if state.get("labels_are_ranks_"):
        # A model fitted on text keeps the alphabetical ranks that it has in orderings_.
        labels = state["classes_"].tolist()
        state["labels_are_ranks_"] = not any(isinstance(label, str | bytes) for label in labels)


def _migrate_constellation(state: State) -> None:
    _rename_keys(state["clutter_"], centre="center")


def _migrate_organ_detector(state: State) -> None:
    search = state["search_"]
    _rename_keys(search, trust="refinement_weight")
    if presence := search.get("presence"):
        _rename_keys(
            presence, usual="median_correlations", powers="correlation_exponents", least="min_match"
        )
        # These models have no orthant network, so their match stays the correlation alone.
        presence.update(median_orthant_accuracy=None, median_uncertainty=None)


_MIGRATION_BY_CLASS: dict[str, Callable[[State], None]] = {
    "ConstellationClassifier": _migrate_constellation,
    "EquivariantUNet": _migrate_unet,
    "MarginalSpaceDetector": _migrate_organ_detector,
    "NeighborSectionFeatures": _add_feature_references,
    "PixelClassifier": _add_feature_references,
    "RelativeAttributeRanker": _migrate_ranker,
    "TissueForestSegmenter": _migrate_tissue_forest,
}
