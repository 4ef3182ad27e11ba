"""A timm network as a function of NumPy arrays. Importing this module imports torch and timm."""

import hashlib
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from torch.nn import functional

from ..._core.runtime.torch_threads import set_torch_threads

_RGB_CHANNEL_COUNT = 3
#: The grid shape, in tokens, with which a network is tested for variable input sizes.
_PROBE_GRID_SHAPE = (2, 3)


def create_network(timm_name: str) -> torch.nn.Module:
    """Return the pretrained network, without consuming torch's global random state."""
    with torch.random.fork_rng(devices=[]):
        try:
            return timm.create_model(timm_name, pretrained=True, dynamic_img_size=True)
        except TypeError:  # Only the vision transformers have, and need, this parameter.
            return timm.create_model(timm_name, pretrained=True)


class Backbone:
    """A frozen network. Its inputs have shape (height, width, 1 or 3), and values around 0-1.

    Attributes
    ----------
    stride : int
        The width of the input cell of one token, in pixels. A token is one vector of the last
        feature map.
    token_length, embedding_length : int
        The number of features of a token, and of the model's own pooled output.
    checksum : str
        The SHA-256 digest of the weights and the input scaling.
    """

    def __init__(self, network: Any, name: str) -> None:
        self._network = network.eval().requires_grad_(False)
        config = timm.data.resolve_model_data_config(network)
        self._mean = torch.tensor(config["mean"]).reshape(-1, 1, 1)
        self._std = torch.tensor(config["std"]).reshape(-1, 1, 1)
        self.checksum = _compute_checksum([self._mean, self._std, *network.state_dict().values()])
        try:
            self.stride = int(network.feature_info[-1]["reduction"])
            probe = np.zeros((1, 1, _RGB_CHANNEL_COUNT), np.float32)
            tokens = self.compute_tokens(probe, _PROBE_GRID_SHAPE, n_threads=1)
            embedding = self.compute_embedding(probe, _PROBE_GRID_SHAPE, n_threads=1)
            self.token_length = tokens.reshape(*_PROBE_GRID_SHAPE, tokens.shape[-1]).shape[-1]
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"model={name!r} cannot compute feature maps of RGB images of any size. Use a "
                f"vision transformer or a convolutional network. The cause is: {error}"
            ) from error
        self.embedding_length = len(embedding)

    def compute_tokens(
        self, pixels: NDArray, grid_shape: tuple[int, ...], n_threads: int
    ) -> NDArray:
        """Return the last feature map, of shape ``(*grid_shape, token_length)``."""
        with set_torch_threads(n_threads), torch.inference_mode():
            (feature_map,) = self._network.forward_intermediates(
                self._convert_input(pixels, grid_shape), 1, norm=True, intermediates_only=True
            )
            return feature_map[0].permute(1, 2, 0).contiguous().numpy()

    def compute_embedding(
        self, pixels: NDArray, grid_shape: tuple[int, ...], n_threads: int
    ) -> NDArray:
        """Return the input of the network's classifier, such as a transformer's class token."""
        with set_torch_threads(n_threads), torch.inference_mode():
            features = self._network.forward_features(self._convert_input(pixels, grid_shape))
            return self._network.forward_head(features, pre_logits=True)[0].numpy().copy()

    def _convert_input(self, pixels: NDArray, grid_shape: tuple[int, ...]) -> torch.Tensor:
        """Return a standardized RGB batch of one image, resized to ``grid_shape`` tokens."""
        batch = torch.tensor(pixels).permute(2, 0, 1)[None].contiguous()
        size = tuple(length * self.stride for length in grid_shape)
        if size != pixels.shape[:2]:
            batch = functional.interpolate(batch, size, mode="bicubic", antialias=True)
        return (batch - self._mean) / self._std


def _compute_checksum(tensors: list[torch.Tensor]) -> str:
    """Return a digest of the tensors' values, which does not depend on their file's format."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(np.ascontiguousarray(tensor.float().numpy(), "<f4"))
    return digest.hexdigest()
