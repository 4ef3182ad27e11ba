"""The layers that show results."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from napari.layers import Image, Labels, Vectors
from napari.utils import Colormap, DirectLabelColormap
from napari.utils.colormaps import label_colormap
from numpy.typing import NDArray

from ._objects import Objects
from ._prediction import Prediction
from ._reader import SERIES_KEY
from ._scene import Scene

#: Confident pixels are transparent, so that the image and the prediction show through.
_UNCERTAINTY_COLORMAP = Colormap([(1, 1, 0, 0), (1, 1, 0, 0.15), (1, 1, 0, 1)], name="uncertainty")
#: The type and arguments of each layer by its role, which is its initial name, from the bottom up.
_LAYER_STYLES: dict[str, tuple[type, dict[str, Any]]] = {
    "prediction": (Labels, {"opacity": 0.35}),
    "uncertainty": (
        Image,
        {
            "rgb": False,
            "colormap": _UNCERTAINTY_COLORMAP,
            "contrast_limits": (0, 1),
            "opacity": 0.8,
        },
    ),
    "objects": (Labels, {"opacity": 0.6}),
    "highlight": (Vectors, {"vector_style": "line", "edge_color": "magenta", "opacity": 1}),
}
PREDICTION_ROLES = ("prediction", "uncertainty")
#: The number of colors of a new labels layer.
_DEFAULT_COLOR_COUNT = 49


class Overlays:
    """Owns a layer for each role of `_LAYER_STYLES`. No other layer is ever written to."""

    def __init__(self, viewer: Any) -> None:
        self._viewer = viewer
        self._layers: dict[str, Any] = {}
        self._hidden_layers: list[Any] = []  # Those that are hidden while objects are shown.

    def owns(self, layer: Any) -> bool:
        """Return whether ``layer`` shows a result."""
        return self.get_role(layer) is not None

    def get_role(self, layer: Any) -> str | None:
        """Return the role of ``layer``, or None if it does not show a result."""
        return next((role for role, owned in self._layers.items() if owned is layer), None)

    def get_present_layers(self, *roles: str) -> list[Any]:
        """Return the layers of ``roles`` that are in the viewer."""
        layers = (self._layers.get(role) for role in roles)
        return [layer for layer in layers if layer is not None and layer in self._viewer.layers]

    def show_prediction(self, prediction: Prediction, images: list[Any], scribbles: Any) -> None:
        """Show a prediction above its ``images``. Layer names and settings are kept."""
        selection = self._viewer.layers.selection
        if scribbles is not None and selection.active in self.get_present_layers("objects"):
            selection.active = scribbles
        self.remove_layers("objects", "highlight")
        with self._keep_selection():
            labels = self._show_data("prediction", prediction.labels, prediction.scene, images)
            self._show_data("uncertainty", prediction.uncertainty, prediction.scene, [labels])

    def tint_classes(self, classes: list[int], scribbles: Any) -> None:
        """Give ``classes`` the colors of the layer ``scribbles``; other labels are transparent."""
        source = label_colormap(_DEFAULT_COLOR_COUNT) if scribbles is None else scribbles.colormap
        source = type(source)(**{**source.model_dump(), "use_selection": False})
        colors: dict[Any, Any] = {label: source.map(label) for label in classes}
        for layer in self.get_present_layers("prediction"):
            layer.colormap = DirectLabelColormap(color_dict={**colors, None: "transparent"})

    def show_objects(self, objects: Objects, images: list[Any]) -> None:
        """Show and select the layer of ``objects``, and hide the prediction meanwhile."""
        self.remove_layers("highlight")
        prediction_layers = self.get_present_layers(*PREDICTION_ROLES)
        layer = self._show_data("objects", objects.ids, objects.scene, images + prediction_layers)
        layer.visible = True
        self._viewer.layers.selection.active = layer  # Otherwise a click on an object would paint.
        self._hidden_layers += [layer for layer in prediction_layers if layer.visible]
        for layer in self._hidden_layers:
            layer.visible = False

    def reveal_prediction(self) -> None:
        """Show the layers again that `show_objects` has hidden."""
        while self._hidden_layers:
            self._hidden_layers.pop().visible = True

    def show_highlight(self, edges: NDArray, width: float, scene: Scene) -> None:
        """Draw the vectors ``edges``, ``width`` pixels wide, on top of all layers."""
        with self._keep_selection():
            layer = self._show_data("highlight", edges, scene, list(self._viewer.layers))
        layer.edge_width = width

    def remove_layers(self, *roles: str) -> None:
        """Remove the layers of ``roles`` from the viewer; without any, all result layers."""
        for layer in self.get_present_layers(*(roles or _LAYER_STYLES)):
            self._viewer.layers.remove(layer)

    def _show_data(self, role: str, data: Any, scene: Scene, lower_layers: list[Any]) -> Any:
        """Create or update the layer of ``role``, anywhere above ``lower_layers``."""
        layers = self._viewer.layers
        lower_indices = (layers.index(layer) for layer in lower_layers if layer in layers)
        position = 1 + max(lower_indices, default=len(layers) - 1)
        if self.get_present_layers(role):
            layer = self._layers[role]
            layer.data = data
            scene.align_layer(layer)
            if layers.index(layer) < position - 1:
                layers.move(layers.index(layer), position)
        else:
            layer_type, style = _LAYER_STYLES[role]
            layer = layer_type(data, name=role, **style, **scene.transform_options)
            self._layers[role] = layer
            layers.insert(position, layer)
        layer.metadata.pop(SERIES_KEY, None)
        if scene.series is not None:
            layer.metadata[SERIES_KEY] = scene.series
        if isinstance(layer, Labels):
            layer.editable = False  # Strokes on it would be lost with the next result.
        return layer

    @contextmanager
    def _keep_selection(self) -> Iterator[None]:
        """Restore the selected layer afterward, since the brush acts on it."""
        layers = self._viewer.layers
        selected = list(layers.selection)
        yield
        if set(layers.selection) != set(selected):
            layers.selection.clear()
            layers.selection.update(layer for layer in selected if layer in layers)
