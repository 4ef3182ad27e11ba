"""The dock widget, which holds the panels."""

from typing import Any

from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QOpenGLWidget, QTabWidget, QVBoxLayout, QWidget

from ._chooser import Chooser
from ._controller import Controller
from ._objects_panel import ObjectsPanel
from ._overlays import Overlays
from ._status import StatusPanel
from ._training_panel import TrainingPanel


class SegmenterWidget(QWidget):
    """Train a `ConvolutionalSegmenter` on scribbles; show its labels, uncertainty and objects."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        viewer = napari_viewer
        self._canvas: QOpenGLWidget | None = None
        overlays = Overlays(viewer)
        self.status = status = StatusPanel()
        self.chooser = Chooser(viewer, overlays.owns)
        self.controller = Controller(viewer, self.chooser, overlays, status)
        self.training_panel = TrainingPanel(viewer, self.chooser, self.controller, overlays, status)
        self.objects_panel = ObjectsPanel(viewer, self.controller, overlays, status)
        self._secondary_runners = [
            self.training_panel.search_jobs,
            self.training_panel.annotation_jobs,
            self.objects_panel.jobs,
        ]
        self.tabs = QTabWidget()
        self.tabs.addTab(self.training_panel, "Pixels")
        self.tabs.addTab(self.objects_panel, "Objects")
        column = QVBoxLayout(self)
        column.addWidget(self.tabs, 1)
        column.addWidget(status)
        self.objects_panel.objects_shown.connect(self._show_objects_tab)
        status.cancel_button.clicked.connect(self.cancel)
        status.changed.connect(self._update_cancel_button)
        viewer.layers.events.removing.connect(self._on_layer_removing)
        status.show_message(
            "Paint a few strokes of each class, the background included, and press Train."
        )

    @property
    def is_busy(self) -> bool:
        """Whether a job is running."""
        return any(runner.is_busy for runner in [self.controller.jobs, *self._secondary_runners])

    def cancel(self) -> None:
        """Cancel the running jobs. The model and the layers stay as they are."""
        for runner in (self.training_panel.search_jobs, self.training_panel.annotation_jobs):
            if runner.is_busy:
                runner.cancel()
                self.status.show_message("Cancelled.")
        self.controller.cancel()

    def event(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.ParentChange and self.parent() is None:
            self.cancel()  # napari has closed the panel.
        elif event.type() == QEvent.Type.Show:
            self._canvas = self.window().findChild(QOpenGLWidget) or self._canvas
        return super().event(event)

    def _show_objects_tab(self) -> None:
        self.tabs.setCurrentWidget(self.objects_panel)

    def _update_cancel_button(self) -> None:
        self.status.cancel_button.setEnabled(self.is_busy)

    def _on_layer_removing(self) -> None:
        """Make the canvas's OpenGL context current before a layer is removed.

        napari 0.10 frees a layer in whichever context is current, which can crash Mesa.
        """
        if self._canvas:
            self._canvas.makeCurrent()
