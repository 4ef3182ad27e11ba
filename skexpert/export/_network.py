"""The U-Net's class probabilities of normalized images, as ONNX operators."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from ..segmentation import Convolution, IntensityLikelihood, NetworkDescription
from ._functions import (
    arange,
    concatenate,
    log,
    maximum,
    minimum,
    reflect_indices,
    square,
    where,
)
from ._graph import Tensor

#: Images have the axes (batch, channel, *spatial).
_CHANNEL_AXIS = 1
_FIRST_SPATIAL_AXIS = 2
#: The likelihood's differences and distances are clipped to this, so that squares stay finite.
_MAX_DISTANCE = 1e6


def compute_probabilities(images: Tensor, network: NetworkDescription, ndim: int) -> Tensor:
    """Return the (batch, class, *spatial) probabilities of images with ``ndim`` spatial axes."""
    per_channel = (-1,) + (1,) * ndim
    gains, offsets = (values.reshape(per_channel) for values in network.input_scaling)
    inputs = (images * gains + offsets).clip(-network.max_input, network.max_input)
    if ndim == 2:
        scores = _compute_plane_scores(inputs, network)
    else:
        scores = _add_tensors(
            [_compute_volume_scores(inputs, network, axis) for axis in network.slicing.axes]
        )
    scores = scores / (len(network.slicing.axes) * len(network.members))
    scores = scores + network.offsets.reshape(per_channel)
    probabilities = scores.apply("Softmax", axis=_CHANNEL_AXIS)
    if network.likelihood is None:
        return probabilities
    scores = log(maximum(probabilities, network.likelihood.min_probability))
    scores = scores + _compute_log_likelihoods(images, network.likelihood, per_channel)
    return scores.apply("Softmax", axis=_CHANNEL_AXIS)


def _add_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, tensors)


def _compute_volume_scores(volumes: Tensor, network: NetworkDescription, axis: int) -> Tensor:
    """Return the scores of the planes normal to the spatial ``axis``, summed over the members."""
    axis += _FIRST_SPATIAL_AXIS
    if network.slicing.neighbors == "adjacent":
        last_index = volumes.get_length(axis) - 1
        indices = arange(last_index + 1)
        before = volumes.take(maximum(indices - 1, 0), axis)
        after = volumes.take(minimum(indices + 1, last_index), axis)
        channels = [volumes, minimum(before, after), maximum(before, after)]
        volumes = concatenate(channels, _CHANNEL_AXIS)
    order = [0, axis, *(other for other in range(1, 5) if other != axis)]
    stacks = volumes.transpose(*order)
    batch_size, depth, channel_count, height, width = map(stacks.get_length, range(5))
    scores = _compute_plane_scores(stacks.reshape(-1, channel_count, height, width), network)
    scores = scores.reshape(batch_size, depth, len(network.offsets), height, width)
    return scores.transpose(*np.argsort(order).tolist())


def _compute_plane_scores(planes: Tensor, network: NetworkDescription) -> Tensor:
    """Return the scores of (batch, channel, y, x) ``planes``, summed over the members."""
    output_indices = {}
    for axis in (_FIRST_SPATIAL_AXIS, _FIRST_SPATIAL_AXIS + 1):
        input_indices, output_indices[axis] = _pad_axis(planes.get_length(axis), network.stride)
        planes = planes.take(input_indices, axis)
    head = _add_tensors(
        [_run_member(planes, member, network.replicates_edges) for member in network.members]
    )
    scores = head.apply("DepthToSpace", blocksize=network.head_upsampling, mode="CRD")
    for axis, (first, last) in output_indices.items():
        scores = (scores.take(first, axis) + scores.take(last, axis)) / 2
        if network.smoothing_kernel:
            scores = _filter_axis(scores, network.smoothing_kernel, axis)
    return scores


def _filter_axis(values: Tensor, kernel: Sequence[float], axis: int) -> Tensor:
    """Correlate ``axis`` with a ``kernel`` of odd length, replicating the edge."""
    length = values.get_length(axis)
    indices = arange(length)
    return _add_tensors(
        [
            weight * values.take((indices + shift).clip(0, length - 1), axis)
            for shift, weight in enumerate(kernel, -(len(kernel) // 2))
        ]
    )


def _pad_axis(length: Tensor, multiple: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Return the pixel at each padded index, and the first and last padded index of each pixel.

    Both ends are reflected, and the center pixel of an odd ``length`` is duplicated.
    """
    padded_length = (length + multiple - 1) // multiple * multiple
    margin = (padded_length - length) // 2
    parity = length % 2
    center = length // 2
    indices = reflect_indices(arange(padded_length) - margin, length + parity)
    pixels = arange(length)
    first = margin + pixels + where(pixels > center, parity, 0)
    last = margin + pixels + where(pixels >= center, parity, 0)
    return indices - where(indices > center, parity, 0), (first, last)


def _run_member(values: Tensor, member: Sequence[Convolution], replicates_edges: bool) -> Tensor:
    """Return the head's output for planes whose shape is a multiple of the network's stride."""
    layer_inputs = []
    for layer in member:
        layer_inputs.append(values)
        padding = layer.padding
        if padding and replicates_edges:
            widths = values.graph.build_vector([0, 0, padding, padding] * 2)
            values = values.apply("Pad", widths, mode="edge")
            padding = 0
        values = values.apply(
            "ConvTranspose" if layer.is_transposed else "Conv",
            layer.weight,
            layer.bias,
            kernel_shape=layer.weight.shape[2:],
            strides=[layer.stride] * 2,
            pads=[padding] * 4,
        )
        if layer.skip_index is not None:
            values = values + layer_inputs[layer.skip_index]
        if layer.negative_slope is not None:
            values = values.apply("LeakyRelu", alpha=layer.negative_slope)
    return values


def _compute_log_likelihoods(
    images: Tensor, likelihood: IntensityLikelihood, per_class: tuple[int, ...]
) -> Tensor:
    """Return each class's log-likelihood. ``per_class`` is the shape that broadcasts a vector."""
    centers, scales, degrees_of_freedom, _ = likelihood
    terms = []
    for channel in range(centers.shape[1]):
        differences = images[:, channel : channel + 1] - centers[:, channel].reshape(per_class)
        differences = differences.clip(-_MAX_DISTANCE, _MAX_DISTANCE)
        distances = differences / scales[:, channel].reshape(per_class)
        distances = distances.clip(-_MAX_DISTANCE, _MAX_DISTANCE)
        terms.append(log(1 + square(distances) / degrees_of_freedom))
    log_scales = np.log(scales).sum(axis=1).reshape(per_class)
    return -(degrees_of_freedom + 1) / 2 * _add_tensors(terms) - log_scales
