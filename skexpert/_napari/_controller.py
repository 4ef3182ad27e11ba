"""The current model and its results, and the jobs that replace them."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .._core.lazy.resampling import format_spacing
from ._chooser import Chooser
from ._job import Job
from ._objects import ObjectOptions, Objects, find_class_objects, is_instance_model, predict_objects
from ._overlays import PREDICTION_ROLES, Overlays
from ._prediction import Prediction
from ._scene import Scene, View
from ._status import JobRunner, StatusPanel
from ._training import TrainingOptions, can_warm_start, fit_segmenter
from ._triton import block_conflicting_triton


class Controller:
    """Trains and applies models. The layers show the results of `model` and of no other.

    Both change together, once a new model has predicted the center of the view. Each change of an
    attribute is followed by the signal ``status.changed``.

    Attributes
    ----------
    model : segmenter or None
        It is replaced, but never modified.
    prediction : Prediction or None
    objects : Objects or None
    background : int, "auto" or None
        The class that is not tinted; see `set_background`.
    """

    def __init__(
        self, viewer: Any, chooser: Chooser, overlays: Overlays, status: StatusPanel
    ) -> None:
        self.model: Any = None
        self.prediction: Prediction | None = None
        self.objects: Objects | None = None
        self.background: int | str | None = "auto"
        self.jobs = JobRunner(status, self._on_poll)
        self._viewer = viewer
        self._chooser = chooser
        self._overlays = overlays
        self._status = status
        self._training_scene: Scene | None = None  # None if the model was loaded.
        self._tracked_view: View | None = None  # None unless the prediction tracks the view.
        self._image_layers: list[Any] = []  # The layers that the job reads.
        self._displayed_pixel_count = 0
        self._summary = ""
        viewer.layers.events.removed.connect(self._on_layer_removed)
        for event in ("point", "order", "ndisplay"):
            getattr(viewer.dims.events, event).connect(self._on_view_changed)
        status.destroyed.connect(self._stop_tracking_layers)

    @property
    def is_replacing_results(self) -> bool:
        """Whether a job is running that does more than extend the current prediction."""
        return self.jobs.is_busy and self._tracked_view is None

    def train(self, options: TrainingOptions) -> None:
        """Fit a model to the scribbles as they are now, from the current one if that suits."""
        scene = self._chooser.get_scene()
        layer = self._chooser.get_scribbles_layer()
        if layer is None:
            raise ValueError("There are no scribbles: press New, and paint some.")
        scribbles = scene.get_scribbles(layer)
        view = scene.get_view(self._viewer)
        is_same_image = self._training_scene is None or self._training_scene.has_same_image(scene)
        is_warm = is_same_image and can_warm_start(self.model, scene, options)
        fit = partial(fit_segmenter, scene, scribbles, options, self.model if is_warm else None)
        start_time = time.monotonic()

        def on_trained(prediction: Prediction) -> None:
            labels = ", ".join(map(str, prediction.classes))
            seconds = time.monotonic() - start_time
            origin = "from the previous model" if is_warm else "from scratch"
            spacing = format_spacing(scene.spacing, scene.unit) if scene.spacing else "unknown"
            summary = f"Learned labels {labels} in {seconds:.1f} s, {origin}. Spacing: {spacing}."
            self._training_scene = scene
            self._show_prediction(prediction, summary)

        self._start_job(lambda: Prediction(fit(), scene).compute_first_tile(view), on_trained)

    def apply_model(self, get_model: Callable[[], Any], summary: str) -> None:
        """Show the results on the checked image of the model that ``get_model`` returns."""
        scene = self._chooser.get_scene()
        view = scene.get_view(self._viewer)

        def compute_result() -> tuple[Any, Prediction | Objects]:
            model = get_model()
            if is_instance_model(model):
                return model, predict_objects(model, scene)
            return model, Prediction(model, scene).compute_first_tile(view)

        def on_computed(outcome: tuple[Any, Prediction | Objects]) -> None:
            model, result = outcome
            if model is not self.model:
                self._training_scene = None
            if isinstance(result, Prediction):
                self._show_prediction(result, summary)
            else:
                self.model = model
                self.prediction = None
                self._overlays.remove_layers(*PREDICTION_ROLES)
                self._show_objects(result, f"{summary} ")

        self._start_job(compute_result, on_computed)

    def load_model(self, get_model: Callable[[], Any], summary: str) -> None:
        """Replace the model, and apply it to the checked image if there is one."""
        if self._chooser.get_checked_layers():
            self.apply_model(get_model, summary)
        else:
            message = f"{summary} Check an image, and press Predict."
            self._start_job(get_model, partial(self.replace_model, message=message))

    def replace_model(self, model: Any, message: str) -> None:
        """Cancel the job, remove all results, and set `model`, which may be None."""
        self.jobs.cancel()
        self.model = model
        self.prediction = self.objects = None
        self._training_scene = self._tracked_view = None
        self._overlays.remove_layers()
        self._status.show_message(message)

    def find_objects(self, options: ObjectOptions) -> None:
        """Show the objects of one class of the prediction, once all of it is computed."""
        if prediction := self.prediction:
            view = prediction.scene.get_view(self._viewer)
            function = partial(find_class_objects, prediction, view, options)
            self._start_job(function, self._show_objects, self._image_layers)

    def cancel(self) -> None:
        """Cancel the running job. The model and the layers stay as they are."""
        outcome = "Press Predict for the rest." if self._tracked_view else "Nothing has changed."
        self._abort_job(f"Cancelled. {outcome}")

    def get_background_label(self) -> int | None:
        """Return the class of the prediction that is not tinted, or None if all are."""
        if self.prediction is None:
            return None
        if isinstance(self.background, str):
            return self.prediction.guess_background()
        return self.background

    def set_background(self, background: int | str | None) -> None:
        """Tint all classes but ``background``. "auto" is `Prediction.guess_background`."""
        self.background = background
        self._tint_classes()
        self._status.changed.emit()

    def _tint_classes(self) -> None:
        if self.prediction:
            classes = self.prediction.classes.tolist()
            tinted = [label for label in classes if label not in (0, self.get_background_label())]
            self._overlays.tint_classes(tinted, self._chooser.get_scribbles_layer())

    def _start_job(
        self,
        function: Callable[[], Any],
        on_finished: Callable[[Any], None],
        image_layers: list[Any] | None = None,
    ) -> None:
        """Start a job that replaces results. It reads ``image_layers``, or the checked ones."""
        self._tracked_view = None
        self._image_layers = image_layers or self._chooser.get_checked_layers()
        block_conflicting_triton()  # The job may import timm, for pretrained features.
        self.jobs.start(function, on_finished)
        self._status.progress_bar.reset()
        self._status.show_message("Working. You can continue painting.")

    def _show_prediction(self, prediction: Prediction, summary: str) -> None:
        self.model = prediction.model
        self.prediction = prediction
        self.objects = None
        self._summary = summary
        if self.background not in [*prediction.classes.tolist(), None]:
            self.background = "auto"
        scribbles = self._chooser.get_scribbles_layer()
        self._overlays.show_prediction(prediction, self._image_layers, scribbles)
        self._tint_classes()
        self._displayed_pixel_count = prediction.computed_pixel_count
        self._compute_remaining(prediction, prediction.scene.get_view(self._viewer))

    def _show_objects(self, objects: Objects, prefix: str = "") -> None:
        self.objects = objects
        self._overlays.show_objects(objects, self._image_layers)
        self._tint_classes()
        self._status.show_message(f"{prefix}Found {len(objects.table):,} object(s).")

    def _compute_remaining(self, prediction: Prediction, view: View) -> None:
        is_large = prediction.scene.is_large
        note = " Other sections are predicted when you view them." if is_large else ""
        self._tracked_view = view
        self._status.show_message(self._summary + note)
        function = partial(prediction.compute_remaining, view, only_view=is_large)
        self.jobs.start(function, lambda _: self._tint_classes())

    def _on_view_changed(self) -> None:
        """Prioritize the plane that has become visible, unless it is computed already."""
        prediction = self.prediction
        if prediction and self._tracked_view:
            view = prediction.scene.get_view(self._viewer)
            has_moved = view[:2] != self._tracked_view[:2]
            if has_moved and (
                prediction.scene.is_large
                or not prediction.is_computed(view.sample_index, view.plane)
            ):
                self._compute_remaining(prediction, view)

    def _on_layer_removed(self, event: Any) -> None:
        overlays = self._overlays
        if event.value in self._image_layers:
            self._abort_job(f"Stopped, since '{event.value.name}' was removed.")
            self._image_layers = []
        elif overlays.get_role(event.value) == "objects":
            overlays.reveal_prediction()
            self.objects = None
            self._status.changed.emit()
        elif self._tracked_view and not overlays.get_present_layers(*PREDICTION_ROLES):
            self._abort_job("Stopped, since the results were removed.")

    def _stop_tracking_layers(self, *_: Any) -> None:
        """Keep the viewer's events from reaching Qt objects that no longer exist."""
        self._tracked_view = None
        self._viewer.layers.events.removed.disconnect(self._on_layer_removed)

    def _on_poll(self, job: Job, is_running: bool) -> None:
        """Refresh the layers and the progress bar. A cancelled job may still store a tile."""
        prediction = self.prediction
        if prediction and prediction.computed_pixel_count != self._displayed_pixel_count:
            self._displayed_pixel_count = prediction.computed_pixel_count
            for layer in self._overlays.get_present_layers(*PREDICTION_ROLES):
                layer.refresh()
        if is_running and self.jobs.is_busy:
            self._status.show_progress(job)
        else:
            self._status.progress_bar.reset()
        if not is_running and job.error:
            self._tracked_view = None

    def _abort_job(self, message: str) -> None:
        self._tracked_view = None
        if self.jobs.is_busy:
            self.jobs.cancel()
            self._status.show_message(message)
