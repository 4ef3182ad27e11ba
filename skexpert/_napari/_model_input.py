"""A scene's samples, with the channels that a fitted model expects."""

from typing import Any

from .._core.channels import match_channels
from .._core.composition import get_first_step
from .._core.image import Image
from ..io import expand_to_rgb, permute_axes
from ..segmentation import get_expected_channel_count
from ._scene import Scene


class ModelInput:
    """Adapts ``scene`` to ``model``, or raises ValueError if their channels do not match."""

    def __init__(self, model: Any, scene: Scene) -> None:
        self._scene = scene
        first_step = get_first_step(model)
        self._fitted_names = getattr(first_step, "channel_names_", None)
        channel_count = self._get_matched_image(0).n_channels
        fitted_channel_count = getattr(first_step, "n_channels_in_", channel_count)
        self._is_gray_for_rgb = channel_count == 1 and get_expected_channel_count(model) == 3
        if channel_count != fitted_channel_count and not self._is_gray_for_rgb:
            raise ValueError(
                f"The model was trained on {fitted_channel_count} channel(s), but the "
                f"checked images have {channel_count}."
            )

    def get_image(self, sample_index: int) -> Image:
        """Return a lazy sample. A gray one is expanded for a model of RGB images."""
        image = self._get_matched_image(sample_index)
        if not self._is_gray_for_rgb:
            return image
        rgb = expand_to_rgb(permute_axes(image.data, [*range(image.ndim), None]))
        return image.replace(data=rgb, channel_axis=-1)

    def _get_matched_image(self, sample_index: int) -> Image:
        """Return a sample with its named channels in the model's order."""
        image = self._scene.get_image(sample_index, self._fitted_names)
        return match_channels(image, self._fitted_names, "The image")
