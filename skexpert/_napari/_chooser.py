"""The controls that choose the image and the scribbles."""

import math
import operator
from collections.abc import Callable
from typing import Any

from napari.layers import Image, Labels
from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QAbstractItemView,
    QComboBox,
    QFormLayout,
    QHBoxLayout,
    QListWidget,
    QListWidgetItem,
    QPushButton,
    QWidget,
)

from ._controls import make_combo_box
from ._layers import get_level_shapes, is_uncalibrated, list_declared_axes
from ._reader import SERIES_KEY
from ._scene import Scene

#: The possible axes before Y and X, by their number and in order of preference.
_LEADING_AXES = {0: [""], 1: ["Z", "T", "C"], 2: ["TZ", "ZC", "CZ", "TC"], 3: ["TZC", "TCZ"]}
_AXIS_DESCRIPTIONS = {"Z": "sections", "T": "separate images", "C": "channels"}
_TIME_AXIS_DESCRIPTIONS = {**_AXIS_DESCRIPTIONS, "T": "time points"}
#: napari loads the whole section of a layer that can be painted, so by default none is larger.
_MAX_SECTION_PIXELS = 2**26
_LAYER_ID_ROLE = Qt.ItemDataRole.UserRole


class Chooser(QWidget):
    """Tracks a viewer's layers. A selection persists when its layer is renamed or moved.

    Parameters
    ----------
    viewer : napari.Viewer
    is_result : callable
        Returns whether a layer is a result, which is not offered.
    """

    def __init__(self, viewer: Any, is_result: Callable[[Any], bool]) -> None:
        super().__init__()
        self._viewer = viewer
        self._is_result = is_result
        self.images = QListWidget()
        self.axes = make_combo_box()
        self.level = make_combo_box()
        self.scribbles = make_combo_box()
        self.new_button = QPushButton("New")
        self.open_button = QPushButton("Open")
        self._default_indices: dict[QComboBox, int] = {}
        self.images.setDragDropMode(QAbstractItemView.DragDropMode.InternalMove)
        self.images.setFixedHeight(4 * self.fontMetrics().lineSpacing() + 12)
        self.images.setToolTip("Check one image, or its channels. Drag unnamed ones into order.")
        self.axes.setToolTip("What the axes before rows and columns hold")
        self.new_button.setToolTip("Add an empty labels layer that fits the image")
        self.open_button.setToolTip("Add an ImageJ ROI set or QuPath's GeoJSON as scribbles")
        row = QHBoxLayout()
        row.addWidget(self.scribbles, 1)
        row.addWidget(self.new_button)
        row.addWidget(self.open_button)
        self.form = QFormLayout(self)
        self.form.setContentsMargins(0, 0, 0, 0)
        self.form.addRow("Image", self.images)
        self.form.addRow("Sliders", self.axes)
        self.form.addRow("Resolution", self.level)
        self.form.addRow("Scribbles", row)
        self.images.itemChanged.connect(self._on_item_changed)
        for layer in viewer.layers:
            self._add_layer(layer)
        self._update_layout_choices()
        self._align_scribbles()
        viewer.layers.events.inserted.connect(self._on_layer_inserted)
        viewer.layers.events.removed.connect(self._on_layer_removed)

    def get_checked_layers(self) -> list[Any]:
        """Return the image's layers, in the order of its channels."""
        items = [item for item in self._list_items() if item.checkState() == Qt.CheckState.Checked]
        return [self._find_layer(item.data(_LAYER_ID_ROLE)) for item in items]

    def get_scene(self) -> Scene:
        """Return the selected image as it is now."""
        if not (layers := self.get_checked_layers()):
            raise ValueError("Open an image, and check it above.")
        self._update_layout_choices()
        if not self.axes.count():
            raise ValueError(f"'{layers[0].name}' has too many axes: {layers[0].ndim}.")
        return Scene(layers, self.axes.currentData(), self.level.currentIndex())

    def get_scribbles_layer(self) -> Any:
        """Return the selected labels layer, or None."""
        return self._find_layer(self.scribbles.currentData())

    def add_scribbles_layer(self, scene: Scene, labels: Any, name: str = "scribbles") -> None:
        """Add and select a layer of ``labels`` on ``scene``, ready to paint."""
        layer = self._viewer.add_labels(labels, name=name, opacity=1, **scene.transform_options)
        layer.brush_size = 3
        layer.mode = "paint"
        self.scribbles.setCurrentIndex(self.scribbles.findData(_get_layer_id(layer)))

    def _list_items(self) -> list[QListWidgetItem]:
        return [self.images.item(i) for i in range(self.images.count())]

    def _find_layer(self, layer_id: str | None) -> Any:
        return next(
            (layer for layer in self._viewer.layers if _get_layer_id(layer) == layer_id), None
        )

    def _on_item_changed(self, item: QListWidgetItem) -> None:
        layer = self._find_layer(item.data(_LAYER_ID_ROLE))
        if layer is not None and SERIES_KEY in layer.metadata:  # Series cover each other.
            layer.visible = item.checkState() == Qt.CheckState.Checked
        self._update_layout_choices()

    def _on_layer_inserted(self, event: Any) -> None:
        self._add_layer(event.value)
        self._update_layout_choices()
        self._align_scribbles()

    def _align_scribbles(self) -> None:
        """Align uncalibrated labels layers that have the image's shape with the image."""
        try:
            scene = self.get_scene()
        except ValueError:  # Train reports the error.
            return
        for layer in self._viewer.layers:
            has_same_shape = isinstance(layer, Labels) and get_level_shapes(layer) == [scene.shape]
            if has_same_shape and not self._is_result(layer) and is_uncalibrated(layer):
                scene.align_layer(layer)

    def _add_layer(self, layer: Any) -> None:
        if self._is_result(layer) or not isinstance(layer, Image | Labels):
            return
        layer.events.name.connect(self._on_layer_renamed)
        layer.events.data.connect(self._update_layout_choices)
        layer.events.axis_labels.connect(self._update_layout_choices)
        if isinstance(layer, Labels):
            selected_layer = self.get_scribbles_layer()
            self.scribbles.addItem(layer.name, _get_layer_id(layer))
            if selected_layer is None or (layer.editable and not selected_layer.editable):
                self.scribbles.setCurrentIndex(self.scribbles.count() - 1)
            return
        checked_layers = self.get_checked_layers()
        # napari blends a file's later channels additively.
        is_checked = not checked_layers or (
            layer.blending == "additive"
            and get_level_shapes(layer) == get_level_shapes(checked_layers[0])
            and layer.source.path == checked_layers[0].source.path
            and layer.metadata.get(SERIES_KEY) == checked_layers[0].metadata.get(SERIES_KEY)
        )
        item = QListWidgetItem(layer.name)
        item.setData(_LAYER_ID_ROLE, _get_layer_id(layer))
        item.setCheckState(Qt.CheckState.Checked if is_checked else Qt.CheckState.Unchecked)
        self.images.addItem(item)

    def _on_layer_removed(self, event: Any) -> None:
        layer_id = _get_layer_id(event.value)
        self.scribbles.removeItem(self.scribbles.findData(layer_id))
        for item in self._list_items():
            if item.data(_LAYER_ID_ROLE) == layer_id:
                self.images.takeItem(self.images.row(item))
        self._update_layout_choices()

    def _on_layer_renamed(self, event: Any) -> None:
        layer_id = _get_layer_id(event.source)
        name = event.source.name
        self.scribbles.setItemText(self.scribbles.findData(layer_id), name)
        for item in self._list_items():
            if item.data(_LAYER_ID_ROLE) == layer_id:
                item.setText(name)

    def _update_layout_choices(self, *_: Any) -> None:
        """List the axis orders and levels that suit the first checked layer."""
        first = next(iter(self.get_checked_layers()), None)
        shapes = get_level_shapes(first) if first else [(0, 0)]
        orders = _LEADING_AXES.get(len(shapes[0]) - 2, [])
        orders = [order for order in orders if not (first and first.rgb and "C" in order)]
        declared_axes = list_declared_axes(first) if first else [None]
        descriptions = _TIME_AXIS_DESCRIPTIONS if declared_axes[0] == "T" else _AXIS_DESCRIPTIONS
        axes = {", ".join(map(descriptions.__getitem__, order)): f"{order}YX" for order in orders}
        match_counts = [
            sum(map(operator.eq, order, declared_axes, strict=False)) for order in orders
        ]
        small_levels = (
            i for i, shape in enumerate(shapes) if math.prod(shape[-2:]) <= _MAX_SECTION_PIXELS
        )
        levels = {f"{i}: {' x '.join(map(str, shape))}": i for i, shape in enumerate(shapes)}
        self._set_choices(self.axes, axes, match_counts.index(max(match_counts)) if orders else 0)
        self._set_choices(self.level, levels, next(small_levels, len(shapes) - 1))

    def _set_choices(self, combo: QComboBox, choices: dict[str, Any], default: int) -> None:
        """Set the items of ``combo``. Its selection is kept if they and ``default`` stay."""
        texts = [combo.itemText(i) for i in range(combo.count())]
        if list(choices) != texts or default != self._default_indices.get(combo):
            self._default_indices[combo] = default
            combo.clear()
            for text, value in choices.items():
                combo.addItem(text, value)
            combo.setCurrentIndex(default)
        self.form.setRowVisible(combo, len(choices) > 1)


def _get_layer_id(layer: Any) -> str:
    return str(layer.unique_id)
