"""The tab that finds objects, and links their table to their layer."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd
from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import (
    QAbstractItemView,
    QAbstractSpinBox,
    QCheckBox,
    QDoubleSpinBox,
    QFormLayout,
    QTableView,
    QVBoxLayout,
    QWidget,
)

from ..io import write_table
from ._controller import Controller
from ._controls import add_button_row, make_combo_box, open_file_dialog
from ._navigation import go_to_region, highlight_region
from ._objects import ObjectOptions, Objects
from ._overlays import Overlays
from ._scene import Scene
from ._status import JobRunner, StatusPanel
from ._table_model import TableModel

#: The panel is narrow, so it shows the columns that start with these names first.
_LEADING_COLUMNS = ("series", "time", "image", "label", "area", "intensity_mean")
_MAX_MIN_SIZE = 1e15
_MIN_SIZE_DECIMAL_COUNT = 9
#: A press that moves farther, in screen pixels, pans the view instead of selecting an object.
_MAX_CLICK_DISTANCE = 3
#: The number of rows, besides the visible ones, that determine a column's width.
_WIDTH_SAMPLE_ROW_COUNT = 0
#: The height of a row beyond its text, in screen pixels.
_ROW_PADDING = 8
_SUPERSCRIPTS = {2: "²", 3: "³"}


class _SizeSpinBox(QDoubleSpinBox):
    """Omits trailing zeros, since a size may be anywhere from 1e-6 mm² to 1e9 nm³."""

    @override
    def textFromValue(self, value: float) -> str:
        text = np.format_float_positional(value, self.decimals(), trim="-")
        return text.replace(".", self.locale().decimalPoint())


class ObjectsPanel(QWidget):
    """Shows the controller's objects. ``objects_shown`` is emitted when there are new ones."""

    objects_shown = Signal()

    def __init__(
        self, viewer: Any, controller: Controller, overlays: Overlays, status: StatusPanel
    ) -> None:
        super().__init__()
        self._viewer = viewer
        self._controller = controller
        self._overlays = overlays
        self._status = status
        self._objects: Objects | None = None
        self._is_selecting_clicked_object = False
        self._chosen_class: int | None = None
        self.jobs = JobRunner(status)
        self._build_controls()
        status.changed.connect(self._update_controls)

    def find_objects(self) -> None:
        """Label and measure the objects of the chosen class."""
        with self._status.report_errors():
            options = ObjectOptions(
                self.object_class.currentData(), self.min_size.value(), self.split.isChecked()
            )
            self._controller.find_objects(options)

    def save_table(self, path: str | Path) -> None:
        """Write the table as CSV or TSV, in its original order."""
        if self._objects:
            message = f"Saved {len(self._objects.table):,} object(s) to {Path(path).name}."
            self.jobs.start(
                partial(write_table, path, self._objects.table),
                lambda _: self._status.show_message(message),
            )

    def _build_controls(self) -> None:
        self.object_class = make_combo_box()
        self.object_class.setToolTip("The class of the prediction whose regions are the objects")
        self.object_class.activated.connect(self._on_class_chosen)
        self.min_size = _SizeSpinBox(decimals=_MIN_SIZE_DECIMAL_COUNT)
        self.min_size.setMaximum(_MAX_MIN_SIZE)
        self.min_size.setStepType(QAbstractSpinBox.StepType.AdaptiveDecimalStepType)
        self.min_size.setToolTip("Objects of a smaller area or volume are removed")
        self.split = QCheckBox("Split touching objects")
        self.split.setToolTip("Cut where an outline narrows. It suits round objects.")
        self.table_model = TableModel(self)
        self.table = QTableView()
        self.table.setModel(self.table_model)
        self.table.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.table.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.table.setSortingEnabled(True)
        self.table.verticalHeader().hide()
        row_height = self.fontMetrics().lineSpacing() + _ROW_PADDING
        self.table.verticalHeader().setDefaultSectionSize(row_height)
        self.table.horizontalHeader().setHighlightSections(False)
        self.table.horizontalHeader().setResizeContentsPrecision(_WIDTH_SAMPLE_ROW_COUNT)
        self.table.selectionModel().selectionChanged.connect(self._on_row_selected)
        column = QVBoxLayout(self)
        column.addLayout(form := QFormLayout())
        form.addRow("Class", self.object_class)
        form.addRow("Minimum size", self.min_size)
        form.addRow("", self.split)
        self.buttons = add_button_row(
            column, {"Find objects": self.find_objects, "Save table": self._open_save_dialog}
        )
        column.addWidget(self.table, 1)

    def _open_save_dialog(self) -> None:
        open_file_dialog(self, "Save the table", "Tables (*.csv *.tsv)", self.save_table, "csv")

    def _on_class_chosen(self) -> None:
        self._chosen_class = self.object_class.currentData()

    def _update_controls(self) -> None:
        controller = self._controller
        prediction = controller.prediction
        for control in (self.object_class, self.min_size, self.split):
            control.setEnabled(prediction is not None)
        can_start = prediction is not None and not controller.is_replacing_results
        self.buttons["Find objects"].setEnabled(can_start)
        self.buttons["Save table"].setEnabled(controller.objects is not None)
        self._list_classes(prediction.classes.tolist() if prediction else [])
        if (
            prediction
            and (suffix := _format_size_suffix(prediction.scene)) != self.min_size.suffix()
        ):
            self.min_size.setSuffix(suffix)
            self.min_size.setValue(0)  # The value was in another unit.
        if controller.objects is not self._objects:
            self._show_table(controller.objects)

    def _list_classes(self, classes: list[int]) -> None:
        """List ``classes``, and select the user's choice or else the first foreground class."""
        combo = self.object_class
        if classes != [combo.itemData(index) for index in range(combo.count())]:
            combo.clear()
            for label in classes:
                combo.addItem(f"label {label}", label)
        if self._chosen_class in classes:
            combo.setCurrentIndex(classes.index(self._chosen_class))
        elif classes:
            background = self._controller.get_background_label()
            combo.setCurrentIndex(int(background in (classes[0], None)))

    def _show_table(self, objects: Objects | None) -> None:
        self._objects = objects
        self.table.horizontalHeader().setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        if objects is None:
            self.table_model.set_table(pd.DataFrame())
            return
        names = sorted(objects.table.columns, key=_rank_column)
        self.table_model.set_table(objects.table[names])
        self.objects_shown.emit()
        self.table.resizeColumnsToContents()
        for layer in self._overlays.get_present_layers("objects"):
            if self._on_mouse_press not in layer.mouse_drag_callbacks:
                layer.mouse_drag_callbacks.append(self._on_mouse_press)
                self.destroyed.connect(lambda *_, layer=layer: layer.mouse_drag_callbacks.clear())

    def _on_mouse_press(self, layer: Any, event: Any) -> Iterator[None]:
        """Select the row of the clicked object. napari resumes this with each mouse event."""
        position = event.position
        screen_position = np.array(event.pos)
        label = layer.get_value(
            position,
            view_direction=event.view_direction,
            dims_displayed=event.dims_displayed,
            world=True,
        )
        yield
        while event.type == "mouse_move":
            yield
        if self._objects and np.abs(event.pos - screen_position).max() <= _MAX_CLICK_DISTANCE:
            sample_index = self._objects.scene.get_view(self._viewer).sample_index
            self._select_row(self._objects.find_row(sample_index, label or 0))

    def _select_row(self, table_row: int | None) -> None:
        """Select and scroll to a row, without moving the camera."""
        if table_row is None:
            self.table.clearSelection()
            return
        self._is_selecting_clicked_object = True
        self.table.selectRow(self.table_model.find_view_row(table_row))
        self._is_selecting_clicked_object = False

    def _on_row_selected(self) -> None:
        indices = self.table.selectionModel().selectedRows()
        if self._objects is None or not indices:
            self._overlays.remove_layers("highlight")
            return
        row = self.table_model.get_table_row(indices[0].row())
        location = (self._objects.scene, *self._objects.get_location(row))
        for layer in self._overlays.get_present_layers("objects"):
            layer.selected_label = int(self._objects.table["label"].iloc[row])
        if not self._is_selecting_clicked_object:
            go_to_region(self._viewer, *location)
        highlight_region(self._viewer, self._overlays, *location)


def _rank_column(name: str) -> int:
    """Return the index of the first of `_LEADING_COLUMNS` that starts ``name``, or their count."""
    matches = (index for index, prefix in enumerate(_LEADING_COLUMNS) if name.startswith(prefix))
    return next(matches, len(_LEADING_COLUMNS))


def _format_size_suffix(scene: Scene) -> str:
    """Return the unit of an object's area or volume, after a space."""
    if scene.spacing is None:
        return " pixels"
    return f" {scene.unit or 'unit'}{_SUPERSCRIPTS[len(scene.spatial_shape)]}"
