"""Inference on a torch device, from the same convolutions that are exported."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from ..._core.lazy.regions import align_to_grid, get_region_shape
from ..._core.runtime.torch_threads import set_torch_threads
from ._convolutions import HEAD_UPSAMPLING, Convolution, describe_layers
from ._execution_plan import compute_required_regions
from ._layers import Layer, get_layer_specs
from ._plane_windows import BatchOffsets, WindowLayout, WindowRequest

#: cuDNN's precision is a setting of the process, so threads must not change it concurrently.
_PRECISION_LOCK = threading.Lock()


class TorchExecutor:
    """A `WindowExecutor` whose one batch holds all planes, channels first."""

    def __init__(
        self,
        members: Sequence[Sequence[Layer]],
        replicates_edges: bool,
        device: str,
        request: WindowRequest,
        n_threads: int,
    ) -> None:
        specs = get_layer_specs(members[0])
        self.members = [describe_layers(layers, specs[-1].n_out // 4) for layers in members]
        self.padding_mode = "replicate" if replicates_edges else "constant"
        self.device = device
        self.n_threads = n_threads
        shape = request.padded_shape
        region = compute_required_regions(specs, shape, request.compute_head_region())[0]
        region = align_to_grid(region, [axis.multiple for axis in request.axes], shape)
        height, width = get_region_shape(region)
        self.input_shape = (request.plane_count, specs[0].n_in, height, width)
        self.inputs = np.empty(self.input_shape, np.float32).ravel()
        rows, columns = (np.arange(length)[:, np.newaxis] for length in (height, width))
        area = height * width
        input_offsets = BatchOffsets(rows * width, columns, area, specs[0].n_in * area)
        head_area = area // HEAD_UPSAMPLING**2
        locators = [
            partial(_locate_pixels, part.start // HEAD_UPSAMPLING, stride)
            for part, stride in zip(region, (width // HEAD_UPSAMPLING, 1), strict=True)
        ]
        score_rows, score_columns = request.locate_scores(locators, head_area)
        score_offsets = BatchOffsets(score_rows, score_columns, area, specs[-1].n_out * head_area)
        padded_indices = [np.arange(part.start, part.stop) for part in region]
        self.layout = WindowLayout(
            request.plane_count, padded_indices, input_offsets, score_offsets
        )

    def compute_heads(self) -> Iterator[NDArray]:
        """Yield the sum of the members' heads."""
        with _disable_tf32(), set_torch_threads(self.n_threads), torch.inference_mode():
            inputs = self._upload_array(self.inputs.reshape(self.input_shape))
            heads = torch.stack([self._run_network(member, inputs) for member in self.members])
            total = heads.sum(dim=0).contiguous().cpu().numpy()
        yield total.ravel()

    def _upload_array(self, array: NDArray) -> torch.Tensor:
        return torch.tensor(array, device=self.device)

    def _run_network(
        self, convolutions: Sequence[Convolution], values: torch.Tensor
    ) -> torch.Tensor:
        skip_indices = {convolution.skip_index for convolution in convolutions}
        skips = {}
        for index, convolution in enumerate(convolutions):
            if index in skip_indices:
                skips[index] = values
            weight, bias = map(self._upload_array, (convolution.weight, convolution.bias))
            if convolution.padding:
                values = functional.pad(values, [convolution.padding] * 4, self.padding_mode)
            convolve = (
                functional.conv_transpose2d if convolution.is_transposed else functional.conv2d
            )
            values = convolve(values, weight, bias, convolution.stride)
            if convolution.skip_index is not None:
                values += skips.pop(convolution.skip_index)
            if convolution.negative_slope is not None:
                values = functional.leaky_relu_(values, convolution.negative_slope)
        return values


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Run cuDNN's convolutions in float32. Its default, TF32, has a mantissa of only 10 bits."""
    settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with _PRECISION_LOCK:
        previous_precision = settings.fp32_precision
        settings.fp32_precision = "ieee"
        try:
            yield
        finally:
            settings.fp32_precision = previous_precision


def _locate_pixels(start: int, stride: int, pixels: NDArray) -> NDArray:
    return (pixels - start) * stride
