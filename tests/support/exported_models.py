"""Segmenters with random networks, and their exports under ONNX Runtime."""

import numpy as np
import onnxruntime

from skexpert import EquivariantUNet, Image
from skexpert._core.normalization import fit_intensity_reference
from skexpert.segmentation._unet._layers import LAYER_GEOMETRY

LAYER_KINDS = ["stem", "plain", "down", "plain", "down", "up", "plain", "up", "head"]
WIDTH = 8
CLASSES = np.array([0, 3, 7])


def make_random_unet(image, normalize=None, slicing=((0,), None), member_count=1, **attributes):
    """Return a U-Net with random weights, as if fitted to a (*spatial, n_channels) ``image``."""
    rng = np.random.default_rng(0)
    if not isinstance(image, Image):
        image = Image(image, channel_axis=-1)
    model = EquivariantUNet(normalize=normalize, n_jobs=1)
    images = model._check_fit_images([image])
    channel_count = model.n_channels_in_
    input_count = channel_count * (3 if slicing[1] else 1)
    model.networks_ = [make_random_layers(input_count, rng) for _ in range(member_count)]
    model.intensity_reference_ = fit_intensity_reference(images, normalize)
    model.slicing_scheme_ = slicing
    model.classes_ = CLASSES
    model.decision_weights_ = np.array([1, 2, 0.5])
    model.input_scaling_ = np.float32([5 + np.arange(channel_count), [-3] * channel_count])
    model.offsets_ = np.array([0.1, -0.2, 0])
    model.replicates_edges_ = False
    model.smooths_scores_ = False
    model.intensity_classes_ = None
    model.neighbors_ = None
    model.unlabeled_ = -1
    vars(model).update(attributes)
    return model


def make_random_layers(input_count, rng):
    layers = []
    for kind in LAYER_KINDS:
        size = LAYER_GEOMETRY[kind].kernel_size
        output_count = 2 * WIDTH if kind == "head" else WIDTH
        kernel = rng.standard_normal((size, size, input_count, output_count), np.float32)
        bias = 0.1 * rng.standard_normal(output_count, np.float32)
        layers.append((kind, kernel / size / input_count**0.5, bias))
        input_count = output_count
    return layers


def open_session(content):
    """Return a single-threaded session for the path or the bytes of an ONNX model."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options)


def run_session(session, images):
    """Return the channels-last results for a batch of (*spatial, n_channels) ``images``."""
    batch = np.moveaxis(np.array(images, np.float32), -1, 1)
    return np.moveaxis(session.run(None, {"image": batch})[0], 1, -1)
