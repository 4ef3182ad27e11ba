"""The ONNX model: raw intensities in, class probabilities out."""

import json
from importlib import metadata

import numpy as np
from onnx import ModelProto, helper

from ._graph import Graph, Tensor
from ._models import ExportableModel
from ._network import compute_probabilities
from ._normalization.images import normalize_images

INPUT_NAME = "image"
OUTPUT_NAME = "probabilities"
#: deepImageJ chooses its ONNX Runtime by the opset, and runs this one in release 1.12.
OPSET_VERSION = 17


def build_onnx_model(model: ExportableModel) -> ModelProto:
    """Return the graph of ``model``, with its metadata as JSON values."""
    segmenter, network, _ = model
    ndim = segmenter.n_spatial_dims_
    graph = Graph()
    images = Tensor(graph, INPUT_NAME, np.dtype(np.float32))
    normalized = normalize_images(
        images, ndim, segmenter.normalize, segmenter.intensity_reference_, network.outlier_threshold
    )
    probabilities = compute_probabilities(normalized, network, ndim)
    output = Tensor(graph, OUTPUT_NAME, probabilities.dtype)
    graph_proto = graph.build_proto(
        type(segmenter).__name__,
        images.build_value_info(["batch", segmenter.n_channels_in_, *model.axis_names]),
        output.build_value_info(["batch", len(segmenter.classes_), *model.axis_names]),
        probabilities,
    )
    # Old runtimes reject the library's own IR version, so this sets the lowest that suffices.
    proto = helper.make_model_gen_version(
        graph_proto,
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        producer_name="skexpert",
        producer_version=metadata.version("skexpert"),
        doc_string="Raw intensities in, class probabilities out. The predicted label is "
        "classes[argmax(probabilities * decision_weights)], with both from the metadata.",
    )
    properties = {key: json.dumps(value) for key, value in model.build_metadata().items()}
    helper.set_model_props(proto, properties)
    return proto
