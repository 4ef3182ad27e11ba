"""The tab that trains, applies, saves and loads a segmenter."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from qtpy.QtWidgets import QCheckBox, QDoubleSpinBox, QPushButton, QVBoxLayout, QWidget

from .._core.extensions import check_model_extension
from ..features import PretrainedFeatures
from ..persistence import read_model, save
from ..segmentation import check_segmenter, reset_runtime_params
from ..transformations import Reflections
from ._annotations import read_scribbles
from ._chooser import Chooser
from ._controller import Controller
from ._controls import add_button_row, make_combo_box, open_file_dialog
from ._navigation import go_to_region, highlight_region
from ._overlays import Overlays
from ._prediction import Prediction
from ._reader import GRID_KEY
from ._status import JobRunner, StatusPanel
from ._training import TrainingOptions
from ._uncertain_regions import UncertainRegion, UncertainRegionQueue

_INVARIANCES = {"rotation and mirroring": "auto", "mirroring": Reflections(), "nothing": None}
_EFFORT_RANGE = (0.05, 100)
_EFFORT_STEP = 0.25
_MODEL_FILTER = "skexpert models (*.skx)"
_ANNOTATION_FILTER = "ImageJ and QuPath annotations (*.roi *.zip *.geojson *.geojson.gz *.json)"
_BUTTON_TOOLTIPS = {
    "Train": "Learn from the scribbles, continuing from the current model if it suits",
    "Reset": "Discard the model and its results, so that Train starts from scratch",
    "Predict": "Apply the model to the checked image",
    "Next uncertain region": "Go to the most uncertain region that you have not visited",
}


def _load_segmenter(path: Path) -> Any:
    """Load a fitted segmenter without untrusted classes, and reset its threads and verbosity."""
    model = read_model(
        path.expanduser(), None, lambda _: "apply it with 'skexpert predict --trust'"
    )
    check_segmenter(model, str(path))
    return reset_runtime_params(model)


class TrainingPanel(QWidget):
    """The controls of the image, the scribbles, the model and the prediction."""

    def __init__(
        self,
        viewer: Any,
        chooser: Chooser,
        controller: Controller,
        overlays: Overlays,
        status: StatusPanel,
    ) -> None:
        super().__init__()
        self._viewer = viewer
        self._chooser = chooser
        self._controller = controller
        self._overlays = overlays
        self._status = status
        self._prediction: Prediction | None = None
        self._uncertain_regions: UncertainRegionQueue | None = None
        # These jobs have their own runners, so that they do not interrupt training.
        self.search_jobs = JobRunner(status)
        self.annotation_jobs = JobRunner(status)
        self._build_options()
        self._build_buttons()
        status.changed.connect(self._update_controls)

    def train(self) -> None:
        """Fit a model to the scribbles as they are now, and show its results."""
        with self._status.report_errors():
            options = TrainingOptions(
                _INVARIANCES[self.invariance.currentText()],
                self.effort.value(),
                PretrainedFeatures() if self.pretrained.isChecked() else None,
            )
            self._controller.train(options)

    def reset(self) -> None:
        """Discard the model and its results. The scribbles stay."""
        self._controller.replace_model(None, "Discarded the model. Train starts from scratch.")

    def predict(self) -> None:
        """Apply the model to the checked image."""
        with self._status.report_errors():
            model = self._controller.model
            self._controller.apply_model(lambda: model, "Applied the model.")

    def save_model(self, path: str | Path) -> None:
        """Write the model. An existing file is replaced, once the new one is complete."""
        with self._status.report_errors():
            path = Path(path)
            check_model_extension(path)
            save(self._controller.model, path)
            self._status.show_message(f"Saved {path.name}. 'skexpert predict' applies it to files.")

    def load_model(self, path: str | Path) -> None:
        """Read any saved segmenter, and apply it to the checked image if there is one."""
        with self._status.report_errors():
            path = Path(path)
            self._controller.load_model(partial(_load_segmenter, path), f"Loaded {path.name}.")

    def add_scribbles(self) -> None:
        """Add an empty layer of scribbles on the checked image."""
        with self._status.report_errors():
            scene = self._chooser.get_scene()
            self._chooser.add_scribbles_layer(scene, scene.allocate_array(np.uint8))

    def open_scribbles(self, path: str | Path) -> None:
        """Add an annotation file of the checked image as a layer of scribbles."""
        with self._status.report_errors():
            file = Path(path).expanduser()
            scene = self._chooser.get_scene()
            file_grid = self._chooser.get_checked_layers()[0].metadata.get(GRID_KEY)

            def on_read(result: tuple[Any, dict[str, int]]) -> None:
                labels, classes = result
                self._chooser.add_scribbles_layer(scene, labels, file.stem)
                legend = ", ".join(f"{label} {name}" for name, label in classes.items())
                self._status.show_message(f"Opened {file.name}. Labels: {legend or 'none'}.")

            self.annotation_jobs.start(partial(read_scribbles, file, scene, file_grid), on_read)

    def go_to_uncertain_region(self) -> None:
        """Show the most uncertain region of the prediction that has not been visited."""
        queue = self._uncertain_regions
        prediction = self._prediction
        if queue is None or prediction is None:
            return

        def on_found(result: UncertainRegion | None) -> None:
            if result is None:
                message = "No uncertain region is left. The next press starts over."
                if not queue.visited:
                    message = "The prediction has no uncertain region."
                queue.visited = []
                self._overlays.remove_layers("highlight")
                self._status.show_message(message)
                return
            queue.visited = [*queue.visited, result]
            location = (prediction.scene, result.sample_index, result.region)
            self._overlays.reveal_prediction()
            go_to_region(self._viewer, *location)
            highlight_region(self._viewer, self._overlays, *location)
            self._status.show_message(
                f"Uncertain region {len(queue.visited)}. Paint its labels, and press Train."
            )

        self.search_jobs.start(queue.find_next, on_found)

    def _build_options(self) -> None:
        self.invariance = make_combo_box()
        self.invariance.addItems(list(_INVARIANCES))
        self.invariance.setToolTip(
            "The transformations that keep a pixel's class. Mirroring suits upright objects."
        )
        self.effort = QDoubleSpinBox(singleStep=_EFFORT_STEP)
        self.effort.setRange(*_EFFORT_RANGE)
        self.effort.setValue(1)
        self.effort.setToolTip("Scales the time of training. A higher effort starts from scratch.")
        self.pretrained = QCheckBox("pretrained")
        self.pretrained.setToolTip(
            "Add DINOv2's features, for large textured objects. They are downloaded on first use."
        )
        if not (find_spec("timm") and find_spec("torch")):
            self.pretrained.setEnabled(False)
            self.pretrained.setText("pretrained (not installed)")
            self.pretrained.setToolTip("pip install 'skexpert[pretrained]', and restart napari")
        self.background = make_combo_box()
        self.background.setToolTip("The class of the prediction that is not tinted")
        self.background.activated.connect(self._on_background_chosen)
        form = self._chooser.form
        form.addRow("Ignore", self.invariance)
        form.addRow("Effort", self.effort)
        form.addRow("Features", self.pretrained)
        form.addRow("Background", self.background)

    def _build_buttons(self) -> None:
        self._chooser.new_button.clicked.connect(self.add_scribbles)
        self._chooser.open_button.clicked.connect(self._open_annotation_dialog)
        column = QVBoxLayout(self)
        column.addWidget(self._chooser)
        self.buttons: dict[str, QPushButton] = {}
        for actions in (
            {"Train": self.train, "Reset": self.reset, "Predict": self.predict},
            {"Next uncertain region": self.go_to_uncertain_region},
            {"Save model": self._open_save_dialog, "Load model": self._open_load_dialog},
        ):
            self.buttons |= add_button_row(column, actions)
        for name, tooltip in _BUTTON_TOOLTIPS.items():
            self.buttons[name].setToolTip(tooltip)
        column.addStretch()

    def _open_save_dialog(self) -> None:
        open_file_dialog(self, "Save the model", _MODEL_FILTER, self.save_model, "skx")

    def _open_load_dialog(self) -> None:
        open_file_dialog(self, "Load a model", _MODEL_FILTER, self.load_model)

    def _open_annotation_dialog(self) -> None:
        open_file_dialog(self, "Open annotations", _ANNOTATION_FILTER, self.open_scribbles)

    def _on_background_chosen(self) -> None:
        self._controller.set_background(self.background.currentData())

    def _update_controls(self) -> None:
        controller = self._controller
        prediction = controller.prediction
        for name in ("Reset", "Predict", "Save model"):
            self.buttons[name].setEnabled(controller.model is not None)
        for control in (self.background, self.buttons["Next uncertain region"]):
            control.setEnabled(prediction is not None)
        if prediction is not self._prediction:
            self._prediction = prediction
            self._uncertain_regions = UncertainRegionQueue(prediction) if prediction else None
            self.search_jobs.cancel()
        choices: dict[str, int | str | None] = {"automatic": "auto"}
        if prediction:
            choices = {f"automatic (label {prediction.guess_background()})": "auto"}
            choices |= {f"label {label}": label for label in prediction.classes.tolist()}
            choices["none"] = None
        combo = self.background
        if list(choices) != [combo.itemText(index) for index in range(combo.count())]:
            combo.clear()
            for text, value in choices.items():
                combo.addItem(text, value)
        combo.setCurrentIndex(
            list(choices.values()).index(controller.background) if prediction else 0
        )
